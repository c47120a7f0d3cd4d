"""The commands of scheduled checks."""

from collections import deque
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

import click

from streamdq.cli.options import (
    add_connection_options,
    by_option,
    json_option,
    parse_duration_option,
    parse_time_option,
)
from streamdq.core.errors import StreamdqError
from streamdq.core.text import escape_unprintable
from streamdq.infra.clock import get_now_ms
from streamdq.infra.connections import Connections

if TYPE_CHECKING:
    from streamdq.infra.topics.runs import Run, RunRequest


@click.command()
@click.argument("gate")
@click.argument("check")
@click.option("--wait", "wait_ms", type=parse_duration_option, metavar="DURATION", help="Wait this long for a result.")
@click.option("--at", "time_ms", type=parse_time_option, metavar="TIME", help="The scheduled time. [default: now]")
@click.option("--dry-run", is_flag=True, help="Run the check locally, from a topology file. Record and send nothing.")
@by_option
@json_option
@add_connection_options
def trigger(
    gate: str,
    check: str,
    wait_ms: int | None,
    time_ms: int | None,
    dry_run: bool,
    by: str,
    as_json: bool,
    connections: Connections,
) -> int:
    """Request an immediate run of a scheduled check. GATE is a gate's name or its topology file.

    Exit status: with --wait or --dry-run, 1 if the check fails, and 2 if it cannot run or the wait times out.
    """
    from streamdq.cli import output
    from streamdq.cli.gates import find_gate
    from streamdq.core.units import to_datetime
    from streamdq.infra.kafka.cluster import Cluster
    from streamdq.infra.topics.runs import RunRequest, trigger_run, wait_for_run
    from streamdq.sinks.lineage.model import ParentRun

    scheduled_at = datetime.now(UTC) if time_ms is None else to_datetime(time_ms)
    if dry_run:
        request = RunRequest(check=check, scheduled_at=scheduled_at, by=by)
        return _report_run(_run_check_locally(Path(gate), request, connections), as_json)
    cluster, parent = Cluster(connections), ParentRun.from_environment()
    request = trigger_run(cluster, find_gate(gate, cluster).name, check, by, scheduled_at, parent.run, parent.root)
    if wait_ms is not None:
        if run := wait_for_run(cluster, request.id, wait_ms / 1000):
            return _report_run(run, as_json)
        raise StreamdqError(f"the run {request.id} has not ended within --wait, and stays requested. Is a worker up?")
    if as_json:
        output.print_json(request)
    else:
        click.echo(f"Requested the run {request.id}; 'streamdq runs' shows its result.")
    return 0


@click.command()
@click.argument("gate", required=False)
@click.argument("check", required=False)
@click.option("--last", type=click.IntRange(1), default=50, metavar="N", help="List the newest N runs. [default: 50]")
@json_option
@add_connection_options
def runs(gate: str | None, check: str | None, last: int, as_json: bool, connections: Connections) -> None:
    """List the runs of scheduled checks in the last 30 days. GATE is a gate's name or its topology file."""
    from streamdq.cli import output
    from streamdq.cli.gates import find_gate
    from streamdq.cli.views.scheduled import print_runs
    from streamdq.infra.kafka.cluster import Cluster
    from streamdq.infra.topics.runs import RUNS

    cluster = Cluster(connections)
    gate_name = gate and find_gate(gate, cluster).name
    matches = (run for run in RUNS.read_all(cluster) if gate_name in (None, run.gate) and check in (None, run.check))
    newest_runs = list(deque(matches, maxlen=last))
    if as_json:
        output.print_json({"runs": newest_runs})
    else:
        print_runs(newest_runs)


def _run_check_locally(topology_path: Path, request: RunRequest, connections: Connections) -> Run:
    from streamdq.config.topology import load_topology
    from streamdq.core.monitors.check_evaluator import CheckEvaluator
    from streamdq.infra.topics.runs import require_check
    from streamdq.monitoring.scheduled.evaluation import evaluate_run
    from streamdq.monitoring.scheduled.runner import run_check

    if not topology_path.is_file():
        raise StreamdqError(f"--dry-run needs a topology file, and there is no file {topology_path}")
    topology = load_topology(topology_path, connections)
    gate_name, checks = topology.settings.gate, topology.scheduled
    require_check(gate_name, request.check, checks)
    check = checks[request.check]
    findings = run_check(check, request.scheduled_at, connections)
    evaluators = [CheckEvaluator(gate_name, monitor) for monitor in check.rules.monitors]
    return evaluate_run(gate_name, request, findings, evaluators, get_now_ms()).run


def _report_run(run: Run, as_json: bool) -> int:
    """Print `run`, and return the exit status."""
    from streamdq.cli import output
    from streamdq.cli.views.scheduled import format_problems, print_run

    if as_json:
        output.print_json(run)
    if run.result == "error":
        raise StreamdqError(escape_unprintable("; ".join(format_problems(run))))
    if not as_json:
        print_run(run)
    return int(run.result == "failed")
