"""Uniqueness as ownership: the first record to claim an id owns it, and any other record with it is a duplicate.

Under `max_count`, an id has several owners, and a duplicate is a record that would put too many in one window.
"""

from array import array
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamdq.core.batch import Batch, IntArray, Mask, build_mask
from streamdq.core.units import MINUTE_MS

NO_TIMESTAMP = np.iinfo(np.int64).min  # a record without a timestamp is within every window
MAX_MISSING_TIMESTAMP = 1  # Kafka's -1 and 0, and the 1 that replaces 0 in the clean topic
GRACE_PERIOD_MS = 10 * MINUTE_MS  # claims outlive their window by this much, so that few records are deferred
# For a compacted clean topic, which rules out deferral. It is also the default margin of its compaction lag.
COMPACTED_GRACE_PERIOD_MS = 60 * MINUTE_MS
HISTORY_GONE = ""  # replaces the owner's position if the clean topic no longer covers the record's window


@dataclass(frozen=True)
class IdBatch:
    """A batch's ids, one entry per record and uniqueness rule, in the order of the records."""

    batch: Batch
    applicable_masks: list[Mask]  # for each rule, the rows that its `when` and `sample` select
    rows: IntArray
    rule_indices: IntArray  # indexes into `RuleSet.unique_rules`
    digests: NDArray[np.void]  # 16 bytes each
    timestamps_ms: IntArray
    windows_ms: IntArray
    max_counts: IntArray  # 0 for `unique_within`
    blocking: Mask  # if this id is a duplicate, the record claims none of its ids
    claim_mask: Mask  # the record passed every other rule; otherwise its id is only looked up

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def digest_prefixes(self) -> IntArray:
        """64 bits of each digest, distinct for each rule."""
        return np.add(self.digests.view(np.int64)[::2], self.rule_indices)

    @property
    def counted_mask(self) -> Mask:
        """The entries of `max_count` rules."""
        return np.greater(self.max_counts, 0)

    def compute_period(self) -> tuple[int, int]:
        """Return bounds on the timestamps that are within a window of any entry. There must be one."""
        window_ms, limits = int(self.windows_ms.max()), np.iinfo(np.int64)
        since_ms, until_ms = int(self.timestamps_ms.min()) - window_ms, int(self.timestamps_ms.max()) + window_ms
        return max(since_ms, limits.min), min(until_ms, limits.max)

    def find_older_entries(self, horizons_ms: IntArray | int) -> Mask:
        """Return the entries whose window starts before their horizon. A horizon of 0 is none."""
        has_times: Mask = np.minimum(self.timestamps_ms, horizons_ms) > MAX_MISSING_TIMESTAMP
        return has_times & np.less(self.timestamps_ms - self.windows_ms + 1, horizons_ms)

    def find_blocking_duplicates(self, duplicate_entries: Collection[int]) -> Mask:
        return build_mask(list(duplicate_entries), len(self)) & self.blocking

    def to_row_mask(self, entry_mask: Mask) -> Mask:
        return build_mask(self.rows[entry_mask], len(self.batch))

    def unclaim(self, entry_mask: Mask) -> IdBatch:
        """Return a copy in which the records with an entry in `entry_mask` only look their ids up."""
        return replace(self, claim_mask=self.claim_mask & ~self.to_row_mask(entry_mask)[self.rows])

    def filter_entries(self, mask: Mask) -> IdBatch:
        """Filter the per-entry arrays. `batch` and `applicable_masks` are unchanged."""
        arrays: dict[str, Any] = {name: value[mask] for name, value in vars(self).items() if type(value) is np.ndarray}
        return replace(self, **arrays)

    def drop_records(self) -> IdBatch:
        """Return a copy whose batch has one row per entry, with only its position."""
        batch, rows = self.batch, self.rows
        offsets, partitions = (
            array("q", column[rows].tobytes()) for column in (batch.offset_array, batch.partition_array)
        )
        positions = Batch(range(len(rows)), batch.origin, offsets, partitions)
        return replace(self, batch=positions, applicable_masks=[], rows=np.arange(len(rows)))


# Claims ids in order. Returns the position of the owner for each entry whose id another record owns.
type ClaimFunction = Callable[[IdBatch], dict[int, str]]
