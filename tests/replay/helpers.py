"""Helpers that replay a gate's quarantine, in the test process or in a subprocess."""

import json
import os
import subprocess
import sys

from streamdq.config.topology import load_topology
from streamdq.infra.connections import Connections
from streamdq.infra.kafka.cluster import Cluster
from streamdq.infra.topics.status import read_statuses
from streamdq.quarantine import Selection
from streamdq.replay import Request, replay
from tests.harness import Record, wait_until

RULES = """
fields:
  id:       {type: integer, required: true, unique_within: 1h}
  price:    {type: number, min: 0}
  currency: {type: string, one_of: [USD, EUR]}
"""
UPPERCASE_CURRENCY_FIX = "currency = upper(currency)"
HOUR_MS = 3_600_000


def make_order(order_id, currency="usd", price=1, **record_options):
    """Build an order. The default `currency` fails `RULES`, and `UPPERCASE_CURRENCY_FIX` repairs it."""
    return Record({"id": order_id, "price": price, "currency": currency}, **record_options)


def run_replay(environment, gate, *fixes, rules=(), progress=lambda _: None, cancel=None, registry=None, **request):
    connections = Connections(kafka=environment.broker.address, redis=environment.redis_server.url, registry=registry)
    request = Request(by="test", fixes=fixes, selection=Selection(rules=rules), **request)
    return replay(load_topology(gate.topology_path, connections), connections, request, progress, cancel)


def wait_until_rules_reported(environment, gate):
    """Wait until the gate's status has the fingerprint of its rule file."""
    connections = Connections(kafka=environment.broker.address, redis=environment.redis_server.url)
    cluster, fingerprint = Cluster(connections), load_topology(gate.topology_path).rules.fingerprint

    def is_reported():
        status = read_statuses(cluster).get(gate.name)
        return status and status.rules_fingerprint == fingerprint

    wait_until(is_reported, f"{gate.name} reports the rules {fingerprint}")


def get_result_counts(result):
    return result.selected, result.released, result.still_failing


def get_reason_counts(result):
    return {reason.detail if reason.kind == "rule" else reason.kind: reason.records for reason in result.reasons}


def replay_after_dry_run(environment, gate, *fixes, **request):
    """Replay after a dry run, and assert that the dry run reported the same counts and changed no state."""

    def capture_state():
        claims = {key: environment.redis.hgetall(key) for key in environment.redis.keys(f"*{{{gate.name}@*:*:*:*")}
        return (
            environment.broker.get_end_offsets(gate.clean),
            environment.broker.get_partition_count(f"streamdq.ledger.{gate.name}"),
            claims,
        )

    initial_state = capture_state()
    dry_run_result = run_replay(environment, gate, *fixes, dry_run=True, **request)
    assert capture_state() == initial_state
    result = run_replay(environment, gate, *fixes, **request)
    assert get_result_counts(dry_run_result) == get_result_counts(result)
    assert get_reason_counts(dry_run_result) == get_reason_counts(result)
    gate.read_clean()  # waits for the transaction's markers
    return result


def read_clean_ids(gate):
    return sorted(json.loads(record.value)["id"] for record in gate.read_clean() if record.value)


def delete_claims(environment, gate):
    """Simulate claim expiry: delete the gate's claims, but keep the state key that marks them as complete."""
    environment.redis.delete(*environment.redis.keys(f"*{{{gate.name}@*}}:0:*"))


def delete_redis_state(environment, gate):
    """Simulate data loss in Redis: delete all keys of the gate, which forces a rebuild of its claims."""
    environment.redis.delete(*environment.redis.keys(f"*{{{gate.name}@*"))


def build_process_env(environment):
    return {**os.environ, "STREAMDQ_KAFKA": environment.broker.address, "STREAMDQ_REDIS": environment.redis_server.url}


def start_replay_process(environment, gate, *arguments, program=("-m", "streamdq")):
    command_line = [sys.executable, *program, "replay", gate.topology_path, *arguments]
    return subprocess.Popen(
        command_line, env=build_process_env(environment), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )
