"""Validation of plain JSON for a gate whose records are Avro or Protobuf."""

import base64

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from streamdq.core.engine import Engine
from streamdq.core.errors import Unavailable
from streamdq.formats.json.codec import JsonFormat
from streamdq.gate.validation import json_input
from tests.core.helpers import build_batch, build_engine
from tests.formats.support import build_logical_type, build_record_schema, create_avro_format, open_format
from tests.services.registry import run_registry

RULES = "fields: {count: {type: integer, min: 1}}"
AVRO_SCHEMA = build_record_schema(
    count="int",
    state=["null", {"type": "enum", "name": "State", "symbols": ["NEW"]}],
    lines=["null", {"type": "array", "items": build_record_schema("Line", weight="float")}],
    notes=["null", {"type": "map", "values": "string"}],
    total=["null", build_logical_type("bytes", "decimal", precision=20, scale=2)],
    at=["null", build_logical_type("long", "timestamp-millis")],
    digest=["null", {"type": "fixed", "name": "Digest", "size": 2}],
)
AVRO_SCHEMA["fields"].append({"name": "currency", "type": "string", "default": "USD"})
PROTO = """
syntax = "proto3";
import "google/protobuf/any.proto";
import "google/protobuf/struct.proto";
import "google/protobuf/timestamp.proto";
message Line { float weight = 1; }
message Order {
  enum State { NEW = 0; }
  int32 count = 1;
  State state = 2;
  repeated Line lines = 3;
  map<int32, Line> lines_by_id = 4;
  google.protobuf.Timestamp at = 5;
  Order parent = 8;
  google.protobuf.Struct extra = 9;
  google.protobuf.Any details = 10;
  oneof payer { string user = 6; Line guest = 7; }
}
"""


@pytest.fixture(scope="module")
def protobuf_format(tmp_path_factory):
    directory = tmp_path_factory.mktemp("protos")
    (directory / "order.proto").write_text(PROTO)
    return open_format({"type": "protobuf", "schema": "order.proto", "message": "Order"}, base_directory=directory)


@pytest.fixture
def registry():
    with run_registry() as registry:
        yield registry


def create_validator(gate_format, rules=RULES):
    """Return a function from records to verdicts."""
    rule_set = build_engine(rules).rules
    record_format = json_input.TranscodingJsonFormat(gate_format, "orders", rule_set)
    engine = Engine(rule_set, record_format)

    def validate_records(*records):
        record_format.begin_batch()
        verdicts = engine.evaluate_batch(build_batch(records))
        record_format.adjust_verdicts(verdicts)
        return verdicts.to_list()

    return validate_records


def get_messages(verdict):
    return {violation["rule"]: violation["message"] for violation in verdict.violations}


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"count": 2**31}, "count does not fit the schema's int"),
        ({"currency": None}, "currency does not fit the schema's string"),
        ({"state": "OLD"}, "state does not fit the schema's null or State"),
        ({"lines": [{}]}, "lines[].weight is missing, and the schema requires it"),
        ({"lines": [{"weight": 1e39}]}, "lines[].weight does not fit the schema's float"),
        ({"notes": {"secret": 1}}, "notes.* does not fit the schema's string"),
        ({"total": 0.001}, "total does not fit the schema's null or decimal"),
        ({"at": "noon"}, "at does not fit the schema's null or timestamp-millis"),
        ({"digest": "abc"}, "digest does not fit the schema's null or Digest"),
        ({"curency": "EUR"}, "the record has a member 'curency' that the schema lacks; did you mean 'currency'?"),
    ],
)
def test_a_record_that_the_avro_schema_refuses_fails_decode(members, message):
    valid, invalid, tombstone = create_validator(create_avro_format(AVRO_SCHEMA))(
        {"count": 1}, {"count": 1} | members, None
    )
    assert (valid.valid, invalid.valid, tombstone.valid, get_messages(invalid)) == (
        True,
        False,
        True,
        {"decode": message},
    )


def test_rules_read_the_defaults_and_logical_types_of_the_avro_schema():
    rules = """
    fields:
      currency: {required: true, one_of: [USD]}
      at: {type: timestamp, min: '2026-01-01'}
      total: {type: decimal, scale: 2}
      lines[].weight: {max: 0.12345679}
    checks: {exact: {sql: total = 123456789012345678.91}}
    """
    record = b'{"count": 1, "at": 1767225600000, "total": 123456789012345678.91, "lines": [{"weight": 0.123456791}]}'
    text_record = {"count": 1, "at": "2026-01-01T00:00:00Z", "total": "123456789012345678.91", "digest": "\u00ff\u0000"}
    verdicts = create_validator(create_avro_format(AVRO_SCHEMA), rules)(record, text_record)
    assert [(verdict.violations, verdict.unchecked) for verdict in verdicts] == [([], [])] * 2


def test_json_has_the_field_names_of_the_schema_and_rules_may_use_an_alias():
    schema = build_record_schema(quantity="int")
    schema["fields"][0]["aliases"] = ["count"]
    [verdict] = create_validator(create_avro_format(schema))({"quantity": 0})
    assert list(get_messages(verdict)) == ["count.min"]


def test_a_refused_record_also_lists_its_other_violations():
    verdicts = create_validator(create_avro_format(AVRO_SCHEMA))({"count": 0, "state": 1}, b"{")
    assert [list(get_messages(verdict)) for verdict in verdicts] == [["decode", "count.min"], ["decode"]]


def test_an_unknown_member_is_not_named_if_any_field_is_sensitive():
    validate_records = create_validator(create_avro_format(AVRO_SCHEMA), "fields: {notes: {sensitive: true}}")
    [verdict] = validate_records({"count": 1, "bob": 1})
    assert get_messages(verdict) == {"decode": "the record has a member that the schema lacks"}


