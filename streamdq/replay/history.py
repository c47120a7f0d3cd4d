"""Looks up the candidates' ids and keys in the source and clean topics. Redis is not enough, since its claims expire.

The clean topic is read once. Every later record is already deferred or reaches it through the source, since no other
replay can commit while this one has locked the ledger. So from then on it is enough to follow the source.
"""

from collections.abc import Callable, Iterator

import numpy as np
from xxhash import xxh3_64_intdigest

from streamdq.core.batch import Batch, IntArray, Mask
from streamdq.core.claims import NO_TIMESTAMP, IdBatch
from streamdq.core.engine import Engine
from streamdq.infra.claims.counted_owners import CountedOwners
from streamdq.infra.claims.digests import DigestIndex
from streamdq.infra.claims.history import CleanHistory
from streamdq.infra.clock import get_now_ms
from streamdq.infra.kafka.cluster import Cluster
from streamdq.infra.kafka.router import Router
from streamdq.infra.kafka.scan import scan_topic
from streamdq.infra.topics.deferred import DeferredTopic
from streamdq.infra.topics.time_index import TimeIndexWriter, get_time_index_topic
from streamdq.replay.candidates import Candidates
from streamdq.replay.messages import BlockReason

_MAX_INT64 = np.iinfo(np.int64).max

type _OnProgress = Callable[[int, int], None]


class MaxByDigest:
    """The maximum value for each of a fixed set of 64-bit digests. A collision can block a record, never release it."""

    def __init__(self, digests: list[IntArray]) -> None:
        self._index = DigestIndex(digests)
        self._max_values = np.full(len(self._index), NO_TIMESTAMP)

    def record_values(self, digests: IntArray, values: IntArray) -> Mask:
        """Return the mask of the digests that are in the set."""
        indices, match_mask = self._index.find_indices(digests)
        np.maximum.at(self._max_values, indices[match_mask], values[match_mask])
        return match_mask

    def get_max_values(self, digests: IntArray) -> IntArray:
        indices, _ = self._index.find_indices(digests)
        max_values: IntArray = self._max_values[indices]
        return max_values


