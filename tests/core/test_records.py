"""Edge cases of record decoding and field paths."""

import pytest

from tests.core.helpers import (
    NOW_MS,
    build_batch,
    build_engine,
    evaluate_batch,
    extract_messages,
    get_failed_rules,
    get_failure_messages,
)

RULES = "fields: {n: {type: integer, required: true}, device.ip: {type: string}, price: {min: 0}}"


def test_tombstones_are_clean_and_unchecked():
    engine = build_engine("fields: {id: {required: true, unique_within: 1h}}")
    verdicts = evaluate_batch(engine, build_batch([None, None]))
    assert not verdicts.compute_rejected_mask().any()
    assert set(verdicts.count_by_rule().values()) == {(0, 0)}


@pytest.mark.parametrize(
    "value",
    [
        b"",
        b"null",
        b"[1]",
        b'{"n": 1',
        b'{"n": 1}{"n": 2}',
        b'{"n": NaN}',
        b'{"n": 1e999}',
        b'{"n": 1, "unread": "\xc3\x28"}',
        b'{"n": 1, "unread": "\\ud800"}',
        b'{"n": 1, "unread": ' + b"[" * 5000 + b"]" * 5000 + b"}",
        b"[" * 999,
    ],
    ids=lambda value: repr(value[:30]),
)
def test_a_non_object_value_fails_only_decode_and_affects_no_other_record(value):
    assert get_failed_rules(RULES, [{"n": 1}, value, {"n": 1, "price": -1}]) == [[], ["decode"], ["price.min"]]


def test_nesting_is_limited_to_500_and_brackets_in_text_do_not_count():
    records = [b'{"n": 1, "x": ' + b"[" * depth + b"]" * depth + b"}" for depth in (499, 500)]
    assert get_failed_rules(RULES, [*records, {"n": 1, "x": "[" * 2000}]) == [[], ["decode"], []]


def test_a_record_that_its_source_could_not_read_fails_with_that_reason():
    read_errors = {0: "bad header", 1: "bad header"}
    record_messages = get_failure_messages(RULES, [{"n": 1}, None, {"n": 1}], unreadable=read_errors)
    assert record_messages == [{"decode": "bad header"}, {"decode": "bad header"}, {}]


def test_an_empty_batch_has_no_verdicts():
    engine = build_engine("fields: {'a[]': {min: 0}, id: {unique_within: 1h}}")
    assert extract_messages(evaluate_batch(engine, build_batch([]))) == []


def test_a_wrong_type_does_not_hide_other_violations():
    assert get_failure_messages(RULES, [{"n": "12", "device": "phone", "price": -1}]) == [
        {
            "n.type": 'n is "12", not an integer',
            "device.ip.type": "device.ip is unreachable (device is not an object), not a string",
            "price.min": "price is -1, below the minimum of 0",
        }
    ]


def test_the_last_value_of_a_duplicate_json_key_is_used():
    assert get_failed_rules(RULES, [b'{"n": "x", "n": 1}', b'{"n": 1, "n": "x"}']) == [[], ["n.type"]]


def test_a_required_field_with_no_type_fails_when_its_parent_is_not_an_object():
    records = [{"a": {"b": 0}}, {"a": "text"}, {"a": {}}, {}]
    assert get_failed_rules("fields: {a.b: {required: true}}", records) == [[], *[["a.b.required"]] * 3]


def test_a_flattened_name_is_the_fallback_for_a_missing_nested_field():
    records = [{"a.b": -1}, {"a": {"b": 1}, "a.b": -1}]
    assert get_failed_rules("fields: {a.b: {min: 0}}", records) == [["a.b.min"], []]


@pytest.mark.parametrize("name", ["a.b", "$key", "a[]", 'say "hi"', "*", "^a.*$", "größe", "a\\b", "", "x::wrong"])
def test_any_name_can_be_addressed_in_quotes(name):
    path = '"' + name.replace('"', '""') + '"'
    rules = {"fields": {path: {"min": 0}, "x": {"min": 0}}, "checks": {"even": {"sql": f"{path} % 2 = 0"}}}
    assert get_failed_rules(rules, [{name: 2}, {name: -1}]) == [[], [f"{path}.min", "even"]]


def test_a_list_path_checks_every_element_and_names_the_first_that_fails():
    rules = "fields: {'imp[].sizes[]': {type: integer, min: 1}}"
    records = [{"imp": [{"sizes": [1]}, {}, {"sizes": [2, 0, -1]}]}, {"imp": []}, {}, {"imp": {"sizes": [1]}}]
    record_messages = get_failure_messages(rules, records)
    assert record_messages[:3] == [{"imp[].sizes[].min": "imp[2].sizes[1] is 0, below the minimum of 1"}, {}, {}]
    assert "imp is not a list" in record_messages[3]["imp[].sizes[].type"]


def test_required_in_a_list_applies_to_the_elements_that_exist():
    records = [{"a": [{"b": 1}, {}]}, {"a": []}, {}]
    record_messages = get_failure_messages("fields: {'a[].b': {required: true}}", records)
    assert record_messages == [{"a[].b.required": "a[1].b is required"}, {}, {}]


def test_the_key_is_text_that_is_read_as_its_type():
    keys = [b"7", b"-7", b"x", b"\x83\xff", None]
    failed_rules = get_failed_rules("fields: {$key: {type: integer, required: true, min: 0}}", [{}] * 5, keys=keys)
    assert failed_rules == [[], ["$key.min"], ["$key.type"], ["$key.type"], ["$key.required"]]


def test_the_last_value_of_a_duplicate_header_is_used():
    headers = [[("v", b"x"), ("v", b"1")], [("v", b"1"), ("v", b"x")], [("v", None)], None]
    failed_rules = get_failed_rules("fields: {$headers.v: {one_of: ['1'], required: true}}", [{}] * 4, headers=headers)
    assert failed_rules == [[], ["$headers.v.one_of"], ["$headers.v.required"], ["$headers.v.required"]]


def test_the_kafka_timestamp_can_be_bounded():
    rules = "fields: {$timestamp: {min: '2026-01-01'}}"
    failed_rules = get_failed_rules(rules, [{}, {}], timestamps=[NOW_MS, NOW_MS - 1])
    assert failed_rules == [[], ["$timestamp.min"]]


def test_rules_on_metadata_that_the_source_lacks_are_unchecked():
    rules = "fields: {$key: {required: true, unique_within: 1h}, at: {unit: ms, max_delay: 1m}}"
    counts = evaluate_batch(build_engine(rules), build_batch([{"at": 0}])).count_by_rule()
    assert [rule for rule, (checked, _) in counts.items() if checked] == ["decode", "at.type"]


def test_existing_streamdq_headers_do_not_affect_the_verdict():
    headers = [[("streamdq.violations", b'[{"rule": "n.type"}]')], [("streamdq.violations", b"[]")]]
    assert get_failed_rules(RULES, [{"n": 1}, {}], headers=headers) == [[], ["n.required"]]
