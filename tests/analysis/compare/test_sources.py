"""`streamdq compare A B`."""

import random
import sqlite3
from collections import Counter
from contextlib import closing
from datetime import UTC, datetime
from decimal import Decimal
from itertools import product
from math import inf, nan

import click
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from streamdq.core.errors import StreamdqError
from streamdq.core.units import HOUR_MS
from tests.analysis.profile.support import run_cli, run_cli_json, write_input_file
from tests.harness import Broker, Record, get_now_ms
from tests.sources.support import encode_parquet_file


def generate_records(seed, fault=lambda record, index: {}, record_count=2000):
    rng = random.Random(seed)
    for index in range(record_count):
        record = {
            "id": seed * record_count + index,
            "at": 1_767_225_600_000 + seed * HOUR_MS + index,
            "price": rng.lognormvariate(0, 1),
            "currency": rng.choice(["USD", "USD", "EUR", "GBP"]),
            "status": rng.choice([200, 200, 200, 404]),
            "publisher": f"site{rng.randrange(300)}",
            "device": {"os": rng.choice(["ios", "android", None])},
        }
        yield record | fault(record, index)


def compare_records(a, b, *options):
    return run_cli_json("compare", write_input_file("a.jsonl", a), write_input_file("b.jsonl", b), *options)


def get_significant_differences(report):
    significant = [difference for difference in report["differences"] if difference["significant"]]
    return [(difference["kind"], difference["field"]) for difference in significant]


def get_match_counts(report):
    return tuple(report["records"][category] for category in ("same", "changed", "missing", "extra"))


@pytest.mark.parametrize("record_count", [30, 2000])
def test_samples_of_one_distribution_do_not_differ(record_count):
    for seed in range(1, 4):
        a = generate_records(0, record_count=record_count)
        b = generate_records(seed, record_count=record_count)
        assert get_significant_differences(compare_records(a, b)) == []
    assert run_cli("compare", "a.jsonl", "b.jsonl").return_value == 0


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (lambda r, n: {"price": r["price"] * 1.5}, [("distribution", "price")]),
        (lambda r, n: {"price": -r["price"]} if n % 50 == 0 else {}, [("distribution", "price")]),
        (lambda r, n: {"price": None} if n % 50 == 0 else {}, [("null_rate", "price")]),
        (lambda r, n: {"price": "1"} if n == 7 else {}, [("type", "price")]),
        (lambda r, n: {"price": str(r["price"])}, [("type", "price")]),
        (lambda r, n: {"at": r["at"] // 1000}, [("type", "at")]),
        (lambda r, n: {"currency": "BTC"} if n % 50 == 0 else {}, [("values", "currency")]),
        (lambda r, n: {"status": 500} if n % 50 == 0 else {}, [("values", "status")]),
        (lambda r, n: {"publisher": "site1"} if n % 12 == 0 else {}, [("values", "publisher")]),
        (lambda r, n: {"id": r["id"] - 1} if n % 20 == 1 else {}, [("uniqueness", "id")]),
        (lambda r, n: {"geo": {"lat": 1, "lon": 2}}, [("field", "geo")]),
    ],
)
def test_each_change_type_is_detected_without_false_positives(fault, expected):
    differences = get_significant_differences(compare_records(generate_records(0), generate_records(1, fault)))
    length_drift = ("distribution", "publisher")  # changing the publisher values also changes their length distribution
    assert [difference for difference in differences if difference != length_drift] == expected
    result = run_cli("compare", "a.jsonl", "b.jsonl")
    assert (result.return_value, expected[0][1] in result.output) == (1, True)
    assert not compare_records(generate_records(0), generate_records(1, fault), "--ignore", expected[0][1])["differs"]


def test_high_cardinality_amounts_are_not_classified_as_ids():
    def generate_billing_records(seed, factor):
        def scale_record(record, index):
            return {"price": round(record["price"] * factor), "id": record["id"] * 99}

        return generate_records(seed, scale_record)

    same_scale_report = compare_records(generate_billing_records(0, 1e6), generate_billing_records(1, 1e6))
    assert get_significant_differences(same_scale_report) == []
    tenfold_report = compare_records(generate_billing_records(0, 1e6), generate_billing_records(1, 1e7))
    assert get_significant_differences(tenfold_report) == [("distribution", "price")]


