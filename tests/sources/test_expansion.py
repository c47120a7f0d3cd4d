"""Small files that expand to far more than their size. Each runs in a command, whose peak memory is measured."""

import gzip
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest

from streamdq.core.errors import StreamdqError
from streamdq.formats.avro import decompression
from streamdq.formats.binary import encode_long
from tests.core.helpers import build_engine
from tests.harness.memory import RUN_CLI, run_and_measure
from tests.sources.support import encode_avro_file, encode_parquet_file, get_source_failed_rules, read_documents

RULES = "fields: {id: {required: true}}"
MEGABYTE = 1_000_000
DATA_DIRECTORY = Path(__file__).parent / "data"  # written by pyarrow
# The peak of a process includes that of its parent at the fork, so a small process starts the command.
MEASURING_PROGRAM = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def get_refusal_in_bounded_memory(file_name, content):
    Path(file_name).write_bytes(content)
    Path("rules.yaml").write_text(RULES)
    command = [sys.executable, "-c", MEASURING_PROGRAM, sys.executable, "-m", "streamdq", "check", "rules.yaml"]
    result = subprocess.run([*command, file_name], capture_output=True, text=True)
    assert int(result.stdout) * 1024 < 600 * MEGABYTE
    return result.stderr


def encode_avro_block(field_type, data, codec="null"):
    header = encode_avro_file([], {"id": field_type}, codec=codec)
    return header + encode_long(1) + encode_long(len(data)) + data + header[-16:]


def encode_repeated_parquet(expression, row_count, **settings):
    return encode_parquet_file(pl.select(id=pl.repeat(expression, row_count)), row_group_size=row_count, **settings)


@pytest.mark.parametrize("codec", ["null", "deflate", "bzip2", "xz", "snappy", "zstandard", "lz4"])
def test_every_avro_codec_is_read_up_to_the_block_limit(codec, monkeypatch):
    content = encode_avro_file([{"id": "x" * 1000}] * 2500, {"id": "string"}, codec=codec, sync_interval=10**9)
    assert get_source_failed_rules(RULES, "a.avro", content) == [[]] * 2500
    monkeypatch.setattr(decompression, "MAX_BLOCK_BYTES", 2 * MEGABYTE)
    with pytest.raises(StreamdqError, match="a block is over the limit of 2 MB"):
        get_source_failed_rules(RULES, "a.avro", content)


def test_an_avro_block_of_gigabytes_is_refused():
    content = encode_avro_block("string", decompression.zstd.compress(bytes(10 * MEGABYTE)) * 300, "zstandard")
    assert "a block is over the limit of 100 MB" in get_refusal_in_bounded_memory("a.avro", content)


@pytest.mark.parametrize(
    ("field_type", "size_bytes"),
    [("string", 17 * MEGABYTE), ("string", 33 * MEGABYTE), ({"type": "array", "items": "boolean"}, 2 * MEGABYTE)],
)
def test_an_avro_record_over_the_limit_is_refused(field_type, size_bytes):
    content = encode_avro_block(field_type, encode_long(size_bytes) + bytes(size_bytes))
    with pytest.raises(StreamdqError, match="a record is over the limit of 16 MB or 1,000,000 values"):
        get_source_failed_rules(RULES, "a.avro", content)


def test_an_avro_block_larger_than_the_read_window_is_read_whole():
    content = encode_avro_file([{"id": "x" * 7 * MEGABYTE}] * 6, {"id": "string"}, sync_interval=10**9)
    assert get_source_failed_rules(RULES, "a.avro", content) == [[]] * 6


def test_avro_strings_that_json_escapes_sixfold_are_checked_in_bounded_memory():
    texts = [suffix.rjust(15_990_000, "\x01") for suffix in ("a", "b", "\N{SNOWMAN}", "\N{ROCKET}", "a")]
    content = encode_avro_file([{"id": text} for text in texts], {"id": "string"}, codec="deflate", sync_interval=10**9)
    Path("a.avro").write_bytes(content)
    Path("rules.yaml").write_text("fields: {id: {required: true, unique_within: 1h}}")
    output, peak_megabytes = run_and_measure(RUN_CLI, "check", "rules.yaml", "a.avro", "--json")
    assert peak_megabytes < 600
    assert json.loads(output).items() >= {"records": 5, "quarantined": 1}.items()


def test_an_avro_header_over_the_limit_is_refused():
    with pytest.raises(StreamdqError, match="its header is over the limit of 4 MB"):
        get_source_failed_rules(RULES, "a.avro", b"Obj\x01" + encode_long(1) + encode_long(10**10))


