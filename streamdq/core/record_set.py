"""A set of Kafka records, at 16 bytes per record, with batch lookup and insertion."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike, NDArray

from streamdq.core.batch import Batch, IntArray, Mask

# (offset, timestamp) pairs. NumPy sorts and searches complex numbers as pairs, much faster than structured arrays.
type _Pairs = NDArray[np.complex128]


class RecordIds:
    """Identifies records of `topic`. The timestamp distinguishes records at one offset of a recreated topic."""

    def __init__(self, topic: str, partitions: ArrayLike, offsets: ArrayLike, timestamps: ArrayLike = 0) -> None:
        self.topic = topic
        self.partitions = np.asarray(partitions, np.int64)
        self.pairs: _Pairs = np.asarray(offsets, np.float64) + 1j * np.asarray(timestamps, np.float64)

    @classmethod
    def from_batch(cls, batch: Batch) -> RecordIds:
        return cls(batch.origin, batch.partitions or (), batch.offsets or (), batch.timestamps or ())

    def iter_partitions(self) -> Iterator[tuple[tuple[str, int], IntArray]]:
        for partition in np.unique(self.partitions).tolist():
            yield (self.topic, partition), np.flatnonzero(self.partitions == partition)


class RecordSet:
    def __init__(self) -> None:
        self._sorted_runs: dict[tuple[str, int], list[_Pairs]] = {}  # each run is over twice as long as the next

    def __bool__(self) -> bool:
        return bool(self._sorted_runs)

    def contains_records(self, records: RecordIds) -> Mask:
        is_present = np.zeros(len(records.pairs), bool)
        for key, rows in records.iter_partitions():
            is_present[rows] = self._contains_pairs(key, records.pairs[rows])
        return is_present

    def add_records(self, records: RecordIds) -> Mask:
        """Return the mask of the new records. Of two equal records, only the first is new."""
        added = np.zeros(len(records.pairs), bool)
        for key, rows in records.iter_partitions():
            pairs, first_indices = np.unique(records.pairs[rows], return_index=True)
            is_new = ~self._contains_pairs(key, pairs)
            added[rows[first_indices[is_new]]] = True
            runs, run = self._sorted_runs.setdefault(key, []), pairs[is_new]
            while runs and len(runs[-1]) <= 2 * len(run):
                run = np.sort(np.concatenate([runs.pop(), run]), kind="stable")
            if len(run):
                runs.append(run)
        return added

    def _contains_pairs(self, key: tuple[str, int], pairs: _Pairs) -> Mask:
        is_present = np.zeros(len(pairs), bool)
        for run in self._sorted_runs.get(key, ()):
            is_present |= run.take(run.searchsorted(pairs), mode="clip") == pairs
        return is_present
