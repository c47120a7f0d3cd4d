"""Incidents of the gate itself, which need no configured monitor."""

import random
from contextlib import closing
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from confluent_kafka import Consumer, TopicPartition

from streamdq.infra.connections import Connections
from streamdq.infra.kafka.cluster import Cluster
from streamdq.infra.topics.gaps import GAPS, Gap
from tests.harness import Record, wait_until
from tests.monitoring.helpers import (
    DAY_MS,
    FIELDS,
    HIGH_PRICE_MONITOR,
    build_rules,
    get_past_timestamp_ms,
    wait_until_monitoring,
)
from tests.services.webhook import run_webhook

FAST_WORKER_CODE = """
from streamdq.core.monitors import alerts
from streamdq.monitoring import lag_poller, source_retention
alerts._MIN_RECOVERY_DELAY_MS, lag_poller._POLL_INTERVAL_SECONDS, source_retention._BASELINE_AGE_SECONDS = 0, 0.5, 1
import runpy; runpy.run_module("streamdq", run_name="__main__")
"""
FAST_WORKER = ("-c", FAST_WORKER_CODE, "run")


def record_gap(environment, gate, group, offsets):
    gap = Gap(
        kind="deleted",
        gate=gate.name,
        group=group,
        topic=gate.source,
        topic_id="id",
        partition=0,
        start_offset=offsets.start,
        end_offset=offsets.stop,
        detected_at=datetime.now(UTC),
    )
    GAPS.append(Cluster(Connections(kafka=environment.broker.address)), gap)


def get_status_for_alert(alert):
    """Rejects every alert of one monitor, and any alert with a description as too large."""
    return 400 if alert["monitor"] == "rejected" else 413 if alert["description"] else 200


@pytest.fixture(scope="module")
def deployment(alerting):
    """Opens an incident on each gate, and then replaces the leader."""
    environment, rng = alerting.environment, random.Random(1)
    old_gate = alerting.create_gate(FIELDS, source_settings={"retention.ms": 7 * DAY_MS})
    old_gate.send([Record({"price": 1}, timestamp=get_past_timestamp_ms(4 * DAY_MS))])
    large_gate = alerting.create_gate(FIELDS, source_settings={"retention.bytes": 150_000})
    large_gate.send([Record({"shop": rng.randbytes(500).hex()}) for _ in range(100)])
    for gate in (old_gate, large_gate):
        alerting.run_command(f"pause {gate.topology_path} --reason test")
    alerting.run_command(f"silence {large_gate.topology_path} streamdq.source_expiring --for 1h --reason test")
    expiring_gate = alerting.create_gate(FIELDS)
    environment.broker.create_topic(expiring_gate.quarantine, settings={"retention.ms": 6 * DAY_MS})
    expiring_gate.send([Record({"price": -1})])
    lost_gate = alerting.create_gate(FIELDS)
    lost_gate.send([Record({"price": 1})] * 111)
    with closing(Consumer({"bootstrap.servers": environment.broker.address, "group.id": lost_gate.group})) as consumer:
        consumer.commit(offsets=[TopicPartition(lost_gate.source, 0, 10)], asynchronous=False)
    for deletion in environment.broker._admin.delete_records([TopicPartition(lost_gate.source, 0, 110)]).values():
        deletion.result()
    with run_webhook() as strict_webhook:
        strict_webhook.get_status = get_status_for_alert
        described_monitor = HIGH_PRICE_MONITOR.replace("}", ", description: long}")
        rejecting_gate = alerting.create_gate(
            build_rules(rejected=HIGH_PRICE_MONITOR, described=described_monitor),
            notify=[alerting.sink, environment.create_sink("webhook", url=strict_webhook.url)],
        )
        gates = {"old": old_gate, "large": large_gate, "expiring": expiring_gate, "rejecting": rejecting_gate}
        gates["lost"] = lost_gate
        first_worker = environment.start_worker(*gates.values(), program=FAST_WORKER)
        wait_until_monitoring(rejecting_gate, first_worker)
        rejecting_gate.send([Record({"price": 500}), Record({"price": -1})])
        alerting.wait_for_alerts(rejecting_gate, "streamdq.alerts_dropped")
        alerting.wait_for_alerts(expiring_gate)
        alerting.wait_for_alerts(old_gate)
        alerting.wait_for_alerts(lost_gate)
        wait_until(lambda: alerting.get_incidents(large_gate), "the silenced incident is open")
        assert first_worker.stop() == 0
        worker = environment.start_worker(*gates.values(), program=FAST_WORKER)
        yield SimpleNamespace(**gates, worker=worker, strict_webhook=strict_webhook)


