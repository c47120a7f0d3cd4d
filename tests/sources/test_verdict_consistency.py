"""A record fails the same rules alone, in any batch, and in every format that can hold it.

`VERDICT_SEED` selects other records.
"""

import csv
import io
import json
import math
import os
import random
from datetime import date, datetime, time
from decimal import Decimal
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple
from uuid import UUID

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from confluent_kafka.schema_registry.confluent.type import decimal_pb2
from google.protobuf import descriptor_pb2, json_format, timestamp_pb2
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass
from ruamel.yaml import YAML

from streamdq.core.batch import Batch
from streamdq.core.engine import Engine
from streamdq.core.timestamps import create_datetime, encode_datetime, get_epoch_ns
from streamdq.formats.json.codec import JsonFormat
from streamdq.formats.protobuf.codec import ProtobufFormat
from tests.core.helpers import build_engine, extract_messages
from tests.formats.support import build_logical_type, build_record_schema, create_avro_format, encode_avro_record
from tests.sources.support import encode_avro_file, get_source_failed_rules

SEED = int(os.environ.get("VERDICT_SEED", 0))
RECORD_COUNT = 60
NOW_NS = 1_767_225_600 * 10**9  # 2026-01-01

RULES_TEXT = r"""
fields:
  text:         {required: true, min_length: 1, max_length: 3, pattern: '^[a-zé]+$', one_of: [ab, é, '12']}
  address:      {format: ipv4, in_file: addresses.txt}
  uuid:         {format: uuid}
  state:        {one_of: [PAID]}
  flag:         {type: boolean, one_of: [true]}
  count:        {type: integer, min: 0, max: 9007199254740992, one_of: [0, 3, 1999, 9007199254740992]}
  cents:        {type: integer, min: 1}
  ratio:        {type: number, min: 0.1, max: 19.99}
  single:       {type: number, max: 0.1}
  whole:        {type: integer, max: 2}
  net:          {type: decimal, min: 0.1, max: 12345678901234567}
  tax:          {type: decimal, scale: 2, one_of: [0.2, 19.99]}
  total:        {type: decimal}
  rate:         {type: decimal, scale: 2, max: 3}
  amount:       {type: number, max: 0.3}
  at:           {type: timestamp, min: '2026-01-01T00:00:00.000000002Z', max_delay: 1h, max_future: 1m}
  valid_to:     {type: timestamp, min: 1970-01-01, max: 9999-12-31}
  at_ms:        {type: timestamp, unit: ms, min: 2026-01-01}
  day:          {type: timestamp, max: 2026-01-01}
  day_text:     {format: date, pattern: '^2026'}
  opens:        {type: string, pattern: '^09'}
  device:       {type: object, required: true}
  device.ip:    {type: string, format: ipv4}
  labels.tier:  {type: string, one_of: [gold]}
  tags:         {type: list, min_length: 1}
  tags[]:       {max_length: 2}
  items:        {type: list, max_length: 2}
  items[].size: {type: integer, required: true, min: 1}
  items[].cost: {type: decimal, min: 0.1}
checks:
  paid_has_count: {field: count, required: true, when: state = 'PAID' or flag}
  unique_time:    {fields: [at], unique_within: 3650d}
  unique_amounts: {fields: [net, count], unique_within: 3650d}
  structure:      {json_schema: record.schema.json}
  division:       {sql: cents / 100 = ratio}
  quotient:       {sql: 'div(count, cents) < 2 and mod(cents, 2) = 1'}
  product:        {sql: count * count * count > 0}
  rounding:       {sql: round(ratio) = floor(ratio) or sqrt(ratio) > single}
  exact_sum:      {sql: net + tax = total}
  exact_product:  {sql: net * 3 <= total}
  mixed_numbers:  {sql: 'coalesce(tax, 0) >= ratio'}
  time_order:     {sql: at <= valid_to}
  time_literal:   {sql: at > '2026-01-01T00:00:00.000000001Z'}
  epoch_number:   {sql: at_ms >= 1767225600000}
  time_interval:  {sql: day + interval '1 day' > at}
  time_part:      {sql: extract(year from valid_to) = 2026}
  text_functions: {sql: "upper(text) || state like 'AB%' or length(text) > 3"}
  text_cast:      {sql: cast(text as integer) = 12}
  conditional:    {sql: "case when flag then state = 'NEW' else address is null end"}
  each_item:      {sql: 'items[].size * items[].cost < net'}
  list_length:    {sql: array_length(items) >= array_length(tags)}
"""
RULES = YAML(typ="safe").load(RULES_TEXT)
for settings in (*RULES["fields"].values(), *RULES["checks"].values()):
    settings["on_fail"] = "warn"  # otherwise every record is rejected, and so none claims an id
