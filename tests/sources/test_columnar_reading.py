"""A file that is read as columns gives the same results as its records do one by one."""

import io
import pickle
import random
from dataclasses import replace
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path

import polars as pl
import pytest

from streamdq.core.engine import Engine
from streamdq.core.errors import StreamdqError
from streamdq.core.lazy_values import LazyValues
from streamdq.sources import csv
from streamdq.sources.files import Input
from streamdq.sources.rows import Row
from tests.core.helpers import build_engine, extract_messages
from tests.sources.support import encode_avro_file, open_file_source

CSV_RULES = """
fields:
  id: {type: string, required: true, unique_within: 1h}
  price: {type: number, min: 0}
  count: {type: integer, max: 5}
  amount: {type: decimal, max: 5}
  at: {type: timestamp, min: '2026-01-02T00:00:00Z'}
  device.ip: {type: string, max_length: 3, sensitive: true}
checks:
  sampled: {field: id, pattern: '^a', sample: 50%}
"""
NUMBERS = ["1", "7", "-3", "-0", "007", "12.5", "-0.25", "1.50", "9" * 45, "", "NA"]
IRREGULAR_NUMBERS = [" 8 ", " ", "1e3", "+4", "$1 234.50", "(1.00)", ".5", "5.", "nan", "\u0663", "0x10", "1_0"]
DATES = ["2026-01-01", "2026-01-03T10:00:00Z", "2026-01-01 23:59:59.123456789-01:00", "2026-02-30", "", "NA"]
IRREGULAR_DATES = ["13/01/2026", "Jan 1, 2026", " 2026-01-01 ", "2026-01-01 10:00 PM", "2026-01-01T10", " "]
TEXTS = ["a", "abcd", "", "NA", " ", "é", "\ufeffa", "x^", "#a", "a\0", "a\\", "\u2028", "a\x0b"]
QUOTED_TEXTS = ['"', '""', 'a"b', "a,b", "a;b", "a\tb", "a\nb", "a\r\nb", "\n", '",\n"']
IRREGULAR_LINES = ["", "  ", ",,,,,,", "a,1", "a,1,1,1,,,,", "a,1,1,1,,,,x", 'a"b,1,1,1,,,', "a\rb", '"a\rb",1,1,1,,,']
FATAL_LINES = ['"a"b,1,1,1,,,', '"a,1,1,1,,,', "\udcff,1,1,1,,,", "a,1,1,1,03/02/26,,"]


def generate_csv(rng, row_count=120):
    """Return a file's content, and the options to read it with."""
    delimiter, line_end = rng.choice(",,;\t|"), rng.choice(["\n", "\n", "\r\n", "\r\n", "\r"])
    decimal_separator, irregular_rate = rng.choice("..,"), rng.choice([0, 0.05])
    texts = TEXTS + QUOTED_TEXTS * rng.randrange(2)
    quote_rate = rng.choice([0, 0, 0.3, 1])

    def choose_cell(plain_cells, irregular_cells):
        return rng.choice(irregular_cells if rng.random() < irregular_rate else plain_cells)

    def format_cell(cell):
        needs_quotes = rng.random() < quote_rate or any(character in cell for character in f'"\r\n{delimiter}')
        return '"' + cell.replace('"', '""') + '"' if needs_quotes else cell

    lines = [*["A title"] * rng.randrange(2), "ID,Price,count,amount,at,device.ip,note".replace(",", delimiter)]
    for _ in range(row_count):
        numbers = [choose_cell(NUMBERS, IRREGULAR_NUMBERS).replace(".", decimal_separator) for _ in range(3)]
        record_id = rng.choice(texts) + rng.choice(["", str(rng.randrange(100))])
        cells = [record_id, *numbers, choose_cell(DATES, IRREGULAR_DATES), *rng.choices(texts, k=2)]
        lines.append(delimiter.join(map(format_cell, cells)))
    for line in rng.choices(IRREGULAR_LINES, k=rng.randrange(3)) + rng.choices(FATAL_LINES, k=rng.random() < 0.15):
        lines.insert(rng.randrange(2, len(lines) + 1), line.replace(",", delimiter))
    content = line_end.join(lines) + line_end * rng.randrange(3)
    return content.encode(errors="surrogateescape"), {"nulls": rng.choice([(), ("NA", "\udcff")])}


