import json
from datetime import UTC, datetime
from decimal import Decimal
from uuid import UUID

import pytest

from streamdq import StreamdqError, load_rules
from tests.config.keywords.typed_documents import evaluate_typed_documents
from tests.core.helpers import build_engine, get_failed_rules, get_failure_messages

RULES = {"checks": {"schema": {"json_schema": "s.json"}}}


def test_the_message_names_the_failing_path(file_writer):
    schema = {"required": ["imp"], "properties": {"imp": {"items": {"properties": {"w": {"minimum": 1}}}}}}
    file_writer("s.json", json.dumps(schema))
    assert get_failure_messages(RULES, [{"imp": [{"w": 1}, {"w": 0}]}, {}, {"imp": []}, None]) == [
        {"schema": "imp[1].w: 0 is less than the minimum of 1"},
        {"schema": 'the record: "imp" is a required property'},
        {},
        {},
    ]


@pytest.mark.parametrize(
    ("schema", "record"),
    [
        ({"properties": {"user": {"properties": {"card": {"maxLength": 2}}}}}, {"user": {"card": "SECRET"}}),
        ({"properties": {"user": {"type": "object"}}}, {"user": "card=SECRET"}),
        ({"properties": {"user": {"type": "string"}}}, {"user": {"card": "SECRET"}}),
        ({"properties": {"user.card": {"maxLength": 2}}}, {"user.card": "SECRET"}),
        ({"maxProperties": 0}, {"user": {"card": "SECRET"}}),
        ({"additionalProperties": {"$ref": "#"}, "type": "object"}, {"user": {"card": {"SECRET": 1}}}),
        ({"additionalProperties": {"$ref": "#"}, "propertyNames": {"maxLength": 4}}, {"user": {"card": {"SECRET": 1}}}),
    ],
)
def test_no_sensitive_value_reaches_a_message(file_writer, schema, record):
    file_writer("s.json", json.dumps(schema))
    [record_messages] = get_failure_messages(RULES | {"fields": {"user.card": {"sensitive": True}}}, [record])
    assert "SECRET" not in record_messages["schema"]


def test_typed_values_are_evaluated_in_their_json_form(file_writer):
    properties = {"at": {"type": "string", "format": "date-time"}, "id": {"format": "uuid"}, "n": {"maximum": 12.34}}
    file_writer("s.json", json.dumps({"properties": properties | {"raw": {"type": "string"}}}))
    valid_record = {"at": datetime(2026, 1, 1, tzinfo=UTC), "id": UUID(int=1), "n": Decimal("12.34"), "raw": b"\xff"}
    records = [valid_record, valid_record | {"n": Decimal("12.35")}, {"at": object()}]
    assert evaluate_typed_documents(RULES, records) == [
        {},
        {"schema": "n: 12.35 is greater than the maximum of 12.34"},
        {"schema": "the schema cannot be evaluated on this record"},
    ]


@pytest.mark.parametrize("non_finite_value", [float("nan"), float("inf")])
def test_nan_and_infinity_fail_a_numeric_bound(file_writer, non_finite_value):
    file_writer("s.json", '{"properties": {"n": {"items": {"maximum": 1}}}}')
    record_messages = evaluate_typed_documents(RULES, [{"n": [0, non_finite_value]}, {"n": [0.5, None]}])
    assert list(map(list, record_messages)) == [["schema"], []]


def test_a_deeply_nested_record_fails_without_affecting_others(file_writer):
    file_writer("s.json", '{"type": "object", "additionalProperties": {"$ref": "#"}}')
    assert get_failed_rules(RULES, [b'{"a":' * 499 + b"1" + b"}" * 499, {"a": {}}]) == [["schema"], []]


@pytest.mark.parametrize("id_keyword", [{}, {"$id": "https://schemas.invalid/v1/s.json"}])
def test_referenced_schema_files_are_read_and_fingerprinted(file_writer, id_keyword):
    rules = file_writer("rules.yaml", json.dumps(RULES))
    schema = file_writer("s.json", json.dumps(id_keyword | {"properties": {"n": {"$ref": "parts/n.json"}}}))
    referenced_schema = file_writer("parts/n.json", '{"minimum": 1}')
    original_rules = load_rules(rules)
    assert set(original_rules.files) == {rules, schema, referenced_schema}
    assert get_failed_rules(RULES, [{"n": 0}, {"n": 1}]) == [["schema"], []]
    file_writer("parts/n.json", '{"minimum": 2}')
    assert load_rules(rules).fingerprint != original_rules.fingerprint


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ('{"$ref": "https://schemas.invalid/a.json"}', "outside its directory"),
        ('{"$ref": "../outside.json"}', "outside its directory"),
        ('{"$ref": "%2e%2e/outside.json"}', "outside its directory"),
        ('{"$ref": "absent.json"}', "there is no file"),
        ('{"type": "text"}', "not a usable JSON Schema: at /type"),
        ('{"pattern": "(?=a)"}', "not a usable JSON Schema"),
        ("{", "not a JSON Schema"),
    ],
)
def test_an_invalid_schema_is_rejected(file_writer, schema, cause):
    file_writer("outside.json", "{}")
    file_writer("inner/s.json", schema)
    with pytest.raises(StreamdqError, match=cause):
        build_engine({"checks": {"schema": {"json_schema": "inner/s.json"}}})