# JSON Schema gets a JSON number as a float, so only a bound that rounding cannot cross is the same in every format.
JSON_SCHEMA = {"properties": {"net": {"maximum": 19.99}, "at": {"pattern": "[^1]Z$"}, "tags": {"uniqueItems": True}}}
UNIQUENESS_RULES = {"unique_time", "unique_amounts"}
KAFKA_TIME_RULES = {"at.max_delay", "at.max_future"}


class Scalar(NamedTuple):
    """A type in each typed format, and the values to choose from."""

    arrow: pa.DataType
    avro: Any
    protobuf: str
    values: list[Any]


def build_text_type(*values):
    return Scalar(pa.string(), "string", "string", list(values))


def build_time_type(unit, *offsets_ns):
    avro_type = build_logical_type("long", {"ns": "timestamp-nanos", "us": "timestamp-micros"}[unit])
    values = [create_datetime(NOW_NS + offset_ns) for offset_ns in offsets_ns]
    return Scalar(pa.timestamp(unit, "+05:30"), avro_type, ".google.protobuf.Timestamp", values)


LONG = Scalar(pa.int64(), "long", "int64", [0, 3, -1, 1999, 1999, 2**53, 2**53 + 1, 2**63 - 1])
DOUBLE = Scalar(pa.float64(), "double", "double", [0.1, 19.99, 19.99, 0.1 + 0.2, 3.0, -0.0, 2.5, 1e300, 5e-324])
DECIMAL = Scalar(
    pa.decimal128(30, 3),
    build_logical_type("bytes", "decimal", precision=30, scale=3),
    ".confluent.type.Decimal",
    list(map(Decimal, ["0.100", "0.200", "0.300", "0.301", "19.990", "-1.000", "12345678901234567.891"])),
)
DATE = Scalar(pa.date32(), build_logical_type("int", "date"), "string", [date.min, date(2026, 1, 1), date.max])
ADDRESS = build_text_type("10.0.0.1", "10.0.0.2", "10.0.0.256")
UUIDS = [str(UUID(int=1)), str(UUID(int=2**128 - 1))]
MAP_KEYS = "tier", "other"
# A list stands for a list of its item, a tuple for a map to its item, and a dict for a record.
RECORD_TYPE = {
    "text": build_text_type("ab", "ab", "é", "12", "", " ab ", 'a,"b"\n', "null", "\N{ROCKET}" * 3),
    "address": ADDRESS,
    "uuid": Scalar(pa.uuid(), build_logical_type("string", "uuid"), "string", UUIDS),
    "state": Scalar(pa.string(), {"type": "enum", "name": "S", "symbols": ["NEW", "PAID"]}, "string", ["NEW", "PAID"]),
    "flag": Scalar(pa.bool_(), "boolean", "bool", [True, False]),
    "count": LONG,
    "cents": LONG._replace(values=[0, 10, 1999, 1999]),
    "ratio": DOUBLE._replace(values=[*DOUBLE.values, *DOUBLE.values, math.nan, math.inf]),
    "single": Scalar(pa.float32(), "float", "float", [0.1, 0.10000001, 16777216.0]),
    "whole": DOUBLE,
    "net": DECIMAL,
    "tax": DECIMAL,
    "total": DECIMAL,
    "rate": DOUBLE,
    "amount": DECIMAL,
    "at": build_time_type("ns", 0, 1, 2, 1001, -1, -7200 * 10**9, 7200 * 10**9),
    "valid_to": build_time_type("us", 0, 1000, -62_135_596_800 * 10**9 - NOW_NS, 253_402_300_799 * 10**9 - NOW_NS),
    "at_ms": LONG._replace(values=[NOW_NS // 10**6, NOW_NS // 10**6 - 1, 10**12, 2**62]),
    "day": DATE,
    "day_text": DATE,
    "opens": Scalar(pa.time64("us"), build_logical_type("long", "time-micros"), "string", [time(9), time(0, 0, 0, 1)]),
    "device": {"ip": ADDRESS},
    "labels": (build_text_type("gold", "tin"),),
    "tags": [build_text_type("a", "b", "long")],
    "items": [{"size": LONG, "cost": DECIMAL}],
}


def generate_value(rng, value_type, null_ratio=0.0):
    if rng.random() < null_ratio:
        return None
    if type(value_type) is dict:
        return {name: generate_value(rng, member_type, 0.1) for name, member_type in value_type.items()}
    if type(value_type) is list:
        return [generate_value(rng, value_type[0], 0.03) for _ in range(rng.randrange(4))]
    if type(value_type) is tuple:
        return {key: generate_value(rng, value_type[0]) for key in MAP_KEYS if rng.random() < 0.7}
    return rng.choice(value_type.values)


def convert_scalars(value, value_type, convert):
    """Return `value` with `convert(scalar, its type)` in place of each scalar."""
    if value is None:
        return None
    if type(value_type) is dict:
        return {name: convert_scalars(value[name], member_type, convert) for name, member_type in value_type.items()}
    if type(value_type) is list:
        return [convert_scalars(item, value_type[0], convert) for item in value]
    if type(value_type) is tuple:
        return {key: convert_scalars(item, value_type[0], convert) for key, item in value.items()}
    return convert(value, value_type)


def convert_to_ticks(value, scalar):
    """pyarrow and fastavro would drop the nanoseconds of a `datetime`."""
    return get_epoch_ns(value) // {"ns": 1, "us": 1000}[scalar.arrow.unit] if isinstance(value, datetime) else value


encode_json = msgspec.json.Encoder(enc_hook=encode_datetime, decimal_format="number").encode


def encode_csv_file(records):
    def format_cell(value):
        text = encode_json(value).decode()
        return None if value is None else json.loads(text) if text.startswith('"') else text

    csv.writer(file := io.StringIO()).writerows([RECORD_TYPE, *(map(format_cell, row.values()) for row in records)])
    return file.getvalue()


def build_avro_type(name, value_type):
    if type(value_type) is dict:
        return ["null", build_record_schema(name, **{key: build_avro_type(key, value_type[key]) for key in value_type})]
    if type(value_type) is list:
        return ["null", {"type": "array", "items": build_avro_type(name, value_type[0])}]
    if type(value_type) is tuple:
        return ["null", {"type": "map", "values": build_avro_type(name, value_type[0])}]
    return ["null", value_type.avro]


def build_arrow_type(value_type):
    if type(value_type) is dict:
        return pa.struct({name: build_arrow_type(member_type) for name, member_type in value_type.items()})
    if type(value_type) is list:
        return pa.list_(build_arrow_type(value_type[0]))
    return pa.map_(pa.string(), build_arrow_type(value_type[0])) if type(value_type) is tuple else value_type.arrow


def encode_arrow_file(records, **settings):
    def convert_to_arrow(value, scalar):
        return UUID(value).bytes if scalar.arrow == pa.uuid() else convert_to_ticks(value, scalar)

    columns = {
        name: pa.array(
            [convert_scalars(row[name], dtype, convert_to_arrow) for row in records], build_arrow_type(dtype)
        )
        for name, dtype in RECORD_TYPE.items()
    }
    pq.write_table(pa.table(columns), file := io.BytesIO(), **settings)
    return file.getvalue()


def build_message_type(message_name, record_type, options=None):
    """Return a proto2 DescriptorProto, in which every singular field has presence."""
    fields, nested_types = [], []
    for number, (name, value_type) in enumerate(record_type.items(), 1):
        is_repeated, is_map = type(value_type) in (list, tuple), type(value_type) is tuple
        item_type = value_type[0] if is_repeated else value_type
        field = {"name": name, "number": number, "label": "LABEL_REPEATED" if is_repeated else "LABEL_OPTIONAL"}
        if is_map or type(item_type) is dict:
            field["typeName"] = name.title() + "Entry" * is_map
            members = {"key": build_text_type(), "value": item_type} if is_map else item_type
            nested_types.append(build_message_type(field["typeName"], members, {"mapEntry": is_map}))
        elif item_type.protobuf.startswith("."):
            field["typeName"] = item_type.protobuf
        else:
            field["type"] = f"TYPE_{item_type.protobuf.upper()}"
        fields.append(field)
    return {"name": message_name, "field": fields, "nestedType": nested_types, "options": options}


def build_protobuf_descriptor():
    pool, imports = DescriptorPool(), [timestamp_pb2.DESCRIPTOR, decimal_pb2.DESCRIPTOR]
    for imported_file in imports:
        pool.AddSerializedFile(imported_file.serialized_pb)
    file = {"name": "record.proto", "dependency": [imported_file.name for imported_file in imports]}
    file["messageType"] = [build_message_type("Record", RECORD_TYPE)]
    pool.Add(json_format.ParseDict(file, descriptor_pb2.FileDescriptorProto()))
    return pool.FindMessageTypeByName("Record")


def convert_to_protobuf(value, _):
    if isinstance(value, datetime):
        return dict(zip(("seconds", "nanos"), divmod(get_epoch_ns(value), 10**9), strict=True))
    if type(value) is Decimal:
        return {"value": int(value.scaleb(3)).to_bytes(9, signed=True), "scale": 3}
    return str(value) if type(value) in (date, time) else value


@pytest.fixture
def records():
    Path("addresses.txt").write_text("10.0.0.1")
    Path("record.schema.json").write_text(json.dumps(JSON_SCHEMA))
    rng = random.Random(SEED)
    return [generate_value(rng, RECORD_TYPE) for _ in range(RECORD_COUNT)]


def evaluate_topic(rules, record_format, values, boundaries=()):
    """Return the failed rules of each value, in batches that start at the indexes in `boundaries`."""
    batches = [
        Batch(values[start:stop], offsets=range(start, stop), timestamps=[NOW_NS // 10**6] * (stop - start))
        for start, stop in pairwise(sorted({0, *boundaries, len(values)}))
    ]
    batch_verdicts = Engine(rules, record_format).evaluate_and_deduplicate(batches)
    return [set(messages) for verdicts in batch_verdicts for messages in extract_messages(verdicts)]


def test_a_verdict_is_the_same_alone_in_any_batch_and_in_every_format(records):
    rules, rng = build_engine(RULES).rules, random.Random(SEED)
    avro_schema = build_avro_type("Record", RECORD_TYPE)[1]
    avro_records = [convert_scalars(record, RECORD_TYPE, convert_to_ticks) for record in records]
    avro_values = [encode_avro_record(avro_schema, record) for record in avro_records]
    avro_format = create_avro_format(avro_schema)

    # Avro holds every record, so its verdicts in batches of one record are the reference.
    expected_verdicts = evaluate_topic(rules, avro_format, avro_values, range(RECORD_COUNT))
    untested_rules = {name for name in rules.names if len({name in verdict for verdict in expected_verdicts}) == 1}
    assert SEED or {name for name in untested_rules if not name.endswith((".type", ".format"))} == {"decode"}

    def assert_verdicts(format_name, verdicts, indexes=range(RECORD_COUNT), ignored_rules=frozenset()):
        assert len(indexes) >= RECORD_COUNT // 6
        for index, verdict in zip(indexes, verdicts, strict=True):
            differing_rules = (set(verdict) ^ expected_verdicts[index]) - ignored_rules
            assert not differing_rules, f"{format_name} differs on {records[index]}"

    def select_indexes(can_hold):
        return [index for index, record in enumerate(records) if can_hold(record)]

    for batch_count in (1, 4, 15):
        boundaries = rng.sample(range(RECORD_COUNT), batch_count - 1)
        assert_verdicts("Avro", evaluate_topic(rules, avro_format, avro_values, boundaries))
    indexes = rng.sample(range(RECORD_COUNT), RECORD_COUNT)
    shuffled_verdicts = evaluate_topic(rules, avro_format, [avro_values[index] for index in indexes], [7, 9])
    assert_verdicts("shuffled Avro", shuffled_verdicts, indexes, UNIQUENESS_RULES)

    files = {
        "a.avro": encode_avro_file(avro_records, {field["name"]: field["type"] for field in avro_schema["fields"]}),
        "a.parquet": encode_arrow_file(records, row_group_size=7),
        "spark.parquet": encode_arrow_file(records, flavor="spark", store_decimal_as_integer=True, store_schema=False),
    }
    for name, content in files.items():
        assert_verdicts(name, get_source_failed_rules(RULES, name, content), ignored_rules=KAFKA_TIME_RULES)

    # Each other format omits records that it cannot hold, which changes which of the rest are duplicates.
    indexes = select_indexes(lambda record: math.isfinite(record["ratio"] or 0))
    json_values = [encode_json(records[index]) for index in indexes]
    json_verdicts = evaluate_topic(rules, JsonFormat(), json_values, rng.sample(range(len(indexes)), 10))
    assert_verdicts("JSON", json_verdicts, indexes, UNIQUENESS_RULES)

    indexes = [index for index in indexes if records[index]["text"] != ""]
    csv_verdicts = get_source_failed_rules(RULES, "a.csv", encode_csv_file(records[index] for index in indexes))
    assert_verdicts("CSV", csv_verdicts, indexes, UNIQUENESS_RULES | KAFKA_TIME_RULES | {"structure"})

    descriptor = build_protobuf_descriptor()
    indexes = select_indexes(lambda record: all(None not in (record[name] or [None]) for name in ("tags", "items")))
    messages = [convert_scalars(records[index], RECORD_TYPE, convert_to_protobuf) for index in indexes]
    protobuf_values = [GetMessageClass(descriptor)(**message).SerializeToString() for message in messages]
    protobuf_verdicts = evaluate_topic(rules, ProtobufFormat(descriptor), protobuf_values)
    assert_verdicts("Protobuf", protobuf_verdicts, indexes, UNIQUENESS_RULES)
