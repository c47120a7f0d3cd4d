"""A gate's position in its source, when offsets expire, records are deleted or the source is recreated."""

import json
import os
from dataclasses import replace
from functools import partial
from itertools import product
from types import SimpleNamespace

import pytest

from tests.cli.doctor.cli_runner import invoke_cli
from tests.conftest import skip_if_unavailable
from tests.gate.validation.client import build_request_record, create_validation_topics, validate_over_kafka
from tests.harness import Record, run_environment, wait_until
from tests.services import run_kafka

RULES = "fields: {n: {type: number}}"
MONITOR_RULES = RULES + "\nmonitors: {volume: {measure: count, window: 1h, max: 1000}}"
LOST_METRIC = "streamdq_source_records_lost_total"
START_TIME, START_TIME_MS = "2024-05-01T02:00+02:00", 1_714_521_600_000


def build_records(start, stop, partition=0):
    return [Record({"n": n}, b"key", partition=partition) for n in range(start, stop)]


def read_clean_numbers(gate):
    gate.wait_until_drained()
    return [json.loads(record.value)["n"] for record in gate.read_clean()]


def read_gaps(environment, gate):
    gaps = [json.loads(record.value) for record in environment.broker.read("streamdq.gaps")]
    return [(gap["kind"], gap["start_offset"], gap["end_offset"]) for gap in gaps if gap["gate"] == gate.name]


def run_audit(environment, gate, *options):
    result = invoke_cli(environment, "audit", gate.topology_path, "--json", *options)
    return result.return_value, json.loads(result.stdout)


def recreate_source(environment, gate, partition_count=1):
    environment.broker.delete_topics(gate.source)
    environment.broker.create_topic(gate.source, partition_count)


@pytest.fixture(scope="module")
def gates(module_environment):
    """Gates that each processed records 0 to 9, and whose offsets or source then changed while no worker ran."""
    environment, broker, create_gate = module_environment, module_environment.broker, module_environment.create_gate
    validation_topics = create_validation_topics(environment)
    gates = SimpleNamespace(
        expired_requests=create_gate(RULES, validation=validation_topics),
        compacted=create_gate(RULES, 1, {"cleanup.policy": "compact", "segment.ms": 1, "min.cleanable.dirty.ratio": 0}),
        expired=create_gate(RULES),
        expired_latest=create_gate(RULES, start="latest"),
        expired_at_least_once=create_gate(RULES, delivery="at-least-once"),
        expired_monitors=create_gate(MONITOR_RULES),
        deleted=create_gate(RULES),
        above_end=create_gate(RULES),
        unknown_epoch=create_gate(RULES),
        moved_ahead=create_gate(RULES),
        moved_back=create_gate(RULES),
        moved_below_start=create_gate(RULES),
        recreated=create_gate(RULES, start="latest"),
        added_partition=create_gate(RULES, start="latest"),
        rewound=create_gate(RULES),
        rewound_before_loss=create_gate(RULES),
        truncated_after_reset=create_gate(RULES),
        backfilled=create_gate(RULES, start="latest"),
    )
    restarted_gates = list(vars(gates).values())
    gates.backfilled.send(build_records(-5, 0))
    worker = environment.start_worker(*restarted_gates).wait_until_ready()
    for gate in restarted_gates:
        gate.send(build_records(0, 10))
    for gate in restarted_gates:
        gate.wait_until_drained()
    wait_until(lambda: count_monitored_records(environment, gates.expired_monitors) == 10, "the monitors have counted")
    validate_over_kafka(environment, validation_topics, [build_request_record(gates.expired_requests, Record({}))])
    assert worker.stop() == 0

    recreate_source(environment, gates.recreated)
    for topic in (gates.added_partition.source, gates.added_partition.clean, gates.added_partition.quarantine):
        broker.set_partition_count(topic, 2)
    for gate in restarted_gates:
        gate.send(build_records(10, 25, partition=int(gate is gates.added_partition)))
    for gate in (gates.expired, gates.expired_latest, gates.expired_at_least_once, gates.deleted):
        broker.delete_group(gate.group)
    broker.delete_group(f"{gates.expired_monitors.group}:monitors")
    broker.delete_group(f"streamdq.requests:{validation_topics['requests']}")
    gates.validation_topics = validation_topics
    gates.compacted.send(build_records(25, 26))  # closes the segment
    wait_until(lambda: broker.read(gates.compacted.source)[0].offset > 10, "unread records are compacted")
    broker.delete_records_before(gates.deleted.source, 15)
    for gate, offset in ((gates.above_end, 1000), (gates.moved_ahead, 20), (gates.moved_back, 5)):
        broker.commit_offset(gate.group, gate.source, offset)
    broker.commit_offset(gates.moved_below_start.group, gates.moved_below_start.source, 2)
    broker.delete_records_before(gates.moved_below_start.source, 5)
    checkpoints = broker.read(f"streamdq.checkpoints.{gates.unknown_epoch.name}")
    checkpoint = next(json.loads(record.value) for record in checkpoints if record.key.endswith(b":initial"))
    attributes = {"metadata": f"streamdq.topic_id={checkpoint['topic_id']}", "leader_epoch": 99}
    broker.commit_offset(gates.unknown_epoch.group, gates.unknown_epoch.source, 10, **attributes)
    gates.audit_while_stopped = run_audit(environment, gates.deleted)
    gates.rewind_audit_while_stopped = run_audit(environment, gates.moved_below_start)
    for gate in (gates.rewound, gates.rewound_before_loss, gates.backfilled):
        assert invoke_cli(environment, "pause", gate.name, "--reason", "test").exception is None
        broker.commit_offset(gate.group, gate.source, 2)
    gate = gates.truncated_after_reset  # as if it had read up to offset 40, and the log had then lost its end
    assert invoke_cli(environment, "pause", gate.name, "--reason", "test").exception is None
    checkpoint_topic, key = f"streamdq.checkpoints.{gate.name}", f"{gate.source}:0".encode()
    checkpoint = next(json.loads(record.value) for record in broker.read(checkpoint_topic) if record.key == key)
    broker.produce_records(checkpoint_topic, [Record(checkpoint | {"offset": 40}, key)])
    broker.commit_offset(gate.group, gate.source, 40)

    gates.new = create_gate(RULES)
    gates.new.send(build_records(0, 10))
    broker.delete_records_before(gates.new.source, 5)
    gates.timed = create_gate(RULES, 2, {"retention.ms": -1}, start=START_TIME)  # or Kafka deletes the old records
    gates.timed.send([Record({"n": n}, timestamp=START_TIME_MS + n) for n in (-1, 0, 1)])
    gates.timed.send([Record({"n": -2}, timestamp=START_TIME_MS - 2, partition=1)])
    gates.running, gates.running_recreated, gates.audited_recreated, gates.paused = map(create_gate, [RULES] * 4)
    new_gates = gates.new, gates.timed, gates.running, gates.running_recreated, gates.audited_recreated, gates.paused
    gates.worker = environment.start_worker(*restarted_gates, *new_gates).wait_until_ready()
    return gates


