"""Copies the values of another topic into its index, on a thread that runs while it has partitions.

It joins no group. An append is idempotent, and advances only a position that it continues, so any number of workers may
index one partition. Normally each indexes a share that follows from its source partitions.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import numpy as np

from streamdq.core.batch import Batch, IntArray
from streamdq.core.claims import GRACE_PERIOD_MS
from streamdq.core.errors import StreamdqError, Unavailable
from streamdq.core.formats.base import Format
from streamdq.core.references import get_record_times
from streamdq.core.rules.reference import Reference
from streamdq.core.units import MINUTE_MS
from streamdq.infra.backoff import iter_backoff_seconds
from streamdq.infra.clock import get_now_ms
from streamdq.infra.dependency_status import DependencyStatus
from streamdq.infra.kafka.cluster import Cluster, to_topic_offsets
from streamdq.infra.kafka.group_consumer import Assignment
from streamdq.infra.kafka.reader import TopicReader
from streamdq.infra.kafka.scan import READER_CONFIG
from streamdq.infra.references.decoding import ValueDecoder
from streamdq.infra.references.store import Coverage, Position, ReferenceStore

log = logging.getLogger(__name__)
_LARGE_BACKLOG_OFFSETS = 200_000  # of one partition; a shorter range is indexed whatever its timestamps
_LOOKBACK_OFFSETS = 1000  # so that a quiet partition's newest record is read
_MAX_CLOCK_SKEW_MS = MINUTE_MS
_MIN_SKEWED_RECORDS = 10
_POLL_TIMEOUT_SECONDS = 0.25
_MIN_BATCH_INTERVAL_SECONDS = 0.02  # applies only without a backlog
_REFRESH_INTERVAL_SECONDS = 2
_ADOPTION_SECONDS = 60
_MIN_UNUSABLE_RECORDS = 100  # without a value, before a warning


@dataclass
class Indexer:
    reference: Reference
    cluster: Cluster
    open_store: Callable[[], ReferenceStore]  # for the topic as it is now
    open_format: Callable[[], Format]
    find_gate_time: Callable[[], int]  # the timestamp of the records that the gate reads next
    dependency_status: DependencyStatus
    stop_event: threading.Event

    def __post_init__(self) -> None:
        self._assignment: tuple[Assignment, int] | None = None
        self._adoption_deadlines: dict[int, float] = {}
        self._is_running, self._lock = False, threading.Lock()
        self._operation_name = f"index {self.reference.index_key}"
        self._unusable_count: int | None = 0  # None after the first value or the warning

    def set_assignment(self, assignment: Assignment, source_partition_count: int) -> None:
        """Index this worker's share of the partitions until `assignment` ends."""
        self._assignment = assignment, source_partition_count
        self._ensure_running()

    def adopt_partitions(self, partitions: Iterable[int]) -> None:
        """Also index `partitions` for a while. Their worker may be dead, or may run other rules."""
        self._adoption_deadlines = self._adoption_deadlines | dict.fromkeys(
            partitions, time.monotonic() + _ADOPTION_SECONDS
        )
        self._ensure_running()

    def _get_adopted_partitions(self) -> set[int]:
        return {partition for partition, deadline in self._adoption_deadlines.items() if time.monotonic() < deadline}

    def _get_source_partitions(self) -> tuple[list[int], int]:
        if self._assignment and not self._assignment[0].ended.is_set():
            return self._assignment[0].partitions, self._assignment[1]
        return [], 1

    def _get_partitions(self, partition_count: int) -> set[int]:
        (owned, source_count), adopted = self._get_source_partitions(), self._get_adopted_partitions()
        partitions = range(0 if self.stop_event.is_set() else partition_count)
        return {partition for partition in partitions if partition % source_count in owned or partition in adopted}

    def _ensure_running(self) -> None:
        with self._lock:
            if not self._is_running:
                self._is_running = True
                threading.Thread(target=self._run_loop, name="indexer", daemon=True).start()

    def _run_loop(self) -> None:
        backoff_delays = iter_backoff_seconds()
        while True:
            with self._lock:
                has_work = self._get_source_partitions()[0] or self._get_adopted_partitions()
                if self.stop_event.is_set() or not has_work:
                    self.dependency_status.clear_outage(self._operation_name)
                    self._is_running = False
                    return
            try:
                self._index_partitions()
                backoff_delays = iter_backoff_seconds()
            except BaseException as error:  # a Polars panic is not an `Exception`
                self.dependency_status.record_outage(self._operation_name, self._to_unavailable_error(error))
                self.stop_event.wait(next(backoff_delays))

    def _to_unavailable_error(self, error: BaseException) -> Unavailable:
        if isinstance(error, Unavailable):
            return error
        # Another exception's message may contain a sensitive value.
        cause = str(error) if isinstance(error, StreamdqError) else f"unexpected {type(error).__name__}"
        return Unavailable(f"cannot index {self.reference.topic}: {cause}", "streamdq")

    def _index_partitions(self) -> None:
        """Return when the partitions or the topic change, or when Redis has lost entries."""
        store, cluster = self.open_store(), self.cluster
        topic = store.topic
        self.dependency_status.clear_outage(self._operation_name)
        if not (partitions := self._get_partitions(topic.partition_count)):
            self.stop_event.wait(_REFRESH_INTERVAL_SECONDS)
            return
        coverage = self._add_missing_partitions(store, partitions)
        if not partitions <= coverage.positions.keys():
            raise Unavailable(f"the index of {topic.name} was lost while it was created", "redis")
        positions = {partition: coverage.positions[partition] for partition in partitions}
        decoder, paused_partitions = ValueDecoder(self.reference, self.open_format()), set[int]()
        config, build_positions = {"fetch.wait.max.ms": 100}, partial(to_topic_offsets, topic.name)
        reader = TopicReader(cluster, topic.name, config, READER_CONFIG, cluster.scale_factor, build_positions)
        with closing(reader), cluster.translate_errors():
            reader.assign({partition: position.offset for partition, position in positions.items()})
            refresh_time, end_offsets = 0.0, dict[int, int]()
            while self._get_partitions(topic.partition_count) == partitions:
                if (start_time := time.monotonic()) > refresh_time:
                    if self.open_store() is not store:
                        return
                    end_offsets = self._check_end_offsets(store, positions)
                    refresh_time = start_time + _REFRESH_INTERVAL_SECONDS / cluster.scale_factor
                reader.pause(coverage.paused_partitions & partitions - paused_partitions)
                reader.resume(paused_partitions - coverage.paused_partitions)
                paused_partitions = coverage.paused_partitions & partitions
                fetched = reader.collect_batch(reader.poll(_POLL_TIMEOUT_SECONDS))
                # A reader's position also advances over transaction markers.
                offsets = {entry.partition: entry.offset for entry in reader.get_positions(partitions)}
                offsets = {key: max(offset, fetched.next_offsets.get(key, 0)) for key, offset in offsets.items()}
                advanced = _advance_positions(positions, offsets, fetched.batch, end_offsets)
                values = decoder.decode_values(fetched.batch)
                self._warn_if_unusable(len(fetched.batch), len(values))
                coverage = store.append_values(values, {key: positions[key].offset for key in advanced}, advanced)
                positions |= advanced
                if not all(coverage.has_offset(key, position.offset) for key, position in positions.items()):
                    return
                if not fetched.is_full:
                    time.sleep(max(start_time + _MIN_BATCH_INTERVAL_SECONDS - time.monotonic(), 0))

    def _add_missing_partitions(self, store: ReferenceStore, partitions: set[int]) -> Coverage:
        coverage, cluster, topic = store.read_coverage(), self.cluster, store.topic
        if not (missing_partitions := partitions - coverage.positions.keys()):
            return coverage
        gate_time_ms = self.find_gate_time()
        since_ms = max(gate_time_ms - self.reference.within_ms - GRACE_PERIOD_MS, 0)
        log_starts, since_offsets = cluster.get_start_offsets(topic), cluster.get_offsets_for_timestamp(topic, since_ms)
        starts = {}
        for partition in missing_partitions:
            is_short = since_offsets[partition] - log_starts[partition] <= _LARGE_BACKLOG_OFFSETS
            offset = log_starts[partition] if is_short else since_offsets[partition] - _LOOKBACK_OFFSETS
            starts[partition] = offset, since_ms if offset else 0
        return store.add_partitions(starts, gate_time_ms)

    def _check_end_offsets(self, store: ReferenceStore, positions: Mapping[int, Position]) -> dict[int, int]:
        end_offsets = self.cluster.get_end_offsets(store.topic, include_uncommitted=True, skip_failures=True)
        if any(position.offset > end_offsets.get(key, position.offset) for key, position in positions.items()):
            store.discard_index()  # new records will take offsets that count as indexed
            raise Unavailable(f"{store.topic.name} was truncated; rebuilding its index", "kafka")
        return end_offsets

    def _warn_if_unusable(self, record_count: int, value_count: int) -> None:
        if self._unusable_count is not None:
            self._unusable_count = None if value_count else self._unusable_count + record_count
        if (self._unusable_count or 0) >= _MIN_UNUSABLE_RECORDS:
            column = self.reference.referenced_column
            message = "None of %d records of %s has %s as type %s; check the field and format of exists_in"
            log.warning(message, self._unusable_count, self.reference.topic, column.path, column.type.name)
            self._unusable_count = None


