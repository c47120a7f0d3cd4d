"""The records that other gates have yet to write to a topic. They keep their timestamps, so they limit its progress."""

import time
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import Future, wait
from typing import NamedTuple

from streamdq.core.references import get_record_times
from streamdq.infra.clock import get_now_ms
from streamdq.infra.kafka.cluster import Cluster, Topic
from streamdq.infra.kafka.scan import scan_topic
from streamdq.infra.threads import BACKGROUND_EXECUTOR
from streamdq.infra.topics.deferred import DeferredTopic
from streamdq.infra.topics.registrations import Registration, RegistrationCache

_SAMPLE_OFFSETS = 500
_SCALE_FACTOR = 1 / 16  # of the gate's fetch size
_MIN_REFRESH_SECONDS = 1
_DUTY_CYCLE = 1 / 10
_MAX_OVERDUE_SECONDS = 3  # after which a measurement is not used
_TIMEOUT_SECONDS = 0.5  # for a measurement, if there is no other


class _Bound(NamedTuple):
    """Every earlier record is below `end_offsets`. A gate's offsets can be committed before its output is readable."""

    timestamp_ms: int
    topic_id: str
    end_offsets: dict[int, int]


class UpstreamGates:
    def __init__(self, cluster: Cluster, topic_name: str, own_group: str) -> None:
        self._cluster, self._topic_name, self._own_group = cluster, topic_name, own_group
        self._registrations = RegistrationCache(cluster)
        self._future: Future[_Bound] | None = None
        self._bound_ms = 0
        self._refresh_time = self._expiry_time = self._wait_deadline = 0.0

    def get_bound(self, topic: Topic, stable_offsets: Mapping[int, int]) -> int:
        """Return a timestamp before which the gates' records are below `stable_offsets`, or 0 if that is not known yet.

        It is measured in the background, so it may be a few seconds old.
        """
        future, now = self._future, time.monotonic()
        if future is None and now > self._refresh_time:
            future = self._future = BACKGROUND_EXECUTOR.submit(self.measure_bound)
            self._wait_deadline = now + _TIMEOUT_SECONDS * (now > self._expiry_time)
        if future and wait([future], max(self._wait_deadline - now, 0)).done:
            self._future, expiry_time = None, self._refresh_time + _MAX_OVERDUE_SECONDS
            if (bound := future.result()).topic_id == topic.id:
                if all(stable_offsets.get(key, 0) >= offset for key, offset in bound.end_offsets.items()):
                    self._bound_ms, self._expiry_time = bound.timestamp_ms, expiry_time
                elif now < expiry_time:
                    self._future = future
        return self._bound_ms if now < self._expiry_time else 0

    def find_writers(self) -> list[Registration]:
        """Return the gates that write the topic, and those that write their sources, furthest upstream first."""
        remaining = {entry.group: entry for entry in self._registrations.read_registrations()}
        remaining.pop(self._own_group, None)
        writers, topics = list[Registration](), {self._topic_name}
        while found := [remaining.pop(group) for group, entry in list(remaining.items()) if entry.clean in topics]:
            writers, topics = found + writers, {entry.source for entry in found}
        return writers

    def measure_bound(self) -> _Bound:
        start_time, now_ms, cluster = time.monotonic(), get_now_ms(), self._cluster
        bounds_by_route: dict[tuple[str, str | None], list[int]] = defaultdict(list)
        for writer in self.find_writers():
            source = cluster.find_topic(writer.source)
            if source and cluster.get_committed_offsets(writer.group, source):  # they expire if it is abandoned
                # In this order, a record that moves to the deferred topic is seen in one of them.
                samples = sample_unprocessed_times(cluster, writer.group, source)
                deferred_ms = self._find_oldest_deferred(writer.group.removeprefix("streamdq."), now_ms)
                bounds_by_route[writer.source, writer.clean].append(min([deferred_ms, *map(min, samples)]))
        bound_ms = min(map(max, bounds_by_route.values()), default=now_ms)  # a renamed gate leaves its registration
        topic = cluster.get_topic(self._topic_name)
        end_offsets = cluster.get_end_offsets(topic, include_uncommitted=True) if bounds_by_route else {}
        self._refresh_time = start_time + max((time.monotonic() - start_time) / _DUTY_CYCLE, _MIN_REFRESH_SECONDS)
        return _Bound(bound_ms, topic.id, end_offsets)

    def _find_oldest_deferred(self, gate: str, now_ms: int) -> int:
        topic = DeferredTopic(self._cluster, gate)
        batches = (deferred.batch for deferred in topic.scan_records(topic.get_pending_offsets(), _SCALE_FACTOR))
        return min([now_ms, *(int(get_record_times(batch, now_ms).min()) for batch in batches)])


def sample_unprocessed_times(cluster: Cluster, group: str, source: Topic) -> list[list[int]]:
    """Return the timestamps of the first records that `group` has yet to commit, for each partition that has any."""
    ranges = {key: offsets[:_SAMPLE_OFFSETS] for key, offsets in cluster.get_unprocessed_ranges(group, source).items()}
    times_ms: dict[int, list[int]] = defaultdict(list)
    for batch in scan_topic(cluster, source.name, ranges, _SCALE_FACTOR):
        for partition, time_ms in zip(
            batch.partitions or (), get_record_times(batch, get_now_ms()).tolist(), strict=True
        ):
            times_ms[partition].append(time_ms)
    return list(times_ms.values())
