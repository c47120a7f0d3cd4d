from collections import Counter
from pathlib import Path

import click

from streamdq.cli.options import add_connection_options, json_option
from streamdq.core.errors import StreamdqError
from streamdq.core.text import format_count
from streamdq.infra.connections import Connections


@click.command()
@click.argument("topologies", metavar="TOPOLOGY...", nargs=-1, required=True, type=Path)
@json_option
@add_connection_options
def doctor(topologies: tuple[Path, ...], as_json: bool, connections: Connections) -> None:
    """Check the live services against the requirements of gates, and suggest fixes.

    Run it with the worker's connections and credentials. It changes nothing, so it is safe beside running gates.

    Exit status: 2 if a check finds a problem, and 0 if there are only warnings.
    """
    from streamdq.cli import output
    from streamdq.cli.doctor.findings import Finding
    from streamdq.cli.doctor.runner import Diagnostics
    from streamdq.cli.views.doctor import print_finding
    from streamdq.config.topology import load_topologies

    findings: list[Finding] = []
    for finding in Diagnostics(load_topologies(topologies, connections), connections).iter_findings():
        if not as_json:
            print_finding(finding, findings[-1] if findings else None)
        findings.append(finding)
    counts = Counter[str](finding.level for finding in findings)
    levels = ("problem", "warning")
    totals = " and ".join(format_count(counts[level], level) if counts[level] else f"no {level}s" for level in levels)
    if as_json:
        output.print_json({"problems": counts["problem"], "warnings": counts["warning"], "findings": findings})
    else:
        click.echo()
    if counts["problem"]:
        raise StreamdqError(f"found {totals}")
    if not as_json:
        click.echo(f"Found {totals}.")
