"""Aggregates the verdicts of a check."""

from math import isclose
from typing import Any

import numpy as np

from streamdq.core.rule_counts import RuleCounts
from streamdq.core.ruleset import RuleSet
from streamdq.core.unmatched_fields import UnmatchedField
from streamdq.core.verdicts import Verdicts

MAX_EXAMPLES_PER_RULE = 3
EMPTY_SOURCE_MESSAGE = "the source has no records; use --allow-empty to accept that"


class Report:
    def __init__(self, rules: RuleSet, max_fail_rate: float = 0, *, allow_empty: bool = False) -> None:
        self.max_fail_rate, self._allow_empty = max_fail_rate, allow_empty
        self.unmatched_fields: list[UnmatchedField] = []
        self.counts = RuleCounts.from_rules(rules)
        self.warning_rule_names = {rule.name for rule in rules.rules if not rule.blocking}
        # By rule: the position and message of its first failures.
        self.examples: dict[str, list[tuple[str, str]]] = {rule_name: [] for rule_name in rules.names}

    @property
    def fail_rate(self) -> float:
        return self.counts.quarantined_count / (self.counts.record_count or 1)

    @property
    def fails_as_empty(self) -> bool:
        return not self.counts.record_count and not self._allow_empty

    @property
    def passed(self) -> bool:
        if self.fails_as_empty:
            return False
        # As floats, 7 in 1,000 is more than 0.7%.
        return self.fail_rate <= self.max_fail_rate or isclose(self.fail_rate, self.max_fail_rate, rel_tol=1e-12)

    def to_json(self) -> dict[str, Any]:
        return self.counts.to_json() | {"passed": self.passed, "unmatched_fields": self.unmatched_fields}

    def add_verdicts(self, verdicts: Verdicts) -> None:
        batch_counts = RuleCounts.from_verdicts(verdicts)
        self.counts.merge_counts(batch_counts)
        for rule_name in batch_counts.failed_counts:
            examples, outcome = self.examples[rule_name], verdicts.outcomes[rule_name]
            if len(examples) < MAX_EXAMPLES_PER_RULE:
                rows = np.flatnonzero(outcome.failed)[: MAX_EXAMPLES_PER_RULE - len(examples)].tolist()
                examples += zip(map(verdicts.batch.format_position, rows), outcome.explain(rows), strict=True)