def test_a_parquet_dictionary_that_expands_to_gigabytes_is_refused():
    content = encode_repeated_parquet(pl.lit("x" * MEGABYTE, pl.Categorical), 5000, statistics=False)
    assert "row group 1 expands past the limit of 2 GB" in get_refusal_in_bounded_memory("a.parquet", content)


def test_a_parquet_page_that_needs_too_much_memory_is_refused():
    content = (DATA_DIRECTORY / "long_list.parquet").read_bytes()  # one list of 100 million zeros, in 602 bytes
    assert "exceeded the memory limit of 400 MB" in get_refusal_in_bounded_memory("a.parquet", content)


@pytest.mark.parametrize(
    "value", ["x" * 17 * MEGABYTE, [None] * 2_100_000, [{"a": ["x" * 9 * MEGABYTE]}] * 2], ids=type
)
def test_a_parquet_row_over_the_limit_is_refused(value):
    with pytest.raises(StreamdqError, match="row 2 expands past the limit of 16 MB"):
        get_source_failed_rules(RULES, "a.parquet", encode_parquet_file({"id": [None, value]}))


def test_a_parquet_row_group_of_many_slices_is_read_whole_and_in_order():
    ids = [None if index % 7 == 0 else index for index in range(800)]
    frame = pl.DataFrame({"id": ids, "padding": [os.urandom(50_000).hex() for _ in ids]})
    frame.write_parquet(file := io.BytesIO(), compression="uncompressed", row_group_size=500)
    expected_rules = [["id.required"] if value is None else [] for value in ids]
    rules = "fields: {id: {required: true}, padding: {required: true}}"
    assert get_source_failed_rules(rules, "a.parquet", file.getvalue()) == expected_rules


def test_repeated_values_do_not_count_towards_the_limit_of_a_parquet_lookup_table():
    Path("ids.parquet").write_bytes(encode_repeated_parquet(1, 4_000_000))
    build_engine("fields: {id: {type: integer, in_file: {path: ids.parquet, column: id}}}")


def test_a_parquet_lookup_table_that_expands_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr("streamdq.config.keywords.lookup_files._MAX_COLUMN_BYTES", 2 * MEGABYTE)
    pl.DataFrame({"id": [str(index) + "x" * 100_000 for index in range(50)]}).write_parquet(
        "ids.parquet", statistics=False
    )
    with pytest.raises(StreamdqError, match="'id' expands past the limit of 2 MB"):
        build_engine("fields: {id: {type: string, in_file: {path: ids.parquet, column: id}}}")


def test_gzipped_parquet_is_copied_to_disk_only_up_to_the_limit(monkeypatch):
    monkeypatch.setattr("streamdq.sources.parquet._MAX_COPY_BYTES", 1000)
    content = gzip.compress(encode_parquet_file(pl.DataFrame({"id": range(5000)})))
    assert get_source_failed_rules(RULES, "a.parquet.gz", content) == [[]] * 5000  # its expansion ratio is low
    monkeypatch.setattr("streamdq.sources.parquet._MAX_COPY_BYTES", 2 * MEGABYTE)
    with pytest.raises(StreamdqError, match="expands past the limit of 2 MB and 100 times its gzipped size"):
        get_source_failed_rules(RULES, "a.parquet.gz", gzip.compress(b"PAR1" + bytes(10 * MEGABYTE)))


def test_a_gzipped_csv_row_that_never_ends_is_refused():
    content = gzip.compress(b"id\n") + gzip.compress((b'"' + b"x" * 1000 + b'\n",') * 10_000) * 300
    assert "a row is over the limit of 16 MB" in get_refusal_in_bounded_memory("a.csv.gz", content)


def test_a_csv_row_with_too_many_cells_is_refused():
    with pytest.raises(StreamdqError, match=r"a\.csv:2: a row is over the limit of 1,000,000 cells"):
        get_source_failed_rules(RULES, "a.csv", "id\n" + "," * 1_000_000 + "\n")


@pytest.mark.parametrize("field_name", ["*", "^a.*$"])
def test_a_parquet_struct_field_named_like_a_pattern_is_read(field_name):
    struct = {field_name: "x", "b": "y"}
    content = encode_parquet_file(pl.DataFrame({"id": [struct], "items": [[struct]]}))
    assert read_documents("a.parquet", content) == [{"id": struct, "items": [struct]}]
