import base64
import json
from datetime import UTC, datetime
from decimal import Decimal
from functools import partial

import msgspec
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from streamdq.core.batch import Batch
from streamdq.core.errors import StreamdqError
from streamdq.replay.diff import RecordDiffer
from streamdq.replay.fixes import compile_fix
from tests.formats.support import build_logical_type, build_record_schema, decode_values, open_format
from tests.harness import Record
from tests.replay.fix_helpers import apply_fix, build_engine, write_function
from tests.replay.helpers import RULES, UPPERCASE_CURRENCY_FIX, get_result_counts, replay_after_dry_run, run_replay

NON_CANONICAL_JSON = b'"big":123456789012345678901234567890,"exact":0.10000000000000000001,"text":"\\u00e9"'


@pytest.fixture
def fix_function_writer(tmp_path):
    return partial(write_function, tmp_path)


@pytest.mark.parametrize(
    ("fix", "original", "expected"),
    [
        (UPPERCASE_CURRENCY_FIX, {"currency": "usd"}, {"currency": "USD"}),
        (UPPERCASE_CURRENCY_FIX, {}, {}),
        ("currency = note, note = currency", {"currency": "a", "note": "b"}, {"currency": "b", "note": "a"}),
        ("note = concat('a,', $key), price = 0 -- a, b", {}, {"note": "a,k", "price": 0}),
        ("price = price", {"price": "12.5"}, {"price": 12.5}),
        ("price = NULL", {"price": "abc"}, {"price": None}),
        ("count = round(price)", {"price": 2.9}, {"price": 2.9, "count": 3}),
        ("count = count + 1", {"count": 2**53}, {"count": 2**53 + 1}),
        ("price = abs(price)", {"price": 2**53 + 1}, {"price": 2**53 + 1}),
        ("at = day", {"day": "1970-01-01T00:00:01Z"}, {"day": "1970-01-01T00:00:01Z", "at": 1000}),
        ("day = at", {"at": 1000}, {"at": 1000, "day": "1970-01-01T00:00:01Z"}),
        ("device.ip = trim(device.ip)", {"device": {"ip": " 1", "os": 2}}, {"device": {"ip": "1", "os": 2}}),
        ("lines[].price = 0", {"lines": [{"price": 1}, {}]}, {"lines": [{"price": 0}, {"price": 0}]}),
    ],
)
def test_sql_sets_fields(fix, original, expected):
    for value in apply_fix(fix, *[json.dumps(original).encode()] * 2):
        assert json.dumps(json.loads(value)) == json.dumps(expected)


def test_a_record_that_sql_cannot_repair_is_not_erased_and_does_not_affect_others():
    values = [b'{"price": "abc", "count": 1}', b'{"price": 1, "count": 0}', b"[", b'{"price": 1, "count": 2}']
    assert apply_fix("price = price / count", *values) == [
        "price is not a number",
        "the formula for price cannot be evaluated",
        b"[",
        b'{"price": 0.5, "count": 2}',
    ]


@pytest.mark.parametrize(
    ("fix", "expected_error"),
    [
        ("curency = 'USD'", "'curency', which is not declared.*did you mean 'currency'"),
        ("currency = upper(curency)", "not declared"),
        ("upper(currency)", "must be assignments"),
        ("price = 1, price = 2", "twice"),
        ("price = 'free'", "must be a number"),
        ("$key = 'a'", "not part of the value"),
        ("price = lines[].price", "use a function"),
        ("at = now()", "cannot use the clock"),
        ("missing.py:fix", "No such file"),
        ("missing.py", "file.py:function"),
    ],
)
def test_an_invalid_fix_is_rejected(fix, expected_error):
    with pytest.raises(StreamdqError, match=expected_error):
        compile_fix(fix, build_engine())


def test_other_json_values_keep_their_encoding(fix_function_writer):
    value = b'{"currency":"usd",%s,"lines":[{"price":-1,%s}]}' % (NON_CANONICAL_JSON, NON_CANONICAL_JSON)
    assert apply_fix(UPPERCASE_CURRENCY_FIX, value) == [value.replace(b"usd", b"USD")]
    fix = fix_function_writer("record['lines'][0]['price'] = 1; del record['currency']")
    assert apply_fix(fix, value) == [value.replace(b"-1", b"1").replace(b'"currency":"usd",', b"")]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("raise KeyError(record)", "the function raised KeyError"),
        ("return 7", "the function returned int, not a dict or bytes"),
        ("return {'price': float('nan')}", "cannot set price: JSON has no NaN or infinity"),
        ("return {'count': True}", b'{"count": true}'),
        ("return record", b'{"count": 1}'),
    ],
)
def test_a_fix_functions_return_value_is_validated(fix_function_writer, body, expected):
    assert apply_fix(fix_function_writer(body), b'{"count": 1}') == [expected]


