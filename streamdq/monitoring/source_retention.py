"""Measures how close the source topic's retention is to deleting records that the gate has not read."""

import json
import time
from collections import deque
from contextlib import closing
from typing import NamedTuple

from streamdq.core.errors import Unavailable
from streamdq.core.units import format_duration
from streamdq.infra.clock import get_now_ms
from streamdq.infra.kafka.cluster import TIMEOUT_SECONDS, Cluster, Topic, to_topic_offsets
from streamdq.infra.kafka.fetch import create_consumer

_BASELINE_AGE_SECONDS = 10  # a record is overdue once it has been unread for this long
_CATCH_UP_SECONDS = 900
_BISECTION_STEPS = 7  # for a resolution of 1% of `retention.ms`
_SAMPLE_CONFIG = {
    "group.id": "streamdq.reader",
    "statistics.interval.ms": 100,
    "queued.min.messages": 1,  # so that the client sends one fetch request and then waits
    "fetch.queue.backoff.ms": 60_000,
    "fetch.wait.max.ms": 50,
}


class RetentionUsage(NamedTuple):
    ratio: float  # Kafka may delete unread records from 1
    limit: str = ""  # the setting that `ratio` refers to, with its value
    is_catching_up: bool = True  # at the current rate, the backlog ends within `_CATCH_UP_SECONDS`


class RetentionMeter:
    """Sends no request while the gate has no overdue record."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._history: deque[tuple[float, dict[int, range]]] = deque()  # the unread ranges, by monotonic time
        self._bytes_per_offset: dict[int, float] = {}  # by partition, least recently sampled first

    def measure_usage(self, source: Topic, unread_ranges: dict[int, range]) -> RetentionUsage | None:
        """Returns None until an earlier call is old enough to compare with."""
        now, history = time.monotonic(), self._history
        history.append((now, unread_ranges))
        while len(history) > 1 and now - history[1][0] >= _BASELINE_AGE_SECONDS:
            history.popleft()
        baseline_time, baseline_ranges = history[0]
        if any(unread_ranges.values()) and now - baseline_time < _BASELINE_AGE_SECONDS:
            return None
        overdue_ranges = {
            partition: offsets
            for partition, offsets in unread_ranges.items()
            if offsets and offsets.start < baseline_ranges.get(partition, range(0)).stop
        }
        usages = [RetentionUsage(0)]
        if overdue_ranges and (config := self._cluster.get_topic_config(source.name)).has_delete_policy:
            # By partition, so that progress on the others does not hide one that is stalled.
            is_catching_up = all(
                (len(baseline_ranges[partition]) - len(offsets)) * _CATCH_UP_SECONDS
                > len(offsets) * (now - baseline_time)
                for partition, offsets in overdue_ranges.items()
            )
            if config.retention_ms >= 0:
                ratio = self._measure_age_ratio(source, overdue_ranges, config.retention_ms)
                limit = f"retention.ms ({format_duration(config.retention_ms)})"
                usages.append(RetentionUsage(ratio, limit, is_catching_up))
            if config.retention_bytes >= 0:
                ratio = self._estimate_max_bytes(source, overdue_ranges) / max(config.retention_bytes, 1)
                usages.append(RetentionUsage(ratio, f"retention.bytes ({config.retention_bytes:,})", is_catching_up))
        return max(usages)

    def _measure_age_ratio(self, source: Topic, ranges: dict[int, range], retention_ms: int) -> float:
        """Kafka deletes only from the start of a log, so a record is as old as the latest timestamp up to it.

        The time index reflects that, whereas the record's own timestamp may be far earlier.
        """
        now_ms = get_now_ms()

        def has_older_record(ratio: float) -> bool:
            cutoff_offsets = self._cluster.get_offsets_for_timestamp(source, now_ms - int(ratio * retention_ms))
            return any(offsets.start < cutoff_offsets[partition] for partition, offsets in ranges.items())

        if not has_older_record(2**-_BISECTION_STEPS):  # the usual case, which then needs few requests
            return 0
        if has_older_record(1):
            return 1
        ratio = 0.0
        for step in range(1, _BISECTION_STEPS + 1):
            if has_older_record(ratio + 2**-step):
                ratio += 2**-step
        return ratio

    def _estimate_max_bytes(self, source: Topic, ranges: dict[int, range]) -> float:
        """Returns the stored size of the largest backlog. Each call samples one partition, in rotation."""
        sizes = self._bytes_per_offset
        unsampled = sorted(ranges.keys() - sizes.keys(), key=lambda partition: -len(ranges[partition]))
        sampled = next(partition for partition in (*unsampled, *sizes) if partition in ranges)
        sample = _sample_bytes_per_offset(self._cluster, source.name, sampled, ranges[sampled])
        sizes.pop(sampled, None)
        sizes[sampled] = sample
        return max(len(offsets) * sizes.get(partition, 0) for partition, offsets in ranges.items())


def _sample_bytes_per_offset(cluster: Cluster, topic: str, partition: int, offsets: range) -> float:
    """A response has whole record batches, so only one that starts where another ended has no earlier records."""
    response_bytes, offset_count = _measure_fetch(cluster, topic, partition, offsets.start)
    if offset_count < len(offsets):
        response_bytes, offset_count = _measure_fetch(cluster, topic, partition, offsets.start + offset_count)
    return response_bytes / offset_count


def _measure_fetch(cluster: Cluster, topic: str, partition: int, offset: int) -> tuple[int, int]:
    """Returns the compressed size and the offset count of one response. DescribeLogDirs would need a cluster ACL."""
    reports: list[str] = []
    config = {**_SAMPLE_CONFIG, "stats_cb": reports.append}
    with closing(create_consumer(cluster, {}, config)) as consumer, cluster.translate_errors():
        consumer.assign(to_topic_offsets(topic, {partition: offset}))
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            consumer.poll(0.1)
            if reports:
                stats = json.loads(reports.pop())
                partition_stats = stats["topics"].get(topic, {}).get("partitions", {}).get(str(partition), {})
                if (offset_count := partition_stats.get("next_offset", 0) - offset) > 0:
                    return stats["rx_bytes"], offset_count
    raise Unavailable(f"no records from {topic} for {TIMEOUT_SECONDS} s", "kafka")
