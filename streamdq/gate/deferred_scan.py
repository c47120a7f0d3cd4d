"""Prepares the verdicts of a range of deferred records: collects their ids, and finds the owners in the clean topic."""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from streamdq.core.batch import Batch, Mask
from streamdq.core.claims import IdBatch
from streamdq.core.record_set import RecordIds, RecordSet
from streamdq.infra.claims.late import LateClaims
from streamdq.infra.claims.manager import ClaimManager
from streamdq.infra.claims.store import ClaimResult
from streamdq.infra.topics.deferred import DeferredTopic

SCALE_FACTOR = 1 / 8  # of the gate's batch size
MAX_SCANNED_OFFSETS = 2_000_000  # deferred records that share one scan of the clean topic
_BACKFILL_OFFSETS_PER_SECOND = 500
_MAX_BACKFILL_WAIT_SECONDS = 300


@dataclass
class DeferredScan:
    """It outlives the resolver's session, because errors and rebalances may recur more often than a scan can finish."""

    manager: ClaimManager
    deferred_topic: DeferredTopic
    topic_ids: list[str]  # of the deferred and clean topics, to which the offsets refer
    start_offset: int
    is_requeuing: bool  # the resolver continues during the scan, and requeues the late records

    def __post_init__(self) -> None:
        self._end_offset = self.start_offset + MAX_SCANNED_OFFSETS  # lowered once the backfill has arrived
        self._next_offset: int | None = None  # None until then
        self._wait_deadline = time.monotonic() + (0 if self.is_requeuing else _MAX_BACKFILL_WAIT_SECONDS)
        self._late_claims = LateClaims(self.manager, SCALE_FACTOR)
        self._records, self._requeued_end_offset = RecordSet(), math.inf  # only with `is_requeuing`
        self._lock = threading.Lock()  # a closed session may still be blocked in a fetch

    @property
    def expiry_offset(self) -> float:
        """The deferred offset from which records need another scan."""
        return self._requeued_end_offset if self.is_requeuing else self._end_offset

    def contains_records(self, batch: Batch) -> Mask:
        """Match by source position, because a requeued record has a new offset."""
        return self._records.contains_records(RecordIds.from_batch(batch))

    def prepare_claims(self, sleep: Callable[[float], None], throttle: Callable[[], None]) -> None:
        """Finish the scan. Both callbacks may raise, and the next call then continues it."""
        with self._lock:
            if self._next_offset is None:
                self._wait_for_backfill(sleep)
                self._next_offset = self.start_offset
            if offsets := range(self._next_offset, self._end_offset):
                engine = self.manager.create_id_engine()
                for deferred in self.deferred_topic.scan_records(offsets, SCALE_FACTOR):
                    self._late_claims.add_ids(engine.read_source_ids(deferred.batch))
                    if self.is_requeuing:
                        self._records.add_records(RecordIds.from_batch(deferred.batch))
                    self._next_offset = int(deferred.offsets[-1]) + 1
                    throttle()
                self._next_offset = self._end_offset
            # Only the first scan is throttled, or a later one might never reach the end of a busy topic.
            self._late_claims.ensure_scanned(throttle)
            if self.is_requeuing and self._requeued_end_offset == math.inf:
                self._requeued_end_offset = self.deferred_topic.get_pending_offsets().stop

    def claim_ids(self, ids: IdBatch, sleep: Callable[[float], None], required_epoch: bytes = b"") -> ClaimResult:
        """Call `prepare_claims` first."""
        with self._lock:
            return self._late_claims.claim_ids(ids, partial(sleep, 0), required_epoch)

    def _wait_for_backfill(self, sleep: Callable[[float], None]) -> None:
        """Waiting saves scans, and leaves the gate more CPU."""
        end_offset = self.deferred_topic.get_pending_offsets().stop
        while end_offset < self._end_offset and time.monotonic() < self._wait_deadline:
            sleep(1)
            previous_end_offset, end_offset = end_offset, self.deferred_topic.get_pending_offsets().stop
            if end_offset - previous_end_offset < _BACKFILL_OFFSETS_PER_SECOND:
                break
        self._end_offset = min(end_offset, self._end_offset)
