"""Diagnostic findings in the terminal."""

from rich.text import Text

from streamdq.cli import output
from streamdq.cli.doctor.findings import Finding
from streamdq.core.text import escape_unprintable

_STYLES = {"ok": "green", "skipped": "dim", "warning": "yellow", "problem": "bold red"}


def print_finding(finding: Finding, previous: Finding | None) -> None:
    if previous is None or previous.gate != finding.gate:
        separator = [""] if previous else []
        output.print_lines(*separator, f"Gate {finding.gate}" if finding.gate else "Services", style="bold")
    level = (f"  {finding.level:<9}", _STYLES[finding.level])
    output.print_lines(Text.assemble(level, f"{finding.check:<13}{escape_unprintable(finding.message)}"))
    if finding.remediation:
        output.print_lines(f"{'':11}{'remediation':<13}{finding.remediation}", style="cyan")
