"""Which records a rule counts as checked, and which rules a verdict lists as unchecked."""

import pytest

from streamdq.core.monitors.summary import Summarizer
from tests.core.helpers import NOW_MS, build_batch, build_engine, evaluate_batch


def get_checked_flags(rules, records, rule_name, **envelope):
    verdicts = evaluate_batch(build_engine(rules), build_batch(records, **envelope))
    return verdicts.outcomes[rule_name].checked.astype(int).tolist()


def get_unchecked_rules(rules, records, **envelope):
    verdicts = evaluate_batch(build_engine(rules), build_batch(records, **envelope))
    return [verdict.unchecked for verdict in verdicts.to_list()]


@pytest.mark.parametrize(
    ("rule_name", "expected_flags"),
    [
        ("a.v.required", [1, 1, 1, 1, 1, 1]),
        ("a.v.type", [1, 1, 1, 0, 0, 0]),
        ("a.v.min", [1, 1, 0, 0, 0, 0]),
        ("a.v.unique_within", [1, 1, 0, 0, 0, 0]),
        ("undeclared", [1, 1, 1, 0, 0, 0]),
    ],
)
def test_only_required_checks_a_missing_value(rule_name, expected_flags):
    rules = """
    fields: {a.v: {type: integer, required: true, min: 0, unique_within: 1h}}
    checks: {undeclared: {field: a.v, type: number, max: 9}}
    """
    records = [{"a": {"v": 1}}, {"a.v": -1}, {"a": {"v": "1"}}, {"a": {"v": None}}, {"a": {}}, {}]
    assert get_checked_flags(rules, records, rule_name) == expected_flags


@pytest.mark.parametrize(
    ("rule_name", "expected_flags"), [("a[].v.min", [1, 0, 0, 0]), ("a[].v.required", [1, 1, 0, 0])]
)
def test_a_rule_on_a_list_checks_a_record_if_it_checks_an_element(rule_name, expected_flags):
    records = [{"a": [{}, {"v": 1}]}, {"a": [{}]}, {"a": []}, {}]
    assert get_checked_flags("fields: {'a[].v': {required: true, min: 0}}", records, rule_name) == expected_flags


@pytest.mark.parametrize(
    ("sql", "expected_flags"),
    [("a >= b", [1, 0, 0]), ("a is not null or b is not null", [1, 1, 1]), ("a > 0 or b > 0", [1, 1, 0])],
)
def test_sql_checks_a_record_unless_its_result_is_null(sql, expected_flags):
    rules = {"fields": {"a": {"type": "integer"}, "b": {"type": "integer"}}, "checks": {"rule": {"sql": sql}}}
    assert get_checked_flags(rules, [{"a": 1, "b": 2}, {"a": 1}, {}], "rule") == expected_flags


def test_a_fail_rate_monitor_still_counts_the_records_without_the_field():
    monitor = "{measure: fail_rate, rule: v.min, window: 1m, max: 50%}"
    engine = build_engine(f"{{fields: {{v: {{min: 0}}}}, monitors: {{rate: {monitor}}}}}")
    verdicts = evaluate_batch(engine, build_batch([{"v": -1}, {}, {}, {}], timestamps=[NOW_MS] * 4))
    summary = Summarizer(verdicts, None, NOW_MS).summarize_batch(engine.rules.monitors[0])
    assert summary.aggregates.stats.ravel().tolist() == [4, 1]


def test_a_missing_field_or_a_false_when_does_not_make_a_rule_unchecked():
    rules = """
    fields: {kind: {type: string}, price: {min: 0}}
    checks: {keyed: {field: $key, pattern: k, when: kind = 'video'}}
    """
    records = [{"kind": "video"}, {"kind": "text"}, {}]
    assert get_unchecked_rules(rules, records) == [["keyed"], [], []]
    assert get_unchecked_rules(rules, records, keys=[None] * 3) == [["keyed"], [], []]


def test_a_rule_is_unchecked_if_its_when_lacks_a_header():
    rules = "checks: {priced: {field: price, required: true, when: $headers.kind = 'sale'}}"
    headers = [[("kind", b"sale")], [("kind", b"view")], None]
    assert get_unchecked_rules(rules, [{}] * 3, headers=headers) == [[], [], ["priced"]]


def test_a_rule_that_has_a_result_without_the_key_is_not_unchecked():
    rules = """
    fields: {$key: {required: true}}
    checks: {no_key: {sql: $key is null}, id: {field: id, unique_within: 1h, when: $key is null}}
    """
    assert get_unchecked_rules(rules, [{"id": 1}], keys=[None]) == [[]]
