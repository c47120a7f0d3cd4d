import io
import random
from contextlib import suppress
from datetime import UTC, date, datetime, time
from decimal import Decimal
from uuid import UUID

import fastavro
import pytest

from streamdq.core.formats.base import Undecodable, Unwritable
from streamdq.core.timestamps import get_epoch_ns
from streamdq.formats.binary import encode_long
from tests.formats.support import (
    FUZZ_ROUNDS,
    apply_random_mutations,
    build_logical_type,
    build_record_schema,
    create_avro_format,
    decode_values,
    encode_avro_record,
    evaluate_values,
    parse_changes,
)

TIMESTAMP = datetime(2026, 1, 1, 0, 0, 0, 123000, UTC)
DECIMAL_TYPE = build_logical_type("bytes", "decimal", precision=6, scale=2)
TIMESTAMP_MILLIS_TYPE = build_logical_type("long", "timestamp-millis")
ALL_TYPES_SCHEMA = build_record_schema(
    flag="boolean",
    small="int",
    big="long",
    ratio="double",
    text="string",
    raw="bytes",
    colour={"type": "enum", "name": "Colour", "symbols": ["RED", "BLUE"]},
    pair={"type": "fixed", "name": "Pair", "size": 2},
    items={"type": "array", "items": build_record_schema("Item", price=["null", "double"], colour="Colour")},
    tags={"type": "map", "values": ["int", "long", "string"]},
    next=["null", "Event"],
)
LEAF_RECORD = {"flag": True, "small": -(2**31), "big": 2**63 - 1, "ratio": 0.1, "text": "é" * 70, "raw": b"\xff"}
LEAF_RECORD |= {"colour": "BLUE", "pair": b"ab", "items": [], "tags": {}, "next": None}
FULL_RECORD = LEAF_RECORD | {
    "text": "short",
    "items": [{"price": 1.5, "colour": "RED"}, {"price": None, "colour": "RED"}],
    "tags": {"a": 1, "b": "x"},
    "next": LEAF_RECORD,
}


def test_every_type_is_read():
    value = encode_avro_record(ALL_TYPES_SCHEMA, FULL_RECORD)
    assert decode_values(create_avro_format(ALL_TYPES_SCHEMA), [value]) == [FULL_RECORD]


@pytest.mark.parametrize(
    ("avro_type", "value"),
    [
        (TIMESTAMP_MILLIS_TYPE, TIMESTAMP),
        (build_logical_type("long", "timestamp-micros"), TIMESTAMP.replace(year=1969)),
        (build_logical_type("int", "date"), date(2026, 1, 1)),
        (build_logical_type("int", "time-millis"), time(1, 2, 3, 4000)),
        (build_logical_type("long", "time-micros"), time(1, 2, 3, 4)),
        (DECIMAL_TYPE, Decimal("-12.34")),
        (
            build_logical_type("fixed", "decimal", name="Wide", size=16, precision=38, scale=2),
            Decimal("1" * 36 + ".25"),
        ),
        (build_logical_type("string", "uuid"), str(UUID(int=7))),
        (build_logical_type("long", "unknown-type"), 5),
        ("float", 0.1),
    ],
)
def test_logical_types_are_read_and_written_as_fastavro_writes_them(avro_type, value):
    schema = build_record_schema(value=["null", avro_type])
    encoded = encode_avro_record(schema, {"value": value})
    assert decode_values(create_avro_format(schema), [encoded]) == [{"value": value}]
    assert create_avro_format(schema).rewrite(b"\0", parse_changes({"value": value})) == encoded


def test_nanosecond_and_local_timestamps_decode_to_utc_datetimes():
    schema = build_record_schema(
        a=build_logical_type("long", "timestamp-nanos"), b=build_logical_type("long", "local-timestamp-millis")
    )
    value = encode_long(1_767_225_600_123_000_000) + encode_long(1_767_225_600_123)
    assert decode_values(create_avro_format(schema), [value]) == [{"a": TIMESTAMP, "b": TIMESTAMP}]


@pytest.mark.parametrize("logical_type", ["timestamp-nanos", "local-timestamp-nanos"])
@pytest.mark.parametrize("epoch_ns", [1_767_225_600_123_456_789, -1, 2**63 - 1])
def test_a_nanosecond_timestamp_is_read_and_written_with_every_digit(logical_type, epoch_ns):
    record_format = create_avro_format(build_record_schema(at=build_logical_type("long", logical_type)))
    [document] = decode_values(record_format, [encode_long(epoch_ns)])
    assert get_epoch_ns(document["at"]) == epoch_ns
    for value in (document["at"], document["at"].isoformat()):
        assert record_format.rewrite(b"\0", parse_changes({"at": value})) == encode_long(epoch_ns)


