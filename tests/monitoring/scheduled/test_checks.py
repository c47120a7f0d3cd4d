"""The results of a single run of a scheduled check, and the validation of its settings."""

import os
import random
import statistics
import time
from contextlib import closing
from datetime import UTC, datetime

import pytest
from confluent_kafka import IsolationLevel

from streamdq.config.topology import load_topology
from streamdq.core.errors import StreamdqError
from streamdq.core.monitors.check_evaluator import CheckEvaluator, RunMeasurements
from streamdq.core.units import DAY_MS, to_datetime
from streamdq.monitoring.inhibition import has_inhibiting_incident
from streamdq.monitoring.scheduled.runner import run_check
from streamdq.monitoring.scheduled.scheduler import Scheduler, SchedulerState
from tests.harness import Record, get_now_ms, wait_until
from tests.monitoring.scheduled.support import load_scheduled_check, trigger_dry_run, write_json_lines, write_topology


def sum_stable_offsets(broker, topic):
    return sum(broker.get_end_offsets(topic, IsolationLevel.READ_COMMITTED).values())


def test_a_dated_file_name_uses_the_checks_time_zone(tmp_path):
    write_json_lines(tmp_path / "sales-2026-03-01.jsonl", [{"price": 1}])
    check = {"source": "sales-{since:%Y-%m-%d}.jsonl", "last": "1d", "timezone": "Asia/Tokyo"}
    assert trigger_dry_run(tmp_path, "--at 2026-03-01T21:00Z", **check)["result"] == "passed"
    report = trigger_dry_run(tmp_path, "--at 2026-03-02T21:00Z", **check)
    assert report["problems"] == {"c.arrived": "count over 1d was 0, below the minimum of 1"}


def test_a_file_older_than_the_period_fails_the_arrived_monitor(tmp_path):
    for name, age_seconds in (("new.jsonl", 60), ("old.jsonl", 2 * 86_400)):
        write_json_lines(tmp_path / name, [{"price": 1}])
        os.utime(tmp_path / name, (time.time() - age_seconds,) * 2)
    assert trigger_dry_run(tmp_path, source="old.jsonl", last="1d")["result"] == "failed"
    assert trigger_dry_run(tmp_path, source="*.jsonl", last="1d")["records"] == 1
    assert trigger_dry_run(tmp_path, source="*.jsonl")["records"] == 2


def test_missing_data_breaches_only_one_monitor(tmp_path):
    monitors = {
        "volume": {"measure": "count", "min": 10},
        "shops": {"measure": "count", "by": "shop", "groups": ["a"], "min": 1},
    }
    report = trigger_dry_run(tmp_path, source="a.csv", rules="rules.yaml", monitors=monitors)
    assert list(report["problems"]) == ["c.arrived"]


def test_a_header_without_rows_fails_unless_min_records_is_0(tmp_path):
    (tmp_path / "a.csv").write_text("price,shop,at\n")
    assert list(trigger_dry_run(tmp_path, source="a.csv", rules="rules.yaml")["problems"]) == ["c.arrived"]
    assert trigger_dry_run(tmp_path, source="a.csv", rules="rules.yaml", min_records=0)["result"] == "passed"


def test_a_run_lists_the_unmatched_fields(tmp_path):
    write_json_lines(tmp_path / "a.jsonl", [{"price": 1, "Shop": "a"}])
    unmatched_fields = trigger_dry_run(tmp_path, source="a.jsonl", rules="rules.yaml")["unmatched_fields"]
    assert [(entry["field"], entry["suggestion"]) for entry in unmatched_fields] == [("shop", "Shop"), ("at", None)]


def test_rules_may_fail_up_to_the_limit(tmp_path):
    (tmp_path / "a.csv").write_text("price;shop;at\n" + "1,5;a;\n" * 993 + "-1;a;\n" * 7)
    check = {"source": "a.csv", "rules": "rules.yaml", "read": {"delimiter": ";", "decimal": ","}}
    assert trigger_dry_run(tmp_path, **check, max_fail_rate="0.7%")["result"] == "passed"
    report = trigger_dry_run(tmp_path, **check)
    assert report["problems"] == {"c.rejects": "fail_rate was 0.7%, above the maximum of 0%"}
    assert (report["quarantined"], report["rules"]["price.min"]) == (7, {"checked": 1000, "failed": 7})


