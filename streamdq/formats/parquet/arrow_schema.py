"""Reads the types that only the footer's Arrow schema declares: durations, and the 128-bit integers of Polars."""

import base64
import struct
from collections.abc import Iterator
from typing import Any

from streamdq.formats.parquet.schema import FIXED_LEN_BYTE_ARRAY, INT64, Node

# Field indexes and enum values in Arrow's Message.fbs and Schema.fbs.
_MESSAGE_HEADER, _SCHEMA_FIELDS = 2, 1
_FIELD_TYPE_ID, _FIELD_TYPE, _FIELD_CHILDREN = 2, 3, 5
_INT_TYPE_ID, _INT_IS_SIGNED = 2, 1
_DURATION_TYPE_ID, _DURATION_UNIT, _MILLISECOND = 18, 0, 1
_TICK_NS_BY_UNIT = (10**9, 10**6, 10**3, 1)
_CONTINUATION_MARKER = b"\xff" * 4  # absent before Arrow 0.15


def apply_arrow_schema(columns: list[Node], encoded_schema: bytes) -> None:
    """Set the logical type of the leaves of `columns` that have none. `encoded_schema` is `ARROW:schema`."""
    data = base64.b64decode(encoded_schema).removeprefix(_CONTINUATION_MARKER)[4:]
    arrow_fields = _Table(data, 0).get_table(_MESSAGE_HEADER).iter_tables(_SCHEMA_FIELDS)
    for column, arrow_field in zip(columns, arrow_fields, strict=False):
        for leaf, arrow_leaf in zip(column.list_leaves(), _iter_leaves(arrow_field), strict=False):
            type_id = None if leaf.logical_type else arrow_leaf.get_scalar(_FIELD_TYPE_ID, "B", 0)
            if (type_id, leaf.physical_type) == (_DURATION_TYPE_ID, INT64):
                unit = arrow_leaf.get_table(_FIELD_TYPE).get_scalar(_DURATION_UNIT, "<H", _MILLISECOND)
                leaf.logical_type, leaf.tick_ns = "duration", _TICK_NS_BY_UNIT[unit]
            elif (type_id, leaf.physical_type) == (_INT_TYPE_ID, FIXED_LEN_BYTE_ARRAY):
                is_signed = arrow_leaf.get_table(_FIELD_TYPE).get_scalar(_INT_IS_SIGNED, "?", False)
                leaf.logical_type = "int128" if is_signed else "uint128"


class _Table:
    """A FlatBuffers table."""

    def __init__(self, data: bytes, pointer_offset: int) -> None:
        self._data = data
        self._offset = pointer_offset + self._unpack_scalar("<I", pointer_offset)

    def get_scalar(self, field_index: int, struct_format: str, default: Any) -> Any:
        offset = self._get_field_offset(field_index)
        return self._unpack_scalar(struct_format, offset) if offset else default

    def get_table(self, field_index: int) -> _Table:
        return _Table(self._data, self._get_field_offset(field_index))

    def iter_tables(self, field_index: int) -> Iterator[_Table]:
        if offset := self._get_field_offset(field_index):
            offset += self._unpack_scalar("<I", offset)
            for index in range(self._unpack_scalar("<I", offset)):
                yield _Table(self._data, offset + 4 + 4 * index)

    def _get_field_offset(self, field_index: int) -> int:
        """Return 0 for an absent field."""
        vtable_offset, entry_offset = self._offset - self._unpack_scalar("<i", self._offset), 4 + 2 * field_index
        if entry_offset >= self._unpack_scalar("<H", vtable_offset):
            return 0
        relative_offset: int = self._unpack_scalar("<H", vtable_offset + entry_offset)
        return relative_offset and self._offset + relative_offset

    def _unpack_scalar(self, struct_format: str, offset: int) -> Any:
        return struct.unpack_from(struct_format, self._data, offset)[0]


def _iter_leaves(arrow_field: _Table) -> Iterator[_Table]:
    is_leaf = True
    for child in arrow_field.iter_tables(_FIELD_CHILDREN):
        is_leaf = False
        yield from _iter_leaves(child)
    if is_leaf:
        yield arrow_field
