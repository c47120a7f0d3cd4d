"""`audit` reports the quarantined records that Kafka deleted while they were open."""

import threading

import pytest

from streamdq.infra.topics.ledger import get_ledger_topic
from streamdq.monitoring import open_records
from streamdq.monitoring.open_records import OpenRecordCounter
from tests.harness import Record, get_now_ms
from tests.quarantine.support import QuarantineFixture


@pytest.fixture
def quarantine(module_environment):
    quarantine = QuarantineFixture(module_environment, "fields: {price: {type: number, min: 0}}")
    quarantine.process_records([Record({"price": price}) for price in (-1, -2, -3, -4, 1)])
    return quarantine


def create_counter(quarantine):
    return OpenRecordCounter(quarantine.topology.settings, quarantine.cluster, threading.Event())


def get_audit_counts(quarantine):
    report = quarantine.run_json("audit")
    assert report["ok"] and report["source"] == report["clean"] + report["quarantined"]
    return [report[key] for key in ("quarantined", "discarded", "open", "expired")]


def test_an_early_deletion_is_recorded(quarantine):
    counter = create_counter(quarantine)
    assert counter.count_open_records().open_count == 4
    assert not quarantine.cluster.find_topic(get_ledger_topic(quarantine.gate.name).name)
    quarantine.run("quarantine discard", "--where", "price = -1", "--reason", "test")
    quarantine.delete_records_before(quarantine.gate.quarantine, 3)
    assert counter.count_open_records().open_count == 1
    assert "4 quarantined = 0 released + 1 discarded + 1 open + 2 expired" in quarantine.run("audit")[1]
    quarantine.delete_records_before(quarantine.gate.source, 4)
    assert get_audit_counts(quarantine) == [3, 0, 1, 2]


def test_records_that_expire_while_no_worker_runs_are_reported(quarantine, monkeypatch):
    monkeypatch.setattr(open_records, "get_now_ms", lambda: get_now_ms() + 16 * 86_400_000)
    for _ in range(2):  # two leaders in succession
        assert create_counter(quarantine).count_open_records().open_count == 4
    assert len(quarantine.broker.read(get_ledger_topic(quarantine.gate.name).name)) == 1
    assert get_audit_counts(quarantine) == [4, 0, 4, 0]
    quarantine.run("quarantine discard", "--where", "price = -1", "--reason", "test")
    quarantine.delete_records_before(quarantine.gate.quarantine, 4)
    assert get_audit_counts(quarantine) == [4, 1, 0, 3]


def test_the_records_of_a_deleted_quarantine_topic_are_reported(quarantine):
    counter = create_counter(quarantine)
    assert counter.count_open_records().open_count == 4
    quarantine.broker.delete_topics(quarantine.gate.quarantine)
    quarantine.broker.create_topic(quarantine.gate.quarantine)
    assert counter.count_open_records().open_count == 0
    assert get_audit_counts(quarantine) == [4, 0, 0, 4]
