"""Finds the records that the clean topic's retention could delete before consumers read them.

Kafka deletes a partition's segments in offset order, each once its latest timestamp is older than `retention.ms`.
An appended record is therefore kept as long as the newest record before it, whatever its own timestamp.
"""

from functools import cached_property

import numpy as np

from streamdq.core.batch import Batch, Mask
from streamdq.core.units import DAY_MS
from streamdq.infra.clock import get_now_ms
from streamdq.infra.kafka.cluster import Cluster
from streamdq.infra.kafka.outputs import OutputTopic


class CleanRetention:
    def __init__(self, cluster: Cluster, clean: OutputTopic) -> None:
        self._cluster, self._clean = cluster, clean
        retention_ms = clean.config.effective_retention_ms
        # Consumers get a day to read a released record, or half the retention if that is less.
        self._max_age_ms = max(retention_ms - DAY_MS, retention_ms / 2)

    def find_expiring_rows(self, batch: Batch) -> Mask:
        """`batch` has the destination partitions, or None if the producer assigns them."""
        min_timestamp_ms, timestamps_ms = get_now_ms() - self._max_age_ms, batch.timestamp_array
        # Compaction can remove the newest earlier record, so a compacted topic cannot rely on it.
        if timestamps_ms.min() < min_timestamp_ms and not self._clean.is_compacted:
            by_partition = self._max_timestamps_ms
            if batch.partitions is None:
                timestamps_ms = np.maximum(timestamps_ms, min(by_partition.values()))
            else:
                timestamps_ms = np.maximum(timestamps_ms, [by_partition.get(index, -1) for index in batch.partitions])
        # Kafka ages a segment without timestamps by its file's modification time.
        return np.logical_and(timestamps_ms >= 0, timestamps_ms < min_timestamp_ms)

    @cached_property
    def _max_timestamps_ms(self) -> dict[int, int]:
        return self._cluster.get_max_timestamps(self._clean.topic)
