"""Builds a reader function for each type of a schema. Readers are strict, and take time linear in the input size."""

import struct
from collections.abc import Callable
from typing import Any

from streamdq.core.formats.base import Undecodable
from streamdq.formats.avro.logical import build_logical_codec
from streamdq.formats.avro.schema import Node, Schema, get_field_names
from streamdq.formats.binary import MAX_NESTING_DEPTH, InvalidSchemaError, OutOfRange, read_long, round_float32

BASE_VALUE_LIMIT, VALUES_PER_BYTE = 1000, 8


class DecodeLimits:
    """One record's remaining limits. Nulls and empty records take no bytes, so its size does not bound its values."""

    __slots__ = ("remaining_depth", "remaining_values")

    def __init__(self, size_bytes: int) -> None:
        self.remaining_values = BASE_VALUE_LIMIT + VALUES_PER_BYTE * size_bytes
        self.remaining_depth = MAX_NESTING_DEPTH

    def enter_container(self, value_count: int) -> None:
        """The caller must increment `remaining_depth` when it leaves the container."""
        self.remaining_values -= value_count
        self.remaining_depth -= 1
        if self.remaining_values < 0:
            raise Undecodable("it claims more values than its size allows")
        if self.remaining_depth < 0:
            raise Undecodable(f"nested more than {MAX_NESTING_DEPTH} deep")


# Returns a value and its end offset. On truncated data, it raises IndexError or returns an offset past the end.
type ValueReader = Callable[[bytes, int, DecodeLimits], tuple[Any, int]]


class ReaderFactory:
    """Without `converts_values`, its readers only validate: they return the values of the underlying types."""

    def __init__(self, schema: Schema, *, converts_values: bool = True) -> None:
        self._schema, self._converts_values = schema, converts_values
        # By the identity of a record's field list, since aliases can give one named type several.
        self._record_readers: dict[int, ValueReader] = {}
        self._readers_by_id: dict[int, ValueReader] = {}
        try:
            self.root_reader = self.build_reader(schema.root)
        except (LookupError, TypeError, ValueError, RecursionError) as error:
            raise InvalidSchemaError(f"it is not an Avro schema ({type(error).__name__}: {error})") from None

    def get_reader(self, type_definition: Any) -> ValueReader:
        """Return a cached reader. `type_definition` must be part of the schema, which keeps its `id` unique."""
        if (reader := self._readers_by_id.get(id(type_definition))) is None:
            reader = self._readers_by_id[id(type_definition)] = self.build_reader(type_definition)
        return reader

    def build_reader(self, type_definition: Any) -> ValueReader:
        node = self._schema.resolve_node(type_definition)
        read = self._build_underlying_reader(node)
        if self._converts_values and node["type"] == "float":
            return _build_converting_reader(read, round_float32, OutOfRange("float"))
        if self._converts_values and (logical := build_logical_codec(node)):
            return _build_converting_reader(read, logical.read, OutOfRange(node["logicalType"]))
        return read

    def build_projecting_reader(self, selected_names: set[str] | None) -> ValueReader:
        """Return a reader of the root record that omits its other fields, or of all fields for None.

        It still validates the omitted fields, so whether a record decodes does not depend on the rules.
        """
        root = self._schema.resolve_node(self._schema.root)
        if selected_names is None or root["type"] != "record":
            return self.root_reader
        validators = ReaderFactory(self._schema, converts_values=False)
        fields, selected_fields = list[tuple[str | None, ValueReader]](), []
        for field in root["fields"]:
            if selected_names.isdisjoint(get_field_names(field)):
                fields.append((None, validators.build_reader(field["type"])))
            else:
                fields.append((str(field["name"]), self.build_reader(field["type"])))
                selected_fields.append(field)
        field_count = len(fields)

        def read(data: bytes, offset: int, limits: DecodeLimits) -> tuple[Any, int]:
            limits.enter_container(field_count)
            record = {}
            for name, read_field in fields:
                value, offset = read_field(data, offset, limits)
                if name is not None:
                    record[name] = value
            limits.remaining_depth += 1
            return record, offset

        return _add_copies(read, selected_fields)

    def _build_underlying_reader(self, node: Node) -> ValueReader:
        match node["type"]:
            case "record":
                return self._record_readers.get(id(node["fields"])) or self._build_record_reader(node)
            case "union":
                if any(isinstance(branch, list) for branch in node["branches"]):
                    raise ValueError("a union holds a union")
                return _build_union_reader([self.build_reader(branch) for branch in node["branches"]])
            case "array":
                return _build_array_reader(self.build_reader(node["items"]))
            case "map":
                return _build_map_reader(self.build_reader(node["values"]))
            case "enum":
                return _build_enum_reader(node["symbols"])
            case "fixed":
                return _build_fixed_reader(node["size"])
        return _PRIMITIVE_READERS[node["type"]]

    def _build_record_reader(self, node: Node) -> ValueReader:
        fields: list[tuple[str, ValueReader]] = []
        field_count = len(node["fields"])

        def read(data: bytes, offset: int, limits: DecodeLimits) -> tuple[Any, int]:
            limits.enter_container(field_count)
            record = {}
            for name, read_field in fields:
                record[name], offset = read_field(data, offset, limits)
            limits.remaining_depth += 1
            return record, offset

        # Cached before its fields are built, since they may refer to it.
        self._record_readers[id(node["fields"])] = record_reader = _add_copies(read, node["fields"])
        fields += [(str(field["name"]), self.build_reader(field["type"])) for field in node["fields"]]
        return record_reader


