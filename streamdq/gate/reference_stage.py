"""Looks up a batch's references, and defers the records whose reference may still arrive."""

import time
from threading import Event

import numpy as np

from streamdq.core.batch import Batch, Mask
from streamdq.core.errors import Unavailable
from streamdq.core.verdicts import Verdicts, Violation
from streamdq.gate.deferral import Deferral
from streamdq.infra.dependency_status import OperationCancelled
from streamdq.infra.kafka.router import Router
from streamdq.infra.references.index import ScanOptions
from streamdq.infra.references.manager import ReferenceManager

_POLL_INTERVAL_SECONDS = 0.2
_OUTAGE_DELAY_SECONDS = 5  # after the longest `wait`


class ReferenceStage:
    """Create one for each assignment. `cancel_event` ends a wait or a scan."""

    def __init__(self, manager: ReferenceManager, deferral: Deferral, cancel_event: Event) -> None:
        self._manager, self._rules, self._deferral, self._cancel_event = manager, manager.rules, deferral, cancel_event
        self._scan_options = ScanOptions("gate", lambda: self._sleep(0))
        self._max_wait_seconds = max(reference.wait_ms for _, reference in self._rules.reference_rules) / 1000

    def check_references(self, verdicts: Verdicts, router: Router | None, read_at_ms: int) -> Mask:
        """Return the rows to defer. It is safe to call this again after an error."""
        if router is None:  # an observer cannot defer
            self._manager.check_references(verdicts, read_at_ms, can_wait=False)
            return np.zeros(len(verdicts.batch), bool)
        waiting_mask = self._manager.check_references(verdicts, read_at_ms)
        deadline = time.monotonic() + self._max_wait_seconds + _OUTAGE_DELAY_SECONDS
        while waiting_mask.any() and self._deferral.find_undeferrable_rows(verdicts.batch, waiting_mask, router).any():
            if time.monotonic() > deadline:
                topics = " or ".join(sorted({reference.topic for _, reference in self._rules.reference_rules}))
                raise Unavailable(f"newer records in {topics}, for a record that cannot be deferred", "kafka")
            self._sleep(_POLL_INTERVAL_SECONDS)
            waiting_mask = self._manager.check_references(verdicts, read_at_ms, self._scan_options)
        if waiting_mask.any():
            self._deferral.ensure_topic(router)
        return waiting_mask

    def build_deferred_batch(self, verdicts: Verdicts, waiting_mask: Mask) -> Batch:
        reasons_by_row: dict[int, list[Violation]] = {}
        for rule, reference in self._rules.reference_rules:
            outcome = verdicts.outcomes[rule.name]
            reasons = [Violation(rule=rule.name, message=f"waiting for {reference.topic}")]
            row_mask = waiting_mask & outcome.applicable & ~outcome.checked
            reasons_by_row |= dict.fromkeys(np.flatnonzero(row_mask).tolist(), reasons)
        rows: list[int] = np.flatnonzero(waiting_mask).tolist()
        reasons_by_row = {row: reasons_by_row.get(row, []) for row in rows}
        return self._deferral.topic.build_batch(verdicts.batch, reasons_by_row, self._rules.fingerprint)

    def _sleep(self, seconds: float) -> None:
        if self._cancel_event.wait(seconds) or self._manager.stop_event.is_set():
            raise OperationCancelled