def test_columns_with_duplicate_headers_are_all_compared():
    write_input_file("a.csv", "id,n,n\n1,a,b\n")
    write_input_file("b.csv", "id,n,n\n1,a,c\n")
    report = run_cli_json("compare", "a.csv", "b.csv", "--key", "id")
    assert report["records"]["changed_fields"] == {'"n[2]"': 1}


def test_record_counts_must_match_within_the_tolerance():
    assert get_significant_differences(compare_records([{}] * 100, [{}] * 99)) == [("count", None)]
    assert not compare_records([{}] * 100, [{}] * 99, "--count-tolerance", "1%")["differs"]
    assert get_significant_differences(compare_records([{"a": 1}], [])) == [("count", None)]


def test_an_insignificant_difference_is_reported_without_failing():
    report = compare_records([{"a": 1}] * 4, [{"a": 1}, {"a": None}] * 2)
    (difference,) = report["differences"]
    assert (difference["kind"], difference["a"], difference["b"]) == ("null_rate", 0, 0.5)
    assert not report["differs"]


def test_records_are_paired_by_key():
    a = [{"id": 1, "n": 1}, {"id": 2, "imp": [{"p": 1}, {"p": 2}]}, {"id": 3}, {"n": 1}, {"id": 5, "ok": [True]}]
    b = [{"id": 2, "imp": [{"p": 1}, {"p": 3}]}, {"n": 1.0, "id": 1, "z": None}, {"id": 4}, {"id": 5, "ok": [1]}]
    report = compare_records(a, b, "--key", "id")
    records = report["records"]
    assert (get_match_counts(report), records["without_key"]) == ((1, 2, 1, 1), {"a": 1, "b": 0})
    assert records["changed_fields"] == {"imp[].p": 1, "ok[]": 1}
    assert records["examples"]["missing"] == [{"key": "id=3", "a": "a.jsonl:3", "b": None, "changes": []}]
    changed = {"key": "id=2", "a": "a.jsonl:2", "b": "b.jsonl:1"}
    assert records["examples"]["changed"][0] == changed | {"changes": [{"field": "imp[1].p", "a": "2", "b": "3"}]}
    assert "imp[1].p: 2 → 3" in run_cli("compare", "a.jsonl", "b.jsonl", "--key", "id").output
    filtered_report = compare_records(a, b, "--key", "id", "--ignore", "imp[].p", "--ignore", "ok")
    assert get_match_counts(filtered_report) == (3, 0, 1, 1)


_ROWS = st.lists(st.tuples(st.sampled_from([1, 2, 2**53, 2**53 + 1]), st.sampled_from("ab"), st.integers(0, 2)))


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(_ROWS, _ROWS)
def test_key_matching_agrees_with_multiset_counts(monkeypatch, a, b):
    monkeypatch.setattr("streamdq.infra.spill.ROWS_PER_PARTITION", 10)
    sides = [[{"id": key, "part": part, "n": n} for key, part, n in side] for side in (a, b)]
    identical_count = (Counter(a) & Counter(b)).total()
    matched_count = (Counter(row[:2] for row in a) & Counter(row[:2] for row in b)).total()
    report = compare_records(*sides, "--key", "id", "--key", "part")
    changed_count = matched_count - identical_count
    assert get_match_counts(report) == (identical_count, changed_count, len(a) - matched_count, len(b) - matched_count)
    assert report["records"]["repeated"]["a"] == len(a) - len({row[:2] for row in a})


