import math
import pwd
import threading
from datetime import datetime, timedelta

import click
import pytest

from streamdq.core.errors import StreamdqError
from streamdq.infra.topics import status
from streamdq.infra.topics.ledger import LedgerEntry, ResolvedRecords, get_ledger_topic, lock_ledger
from streamdq.monitoring.open_records import OpenRecordCounter
from streamdq.quarantine.pagination import read_page
from tests.harness import Record, get_now_ms, wait_until
from tests.quarantine.support import QuarantineFixture

RULES = "fields: {price: {type: number, min: 0}, currency: {type: string, one_of: [USD]}}"
EDGE_CASE_HEADERS = [
    ("t", b"1"),
    ("t", b"\xc3\x28"),
    ("n", None),
    ("streamdq.version", b"1"),
    ("streamdq.origin", b"x:1:2"),
]


def make_records():
    return [
        Record({"price": -1, "currency": "USD", "app": "ios"}, b"\x83\xff", EDGE_CASE_HEADERS, get_now_ms() - 60_000),
        Record({"price": 1, "currency": "USD"}),
        Record({"price": -2, "currency": "usd", "app": "ios"}, headers=[("producer", b"bidder")]),
        Record({"price": 3, "currency": "usd", "app": "web"}, headers=[("producer", b"bidder")]),
        Record(b"{invalid"),
    ]


@pytest.fixture(scope="module")
def shared_quarantine(module_environment):
    quarantine = QuarantineFixture(module_environment, RULES)
    quarantine.sent_records = quarantine.process_records(make_records())
    return quarantine


def get_open_counts(groups):
    return {group["name"]: group["open"] for group in groups}


def read_open_batches(quarantine):
    return list(quarantine.create_reader().iter_open_records(ResolvedRecords()))


def test_summary_counts_by_rule_undeclared_field_and_header(shared_quarantine):
    summary = shared_quarantine.run_json("quarantine summary", "--by", "app", "--by", "$headers.producer")
    assert summary["open"] == 4
    assert get_open_counts(summary["rules"]) == {"price.min": 2, "currency.one_of": 2, "decode": 1}
    assert get_open_counts(summary["by"]["app"]) == {"ios": 2, "web": 1, "(not decoded)": 1}
    assert get_open_counts(summary["by"]["$headers.producer"]) == {"bidder": 2, "(missing)": 2}
    retention = datetime.fromisoformat(summary["expires_at"]) - datetime.fromisoformat(summary["oldest"])
    assert retention == timedelta(days=30)
    text = shared_quarantine.run("quarantine summary", "--by", "app", "--top", 1)[1]
    assert "4 records open" in text and "(other)" in text and "may delete the oldest in " in text


@pytest.mark.parametrize(
    ("options", "offsets"),
    [
        (["--rule", "price.min", "--rule", "decode"], [0, 2, 4]),
        (["--rule", "price.min", "--where", "currency = 'usd'"], [2]),
        (["--where", "price IS NULL"], []),
        (["--where", "$headers.producer IS NULL"], [0, 4]),
        (["--since", "1h"], [0, 2, 3, 4]),
        (["--until", "1h"], []),
        (["--position", "{source}:0:3", "--position", "{quarantine}:0:0"], [0, 3]),
    ],
)
def test_a_selection_narrows_the_records(shared_quarantine, options, offsets):
    arguments = [option.format(**vars(shared_quarantine.gate)) for option in options]
    records = shared_quarantine.run_json("quarantine show", *arguments)["records"]
    expected_origins = [shared_quarantine.sent_records[offset].position for offset in offsets]
    assert [record["origin"] for record in records] == expected_origins


def test_an_unknown_rule_gets_a_suggestion(shared_quarantine):
    summary = shared_quarantine.run_json("quarantine summary", "--rule", "price.mni", "--rule", "deliver")
    assert summary["notes"] == ["The gate now has no rule 'price.mni'; did you mean 'price.min'?"]


def test_an_export_overwrites_its_file_only_on_success(shared_quarantine, tmp_path):
    output_path = tmp_path / "bad.jsonl"
    assert shared_quarantine.run_json("quarantine export", "-o", output_path)["records"] == 4
    with pytest.raises(StreamdqError):
        shared_quarantine.run("quarantine export", "-o", output_path, "--where", "prize < 0")
    assert len(output_path.read_bytes().splitlines()) == 4
    shared_quarantine.run("quarantine export", "-o", output_path, "--until", "1h")
    assert not output_path.read_bytes()


