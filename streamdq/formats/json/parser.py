"""Builds msgspec parsers that keep only some paths of a JSON object."""

import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import msgspec

from streamdq.core.decimals import parse_float
from streamdq.core.extract import EMPTY_DOCUMENT, to_slot_name
from streamdq.core.formats.base import Document, PathSteps
from streamdq.core.paths import LIST_WILDCARD, Path
from streamdq.core.priority import iter_yielding

type Parser = Callable[[bytes], Document]
PARSE_ERRORS = (msgspec.MsgspecError, RecursionError, UnicodeDecodeError)
_INVALID_STRUCT_KEY_PATTERN = re.compile(r'["\\\x00-\x1f\ud800-\udfff]')
_MAX_SAMPLE_BYTES = 20_000


def build_parser(paths: Collection[Path] | None, *, is_exact: bool = False, member_order: Sequence[str] = ()) -> Parser:
    """With `is_exact`, a number that a float would change is a Decimal. That costs a Python call for each float.

    msgspec searches for a key from the field after its last match, so it is fastest if records follow `member_order`.
    """
    float_hook = parse_float if is_exact else None
    if paths is None:
        return msgspec.json.Decoder(dict, float_hook=float_hook).decode
    ranks: dict[str | None, int] = {name: rank for rank, name in enumerate(member_order)}
    required_paths = [path.steps for path in paths if not path.is_envelope]
    required_paths += [(path.flat_name,) for path in paths if path.flat_name]
    required_paths.sort(key=lambda steps: [ranks.get(name, 0) for name in steps])
    return msgspec.json.Decoder(_build_object_type(required_paths), float_hook=float_hook).decode


def find_member_order(paths: Collection[Path], sample: bytes) -> tuple[str, ...]:
    """Sort the names in `paths` by their first occurrence in `sample`. This affects only speed."""
    text = sample[:_MAX_SAMPLE_BYTES].decode(errors="replace")
    names = dict.fromkeys(name for path in paths for name in path.steps if name is not LIST_WILDCARD)
    return tuple(sorted(names, key=lambda name: text.find(f'"{name}"')))


def parse_texts(
    parse: Parser, texts: Sequence[bytes], empty_document: Document = EMPTY_DOCUMENT
) -> tuple[list[Document], dict[int, str]]:
    """Iterate in C, so that no Python code runs for a record that decodes."""
    documents, errors, pending = list[Document](), dict[int, str](), map(parse, iter_yielding(texts))
    while True:
        try:
            documents.extend(pending)  # after an error, `pending` resumes at the next record
            return documents, errors
        except PARSE_ERRORS as error:
            errors[len(documents)] = format_parse_error(texts[len(documents)], error)
            documents.append(empty_document)


def format_parse_error(value: bytes, error: Exception) -> str:
    return f"not a JSON object: {error}" if value else "the value is empty"


def _build_object_type(required_paths: list[PathSteps]) -> Any:
    members: dict[str, list[PathSteps]] = {}
    for name, *tail in required_paths:
        if name is not LIST_WILDCARD:
            members.setdefault(name, []).append(tuple(tail))
    if any(_INVALID_STRUCT_KEY_PATTERN.search(name) for name in members):
        return dict
    fields = [(to_slot_name(name), _build_value_type(tails), None) for name, tails in members.items()]
    return msgspec.defstruct("Shape", fields, rename={to_slot_name(name): name for name in members}, gc=False)


def _build_value_type(required_paths: list[PathSteps]) -> Any:
    """Return a type that accepts any JSON value, and keeps only the object members in `required_paths`."""
    if not required_paths or () in required_paths:
        return Any
    element_type = _build_value_type([steps[1:] for steps in required_paths if steps[0] is LIST_WILDCARD])
    return _build_object_type(required_paths) | list[element_type] | str | int | float | bool | None  # type: ignore[valid-type]