def evaluate_file(rules, name, options, transform_batch):
    """Return each record's position, value, sampled bytes, messages and checked rules, or the error."""
    source, results = open_file_source(name, **options), []
    engine = Engine(rules, source.format)
    try:
        for verdicts in engine.evaluate_and_deduplicate(map(transform_batch, source.batches(rules))):
            batch = verdicts.batch
            checked_flags = zip(*(outcome.checked.tolist() for outcome in verdicts.outcomes.values()), strict=True)
            values = [value._replace(update_cells=None) if isinstance(value, Row) else value for value in batch.values]
            columns = map(repr, values), source.format.as_bytes(batch.values), extract_messages(verdicts)
            results += zip(batch.offsets, *columns, checked_flags, strict=True)
    except StreamdqError as error:
        return str(error)
    return results


class LazyBatchCounter:
    """Passes each batch through pickle, as for a worker process, and checks that lazy values can be sliced."""

    count = 0

    def __call__(self, batch):
        batch = pickle.loads(pickle.dumps(batch))
        if isinstance(batch.values, LazyValues):
            self.count += 1
            all_values = list(map(repr, batch.values))
            assert list(map(repr, batch.values[1:])) == all_values[1:]
            assert repr(batch.values[-1]) == all_values[-1]
        return batch


def test_csv_blocks_match_the_csv_module(monkeypatch):
    rules, counter, error_count = build_engine(CSV_RULES).rules, LazyBatchCounter(), 0
    for seed in range(25):
        content, options = generate_csv(random.Random(seed))
        Path("a.csv").write_bytes(content)
        with monkeypatch.context() as patch:
            patch.setattr("streamdq.sources.csv.CsvRows.from_block", lambda *_: None)
            expected = evaluate_file(rules, "a.csv", options, replace)
        with monkeypatch.context() as patch:
            patch.setattr("streamdq.sources.files.MAX_BATCH_RECORDS", 40)
            patch.setattr("streamdq.sources.csv_blocks._MIN_BLOCK_LINES", 1)
            assert evaluate_file(rules, "a.csv", options, counter) == expected, seed
        error_count += isinstance(expected, str)
    assert counter.count > 25
    assert 0 < error_count < 10


def test_blank_rows_are_not_kept_for_format_detection(monkeypatch):
    monkeypatch.setattr("streamdq.sources.files.MAX_BATCH_RECORDS", 10)
    stored_counts, store_block = [], csv._BlockReader._store_block

    def count_stored_blocks(reader, block):
        stored_counts.append(len(reader._previewed_blocks))
        return store_block(reader, block)

    monkeypatch.setattr(csv._BlockReader, "_store_block", count_stored_blocks)
    Path("a.csv").write_text("id,price\n" + "a,1\n" * 150 + "\n" * 1000 + '"b\nc",-1\n' + ",\n" * 1000 + "d,2\n")
    results = evaluate_file(build_engine("fields: {price: {min: 0}}").rules, "a.csv", {}, replace)
    assert [line_number for line_number, *_ in results] == [*range(2, 152), 1152, 2154]
    assert max(stored_counts) < 20


