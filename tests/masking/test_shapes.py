"""What is hidden, and what stays visible, in specific records."""

import json
from pathlib import Path

import polars as pl
import pytest

import streamdq
from streamdq.core.masking import RecordMasker
from tests.analysis.profile.support import run_cli, run_cli_json, write_input_file
from tests.harness import Record
from tests.masking.test_outputs import write_export

HIDDEN = "(hidden)"
RULES = """
fields:
  price: {min: 0}
  ssn: {type: string, sensitive: true}
  cards[].pan: {sensitive: true}
  cards[].brand: {type: string}
  pin: {type: integer, sensitive: true}
  map.pin: {type: string}
"""


@pytest.fixture(autouse=True)
def rules(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return streamdq.load_rules(write_input_file("rules.yaml", RULES))


def write_failing_records(source_name, *options, output_name="failing.jsonl"):
    run_cli("check", "rules.yaml", source_name, "--failing", output_name, *options)
    return Path(output_name).read_text()


@pytest.mark.parametrize(
    ("document", "expected"),
    [
        ({"cards": {"0": {"pan": "4111"}, "2": {"pan": "5555"}}}, {"cards": HIDDEN}),
        ({"cards.0.pan": "4111"}, {"cards.0.pan": HIDDEN}),
        ({"cards[0].pan": "4111"}, {"cards[0].pan": HIDDEN}),
        ({"SSN": "078-05-1120"}, {"SSN": HIDDEN}),
        ({"cards": {"4111": {"brand": "visa"}}}, {"cards": HIDDEN}),
        ({"cards": [{"pan": "4111", "brand": "visa"}]}, {"cards": [{"pan": HIDDEN, "brand": "visa"}]}),
        ({"after": {"ssn": "078-05-1120", "age": 30}}, {"after": {"ssn": HIDDEN, "age": 30}}),
        ({"body": "<person><ssn>078-05-1120</ssn></person>"}, {"body": HIDDEN}),
        ({"tags": [["ssn", "078-05-1120"], ["os", "ios"]]}, {"tags": [["ssn", HIDDEN], ["os", "ios"]]}),
        ({"ssn": "078-05-1120", "reference": 78_051_120_078_051_120}, {"ssn": HIDDEN, "reference": HIDDEN}),
        ({"pin": 7, "quantity": 7}, {"pin": HIDDEN, "quantity": 7}),
        ({"pin": 1984, "order": "a1984b"}, {"pin": HIDDEN, "order": "a1984b"}),
        ({"ssn_verified": True, "map": {"pin": "red"}}, None),
        ({"text": "the ssn is missing: retry", "url": "https://example.com/?pan=left"}, None),
    ],
)
def test_masked_document(rules, document, expected):
    assert RecordMasker(rules.masked_paths, [document]).mask_document(document) == (expected or document)


@pytest.mark.parametrize(
    "document",
    [
        {"cards": {"0": {"pan": "4111"}, "2": {"pan": "5555"}}},
        {"cards.0.pan": "4111"},
        {"cards[0].pan": "4111"},
        {"SSN": "078-05-1120"},
    ],
)
def test_profile_and_failing_records_hide_other_shapes(document):
    name = write_input_file("a.jsonl", [document | {"price": -1}])
    output = write_failing_records(name) + run_cli("profile", name, "--rules", "rules.yaml", "--json").output
    assert "price" in output
    assert not [secret for secret in ("4111", "5555", "1120") if secret in output]


@pytest.mark.parametrize(
    ("key", "is_hidden"),
    [(b"42", True), (b"user-42", True), ((42).to_bytes(8), True), (b"user-421", False), (b"eu", False)],
)
def test_a_key_with_a_sensitive_value_of_any_length_is_hidden(rules, key, is_hidden):
    headers = [("trace", key), ("__value_schema_id", b"\0\0\0\0\x2a")]
    masker = RecordMasker(rules.masked_paths, [{"pin": 42}], key, headers)
    expected = HIDDEN.encode() if is_hidden else key
    assert (masker.mask_key(), masker.mask_headers()) == (expected, [("trace", expected), headers[1]])


def test_an_undecodable_record_shows_only_the_headers_that_it_does_not_contain(rules):
    headers = [("app", b"ios-7.1"), ("user", b"u078051120x")]
    masker = RecordMasker(rules.masked_paths, [], b"k", headers, undecoded_value=b'{"ssn": "078051120"')
    assert (masker.mask_key(), masker.mask_headers()) == (b"(hidden)", [headers[0], ("user", b"(hidden)")])


def test_a_key_that_a_check_compares_with_a_sensitive_field_is_hidden_although_they_differ():
    write_input_file(
        "rules.yaml", "fields: {user.id: {type: string, sensitive: true}}\nchecks: {k: {sql: $key = user.id}}"
    )
    write_export("a.jsonl", [Record({"user": {"id": "alice"}}, b"carol")])
    report = run_cli("check", "rules.yaml", "a.jsonl").output
    assert "$key = user.id is false: $key is (hidden), user.id is (hidden)" in report
    assert "carol" not in write_failing_records("a.jsonl")


def test_a_copy_of_a_sensitive_key_is_hidden():
    write_input_file("rules.yaml", "fields: {$key: {sensitive: true}, price: {min: 0}}")
    write_export("a.jsonl", [Record(value, b"alice") for value in ({"price": -1, "by": "Alice"}, b"alice", b"other")])
    values = [json.loads(line)["value"] for line in write_failing_records("a.jsonl").splitlines()]
    assert values == ['{"price":-1,"by":"(hidden)"}', HIDDEN, "other"]


def test_masked_failing_records_fail_the_same_rules_and_clean_records_stay_whole():
    write_input_file("rules.yaml", "fields: {price: {min: 0}, ip: {format: ipv4, sensitive: true}}")
    records = [{"price": -1, "ip": "203.0.113.7"}, {"price": 1, "ip": "203.0.113"}, {"price": 1, "ip": "203.0.113.9"}]
    pl.DataFrame(records).write_parquet("a.parquet")
    for name in (write_input_file("a.jsonl", records), "a.parquet"):
        assert "203" not in write_failing_records(name, "--clean", "clean.jsonl")
        assert json.loads(Path("clean.jsonl").read_text()) == records[2]
        messages = run_cli("check", "rules.yaml", "failing.jsonl").output
        assert "failing.jsonl:1  price is -1" in messages and "failing.jsonl:1  ip" not in messages
        assert "failing.jsonl:2  ip is (hidden)" in messages


def test_masking_changes_no_digit_of_another_value():
    write_input_file("a.jsonl", '{"price":-12345678901234567.89,"ssn":"078-05-1120"}\n')
    assert json.loads(write_failing_records("a.jsonl"))["value"] == '{"price":-12345678901234567.89,"ssn":"(hidden)"}'


def test_failing_csv_rows_are_masked_by_column_and_entirely_if_misaligned():
    write_input_file("rules.yaml", "fields: {price: {min: 0}, ssn: {sensitive: true}}")
    write_input_file(
        "a.csv", "price,SSN,note,city\n-1,078-05-1120,id 078051120,Oslo\n-1,,,Oslo\n-1,5,078-05-1120,,Oslo\n"
    )
    lines = write_failing_records("a.csv", output_name="failing.csv").splitlines()
    expected_suffixes = ["-1,(hidden),(hidden),Oslo", "-1,,,Oslo", "(hidden),(hidden),(hidden),,(hidden)"]
    assert all(map(str.endswith, lines[1:], expected_suffixes, strict=True))
    assert "-1,078-05-1120,id" in write_failing_records("a.csv", "--unmask", output_name="failing.csv")


def test_a_profile_omits_a_rare_copy_and_hides_a_field_of_copies():
    records = [{"ssn": f"078-05-{index:04}", "alias": f"078-05-{index:04}", "city": "Oslo"} for index in range(200)]
    records[0]["city"] = records[0]["ssn"]
    report = run_cli_json("compare", write_input_file("a.jsonl", records), write_input_file("b.jsonl", records[1:]),
                          "--rules", "rules.yaml", "--key", "alias", "--ignore", "ssn")  # fmt: skip
    assert report["records"]["examples"]["missing"][0]["key"] == "alias=(hidden)"
    fields = run_cli_json("profile", "a.jsonl", "--rules", "rules.yaml")["fields"]
    assert fields["alias"]["sensitive"]
    assert fields["city"]["top"] == [{"value": "Oslo", "count": 199}]
