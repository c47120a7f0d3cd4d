"""Record counts by outcome and by rule, which merge across batches and workers."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from msgspec import Struct, field

from streamdq.core.ruleset import RuleSet
from streamdq.core.verdicts import Verdicts


class RuleCounts(Struct, omit_defaults=True):
    """The encoded field names are stored in the summaries and activity topics."""

    clean_count: int = field(default=0, name="clean")
    quarantined_count: int = field(default=0, name="quarantined")
    skipped_count: int = field(default=0, name="skipped")  # outside the gate's sample
    failed_counts: dict[str, int] = field(default_factory=dict, name="failures")  # by rule, warnings too; no zeros
    checked_counts: dict[str, int] = field(default_factory=dict, name="checked")  # by rule
    deferred_count: int = field(default=0, name="deferred")  # each is also counted by its outcome, once it has one

    @classmethod
    def from_rules(cls, rules: RuleSet) -> Self:
        """Return zero counts that list every rule, in the order of `rules.names`."""
        return cls(checked_counts=dict.fromkeys(rules.names, 0))

    @classmethod
    def from_verdicts(cls, verdicts: Verdicts, record_count: int | None = None) -> Self:
        """`record_count` includes records that sampling removed from the batch. It defaults to the batch's length."""
        evaluated_count = int(np.count_nonzero(verdicts.evaluated))
        quarantined_count = int(np.count_nonzero(verdicts.compute_rejected_mask()))
        counts_by_rule = verdicts.count_by_rule().items()
        return cls(
            clean_count=evaluated_count - quarantined_count,
            quarantined_count=quarantined_count,
            skipped_count=(record_count or len(verdicts.batch)) - evaluated_count,
            failed_counts={rule_name: failed_count for rule_name, (_, failed_count) in counts_by_rule if failed_count},
            checked_counts={rule_name: checked_count for rule_name, (checked_count, _) in counts_by_rule},
        )

    @property
    def record_count(self) -> int:
        return self.clean_count + self.quarantined_count + self.skipped_count

    @property
    def outcome_counts(self) -> dict[str, int]:
        return {"clean": self.clean_count, "quarantined": self.quarantined_count, "skipped": self.skipped_count}

    def iter_rules(self) -> Iterator[tuple[str, int, int]]:
        """Yield each rule's name, checked count and failed count."""
        for rule_name, checked_count in self.checked_counts.items():
            yield rule_name, checked_count, self.failed_counts.get(rule_name, 0)

    def merge_counts(self, other: Self) -> None:
        self.clean_count += other.clean_count
        self.quarantined_count += other.quarantined_count
        self.skipped_count += other.skipped_count
        self.deferred_count += other.deferred_count
        add_counts(self.failed_counts, other.failed_counts)
        add_counts(self.checked_counts, other.checked_counts)

    def to_rules_json(self) -> dict[str, dict[str, int]]:
        return {
            rule_name: {"checked": checked_count, "failed": failed_count}
            for rule_name, checked_count, failed_count in self.iter_rules()
        }

    def to_json(self) -> dict[str, Any]:
        """Return the counts as `streamdq check --json` prints them."""
        return {
            "records": self.record_count,
            "clean": self.clean_count,
            "quarantined": self.quarantined_count,
            "rules": self.to_rules_json(),
        }


def add_counts[KeyT](totals: dict[KeyT, int], increments: dict[KeyT, int]) -> None:
    for key, count in increments.items():
        totals[key] = totals.get(key, 0) + count
