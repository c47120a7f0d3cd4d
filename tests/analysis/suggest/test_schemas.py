from datetime import UTC, date, datetime, time
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import fastavro
import pytest


def build_record_schema(name, **fields):
    return {
        "type": "record",
        "name": name,
        "fields": [{"name": key, "type": field_type} for key, field_type in fields.items()],
    }


ORDER_SCHEMA = build_record_schema(
    "Order",
    id={"type": "string", "logicalType": "uuid"},
    updated_at={"type": "long", "logicalType": "timestamp-micros"},
    placed_at={"type": "long", "logicalType": "timestamp-millis"},
    day={"type": "int", "logicalType": "date"},
    clock={"type": "int", "logicalType": "time-millis"},
    total={"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2},
    state={"type": "enum", "name": "State", "symbols": ["ON", "NO"]},
    address=["null", build_record_schema("Address", city="string", flat=["null", "int"])],
    lines={"type": "array", "items": build_record_schema("Line", count="int", ship_to=["null", "Address"])},
    either=["int", "string"],
    blob="bytes",
    previous=["null", "Order"],
)


def test_every_record_that_an_avro_schema_can_write_passes_its_rules(cli):
    draft = cli.suggest_rules(cli.write("order.avsc", ORDER_SCHEMA))
    now = datetime(2026, 1, 1, tzinfo=UTC)
    order = {"id": UUID(int=1), "updated_at": now, "placed_at": now, "day": date(2026, 1, 1), "clock": time(3)}
    order |= {"total": Decimal("1.50"), "state": "NO", "either": 1, "blob": b"\xff", "lines": [{"count": 1}]}
    with Path("orders.avro").open("wb") as file:
        nested_order = order | {"address": {"city": "Oslo"}, "either": "a", "previous": order}
        fastavro.writer(file, ORDER_SCHEMA, [order, nested_order])

    assert cli.check_source("orders.avro")["clean"] == 2
    assert draft["event_time"] == "placed_at"
    assert draft["fields"]["placed_at"] == {"type": "timestamp", "unit": "ms", "required": True}
    assert draft["fields"]["total"] == {"type": "decimal", "scale": 2, "required": True}
    invalid_record = {"state": "OFF", "address": {}, "lines": [{"count": "1", "ship_to": {}}]}
    expected = {"state.one_of", "address.city.required", "lines[].count.type", "lines[].ship_to.city.required"}
    assert expected < cli.get_failed_rules(invalid_record)
    for comment in (
        "either: a union",
        "blob: rules have no type for bytes",
        "previous: the members of a recursive record",
    ):
        assert comment in cli.draft_comments


EVENT_SCHEMA = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "$id": "https://example.com/schemas/event.json",
    "allOf": [{"properties": {"at": {"type": "string", "format": "date-time"}}, "required": ["at"]}],
    "required": ["price", "note"],
    "additionalProperties": False,
    "properties": {
        "price": {"type": "number", "exclusiveMinimum": 0, "maximum": 9.5, "description": "In\neuros"},
        "order": {"type": "integer", "exclusiveMaximum": 100, "multipleOf": 5},
        "note": {"type": ["string", "null"], "maxLength": 3},
        "kind": {"enum": ["a", "${B}", None]},
        "code": {"type": "string", "pattern": "^(?!x)"},
        "user": {"anyOf": [{"$ref": "https://example.com/schemas/user.json#/$defs/a~1b"}, {"type": "null"}]},
        "tags": {"type": "array", "items": {"const": 1}, "uniqueItems": True},
        "parent": {"$ref": "#"},
        "external": {"$ref": "../external.json"},
    },
}
USER_SCHEMA = {"$defs": {"a/b": {"required": ["mail"], "properties": {"mail": {"type": "string", "format": "email"}}}}}


def test_json_schema_keywords_are_converted_or_reported(cli):
    cli.write("user.json", USER_SCHEMA)
    assert cli.suggest_rules(cli.write("event.json", EVENT_SCHEMA))["event_time"] == "at"
    valid_record = {"at": "2026-01-01T00:00:00Z", "price": 0.1, "note": None}
    full_record = valid_record | {"order": 95, "kind": "${B}", "user": {"mail": "a@b.c"}, "tags": [1]}
    assert cli.get_failed_rules(valid_record, full_record) == set()
    invalid_record = {"at": "noon", "price": 0, "order": 101, "note": "long", "kind": "b", "user": {}, "tags": [2]}
    assert cli.get_failed_rules(invalid_record) == {
        *("at.type", "price.above", "order.max", "order.multiple", "note.max_length", "kind.one_of"),
        *("user.mail.required", "tags[].one_of"),
    }
    expected_comments = [
        "additionalProperties",
        "note: must be present",
        "code: pattern",
        "uniqueItems",
        "parent: the",
        "external: $ref",
    ]
    assert [comment for comment in expected_comments if comment not in cli.draft_comments] == []
    assert "# In euros" in cli.draft_text


def test_exponential_reference_expansion_is_limited(cli):
    def write_exponential_schema(wrap):
        levels = {str(level): wrap({"$ref": f"#/$defs/{level + 1}"}) for level in range(25)}
        return cli.write("big.schema.json", {"$defs": levels | {"25": {}}, "$ref": "#/$defs/0"})

    properties_schema = write_exponential_schema(lambda reference: {"properties": {"a": reference, "b": reference}})
    assert len(cli.suggest_rules(properties_schema)["fields"]) <= 1000
    assert "a draft is limited to 1,000 fields" in cli.draft_comments
    all_of_schema = write_exponential_schema(lambda reference: {"allOf": [reference, reference]})
    assert "subschemas" in cli.get_suggest_error(all_of_schema)


