"""Reads the topics of a gate, which may be running, into rows of digests and positions."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from itertools import compress, repeat
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import polars as pl
from xxhash import xxh3_64_intdigest

from streamdq.config.topology import Topology
from streamdq.core.batch import Batch, Headers, IntArray, format_position
from streamdq.core.quarantine import QuarantinedBatch, SkippedRecordCounts, unpack_quarantine_records
from streamdq.core.record_set import RecordIds, RecordSet
from streamdq.core.replay_header import parse_replay_header
from streamdq.core.transform.header import parse_transform_header
from streamdq.infra.clock import get_now_ms
from streamdq.infra.kafka.cluster import Cluster, Topic
from streamdq.infra.kafka.scan import scan_topic
from streamdq.infra.kafka.topic_config import TopicConfig
from streamdq.infra.spill import SpillPartitions
from streamdq.infra.topics import ledger
from streamdq.infra.topics.deferred import DeferredTopic, find_requeued_rows
from streamdq.infra.topics.expiry import get_expiry_topic
from streamdq.quarantine.audit.group_progress import GroupProgress

_MEMORY_COPY_COUNT = 4  # copies of a spill partition that sorts and joins hold; partitions are that much smaller
_POSITION_COLUMNS = ("timestamp", "partition", "offset")
_REPLAY_COLUMNS = ("run", "origin_partition", "origin_offset", "body")
# An unchanged clean record has no header with its source position, so the source and clean topics are compared by
# content. For a transformed or masked record, the position stands for the content, whatever rules or key changed it.
CONTENT_COLUMNS = ("role", "content", "key", "in_range", "is_tombstone", *_POSITION_COLUMNS, *_REPLAY_COLUMNS)
# Quarantined records, ledger entries and replayed records all carry their source position.
ORIGIN_COLUMNS = ("role", "is_before_snapshot", "is_unmodified", *_POSITION_COLUMNS, *_REPLAY_COLUMNS)
# Deferred records carry it too, and their content is compared with that of their source records.
_DEFERRED_COLUMNS = (*CONTENT_COLUMNS, "is_quarantined", "is_stub", "is_requeued")
# The Kafka client cannot write the timestamp 0, so the clean topic has 1 instead.
_NORMALIZED_TIMESTAMP = pl.col("timestamp").replace(0, 1)


class RowRole(IntEnum):
    """Of identical source records, those with a lower role are matched with the clean topic first."""

    PROCESSED = 0  # a source record that is not quarantined, and whose offset was committed when the audit began
    RESOLVED = 1  # a deferred record that is not quarantined, and that the resolver had committed by then
    PENDING = 2  # a source record whose offset was not committed; it may or may not be in an output topic
    RESOLVING = 3  # a deferred record that the resolver may have routed during the audit
    UNRESOLVED = 4  # a deferred record that is still pending, so it must be in neither output topic
    REJECTED = 5  # a source record that the quarantine topic or the ledger refers to
    CLEAN = 6
    QUARANTINED = 7
    RELEASED = 8  # a record in a ledger entry, as is DISCARDED
    DISCARDED = 9
    REPLAYED = 10  # a clean record written by a run that the ledger contains
    DELETED = 11  # a record that the ledger lists as expiring, and that Kafka has deleted from the quarantine topic
    DEFERRED = 12  # a record in the deferred topic


@dataclass
class TopicRange:
    """The part of a topic that the audit reads."""

    topic: Topic
    config: TopicConfig
    ranges: dict[int, range]
    first_offsets: dict[int, int]  # the log start offsets, refreshed after the range is read

    @classmethod
    def capture_range(cls, cluster: Cluster, topic: Topic, since_ms: int | None, *, in_flight: bool) -> TopicRange:
        first_offsets = cluster.get_start_offsets(topic)
        start_offsets = first_offsets if since_ms is None else cluster.get_offsets_for_timestamp(topic, since_ms)
        end_offsets = cluster.get_end_offsets(topic, include_uncommitted=in_flight)
        ranges = {partition: range(start_offsets[partition], end) for partition, end in end_offsets.items()}
        return cls(topic, cluster.get_topic_config(topic.name), ranges, first_offsets)

    @property
    def truncated_partitions(self) -> list[int]:
        """The partitions from which retention may have deleted records of the time range."""
        ranges = self.ranges.items()
        return [partition for partition, offsets in ranges if self.first_offsets[partition] >= max(offsets.start, 1)]

    def format_position(self, partition: int, offset: int) -> str:
        return format_position(self.topic.name, partition, offset)

    def __len__(self) -> int:
        return sum(map(len, self.ranges.values()))


class AuditSnapshot:
    def __init__(
        self, cluster: Cluster, topology: Topology, since_ms: int | None, until_ms: int | None, spill_directory: Path
    ) -> None:
        self._cluster, self.settings, self.start_time_ms = cluster, topology.settings, get_now_ms()
        min_timestamp_ms = -(2**63) if since_ms is None else since_ms
        max_timestamp_ms = 2**63 - 1 if until_ms is None else until_ms - 1
        self._in_range = pl.col("timestamp").is_between(min_timestamp_ms, max_timestamp_ms)
        quarantine = ledger.get_quarantine_topic(cluster, self.settings)
        source = cluster.get_topic(self.settings.source)
        # The order matters: the committed offsets of the gate and of its resolver, then the end offsets of the outputs,
        # the deferred topic and the source. Every committed record is then within the output ranges, and every record
        # in those is within the range of the topic that it came from.
        gate, is_earliest = self.settings.gate, self.settings.start == "earliest"
        self.gate_progress = GroupProgress(cluster, gate, self.settings.group, source, starts_at_earliest=is_earliest)
        self.resolver_progress = _read_resolver_progress(cluster, gate)
        ledger_topic = cluster.find_topic(ledger.get_ledger_topic(self.settings.gate).name)
        self._ledger_end_offset = cluster.get_end_offsets(ledger_topic)[0] if ledger_topic else 0
        clean = cluster.get_topic(str(self.settings.clean))
        self.clean = TopicRange.capture_range(cluster, clean, since_ms, in_flight=True)
        # `since_ms` does not apply to the quarantine topic, whose timestamps are not those of the source.
        self.quarantine = TopicRange.capture_range(cluster, quarantine, None, in_flight=True)
        resolver_progress = self.resolver_progress
        self.deferred = _capture_deferred_range(cluster, resolver_progress.topic) if resolver_progress else None
        self.source = TopicRange.capture_range(cluster, source, since_ms, in_flight=False)

        self._total_count = len(self.source) + len(self.clean) + len(self.quarantine) + len(self.deferred or ())
        self._done_count = 0
        self.is_compacted = self.source.config.is_compacted or self.clean.config.is_compacted
        self._spill_directory = spill_directory
        key_column = "key" if self.is_compacted else "content"
        self.rows_by_content = self.create_spill_partitions("content", CONTENT_COLUMNS, key_column)
        self.rows_by_origin = self.create_spill_partitions("origin", ORIGIN_COLUMNS, "origin_offset")
        self.deferred_rows = self.create_spill_partitions("deferred", _DEFERRED_COLUMNS, "origin_offset")
        self.run_digests: set[int] = set()
        self.skipped_counts, self.deferred_skipped_counts = SkippedRecordCounts(), SkippedRecordCounts()
        self.other_source_count = self.deferred_other_source_count = 0
        self._quarantined_origins, self._deferred_origins = RecordSet(), RecordSet()
        self._transformed_origins, self._source_name = RecordSet(), self.settings.source.encode()

    @cached_property
    def has_earlier_source(self) -> bool:
        """Whether the outputs may begin with records of a replaced source topic. This reads the checkpoints."""
        return self.gate_progress.checkpoint_store.create_snapshot().has_earlier_source()

    def create_spill_partitions(self, name: str, columns: tuple[str, ...], key: str) -> SpillPartitions:
        return SpillPartitions(self._spill_directory / name, columns, key, _MEMORY_COPY_COUNT * self._total_count)

    def read_topics(self, on_progress: Callable[[int, int], None]) -> None:
        for batch in self._scan_range(self.quarantine, on_progress):
            self._add_quarantine_batch(batch)
        for batch in self._scan_range(self.clean, on_progress):
            self._add_clean_batch(batch)
        self._read_ledger()  # after the clean topic, so that it has the entry of every release that was in flight
        for batch in self._scan_range(self.deferred, on_progress) if self.deferred else ():
            for deferred in unpack_quarantine_records(batch, self.settings.gate, self.deferred_skipped_counts):
                self._add_deferred_batch(deferred)
        for batch in self._scan_range(self.source, on_progress):
            self._add_source_batch(batch)

    def _scan_range(self, topic_range: TopicRange, on_progress: Callable[[int, int], None]) -> Iterator[Batch]:
        for batch in scan_topic(self._cluster, topic_range.topic.name, topic_range.ranges):
            self._done_count += len(batch)
            on_progress(self._done_count, self._total_count)
            if len(batch):
                yield batch
        topic_range.first_offsets = self._cluster.get_start_offsets(topic_range.topic)

    def _add_quarantine_batch(self, stored_batch: Batch) -> None:
        for quarantined in unpack_quarantine_records(stored_batch, self.settings.gate, self.skipped_counts):
            batch = quarantined.batch
            if batch.origin != self.settings.source:
                self.other_source_count += len(quarantined)
                continue
            self._quarantined_origins.add_records(RecordIds.from_batch(batch))
            body_digests = np.where(quarantined.stub_mask, 0, _compute_body_digests(batch))
            rows = _build_origin_rows(batch.partitions, batch.offsets, batch.timestamps)
            rows = rows.with_columns(partition=quarantined.partitions, offset=quarantined.offsets, body=body_digests)
            self.rows_by_origin.add_rows(rows.filter(self._in_range), role=RowRole.QUARANTINED.value)

    def _add_deferred_batch(self, deferred: QuarantinedBatch) -> None:
        if deferred.batch.origin != self.settings.source:
            self.deferred_other_source_count += len(deferred)
            return
        self._deferred_origins.add_records(record_ids := RecordIds.from_batch(deferred.batch))
        rows = self._build_source_rows(deferred.batch).rename(
            {"partition": "origin_partition", "offset": "origin_offset"}
        )
        is_quarantined = self._quarantined_origins.contains_records(record_ids)
        rows = rows.with_columns(offset=deferred.offsets, is_quarantined=is_quarantined, is_stub=deferred.stub_mask)
        rows = rows.with_columns(is_requeued=find_requeued_rows(deferred))
        self.deferred_rows.add_rows(self._filter_relevant_rows(rows), role=RowRole.DEFERRED.value)

    def _add_clean_batch(self, batch: Batch) -> None:
        rows = self._build_rows(batch, transform_origins := self._parse_transform_origins(batch))
        if transform_origins:
            partitions, offsets = np.array(list(transform_origins.values()), np.int64).T
            timestamps = _normalize_timestamps(batch)[list(transform_origins)]
            self._transformed_origins.add_records(RecordIds(self.settings.source, partitions, offsets, timestamps))
        origins = list(map(self._parse_replay_origin, batch.headers)) if batch.headers and any(batch.headers) else []
        if any(origins):
            runs, partitions, offsets = np.array([origin or (0, 0, 0) for origin in origins], np.int64).T
            is_transformed = [
                origin is not None and parse_transform_header(headers[:-1], self._source_name) == origin[1:]
                for origin, headers in zip(origins, (headers or [] for headers in batch.headers or ()), strict=True)
            ]
            body_digests = np.where(is_transformed, 0, _compute_body_digests(batch))
            rows = rows.with_columns(run=runs, origin_partition=partitions, origin_offset=offsets, body=body_digests)
        self.rows_by_content.add_rows(self._filter_relevant_rows(rows), role=RowRole.CLEAN.value)

    def _read_ledger(self) -> None:
        ledger_topic = ledger.get_ledger_topic(self.settings.gate)
        for batch in ledger_topic.read(self._cluster):
            for row, offset in enumerate(batch.offsets or ()):
                for entry in ledger_topic.decode([batch.values[row]]):
                    self._add_ledger_entry(entry, offset)
            for expiry_entry in get_expiry_topic(self.settings.gate).decode(batch.values):
                if expiry_entry.expiring.source == self.settings.source:
                    self._add_deleted_records(expiry_entry.expiring)

    def _add_deleted_records(self, expiring: ledger.ResolvedOffsets) -> None:
        columns = expiring.unpack_columns()
        if expiring.quarantine_id == self.quarantine.topic.id:
            first_offsets = np.array([offset for _, offset in sorted(self.quarantine.first_offsets.items())])
            is_deleted = columns[1] < first_offsets[columns[0]]
            columns = columns[:, is_deleted]
        if columns.size:
            self._quarantined_origins.add_records(RecordIds(expiring.source, *columns[2:]))
            rows = _build_origin_rows(*columns[2:]).filter(self._in_range)
            self.rows_by_origin.add_rows(rows, role=RowRole.DELETED.value)

    def _add_ledger_entry(self, entry: ledger.LedgerEntry, offset: int) -> None:
        role = RowRole.RELEASED if entry.action == "released" else RowRole.DISCARDED
        run_digest = _hash_run_id(entry.run)
        flags = {"is_before_snapshot": offset < self._ledger_end_offset, "is_unmodified": entry.fix is None}
        self.run_digests.add(run_digest)
        for resolved_offsets in entry.records:
            if resolved_offsets.source == self.settings.source:
                self._quarantined_origins.add_records(resolved_offsets.get_source_records())
                rows = _build_origin_rows(*resolved_offsets.unpack_columns()[2:]).filter(self._in_range)
                self.rows_by_origin.add_rows(rows, role=role.value, run=run_digest, offset=offset, **flags)

    def _add_source_batch(self, batch: Batch) -> None:
        committed_offset = pl.lit(0)
        if committed_offsets := self.gate_progress.committed_offsets:
            committed_offset = pl.col("partition").replace_strict(committed_offsets, default=0)
        record_ids = RecordIds.from_batch(batch)
        role = (
            pl.when(pl.Series(self._quarantined_origins.contains_records(record_ids)))
            .then(RowRole.REJECTED.value)
            .when(pl.col("offset") < committed_offset)
            .then(RowRole.PROCESSED.value)
            .otherwise(RowRole.PENDING.value)
        )
        rows = self._build_source_rows(batch).with_columns(role=role)
        origin_columns = {"origin_partition": pl.col("partition"), "origin_offset": pl.col("offset")}
        self.rows_by_origin.add_rows(rows.filter("in_range", role=RowRole.REJECTED.value), **origin_columns)
        if self._deferred_origins:  # `reconcile_deferred` adds these to `rows_by_content`, in their final role
            is_deferred = pl.Series(self._deferred_origins.contains_records(record_ids))
            self.deferred_rows.add_rows(self._filter_relevant_rows(rows.filter(is_deferred)), **origin_columns)
            rows = rows.filter(~is_deferred)
        self.rows_by_content.add_rows(self._filter_relevant_rows(rows))

    def _filter_relevant_rows(self, rows: pl.DataFrame) -> pl.DataFrame:
        # A record outside the time range can still explain why compaction removed one inside it.
        return rows if self.is_compacted else rows.filter(self._in_range)

    def _parse_transform_origins(self, batch: Batch) -> dict[int, tuple[int, int]]:
        """Return the source partition and offset of each row that ends with a transform header."""
        rows = compress(enumerate(batch.headers or ()), batch.headers or ())
        return {row: origin for row, headers in rows if (origin := parse_transform_header(headers, self._source_name))}

    def _build_source_rows(self, batch: Batch) -> pl.DataFrame:
        """A source record may itself end with a transform header, which its unchanged clean copy then has too."""
        origins = self._parse_transform_origins(batch)
        if self._transformed_origins:
            partitions, offsets = batch.partition_array, batch.offset_array
            record_ids = RecordIds(batch.origin, partitions, offsets, _normalize_timestamps(batch))
            rows = np.flatnonzero(self._transformed_origins.contains_records(record_ids))
            positions = zip(partitions[rows].tolist(), offsets[rows].tolist(), strict=True)
            origins.update(zip(rows.tolist(), positions, strict=True))
        return self._build_rows(batch, origins)

    def _build_rows(self, batch: Batch, transform_origins: dict[int, tuple[int, int]]) -> pl.DataFrame:
        keys, headers = batch.keys or (), batch.headers or repeat(None)
        content_digests = _compute_digests(zip(keys, batch.values, headers, strict=False))
        content_digests[list(transform_origins)] = _compute_digests(transform_origins.values())
        columns: dict[str, Any] = {
            "timestamp": batch.timestamp_array,
            "partition": batch.partition_array,
            "offset": batch.offset_array,
            "content": content_digests,
        }
        if self.is_compacted:
            columns |= {"key": _compute_digests(keys), "is_tombstone": [value is None for value in batch.values]}
        return pl.DataFrame(columns).with_columns(_NORMALIZED_TIMESTAMP).with_columns(in_range=self._in_range)

    def _parse_replay_origin(self, headers: Headers | None) -> tuple[int, int, int] | None:
        """Return the run digest, partition and offset from the replay header.

        The header is trusted only if the source has no identical record and the ledger has a matching entry.
        """
        if (replay_header := parse_replay_header(headers)) is None:
            return None
        try:
            topic, partition, offset = replay_header.origin.split(":")
            position = int(partition), int(offset)
        except ValueError:
            return None
        is_valid = topic == self.settings.source and min(position) >= 0 and max(position) < 2**63
        return (_hash_run_id(replay_header.run_id), *position) if is_valid else None


def _read_resolver_progress(cluster: Cluster, gate: str) -> GroupProgress | None:
    deferred_topic = DeferredTopic(cluster, gate)
    topic = cluster.find_topic(deferred_topic.name)
    return GroupProgress(cluster, gate, deferred_topic.group, topic, starts_at_earliest=True) if topic else None


def _capture_deferred_range(cluster: Cluster, topic: Topic) -> TopicRange:
    """The topic's settings do not affect the audit, so it needs no DescribeConfigs ACL."""
    first_offsets = cluster.get_start_offsets(topic)
    offsets = range(first_offsets[0], cluster.get_end_offsets(topic, include_uncommitted=True)[0])
    return TopicRange(topic, TopicConfig({}), {0: offsets}, first_offsets)


def _build_origin_rows(*columns: Any) -> pl.DataFrame:
    names = ["origin_partition", "origin_offset", "timestamp"]
    return pl.from_numpy(np.array(columns, np.int64), names, orient="col").with_columns(_NORMALIZED_TIMESTAMP)


def _normalize_timestamps(batch: Batch) -> IntArray:
    return np.where(batch.timestamp_array == 0, 1, batch.timestamp_array)


def _compute_digests(items: Iterable[Any]) -> IntArray:
    return np.fromiter(map(xxh3_64_intdigest, map(msgspec.msgpack.encode, items)), np.uint64).view(np.int64)


def _compute_body_digests(batch: Batch) -> IntArray:
    return _compute_digests(zip(batch.keys or (), batch.values, strict=True))


def _hash_run_id(run_id: str) -> int:
    return xxh3_64_intdigest(run_id.encode()) >> 1
