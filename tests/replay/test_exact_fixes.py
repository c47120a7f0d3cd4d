"""A fix writes its result to the digit or leaves the record open, and keeps the bytes of everything else."""

import json
from decimal import Decimal
from urllib.parse import parse_qsl, urlencode

import pytest
from google.protobuf import text_format
from google.protobuf.message_factory import GetMessageClass

import streamdq
from streamdq.core.batch import Batch
from streamdq.formats.binary import encode_long
from streamdq.replay.diff import RecordDiffer
from streamdq.replay.fixes import compile_fix
from tests.formats.support import (
    build_logical_type,
    build_record_schema,
    create_avro_format,
    encode_avro_record,
    open_format,
)
from tests.replay.fix_helpers import apply_fix, build_engine, create_protobuf_format, write_function

RULES = """
fields:
  price:               {type: number}
  amount:              {type: number}
  total:               {type: decimal, scale: 2, quoted: true}
  count:               {type: integer}
  ts_ns:               {type: timestamp, unit: ns}
  ts_ms:               {type: timestamp, unit: ms}
  ts_s:                {type: timestamp, unit: s}
  at:                  {type: timestamp}
  device.os:           {type: string}
  device.ip:           {type: string}
  codes[]:             {type: integer}
  items[].price:       {type: number}
  items[].parts[].fee: {type: number}
"""
EPOCH_NS = 1767225600123456789
DECIMAL_PROTO = """
syntax = "proto3"; package confluent.type; message Decimal { bytes value = 1; uint32 precision = 2; int32 scale = 3; }
"""
PROTO = """
import "google/protobuf/timestamp.proto";
import "google/protobuf/struct.proto";
import "google/protobuf/wrappers.proto";
import "decimal.proto";
message Item { string sku = 1; google.protobuf.Timestamp at = 2; float price = 3; }
message Event {
  enum State { NEW = 0; PAID = 1; }
  repeated Item items = 1; float price = 2; confluent.type.Decimal amount = 3; int64 count = 4;
  google.protobuf.Timestamp at = 5; google.protobuf.Timestamp ts_ms = 6; repeated int32 codes = 7;
  map<string, Item> stock = 8; google.protobuf.Struct extra = 9; State state = 10;
  oneof payer { string user = 11; string guest = 12; }
  google.protobuf.DoubleValue total = 13;
}
"""


@pytest.fixture
def run_fix(tmp_path):
    """A `fix` that mentions `record` is the body of a function."""

    def apply_to_value(fix, value, record_format=None):
        reference = write_function(tmp_path, fix) if "record" in fix else fix
        return apply_fix(reference, value, record_format=record_format, rules=RULES)[0]

    return apply_to_value


@pytest.fixture(scope="module")
def protobuf(tmp_path_factory):
    directory = tmp_path_factory.mktemp("protos")
    (directory / "decimal.proto").write_text(DECIMAL_PROTO)
    return create_protobuf_format(directory, PROTO)


def encode_message(record_format, text):
    message = text_format.Parse(text, GetMessageClass(record_format._descriptor)())
    return message.SerializeToString(deterministic=True)


