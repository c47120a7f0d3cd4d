"""Records framed with the registry id of their writer schema: 0x00 and an integer id, or 0x01 and a GUID."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from functools import lru_cache, partial
from itertools import count
from operator import methodcaller
from typing import Any, Self, override
from uuid import UUID

import msgspec
import numpy as np

from streamdq.core.batch import Batch, Headers
from streamdq.core.formats.base import (
    DecodedBatch,
    Document,
    Format,
    JsonDocuments,
    JsonEncoder,
    SchemaMismatch,
    Undecodable,
)
from streamdq.core.masking import SCHEMA_ID_HEADER
from streamdq.core.patch import ObjectPatch
from streamdq.core.paths import Path
from streamdq.formats.binary import InvalidSchemaError, encode_long, read_long
from streamdq.formats.json.parser import build_parser
from streamdq.formats.scanning.buffer import BatchBuffer
from streamdq.formats.scanning.codec import PayloadFormat, PayloadGroup, ScanningFormat
from streamdq.formats.schemas import SchemaFetcher, WriterSchema
from streamdq.infra.registry import SchemaId

_ID_END_BY_MAGIC_BYTE = {b"\0": 5, b"\1": 17}
_MAX_MESSAGE_INDEXES = 100
_MAX_CACHE_ENTRIES = 1000
_FRAME_SAMPLE_STRIDE = 37  # a prime, so that the sample includes each of a few alternating schemas

type MessageIndexes = tuple[int, ...]  # selects a message in a Protobuf file
type PayloadFormatResolver = Callable[[MessageIndexes], Format]
type FramedInput = bytes | tuple[bytes, bytes]  # a value that starts with its frame, or a header's frame and a value


class RegistryFramedFormat(ScanningFormat):
    uses_registry = True

    def __init__(
        self,
        schema_fetcher: SchemaFetcher,
        compile_schema: Callable[[WriterSchema], PayloadFormatResolver],
        *,
        has_message_indexes: bool,
    ) -> None:
        self._schema_fetcher = schema_fetcher
        self._compile_schema = compile_schema
        self._has_message_indexes = self.omits_zero_values = has_message_indexes  # both are true only of Protobuf
        self._compiled_schemas: dict[SchemaId, PayloadFormatResolver | str] = {}  # a str is the schema's error message
        self._bind_payload_format: Callable[[Format], Format] | None = None

    @override
    def bind_paths(self, paths: Collection[Path]) -> Self:
        if self._bind_payload_format:
            return self
        bound_format = copy(self)
        bound_format._bind_payload_format = lru_cache(_MAX_CACHE_ENTRIES)(methodcaller("bind_paths", paths))
        return bound_format

    @override
    def inputs(self, batch: Batch) -> Sequence[FramedInput | None]:
        self._schema_fetcher.begin_batch()
        # One search of the serialized headers is much faster than inspecting each header.
        if SCHEMA_ID_HEADER.encode() not in msgspec.msgpack.encode(batch.headers):
            return batch.values
        return [
            _build_framed_input(value, headers) if headers and value is not None else value
            for value, headers in zip(batch.values, batch.headers or (), strict=True)
        ]

    @override
    def decoder(self, paths: Collection[Path] | None) -> Callable[[FramedInput], Document]:
        decoders: dict[bytes, Callable[[bytes], Document]] = {}
        default_frame_bytes = _ID_END_BY_MAGIC_BYTE[b"\0"] + self._has_message_indexes

        def decode_record(record: FramedInput) -> Document:
            # No frame is a prefix of another, so a cached frame needs no parsing.
            if type(record) is bytes and (decode_payload := decoders.get(record[:default_frame_bytes])):
                return decode_payload(record[default_frame_bytes:])
            frame, payload = self._split_frame(record)
            if (decode_payload := decoders.get(frame)) is None:
                decode_payload = _cache_value(decoders, frame, self._resolve_payload_format(frame).decoder(paths))
            return decode_payload(payload)

        return decode_record

    @override
    def group_payloads(self, inputs: Sequence[Any]) -> tuple[BatchBuffer, Iterable[PayloadGroup]]:
        header_sizes = None
        try:
            buffer = BatchBuffer(inputs)
        except TypeError:  # a tombstone, or a frame in a header
            buffer = BatchBuffer([b"".join(record) if type(record) is tuple else record or b"" for record in inputs])
            header_sizes = np.array([len(record[0]) if type(record) is tuple else -1 for record in inputs])
        groups: list[PayloadGroup] = []
        for frame in self._find_frequent_frames(inputs):
            matches = buffer.match_prefix(buffer.starts, buffer.ends - buffer.starts, frame)
            if header_sizes is not None:
                matches &= (header_sizes < 0) | (header_sizes == len(frame))
            if len(rows := np.flatnonzero(matches)) >= self.min_scanned_records:
                with suppress(Undecodable):
                    payload_format = self._resolve_payload_format(frame)
                    if isinstance(payload_format, PayloadFormat) and len(rows) >= payload_format.min_scanned_records:
                        groups.append((payload_format, rows, len(frame)))
        return buffer, groups

    @override
    def build_json_encoder(self, topic: str) -> JsonEncoder | None:
        """Use the latest schema of the subject `TOPIC-value`. Any top-level message of a Protobuf schema may fit."""
        self._schema_fetcher.begin_batch()
        if (schema_id := self._schema_fetcher.fetch_latest_id(f"{topic}-value")) is None:
            return None
        id_frame, encoders = b"\0" + schema_id.to_bytes(4), {}
        message_frames = (id_frame + encode_long(1) + encode_long(index) for index in count())
        with suppress(Undecodable):  # after the last message, or for a schema that cannot be used
            for frame in message_frames if self._has_message_indexes else [id_frame]:
                if encode_payload := self._resolve_payload_format(frame).build_json_encoder(topic):
                    encoders[frame] = encode_payload
        return partial(_encode_with_first_match, encoders) if encoders else None

    @override
    def rewrite(self, original: bytes, changes: Mapping[Path, Any], headers: Headers | None = None) -> bytes:
        self._schema_fetcher.begin_batch()
        prefix, payload_format, payload = self._open_payload(original, headers)
        return prefix + payload_format.rewrite(payload, changes)

    @override
    def apply_patch(self, original: bytes, before: Document, patch: ObjectPatch, headers: Headers | None) -> bytes:
        prefix, payload_format, payload = self._open_payload(original, headers)
        return prefix + payload_format.apply_patch(payload, before, patch, None)

    def _find_frequent_frames(self, inputs: Sequence[FramedInput | None]) -> list[bytes]:
        frame_counts = Counter[bytes]()
        for record in filter(None, inputs[::_FRAME_SAMPLE_STRIDE]):
            with suppress(Undecodable):
                frame_counts[self._split_frame(record)[0]] += 1
        return [frame for frame, frame_count in frame_counts.items() if frame_count > 1]

    def _open_payload(self, value: bytes, headers: Headers | None) -> tuple[bytes, Format, bytes]:
        """Return the part of `value` before its payload, the payload's format, and the payload."""
        frame, payload = self._split_frame(_build_framed_input(value, headers or []))
        return value[: len(value) - len(payload)], self._resolve_payload_format(frame), payload

    def _split_frame(self, record: FramedInput) -> tuple[bytes, bytes]:
        if isinstance(record, tuple):
            if self._split_frame(record[0])[1]:
                raise Undecodable(f"the {SCHEMA_ID_HEADER} header holds more than a schema id")
            return record
        frame_end = _ID_END_BY_MAGIC_BYTE.get(record[:1])
        if frame_end is None:
            raise Undecodable("no registry framing: the magic byte is neither 0 nor 1")
        if frame_end > len(record):
            raise Undecodable("the schema id is cut short")
        if self._has_message_indexes:
            frame_end = _read_indexes(record, frame_end)[1]
        return record[:frame_end], record[frame_end:]

    def _resolve_payload_format(self, frame: bytes) -> Format:
        id_end = _ID_END_BY_MAGIC_BYTE[frame[:1]]
        schema_id = UUID(bytes=frame[1:id_end]) if frame[0] else int.from_bytes(frame[1:id_end])
        if (format_resolver := self._compiled_schemas.get(schema_id)) is None:
            format_resolver = _cache_value(self._compiled_schemas, schema_id, self._fetch_compiled_schema(schema_id))
        if isinstance(format_resolver, str):
            raise Undecodable(format_resolver)
        payload_format = format_resolver(_read_indexes(frame, id_end)[0] if self._has_message_indexes else ())
        return self._bind_payload_format(payload_format) if self._bind_payload_format else payload_format

    def _fetch_compiled_schema(self, schema_id: SchemaId) -> PayloadFormatResolver | str:
        try:
            if (schema := self._schema_fetcher.get(schema_id)) is None:
                raise Undecodable(f"the registry has no schema {schema_id}")
            return self._compile_schema(schema)
        except InvalidSchemaError as error:
            return f"schema {schema_id} cannot be used: {error}"[:300]


