"""Decodes Protobuf messages to documents with the field names of the .proto file, and rewrites their fields."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, override

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from streamdq.core.batch import Headers, IntArray
from streamdq.core.formats.base import Document, JsonEncoder, PathSteps, Undecodable
from streamdq.core.patch import ObjectPatch
from streamdq.core.paths import LIST_WILDCARD, Path
from streamdq.core.timestamps import create_datetime
from streamdq.formats.binary import OutOfRange, decode_decimal, round_float32
from streamdq.formats.patching import PatchingFormat
from streamdq.formats.protobuf.json_encoder import encode_json
from streamdq.formats.protobuf.scanner import scan_messages
from streamdq.formats.protobuf.values import (
    DECIMAL_TYPE,
    JSON_WRAPPERS,
    NULL_TYPE,
    SCALAR_WRAPPERS,
    TIMESTAMP_TYPE,
    format_map_key,
    get_enum_names,
    is_map,
)
from streamdq.formats.protobuf.writer import patch_message
from streamdq.formats.scanning.codec import PayloadFormat
from streamdq.formats.scanning.scan import Scan
from streamdq.formats.scanning.selection import Selection

type Converter = Callable[[Any], Any]
type Projection = frozenset[PathSteps]
_ALL_FIELDS: Projection = frozenset({()})


class ProtobufFormat(PatchingFormat, PayloadFormat):
    """Messages of one type, with no framing."""

    omits_zero_values = True
    min_scanned_records = 1200  # the library parses a message faster than Python reads an Avro record

    def __init__(self, descriptor: Any) -> None:
        self._descriptor = descriptor
        self._parse_message = GetMessageClass(descriptor).FromString

    @override
    def decoder(self, paths: Collection[Path] | None) -> Callable[[bytes], Document]:
        projection = _ALL_FIELDS if paths is None else frozenset(path.steps for path in paths if not path.is_envelope)
        parse, name = self._parse_message, self._descriptor.full_name
        convert = _ConverterFactory().build_message_converter(self._descriptor, projection)

        def decode(value: bytes) -> Document:
            try:
                message = parse(value)
            except DecodeError, UnicodeDecodeError:
                raise Undecodable(f"not a valid {name} message") from None
            if not message.IsInitialized():
                raise Undecodable(f"a field that {name} requires is missing")
            try:
                document = convert(message)
            except UnicodeDecodeError:  # the library does not validate proto2's strings, and cannot look up such a key
                raise Undecodable("a map's key is not valid UTF-8") from None
            if type(document) is not dict:
                raise Undecodable(f"a {name} is not a record")
            return document

        return decode

    @override
    def scan_payloads(self, scan: Scan, selection: Selection, rows: IntArray, starts: IntArray) -> None:
        scan_messages(self._descriptor, scan, selection, rows, starts)

    @override
    def build_json_encoder(self, topic: str) -> JsonEncoder:
        return partial(encode_json, self._descriptor)

    @override
    def rewrite(self, original: bytes, changes: Mapping[Path, Any], headers: Headers | None = None) -> bytes:
        """Masking uses this, so it also drops the values that a later field of their `oneof` hides from the decoder."""
        rewritten = super().rewrite(original, changes, headers)
        self.decoder(())(rewritten)
        return bytes(self._parse_message(rewritten).SerializeToString(deterministic=True))

    @override
    def apply_patch(self, original: bytes, before: Document, patch: ObjectPatch, headers: Headers | None) -> bytes:
        return patch_message(self._descriptor, original, patch)


class _ConverterFactory:
    """Builds functions that convert messages to Python values, reading only the fields in a projection."""

    def __init__(self) -> None:
        self._cache: dict[tuple[str, Projection], Converter] = {}

    def build_message_converter(self, descriptor: Any, projection: Projection) -> Converter:
        name = descriptor.full_name
        if name in _SCALAR_CONVERTERS:
            return _SCALAR_CONVERTERS[name]
        if name.startswith("google.protobuf.") or () in projection:
            projection = _ALL_FIELDS
        if (name, projection) in self._cache:
            return self._cache[name, projection]
        fields: list[tuple[str, bool, Converter]] = []

        def convert_message(message: Any) -> Any:
            members: dict[str, Any] = {}
            for member, has_presence, convert_field in fields:
                # A field without presence omits its zero value on the wire, so its absence is read as that value.
                if has_presence and not message.HasField(member):
                    members[member] = None
                elif convert_field is _return_unchanged:
                    members[member] = getattr(message, member)
                else:
                    members[member] = convert_field(getattr(message, member))
            return members

        def convert_wrapper(message: Any) -> Any:
            return next((value for value in convert_message(message).values() if value is not None), None)

        is_wrapper = name in SCALAR_WRAPPERS or name in JSON_WRAPPERS
        # Cached before its fields are built, since a message type may be recursive.
        self._cache[name, projection] = convert_wrapper if is_wrapper else convert_message
        for field in descriptor.fields:
            if child_projection := _get_child_projection(projection, field.name):
                fields.append((field.name, field.has_presence, self._build_field_converter(field, child_projection)))
        return self._cache[name, projection]

    def _build_field_converter(self, field: Any, projection: Projection) -> Converter:
        if is_map(field):
            convert_entry = self._build_value_converter(field.message_type.fields_by_name["value"], _ALL_FIELDS)
            return lambda entries: {format_map_key(key): convert_entry(value) for key, value in entries.items()}
        if field.is_repeated:
            convert_item = self._build_value_converter(field, _get_child_projection(projection, LIST_WILDCARD))
            return lambda items: list(map(convert_item, items))
        return self._build_value_converter(field, projection)

    def _build_value_converter(self, field: Any, projection: Projection) -> Converter:
        if field.message_type:
            return self.build_message_converter(field.message_type, projection)
        if field.enum_type:
            if field.enum_type.full_name == NULL_TYPE:
                return lambda _: None
            names = get_enum_names(field.enum_type)
            return lambda number: names.get(number, number)
        return round_float32 if field.type == FieldDescriptor.TYPE_FLOAT else _return_unchanged


def _return_unchanged(value: Any) -> Any:
    return value


def _get_child_projection(projection: Projection, step: str | None) -> Projection:
    return _ALL_FIELDS if () in projection else frozenset(steps[1:] for steps in projection if steps[0] == step)


def _convert_timestamp(message: Any) -> Any:
    try:
        if 0 <= message.nanos < 10**9:
            return create_datetime(message.seconds * 10**9 + message.nanos)
    except OverflowError:
        pass
    return OutOfRange(TIMESTAMP_TYPE)


_SCALAR_CONVERTERS: dict[str, Converter] = {
    TIMESTAMP_TYPE: _convert_timestamp,
    DECIMAL_TYPE: lambda message: decode_decimal(message.value, message.scale),
}
