"""Audits of deferred records. Most tests write and resolve them, so that they can also lose or duplicate one."""

import json
import threading
from contextlib import closing
from dataclasses import replace

import pytest
from confluent_kafka import Consumer, TopicPartition

from streamdq.core.units import DAY_MS, format_iso_time
from streamdq.infra import spill
from streamdq.infra.kafka.writer import Writer, send_batch
from streamdq.infra.topics.checkpoints import CheckpointStore, get_checkpoints_topic
from streamdq.infra.topics.deferred import DeferredTopic
from tests.gate.test_deferred import evict_old_claims, make_records
from tests.harness import Record, get_now_ms, wait_until
from tests.quarantine.audit.test_audit import RULES, make_price_records, run_audit
from tests.quarantine.support import QuarantineFixture, build_source_batch


class DeferralFixture(QuarantineFixture):
    def __init__(self, environment, **settings):
        super().__init__(environment, RULES, **settings)
        self.deferred = DeferredTopic(self.cluster, self.gate.name)
        self.broker.create_topic(self.deferred.name)

    def process_with_deferrals(self, records, deferred_indices):
        """Return the sent records that were deferred."""
        sent_records = self.process_records(records, dropped_indices=deferred_indices)
        self.defer_records(deferred_records := [sent_records[index] for index in deferred_indices])
        return deferred_records

    def defer_records(self, sent_records):
        violations = {row: [{"rule": "id.unique_within", "message": "too old"}] for row in range(len(sent_records))}
        batch = build_source_batch(self.gate.source, sent_records)
        send_batch(self.cluster, self.deferred.build_batch(batch, violations, ""))

    def resolve_records(self, sent_records, next_offset):
        if sent_records:
            self.route_records(sent_records)
        self.broker.commit_offset(self.deferred.group, self.deferred.name, next_offset)


@pytest.fixture
def fixture(module_environment, monkeypatch):
    monkeypatch.setattr(spill, "ROWS_PER_PARTITION", 20)
    return DeferralFixture(module_environment)


def test_a_deferred_record_is_counted_once_before_and_after_it_is_resolved(fixture):
    start_ms = get_now_ms() - 60_000
    prices = (1, -2, 3, 4, 5, 5)
    records = [Record({"price": price}, b"key", [("name", b"value")], start_ms + abs(price)) for price in prices]
    deferred_records = fixture.process_with_deferrals(records, [0, 1, 2, 4])
    assert run_audit(fixture) == ({"source": 6, "clean": 2, "deferred": 4, "deferred_total": 4}, [])
    fixture.resolve_records(deferred_records[:2], 2)
    counts = {"source": 6, "clean": 3, "quarantined": 1, "open": 1, "deferred": 2, "deferred_total": 4}
    assert run_audit(fixture) == (counts, [])
    output = fixture.run("audit")[1]
    assert "6 source = 3 clean + 1 quarantined + 0 not yet processed + 2 deferred" in output
    assert "4 ever deferred = 2 resolved + 2 pending" in output
    result = run_audit(fixture, "--since", format_iso_time(start_ms + 3), "--until", format_iso_time(start_ms + 5))
    assert result == ({"source": 2, "clean": 1, "deferred": 1, "deferred_total": 1}, [])


def test_a_lost_duplicated_or_altered_deferred_record_is_a_finding(fixture):
    sent_records = fixture.process_records(make_price_records(1, 2, 3, 4, -5, 6, 7, 8), dropped_indices=range(7))
    lost, resolved_twice, deferred_twice, clean_early, quarantined_early, altered, never_deferred, _ = sent_records
    fixture.defer_records([*sent_records[:5], deferred_twice, replace(altered, value=b"{}"), replace(lost, offset=99)])
    fixture.resolve_records([resolved_twice, resolved_twice, clean_early, quarantined_early], 2)
    [malformed] = fixture.broker.produce_records(fixture.deferred.name, make_price_records(9))
    counts, findings = run_audit(fixture)
    assert findings == sorted(
        [
            ("altered", altered.position),
            *(
                ("doubled", record.position)
                for record in (resolved_twice, deferred_twice, clean_early, quarantined_early)
            ),
            *(("missing", record.position) for record in (lost, never_deferred)),
            ("unexplained", malformed.position),
            ("unexplained", f"{fixture.gate.source}:0:99"),
        ]
    )
    assert (counts["source"], counts["lost"], counts["deferred"]) == (8, 2, 3)


def test_pending_records_that_retention_deleted_are_missing_even_if_the_source_lacks_them(fixture):
    deferred_records = fixture.process_with_deferrals(make_price_records(1, 2, 3, 4), [0, 1, 2])
    fixture.resolve_records(deferred_records[:1], 1)
    fixture.delete_records_before(fixture.deferred.name, 2)
    gap_finding = ("missing", f"{fixture.deferred.name}:0:1")
    counts = {"source": 4, "clean": 2, "lost": 1, "deferred": 1, "deferred_total": 1}
    assert run_audit(fixture) == (counts, [gap_finding, ("missing", deferred_records[1].position)])
    fixture.delete_records_before(fixture.gate.source, 4)
    assert run_audit(fixture)[1] == [gap_finding]


