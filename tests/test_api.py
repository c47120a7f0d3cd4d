import re
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path
from types import MappingProxyType
from uuid import UUID

import pytest

import streamdq
from streamdq import Judge, Record, Verdict, load_rules

RULES = """
fields:
  id: {type: string, unique_within: 1m}
  price: {min: 0}
  at: {type: timestamp, max_delay: 1m}
  note: {max_length: 3, on_fail: warn}
  $key: {pattern: '^k'}
  $headers.v: {one_of: [1]}
"""


@pytest.fixture
def evaluate_records(tmp_path):
    (tmp_path / "rules.yaml").write_text(RULES)
    return Judge(load_rules(tmp_path / "rules.yaml")).judge


def get_failed_rules(verdicts):
    return [[violation["rule"] for violation in verdict.violations] for verdict in verdicts]


def test_mappings_text_and_bytes_get_the_same_verdict(evaluate_records):
    records = [{"price": -1}, MappingProxyType({"price": -1}), '{"price": -1}', b'{"price": -1}', Record({"price": -1})]
    verdict = Verdict(False, [{"rule": "price.min", "message": "price is -1, below the minimum of 0"}])
    assert evaluate_records(iter(records)) == [verdict] * 5


def test_a_warning_is_listed_on_a_valid_record(evaluate_records):
    verdicts = evaluate_records([{"note": "long"}, None])
    assert [verdict.valid for verdict in verdicts] == [True, True]
    assert get_failed_rules(verdicts) == [["note.max_length"], []]


def test_python_values_are_evaluated_as_json(evaluate_records):
    records = [{"id": UUID(int=1), "at": datetime.now(UTC)}, {"price": float("nan")}, {"id": "\ud800"}, "\ud800", "["]
    assert get_failed_rules(evaluate_records(records)) == [[], *[["decode"]] * 4]


def test_a_record_carries_key_headers_and_timestamp(evaluate_records):
    value = {"at": "1970-01-01"}
    records = [Record(value, b"k", [("v", b"1")], 60_000), Record(value, b"x", [("v", b"2")], 60_001)]
    assert get_failed_rules(evaluate_records(records)) == [[], ["at.max_delay", "$key.pattern", "$headers.v.one_of"]]


def test_a_verdict_is_true_only_if_it_is_valid(evaluate_records):
    assert list(map(bool, evaluate_records([{"price": 1}, {"price": -1}, {"note": "long"}]))) == [True, False, True]


def test_a_verdict_lists_the_rules_that_lack_kafka_metadata(evaluate_records):
    value = {"at": "1970-01-01"}
    key_rules, header_rules = ["$key.type", "$key.pattern"], ["$headers.v.type", "$headers.v.one_of"]
    verdicts = evaluate_records([value, None, b"["])
    assert [verdict.unchecked for verdict in verdicts] == [["at.max_delay", *key_rules, *header_rules], [], []]
    assert verdicts[0] == Verdict(True, [])
    records = [Record(value, "k", {"v": "1"}, 1), Record(value, None, {"v": "1"}, 1), Record(value, "k", None, 1)]
    assert [verdict.unchecked for verdict in evaluate_records(records)] == [[], key_rules, header_rules]


@pytest.mark.parametrize("headers", [[("v", "2")], {"v": "2"}, (("v", "1"), ("v", bytearray(b"2")), ("w", None))])
def test_a_text_key_and_text_headers_are_encoded_as_utf8(evaluate_records, headers):
    from_text, from_bytes = evaluate_records([Record({}, "é", headers), Record({}, "é".encode(), [("v", b"2")])])
    assert from_text == from_bytes
    assert get_failed_rules([from_text]) == [["$key.pattern", "$headers.v.one_of"]]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (Record({}, key=7), "a key must be bytes, str or None, not int"),
        (Record({}, headers={"v": 1}), "a header value must be bytes, str or None, not int"),
        (Record({}, headers=[(b"v", b"1")]), "a header name must be str, not bytes"),
    ],
)
def test_a_key_or_header_of_another_type_raises_type_error(evaluate_records, record, message):
    with pytest.raises(TypeError, match=message):
        evaluate_records([record])


def test_claims_persist_between_calls(evaluate_records):
    assert get_failed_rules(evaluate_records([{}, {"id": "a"}])) == [[], []]
    assert evaluate_records([]) == []
    assert "a duplicate of records:1" in evaluate_records([{"id": "a"}])[0].violations[0]["message"]


def test_timestamps_are_given_to_all_records_of_a_call_or_none(evaluate_records):
    with pytest.raises(ValueError, match="every record"):
        evaluate_records([Record({}, timestamp_ms=0), {}])


@pytest.mark.parametrize("record", [{"price": 1}, '{"price": 1}', b"{}"])
def test_a_single_record_instead_of_a_list_raises_type_error(evaluate_records, record):
    with pytest.raises(TypeError, match="list of records"):
        evaluate_records(record)


def test_every_public_name_exists_and_no_other():
    assert [getattr(streamdq, name).__name__ for name in streamdq.__all__] == streamdq.__all__
    assert not hasattr(streamdq, "Engine")


def test_the_first_docs_example_prints_the_documented_output():
    root = Path(__file__).parents[1]
    code, expected_output = re.findall(r"```\w+\n(.*?)```", (root / "docs/python.md").read_text(), re.DOTALL)[:2]
    assert subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True) == expected_output
