"""Monitors on one worker. All gates start together in one fixture, so that the tests' waits overlap."""

from types import SimpleNamespace

import pytest

from streamdq.core.errors import StreamdqError
from tests.harness import Record, get_now_ms, wait_until
from tests.monitoring.helpers import (
    DAY_MS,
    HIGH_PRICE_MONITOR,
    HOUR_MS,
    MINUTE_MS,
    SECOND_MS,
    build_rules,
    get_past_timestamp_ms,
    get_watermark_ms,
    parse_timestamp_ms,
    wait_for_watermark,
)

UNBOUNDED_TIMESTAMP_CONFIG = {"message.timestamp.after.max.ms": 2**63 - 1}
MODES = {"at-least-once": {"delivery": "at-least-once"}, "observe-only": {"clean": None, "quarantine": None}}
SHOP_PRICE_MONITOR = (
    "{measure: max, field: price, by: shop, window: 10m, every: 1s, max: 100, owner: ana, runbook: wiki/price}"
)


def create_two_shop_gate(alerting, rules, **topology_settings):
    """Creates a gate and sends it records: 4 of 5 are valid, and only shop `a` has prices above 100."""
    gate = alerting.create_gate(rules, **topology_settings)
    first_record = Record({"shop": "b", "price": 1}, timestamp=get_past_timestamp_ms(11 * MINUTE_MS))
    recent_ms = get_past_timestamp_ms(MINUTE_MS)
    prices = [("a", 500), ("a", 700), ("b", 5), ("b", -1)]
    recent_records = [Record({"shop": shop, "price": price}, timestamp=recent_ms) for shop, price in prices]
    gate.send([first_record, *recent_records])
    return gate


@pytest.fixture(scope="module")
def deployment(alerting):
    deployment = SimpleNamespace()
    rules = build_rules(
        low_volume="{measure: count, window: 2s, min: 1}", max_age="{measure: age, window: 2s, max: 3s}"
    )
    deployment.single_record_gate = alerting.create_gate(rules, partition_count=2)
    [deployment.single_record] = deployment.single_record_gate.send([Record({"price": 1})])

    rules = build_rules(high_volume="{measure: count, window: 5m, every: 1s, max: 5}")
    deployment.future_gate = alerting.create_gate(rules, source_settings=UNBOUNDED_TIMESTAMP_CONFIG)
    now_ms = get_now_ms()
    timestamps_ms = [now_ms - 11 * MINUTE_MS, now_ms + DAY_MS, *[now_ms - MINUTE_MS] * 10]
    deployment.future_gate.send([Record({"price": 1}, timestamp=timestamp_ms) for timestamp_ms in timestamps_ms])

    rules = build_rules(
        volume_range="{measure: count, window: 1m, every: 5s, min: 590, max: 610}",
        max_age="{measure: age, window: 1m, max: 5s}",
    )
    deployment.backlog_gate = alerting.create_gate(rules, partition_count=3)
    deployment.backlog_end_ms = get_past_timestamp_ms(2 * MINUTE_MS)
    timestamps_ms = range(deployment.backlog_end_ms - HOUR_MS, deployment.backlog_end_ms, 100)
    records = [Record({"price": 1}, timestamp=time_ms, partition=time_ms % 3) for time_ms in timestamps_ms]
    deployment.backlog_gate.send(records)

    rules = build_rules(high_price=SHOP_PRICE_MONITOR)
    deployment.grouped_gate = create_two_shop_gate(alerting, rules)
    deployment.gates_by_mode = {mode: create_two_shop_gate(alerting, rules, **MODES[mode]) for mode in MODES}

    rules = build_rules(high_price=SHOP_PRICE_MONITOR, unsilenced=SHOP_PRICE_MONITOR)
    deployment.silenced_gate = create_two_shop_gate(alerting, rules)
    alerting.run_command(f"silence {deployment.silenced_gate.topology_path} high_price --for 1h --reason maintenance")
    deployment.overridden_gate = alerting.create_gate("fields: {price: {min: 0}, id: {unique_within: 1h}}")
    deployment.idle_gate = alerting.create_gate(build_rules(high_price=HIGH_PRICE_MONITOR))

    gates = [
        deployment.single_record_gate,
        deployment.future_gate,
        deployment.backlog_gate,
        deployment.grouped_gate,
        deployment.silenced_gate,
        deployment.overridden_gate,
        deployment.idle_gate,
        *deployment.gates_by_mode.values(),
    ]
    deployment.worker = alerting.environment.start_worker(*gates).wait_until_ready()
    return deployment


def test_no_traffic_fires_count_and_age_monitors_on_time_despite_an_empty_partition(alerting, deployment):
    for monitor, delay_ms in (("low_volume", 2 * SECOND_MS), ("max_age", 3 * SECOND_MS)):
        [alert] = alerting.wait_for_alerts(deployment.single_record_gate, monitor)
        breach_start_ms = deployment.single_record.timestamp + delay_ms
        assert 0 < parse_timestamp_ms(alert["started_at"]) - breach_start_ms <= SECOND_MS


def test_a_future_record_neither_advances_the_watermark_nor_hides_later_records(alerting, deployment):
    gate, worker = deployment.future_gate, deployment.worker
    [alert] = alerting.wait_for_alerts(gate)
    assert alert["incidents"][0]["worst"] == 10
    wait_for_watermark(get_now_ms(), gate, worker)
    assert worker.get_metric("streamdq_monitor_clock_seconds", gate) * 1000 <= get_now_ms()
    assert worker.get_metric("streamdq_monitor_worst", gate) == 11  # the future record is counted at its arrival time


