"""The measures of monitors. Each defines a record's statistics, how they merge, and the value computed from them."""

from abc import ABC, abstractmethod
from typing import ClassVar, Literal, override

import numpy as np

from streamdq.core.batch import IntArray, Mask
from streamdq.core.monitors.aggregates import Aggregates, FloatArray

type Contribution = tuple[IntArray | None, list[FloatArray]]


class Measure(ABC):
    """The docstring of a subclass is its help text."""

    input_type: ClassVar[Literal["nothing", "number", "hash", "null", "failure"]] = "number"
    unit: ClassVar[Literal["number", "share", "seconds"]] = "number"
    statistic_count: ClassVar[int] = 2
    is_volume_dependent: ClassVar[bool] = False  # scales with traffic, so an idle or new group can breach a bound
    needs_previous_point: ClassVar[bool] = False  # needs each group's newest record from before the window

    def __init__(self, window_ms: int) -> None:
        self.window_ms = window_ms

    def compute_contribution(self, timestamps_ms: IntArray, values: FloatArray) -> Contribution:
        """Returns each record's bucket, and its statistics other than the count. `values` are of `input_type`."""
        return None, [values]

    def combine_stats(self, stats: FloatArray, key_indices: IntArray, key_count: int) -> FloatArray:
        """Merges the rows that have the same key index."""
        return np.array([np.bincount(key_indices, row, key_count) for row in stats], np.float64)

    @abstractmethod
    def compute_values(self, aggregates: Aggregates, group_count: int, end_ms: int) -> FloatArray:
        """Returns each group's measurement from the aggregates of a window. NaN gives no verdict."""

    def merge_aggregates(self, aggregates: Aggregates) -> Aggregates:
        if len(aggregates) < 2:
            return aggregates
        rows, key_indices = aggregates.find_distinct_keys()
        stats = self.combine_stats(aggregates.stats, key_indices, len(rows))
        return Aggregates(aggregates.slice_starts_ms[rows], aggregates.group_ids[rows], aggregates.buckets[rows], stats)

    def compact_expired(self, aggregates: Aggregates) -> Aggregates:
        """Reduces aggregates that have left the window to what `needs_previous_point` requires."""
        return self.merge_aggregates(aggregates.with_slice_start(0))


class Count(Measure):
    """The number of records."""

    input_type, statistic_count, is_volume_dependent = "nothing", 1, True

    @override
    def compute_contribution(self, timestamps_ms: IntArray, values: FloatArray) -> Contribution:
        return None, []

    @override
    def compute_values(self, aggregates: Aggregates, group_count: int, end_ms: int) -> FloatArray:
        return self.combine_stats(aggregates.stats, aggregates.group_ids, group_count)[0]  # type: ignore[no-any-return]


class _Statistic(Measure):
    """A measure that needs only one row of statistics per group."""

    @override
    def compute_values(self, aggregates: Aggregates, group_count: int, end_ms: int) -> FloatArray:
        stats = self.combine_stats(aggregates.stats, aggregates.group_ids, group_count)
        result = self.finalize_stats(*stats)
        values = np.where(np.isnan(result), np.inf, result)
        return np.where(stats[0] > 0, values, np.nan)

    def finalize_stats(self, count: FloatArray, first_stat: FloatArray, *other_stats: FloatArray) -> FloatArray:
        return first_stat


class Sum(_Statistic):
    """The sum of a field."""

    is_volume_dependent = True


class Mean(_Statistic):
    """The mean of a field."""

    @override
    def finalize_stats(self, count: FloatArray, first_stat: FloatArray, *other_stats: FloatArray) -> FloatArray:
        return first_stat / count


class NullRate(Mean):
    """The fraction of records in which a field is missing or null."""

    input_type, unit = "null", "share"


class FailRate(Mean):
    """The fraction of records that are quarantined or, with `rule`, that fail that rule."""

    input_type, unit = "failure", "share"


class Max(_Statistic):
    """The highest value of a field."""

    @override
    def combine_stats(self, stats: FloatArray, key_indices: IntArray, key_count: int) -> FloatArray:
        counts = np.bincount(key_indices, stats[0], key_count)
        return np.stack([counts, _compute_max_by_key(stats[1], key_indices, key_count)])