def test_by_is_required_when_the_username_is_unknown(shared_quarantine, monkeypatch):
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    for variable in ("LOGNAME", "USER", "LNAME", "USERNAME"):
        monkeypatch.delenv(variable, raising=False)
    with pytest.raises(click.UsageError, match="--by"):
        shared_quarantine.run("replay", "--dry-run")


def test_show_names_the_fields_of_each_violation(shared_quarantine):
    records = shared_quarantine.run_json("quarantine show")["records"]
    assert records[1]["value"] == {"price": -2, "currency": "usd", "app": "ios"}
    assert [violation["fields"] for violation in records[1]["violations"]] == [["price"], ["currency"]]
    assert (records[3]["value"], records[3]["raw"]) == (None, "{invalid")
    assert "price.min: price is -1" in shared_quarantine.run("quarantine show")[1]


def test_pagination_returns_every_record_once(shared_quarantine):
    first_page = read_page(shared_quarantine.create_reader(), limit=3)
    second_page = read_page(shared_quarantine.create_reader(), limit=3, after=first_page.after)
    assert [record.origin[-1] for record in first_page.records + second_page.records] == list("0234")
    assert second_page.after is None


def test_a_quarantined_record_is_restored_with_its_original_headers(shared_quarantine):
    batch = read_open_batches(shared_quarantine)[0].batch
    sent_record = shared_quarantine.sent_records[0]
    assert (batch.keys[0], batch.values[0], batch.headers[0], batch.timestamps[0]) == sent_record.content
    assert batch.format_position(0) == sent_record.position


def test_duplicate_malformed_and_other_gates_records_are_skipped_and_reported(module_environment):
    quarantine = QuarantineFixture(module_environment, RULES)
    quarantine.route_records(quarantine.process_records(make_records())[:1])
    other_quarantine = QuarantineFixture(module_environment, RULES, quarantine=quarantine.gate.quarantine)
    other_quarantine.process_records(make_records())
    valid_headers = quarantine.gate.read_quarantine()[0].headers
    malformed_headers = [(name, b"malformed" if name == "streamdq.origin" else value) for name, value in valid_headers]
    malformed_records = [Record(b"x"), Record(None, headers=[("a", None)]), Record(b"", headers=malformed_headers)]
    quarantine.broker.produce_records(quarantine.gate.quarantine, malformed_records)
    summary = quarantine.run_json("quarantine summary")
    assert summary["open"] == 4
    assert [note.split()[2] for note in summary["notes"]] == ["3", "4", "1"]


def test_a_stub_is_resolved_while_the_source_retains_the_record(module_environment):
    quarantine = QuarantineFixture(module_environment, RULES)
    quarantine.broker.create_topic(quarantine.gate.quarantine, 1, {"max.message.bytes": 2000})
    padding = "".join(str(hash((index, 1))) for index in range(600))
    [sent_record] = quarantine.process_records([Record({"price": -1, "padding": padding}, b"k", [("h", b"v")])])
    [quarantined_batch] = read_open_batches(quarantine)
    assert quarantined_batch.stub_mask.all() and not quarantined_batch.batch.unreadable
    assert quarantined_batch.batch.values == [sent_record.value]
    assert quarantined_batch.batch.headers == [sent_record.headers]
    quarantine.delete_records_before(quarantine.gate.source, 1)
    assert "no longer has it" in read_open_batches(quarantine)[0].batch.unreadable[0]


@pytest.mark.parametrize("delivery", ["exactly-once", "at-least-once"])
def test_discard_closes_records_once_and_records_the_reason(module_environment, delivery):
    quarantine = QuarantineFixture(module_environment, RULES, delivery=delivery)
    quarantine.process_records(make_records())
    options = "--rule", "price.min", "--reason", "test traffic", "--by", "ana"
    assert quarantine.run_json("quarantine discard", *options, "--dry-run")["discarded"] == 2
    result = quarantine.run_json("quarantine discard", *options)
    assert result["discarded"] == 2 and bool(result["notes"]) == (delivery == "at-least-once")
    assert quarantine.run_json("quarantine discard", *options)["discarded"] == 0
    assert quarantine.run_json("quarantine summary")["open"] == 2
    [entry] = get_ledger_topic(quarantine.gate.name).read_all(quarantine.cluster)
    assert (entry.action, entry.by, entry.reason, entry.run) == ("discarded", "ana", "test traffic", result["run"])


