"""One worker, started from the chart, monitored by a real Prometheus and Alertmanager."""

import json
import math
import re
import sys
from collections import Counter
from itertools import islice

import pytest

from streamdq.cli.demo.impressions import generate_impressions
from tests.conftest import skip_if_unavailable
from tests.deploy.artifacts import ALERT_RULES_PATH, DASHBOARD_PATHS, ROOT, read_yaml, run_tool
from tests.deploy.late_data import generate_impression_records
from tests.deploy.stack import run_monitoring_stack
from tests.harness import Record, get_now_ms, wait_until

MONITORED_RULES = """
event_time: at
fields: {at: {type: timestamp, unit: ms}, n: {min: 0}}
monitors:
  rejects:  {measure: fail_rate, window: 1s, recover_after: 5m, max: 1%}
  traffic:  {measure: count, window: 1s, recover_after: 5m, min: 1000}
  lateness: {measure: max, field: $delay, window: 1s, recover_after: 5m, max: 1s}
"""
ALERT_NAME_BY_MONITOR = {"rejects": "StreamdqBadData", "traffic": "StreamdqNoData", "lateness": "StreamdqLateData"}
IMPRESSION_COUNT = 500
IMPRESSION_SEED = 1


@pytest.fixture(scope="module")
def gates(module_environment):
    return {
        "sink": module_environment.create_gate(MONITORED_RULES, notify=["../sinks/ads-oncall.yaml"]),
        "prometheus": module_environment.create_gate(MONITORED_RULES),
    }


@pytest.fixture(scope="module")
def stack(module_environment, gates):
    with skip_if_unavailable(run_monitoring_stack(module_environment, *gates.values())) as stack:
        stack.impressions_gate.send(
            generate_impression_records(IMPRESSION_COUNT, IMPRESSION_SEED, lateness_ms=3_600_000)
        )

        def trigger_monitors():
            for gate in gates.values():
                gate.send([Record({"at": get_now_ms() - 2000, "n": -1})])
            return stack.worker.get_metric("streamdq_monitor_firing") == len(gates) * len(ALERT_NAME_BY_MONITOR)

        wait_until(trigger_monitors, "every monitor fires")
        yield stack


def test_late_data_reaches_alertmanager_through_prometheus(stack):
    [alert] = wait_until(lambda: stack.get_alerts(stack.impressions_gate), "Alertmanager has an alert")
    assert (alert["labels"]["alertname"], alert["receivers"]) == ("StreamdqLateData", [{"name": "pager"}])


def test_every_dashboard_query_returns_numbers(stack):
    panels = [panel for path in DASHBOARD_PATHS for panel in json.loads(path.read_text())["panels"]]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    assert len(queries) > 20
    for query in queries:
        query = re.sub(r"\$namespace|\$gate", ".*", query).replace("$__rate_interval", "1m")
        wait_until(lambda: any(math.isfinite(value) for _, value in stack.prometheus.run_query(query)), query)  # noqa: B023


@pytest.mark.parametrize("paged_by", ["sink", "prometheus"])
def test_an_incident_alerts_the_pager_once(stack, gates, paged_by):
    gate = gates[paged_by]
    expected = {(name, "nobody" if paged_by == "sink" else "pager") for name in ALERT_NAME_BY_MONITOR.values()}
    expected |= {(f"{gate.name}/{monitor}", "pager") for monitor in ALERT_NAME_BY_MONITOR if paged_by == "sink"}
    wait_until(lambda: len(stack.get_alerts(gate)) >= len(expected), "every monitor has alerted")
    alerts = [(alert["labels"], alert["receivers"][0]["name"]) for alert in stack.get_alerts(gate)]
    assert {(labels["alertname"], receiver) for labels, receiver in alerts} == expected
    paged_monitors = [labels["monitor"] for labels, receiver in alerts if receiver == "pager"]
    assert sorted(paged_monitors) == sorted(ALERT_NAME_BY_MONITOR)


def test_every_metric_that_the_alerts_read_has_the_expected_value(stack, gates):
    # A `decode` fault has no event time, and a `max_future` fault cancels the lateness, so that record is clean.
    impressions = islice(generate_impressions(0, 1, IMPRESSION_SEED), IMPRESSION_COUNT)
    fault_counts = Counter(impression.violated_rule for impression in impressions)
    decoded_count = IMPRESSION_COUNT - fault_counts["decode"]
    clean_count = fault_counts["served_at.max_future"]
    gate_label = f'gate="{stack.impressions_gate.name}"'
    rule_labels = f'{gate_label}, rule="served_at.max_delay"'
    monitor_labels = f'gate="{gates["prometheus"].name}", monitor="traffic"'
    expected_values = [
        ("streamdq_records_total", f'{gate_label}, outcome="quarantined"', IMPRESSION_COUNT - clean_count),
        ("streamdq_rule_checks_total", rule_labels, decoded_count),
        ("streamdq_rule_failures_total", rule_labels, decoded_count - clean_count),
        ("streamdq_quarantine_open", gate_label, IMPRESSION_COUNT - clean_count),
        ("streamdq_quarantine_expiry_seconds", gate_label, pytest.approx(30 * 86_400, abs=600)),
        ("streamdq_source_records_lost_total", gate_label, 0),
        ("streamdq_assigned_partitions", gate_label, 6),
        ("streamdq_consumer_lag", gate_label, 0),
        ("streamdq_deferred_lag", gate_label, 0),
        ("streamdq_deferred_records_total", gate_label, 0),
        ("streamdq_waiting", f'{gate_label}, dependency="redis"', 0),
        ("streamdq_paused", gate_label, 0),
        ("streamdq_rules_invalid", gate_label, 0),
        ("streamdq_alerts_waiting", gate_label, 0),
        ("streamdq_monitor_firing", monitor_labels, 1),
        ("streamdq_monitor_broken_groups", monitor_labels, 1),
    ]
    alert_metric_names = set(re.findall(r"(?<!:)streamdq_\w+", ALERT_RULES_PATH.read_text()))
    dashboard_metric_names = {"streamdq_quarantine_open", "streamdq_quarantine_expiry_seconds"}
    assert alert_metric_names == {name for name, _, _ in expected_values} - dashboard_metric_names

    def wait_for_value(selector, expected):
        def has_expected_value():
            return [value for _, value in stack.prometheus.run_query(selector)] == [expected]

        wait_until(has_expected_value, f"{selector} is {expected}")

    for name, labels, expected in expected_values:
        wait_for_value(f"{name}{{{labels}}}", expected)


def test_the_metrics_follow_prometheus_conventions(stack):
    assert run_tool("promtool", "check", "metrics", stdin=stack.worker.get("/metrics")[1]) == ""


def test_the_chart_makes_the_worker_log_json(stack):
    entries = [json.loads(line) for line in stack.worker.read_log().splitlines()]
    assert any(entry["message"].startswith(f"{stack.impressions_gate.name} is reading") for entry in entries)


def test_the_traffic_command_of_compose_creates_its_topic_and_sends_to_it(module_environment):
    broker = module_environment.broker
    command, _ = read_yaml(ROOT / "docker-compose.yml")["services"]["traffic"]["command"]
    topic = broker.generate_unique_name()
    output = run_tool(sys.executable, "-m", "streamdq", command, topic, "--seconds=1", f"--kafka={broker.address}")
    assert output == f"Sent {len(broker.read(topic)):,} records to {topic}\n"
    assert broker.read(topic)