def _add_copies(read_record: ValueReader, fields: list[Node]) -> ValueReader:
    """Also store the value of each field under its other names, if the rules use several."""
    copies = [(name, field["name"]) for field in fields for name in get_field_names(field)[1:]]

    def read(data: bytes, offset: int, limits: DecodeLimits) -> tuple[Any, int]:
        record, offset = read_record(data, offset, limits)
        return record | {name: record[source_name] for name, source_name in copies}, offset

    return read if copies else read_record


def read_items(read_item: ValueReader, data: bytes, offset: int, limits: DecodeLimits) -> tuple[list[Any], int]:
    """Read all blocks of an array or a map."""
    items: list[Any] = []
    while True:
        count, offset = read_long(data, offset)
        if not count:
            return items, offset
        size = None
        if count < 0:
            size, offset = read_long(data, offset)
        start = offset
        limits.enter_container(abs(count))
        for _ in range(abs(count)):
            item, offset = read_item(data, offset, limits)
            items.append(item)
        limits.remaining_depth += 1
        if size is not None and size != offset - start:
            raise Undecodable("a block's size is not that of its items")


def _build_array_reader(read_item: ValueReader) -> ValueReader:
    return lambda data, offset, limits: read_items(read_item, data, offset, limits)


def _build_map_reader(read_value: ValueReader) -> ValueReader:
    def read_entry(data: bytes, offset: int, limits: DecodeLimits) -> tuple[Any, int]:
        key, offset = read_string(data, offset, limits)
        value, offset = read_value(data, offset, limits)
        return (key, value), offset

    def read(data: bytes, offset: int, limits: DecodeLimits) -> tuple[Any, int]:
        entries, offset = read_items(read_entry, data, offset, limits)
        return dict(entries), offset

    return read


def _build_union_reader(branches: list[ValueReader]) -> ValueReader:
    branch_count = len(branches)
    by_first_byte = {2 * index: branch for index, branch in enumerate(branches[:64])}  # an index that takes one byte

    def read(data: bytes, offset: int, limits: DecodeLimits) -> tuple[Any, int]:
        if branch := by_first_byte.get(data[offset]):
            return branch(data, offset + 1, limits)
        index, offset = read_long(data, offset)
        if not 0 <= index < branch_count:
            raise Undecodable("a union's index names none of its branches")
        return branches[index](data, offset, limits)

    return read


def _build_enum_reader(symbols: list[str]) -> ValueReader:
    def read(data: bytes, offset: int, _: DecodeLimits) -> tuple[Any, int]:
        index, offset = read_long(data, offset)
        if not 0 <= index < len(symbols):
            raise Undecodable("an enum's index names none of its symbols")
        return symbols[index], offset

    return read


def _build_fixed_reader(size: int) -> ValueReader:
    if type(size) is not int or size < 0:
        raise ValueError("a fixed type's size is not a count")
    return lambda data, offset, _: (data[offset : offset + size], offset + size)


def _build_converting_reader(
    read_raw: ValueReader, convert: Callable[[Any], Any], out_of_range: OutOfRange
) -> ValueReader:
    def read(data: bytes, offset: int, limits: DecodeLimits) -> tuple[Any, int]:
        raw, offset = read_raw(data, offset, limits)
        try:
            return convert(raw), offset
        except ArithmeticError, ValueError:
            return out_of_range, offset

    return read


def _read_boolean(data: bytes, offset: int, _: DecodeLimits) -> tuple[bool, int]:
    if data[offset] > 1:
        raise Undecodable("a boolean is neither 0 nor 1")
    return data[offset] == 1, offset + 1


def _read_int(data: bytes, offset: int, _: DecodeLimits) -> tuple[int, int]:
    result = read_long(data, offset)
    if not -0x8000_0000 <= result[0] <= 0x7FFF_FFFF:
        raise Undecodable("an int has more than 32 bits")
    return result


def _build_float_reader(struct_format: str) -> ValueReader:
    unpack, size = struct.Struct(struct_format).unpack_from, struct.calcsize(struct_format)

    def read(data: bytes, offset: int, _: DecodeLimits) -> tuple[float, int]:
        try:
            return unpack(data, offset)[0], offset + size
        except struct.error, OverflowError:
            raise IndexError from None

    return read


def _read_bytes(data: bytes, offset: int, _: DecodeLimits) -> tuple[bytes, int]:
    size, offset = read_long(data, offset)
    if not 0 <= size <= len(data) - offset:
        raise Undecodable("a length is negative, or runs past the value's end")
    return data[offset : offset + size], offset + size


def read_string(data: bytes, offset: int, limits: DecodeLimits) -> tuple[str, int]:
    first_byte = data[offset]
    if first_byte & 0x81:
        raw, offset = _read_bytes(data, offset, limits)
        return raw.decode(), offset
    end = offset + 1 + (first_byte >> 1)  # most strings are short, and their length is one byte
    return data[offset + 1 : end].decode(), end


_PRIMITIVE_READERS: dict[str, ValueReader] = {
    "null": lambda data, offset, _: (None, offset),
    "boolean": _read_boolean,
    "int": _read_int,
    "long": read_long,
    "float": _build_float_reader("<f"),
    "double": _build_float_reader("<d"),
    "bytes": _read_bytes,
    "string": read_string,
}
