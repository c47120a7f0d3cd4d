import copy
import pickle
import random
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal

import pytest

from streamdq.core.batch import Batch
from streamdq.core.decimals import parse_float
from streamdq.core.engine import Engine
from streamdq.core.fieldtypes import TimestampType
from streamdq.core.paths import Path
from streamdq.core.timestamps import NanosecondDatetime, create_datetime, get_epoch_ns
from streamdq.sources.decoded import DecodedFormat
from tests.core.helpers import build_batch, build_engine, get_failed_rules

MARCH_1_NS = 1_772_323_200 * 10**9  # 2026-03-01, a Sunday and day 60
HOUR_NS = 3600 * 10**9


@pytest.mark.parametrize(
    ("texts", "expected_offset_ns"),
    [
        (["2026-03-01", "20260301", "2026-060", "2026060", "2026-W09-7", "2026W097", "2026-03-01T00Z"], 0),
        (["2026-W10", "2026W10"], 24 * HOUR_NS),
        (
            ["2026-03-01T14", "2026-03-01t14:00z", "2026-03-01 14:00:00", "20260301T1400", "2026-060T14:00:00Z"],
            14 * HOUR_NS,
        ),
        (
            ["2026-03-01T14+02", "2026060T140000+0200", "2026-03-01 14:00:00 +0200", "2026-03-01T14:00 +02:00"],
            12 * HOUR_NS,
        ),
        (["2026-03-01T00:00:00-00:00:01", "20260301T000000-000001", "2026-03-01T00:00:01 Z"], 10**9),
        (["2026-03-01T00:00:00.5", "2026-03-01T00:00:00,500000000Z"], 500_000_000),
        (["2026-03-01T00:00:00.1234567Z"], 123_456_700),
        (["2026-03-01T00:00:00.123456789Z", "2026-03-01T01:00:00.123456789999+01:00"], 123_456_789),
    ],
)
def test_each_form_of_the_grammar_is_parsed_to_the_nanosecond(texts, expected_offset_ns):
    assert list(map(TimestampType().to_nanoseconds, texts)) == [MARCH_1_NS + expected_offset_ns] * len(texts)


def test_text_outside_the_grammar_fails_type():
    times = [
        *("02:00:00.000000 PM +00:00", "02:00:00.000000PMZ", "02:00:00x+01:00", "02:00:00  +01:00", "02:00:00 UTC"),
        *("02:00:00Z ", "02:00:00Z\n", "02:00:00Z\0", "02:00:00+01:00Z", "02:00:00+1", "02:00:00+24:00"),
        *("02:00:00+01:00:00.5", "02:00:00+0100:00", "02:00:00:123", "020000123", "02:0000", "0200:00", "02:00.5"),
        *("02:00:00.", "2:00", "02:60", "02:00:60", "24:00", "", "Z", "\N{ARABIC-INDIC DIGIT ZERO}2:00"),
    ]
    dates = ["2026-366", "2026-000", "0001-000", "9999-366", "2026-02-29", "20261301", "2026-0301", "202603", "2026-03"]
    others = ["0000-01-01", "2025-W53-1", "2026-W09T10", "2026030114", "1772323200", " 2026-03-01", "2026-03-01Z", ""]
    texts = [*(f"2026-03-01T{time}" for time in times), *dates, *others, "9999-12-31T23:00-02:00"]
    failed_rules = get_failed_rules("fields: {at: {type: timestamp}}", [{"at": text} for text in texts])
    assert dict(zip(texts, failed_rules, strict=True)) == {text: ["at.type"] for text in texts}


def test_a_bound_that_is_only_digits_implies_a_number():
    assert get_failed_rules("fields: {v: {max: '20260301'}}", [{"v": 20260301}, {"v": 20260302}]) == [[], ["v.max"]]


@pytest.mark.parametrize(
    ("unit", "value", "expected_ns"),
    [
        ("ns", MARCH_1_NS + 1, MARCH_1_NS + 1),
        ("s", 1772323200.123456, MARCH_1_NS + 123_456_000),
        ("s", 1772323200.0000005, MARCH_1_NS + 500),
        ("s", Decimal("1772323200.123456789"), MARCH_1_NS + 123_456_789),
        ("ms", -0.0000015, -2),
        ("s", Decimal("NaN"), None),
        ("s", Decimal("1e999999999"), None),
        ("s", float("inf"), None),
        (None, date(2026, 3, 1), MARCH_1_NS),
        (None, datetime(2026, 3, 1), MARCH_1_NS),
        (None, create_datetime(MARCH_1_NS + 7), MARCH_1_NS + 7),
    ],
)
def test_decoded_values_convert_to_exact_nanoseconds(unit, value, expected_ns):
    assert TimestampType(unit).to_nanoseconds(value) == expected_ns


@pytest.mark.parametrize("last_value", [None, "text", 10**30])
def test_a_column_splits_nanoseconds_into_microseconds_and_remainders(last_value):
    engine = build_engine("fields: {at: {unit: ns}, whole: {unit: ns}}")
    table = engine.decode_batch(build_batch([{"at": value, "whole": 5000} for value in (1001, -1, last_value)])).table
    column, whole_column = (engine.rules.fields[Path.from_text(name)] for name in ("at", "whole"))
    assert table.series(column).to_physical().to_list() == [1, -1, None]
    assert table.get_nanosecond_remainders(column).tolist() == [1, 999, 0]
    assert table.get_nanosecond_remainders(whole_column) is None


