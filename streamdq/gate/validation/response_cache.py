"""Caches recent responses to events, so that any worker can return one to an application with no Kafka client."""

import asyncio
import threading
from collections import OrderedDict
from contextlib import suppress

from streamdq.config.topology import ValidationTopics
from streamdq.core.batch import Batch
from streamdq.core.errors import StreamdqError, Unavailable
from streamdq.core.units import MINUTE_MS, format_duration
from streamdq.gate.validation.batcher import TIMEOUT_SECONDS
from streamdq.gate.validation.messages import ValidationResponse, ensure_validation_topic, parse_event_time_ms
from streamdq.infra.clock import get_now_ms
from streamdq.infra.kafka.cluster import Cluster
from streamdq.infra.kafka.follower import TopicFollower
from streamdq.infra.topics.internal_topic import from_json

MAX_CACHE_BYTES = 64 * 2**20
_ENTRY_OVERHEAD_BYTES = 300  # memory per cached response


class ResponseExpiredError(StreamdqError):
    pass


class ResponseCache:
    """Consumes the response topic from the first `fetch_response` on. Only the event loop modifies its state."""

    def __init__(self, cluster: Cluster, topics: ValidationTopics) -> None:
        self._cluster, self._topics = cluster, topics
        self._responses = OrderedDict[str, bytes]()  # by id, oldest first
        self._cached_bytes = 0
        self._evicted_until_ms = 0  # responses to events up to this time may have been evicted
        self._waiters: dict[str, list[asyncio.Event]] = {}
        self._caught_up = asyncio.Event()
        self._closed = threading.Event()
        self._follower: TopicFollower | None = None

    async def fetch_response(self, event_id: str, timeout_seconds: float) -> ValidationResponse | None:
        """Wait up to `timeout_seconds` for the response to an event. Return None if it has not arrived."""
        published_ms, ttl_ms = parse_event_time_ms(event_id) or 0, self._topics.answers_expire
        if published_ms <= get_now_ms() - ttl_ms:
            raise ResponseExpiredError(f"responses expire {format_duration(ttl_ms)} after their event")
        await self._wait_until_caught_up()
        if event_id not in self._responses and published_ms <= self._evicted_until_ms:
            raise ResponseExpiredError(f"the response was evicted from the {MAX_CACHE_BYTES // 2**20} MiB cache")
        if event_id not in self._responses and timeout_seconds:
            await self._wait_for_response(event_id, timeout_seconds)
        return from_json(self._responses.get(event_id), ValidationResponse)

    def close(self) -> None:
        self._closed.set()
        if self._follower:
            self._follower.join(2)

    async def _wait_until_caught_up(self) -> None:
        if not self._follower:
            schedule = asyncio.get_running_loop().call_soon_threadsafe
            self._follower = TopicFollower(
                self._cluster,
                self._topics.responses,
                self._closed,
                get_start_offset=lambda _: self._find_start_offset(),
                on_batch=lambda batch: schedule(self._store_responses, _extract_event_responses(batch)),
                on_state_change=lambda is_at_end: schedule(self._caught_up.set if is_at_end else self._caught_up.clear),
            )
            self._follower.start()
        try:
            await asyncio.wait_for(self._caught_up.wait(), TIMEOUT_SECONDS)
        except TimeoutError:
            raise Unavailable(self._follower.lag_cause, "kafka") from None

    async def _wait_for_response(self, event_id: str, timeout_seconds: float) -> None:
        self._waiters.setdefault(event_id, []).append(arrival_event := asyncio.Event())
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(arrival_event.wait(), timeout_seconds)
        finally:
            self._waiters[event_id].remove(arrival_event)
            if not self._waiters[event_id]:
                del self._waiters[event_id]

    def _find_start_offset(self) -> int:
        """Return the offset of the oldest unexpired response, with a minute's margin for clock skew."""
        topic = ensure_validation_topic(self._cluster, self._topics, self._topics.responses).topic
        return self._cluster.get_offsets_for_timestamp(topic, get_now_ms() - self._topics.answers_expire - MINUTE_MS)[0]

    def _store_responses(self, responses: list[tuple[str, bytes]]) -> None:
        for event_id, response in responses:
            if event_id not in self._responses:  # a request may be processed again after a crash; keep the first
                self._responses[event_id] = response
                self._cached_bytes += len(response) + _ENTRY_OVERHEAD_BYTES
            for arrival_event in self._waiters.get(event_id, ()):
                arrival_event.set()
        now_ms = get_now_ms()
        while self._responses:
            published_ms = parse_event_time_ms(next(iter(self._responses))) or 0
            if now_ms - self._topics.answers_expire < published_ms and self._cached_bytes <= MAX_CACHE_BYTES:
                break
            self._cached_bytes -= len(self._responses.popitem(last=False)[1]) + _ENTRY_OVERHEAD_BYTES
            self._evicted_until_ms = max(self._evicted_until_ms, min(published_ms, now_ms))


def _extract_event_responses(batch: Batch) -> list[tuple[str, bytes]]:
    """Return the event id and payload of each record whose key is an event id."""
    keys = [(key or b"").decode(errors="replace") for key in batch.keys or ()]
    return [(key, value) for key, value in zip(keys, batch.values, strict=True) if value and parse_event_time_ms(key)]
