"""Records that are small in the source topic, and large once they are decompressed."""

import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from tests.harness import Record
from tests.harness.memory import RUN_CLI, get_peak_megabytes, run_and_measure
from tests.replay.helpers import get_reason_counts, get_result_counts, run_replay

MAX_MEGABYTES = 600
RULES = "fields: {id: {type: integer, unique_within: 1h}, price: {type: number, min: 0}}"


def make_padded_record(record_id, padding_bytes, **options):
    return Record(b'{"id":%d,"pad":"%s"}' % (record_id, b"a" * padding_bytes), **options)


def create_producer(environment, codec="zstd", batch_bytes=1_000_000):
    settings = {"compression.type": codec, "batch.size": batch_bytes, "message.max.bytes": 10**9, "linger.ms": 5000}
    return environment.broker.create_producer(settings)


def run_command(environment, *arguments):
    return run_and_measure(RUN_CLI, *arguments, "--kafka", environment.broker.address)


@pytest.mark.parametrize(
    ("record_count", "record_bytes"), [(7000, 100_000), (24, 30_000_000)], ids=["2900_to_1", "30000_to_1"]
)
def test_a_highly_compressed_backlog_is_read_in_bounded_memory(environment, record_count, record_bytes):
    gate, producer = environment.create_gate(RULES), create_producer(environment)
    for record_id in range(record_count):
        producer.produce(gate.source, make_padded_record(record_id, record_bytes).value)
        if len(producer) * record_bytes >= 50_000_000:
            assert producer.flush(60) == 0
    assert producer.flush(60) == 0
    worker = environment.start_worker(gate)
    gate.wait_until_drained()
    assert get_peak_megabytes(worker) < MAX_MEGABYTES
    assert worker.get_metric("streamdq_records_total", gate, outcome="clean") == record_count
    output, peak_megabytes = run_command(environment, "check", gate.rules_path, f"kafka:{gate.source}", "--json")
    assert peak_megabytes < MAX_MEGABYTES
    assert json.loads(output)["records"] == record_count


@pytest.mark.parametrize("batch_bytes", [1_000_000, 200_000_000], ids=["alone", "with_other_records"])
def test_a_record_of_110_mb_becomes_a_stub(environment, batch_bytes):
    gate = environment.create_gate(RULES)
    records = [Record({"id": 1}), make_padded_record(2, 110_000_000, key=b"large"), Record({"id": 3})]
    producer = create_producer(environment, batch_bytes=batch_bytes)
    before, large_record, after = environment.broker.produce_records(gate.source, records, producer)
    worker = environment.start_worker(gate)
    gate.wait_until_drained()
    [later] = gate.process_records([Record({"id": 4})])
    assert get_peak_megabytes(worker) < MAX_MEGABYTES
    assert [record.content for record in gate.read_clean()] == [before.content, after.content, later.content]
    [stub] = gate.read_quarantine()
    assert (stub.origin, stub.key, stub.value) == (large_record.position, b"large", None)
    assert stub.get_header("streamdq.stub")
    assert stub.violations == {"decode": "the value does not decompress to at most 32,000,000 bytes"}
    assert get_reason_counts(run_replay(environment, gate)) == {"incomplete": 1}


def test_a_record_batch_that_cannot_be_decompressed_has_a_stub_for_each_offset(environment):
    gate = environment.create_gate(RULES)
    [before] = gate.send([Record({"id": 1})])
    records = [make_padded_record(record_id, 80_000_000) for record_id in (2, 3)]
    producer = create_producer(environment, batch_bytes=200_000_000)
    large_records = environment.broker.produce_records(gate.source, records, producer)
    [after] = gate.send([Record({"id": 4})])
    worker = environment.start_worker(gate)
    gate.wait_until_drained()
    assert get_peak_megabytes(worker) < MAX_MEGABYTES
    assert [record.content for record in gate.read_clean()] == [before.content, after.content]
    stubs = gate.read_quarantine()
    assert [stub.origin for stub in stubs] == [record.position for record in large_records]
    assert all(stub.get_header("streamdq.stub") for stub in stubs)
    output, peak_megabytes = run_command(environment, "audit", gate.topology_path, "--json")
    assert peak_megabytes < MAX_MEGABYTES
    assert json.loads(output).items() >= {"ok": True, "source": 4, "quarantined": 2}.items()


