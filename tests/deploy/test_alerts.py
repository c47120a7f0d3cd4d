"""Each alert, on synthetic series, through `promtool test rules`."""

import json
import re

import pytest

from tests.deploy.artifacts import ALERT_RULES_PATH, ROOT, read_yaml, run_tool

# A sample every 5 s for 20 minutes. Two workers share a healthy gate at 200 records a second.
HEALTHY_SERIES = {
    'records_total{outcome="clean"}': "0+480x240",
    'records_total{outcome="quarantined"}': "0+20x240",
    'rule_checks_total{rule="at.max_delay"}': "0+500x240",
    'rule_failures_total{rule="at.max_delay"}': "0+5x240",
    "consumer_lag{}": "50x240",
    "assigned_partitions{}": "3x240",
    'waiting{dependency="redis"}': "0x240",
    "paused{}": "0x240",
    "rules_invalid{}": "0x240",
    'alerts_waiting{sink="oncall"}': "0x240",
    "source_records_lost_total{}": "0x240",
}
IDLE_SERIES = {name: "0x240" for name in HEALTHY_SERIES if "_total" in name} | {"consumer_lag{}": "0x240"}
STALLED_SERIES = IDLE_SERIES | {"consumer_lag{}": "0+500x240"}
HIGH_QUARANTINE_SERIES = {'records_total{outcome="quarantined"}': "0+100x240"}
LATE_DATA_SERIES = {  # every record, from the end of the second minute
    'records_total{outcome="clean"}': "0+480x24 11520x215",
    'records_total{outcome="quarantined"}': "0+20x24 980+500x215",
    'rule_failures_total{rule="at.max_delay"}': "0+5x24 620+500x215",
}
LOSS_SERIES = {"source_records_lost_total{}": "0x24 100x215"}
DEFERRED_BURST_SERIES = {"deferred_records_total{}": "0x12 250x227", "deferred_lag{}": "0x12 501x227"}
DEFERRED_STREAM_SERIES = {"deferred_records_total{}": "0+10x240", "deferred_lag{}": "2000x240"}
STALE_SERIES = dict.fromkeys(HEALTHY_SERIES, "1x12 stale")


def build_monitor_series(kind, values="1x240", paged_by="prometheus"):
    return {
        f'monitor_firing{{monitor="m", kind="{kind}", paged_by="{paged_by}"}}': values,
        'monitor_broken_groups{monitor="m"}': values,
    }