@pytest.mark.parametrize(
    ("underlying_type", "logical_type", "attributes"),
    [
        ("bytes", "decimal", {"precision": 2, "scale": 3}),
        ("bytes", "decimal", {"precision": 2, "scale": -1}),
        ("bytes", "decimal", {"precision": 2, "scale": "1"}),
        ("bytes", "decimal", {"precision": 0}),
        ("bytes", "decimal", {"scale": 1}),
        ("fixed", "decimal", {"name": "Byte", "size": 1, "precision": 3}),
        ("fixed", "uuid", {"name": "Byte", "size": 1}),
        ("long", "decimal", {"precision": 9, "scale": 2}),
        ("long", "date", {}),
        ("long", "time-millis", {}),
        ("long", "local-time-micros", {}),
        ("int", "timestamp-millis", {}),
        ("int", ["date"], {}),
    ],
)
def test_an_invalid_logical_type_is_read_as_its_underlying_type(underlying_type, logical_type, attributes):
    encoded, value = {"bytes": (b"\2\7", b"\7"), "fixed": (b"\7", b"\7")}.get(underlying_type, (b"\x0e", 7))
    schema = build_record_schema(value=build_logical_type(underlying_type, logical_type, **attributes))
    assert decode_values(create_avro_format(schema), [encoded]) == [{"value": value}]


def test_fields_that_no_rule_reads_are_validated_and_omitted():
    decode = create_avro_format(ALL_TYPES_SCHEMA).decoder(parse_changes({"big": 0, "next.text": 0}))
    value = encode_avro_record(ALL_TYPES_SCHEMA, FULL_RECORD)
    assert decode(value) == {"big": FULL_RECORD["big"], "next": LEAF_RECORD}
    with pytest.raises(Undecodable, match="UTF-8"):
        decode(value.replace(b"short", b"\xff" * 5))


def test_the_largest_timestamp_and_a_nan_fail_their_own_rules():
    schema = build_record_schema(at=TIMESTAMP_MILLIS_TYPE, ratio="double")
    records = [{"at": 2**63 - 1, "ratio": 1}, {"at": 0, "ratio": float("nan")}, {"at": 0, "ratio": 1}]
    values = [encode_avro_record(schema, record) for record in records]
    rules = "fields: {at: {type: timestamp, unit: ns}, ratio: {type: number}}"
    record_messages = evaluate_values(create_avro_format(schema), rules, values)
    assert list(map(list, record_messages)) == [["at.type"], ["ratio.type"], []]
    assert "out of range for timestamp-millis" in record_messages[0]["at.type"]


def test_a_nullable_decimal_compares_as_a_number():
    schema = build_record_schema(cost=["null", DECIMAL_TYPE])
    values = [encode_avro_record(schema, {"cost": cost}) for cost in (Decimal("12.34"), Decimal("12.35"), None)]
    rules = "fields: {cost: {type: number, min: 12.34, max: 12.34}}"
    record_messages = evaluate_values(create_avro_format(schema), rules, values)
    assert list(map(list, record_messages)) == [[], ["cost.max"], []]


NULL_ARRAY_TYPE = {"type": "array", "items": "null"}


