"""Looks values up in the index of another topic, and determines which misses are final."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np

from streamdq.core.batch import IntArray, Mask
from streamdq.core.errors import Unavailable
from streamdq.core.references import Lookups, Status, Values
from streamdq.infra.backoff import iter_backoff_seconds
from streamdq.infra.clock import get_now_ms
from streamdq.infra.kafka.cluster import Topic
from streamdq.infra.references.decoding import ValueDecoder
from streamdq.infra.references.indexer import Indexer
from streamdq.infra.references.progress import MIN_IDLE_MS, TopicProgress
from streamdq.infra.references.scan import ReferenceScan, TimeSlice
from streamdq.infra.references.store import Coverage, ReferenceStore
from streamdq.infra.references.upstream import UpstreamGates

_ADOPTION_DELAY_SECONDS = 2  # without progress in a partition, after which this worker indexes it
_INDEX_TIMEOUT_SECONDS = 5  # then the caller reports an outage, and retries
_SCAN_TTL_SECONDS = 600  # without use


@dataclass(frozen=True)
class ScanOptions:
    """Allows a lookup to scan the other topic, for the values that the index does not cover."""

    owner: str  # identifies a thread, which has its own scans
    on_fetch: Callable[[], None]  # may raise; the next lookup then continues the scan
    scale_factor: float = 1
    # Returns later lookups of the given rule, which a new scan should also cover.
    read_ahead: Callable[[str], Iterable[Lookups]] = lambda rule: ()
    # Returns the arrival time before which a record can no longer wait.
    find_min_arrival_time: Callable[[], int] = lambda: 0


class ReferenceIndex:
    """Thread-safe."""

    def __init__(self, indexer: Indexer, upstream_gates: UpstreamGates) -> None:
        self.indexer, self._upstream_gates, self._cluster = indexer, upstream_gates, indexer.cluster
        self._progress = TopicProgress(indexer.reference.window_ms - indexer.reference.within_ms)
        self._store: ReferenceStore | None = None
        self._scans: dict[tuple[str, str], list[ReferenceScan]] = {}  # the latest two, by owner and rule

    def find_statuses(
        self, lookups: Lookups, scan_options: ScanOptions | None = None, *, is_from_source: bool = True
    ) -> IntArray:
        """Return a `Status` for each entry. A miss waits until the index has every record that is committed now.

        With `is_from_source`, the index must advance to the time of `lookups`, even under a backlog.
        """
        statuses = np.full(len(lookups), Status.FOUND.value)
        if not len(lookups):
            return statuses
        values, store = lookups.values, self._store or self.indexer.open_store()
        demand_ms = min(int(np.median(values.timestamps_ms)), get_now_ms()) if is_from_source else 0
        own_generations: IntArray = values.timestamps_ms[:, None] // lookups.reference.window_ms
        self._store, is_found = store, lookups.match_times(store.find_times(values, own_generations, demand_ms)[0])
        if len(misses := np.flatnonzero(~is_found)):
            statuses[misses] = self._verify_misses(lookups.select_entries(misses), demand_ms, scan_options)
            if scan_options:
                statuses = lookups.expire_statuses(statuses, scan_options.find_min_arrival_time())
        return statuses

    def sweep_entries(self, watermarks: dict[int, int], source_partition_count: int) -> None:
        self._store = self.indexer.open_store()
        self._store.sweep_entries(watermarks, source_partition_count)
        for key, scans in list(self._scans.items()):
            if time.monotonic() - scans[-1].last_use_time > _SCAN_TTL_SECONDS:
                self._scans.pop(key, None)

    def _verify_misses(self, lookups: Lookups, demand_ms: int, scan_options: ScanOptions | None) -> IntArray:
        deadlines_ms = lookups.deadlines_ms
        if not lookups.blocking:  # nothing waits for a warning, which only needs evidence that the topic is live
            deadlines_ms = deadlines_ms - lookups.reference.wait_ms - max(lookups.reference.wait_ms, MIN_IDLE_MS)
        store = self._store = self.indexer.open_store()
        end_offsets = self._cluster.get_end_offsets(store.topic, include_uncommitted=True)
        stable_offsets = self._cluster.get_end_offsets(store.topic)
        is_found, coverage = self._wait_for_index(store, lookups, stable_offsets, demand_ms)
        statuses: IntArray = np.where(is_found, Status.FOUND, Status.WAITING)
        if is_found.all():
            return statuses
        progress_ms = self._progress.compute_progress(coverage.positions, stable_offsets, end_offsets)
        if lookups.blocking:
            is_any_due = deadlines_ms[~is_found].min() < progress_ms
            progress_ms = (
                min(progress_ms, self._upstream_gates.get_bound(store.topic, stable_offsets)) if is_any_due else 0
            )
        is_due: Mask = deadlines_ms < progress_ms
        statuses[~is_found & is_due] = Status.MISSING
        is_unindexed = ~is_found
        if all(coverage.has_offset(partition, offset) for partition, offset in stable_offsets.items()):
            is_unindexed &= coverage.find_older_entries(lookups)
        statuses[is_unindexed] = Status.UNINDEXED
        if scan_options and lookups.blocking and is_unindexed.any():
            unindexed = lookups.select_entries(is_unindexed)
            statuses[is_unindexed] = self._scan_topic(store.topic, unindexed, stable_offsets, progress_ms, scan_options)
        return statuses

    def _wait_for_index(
        self, store: ReferenceStore, lookups: Lookups, end_offsets: dict[int, int], demand_ms: int
    ) -> tuple[Mask, Coverage]:
        """Return the hits, once they are all entries or each partition is paused or indexed up to `end_offsets`."""
        is_found, backoff_delays = np.zeros(len(lookups), bool), iter_backoff_seconds(0.005, 0.2)
        start_time, initial_positions, coverage = time.monotonic(), None, None
        while True:
            if coverage is None or store.read_coverage() != coverage:
                misses = lookups.select_entries(~is_found)
                generations: IntArray = misses.first_generations[:, None] + np.arange(2)
                times_ms, coverage = store.find_times(misses.values, generations, demand_ms)
                is_found[~is_found] = misses.match_times(times_ms)
            lagging = {key for key, offset in end_offsets.items() if not coverage.has_offset(key, offset)}
            if is_found.all() or not (lagging := lagging - coverage.paused_partitions):
                return is_found, coverage
            initial_positions = coverage.positions if initial_positions is None else initial_positions
            if (elapsed_seconds := time.monotonic() - start_time) > _INDEX_TIMEOUT_SECONDS:
                raise Unavailable(f"indexing {store.topic.name}", "redis")
            if elapsed_seconds > _ADOPTION_DELAY_SECONDS:
                stalled = [key for key in lagging if coverage.positions.get(key) == initial_positions.get(key)]
                self.indexer.adopt_partitions(stalled)
            time.sleep(next(backoff_delays))

    def _scan_topic(
        self, topic: Topic, lookups: Lookups, end_offsets: dict[int, int], progress_ms: int, options: ScanOptions
    ) -> IntArray:
        """Read for a limited time, so that the caller can decide other records.

        An undecided entry is `WAITING` only if a scan has read every record for it, and otherwise `UNINDEXED`.
        """
        key = options.owner, lookups.rule
        scans = [scan for scan in self._scans.get(key, ()) if scan.topic == topic]
        statuses = _merge_statuses(scans, lookups)
        if (is_undecided := statuses >= Status.WAITING).any():
            undecided = lookups.select_entries(is_undecided)
            if not scans or not (scans[-1].is_reading or scans[-1].find_statuses(undecided).max() < Status.UNINDEXED):
                # The caller may have yet to process the records that the previous scan has decided.
                self._scans[key] = scans = [*scans[-1:], self._create_scan(topic, undecided, options)]
            time_slice = TimeSlice()
            for _ in scans[-1].read_records(end_offsets, progress_ms, options.scale_factor):
                options.on_fetch()
                if not time_slice.count_fetch():
                    break
            statuses = _merge_statuses(scans, lookups)
            if scans[-1].is_reading:
                statuses[statuses == Status.WAITING] = Status.UNINDEXED
        return statuses

    def _create_scan(self, topic: Topic, lookups: Lookups, options: ScanOptions) -> ReferenceScan:
        parts = [lookups.values]
        for later in options.read_ahead(lookups.rule):
            parts.append(later.values.select_entries(self.find_statuses(later) == Status.UNINDEXED))
        decoder = ValueDecoder(lookups.reference, self.indexer.open_format())
        return ReferenceScan(self._cluster, topic, decoder, replace(lookups, values=Values.from_parts(parts)))


def _merge_statuses(scans: list[ReferenceScan], lookups: Lookups) -> IntArray:
    """Return the most definite status of each entry."""
    statuses = np.full(len(lookups), Status.UNINDEXED.value)
    for scan in scans:
        statuses = np.minimum(statuses, scan.find_statuses(lookups))
    return statuses