def test_one_record_is_the_same_in_any_format():
    timestamp = datetime(2026, 1, 1, 10, tzinfo=UTC)
    record = {"id": 7, "p": 1.5, "ok": True, "zip": "12345", "device": {"os": "ios"}, "note": None}
    files = [
        write_input_file("a.csv", "id,p,ok,zip,device.os,note,at\n7.0,1.50,TRUE,12345,ios,,2026-01-01 10:00:00\n"),
        write_input_file("a.jsonl", [record | {"at": "2026-01-01T11:00:00+01:00"}]),
        write_input_file("a.parquet", encode_parquet_file([record | {"at": timestamp}])),
    ]
    for a, b in zip(files, [*files[1:], files[0]], strict=True):
        report = run_cli_json("compare", a, b, "--key", "id", "--key", "at")
        assert (get_match_counts(report), report["differences"]) == ((1, 0, 0, 0), [])


def test_cells_are_parsed_as_in_a_profile():
    content = "id;price;day;code\n1;1,5;31/01/2024;1,5\n2;1.002,5;01/02/2024;1,5\n3;2,5;01/02/2024;1,5\n"
    write_input_file("a.csv", content)
    rows = [(1, 1.5, "2024-01-31"), (2, 1002.5, "2024-02-01"), (3, 25, "2024-01-02")]
    write_input_file("b.jsonl", [{"id": key, "price": price, "day": day, "code": "1,5"} for key, price, day in rows])
    report = run_cli_json("compare", "a.csv", "b.jsonl", "--key", "id")
    assert (get_match_counts(report), report["records"]["changed_fields"]) == ((2, 1, 0, 0), {"price": 1, "day": 1})


def test_decimals_are_compared_at_full_precision():
    amounts = {"a": "12345678901234567.81", "b": "12345678901234567.82"}
    for name, amount in amounts.items():
        write_input_file(f"{name}.csv", f"id,sum\n1.5,{amount}0\n")
        write_input_file(f"{name}.parquet", encode_parquet_file([{"id": Decimal("1.50"), "sum": Decimal(amount)}]))
    write_input_file("a.jsonl", [{"id": 1.5, "sum": float(amounts["a"])}])
    for a, b in product(["a.csv", "a.parquet"], ["a.csv", "a.parquet", "a.jsonl", "b.csv", "b.parquet"]):
        expected = (1, 0) if b[0] == "a" else (0, 1)
        assert get_match_counts(run_cli_json("compare", a, b, "--key", "id"))[:2] == expected, (a, b)


def test_timestamps_are_compared_to_the_nanosecond_and_digits_are_not_dates():
    early, late = (f"2026-03-01T00:00:00.00000000{digit}Z" for digit in (1, 2))
    write_input_file("a.jsonl", [{"id": early, "v": early}, {"id": late, "v": early}, {"id": "c", "v": "20260301"}])
    same_time = early.replace("Z", "+00:00")
    write_input_file("b.jsonl", [{"id": early, "v": same_time}, {"id": late, "v": late}, {"id": "c", "v": "2026060"}])
    assert get_match_counts(run_cli_json("compare", "a.jsonl", "b.jsonl", "--key", "id")) == (1, 2, 0, 0)


def test_nan_and_infinity_are_not_null():
    sides = {"a.parquet": [nan, nan, inf, inf], "b.parquet": [nan, None, inf, -inf]}
    for name, values in sides.items():
        write_input_file(name, encode_parquet_file([{"id": key, "n": [value]} for key, value in enumerate(values)]))
    assert get_match_counts(run_cli_json("compare", *sides, "--key", "id")) == (2, 2, 0, 0)


def test_two_undecodable_sources_raise_an_error():
    with pytest.raises(StreamdqError, match=r"no record of either side decodes \(a.jsonl:1"):
        compare_records("one\n", "two\n")


def test_sensitive_values_are_compared_but_not_shown():
    rules = "fields: {email: {sensitive: true}, tags: {sensitive: true}, device.ip: {sensitive: true}}"
    write_input_file("r.yaml", rules)
    a, b = (
        [{"email": f"SECRET{n}", "tags": {f"SECRET{x}": 1}, "device": {"ip": f"SECRET{x}"}} for n in range(x, 100)]
        for x in (0, 1)
    )
    options = ("--key", "email", "--rules", "r.yaml")
    report = compare_records(a, b, *options)
    assert (get_match_counts(report), report["records"]["changed_fields"]["tags"]) == ((0, 99, 1, 0), 99)
    write_input_file("a.csv", "Email,Device.IP,email2\nSECRET1,SECRET,x\n")
    table = run_cli("compare", "a.csv", "b.jsonl", "--rules", "r.yaml").output
    assert "SECRET" not in str(report) + table + run_cli("compare", "a.jsonl", "b.jsonl", *options).output


