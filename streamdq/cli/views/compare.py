"""Comparisons in the terminal."""

from streamdq.analysis.compare.drift import Difference
from streamdq.analysis.compare.records import RecordDiff
from streamdq.analysis.compare.rules import RuleSetComparison
from streamdq.analysis.compare.sources import Comparison
from streamdq.analysis.profile.formatting import format_percent
from streamdq.cli import output
from streamdq.core.rule_counts import RuleCounts
from streamdq.core.text import format_count

_MAX_LISTED_FIELDS = 10
_MAX_NAME_WIDTH = 32


def print_comparison(comparison: Comparison) -> None:
    for side, profile in (("A", comparison.a), ("B", comparison.b)):
        records = format_count(profile.records, "record")
        if profile.undecodable:
            records += f", {profile.undecodable:,} undecodable"
        output.print_lines(f"{side}  {profile.source}: {records}, {format_count(len(profile.fields), 'field')}")
        output.print_lines(*(f"   {omission}" for omission in profile.left_out), style="yellow")
    for title, is_significant, style in (("Differences", True, ""), ("May be chance", False, "dim")):
        differences = [difference for difference in comparison.differences if difference.significant == is_significant]
        if differences:
            _print_differences(title, differences, style)
    if comparison.record_diff:
        _print_record_diff(comparison.record_diff)
    if comparison.has_differences:
        output.print_heading("A and B differ", "red")
    elif comparison.record_diff:
        output.print_heading("All records with a key are the same", "green")
    else:
        output.print_heading("No difference beyond tolerance and chance; --key compares record by record", "green")


def _print_differences(title: str, differences: list[Difference], style: str) -> None:
    output.print_heading(title)
    width = min(max(len(difference.field or "") for difference in differences), _MAX_NAME_WIDTH)
    for difference in differences:
        label = f"  {difference.field:<{width}}" if difference.field else ""
        output.print_lines(f"{label}  {difference.message}", style=style)


def _print_record_diff(diff: RecordDiff) -> None:
    unpaired = f"{diff.missing:,} missing from B, {diff.extra:,} extra in B"
    output.print_heading(f"By key: {diff.same:,} same, {diff.changed:,} changed, {unpaired}")
    for label, counts in (("Not compared, having no key", diff.without_key), ("Repeating a key", diff.repeated)):
        if any(counts.values()):
            output.print_lines(f"  {label}: {counts['a']:,} in A, {counts['b']:,} in B", style="yellow")
    if fields := [f"{name} {count:,}" for name, count in diff.changed_fields.items()]:
        overflow = f", and {len(fields) - _MAX_LISTED_FIELDS:,} more" if len(fields) > _MAX_LISTED_FIELDS else ""
        output.print_lines(f"  Changed fields: {', '.join(fields[:_MAX_LISTED_FIELDS])}{overflow}")
    for example_type, examples in diff.examples.items():
        for example in examples:
            output.print_lines(f"  {example_type:<8} {example.key}  {' → '.join(filter(None, (example.a, example.b)))}")
            for change in example.changes:
                output.print_lines(f"             {change.field}: {change.a} → {change.b}", style="dim")


def print_rule_change(change: RuleSetComparison) -> None:
    old, new = change.old_report, change.new_report
    quarantined = f"{old.quarantined_count:,} → {new.quarantined_count:,}"
    output.print_lines(f"{format_count(new.record_count, 'record')}; quarantined: {quarantined}")
    for title, records, colour in (("rejected", change.newly_rejected, "red"), ("accepted", change.newly_accepted, "")):
        record_count = records.record_count
        percentage = f" ({format_percent(record_count / new.record_count)})" if record_count else ""
        output.print_heading(f"Newly {title}: {record_count:,}{percentage}", colour if record_count else "")
        for rule, count in records.counts_by_rule.most_common():
            output.print_lines(f"  {rule}  {count:,}")
            for example in records.examples:
                if example["rule"] == rule:
                    output.print_lines(f"    {example['position']}  {example['message']}", style="dim")
    lines = []
    for rule in old.checked_counts | new.checked_counts:
        before, after = _format_failed_count(old, rule), _format_failed_count(new, rule)
        if before != after:
            lines.append(f"  {rule}  {before} → {after}")
    if lines:
        output.print_heading("Failures by rule, warnings included")
        output.print_lines(*lines)
    unchecked_rules = [rule for rule, count in new.checked_counts.items() if not count]
    if unchecked_rules and new.record_count:
        output.print_heading(f"Unchecked on this source: {', '.join(unchecked_rules)}", "yellow")


def _format_failed_count(counts: RuleCounts, rule: str) -> str:
    return f"{counts.failed_counts.get(rule, 0):,}" if rule in counts.checked_counts else "no rule"
