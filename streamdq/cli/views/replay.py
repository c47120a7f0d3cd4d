"""A replay's result in the terminal."""

from streamdq.cli import output
from streamdq.replay import Result


def print_replay_result(result: Result, *, has_fixes: bool) -> None:
    for example in result.examples:
        verdict = f"still breaks {', '.join(example.failing)}" if example.failing else "passes"
        output.print_lines(f"{example.origin} {verdict}")
        for change in example.changes:
            output.print_lines(f"  {change.field}: {change.before} -> {change.after}")
    if result.examples:
        output.print_lines("")
    if result.reasons:
        rows = [
            (reason.records, reason.example, f"it breaks {reason.detail}" if reason.kind == "rule" else reason.detail)
            for reason in result.reasons
        ]
        output.print_table(["Open", "Such as", "Because"], rows)
        output.print_lines("")
    output.print_lines(*result.notes, stderr=True)
    fixed = f", {result.fixed:,} changed by the fix" if has_fixes else ""
    released = f"{result.released:,} {'would be released' if result.dry_run else 'released'}"
    output.print_lines(f"{result.selected:,} selected{fixed}: {released}, {result.still_failing:,} still open")