def test_an_undecompressable_record_batch_of_15000_records_does_not_stall_the_gate(environment):
    gate = environment.create_gate(RULES)
    records = [make_padded_record(record_id, 11_000) for record_id in range(15_000)]
    settings = {"compression.type": "zstd", "batch.size": 10**9, "message.max.bytes": 10**9, "linger.ms": 50_000}
    producer = environment.broker.create_producer(settings | {"batch.num.messages": len(records)})
    large_records = environment.broker.produce_records(gate.source, records, producer)
    after = gate.send([Record({"id": -record_id}) for record_id in range(1, 100)])
    worker = environment.start_worker(gate)
    gate.wait_until_drained()
    assert get_peak_megabytes(worker) < MAX_MEGABYTES
    assert [record.content for record in gate.read_clean()] == [record.content for record in after]
    assert [stub.origin for stub in gate.read_quarantine()] == [record.position for record in large_records]


def run_until_drained_or_killed(worker, gate):
    """Kill `worker` as a container's memory limit would. Return whether it has drained `gate`."""
    process, deadline = psutil.Process(worker.pid), time.monotonic() + 120
    with ThreadPoolExecutor(1) as executor:
        lag = executor.submit(gate.get_lag)
        while time.monotonic() < deadline:
            with suppress(psutil.NoSuchProcess):
                processes = [process, *process.children(recursive=True)]
                if sum(entry.memory_info().rss for entry in processes) > MAX_MEGABYTES * 10**6:
                    worker.kill_process()
                    return False
            if lag.done():
                if lag.result() == 0:
                    return True
                lag = executor.submit(gate.get_lag)
            time.sleep(0.02)
    raise AssertionError(f"the gate has stalled:\n{worker.read_log()}")


@pytest.mark.slow
def test_a_gate_passes_a_gzip_record_that_exceeds_its_memory_limit(environment):
    gate = environment.create_gate(RULES, 2)
    before = gate.send([Record({"id": record_id}, partition=record_id % 2) for record_id in range(2000)])
    record, producer = make_padded_record(-1, 900_000_000, partition=0), create_producer(environment, "gzip")
    [large_record] = environment.broker.produce_records(gate.source, [record], producer)
    after = gate.send([Record({"id": record_id}, partition=record_id % 2) for record_id in range(2000, 4000)])
    assert any(run_until_drained_or_killed(environment.start_worker(gate), gate) for _ in range(5))
    assert sorted(record.value for record in gate.read_clean()) == sorted(record.value for record in before + after)
    [stub] = gate.read_quarantine()
    assert (stub.origin, stub.value) == (large_record.position, None)


def test_a_record_that_fits_only_with_zstd_is_written_in_full_and_can_be_replayed(environment):
    gate, hex_text = environment.create_gate(RULES), random.Random(0).randbytes(900_000).hex()
    records = [Record({"id": 1, "pad": hex_text}), Record({"id": 2, "pad": hex_text, "price": -1})]
    valid, invalid = environment.broker.produce_records(gate.source, records, create_producer(environment))
    environment.start_worker(gate)
    gate.wait_until_drained()
    [small] = gate.process_records([Record({"id": 3})])
    assert [record.content for record in gate.read_clean()] == [valid.content, small.content]
    assert [(record.value, record.rules) for record in gate.read_quarantine()] == [(invalid.value, ["price.min"])]
    assert get_result_counts(run_replay(environment, gate, waive=("price.min",), reason="test")) == (1, 1, 0)
    assert gate.read_clean()[-1].value == invalid.value
