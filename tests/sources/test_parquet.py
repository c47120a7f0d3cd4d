"""Parquet files from pyarrow, DuckDB and Polars, and in the layouts of Spark and older writers."""

import io
import json
import re
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import duckdb
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from streamdq.cli import main
from streamdq.core.errors import StreamdqError
from streamdq.core.timestamps import NanosecondDatetime
from streamdq.formats.binary import OutOfRange
from streamdq.formats.parquet.thrift import CompactDecoder, encode_struct
from tests.sources.support import encode_parquet_file, get_source_failed_rules, read_documents

ID_RULES = "fields: {id: {required: true}}"
UUID_TEXT = "123e4567-e89b-12d3-a456-426614174000"
EPOCH_NS = 1_767_225_600_123_456_789
LOCAL_TIME = datetime(2026, 1, 1, 0, 0, 0, 123456)
UTC_TIME = LOCAL_TIME.replace(tzinfo=UTC)
NANOSECOND_TIME = NanosecondDatetime(2026, 1, 1, 0, 0, 0, 123456, nanosecond=789)
WIDE_DECIMAL = Decimal("-" + "1234567" * 10 + "8901.25")


def encode_arrow_table(columns, **settings):
    pq.write_table(pa.table(columns), file := io.BytesIO(), **settings)
    return file.getvalue()


def encode_duckdb_query(query, options=""):
    duckdb.connect().execute(f"copy ({query}) to 'duckdb.parquet' (format parquet{options})")
    return Path("duckdb.parquet").read_bytes()


def rewrite_footer(content, update_metadata):
    """Return `content` with the FileMetaData that `update_metadata` changed in place. Keys are Thrift field ids."""
    footer_offset = len(content) - 8 - int.from_bytes(content[-8:-4], "little")
    schema_selection = {field_id: {} for field_id in range(1, 7)}
    chunk_selection = {3: {field_id: {} for field_id in (4, 5, 6, 7, 9, 11)}}
    selection = {2: schema_selection, 3: {}, 4: {1: chunk_selection, 3: {}}}
    update_metadata(metadata := CompactDecoder(content[footer_offset:-8]).read_struct(selection))
    footer = encode_struct(metadata)
    return content[:footer_offset] + footer + len(footer).to_bytes(4, "little") + b"PAR1"


def assert_same_values(actual, expected):
    """`==` would accept a float for a decimal, or a decimal of another scale."""
    assert {name: repr(value) for name, value in actual.items()} == {
        name: repr(value) for name, value in expected.items()
    }


