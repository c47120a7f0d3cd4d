"""A fix changes no byte outside the values that it names.

Each order is a model with random encoding choices. The test changes the model, encodes it with its own encoders, and
expects the fix to produce the same bytes from the original.
"""

import json
import random
import struct
from copy import deepcopy
from decimal import Decimal

import pytest

from streamdq.formats.binary import encode_long
from streamdq.formats.json.codec import JsonFormat
from tests.formats.support import FUZZ_ROUNDS, build_logical_type, build_record_schema, create_avro_format
from tests.replay.fix_helpers import apply_fix, create_protobuf_format, encode_varint, write_function

RULES = """
fields:
  sku:           {type: string}
  price:         {type: number}
  count:         {type: integer}
  at:            {type: timestamp, unit: ns}
  items[].sku:   {type: string}
  items[].price: {type: number}
  items[].count: {type: integer}
  items[].at:    {type: timestamp, unit: ns}
"""
AVRO_FIELDS = {"sku": "string", "price": "double", "count": ["int", "long"]}
AVRO_FIELDS["at"] = build_logical_type("long", "timestamp-nanos")
PROTO = """
import "google/protobuf/timestamp.proto";
message Event { string sku = 1; double price = 2; int64 count = 3; google.protobuf.Timestamp at = 4;
                repeated Event items = 5; }
"""
HOUR_NS = 3600 * 10**9


class Model:
    """An order or one of its items. `variants` has the names whose values are not in their usual encoding."""

    def __init__(self, rng, item_count=None):
        self.values = {
            "sku": rng.choice(["a", "É", 'q"{,', "\\]"]) + str(rng.randrange(10**9)),
            "price": Decimal(rng.randrange(1, 10**6)) / 100,
            "count": rng.randrange(1, 4),
            "at": 1767225600 * 10**9 + rng.randrange(1, 10**9),
        }
        self.items = None if item_count is None else [Model(rng) for _ in range(item_count)]
        self.variants = {name for name in self.values if rng.random() < 0.5}
        self.names = rng.sample([*self.values, "items", "unknown"], 6)
        self.space, self.branch_index = rng.choice(["", " ", "\n\t"]), rng.randrange(2)
        self.unknown_number = rng.randrange(1, 10**20)

    def update_value(self, name, function):
        if (new_value := function(self.values[name])) != self.values[name]:
            self.values[name] = new_value
            self.variants.discard(name)

    def update_items(self, name, function):
        for item in self.items:
            item.update_value(name, function)


def encode_json(model):
    texts = {"unknown": f'[0.{model.unknown_number}0, {{"sku": "\\u00e9"}}]'}
    for name, value in model.values.items():
        is_variant = name in model.variants
        if name == "sku":
            texts[name] = json.dumps(value, ensure_ascii=is_variant)
        elif name == "price":
            texts[name] = f"{value:.8E}" if is_variant else repr(float(value))
        else:
            texts[name] = str(value)
    separator = f"{model.space},{model.space}"
    if model.items is not None:
        texts["items"] = f"[{model.space}{separator.join(map(encode_json, model.items))}{model.space}]"
    members = [f'"{name}"{model.space}:{texts[name]}' for name in model.names if name in texts]
    return f"{{{model.space}{separator.join(members)}}}"


def encode_avro(model):
    sku, price, count, epoch_ns = model.values.values()
    encoded = encode_long(len(sku.encode())) + sku.encode() + struct.pack("<d", price)
    encoded += encode_long(model.branch_index) + encode_long(count) + encode_long(epoch_ns)
    if model.items:
        block = b"".join(map(encode_avro, model.items))
        encoded += (
            encode_long(-len(model.items)) + encode_long(len(block)) if model.space else encode_long(len(model.items))
        )
        encoded += block
    return encoded if model.items is None else encoded + b"\0"


def encode_protobuf(model):
    def encode_bytes(tag, payload):
        return tag + encode_varint(len(payload)) + payload

    sku, price, count, epoch_ns = model.values.values()
    timestamp_fields = [b"\x08" + encode_varint(epoch_ns // 10**9), b"\x10" + encode_varint(epoch_ns % 10**9)]
    fields = {
        "sku": (encode_bytes(b"\x0a", b"overridden") if "sku" in model.variants else b"")
        + encode_bytes(b"\x0a", sku.encode()),
        "price": b"\x11" + struct.pack("<d", price),
        "count": b"\x18" + (bytes([count | 128, 0]) if "count" in model.variants else encode_varint(count)),
        "at": encode_bytes(b"\x22", b"".join(timestamp_fields[:: -1 if "at" in model.variants else 1])),
        "items": b"".join(encode_bytes(b"\x2a", encode_protobuf(item)) for item in model.items or ()),
        "unknown": encode_bytes(b"\x7a", model.unknown_number.to_bytes(9)),
    }
    return b"".join(fields[name] for name in model.names)


def filter_and_update_items(order):
    order.items[1:] = [item for item in order.items[1:] if item.values["count"] > 1]
    order.update_items("count", lambda count: count + 1)


def reverse_and_update_items(order):
    order.items.reverse()
    order.update_items("sku", str.upper)


FIXES = {
    "sku = upper(sku)": lambda order: order.update_value("sku", str.upper),
    "price = price / 100": lambda order: order.update_value("price", lambda price: price / 100),
    "at = at + interval '1 hour'": lambda order: order.update_value("at", lambda epoch_ns: epoch_ns + HOUR_NS),
    "items[].price = items[].price * 3": lambda order: order.update_items("price", lambda price: price * 3),
    "items[].count = count": lambda order: order.update_items("count", lambda _: order.values["count"]),
    "items[].at = items[].at - interval '1 hour'": lambda order: order.update_items("at", lambda ns: ns - HOUR_NS),
    "sku = sku, price = price, items[].at = items[].at": lambda order: None,
    "record['items'][-1]['sku'] += '!'": lambda order: order.items[-1].update_value("sku", lambda sku: sku + "!"),
    "record['items'].sort(key=lambda item: item['price'])": lambda order: order.items.sort(
        key=lambda item: item.values["price"]
    ),
    "record['items'] = [{**item, 'sku': item['sku'].upper()} for item in record['items'][::-1]]": (
        reverse_and_update_items
    ),
    (
        "return record | {'items': [item | {'count': item['count'] + 1} "
        "for index, item in enumerate(record['items']) if item['count'] > 1 or not index]}"
    ): filter_and_update_items,
}


@pytest.mark.parametrize("format_name", ["json", "avro", "protobuf"])
def test_a_fix_changes_no_other_value(format_name, tmp_path):
    if format_name == "json":
        record_format, encode = JsonFormat(), lambda order: encode_json(order).encode()
    elif format_name == "avro":
        items_type = {"type": "array", "items": build_record_schema("Item", **AVRO_FIELDS)}
        record_format, encode = create_avro_format(build_record_schema(**AVRO_FIELDS, items=items_type)), encode_avro
    else:
        record_format, encode = create_protobuf_format(tmp_path, PROTO), encode_protobuf
    rng = random.Random(FUZZ_ROUNDS)
    orders = [Model(rng, rng.randint(1, 4)) for _ in range(FUZZ_ROUNDS // 100)]
    for fix, change_order in FIXES.items():
        expected_orders = deepcopy(orders)
        for order in expected_orders:
            change_order(order)
        reference = write_function(tmp_path, fix) if "record" in fix else fix
        results = apply_fix(reference, *map(encode, orders), record_format=record_format, rules=RULES)
        assert results == list(map(encode, expected_orders)), fix
