"""Thrift's compact protocol, in which Parquet stores its footer."""

from typing import Any

from streamdq.formats.binary import encode_varint

type Selection = dict[int, Selection]  # the ids of the fields to keep, each with the selection for its own fields

_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, _STRUCT = range(1, 13)


class Int64(int):
    """Marks an `i64` for `encode_struct`, which encodes a plain `int` as an `i32`."""


_TYPES_BY_CLASS = {int: _I32, Int64: _I64, bytes: _BINARY, list: _LIST, dict: _STRUCT}


class CompactDecoder:
    """Raises `IndexError` for truncated data, and `ValueError` for other invalid data."""

    def __init__(self, data: bytes) -> None:
        self._data, self._offset = data, 0

    def read_struct(self, selection: Selection) -> dict[int, Any]:
        """Return the selected fields by id. They must be Booleans, integers, binaries, lists or structs."""
        fields, field_id = {}, 0
        while header := self._read_byte():
            id_delta, field_type = divmod(header, 16)
            field_id = field_id + id_delta if id_delta else self._read_integer()
            if field_type in (_TRUE, _FALSE):  # the type of a Boolean field is also its value
                value = field_type == _TRUE
            else:
                value = self._read_value(field_type, selection.get(field_id, {}))
            if field_id in selection:
                fields[field_id] = value
        return fields

    def _read_value(self, value_type: int, selection: Selection) -> Any:
        if value_type in (_I16, _I32, _I64):
            return self._read_integer()
        if value_type == _STRUCT:
            return self.read_struct(selection)
        if value_type in (_BINARY, _DOUBLE):
            size = self._read_varint() if value_type == _BINARY else 8
            self._offset += size
            return self._data[self._offset - size : self._offset]
        if value_type in (_LIST, _SET):
            count, item_type = divmod(self._read_byte(), 16)
            return [self._read_value(item_type, selection) for _ in range(count if count < 15 else self._read_varint())]
        if value_type in (_TRUE, _FALSE, _BYTE):
            return self._read_byte()
        raise ValueError(f"its footer has the unsupported Thrift type {value_type}")

    def _read_integer(self) -> int:
        zigzag = self._read_varint()
        return (zigzag >> 1) ^ -(zigzag & 1)

    def _read_varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            byte = self._read_byte()
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise ValueError("its footer has an integer of more than 64 bits")

    def _read_byte(self) -> int:
        self._offset += 1
        return self._data[self._offset - 1]


def encode_struct(fields: dict[int, Any]) -> bytes:
    """Encode the fields that are not None, by id. A list must not be empty, since its first item gives its type."""
    encoded_fields = [
        bytes([_TYPES_BY_CLASS[type(value)]]) + _encode_value(field_id) + _encode_value(value)
        for field_id, value in fields.items()
        if value is not None
    ]
    return b"".join(encoded_fields) + b"\0"


def _encode_value(value: Any) -> bytes:
    if isinstance(value, dict):
        return encode_struct(value)
    if isinstance(value, list):
        header = bytes([0xF0 | _TYPES_BY_CLASS[type(value[0])]]) + encode_varint(len(value))
        return header + b"".join(map(_encode_value, value))
    if isinstance(value, bytes):
        return encode_varint(len(value)) + value
    return encode_varint(2 * value if value >= 0 else ~(2 * value))