# By column: its Arrow type, a value to write, and the value that is read if it differs.
ARROW_COLUMNS = {
    "flag": (pa.bool_(), True),
    "int8": (pa.int8(), -128),
    "uint8": (pa.uint8(), 255),
    "uint32": (pa.uint32(), 2**32 - 1),
    "int64": (pa.int64(), -(2**63)),
    "uint64": (pa.uint64(), 2**64 - 1),
    "float16": (pa.float16(), 0.1),
    "float32": (pa.float32(), 0.1),
    "float64": (pa.float64(), 0.1),
    "text": (pa.string(), "é"),
    "large_text": (pa.large_string(), ""),
    "text_view": (pa.string_view(), "a"),
    "category": (pa.dictionary(pa.int8(), pa.string()), "red"),
    "raw": (pa.binary(), b"\xff"),
    "fixed": (pa.binary(16), b"0123456789abcdef"),
    "uuid": (pa.uuid(), UUID(UUID_TEXT).bytes, UUID_TEXT),
    "json": (pa.json_(), '{"a":1}'),
    "nothing": (pa.null(), None),
    "decimal32": (pa.decimal32(9, 2), Decimal("-1234567.80")),
    "decimal64": (pa.decimal64(18, 18), Decimal("0.123456789012345678")),
    "decimal128": (pa.decimal128(38, 0), Decimal("9" * 38)),
    "decimal256": (pa.decimal256(76, 2), WIDE_DECIMAL),
    "date32": (pa.date32(), date(1, 1, 1)),
    "date64": (pa.date64(), date(9999, 12, 31)),
    "time_s": (pa.time32("s"), time(23, 59, 59)),
    "time_us": (pa.time64("us"), time(1, 2, 3, 4)),
    "time_ns": (pa.time64("ns"), 3_723_000_000_001, "01:02:03.000000001"),
    "local_s": (pa.timestamp("s"), datetime(1, 1, 1)),
    "local_ns": (pa.timestamp("ns"), EPOCH_NS, NANOSECOND_TIME),
    "before_epoch": (pa.timestamp("ns"), -1, NanosecondDatetime(1969, 12, 31, 23, 59, 59, 999999, nanosecond=999)),
    "utc_ns": (pa.timestamp("ns", "UTC"), EPOCH_NS, NANOSECOND_TIME.replace(tzinfo=UTC)),
    "named_zone": (pa.timestamp("us", "America/New_York"), UTC_TIME),
    "offset_zone": (pa.timestamp("us", "+05:30"), UTC_TIME),
    "duration_s": (pa.duration("s"), timedelta(days=-1)),
    "durations_ns": (pa.list_(pa.duration("ns")), [1000, -1], [timedelta(microseconds=1), "-PT0.000000001S"]),
    "lists": (pa.list_(pa.large_list(pa.int32())), [[1, None], [], None]),
    "pair": (pa.list_(pa.float32(), 2), [0.1, 0.2]),
    "list_view": (pa.list_view(pa.int32()), [1]),
    "items": (pa.list_(pa.struct({"at": pa.timestamp("us", "-03:00")})), [{"at": UTC_TIME}, None, {"at": None}]),
    "struct": (pa.struct({"a": pa.struct({"b": pa.decimal256(76, 2)})}), {"a": {"b": WIDE_DECIMAL}}),
    "text_keys": (pa.map_(pa.string(), pa.list_(pa.int8())), [("a", [1]), ("b", None)], {"a": [1], "b": None}),
    "repeated_keys": (pa.map_(pa.string(), pa.int8()), [("a", 1), ("a", 2)], {"a": 2}),
    "integer_keys": (pa.map_(pa.int64(), pa.string()), [(-1, "a")], {"-1": "a"}),
    "boolean_keys": (pa.map_(pa.bool_(), pa.int8()), [(True, 1)], {"true": 1}),
    "date_keys": (pa.map_(pa.date32(), pa.int8()), [(date(2026, 1, 1), 1)], {"2026-01-01": 1}),
    "time_keys": (pa.map_(pa.timestamp("ns"), pa.int8()), [(EPOCH_NS, 1)], {"2026-01-01T00:00:00.123456789": 1}),
    "struct_keys": (pa.map_(pa.struct({"x": pa.int8()}), pa.int8()), [({"x": 1}, 1)], {'{"x":1}': 1}),
}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"use_dictionary": False, "data_page_version": "2.0", "compression": "zstd", "write_page_index": True},
        {"use_compliant_nested_type": False, "store_decimal_as_integer": True, "row_group_size": 1},
    ],
    ids=["default", "plain-v2", "legacy"],
)
def test_every_pyarrow_type_is_read_exactly(settings):
    arrays = {
        name: pa.array([None, value, None], arrow_type) for name, (arrow_type, value, *_) in ARROW_COLUMNS.items()
    }
    before, document, after = read_documents("a", encode_arrow_table(arrays, **settings))
    assert_same_values(document, {name: column[-1] for name, column in ARROW_COLUMNS.items()})
    assert before == after == dict.fromkeys(ARROW_COLUMNS)


