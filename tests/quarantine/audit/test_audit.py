import asyncio
import json
import threading
from dataclasses import replace

import pytest
from aiokafka import AIOKafkaProducer

from streamdq.core.units import format_iso_time
from streamdq.infra import spill
from streamdq.infra.topics.ledger import LedgerEntry, lock_ledger
from tests.harness import Record, get_now_ms
from tests.quarantine.support import QuarantineFixture

RULES = "fields: {price: {type: number, min: 0}}"
OUTCOME_KEYS = ("clean", "quarantined", "deferred", "unprocessed", "lost", "unproven")
STATE_KEYS = ("released", "discarded", "open")
COUNT_KEYS = ("source", *OUTCOME_KEYS, *STATE_KEYS, "deferred_total")


def make_price_records(*values, **record_options):
    return [Record({"price": value}, **record_options) for value in values]


def run_audit(quarantine, *options):
    """Run `audit` and check that its counts add up. Return the non-zero counts and the sorted findings."""
    status, output = quarantine.run("audit", *options, "--json")
    report = quarantine.report = json.loads(output)
    assert status == bool(report["findings"])
    assert report["source"] == sum(report[count_key] for count_key in OUTCOME_KEYS)
    assert report["quarantined"] == sum(report[count_key] for count_key in STATE_KEYS)
    findings = sorted((finding["kind"], finding["position"]) for finding in report["findings"])
    return {count_key: report[count_key] for count_key in COUNT_KEYS if report[count_key]}, findings


def test_counts_reconcile_after_a_replay_a_fix_and_a_discard(module_environment):
    quarantine = QuarantineFixture(module_environment, RULES)
    quarantine.process_records(make_price_records(1, -1, -2, -3, -4, 2))
    quarantine.gate.send(make_price_records(3))
    quarantine.run("quarantine discard", "--where", "price = -1", "--reason", "test")
    quarantine.run("replay", "--where", "price = -2", "--fix", "price = 2")
    quarantine.gate.rules_path.write_text("fields: {price: {type: number, min: -3}}")
    quarantine.run("replay")
    counts = {"source": 7, "clean": 2, "quarantined": 4, "unprocessed": 1, "released": 2, "discarded": 1, "open": 1}
    assert run_audit(quarantine) == (counts, [])
    assert "7 source = 2 clean + 4 quarantined + 1 not yet processed" in quarantine.run("audit")[1]

    replayed_record = quarantine.gate.read_clean()[-1]
    # A source record whose replay header names an existing run and origin must not count as replayed.
    quarantine.process_records([replace(replayed_record, value=b'{"price": 9}')])
    quarantine.route_records(quarantine.broker.read(quarantine.gate.source)[6:7])
    assert run_audit(quarantine)[1] == []
    quarantine.broker.produce_records(quarantine.gate.clean, [replayed_record])
    assert run_audit(quarantine)[1] == [("doubled", f"{quarantine.gate.source}:0:3")]


def test_injected_dropped_and_duplicated_records_are_reported(module_environment, monkeypatch):
    monkeypatch.setattr(spill, "ROWS_PER_PARTITION", 3)
    quarantine = QuarantineFixture(module_environment, RULES)
    sent_records = quarantine.process_records(make_price_records(1, 2, 3, -1, -2, 4), dropped_indices=[1])
    quarantine.route_records(sent_records[2:4])
    [injected_record, _] = quarantine.broker.produce_records(
        quarantine.gate.clean, [*make_price_records(99), sent_records[4]]
    )
    duplicate_findings = [("doubled", record.position) for record in sent_records[2:5]]
    assert run_audit(quarantine)[1] == [
        *duplicate_findings,
        ("missing", sent_records[1].position),
        ("unexplained", injected_record.position),
    ]
    assert f"missing: {sent_records[1].position}" in quarantine.run("audit")[1]


def test_identical_records_are_counted_across_unequal_partitions(module_environment):
    quarantine = QuarantineFixture(module_environment, RULES, partition_count=3)
    quarantine.broker.create_topic(quarantine.gate.clean, 2)
    timestamp_ms = get_now_ms() // 10_000 * 10_000
    identical_records = [Record({"price": 1}, timestamp=timestamp_ms, partition=index % 3) for index in range(6)]
    quarantine.process_records(identical_records)
    assert run_audit(quarantine) == ({"source": 6, "clean": 6}, [])
    quarantine.process_records(identical_records, dropped_indices=[0])
    counts, findings = run_audit(quarantine)
    assert (counts["lost"], [kind for kind, _ in findings]) == (1, ["missing"])


def test_a_time_range_excludes_other_records(module_environment):
    quarantine = QuarantineFixture(module_environment, RULES)
    start_ms = get_now_ms() - 60_000
    records = [
        Record({"price": price}, timestamp=start_ms + offset_ms)
        for price, offset_ms in [(1, 0), (2, 9), (-1, 1), (3, 2), (4, -1)]
    ]
    quarantine.process_records(records, dropped_indices=[1, 4])
    result = run_audit(quarantine, "--since", format_iso_time(start_ms), "--until", format_iso_time(start_ms + 9))
    assert result == ({"source": 3, "clean": 2, "quarantined": 1, "open": 1}, [])


