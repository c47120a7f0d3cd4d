"""Upstream and downstream gates run in separate workers, so inhibition state must propagate through Kafka."""

from types import SimpleNamespace

import pytest

from tests.harness import Record, get_now_ms, wait_until
from tests.monitoring.helpers import (
    HIGH_PRICE_MONITOR,
    LOW_VOLUME_MONITOR,
    SECOND_MS,
    build_rules,
    send_continuously,
    wait_for_watermark,
    wait_until_monitoring,
)

DOWNSTREAM_GATE_ATTRIBUTES = ["idle_consumer", "direct_dependent", "transitive_dependent", "paused_consumer"]


@pytest.fixture(scope="module")
def deployment(alerting):
    environment = alerting.environment
    volume_rules = build_rules(low_volume=LOW_VOLUME_MONITOR)
    volume_and_price_rules = build_rules(low_volume=LOW_VOLUME_MONITOR, high_price=HIGH_PRICE_MONITOR)
    deployment = SimpleNamespace()
    deployment.idle_upstream = alerting.create_gate(volume_rules)
    deployment.paused_upstream = alerting.create_gate(build_rules())
    for gate in (deployment.idle_upstream, deployment.paused_upstream):
        environment.broker.create_topic(gate.clean)

    def create_consumer_gate(upstream_gate):
        return alerting.create_gate(volume_rules, partition_count=0, source=upstream_gate.clean)

    deployment.idle_consumer = create_consumer_gate(deployment.idle_upstream)
    deployment.paused_consumer = create_consumer_gate(deployment.paused_upstream)
    deployment.direct_dependent = alerting.create_gate(volume_and_price_rules, upstream=[deployment.idle_upstream.name])
    deployment.transitive_dependent = alerting.create_gate(volume_rules, upstream=[deployment.idle_consumer.name])

    alerting.run_command(f"pause {deployment.paused_upstream.topology_path} --reason migration")
    environment.start_worker(deployment.idle_upstream, deployment.paused_upstream)
    alerting.wait_for_alerts(deployment.idle_upstream)
    downstream_gates = [getattr(deployment, name) for name in DOWNSTREAM_GATE_ATTRIBUTES]
    worker = environment.start_worker(*downstream_gates)
    for gate in downstream_gates:
        wait_until_monitoring(gate, worker)
    deployment.direct_dependent.send([Record({"price": 500})])
    wait_for_watermark(get_now_ms() + 7 * SECOND_MS, deployment.direct_dependent, worker)
    return deployment


@pytest.mark.parametrize("gate_attribute", DOWNSTREAM_GATE_ATTRIBUTES)
def test_an_upstream_outage_opens_an_incident_with_its_alert_inhibited(alerting, deployment, gate_attribute):
    gate = getattr(deployment, gate_attribute)
    assert alerting.get_incidents(gate, "low_volume", "--open")
    assert not alerting.get_alerts(gate, "low_volume")


def test_a_breach_unrelated_to_upstream_is_not_inhibited(alerting, deployment):
    assert alerting.wait_for_alerts(deployment.direct_dependent, "high_price")[0]["incidents"][0]["worst"] == 500


def test_after_upstream_recovers_only_open_incidents_alert(alerting, deployment):
    def make_single_record_batch():
        return [Record({"price": 1})]

    with (
        send_continuously(alerting.environment, deployment.idle_upstream, make_single_record_batch),
        send_continuously(alerting.environment, deployment.paused_upstream, make_single_record_batch),
    ):
        alerting.run_command(f"resume {deployment.paused_upstream.name} --reason done")
        alerting.wait_for_alerts(deployment.direct_dependent, "low_volume")
        for gate in (deployment.idle_consumer, deployment.paused_consumer):
            wait_until(lambda gate=gate: not alerting.get_incidents(gate, options="--open"), "no incident is open")
            assert not alerting.get_alerts(gate)
        assert alerting.get_alert_statuses(deployment.idle_upstream) == ["firing", "resolved"]
