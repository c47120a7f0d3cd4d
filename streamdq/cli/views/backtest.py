"""A backtest in the terminal."""

from streamdq.analysis.backtest.runner import BacktestResult
from streamdq.cli import output
from streamdq.cli.views.incidents import print_incidents
from streamdq.core.text import format_count
from streamdq.core.units import format_iso_time


def print_backtest(result: BacktestResult) -> None:
    print_incidents(result.incidents)
    period = f"from {format_iso_time(result.start_ms)} to {format_iso_time(result.end_ms)}"
    incidents = format_count(len(result.incidents), "incident")
    pages = format_count(sum(alert.status == "firing" for alert in result.alerts), "time")
    output.print_lines("", f"{result.record_count:,} records {period}: {incidents}, which would have paged {pages}")


def print_caveats(result: BacktestResult) -> None:
    """Print the reasons why the backtest may have missed an incident."""
    lines = [f"{name} was not evaluated: no complete window has a value." for name in result.unevaluated_monitors]
    lines += [f"{name} was still learning at the end." for name in result.learning_monitors]
    if result.invalid_timestamp_count:
        lines.append(f"Records with no usable time, or one far from the rest: {result.invalid_timestamp_count:,}.")
    output.print_lines(*lines, stderr=True)
