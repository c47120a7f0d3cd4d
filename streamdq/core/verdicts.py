"""The results of evaluating rules on a batch."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import TypedDict

import numpy as np

from streamdq.core.batch import Batch, Mask, build_mask
from streamdq.core.ruleset import MASK_RULE
from streamdq.core.table import Table

_MAX_UNSHARED_VIOLATIONS = 50_000  # for one batch; each is a dict of about 250 bytes


class Violation(TypedDict):
    rule: str
    message: str


@dataclass(frozen=True, slots=True)
class Verdict:
    """`valid` if the gate would send the record to the clean topic. `violations` includes warnings.

    `unchecked` names the rules that lacked a Kafka key, header or timestamp, the ids of the record's time, or a schema.
    """

    valid: bool
    violations: list[Violation]
    unchecked: list[str] = field(default_factory=list, compare=False)

    def __bool__(self) -> bool:
        return self.valid


@dataclass(frozen=True)
class Outcome:
    """One rule's result, by row."""

    rule: str
    blocking: bool
    applicable: Mask  # selected by `when` and `sample`
    checked: Mask  # applicable, and the rule had a value to test
    failed: Mask
    explain: Callable[[list[int]], list[str]]  # a message for each of the given failed rows
    indeterminate: Mask | None = None  # lacks an input other than the record's value, such as the Kafka key

    @classmethod
    def from_reasons(cls, rule: str, checked: Mask, reasons: Mapping[int, str]) -> Outcome:
        """Return the outcome of a blocking rule from the message of each failed row."""
        failed = build_mask(list(reasons), len(checked))
        return cls(rule, True, checked, checked, failed, lambda rows: [reasons[row] for row in rows])

    def mark_indeterminate(self, row_mask: Mask) -> Outcome:
        """Return this outcome with the rows in `row_mask` not checked, unless they failed."""
        indeterminate = row_mask if self.indeterminate is None else row_mask | self.indeterminate
        return replace(self, checked=(self.checked & ~row_mask) | self.failed, indeterminate=indeterminate)

    def merge_failures(self, failed: Mask, explain: Callable[[list[int]], list[str]]) -> Outcome:
        """Return this outcome with `failed` added. A row that had already failed keeps its message."""
        if not failed.any():
            return self

        def explain_merged(rows: list[int]) -> list[str]:
            requested_rows = np.array(rows, np.int64)
            messages: dict[int, str] = {}
            already_failed = self.failed[requested_rows]
            for mask, explain_rows in ((already_failed, self.explain), (~already_failed, explain)):
                selected_rows = requested_rows[mask].tolist()
                messages.update(zip(selected_rows, explain_rows(selected_rows), strict=True))
            return [messages[row] for row in rows]

        return Outcome(
            self.rule,
            self.blocking,
            self.applicable | failed,
            self.checked | failed,
            self.failed | failed,
            explain_merged if self.failed.any() else explain,
            self.indeterminate,
        )


@dataclass
class Verdicts:
    table: Table
    evaluated: Mask  # all rows, unless the gate samples or defers some
    readable: Mask  # excludes tombstones and rows that failed to decode
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    original: Batch | None = None  # set if a transform may have changed the batch of `table`
    output: Batch | None = None  # set if a transform or a mask may have changed a record
    is_masked: bool = False  # the rule `mask` is the built-in one, which cannot be waived

    @property
    def batch(self) -> Batch:
        """The records as they were read. Quarantine and the deferred topic store these."""
        return self.table.batch if self.original is None else self.original

    @property
    def clean_batch(self) -> Batch:
        """The records in the form that the clean topic stores, including those that failed."""
        return self.table.batch if self.output is None else self.output

    @property
    def decoded(self) -> Mask:
        """The rows on which rules are evaluated."""
        return self.evaluated & self.readable

    @property
    def readable_count(self) -> int:
        return int(np.count_nonzero(self.readable))

    def waive_rules(self, rules: Collection[str]) -> None:
        """Make `rules` non-blocking. Call it before uniqueness, so that the records that now pass claim their ids."""
        for rule in self.outcomes.keys() & rules:
            if rule != MASK_RULE or not self.is_masked:
                self.add_outcome(replace(self.outcomes[rule], blocking=False))

    def add_outcome(self, outcome: Outcome) -> None:
        self.outcomes[outcome.rule] = outcome

    def exclude_rows(self, row_mask: Mask) -> Verdicts:
        """Return the verdicts as if the rows in `row_mask` had not been evaluated."""
        kept = ~row_mask
        outcomes = {
            rule: replace(
                outcome,
                applicable=outcome.applicable & kept,
                checked=outcome.checked & kept,
                failed=outcome.failed & kept,
            )
            for rule, outcome in self.outcomes.items()
        }
        return replace(self, evaluated=self.evaluated & kept, outcomes=outcomes)

    def compute_rejected_mask(self) -> Mask:
        """Return the mask of the rows that failed a blocking rule."""
        rejected = np.zeros(len(self.evaluated), bool)
        for outcome in self.outcomes.values():
            if outcome.blocking:
                rejected |= outcome.failed
        return rejected

    def count_by_rule(self) -> dict[str, tuple[int, int]]:
        """Return each rule's checked count and failed count."""
        return {
            rule: (int(np.count_nonzero(outcome.checked)), int(np.count_nonzero(outcome.failed)))
            for rule, outcome in self.outcomes.items()
        }

    def to_list(self) -> list[Verdict]:
        valid_flags = (~self.compute_rejected_mask()).tolist()
        unchecked_rules: list[list[str]] = [[] for _ in valid_flags]
        for rule, outcome in self.outcomes.items():
            if outcome.indeterminate is not None:
                for row in np.flatnonzero(outcome.indeterminate & ~outcome.checked).tolist():
                    unchecked_rules[row].append(rule)
        violations = self.collect_violations(self.evaluated).values()
        return list(map(Verdict, valid_flags, violations, unchecked_rules, strict=True))

    def collect_violations(self, row_mask: Mask) -> dict[int, list[Violation]]:
        """Return the violations, including warnings, of each row in `row_mask`. If many, equal ones are one object."""
        failure_count = sum(np.count_nonzero(outcome.failed) for outcome in self.outcomes.values())
        violations_by_row: dict[int, list[Violation]] = {row: [] for row in np.flatnonzero(row_mask).tolist()}
        for rule, outcome in self.outcomes.items():
            if rows := np.flatnonzero(outcome.failed & row_mask).tolist():
                messages = outcome.explain(rows)
                violations: list[Violation] = [{"rule": rule, "message": message} for message in messages]
                if failure_count > _MAX_UNSHARED_VIOLATIONS:
                    violations = list(map(dict(zip(messages, violations, strict=True)).__getitem__, messages))
                for row, violation in zip(rows, violations, strict=True):
                    violations_by_row[row].append(violation)
        return violations_by_row
