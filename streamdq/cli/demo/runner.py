"""Runs the demo, with a live view on a terminal and plain lines otherwise."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from rich.live import Live

from streamdq.cli.demo.environment import DemoEnvironment, InterruptCheck, start_demo_environment
from streamdq.cli.demo.screen import render_screen
from streamdq.cli.output import create_console, print_heading, print_lines

_SNAPSHOTS_PER_LINE = 4
_SNAPSHOTS_PER_CLICKS_LINE = 10
_TOP_RULE_COUNT = 2


def run_demo(duration_seconds: float, rule_files: Sequence[Path], is_interrupted: InterruptCheck) -> None:
    console = create_console()
    print_lines("Starting a worker on embedded Kafka and Redis...")
    with start_demo_environment(rule_files, is_interrupted) as demo:
        updates = demo.run_traffic(duration_seconds, is_interrupted)
        # With FORCE_COLOR, rich treats a pipe as a terminal, but a pipe cannot be redrawn.
        if console.is_interactive and console.file.isatty():
            with Live(render_screen(demo, console.size), console=console, screen=True, auto_refresh=False) as live:
                for _ in updates:
                    live.update(render_screen(demo, console.size), refresh=True)
        else:
            _print_updates(demo, updates)
        demo.drain_backlog()
    _print_summary(demo)


def _print_updates(demo: DemoEnvironment, updates: Iterator[None]) -> None:
    url = f"http://{demo.worker.address}"
    print_lines(f"The console is at {url}/", f"Metrics are at {url}/metrics")
    reported_transitions: set[tuple[str, str]] = set()
    for update_count, _ in enumerate(updates, 1):
        for incident in demo.list_incidents():
            transition = "recovered" if incident.closed_at else "opened"
            if (incident.id, transition) not in reported_transitions:
                reported_transitions.add((incident.id, transition))
                print_lines(f"Incident {transition}: {incident.monitor}: {incident.format_summary()}")
        if update_count % _SNAPSHOTS_PER_LINE == 0:
            snapshot = demo.metrics.latest
            parts = [
                f"{demo.metrics.elapsed_seconds:3.0f} s",
                f"{demo.metrics.compute_rates().evaluated_per_second:,.0f} records/s",
                f"{snapshot.clean_count:,} clean",
                f"{snapshot.quarantined_count:,} quarantined",
                *(f"waiting for {dependency}" for dependency in snapshot.unavailable_dependencies),
            ]
            for record in demo.quarantine_tail.latest_records[:1]:
                parts += [f"latest: {violation['rule']}: {violation['message']}" for violation in record.violations]
            print_lines("  ".join(parts))
        if update_count % _SNAPSHOTS_PER_CLICKS_LINE == 0:
            print_lines(demo.describe_clicks())


def _print_summary(demo: DemoEnvironment) -> None:
    snapshot, sent_count = demo.metrics.latest, demo.traffic.sent_count
    totals = f"{sent_count:,} records sent: {snapshot.clean_count:,} clean, {snapshot.quarantined_count:,} quarantined"
    if sent_count > snapshot.evaluated_count:
        totals += f", {sent_count - snapshot.evaluated_count:,} not yet evaluated"
    print_heading(totals)
    if top_rules := snapshot.get_failing_rules()[:_TOP_RULE_COUNT]:
        print_lines("Most failures: " + ", ".join(f"{rule} ({snapshot.failed_counts[rule]:,})" for rule in top_rules))
    print_lines(
        demo.describe_clicks(),
        "",
        "Next:",
        "  streamdq check RULES FILE   check your own file, with no services",
        "  streamdq run TOPOLOGY       gate a real topic, exactly once",
        f"Start from the demo's rules: {demo.topology.rules.files[0].resolve()}",
    )
