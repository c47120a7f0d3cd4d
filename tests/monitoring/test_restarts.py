"""Monitor state and undelivered alerts persist when a worker is replaced."""

from types import SimpleNamespace

import pytest

from tests.harness import Record, get_now_ms, wait_until
from tests.monitoring.helpers import (
    HIGH_PRICE_MONITOR,
    LOW_VOLUME_MONITOR,
    MINUTE_MS,
    SECOND_MS,
    build_rules,
    get_past_timestamp_ms,
    parse_timestamp_ms,
    wait_for_watermark,
    wait_until_monitoring,
)
from tests.services.webhook import run_webhook

ANOMALY_MONITOR = "{measure: mean, field: price, window: 1s, anomaly: true}"


@pytest.fixture(scope="module")
def deployment(alerting):
    environment = alerting.environment
    deployment = SimpleNamespace()
    with run_webhook() as deployment.failing_webhook, run_webhook() as hanging_webhook:
        deployment.failing_webhook.status = 503
        hanging_webhook.responses_enabled.clear()
        sinks = [
            environment.create_sink("webhook", url=hanging_webhook.url, timeout="1m"),
            environment.create_sink("webhook", url=deployment.failing_webhook.url),
        ]
        price_rules = build_rules(high_price=HIGH_PRICE_MONITOR)
        deployment.retry_gate = alerting.create_gate(price_rules, notify=[*sinks, alerting.sink])
        deployment.anomaly_gate = alerting.create_gate(build_rules(price_anomaly=ANOMALY_MONITOR))
        timestamps_ms = range(get_past_timestamp_ms(2 * MINUTE_MS), get_now_ms(), 250)
        records = [Record({"price": 10 + time_ms % 7 / 10}, timestamp=time_ms) for time_ms in timestamps_ms]
        deployment.anomaly_gate.send(records)
        original_monitors = dict.fromkeys(["kept", "removed", "resized", "relaxed"], LOW_VOLUME_MONITOR)
        deployment.edited_gate = alerting.create_gate(build_rules(**original_monitors))
        gates = [deployment.retry_gate, deployment.anomaly_gate, deployment.edited_gate]

        first_worker = environment.start_worker(*gates)
        wait_until_monitoring(deployment.retry_gate, first_worker)
        deployment.retry_gate.send([Record({"price": 500})])
        alerting.wait_for_alerts(deployment.retry_gate)
        deployment.retry_gate.process_records([Record({"price": 1})])  # while one sink hangs and another fails
        alerting.wait_for_alerts(deployment.retry_gate, count=2)
        alerting.wait_for_alerts(deployment.edited_gate, count=4)
        wait_until(lambda: len(deployment.failing_webhook.requests) > 1, "the failing sink is retried")
        assert first_worker.stop() == 0

        deployment.failing_webhook.status = 200
        edited_rules = build_rules(
            kept=LOW_VOLUME_MONITOR,
            resized=LOW_VOLUME_MONITOR.replace("2s", "1s"),
            relaxed=LOW_VOLUME_MONITOR.replace("min: 1", "min: 0"),
            added=LOW_VOLUME_MONITOR,
        )
        deployment.edited_gate.rules_path.write_text(edited_rules)
        deployment.worker = environment.start_worker(*gates)
        yield deployment


def test_a_failing_sink_blocks_nothing_and_receives_its_alerts_after_a_restart(alerting, deployment):
    wait_until(lambda: len(deployment.failing_webhook.accepted_payloads) == 2, "the sink has accepted 2 alerts")
    assert deployment.failing_webhook.accepted_payloads == alerting.get_alerts(deployment.retry_gate)
    assert alerting.get_alert_statuses(deployment.retry_gate) == ["firing", "resolved"]


def test_a_baseline_persists_across_a_worker_restart(alerting, deployment):
    deployment.anomaly_gate.send([Record({"price": 900})])  # the new worker has seen no other record
    [alert] = alerting.wait_for_alerts(deployment.anomaly_gate)
    assert (alert["incidents"][0]["condition"], alert["incidents"][0]["worst"]) == ("anomaly", 900)


def test_editing_monitors_affects_only_their_incidents(alerting, deployment):
    gate = deployment.edited_gate
    alerting.wait_for_alerts(gate, count=9)
    wait_for_watermark(get_now_ms(), gate, deployment.worker)
    expected = {
        "kept": ["firing"],
        "removed": ["firing", "resolved"],
        "relaxed": ["firing", "resolved"],
        "resized": ["firing", "resolved", "firing"],
        "added": ["firing"],
    }
    assert {monitor: alerting.get_alert_statuses(gate, monitor) for monitor in expected} == expected
    open_incidents = {incident["monitor"]: incident for incident in alerting.get_incidents(gate, options="--open")}
    assert open_incidents.keys() == {"kept", "resized", "added"}
    [removed_incident] = alerting.get_incidents(gate, "removed")
    added_opened_ms = parse_timestamp_ms(open_incidents["added"]["opened_at"])
    assert added_opened_ms >= parse_timestamp_ms(removed_incident["closed_at"]) + 2 * SECOND_MS
