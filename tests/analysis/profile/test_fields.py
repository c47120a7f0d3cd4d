"""Field statistics and type inference of a profile."""

import json
import random
from collections import Counter
from datetime import UTC, date, datetime
from decimal import Decimal
from itertools import product

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamdq import Judge, Record, load_rules, profile_of
from streamdq.analysis.profile.html_report import render_html_report
from streamdq.analysis.profile.text import parse_timestamps_us
from streamdq.core.fieldtypes import TimestampType
from streamdq.core.paths import Path
from tests.analysis.profile.support import run_cli_json, write_input_file
from tests.sources.support import encode_avro_file, encode_parquet_file


def profile_field(values, name="x"):
    return profile_of({name: value} for value in values).fields[name]


def test_types_nulls_and_missing_values_are_counted_separately():
    values = [1, 1.0, 2.5, True, "1", "2026-01-01T00:00:00Z", None, [], {}]
    profile = profile_of([*({"x": value} for value in values), {}, None, b"[1]"])
    x = profile.fields["x"]
    assert (profile.records, profile.tombstones, profile.undecodable) == (12, 1, 1)
    assert profile.undecodable_examples[0][0] == "records:11"
    assert (x.places, x.missing, x.null, x.type, x.distinct, x.type_mismatch_count) == (10, 1, 1, "number", 5, 5)
    assert x.types == {"number": 2, "integer": 1, "boolean": 1, "string": 1, "timestamp": 1, "list": 1, "object": 1}
    assert x.top[0] == (1, 2)


def test_paths_use_rule_file_syntax_and_missing_counts_match_required():
    records = [{"imp": [{"floor": 1}, {}], "a.b": 1, "": 1, "$k": 1, "d": {"ip": "x"}, "m": [[1, None]]}, {"d": None}]
    fields = profile_of(records).fields
    assert list(fields) == ["imp", "imp[]", "imp[].floor", '"a.b"', '""', '"$k"', "d", "d.ip", "m", "m[]", "m[][]"]
    assert all(Path.from_text(name) == field.path for name, field in fields.items())
    presence_counts = {name: (fields[name].places, fields[name].missing, fields[name].null) for name in fields}
    assert presence_counts["imp[].floor"] == (2, 1, 0)
    assert presence_counts["d.ip"] == (2, 1, 0)
    assert presence_counts["m[][]"] == (2, 0, 1)
    assert fields["imp"].lengths.max == 2


def test_a_field_that_first_appears_late_was_missing_before():
    late = profile_of([{"a": 1}] * 4500 + [{"late": 1}]).fields["late"]
    assert (late.places, late.missing) == (4501, 4500)


@given(st.lists(st.integers(-(10**30), 10**30) | st.integers(-3, 3) | st.floats(-1e9, 1e9), min_size=1))
def test_small_inputs_are_exact(values):
    field = profile_field(values)
    numbers = field.numbers
    assert (field.distinct, dict(field.top)) == (len(set(values)), Counter(values))
    assert (numbers.min, numbers.max, numbers.exact) == (min(values), max(values), True)
    assert (numbers.negative, numbers.zero) == (sum(value < 0 for value in values), values.count(0))
    assert numbers.quantile(0.5) == float(sorted(values)[(len(values) - 1) // 2])
    assert sum(bucket.value_count for bucket in numbers.histogram) == len(values)


_NUMBERS = st.floats(allow_nan=False, allow_infinity=False) | st.integers() | st.sampled_from([10**400, -(10**400)])
_JSON = st.recursive(
    st.none() | st.booleans() | _NUMBERS | st.text() | st.datetimes().map(str),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["a", "at", "a.b", ""]), inner),
    max_leaves=8,
)


@given(st.lists(st.tuples(st.dictionaries(st.sampled_from(["a", "at"]), _JSON), st.integers(-1, 2**63 - 1))))
def test_any_records_give_a_profile_with_consistent_counts(records):
    profile = profile_of(Record(value, timestamp_ms=timestamp_ms) for value, timestamp_ms in records)
    assert all(sum(field.types.values()) == field.present_count >= 0 for field in profile.fields.values())
    assert json.loads(json.dumps(profile.as_json(), allow_nan=False))["records"] == len(records)
    assert render_html_report(profile).count("<section") == len(profile.fields)