def test_retention_around_a_record_that_is_out_of_order_is_no_finding(fixture):
    deferred_records = fixture.process_with_deferrals(make_price_records(1, 2, 3, 4, 5), [0, 1])
    fixture.resolve_records(deferred_records[:1], 1)  # the clean topic has the prices 3, 4, 5 and 1
    fixture.delete_records_before(fixture.gate.clean, 1)
    assert run_audit(fixture) == ({"source": 5, "clean": 3, "deferred": 1, "unproven": 1, "deferred_total": 2}, [])
    fixture.delete_records_before(fixture.gate.source, 4)
    assert run_audit(fixture) == ({"source": 3, "clean": 2, "deferred": 1, "deferred_total": 2}, [])


def test_a_resolved_record_may_supersede_a_later_record_of_its_key(module_environment):
    fixture = DeferralFixture(module_environment, source_settings={"cleanup.policy": "compact"})
    records = [*make_price_records(1, 2, key=b"a"), *make_price_records(3, key=b"b")]
    superseding, _, lost = fixture.process_records(records, dropped_indices=range(3))
    fixture.defer_records([superseding, lost])
    fixture.resolve_records([superseding], 2)
    counts = {"source": 3, "clean": 1, "lost": 1, "unproven": 1, "deferred_total": 2}
    assert run_audit(fixture) == (counts, [("missing", lost.position)])


def test_deferred_records_of_a_recreated_source_are_no_finding(fixture):
    gate, checkpoints_topic = fixture.gate, get_checkpoints_topic(fixture.gate.name)
    checkpoints_topic.ensure_exists(fixture.cluster)
    store = CheckpointStore(fixture.cluster, checkpoints_topic, fixture.cluster.get_topic(gate.source))
    send_batch(fixture.cluster, store.build_batch({0: 0}, is_initial=True))
    deferred_records = fixture.process_with_deferrals(make_price_records(1, 2, -3, 4), [1, 2, 3])
    fixture.broker.delete_topics(gate.source)
    fixture.broker.create_topic(gate.source)
    fixture.process_records(make_price_records(5, -6))
    fixture.resolve_records(deferred_records[:2], 2)
    counts = {"source": 5, "clean": 2, "quarantined": 2, "open": 2, "deferred": 1, "deferred_total": 3}
    assert run_audit(fixture) == (counts, [])


def test_an_audit_has_no_findings_while_records_are_resolved(module_environment):
    fixture, record_count = DeferralFixture(module_environment), 2000
    cluster, deferred, checkpoints_topic = fixture.cluster, fixture.deferred, get_checkpoints_topic(fixture.gate.name)
    records = fixture.process_with_deferrals(make_price_records(*range(record_count)), range(record_count))
    checkpoints_topic.ensure_exists(cluster)
    store = CheckpointStore(cluster, checkpoints_topic, cluster.get_topic(deferred.name))
    stop_event = threading.Event()

    def resolve_until_stopped():
        with (
            closing(Writer(cluster, deferred.group)) as writer,
            closing(Consumer({"bootstrap.servers": fixture.broker.address, "group.id": deferred.group})) as consumer,
        ):
            for next_offset, record in enumerate(records, 1):
                writer.write(build_source_batch(fixture.gate.clean, [record]))
                writer.write(store.build_batch({0: next_offset}))
                writer.send_offsets([TopicPartition(deferred.name, 0, next_offset)], consumer.consumer_group_metadata())
                writer.commit_transaction()
                has_committed.set()
                if stop_event.wait(0.01):
                    return

    resolver, has_committed = threading.Thread(target=resolve_until_stopped), threading.Event()
    resolver.start()
    try:
        assert has_committed.wait(60)
        results = [run_audit(fixture) for _ in range(3)]
    finally:
        stop_event.set()
        resolver.join()
    assert [(counts["source"], findings) for counts, findings in results] == [(record_count, [])] * 3


def test_audit_and_the_api_count_the_records_that_a_running_gate_defers(environment):
    fixture = QuarantineFixture(environment, "fields: {id: {unique_within: 1m}}", partition_count=2)
    gate, yesterday_ms = fixture.gate, get_now_ms() - DAY_MS
    worker = environment.start_worker(gate)
    gate.process_records(make_records([0], yesterday_ms) + make_records([1]))
    evict_old_claims(environment)
    for first_id in (100, 600, 1100):
        late_records = make_records([0, *range(first_id, first_id + 499)], yesterday_ms, key=b"k", partition=1)
        gate.process_records(late_records + make_records([-first_id], partition=1))
        assert run_audit(fixture)[1] == []

    def get_api_counts():
        history = json.loads(worker.get(f"/v1/gates/{gate.name}/history")[1])
        [health] = [health for health in json.loads(worker.get("/v1/status")[1])["gates"] if health["runs_here"]]
        return history["judged"], history["deferred"], health["status"]["deferred_lag"]

    wait_until(lambda: get_api_counts() == (1505, 1500, 0), "the API reports every deferred record as resolved")
    counts = {"source": 1505, "clean": 1502, "quarantined": 3, "open": 3, "deferred_total": 1500}
    assert run_audit(fixture) == (counts, [])
