"""Claims the ids of deferred records, after a scan of the clean topic if they are late."""

from collections.abc import Callable
from contextlib import suppress

from streamdq.core.claims import IdBatch
from streamdq.core.quarantine import QuarantinedBatch
from streamdq.gate.deferred_scan import DeferredScan
from streamdq.gate.gate import Gate
from streamdq.infra.claims.manager import ClaimManager
from streamdq.infra.claims.store import ClaimResult
from streamdq.infra.references.scan import TimeSlice


class _ScanInterrupted(Exception):
    """The scan has used its time slice."""


class DeferredClaims:
    """Create one for each assignment. `sleep` and `throttle` raise if the work must stop."""

    def __init__(
        self, gate: Gate, manager: ClaimManager, sleep: Callable[[float], None], throttle: Callable[[], None]
    ) -> None:
        self._gate, self._manager, self._sleep, self._throttle = gate, manager, sleep, throttle
        self._topic_ids: list[str] = []  # of the deferred and clean topics

    def claim_ids(self, ids: IdBatch, deferred: QuarantinedBatch) -> ClaimResult:
        """The records in the result's `late_mask` must be requeued. It is safe to call this again after an error."""
        if self._gate.reference_manager:
            return self._claim_without_blocking(ids, deferred)
        scan = self._get_scan(deferred, deferred.offsets[-1], is_requeuing=False)
        scan.prepare_claims(self._sleep, self._throttle)
        return scan.claim_ids(ids, self._sleep)

    def _claim_without_blocking(self, ids: IdBatch, deferred: QuarantinedBatch) -> ClaimResult:
        """Most records waited only for a reference. A long scan for a late one must not delay them."""
        result = self._manager.claim_ids(ids)
        if not result.late_mask.any():
            return result
        scan, time_slice = self._get_scan(deferred, deferred.offsets[0], is_requeuing=True), TimeSlice()

        def throttle_or_interrupt() -> None:
            self._throttle()
            if not time_slice.count_fetch():
                raise _ScanInterrupted

        with suppress(_ScanInterrupted):
            scan.prepare_claims(self._sleep, throttle_or_interrupt)
            entry_mask = (ids.to_row_mask(result.late_mask) & scan.contains_records(deferred.batch))[ids.rows]
            if entry_mask.any():
                late_result = scan.claim_ids(ids.filter_entries(entry_mask), self._sleep, result.epoch)
                return result.merge_late_result(entry_mask, late_result)
        return result

    def _get_scan(self, deferred: QuarantinedBatch, required_offset: int, *, is_requeuing: bool) -> DeferredScan:
        gate, scan, start_offset = self._gate, self._gate.state.deferred_scan, int(deferred.offsets[0])
        if not self._topic_ids:
            topic_names = filter(None, (gate.deferred_topic.name, gate.settings.clean))
            self._topic_ids = [gate.cluster.get_topic(name).id for name in topic_names]
        is_reusable = scan and (scan.manager, scan.topic_ids) == (self._manager, self._topic_ids)
        if not (scan and is_reusable and scan.start_offset <= start_offset and required_offset < scan.expiry_offset):
            scan = DeferredScan(self._manager, gate.deferred_topic, self._topic_ids, start_offset, is_requeuing)
            gate.state.deferred_scan = scan
        return scan
