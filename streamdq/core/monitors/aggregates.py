"""Mergeable summaries of records, as parallel arrays."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from streamdq.core.batch import IntArray, Mask

type FloatArray = NDArray[np.float64]
_KEY_COLUMN_COUNT = 3


@dataclass(frozen=True)
class Aggregates:
    """One row per time slice, group and bucket. A single record is also a row, so summarizing is merging."""

    slice_starts_ms: IntArray
    group_ids: IntArray
    buckets: IntArray  # 0, unless the measure is a sketch
    stats: FloatArray  # indexed by statistic, then by row; statistic 0 is the record count

    def __len__(self) -> int:
        return len(self.slice_starts_ms)

    def __getitem__(self, rows: IntArray | Mask | slice) -> Aggregates:
        return Aggregates(self.slice_starts_ms[rows], self.group_ids[rows], self.buckets[rows], self.stats[:, rows])

    @classmethod
    def create_empty(cls, statistic_count: int) -> Aggregates:
        empty_keys = np.empty(0, np.int64)
        return cls(empty_keys, empty_keys, empty_keys, np.empty((statistic_count, 0)))

    @classmethod
    def concat_parts(cls, parts: Sequence[Aggregates]) -> Aggregates:
        if len(parts) == 1:
            return parts[0]
        return cls(
            np.concatenate([part.slice_starts_ms for part in parts]),
            np.concatenate([part.group_ids for part in parts]),
            np.concatenate([part.buckets for part in parts]),
            np.concatenate([part.stats for part in parts], axis=1),
        )

    def with_slice_start(self, slice_start_ms: int) -> Aggregates:
        return Aggregates(np.full(len(self), slice_start_ms), self.group_ids, self.buckets, self.stats)

    def with_group_ids(self, group_ids: IntArray) -> Aggregates:
        return Aggregates(self.slice_starts_ms, group_ids, self.buckets, self.stats)

    def find_distinct_keys(self) -> tuple[IntArray, IntArray]:
        """Returns one row for each distinct (slice, group, bucket) key, sorted by key, and each row's key index."""
        key, key_range = np.zeros(len(self), np.int64), 1
        elapsed_ms = self.slice_starts_ms - self.slice_starts_ms.min()
        slices = elapsed_ms // max(int(np.gcd.reduce(elapsed_ms)), 1)  # small values leave key bits for a hash
        for column in (slices, self.group_ids, self.buckets):
            min_value = int(column.min())
            column_range = int(column.max()) - min_value + 1
            if key_range * column_range >= 2**63:
                key, column = np.unique(key, return_inverse=True)[1], np.unique(column, return_inverse=True)[1]
                min_value, column_range, key_range = 0, len(self), len(self)
            if column_range > 1:
                key, key_range = key * column_range + (column - min_value), key_range * column_range
        if key_range <= 8 * len(self):  # the usual case, which needs no sorting
            key_indices = (np.bincount(key) > 0).cumsum()[key] - 1
        else:
            key_indices = np.unique(key, return_inverse=True)[1]
        representative_rows = np.empty(key_indices.max() + 1, np.int64)
        representative_rows[key_indices] = np.arange(len(self))
        return representative_rows, key_indices

    def to_bytes(self) -> bytes:
        keys = np.stack([self.slice_starts_ms, self.group_ids, self.buckets]).astype("<i8")
        return keys.tobytes() + self.stats.astype("<f8").tobytes()

    @classmethod
    def from_bytes(cls, data: bytes, statistic_count: int) -> Aggregates:
        table = np.frombuffer(data, "<i8").reshape(_KEY_COLUMN_COUNT + statistic_count, -1)
        return cls(table[0], table[1], table[2], table[_KEY_COLUMN_COUNT:].view("<f8"))


def pad_array(values: FloatArray, size: int, fill_value: float) -> FloatArray:
    """Extends a per-group array to `size`, with `fill_value` for the new groups."""
    missing_count = size - len(values)
    return np.concatenate([values, np.full(missing_count, fill_value)]) if missing_count > 0 else values
