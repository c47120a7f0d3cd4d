"""Encodes records in each file format, and evaluates rules on a source."""

import io
import json
from pathlib import Path

import fastavro
import polars as pl

from streamdq.core.engine import Engine
from streamdq.infra.connections import Connections
from streamdq.sources import SourceOptions, open_source
from tests.core.helpers import build_engine, extract_messages


def encode_json_lines(records):
    return b"".join(json.dumps(record).encode() + b"\n" for record in records)


def encode_avro_file(records, fields, **settings):
    field_schemas = [{"name": name, "type": field_type} for name, field_type in fields.items()]
    fastavro.writer(file := io.BytesIO(), {"type": "record", "name": "r", "fields": field_schemas}, records, **settings)
    return file.getvalue()


def encode_parquet_file(records, schema=None, **settings):
    pl.DataFrame(records, schema).write_parquet(file := io.BytesIO(), **settings)
    return file.getvalue()


def open_file_source(source, content=None, **source_options):
    """If `content` is given, first write it to the file `source`."""
    if content is not None:
        Path(source).write_bytes(content.encode() if isinstance(content, str) else content)
    return open_source(str(source), SourceOptions(**source_options), Connections())


def read_documents(source, content=None, rules=None):
    batches = open_file_source(source, content).batches(rules and build_engine(rules).rules)
    return [document for batch in batches for document in batch.values]


def get_source_messages(rules, source, content=None, **source_options):
    """Return `{failed rule: message}` for each record."""
    opened_source = open_file_source(source, content, **source_options)
    rule_set = build_engine(rules).rules
    batch_verdicts = Engine(rule_set, opened_source.format).evaluate_and_deduplicate(opened_source.batches(rule_set))
    return [record_messages for verdicts in batch_verdicts for record_messages in extract_messages(verdicts)]


def get_source_failed_rules(rules, source, content=None, **source_options):
    return [list(record_messages) for record_messages in get_source_messages(rules, source, content, **source_options)]