# By column: a DuckDB expression, and the value that is read.
DUCKDB_COLUMNS = {
    "uuid": (f"'{UUID_TEXT}'::uuid", UUID_TEXT),
    "uuids": (f"['{UUID_TEXT}'::uuid, null]", [UUID_TEXT, None]),
    "json": ("""'{"a":1}'::json""", '{"a":1}'),
    "enum": ("'b'::enum('a', 'b')", "b"),
    "blob": (r"'\xFF'::blob", b"\xff"),
    "tinyint": ("(-1)::tinyint", -1),
    "ubigint": ("18446744073709551615::ubigint", 2**64 - 1),
    "real": ("0.1::real", 0.1),
    "double": ("0.1::double", 0.1),
    "small_decimal": ("(-1.5)::decimal(4, 2)", Decimal("-1.50")),
    "decimal": ("12.345::decimal(18, 3)", Decimal("12.345")),
    "wide_decimal": (f"'-{'9' * 28}.0123456789'::decimal(38, 10)", Decimal(f"-{'9' * 28}.0123456789")),
    "date": ("date '2026-01-01'", date(2026, 1, 1)),
    "time": ("time '01:02:03.000004'", time(1, 2, 3, 4)),
    "timestamp": ("timestamp '2026-01-01 00:00:00.123456'", LOCAL_TIME),
    "timestamp_s": ("timestamp_s '2026-01-01'", datetime(2026, 1, 1)),
    "timestamp_ns": ("timestamp_ns '2026-01-01 00:00:00.123456789'", NANOSECOND_TIME),
    "timestamptz": ("timestamptz '2026-01-01 05:30:00.123456+05:30'", UTC_TIME),
    "interval": ("interval '1 year 2 days 3 seconds'", {"months": 12, "days": 2, "milliseconds": 3000}),
    "array": ("[1, 2]::integer[2]", [1, 2]),
    "map": ("map {2: 'b', 1: null}", {"2": "b", "1": None}),
    "uuid_keys": (f"map {{'{UUID_TEXT}'::uuid: 1}}", {UUID_TEXT: 1}),
    "list_keys": ("map {[1, 2]: 1}", {"[1,2]": 1}),
    "end_of_day": ("time '24:00:00'", OutOfRange("time")),
    "infinite_date": ("date 'infinity'", OutOfRange("date")),
    "nested_year_10000": ("{'valid_to': timestamp '10000-01-01'}", {"valid_to": OutOfRange("timestamp")}),
}


@pytest.mark.parametrize("options", ["", ", parquet_version v2, dictionary_size_limit 1, compression zstd"])
def test_every_duckdb_type_is_read_exactly(options):
    expressions = ", ".join(f'{expression} as "{name}"' for name, (expression, _) in DUCKDB_COLUMNS.items())
    query = f"select {expressions} union all by name select null as uuid"
    document, null_document = read_documents("a", encode_duckdb_query(query, options))
    assert_same_values(document, {name: value for name, (_, value) in DUCKDB_COLUMNS.items()})
    assert null_document == dict.fromkeys(DUCKDB_COLUMNS)


def test_the_types_that_only_polars_writes_are_read_exactly():
    document = {"signed": -(10**37), "unsigned": [2**128 - 1], "enum": "b"}
    dtypes = {"signed": pl.Int128, "unsigned": pl.List(pl.UInt128), "enum": pl.Enum(["a", "b"])}
    assert read_documents("a", encode_parquet_file([document], dtypes)) == [document]


def test_int96_covers_the_years_1_to_9999_and_keeps_nanoseconds():
    times = [datetime.min.replace(tzinfo=UTC), datetime.max.replace(tzinfo=UTC), None]
    columns = {"created_at": times, "history": [times, None, []], "exact": pa.array([EPOCH_NS] * 3, pa.timestamp("ns"))}
    content = encode_arrow_table(columns, flavor="spark", store_schema=False)
    assert pq.ParquetFile(io.BytesIO(content)).schema.column(0).physical_type == "INT96"
    assert read_documents("a", content) == [
        {"created_at": created_at, "history": history, "exact": NANOSECOND_TIME.replace(tzinfo=UTC)}
        for created_at, history in zip(times, columns["history"], strict=True)
    ]
    rules = "fields: {created_at: {type: timestamp, min: 2020-01-01}}"
    assert get_source_failed_rules(rules, "a") == [["created_at.min"], [], []]


def test_uuid_and_json_columns_are_strings():
    content = encode_duckdb_query(f"select '{UUID_TEXT}'::uuid as id, '{{}}'::json as payload")
    assert get_source_failed_rules("fields: {id: {format: uuid}, payload: {type: string}}", "a", content) == [[]]
    Path("ids.parquet").write_bytes(content)
    rules = "fields: {id: {in_file: {path: ids.parquet, column: id}}}"
    assert get_source_failed_rules(rules, "b", f'{{"id": "{UUID_TEXT}"}}\n{{"id": "x"}}') == [[], ["id.in_file"]]


def test_rules_read_a_map_with_integer_keys():
    content = encode_duckdb_query("select map {2: 'b', 1: 'a'} as counts")
    rules = "fields: {counts: {required: true}, counts.1: {one_of: [a]}, counts.2: {one_of: [a]}}"
    assert get_source_failed_rules(rules, "a", content) == [["counts.2.one_of"]]


