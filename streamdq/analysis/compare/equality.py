"""Equality of records and of keys, which may come from different formats."""

from datetime import datetime
from decimal import Decimal
from functools import partial
from math import isfinite
from typing import Any

import msgspec

from streamdq.analysis.profile.text import NormalizersByColumn, parse_number
from streamdq.core.decimals import parse_float
from streamdq.core.fieldtypes import AnyType, BooleanType, ListType
from streamdq.core.formats.base import Document, PathSteps
from streamdq.core.paths import LIST_WILDCARD, MAX_STEPS, Path
from streamdq.core.timestamps import encode_datetime, get_epoch_ns, parse_epoch_ns

_encode_other = partial(encode_datetime, fallback=str)
_encode_sorted = msgspec.json.Encoder(enc_hook=_encode_other, decimal_format="number", order="sorted").encode
_encode_unsorted = msgspec.json.Encoder(enc_hook=_encode_other, decimal_format="number").encode
_CONTAINER_TYPES = (dict, list)
_NAN_CAPABLE_TYPES = {float, dict, list}
_MIN_TIMESTAMP_CHARACTERS = 10  # shorter dates, such as 2026060, are more often ids

type ValuePath = tuple[str | int, ...]  # names and list indexes
type Mismatch = tuple[ValuePath, Any, Any]  # the path, and the values of A and B


def encode_canonical(document: Document, *, is_finite: bool) -> bytes:
    """Records with equal encodings are equal. For different encodings, `RecordComparator` decides.

    `is_finite` means that the record's format has no NaN or infinity, which JSON would encode as null.
    """
    try:
        encoded = _encode_sorted(document)
    except TypeError:  # a map with non-string keys
        encoded = _encode_unsorted(document)
    if is_finite or b"null" not in encoded:
        return encoded
    return encode_canonical(_replace_non_finite(document), is_finite=True)


def _replace_non_finite(value: Any) -> Any:
    if type(value) is dict:
        return {
            name: _replace_non_finite(member) if type(member) in _NAN_CAPABLE_TYPES else member
            for name, member in value.items()
        }
    if type(value) is list:
        return list(map(_replace_non_finite, value))
    return str(value).replace("nan", "NaN") if type(value) is float and not isfinite(value) else value


decode_canonical = msgspec.json.Decoder(float_hook=parse_float).decode


def normalize_key(value: Any, *, is_cell: bool) -> str | None:
    """12 and "12" are one key, so that a key whose type changed shows as a changed record."""
    if type(value) is str:
        if value[4:5] == "-" and (timestamp := _parse_timestamp_ns(value)) is not None:
            return f"@{timestamp}"
        if not (is_cell and "." in value) or (number := _parse_exact_number(value)) is None:
            return value
        value = number
    if type(value) is int:
        return str(value)
    if type(value) is Decimal:  # JSON would keep its trailing zeros
        value = parse_float(str(value))
    if isinstance(value, datetime):
        return f"@{get_epoch_ns(value)}"
    encoded = None if value is None else AnyType().convert(value)
    return normalize_key(encoded[1:-1], is_cell=False) if encoded and encoded[0] == '"' else encoded


def drop_field(document: Document, path: Path) -> None:
    if path.is_envelope:  # `$key` is not the value's member `key`
        return
    if path.flat_name:
        document.pop(path.flat_name, None)
    _drop_nested_field(document, path.steps)


def _drop_nested_field(value: Any, steps: PathSteps) -> None:
    step, remaining_steps = steps[0], steps[1:]
    if step is LIST_WILDCARD and type(value) is list:
        for element in value if remaining_steps else ():
            _drop_nested_field(element, remaining_steps)
        if not remaining_steps:
            value.clear()
    elif type(value) is dict and step in value:
        if remaining_steps:
            _drop_nested_field(value[step], remaining_steps)
        else:
            del value[step]


