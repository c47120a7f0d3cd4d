"""Commands that control a running gate. Each action is recorded with its user and reason, and reaches every worker."""

import functools
from typing import TYPE_CHECKING, Any

import click

from streamdq.cli.options import (
    Callback,
    add_connection_options,
    by_option,
    json_option,
    parse_duration_option,
    reason_option,
)
from streamdq.infra.connections import Connections

if TYPE_CHECKING:
    from streamdq.infra.topics.control import ActionType

_duration_option = functools.partial(
    click.option, "--for", "duration_ms", type=parse_duration_option, required=True, metavar="DURATION"
)


def _create_action_command(command: Callback) -> click.Command:
    return click.command()(click.argument("gate")(reason_option(by_option(add_connection_options(command)))))


@_create_action_command
def pause(**details: Any) -> None:
    """Pause a gate on every worker. Records wait in the source topic.

    GATE is a gate's name or its topology file.
    """
    _submit_action("pause", "{gate} is paused until 'streamdq resume'.", **details)


@_create_action_command
def resume(**details: Any) -> None:
    """Resume a paused gate. For one window, its monitors cannot pause it again."""
    _submit_action("resume", "{gate} has resumed.", **details)


@_create_action_command
@click.argument("subject", metavar="RULE")
@_duration_option(help="The duration, such as 2h. 0s ends an override.")
def override(**details: Any) -> None:
    """Turn one rule into a warning temporarily. Records that fail it go to the clean topic."""
    _submit_action("override", "In {gate}, {subject} only warns until {until}.", **details)


@_create_action_command
@click.argument("subject", metavar="[MONITOR]", required=False)
@_duration_option(help="The duration, such as 2h. 0s ends a silence.")
def silence(**details: Any) -> None:
    """Suppress a monitor's alerts, or all of a gate's, temporarily. Incidents are still recorded."""
    _submit_action("silence", "In {gate}, alerts from {subject} are held back until {until}.", **details)


@click.command()
@click.argument("gate", required=False)
@json_option
@add_connection_options
def actions(gate: str | None, as_json: bool, connections: Connections) -> None:
    """List pauses, resumes, overrides and silences, with their time, user and reason."""
    from streamdq.cli import output
    from streamdq.cli.gates import find_gate
    from streamdq.infra.kafka.cluster import Cluster
    from streamdq.infra.topics import control

    cluster = Cluster(connections)
    gate_name = gate and find_gate(gate, cluster).name
    matching_actions = [action for action in control.CONTROL.read_all(cluster) if gate_name in (None, action.gate)]
    if as_json:
        output.print_json({"actions": matching_actions})
    else:
        rows = [
            (entry.created_at, entry.gate, entry.kind, entry.subject, entry.until, entry.by, entry.reason)
            for entry in matching_actions
        ]
        output.print_table(["When", "Gate", "Action", "Of", "Until", "By", "Reason"], rows, "No actions.")


def _submit_action(
    action_type: ActionType, confirmation: str, gate: str, connections: Connections, **details: Any
) -> None:
    from streamdq.cli.gates import find_gate
    from streamdq.infra.kafka.cluster import Cluster
    from streamdq.infra.topics.operations import execute_action

    cluster = Cluster(connections)
    gate_info = find_gate(gate, cluster)
    action = execute_action(cluster, gate_info.name, gate_info, kind=action_type, **details)
    until = action.until and f"{action.until:%Y-%m-%dT%H:%M:%S}Z"
    click.echo(confirmation.format(gate=gate_info.name, subject=action.subject or "every monitor", until=until))
