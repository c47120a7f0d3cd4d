"""Reads a schema file."""

import json
from decimal import Decimal
from pathlib import Path
from typing import Any

import msgspec

from streamdq.config.yaml_file import load_raw_yaml
from streamdq.core.decimals import mark_number, parse_float, unquote_numbers
from streamdq.core.errors import StreamdqError
from streamdq.core.json_depth import check_depth
from streamdq.formats.settings import MAX_SCHEMA_BYTES
from streamdq.infra.files import read_bytes

_decode_json = msgspec.json.Decoder(float_hook=parse_float).decode


def read_document(file: Path) -> Any:
    """Returns only JSON types, and a Decimal for a number that a float would change.

    Unless its suffix is .json or .avsc, `file` is parsed as YAML, a superset of JSON.
    """
    try:
        if file.suffix.lower() not in (".json", ".avsc"):
            return _decode_json(unquote_numbers(json.dumps(load_raw_yaml(file), default=_to_text, allow_nan=False)))
        return _decode_json(check_depth(read_bytes(file, MAX_SCHEMA_BYTES)).decode("utf-8-sig"))
    except OSError as error:
        raise StreamdqError(f"{file}: {error.strerror}") from None
    except (ValueError, msgspec.MsgspecError) as error:
        raise StreamdqError(f"{file}: not a readable schema: {error}") from None


def _to_text(value: Any) -> str:
    return mark_number(value) if type(value) is Decimal else str(value)
