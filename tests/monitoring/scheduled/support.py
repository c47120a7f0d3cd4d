import json
import shlex
from contextlib import suppress

from click.testing import CliRunner

from streamdq.cli import streamdq
from streamdq.config.topology import load_topology
from streamdq.core.errors import StreamdqError
from tests.harness import wait_until

RULES = """
event_time: at
fields:
  price: {type: number, required: true, min: 0}
  shop: {type: string}
  at: {type: timestamp}
"""


def write_topology(directory, name="checks", settings=None, **checks):
    (directory / "rules.yaml").write_text(RULES)
    path = directory / f"{name}.yaml"
    path.write_text(json.dumps({"gate": name, "scheduled": checks, **(settings or {})}))
    return path


def load_scheduled_check(directory, **settings):
    return load_topology(write_topology(directory, c={"source": "a.jsonl", **settings})).scheduled["c"]


def write_json_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def run_cli(command, kafka=None, **variables):
    """Returns the exit status and stdout of `command`."""
    variables = {"STREAMDQ_KAFKA": kafka, "STREAMDQ_KAFKA_CONFIG": None, **variables}
    result = CliRunner().invoke(streamdq, shlex.split(command), env=variables, standalone_mode=False)
    if result.exception:
        raise result.exception
    return result.return_value or 0, result.stdout


def wait_until_status_published(gate, kafka):
    """Commands cannot resolve a gate name until a worker has published the gate's status."""

    def try_list_runs():
        with suppress(StreamdqError):
            return run_cli(f"runs {gate}", kafka)
        return None

    wait_until(try_list_runs, f"the status of {gate} is published")


def trigger_dry_run(directory, options="", kafka=None, **check_settings):
    topology_path = write_topology(directory, c=check_settings)
    exit_status, output = run_cli(f"trigger {topology_path} c --dry-run --json {options}", kafka)
    report = json.loads(output)
    assert exit_status == (report["result"] == "failed")
    return report
