"""The topics that a gate creates, accepts and rejects."""

from types import SimpleNamespace

import pytest

from tests.harness import Record, get_now_ms, wait_until

RULES = "fields: {id: {unique_within: 1h}, price: {type: number, min: 0}}"
VALID_VALUE, INVALID_VALUE = {"price": 1}, {"price": -1}
HOUR_MS, DAY_MS = 3_600_000, 86_400_000
SOURCE_SETTINGS = {
    "retention.ms": 3 * DAY_MS,
    "max.message.bytes": 2_000_000,
    "message.timestamp.type": "LogAppendTime",
}
# From the tests of Apache Kafka's `Utils.murmur2`.
JAVA_HASHES = {
    b"21": -973932308,
    b"foobar": -790332482,
    b"a-little-bit-long-string": -985981536,
    b"a-little-bit-longer-string": -1486304829,
    b"lkjh234lh9fiuh90y23oiuhsafujhadof229phr9h19h89h8": -58897971,
    b"abc": 479470107,
}


@pytest.fixture(scope="module")
def gates(module_environment):
    environment = module_environment
    gates = SimpleNamespace(
        created=environment.create_gate(RULES, 3, {**SOURCE_SETTINGS, "cleanup.policy": "compact"}),
        unequal_partitions=environment.create_gate(RULES, 18),
        strict=environment.create_gate(RULES, 1, {"message.timestamp.after.max.ms": DAY_MS}),
        added_partitions=environment.create_gate(RULES, 18),
        recreated=environment.create_gate(RULES),
    )
    environment.broker.create_topic(gates.unequal_partitions.clean, 7)
    environment.broker.create_topic(gates.unequal_partitions.quarantine, 1)
    environment.broker.create_topic(gates.added_partitions.clean, 2)
    strict_config = {
        "cleanup.policy": "compact",
        "min.compaction.lag.ms": DAY_MS,
        "message.timestamp.after.max.ms": HOUR_MS,
    }
    environment.broker.create_topic(gates.strict.clean, 1, strict_config)
    environment.start_worker(*vars(gates).values()).wait_until_ready()
    return gates


def test_created_outputs_inherit_source_config_with_timestamp_and_retention_overrides(module_environment, gates):
    broker, gate = module_environment.broker, gates.created
    clean, quarantine = broker.get_topic_config(gate.clean), broker.get_topic_config(gate.quarantine)
    assert broker.get_partition_count(gate.clean) == broker.get_partition_count(gate.quarantine) == 3
    assert (clean["cleanup.policy"], clean["retention.ms"]) == ("compact", str(3 * DAY_MS))
    assert (quarantine["cleanup.policy"], quarantine["retention.ms"]) == (
        "delete",
        "-1",
    )  # compaction sets no time limit
    assert 2_000_000 <= int(clean["max.message.bytes"]) < int(quarantine["max.message.bytes"])
    for settings in (clean, quarantine):
        assert settings["message.timestamp.type"] == "CreateTime"
        assert settings["message.timestamp.before.max.ms"] == settings["message.timestamp.after.max.ms"]
        assert settings["message.timestamp.after.max.ms"] == str(2**63 - 1)


def test_quarantine_outlasts_a_source_with_a_short_retention(module_environment, gates):
    assert module_environment.broker.get_topic_config(gates.recreated.quarantine)["retention.ms"] == str(30 * DAY_MS)


def test_unequal_partition_counts_use_the_java_partitioner(gates):
    valid_records = [Record(VALID_VALUE, key, partition=17) for key in JAVA_HASHES]
    *_, invalid_record = gates.unequal_partitions.process_records(
        [*valid_records, Record(VALID_VALUE, partition=16), Record(INVALID_VALUE, partition=17)]
    )
    partition_by_key = {record.key: record.partition for record in gates.unequal_partitions.read_clean()}
    assert partition_by_key.pop(None) in range(7)
    assert partition_by_key == {key: (key_hash & 0x7FFFFFFF) % 7 for key, key_hash in JAVA_HASHES.items()}
    assert [record.origin for record in gates.unequal_partitions.read_quarantine()] == [invalid_record.position]


def test_an_undeliverable_record_is_quarantined_and_claims_no_id(gates):
    future_record = Record({"id": 1}, b"k", timestamp=get_now_ms() + 2 * HOUR_MS)
    *_, valid_record = gates.strict.process_records([Record({"id": 1}), future_record, Record({"id": 1}, b"k")])
    keyless_record, quarantined_future_record = gates.strict.read_quarantine()
    assert "no key" in keyless_record.violations["deliver"]
    assert "message.timestamp.after.max.ms" in quarantined_future_record.violations["deliver"]
    assert [record.content for record in gates.strict.read_clean()] == [valid_record.content]


def test_a_deleted_clean_topic_is_recreated_and_its_claims_are_invalidated(module_environment, gates):
    gate = gates.recreated
    gate.process_records([Record({"id": 1})])
    module_environment.broker.delete_topics(gate.clean)
    sent_records = gate.process_records([Record({"id": 2}), Record({"id": 1})])
    assert [record.content for record in gate.read_clean()] == [record.content for record in sent_records]


@pytest.mark.parametrize(
    ("output", "setting", "value"),
    [("quarantine", "cleanup.policy", "compact,delete"), ("clean", "message.timestamp.type", "LogAppendTime")],
)
def test_an_unsafe_output_topic_config_stops_the_worker_with_a_one_line_error(environment, output, setting, value):
    gate = environment.create_gate(RULES)
    environment.broker.create_topic(getattr(gate, output), 1, {setting: value})
    gate.send([Record(VALID_VALUE)])
    worker = environment.start_worker(gate)
    assert worker.wait_for_exit() == 2
    # Log entries start with a date; the error line does not.
    [cause] = [line for line in worker.read_log().splitlines() if not line[0].isdigit()]
    assert cause.startswith(f"streamdq: {getattr(gate, output)} ")
    assert setting in cause
    assert gate.get_lag() == 1


def test_a_compacted_source_is_read_across_its_gaps(environment):
    compaction_config = {"cleanup.policy": "compact", "segment.ms": 1, "min.cleanable.dirty.ratio": 0}
    gate = environment.create_gate(RULES, 1, compaction_config)
    start_ms = get_now_ms() - HOUR_MS
    for step in range(3):
        keys = (b"%d" % step, b"same", b"same")
        gate.send([Record(VALID_VALUE, key, timestamp=start_ms + 1000 * step) for key in keys])
    wait_until(lambda: len(environment.broker.read(gate.source)) < 9, "the source is compacted")
    environment.start_worker(gate)
    gate.wait_until_drained()
    assert {record.key for record in gate.read_clean()} == {b"0", b"1", b"2", b"same"}


def test_records_keep_their_partition_as_soon_as_the_counts_match(module_environment, gates):
    gate = gates.added_partitions
    gate.process_records([Record(VALID_VALUE, b"k", partition=17)])
    module_environment.broker.set_partition_count(gate.clean, 18)
    gate.process_records([Record(VALID_VALUE, b"after", partition=partition) for partition in (3, 17)])
    assert sorted(record.partition for record in gate.read_clean() if record.key == b"after") == [3, 17]
