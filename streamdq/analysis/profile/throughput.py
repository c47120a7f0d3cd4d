"""Measures a topic's record rate by Kafka timestamp."""

from collections import Counter

import numpy as np

from streamdq.analysis.profile.model import Traffic
from streamdq.analysis.profile.sketches import QuantileSketch
from streamdq.core.batch import Batch


class ThroughputProfiler:
    def __init__(self) -> None:
        self._timestamp_sketch = QuantileSketch()
        self._record_counts: Counter[int] = Counter()  # by partition
        self._min_timestamps: dict[int, float] = {}  # by partition

    def add_batch(self, batch: Batch) -> None:
        timestamps = batch.timestamp_array
        self._timestamp_sketch.add_numbers(timestamps[timestamps >= 0])  # -1 means no timestamp
        partitions = np.array(batch.partitions or (), np.int64)
        for partition in np.unique(partitions).tolist():
            partition_timestamps = timestamps[partitions == partition]
            self._record_counts[partition] += len(partition_timestamps)
            previous_min = self._min_timestamps.get(partition, 2**63)
            self._min_timestamps[partition] = min(int(partition_timestamps.min()), previous_min)

    def build_traffic(self, *, sampled: bool) -> Traffic | None:
        if (times := self._timestamp_sketch.build_distribution()) is None:
            return None
        spans = [(times.count, times.min)]
        if sampled and self._min_timestamps:  # each partition's sample starts at a different time
            spans = [(self._record_counts[partition], start_ms) for partition, start_ms in self._min_timestamps.items()]
        rates = [1000 * (count - 1) / (times.max - start_ms) for count, start_ms in spans if times.max > start_ms]
        return Traffic(times, sum(rates) if rates else None, dict(sorted(self._record_counts.items())))