def test_measures_span_all_batches(tmp_path):
    rng = random.Random(7)
    records = [{"price": rng.uniform(0, 100), "shop": rng.choice("abc")} for _ in range(25_000)]
    write_json_lines(tmp_path / "a.jsonl", records)
    reference_functions = {
        "sum": sum,
        "mean": statistics.fmean,
        "max": max,
        "stddev": statistics.pstdev,
        "p50": statistics.median,
    }
    monitors = {name: {"measure": name, "field": "price", "by": "shop", "min": 0} for name in reference_functions}
    measurements = run_check(load_scheduled_check(tmp_path, monitors=monitors), datetime.now(UTC), None).measurements
    for name, function in reference_functions.items():
        expected = {shop: function([record["price"] for record in records if record["shop"] == shop]) for shop in "abc"}
        actual = dict(zip(measurements[f"c.{name}"].groups, measurements[f"c.{name}"].values, strict=True))
        assert actual == pytest.approx(expected, rel=0.011 if name == "p50" else 1e-9)


def test_undated_and_future_records_do_not_hide_stale_data(tmp_path):
    times = ["2026-01-01T00:00:00Z", None, "2099-01-01T00:00:00Z"]
    write_json_lines(tmp_path / "a.jsonl", [{"price": 1, "at": event_time, "shop": "a"} for event_time in times])
    monitors = {
        "max_age": {"measure": "age", "max": "2h"},
        "shops": {"measure": "count", "by": "shop", "groups": ["a", "b"], "min": 1},
    }
    check = {"source": "a.jsonl", "rules": "rules.yaml", "monitors": monitors}
    report = trigger_dry_run(tmp_path, "--at 2026-01-01T03:00Z", **check)
    assert report["problems"] == {
        "c.max_age": "age was 3h, above the maximum of 2h",
        "c.shops": "count for b was 0, below the minimum of 1",
    }


def test_the_null_group_is_checked_only_against_the_maximum(tmp_path):
    write_json_lines(tmp_path / "a.jsonl", [{"price": 1}] * 3)
    bounds = {"low_volume": {"min": 5}, "high_volume": {"max": 2}}
    monitors = {name: {"measure": "count", "by": "shop", **bound} for name, bound in bounds.items()}
    report = trigger_dry_run(tmp_path, source="a.jsonl", monitors=monitors)
    assert report["problems"] == {"c.high_volume": "count for (none) was 3, above the maximum of 2"}


def test_change_compares_with_the_previous_run_across_a_restart(tmp_path):
    monitors = {"m": {"measure": "count", "change": {"max_drop": "50%"}}}
    monitor = load_scheduled_check(tmp_path, monitors=monitors).rules.monitors[-1]
    original, restored = CheckEvaluator("g", monitor), CheckEvaluator("g", monitor)
    assert original.evaluate_run(RunMeasurements([""], [100], [100]), 1000) == []
    restored.load_checkpoint(original.dump_checkpoint())
    [incident] = restored.evaluate_run(RunMeasurements([""], [40], [40]), 2000)
    assert (incident.condition, incident.threshold, incident.check) == ("change", 50, "c")
    assert not has_inhibiting_incident([incident], monitor, 2000)  # a check's incident inhibits no downstream alert


@pytest.mark.parametrize(
    ("settings", "transactional", "period", "from_offsets"),
    [
        ({}, False, {}, True),
        ({"message.timestamp.type": "LogAppendTime"}, False, {"last": "1h"}, True),
        ({}, False, {"last": "1h"}, False),
        ({"cleanup.policy": "compact"}, False, {}, False),
        ({}, True, {}, False),
    ],
)
def test_a_topic_is_counted_by_offsets_only_where_that_is_exact(
    module_environment, tmp_path, settings, transactional, period, from_offsets
):
    broker = module_environment.broker
    broker.create_topic(topic := broker.generate_unique_name(), 2, settings)
    producer = broker.create_producer({"transactional.id": topic} if transactional else None)
    if transactional:
        producer.init_transactions(30)
        producer.begin_transaction()
    timestamps_ms = [get_now_ms() - (7_200_000 if index % 3 == 1 else 1000) for index in range(300)]
    records = [
        Record(b"not JSON", key=b"%d" % index, timestamp=timestamp_ms, partition=index % 2)
        for index, timestamp_ms in enumerate(timestamps_ms)
    ]
    broker.produce_records(topic, records, producer)
    if transactional:
        producer.commit_transaction(30)
        wait_until(lambda: sum_stable_offsets(broker, topic) == 302, "the transaction is committed")
    report = trigger_dry_run(tmp_path, kafka=broker.address, source=f"kafka:{topic}", gapless=True, **period)
    assert (report["records"], report["from_offsets"]) == (200 if period and not from_offsets else 300, from_offsets)
    if period:
        earlier_report = trigger_dry_run(
            tmp_path, "--at 5h", broker.address, source=f"kafka:{topic}", gapless=True, **period
        )
        assert earlier_report["records"] == 0