def test_a_field_that_is_hidden_on_one_side_reports_no_value_frequencies():
    write_input_file("r.yaml", "fields: {email: {sensitive: true}}")
    write_input_file("a.jsonl", [{"email": "SECRET", "note": "SECRET"}] * 50)
    write_input_file("b.jsonl", [{"email": "other", "note": "SECRET"}] * 50)
    result = run_cli("compare", "a.jsonl", "b.jsonl", "--rules", "r.yaml")
    assert (result.exit_code, "SECRET" in result.output) == (0, False)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("a.jsonl a.jsonl --key Id", "no record of a.jsonl has the key Id; did you mean 'id'"),
        ("a.jsonl a.jsonl --key imp[].id", "lies in a list"),
        ("a.jsonl a.jsonl --earlier 1d", "--earlier needs --since"),
        ("a.jsonl a.jsonl --earlier 1d --last 1h", "select from a topic"),
        ("- -", "only one"),
        ("a.yaml b.yaml", "need a SOURCE"),
        ("a.yaml b.yaml a.jsonl --key id", "--key is for two sources"),
    ],
)
def test_invalid_arguments_are_reported(arguments, cause):
    write_input_file("a.jsonl", [{"id": 1}])
    with pytest.raises((StreamdqError, click.UsageError), match=cause):
        run_cli("compare", *arguments.split())


def test_topic_periods_and_a_topic_with_a_file_are_compared(kafka):
    now_ms = get_now_ms()
    old_records = [Record({"n": n, "price": 1}, b"%d" % n, [], now_ms - 150 * 60_000) for n in range(100)]
    new_records = [Record({"n": n, "price": None}, b"%d" % n, [], now_ms - 30 * 60_000) for n in range(98)]
    with closing(Broker(kafka)) as broker:
        broker.create_topic(topic := broker.generate_unique_name(), 1)
        broker.produce_records(topic, old_records + new_records)
        source, options = f"kafka:{topic}", ("--kafka", kafka, "--last", "1h")
        periods_report = run_cli_json("compare", source, source, *options, "--earlier", "2h", "--key", "$key")
        explicit_range_report = run_cli_json("compare", source, source, *options, "--a-until", "2h")
        file = write_input_file("a.jsonl", [{"n": n} for n in range(98)])
        file_report = run_cli_json("compare", file, source, *options, "--key", "n")
    assert get_significant_differences(periods_report) == [("null_rate", "price")]
    assert get_significant_differences(explicit_range_report) == [("null_rate", "price")]
    assert get_match_counts(periods_report) == (0, 98, 2, 0)
    assert periods_report["records"]["examples"]["missing"][0]["a"] == f"{topic}:0:98"
    assert (get_match_counts(file_report), file_report["differs"]) == ((98, 0, 0, 0), False)


def test_ignoring_the_kafka_key_keeps_a_field_named_key():
    report = compare_records([{"id": 1, "key": "a"}], [{"id": 1, "key": "b"}], "--key", "id", "--ignore", "$key")
    assert report["records"]["changed_fields"] == {"key": 1}


def test_a_file_compares_with_a_query():
    with closing(sqlite3.connect("a.db")) as database:
        database.executescript("create table t (id, at); insert into t values (1, '2026-01-02'), (2, '2020-01-01')")
    query = ("--query", "select id from t where at >= :since", "--since", "2026-01-01")
    write_input_file("a.jsonl", [{"id": 1}])
    report = run_cli_json("compare", "a.jsonl", "sql:sqlite:///a.db", *query, "--key", "id")
    assert get_match_counts(report) == (1, 0, 0, 0)