@pytest.mark.parametrize("timestamp_ms", [0, -1])
def test_records_without_a_timestamp_are_found_in_clean_and_after_a_replay(module_environment, timestamp_ms):
    quarantine = QuarantineFixture(module_environment, RULES)
    start_ms = get_now_ms() - 60_000

    async def send_records():  # librdkafka cannot write a timestamp of 0
        async with AIOKafkaProducer(bootstrap_servers=quarantine.broker.address) as producer:
            for price, record_timestamp_ms in [(1, start_ms), (2, timestamp_ms), (-3, timestamp_ms)]:
                value = b'{"price": %d}' % price
                await producer.send_and_wait(quarantine.gate.source, value, timestamp_ms=record_timestamp_ms)

    asyncio.run(send_records())
    sent_records = quarantine.broker.read(quarantine.gate.source)
    assert [record.timestamp for record in sent_records] == [start_ms, timestamp_ms, timestamp_ms]
    quarantine.route_records(sent_records)
    quarantine.commit_offsets()
    assert quarantine.run_json("replay", "--fix", "price = abs(price)")["released"] == 1
    replayed_record = quarantine.gate.read_clean()[-1]
    assert replayed_record.timestamp == (timestamp_ms or 1)
    counts = {"source": 3, "clean": 2, "quarantined": 1, "released": 1}
    assert run_audit(quarantine) == (counts, [])
    assert run_audit(quarantine, "--since", format_iso_time(start_ms))[1] == []
    assert run_audit(quarantine, "--until", format_iso_time(start_ms + 1)) == (counts, [])
    quarantine.broker.produce_records(quarantine.gate.clean, [replace(replayed_record, timestamp=None)])
    assert run_audit(quarantine)[1] != []


def test_retention_exempts_only_records_that_it_could_have_deleted(module_environment):
    quarantine = QuarantineFixture(module_environment, RULES)
    sent_records = quarantine.process_records(make_price_records(1, 2, 3, 4, 5), dropped_indices=[3])
    [injected_record] = quarantine.broker.produce_records(quarantine.gate.clean, make_price_records(99))
    findings = [("missing", sent_records[3].position), ("unexplained", injected_record.position)]
    quarantine.delete_records_before(quarantine.gate.source, 1)
    assert run_audit(quarantine) == ({"source": 4, "clean": 3, "lost": 1}, findings)
    assert list(quarantine.report["not_proven"].values()) == [1]
    quarantine.delete_records_before(quarantine.gate.clean, 2)
    assert run_audit(quarantine) == ({"source": 4, "clean": 2, "lost": 1, "unproven": 1}, findings)


def test_compaction_exempts_only_a_record_with_a_later_value_for_its_key(module_environment):
    quarantine = QuarantineFixture(module_environment, RULES, source_settings={"cleanup.policy": "compact"})
    source_records = [*make_price_records(1, 2, key=b"a"), *make_price_records(3, key=b"b")]
    sent_records = quarantine.process_records(source_records, dropped_indices=[0, 2])
    clean_records = [*make_price_records(0, key=b"a"), *make_price_records(9, key=b"z")]
    [_, injected_record] = quarantine.broker.produce_records(quarantine.gate.clean, clean_records)
    findings = [("missing", sent_records[2].position), ("unexplained", injected_record.position)]
    assert run_audit(quarantine) == ({"source": 3, "clean": 1, "lost": 1, "unproven": 1}, findings)


def test_a_release_that_never_reached_clean_is_missing(module_environment):
    quarantine = QuarantineFixture(module_environment, RULES)
    [sent_record] = quarantine.process_records(make_price_records(-1))
    with lock_ledger(quarantine.cluster, quarantine.topology.settings) as ledger:
        records = ledger.build_resolved_offsets(*quarantine.create_reader().iter_open_records())
        entry = LedgerEntry(action="released", by="a", reason="r", run=ledger.run_id, rules="", records=records)
        ledger.commit_entry(entry)
    assert run_audit(quarantine)[1] == [("missing", sent_record.position)]


def test_audit_has_no_findings_during_concurrent_processing(module_environment):
    quarantine = QuarantineFixture(module_environment, RULES, partition_count=2)
    stop_event = threading.Event()
    module_environment.start_worker(quarantine.gate)
    quarantine.gate.process_records(make_price_records(1))

    def send_until_stopped():
        while not stop_event.wait(0.01):
            quarantine.gate.send([Record({"price": index - 5}, partition=index % 2) for index in range(50)])

    sender = threading.Thread(target=send_until_stopped)
    sender.start()
    try:
        results = [run_audit(quarantine) for _ in range(3)]
    finally:
        stop_event.set()
        sender.join()
    assert [findings for _, findings in results] == [[]] * 3
    assert results[0][0]["source"] < results[-1][0]["source"]