# Each case has: overrides of HEALTHY_SERIES, the evaluation time, and the only firing alert with its severity.
CASES = {
    "a healthy gate": ({}, "19m", ""),
    "a monitor finds bad data": (build_monitor_series("bad_data"), "19m", "BadData page"),
    "a monitor finds no data": (IDLE_SERIES | build_monitor_series("no_data"), "19m", "NoData page"),
    "a monitor finds late data": (LATE_DATA_SERIES | build_monitor_series("late_data"), "19m", "LateData page"),
    "a sink pages for the monitor": (
        HIGH_QUARANTINE_SERIES | build_monitor_series("bad_data", paged_by="sink"),
        "19m",
        "BadData info",
    ),
    "a monitor has recovered": (build_monitor_series("bad_data", "1x24 0x215"), "3m", ""),
    "a firing monitor is between leaders": (build_monitor_series("bad_data", "1x24 stale"), "10m", "BadData page"),
    "a firing monitor was removed": (build_monitor_series("bad_data", "1x24 stale"), "19m", ""),
    "a high quarantine rate": (HIGH_QUARANTINE_SERIES, "19m", "BadData page"),
    "a high quarantine rate that the monitor misses": (
        HIGH_QUARANTINE_SERIES | build_monitor_series("bad_data", "0x240"),
        "19m",
        "BadData page",
    ),
    "a brief high quarantine rate": (HIGH_QUARANTINE_SERIES, "4m", ""),
    "data has been late for 8 seconds": (LATE_DATA_SERIES, "2m8s", "LateData page"),
    "late data is not also bad data": (LATE_DATA_SERIES, "19m", "LateData page"),
    "one late record on an idle topic": (
        IDLE_SERIES | {name: "0x24 1x215" for name in HEALTHY_SERIES if "max_delay" in name},
        "2m30s",
        "",
    ),
    "no records arrive": (IDLE_SERIES, "19m", "NoData ticket"),
    "no records arrive, and a monitor allows that": (IDLE_SERIES | build_monitor_series("no_data", "0x240"), "19m", ""),
    "the backlog is large": ({"consumer_lag{}": "50000x240"}, "19m", "GateBehind page"),
    "the gate is stalled": (STALLED_SERIES, "19m", "GateBehind page"),
    "redis is down": (STALLED_SERIES | {'waiting{dependency="redis"}': "1x240"}, "19m", "GateWaiting page"),
    "redis is down briefly": ({'waiting{dependency="redis"}': "1x8 0x231"}, "1m15s", ""),
    "kafka is down": (
        IDLE_SERIES | {'waiting{dependency="kafka"}': "1x240", "assigned_partitions{}": "0x240"},
        "19m",
        "GateWaiting page",
    ),
    "the gate is paused": (STALLED_SERIES | {"paused{}": "1x240"}, "19m", "GatePaused ticket"),
    "deferred records stay pending": (DEFERRED_BURST_SERIES, "19m", "DeferredRecordsPending page"),
    "deferred records are pending briefly": (DEFERRED_BURST_SERIES, "14m", ""),
    "deferred records are pending in a restarted worker": (
        {"deferred_lag{}": "500x240"},
        "19m",
        "DeferredRecordsPending page",
    ),
    "deferred records are resolved steadily": (DEFERRED_STREAM_SERIES, "19m", ""),
    "deferred records accumulate": (
        DEFERRED_STREAM_SERIES | {"deferred_lag{}": "0+40x240"},
        "19m",
        "DeferredRecordsPending page",
    ),
    "deferred records are pending in a paused gate": (
        DEFERRED_BURST_SERIES | {"paused{}": "1x240"},
        "19m",
        "GatePaused ticket",
    ),
    "every worker is down": (STALE_SERIES, "19m", "GateDown page"),
    "no worker ever started": (dict.fromkeys(HEALTHY_SERIES, "_"), "19m", "GateDown page"),
    "a rebalance": ({"assigned_partitions{}": "3x11 0x5 3x222"}, "1m25s", ""),
    "a sink accepts no alerts": ({'alerts_waiting{sink="oncall"}': "1x240"}, "19m", "SinkFailing page"),
    "a sink rejects an alert": (build_monitor_series("alerts_dropped", paged_by="sink"), "19m", "AlertsDropped page"),
    "open records expire soon": (build_monitor_series("quarantine_expiring"), "19m", "QuarantineExpiring page"),
    "unread records expire soon": (build_monitor_series("source_expiring"), "19m", "SourceExpiring page"),
    "source records are lost": (LOSS_SERIES | build_monitor_series("source_lost"), "19m", "SourceRecordsLost page"),
    "source records are lost, and a sink pages": (
        LOSS_SERIES | build_monitor_series("source_lost", paged_by="sink"),
        "19m",
        "SourceRecordsLost info",
    ),
    "source records are lost without a monitor leader": (LOSS_SERIES, "19m", "SourceRecordsLost page"),
    "an edit is invalid": ({"rules_invalid{}": "1x240"}, "19m", "RulesRefused ticket"),
    "an edit is invalid, briefly": ({"rules_invalid{}": "1x24 0x215"}, "6m", ""),
    "a shadow has a high quarantine rate": (HIGH_QUARANTINE_SERIES, "19m", ""),
    "a shadow finds late data": (LATE_DATA_SERIES, "19m", ""),
    "a shadow's monitor fires": (build_monitor_series("bad_data", paged_by="nobody"), "19m", ""),
    "a shadow has consumer lag": (STALLED_SERIES, "19m", ""),
    "a shadow has ended": (STALE_SERIES, "19m", ""),
}


@pytest.mark.parametrize("case", CASES)
def test_only_the_expected_alert_fires(case, tmp_path):
    series_overrides, evaluation_time, expected = CASES[case]
    gate = "g.shadow" if case.startswith("a shadow") else "g"
    series = [
        {"series": "streamdq_" + name.replace("{", f'{{gate="{gate}", instance="{worker}", '), "values": values}
        for name, values in (HEALTHY_SERIES | series_overrides).items()
        for worker in "ab"
    ]
    expected_samples = []
    if expected:
        alert_name, severity = expected.split()
        expected_samples = [{"labels": f'{{alertname="Streamdq{alert_name}", severity="{severity}"}}', "value": 1}]
    query = 'count by (alertname, severity) (ALERTS{alertstate="firing"})'
    test = {"interval": "5s", "input_series": series}
    test["promql_expr_test"] = [{"expr": query, "eval_time": evaluation_time, "exp_samples": expected_samples}]
    step = "2s" if evaluation_time.endswith("s") else "30s"
    test_path = tmp_path / "test.yaml"
    test_suite = {"rule_files": [str(ALERT_RULES_PATH)], "evaluation_interval": step, "tests": [test]}
    test_path.write_text(json.dumps(test_suite))
    assert "SUCCESS" in run_tool("promtool", "test", "rules", test_path)


def test_each_alert_has_a_case_and_a_runbook_entry():
    alerts = [rule for group in read_yaml(ALERT_RULES_PATH)["groups"] for rule in group["rules"] if "alert" in rule]
    names = {rule["alert"] for rule in alerts}
    assert names == {f"Streamdq{expected.split()[0]}" for _, _, expected in CASES.values() if expected}
    assert names == set(re.findall(r"^## (\w+)$", (ROOT / "docs/runbook.md").read_text(), re.MULTILINE))
    assert all(rule["annotations"]["runbook"] == f"docs/runbook.md#{rule['alert'].lower()}" for rule in alerts)
