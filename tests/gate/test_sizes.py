"""Records near a topic's size limit."""

import base64
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests.harness import Record

MAX_MESSAGE_BYTES = 20_000
RULES = "fields: {id: {unique_within: 1h}, price: {type: number, min: 0}, name: {pattern: '^%s$'}}" % ("x" * 300)
BROKER_FRAMING_BYTES = 72  # Kafka's overhead for a single-record batch of about MAX_MESSAGE_BYTES
_rng = random.Random(0)


def make_sized_record(size_bytes, **fields):
    """Return a record with a value of `size_bytes` bytes that LZ4 cannot compress, and zstd only by a quarter."""
    padding_bytes = size_bytes - len(Record({**fields, "pad": ""}).value)
    return Record({**fields, "pad": base64.b64encode(_rng.randbytes(size_bytes)).decode()[:padding_bytes]})


@pytest.fixture(scope="module")
def gates(module_environment):
    environment, size_limit_config = module_environment, {"max.message.bytes": MAX_MESSAGE_BYTES}
    gates = SimpleNamespace(
        created=environment.create_gate(RULES, 1, size_limit_config),
        small_quarantine=environment.create_gate(RULES),
        small_clean=environment.create_gate(RULES),
        lowered_clean=environment.create_gate(RULES),
        lowered_quarantine=environment.create_gate(RULES),
        uncompressed=environment.create_gate(RULES),
    )
    environment.broker.create_topic(gates.small_quarantine.quarantine, 1, size_limit_config)
    environment.broker.create_topic(gates.small_clean.clean, 1, size_limit_config)
    uncompressed_config = {**size_limit_config, "compression.type": "uncompressed"}
    environment.broker.create_topic(gates.uncompressed.clean, 1, uncompressed_config)
    environment.start_worker(*vars(gates).values()).wait_until_ready()
    return gates


def get_values(records):
    return [record.value for record in records]


def test_created_output_topics_accept_the_largest_source_record(gates):
    size_bytes = MAX_MESSAGE_BYTES - BROKER_FRAMING_BYTES
    valid_record, invalid_record = gates.created.process_records(
        [make_sized_record(size_bytes, price=1), make_sized_record(size_bytes, price=-1)]
    )
    assert get_values(gates.created.read_clean()) == [valid_record.value]
    [quarantined_record] = gates.created.read_quarantine()
    assert quarantined_record.value == invalid_record.value
    assert quarantined_record.violations["price.min"]


def test_an_oversized_quarantine_record_truncates_messages_before_dropping_its_value(gates):
    sizes = range(MAX_MESSAGE_BYTES * 6 // 5, MAX_MESSAGE_BYTES * 4 // 3, 100)
    sent_records = gates.small_quarantine.process_records(
        [make_sized_record(size_bytes, price=-1, name="y" * 300) for size_bytes in sizes]
    )
    quarantined_records = gates.small_quarantine.read_quarantine()
    assert [record.origin for record in quarantined_records] == [record.position for record in sent_records]
    assert all(record.rules == ["name.pattern", "price.min"] for record in quarantined_records)
    complete_records = [record for record in quarantined_records if not record.get_header("streamdq.stub")]
    stub_count = len(quarantined_records) - len(complete_records)
    assert get_values(quarantined_records) == get_values(sent_records[: len(complete_records)]) + [None] * stub_count
    lengths = [len(record.violations["name.pattern"]) for record in complete_records]
    assert lengths == sorted(lengths, reverse=True)
    assert lengths[0] > lengths[-1]
    assert quarantined_records[-1].get_header("streamdq.stub")


def test_a_valid_record_too_large_for_clean_is_quarantined_unless_it_compresses(gates):
    gate = gates.small_clean
    large_record, *records_within_limit = gate.process_records(
        [
            make_sized_record(2 * MAX_MESSAGE_BYTES),
            Record({"pad": "a" * 2 * MAX_MESSAGE_BYTES}),
            *[make_sized_record(MAX_MESSAGE_BYTES // 3)] * 10,
        ]
    )
    assert get_values(gate.read_clean()) == get_values(records_within_limit)
    [quarantined_record] = gate.read_quarantine()
    assert quarantined_record.value == large_record.value
    assert "too large" in quarantined_record.violations["deliver"]


def test_lowering_the_clean_size_limit_quarantines_only_oversized_records(module_environment, gates):
    gate = gates.lowered_clean
    initial_records = gate.process_records([make_sized_record(100)])
    module_environment.broker.set_topic_config(gate.clean, "max.message.bytes", MAX_MESSAGE_BYTES)
    large_header = ("large", make_sized_record(2 * MAX_MESSAGE_BYTES).value)
    large_record = replace(make_sized_record(100, id=1), headers=[large_header])
    large_record, *small_records = gate.process_records(
        [large_record, *(make_sized_record(MAX_MESSAGE_BYTES // 4) for _ in range(20))]
    )
    # `large_record` claimed this id before the broker rejected it.
    resent_records = gate.process_records([make_sized_record(100, id=1)])
    assert get_values(gate.read_clean()) == get_values(initial_records + small_records + resent_records)
    [quarantined_record] = gate.read_quarantine()
    assert (quarantined_record.origin, quarantined_record.rules) == (large_record.position, ["deliver"])


def test_a_record_oversized_after_broker_decompression_causes_no_abort_loop(gates):
    gate = gates.uncompressed
    *small_records, large_record = gate.process_records(
        [*[Record({"pad": "a" * (MAX_MESSAGE_BYTES // 4)})] * 20, Record({"pad": "a" * 2 * MAX_MESSAGE_BYTES})]
    )
    assert get_values(gate.read_clean()) == get_values(small_records)
    assert get_values(gate.read_quarantine()) == [large_record.value]


def test_the_size_limit_is_refreshed_after_it_is_raised(module_environment, gates):
    gate, broker = gates.lowered_quarantine, module_environment.broker
    gate.process_records([make_sized_record(100)])
    broker.set_topic_config(gate.quarantine, "max.message.bytes", MAX_MESSAGE_BYTES)
    gate.process_records([make_sized_record(2 * MAX_MESSAGE_BYTES, price=-1)])
    broker.set_topic_config(gate.quarantine, "max.message.bytes", 10 * MAX_MESSAGE_BYTES)
    # A rejection by the clean topic makes the gate refresh both limits immediately.
    broker.set_topic_config(gate.clean, "max.message.bytes", MAX_MESSAGE_BYTES)
    [large_record] = gate.process_records([make_sized_record(3 * MAX_MESSAGE_BYTES)])
    stub, complete_record = gate.read_quarantine()
    assert stub.get_header("streamdq.stub")
    assert complete_record.value == large_record.value
