"""Properties that every file format must satisfy."""

import csv
import gzip
import io
import json
import random
import re
from contextlib import ExitStack
from unittest.mock import patch

import fastavro
import polars as pl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from streamdq.core.errors import StreamdqError
from tests import oracle
from tests.sources.support import encode_avro_file, encode_json_lines, encode_parquet_file, get_source_failed_rules

COLUMNS = {
    **dict.fromkeys(["id", "day", "code"], pl.String),
    **dict.fromkeys(["at", "count", "parts"], pl.Int64),
    **dict.fromkeys(["price", "floor"], pl.Float64),
    "paid": pl.Boolean,
    "device": pl.Struct({"ip": pl.String}),
    "items": pl.List(pl.Struct({"size": pl.Int64})),
}
AVRO_TYPES = {pl.String: "string", pl.Int64: "long", pl.Float64: "double", pl.Boolean: "boolean"}
PYTHON_TYPES = {pl.String: [str], pl.Int64: [int], pl.Float64: [int, float], pl.Boolean: [bool]}


def to_avro_type(dtype):
    if isinstance(dtype, pl.List):
        return ["null", {"type": "array", "items": to_avro_type(dtype.inner)}]
    if isinstance(dtype, pl.Struct):
        fields = [{"name": field.name, "type": to_avro_type(field.dtype)} for field in dtype.fields]
        return ["null", {"type": "record", "name": f"with_{fields[0]['name']}", "fields": fields}]
    return ["null", AVRO_TYPES[dtype]]


def coerce_to_dtype(value, dtype):
    """Return `value`, with None in place of each part that a column of `dtype` cannot store."""
    if isinstance(dtype, pl.List):
        return [coerce_to_dtype(element, dtype.inner) for element in value] if type(value) is list else None
    if isinstance(dtype, pl.Struct):
        if type(value) is not dict:
            return None
        return {field.name: coerce_to_dtype(value.get(field.name), field.dtype) for field in dtype.fields}
    return value if type(value) in PYTHON_TYPES[dtype] and (type(value) is not int or value < 2**63) else None


def generate_typed_documents(seed, document_count):
    documents = oracle.generate_documents(seed, document_count)
    return [coerce_to_dtype(document, pl.Struct(COLUMNS)) for document in documents]


def to_csv_cell(value):
    return json.dumps(value) if type(value) in (dict, list) else value


def encode_in_all_formats(documents):
    csv_rows = [{name: to_csv_cell(value) for name, value in document.items()} for document in documents]
    avro_fields = {name: to_avro_type(dtype) for name, dtype in COLUMNS.items()}
    return {
        "a.jsonl": encode_json_lines(documents),
        "a.json": json.dumps(documents, indent=1).encode(),
        "a.avro": encode_avro_file(documents, avro_fields, sync_interval=500),
        "a.parquet": encode_parquet_file(documents, COLUMNS, row_group_size=17, compression="uncompressed"),
        "a.csv": pl.DataFrame(csv_rows, COLUMNS | {"device": pl.String, "items": pl.String}).write_csv().encode(),
    }


@settings(max_examples=8, suppress_health_check=list(HealthCheck))
@given(seed=st.integers(0, 10**6), batch_size=st.integers(1, 130))
def test_json_avro_and_parquet_match_the_oracle_at_any_batch_size(seed, batch_size):
    documents = generate_typed_documents(seed, min(10 * batch_size, 120))
    files = encode_in_all_formats(documents)
    expected = oracle.compute_expected_failures(documents)
    with ExitStack() as stack:
        for module in ("files", "parquet"):
            stack.enter_context(patch(f"streamdq.sources.{module}.MAX_BATCH_RECORDS", batch_size))
        for name in ("a.jsonl", "a.json", "a.avro", "a.parquet"):
            failed_rules = get_source_failed_rules(oracle.RULES, name, files[name])
            assert list(map(set, failed_rules)) == expected, name


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.avro", "a.parquet", "a.csv"])
def test_gzip_and_a_missing_suffix_change_no_verdict(name):
    content = encode_in_all_formats(generate_typed_documents(1, 200))[name]
    uncompressed_results = get_source_failed_rules(oracle.RULES, name, content)
    assert len(uncompressed_results) == 200
    assert get_source_failed_rules(oracle.RULES, "unnamed", gzip.compress(content)) == uncompressed_results


def apply_random_corruption(content, rng):
    content = bytearray(content)
    for _ in range(rng.randrange(1, 4)):
        offset = rng.randrange(len(content))
        edge_case_bytes = [b"", b'"', b"\n", b"\r", b"\0", b"[" * 2000, b"9" * 5000, b"\xff" * 9]
        if rng.random() < 0.5:
            content[offset] = rng.randrange(256)
        else:
            content[offset : offset + rng.randrange(3)] = rng.choice(edge_case_bytes)
    return bytes(content[: rng.randrange(len(content))] if rng.random() < 0.1 else content)


def read_reference_records(name, content):
    """Split a file into records without streamdq. Raise if its structure is invalid."""
    text = content.decode(errors="surrogateescape")
    match name:
        case "a.jsonl":
            return [line for line in content.splitlines() if line.strip()]
        case "a.json":
            return json.loads(text, parse_int=str, strict=False)
        case "a.avro":
            return list(fastavro.reader(io.BytesIO(content)))
        case "a.parquet":
            return pl.read_parquet(content).to_dicts()
        case "a.csv":
            return [row for row in csv.reader(io.StringIO(text, newline=""), strict=True) if any(row)][1:]


def is_json_object(line):
    try:
        return isinstance(json.loads(line.decode(), parse_int=str), dict)
    except ValueError, RecursionError:
        return False


def get_stateless_failures(name, content):
    """Return each record's failed rules, except uniqueness, which depends on the other records."""
    return [set(rules) - {"id.unique_within"} for rules in get_source_failed_rules(oracle.RULES, name, content)]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.avro", "a.parquet", "a.csv"])
def test_a_corrupt_file_is_rejected_or_loses_no_record_and_changes_no_intact_verdict(name):
    original_content = encode_in_all_formats(generate_typed_documents(2, 20))[name]
    original_records = read_reference_records(name, original_content)
    original_failures = get_stateless_failures(name, original_content)
    assert len(original_records) == len(original_failures) == 20
    rng = random.Random(0)
    for _ in range(5 if name == "a.parquet" else 20):  # each Parquet file starts a process
        content = apply_random_corruption(original_content, rng)
        try:
            failures = get_stateless_failures(name, content)
        except StreamdqError as error:
            assert name != "a.jsonl", "a corrupt line must fail only its own record"
            assert re.fullmatch(rf"{re.escape(name)}(:\d+: .+|: not a readable (Avro|Parquet) file: .+)", str(error))
            continue
        records = read_reference_records(name, content)
        assert len(failures) == len(records)
        for record, failed_rules in zip(records, failures, strict=True):
            if record in original_records:
                assert failed_rules == original_failures[original_records.index(record)]
            elif name == "a.jsonl" and not is_json_object(record):
                assert failed_rules == {"decode"}