@pytest.mark.parametrize("depth", [90, 490])
def test_unions_of_recursive_records_are_refused_in_bounded_time(depth):
    second_schema = build_record_schema("B", next=["null", "A", "B"])
    validate_records = create_validator(create_avro_format(build_record_schema("A", next=["null", "A", second_schema])))
    [verdict] = validate_records(b'{"next":' * depth + b"1" + b"}" * depth)
    assert list(get_messages(verdict)) == ["decode"]


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"count": 2**31}, "count does not fit the schema's Order.count"),
        ({"state": "OLD"}, "state does not fit the schema's Order.state"),
        ({"state": True}, "state does not fit the schema's Order.state"),
        ({"details": {"@type": {}}}, "details does not fit the schema's Order.details"),
        ({"lines": {}}, "lines does not fit the schema's Order.lines"),
        ({"lines": [None]}, "lines does not fit the schema's Order.lines"),
        ({"lines": [{"weight": "heavy"}]}, "lines[].weight does not fit the schema's Line.weight"),
        ({"lines_by_id": {"secret": {}}}, "lines_by_id does not fit the schema's Order.lines_by_id"),
        ({"lines_by_id": {"7": {"weight": []}}}, "lines_by_id.*.weight does not fit the schema's Line.weight"),
        ({"at": "noon"}, "at does not fit the schema's Order.at"),
        ({"guest": {}, "user": "u"}, "user is in the same oneof as 'guest'"),
        ({"stat": 1}, "the record has a member 'stat' that the schema lacks; did you mean 'state'?"),
    ],
)
def test_a_record_that_the_protobuf_schema_refuses_fails_decode(protobuf_format, members, message):
    valid_record = {"count": 1, "linesById": {"7": {"weight": 0.1}}, "at": "2026-01-01T00:00:00Z", "guest": None}
    valid, invalid = create_validator(protobuf_format)(valid_record, {"count": 1} | members)
    assert (valid.valid, invalid.valid, get_messages(invalid)) == (True, False, {"decode": message})


def test_rules_read_the_zero_value_of_an_omitted_protobuf_field(protobuf_format):
    verdicts = create_validator(protobuf_format)({}, b'{"count": 1.5000000000000000001}')
    assert get_messages(verdicts[0]) == {"count.min": "count is 0, below the minimum of 1"}
    assert "decode" in get_messages(verdicts[1])


@pytest.mark.parametrize("depth", [101, 199, 490])
def test_a_deeply_nested_message_fails_decode(protobuf_format, depth):
    validate_records = create_validator(protobuf_format)
    verdicts = validate_records(*(b'{"%s":' % name * depth + b"{}" + b"}" * depth for name in (b"parent", b"extra")))
    assert [get_messages(verdict).keys() >= {"decode"} for verdict in verdicts] == [True, True]


def test_the_latest_schema_of_the_source_subject_applies(registry, monkeypatch):
    monkeypatch.setattr(json_input, "_SCHEMA_TTL_SECONDS", 0)
    validate_records = create_validator(open_format("avro", registry))
    [verdict] = validate_records({"count": 2**31})
    assert (verdict.valid, verdict.unchecked) == (True, ["decode"])
    for count_type, is_valid in (("int", False), ("long", True)):
        registry.register_schema("orders-value", build_record_schema(count=count_type))
        [verdict] = validate_records({"count": 2**31})
        assert (verdict.valid, verdict.unchecked) == (is_valid, [])
    registry.status = 503
    with pytest.raises(Unavailable, match="registry"):
        validate_records({"count": 1})


def test_any_top_level_message_of_a_registered_protobuf_schema_may_fit(registry):
    file = FileDescriptorProto(syntax="proto3", dependency=["confluent/type/decimal.proto"])
    file.message_type.add(name="Line").field.add(name="sku", number=1, type="TYPE_STRING")
    order = file.message_type.add(name="Order")
    order.field.add(name="count", number=1, type="TYPE_INT32")
    order.field.add(name="total", number=2, type="TYPE_MESSAGE", type_name=".confluent.type.Decimal")
    registry.register_schema("orders-value", base64.b64encode(file.SerializeToString()).decode(), "PROTOBUF")
    validate_records = create_validator(open_format("protobuf", registry), "fields: {total: {type: decimal, max: 0.3}}")
    verdicts = validate_records({"count": 1, "total": 0.3}, {"total": "0.31"}, {"count": 2**31})
    assert [list(get_messages(verdict)) for verdict in verdicts] == [[], ["total.max"], ["decode"]]
    assert get_messages(verdicts[2])["decode"] == "count does not fit the schema's Order.count"


def test_a_format_without_a_json_encoder_leaves_decode_unchecked():
    verdicts = create_validator(JsonFormat())({"count": 1}, b"{", None)
    assert [verdict.unchecked for verdict in verdicts] == [["decode"], [], []]


def test_transforms_and_masks_are_applied_to_the_encoded_record():
    rules = """
    transform: [count = abs(count), 'currency = lower(currency)', "state = coalesce(state, nullif(currency, 'usd'))"]
    fields:
      count:    {type: integer, min: 1}
      currency: {one_of: [usd, eur], mask: hash}
      state:    {type: string}
    """
    validate_records = create_validator(create_avro_format(AVRO_SCHEMA), rules)
    verdicts = validate_records({"count": -1, "size": 1}, {"count": -1}, {"count": 1, "currency": "EUR"})
    assert [[violation["rule"] for violation in verdict.violations] for verdict in verdicts] == [
        ["decode"],
        [],
        ["transform"],  # the enum has no symbol "eur"
    ]
