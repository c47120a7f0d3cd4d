"""Applies a patch to JSON text. All other text is copied, including whitespace, escapes and duplicate keys."""

import json
import math
import re
from collections.abc import Callable
from decimal import Decimal
from itertools import pairwise
from typing import Any

import msgspec

from streamdq.core.diff import ABSENT
from streamdq.core.formats.base import Document, Unwritable
from streamdq.core.patch import EpochInteger, ListPatch, ObjectPatch
from streamdq.core.paths import LIST_WILDCARD, Path
from streamdq.core.timestamps import encode_datetime

_WHITESPACE = " \t\n\r"
_BACKSLASH = ord("\\")  # a search for one byte is the fastest
_ESCAPE = b"\\u"  # it can spell any key
_MAX_SEARCHED_KEYS = 8  # each search reads the whole object
# Each matches at an opening bracket or at the end of a value. The last group ends where the next value starts.
_match_member = re.compile(r'\s*[{,]\s*("([^"\\]*+(?:\\.[^"\\]*+)*+)"\s*:\s*)').match
_match_element = re.compile(r"\s*[\[,]\s*+(?!\])").match
# Only its end offsets are used, so it converts no number.
_scan_value: Callable[[str, int], tuple[Any, int]] = json.JSONDecoder(parse_float=len, parse_int=len).raw_decode
# Matches after a key. The groups are the colon, a scalar value and any comma.
_match_scalar = re.compile(rb'(\s*:\s*)("[^"\\]*+(?:\\.[^"\\]*+)*+"|[\w.+-]++)(\s*,\s*)?').match
_SPLICED_TYPES = frozenset({str, int, float, bool, type(None), type(ABSENT)})

type _Span = tuple[int, int]


def patch_json(record: bytes, document: Document, patch: ObjectPatch) -> bytes:
    """`record` must decode to `document`."""
    text = record.decode()
    start, end = len(text) - len(text.lstrip(_WHITESPACE)), len(text.rstrip(_WHITESPACE))
    return (text[:start] + _patch_object(text[start:end], document, patch) + text[end:]).encode()


def splice_json(records: list[bytes], path: Path, values: list[Any]) -> list[bytes | None] | None:
    """Replace or remove a scalar whose key occurs once, or append a top-level member whose key does not occur."""
    if not _is_searchable(path):
        return None
    key, is_top_level = encode_json(path.steps[-1]), len(path.steps) == 1
    flat_key, encode = encode_json(path.flat_name) if path.flat_name else None, _ENCODER.encode
    results: list[bytes | None] = []
    for record, value in zip(records, values, strict=True):
        head, found_key, tail = record.partition(key)
        result = None
        # `find` is faster than `in`, which first tries its operand as an integer.
        is_ambiguous = tail.find(key) >= 0 or (_BACKSLASH in record and _ESCAPE in record)
        is_ambiguous = is_ambiguous or (flat_key is not None and record.find(flat_key) >= 0)
        if type(value) in _SPLICED_TYPES and not is_ambiguous:
            if (match := _match_scalar(tail)) and value is ABSENT:
                result = (
                    head + tail[match.end() :] if match[3] else head.rstrip().removesuffix(b",") + tail[match.end() :]
                )
            elif match:
                result = b"".join((head, found_key, match[1], encode(value), tail[match.end(2) :]))
            elif is_top_level and not found_key and value is not ABSENT:
                members = record.rstrip()[:-1].rstrip()
                result = b"%b,%b:%b%b" % (members, key, encode(value), record[len(members) :])
        results.append(result)
    return results


def find_key_absences(records: list[bytes], path: Path) -> list[bool]:
    """Return whether each record is certain to have no key for `path`, not even one that a duplicate overrides."""
    if not _is_searchable(path):
        return [False] * len(records)
    key, flat_key = encode_json(path.steps[-1]), encode_json(path.flat_name or path.steps[-1])
    return [record.find(key) == record.find(flat_key) == record.find(_ESCAPE) == -1 for record in records]


def _is_searchable(path: Path) -> bool:
    return not path.list_path and "/" not in path.text  # a slash has a second escape


