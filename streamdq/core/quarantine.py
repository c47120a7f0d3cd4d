"""The format of a quarantined record, version 1.

A record keeps its key, value and headers. The gate's headers follow, starting at the last `streamdq.version`, so they
are distinct from any `streamdq.*` headers of the source record.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress, groupby
from operator import itemgetter
from typing import Any

import msgspec
import numpy as np

from streamdq.core.batch import OMITTED_VALUE_REASON, Batch, Headers, IntArray, Mask, format_position
from streamdq.core.fieldtypes.base import encode_lines
from streamdq.core.verdicts import Violation

VERSION_HEADER = ("streamdq.version", b"1")
HEADROOM_BYTES = 64 * 1024  # what a quarantine topic needs beyond the size limit of its source
_TRUNCATED_MESSAGE_LENGTH = 40
_HEADER_OVERHEAD_BYTES = 1024  # for the gate's headers other than `streamdq.violations`, and for Kafka's framing
_STUB_HEADER = ("streamdq.stub", b"too large for the quarantine topic")
# The headers that follow `streamdq.version` and `streamdq.gate`.
_HEADER_NAMES = ("streamdq.origin", "streamdq.timestamp", "streamdq.rules", "streamdq.violations")
_HEADER_DECODE_ERROR_PREFIX = b"""[{"rule":"decode","message":"a header's name"""
_UNKNOWN_VIOLATIONS: list[Violation] = [{"rule": "(unknown)", "message": "its streamdq.violations header is malformed"}]
_decode_violations = msgspec.json.Decoder(list[Violation]).decode

type SizeCheck = Callable[[bytes | None, bytes | None, Headers | None], bool]


def build_quarantine_records(
    batch: Batch,
    violations: dict[int, list[Violation]],
    gate: str,
    rules_fingerprint: str,
    is_within_limit: SizeCheck,
    safe_record_bytes: int,
) -> tuple[list[bytes | None], list[bytes | None], list[Headers | None]]:
    """Return keys, values and headers for the rows in `violations`. Any record within `safe_record_bytes` fits."""
    assert batch.keys is not None and batch.headers is not None and batch.timestamps is not None
    gate_header, rules_header = ("streamdq.gate", gate.encode()), ("streamdq.rules", rules_fingerprint.encode())
    rows, origin = list(violations), batch.origin
    keys, values = list(map(batch.keys.__getitem__, rows)), list(map(batch.values.__getitem__, rows))
    original_headers = list(map(batch.headers.__getitem__, rows))
    encoded_violations = encode_lines(violations.values()).splitlines()
    row_indices = np.array(rows, np.int64)
    integer_columns = batch.partition_array, batch.offset_array, batch.timestamp_array
    columns = (original_headers, encoded_violations, *(column[row_indices].tolist() for column in integer_columns))
    all_headers: list[Any] = [
        [
            *(headers or ()),
            VERSION_HEADER,
            gate_header,
            ("streamdq.origin", format_position(origin, partition, offset).encode()),
            ("streamdq.timestamp", b"%d" % timestamp_ms),
            rules_header,
            ("streamdq.violations", violations_json),
        ]
        for headers, violations_json, partition, offset, timestamp_ms in zip(*columns, strict=True)
    ]
    max_bytes = safe_record_bytes - _HEADER_OVERHEAD_BYTES
    if not batch.unreadable and batch.max_record_bytes + max(map(len, encoded_violations), default=0) <= max_bytes:
        return keys, values, all_headers
    for index, row in enumerate(rows):
        key, value, headers = keys[index], values[index], original_headers[index] or []
        size_bytes = estimate_record_bytes(key, value, headers) + len(encoded_violations[index])
        is_value_omitted = batch.unreadable.get(row) == OMITTED_VALUE_REASON
        if is_value_omitted or size_bytes > max_bytes:
            gate_headers = all_headers[index][len(headers) : -1]
            variants = _iter_truncated_variants(key, value, headers, gate_headers, violations[row])
            for key, value, headers in variants:
                if (not is_value_omitted or headers[-1] == _STUB_HEADER) and is_within_limit(key, value, headers):
                    break
            keys[index], values[index], all_headers[index] = key, value, headers
    return keys, values, all_headers


def estimate_record_bytes(key: bytes | None, value: bytes | None, headers: Headers | None) -> int:
    """Return an upper bound on the record's size in a Kafka batch, excluding the batch's framing."""
    size_bytes = (len(key) if key else 0) + (len(value) if value else 0)
    for name, header_value in headers or ():
        size_bytes += len(name.encode()) + len(header_value or b"") + 8
    return size_bytes


def _iter_truncated_variants(
    key: bytes | None, value: bytes | None, headers: Headers, gate_headers: Headers, violations: list[Violation]
) -> Iterator[tuple[bytes | None, bytes | None, Headers]]:
    def build_violations_header(max_length: int | None, max_count: int | None = None) -> tuple[str, bytes]:
        truncated = [violation | {"message": violation["message"][:max_length]} for violation in violations[:max_count]]
        return "streamdq.violations", msgspec.json.encode(truncated)

    for max_length in (None, _TRUNCATED_MESSAGE_LENGTH, 0):
        yield key, value, [*headers, *gate_headers, build_violations_header(max_length)]
    # As a last resort, a stub whose origin header points to the record in the source.
    yield key, None, [*gate_headers, build_violations_header(None), _STUB_HEADER]
    yield None, None, [*gate_headers, build_violations_header(0, 1), _STUB_HEADER]


@dataclass
class QuarantinedBatch:
    """Quarantined records from one source topic, as parallel lists."""

    batch: Batch  # the source records: position, timestamp, key, value and original headers
    topic: str  # the quarantine topic
    partitions: IntArray  # in the quarantine topic
    offsets: IntArray
    quarantine_timestamps: IntArray
    encoded_violations: list[bytes]
    fingerprints: list[bytes]  # of the rule set that rejected each record
    stub_mask: Mask  # the records for which the quarantine topic has only the source position

    def __len__(self) -> int:
        return len(self.batch)

    @cached_property
    def violations(self) -> list[list[Violation]]:
        return list(map(_parse_violations, self.encoded_violations))

    def format_position(self, row: int) -> str:
        return format_position(self.topic, int(self.partitions[row]), int(self.offsets[row]))

    def filter_rows(self, mask: Mask) -> QuarantinedBatch:
        if mask.all():
            return self
        flags = mask.tolist()
        return QuarantinedBatch(
            self.batch.filter_rows(mask),
            self.topic,
            self.partitions[mask],
            self.offsets[mask],
            self.quarantine_timestamps[mask],
            list(compress(self.encoded_violations, flags)),
            list(compress(self.fingerprints, flags)),
            self.stub_mask[mask],
        )


@dataclass
class SkippedRecordCounts:
    """Counts of the records in a quarantine topic that do not belong to one gate."""

    other_gate_count: int = 0
    malformed_count: int = 0  # not written by a gate, or in a format that this release does not read
    malformed_positions: list[str] = field(default_factory=list)  # the first 5


def unpack_quarantine_records(
    stored_batch: Batch, gate: str, skipped_counts: SkippedRecordCounts
) -> Iterator[QuarantinedBatch]:
    """Yield the records of `gate` in a batch from a quarantine topic. Count the others in `skipped_counts`."""
    assert stored_batch.headers is not None
    gate_header = ("streamdq.gate", gate.encode())
    parsed_records = []
    all_headers: Any = stored_batch.headers
    for row, headers in enumerate(all_headers):
        try:
            if is_stub := headers[-1] == _STUB_HEADER:
                headers = headers[:-1]
            version, stored_gate_header, origin, timestamp, rules, violations = headers[-6:]
            if version != VERSION_HEADER or (origin[0], timestamp[0], rules[0], violations[0]) != _HEADER_NAMES:
                raise ValueError
            if stored_gate_header != gate_header:
                skipped_counts.other_gate_count += 1
                continue
            source, partition, offset = origin[1].split(b":")
            partition, offset, timestamp = int(partition), int(offset), int(timestamp[1])
            is_in_range = 0 <= partition < 2**31 and 0 <= offset < 2**53 and -(2**63) <= timestamp < 2**63
            if not (is_in_range and source.isascii()):
                raise ValueError
        except ValueError, TypeError, IndexError, AttributeError:
            skipped_counts.malformed_count += 1
            if len(skipped_counts.malformed_positions) < 5:
                skipped_counts.malformed_positions.append(stored_batch.format_position(row))
        else:
            original_headers, encoded_violations = headers[:-6] or None, violations[1] or b""
            record = source, row, partition, offset, timestamp, original_headers, encoded_violations, rules[1], is_stub
            parsed_records.append(record)
    for source, records in groupby(parsed_records, itemgetter(0)):
        yield _build_quarantined_batch(stored_batch, source.decode(), list(records))


def _build_quarantined_batch(stored_batch: Batch, source: str, records: list[tuple[Any, ...]]) -> QuarantinedBatch:
    columns = map(list, zip(*records, strict=True))
    _, rows, partitions, offsets, timestamps, headers, encoded_violations, fingerprints, stub_flags = columns

    def select_rows(column: Any) -> Any:
        return list(column) if len(rows) == len(stored_batch) else [column[row] for row in rows]

    values, keys = select_rows(stored_batch.values), select_rows(stored_batch.keys)
    batch = Batch(values, source, offsets, partitions, timestamps, keys, headers)
    for row, violations_json in enumerate(encoded_violations):
        if stub_flags[row]:
            batch.unreadable[row] = "it was too large for the quarantine topic, and the source no longer has it"
        elif violations_json.startswith(_HEADER_DECODE_ERROR_PREFIX):
            # Without its undecodable header the record might pass, but it is not the record that was produced.
            batch.unreadable[row] = _parse_violations(violations_json)[0]["message"]
    return QuarantinedBatch(
        batch,
        stored_batch.origin,
        np.array(select_rows(stored_batch.partitions), np.int64),
        np.array(select_rows(stored_batch.offsets), np.int64),
        np.array(select_rows(stored_batch.timestamps), np.int64),
        encoded_violations,
        fingerprints,
        np.array(stub_flags, bool),
    )


def _parse_violations(encoded_violations: bytes) -> list[Violation]:
    try:
        return _decode_violations(encoded_violations) or _UNKNOWN_VIOLATIONS
    except ValueError, RecursionError:
        return _UNKNOWN_VIOLATIONS
