import gzip
import re
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import polars as pl
import pytest

from streamdq.core.errors import StreamdqError
from streamdq.sources import parquet_subprocess
from tests.sources.support import (
    encode_avro_file,
    encode_parquet_file,
    get_source_failed_rules,
    get_source_messages,
    read_documents,
)

PRICE_RULES = "fields: {id: {required: true}, price: {type: number, min: 0, max: 1234.5}}"
DAY_RULES = "fields: {day: {type: timestamp, min: 2026-02-01, max: 2026-02-28}}"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", '[{"id": 1, "price": 1234.5}, {"id": 2, "price": -1}]'),
        ("a.json", '{\n"id": 1\n}\n{\n"id": 2, "price": -1\n}'),
        ("a.csv", "id,price\n1,1234.5\n2,-1"),
        ("a.csv", 'Sales report\r\n\r\nID, Price \r\n1,"$1,234.50"\r\n,\r\n2,(1.00)\r\n'),
        ("a.csv", "sep=;\nid;price\n1;1.234,5\n2;-0,5\n"),
        ("a.csv", "id,price\n1,\n2,-1\n".encode("utf-16")),
        ("orders.kafka", '{"id": 1}\n{"id": 2, "price": -1}'),
        ("orders.export", "id,price\n1,1\n2,-1"),
        ("a.tsv", "price\tid\n3\t1\n-1\t2\n"),
    ],
)
def test_equivalent_file_formats_give_the_same_verdicts(name, content):
    assert get_source_failed_rules(PRICE_RULES, name, content) == [[], ["price.min"]]


def test_an_invalid_cell_or_row_fails_only_its_record():
    content = "id,price\n1,text\n2,1,5\n,1\n4,NA\n5\n"
    failed_rules = get_source_failed_rules(PRICE_RULES, "a.csv", content, nulls=("NA",))
    assert failed_rules == [["price.type"], ["decode"], ["id.required"], [], []]


def test_json_in_a_cell_is_limited_to_1000_levels():
    cells = ["[" * depth + "]" * depth for depth in (1000, 1001)]
    content = "\n".join(["tags", *cells])
    assert get_source_failed_rules("fields: {tags: {type: list}}", "a.csv", content) == [[], ["tags.type"]]


def test_an_element_of_a_json_array_is_limited_to_1000_levels():
    def build_array(depth):
        return '[{"id": 1}, {"id": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}]"

    assert get_source_failed_rules(PRICE_RULES, "a.json", build_array(1000)) == [[], ["decode"]]
    for depth in (1001, 1_000_000):
        with pytest.raises(StreamdqError, match="nested more than 1,000 deep"):
            get_source_failed_rules(PRICE_RULES, "a.json", build_array(depth))


def test_the_order_of_day_and_month_comes_from_the_file_or_an_option():
    assert get_source_failed_rules(DAY_RULES, "a.csv", "day\n03/02/2026\n13/03/2026\n") == [[], ["day.max"]]
    assert get_source_failed_rules(DAY_RULES, "a.csv", "day\n03/02/2026\n", date_format="%m/%d/%Y") == [["day.max"]]


def test_files_matching_a_glob_are_read_as_one_source():
    Path("1.jsonl").write_text('{"id": 1}')
    Path("2.jsonl.gz").write_bytes(gzip.compress(b'\n{"id": 1}'))
    record_messages = get_source_messages("fields: {id: {unique_within: 1h}}", "*.jsonl*")
    assert record_messages == [{}, {"id.unique_within": "id is 1, a duplicate of 1.jsonl:1 within 1h"}]


@pytest.mark.parametrize(
    ("rules", "content", "cause"),
    [
        (PRICE_RULES, "id,prize\n1,2\n", "a:1: no column matches the field 'price'; did you mean 'prize'?"),
        (PRICE_RULES, "id,price,price\n1,2,3\n", "a:1: columns 2 and 3 both match 'price'"),
        (PRICE_RULES, 'id,price\n1,"2\n3,4\n', "a:2: unexpected end of data; close the quote"),
        (PRICE_RULES, 'id,price\n1,"1,234"\n', "give --decimal"),
        (PRICE_RULES, b"id,price\ncaf\xe9,1\n", "a:2: not UTF-8 text; give --encoding"),
        (DAY_RULES, "day\n03/02/2026\n", "give --date-format"),
        (PRICE_RULES, '[{"id": 1},\n{"id": }]', "a:2: not valid JSON"),
        (PRICE_RULES, gzip.compress(b'{"id": 1}', mtime=0)[:-5], "a: the gzip data is damaged"),
        (PRICE_RULES, b"PK\x03\x04", "a: a workbook or an archive"),
        (PRICE_RULES, b"PAR1", "a: not a readable Parquet file"),
        (PRICE_RULES, b"Obj\x01", "a: not a readable Avro file"),
    ],
)
def test_an_ambiguous_or_corrupt_file_is_rejected_with_the_cause(rules, content, cause):
    with pytest.raises(StreamdqError, match=re.escape(cause)):
        get_source_failed_rules(rules, "a", content)