@pytest.mark.parametrize(
    ("fix", "original", "expected"),
    [
        ("price = price / 100", '{"price":35}', '{"price":0.35}'),
        ("price = price / 100", '{"price":57}', '{"price":0.57}'),
        ("price = price + 0.2", '{"price":0.1}', '{"price":0.3}'),
        ("amount = amount", '{"amount":"12345678901234567.89"}', '{"amount":12345678901234567.89}'),
        ("amount = abs(amount)", '{"amount":-0.10000000000000000001}', '{"amount":0.10000000000000000001}'),
        ("amount = amount * 1", '{"amount":1.50E+1}', '{"amount":1.50E+1}'),
        ("amount = 0.1", '{"amount":0.10000000000000000001}', '{"amount":0.1}'),
        ("total = total * 2", '{"total":"12.50"}', '{"total":"25.00"}'),
        ("total = total * 2", '{"total":12.25}', '{"total":24.5}'),
        ("ts_ns = ts_ns + interval '1 hour'", '{"ts_ns":1767225600123456789}', '{"ts_ns":1767229200123456789}'),
        ("ts_s = ts_s + interval '1 hour'", '{"ts_s":1767225600.75}', '{"ts_s":1767229200.75}'),
        ("ts_s = ts_s + interval '1 hour'", '{"ts_s":1767225600.123456789}', '{"ts_s":1767229200.123456789}'),
        ("at = ts_ns", '{"at":null,"ts_ns":1000000001}', '{"at":"1970-01-01T00:00:01.000000001Z","ts_ns":1000000001}'),
        ("at = at + interval '1 day'", '{"at":"2026-01-01"}', '{"at":"2026-01-02"}'),
        (
            "items[].price = items[].price / 100",
            '{"items": [{"price": 35}, {}, null, {"price": 57, "n": 1.0}]}',
            '{"items": [{"price": 0.35}, {}, null, {"price": 0.57, "n": 1.0}]}',
        ),
        (
            "items[].parts[].fee = items[].price + price",
            '{"price":1,"items":[{"price":1},{"price":2,"parts":[{"fee":0},{}]}]}',
            '{"price":1,"items":[{"price":1},{"price":2,"parts":[{"fee":3},{"fee":3}]}]}',
        ),
        ("codes[] = abs(codes[])", '{"codes":[ -1 , 2.0 ]}', '{"codes":[ 1 , 2.0 ]}'),
        ("device.os = 'a', device.ip = 'b'", "{ }", '{"device":{"os":"a","ip":"b"} }'),
        ("device.os = upper(device.os)", '{"device.os":"a","device":{}}', '{"device.os":"A","device":{}}'),
        ("count = 3", ' {"\\u0061":1, "a":2,\n"\\u0063ount" : 1}\n', ' {"\\u0061":1, "a":2,\n"\\u0063ount" : 3}\n'),
        ("count = 3", '{"a":{"count":1}}', '{"a":{"count":1},"count":3}'),
        ("count = 3", '{"a":"count","count":1}', '{"a":"count","count":3}'),
        ("record[','] = 2", '{"a":"b",",":1}', '{"a":"b",",":2}'),
        ("count = 3", '{"count":1,"a":0,"count":2}', '{"a":0,"count":3}'),
        (
            "record['a'] = abs(record['b'])",
            '{"a":0,"b":-1234567890.12345678901234567890123}',
            '{"a":1234567890.12345678901234567890123,"b":-1234567890.12345678901234567890123}',
        ),
        ("record['a'] = record['a'] * 0.5 * 4.0", '{"a":0.10000000000000000001}', '{"a":0.2000000000000000000200}'),
        ("del record['a'][0]", '{"a":[1, 1.50, 1.50, "\\u00e9"]}', '{"a":[1.50, 1.50, "\\u00e9"]}'),
        ("record['a'].insert(0, 7)", '{"a":[1.50, 2.50]}', '{"a":[7, 1.50, 2.50]}'),
        ("record['a'].clear(); record['b'].append(1)", '{"a":[1],"b":[ ]}', '{"a":[],"b":[1 ]}'),
    ],
)
def test_json_values_are_written_exactly(run_fix, fix, original, expected):
    assert run_fix(fix, original.encode()) == expected.encode()


@pytest.mark.parametrize(
    ("fix", "original", "expected_reason"),
    [
        ("price = price / 3", {"price": 1}, "cannot set price: the result has no finite decimal form; use round()"),
        ("count = price", {"price": 1.5}, "cannot set count: the result has a fraction"),
        ("total = total / 8", {"total": 1}, "more digits than a decimal of scale 2"),
        ("ts_s = ts_ms", {"ts_s": 1, "ts_ms": 1500}, "finer than the field's unit, s"),
        ("items[].price = 1 / items[].price", {"items": [{"price": 2}, {"price": 0}]}, "cannot be evaluated"),
        ("items[].price = items[].price", {"items": [{"price": 2}, {"price": "x"}]}, "items[].price is not a number"),
        ("items[].price = 1", {"items": {"price": 2}}, "cannot set items[].price: items is not a list"),
        ("record['items'][0]['price'] = 1j", {"items": [{}]}, "cannot set items[].price: JSON cannot hold"),
    ],
)
def test_an_inexact_json_result_leaves_the_record_open(run_fix, fix, original, expected_reason):
    assert expected_reason in run_fix(fix, json.dumps(original).encode())


def test_a_record_that_only_the_rules_can_decode_is_not_released_without_its_fix(run_fix):
    assert "needs the whole record" in run_fix("count = 2", b'{"count":1,"other":1e999}')


