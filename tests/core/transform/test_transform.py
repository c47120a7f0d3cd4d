"""`transform` changes records before the rules."""

import json
import random

import pytest

from streamdq.config.rules import load_rules
from streamdq.core.errors import ConfigError, FileError
from streamdq.formats.json.codec import JsonFormat
from streamdq.replay.fixes import compile_fix
from streamdq.sources.memory import Judge
from tests.core.helpers import build_batch, build_engine, extract_messages
from tests.core.transform.support import evaluate_records, get_outputs
from tests.formats.support import build_record_schema, create_avro_format, encode_avro_record
from tests.replay import fix_helpers

RULES = """
transform:
  - currency = upper(trim(coalesce(currency, 'USD')))
fields:
  currency: {type: string, one_of: [USD, EUR]}
"""


def test_only_the_changed_value_is_rewritten():
    cases = {
        b'{ "currency" : "USD", "n": 1.50 }': b'{ "currency" : "USD", "n": 1.50 }',
        b'{ "currency" : " eur", "n": 1.50 }': b'{ "currency" : "EUR", "n": 1.50 }',
        b'{"n": 1e2 }\n': b'{"n": 1e2,"currency":"USD" }\n',
        b"{}": b'{"currency":"USD"}',
        b'{"currency":null}': b'{"currency":"USD"}',
        b'{"old":{"currency":"eur"}}': b'{"old":{"currency":"eur"},"currency":"USD"}',
        b'{"currency":"x","currency":"eur"}': b'{"currency":"EUR"}',
        b'{"currency":"eur","\\u0063urrency":"eur"}': b'{"\\u0063urrency":"EUR"}',
        b'{"note":"currency"}': b'{"note":"currency","currency":"USD"}',
        None: None,
    }
    assert get_outputs(RULES, list(cases)) == list(cases.values())


def test_a_changed_record_gains_a_header_and_the_original_is_kept():
    records, headers = [{"currency": "USD"}, {"currency": "usd"}, {}], [None, [("trace", b"1")], None]
    verdicts = evaluate_records(RULES, records, origin="in", partitions=[0, 1, 2], offsets=[7, 8, 9], headers=headers)
    assert verdicts.clean_batch.headers == [
        None,
        [("trace", b"1"), ("streamdq.transform", b"in:1:8")],
        [("streamdq.transform", b"in:2:9")],
    ]
    assert (verdicts.batch.values, verdicts.batch.headers) == (
        build_batch(records).values,
        [None, [("trace", b"1")], None],
    )


def test_each_entry_reads_the_results_of_the_earlier_ones():
    rules = """
    transform: [a = a + 1, 'a = b, b = a', c = c + 1, c = c - 1]
    fields: {a: {type: integer}, b: {type: integer}, c: {type: integer}}
    """
    verdicts = evaluate_records(rules, [b'{"a":1,"b":5}', b'{"c":1}'], headers=[None, None])
    assert verdicts.clean_batch.values == [b'{"a":5,"b":2}', b'{"c":1}']
    assert verdicts.clean_batch.headers[1] is None


def test_a_transform_that_cannot_be_applied_fails_only_its_record():
    rules = """
    transform: [rate = clicks / views, name = lower(name)]
    fields: {rate: {type: number}, clicks: {type: number}, views: {type: number}, name: {one_of: [a]}}
    """
    records = [
        b'{"clicks":1,"views":0,"name":"A"}',
        b'{"clicks":1,"views":4}',
        b'{"clicks":1,"views":3}',
        b'{"name":1}',
    ]
    assert get_outputs(rules, [*records, b"{"]) == [
        {"transform": "the formula for rate cannot be evaluated"},
        b'{"clicks":1,"views":4,"rate":0.25}',
        {"transform": "cannot set rate: the result has no finite decimal form; use round()"},
        {"transform": "name is not a string", "name.type": "name is 1, not a string"},
        {"decode": "not a JSON object: Input data was truncated"},
    ]


def test_a_number_is_read_with_every_digit():
    rules = "{transform: ['price = round(price, 2)'], fields: {price: {type: number}}}"
    prices = {"0.1000000000000000001": "0.1", "12345678901234567.891": "12345678901234567.89", "1.50": "1.50"}
    prices |= {"1e-400": "0", '"1.234"': "1.23", "1e30": "1e30"}
    outputs = get_outputs(rules, [b'{"price":%b}' % price.encode() for price in prices])
    assert outputs == [b'{"price":%b}' % price.encode() for price in prices.values()]


ASSIGNMENTS = [
    "name = lower(trim(name))",
    "price = round(coalesce(price, 0), 1), count = abs(count)",
    "device.os = coalesce(device.os, name)",
    "lines[].price = greatest(lines[].price, price)",
    "flag = count > 1",
    "at = at - at % 1000",
]
FIELDS = {
    "name": {"type": "string", "one_of": ["a", "b"]},
    "price": {"type": "number", "max": 1.2},
    "count": {"type": "integer", "min": 0},
    "flag": {"type": "boolean"},
    "at": {"type": "timestamp", "unit": "ms"},
    "device.os": {"type": "string", "required": True},
    "lines[].price": {"type": "number", "min": 1},
}
AVRO_SCHEMA = build_record_schema(
    name=["null", "string"],
    price=["null", "double"],
    count=["null", "long"],
    flag=["null", "boolean"],
    at=["null", "long"],
    device=["null", build_record_schema("Device", os=["null", "string"])],
    lines=["null", {"type": "array", "items": build_record_schema("Line", price="double")}],
)


