"""Reads the ids in a gate's clean topic, and determines how far back it is complete."""

import statistics
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import compress
from typing import NamedTuple

import numpy as np

from streamdq.core.batch import Batch, IntArray, Mask
from streamdq.core.claims import (
    COMPACTED_GRACE_PERIOD_MS,
    GRACE_PERIOD_MS,
    MAX_MISSING_TIMESTAMP,
    NO_TIMESTAMP,
    IdBatch,
)
from streamdq.core.engine import Engine
from streamdq.core.quarantine import estimate_record_bytes
from streamdq.core.replay_header import parse_replay_header
from streamdq.core.ruleset import RuleSet
from streamdq.infra.claims.store import NO_HISTORY, Checkpoint
from streamdq.infra.clock import get_now_ms
from streamdq.infra.kafka.cluster import Cluster
from streamdq.infra.kafka.scan import scan_topic
from streamdq.infra.topics.time_index import read_time_index

_MAX_FULL_SCAN_OFFSETS = 200_000  # of a longer range, a rebuild restores only the timestamps that the gate needs
_SCAN_MARGIN_MS = 120_000  # the default `delivery.timeout.ms` of a Java producer
_SAMPLE_OFFSETS = 1000
_RECORD_OVERHEAD_BYTES = 70  # if it is alone in its record batch
_OLDEST_SAMPLE_RECORDS = 15  # a median of these ignores a few wrong timestamps, and spans little of a quiet partition


class ScanPlan(NamedTuple):
    ranges: dict[int, range]
    horizon_ms: int  # the claims of earlier timestamps remain incomplete
    since_ms: int  # the earliest timestamp to restore


class _RetentionHorizons(NamedTuple):
    """Timestamps before which records may have been deleted, or 0."""

    configured_ms: int = 0  # by the topic's settings
    indexed_ms: int = 0  # for any reason, according to the time index
    estimated_ms: int = 0  # for any reason, of the records that were written before the time index began


class _Sample(NamedTuple):
    times_ms: list[int]  # of arrival
    sizes_bytes: list[int]


