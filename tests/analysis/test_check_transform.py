"""`streamdq check` applies transforms and masks to every kind of file."""

import io
import json
from pathlib import Path

import fastavro
import polars as pl
import pytest
from click.testing import CliRunner

from streamdq.cli import streamdq
from tests.core.transform.support import MASK_KEY, compute_hash
from tests.formats.support import build_record_schema

RULES = """
transform: ['id = lower(id)', 'price = price / 2']
fields:
  id:    {type: string, unique_within: 1h}
  price: {type: number, min: 0}
  ip:    {mask: hash}
"""
RECORDS = [
    {"id": "A", "price": 3.0, "ip": "x"},
    {"id": "a", "price": 1.0, "ip": "y"},
    {"id": "b", "price": 0.0, "ip": None},
]
CLEAN_RECORDS = [{"id": "a", "price": 1.5, "ip": compute_hash("x")}, RECORDS[2]]


@pytest.fixture(autouse=True)
def prepare_environment(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STREAMDQ_MASK_KEY", MASK_KEY)


def run_check(data, *flags, rules, name="data.jsonl"):
    Path("rules.yaml").write_text(rules)
    Path(name).write_bytes(data)
    return CliRunner().invoke(streamdq, ["check", "rules.yaml", name, *flags], standalone_mode=False)


def encode_file(suffix, records=RECORDS):
    buffer = io.BytesIO()
    if suffix == "avro":
        fastavro.writer(buffer, build_record_schema(id="string", price="double", ip=["null", "string"]), records)
    else:
        getattr(pl.DataFrame(records), {"jsonl": "write_ndjson"}.get(suffix, f"write_{suffix}"))(buffer)
    return buffer.getvalue()


def read_json_lines(name):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


@pytest.mark.parametrize(("suffix", "processes"), [("jsonl", "2"), ("parquet", "1"), ("avro", "1")])
def test_clean_records_are_changed_and_failing_ones_are_not(suffix, processes):
    flags = "--clean", "clean.jsonl", "--failing", "failing.jsonl", "--processes", processes
    run_check(encode_file(suffix), *flags, rules=RULES, name=f"data.{suffix}")
    assert read_json_lines("clean.jsonl") == CLEAN_RECORDS
    [failing] = read_json_lines("failing.jsonl")
    assert json.loads(failing["value"]) == RECORDS[1]
    assert failing["violations"][0]["message"].startswith('id is "a", a duplicate')


@pytest.mark.parametrize("suffix", ["csv", "parquet", "avro"])
def test_a_field_that_a_transform_sets_needs_no_column(monkeypatch, suffix):
    monkeypatch.delenv("STREAMDQ_MASK_KEY")
    rules = RULES.replace("]", ", 'net = price - 1']") + "  net: {type: number, required: true, min: -0.5}"
    report = json.loads(run_check(encode_file(suffix), "--json", rules=rules, name=f"data.{suffix}").stdout)
    failed_counts = {name: counts["failed"] for name, counts in report["rules"].items() if counts["failed"]}
    assert failed_counts == {"id.unique_within": 1, "net.min": 1}


def test_changed_cells_have_the_notation_of_their_file():
    rules = """
    transform: [price = price / 2, "day = day + interval '1 day'", "device.os = coalesce(device.os, 'other')"]
    fields: {price: {type: number}, day: {type: timestamp}, device.os: {type: string}, user.ip: {mask: remove}}
    """
    data = b'price;day;device.os;user;note\n2,50;31.01.2026;;"{""ip"":""x"",""n"":1}";NA\n'
    run_check(data, "--clean", "clean.csv", "--date-format", "%d.%m.%Y", rules=rules, name="data.csv")
    assert Path("clean.csv").read_text().splitlines()[1] == '1,25;01.02.2026;other;"{""n"":1}";NA'


def test_clean_records_are_not_written_without_a_key(monkeypatch):
    monkeypatch.delenv("STREAMDQ_MASK_KEY")
    result = run_check(encode_file("jsonl"), "--clean", "clean.jsonl", rules=RULES)
    assert "needs a secret key in STREAMDQ_MASK_KEY" in str(result.exception)
    assert not Path("clean.jsonl").exists()


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_removing_an_object_removes_the_columns_inside_it(suffix):
    output_path = Path("clean.csv" if suffix == "csv" else "clean.jsonl")
    data = encode_file(suffix, [{"id": "kept", "user.email": "a@b", "user.phone": "555"}])
    rules = "fields: {id: {type: string}, user: {mask: remove}, user.email: {type: string}}"
    result = run_check(data, "--clean", str(output_path), rules=rules, name=f"data.{suffix}")
    assert result.exception is None
    assert [text in output_path.read_text() for text in ("kept", "a@b", "555")] == [True, False, False]
