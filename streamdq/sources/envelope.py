"""A Kafka record as one line of JSON, format version 1. An export has one envelope per line.

    {"streamdq.envelope": 1, "origin": "ads", "partition": 0, "offset": 7, "timestamp": 1767225600000,
     "key": "user-1", "headers": [["trace", {"base64": "g/8="}]], "value": "{\\"price\\": -1}", "violations": [...]}

Bytes are a string where they are UTF-8, and {"base64": ...} otherwise, so every value round-trips exactly.
A file is an export only if its first line has the key `streamdq.envelope`; elsewhere, that is an ordinary field.
"""

from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import Annotated, Literal

import msgspec

from streamdq.core.batch import Batch
from streamdq.core.errors import StreamdqError
from streamdq.core.verdicts import Violation

VERSION_KEY = "streamdq.envelope"
VERSION: Literal[1] = 1


class _Binary(msgspec.Struct, gc=False):
    base64: bytes


type _PackedBytes = str | _Binary | None


class _VersionProbe(msgspec.Struct):
    version: int = msgspec.field(name=VERSION_KEY)


class _Envelope(msgspec.Struct, kw_only=True, omit_defaults=True, gc=False):
    version: Literal[1] = msgspec.field(name=VERSION_KEY)
    origin: str
    partition: int | None = None
    offset: int
    timestamp: Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)] | None = None  # None if it came from a file
    key: _PackedBytes = None
    headers: list[tuple[str, _PackedBytes]] | None = None
    value: _PackedBytes  # None is a tombstone
    unreadable: str | None = None  # the reason, if the source could not read the record
    violations: list[Violation] | None = None  # informational; a reader evaluates the rules again


_encode_json, _decode_envelope = msgspec.json.Encoder().encode, msgspec.json.Decoder(_Envelope).decode


def is_envelope(line: bytes) -> bool:
    """Whether `line` is a JSON object with `VERSION_KEY`, of any version."""
    try:
        msgspec.json.decode(line, type=_VersionProbe)
    except ValueError, RecursionError:
        return False
    return True


def write_envelopes(batch: Batch, violations: Mapping[int, list[Violation]] | None = None) -> Iterator[bytes]:
    """Yield a newline-terminated line per record. The values must be bytes or None. `violations` is keyed by row."""
    for row, value in enumerate(batch.values):
        headers = batch.headers[row] if batch.headers else None
        envelope = _Envelope(
            version=VERSION,
            origin=batch.origin.encode(errors="replace").decode(),
            partition=batch.partitions[row] if batch.partitions else None,
            offset=batch.offsets[row] if batch.offsets else row,
            timestamp=batch.timestamps[row] if batch.timestamps else None,
            key=_pack_bytes(batch.keys[row]) if batch.keys else None,
            headers=[(name, _pack_bytes(content)) for name, content in headers] if headers else None,
            value=_pack_bytes(value),
            unreadable=batch.unreadable.get(row),
            violations=violations.get(row) if violations else None,
        )
        yield _encode_json(envelope) + b"\n"


def read_envelopes(file_name: str, lines: Iterable[tuple[int, bytes]]) -> Iterator[Batch]:
    """Parse numbered lines. Each record's position is its line number, so that the user can find and edit it."""
    numbered_envelopes = ((number, _parse_envelope(f"{file_name}:{number}", line)) for number, line in lines)
    for has_kafka_metadata, group in groupby(numbered_envelopes, lambda pair: pair[1].timestamp is not None):
        line_numbers, envelopes = zip(*group, strict=True)
        batch = Batch([_unpack_bytes(envelope.value) for envelope in envelopes], file_name, list(line_numbers))
        batch.unreadable = {row: envelope.unreadable for row, envelope in enumerate(envelopes) if envelope.unreadable}
        if has_kafka_metadata:
            batch.timestamps = [envelope.timestamp for envelope in envelopes]
            batch.keys = [_unpack_bytes(envelope.key) for envelope in envelopes]
            batch.headers = [
                [(name, _unpack_bytes(content)) for name, content in envelope.headers] if envelope.headers else None
                for envelope in envelopes
            ]
        yield batch


def is_from_kafka(file_name: str, line: bytes) -> bool:
    return _parse_envelope(file_name, line).timestamp is not None


def _parse_envelope(position: str, line: bytes) -> _Envelope:
    try:
        return _decode_envelope(line)
    except (ValueError, RecursionError) as error:
        raise StreamdqError(f"{position}: not a line of a version {VERSION} export: {error}") from None


def _pack_bytes(content: bytes | None) -> _PackedBytes:
    if content is None:
        return None
    try:
        return content.decode()
    except UnicodeDecodeError:
        return _Binary(content)


def _unpack_bytes(packed: _PackedBytes) -> bytes | None:
    return packed.encode() if isinstance(packed, str) else None if packed is None else packed.base64
