"""`variants` gives the same verdicts in every source, whose columns may cover only some cases."""

import json
import random
import sqlite3
from contextlib import closing

import polars as pl
import pytest

from streamdq.core.errors import StreamdqError
from streamdq.sources.csv_blocks import CsvRows
from tests.formats.support import build_record_schema, create_avro_format, encode_avro_record, evaluate_values
from tests.monitoring.scheduled.support import run_cli
from tests.sources.support import encode_avro_file, encode_json_lines, encode_parquet_file, get_source_messages

RULES = """
fields:
  type: {type: string}
variants:
  by: type
  cases:
    sale:
      fields:
        id: {type: integer, required: true, unique_within: 1h}
        code: {type: string, one_of: ['1', '2']}
        card: {type: string, sensitive: true, max_length: 3}
    view:
      fields:
        id: {type: integer, max: 150}
        card: {type: string, min_length: 3}
      checks:
        odd_id: {sql: id % 2 = 1}
    refund:
      fields:
        reason: {type: string, required: true}
"""
LIST_RULES = RULES.replace("        code:", "        sizes[]: {type: integer, min: 1}\n        code:")
FIELDS = {"type": ["null", "string"], "id": ["null", "long"], "code": ["null", "string"], "card": "string"}
LIST_FIELDS = FIELDS | {"sizes": {"type": "array", "items": "long"}}


def generate_records(fields):
    generator = random.Random(0)
    records = [
        {
            "type": generator.choice(["sale", "sale", "view", "other", None]),
            "id": generator.choice([None, *range(200)]),
            "code": generator.choice([None, "1", "3"]),
            "card": generator.choice(["ab", "4111-1111"]),
            "sizes": generator.choices(range(4), k=generator.randrange(3)),
        }
        for _ in range(1200)
    ]
    return [{name: record[name] for name in fields} for record in records]


def remove_positions(messages):
    return [{rule: text.partition(", a duplicate")[0] for rule, text in entry.items()} for entry in messages]


@pytest.mark.parametrize("extension", ["csv", "parquet", "avro"])
def test_file_with_the_columns_of_some_cases_gets_the_verdicts_of_json(tmp_path, extension):
    rules, fields = (RULES, FIELDS) if extension == "csv" else (LIST_RULES, LIST_FIELDS)
    records = generate_records(fields)
    encode_file = {
        "csv": lambda: pl.DataFrame(records).write_csv(),
        "parquet": lambda: encode_parquet_file(records),
        "avro": lambda: encode_avro_file(records, fields),
    }[extension]
    expected = get_source_messages(rules, tmp_path / "events.jsonl", encode_json_lines(records))
    messages = get_source_messages(rules, tmp_path / f"events.{extension}", encode_file())
    assert remove_positions(messages) == remove_positions(expected)
    assert {"variants", "sale/id.unique_within", "view/odd_id"} <= {rule for entry in messages for rule in entry}
    assert "4111" not in str(messages)


def test_scanned_avro_batch_gets_the_verdicts_of_single_records():
    schema = build_record_schema(**LIST_FIELDS)
    values = [*(encode_avro_record(schema, record) for record in generate_records(LIST_FIELDS)), b"\x07", None]
    record_format = create_avro_format(schema)
    messages = evaluate_values(record_format, LIST_RULES, values)
    record_format.min_scanned_records = len(values) + 1
    assert messages == evaluate_values(record_format, LIST_RULES, values)


@pytest.mark.parametrize("reads_columns", [True, False])
def test_csv_cell_is_read_as_the_type_of_its_case(tmp_path, monkeypatch, reads_columns):
    if not reads_columns:
        monkeypatch.setattr(CsvRows, "build_column_reader", lambda self, paths: None)
    rules = """
    variants:
      by: type
      cases:
        '1': {fields: {value: {type: number, min: 1000}}}
        '2': {fields: {value: {one_of: ['1.234,5']}}}
        '3': {fields: {value: {min: 2026-02-01}}}
    """
    content = "type;value\n" + "1;1.234,5\n2;1.234,5\n3;13.02.2026\n1;\n1;2,5\n;2,5\n" * 200
    messages = get_source_messages(rules, tmp_path / "events.csv", content, decimal=",")
    assert list(map(list, messages)) == [[], [], [], [], ["1/value.min"], ["variants"]] * 200


def test_csv_notation_applies_to_a_case_that_a_transform_selects(tmp_path):
    rules = """
    transform: [type = lower(type)]
    variants: {by: type, cases: {sale: {fields: {price: {max: 100}}}}}
    """
    content = "type;price\nsale;1.234\nSALE;1.234\nSALE;2,5\n"
    messages = get_source_messages(rules, tmp_path / "events.csv", content, decimal=",")
    assert list(map(list, messages)) == [["sale/price.max"], ["sale/price.max"], []]


def test_table_without_the_discriminator_is_rejected(tmp_path):
    with pytest.raises(StreamdqError, match="no column matches the field 'type'"):
        get_source_messages(RULES, tmp_path / "events.csv", "id,code\n1,1\n")


def test_query_reports_a_missing_column_only_for_a_case_that_has_records(tmp_path):
    (tmp_path / "rules.yaml").write_text(RULES)
    with closing(sqlite3.connect(tmp_path / "shop.db")) as database, database:
        database.execute("CREATE TABLE events (type, id, card, cod)")
        database.execute("INSERT INTO events VALUES ('sale', 1, 'ab', '1'), ('view', 2, 'abc', NULL)")
    source = f"'sql:sqlite:///{tmp_path}/shop.db' --query 'SELECT * FROM events'"
    report = json.loads(run_cli(f"check {tmp_path}/rules.yaml {source} --json")[1])
    assert report["rules"]["view/odd_id"] == {"checked": 1, "failed": 1}
    assert report["rules"]["refund/reason.required"] == {"checked": 0, "failed": 0}
    assert report["unmatched_fields"] == [
        {"field": "code", "records": 1, "rules": ["sale/code.type", "sale/code.one_of"], "suggestion": "cod"}
    ]


def test_avro_aliases_apply_to_the_discriminator_and_the_fields_of_a_case():
    fields = [
        {"name": "kind", "aliases": ["type"], "type": "string"},
        {"name": "number", "aliases": ["id"], "type": "long"},
    ]
    schema = {"type": "record", "name": "Event", "fields": fields}
    values = [encode_avro_record(schema, {"kind": kind, "number": 2}) for kind in ("sale", "view")]
    assert list(map(list, evaluate_values(create_avro_format(schema), RULES, values))) == [[], ["view/odd_id"]]