def generate_record(rng, has_wrong_types):
    choices = {
        "name": ["a", "b", " A", "C"],
        "price": [1.0, 1.24, 0.5, 1.25],
        "count": [1, -2, 3],
        "flag": [True, False],
        "at": [1_700_000_000_000, 1_700_000_000_123],
        "device": [{"os": "x"}, {"os": None}],
        "lines": [[], [{"price": 0.5}, {"price": 2.0}]],
    }
    wrong_values = ["1", {"price": 1}] * has_wrong_types
    return {name: rng.choice([*values * 5, None, *wrong_values]) for name, values in choices.items()}


@pytest.mark.parametrize("layout", ["json", "wide json", "avro"])
def test_results_equal_those_of_a_replay_fix_followed_by_the_rules(layout):
    rng, is_avro = random.Random(1), layout == "avro"
    records = [generate_record(rng, has_wrong_types=not is_avro) for _ in range(600)]
    batch = build_batch([encode_avro_record(AVRO_SCHEMA, record) for record in records] if is_avro else records)
    record_format = create_avro_format(AVRO_SCHEMA) if is_avro else JsonFormat()
    fields = FIELDS | {f"unused_{index}": {"type": "string"} for index in range(20 * (layout == "wide json"))}
    plain_engine = fix_helpers.build_engine(record_format, json.dumps({"fields": fields}))
    fixed_batch, errors = batch, {}
    for assignment in ASSIGNMENTS:
        fixed_batch, new_errors = compile_fix(assignment, plain_engine).apply_to_batch(fixed_batch)
        errors = new_errors | errors
    expected_messages = extract_messages(plain_engine.evaluate_batch(fixed_batch))
    for row, error in errors.items():
        expected_messages[row]["transform"] = error

    engine = fix_helpers.build_engine(record_format, json.dumps({"fields": fields, "transform": ASSIGNMENTS}))
    verdicts = engine.evaluate_batch(batch)
    assert verdicts.clean_batch.values == fixed_batch.values != batch.values
    assert extract_messages(verdicts) == expected_messages


def test_unchanged_records_are_decoded_once():
    decoded_values = []

    class CountingFormat(JsonFormat):
        def batch_decoder(self, paths):
            decode_batch = super().batch_decoder(paths)
            return lambda batch: decoded_values.extend(batch.values) or decode_batch(batch)

    evaluate_records(RULES, [b'{"currency":"EUR"}', b'{"currency":"usd"}'], CountingFormat())
    assert decoded_values.count(b'{"currency":"EUR"}') == 1


def test_a_sample_does_not_depend_on_the_transform():
    rules = {"fields": {"name": {"type": "string"}, "n": {"max": -1, "sample": 0.5}}}
    batch = build_batch([{"name": "a", "n": number} for number in range(100)])
    expected = extract_messages(build_engine(rules).evaluate_batch(batch))
    assert extract_messages(build_engine(rules | {"transform": ["name = 'b'"]}).evaluate_batch(batch)) == expected


def test_an_id_from_the_clean_topic_is_not_transformed_again():
    engine = build_engine("{transform: [id = id + 1], fields: {id: {type: integer, unique_within: 1h}}}")
    batch = build_batch([{"id": 1}])
    verdicts = engine.evaluate_batch(batch)
    claimed_digest = engine.extract_ids(verdicts).digests[0]
    assert engine.read_clean_ids(verdicts.clean_batch).digests[0] == claimed_digest
    assert engine.read_source_ids(batch).digests[0] == claimed_digest != engine.read_clean_ids(batch).digests[0]


def test_a_field_that_is_computed_from_a_sensitive_one_is_sensitive():
    rules = """
    transform: ['prefix = substr(email, 1, 3)']
    fields: {email: {type: string, sensitive: true}, prefix: {one_of: [abc]}}
    """
    [messages] = get_outputs(rules, [{"email": "xyz@example.com"}])
    assert messages == {"prefix.one_of": "prefix is (hidden), not one of the 1 allowed values"}


def test_a_transform_is_unchecked_without_the_key_that_it_reads():
    rules = build_engine("{transform: [id = $key], fields: {id: {type: string, required: true}}}").rules
    [verdict] = Judge(rules).judge([{"id": "a"}])
    assert (verdict.valid, verdict.unchecked) == (True, ["transform"])


def test_transforms_precede_the_selection_of_a_case():
    rules = """
    transform: [type = lower(type)]
    fields: {type: {type: string}}
    variants: {by: type, cases: {click: {fields: {n: {min: 1}}}}}
    """
    outputs = get_outputs(rules, [b'{"type":"Click","n":1}', b'{"type":"CLICK","n":0}'])
    assert (outputs[0], list(outputs[1])) == (b'{"type":"click","n":1}', ["click/n.min"])


def test_an_invalid_transform_is_reported_with_its_line(tmp_path):
    path = tmp_path / "rules.yaml"
    path.write_text("fields: {name: {type: string}}\ntransform:\n  - name = lower(name)\n  - nam = 'a'\n")
    with pytest.raises(FileError, match=r"rules\.yaml:4.*did you mean 'name'"):
        load_rules(path)


def test_the_rule_name_is_reserved_only_if_the_file_has_transforms():
    rules = {"fields": {"n": {"type": "integer"}}, "checks": {"transform": {"sql": "n > 0"}}}
    assert build_engine(rules).rules.names == ["decode", "n.type", "transform"]
    with pytest.raises(ConfigError, match="another rule has this name"):
        build_engine(rules | {"transform": ["n = 1"]})