def encode_json(value: Any) -> bytes:
    try:
        if not _is_finite(value):
            raise Unwritable("JSON has no NaN or infinity")
        return _ENCODER.encode(value)
    except TypeError, ValueError, RecursionError:
        raise Unwritable(f"JSON cannot hold this {type(value).__name__}") from None


def _patch_text(text: str, old_value: Any, change: Any, step: str | None) -> str:
    try:
        if type(change) is ObjectPatch:
            return _patch_object(text, old_value, change)
        return _patch_list(text, old_value, change) if type(change) is ListPatch else encode_json(change).decode()
    except Unwritable as error:
        raise error.prepend_steps(step) from None


def _patch_object(text: str, members: Document, patch: ObjectPatch) -> str:
    """An existing key that occurs once, in text without escapes, is found by a search. That is several times faster."""
    if len(patch) > _MAX_SEARCHED_KEYS:
        return _rebuild_object(text, members, patch)
    result = text
    for name, change in patch.items():
        key_start = result.find(key := f'"{name}"')
        if change is ABSENT or name not in members or "\\" in result or key_start != result.rfind(key):
            return _rebuild_object(text, members, patch)
        start = len(result) - len(result[key_start + len(key) :].lstrip(f"{_WHITESPACE}:"))
        end = _scan_value(result, start)[1]
        result = result[:start] + _patch_text(result[start:end], members[name], change, name) + result[end:]
    return result


def _rebuild_object(text: str, members: Document, patch: ObjectPatch) -> str:
    spans: list[_Span] = []
    named_members: dict[str, tuple[int, int]] = {}  # the index of the last occurrence, and its value's offset
    parts: dict[int, str] = {}
    end = 0
    while match := _match_member(text, end):
        start, name = match.start(1), match[2]
        end = _scan_value(text, match.end())[1]
        if "\\" in name:
            name = _scan_value(text, start)[0]
        if name in patch:
            if name in named_members:  # a consumer that reads the first occurrence must not get the old value
                del parts[named_members[name][0]]
            named_members[name] = len(spans), match.end()
        parts[len(spans)] = text[start:end]
        spans.append((start, end))
    new_parts = []
    for name, change in patch.items():
        if name in named_members:
            index, value_start = named_members[name]
            start, end = spans[index]
            if change is ABSENT:
                del parts[index]
            else:
                parts[index] = text[start:value_start] + _patch_text(text[value_start:end], members[name], change, name)
        elif change is not ABSENT:
            new_parts.append((0, f"{encode_json(name).decode()}:{_patch_text('', None, change, name)}"))
    return _join_parts(text, spans, [*parts.items(), *new_parts])


def _patch_list(text: str, elements: list[Any], patch: ListPatch) -> str:
    spans: list[_Span] = []
    end = 0
    while match := _match_element(text, end):
        end = _scan_value(text, match.end())[1]
        spans.append((match.end(), end))
    parts = []
    for index, source_index in enumerate(patch.source_indices):
        part = "" if source_index is None else text[slice(*spans[source_index])]
        if index in patch.changes:
            old_value = None if source_index is None else elements[source_index]
            part = _patch_text(part, old_value, patch.changes[index], LIST_WILDCARD)
        parts.append((source_index or 0, part))
    return _join_parts(text, spans, parts)


def _join_parts(text: str, spans: list[_Span], parts: list[tuple[int, str]]) -> str:
    """Replace the `spans` of a container. Each part follows the separator before the span with its index."""
    start, end = (spans[0][0], spans[-1][1]) if spans else (1, 1)
    separators = [text[left[1] : right[0]] for left, right in pairwise(spans)] or [","]
    separators.insert(0, separators[0])  # for a new part, or the first if it has moved
    pieces = [piece for index, part in parts for piece in (separators[index], part)]
    return text[:start] + "".join(pieces[1:]) + text[end:]


def _is_finite(value: Any) -> bool:
    if isinstance(value, float):
        return math.isfinite(value)
    if isinstance(value, (dict, list, tuple)):
        return all(map(_is_finite, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, Decimal) or value.is_finite()


def _convert_subclass(value: Any) -> Any:
    return int(value) if type(value) is EpochInteger else encode_datetime(value)


_ENCODER = msgspec.json.Encoder(decimal_format="number", enc_hook=_convert_subclass)
