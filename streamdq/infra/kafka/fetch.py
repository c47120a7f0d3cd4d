"""Collects the records that a consumer has prefetched into one batch."""

from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import Any, override

import numpy as np
from confluent_kafka import Consumer, KafkaError, KafkaException, Message, TopicPartition

from streamdq.core.batch import MAX_VALUE_BYTES, OMITTED_VALUE_REASON, Batch, Mask, estimate_batch_bytes
from streamdq.core.errors import StreamdqError
from streamdq.core.priority import yield_to_requests
from streamdq.infra.kafka.cluster import Cluster

type Sampler = Callable[[Sequence[bytes | None]], Mask] | None

MAX_RECORDS = 12_000
MAX_BYTES = 8_000_000
_INITIAL_CHUNK_SIZE = 16
_MAX_CHUNK_SIZE = 500  # records; few enough to stay in the CPU cache while they are unpacked
_MIN_SAMPLE_RATIO = 1 / 8  # batch limits count only sampled records, but at least this fraction of those read
_INVALID_HEADERS_MESSAGE = "a header's name is not valid UTF-8; the headers remain only in the source"

RETRY_TIMEOUT_SECONDS = 30

# `TopicReader` treats this `fetch.max.bytes` as an upper limit.
_PREFETCH_LIMITS = {"queued.min.messages": 20_000, "queued.max.messages.kbytes": 16_000, "fetch.max.bytes": 4_000_000}
_DEFAULT_CONFIG = {"fetch.queue.backoff.ms": 5}  # the default of a second starves a fast reader
# By default, the client decompresses a record batch to at most 100 MB. A larger one is fetched again, alone.
RETRY_CONFIG = {
    "receive.message.max.bytes": 150_000_000,
    "fetch.max.bytes": 1000,
    "fetch.wait.max.ms": 50,
    "fetch.error.backoff.ms": 50,
    "queued.min.messages": 1,
}
_REQUIRED_CONFIG = {
    "isolation.level": "read_committed",
    "enable.auto.commit": False,
    "enable.auto.offset.store": False,
    "enable.partition.eof": True,
    "message.max.bytes": 1000,  # limits only what is produced, but the client rejects a value above `fetch.max.bytes`
    "auto.offset.reset": "earliest",
}


@dataclass(frozen=True)
class FetchResult:
    batch: Batch
    next_offsets: dict[int, int]  # by partition; past any transaction markers and aborted records at its end
    is_full: bool  # a batch limit was reached, so there is probably a backlog
    skipped_count: int = 0  # records that the sampler excluded from `batch`
    # With `auto.offset.reset=error`: why the client has stopped fetching a partition, by partition.
    reset_reasons: dict[int, str] = field(default_factory=dict)
    end_offsets: dict[int, int] = field(default_factory=dict)  # for the partitions that were read to their end
    byte_count: int = 0  # decompressed

    @property
    def record_count(self) -> int:
        return len(self.batch) + self.skipped_count

    def iter_parts(self, row_ranges: Sequence[range]) -> Iterator[FetchResult]:
        """Yield a result for each of the consecutive `row_ranges`. Each can be committed before the next."""
        for batch in map(self.batch.slice_rows, row_ranges[:-1]):
            yield FetchResult(batch, batch.compute_next_offsets(), True)
        yield replace(self, batch=self.batch.slice_rows(row_ranges[-1]))


class BatchConsumer(Consumer):
    """Stores its start offsets, because an error has the first offset of its record batch, which may be earlier."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        self.config = config
        self.start_offsets: dict[int, int] = {}  # by partition

    @override
    def assign(self, partitions: list[TopicPartition]) -> None:
        super().assign(partitions)
        self.start_offsets = {position.partition: position.offset for position in partitions}

    @override
    def seek(self, partition: TopicPartition) -> None:
        super().seek(partition)
        self.start_offsets[partition.partition] = partition.offset


def create_consumer(
    cluster: Cluster, default_config: dict[str, Any], required_config: dict[str, Any], scale_factor: float = 1
) -> BatchConsumer:
    limits = {name: max(int(limit * scale_factor), 1) for name, limit in _PREFETCH_LIMITS.items()}
    defaults = _DEFAULT_CONFIG | limits | default_config
    return cluster.create_client(BatchConsumer, defaults, _REQUIRED_CONFIG | required_config)


def get_max_fetch_bytes(cluster: Cluster, scale_factor: float) -> int:
    """Return the user's `fetch.max.bytes`, or else the default."""
    value = cluster.properties.get("fetch.max.bytes", int(_PREFETCH_LIMITS["fetch.max.bytes"] * scale_factor))
    try:
        return int(value)
    except ValueError:
        raise StreamdqError(f"Kafka settings: fetch.max.bytes must be an integer, not {value!r}") from None