def test_a_crash_of_the_parquet_reader_is_an_error_and_not_the_end_of_the_file(monkeypatch):
    program = Path(parquet_subprocess.__file__).read_text().replace("send_message(None)", "__import__('os')._exit(134)")
    Path("crashing.py").write_text(program)
    monkeypatch.setattr(parquet_subprocess, "__file__", "crashing.py")
    with pytest.raises(StreamdqError, match="a: not a readable Parquet file: its reader crashed"):
        get_source_failed_rules(PRICE_RULES, "a", encode_parquet_file([{"id": 1, "price": 1}]))


def test_a_parquet_file_with_unreadable_rows_is_not_treated_as_empty():
    file_content = encode_parquet_file([{"id": index, "price": index} for index in range(5000)])
    footer = file_content[-8 - int.from_bytes(file_content[-8:-4], "little") :]
    with pytest.raises(StreamdqError, match="a: not a readable Parquet file"):
        get_source_failed_rules(PRICE_RULES, "a", b"PAR1" + footer)


def test_an_avro_file_truncated_inside_a_block_is_rejected():
    file_content = encode_avro_file([{"id": 1, "price": 1}], {"id": "int", "price": "int"})
    with pytest.raises(StreamdqError, match="a: not a readable Avro file: it is truncated"):
        get_source_failed_rules(PRICE_RULES, "a", file_content + b"\x80")


def test_avro_header_metadata_may_be_any_bytes():
    content = encode_avro_file([{"id": 1, "price": -1}], {"id": "int", "price": "int"}, metadata={"checksum": "mark"})
    assert get_source_failed_rules(PRICE_RULES, "a", content.replace(b"mark", b"\xd7\xff\xfe\0")) == [["price.min"]]


def test_an_avro_file_yields_only_the_fields_that_rules_read():
    content = encode_avro_file([{"id": 1, "price": 2, "note": "a"}], {"id": "int", "price": "int", "note": "string"})
    assert read_documents("a", content, PRICE_RULES) == [{"id": 1, "price": 2}]
    assert read_documents("a") == [{"id": 1, "price": 2, "note": "a"}]


def test_an_avro_file_with_an_invalid_decimal_type_is_read():
    decimal_type = {"type": "bytes", "logicalType": "decimal", "precision": 2, "scale": 1}
    content = encode_avro_file([{"price": Decimal("0.7")}], {"price": decimal_type})
    assert read_documents("a", content.replace(b'"scale": 1', b'"scale": 3')) == [{"price": b"\7"}]


def test_a_float32_is_read_as_its_shortest_decimal_representation():
    rules = "fields: {a: {max: 0.1}, 'b[]': {max: 0.1}, c.d: {max: 0.1}, e.d: {max: 0.1}}"
    records = [{"a": value, "b": [value], "c": {"d": value}, "e": {"d": value}} for value in (0.1, 0.10000001)]
    columns = {
        "a": pl.Float32,
        "b": pl.List(pl.Float32),
        "c": pl.Struct({"d": pl.Float32}),
        "e": pl.Map(pl.String, pl.Float32),
    }
    map_type = {"type": "map", "values": "float"}
    fields = {"a": "float", "b": {"type": "array", "items": "float"}, "c": map_type, "e": map_type}
    for content in (encode_parquet_file(records, columns), encode_avro_file(records, fields)):
        assert get_source_failed_rules(rules, "a", content) == [[], ["a.max", "b[].max", "c.d.max", "e.d.max"]]


def test_a_time_out_of_range_fails_only_its_own_record():
    records = [{"day": int(datetime(2026, 2, 3, tzinfo=UTC).timestamp() * 1000)}, {"day": 2**63 - 1}]
    avro_content = encode_avro_file(records, {"day": {"type": "long", "logicalType": "timestamp-millis"}})
    for content in (avro_content, encode_parquet_file(pl.DataFrame(records).cast(pl.Datetime("ms", "UTC")))):
        assert get_source_failed_rules(DAY_RULES, "a", content) == [[], ["day.type"]]


def test_a_decimal_compares_as_a_number():
    records = [{"id": 1, "price": Decimal(value)} for value in ("1234.50", "1234.51")]
    decimal_type = {"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2}
    avro_content = encode_avro_file(records, {"id": "int", "price": decimal_type}, codec="deflate")
    for content in (encode_parquet_file(records), avro_content):
        assert get_source_failed_rules(PRICE_RULES, "a", content) == [[], ["price.max"]]
