"""Sketches that summarize any number of values in bounded memory. All are seeded, so profiles are deterministic."""

from collections import Counter
from collections.abc import Hashable, Sequence
from itertools import pairwise
from math import ceil, inf
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from streamdq.analysis.profile.model import Bin, Distribution, Floats, to_int_if_integral
from streamdq.core.batch import IntArray

BIN_COUNT = 20
MAX_TEXT_LENGTH = 200  # longer values are truncated
SAMPLE_SIZE = 1000
_COMPACTED_POINT_COUNT = 4096  # a `QuantileSketch` with over four times as many distinct points is compacted to this
_MAX_HASH_COUNT = 16_384


class QuantileSketch:
    """Stores numbers as weighted points. It is exact until the first compaction."""

    def __init__(self) -> None:
        self._points: Floats = np.empty(0)
        self._weights: Floats = np.empty(0)
        self._count = self._negative_count = self._zero_count = 0
        self._min, self._max, self._mean = inf, -inf, 0.0
        self._is_integer = self._is_exact = True

    def add_numbers(self, numbers: ArrayLike, counts: IntArray | None = None) -> None:
        """`numbers` must be finite. `counts` holds the occurrence count of each, by default 1."""
        values = np.asarray(numbers, np.float64)
        if not len(values):
            return
        if counts is None:
            values, counts = np.unique(values, return_counts=True)
        added_count = int(counts.sum())
        self._count += added_count
        self._mean = self._mean * (1 - added_count / self._count) + float((values * (counts / self._count)).sum())
        self._negative_count += int(counts[values < 0].sum())
        self._zero_count += int(counts[values == 0].sum())
        self._is_integer = self._is_integer and bool((values == np.floor(values)).all())
        self._min, self._max = min(self._min, float(values.min())), max(self._max, float(values.max()))
        self._points, self._weights = np.append(self._points, values), np.append(self._weights, counts)
        if len(self._points) > 6 * _COMPACTED_POINT_COUNT:
            self._merge_points()

    def _merge_points(self) -> None:
        self._points, inverse_indices = np.unique(self._points, return_inverse=True)
        self._weights = np.bincount(inverse_indices, self._weights).astype(np.float64)
        if len(self._points) > 4 * _COMPACTED_POINT_COUNT:
            self._compact_points()

    def _compact_points(self) -> None:
        """Keeps the values at evenly spaced ranks. A random offset makes the errors of repeated compactions cancel."""
        step = self._count / _COMPACTED_POINT_COUNT
        ranks = (np.arange(_COMPACTED_POINT_COUNT) + np.random.default_rng(self._count).random()) * step
        self._points = self._points.take(self._weights.cumsum().searchsorted(ranks), mode="clip")
        self._weights, self._is_exact = np.full(_COMPACTED_POINT_COUNT, step), False

    def build_distribution(
        self, scale: float = 1, exact_bounds: tuple[float, float] | None = None
    ) -> Distribution | None:
        """`exact_bounds` are the minimum and maximum, for integers that a float would round."""
        if not self._count:
            return None
        self._merge_points()
        is_integer = self._is_integer and scale >= 1
        points, cumulative_fractions = self._points * scale, self._weights.cumsum() / self._weights.sum()
        low, high = (to_int_if_integral(bound * scale, is_integer) for bound in exact_bounds or (self._min, self._max))
        return Distribution(
            count=self._count,
            min=low,
            max=high,
            mean=min(max(self._mean, self._min), self._max) * scale,
            negative=self._negative_count,
            zero=self._zero_count,
            is_integer=is_integer,
            exact=self._is_exact,
            histogram=_build_histogram(points, cumulative_fractions, self._count, low, high, is_integer),
            points=points,
            cumulative_fractions=cumulative_fractions,
        )


def _build_histogram(
    points: Floats, cumulative_fractions: Floats, count: int, low: float, high: float, is_integer: bool
) -> list[Bin]:
    """Equal-width bins from the 1st to the 99th percentile. The first and last bins include the tails."""
    start, end = points.take(cumulative_fractions.searchsorted([0.01, 0.99]), mode="clip").tolist()
    if start == end or (is_integer and high - low < BIN_COUNT):
        start, end = float(low), float(high)
    width = end / BIN_COUNT - start / BIN_COUNT  # `end - start` could overflow
    is_integer = is_integer and max(-start, end) < 2**53
    if is_integer:
        edges: list[float] = np.arange(start, end + 1, ceil((end - start + 1) / BIN_COUNT)).tolist()[1:]
    else:
        ratios = (index / BIN_COUNT for index in range(1, BIN_COUNT))
        edges = sorted({start * (1 - ratio) + end * ratio for ratio in ratios}) if width else []
    edge_fractions = np.concatenate([[0], cumulative_fractions])[points.searchsorted(edges)]
    cumulative_counts = [0, *np.rint(edge_fractions * count).astype(int).tolist(), count]
    bin_counts = [after - before for before, after in pairwise(cumulative_counts)]
    bin_lows = [low, *(to_int_if_integral(edge, is_integer) for edge in edges)]
    bin_highs = [*(next_low - is_integer for next_low in bin_lows[1:]), high]
    return list(map(Bin, bin_lows, bin_highs, bin_counts, strict=True))


