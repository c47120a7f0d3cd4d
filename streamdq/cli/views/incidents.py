"""Incidents in the terminal."""

from streamdq.cli import output
from streamdq.core.monitors.incident import Incident
from streamdq.core.units import format_duration

_MAX_ROWS = 50


def print_incidents(incidents: list[Incident]) -> None:
    """Print the newest incidents. Open ones come last, next to the prompt."""
    rows = []
    for incident in sorted(incidents, key=lambda incident: incident.closed_at is None)[-_MAX_ROWS:]:
        opened_at, closed_at = incident.opened_at, incident.closed_at
        duration = format_duration((closed_at - opened_at).total_seconds() * 1000) if closed_at else "open"
        rows.append((opened_at, duration, f"{incident.gate}/{incident.monitor}", incident.format_summary()))
    output.print_table(["Opened", "Lasted", "Monitor", "At its worst"], rows, "No incidents.")
    if len(incidents) > _MAX_ROWS:
        output.print_lines("", f"These are the last {_MAX_ROWS} of {len(incidents):,}; --json prints all of them.")