def count_monitored_records(environment, gate):
    records = [record for record in environment.broker.read("streamdq.activity") if record.key == gate.name.encode()]
    return sum(counts.get("clean", 0) for record in records for counts in json.loads(record.value)["counts"].values())


def test_monitors_count_no_record_twice_after_their_offsets_expire(module_environment, gates):
    gate = gates.expired_monitors
    wait_until(lambda: count_monitored_records(module_environment, gate) >= 25, "the monitors have counted")
    assert count_monitored_records(module_environment, gate) == 25


@pytest.mark.parametrize("name", ["expired", "expired_latest", "expired_at_least_once", "recreated", "added_partition"])
def test_a_gate_without_committed_offsets_skips_and_repeats_nothing(module_environment, gates, name):
    gate = getattr(gates, name)
    assert read_clean_numbers(gate) == list(range(25))
    assert [kind for kind, *_ in read_gaps(module_environment, gate)] == ["recreated"] * (name == "recreated")


def test_no_request_is_answered_twice_after_the_offsets_expire(module_environment, gates):
    topics = gates.validation_topics
    validate_over_kafka(module_environment, topics, [build_request_record(gates.expired_requests, Record({}))])
    assert len(module_environment.broker.read(topics["responses"])) == 2


def test_compaction_is_not_a_gap(module_environment, gates):
    assert read_clean_numbers(gates.compacted)[-1] == 25
    assert read_gaps(module_environment, gates.compacted) == []


def test_a_committed_leader_epoch_that_the_log_never_had_does_not_stall_the_gate(gates):
    assert read_clean_numbers(gates.unknown_epoch) == list(range(25))


def test_offsets_that_another_client_committed_override_the_checkpoint(gates):
    assert read_clean_numbers(gates.moved_ahead) == [*range(10), *range(20, 25)]
    assert read_clean_numbers(gates.moved_back) == [*range(10), *range(5, 25)]


def test_a_rewind_below_the_log_start_is_not_a_gap(module_environment, gates):
    assert read_clean_numbers(gates.moved_below_start) == [*range(10), *range(5, 25)]
    assert read_gaps(module_environment, gates.moved_below_start) == []
    assert gates.rewind_audit_while_stopped[1]["findings"] == []