class TopicHistory:
    """Call `track_candidates` for all candidates, then `read`, then `read_source_tail` before `get_block_reasons`."""

    def __init__(self, cluster: Cluster, router: Router, group: str, engine: Engine) -> None:
        self._cluster, self._source, self._clean, self._group = cluster, router.source, router.clean, group
        self._engine = Engine(engine.rules.select_unique_rules(), engine.format)
        self._clean_history = CleanHistory(
            cluster, router.gate, router.source.name, router.clean.topic.name, group, lambda: self._engine
        )
        self._gate, self._deferred_topic = router.gate, DeferredTopic(cluster, router.gate)
        self._id_digests: list[IntArray] = []
        self._key_digests: list[IntArray] = []
        self._partition_key_digests: list[IntArray] = []
        self._since_ms = _MAX_INT64  # the timestamp from which the clean topic must be read
        self._min_candidate_offsets: dict[int, int] = {}  # by source partition; only if the clean topic is compacted
        self._has_ids = False
        self.counted_owners = CountedOwners()

    def track_candidates(self, candidates: Candidates) -> None:
        ids, batch = candidates.ids.filter_entries(candidates.ids.blocking), candidates.quarantined.batch
        if len(ids):
            self._has_ids = True
            self._id_digests.append(ids.digest_prefixes)
            self._since_ms = min(self._since_ms, int(_compute_window_starts(ids).min()))
        if self._clean.is_compacted:
            self._key_digests.append(_compute_key_digests(batch))
            self._partition_key_digests.append(_add_partitions(self._key_digests[-1], batch))
            self._since_ms = min(self._since_ms, int(batch.timestamp_array.min()))
            for partition, offset in zip(batch.partitions or (), batch.offsets or (), strict=True):
                self._min_candidate_offsets[partition] = min(offset, self._min_candidate_offsets.get(partition, offset))

    def read(self, on_progress: _OnProgress) -> None:
        self._clean_id_timestamps = MaxByDigest(self._id_digests)
        self._pending_ids = MaxByDigest(self._id_digests)
        self._clean_key_timestamps = MaxByDigest(self._key_digests)
        self._source_key_offsets = MaxByDigest(self._partition_key_digests)
        self._id_digests, self._key_digests, self._partition_key_digests = [], [], []
        if self._since_ms == _MAX_INT64:
            return
        cluster, source, clean = self._cluster, self._source, self._clean.topic
        # In this order, a record that the gate processes concurrently is seen in at least one of the topics.
        unprocessed_ranges = cluster.get_unprocessed_ranges(self._group, source)
        self._next_source_offsets = {partition: offsets.start for partition, offsets in unprocessed_ranges.items()}
        if self._has_ids:
            for deferred in self._deferred_topic.scan_records(self._deferred_topic.get_pending_offsets()):
                self._record_pending_ids(deferred.batch)
        clean_ranges = self._clean_history.get_ranges(self._clean_history.find_offsets_since(self._since_ms))
        for batch in self._scan_topic(clean.name, clean_ranges, on_progress):
            if self._has_ids:
                ids = self._engine.read_clean_ids(batch)
                arrival_times = self._clean_history.get_arrival_times(batch)
                match_mask = self._clean_id_timestamps.record_values(ids.digest_prefixes, arrival_times[ids.rows])
                self.counted_owners.add_owners(ids.filter_entries(match_mask & (ids.timestamps_ms >= self._since_ms)))
            if self._clean.is_compacted:
                self._clean_key_timestamps.record_values(_compute_key_digests(batch), batch.timestamp_array)
        first_offsets = cluster.get_start_offsets(source)
        processed_ranges = {
            partition: range(max(min_offset, first_offsets[partition]), self._next_source_offsets[partition])
            for partition, min_offset in self._min_candidate_offsets.items()
            if partition in first_offsets
        }
        for batch in self._scan_topic(source.name, processed_ranges, on_progress):
            self._record_source_keys(batch)
        # After the scans, since retention may have deleted records before they were read.
        self._source_first_offsets = cluster.get_start_offsets(source)
        if self._has_ids:
            self._clean_horizon_ms = self._clean_history.compute_retention_horizon() or NO_TIMESTAMP
        self.read_source_tail(on_progress)

    def read_source_tail(self, on_progress: _OnProgress = lambda done, total: None) -> None:
        """Read the source to its end. Every record there counts, since the gate's verdict on it is not known yet."""
        if self._since_ms == _MAX_INT64:
            return
        start_offsets = self._next_source_offsets
        end_offsets = self._cluster.get_end_offsets(self._cluster.get_topic(self._source.name))
        ranges = {partition: range(start_offsets.get(partition, 0), end) for partition, end in end_offsets.items()}
        for batch in self._scan_topic(self._source.name, ranges, on_progress):
            if self._has_ids:
                self._record_pending_ids(batch)
            if self._clean.is_compacted:
                self._record_source_keys(batch)
        self._next_source_offsets = end_offsets

    def get_block_reasons(self, candidates: Candidates) -> IntArray:
        """Return each record's `BlockReason`, or 0. Where several apply, the most definite is assigned last."""
        reasons = np.zeros(len(candidates), np.int64)
        if self._clean.is_compacted:
            reasons[self._find_expired_key_history(candidates)] = BlockReason.key_history_gone
        if len(ids := candidates.ids.filter_entries(candidates.ids.blocking)):
            reasons[ids.rows[_compute_window_starts(ids) < self._clean_horizon_ms]] = BlockReason.id_history_gone
            ids = ids.filter_entries(~ids.counted_mask)
            digests, starts_ms = ids.digest_prefixes, _compute_window_starts(ids)
            reasons[ids.rows[self._pending_ids.get_max_values(digests) > 0]] = BlockReason.id_pending
            reasons[ids.rows[self._clean_id_timestamps.get_max_values(digests) > starts_ms]] = BlockReason.duplicate
        reasons[self.find_superseded(candidates)] = BlockReason.newer_value
        return reasons

    def find_superseded(self, candidates: Candidates) -> Mask:
        """Source offsets order a key's values. Timestamps are used for a key that has changed partition."""
        if not self._clean.is_compacted:
            return np.zeros(len(candidates), bool)
        batch = candidates.quarantined.batch
        key_digests = _compute_key_digests(batch)
        max_offsets = self._source_key_offsets.get_max_values(_add_partitions(key_digests, batch))
        max_timestamps = self._clean_key_timestamps.get_max_values(key_digests)
        return np.logical_or(max_offsets > batch.offset_array, max_timestamps > batch.timestamp_array)

    def build_time_index_batch(self, outputs: list[Batch], replayed_at_ms: int) -> Batch:
        """Return the entry to commit with `outputs`, which shows later runs whether Kafka has deleted their ids."""
        if not self._engine.rules.unique_rules:
            return Batch([])
        clean = self._clean.topic
        get_time_index_topic(self._gate).ensure_exists(self._cluster, clean.replication_factor)
        return TimeIndexWriter(self._cluster, self._gate, clean.name).build_batch(outputs, replayed_at_ms)

    def _find_expired_key_history(self, candidates: Candidates) -> Mask:
        batch = candidates.quarantined.batch
        first_offsets = self._source_first_offsets if batch.origin == self._source.name else {}
        start_offsets = [first_offsets.get(partition, _MAX_INT64) for partition in batch.partitions or ()]
        is_deleted_from_source = np.less(batch.offsets or (), start_offsets)
        # Compaction drops a tombstone after `delete.retention.ms`, and with it the only evidence of the deletion.
        ages_ms = get_now_ms() - candidates.quarantined.quarantine_timestamps
        return np.logical_or(is_deleted_from_source, ages_ms > self._clean.config.delete_retention_ms)

    def _record_pending_ids(self, batch: Batch) -> None:
        ids = self._engine.read_source_ids(batch)
        self._pending_ids.record_values(ids.digest_prefixes, np.ones(len(ids), np.int64))

    def _record_source_keys(self, batch: Batch) -> None:
        digests = _add_partitions(_compute_key_digests(batch), batch)
        self._source_key_offsets.record_values(digests, batch.offset_array)

    def _scan_topic(self, topic: str, ranges: dict[int, range], on_progress: _OnProgress) -> Iterator[Batch]:
        done_count, total_count = 0, sum(map(len, ranges.values()))
        for batch in scan_topic(self._cluster, topic, ranges):
            done_count += len(batch)
            on_progress(done_count, total_count)
            if len(batch):
                yield batch


def _compute_key_digests(batch: Batch) -> IntArray:
    return np.array([xxh3_64_intdigest(key or b"") for key in batch.keys or ()], np.uint64).view(np.int64)


def _add_partitions(key_digests: IntArray, batch: Batch) -> IntArray:
    """Combine each key digest with its partition, since offsets are comparable only within a partition."""
    return np.add(key_digests, batch.partitions or ())


def _compute_window_starts(ids: IdBatch) -> IntArray:
    """Subtract the window from each record's timestamp, or from the current time if the timestamp is in the future."""
    window_ends = np.minimum(ids.timestamps_ms, get_now_ms())
    return window_ends - ids.windows_ms