class FramedJsonFormat(RegistryFramedFormat):
    @override
    def batch_decoder(self, paths: Collection[Path] | None) -> Callable[[Batch], DecodedBatch]:
        decode_rounded, parse_exactly = Format.batch_decoder(self, paths), build_parser(paths, is_exact=True)

        def decode_batch(batch: Batch) -> DecodedBatch:
            def decode_exactly(rows: list[int]) -> Iterator[Document]:
                for row in rows:
                    headers = batch.headers[row] if batch.headers else None
                    yield parse_exactly(self._split_frame(_build_framed_input(batch.values[row], headers or []))[1])

            documents, errors = decode_rounded(batch)
            return JsonDocuments(documents, decode_exactly), errors

        return decode_batch


def _encode_with_first_match(encoders_by_frame: dict[bytes, JsonEncoder], document: Document) -> bytes:
    errors = []
    for frame, encode_payload in encoders_by_frame.items():
        try:
            return frame + encode_payload(document)
        except SchemaMismatch as error:
            errors.append(error)
    raise max(errors, key=lambda error: len(error.steps))  # that of the message which fits furthest


def _build_framed_input(value: bytes, headers: Headers) -> FramedInput:
    """A schema id header takes precedence over a prefix in `value`, as in Confluent's deserializers."""
    for name, frame in reversed(headers):
        if name == SCHEMA_ID_HEADER and frame is not None:
            return frame, value
    return value


def _read_indexes(record: bytes, offset: int) -> tuple[MessageIndexes, int]:
    try:
        index_count, offset = read_long(record, offset)
        if not 0 <= index_count <= _MAX_MESSAGE_INDEXES:
            raise IndexError
        indexes = []
        for _ in range(index_count):
            index, offset = read_long(record, offset)
            indexes.append(index)
    except IndexError:
        raise Undecodable("the Protobuf message indexes are malformed") from None
    return tuple(indexes) or (0,), offset


def _cache_value[ValueT](cache: dict[Any, ValueT], key: object, value: ValueT) -> ValueT:
    if len(cache) >= _MAX_CACHE_ENTRIES:
        del cache[next(iter(cache))]
    cache[key] = value
    return value
