"""Edge-case records through one shared worker. Each test inspects only the records that it sent."""

import subprocess
import sys

import pytest

from tests.gate import send_invalid_header
from tests.harness import Record, get_now_ms, wait_until

RULES = """
fields:
  id:         {type: integer, unique_within: 60s}
  price:      {type: number, min: 0}
  at:         {type: timestamp, unit: ms, max_delay: 10m}
  code:       {type: string}
  device.ip:  {type: string, format: ipv4, sensitive: true}
checks:
  numeric_code: {sql: CAST(code AS INTEGER) > 0}
  small_price:  {field: price, max: 1000, on_fail: warn}
"""
HOUR_MS, DAY_MS = 3_600_000, 86_400_000
KEY, HEADERS = b"\x83\xff", [("t", b"1"), ("t", b"\xc3\x28"), ("n", None)]
VALID_VALUE, INVALID_VALUE = {"price": 1}, {"price": -1}


@pytest.fixture(scope="module")
def gate(module_environment):
    settings = {"message.timestamp.after.max.ms": DAY_MS, "retention.ms": -1}
    return module_environment.create_gate(RULES, partition_count=2, source_settings=settings)


@pytest.fixture(scope="module")
def worker(module_environment, gate):
    return module_environment.start_worker(gate).wait_until_ready()


@pytest.fixture
def router(module_environment, gate, worker):
    """A function that returns, per record, None if it reached clean unchanged, or else its quarantined copy."""

    def route_records(*records):
        initial_end_offsets = module_environment.broker.get_end_offsets(gate.clean)
        sent_records = gate.process_records(records)
        quarantined_by_origin = {record.origin: record for record in gate.read_quarantine()}
        clean_records = [
            record for record in gate.read_clean() if record.offset >= initial_end_offsets[record.partition]
        ]
        expected_records = [record for record in sent_records if record.position not in quarantined_by_origin]
        expected_records.sort(key=lambda record: record.partition)
        expected = [(record.partition, record.content) for record in expected_records]
        assert [(record.partition, record.content) for record in clean_records] == expected
        route_records.sent_records = sent_records
        return [quarantined_by_origin.get(record.position) for record in sent_records]

    return route_records


def get_failed_rules(routed):
    return [record.rules if record else [] for record in routed]


def test_tombstones_reach_clean_as_nulls_and_are_never_duplicates(router):
    assert router(Record(None, b"k"), Record(None, b"k"), Record(None)) == [None] * 3


def test_undecodable_values_are_quarantined_intact_and_affect_no_other_record(router):
    values = [b"", b"null", b"[1]", b'{"price": 1', b"{}{}", b'{"price": NaN}', b'{"unread": "\xff"}']
    values.append(b'{"unread": ' + b"[" * 5000 + b"]" * 5000 + b"}")
    routed = router(*(Record(payload) for value in values for payload in (value, VALID_VALUE)))
    assert get_failed_rules(routed) == [["decode"], []] * len(values)
    assert [record.value for record in routed[::2]] == values


def test_values_are_not_coerced_and_every_violation_is_listed(router):
    mistyped_records = [Record({"id": value, **INVALID_VALUE}) for value in ("12", True, 1.5)]
    routed = router(*mistyped_records, Record({"device": "phone", **INVALID_VALUE}), Record({"id": 3.0, "price": 3}))
    assert get_failed_rules(routed) == [["id.type", "price.min"]] * 3 + [["device.ip.type", "price.min"], []]


def test_a_sql_check_that_raises_fails_that_record_alone(router):
    routed = router(*(Record({"code": code}) for code in ("1", "one", "2")))
    assert get_failed_rules(routed) == [[], ["numeric_code"], []]


def test_seconds_in_a_millisecond_field_get_a_hint(router):
    [quarantined_record] = router(Record({"at": 1767225600}))
    assert "seconds" in quarantined_record.violations["at.max_delay"]


def test_a_warning_leaves_the_record_clean(router):
    assert router(Record({"price": 5000})) == [None]


def test_binary_keys_and_duplicate_or_null_headers_are_preserved_in_both_topics(router):
    *clean, quarantined_record = router(
        Record(VALID_VALUE, KEY, HEADERS), Record(VALID_VALUE, b"", [("", b"")]), Record(INVALID_VALUE, KEY, HEADERS)
    )
    assert clean == [None, None]
    assert quarantined_record.key == KEY
    assert quarantined_record.value == Record(INVALID_VALUE).value
    assert quarantined_record.headers[:3] == HEADERS


def test_a_header_name_that_is_not_utf8_is_quarantined_with_that_reason(module_environment, gate, worker):
    command = [sys.executable, send_invalid_header.__file__, module_environment.broker.address, gate.source]
    subprocess.run(command, check=True)
    gate.wait_until_drained()
    preceding_record, following_record, quarantined_record = (
        record for record in gate.read_clean() + gate.read_quarantine() if record.key == b"invalid header"
    )
    assert (preceding_record.headers, following_record.headers) == ([("before", b"1")], [("after", b"1")])
    assert "not valid UTF-8" in quarantined_record.violations["decode"]