PARQUET_RULES = """
fields:
  id: {required: true, unique_within: 1h}
  id.missing: {type: string}
  price: {type: number, min: 0, max: 100}
  name: {type: integer}
  device: {type: object, required: true}
  device.ip: {type: string, required: true, max_length: 1}
  device.missing: {type: string, required: true}
  device.size.width: {type: integer, required: true, min: 0}
"""
PARQUET_TYPED_RULES = """
  at: {type: timestamp, min: '2026-01-01T00:00:00Z'}
  day: {type: string, pattern: '^2026'}
  ratio: {type: decimal, max: 0.1}
  amount: {type: decimal, max: 1}
  items: {type: list, required: true}
  items[].price: {type: number, required: true, min: 0}
  items[].tags[]: {type: string, required: true, max_length: 1}
  items[].missing[]: {type: string}
"""
FLOATS = [0.0, -0.0, 0.1, -1.5, 1e-5, 1.5e-7, 1e15, 1e16, 1.2345e300, 5e-324, float("nan"), float("inf")]
STRINGS = ["", "a", "e+", "".join(map(chr, range(256))), "\u2028\U0001f600"]
DEVICE_TYPE = pl.Struct({"ip": pl.String, "size": pl.Struct({"width": pl.Int32})})
JSON_COLUMNS = {"id": pl.UInt64, "price": pl.Float64, "name": pl.String, "*": pl.Boolean, "device": DEVICE_TYPE}
TYPED_COLUMNS = {"at": pl.Datetime("ms", "UTC"), "day": pl.Date, "ratio": pl.Float32, "amount": pl.Decimal(10, 2)}
TYPED_COLUMNS["items"] = pl.List(pl.Struct({"price": pl.Float64, "tags": pl.List(pl.String)}))


def generate_value(rng, dtype):
    if rng.random() < 0.15:
        return None
    if isinstance(dtype, pl.Struct):
        return {field.name: generate_value(rng, field.dtype) for field in dtype.fields}
    if isinstance(dtype, pl.List):
        return [generate_value(rng, dtype.inner) for _ in range(rng.randrange(3))]
    values_by_type = {
        pl.UInt64: [rng.randrange(300), 2**64 - 1],
        pl.Int32: [-1, 300],
        pl.Float64: [*FLOATS, *(rng.random() * 10.0 ** rng.randrange(-9, 20) for _ in range(9))],
        pl.Float32: [0.1, 0.2],
        pl.String: STRINGS,
        pl.Boolean: [True, False],
        pl.Datetime: [0, int(datetime(2026, 5, 1).timestamp()) * 1000, 10**15],
        pl.Date: [date(2026, 1, 1), date(1, 1, 1)],
        pl.Decimal: [Decimal("0.50"), Decimal("1.01")],
    }
    return rng.choice(values_by_type[dtype.base_type()])


def generate_parquet(rng, columns, row_count=200):
    series = [
        pl.Series(name, [generate_value(rng, dtype) for _ in range(row_count)], dtype)
        for name, dtype in columns.items()
    ]
    pl.DataFrame(series).write_parquet(file := io.BytesIO(), row_group_size=70)
    return file.getvalue()


@pytest.mark.parametrize(
    ("columns", "field_rules"),
    [(JSON_COLUMNS, PARQUET_RULES), (JSON_COLUMNS | TYPED_COLUMNS, PARQUET_RULES + PARQUET_TYPED_RULES)],
    ids=["JSON types", "all types"],
)
def test_parquet_columns_match_its_documents(columns, field_rules):
    rules = build_engine(field_rules + "checks: {sampled: {field: price, max: 0, sample: 50%}}").rules
    Path("a.parquet").write_bytes(generate_parquet(random.Random(0), columns))
    expected = evaluate_file(rules, "a.parquet", {}, lambda batch: replace(batch, values=list(batch.values)))
    assert evaluate_file(rules, "a.parquet", {}, counter := LazyBatchCounter()) == expected
    assert (len(expected), counter.count) == (200, 1)


AVRO_RULES = """
fields:
  id: {required: true, unique_within: 1h}
  price: {type: number, min: 0}
  device.address: {type: string, required: true, max_length: 1}
  device.ip: {type: string, max_length: 0}
  device.os: {type: string, one_of: [a]}
checks: {sampled: {field: price, max: 0, sample: 50%}}
"""
DEVICE_FIELDS = [
    {"name": "ip", "type": ["string", "null"]},
    {"name": "os", "type": {"type": "enum", "name": "os", "symbols": ["a", "b"]}},
]
AVRO_JSON_FIELDS = {"id": "long", "price": ["null", "double"], "ratio": "float", "flag": ["null", "boolean"]}
AVRO_JSON_FIELDS["device"] = ["null", {"type": "record", "name": "device", "fields": DEVICE_FIELDS}]
ALIASED_FIELDS = [DEVICE_FIELDS[0] | {"aliases": ["address"]}, DEVICE_FIELDS[1]]
AVRO_ALL_FIELDS = AVRO_JSON_FIELDS | {
    "device": ["null", {"type": "record", "name": "device", "fields": ALIASED_FIELDS}],
    "at": {"type": "long", "logicalType": "timestamp-millis"},
    "tags": {"type": "map", "values": {"type": "array", "items": ["null", "int", "bytes"]}},
    "hash": {"type": "fixed", "name": "hash", "size": 2},
}