@pytest.mark.parametrize(
    ("avro_type", "value", "reason"),
    [
        ("int", b"\2\0", "1 bytes follow"),
        ("int", b"", "ends before"),
        ("double", b"\0" * 7, "ends before"),
        ("string", b"\x08ab", "ends before"),
        ("string", b"\2\xff", "UTF-8"),
        ("string", encode_long(-1), "length is negative"),
        ("bytes", encode_long(2**62), "past the value's end"),
        ("int", encode_long(2**31), "32 bits"),
        ("long", b"\xff" * 100_000, "64 bits"),
        ("boolean", b"\2", "boolean"),
        (["null", "int"], encode_long(-1) + b"\2", "union"),
        ({"type": "enum", "name": "E", "symbols": ["A"]}, encode_long(-1), "enum"),
        (NULL_ARRAY_TYPE, encode_long(2**62) + b"\0", "more values"),
        (
            {"type": "array", "items": NULL_ARRAY_TYPE},
            encode_long(900) + (encode_long(900) + b"\0") * 900 + b"\0",
            "more values",
        ),
        ({"type": "array", "items": "int"}, encode_long(-1) + encode_long(9) + b"\2\0", "block's size"),
        (["null", "Event"], b"\2" * 100_000 + b"\0", "nested more than 100"),
        ("Event", b"", "nested more than 100"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_malformed_bytes_fail_decode(avro_type, value, reason):
    [decode_error] = decode_values(create_avro_format(build_record_schema(value=avro_type)), [value])
    assert reason in decode_error


def test_zero_byte_value_expansion_is_limited():
    schema = build_record_schema("Level0")
    for level in range(1, 31):
        schema = build_record_schema(f"Level{level}", left=schema, right=f"Level{level - 1}")
    assert decode_values(create_avro_format(schema), [b""]) == ["it claims more values than its size allows"]


def test_blocks_with_sizes_are_read():
    value = encode_long(-2) + encode_long(2) + b"\2\4" + b"\2\6\0"
    schema = build_record_schema(v={"type": "array", "items": "int"})
    assert decode_values(create_avro_format(schema), [value]) == [{"v": [1, 2, 3]}]


def test_a_mutated_record_fails_decode_or_reads_as_fastavro_reads_it():
    rng = random.Random(FUZZ_ROUNDS)
    parsed_schema = fastavro.parse_schema(ALL_TYPES_SCHEMA)
    decode = create_avro_format(ALL_TYPES_SCHEMA).decoder(None)
    original = encode_avro_record(ALL_TYPES_SCHEMA, FULL_RECORD)
    decoded_count = 0
    for _ in range(FUZZ_ROUNDS):
        value = apply_random_mutations(rng, original)
        with suppress(Undecodable):
            document = decode(value)
            assert repr(document) == repr(fastavro.schemaless_reader(io.BytesIO(value), parsed_schema))
            decoded_count += 1
    assert decoded_count > 100


def test_rewrite_sets_nested_fields_elements_and_map_entries():
    fixes = {"big": 3.0, "next.text": "new", "items[].price": 2, "tags.a": "now text", "tags.c": 2**40}
    original = encode_avro_record(ALL_TYPES_SCHEMA, FULL_RECORD)
    rewritten = create_avro_format(ALL_TYPES_SCHEMA).rewrite(original, parse_changes(fixes))
    expected = FULL_RECORD | {
        "big": 3,
        "next": LEAF_RECORD | {"text": "new"},
        "items": [{"price": 2.0, "colour": "RED"}] * 2,
        "tags": {"a": "now text", "b": "x", "c": 2**40},
    }
    assert fastavro.schemaless_reader(io.BytesIO(rewritten), ALL_TYPES_SCHEMA) == expected


def test_rewrite_keeps_union_branches():
    schema = build_record_schema(kept=["int", "long"], changed=["int", "long"])
    assert create_avro_format(schema).rewrite(b"\2\2\2\2", parse_changes({"changed": 2})) == b"\2\2\2\4"


def test_rewrite_creates_a_null_parent_and_converts_json_values_to_logical_types():
    sale_schema = build_record_schema("Sale", cost=["null", DECIMAL_TYPE], at=["null", TIMESTAMP_MILLIS_TYPE])
    record_format = create_avro_format(build_record_schema(sale=["null", sale_schema]))
    changes = parse_changes({"sale.cost": 12.3, "sale.at": "2026-01-01T00:00:00.123Z"})
    rewritten = record_format.rewrite(b"\0", changes)
    assert decode_values(record_format, [rewritten]) == [{"sale": {"cost": Decimal("12.30"), "at": TIMESTAMP}}]


@pytest.mark.parametrize(
    ("avro_type", "old_value", "new_value"),
    [
        ("int", 1, 2**31),
        ("int", 1, True),
        ("int", 1, 1.5),
        ("int", 1, None),
        ("float", 1, 1e300),
        (["null", "long"], None, "secret"),
        (DECIMAL_TYPE, Decimal(1), 1.234),
        (DECIMAL_TYPE, Decimal(1), 10**4),
        (TIMESTAMP_MILLIS_TYPE, 1, "secret"),
        ({"type": "int", "logicalType": "time-millis"}, 1, "24:00:00"),
        ({"type": "enum", "name": "E", "symbols": ["A"]}, "A", "secret"),
    ],
)
def test_rewrite_rejects_an_incompatible_value_without_quoting_it(avro_type, old_value, new_value):
    schema = build_record_schema(value=avro_type)
    original = encode_avro_record(schema, {"value": old_value})
    with pytest.raises(Unwritable, match=r"cannot set value: this \w+ does not fit the schema's") as exc_info:
        create_avro_format(schema).rewrite(original, parse_changes({"value": new_value}))
    assert "secret" not in str(exc_info.value)


def test_rewrite_rejects_a_field_that_the_writer_schema_lacks():
    with pytest.raises(Unwritable, match=r"cannot set b: .*Event has no such field"):
        create_avro_format(build_record_schema(a="int")).rewrite(b"\2", parse_changes({"b": 1}))