AVRO_DECIMAL = build_logical_type("bytes", "decimal", precision=38, scale=18)
AVRO_NANOS = build_logical_type("long", "timestamp-nanos")


@pytest.mark.parametrize(
    ("fix", "types", "original", "expected"),
    [
        *(
            (fix, {"amount": AVRO_DECIMAL}, Decimal(f"-{digits}"), Decimal(digits))
            for fix in ("amount = abs(amount)", "record['amount'] = abs(record['amount'])")
            for digits in ("1.123456789012345678", "12345678901234567890.123456789012345678")
        ),
        ("price = price / 100", {"price": "float"}, 35, 0.35),
        ("price = price / 100", {"price": ["long", "double"]}, 35, 0.35),
        ("price = price + 0.000000001", {"price": ["float", "double"]}, 1, ("double", 1.000000001)),
        ("at = at + interval '1 hour'", {"at": AVRO_NANOS}, EPOCH_NS, EPOCH_NS + 3600 * 10**9),
        ("record['at'] += timedelta(hours=1)", {"at": AVRO_NANOS}, EPOCH_NS, EPOCH_NS + 3600 * 10**9),
        ("at = at + interval '1 day'", {"at": build_logical_type("int", "date")}, 1, 2),
        ("at = at + interval '1 day'", {"at": "string"}, "2026-01-01T00:00:00Z", "2026-01-02T00:00:00Z"),
        ("ts_ms = 1500", {"ts_ms": ["null", "long"]}, None, 1500),
        ("ts_ms = 1500", {"ts_ms": ["null", AVRO_NANOS]}, None, 1500 * 10**6),
        ("del record['tags']['a']", {"tags": {"type": "map", "values": "int"}}, {"a": 1, "b": 2}, {"b": 2}),
        (
            "record['payer'] = {'guest': 'g'}",
            {"payer": [build_record_schema("User", user="string"), build_record_schema("Guest", guest="string")]},
            {"user": "u"},
            {"guest": "g"},
        ),
    ],
)
def test_avro_values_are_written_exactly(run_fix, fix, types, original, expected):
    schema = build_record_schema(**types)
    value, expected_value = (encode_avro_record(schema, dict.fromkeys(types, item)) for item in (original, expected))
    assert run_fix(fix, value, create_avro_format(schema)) == expected_value


@pytest.mark.parametrize(
    ("fix", "types", "original", "expected_reason"),
    [
        ("amount = amount / 10", {"amount": AVRO_DECIMAL}, Decimal("1e-18"), "more digits than the scale, 18"),
        ("amount = amount * 100", {"amount": AVRO_DECIMAL}, Decimal("1e19"), "more digits than the precision, 38"),
        ("price = price / 2", {"price": "long"}, 1, "it has a fraction"),
        ("price = price + 16777216", {"price": "float"}, 1, "a 32-bit float would round it"),
        ("price = price + 9007199254740992", {"price": "double"}, 1, "a 64-bit float would round it"),
        ("record['price'] = 0.123456789", {"price": ["null", "float"]}, None, "a 32-bit float would round it"),
        (
            "at = '2026-01-01T00:00:00.0001Z'",
            {"at": build_logical_type("long", "timestamp-millis")},
            0,
            "finer than the type's unit",
        ),
    ],
)
def test_an_inexact_avro_result_leaves_the_record_open(run_fix, fix, types, original, expected_reason):
    schema = build_record_schema(**types)
    value = encode_avro_record(schema, dict.fromkeys(types, original))
    assert expected_reason in run_fix(fix, value, create_avro_format(schema))


def test_changing_one_avro_list_element_changes_one_byte(run_fix):
    item_schema = build_record_schema("Item", sku="string", at=AVRO_NANOS, count=["int", "long"])
    record_format = create_avro_format(build_record_schema(items={"type": "array", "items": item_schema}))
    first_item, second_item = (b"\2" + sku + encode_long(EPOCH_NS) + b"\2\6" for sku in (b"a", b"b"))
    # There are two blocks, and the second states its size.
    value = b"\2" + first_item + b"\1" + encode_long(len(second_item)) + second_item + b"\0"
    assert run_fix("record['items'][0]['sku'] = 'A'", value, record_format) == value.replace(b"\2a", b"\2A")