def test_large_inputs_are_approximated_in_bounded_memory():
    rng, record_count = random.Random(0), 120_000
    prices = sorted(rng.lognormvariate(0, 1) for _ in range(record_count))
    users = rng.choices(range(50_000), k=record_count)
    records = (
        {"id": 2**60 + n, "price": prices[n], "user": f"u{users[n]}" if n % 10 else "bot", "cyclic": n % 110_000}
        for n in range(record_count)
    )
    fields = profile_of(records).fields
    assert (fields["id"].unique, fields["id"].exact) == (True, False)
    assert fields["id"].numbers.max == 2**60 + record_count - 1
    assert fields["cyclic"].distinct == pytest.approx(110_000, rel=0.01)
    assert fields["user"].distinct == pytest.approx(len({u for n, u in enumerate(users) if n % 10}), rel=0.03)
    assert fields["user"].top[0] == ("bot", record_count // 10)
    price = fields["price"]
    assert price.numbers.mean == pytest.approx(np.mean(prices))
    for probability in (0.01, 0.5, 0.99):
        rank = np.searchsorted(prices, price.numbers.quantile(probability))
        assert rank / record_count == pytest.approx(probability, abs=0.002)
    assert np.searchsorted(prices, np.median(price.sample)) / record_count == pytest.approx(0.5, abs=0.05)
    assert (len(price.sample), len(price.top)) == (1000, 1000)
    assert len(price.numbers.points) <= 16_384


def test_epoch_numbers_are_timestamps_only_with_a_temporal_name_or_a_close_kafka_timestamp():
    epoch_seconds = 1_767_225_600
    assert profile_field([epoch_seconds * 1000], "servedAt").unit == "ms"
    assert profile_field([epoch_seconds], "ts").times.min == epoch_seconds * 1000
    assert profile_field([epoch_seconds], "user_id").type == "integer"
    assert profile_field([35], "load_time").type == "integer"
    record = Record({"t": epoch_seconds, "user_id": 2 * epoch_seconds}, timestamp_ms=epoch_seconds * 1000 + 250)
    fields = profile_of([record]).fields
    assert (fields["t"].unit, fields["t"].delay.max, fields["user_id"].delay) == ("s", 250, None)


def test_timestamp_fields_report_monotonicity_and_pairwise_order():
    epoch_seconds, duration_overrides = 1_767_225_600, {700: 0, 1400: -5, 1401: -5}
    records = [
        {
            "start_at": epoch_seconds + n,
            "end_at": epoch_seconds + n + duration_overrides.get(n, 60),
            "left_at": epoch_seconds - n,
        }
        for n in range(1500)
    ]
    fields = profile_of(records).fields
    assert [field.order for field in fields.values()] == ["rising", None, "falling"]
    assert fields["end_at"].follows == [("start_at", 1497, 1, 2), ("left_at", 1500, 0, 0)]
    assert fields["left_at"].follows == []
    assert profile_of(records[500:1000] + records[:500]).fields["start_at"].order is None


def test_timestamp_detection_matches_the_engine():
    days = ["2024-02-29", "2026-02-29", "0000-01-01", "1969-12-31", "2026-13-01", "2026-1-1"]
    times_of_day = [
        "",
        " 24:00:00",
        "T23:59:60",
        "T10:61:00",
        " 10:00:00",
        "t10:00",
        "T10:00:00.5",
        "T10:00:00.123456789",
    ]
    texts = list(map("".join, product(days, times_of_day, ["", "Z", "+00:00", "+01:30", "x"])))
    expected = np.array(list(map(TimestampType().convert, texts)), np.float64)
    assert np.array_equal(parse_timestamps_us(pl.Series(texts)), expected, equal_nan=True)


def test_an_object_with_dynamic_keys_is_one_map_field():
    fields = profile_of({"clicks": {f"user{n}": {"n": 1}}, "z": 1} for n in range(3000)).fields
    assert (list(fields), fields["clicks"].is_map) == (["clicks", "z"], True)
    fixed_key_fields = profile_of([{"features": dict.fromkeys(map(str, range(300)), 1)}] * 3).fields
    assert len(fixed_key_fields) == 301


def test_exceeded_limits_are_reported():
    nested_record = json.loads('{"a":' * 100 + "1" + "}" * 100)
    profile = profile_of([nested_record, {"n" * 201: 1}, *({f"k{n}": 1, "common": 1} for n in range(1500))])
    assert profile.fields["common"].present_count == 1500
    assert max(len(field.path.steps) for field in profile.fields.values()) == 32
    assert len(profile.fields) < 1100
    for limit_text in ("32 deep", "200 char", "1,000"):
        assert any(limit_text in message for message in profile.left_out), limit_text


def test_long_values_are_truncated_but_counted_as_distinct():
    field = profile_field(["x" * 100_000 + suffix for suffix in "aab"])
    assert (field.distinct, field.lengths.max) == (2, 100_001)
    assert field.top == [("x" * 200 + "…", 2), ("x" * 200 + "…", 1)]
    assert set(field.sample) == {"x" * 200 + "…"}


def test_cell_types_are_inferred_from_their_text():
    rows = "n,price,zip,ok,at,code,empty\n1,1.5,01234,true,2026-01-01 10:00,1,\n2,1.50,12345,FALSE,,A,\n"
    fields = profile_of(write_input_file("a.csv", rows)).fields
    expected = ["integer", "number", "string", "boolean", "timestamp", "string", None]
    assert [field.type for field in fields.values()] == expected
    assert (fields["price"].top, fields["price"].distinct) == ([(1.5, 2)], 1)
    assert sorted(fields["code"].sample) == ["1", "A"]
    assert (fields["at"].null, fields["empty"].null, fields["empty"].missing) == (1, 2, 0)


def test_cells_are_parsed_with_the_same_formats_as_check():
    write_input_file("a.csv", "price;day;note\n1.234,50;31/01/2026;NA\n-2,5;01/02/2026;x\n")
    fields = run_cli_json("profile", "a.csv", "--null", "NA")["fields"]
    assert (fields["price"]["numbers"]["min"], fields["price"]["numbers"]["max"]) == (-2.5, 1234.5)
    assert (fields["day"]["times"]["max"], fields["note"]["null"]) == ("2026-02-01T00:00:00Z", 1)
    write_input_file("b.csv", "day\n01/02/26\n")
    assert run_cli_json("profile", "b.csv")["fields"]["day"]["type"] == "string"
    assert run_cli_json("profile", "b.csv", "--date-format", "%m/%d/%y")["fields"]["day"]["type"] == "timestamp"


def test_typed_formats_keep_their_types():
    record = {"at": datetime(2026, 1, 1, tzinfo=UTC), "day": date(2026, 1, 2), "cost": Decimal("1.25"), "raw": b"\xff"}
    fields = profile_of(write_input_file("a.parquet", encode_parquet_file([record]))).fields
    assert [field.type for field in fields.values()] == ["timestamp", "timestamp", "number", "bytes"]
    assert (fields["cost"].numbers.max, fields["raw"].top) == (1.25, [("0xff", 1)])
    write_input_file("a.avro", encode_avro_file([{"x": 1.0}, {"x": float("nan")}], {"x": "double"}))
    x = profile_of("a.avro").fields["x"]
    assert (x.types, x.numbers.mean) == ({"number": 1, "other": 1}, 1)
    timestamp_schema = {"at": {"type": "long", "logicalType": "timestamp-nanos"}}
    write_input_file("b.avro", encode_avro_file([{"at": 1767225600000000001}], timestamp_schema))
    assert profile_of("b.avro").fields["at"].type == "timestamp"


def test_the_engine_accepts_the_inferred_types():
    record = {"at": "2026-01-01", "ts": 1767225600.5, "n": 1, "p": [1, 2.5]}
    records = [record | {"s": text} for text in ("2026-01-01", "")]
    fields = profile_of(records).fields
    rules = {name: {"type": field.type} for name, field in fields.items()}
    for name, field in fields.items():
        if field.unit:
            rules[name]["unit"] = field.unit
    verdicts = Judge(load_rules(write_input_file("rules.yaml", json.dumps({"fields": rules})))).judge(records)
    assert [verdict.violations for verdict in verdicts] == [[], []]
    expected_types = ["timestamp", "timestamp", "integer", "list", "number", "string"]
    assert [field.type for field in fields.values()] == expected_types
