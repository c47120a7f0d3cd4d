"""The resolver's lookups for `exists_in`. Unlike the gate's, they scan the other topic where the index cannot tell."""

from collections.abc import Callable, Iterator

import numpy as np

from streamdq.core.batch import IntArray, Mask, build_mask
from streamdq.core.engine import Engine
from streamdq.core.quarantine import QuarantinedBatch
from streamdq.core.references import Lookups, Status, extract_lookups
from streamdq.core.units import to_datetime
from streamdq.core.verdicts import Verdicts
from streamdq.gate.deferred_scan import MAX_SCANNED_OFFSETS, SCALE_FACTOR
from streamdq.gate.gate import Gate
from streamdq.infra.clock import get_now_ms
from streamdq.infra.kafka.router import Router
from streamdq.infra.references.index import ScanOptions

_MAX_WAIT_FRACTION = 1 / 2  # of the deferred topic's retention; the rest is for the resolver's backlog and outages


class DeferredLookups:
    """Without reference rules, no record has a lookup or waits."""

    def __init__(
        self, gate: Gate, engine: Engine, get_router: Callable[[], Router | None], throttle: Callable[[], None]
    ) -> None:
        self._gate, self._engine, self._get_router, self._throttle = gate, engine, get_router, throttle
        self._manager = gate.reference_manager
        self._scan_options = ScanOptions(
            "resolver", throttle, SCALE_FACTOR, self._read_pending_lookups, self._find_min_arrival_time
        )

    def extract_lookups(self, deferred: QuarantinedBatch) -> Iterator[Lookups]:
        """Yield those that can make a record wait, with deferred offsets as their rows."""
        for rows in self._engine.compute_row_ranges(deferred.batch) if self._manager else ():
            part = deferred.filter_rows(build_mask(list(rows), len(deferred)))
            verdicts = self._gate.evaluate_batch(part.batch, self._gate.state.latest_router, self._engine)
            is_accepted = ~verdicts.compute_rejected_mask()
            for lookups in extract_lookups(self._engine.rules.reference_rules, verdicts, part.quarantine_timestamps):
                if lookups.blocking:
                    yield lookups.select_rows(is_accepted, part.offsets)

    def find_statuses(self, lookups: Lookups) -> IntArray:
        """An override ends every wait for its rule."""
        assert self._manager
        if lookups.rule in self._gate.controls.get_overridden_rules(to_datetime(get_now_ms())):
            return np.full(len(lookups), Status.FOUND.value)
        return self._manager.find_statuses(lookups, self._scan_options)

    def check_references(self, verdicts: Verdicts, deferred: QuarantinedBatch) -> Mask:
        """Add the results to `verdicts`, and return the rows that must wait."""
        if not self._manager:
            return np.zeros(len(deferred), bool)
        return self._manager.check_references(verdicts, deferred.quarantine_timestamps, self._scan_options)

    def _find_min_arrival_time(self) -> int:
        """The deferred topic is created with the quarantine topic's retention. No ACL allows reading its own."""
        router = self._get_router()
        assert router
        return int(max(get_now_ms() - router.quarantine.config.effective_retention_ms * _MAX_WAIT_FRACTION, 0))

    def _read_pending_lookups(self, rule: str) -> Iterator[Lookups]:
        topic = self._gate.deferred_topic
        for deferred in topic.scan_records(topic.get_pending_offsets()[:MAX_SCANNED_OFFSETS], SCALE_FACTOR):
            yield from (lookups for lookups in self.extract_lookups(deferred) if lookups.rule == rule)
            self._throttle()
