"""Produces events to a request topic, for applications with no Kafka client."""

from concurrent.futures import Executor
from itertools import compress
from typing import NamedTuple

from streamdq.config.topology import ValidationTopics
from streamdq.core.batch import Batch, Headers
from streamdq.core.errors import StreamdqError, Unavailable
from streamdq.core.quarantine import estimate_record_bytes
from streamdq.gate.validation.batcher import Batcher
from streamdq.gate.validation.messages import (
    CORRELATION_ID_HEADER,
    FORMAT_HEADER,
    GATE_HEADER,
    ensure_validation_topic,
    generate_event_id,
)
from streamdq.infra.clock import get_now_ms
from streamdq.infra.kafka.cluster import Cluster
from streamdq.infra.kafka.writer import Writer

_REQUEST_OVERHEAD_BYTES = 300  # memory per queued request


class RecordTooLargeError(StreamdqError):
    pass


class _RequestRecord(NamedTuple):
    key: bytes | None
    value: bytes
    headers: Headers
    size_bytes: int


class EventPublisher:
    def __init__(self, cluster: Cluster, topics: ValidationTopics, executor: Executor) -> None:
        self._cluster, self._topics = cluster, topics
        self._batcher = Batcher(self._send_requests, executor)
        self._writer: Writer | None = None
        self._max_record_bytes = 0

    async def publish_event(
        self, gate_name: str, key: bytes | None, value: bytes, headers: Headers, *, as_json: bool
    ) -> str:
        """Return the event's id after the brokers have acknowledged the event."""
        event_id = generate_event_id(get_now_ms())
        headers = [
            *headers,
            (GATE_HEADER, gate_name.encode()),
            (CORRELATION_ID_HEADER, event_id.encode()),
            (FORMAT_HEADER, b"json" if as_json else b"gate"),
        ]
        request = _RequestRecord(key, value, headers, estimate_record_bytes(key, value, headers))
        if not await self._batcher.submit_item(request, request.size_bytes + _REQUEST_OVERHEAD_BYTES):
            message = f"{self._topics.requests} accepts records of at most {self._max_record_bytes:,} bytes"
            raise RecordTooLargeError(message)
        return event_id

    def _send_requests(self, requests: list[_RequestRecord]) -> list[bool]:
        """Return whether each request was sent. An oversized one is skipped, because it would fail the whole batch."""
        topic_name = self._topics.requests
        try:
            if not self._writer:
                output = ensure_validation_topic(self._cluster, self._topics, topic_name)
                self._writer = Writer(self._cluster, None, output.max_batch_bytes)
                self._max_record_bytes = output.max_record_bytes
                self._writer.prefetch_metadata([topic_name])
            size_mask = [request.size_bytes <= self._max_record_bytes for request in requests]
            if accepted_requests := list(compress(requests, size_mask)):
                keys, values, headers, _ = zip(*accepted_requests, strict=True)
                self._writer.write(Batch(values, topic_name, keys=keys, headers=headers))
            self._writer.flush()
        except Unavailable:
            writer, self._writer = self._writer, None
            if writer:
                writer.close()
            raise
        return size_mask
