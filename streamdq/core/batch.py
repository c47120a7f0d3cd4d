"""The batch of records on which every step operates."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from streamdq.core.lazy_values import LazyValues

type Headers = list[tuple[str, bytes | None]]
type Mask = NDArray[np.bool_]
type IntArray = NDArray[np.int64]

MAX_VALUE_BYTES = 32_000_000  # of a Kafka record, after decompression
# The reason in `Batch.unreadable` for a value that remains only in its topic. The batch has an empty value instead.
OMITTED_VALUE_REASON = f"the value does not decompress to at most {MAX_VALUE_BYTES:,} bytes"
_ENVELOPE_CHUNK_RECORDS = 128


@dataclass
class Batch:
    """Records as parallel sequences, indexed by row. One is None if the source does not provide that attribute."""

    values: Sequence[Any]  # in the form that the batch's format reads; None is a tombstone
    origin: str = "records"  # a topic or a file
    offsets: Sequence[int] | None = None  # in a file, line or row numbers
    partitions: Sequence[int] | None = None
    timestamps: Sequence[int] | None = None  # Kafka's, in milliseconds
    keys: Sequence[bytes | None] | None = None
    headers: Sequence[Headers | None] | None = None
    unreadable: dict[int, str] = field(default_factory=dict)  # the reason for each row that the source could not read

    def __len__(self) -> int:
        return len(self.values)

    @cached_property
    def timestamp_array(self) -> IntArray:
        return _to_int_array(self.timestamps)

    @cached_property
    def partition_array(self) -> IntArray:
        return _to_int_array(self.partitions)

    @cached_property
    def offset_array(self) -> IntArray:
        return _to_int_array(self.offsets)

    @cached_property
    def max_record_bytes(self) -> int:
        """An upper bound on the size of a Kafka record. A fetch sets it, while the records are in the CPU cache."""
        value_sizes = list(map(len, filter(None, self.values)))
        return estimate_batch_bytes(self.keys or (), value_sizes, self.headers or ())[1]

    def format_position(self, row: int) -> str:
        offset = row if self.offsets is None else self.offsets[row]
        return format_position(self.origin, None if self.partitions is None else self.partitions[row], offset)

    def compute_next_offsets(self) -> dict[int, int]:
        """Return the offset after each partition's last record."""
        last_offsets = dict(zip(self.partitions or (), self.offsets or (), strict=True))
        return {partition: offset + 1 for partition, offset in last_offsets.items()}

    def slice_rows(self, rows: range) -> Batch:
        if len(rows) == len(self):
            return self

        def slice_column(column: Sequence[Any] | None) -> Sequence[Any] | None:
            return None if column is None else column[rows.start : rows.stop]

        return Batch(
            self.values[rows.start : rows.stop],
            self.origin,
            rows if self.offsets is None else slice_column(self.offsets),
            slice_column(self.partitions),
            slice_column(self.timestamps),
            slice_column(self.keys),
            slice_column(self.headers),
            {row - rows.start: reason for row, reason in self.unreadable.items() if row in rows},
        )

    def take_rows(self, rows: IntArray) -> Batch:
        """Like `filter_rows` for ascending `rows`, which must be readable. It is faster if they are few."""
        row_list = rows.tolist()

        def take_column(column: Sequence[Any] | None) -> Any:
            if type(column) is array:
                return array("q", _to_int_array(column)[rows].tobytes())
            if isinstance(column, LazyValues):
                return column.select_values(row_list)
            return None if column is None else list(map(column.__getitem__, row_list))

        offsets = range(len(self)) if self.offsets is None else self.offsets
        columns = offsets, self.partitions, self.timestamps, self.keys, self.headers
        return Batch(take_column(self.values), self.origin, *map(take_column, columns))

    def filter_rows(self, mask: Mask) -> Batch:
        flags, values = mask.tolist(), self.values

        def filter_column(column: Sequence[Any] | None) -> Sequence[Any] | None:
            if type(column) is array:
                return array("q", _to_int_array(column)[mask].tobytes())
            return None if column is None else list(compress(column, flags))

        new_rows = np.cumsum(mask) - 1 if self.unreadable else ()
        return Batch(
            values.select_values(np.flatnonzero(mask).tolist())
            if isinstance(values, LazyValues)
            else list(compress(values, flags)),
            self.origin,
            filter_column(range(len(self)) if self.offsets is None else self.offsets),
            filter_column(self.partitions),
            filter_column(self.timestamps),
            filter_column(self.keys),
            filter_column(self.headers),
            {int(new_rows[row]): reason for row, reason in self.unreadable.items() if flags[row]},
        )


def _to_int_array(column: Sequence[int] | None) -> IntArray:
    """A fetch stores integers in an `array`, which needs no object for each and no copy here."""
    assert column is not None
    return np.frombuffer(column, np.int64) if type(column) is array else np.fromiter(column, np.int64, len(column))


def estimate_batch_bytes(
    keys: Sequence[bytes | None], value_sizes: Sequence[int], headers: Sequence[Headers | None]
) -> tuple[int, int]:
    """Return the approximate total size of these Kafka records, and an upper bound on the size of the largest."""
    # MessagePack measures many keys and headers in one call, and is never under half of their size in Kafka.
    chunks = (slice(start, start + _ENVELOPE_CHUNK_RECORDS) for start in range(0, len(keys), _ENVELOPE_CHUNK_RECORDS))
    envelope_sizes = [len(msgspec.msgpack.encode((keys[chunk], headers[chunk]))) for chunk in chunks]
    return sum(value_sizes) + sum(envelope_sizes), max(value_sizes, default=0) + 2 * max(envelope_sizes, default=0)


def format_position(origin: str, partition: int | None, offset: int) -> str:
    """Return `topic:partition:offset`, or `file:line` if `partition` is None."""
    return f"{origin}:{offset}" if partition is None else f"{origin}:{partition}:{offset}"


def split_by_weight(weights: IntArray, max_weight: int) -> list[range]:
    """Return consecutive row ranges, each of at most `max_weight` in total or of one row. There is at least one."""
    cumulative_weights = np.append(0, weights).cumsum()
    ranges, start = list[range](), 0
    while start < len(weights):
        stop = int(cumulative_weights.searchsorted(cumulative_weights[start] + max_weight, "right")) - 1
        ranges.append(range(start, max(stop, start + 1)))
        start = ranges[-1].stop
    return ranges or [range(0)]


def build_mask(rows: IntArray | list[int], size: int) -> Mask:
    mask = np.zeros(size, bool)
    mask[rows] = True
    return mask


def replace_items[Item](items: Sequence[Item], indices: IntArray, new_items: Iterable[Item]) -> list[Item]:
    result = list(items)
    for index, item in zip(indices.tolist(), new_items, strict=True):
        result[index] = item
    return result