REQUIRED, OPTIONAL, REPEATED = range(3)
UTF8, MAP, MAP_KEY_VALUE, LIST, ENUM, DECIMAL, TIMESTAMP_MILLIS = 0, 1, 2, 3, 4, 5, 9
INT32, INT64, BYTE_ARRAY = 1, 2, 6


def build_group(repetition, name, child_count, converted_type=None):
    return {3: repetition, 4: name.encode(), 5: child_count, 6: converted_type}


def build_leaf(repetition, name, physical_type, converted_type=None, scale=None):
    return {1: physical_type, 3: repetition, 4: name.encode(), 6: converted_type, 7: scale}


def test_legacy_lists_maps_and_converted_types_are_read():
    required_integer = pa.field("element", pa.int32(), nullable=False)
    integers = pa.list_(required_integer)
    # By column: its Arrow type and value, the legacy schema of the same levels, and the value that is read.
    columns = {
        "two_level": (integers, [1, 2], [(OPTIONAL, 1, LIST), build_leaf(REPEATED, "array", INT32)], [1, 2]),
        "bag": (
            pa.list_(pa.int32()),
            [1, None],
            [(OPTIONAL, 1, LIST), build_group(REPEATED, "bag", 1), build_leaf(OPTIONAL, "array", INT32)],
            [1, None],
        ),
        "structs": (
            pa.list_(pa.int32()),
            [1, None],
            [(OPTIONAL, 1, LIST), build_group(REPEATED, "array", 1), build_leaf(OPTIONAL, "x", INT32)],
            [{"x": 1}, {"x": None}],
        ),
        "thrift": (
            integers,
            [1],
            [(OPTIONAL, 1, LIST), build_group(REPEATED, "thrift_tuple", 1), build_leaf(REQUIRED, "x", INT32)],
            [{"x": 1}],
        ),
        "nested": (
            pa.list_(pa.field("element", integers, nullable=False)),
            [[1], []],
            [(OPTIONAL, 1, LIST), build_group(REPEATED, "array", 1, LIST), build_leaf(REPEATED, "array", INT32)],
            [[1], []],
        ),
        "protobuf": (integers, [1, 2], [(OPTIONAL, 1, None), build_leaf(REPEATED, "x", INT32)], {"x": [1, 2]}),
        "map": (
            pa.map_(pa.binary(), pa.int32()),
            [(b"a", 1)],
            [
                (OPTIONAL, 1, MAP),
                build_group(REPEATED, "map", 2, MAP_KEY_VALUE),
                build_leaf(REQUIRED, "key", BYTE_ARRAY, UTF8),
                build_leaf(OPTIONAL, "value", INT32),
            ],
            {"a": 1},
        ),
        "set": (
            integers,
            [7],
            [(OPTIONAL, 1, MAP_KEY_VALUE), build_group(REPEATED, "map", 1), build_leaf(REQUIRED, "key", INT32)],
            {"7": None},
        ),
        "enum": (pa.binary(), b"RED", [build_leaf(OPTIONAL, "enum", BYTE_ARRAY, ENUM)], "RED"),
        "cents": (pa.binary(), b"\xff\x38", [build_leaf(OPTIONAL, "cents", BYTE_ARRAY, DECIMAL, 2)], Decimal("-2.00")),
        "at": (pa.int64(), 0, [build_leaf(OPTIONAL, "at", INT64, TIMESTAMP_MILLIS)], datetime.fromtimestamp(0, UTC)),
        "invalid": (pa.int32(), 1, [build_leaf(OPTIONAL, "invalid", INT32, UTF8)], 1),
    }
    arrays = {name: pa.array([value, None], arrow_type) for name, (arrow_type, value, _, _) in columns.items()}
    elements = [
        build_group(element[0], name, *element[1:]) if type(element) is tuple else element
        for name, (_, _, column_elements, _) in columns.items()
        for element in column_elements
    ]
    # pyarrow writes none of these layouts, so its schema is replaced.
    schema = [{4: b"spark_schema", 5: len(columns)}, *elements]
    content = rewrite_footer(encode_arrow_table(arrays), lambda metadata: metadata.update({2: schema}))
    document, null_document = read_documents("a", content)
    assert_same_values(document, {name: column[-1] for name, column in columns.items()})
    assert null_document == dict.fromkeys(columns)


def encode_file_with_corrupt_column():
    content = encode_arrow_table({"id": ["a"], "other": ["marker"]}, compression="none", write_statistics=False)
    return content.replace(b"marker", b"\xff" * 6)


