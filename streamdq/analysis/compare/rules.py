"""Evaluates one source against two rule sets, to show the effect of a rule change."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import tee
from typing import Any

import numpy as np

from streamdq.analysis.compare.sources import VERSION
from streamdq.core.batch import Batch, Mask
from streamdq.core.engine import Engine
from streamdq.core.rule_counts import RuleCounts
from streamdq.core.ruleset import DECODE_RULE, RuleSet
from streamdq.core.sensitive import SensitivePaths
from streamdq.core.verdicts import Verdicts
from streamdq.sources import ProgressCallback, Source

_REDACTED_MESSAGE = "(hidden: it may quote a value that the other rule set marks as sensitive)"


@dataclass
class VerdictChanges:
    """Records that one rule set rejects and the other does not."""

    record_count: int = 0
    counts_by_rule: Counter[str] = field(default_factory=Counter)  # by rejecting rule
    examples: list[dict[str, str]] = field(default_factory=list)  # up to `max_examples` per rule

    def add_verdicts(self, verdicts: Verdicts, row_mask: Mask, max_examples: int, redacted_rules: set[str]) -> None:
        self.record_count += int(row_mask.sum())
        for rule, outcome in verdicts.outcomes.items():
            if outcome.blocking and len(failed_rows := np.flatnonzero(outcome.failed & row_mask)):
                rows = failed_rows[: max(max_examples - self.counts_by_rule[rule], 0)].tolist()
                can_explain = rows and rule not in redacted_rules
                messages = outcome.explain(rows) if can_explain else [_REDACTED_MESSAGE] * len(rows)
                for row, message in zip(rows, messages, strict=True):
                    position = verdicts.batch.format_position(row)
                    self.examples.append({"rule": rule, "position": position, "message": message})
                self.counts_by_rule[rule] += len(failed_rows)

    def to_json(self) -> dict[str, Any]:
        counts_by_rule = dict(self.counts_by_rule.most_common())
        return {"records": self.record_count, "rules": counts_by_rule, "examples": self.examples}


@dataclass(frozen=True)
class RuleSetComparison:
    old_report: RuleCounts
    new_report: RuleCounts
    newly_rejected: VerdictChanges
    newly_accepted: VerdictChanges

    def to_json(self) -> dict[str, Any]:
        reports = {"old": self.old_report.to_json(), "new": self.new_report.to_json()}
        changes = {"newly_rejected": self.newly_rejected.to_json(), "newly_accepted": self.newly_accepted.to_json()}
        return {"version": VERSION, "records": self.new_report.record_count, **changes, **reports}


def compare_rules(
    old_rules: RuleSet, new_rules: RuleSet, source: Source, max_examples: int, on_progress: ProgressCallback
) -> RuleSetComparison:
    # Without monitors, a table does not need the columns that only they read.
    old_rules, new_rules = replace(old_rules, monitors=()), replace(new_rules, monitors=())
    old_counts, new_counts = RuleCounts.from_rules(old_rules), RuleCounts.from_rules(new_rules)
    newly_rejected, newly_accepted = VerdictChanges(), VerdictChanges()
    old_redacted = _find_redacted_rules(old_rules, new_rules)
    new_redacted = _find_redacted_rules(new_rules, old_rules)
    sensitive_paths = SensitivePaths([*old_rules.sensitive_paths.paths, *new_rules.sensitive_paths.paths])
    old_rules, new_rules = (replace(rules, sensitive_paths=sensitive_paths) for rules in (old_rules, new_rules))
    with ExitStack() as stack:
        old_batches, new_batches = _read_twice(source, old_rules, new_rules, stack)
        old_verdicts = Engine(old_rules, source.format).evaluate_and_deduplicate(old_batches)
        new_verdicts = Engine(new_rules, source.format).evaluate_and_deduplicate(new_batches)
        for before, after in zip(old_verdicts, new_verdicts, strict=True):
            old_counts.merge_counts(RuleCounts.from_verdicts(before))
            new_counts.merge_counts(RuleCounts.from_verdicts(after))
            was_rejected, is_rejected = before.compute_rejected_mask(), after.compute_rejected_mask()
            newly_rejected.add_verdicts(after, is_rejected & ~was_rejected, max_examples, new_redacted)
            newly_accepted.add_verdicts(before, was_rejected & ~is_rejected, max_examples, old_redacted)
            on_progress(source.done, source.total)
    return RuleSetComparison(old_counts, new_counts, newly_rejected, newly_accepted)


def _find_redacted_rules(rules: RuleSet, other_rules: RuleSet) -> set[str]:
    """Return the names of the `rules` whose messages may quote a value that only `other_rules` marks as sensitive."""
    if all(map(rules.sensitive_paths.contains_path, other_rules.sensitive_paths.paths)):
        return set()
    paths_by_rule = {name: rules.get_rule_fields(name) for name in rules.names if name != DECODE_RULE}
    is_masked = other_rules.masked_paths.is_overlapping
    return {name for name, paths in paths_by_rule.items() if not paths or any(map(is_masked, paths))}


def _read_twice(source: Source, old: RuleSet, new: RuleSet, stack: ExitStack) -> Iterable[Iterator[Batch]]:
    """Return two iterators over batches of the same rows, small enough that neither rule set splits them again."""
    combined_rules = replace(
        new, rules=old.rules + new.rules, fields=old.fields | new.fields, cases=old.cases + new.cases
    )
    split_batches = Engine(combined_rules, source.format).split_batches
    if source.depends_on_field_types:  # cells are parsed by field type, so each rule set reads the table separately
        source.make_rereadable(stack)
        return split_batches(source.batches(old)), split_batches(source.batches(new))
    # `tee` keeps dozens of items alive, so each batch is wrapped in a list that the second iterator empties.
    first, second = tee([batch] for batch in split_batches(source.batches(combined_rules)))
    return (wrapper[0] for wrapper in first), (wrapper.pop() for wrapper in second)
