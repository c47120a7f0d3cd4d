from unittest.mock import Mock

import pytest

from streamdq.core import memory_claims
from streamdq.core.memory_claims import MemoryClaims
from tests.core.helpers import (
    NOW_MS,
    build_batch,
    build_engine,
    evaluate_batch,
    evaluate_in_batches,
    extract_messages,
    get_failed_rules,
    get_failure_messages,
)

RULES = "fields: {id: {unique_within: 60s}, price: {min: 0}}"
DUPLICATE = ["id.unique_within"]


def make_id_records(*values):
    return [{"id": value} for value in values]


def test_duplicates_in_any_batch_or_partition_reference_the_first_record():
    engine, claims = build_engine(RULES), MemoryClaims()
    batches = [
        build_batch(make_id_records("a", "a"), origin="ads", partitions=[3, 3], offsets=[17, 18]),
        build_batch(make_id_records("b", "a"), origin="ads", partitions=[0, 1], offsets=[0, 0]),
    ]
    duplicate = {"id.unique_within": 'id is "a", a duplicate of ads:3:17 within 1m'}
    assert [extract_messages(evaluate_batch(engine, batch, claims)) for batch in batches] == [[{}, duplicate]] * 2


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [([0, 30, 59, 61], [[], DUPLICATE, DUPLICATE, []]), ([60, 1, 0, 120], [[], DUPLICATE, [], []])],
)
def test_the_window_extends_in_both_directions_from_the_clean_record(seconds, expected):
    timestamps_ms = [NOW_MS + 1000 * second for second in seconds]
    assert get_failed_rules(RULES, make_id_records(*"aaaa"), timestamps=timestamps_ms) == expected


def test_without_kafka_timestamps_the_window_uses_event_time_or_is_unbounded():
    records = [{"id": 1, "at": 0}, {"id": 1, "at": 61}, {"id": 1}]
    fields = "fields: {id: {unique_within: 60s}, at: {unit: s}}"
    assert get_failed_rules(f"event_time: at\n{fields}", records) == [[], [], DUPLICATE]
    assert get_failed_rules(fields, records) == [[], DUPLICATE, DUPLICATE]


def test_records_without_an_id_are_not_duplicates():
    assert get_failed_rules(RULES, [{}, {}, *make_id_records(None, None), None, None]) == [[]] * 6


def test_a_record_that_fails_another_rule_claims_nothing_but_is_still_looked_up():
    records = [{"id": 1, "price": price} for price in (-1, 1, -1)]
    assert get_failed_rules(RULES, records) == [["price.min"], [], [*DUPLICATE, "price.min"]]


@pytest.mark.parametrize("spec", ["", "type: integer, ", "type: number, "])
def test_large_ids_stay_distinct_and_equal_numbers_are_one_id(spec):
    records = make_id_records(2**53, 2**53 + 1, 2**64, 2**64 + 1, 3, 3.0)
    failed_rules = get_failed_rules(f"fields: {{id: {{{spec}unique_within: 1h}}}}", records)
    assert failed_rules == [[]] * 5 + [DUPLICATE]


def test_ids_of_different_types_are_distinct():
    assert get_failed_rules(RULES, make_id_records(1, "1", True, "true", [1], {"a": 1})) == [[]] * 6


@pytest.mark.parametrize(
    ("type_name", "values"),
    [
        ("string", ["a", "A", "a"]),
        ("boolean", [True, False, True]),
        ("timestamp", ["2026-01-01T01:00+01:00", "2026-01-01T01:00", "2026-01-01"]),
    ],
)
def test_typed_ids_are_compared_by_value(type_name, values):
    rules = f"fields: {{id: {{type: {type_name}, unique_within: 1h}}}}"
    assert get_failed_rules(rules, make_id_records(*values)) == [[], [], DUPLICATE]


def test_a_binary_key_never_equals_a_text_id():
    keys = [b"\x83\xff", b"g/8=", b"83ffh", b"\x83\xff"]
    failed_rules = get_failed_rules("fields: {$key: {unique_within: 1h}}", [{}] * 4, keys=keys)
    assert failed_rules == [[], [], [], ["$key.unique_within"]]


def test_a_composite_id_requires_all_fields_and_preserves_their_boundaries():
    rules = "{fields: {a: {type: string}, b: {type: string}}, checks: {pair: {fields: [a, b], unique_within: 1h}}}"
    records = [{"a": "ab", "b": "c"}, {"a": "a", "b": "bc"}, {"a": "a"}, {"a": "a"}, {"a": "ab", "b": "c"}]
    duplicate = {"pair": 'a is "ab", b is "c", a duplicate of records:0 within 1h'}
    assert get_failure_messages(rules, records) == [{}] * 4 + [duplicate]


@pytest.mark.parametrize("batch_size", [1, 4])
def test_a_record_claims_all_of_its_ids_or_none(batch_size):
    engine = build_engine("fields: {a: {unique_within: 1h}, b: {unique_within: 1h}}")
    records = [{"a": 1, "b": 1}, {"a": 1, "b": 2}, {"a": 2, "b": 2}, {"a": 3, "b": 2}]
    record_messages = evaluate_in_batches(engine, records, batch_size)
    assert list(map(list, record_messages)) == [[], ["a.unique_within"], [], ["b.unique_within"]]


def test_a_duplicate_that_only_warns_still_claims_its_other_ids():
    rules = "fields: {a: {unique_within: 1h, on_fail: warn}, b: {unique_within: 1h}}"
    records = [{"a": 1, "b": 1}, {"a": 1, "b": 2}, {"a": 2, "b": 2}]
    assert get_failed_rules(rules, records) == [[], ["a.unique_within"], ["b.unique_within"]]


def test_when_limits_which_records_claim_and_are_checked():
    rules = "fields: {live: {type: boolean}, id: {unique_within: 1h, when: live}}"
    records = [{"id": 1, "live": is_live} for is_live in (False, True, False, True)]
    assert get_failed_rules(rules, records) == [[], [], [], DUPLICATE]


def test_a_batch_reads_only_the_owners_of_its_period(monkeypatch):
    engine, claims, group_owners = build_engine(RULES), MemoryClaims(), Mock(wraps=memory_claims._group_owners)
    monkeypatch.setattr(memory_claims, "_group_owners", group_owners)
    for minute in range(20):
        timestamps_ms = [NOW_MS + minute * 60_000 + delay_ms for delay_ms in (-1, 0)]
        verdicts = evaluate_batch(engine, build_batch(make_id_records("a", "a"), timestamps=timestamps_ms), claims)
        assert verdicts.compute_rejected_mask().tolist() == [False, True]
    assert max(len(call.args[0][0]) for call in group_owners.call_args_list) == 1