CONTRACT = """
apiVersion: v3.1.0
kind: DataContract
schema:
  - name: orders
    properties:
      - {name: id, logicalType: string, physicalType: varchar(4), required: true, unique: true, primaryKey: true}
      - {name: placed, physicalName: placed_at, logicalType: timestamp, logicalTypeOptions: {minimum: 2020-01-01}}
      - {name: born, logicalType: date, classification: PII, logicalTypeOptions: {format: dd/MM/yyyy}}
      - name: total
        logicalType: number
        quality:
          - {type: sql, query: 'SELECT COUNT(*) FROM ${table} WHERE ${column} < tax', mustBe: 0}
          - {type: sql, query: 'select avg(total) from orders', mustBeLessThan: 9, description: Small on average}
          - {metric: nullValues, mustBeLessThan: 2.5, unit: percent}
      - {name: tax, logicalType: integer, logicalTypeOptions: {format: u8}}
      - name: state
        logicalType: string
        quality:
          - {metric: invalidValues, arguments: {validValues: [new, paid, n/a]}, mustBe: 0, severity: warning}
          - {metric: missingValues, arguments: {missingValues: [null, n/a]}, mustBe: 0}
          - {metric: nullValues, mustBeLessThan: 10}
          - {type: custom, engine: soda, implementation: x}
      - name: lines
        logicalType: array
        items: {logicalType: object, properties: [{name: sku, logicalType: string, required: true}]}
    quality:
      - {metric: duplicateValues, arguments: {properties: [placed, tax]}, mustBe: 0}
      - {metric: rowCount, mustBeGreaterThan: 5}
  - {name: customers, properties: [{name: name, logicalType: string}]}
slaProperties:
  - {property: latency, value: 4, unit: hours, element: orders.placed}
  - {property: frequency, value: 1, unit: d}
  - {property: retention, value: 3, unit: y}
"""


def test_a_contract_gives_fields_checks_and_monitors(cli):
    draft = cli.suggest_rules(cli.write("orders.odcs.yaml", CONTRACT))
    valid_record = {"id": "a", "placed_at": "2026-01-01", "born": "31/01/1990", "total": 3, "tax": 1, "state": "new"}
    assert cli.get_failed_rules(valid_record) == set()
    assert cli.get_failed_rules(valid_record, valid_record) == {"id.unique_within", "duplicateValues"}
    invalid_record = {"id": "abcde", "placed_at": "2019-01-01", "total": -2, "tax": -1, "state": "n/a", "lines": [{}]}
    assert cli.get_failed_rules(invalid_record) == {
        *("id.max_length", "placed_at.min", "total.sql", "tax.min", "state.missingValues", "lines[].sku.required")
    }
    assert draft["fields"]["born"]["sensitive"]
    warnings = {name for name, check in draft["checks"].items() if check.get("on_fail") == "warn"}
    assert warnings == {"total.nullValues", "state.invalidValues", "placed_at.max_delay"}
    assert [monitor["max"] for monitor in draft["monitors"].values()] == ["2.5%", "1d"]
    expected_comments = ["customers", "dd/MM/yyyy", "Small on average", "neither zero", "soda", "rowCount", "retention"]
    assert [comment for comment in expected_comments if comment not in cli.draft_comments] == []

    assert cli.suggest_rules("orders.odcs.yaml", "--table", "customers")["fields"] == {"name": {"type": "string"}}
    assert "did you mean 'customers'" in cli.get_suggest_error("orders.odcs.yaml", "--table", "customer")


def test_a_decimal_in_a_contract_keeps_its_scale_and_every_digit_of_its_bound(cli):
    contract = """
    {kind: DataContract, apiVersion: v3.0.2, schema: [{properties: [
      {name: total, logicalType: number, physicalType: 'DECIMAL(19, 2)',
       logicalTypeOptions: {maximum: 12345678901234567.89}},
      {name: wide, logicalType: number, physicalType: 'numeric(76,38)'}]}]}
    """
    assert cli.suggest_rules(cli.write("c.yaml", contract))["fields"] == {
        "total": {"type": "decimal", "scale": 2, "max": Decimal("12345678901234567.89")},
        "wide": {"type": "number"},
    }


def test_a_contract_without_fields_gives_an_empty_rule_file(cli):
    assert cli.suggest_rules(cli.write("c.yaml", "{apiVersion: v3.0.2, kind: DataContract}")) == {"fields": {}}
    assert "lists no fields" in cli.draft_comments


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.avsc", '"string"', "of type string"),
        ("a.avsc", '{"type": "record", "name": "A", "fields": [{"name": "b", "type": "B"}]}', "usable Avro schema"),
        ("a.avsc", "{", "not a readable schema"),
        ("a.schema.json", '{"type": "array"}', "of type array"),
        ("a.schema.json", '{"properties": {"a": {"required": true}}}', "for a: Expected `array`"),
        ("a.yaml", "fields: {}", "neither a data contract"),
        ("a.yaml", "{kind: DataContract, apiVersion: v2.2.0}", "only version 3"),
        ("a.yaml", "{kind: DataContract, apiVersion: v3.0.0, schema: [{properties: 3}]}", "schema[0].properties"),
    ],
)
def test_an_invalid_schema_is_rejected_with_the_cause(cli, name, content, cause):
    assert cause in cli.get_suggest_error(cli.write(name, content))
