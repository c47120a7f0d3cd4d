"""A gate's quality score: the fraction of recent records that failed no rule, overall and in each dimension."""

from collections import Counter
from typing import get_args

import numpy as np
from msgspec import Struct, field

from streamdq.core.rules.base import Dimension
from streamdq.core.ruleset import RuleSet
from streamdq.core.units import MINUTE_MS, SECOND_MS
from streamdq.core.verdicts import Verdicts

OVERALL = "overall"
DIMENSIONS: tuple[str, ...] = (OVERALL, *get_args(Dimension))
_RECORD_COUNT_KEY, _PERIOD_MS, _STEP_MS = "records", 5 * MINUTE_MS, 10 * SECOND_MS


def count_failures_by_dimension(verdicts: Verdicts, rules: RuleSet) -> dict[str, int]:
    """Counts the evaluated records, and those that fail in each dimension. Warnings count as failures."""
    dimensions: dict[str, str] = {rule.name: rule.dimension for rule in rules.rules}
    failure_masks = {dimension: np.zeros(len(verdicts.evaluated), bool) for dimension in DIMENSIONS}
    for name, outcome in verdicts.outcomes.items():
        failure_masks[dimensions.get(name, "conformity")] |= outcome.failed
    failure_masks[OVERALL] = np.logical_or.reduce(list(failure_masks.values()))
    masks = failure_masks | {_RECORD_COUNT_KEY: verdicts.evaluated}
    return {name: int(np.count_nonzero(mask)) for name, mask in masks.items()}


class Quality(Struct):
    recent_counts: dict[int, dict[str, int]] = field(name="recent", default_factory=dict)  # by evaluation time

    def add_counts(self, timestamp_ms: int, counts: dict[str, int]) -> None:
        step_counts = self.recent_counts.setdefault(timestamp_ms // _STEP_MS * _STEP_MS, {})
        for name, count in counts.items():
            step_counts[name] = step_counts.get(name, 0) + count

    def compute_scores(self, now_ms: int) -> dict[str, float]:
        """Returns the scores of the last five minutes, or no scores if there were no records."""
        cutoff_ms = now_ms - _PERIOD_MS
        self.recent_counts = {step_ms: counts for step_ms, counts in self.recent_counts.items() if step_ms > cutoff_ms}
        totals = sum(map(Counter, self.recent_counts.values()), Counter[str]())
        record_count = totals[_RECORD_COUNT_KEY]
        return {dimension: 1 - totals[dimension] / record_count for dimension in DIMENSIONS} if record_count else {}
