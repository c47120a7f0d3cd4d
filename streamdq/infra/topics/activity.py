"""Recent counts and measurements of each gate, summed over its workers. The console's charts use them."""

import threading
from collections import deque
from collections.abc import Iterator
from datetime import datetime
from functools import partial
from typing import Self, override

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from streamdq.core.batch import Batch
from streamdq.core.rule_counts import RuleCounts, add_counts
from streamdq.core.units import DAY_MS, HOUR_MS, SECOND_MS
from streamdq.infra.clock import get_now_ms
from streamdq.infra.kafka.cluster import Cluster
from streamdq.infra.kafka.follower import TopicFollower
from streamdq.infra.topics.internal_topic import InternalTopic, from_json

ACTIVITY = InternalTopic("streamdq.activity", is_compacted=False, retention_ms=DAY_MS)
ACTIVITY_RETENTION_MS = HOUR_MS  # in `ActivityCache`
MIN_PUBLISH_INTERVAL_MS = 2 * SECOND_MS  # per gate; an incident may cause an earlier record
_BUCKETS_PER_DOUBLING = 8  # keeps the error of a quantile within 5%
type DurationHistogram = dict[int, int]  # count by bucket index


def build_duration_histogram(durations_seconds: ArrayLike, weight: int = 1) -> DurationHistogram:
    """Count each duration `weight` times. A duration below 1 ms counts as 1 ms."""
    milliseconds = np.asarray(durations_seconds, np.float64) * 1000
    exponents = np.log2(milliseconds.clip(min=1))
    bucket_indexes = np.rint(exponents * _BUCKETS_PER_DOUBLING).astype(np.int64)
    counts = np.bincount(bucket_indexes)
    buckets = np.flatnonzero(counts)
    return dict(zip(buckets.tolist(), (counts[buckets] * weight).tolist(), strict=True))


def estimate_quantile(histogram: DurationHistogram, fraction: float) -> float | None:
    """Return the quantile in seconds, or None if `histogram` is empty."""
    remaining_count = fraction * sum(histogram.values())
    for bucket in sorted(histogram):
        remaining_count -= histogram[bucket]
        if remaining_count <= 0:
            return round(float(2 ** (bucket / _BUCKETS_PER_DOUBLING)) / 1000, 4)
    return None


class ActivityCounts(RuleCounts):
    """`checked_counts` is left empty, so it is not stored."""

    event_latency: DurationHistogram = msgspec.field(name="delay", default_factory=dict)  # event time to read time
    gate_latency: DurationHistogram = msgspec.field(name="in_gate", default_factory=dict)  # read time to write time

    @override
    def merge_counts(self, other: Self) -> None:
        super().merge_counts(other)
        add_counts(self.event_latency, other.event_latency)
        add_counts(self.gate_latency, other.gate_latency)


class Measurement(msgspec.Struct, omit_defaults=True):
    """One evaluation of a monitor, for the group that is furthest out of bounds or nearest to it."""

    timestamp: datetime = msgspec.field(name="at")
    value: float | None = None  # None without a verdict
    low: float | None = None
    high: float | None = None
    group: str | None = None
    broken_groups: int = 0


class Activity(msgspec.Struct, kw_only=True):
    """The increments of one commit of the monitor agent. Counts for the same step add up across records."""

    version: int = 1
    step_ms: int = msgspec.field(name="step")
    counts: dict[int, ActivityCounts] = {}  # by the start of the step in which the records were read
    measurements: dict[str, list[Measurement]] = {}  # by monitor


def to_records(gate: str, activity: Activity) -> Batch:
    has_data = activity.counts or activity.measurements
    return ACTIVITY.build_batch({gate: msgspec.json.encode(activity)} if has_data else {})


class ActivityCache:
    """The last hour of activity of every gate. The topic is consumed only from the first `iter_since` call."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._records: dict[bytes | None, deque[tuple[int, bytes | None]]] = {}  # kept encoded, to save memory
        self._lock = threading.Lock()
        self._closed, self._loaded = threading.Event(), threading.Event()
        self._follower: TopicFollower | None = None

    def iter_since(self, gate: str, start_ms: int, gate_count: int) -> Iterator[Activity]:
        """Yield the activity written at or after `start_ms`. `gate_count` is the number of gates on the topic."""
        with self._lock:
            if self._follower is None:
                self._follower = TopicFollower(
                    self._cluster,
                    ACTIVITY.name,
                    self._closed,
                    get_start_offset=partial(self._get_start_offset, gate_count),
                    on_batch=self._cache_batch,
                    # An error also ends the wait: the gates report outages and create the topic.
                    on_state_change=lambda _: self._loaded.set(),
                )
                self._follower.start()
        self._loaded.wait(3)
        with self._lock:
            values = [value for timestamp_ms, value in self._records.get(gate.encode(), ()) if timestamp_ms >= start_ms]
        return filter(None, (from_json(value, Activity) for value in values))

    def close(self) -> None:
        self._closed.set()
        if self._follower:
            self._follower.join(2)

    def _get_start_offset(self, gate_count: int, next_offset: int | None) -> int:
        if next_offset is not None:
            return next_offset
        topic = self._cluster.get_topic(ACTIVITY.name)
        # Each record takes two offsets, because a transaction marker follows it.
        max_offset_count = 2 * gate_count * ACTIVITY_RETENTION_MS // MIN_PUBLISH_INTERVAL_MS
        start_offset = self._cluster.get_start_offsets(topic)[0]
        return max(start_offset, self._cluster.get_end_offsets(topic)[0] - max_offset_count)

    def _cache_batch(self, batch: Batch) -> None:
        cutoff_ms = get_now_ms() - ACTIVITY_RETENTION_MS
        with self._lock:
            for key, timestamp_ms, value in zip(batch.keys or (), batch.timestamps or (), batch.values, strict=True):
                self._records.setdefault(key, deque()).append((timestamp_ms, value))
            for records in self._records.values():
                while records and records[0][0] < cutoff_ms:
                    records.popleft()