class FrequencySketch:
    """Tracks the most common values and the distinct count.

    Above `capacity` it evicts the rarest values, and estimates the count from the smallest hashes (k minimum values).
    """

    def __init__(self) -> None:
        self.counts: Counter[Any] = Counter()
        self.is_exact = True
        self._hashes, self._total_count, self._duplicate_count = np.empty(0, np.uint64), 0, 0

    def add_counts(self, values: Sequence[Hashable], counts: IntArray, hash_inputs: pl.Series, capacity: int) -> None:
        """`values` must be distinct. `counts` and `hash_inputs` have one entry per value."""
        self._total_count += int(counts.sum())
        self._add_hashes(hash_inputs, int(counts.sum()) - len(values))
        if not self.is_exact:  # a value that occurs once among more than SAMPLE_SIZE cannot be a top value
            selected_indices = np.flatnonzero(counts > (len(values) > SAMPLE_SIZE))
            values, counts = [values[index] for index in selected_indices.tolist()], counts[selected_indices]
        self.counts.update(dict(zip(values, counts.tolist(), strict=True)))
        if len(self.counts) > capacity:
            self.counts, self.is_exact = Counter(dict(self.counts.most_common(max(capacity // 4, SAMPLE_SIZE)))), False

    def _add_hashes(self, hash_inputs: pl.Series, duplicate_count: int) -> None:
        hashes = hash_inputs.hash().to_numpy()
        sampling_ratio = self._sampling_ratio
        if sampling_ratio < 1:
            max_hash: np.uint64 = self._hashes[-1]
            hashes = hashes[hashes <= max_hash]
        merged = np.sort(np.concatenate([self._hashes, hashes]))
        duplicate_indices = np.flatnonzero(merged[1:] == merged[:-1])
        self._duplicate_count += duplicate_count + round(len(duplicate_indices) / sampling_ratio)
        self._hashes = np.delete(merged, duplicate_indices)[:_MAX_HASH_COUNT]

    @property
    def _sampling_ratio(self) -> float:
        """The fraction of the hash space that `_hashes` covers."""
        return int(self._hashes[-1]) / 2**64 if len(self._hashes) == _MAX_HASH_COUNT else 1

    @property
    def distinct_count(self) -> int:
        if self.is_exact:
            return len(self.counts)
        if len(self._hashes) < _MAX_HASH_COUNT:
            return len(self._hashes)
        # With few duplicates, subtracting them is more accurate, and is exact for a unique field.
        if self._duplicate_count < self._total_count / 4:
            return self._total_count - self._duplicate_count
        return round((_MAX_HASH_COUNT - 1) / self._sampling_ratio)


class ReservoirSample:
    """A uniform sample: assigns each value a random priority, and keeps the `SAMPLE_SIZE` lowest."""

    def __init__(self) -> None:
        self._random = np.random.default_rng(0)
        self._values: list[Any] = []
        self._priorities, self._priority_threshold = np.empty(0), 1.0

    def add_values(self, values: Sequence[Any]) -> None:
        priorities = self._random.random(len(values))
        if len(priorities) > SAMPLE_SIZE and self._priority_threshold == 1:
            self._priority_threshold = float(np.partition(priorities, SAMPLE_SIZE)[SAMPLE_SIZE])
        selected_indices = np.flatnonzero(priorities < self._priority_threshold)
        self._values += [truncate_text(values[index]) for index in selected_indices.tolist()]
        self._priorities = np.concatenate([self._priorities, priorities[selected_indices]])
        if len(self._values) > 2 * SAMPLE_SIZE:
            self.compact_values()

    def compact_values(self) -> list[Any]:
        order = self._priorities.argsort()[:SAMPLE_SIZE]
        self._values, self._priorities = [self._values[index] for index in order.tolist()], self._priorities[order]
        if len(order) == SAMPLE_SIZE:
            self._priority_threshold = float(self._priorities[-1])
        return self._values


def truncate_text(value: Any) -> Any:
    return value[:MAX_TEXT_LENGTH] + "…" if type(value) is str and len(value) > MAX_TEXT_LENGTH else value
