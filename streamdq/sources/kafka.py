"""Reads a range of a topic, without joining a consumer group or committing offsets."""

from collections.abc import Iterator
from typing import Self, override

import numpy as np

from streamdq.core.batch import Batch, IntArray
from streamdq.core.errors import StreamdqError
from streamdq.core.ruleset import RuleSet
from streamdq.infra.connections import Connections
from streamdq.infra.kafka.cluster import Cluster
from streamdq.infra.kafka.scan import scan_topic
from streamdq.sources.base import Source, SourceOptions

_MIN_SAMPLED_OFFSETS_PER_PARTITION = 100  # so that a low-volume partition is represented


class KafkaSource(Source):
    """Reads up to the end offsets that the topic had when the source was opened."""

    def __init__(self, topic_name: str, options: SourceOptions, connections: Connections) -> None:
        if not topic_name:
            raise StreamdqError("a topic name is required, as in kafka:ads.impressions")
        self.format = options.value_format(connections)
        self._topic_name, self._options, self._cluster = topic_name, options, Cluster(connections)
        topic = self._cluster.get_topic(topic_name)
        if options.since is None:
            start_offsets = self._cluster.get_start_offsets(topic)
        else:
            start_offsets = self._cluster.get_offsets_for_timestamp(topic, options.since)
        # Timestamps need not rise with offsets, so `until` cannot shorten the range.
        end_offsets = self._cluster.get_end_offsets(topic)
        self._ranges = {partition: range(start_offsets[partition], end) for partition, end in end_offsets.items()}
        if options.last is not None:
            self._ranges = self._find_newest_ranges(options.last)
        self.total = sum(map(len, self._ranges.values()))

    @classmethod
    def open(cls, location: str, options: SourceOptions, connections: Connections) -> Self:
        return cls(location, options, connections)

    @override
    def sample(self, count: int) -> int | None:
        """Keep the newest records of each partition, in proportion to its size. An explicit range is not sampled."""
        offset_count = self.total or 0
        if offset_count <= count or self._options.has_range:
            return None
        min_count = min(_MIN_SAMPLED_OFFSETS_PER_PARTITION, count)
        for partition, offsets in self._ranges.items():
            self._ranges[partition] = offsets[-max(len(offsets) * count // offset_count, min_count) :]
        self.total = sum(map(len, self._ranges.values()))
        return offset_count if self.total < offset_count else None

    @override
    def batches(self, rules: RuleSet | None = None) -> Iterator[Batch]:
        for batch in scan_topic(self._cluster, self._topic_name, self._ranges):
            self.done += len(batch)
            if filtered_batch := self._filter_by_timestamp(batch):
                yield filtered_batch

    def _filter_by_timestamp(self, batch: Batch) -> Batch:
        since_ms, until_ms = self._options.since, self._options.until
        if since_ms is None and until_ms is None:
            return batch
        row_mask = np.ones(len(batch), bool) if since_ms is None else batch.timestamp_array >= since_ms
        return batch.filter_rows(row_mask if until_ms is None else row_mask & (batch.timestamp_array < until_ms))

    def _find_newest_ranges(self, count: int) -> dict[int, range]:
        """Return the offset range of each partition, such that together they hold the newest `count` records."""
        tails = self._scan_partition_tails(count)
        for partition in self._ranges:  # a record counts as at least as new as those at lower offsets
            partition_mask = tails[:, 0] == partition
            tails[partition_mask, 2] = np.maximum.accumulate(tails[partition_mask, 2])
        newest = tails[np.lexsort((tails[:, 1], tails[:, 2]))[-count:]]
        return {
            partition: range(int(newest[newest[:, 0] == partition, 1].min(initial=offsets.stop)), offsets.stop)
            for partition, offsets in self._ranges.items()
        }

    def _scan_partition_tails(self, count: int) -> IntArray:
        """Return (partition, offset, timestamp) rows for at least the last `count` records of each partition.

        Transaction markers, aborted records and compaction leave gaps, so offsets alone do not give a record count.
        """
        tails = np.empty((0, 3), np.int64)
        remaining_ranges, scan_size = self._ranges, count + 16
        while remaining_ranges:
            scan_ranges = {partition: offsets[-scan_size:] for partition, offsets in remaining_ranges.items()}
            scanned_batches = scan_topic(self._cluster, self._topic_name, scan_ranges)
            batches = filter(None, map(self._filter_by_timestamp, scanned_batches))
            arrays = [np.array([batch.partitions, batch.offsets, batch.timestamps], np.int64).T for batch in batches]
            tails = np.concatenate([*arrays, tails])
            remaining_ranges = {
                partition: offsets[:-scan_size]
                for partition, offsets in remaining_ranges.items()
                if offsets[:-scan_size] and np.count_nonzero(tails[:, 0] == partition) < count
            }
            scan_size *= 2
        return tails
