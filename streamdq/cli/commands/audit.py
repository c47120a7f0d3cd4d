from pathlib import Path

import click

from streamdq.cli.options import add_connection_options, json_option, parse_time_option
from streamdq.cli.progress import show_progress_bar
from streamdq.infra.connections import Connections


@click.command()
@click.argument("topology", type=Path)
@click.option("--since", type=parse_time_option, metavar="TIME", help="The earliest record timestamp, or an age (2h).")
@click.option("--until", type=parse_time_option, metavar="TIME", help="Only records with a timestamp before this time.")
@json_option
@add_connection_options
def audit(topology: Path, since: int | None, until: int | None, as_json: bool, connections: Connections) -> int:
    """Verify from the topics that no record is lost or duplicated. The gate may be running.

    Exit status: 1 if a record is missing, doubled, unexplained or altered.
    """
    from streamdq.cli import output
    from streamdq.cli.views.audit import print_audit_report
    from streamdq.config.topology import load_topology
    from streamdq.infra.kafka.cluster import Cluster
    from streamdq.quarantine.audit.reconcile import audit_gate

    loaded_topology = load_topology(topology, connections)
    with show_progress_bar("Reading the topics") as on_progress:
        report = audit_gate(Cluster(connections), loaded_topology, since, until, on_progress)
    if as_json:
        output.print_json(report)
    else:
        print_audit_report(report)
    return 0 if report.ok else 1
