"""Applies fixes to open records and re-evaluates every rule except uniqueness and `exists_in`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from streamdq.core.batch import Batch, build_mask
from streamdq.core.engine import Engine
from streamdq.core.errors import StreamdqError, format_suggestion
from streamdq.core.quarantine import QuarantinedBatch
from streamdq.core.ruleset import DECODE_RULE, DELIVER_RULE, MASK_RULE, RuleSet
from streamdq.core.verdicts import Verdicts
from streamdq.infra.clock import get_now_ms
from streamdq.infra.kafka.router import Router
from streamdq.replay.candidates import Candidates
from streamdq.replay.diff import RecordDiffer
from streamdq.replay.fixes import compile_fix
from streamdq.replay.messages import Example, Request, Result
from streamdq.replay.references import ReplayReferences

_MAX_EXAMPLES = 5
_ALLOW_DUPLICATES_OPTION = "--allow-duplicates (over HTTP, 'allow_duplicates')"


class ReplayEvaluator:
    def __init__(self, engine: Engine, request: Request, result: Result, references: ReplayReferences) -> None:
        _check_waivers(request, engine.rules)
        self._engine, self._waived_rules, self._result = engine, request.waive, result
        self._references = references
        self._fixes = [compile_fix(text, engine, sql_only=request.sql_only) for text in request.fixes]
        self._differ = RecordDiffer(engine, self._fixes)

    def iter_candidates(self, quarantined: QuarantinedBatch, router: Router) -> Iterator[Candidates]:
        for rows in self._engine.compute_row_ranges(quarantined.batch):
            yield self._select_candidates(quarantined.filter_rows(build_mask(list(rows), len(quarantined))), router)

    def _select_candidates(self, quarantined: QuarantinedBatch, router: Router) -> Candidates:
        """Return the records that pass after the fixes, and count the others in the result."""
        self._result.selected += len(quarantined)
        quarantined = self._exclude_rows(quarantined, "incomplete", quarantined.batch.unreadable)
        batch = quarantined.batch
        for fix in self._fixes:
            batch, errors_by_row = fix.apply_to_batch(batch)
            quarantined = self._exclude_rows(quarantined, "fix", errors_by_row)
            batch = batch.filter_rows(~build_mask(list(errors_by_row), len(batch)))
        verdicts = self._engine.evaluate_batch(batch, sampling_values=quarantined.batch.values)
        verdicts.waive_rules(self._waived_rules)
        router.check_deliverable(verdicts, get_now_ms())
        if self._fixes:
            self._record_changes(quarantined.batch, verdicts)
        rejected = verdicts.compute_rejected_mask()
        self._references.add_candidates(verdicts, ~rejected)
        self._result.still_failing += int(rejected.sum())
        for rule, outcome in verdicts.outcomes.items():
            if outcome.blocking and len(rows := np.flatnonzero(outcome.failed)):
                self._result.record_open_reason("rule", rule, len(rows), batch.format_position(int(rows[0])))
        ids = self._engine.extract_ids(verdicts)
        return Candidates(replace(quarantined, batch=verdicts.clean_batch), ids).filter_rows(~rejected)

    def _exclude_rows(
        self, quarantined: QuarantinedBatch, reason_type: str, reasons: Mapping[int, str]
    ) -> QuarantinedBatch:
        rows_by_reason = defaultdict(list)
        for row, reason in sorted(reasons.items()):
            rows_by_reason[reason].append(row)
        for reason, rows in rows_by_reason.items():
            self._result.record_open_reason(reason_type, reason, len(rows), quarantined.batch.format_position(rows[0]))
        self._result.still_failing += len(reasons)
        return quarantined.filter_rows(~build_mask(list(reasons), len(quarantined)))

    def _record_changes(self, before: Batch, verdicts: Verdicts) -> None:
        after, examples = verdicts.batch, self._result.examples
        value_pairs = zip(before.values, after.values, strict=True)
        changed_rows = [row for row, (old_value, new_value) in enumerate(value_pairs) if old_value != new_value]
        self._result.fixed += len(changed_rows)
        for row in changed_rows[: _MAX_EXAMPLES - len(examples)]:
            failing = [rule for rule, outcome in verdicts.outcomes.items() if outcome.blocking and outcome.failed[row]]
            changes = self._differ.compute_changes(before, after, row)
            examples.append(Example(before.format_position(row), changes, failing))


def _check_waivers(request: Request, rules: RuleSet) -> None:
    unique_rule_names = {rule.name for rule, unique in rules.unique_rules if not unique.max_count}
    for name in request.waive:
        if name in (DECODE_RULE, DELIVER_RULE) or (name == MASK_RULE and rules.masks):
            raise StreamdqError(f"'{name}' cannot be waived; repair those records with a fix")
        if name not in rules.names:
            raise StreamdqError(f"there is no rule '{name}' to waive{format_suggestion(name, rules.names)}")
        if name in unique_rule_names and not request.allow_duplicates:
            raise StreamdqError(f"waiving {name} can duplicate ids in the clean topic; set {_ALLOW_DUPLICATES_OPTION}")
    if request.allow_duplicates and unique_rule_names.isdisjoint(request.waive):
        raise StreamdqError(f"{_ALLOW_DUPLICATES_OPTION} requires waiving a uniqueness rule")
    if request.waive and not request.reason:
        raise StreamdqError("waiving a rule needs a reason, which is kept in the ledger")
