"""Helpers that apply a fix to values, with no services."""

from pathlib import Path
from uuid import uuid4

from ruamel.yaml import YAML

from streamdq.config.rules import compile_rules
from streamdq.core.batch import Batch
from streamdq.core.engine import Engine
from streamdq.formats.json.codec import JsonFormat
from streamdq.replay.fixes import compile_fix
from tests.formats.support import open_format

RULES = """
fields:
  currency:      {type: string}
  note:          {type: string}
  price:         {type: number}
  count:         {type: integer}
  at:            {type: timestamp, unit: ms}
  day:           {type: timestamp}
  device.ip:     {type: string, sensitive: true}
  lines[].price: {type: number}
  $key:          {type: string}
"""


def build_engine(record_format=None, rules=RULES):
    return Engine(compile_rules(YAML(typ="safe").load(rules), Path()), record_format or JsonFormat())


def apply_fix(fix, *values, record_format=None, rules=RULES):
    """Return the fixed value of each row, or its error message if `fix` failed on it."""
    compiled_fix = compile_fix(fix, build_engine(record_format, rules))
    batch, errors_by_row = compiled_fix.apply_to_batch(Batch(values, keys=[b"k"] * len(values)))
    assert all(batch.values[row] == values[row] for row in errors_by_row)
    return [errors_by_row.get(row, value) for row, value in enumerate(batch.values)]


def write_function(directory, body):
    """Return the reference of a fix function whose argument is `record`."""
    path = directory / f"fix_{uuid4().hex}.py"
    path.write_text(f"from datetime import timedelta\nfrom decimal import Decimal\ndef fix(record):\n    {body}")
    return f"{path}:fix"


def create_protobuf_format(directory, definitions, syntax="proto3"):
    """The record type is the message `Event`."""
    (directory / "event.proto").write_text(f'syntax = "{syntax}"; {definitions}')
    return open_format({"type": "protobuf", "schema": "event.proto", "message": "Event"}, base_directory=directory)


def encode_varint(value):
    return bytes([value & 127 | 128]) + encode_varint(value >> 7) if value > 127 else bytes([value])
