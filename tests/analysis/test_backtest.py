"""`streamdq backtest`, through the command line's entry point."""

import json
import random
import sys
from pathlib import Path

import pytest

from streamdq.analysis.backtest.runner import backtest_monitors
from streamdq.cli import main
from tests.core.helpers import build_batch, build_engine
from tests.core.monitors.timeline import make_record, to_timestamp_ms

RULES = """
event_time: at
fields:
  at: {type: timestamp, unit: ms}
monitors:
  traffic: {measure: count, window: 1m, every: 1m, min: 30}
  peak: {measure: max, field: v, by: g, window: 1m, every: 1m, max: 10}
"""
RECORDS = [make_record(n, v=99 if n == 100 else 1, g="a") for n in range(1200) if not 600 <= n < 720]
EXPECTED_INCIDENTS = [
    ("peak", "a", "2026-01-01T00:02:00Z", "2026-01-01T00:03:00Z", 99, 10),
    ("traffic", None, "2026-01-01T00:11:00Z", "2026-01-01T00:13:00Z", 0, 30),
]


@pytest.fixture
def run_backtest(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run_command(records, *flags, rules=RULES, config="rules.yaml", source="data.jsonl"):
        Path("rules.yaml").write_text(rules)
        Path("gate.yaml").write_text("{gate: ads, source: ads, rules: rules.yaml}")
        Path("data.jsonl").write_text("\n".join(map(json.dumps, records)))
        rows = "".join("{at},{v},{g}\n".format(**record) for record in records)
        Path("data.csv").write_text("at,v,g\n" + rows)
        monkeypatch.setattr(sys, "argv", ["streamdq", "backtest", config, source, *flags])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code or 0, *capsys.readouterr()

    return run_command


def parse_incidents(stdout):
    keys = ("monitor", "group", "opened_at", "closed_at", "worst", "threshold")
    return [tuple(incident[key] for key in keys) for incident in json.loads(stdout)["incidents"]]


@pytest.mark.parametrize("source", ["data.jsonl", "data.csv"])
@pytest.mark.parametrize("records", [RECORDS, RECORDS[::-1], random.Random(0).sample(RECORDS, len(RECORDS))])
def test_incidents_do_not_depend_on_format_or_order(run_backtest, records, source):
    exit_status, stdout, stderr = run_backtest(records, "--json", source=source)
    assert (exit_status, parse_incidents(stdout), stderr) == (0, EXPECTED_INCIDENTS, "")


def test_outlier_timestamps_open_no_missing_traffic_incident(run_backtest):
    outlier_records = [make_record(second, v=1, g="a") for second in (-1e9, 2e9)]
    _, stdout, stderr = run_backtest(outlier_records + RECORDS[::-1], "--json")
    assert parse_incidents(stdout) == EXPECTED_INCIDENTS
    assert "far from the rest: 2." in stderr


@pytest.mark.parametrize("batch_size", [1, 7, 1000])
def test_isolated_outlier_timestamps_do_not_extend_an_ordered_files_time_range(batch_size):
    records = [make_record(second + {50: -3600, 70: 3600}.get(second % 100, 0)) for second in range(600)]
    batches = [build_batch(records[start : start + batch_size]) for start in range(0, 600, batch_size)]
    result = backtest_monitors(build_engine(RULES), batches, "gate")
    assert (result.start_ms, result.end_ms) == (to_timestamp_ms(0), to_timestamp_ms(599))
    assert result.invalid_timestamp_count == 12


@pytest.mark.parametrize(
    ("late_records", "arrival_seconds"), [([make_record(-3600)], 0), ([], 86_400)], ids=["late", "backfill"]
)
def test_a_topic_starts_with_its_first_arrival_unless_it_was_backfilled(late_records, arrival_seconds):
    timestamps_ms = [to_timestamp_ms(arrival_seconds)] * len(late_records)
    timestamps_ms += [record["at"] + 1000 * arrival_seconds for record in RECORDS]
    batch = build_batch(late_records + RECORDS, timestamps=timestamps_ms)
    result = backtest_monitors(build_engine(RULES), [batch], "gate")
    assert result.start_ms == to_timestamp_ms(0)
    assert [incident.monitor for incident in result.incidents] == ["peak", "traffic"]


def test_the_table_shows_the_gate_name_and_the_alert_count(run_backtest):
    _, stdout, _ = run_backtest(RECORDS, config="gate.yaml")
    assert "ads/peak" in stdout
    assert "max of v for a over 1m was 99, above the maximum of 10" in stdout
    assert "2 incidents, which would have paged 2 times" in stdout


def test_a_monitor_without_evaluations_is_reported(run_backtest):
    assert "traffic was not evaluated" in run_backtest(RECORDS[:30])[2]


@pytest.mark.parametrize(
    ("rules", "cause"),
    [(RULES.split("monitors")[0], "no monitors"), (RULES.replace("event_time: at", ""), "event_time")],
)
def test_rules_that_cannot_be_backtested_stop_it_with_one_line(run_backtest, rules, cause):
    exit_status, _, stderr = run_backtest(RECORDS, rules=rules)
    assert (exit_status, stderr.count("\n")) == (2, 1)
    assert cause in stderr