@pytest.mark.parametrize(
    ("name", "log_start_offset", "expected_gaps"),
    [("rewound", 5, []), ("rewound_before_loss", 15, [("deleted", 10, 15)]), ("backfilled", 8, [("deleted", 2, 5)])],
)
def test_retention_that_overtakes_a_rewind_loses_only_unread_records(
    module_environment, gates, name, log_start_offset, expected_gaps
):
    environment, broker, gate = module_environment, module_environment.broker, getattr(gates, name)

    def has_rewound_checkpoint():
        records = broker.read(f"streamdq.checkpoints.{gate.name}")
        return 2 in [json.loads(record.value)["offset"] for record in records if record.key.endswith(b".in:0")]

    wait_until(has_rewound_checkpoint, "the paused gate has overwritten its checkpoint")
    broker.delete_records_before(gate.source, log_start_offset)
    expected_count = sum(stop - start for _, start, stop in expected_gaps)
    assert run_audit(environment, gate)[1]["lost"] == expected_count
    wait_until(lambda: broker.get_committed_offsets(gate.group) == {0: log_start_offset}, "the offset is corrected")
    assert read_gaps(environment, gate) == expected_gaps


def test_the_offsets_of_a_truncated_range_no_longer_count_as_read(module_environment, gates):
    environment, broker, gate = module_environment, module_environment.broker, gates.truncated_after_reset
    wait_until(lambda: broker.get_committed_offsets(gate.group) == {0: 25}, "the gate is at the truncation point")
    gate.send(build_records(25, 35))
    broker.delete_records_before(gate.source, 30)
    wait_until(lambda: broker.get_committed_offsets(gate.group) == {0: 30}, "the offset is corrected")
    assert read_gaps(environment, gate) == [("truncated", 25, 40), ("deleted", 25, 30)]


def test_an_offset_above_the_log_end_skips_and_repeats_nothing(module_environment, gates):
    gate = gates.above_end
    assert read_clean_numbers(gate) == list(range(25))
    assert read_gaps(module_environment, gate) == [("truncated", 10, 1000)]
    assert gates.worker.get_metric(LOST_METRIC, gate) == 0
    assert run_audit(module_environment, gate)[0] == 0


def test_records_deleted_while_stopped_are_reported(module_environment, gates):
    gate = gates.deleted
    assert read_clean_numbers(gate) == [*range(10), *range(15, 25)]
    assert read_gaps(module_environment, gate) == [("deleted", 10, 15)]
    assert gates.worker.get_metric(LOST_METRIC, gate) == 5
    assert f"Kafka deleted offsets 10 to 14 of {gate.source} partition 0" in gates.worker.read_log()
    for exit_status, report in (gates.audit_while_stopped, run_audit(module_environment, gate)):
        [finding] = report["findings"]
        assert (exit_status, report["lost"], finding["position"]) == (1, 5, f"{gate.source}:0:10")
        assert "offsets 10 to 14" in finding["detail"]
    assert run_audit(module_environment, gate, "--since", "1ms")[0] == 0


def test_a_new_gate_has_lost_nothing_below_the_log_start(module_environment, gates):
    assert read_clean_numbers(gates.new) == list(range(5, 10))
    assert gates.worker.get_metric(LOST_METRIC, gates.new) == 0
    assert run_audit(module_environment, gates.new)[0] == 0


def test_a_new_gate_starts_at_the_configured_time(module_environment, gates):
    assert read_clean_numbers(gates.timed) == [0, 1]
    assert run_audit(module_environment, gates.timed)[0] == 0


def test_records_deleted_during_a_pause_are_reported_before_it_ends(module_environment, gates):
    environment, gate = module_environment, gates.paused
    gate.process_records(build_records(0, 10))
    assert invoke_cli(environment, "pause", gate.name, "--reason", "test").exception is None
    wait_until(lambda: gates.worker.get_metric("streamdq_paused", gate), "the gate is paused")
    gate.send(build_records(10, 25))
    environment.broker.delete_records_before(gate.source, 15)
    wait_until(lambda: gates.worker.get_metric(LOST_METRIC, gate) == 5, "the loss is counted")
    assert invoke_cli(environment, "resume", gate.name, "--reason", "test").exception is None
    assert read_clean_numbers(gate) == [*range(10), *range(15, 25)]
    assert read_gaps(environment, gate) == [("deleted", 10, 15)]


def test_a_source_recreated_under_a_running_worker_is_read_from_its_start(module_environment, gates):
    gate, sent_count = gates.running_recreated, 10
    gate.process_records(build_records(0, sent_count))
    for record_count in (10, 30, 5):  # the new log ends at, above and below the consumer's position
        recreate_source(module_environment, gate)
        gate.send(build_records(sent_count, sent_count + record_count))
        sent_count += record_count
        assert read_clean_numbers(gate) == list(range(sent_count))
    assert read_gaps(module_environment, gate) == [("recreated", offset, offset) for offset in (10, 10, 30)]
    expected_cause = f"{gate.source} partition 0 was deleted and recreated; any records from offset"
    wait_until(
        lambda: expected_cause in invoke_cli(module_environment, "incidents", gate.name, "--json").stdout,
        "the incident is open",
    )