class Min(_Statistic):
    """The lowest value of a field."""

    @override
    def combine_stats(self, stats: FloatArray, key_indices: IntArray, key_count: int) -> FloatArray:
        counts = np.bincount(key_indices, stats[0], key_count)
        return np.stack([counts, -_compute_max_by_key(-stats[1], key_indices, key_count)])


class Stddev(_Statistic):
    """The standard deviation of a field, over the values in the window (the population form)."""

    statistic_count = 3  # count, mean and sum of squared deviations; a plain sum of squares loses precision

    @override
    def compute_contribution(self, timestamps_ms: IntArray, values: FloatArray) -> Contribution:
        return None, [values, np.zeros_like(values)]

    @override
    def combine_stats(self, stats: FloatArray, key_indices: IntArray, key_count: int) -> FloatArray:
        counts, means, squares = stats
        count, origin = np.bincount(key_indices, counts, key_count), np.zeros(key_count)
        origin[key_indices] = means  # with one of its values as the origin, a constant series gives exactly 0
        mean = origin + np.bincount(key_indices, counts * (means - origin[key_indices]), key_count) / count
        merged_squares = np.bincount(key_indices, squares + counts * (means - mean[key_indices]) ** 2, key_count)
        return np.stack([count, mean, merged_squares])

    @override
    def finalize_stats(self, count: FloatArray, first_stat: FloatArray, *other_stats: FloatArray) -> FloatArray:
        return np.sqrt(other_stats[0] / count)


class Age(Max):
    """Seconds since the newest record, however long ago that was."""

    input_type, unit, is_volume_dependent, needs_previous_point = "nothing", "seconds", True, True

    @override
    def compute_contribution(self, timestamps_ms: IntArray, values: FloatArray) -> Contribution:
        return None, [timestamps_ms.astype(np.float64)]

    @override
    def compute_values(self, aggregates: Aggregates, group_count: int, end_ms: int) -> FloatArray:
        return (end_ms - super().compute_values(aggregates, group_count, end_ms)) / 1000


class Gap(Measure):
    """The longest time, in seconds, between a record in the window and the one before it."""

    input_type, unit, statistic_count, is_volume_dependent, needs_previous_point = "nothing", "seconds", 3, True, True

    @override
    def compute_contribution(self, timestamps_ms: IntArray, values: FloatArray) -> Contribution:
        # Partitions interleave, so gaps are known only after merging. Each bucket keeps its first and last timestamp.
        float_timestamps_ms = timestamps_ms.astype(np.float64)
        return self._to_buckets(timestamps_ms), [float_timestamps_ms, float_timestamps_ms]

    def _to_buckets(self, timestamps_ms: IntArray) -> IntArray:
        return timestamps_ms // max(self.window_ms // 1000, 1)

    @override
    def combine_stats(self, stats: FloatArray, key_indices: IntArray, key_count: int) -> FloatArray:
        first = -_compute_max_by_key(-stats[1], key_indices, key_count)
        last = _compute_max_by_key(stats[2], key_indices, key_count)
        return np.stack([np.bincount(key_indices, stats[0], key_count), first, last])

    @override
    def compute_values(self, aggregates: Aggregates, group_count: int, end_ms: int) -> FloatArray:
        aggregates = self.merge_aggregates(aggregates.with_slice_start(0))
        count, first, last = aggregates.stats
        gaps = np.where(count > 1, (last - first) / (count - 1), -np.inf)
        is_same_group = aggregates.group_ids[1:] == aggregates.group_ids[:-1]
        gaps_between_buckets = np.where(is_same_group, first[1:] - last[:-1], -np.inf)
        gaps[1:] = np.maximum(gaps[1:], gaps_between_buckets)
        max_gaps = _compute_max_by_key(gaps, aggregates.group_ids, group_count)
        return np.where(np.isfinite(max_gaps), max_gaps / 1000, np.nan)

    @override
    def compact_expired(self, aggregates: Aggregates) -> Aggregates:
        zeros = np.zeros(len(aggregates), np.int64)
        newest = self.merge_aggregates(Aggregates(zeros, aggregates.group_ids, zeros, aggregates.stats))
        last = newest.stats[2]
        buckets, stats = self._to_buckets(last.astype(np.int64)), np.stack([np.ones_like(last), last, last])
        return Aggregates(newest.slice_starts_ms, newest.group_ids, buckets, stats)