def test_aborted_records_before_non_transactional_records_are_not_counted(module_environment, tmp_path):
    broker = module_environment.broker
    broker.create_topic(topic := broker.generate_unique_name())
    producer = broker.create_producer({"transactional.id": topic})
    producer.init_transactions(30)
    for end_transaction in (producer.commit_transaction, producer.abort_transaction):
        producer.begin_transaction()
        broker.produce_records(topic, [Record(b"1")] * 10, producer)
        end_transaction(30)
    wait_until(lambda: sum_stable_offsets(broker, topic) == 22, "both transactions have ended")
    broker.produce_records(topic, [Record(b"1")] * 500)
    assert trigger_dry_run(tmp_path, kafka=broker.address, source=f"kafka:{topic}")["records"] == 510


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cron": "daily"}, "scheduled.c.cron: must be a cron expression"),
        ({"cron": "0 0 30 2 *"}, "must be a cron expression"),
        ({"cron": "R * * * *"}, "must be a cron expression"),
        ({"timezone": "Europe/Berlim"}, "did you mean 'Europe/Berlin'"),
        ({"source": "a-{date}.csv"}, "braces must hold a date"),
        ({"source": "a-{since:%Y}.csv"}, "needs 'last'"),
        ({"source": "-"}, "must be a file, a glob"),
        ({"source": "kakfa:a"}, "did you mean 'kafka'"),
        ({"source": "sql:sqlite:///a.db"}, "required for a source of sql:URL"),
        ({"source": "sql:sqlite:///a.db", "query": "SELECT 1", "last": "1d"}, "has no effect"),
        ({"gapless": True}, "only for a source of kafka:TOPIC"),
        ({"read": {"format": "cvs"}}, "did you mean 'csv'"),
        ({"max_fail_rate": "1%"}, "needs rules"),
        ({"rules": "none.yaml"}, "scheduled.c.rules: there is no file"),
        ({"monitors": {"ran": {"measure": "count", "min": 1}}}, "name is reserved"),
        ({"monitors": {"m": {"measure": "count"}}}, "needs a condition"),
        ({"monitors": {"m": {"measure": "age", "max": "1h"}}}, "needs rules that set event_time"),
        ({"rules": "rules.yaml", "monitors": {"m": {"measure": "sum", "field": "prise", "min": 1}}}, "'price'"),
        ({"rules": "secret.yaml", "monitors": {"m": {"measure": "count", "by": "user.id", "min": 1}}}, "sensitive"),
    ],
)
def test_an_invalid_setting_is_reported_with_its_location(tmp_path, settings, message):
    (tmp_path / "secret.yaml").write_text("fields: {user: {sensitive: true}}")
    with pytest.raises(StreamdqError, match=r"checks\.yaml:1: scheduled\.c") as exc_info:
        load_scheduled_check(tmp_path, **settings)
    assert message in str(exc_info.value)


def test_five_missed_days_are_coalesced_into_one_run(tmp_path):
    topology = load_topology(write_topology(tmp_path, c={"source": "a.jsonl", "cron": "0 0 * * *"}))
    now_ms = get_now_ms()
    midnight_ms = now_ms // DAY_MS * DAY_MS
    scheduler_state = SchedulerState(next_due_times={"c": ("0 0 * * * UTC", midnight_ms - 5 * DAY_MS)})
    with closing(Scheduler(topology, None, scheduler_state, [])) as scheduler:
        scheduler.run_step(now_ms)
        assert [request.scheduled_at for request in scheduler_state.pending_requests] == [to_datetime(midnight_ms)]
        for day in (1, 2):  # while that run is in progress, only the latest due time is queued
            scheduler.run_step(midnight_ms + day * DAY_MS)
        pending_times = [request.scheduled_at for request in scheduler_state.pending_requests]
        assert pending_times == [to_datetime(midnight_ms), to_datetime(midnight_ms + 2 * DAY_MS)]
        assert scheduler.get_next_due_times() == {"c": to_datetime(midnight_ms + 3 * DAY_MS)}