def test_changing_one_protobuf_list_element_changes_one_byte(run_fix, protobuf):
    def encode_item(sku, unknown_field):
        item = encode_message(protobuf, f"items {{ sku: '{sku}' at {{ seconds: 1767225600 nanos: 123456789 }} }}")[2:]
        return b"\x0a%c" % len(unknown_field + item) + unknown_field + item

    unknown_group = b"\x7b\x08\x01\x7c"
    first_item, second_item = encode_item("a", b"\x78\x01"), encode_item("b", unknown_group)
    value = first_item + b"\x20\x07" + second_item
    assert run_fix("record['items'][0]['sku'] = 'A'", value, protobuf) == value.replace(b"\1a", b"\1A")
    assert run_fix("del record['items'][0]", value, protobuf) == second_item + b"\x20\x07"


@pytest.mark.parametrize(
    ("fix", "original", "expected"),
    [
        ("items[].price = items[].price / 100", "items { price: 35 } items {}", "items { price: 0.35 } items {}"),
        ("count = count + 1", "count: 9007199254740992", "count: 9007199254740993"),
        ("at = at + interval '1 hour'", "at { nanos: 123456789 }", "at { seconds: 3600 nanos: 123456789 }"),
        ("ts_ms = 1500", "", "ts_ms { seconds: 1 nanos: 500000000 }"),
        ("total = 0.35", "", "total { value: 0.35 }"),
        ("amount = -amount", r"amount { value: '\x9c' scale: 2 }", "amount { value: 'd' scale: 2 }"),
        (
            "amount = amount + 0.01",
            "amount { value: 'c' scale: 2 precision: 2 }",
            "amount { value: 'd' scale: 2 precision: 3 }",
        ),
        ("codes[] = abs(codes[])", "codes: [-1, 2]", "codes: [1, 2]"),
        ("record['codes'] += [3, 0]", "count: 1 state: PAID", "count: 1 codes: [3, 0] state: PAID"),
        ("record['items'].append({'sku': 'a'})", "", "items { sku: 'a' }"),
        (
            "record['stock']['a']['sku'] = 'x'",
            "stock { key: 'a' value { price: 1 } }",
            "stock { key: 'a' value { sku: 'x' price: 1 } }",
        ),
        ("record['stock'] = {'b': {}}", "stock { key: 'a' value {} }", "stock { key: 'b' value {} }"),
        (
            "record['extra']['a'][0] = None",
            "extra { fields { key: 'a' value { list_value { values { number_value: 1 } } } } }",
            "extra { fields { key: 'a' value { list_value { values { null_value: NULL_VALUE } } } } }",
        ),
        (
            "record['extra']['a'] = True",
            "extra {}",
            "extra { fields { key: 'a' value { bool_value: true } } }",
        ),
        ("record['state'] = 1", "", "state: PAID"),
        ("record.update(user=None, guest='g')", "user: 'u'", "guest: 'g'"),
    ],
)
def test_protobuf_values_are_written_exactly(run_fix, protobuf, fix, original, expected):
    assert run_fix(fix, encode_message(protobuf, original), protobuf) == encode_message(protobuf, expected)


def test_a_protobuf_list_keeps_its_packing(run_fix, protobuf):
    assert run_fix("codes[] = codes[] + 1", b"\x38\1\x3a\2\2\3", protobuf) == b"\x38\2\x3a\2\3\4"


@pytest.mark.parametrize(
    ("fix", "expected_reason"),
    [
        ("price = 16777217", "a 32-bit float would round it"),
        ("record['count'] = 1.5", "it has a fraction"),
        ("record['extra'] = {'id': 2**53 + 1}", "cannot set extra.id: it would be read back as another value"),
        ("record['user'] = None", "the format would also change guest"),
    ],
)
def test_an_inexact_protobuf_result_leaves_the_record_open(run_fix, protobuf, fix, expected_reason):
    value = encode_message(protobuf, "guest: 'overridden'") + encode_message(protobuf, "user: 'u'")
    assert expected_reason in run_fix(fix, value, protobuf)


def test_proto2_groups_required_fields_and_unknown_enum_numbers_are_not_lost(run_fix, tmp_path):
    definitions = """
    enum Size { S = 1; M = 2; }
    message Event {
      required int32 count = 1; repeated Size sizes = 2; optional group Device = 3 { optional string os = 1; }
    }
    """
    record_format = create_protobuf_format(tmp_path, definitions, "proto2")
    value = b"\x08\1" + b"\x10\1\x10\x09" + b"\x1b\x78\1\x0a\1a\x1c"
    assert run_fix("device.os = 'b'", value, record_format) == value.replace(b"a", b"b")
    assert "requires is missing" in run_fix("count = NULL", value, record_format)
    assert "a number that Size lacks" in run_fix("record['sizes'][0] = 'M'", value, record_format)