def wait_for_firing_metric(deployment, gate, kind):
    labels = {"monitor": f"streamdq.{kind}", "kind": kind, "paged_by": "sink"}
    wait_until(lambda: deployment.worker.get_metric("streamdq_monitor_firing", gate, **labels), f"{kind} is firing")


def test_a_rejected_alert_is_reported_and_blocks_no_other(alerting, deployment):
    gate, payloads = deployment.rejecting, deployment.strict_webhook.accepted_payloads
    wait_for_firing_metric(deployment, gate, "alerts_dropped")
    assert [alert["monitor"] for alert in payloads] == ["described", "streamdq.alerts_dropped"]
    assert payloads[0]["id"] == alerting.get_alerts(gate, "described")[0]["id"]
    assert "the full alert was rejected" in payloads[0]["summary"]
    [incident] = alerting.get_incidents(gate, "streamdq.alerts_dropped", "--open")
    assert "the firing alert of rejected was not delivered" in incident["error"] and "400" in incident["error"]
    assert {alert["monitor"] for alert in alerting.get_alerts(gate)} == {"rejected", "described", incident["monitor"]}


def test_a_silence_defers_the_page_for_a_backlog_near_retention_bytes(alerting, deployment):
    gate = deployment.large
    assert not alerting.get_alerts(gate)
    alerting.run_command(f"silence {gate.topology_path} streamdq.source_expiring --for 0s --reason test")
    [alert] = alerting.wait_for_alerts(gate)
    assert "retention.bytes (150,000)" in alert["summary"]
    assert 0.65 < alert["incidents"][0]["worst"] < 1


def test_open_records_that_expire_within_a_week_page_once_until_they_are_resolved(alerting, deployment):
    gate = deployment.expiring
    wait_for_firing_metric(deployment, gate, "quarantine_expiring")
    assert f"retention of {gate.quarantine}: Kafka may delete" in alerting.get_alerts(gate)[0]["summary"]
    alerting.run_command(f"quarantine discard {gate.topology_path} --all --reason test")
    wait_until(lambda: not alerting.get_incidents(gate, options="--open"), "the incident is closed")
    assert len(alerting.get_incidents(gate)) == 1
    assert alerting.get_alert_statuses(gate).count("firing") == 1


def test_a_paused_gate_pages_once_at_half_of_retention_ms_and_recovers(alerting, deployment):
    gate = deployment.old
    wait_for_firing_metric(deployment, gate, "source_expiring")
    wait_until(
        lambda: deployment.worker.get_metric("streamdq_source_retention_used_ratio", gate) > 0.55, "the ratio is known"
    )
    alerting.run_command(f"resume {gate.topology_path} --reason test")
    firing, resolved = alerting.wait_for_alerts(gate, count=2)
    assert firing["summary"] == f"retention of {gate.source}: unread records have reached 57% of retention.ms (7d)"
    assert (resolved["id"], resolved["status"]) == (firing["id"], "resolved")
    [incident] = alerting.get_incidents(gate)
    assert incident["monitor"] == "streamdq.source_expiring" and incident["closed_at"]


def test_lost_source_records_page_once_and_are_counted_once(alerting, deployment):
    gate = deployment.lost
    wait_for_firing_metric(deployment, gate, "source_lost")
    record_gap(alerting.environment, gate, f"{gate.group}:resolver", range(200, 205))
    wait_until(lambda: alerting.get_incidents(gate)[0]["worst"] > 100, "the second gap is reported")
    assert [incident["worst"] for incident in alerting.get_incidents(gate)] == [105]
    [alert] = alerting.get_alerts(gate)
    assert f"Kafka deleted offsets 10 to 109 of {gate.source} partition 0" in alert["summary"]