def test_only_a_remainder_creates_the_subclass():
    assert type(create_datetime(MARCH_1_NS + 1000)) is datetime
    assert type(create_datetime(-1)) is NanosecondDatetime
    assert create_datetime(-1).isoformat() == "1969-12-31T23:59:59.999999999+00:00"
    assert str(create_datetime(1)) == "1970-01-01 00:00:00.000000001+00:00"


def test_nanoseconds_take_part_in_comparisons_and_hashes():
    timestamps = [create_datetime(MARCH_1_NS + offset_ns) for offset_ns in (0, 1, 2, 1000)]
    assert sorted([*timestamps[2:], *timestamps[1::-1]]) == timestamps
    assert len({*timestamps, create_datetime(MARCH_1_NS + 1)}) == 4
    assert timestamps[0] != timestamps[1] != timestamps[0]
    assert timestamps[1] != "text"


def test_copies_and_arithmetic_keep_nanoseconds():
    timestamp, hour = create_datetime(MARCH_1_NS + 7), timedelta(hours=1)
    copies = [copy.copy(timestamp), copy.deepcopy(timestamp), pickle.loads(pickle.dumps(timestamp))]
    copies += [hour + timestamp - hour, timestamp.astimezone(timezone(hour)), timestamp.replace(tzinfo=None)]
    assert list(map(get_epoch_ns, copies)) == [MARCH_1_NS + 7] * 6
    assert timestamp.replace(microsecond=0) == datetime(2026, 3, 1, tzinfo=UTC)
    assert (timestamp + hour) - timestamp == hour


@pytest.mark.parametrize("unit", [None, "s", "ms", "us", "ns"])
def test_a_large_column_equals_its_values_converted_singly(unit):
    rng, values = random.Random(0), [None, True, "", 10**40, -(10**19), float("nan"), date(2026, 3, 1), [1]]
    for _ in range(1000):
        fraction = "".join(rng.choices("0123456789", k=rng.randrange(1, 12)))
        year = rng.choice([1, 1677, 1900, 1969, 2024, 2100, 2199, 2263])
        month, day, hour, minute, second = (f"{rng.randrange(limit):02}" for limit in (14, 33, 25, 61, 62))
        zone = rng.choice(["Z", "", "+05:30", "-23:59", "+24:00", "-00:00", "+01:60", "z", "-0530", "+05", " Z"])
        time = f"{rng.choice('Tt ')}{hour}:{minute}:{second}{rng.choice(['', f'.{fraction}'])}{zone}"
        values += [f"{year:04}-{month}-{day}{time}", f"{year:04}-{month}-{day}"]
        integer_part = rng.choice([-1, 1]) * rng.randrange(10 ** rng.randrange(22))
        values += [integer_part, parse_float(f"{integer_part}.{fraction}")]
    field_type = TimestampType(unit)
    series, _, remainders = field_type.read_timestamps(values, set(map(type, values)))
    pairs = zip(series.to_physical().to_list(), remainders.tolist(), strict=True)
    epoch_ns = [None if microseconds is None else microseconds * 1000 + remainder for microseconds, remainder in pairs]
    assert epoch_ns == list(map(field_type.to_nanoseconds, values))


@pytest.mark.parametrize("bound", [MARCH_1_NS + 500, "2026-03-01T00:00:00.0000005Z"])
def test_bounds_are_exact_to_the_nanosecond(bound):
    records = [{"at": MARCH_1_NS + offset_ns} for offset_ns in (-1, 499, 500, 501, 1000)]
    failed_rules = get_failed_rules({"fields": {"at": {"unit": "ns", "min": bound, "max": bound}}}, [*records, {}])
    assert failed_rules == [["at.min"], ["at.min"], [], ["at.max"], ["at.max"], []]


def test_time_rules_are_exact_to_the_nanosecond():
    records = [{"at": MARCH_1_NS + offset_ns} for offset_ns in (-HOUR_NS - 1, -HOUR_NS, HOUR_NS, HOUR_NS + 1)]
    rules = "fields: {at: {unit: ns, max_delay: 1h, max_future: 1h}}"
    failed_rules = get_failed_rules(rules, records, timestamps=[MARCH_1_NS // 10**6] * 4)
    assert failed_rules == [["at.max_delay"], [], [], ["at.max_future"]]


def test_json_schema_validates_a_timestamp_with_nanoseconds_as_text(tmp_path):
    (tmp_path / "schema.json").write_text('{"properties": {"at": {"const": "2026-03-01T00:00:00.000000001Z"}}}')
    rules = build_engine(f"checks: {{schema: {{json_schema: {tmp_path}/schema.json}}}}").rules
    batch = Batch([{"at": create_datetime(MARCH_1_NS + offset_ns)} for offset_ns in (1, 2)])
    assert Engine(rules, DecodedFormat()).evaluate_batch(batch).compute_rejected_mask().tolist() == [False, True]
