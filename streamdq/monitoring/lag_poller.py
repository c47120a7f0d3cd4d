"""Keeps a gate's lag, gaps and open quarantined records current, for the metrics, the status and built-in monitors."""

import logging
import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime

from streamdq.config.topology import TopologySettings
from streamdq.core.errors import StreamdqError
from streamdq.infra import metrics
from streamdq.infra.kafka.cluster import Cluster
from streamdq.infra.topics.deferred import DeferredTopic
from streamdq.monitoring.gap_reader import GapReader
from streamdq.monitoring.open_records import OpenRecordCounter, OpenRecordStats
from streamdq.monitoring.source_retention import RetentionMeter, RetentionUsage

log = logging.getLogger(__name__)
_POLL_INTERVAL_SECONDS = 5
_MAX_COUNT_INTERVAL_SECONDS = 60  # with many gates; each count of new quarantined records opens a client


class LagPoller:
    """Polls Kafka on a thread per topic, so that a large quarantine topic delays neither the monitors nor the lag."""

    def __init__(self, settings: TopologySettings, cluster: Cluster, gap_reader: GapReader) -> None:
        self._settings, self._cluster, self.gap_reader = settings, cluster, gap_reader
        self.lag: int | None = None
        self.deferred_lag: int | None = None  # also None until the gate first defers a record
        # Each is None until its first measurement, and while Kafka is unavailable.
        self.retention_usage: RetentionUsage | None = None
        self.open_record_stats: OpenRecordStats | None = None
        self._stop_event = threading.Event()
        self._open_record_counter = OpenRecordCounter(settings, cluster, self._stop_event)
        self._retention_meter = RetentionMeter(cluster)
        self._threads: list[threading.Thread] = []

    @property
    def open_record_count(self) -> int | None:
        return stats.open_count if (stats := self.open_record_stats) else None

    @property
    def expires_at(self) -> datetime | None:
        return stats.expires_at if (stats := self.open_record_stats) else None

    def start(self) -> None:
        gate = self._settings.gate
        if self._settings.source:
            metrics.SOURCE_RETENTION.labels(gate).set_function(
                lambda: usage.ratio if (usage := self.retention_usage) else math.nan
            )
            self._start_thread(self._poll_source, f"lag-poller-{gate}")
        if self._settings.quarantine:
            metrics.QUARANTINE_OPEN.labels(gate).set_function(
                lambda: math.nan if (open_count := self.open_record_count) is None else open_count
            )
            metrics.QUARANTINE_EXPIRY.labels(gate).set_function(self._get_seconds_until_expiry)
            self._start_thread(self._poll_quarantine, f"quarantine-poller-{gate}")

    def close(self) -> None:
        self._stop_event.set()
        for gauge in (metrics.SOURCE_RETENTION, metrics.QUARANTINE_OPEN, metrics.QUARANTINE_EXPIRY):
            gauge.remove(self._settings.gate)
        for thread in self._threads:
            thread.join(1)

    def _start_thread(self, target: Callable[[], None], name: str) -> None:
        self._threads.append(thread := threading.Thread(target=target, name=name, daemon=True))
        thread.start()

    def _poll_source(self) -> None:
        source_name, deferred_topic = self._settings.source, DeferredTopic(self._cluster, self._settings.gate)
        # An observer defers nothing, although an enforcing gate with its name may.
        topic_names = [source_name] if self._settings.is_observe_only else [source_name, deferred_topic.name]
        while not self._stop_event.is_set():
            lag = deferred_lag = usage = None
            try:
                topics = self._cluster.find_topics(topic_names)  # one request, so an unused deferred topic adds none
                if deferred_topic.name in topics:
                    deferred_lag = len(deferred_topic.get_pending_offsets())
                source = topics.get(source_name) or self._cluster.get_topic(source_name)  # raises `Unavailable`
                unread_ranges = self._cluster.get_unprocessed_ranges(self._settings.group, source)
                self.lag = lag = sum(map(len, unread_ranges.values()))
                usage = self._retention_meter.measure_usage(source, unread_ranges)
            except StreamdqError as error:  # the gate reports outages
                log.debug("%s: cannot measure the backlog: %s", self._settings.gate, error)
            self.lag, self.deferred_lag, self.retention_usage = lag, deferred_lag, usage
            with suppress(StreamdqError):  # the next poll reads the same offsets
                self.gap_reader.fetch_gaps()
            self._stop_event.wait(_POLL_INTERVAL_SECONDS / self._cluster.scale_factor)

    def _poll_quarantine(self) -> None:
        while not self._stop_event.is_set():
            try:
                self.open_record_stats = self._open_record_counter.count_open_records()
            except StreamdqError as error:  # the gate reports outages and creates missing topics
                log.debug("%s: cannot count open records: %s", self._settings.gate, error)
                self.open_record_stats = None
            self._stop_event.wait(
                min(_POLL_INTERVAL_SECONDS / self._cluster.scale_factor**2, _MAX_COUNT_INTERVAL_SECONDS)
            )
        # The state is large, and an exception's traceback may keep this object alive long after its session.
        self._open_record_counter.reset_state()

    def _get_seconds_until_expiry(self) -> float:
        if expires_at := self.expires_at:
            return max(expires_at.timestamp() - time.time(), 0)
        return math.nan if self.open_record_count is None else math.inf
