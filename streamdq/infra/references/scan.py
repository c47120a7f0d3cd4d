"""Looks values up by reading the other topic, for a replay and for the records that its index does not cover."""

import threading
import time
from collections.abc import Iterator, Mapping

import numpy as np

from streamdq.core.batch import Batch, IntArray, Mask
from streamdq.core.references import Lookups, Status, get_record_times
from streamdq.infra.claims.digests import DigestIndex
from streamdq.infra.clock import get_now_ms
from streamdq.infra.kafka.cluster import Cluster, Topic
from streamdq.infra.kafka.scan import scan_topic
from streamdq.infra.references.decoding import ValueDecoder

_NO_FIRST_TIME = np.iinfo(np.int64).max
_MIN_SLICE_SECONDS = 3
_MIN_SLICE_FETCHES = 10  # the first fetches of a new client may return nothing


class TimeSlice:
    """How long a scan runs before the resolver returns to its other records."""

    def __init__(self) -> None:
        self._deadline, self._fetch_count = time.monotonic() + _MIN_SLICE_SECONDS, 0

    def count_fetch(self) -> bool:
        """Return whether the scan may continue."""
        self._fetch_count += 1
        return self._fetch_count < _MIN_SLICE_FETCHES or time.monotonic() < self._deadline


class ReferenceScan:
    """An index in memory that has only the values of `lookups`, which must not be empty."""

    def __init__(self, cluster: Cluster, topic: Topic, decoder: ValueDecoder, lookups: Lookups) -> None:
        self._cluster, self.topic, self._decoder = cluster, topic, decoder
        self._window_ms = lookups.reference.window_ms
        self._keys = DigestIndex([_build_keys(lookups).ravel()])
        self._first_times_ms = np.full(len(self._keys), _NO_FIRST_TIME)
        self._last_times_ms = np.zeros(len(self._keys), np.int64)
        self._since_ms = int(lookups.start_times_ms.min())
        self._generations = np.union1d(lookups.first_generations, lookups.first_generations + 1)
        self._next_offsets: dict[int, int] = {}
        self._truncated_partitions: set[int] = set()  # that Kafka may have truncated within the period, until read
        self._history_start_ms = 0
        self._batches: Iterator[Batch] | None = None  # set while a read is suspended
        self._progress_ms = 0  # that the topic had reached at the offsets which are read
        self._target: tuple[Mapping[int, int], int] | None = None  # the end offsets and progress of an unfinished read
        self.last_use_time = time.monotonic()
        self._lock = threading.Lock()  # a closed session may still be blocked in a fetch

    @property
    def is_reading(self) -> bool:
        return self._target is not None

    def read_records(self, end_offsets: Mapping[int, int], progress_ms: int, scale_factor: float) -> Iterator[None]:
        """Yield after each fetch. An unfinished read keeps its own end, or a busy topic might keep it going."""
        cluster, topic = self._cluster, self.topic
        if not self._next_offsets:
            log_starts = cluster.get_start_offsets(topic)
            self._next_offsets = offsets = cluster.get_offsets_for_timestamp(topic, self._since_ms)
            self._truncated_partitions = {key for key, start in log_starts.items() if 0 < start >= offsets[key]}
        end_offsets, progress_ms = self._target = self._target or (end_offsets, progress_ms)
        ranges = {key: range(self._next_offsets[key], end_offset) for key, end_offset in end_offsets.items()}
        batches, self._batches = self._batches or scan_topic(cluster, topic.name, ranges, scale_factor), None
        for batch in batches:
            with self._lock:
                self._add_batch(batch)
            self._next_offsets |= batch.compute_next_offsets()
            self._batches = batches  # keeps the client, because a new one starts with the smallest fetch size
            yield
            self._batches = None
        self._next_offsets |= {key: offsets.stop for key, offsets in ranges.items() if offsets}
        self._progress_ms, self._target = max(progress_ms, self._progress_ms), None

    def find_statuses(self, lookups: Lookups) -> IntArray:
        """An entry is `UNINDEXED` if this scan was not created for its value and window."""
        self.last_use_time, starts_ms = time.monotonic(), lookups.start_times_ms
        indices, has_key = (array.reshape(-1, 2) for array in self._keys.find_indices(_build_keys(lookups).ravel()))
        last_ms: IntArray = self._last_times_ms[indices]
        first_ms: IntArray = np.minimum(self._first_times_ms[indices], last_ms)
        is_covered: Mask = has_key.all(axis=1) & (starts_ms >= self._since_ms)
        statuses: IntArray = np.where(starts_ms < self._history_start_ms, Status.HISTORY_GONE, Status.MISSING)
        statuses[lookups.deadlines_ms >= self._progress_ms] = Status.WAITING
        statuses[lookups.match_times(np.hstack([first_ms, last_ms]))] = Status.FOUND
        statuses[~is_covered] = Status.UNINDEXED
        return statuses

    def _add_batch(self, batch: Batch) -> None:
        times_ms = get_record_times(batch, get_now_ms())
        for partition in self._truncated_partitions.intersection(batch.partitions or ()):
            self._truncated_partitions.remove(partition)
            oldest_ms = int(times_ms[batch.partition_array == partition].min())
            self._history_start_ms = max(self._history_start_ms, oldest_ms)
        row_mask: Mask = np.isin(times_ms // self._window_ms, self._generations)
        values = self._decoder.decode_values(batch if row_mask.all() else batch.filter_rows(row_mask))
        indices, is_match = self._keys.find_indices(values.digest_prefixes ^ (values.timestamps_ms // self._window_ms))
        np.minimum.at(self._first_times_ms, indices[is_match], values.timestamps_ms[is_match])
        np.maximum.at(self._last_times_ms, indices[is_match], values.timestamps_ms[is_match])


def _build_keys(lookups: Lookups) -> IntArray:
    """Return a row for each entry, with 64 bits that identify its value in each of its two generations."""
    generations: IntArray = lookups.first_generations[:, None] + np.arange(2)
    return np.bitwise_xor(lookups.values.digest_prefixes[:, None], generations)
