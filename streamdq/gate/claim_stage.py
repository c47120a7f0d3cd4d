"""Claims a batch's ids, and defers the records that are older than the claims in Redis."""

from threading import Event

from streamdq.core.batch import Batch, Mask
from streamdq.core.claims import IdBatch
from streamdq.core.ruleset import RuleSet
from streamdq.core.verdicts import Violation
from streamdq.gate.deferral import Deferral
from streamdq.infra.claims.late import LateClaims
from streamdq.infra.claims.manager import ClaimManager
from streamdq.infra.claims.store import FULL_HISTORY, ClaimResult
from streamdq.infra.dependency_status import OperationCancelled
from streamdq.infra.kafka.router import Router


class ClaimStage:
    """Create one for each assignment. `cancel_event` ends a scan of the clean topic."""

    def __init__(self, manager: ClaimManager, rules: RuleSet, deferral: Deferral, cancel_event: Event) -> None:
        self._manager, self._rules, self._deferral, self._cancel_event = manager, rules, deferral, cancel_event

    def claim_ids(self, ids: IdBatch, router: Router | None, required_epoch: bytes) -> ClaimResult:
        """The records in the result's `late_mask` must be deferred. It is safe to call this again after an error."""
        if router is None:  # an observer has no clean topic, so its claims are all that it knows
            return self._manager.claim_ids(ids, required_epoch, FULL_HISTORY)
        result = self._manager.claim_ids(ids, required_epoch)
        if not result.late_mask.any():
            return result
        blocking_rows = self._deferral.find_undeferrable_rows(ids.batch, ids.to_row_mask(result.late_mask), router)
        if blocking_rows.any():
            result = self._resolve_now(ids, blocking_rows[ids.rows], result)
        if result.late_mask.any():
            self._deferral.ensure_topic(router)
        return result

    def build_deferred_batch(self, ids: IdBatch, late_mask: Mask) -> Batch:
        message = "older than the claims in Redis"
        by_rule = [[Violation(rule=rule.name, message=message)] for rule, _ in self._rules.unique_rules]
        reasons = map(by_rule.__getitem__, ids.rule_indices[late_mask].tolist())
        reasons_by_row = dict(zip(ids.rows[late_mask].tolist(), reasons, strict=True))
        return self._deferral.topic.build_batch(ids.batch, reasons_by_row, self._rules.fingerprint)

    def _resolve_now(self, ids: IdBatch, entry_mask: Mask, result: ClaimResult) -> ClaimResult:
        """Return `result` with the verdicts of the records in `entry_mask`. The gate waits for this scan."""
        late_ids, late_claims = ids.filter_entries(entry_mask), LateClaims(self._manager)
        late_claims.add_ids(late_ids)
        late_result = late_claims.claim_ids(late_ids, self._raise_if_cancelled, result.epoch)
        return result.merge_late_result(entry_mask, late_result)

    def _raise_if_cancelled(self) -> None:
        if self._cancel_event.is_set():
            raise OperationCancelled
