"""Different values are different ids, and an id that release 0.1.0 encoded without loss keeps its encoding."""

from datetime import UTC, datetime
from decimal import Decimal

import numpy as np
import pytest

from streamdq.core.batch import Batch
from streamdq.core.engine import Engine
from streamdq.core.timestamps import create_datetime
from streamdq.sources.decoded import DecodedFormat
from tests.core.helpers import build_engine, evaluate_batch, extract_messages, get_failed_rules
from tests.sources.support import get_source_failed_rules

DUPLICATE = ["v.unique_within"]


def build_rules(settings):
    return f"fields: {{v: {{unique_within: 1h, {settings}}}}}"


def encode_id(settings, value):
    """`value` is a JSON literal in bytes, or a decoded value of a typed format."""
    engine = build_engine(build_rules(settings))
    if type(value) is bytes:
        table = engine.decode_batch(Batch([b'{"v":%b}' % value])).table
    else:
        table = Engine(engine.rules, DecodedFormat()).decode_batch(Batch([{"v": value}])).table
    return engine.rules.unique_rules[0][1].encode_ids(table, np.ones(1, bool))[1][0].decode()


@pytest.mark.parametrize(
    ("settings", "distinct_literals", "duplicate_literal"),
    [
        ("unit: ns", ["1767225600000000100", "1767225600000000200", "1767225600000000000"], "1767225600000000100.0"),
        ("unit: ns", ["1001", "1010", "1100", "1", "-1", "-999"], "1001"),
        ("unit: us", ["1767225600000000.1", "1767225600000000.2", "1767225600000000"], "1767225600000000.100"),
        ("unit: s", ["1767225600.000000001", "1767225600.000000002", "1767225600"], "1.767225600000000001e9"),
        (
            "type: timestamp",
            ['"2026-01-01T00:00:00.000000100Z"', '"2026-01-01T00:00:00.000000200Z"', '"2026-01-01"'],
            '"2026-01-01T01:00:00.0000001+01:00"',
        ),
        *(
            (settings, ["9007199254740993.0", "9007199254740992.0", "1e23", "99999999999999991611392"], duplicate)
            for settings in ("type: integer", "type: number", "")
            for duplicate in ("9007199254740993", "1" + "0" * 23)
        ),
        ("type: number", ["0.1", "0.10000000000000001", "0", "1e-400"], "0.100000000000000010"),
        ("", ["12345678901234567.89", "12345678901234567.88", '"12345678901234567.89"'], "1234567890123456789e-2"),
        ("", ['{"a":[0.1]}', '{"a":[0.10000000000000001]}', '{"a":[0.10000000000000002]}'], '{"a":[0.10]}'),
    ],
)
def test_json_ids_keep_every_digit(settings, distinct_literals, duplicate_literal):
    records = [f'{{"v":{literal}}}'.encode() for literal in (*distinct_literals, duplicate_literal)]
    assert get_failed_rules(build_rules(settings), records) == [[]] * len(distinct_literals) + [DUPLICATE]


def test_nanosecond_ids_do_not_collide_in_a_composite_id():
    rules = "{fields: {ts_ns: {unit: ns}}, checks: {once: {fields: [source, ts_ns], unique_within: 1h}}}"
    records = [{"source": "a", "ts_ns": 1767225600000000000 + offset_ns} for offset_ns in (100, 200, 100)]
    assert get_failed_rules(rules, records) == [[], [], ["once"]]


@pytest.mark.parametrize("settings", ["", "type: timestamp"])
def test_decoded_timestamps_keep_their_nanoseconds(settings):
    engine = Engine(build_engine(build_rules(settings)).rules, DecodedFormat())
    batch = Batch([{"v": create_datetime(epoch_ns)} for epoch_ns in (0, 1, 2, 1)])
    assert list(map(list, extract_messages(evaluate_batch(engine, batch)))) == [[], [], [], DUPLICATE]


@pytest.mark.parametrize(
    ("settings", "cells"),
    [
        ("type: number", ["0.10000000000000001", "0.1", "0.100000000000000010"]),
        ("type: integer", ["9007199254740993.0", "9007199254740992.0", "9007199254740993"]),
        ("unit: s", ["1767225600.000000001", "1767225600.000000002", "1767225600.0000000010"]),
        (
            "type: timestamp",
            ["2026/01/01 13:00:00.0000001", "2026/01/01 13:00:00", "2026-01-01 01:00:00.0000001 PM +00:00"],
        ),
    ],
)
def test_csv_ids_keep_every_digit(tmp_path, settings, cells):
    failed_rules = get_source_failed_rules(build_rules(settings), tmp_path / "a.csv", "\n".join(["v", *cells]))
    assert failed_rules == [[], [], DUPLICATE]


@pytest.mark.parametrize(
    ("settings", "value", "expected"),
    [
        ("unit: ns", b"1767225600000001000", "1767225600000001"),
        ("unit: s", b"1767225600.123456", "1767225600123456"),
        ("type: timestamp", b'"1969-12-31T23:59:59.999999000Z"', "-1"),
        ("type: integer", b"9223372036854775808.0", "9223372036854775808"),
        ("type: number", b"3.0", "3"),
        ("type: number", b"0.10", "0.1"),
        ("type: number", b"1e38", "1e38"),
        ("", b"1e300", "1e300"),
        ("", b"9223372036854775808.0", "9223372036854775808"),
        ("", b'{"b":1e23,"a":1.0}', '{"a":1.0,"b":1e23}'),
        ("", 2.0**63, "9223372036854775808"),
        ("", Decimal("12.30"), '"12.30"'),
        ("type: number", Decimal("12.30"), '"12.30"'),
        ("", datetime(2026, 1, 1, 0, 0, 0, 1000, UTC), '"2026-01-01T00:00:00.001000Z"'),
    ],
)
def test_an_id_that_release_0_1_0_encoded_without_loss_keeps_its_encoding(settings, value, expected):
    assert encode_id(settings, value) == expected


@pytest.mark.parametrize(
    ("settings", "value", "expected"),
    [
        ("unit: ns", b"1767225600000001010", "1767225600000001.010"),
        ("scale: 2", b"12.3", "1230"),
        ("", b"0.100000000000000010", "0.10000000000000001"),
        ("", create_datetime(1), '"1970-01-01T00:00:00.000000001Z"'),
    ],
)
def test_the_encoding_of_further_digits_is_a_stored_format(settings, value, expected):
    assert encode_id(settings, value) == expected
