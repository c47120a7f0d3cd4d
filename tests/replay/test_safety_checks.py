"""A replay releases nothing that the gate would reject, or that the clean topic would delete unread."""

import json
import shutil
from types import SimpleNamespace

import msgspec
import pytest
import requests

from streamdq.infra.connections import Connections
from streamdq.infra.kafka.cluster import Cluster
from streamdq.infra.topics.ledger import get_ledger_topic
from streamdq.infra.topics.status import STATUS, read_gate_status
from tests.cli.doctor.cli_runner import invoke_cli
from tests.harness import get_now_ms, wait_until
from tests.replay.helpers import (
    HOUR_MS,
    UPPERCASE_CURRENCY_FIX,
    make_order,
    read_clean_ids,
    wait_until_rules_reported,
)

RULES = "fields: {currency: {type: string, one_of: [USD]}}"
RELAXED_RULES = "fields: {currency: {type: string}}"


@pytest.fixture(scope="module")
def deployment(module_environment):
    gates = {name: module_environment.create_gate(RULES, partition_count=2) for name in ("retention", "cli", "http")}
    worker = module_environment.start_worker(*gates.values()).wait_until_ready()
    cluster = Cluster(Connections(kafka=module_environment.broker.address))
    return SimpleNamespace(worker=worker, cluster=cluster, **gates)


def post_replay(worker, gate, **body):
    url = f"{worker.url}/v1/gates/{gate.name}/quarantine/replay"
    return requests.post(url, json={"by": "ada", "reason": "a test", "fix": [UPPERCASE_CURRENCY_FIX], **body})


def copy_checkout(gate, directory, rules):
    """Return the path of a copy of the gate's topology, whose rule file no worker watches."""
    (directory / gate.rules_path.name).write_text(rules)
    return shutil.copy(gate.topology_path, directory)


def test_a_record_that_retention_could_delete_unread_stays_open(module_environment, deployment):
    gate, broker, now_ms = deployment.retention, module_environment.broker, get_now_ms()
    gate.process_records(
        [
            make_order(1, timestamp=now_ms - 100 * HOUR_MS),
            make_order(2, timestamp=now_ms - 60 * HOUR_MS),  # it would expire in 12 hours
            make_order(3, timestamp=now_ms - 100 * HOUR_MS, partition=1),  # kept as long as the next record
            make_order(4, "USD", partition=1),
        ]
    )
    broker.set_topic_config(gate.clean, "retention.ms", 72 * HOUR_MS)
    command = ("replay", gate.topology_path, "--fix", UPPERCASE_CURRENCY_FIX)

    preview = post_replay(deployment.worker, gate, dry_run=True).json()
    result = json.loads(invoke_cli(module_environment, *command, "--json").stdout)
    assert preview["reasons"] == result["reasons"]
    [reason] = result["reasons"]
    assert (reason["kind"], reason["records"], result["released"]) == ("past_retention", 2, 1)
    assert "retention.ms" in reason["detail"]
    assert read_clean_ids(gate) == [3, 4]

    broker.set_topic_config(gate.clean, "retention.ms", 130 * HOUR_MS)
    assert post_replay(deployment.worker, gate).json()["released"] == 2
    assert read_clean_ids(gate) == [1, 2, 3, 4]


def test_a_checkout_with_other_rules_is_refused_unless_confirmed_with_a_reason(
    module_environment, deployment, tmp_path
):
    gate = deployment.cli
    gate.process_records([make_order(1)])
    wait_until_rules_reported(module_environment, gate)
    gate_fingerprint = read_gate_status(deployment.cluster, gate.name).rules_fingerprint

    def run_command(rules, *options):
        return invoke_cli(module_environment, "replay", copy_checkout(gate, tmp_path, rules), *options)

    same_rules_result = run_command(f"# A comment changes no rule.\n{RULES}")
    assert "0 released, 1 still open" in same_rules_result.stdout and "differ" not in same_rules_result.stderr
    error_message = str(run_command(RELAXED_RULES, "--reason", "a test").exception)
    assert gate_fingerprint in error_message and "--allow-different-rules" in error_message
    assert "needs a reason" in str(run_command(RELAXED_RULES, "--allow-different-rules").exception)
    preview = run_command(RELAXED_RULES, "--dry-run")
    assert "1 would be released" in preview.stdout and "--allow-different-rules" in preview.stderr
    assert read_clean_ids(gate) == []

    assert "1 released" in run_command(RELAXED_RULES, "--allow-different-rules", "--reason", "any case").stdout
    assert read_clean_ids(gate) == [1]
    [entry] = get_ledger_topic(gate.name).read_all(deployment.cluster)
    assert (entry.reason, entry.gate_rules) == ("any case", gate_fingerprint) and entry.rules != gate_fingerprint


def test_a_worker_with_other_rules_than_the_monitor_leader_needs_confirmation(module_environment, deployment):
    gate, cluster = deployment.http, deployment.cluster
    gate.process_records([make_order(1)])
    wait_until_rules_reported(module_environment, gate)
    other_status = msgspec.structs.replace(read_gate_status(cluster, gate.name), rules_fingerprint="0123456789abcdef")

    def post_with_other_status(**body):
        STATUS.append(cluster, other_status)
        return post_replay(deployment.worker, gate, **body)

    def get_refusal():  # the worker's next report replaces `other_status`
        response = post_with_other_status(fix=[])
        return response.status_code == 400 and response.text

    error_message = wait_until(get_refusal, "the replay is refused")
    assert "0123456789abcdef" in error_message and "allow_different_rules" in error_message
    assert post_with_other_status(allow_different_rules=True).json()["released"] == 1
