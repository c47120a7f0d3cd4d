"""Accumulates the scalar values of one field.

Values are first only counted, which runs in C. Statistics are computed on flush, once per distinct value.
"""

from collections import Counter
from datetime import date, time
from decimal import Decimal
from math import isfinite
from operator import ne
from typing import Any
from uuid import UUID

import numpy as np
import polars as pl
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from streamdq.analysis.profile import sketches, text
from streamdq.analysis.profile.model import Distribution, Scalar
from streamdq.analysis.profile.sketches import MAX_TEXT_LENGTH, SAMPLE_SIZE, QuantileSketch, truncate_text
from streamdq.core.batch import IntArray
from streamdq.core.fieldtypes import NumberType

PAIR_STRIDE = 8  # one value in this many is compared with the next
_LARGE_INTEGER_THRESHOLD = 2**64
_CHARACTERS_PER_VALUE = 100  # text counts against `capacity` at this rate, so that long values are flushed sooner


class ScalarAccumulator:
    def __init__(self, cell_format: text.CellFormat | None) -> None:
        """`cell_format` is set if all values are text, which is then also parsed as numbers and booleans."""
        self.type_counts: Counter[str] = Counter()
        self.number_sketch = QuantileSketch()
        self.timestamp_sketch = QuantileSketch()
        self.length_sketch = QuantileSketch()
        self.frequencies = sketches.FrequencySketch()
        self.pair_count = self.change_count = 0
        self.normalizer: text.CellNormalizer | None = None
        self._cell_format, self._sample = cell_format, sketches.ReservoirSample()
        self._pending_text_counts: Counter[str] = Counter()
        self._pending_number_counts: Counter[float] = Counter()
        self._pending_character_count = 0
        self._exact_bounds: tuple[float, float] | None = None
        self._is_normalizer_detected = False

    def add_values(self, value_type: type, values: list[Any], capacity: int) -> None:
        """All `values` must be of `value_type`. `capacity` is the maximum number of distinct values to keep."""
        if issubclass(value_type, date | time | UUID):  # typed formats decode these; JSON encodes them as text
            values, value_type = list(map(value_type.isoformat if issubclass(value_type, date) else str, values)), str
        if value_type is str:
            self._pending_text_counts.update(values)
            self._pending_character_count += sum(map(len, values))
        elif value_type in (int, float, Decimal):
            if not (are_finite_and_small := _are_finite_and_small(value_type, values)):
                values = self._filter_finite(value_type, values)
            self.type_counts["integer" if value_type is int else "number"] += len(values)
            self._pending_number_counts.update(values if are_finite_and_small else map(_to_counter_key, values))
        elif value_type in (bool, bytes):
            self._add_booleans_or_bytes(value_type, values, capacity)
            return
        else:
            self.type_counts["other"] += len(values)
            return
        self._sample.add_values(values)
        next_values = values[1::PAIR_STRIDE]
        self.pair_count += len(next_values)
        self.change_count += sum(map(ne, values[::PAIR_STRIDE], next_values, strict=False))
        pending_count = len(self._pending_text_counts) + len(self._pending_number_counts)
        if pending_count > capacity or self._pending_character_count > capacity * _CHARACTERS_PER_VALUE:
            self.flush_pending_counts(capacity)

    def flush_pending_counts(self, capacity: int) -> None:
        if self._pending_text_counts:
            self._flush_texts(list(self._pending_text_counts), _to_count_array(self._pending_text_counts), capacity)
        if self._pending_number_counts:
            numbers, counts = list(self._pending_number_counts), _to_count_array(self._pending_number_counts)
            floats = np.array(numbers, np.float64) + 0.0  # normalizes -0.0 to 0.0
            self.number_sketch.add_numbers(floats, counts)
            self._extend_bounds(_from_counter_key(min(numbers)), _from_counter_key(max(numbers)))
            # Distinct integers can share a float (if large) or a hash (if small), but not both. 3 and 3.0 share both.
            hashes = np.fromiter(map(hash, numbers), np.int64, len(numbers))
            self.frequencies.add_counts(numbers, counts, pl.DataFrame([hashes, floats]).hash_rows(), capacity)
        self._pending_text_counts, self._pending_number_counts, self._pending_character_count = Counter(), Counter(), 0

    def build_number_distribution(self) -> Distribution | None:
        return self.number_sketch.build_distribution(exact_bounds=self._exact_bounds)

    def get_top_values(self, type_name: str | None) -> list[tuple[Scalar, int]]:
        top_counts = self.frequencies.counts.most_common(SAMPLE_SIZE)
        most_common = [(self._to_output_value(value, type_name), count) for value, count in top_counts]
        if self._cell_format is None or type_name == "string":
            return most_common
        merged_counts: Counter[Scalar] = Counter()  # 1.5 and 1.50 are one number
        for value, count in most_common:
            merged_counts[value] += count
        return merged_counts.most_common()

    def get_sample(self, type_name: str | None) -> list[Scalar]:
        return [self._to_output_value(value, type_name) for value in self._sample.compact_values()]

    def _to_output_value(self, value: Any, type_name: str | None) -> Any:
        if type(value) is tuple:
            return value[0]
        if self._cell_format is None or type(value) is not str or type_name == "string":
            return _from_counter_key(value)
        parsed_value = text.parse_cell(self.normalizer(value) if self.normalizer else value, type_name)
        return value if type(parsed_value) is str and parsed_value.startswith("'") else parsed_value

    def _filter_finite(self, value_type: type, values: list[Any]) -> list[Any]:
        convert = NumberType().convert
        finite = [float(value) if value_type is Decimal else value for value in values if convert(value) is not None]
        self.type_counts["other"] += len(values) - len(finite)
        return finite

    def _add_booleans_or_bytes(self, value_type: type, values: list[Any], capacity: int) -> None:
        """The counter keys are tuples, which distinguishes True from 1, and bytes from their hex text."""
        self.type_counts["boolean" if value_type is bool else "bytes"] += len(values)
        counter = Counter(values)
        if value_type is bool:
            keys: list[Any] = [(value,) for value in counter]
            self._sample.add_values(values)
        else:
            keys = [(truncate_text(f"0x{raw[:MAX_TEXT_LENGTH].hex()}"), xxh3_64_hexdigest(raw)) for raw in counter]
            self.length_sketch.add_numbers(list(map(len, counter)), _to_count_array(counter))
        self.frequencies.add_counts(keys, _to_count_array(counter), pl.Series(list(map(repr, keys))), capacity)

    def _flush_texts(self, texts: list[str], counts: IntArray, capacity: int) -> None:
        series = pl.Series(texts, dtype=pl.String)
        lengths = series.str.len_chars().to_numpy()
        self.length_sketch.add_numbers(lengths, counts)
        keys: list[Any] = list(texts)
        for index in np.flatnonzero(lengths > MAX_TEXT_LENGTH).tolist():
            keys[index] = (truncate_text(texts[index]), xxh3_64_hexdigest(texts[index].encode()))
        self.frequencies.add_counts(keys, counts, series, capacity)
        non_string_count = 0
        if self._cell_format:
            series = self._normalize_cells(self._cell_format, texts, series).str.strip_chars()
            non_string_count += self._add_numeric_and_boolean_cells(series, counts)
        timestamps_ms = text.parse_timestamps_us(series) / 1000
        timestamp_mask = ~np.isnan(timestamps_ms)
        self.timestamp_sketch.add_numbers(timestamps_ms[timestamp_mask], counts[timestamp_mask])
        self.type_counts["timestamp"] += int(counts[timestamp_mask].sum())
        self.type_counts["string"] += int(counts[~timestamp_mask].sum()) - non_string_count

    def _normalize_cells(self, cell_format: text.CellFormat, texts: list[str], series: pl.Series) -> pl.Series:
        if not self._is_normalizer_detected:
            self.normalizer, self._is_normalizer_detected = cell_format.detect_normalizer(texts), True
        return pl.Series(list(map(self.normalizer, texts)), dtype=pl.String) if self.normalizer else series

    def _add_numeric_and_boolean_cells(self, series: pl.Series, counts: IntArray) -> int:
        """Returns the number of cells that are numbers or booleans."""
        numbers, integer_mask = text.parse_numbers(series)
        numeric_mask = ~np.isnan(numbers)
        fraction_mask = numeric_mask & ~integer_mask.to_numpy()
        if numeric_mask.any():
            self.number_sketch.add_numbers(numbers[numeric_mask], counts[numeric_mask])
            if len(integers := series.filter(integer_mask).cast(pl.Int128)):
                self._extend_bounds(integers.min(), integers.max())
            if len(fractions := numbers[fraction_mask]):
                self._extend_bounds(float(fractions.min()), float(fractions.max()))
        masks_by_type = {"integer": integer_mask.to_numpy(), "number": fraction_mask}
        type_counts = {name: int(counts[mask].sum()) for name, mask in masks_by_type.items()}
        type_counts["boolean"] = int(counts[text.match_booleans(series).to_numpy()].sum())
        self.type_counts.update(type_counts)
        return sum(type_counts.values())

    def _extend_bounds(self, low: Any, high: Any) -> None:
        previous_low, previous_high = self._exact_bounds or (low, high)
        self._exact_bounds = min(previous_low, low), max(previous_high, high)


def _to_count_array(counter: Counter[Any]) -> IntArray:
    return np.fromiter(counter.values(), np.int64, len(counter))


def _are_finite_and_small(value_type: type, numbers: list[Any]) -> bool:
    if value_type is float:
        return isfinite(sum(numbers))
    return value_type is int and max(-min(numbers), max(numbers)) < _LARGE_INTEGER_THRESHOLD


class _LargeInteger(int):
    """Python hashes integers modulo a prime, so counting multiples of that prime would take quadratic time."""

    def __hash__(self) -> int:
        return xxh3_64_intdigest(hex(self).encode())


def _to_counter_key(number: float) -> float:
    return _LargeInteger(number) if type(number) is int and abs(number) >= _LARGE_INTEGER_THRESHOLD else number


def _from_counter_key(value: Any) -> Any:
    return int(value) if type(value) is _LargeInteger else value
