"""Runs of scheduled checks in the terminal."""

from streamdq.cli import output
from streamdq.cli.views.check import print_unmatched_fields
from streamdq.core.text import format_count
from streamdq.infra.topics.runs import Run


def print_runs(runs: list[Run]) -> None:
    rows = []
    for run in runs:
        problems = "; ".join(format_problems(run))
        rows.append((run.scheduled_at, f"{run.gate}/{run.check}", run.by or "cron", run.result, run.records, problems))
    output.print_table(["For", "Check", "By", "Result", "Records", "Problems"], rows, "No runs.")


def print_run(run: Run) -> None:
    failing = [(name, rule["checked"], rule["failed"]) for name, rule in run.rules.items() if rule["failed"]]
    if failing:
        output.print_table(["Rule", "Checked", "Failed"], failing)
        output.print_lines("")
    if run.unmatched_fields:
        print_unmatched_fields(run.unmatched_fields)
        output.print_lines("")
    output.print_lines(*format_problems(run), f"{run.check} {run.result}, with {format_count(run.records, 'record')}")


def format_problems(run: Run) -> list[str]:
    return [f"{monitor}: {problem}" for monitor, problem in run.problems.items()]
