"""Returns open records in pages, decoded and masked."""

import base64
import math
from collections.abc import Iterator, Mapping
from datetime import datetime
from decimal import Decimal
from typing import Any

import msgspec
import numpy as np

from streamdq.core.engine import Engine
from streamdq.core.errors import StreamdqError
from streamdq.core.masking import create_record_masker
from streamdq.core.placeholders import decode_documents
from streamdq.core.quarantine import QuarantinedBatch
from streamdq.core.units import to_datetime
from streamdq.formats.framed import FramedJsonFormat
from streamdq.formats.json.codec import JsonFormat
from streamdq.quarantine.masking import Masker
from streamdq.quarantine.reader import QuarantineReader

MAX_PAGE_RECORDS = 1000
_MAX_PAGE_BYTES = 16_000_000
_MAX_RAW_BYTES = 2000
_MAX_DEPTH = 50
_YEAR_10000_MS = 253_402_300_800_000


class BrokenRule(msgspec.Struct):
    rule: str
    message: str
    fields: list[str]  # the fields that the current rule of this name reads


class ShownRecord(msgspec.Struct, kw_only=True):
    """Bytes are given as text, with escapes such as \\xff where they are not UTF-8."""

    position: str  # in the quarantine topic
    origin: str
    quarantined_at: datetime
    timestamp: datetime | None  # of the source record; None if it is negative or after the year 9999
    key: str | None
    headers: list[tuple[str, str | None]]
    value: dict[str, Any] | None  # None if it does not decode
    raw: str | None  # the first bytes of an undecodable value, unless they may be sensitive
    note: str | None  # why `value` is None
    violations: list[BrokenRule]


class Page(msgspec.Struct):
    records: list[ShownRecord]
    after: dict[int, int] | None  # the cursor for the next page; None on the last page
    notes: list[str]


def read_page(
    reader: QuarantineReader, *, limit: int = 20, after: Mapping[int, int] | None = None, unmask: bool = False
) -> Page:
    """Read up to `limit` records, oldest first in each partition. The page ends early after `_MAX_PAGE_BYTES`."""
    if not 1 <= limit <= MAX_PAGE_RECORDS:
        raise StreamdqError(f"`limit` must be between 1 and {MAX_PAGE_RECORDS:,}, not {limit}")
    masker = reader.create_masker(unmask=unmask)
    records, last_offsets, page_bytes = list[ShownRecord](), dict(after or {}), 0
    for quarantined in reader.iter_open_records(after=after):
        remaining_count = limit - len(records) if page_bytes < _MAX_PAGE_BYTES else 0
        included = quarantined.filter_rows(np.arange(len(quarantined)) < remaining_count)
        records += _iter_shown_records(included, reader.engine, masker)
        last_offsets.update(zip(included.partitions.tolist(), included.offsets.tolist(), strict=True))
        page_bytes += sum(len(value or b"") for value in included.batch.values)
        if len(included) < len(quarantined):
            return Page(records, last_offsets, reader.get_notes())
    return Page(records, None, reader.get_notes())


def _iter_shown_records(quarantined: QuarantinedBatch, engine: Engine, masker: Masker) -> Iterator[ShownRecord]:
    batch = quarantined.batch
    assert batch.keys is not None and batch.headers is not None and batch.timestamps is not None
    is_json = isinstance(engine.format, JsonFormat | FramedJsonFormat)
    for row, document in enumerate(decode_documents(engine.format, batch)):
        record_masker = create_record_masker(masker.sensitive_paths, batch, row, document)
        value, timestamp_ms = batch.values[row], batch.timestamps[row]
        raw, note = None, batch.unreadable.get(row)
        if value is None:
            note = note or "it is a tombstone"
        elif document is None and not record_masker.can_show_bytes(value):
            note = f"its {len(value):,} bytes do not decode, so they cannot be masked and are hidden"
        elif document is None:
            raw, note = _decode_text(value[:_MAX_RAW_BYTES]), f"its {len(value):,} bytes do not decode"
        else:
            document = _to_json_value(record_masker.mask_document(document), _MAX_DEPTH, is_json=is_json)
        violations = []
        for violation in masker.mask_violations(quarantined, row, record_masker):
            fields = [path.text for path in engine.rules.get_rule_fields(violation["rule"])]
            violations.append(BrokenRule(violation["rule"], violation["message"], fields))
        yield ShownRecord(
            position=quarantined.format_position(row),
            origin=batch.format_position(row),
            quarantined_at=to_datetime(int(quarantined.quarantine_timestamps[row])),
            timestamp=to_datetime(timestamp_ms) if 0 <= timestamp_ms < _YEAR_10000_MS else None,
            key=_decode_text(record_masker.mask_key()),
            headers=[(name, _decode_text(content)) for name, content in record_masker.mask_headers() or ()],
            value=document,
            raw=raw,
            note=note,
            violations=violations,
        )


def _decode_text(content: bytes | None) -> str | None:
    return None if content is None else content.decode(errors="backslashreplace")


def _to_json_value(value: Any, remaining_depth: int, *, is_json: bool) -> Any:
    """Convert `value` to types and ranges that JSON encoders accept. A Decimal stays a number only if `is_json`."""
    if isinstance(value, dict | list) and not remaining_depth:
        return "(nested deeper)"
    if isinstance(value, dict):
        return {
            str(name): _to_json_value(member, remaining_depth - 1, is_json=is_json) for name, member in value.items()
        }
    if isinstance(value, list):
        return [_to_json_value(item, remaining_depth - 1, is_json=is_json) for item in value]
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    is_64_bit_integer = isinstance(value, int) and -(2**63) <= value < 2**64
    is_finite_number = math.isfinite(value) if type(value) is float else is_json and type(value) is Decimal
    return value if value is None or is_64_bit_integer or is_finite_number else str(value)