def test_discard_requires_a_valid_selection_and_a_reason(shared_quarantine):
    with pytest.raises(click.UsageError, match="--all"):
        shared_quarantine.run("quarantine discard", "--reason", "test")
    with pytest.raises(StreamdqError, match="`by` and `reason`"):
        shared_quarantine.run("quarantine discard", "--all", "--reason", " ")
    with pytest.raises(StreamdqError, match="not TOPIC:PARTITION:OFFSET"):
        shared_quarantine.run("quarantine discard", "--position", "other-topic:0:1", "--reason", "test")


@pytest.mark.parametrize("delivery", ["exactly-once", "at-least-once"])
def test_a_run_is_fenced_by_a_newer_run(module_environment, delivery):
    quarantine = QuarantineFixture(module_environment, RULES, delivery=delivery)
    quarantine.process_records(make_records())
    with lock_ledger(quarantine.cluster, quarantine.topology.settings) as first_ledger:
        records = first_ledger.build_resolved_offsets(*read_open_batches(quarantine))
        entry = LedgerEntry(action="released", by="a", reason="r", run=first_ledger.run_id, rules="", records=records)
        quarantine.run("quarantine discard", "--all", "--reason", "newer run")
        with pytest.raises(StreamdqError, match="another run"):
            first_ledger.commit_entry(entry)
    entries = get_ledger_topic(quarantine.gate.name).read_all(quarantine.cluster)
    assert [entry.action for entry in entries] == ["discarded"]


@pytest.mark.parametrize("command", ["replay", "quarantine discard"])
def test_an_invalid_selection_fences_no_other_run(module_environment, command):
    quarantine = QuarantineFixture(module_environment, RULES)
    quarantine.process_records(make_records())
    with lock_ledger(quarantine.cluster, quarantine.topology.settings) as first_ledger:
        with pytest.raises(StreamdqError, match="not declared"):
            quarantine.run(command, "--where", "prize < 0", "--reason", "a typo")
        records = first_ledger.build_resolved_offsets(*read_open_batches(quarantine))
        entry = LedgerEntry(action="discarded", by="a", reason="r", run=first_ledger.run_id, rules="", records=records)
        first_ledger.commit_entry(entry)
    assert quarantine.run_json("quarantine summary")["open"] == 0


def test_a_worker_exports_the_open_record_count_and_time_to_expiry(module_environment):
    quarantine = QuarantineFixture(module_environment, RULES)
    quarantine.process_records(make_records())
    worker = module_environment.start_worker(quarantine.gate)
    worker.wait_until_ready()
    wait_until(lambda: worker.get_metric("streamdq_quarantine_open", quarantine.gate) == 4, "the open count is 4")
    assert 29 < worker.get_metric("streamdq_quarantine_expiry_seconds", quarantine.gate) / 86_400 <= 30
    quarantine.run("quarantine discard", "--all", "--reason", "done")
    wait_until(lambda: worker.get_metric("streamdq_quarantine_open", quarantine.gate) == 0, "the open count is 0")
    assert worker.get_metric("streamdq_quarantine_expiry_seconds", quarantine.gate) == math.inf
    worker.stop()
    assert status.read_statuses(quarantine.cluster)[quarantine.gate.name].quarantine_open == 0


def test_the_open_count_tracks_new_records_duplicates_and_retention(module_environment):
    quarantine = QuarantineFixture(module_environment, RULES)
    sent_records = quarantine.process_records(make_records())
    counter = OpenRecordCounter(quarantine.topology.settings, quarantine.cluster, threading.Event())

    def poll_open_count():
        return counter.count_open_records().open_count

    assert poll_open_count() == 4
    quarantine.route_records(sent_records)
    assert poll_open_count() == 4
    quarantine.process_records(make_records())
    assert poll_open_count() == 8
    quarantine.delete_records_before(quarantine.gate.quarantine, 9)
    assert poll_open_count() == 3