def test_processing_a_backlog_opens_no_incident_before_the_traffic_ends(alerting, deployment):
    alerting.wait_for_alerts(deployment.backlog_gate, count=2)
    incidents = alerting.get_incidents(deployment.backlog_gate)
    assert sorted(incident["monitor"] for incident in incidents) == ["max_age", "volume_range"]
    assert all(parse_timestamp_ms(incident["opened_at"]) > deployment.backlog_end_ms for incident in incidents)
    assert deployment.worker.get_metric("streamdq_monitor_late_records_total", deployment.backlog_gate) == 0


def test_metrics_report_breached_groups_the_worst_measurement_and_scores(alerting, deployment):
    gate, worker = deployment.grouped_gate, deployment.worker
    alerting.wait_for_alerts(gate)
    wait_for_watermark(get_now_ms(), gate, worker)
    expected = {"broken_groups": 1, "worst": 700, "score": 0.5, "firing": 1, "learning": 0}
    assert {name: worker.get_metric(f"streamdq_monitor_{name}", gate) for name in expected} == expected
    expected_scores = {"overall": 0.8, "accuracy": 0.8, "completeness": 1}
    scores = {name: worker.get_metric("streamdq_quality_score", gate, dimension=name) for name in expected_scores}
    assert scores == expected_scores
    assert worker.get_metric("streamdq_alert_deliveries_total", gate, result="delivered") == 1


def test_incidents_lists_the_breach_and_its_owner(alerting, deployment):
    alerting.wait_for_alerts(deployment.grouped_gate)
    [incident] = alerting.get_incidents(deployment.grouped_gate, options="--open")
    expected = {"version": 1, "group": "a", "measure": "max", "threshold": 100, "owner": "ana", "runbook": "wiki/price"}
    assert expected.items() <= incident.items()
    [line] = alerting.run_command(f"incidents {deployment.grouped_gate.name}").splitlines()[2:]
    assert " open " in line
    assert "max of price for a over 10m was 700, above the maximum of 100" in line
    assert alerting.run_command(f"incidents {deployment.idle_gate.topology_path}") == "No incidents.\n"


@pytest.mark.parametrize("mode", MODES)
def test_monitors_alert_in_every_mode(alerting, deployment, mode):
    [alert] = alerting.wait_for_alerts(deployment.gates_by_mode[mode])
    assert (alert["broken_groups"], alert["total_groups"], alert["incidents"][0]["records"]) == (1, 2, 2)


def test_a_silence_suppresses_one_monitors_alert_until_it_expires(alerting, deployment):
    alerting.wait_for_alerts(deployment.silenced_gate, "unsilenced")
    assert alerting.get_incidents(deployment.silenced_gate, "high_price")
    assert not alerting.get_alerts(deployment.silenced_gate, "high_price")
    alerting.run_command(f"silence {deployment.silenced_gate.name} high_price --for 1s --reason 'nearly done'")
    alerting.wait_for_alerts(deployment.silenced_gate, "high_price")
    assert get_now_ms() >= parse_timestamp_ms(alerting.get_actions(deployment.silenced_gate)[-1]["until"])


def test_an_override_makes_a_rule_a_warning_until_it_expires(alerting, deployment):
    gate = deployment.overridden_gate

    def is_routed_to_clean(record):
        [sent_record] = gate.process_records([Record(record)])
        return sent_record.position not in [quarantined_record.origin for quarantined_record in gate.read_quarantine()]

    assert is_routed_to_clean({"id": "a"})
    for rule, record in (("price.min", {"price": -1}), ("id.unique_within", {"id": "a"})):
        assert not is_routed_to_clean(record)
        alerting.run_command(f"override {gate.name} {rule} --for 1h --reason refunds --by ana")
        wait_until(lambda record=record: is_routed_to_clean(record), "the override applies")
    alerting.run_command(f"override {gate.name} price.min --for 500ms --reason 'nearly done' --by bo")
    wait_until(lambda: not is_routed_to_clean({"price": -1}), "the override has expired")
    assert is_routed_to_clean({"id": "a"})
    assert [action["by"] for action in alerting.get_actions(gate)] == ["ana", "ana", "bo"]
    columns = alerting.run_command(f"actions {gate.name}").splitlines()[2].split()
    assert (columns[2:5], columns[-2:]) == ([gate.name, "override", "price.min"], ["ana", "refunds"])


@pytest.mark.parametrize(
    ("command", "expected_error"),
    [
        ("pause {}x --reason test", "no gate named"),
        ("pause {} --reason ' '", "must each have 1 to 1,000 characters"),
        ("override {} price.mni --for 1h --reason test", "no rule 'price.mni'.*price.min"),
        ("silence {} low_price --for 1h --reason test", "no monitor 'low_price'"),
        ("silence {} --for 31d --reason test", "at most 30 days"),
    ],
)
def test_an_invalid_action_is_rejected(alerting, deployment, command, expected_error):
    wait_until(lambda: get_watermark_ms(deployment.idle_gate, deployment.worker), "the gate has a watermark")
    with pytest.raises(StreamdqError, match=expected_error):
        alerting.run_command(command.format(deployment.idle_gate.name))
    assert alerting.get_actions(deployment.idle_gate) == []