def test_only_the_columns_that_rules_read_are_decoded():
    arrays = {name: pa.array([value], arrow_type) for name, (arrow_type, value, *_) in ARROW_COLUMNS.items()}
    content = encode_arrow_table(arrays | {"id": ["a"], "device.ip": ["b"]})
    rules = "fields: {id: {required: true}, device.ip: {type: string}}"
    assert read_documents("a", content, rules) == [{"id": "a", "device.ip": "b"}]
    expressions = "'a' as id, interval 1 day as a, {'valid_to': timestamp '10000-01-01'} as b, 1::variant as c"
    assert get_source_failed_rules(ID_RULES, "a", encode_duckdb_query(f"select {expressions}")) == [[]]
    assert get_source_failed_rules(ID_RULES, "a", encode_file_with_corrupt_column()) == [[]]
    assert read_documents("a", rules="fields: {$key: {required: true}}") == [{}]


def test_the_names_of_the_selected_columns_may_exceed_the_size_of_a_process_argument():
    document = {str(index).rjust(500, "x"): 1 for index in range(300)}
    rules = {"fields": {name: {"required": True} for name in document}}
    assert read_documents("a", encode_parquet_file([document]), rules) == [document]


def test_sampling_hashes_the_columns_that_no_rule_reads():
    content = encode_arrow_table({"id": [None] * 200, "sequence": range(200)})
    failed_rules = get_source_failed_rules("fields: {id: {required: true, sample: 50%}}", "a", content)
    assert 60 < failed_rules.count([]) < 140


def test_whole_record_rules_and_output_files_get_every_column(monkeypatch):
    Path("a.parquet").write_bytes(encode_arrow_table({"id": ["a"], "at": pa.array([EPOCH_NS], pa.timestamp("ns"))}))
    Path("rules.yaml").write_text(ID_RULES)
    monkeypatch.setattr("sys.argv", ["streamdq", "check", "rules.yaml", "a.parquet", "--clean", "clean.jsonl"])
    with pytest.raises(SystemExit, match="0"):
        main()
    assert json.loads(Path("clean.jsonl").read_text()) == {"id": "a", "at": "2026-01-01T00:00:00.123456789"}
    Path("schema.json").write_text('{"required": ["at"], "properties": {"at": {"pattern": "789$"}}}')
    assert get_source_failed_rules("checks: {shape: {json_schema: schema.json}}", "a.parquet") == [[]]


def test_a_value_out_of_range_is_not_replaced_in_the_clean_output(monkeypatch, capsys):
    encode_duckdb_query("select 'a' as id, {'valid_to': [timestamp '10000-01-01']} as other")
    Path("rules.yaml").write_text(ID_RULES)
    monkeypatch.setattr("sys.argv", ["streamdq", "check", "rules.yaml", "duckdb.parquet", "--clean", "clean.jsonl"])
    with pytest.raises(SystemExit, match="2"):
        main()
    assert "duckdb.parquet:1: column 'other' is out of range for timestamp" in capsys.readouterr().err
    assert not Path("clean.jsonl").exists()


@pytest.mark.parametrize(
    ("encode_file", "cause"),
    [
        (encode_file_with_corrupt_column, "column 'other' does not decode"),
        (lambda: encode_duckdb_query("select 1::variant as other"), "column 'other' has the unsupported type VARIANT"),
        (lambda: encode_arrow_table(pa.table([[1], [2]], names=["id", "id"])), "it has two columns named 'id'"),
    ],
)
def test_a_column_that_cannot_be_read_is_named(encode_file, cause):
    with pytest.raises(StreamdqError, match=re.escape(f"a: not a readable Parquet file: {cause}")):
        read_documents("a", encode_file())


@pytest.mark.parametrize(
    ("group_row_count", "cause"),
    [
        (6, "its footer declares 0 rows, but its row groups have 6"),
        (0, "row group 1 declares 0 rows, but column 'id' has 6 values"),
    ],
)
def test_a_footer_that_understates_the_row_count_is_rejected(group_row_count, cause):
    def set_row_counts(metadata):
        metadata[3], metadata[4][0][3] = 0, group_row_count

    with pytest.raises(StreamdqError, match=cause):
        get_source_failed_rules(ID_RULES, "a", rewrite_footer(encode_arrow_table({"id": ["a"] * 6}), set_row_counts))
