"""Claims ids that are older than the claims in Redis, by looking them up in the clean topic."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from streamdq.core.batch import Batch, IntArray, Mask
from streamdq.core.claims import GRACE_PERIOD_MS, HISTORY_GONE, IdBatch
from streamdq.core.memory_claims import MemoryClaims
from streamdq.infra.claims.counted_owners import CountedOwners
from streamdq.infra.claims.digests import DigestIndex
from streamdq.infra.claims.manager import ClaimManager
from streamdq.infra.claims.store import NO_HISTORY, ClaimResult

# Redis has the owners that reached the clean topic after a scan, for the grace period or until the epoch ends.
_MAX_SCAN_AGE_SECONDS = GRACE_PERIOD_MS / 2000


@dataclass
class _Scan:
    epoch: bytes
    start_time: float
    unread_ranges: dict[int, range]
    batches: Iterator[tuple[Batch, list[IdBatch]]] | None = None  # set while the scan is suspended


class LateClaims:
    """Reads the clean topic once for many records, and stores only the owners of their ids.

    `on_fetch` runs after each fetch. If it or the scan raises, the next call continues from the same offsets.
    """

    def __init__(self, manager: ClaimManager, scale_factor: float = 1) -> None:
        assert manager.backend.logs
        self._manager, self._history, self._scale_factor = manager, manager.backend.logs.clean, scale_factor
        self._horizon_ms = self._history.compute_horizon()
        self._since_ms, self._until_ms, self._prefixes = NO_HISTORY, 0, list[IntArray]()
        self._owners, self._counted_owners = MemoryClaims(), CountedOwners()
        self._next_offsets: dict[int, int] | None = None
        self._unfinished_scan: _Scan | None = None
        self._scan_epoch, self._scan_time = b"", 0.0

    def add_ids(self, ids: IdBatch) -> None:
        """Add every id for `claim_ids`, before the first scan."""
        if len(ids := ids.filter_entries(self._find_scanned_entries(ids))):
            self._prefixes.append(ids.digest_prefixes)
            since_ms, until_ms = ids.compute_period()
            self._since_ms, self._until_ms = min(self._since_ms, since_ms), max(self._until_ms, until_ms)

    def ensure_scanned(self, on_fetch: Callable[[], None]) -> None:
        """Run the first and longest scan now. `claim_ids` then reads only newer records."""
        if not self._scan_epoch:
            self._scan_to_end(self._manager.get_epoch(), on_fetch)

    def claim_ids(self, ids: IdBatch, on_fetch: Callable[[], None], required_epoch: bytes = b"") -> ClaimResult:
        """An id whose period the clean topic no longer covers gets the owner `HISTORY_GONE`."""
        epoch = required_epoch or self._manager.get_epoch()
        while epoch != self._scan_epoch or time.monotonic() - self._scan_time > _MAX_SCAN_AGE_SECONDS:
            self._scan_to_end(epoch, on_fetch)
        owners = self._owners.claim_ids(replace(ids, claim_mask=np.zeros(len(ids), bool)))
        self._manager.restore_owners(self._counted_owners.iter_owners(ids), epoch)
        result = self._manager.claim_ids(ids.unclaim(ids.find_blocking_duplicates(owners)), epoch, self._horizon_ms)
        too_old = dict.fromkeys(np.flatnonzero(result.late_mask).tolist(), HISTORY_GONE)
        return replace(
            result,
            duplicates=too_old | owners | result.duplicates,
            late_mask=np.zeros(len(ids), bool),
            unverified_mask=result.unverified_mask & ~self._find_scanned_entries(ids),
        )

    def _find_scanned_entries(self, ids: IdBatch) -> Mask:
        return ids.blocking & ~ids.find_older_entries(self._horizon_ms)

    @cached_property
    def _digest_index(self) -> DigestIndex:
        prefixes, self._prefixes = self._prefixes, []
        return DigestIndex(prefixes)

    def _scan_to_end(self, epoch: bytes, on_fetch: Callable[[], None]) -> None:
        """An unfinished scan keeps its epoch and end offsets, or it might never reach the end of a busy topic."""
        history, start_time = self._history, time.monotonic()
        if self._since_ms == NO_HISTORY:
            self._scan_epoch, self._scan_time = epoch, start_time
            return
        scan = self._unfinished_scan = self._unfinished_scan or _Scan(
            epoch, start_time, history.get_ranges(self._next_offsets or history.find_offsets_since(self._since_ms))
        )
        ranges = scan.unread_ranges
        batches = scan.batches or history.scan_ids(dict(ranges), self._since_ms, self._until_ms, self._scale_factor)
        scan.batches = None
        for batch, id_batches in batches:
            for ids in id_batches:
                _, match_mask = self._digest_index.find_indices(ids.digest_prefixes)
                self._owners.add_owners(ids.filter_entries(match_mask & ~ids.counted_mask))
                self._counted_owners.add_owners(ids.filter_entries(match_mask))
            ranges |= {key: range(offset, ranges[key].stop) for key, offset in batch.compute_next_offsets().items()}
            scan.batches = batches  # keeps the client, because a new one starts with the smallest fetch size
            on_fetch()
            scan.batches = None
        # Retention may have deleted records before the scan reached them.
        self._horizon_ms = max(self._horizon_ms, history.compute_horizon())
        self._next_offsets = {partition: offsets.stop for partition, offsets in ranges.items()}
        self._scan_epoch, self._scan_time, self._unfinished_scan = scan.epoch, scan.start_time, None
