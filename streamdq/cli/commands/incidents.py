import click

from streamdq.cli.options import add_connection_options, json_option, parse_time_option
from streamdq.infra.connections import Connections


@click.command()
@click.argument("gate", required=False)
@click.option("--open", "only_open", is_flag=True, help="List only incidents that are still open.")
@click.option("--since", type=parse_time_option, metavar="TIME", help="Omit those closed before this time or age (2h).")
@json_option
@add_connection_options
def incidents(gate: str | None, only_open: bool, since: int | None, as_json: bool, connections: Connections) -> None:
    """List the monitors' incidents. GATE is a gate's name or its topology file."""
    from streamdq.cli import output
    from streamdq.cli.gates import find_gate
    from streamdq.cli.views.incidents import print_incidents
    from streamdq.infra.kafka.cluster import Cluster
    from streamdq.infra.topics.incidents import read_incidents

    cluster = Cluster(connections)
    gate_name = gate and find_gate(gate, cluster).name
    matching_incidents = [
        incident
        for incident in read_incidents(cluster)
        if gate_name in (None, incident.gate)
        and (incident.closed_at is None or (not only_open and incident.closed_at.timestamp() * 1000 >= (since or 0)))
    ]
    if as_json:
        output.print_json({"incidents": matching_incidents})
    else:
        print_incidents(matching_incidents)
