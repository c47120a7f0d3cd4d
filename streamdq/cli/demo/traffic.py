"""Sends generated impressions and clicks at a steady rate, with a simulated incident."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

import orjson
from confluent_kafka import Producer

from streamdq.cli.demo.clicks import CLICKS_PER_SECOND, generate_clicks
from streamdq.cli.demo.impressions import Record, generate_impressions
from streamdq.infra.clock import get_now_ms
from streamdq.infra.kafka.cluster import Cluster

RECORDS_PER_SECOND = 500  # low, since the embedded Redis is written in Python
_CATCH_UP_FACTOR = 5
_CYCLE_SECONDS = 60
_BAD_RELEASE_SECONDS = range(4, 14)
_TICK_SECONDS = 0.05


def iter_ticks(timeout_seconds: float, is_done: Callable[[], bool]) -> Iterator[float]:
    """Yield the monotonic time every `_TICK_SECONDS`, until `timeout_seconds` have passed or `is_done()` is true."""
    deadline = time.monotonic() + timeout_seconds
    while (now := time.monotonic()) < deadline and not is_done():
        yield now
        time.sleep(_TICK_SECONDS)


def generate_impressions_with_incident(start_ms: int) -> Iterator[Record]:
    """For a few seconds of each cycle, a bad release sends a third of the currencies in lower case."""
    for sequence_number, record in enumerate(generate_impressions(start_ms, RECORDS_PER_SECOND)):
        is_bad_release = sequence_number // RECORDS_PER_SECOND % _CYCLE_SECONDS in _BAD_RELEASE_SECONDS
        if is_bad_release and sequence_number % 3 == 0 and not record.violated_rule:
            event = orjson.loads(record.value)
            event["currency"] = event["currency"].lower()
            record = record._replace(value=orjson.dumps(event), violated_rule="currency.one_of")
        yield record


@dataclass
class _RecordStream:
    topic: str
    records: Iterator[Record]
    records_per_second: int
    sent_count: int = 0


class TrafficGenerator:
    """Sends impressions and, with `clicks_topic`, clicks on them."""

    def __init__(self, cluster: Cluster, topic: str, clicks_topic: str | None = None) -> None:
        self._producer = cluster.create_client(Producer, {}, {})
        with cluster.translate_errors():
            for name in filter(None, (topic, clicks_topic)):
                self._producer.list_topics(name, 5)  # otherwise the first record can wait 1 s for metadata
        start_ms = get_now_ms()
        self._streams = [_RecordStream(topic, generate_impressions_with_incident(start_ms), RECORDS_PER_SECOND)]
        if clicks_topic:
            clicks = generate_clicks(generate_impressions_with_incident(start_ms), start_ms)
            self._streams.append(_RecordStream(clicks_topic, clicks, CLICKS_PER_SECOND))
        self._start_time = self._last_send_time = time.monotonic()
        self._stream_seconds = 0.0

    @property
    def sent_count(self) -> int:
        """The number of impressions."""
        return self._streams[0].sent_count

    def send_due_records(self) -> None:
        now = time.monotonic()
        # Limit the catch-up rate after a stall: the embedded broker keeps only 5 MiB per partition.
        max_step_seconds = _CATCH_UP_FACTOR * min(now - self._last_send_time, 1)
        self._stream_seconds = min(now - self._start_time, self._stream_seconds + max_step_seconds)
        self._last_send_time = now
        for stream in self._streams:
            due_count = int(self._stream_seconds * stream.records_per_second) - stream.sent_count
            for record in islice(stream.records, due_count):
                record.send(self._producer, stream.topic)
                stream.sent_count += 1
        self._producer.poll(0)

    def close(self) -> None:
        self._producer.close()