def fetch_batch(consumer: BatchConsumer, topic: str, timeout_seconds: float) -> FetchResult:
    """Block only for the first record, so a batch is small when traffic is light and large under load."""
    return collect_batch(consumer, topic, consumer.poll(timeout_seconds))


def collect_batch(
    consumer: BatchConsumer, topic: str, first_event: Message | None, scale_factor: float = 1, sampler: Sampler = None
) -> FetchResult:
    """Return `first_event` and the prefetched events after it, up to the batch limits times `scale_factor`.

    `sampler` selects records by value, so that the others need not be unpacked.
    """
    builder = BatchBuilder(sampler)
    builder.add_prefetched(consumer, first_event, scale_factor)
    if builder.decompression_failure:
        _retry_decompression(consumer, topic, *builder.decompression_failure, builder, scale_factor)
    return builder.build_result(topic, scale_factor)


def _retry_decompression(
    consumer: BatchConsumer, topic: str, partition: int, batch_offset: int, builder: BatchBuilder, scale_factor: float
) -> None:
    """Advance `consumer`, which would otherwise fetch the record batch at `batch_offset` forever."""
    offset = max(batch_offset, consumer.start_offsets.get(partition, 0))
    with closing(Consumer(consumer.config | RETRY_CONFIG)) as retry_consumer:
        event = _poll_first_event(retry_consumer, TopicPartition(topic, partition, offset))
        if (failed_offset := _get_failed_batch_offset(event)) is None:
            builder.add_prefetched(retry_consumer, event, scale_factor)
        else:
            start_position = TopicPartition(topic, partition, max(offset, failed_offset))
            for record_offset in _find_batch_offsets(retry_consumer, start_position, failed_offset):
                builder.add_placeholder(partition, record_offset)
    if partition not in builder.reset_reasons:
        consumer.seek(TopicPartition(topic, partition, builder.next_offsets[partition]))


def _find_batch_offsets(consumer: Consumer, start: TopicPartition, batch_offset: int) -> range:
    """Return up to `MAX_RECORDS` offsets from `start` that belong to the undecompressable batch at `batch_offset`.

    The client does not report where a batch ends, but a fetch from any of its offsets fails with the same first offset.
    """

    def is_past_batch(offset: int) -> bool:
        event = _poll_first_event(consumer, TopicPartition(start.topic, start.partition, offset))
        return _get_failed_batch_offset(event) != batch_offset

    _, end_offset = consumer.get_watermark_offsets(start, RETRY_TIMEOUT_SECONDS)
    candidates = range(start.offset, max(min(start.offset + MAX_RECORDS, end_offset), start.offset + 1))
    if len(candidates) == 1 or is_past_batch(candidates[1]):  # the usual case: one oversized record
        return candidates[:1]
    if not is_past_batch(candidates[-1]):
        return candidates
    return candidates[: bisect_left(candidates, True, 2, len(candidates) - 1, key=is_past_batch)]


def _poll_first_event(consumer: Consumer, position: TopicPartition) -> Message:
    consumer.assign([position])
    if (event := consumer.poll(RETRY_TIMEOUT_SECONDS)) is None:
        cause = f"cannot fetch {position.topic}:{position.partition}:{position.offset}"
        raise KafkaException(KafkaError(KafkaError._TIMED_OUT, cause))
    return event


def _get_failed_batch_offset(event: Message) -> int | None:
    error = event.error()
    return event.offset() if error and error.code() == KafkaError._BAD_COMPRESSION else None