def _advance_positions(
    positions: Mapping[int, Position], next_offsets: Mapping[int, int], batch: Batch, end_offsets: Mapping[int, int]
) -> dict[int, Position]:
    """Return the positions that have changed after `batch`."""
    now_ms, advanced = get_now_ms(), {}
    all_times_ms = get_record_times(batch, now_ms)
    for partition, offset in next_offsets.items():
        if offset > (position := positions[partition]).offset:
            times_ms: IntArray = all_times_ms[batch.partition_array == partition]
            # A future timestamp is no evidence of progress, unless a series of them shows that a clock is ahead.
            plausible_ms: IntArray = times_ms[times_ms <= now_ms + _MAX_CLOCK_SKEW_MS]
            future_count = 0 if len(plausible_ms) else position.future_count + len(times_ms)
            has_backlog = end_offsets.get(partition, 0) - offset > _LARGE_BACKLOG_OFFSETS
            is_clock_ahead = len(times_ms) and future_count >= _MIN_SKEWED_RECORDS and not has_backlog
            newest_ms = max(position.newest_ms, now_ms if is_clock_ahead else int(plausible_ms.max(initial=0)))
            typical_ms = int(np.median(plausible_ms)) if len(plausible_ms) else 0
            is_live = typical_ms > now_ms - _MAX_CLOCK_SKEW_MS
            backlog_ms = typical_ms if has_backlog or is_live else 0
            advanced[partition] = Position(offset, newest_ms, backlog_ms, future_count)
    return advanced
