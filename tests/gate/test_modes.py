"""Observe-only gates, at-least-once delivery, `start: latest` and gate metrics."""

import json
from types import SimpleNamespace

import pytest

from tests.gate import traffic
from tests.harness import Record, get_now_ms, wait_until

PRICE_RULES = "fields: {price: {type: number, min: 0}}"
METRICS_RULES = """
event_time: at
fields:
  at:    {type: timestamp, unit: ms}
  price: {type: number, min: 0}
checks:
  max_price: {field: price, max: 10, on_fail: warn}
"""
OBSERVE_ONLY_SETTINGS = {"clean": None, "quarantine": None}


@pytest.fixture(scope="module")
def gates(module_environment):
    gates = SimpleNamespace(
        sampled=module_environment.create_gate(PRICE_RULES, sample="25%", **OBSERVE_ONLY_SETTINGS),
        sampled_ids=module_environment.create_gate(traffic.RULES, sample="25%", **OBSERVE_ONLY_SETTINGS),
        at_least_once=module_environment.create_gate(traffic.RULES, 3, delivery="at-least-once"),
        misspelled=module_environment.create_gate("fields: {prise: {min: 0}, id: {type: integer}}", 2),
        metrics=module_environment.create_gate(METRICS_RULES, 2),
    )
    gates.worker = module_environment.start_worker(*vars(gates).values()).wait_until_ready()
    return gates


def wait_for_outcome_counts(worker, gate, expected_total):
    """Return record counts by outcome once they total `expected_total`. Metrics are updated after the commit."""
    wait_until(
        lambda: worker.get_metric("streamdq_gate_latency_seconds_count", gate) == expected_total,
        f"{expected_total} records are counted",
    )
    outcomes = ("clean", "quarantined", "skipped")
    return {outcome: worker.get_metric("streamdq_records_total", gate, outcome=outcome) for outcome in outcomes}


def test_an_observe_only_gate_samples_deterministically_and_writes_nothing(module_environment, gates):
    gate, records = gates.sampled, [Record({"price": -1, "n": n}) for n in range(2000)]
    gate.process_records(records)
    first_counts = wait_for_outcome_counts(gates.worker, gate, 2000)
    assert 400 < first_counts["quarantined"] < 600
    assert first_counts["skipped"] == 2000 - first_counts["quarantined"]
    assert gates.worker.get_metric("streamdq_rule_checks_total", gate, rule="price.min") == first_counts["quarantined"]
    gate.process_records(records)
    doubled_counts = {outcome: 2 * count for outcome, count in first_counts.items()}
    assert wait_for_outcome_counts(gates.worker, gate, 4000) == doubled_counts
    for output in OBSERVE_ONLY_SETTINGS:
        assert not module_environment.broker.get_partition_count(f"{gate.name}.{output}")


def test_a_sampled_observe_only_gate_evaluates_both_records_with_an_id(gates):
    gates.sampled_ids.process_records([Record({"id": n, "price": price}) for price in (1, 2) for n in range(1000)])
    outcome_counts = wait_for_outcome_counts(gates.worker, gates.sampled_ids, 2000)
    assert 200 < outcome_counts["clean"] == outcome_counts["quarantined"] < 300


def test_a_batch_with_nothing_in_the_sample_is_still_committed(gates):
    initial_count = gates.worker.get_metric("streamdq_gate_latency_seconds_count", gates.sampled)
    for n in range(8):
        gates.sampled.process_records([Record({"n": n})])
    assert sum(wait_for_outcome_counts(gates.worker, gates.sampled, initial_count + 8).values()) == initial_count + 8


def test_at_least_once_routes_identically_without_transactions(module_environment, gates):
    gate = gates.at_least_once
    generator = traffic.TrafficGenerator(gate, 3)
    generator.send(2000)
    generator.verify_outputs()
    end_offsets = module_environment.broker.get_end_offsets(gate.clean)
    assert sum(end_offsets.values()) == len(gate.read_clean())  # transaction markers would occupy offsets


def test_metrics_count_records_rules_and_delays(gates):
    gate, get_metric = gates.metrics, gates.worker.get_metric
    assert get_metric("streamdq_rule_failures_total", gate, rule="max_price") == 0
    late_timestamp_ms = get_now_ms() - 2 * 3_600_000
    late_records = [Record({"at": late_timestamp_ms, "price": price}) for price in (1, 20, 30, -1)]
    gate.process_records([*late_records, Record(b"{"), Record(None)])

    assert wait_for_outcome_counts(gates.worker, gate, 6) == {"clean": 4, "quarantined": 2, "skipped": 0}
    expected_counts = {"decode": (5, 1), "price.min": (4, 1), "max_price": (4, 2), "deliver": (6, 0)}
    for rule, (check_count, failure_count) in expected_counts.items():
        assert get_metric("streamdq_rule_checks_total", gate, rule=rule) == check_count
        assert get_metric("streamdq_rule_failures_total", gate, rule=rule) == failure_count
    buckets = [get_metric("streamdq_event_latency_seconds_bucket", gate, le=bound) for bound in ("3600.0", "21600.0")]
    assert buckets == [2, 6]
    wait_until(lambda: get_metric("streamdq_assigned_partitions", gate) == 2, "both partitions are reported")
    assert get_metric("streamdq_waiting", gate) == get_metric("streamdq_restarts_total", gate) == 0
    assert gates.worker.get("/healthz")[0] == 200


def test_a_misspelled_field_is_in_the_metrics_the_status_and_the_log(gates):
    gate, worker = gates.misspelled, gates.worker

    def get_unmatched_fields():
        entries = json.loads(worker.get("/v1/status")[1])["gates"]
        return [
            field for entry in entries if entry["gate"] == gate.name for field in entry["status"]["unmatched_fields"]
        ]

    gate.process_records([Record({"id": n, "price": -1}) for n in range(5)])
    expected_fields = [{"field": "prise", "records": 5, "rules": ["prise.type", "prise.min"], "suggestion": "price"}]
    wait_until(lambda: get_unmatched_fields() == expected_fields, "the status lists the field")
    wait_until(lambda: worker.get_metric("streamdq_field_unmatched", gate, field="prise") == 1, "the gauge is set")
    wait_until(lambda: "did you mean 'price'?" in worker.read_log(), "the suggestion is logged")
    assert worker.get_metric("streamdq_field_unmatched", gate, field="id") == 0
    assert worker.get_metric("streamdq_rule_checks_total", gate, rule="prise.min") == 0


def test_start_latest_skips_history_once_and_needs_no_redis(environment):
    gate = environment.create_gate(PRICE_RULES, 2, start="latest")
    gate.send([Record({"price": 1})])
    assert environment.start_worker(gate, STREAMDQ_REDIS="").wait_until_ready().stop() == 0
    records_sent_while_stopped = gate.send([Record({"price": 2}), Record({"price": 3}, partition=1)])
    environment.start_worker(gate, STREAMDQ_REDIS="")
    gate.wait_until_drained()
    assert [record.content for record in gate.read_clean()] == [record.content for record in records_sent_while_stopped]