def test_audit_exempts_only_the_output_of_a_source_that_was_since_recreated(module_environment, gates):
    environment, gate = module_environment, gates.audited_recreated
    invalid_records = [Record({"n": "text"})] * 2
    gate.process_records([*build_records(0, 3), *invalid_records])
    recreate_source(environment, gate)
    gate.process_records([*build_records(3, 7), *invalid_records])
    exit_status, report = run_audit(environment, gate)
    assert (exit_status, report["findings"], report["clean"], report["quarantined"]) == (0, [], 4, 4)
    assert sorted(report["not_proven"].values()) == [2, 3]

    [clean_record] = environment.broker.produce_records(gate.clean, build_records(99, 100))
    quarantined_record = gate.read_quarantine()[-1]
    headers = dict(quarantined_record.headers) | {"streamdq.origin": f"{gate.source}:0:99".encode()}
    environment.broker.produce_records(gate.quarantine, [replace(quarantined_record, headers=list(headers.items()))])
    findings = [(finding["kind"], finding["position"]) for finding in run_audit(environment, gate)[1]["findings"]]
    assert findings == [("unexplained", clean_record.position), ("unexplained", f"{gate.source}:0:99")]


def test_two_workers_that_start_a_new_gate_together_write_each_record_once(environment):
    gates = [environment.create_gate(RULES, 4, start=start) for start in ("earliest", "latest")]

    def send_records(start):
        records = [Record({"n": n}, partition=n % 4) for n in range(start, start + 20)]
        for gate in gates:
            gate.send(records)

    send_records(0)
    workers = [environment.start_worker(*gates) for _ in range(2)]
    for worker, gate in product(workers, gates):
        worker.wait_until_listening()
        get_partition_count = partial(worker.get_metric, "streamdq_assigned_partitions", gate)
        wait_until(lambda get_count=get_partition_count: get_count() == 2, "the workers share the partitions")
    send_records(20)
    assert [sorted(read_clean_numbers(gate)) for gate in gates] == [list(range(40)), list(range(20, 40))]
    assert [read_gaps(environment, gate) for gate in gates] == [[], []]


def test_records_deleted_ahead_of_a_running_consumer_are_reported(module_environment, gates):
    environment, gate = module_environment, gates.running
    gate.process_records(build_records(0, 10))
    # An open transaction keeps the records from the consumer until they are deleted.
    producer = environment.broker.create_producer({"transactional.id": gate.name})
    producer.init_transactions()
    producer.begin_transaction()
    environment.broker.produce_records(gate.source, build_records(10, 25), producer)
    environment.broker.delete_records_before(gate.source, 15)
    producer.commit_transaction()
    assert read_clean_numbers(gate) == [*range(10), *range(15, 25)]
    assert read_gaps(environment, gate) == [("deleted", 10, 15)]
    assert gates.worker.get_metric(LOST_METRIC, gate) == 5


@pytest.mark.services
@pytest.mark.slow
def test_a_gate_resumes_at_the_truncation_point_of_a_log_that_has_grown_again(tmp_path):
    with (
        skip_if_unavailable(run_kafka({"log.dirs": tmp_path / "data"})) as kafka,
        run_environment(kafka.address, tmp_path) as environment,
    ):
        gate = environment.create_gate(RULES)
        worker = environment.start_worker(gate)
        gate.process_records(build_records(0, 10))
        [segment_path] = (tmp_path / "data" / f"{gate.source}-0").glob("*.log")
        retained_bytes = segment_path.stat().st_size
        gate.process_records(build_records(10, 20))
        assert worker.stop() == 0
        kafka.stop()
        os.truncate(segment_path, retained_bytes)
        for path in [*segment_path.parent.glob("*index"), *segment_path.parent.glob("*.snapshot")]:
            path.unlink()
        kafka.start()
        environment.broker.connect_clients()
        assert gate.send(build_records(20, 40))[0].offset == 10
        environment.start_worker(gate)
        assert read_clean_numbers(gate) == list(range(40))
        assert read_gaps(environment, gate) == [("truncated", 10, 20)]


def test_a_new_gate_waits_for_a_start_time_in_the_future(environment):
    gate = environment.create_gate(RULES, start="2999-01-01")
    gate.send(build_records(0, 1))
    worker = environment.start_worker(gate)
    wait_until(lambda: "`start` is 2999-01-01T00:00:00+00:00" in worker.get("/readyz")[1], "the wait is reported")
    assert worker.stop() == 0
    assert environment.broker.get_committed_offsets(gate.group) == {}