@pytest.mark.parametrize(
    "fixes",
    [
        ["device.ip = trim(device.ip)"],
        ["note = left(device.ip, 7)", "currency = note"],
        ["record['note'] = record.pop('device')['ip']"],
        ["record['net'] = record['device']['ip'][:7]"],
        ["record[record['device']['ip']] = 1"],
        ["return str(record).encode()"],
    ],
)
def test_examples_hide_sensitive_values(fix_function_writer, fixes):
    engine = build_engine()
    fixes = [
        compile_fix(fix_function_writer(fix_source) if "record" in fix_source else fix_source, engine)
        for fix_source in fixes
    ]
    fixed_batch = original_batch = Batch([b'{"device": {"ip": " 203.0.113.9"}}'])
    for fix in fixes:
        fixed_batch, _ = fix.apply_to_batch(fixed_batch)
    changes = RecordDiffer(engine, fixes).compute_changes(original_batch, fixed_batch, 0)
    assert changes and b"203" not in msgspec.json.encode(changes)


def test_a_function_and_sql_write_avro_logical_types(registry, fix_function_writer):
    decimal_type = build_logical_type("bytes", "decimal", precision=9, scale=2)
    schema = build_record_schema(
        price=decimal_type,
        at=build_logical_type("long", "timestamp-millis"),
        day=build_logical_type("long", "timestamp-micros"),
    )
    record = {
        "price": Decimal("-12.34"),
        "at": datetime(2026, 1, 1, tzinfo=UTC),
        "day": datetime(2026, 2, 2, tzinfo=UTC),
    }
    value = registry.create_avro_serializer(json.dumps(schema))(record)
    avro = open_format("avro", registry)
    for fix in (
        "price = abs(price), at = day",
        fix_function_writer("record.update(price=-record['price'], at=record['day'])"),
    ):
        [fixed_record] = decode_values(avro, apply_fix(fix, value, record_format=avro))
        assert fixed_record == record | {"price": Decimal("12.34"), "at": record["day"]}


def test_records_of_each_format_are_repaired_and_released(environment, registry, fix_function_writer):
    schema = build_record_schema(id="long", currency="string", price="double", blob="bytes")
    avro_serializer = registry.create_avro_serializer(json.dumps(schema))
    fields = [
        {"name": "id", "number": 1, "type": "TYPE_INT64"},
        {"name": "currency", "number": 2, "type": "TYPE_STRING"},
    ]
    descriptor = FileDescriptorProto(syntax="proto3", message_type=[{"name": "Order", "field": fields}])
    proto = base64.b64encode(descriptor.SerializeToString()).decode()
    frame = b"\0" + registry.register_schema("orders", proto, "PROTOBUF")["id"].to_bytes(4) + b"\0"
    encoders = {
        "json": lambda order_id, currency: (
            b'{"id": %d, "currency": "%s", %s}' % (order_id, currency.encode(), NON_CANONICAL_JSON)
        ),
        "avro": lambda order_id, currency: avro_serializer(
            {"id": order_id, "currency": currency, "price": 0.1, "blob": b"\xff"}
        ),
        # The last field, number 15, is not in the schema.
        "protobuf": lambda order_id, currency: frame + b"\x08%c\x12\x03%s\x78\x01" % (order_id, currency.encode()),
    }
    gates = {name: environment.create_gate(RULES, format=name) for name in encoders}
    environment.start_worker(*gates.values(), STREAMDQ_REGISTRY=registry.url)
    for name, encode in encoders.items():
        gate = gates[name]
        gate.process_records([Record(encode(1, "usd")), Record(encode(2, "EUO"))])
        result = run_replay(environment, gate, f"{UPPERCASE_CURRENCY_FIX}, id = id / 4.0", registry=registry.url)
        [reason] = result.reasons
        assert (result.released, reason.kind, reason.records) == (0, "fix", 2) and "has a fraction" in reason.detail
        result = replay_after_dry_run(environment, gate, UPPERCASE_CURRENCY_FIX, registry=registry.url)
        assert get_result_counts(result) == (2, 1, 1)
        changes = msgspec.to_builtins(result.examples[0].changes)
        assert changes == [{"field": "currency", "before": '"usd"', "after": '"USD"'}]
        function_fix = fix_function_writer("record['currency'] = 'EUR'")
        result = replay_after_dry_run(environment, gate, function_fix, registry=registry.url)
        assert get_result_counts(result) == (1, 1, 0)
        assert [record.value for record in gate.read_clean()] == [encode(1, "USD"), encode(2, "EUR")]


def test_an_ineffective_fix_does_not_remove_a_record_from_a_rules_sample(environment):
    gate = environment.create_gate(
        "fields: {price: {type: number}}\nchecks: {max_price: {field: price, max: 0, sample: 50%}}"
    )
    environment.start_worker(gate)
    gate.process_records([Record({"id": index, "price": 1}) for index in range(40)])
    quarantined_count = len(gate.read_quarantine())
    assert 5 < quarantined_count < 35
    result = replay_after_dry_run(environment, gate, "price = 2")
    assert get_result_counts(result) == (quarantined_count, 0, quarantined_count)