class RecordComparator:
    def __init__(self, a_normalizers: NormalizersByColumn | None, b_normalizers: NormalizersByColumn | None) -> None:
        """A side's normalizers are None unless it is a text table. For a text table, they may be empty."""
        self._normalizers = a_normalizers, b_normalizers
        self._a_is_text, self._b_is_text = a_normalizers is not None, b_normalizers is not None
        self._has_mixed_formats = self._a_is_text != self._b_is_text

    def find_mismatches(self, a: Document, b: Document) -> list[Mismatch]:
        """Compare two results of `decode_canonical`. A null field equals a missing field."""
        mismatches: list[Mismatch] = []
        if self._has_mixed_formats:
            a, b = _expand_dotted_keys(a), _expand_dotted_keys(b)
        self._compare_containers(a, b, (), mismatches)
        return mismatches

    def _compare_containers(self, a: Any, b: Any, value_path: ValuePath, mismatches: list[Mismatch]) -> None:
        """`a` and `b` are two dicts, or two lists of equal length."""
        is_object, has_mixed_formats = type(a) is dict, self._has_mixed_formats
        for step in a | b if is_object else range(len(a)):
            left, right = (a.get(step), b.get(step)) if is_object else (a[step], b[step])
            # In Python True == 1, also inside containers, so only scalars of one type are compared directly.
            if type(left) is type(right):
                if type(left) not in _CONTAINER_TYPES and left == right:
                    continue
            elif has_mixed_formats:
                cell, typed_value = (left, right) if self._a_is_text else (right, left)
                if type(typed_value) in (int, float) and cell == str(typed_value):  # the usual case, without parsing
                    continue
            a_value, b_value = self._coerce_values(left, right)
            path, value_type = (*value_path, step), type(a_value)
            are_containers = value_type is type(b_value) and value_type in _CONTAINER_TYPES
            if are_containers and (value_type is dict or len(a_value) == len(b_value)) and len(path) < MAX_STEPS:
                self._compare_containers(a_value, b_value, path, mismatches)
            elif not (self._are_equivalent(a_value, b_value) or self._are_equivalent_normalized(left, right, path)):
                mismatches.append((path, a_value, b_value))

    def _coerce_values(self, a: Any, b: Any) -> tuple[Any, Any]:
        if not self._has_mixed_formats:
            return a, b
        return (_coerce_cell(a, b), b) if self._a_is_text else (a, _coerce_cell(b, a))

    def _are_equivalent(self, a: Any, b: Any) -> bool:
        if type(a) is not str or type(b) is not str:
            return _are_equal(a, b)
        if a == b:
            return True
        if self._a_is_text and self._b_is_text and (number := _parse_exact_number(a)) is not None:
            return _are_equal(number, _parse_exact_number(b))
        return (timestamp := _parse_timestamp_ns(a)) is not None and timestamp == _parse_timestamp_ns(b)

    def _are_equivalent_normalized(self, a: Any, b: Any, value_path: ValuePath) -> bool:
        """Tried only after the plain comparison, since a cell such as 1,234 may also be a string."""
        if not any(self._normalizers):
            return False
        column = ".".join(map(str, value_path))
        normalized_values = (
            normalizers[column](cell) if normalizers and column in normalizers and type(cell) is str else cell
            for cell, normalizers in zip((a, b), self._normalizers, strict=True)
        )
        return self._are_equivalent(*self._coerce_values(*normalized_values))


def _are_equal(a: Any, b: Any) -> bool:
    if type(a) is not type(b) and {type(a), type(b)} == {float, Decimal}:  # the float side has no more precision
        return float(a) == float(b)
    return a == b and (type(a) is bool) == (type(b) is bool)


def _parse_timestamp_ns(text: str) -> int | None:
    return parse_epoch_ns(text) if len(text) >= _MIN_TIMESTAMP_CHARACTERS else None


def _parse_exact_number(cell: str) -> float | Decimal | None:
    number = parse_number(cell)
    return parse_float(cell) if type(number) is float else number


def _coerce_cell(cell: Any, typed_value: Any) -> Any:
    if cell is None:  # an empty cell represents null, an empty string or an object of those
        return typed_value if typed_value == "" or (type(typed_value) is dict and _is_blank(typed_value)) else None
    if type(cell) is not str:
        return cell
    if type(typed_value) in (int, float, Decimal):
        return cell if (number := _parse_exact_number(cell)) is None else number
    if type(typed_value) is bool:
        return BooleanType().parse(cell)
    return ListType().parse(cell) if type(typed_value) in _CONTAINER_TYPES else cell


def _is_blank(members: Document) -> bool:
    return all(value is None or value == "" for value in members.values())


def _expand_dotted_keys(record: Document) -> Document:
    """Convert columns such as `device.ip` to nested fields, in place."""
    for name in [name for name in record if "." in name]:
        *parents, leaf_name = name.split(".", MAX_STEPS)
        container: Any = record
        for parent in parents:
            container = container.setdefault(parent, {}) if type(container) is dict else None
        if type(container) is dict and leaf_name not in container:
            container[leaf_name] = record.pop(name)
    return record