class _Quantile(Measure):
    """Counts values in buckets that each span 2%, so the result is within 1% of a true value."""

    statistic_count = 1
    percentile: ClassVar[int]
    _BUCKET_RATIO = 1.01 / 0.99
    _BUCKET_OFFSET = 40_000  # puts the smallest float's bucket above that of zero

    @override
    def compute_contribution(self, timestamps_ms: IntArray, values: FloatArray) -> Contribution:
        magnitudes = np.abs(np.where(values == 0, 1, values))
        buckets = np.ceil(np.log(magnitudes) / np.log(self._BUCKET_RATIO)) + self._BUCKET_OFFSET
        return (np.sign(values) * buckets).astype(np.int64), []

    @override
    def compute_values(self, aggregates: Aggregates, group_count: int, end_ms: int) -> FloatArray:
        aggregates, result = self.merge_aggregates(aggregates.with_slice_start(0)), np.full(group_count, np.nan)
        totals = np.bincount(aggregates.group_ids, aggregates.stats[0], group_count)
        nonempty_groups = np.flatnonzero(totals)
        target_ranks = (np.cumsum(totals) - totals + np.ceil(totals * self.percentile / 100))[nonempty_groups]
        buckets = aggregates.buckets[np.searchsorted(np.cumsum(aggregates.stats[0]), target_ranks)]
        magnitudes = self._BUCKET_RATIO ** (np.abs(buckets) - self._BUCKET_OFFSET)
        result[nonempty_groups] = np.sign(buckets) * 0.99 * magnitudes
        return result


class P50(_Quantile):
    """The median of a field."""

    percentile = 50


class P95(_Quantile):
    """The 95th percentile of a field."""

    percentile = 95


class P99(_Quantile):
    """The 99th percentile of a field."""

    percentile = 99


class Distinct(Measure):
    """The number of different values of a field. Exact below 4,096, and then within about 1.6%."""

    input_type, statistic_count, is_volume_dependent = "hash", 1, True
    _SKETCH_SIZE = 4096  # a k-minimum-values sketch: the largest of the smallest hashes estimates the distinct count
    _HASH_RANGE = 2**44

    @override
    def compute_contribution(self, timestamps_ms: IntArray, values: FloatArray) -> Contribution:
        return (values * self._HASH_RANGE).astype(np.int64), []

    @override
    def merge_aggregates(self, aggregates: Aggregates) -> Aggregates:
        aggregates = super().merge_aggregates(aggregates)
        if len(aggregates) <= self._SKETCH_SIZE:
            return aggregates
        surplus: Mask = np.zeros(len(aggregates), bool)
        later, earlier = slice(self._SKETCH_SIZE, None), slice(None, -self._SKETCH_SIZE)
        same_group = aggregates.group_ids[later] == aggregates.group_ids[earlier]
        same_time = aggregates.slice_starts_ms[later] == aggregates.slice_starts_ms[earlier]
        surplus[later] = same_group & same_time
        return aggregates[~surplus]

    @override
    def compute_values(self, aggregates: Aggregates, group_count: int, end_ms: int) -> FloatArray:
        aggregates = self.merge_aggregates(aggregates.with_slice_start(0))
        hash_counts = np.bincount(aggregates.group_ids, minlength=group_count)
        max_hashes = _compute_max_by_key(aggregates.buckets.astype(float), aggregates.group_ids, group_count)
        estimate = np.maximum(np.round((self._SKETCH_SIZE - 1) * self._HASH_RANGE / max_hashes), self._SKETCH_SIZE)
        return np.where(hash_counts == 0, np.nan, np.where(hash_counts < self._SKETCH_SIZE, hash_counts, estimate))


MEASURES: dict[str, type[Measure]] = {
    "count": Count,
    "sum": Sum,
    "mean": Mean,
    "min": Min,
    "max": Max,
    "stddev": Stddev,
    "p50": P50,
    "p95": P95,
    "p99": P99,
    "distinct": Distinct,
    "null_rate": NullRate,
    "fail_rate": FailRate,
    "age": Age,
    "gap": Gap,
}


def _compute_max_by_key(values: FloatArray, key_indices: IntArray, key_count: int) -> FloatArray:
    maxima = np.full(key_count, -np.inf)
    np.maximum.at(maxima, key_indices, values)
    return maxima