class BatchBuilder:
    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self.record_count = self.total_bytes = self._max_record_bytes = 0
        self.next_offsets: dict[int, int] = {}
        self.end_offsets: dict[int, int] = {}
        self.decompression_failure: tuple[int, int] | None = None  # partition and offset; the client repeats any other
        self.reset_reasons: dict[int, str] = {}
        self.values: list[Any] = []
        self._offsets, self._partitions, self._timestamps = array("q"), array("q"), array("q")
        self._keys: list[Any] = []
        self._headers: list[Any] = []
        self._read_errors: dict[int, str] = {}

    def build_result(self, topic: str, scale_factor: float) -> FetchResult:
        envelope = self._timestamps, self._keys, self._headers, self._read_errors
        batch = Batch(self.values, topic, self._offsets, self._partitions, *envelope)
        batch.max_record_bytes = self._max_record_bytes
        is_full = self.estimate_remaining_capacity(scale_factor) <= 0 or self.record_count >= MAX_RECORDS * scale_factor
        skipped_count = self.record_count - len(self.values)
        return FetchResult(
            batch, self.next_offsets, is_full, skipped_count, self.reset_reasons, self.end_offsets, self.total_bytes
        )

    def estimate_remaining_capacity(self, scale_factor: float) -> int:
        """Estimate in records, from their mean size so far, because `consume` takes a count and no byte limit."""
        sample_ratio = max((len(self.values) + 1) / (self.record_count + 1), _MIN_SAMPLE_RATIO)
        max_records = min(MAX_RECORDS, MAX_BYTES * (self.record_count or 1) / (self.total_bytes + 1))
        return int(max_records * scale_factor / sample_ratio) - self.record_count

    def add_prefetched(self, consumer: Consumer, first_event: Message | None, scale_factor: float) -> None:
        events, chunk_size = [] if first_event is None else [first_event], 1
        while events:
            yield_to_requests()
            self._add_events(events)
            if len(events) != chunk_size:  # the prefetch queue is empty
                break
            capacity = self.estimate_remaining_capacity(scale_factor)
            chunk_size = min(max(4 * chunk_size, _INITIAL_CHUNK_SIZE), _MAX_CHUNK_SIZE, capacity)
            events = consumer.consume(chunk_size, 0) if chunk_size > 0 else []

    def add_placeholder(self, partition: int, offset: int) -> None:
        """Add a record of which only the position is known."""
        self._read_errors[len(self.values)] = OMITTED_VALUE_REASON
        self.values.append(b"")
        self._offsets.append(offset)
        self._partitions.append(partition)
        self._timestamps.append(-1)
        self._keys.append(None)
        self._headers.append(None)
        self.record_count += 1
        self.next_offsets[partition] = offset + 1

    def _add_events(self, events: list[Message]) -> None:
        has_errors = any(map(Message.error, events))
        messages: list[Any] = [event for event in events if event.error() is None] if has_errors else events
        self.record_count += len(messages)
        partitions: list[Any] = list(map(Message.partition, messages))
        last_messages, value_sizes = dict(zip(partitions, messages, strict=True)), list(map(len, messages))
        self.next_offsets |= {partition: message.offset() + 1 for partition, message in last_messages.items()}
        if has_errors:
            self._add_errors([event for event in events if event.error() is not None])
        first_row = len(self.values)
        if self._sampler:
            messages = [messages[row] for row in np.flatnonzero(self._sampler(list(map(Message.value, messages))))]
            partitions = list(map(Message.partition, messages))
        self.values += map(Message.value, messages)
        self._offsets.fromlist(list(map(Message.offset, messages)))  # type: ignore[arg-type]
        self._partitions.fromlist(partitions)
        self._timestamps.fromlist(list(map(itemgetter(1), map(Message.timestamp, messages))))
        self._keys += map(Message.key, messages)
        pending_headers = map(Message.headers, messages)
        while len(self._headers) < len(self.values):
            try:
                self._headers += pending_headers
            except SystemError, UnicodeDecodeError:  # a second `headers()` call on it would crash the process
                self._read_errors[len(self._headers)] = _INVALID_HEADERS_MESSAGE
                self._headers.append(None)
        total_bytes, max_bytes = estimate_batch_bytes(self._keys[first_row:], value_sizes, self._headers[first_row:])
        self.total_bytes += total_bytes
        self._max_record_bytes = max(max_bytes, self._max_record_bytes)
        if max_bytes > MAX_VALUE_BYTES:
            for row, message in enumerate(messages, first_row):
                if len(message) > MAX_VALUE_BYTES:
                    self.values[row], self._read_errors[row] = b"", OMITTED_VALUE_REASON

    def _add_errors(self, events: list[Any]) -> None:
        for event in events:
            error_code, partition = event.error().code(), event.partition()
            if error_code == KafkaError._PARTITION_EOF:
                self.end_offsets[partition] = event.offset()
                self.next_offsets[partition] = max(event.offset(), self.next_offsets.get(partition, 0))
            elif error_code == KafkaError._BAD_COMPRESSION:
                self.decompression_failure = partition, event.offset()
            elif error_code == KafkaError._AUTO_OFFSET_RESET:  # not raised: Kafka may no longer have this batch
                self.reset_reasons[partition] = event.error().str()
            else:
                raise KafkaException(event.error())