class CleanHistory:
    def __init__(
        self, cluster: Cluster, gate: str, source: str, clean: str, group: str, get_engine: Callable[[], Engine]
    ) -> None:
        """`get_engine` returns an engine for one scan, which only decodes ids."""
        self._cluster, self._source, self.name, self._group = cluster, source, clean, group
        self._gate, self._get_engine = gate, get_engine

    @cached_property
    def grace_period_ms(self) -> int:
        is_compacted = self._cluster.get_topic_config(self.name).is_compacted
        return COMPACTED_GRACE_PERIOD_MS if is_compacted else GRACE_PERIOD_MS

    def get_stable_offsets(self) -> dict[int, int]:
        return self._cluster.get_end_offsets(self._cluster.get_topic(self.name))

    def get_ranges(self, start_offsets: Mapping[int, int]) -> dict[int, range]:
        """Return the ranges from `start_offsets` to the high watermarks, which include open transactions."""
        topic = self._cluster.get_topic(self.name)
        end_offsets = self._cluster.get_end_offsets(topic, include_uncommitted=True)
        log_starts = self._cluster.get_start_offsets(topic)
        return {key: range(max(start_offsets.get(key, 0), log_starts[key]), end) for key, end in end_offsets.items()}

    def scan_ids(
        self, ranges: Mapping[int, range], since_ms: int, until_ms: int = NO_HISTORY, scale_factor: float = 1
    ) -> Iterator[tuple[Batch, list[IdBatch]]]:
        """Yield each fetched batch, and its ids with a time in this period. For uniqueness, a replay adds a time."""

        def find_in_period(timestamps_ms: IntArray) -> Mask:
            return np.logical_and(timestamps_ms >= since_ms, timestamps_ms <= until_ms)

        engine = self._get_engine()
        for batch in scan_topic(self._cluster, self.name, ranges, scale_factor):
            timestamps_ms, replay_timestamps_ms = batch.timestamp_array, self.extract_replay_timestamps(batch)
            row_mask = find_in_period(timestamps_ms) | (timestamps_ms <= MAX_MISSING_TIMESTAMP)
            is_original_in_period, row_mask = row_mask, row_mask | find_in_period(replay_timestamps_ms)
            if not row_mask.any():
                yield batch, []
                continue
            ids = engine.read_clean_ids(batch if row_mask.all() else batch.filter_rows(row_mask))
            replay_times_ms = replay_timestamps_ms[row_mask][ids.rows]
            replayed_ids = replace(ids, timestamps_ms=replay_times_ms).filter_entries(
                (replay_times_ms > ids.timestamps_ms) & ~ids.counted_mask
            )
            if ids.counted_mask.any():
                ids = ids.filter_entries(is_original_in_period[row_mask][ids.rows] | ~ids.counted_mask)
            yield batch, list(filter(len, [ids, replayed_ids]))

    def plan_rebuild(self, checkpoint: Checkpoint | None, rules: RuleSet, *, is_precaution: bool) -> ScanPlan:
        """Plan to restore the claims of the records after `checkpoint`.

        With `is_precaution`, no loss was detected, so Redis should still have the claims of deleted records.
        """
        start_offsets, since_ms, window_ms = checkpoint.offsets if checkpoint else {}, 0, rules.max_window_ms
        if checkpoint and rules.has_count_rules and not is_precaution:
            start_offsets, since_ms = self._extend_to_whole_timestamps(start_offsets)
        ranges, horizon_ms = self.get_ranges(start_offsets), 0
        if any(offsets.start > start_offsets.get(partition, 0) for partition, offsets in ranges.items()):
            horizons = self._compute_retention_horizons()
            certain_ms = max(horizons.configured_ms, 0 if is_precaution else horizons.indexed_ms)
            # Only a certain loss may make the gate reject current records.
            horizon_ms = max(certain_ms, min(max(horizons), self.compute_required_time(window_ms)))
        if any(ranges.values()):
            compaction_ms = self._compute_compaction_horizon()
            if checkpoint is None or checkpoint.saved_at_ms < compaction_ms:
                horizon_ms = max(horizon_ms, compaction_ms)
        if sum(map(len, ranges.values())) > _MAX_FULL_SCAN_OFFSETS:
            horizon_ms = max(horizon_ms, self.compute_required_time(window_ms, is_for_scan=True))
            since_offsets = self.find_offsets_since(horizon_ms)
            ranges = {key: range(max(value.start, since_offsets[key]), value.stop) for key, value in ranges.items()}
        return ScanPlan(ranges, horizon_ms, max(horizon_ms, since_ms))

    def compute_horizon(self) -> int:
        """Return the timestamp since which retention and compaction have removed no record."""
        compaction_ms = self._compute_compaction_horizon() if any(self.get_stable_offsets().values()) else 0
        return max(compaction_ms, self.compute_retention_horizon())

    def compute_retention_horizon(self) -> int:
        return max(self._compute_retention_horizons())

    def compute_required_time(self, window_ms: int, *, is_for_scan: bool = False) -> int:
        """Return the timestamp since which the gate needs claims. A wrong estimate only defers records.

        The gate waits for a scan, so its margin is shorter, unless the clean topic rules out deferral.
        """
        cluster, now_ms = self._cluster, get_now_ms()
        unprocessed_ranges = cluster.get_unprocessed_ranges(self._group, cluster.get_topic(self._source))
        samples = self._sample_records(self._source, unprocessed_ranges).values()
        backlog_ms = min((statistics.median_low(sample.times_ms) for sample in samples), default=now_ms)
        # A backlog that is older than the clean topic's newest records is a backfill, which needs no claims in Redis.
        newest_clean_ms = cluster.get_max_timestamps(cluster.get_topic(self.name)).values()
        clean_ms = min((timestamp_ms for timestamp_ms in newest_clean_ms if 0 < timestamp_ms <= now_ms), default=0)
        can_shorten = is_for_scan and not cluster.get_topic_config(self.name).is_compacted
        margin_ms = _SCAN_MARGIN_MS if can_shorten else self.grace_period_ms
        return min(max(backlog_ms, clean_ms), now_ms) - window_ms - margin_ms

    def find_offsets_since(self, since_ms: int) -> dict[int, int]:
        """Return the offsets from which to read every record whose timestamp or replay time is at least `since_ms`.

        Kafka seeks by timestamp, but replayed records keep their old ones. So scan backwards while there are any.
        """
        cluster = self._cluster
        topic = cluster.get_topic(self.name)
        starts, log_starts = cluster.get_offsets_for_timestamp(topic, since_ms), cluster.get_start_offsets(topic)
        pending_partitions, lookback = set(starts), _SAMPLE_OFFSETS
        while ranges := {
            partition: range(log_starts[partition], starts[partition])[-lookback:]
            for partition in pending_partitions
            if starts[partition] > log_starts[partition]
        }:
            empty_partitions, replayed_partitions = set(ranges), set[int]()
            for batch in scan_topic(cluster, self.name, ranges):
                empty_partitions.difference_update(batch.partitions or ())
                replayed_mask = self.extract_replay_timestamps(batch) >= since_ms
                replayed_partitions.update(compress(batch.partitions or (), replayed_mask))
            pending_partitions = replayed_partitions | empty_partitions  # an aborted replay leaves an empty range
            starts |= {partition: ranges[partition].start for partition in pending_partitions}
            lookback *= 2
        return starts

    def extract_replay_timestamps(self, batch: Batch) -> IntArray:
        """Return each record's replay time, or `NO_TIMESTAMP`. An upstream gate's header has another origin."""
        timestamps = np.full(len(batch), NO_TIMESTAMP)
        for row in compress(range(len(batch)), batch.headers or ()):
            assert batch.headers
            if (header := parse_replay_header(batch.headers[row])) and header.origin.startswith(f"{self._source}:"):
                timestamps[row] = round(header.replayed_at.timestamp() * 1000)
        return timestamps

    def get_arrival_times(self, batch: Batch) -> IntArray:
        return np.maximum(batch.timestamp_array, self.extract_replay_timestamps(batch))

    def _extend_to_whole_timestamps(self, start_offsets: dict[int, int]) -> tuple[dict[int, int], int]:
        """Return the oldest timestamp after `start_offsets`, and offsets that precede every record since that time.

        Owners with one id and timestamp cannot be matched with their clean records, so they are recounted together.
        """
        ranges, since_ms = self.get_ranges(start_offsets), 0
        if sum(map(len, ranges.values())) <= _MAX_FULL_SCAN_OFFSETS:
            batches = filter(len, scan_topic(self._cluster, self.name, ranges))
            since_ms = min((max(int(batch.timestamp_array.min()), 0) for batch in batches), default=NO_HISTORY)
        if since_ms == NO_HISTORY:
            return start_offsets, 0
        since_offsets = self.find_offsets_since(since_ms)
        return {key: min(offset, start_offsets.get(key, 0)) for key, offset in since_offsets.items()}, since_ms

    def _compute_compaction_horizon(self) -> int:
        config = self._cluster.get_topic_config(self.name)
        return get_now_ms() - config.min_compaction_lag_ms if config.is_compacted else 0

    def _compute_retention_horizons(self) -> _RetentionHorizons:
        cluster, now_ms = self._cluster, get_now_ms()
        truncated_ranges = {key: offsets for key, offsets in self.get_ranges({}).items() if offsets.start}
        if not truncated_ranges:
            return _RetentionHorizons()
        config = cluster.get_topic_config(self.name)
        configured_ms = int(max(now_ms - config.effective_retention_ms, 0))
        entries = read_time_index(cluster, self._gate, cluster.get_topic(self.name), configured_ms)
        log_starts = {partition: offsets.start for partition, offsets in truncated_ranges.items()}
        indexed_ms = max((entry.bound_ms for entry in entries if entry.has_deleted_records(log_starts)), default=0)

        # For records from before the index, the only evidence is the oldest records that remain.
        index_start_ms, estimated_ms = entries[0].created_at_ms if entries else now_ms, 0
        ranges = {key: value for key, value in truncated_ranges.items() if not entries or entries[0].offsets.get(key)}
        samples = self._sample_records(self.name, ranges) if index_start_ms > configured_ms else {}
        for partition, offsets in ranges.items():
            oldest_ms = index_start_ms
            if sample := samples.get(partition):
                oldest_ms = min(statistics.median_low(sample.times_ms[:_OLDEST_SAMPLE_RECORDS]), index_start_ms)
                # The size limit leaves at least `retention.bytes`, which are compressed, so this is an overestimate.
                if 0 <= config.retention_bytes <= 2 * len(offsets) * statistics.fmean(sample.sizes_bytes):
                    configured_ms = max(configured_ms, oldest_ms)
            estimated_ms = max(estimated_ms, oldest_ms)
        return _RetentionHorizons(configured_ms, indexed_ms, estimated_ms)

    def _sample_records(self, topic: str, ranges: Mapping[int, range]) -> dict[int, _Sample]:
        """Return a sample from the start of each range that has records."""
        samples: dict[int, _Sample] = {}
        for batch in scan_topic(self._cluster, topic, {key: value[:_SAMPLE_OFFSETS] for key, value in ranges.items()}):
            sizes_bytes = map(estimate_record_bytes, batch.keys or (), batch.values, batch.headers or (), strict=True)
            times_ms = self.get_arrival_times(batch).tolist()
            for partition, time_ms, size_bytes in zip(batch.partitions or (), times_ms, sizes_bytes, strict=True):
                sample = samples.setdefault(partition, _Sample([], []))
                sample.times_ms.append(time_ms)
                sample.sizes_bytes.append(size_bytes + _RECORD_OVERHEAD_BYTES)
        return samples
