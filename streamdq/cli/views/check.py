"""A check's report in the terminal."""

from streamdq.analysis.check.report import Report
from streamdq.cli import output
from streamdq.core.ruleset import DECODE_RULE
from streamdq.core.text import format_count
from streamdq.core.unmatched_fields import UnmatchedField

_UNCHECKED_RULE_HINT = (
    "An unchecked rule needs a value, or a Kafka key, header or timestamp, that the source lacks, "
    "or its 'when' or 'sample' selected no record. exists_in needs a gate."
)


def _format_percentage(ratio: float) -> str:
    return "<0.01%" if 0 < ratio < 0.0001 else f"{ratio:.2%}"


def print_unmatched_fields(unmatched_fields: list[UnmatchedField]) -> None:
    output.print_heading("Unmatched fields", "yellow")
    for unmatched_field in unmatched_fields:
        output.print_lines(f"  {unmatched_field.format_message()}")
        if unmatched_field.rule_names:
            output.print_lines(f"    read by {', '.join(unmatched_field.rule_names)}", style="dim")


def print_report(report: Report) -> None:
    counts = report.counts
    rows, row_styles = [], []
    for name, checked_count, failed_count in counts.iter_rules():
        is_blocking = name not in report.warning_rule_names
        rate = _format_percentage(failed_count / checked_count) if checked_count else ""
        note = "unchecked" if not checked_count else "" if is_blocking else "warning"
        row_styles.append("dim" if not failed_count else "red" if is_blocking else "yellow")
        rows.append((name, checked_count, failed_count, f"{rate:>7}", note))
    headings = ["Rule", "Checked", "Failed", f"{'Rate':>7}", ""]
    output.print_table(headings, rows, row_styles=row_styles, wrapped_column_index=0)
    has_decoded_records = counts.checked_counts[DECODE_RULE] > counts.failed_counts.get(DECODE_RULE, 0)
    if has_decoded_records and not all(counts.checked_counts.values()):
        output.print_lines("", _UNCHECKED_RULE_HINT, style="dim")
    if report.unmatched_fields:
        print_unmatched_fields(report.unmatched_fields)
    for name, examples in report.examples.items():
        if examples:
            output.print_heading(name)
        for position, message in examples:
            output.print_lines(f"  {position}  {message}")
    summary = f"{format_count(counts.record_count, 'record')}: "
    summary += f"{counts.clean_count:,} clean, {counts.quarantined_count:,} quarantined"
    if report.max_fail_rate and counts.record_count:
        relation = "within" if report.passed else "over"
        summary += f" ({_format_percentage(report.fail_rate)}, {relation} the limit of {100 * report.max_fail_rate:g}%)"
    output.print_heading(summary, "green" if report.passed else "red")