def test_a_quarantined_record_has_origin_headers_and_the_current_timestamp(router, gate):
    start_ms = get_now_ms()
    [quarantined_record] = router(Record(INVALID_VALUE, timestamp=start_ms - 30 * DAY_MS, partition=1))
    assert quarantined_record.timestamp >= start_ms  # so that retention counts from now
    assert quarantined_record.partition == 1
    assert quarantined_record.get_header("streamdq.timestamp") == b"%d" % (start_ms - 30 * DAY_MS)
    assert quarantined_record.get_header("streamdq.gate") == gate.name.encode()
    assert quarantined_record.get_header("streamdq.rules")


def test_existing_streamdq_headers_do_not_affect_routing(router):
    forged_headers = [("streamdq.version", b"1"), ("streamdq.origin", b"other:0:0"), ("streamdq.violations", b"[]")]
    clean, quarantined_record = router(
        Record(VALID_VALUE, headers=forged_headers), Record(INVALID_VALUE, headers=forged_headers)
    )
    assert clean is None
    assert (quarantined_record.headers[:3], quarantined_record.rules) == (forged_headers, ["price.min"])


def test_records_with_far_future_or_past_timestamps_are_routed(router):
    future_ms, past_ms = get_now_ms() + 2 * HOUR_MS, get_now_ms() - 30 * DAY_MS
    routed = router(
        Record(VALID_VALUE, timestamp=future_ms),
        Record({"at": past_ms}, timestamp=past_ms),
        Record(INVALID_VALUE, timestamp=future_ms),
    )
    assert get_failed_rules(routed) == [[], [], ["price.min"]]


def test_a_sensitive_value_stays_out_of_reasons_logs_and_metrics(router, worker):
    [quarantined_record] = router(Record({"device": {"ip": "very-secret"}}))
    assert quarantined_record.rules == ["device.ip.format"]
    assert "very-secret" not in f"{quarantined_record.headers} {worker.read_log()} {worker.get('/metrics')}"


def test_aborted_records_are_ignored_and_lag_reaches_zero(module_environment, gate, worker):
    broker = module_environment.broker
    producer = broker.create_producer({"transactional.id": broker.generate_unique_name(), "retry.backoff.ms": 10})
    producer.init_transactions()
    for key, end_transaction in ((b"committed", producer.commit_transaction), (b"aborted", producer.abort_transaction)):
        producer.begin_transaction()
        records = [Record(VALID_VALUE, key), Record(INVALID_VALUE, key)]
        _, last_record = broker.produce_records(gate.source, records, producer)
        end_transaction()
    wait_until(lambda: broker.get_end_offsets(gate.source)[0] == last_record.offset + 2, "the last marker is written")
    gate.wait_until_drained()
    for output in (gate.read_clean(), gate.read_quarantine()):
        assert [record.key for record in output if record.key in (b"committed", b"aborted")] == [b"committed"]
    wait_until(lambda: worker.get_metric("streamdq_consumer_lag", gate) == 0, "the lag metric is 0")


def test_duplicates_in_one_batch_or_another_partition_reference_the_first_record(router):
    first, second = router(Record({"id": 100}), Record({"id": 100}))
    owner = router.sent_records[0].position
    [third] = router(Record({"id": 100}, partition=1))
    assert first is None
    assert all(f"duplicate of {owner} " in duplicate.violations["id.unique_within"] for duplicate in (second, third))


def test_the_uniqueness_window_starts_at_the_first_record(router):
    start_ms = get_now_ms() - 100_000
    routed = router(*(Record({"id": 200}, timestamp=start_ms + seconds * 1000) for seconds in (0, 30, 59, 61)))
    assert get_failed_rules(routed) == [[], ["id.unique_within"], ["id.unique_within"], []]


def test_missing_ids_and_adjacent_large_ids_are_not_duplicates(router):
    values = [{}, {}, {"id": None}, {"id": None}, {"id": 9007199254740992}, {"id": 9007199254740993}]
    assert router(*map(Record, values)) == [None] * 6


def test_a_corrected_copy_of_an_invalid_record_is_clean(router):
    routed = router(Record({"id": 300, **INVALID_VALUE}), Record({"id": 300, **VALID_VALUE}))
    assert get_failed_rules(routed) == [["price.min"], []]


def test_many_invalid_records_cause_no_log_entries_and_no_aborts(router, gate, worker):
    log = worker.read_log()
    assert all(router(*[Record(b"{"), Record(INVALID_VALUE)] * 1000))
    assert worker.read_log() == log
    assert worker.get_metric("streamdq_restarts_total", gate) == 0