def generate_avro(rng, fields, record_count=900):
    def generate_record():
        device = {"ip": generate_value(rng, pl.String()), "os": rng.choice("ab")}
        return {
            "id": rng.choice([rng.randrange(2000), -(2**63)]),
            "price": generate_value(rng, pl.Float64()),
            "ratio": rng.choice([0.1, 3e38, float("nan")]),
            "flag": generate_value(rng, pl.Boolean()),
            "device": rng.choice([None, device, device]),
            "at": rng.randrange(2**41),
            "tags": {key: rng.choices([None, 300, b"\xff"], k=rng.randrange(3)) for key in "ab"[: rng.randrange(3)]},
            "hash": b"\xff\x80",
        }

    records = [generate_record() for _ in range(record_count)]
    return encode_avro_file(records, fields, sync_interval=rng.choice([100, 20_000]), sync_marker=b"s" * 16)


@pytest.mark.parametrize("fields", [AVRO_JSON_FIELDS, AVRO_ALL_FIELDS], ids=["JSON types", "all types"])
def test_avro_columns_match_its_record_decoder_even_if_the_file_is_corrupt(fields, monkeypatch):
    rules, rng, counter = build_engine(AVRO_RULES).rules, random.Random(0), LazyBatchCounter()
    monkeypatch.setattr("streamdq.sources.avro_blocks.MAX_BATCH_RECORDS", 500)
    original_content, error_count = generate_avro(rng, fields), 0
    for corrupt_byte_count in (0, *[1] * 8):
        content = bytearray(original_content)
        for offset in rng.sample(range(1000, len(content)), corrupt_byte_count):
            content[offset] ^= rng.randrange(1, 256)
        Path("a.avro").write_bytes(content)
        with monkeypatch.context() as patch:
            patch.setattr("streamdq.sources.avro_blocks.build_record_splitter", lambda *_: None)
            expected = evaluate_file(rules, "a.avro", {}, replace)
        assert evaluate_file(rules, "a.avro", {}, replace if corrupt_byte_count else counter) == expected
        error_count += isinstance(expected, str)
    assert counter.count == 2
    assert error_count


def test_an_avro_record_that_is_too_large_to_skip_keeps_its_position():
    records = [{"id": index % 3, "text": "x" * (5_000_000 if index == 2 else 1)} for index in range(5)]
    Path("a.avro").write_bytes(encode_avro_file(records, {"id": "int", "text": "string"}, sync_interval=10**7))
    results = evaluate_file(build_engine("fields: {id: {unique_within: 1h}}").rules, "a.avro", {}, replace)
    assert [(position, value) for position, value, *_ in results] == [(n + 1, repr({"id": n % 3})) for n in range(5)]


def test_line_blocks_split_like_splitlines_at_any_chunk_size(monkeypatch):
    rng, path = random.Random(0), Path("a.jsonl")
    for _ in range(300):
        content = b"".join(rng.choices([b"{}", b"x", b" ", b"\n", b"\n", b"\r\n", b"\r"], k=rng.randrange(30)))
        path.write_bytes(content)
        for name in ("_CHUNK_BYTES", "MAX_BATCH_BYTES", "MAX_BATCH_RECORDS"):
            monkeypatch.setattr(f"streamdq.sources.files.{name}", rng.randrange(3, 20))
        blocks = list(Input(path, None).iter_line_blocks())
        lines = [pair for block in blocks for pair in zip(block.line_numbers, block.split_lines(), strict=True)]
        assert lines == list(enumerate(content.splitlines(keepends=True), 1))
        assert [line for block in blocks for line in block.strip_lines()] == [line.strip() for _, line in lines]