def test_registry_framed_json_is_fixed_exactly(run_fix, registry):
    frame = b"\0" + registry.register_schema("orders", '{"type": "object"}', "JSON")["id"].to_bytes(4)
    record_format = open_format({"type": "json", "framing": "registry"}, registry)
    value = frame + b'{"amount": -0.10000000000000000001, "a": [1.50, 2]}'
    assert run_fix("amount = abs(amount)", value, record_format) == value.replace(b"-", b"")
    assert run_fix("record['a'].pop(); del record['amount']", value, record_format) == frame + b'{"a": [1.50]}'


class QueryFormat(streamdq.Format):
    """A plug-in that implements only the documented methods."""

    all_text = True

    def decoder(self, paths):
        return lambda value: dict(parse_qsl(value.decode()))

    def _with_value(self, record, path, value):
        return urlencode(self.decoder(None)(record) | {path.text: value}).encode()


class LossyFormat(QueryFormat):
    def rewrite(self, original, changes, headers=None):
        return super().rewrite(original, changes, headers).replace(b"25", b"3")


@pytest.mark.parametrize("fix", ["price = price / 4", "record['price'] = int(record['price']) / 4"])
def test_a_plug_in_format_is_written_through_its_methods_and_verified(run_fix, fix):
    assert run_fix(fix, b"price=1&count=2", QueryFormat()) == b"price=0.25&count=2"
    assert run_fix(fix, b"price=1", LossyFormat()) == "cannot set price: it would be read back as another value"
    assert run_fix(fix, b"price=2&count=25", LossyFormat()) == "the format would also change count"


def test_a_reason_names_no_undeclared_field_if_the_rules_have_a_sensitive_one(tmp_path):
    fix = write_function(tmp_path, "record[record['device']['ip']] = 1j")
    assert apply_fix(fix, b'{"device": {"ip": "203.0.113.9"}}') == [
        "cannot set an undeclared field: JSON cannot hold this complex"
    ]


def test_the_preview_shows_each_changed_element_to_the_digit():
    engine = build_engine(rules=RULES)
    fix = compile_fix("items[].price = abs(items[].price), at = ts_ns", engine)
    batch = Batch([b'{"items": [{"price": 1}, {"price": -0.10000000000000000001}], "ts_ns": 1}'])
    changes = RecordDiffer(engine, [fix]).compute_changes(batch, fix.apply_to_batch(batch)[0], 0)
    assert [(change.field, change.before, change.after) for change in changes] == [
        ("items[1].price", "-0.10000000000000000001", "0.10000000000000000001"),
        ("at", "(missing)", '"1970-01-01T00:00:00.000000001Z"'),
    ]


@pytest.mark.parametrize(
    ("fix", "value", "expected"),
    [
        ("total = round(total, 2)", b'{"total":0.35000000000000003}', b'{"total":0.35}'),
        ("total = round(total, 2)", b'{"total":"1.495"}', b'{"total":"1.50"}'),
        ("items[].price = total", b'{"total":1.005,"items":[{}]}', b'{"total":1.005,"items":[{"price":1.005}]}'),
        ("items[].price = total", b'{"total":true,"items":[{},{}]}', "total is not a decimal"),
        ("ts_ms = ts_ms / 1000", b'{"ts_ms":1767225600123000}', b'{"ts_ms":1767225600123}'),
        ("ts_s = floor(ts_s / 1000)", b'{"ts_s":1767225600123}', b'{"ts_s":1767225600}'),
        ("ts_s = ts_s", b'{"ts_s":1767225600123}', "the formula for ts_s cannot be evaluated"),
    ],
)
def test_sql_reads_numbers_that_are_out_of_their_types_range(run_fix, fix, value, expected):
    assert run_fix(fix, value) == expected


def test_sql_writes_text_to_a_schemas_timestamp(run_fix):
    record_format = create_avro_format(build_record_schema(at=build_logical_type("long", "timestamp-millis")))
    assert run_fix("at = '2026-01-01 00:00:01'", encode_long(0), record_format) == encode_long(1767225601000)
    assert run_fix("at = 'soon'", encode_long(0), record_format).endswith("not an ISO 8601 timestamp")
