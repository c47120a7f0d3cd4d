"""The time that another topic has reached. It follows that topic's records, so an outage there does not advance it."""

import threading
import time
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from streamdq.core.units import MINUTE_MS
from streamdq.infra.clock import get_now_ms
from streamdq.infra.references.store import Position

MIN_IDLE_MS = MINUTE_MS
_SAMPLES_PER_IDLE_PERIOD = 60


class _Sample(NamedTuple):
    time: float
    newest_ms: int  # of any partition
    end_offsets: Mapping[int, int]


class TopicProgress:
    """Thread-safe. A partition that stays silent for the idle period, while others advance, follows them that late."""

    def __init__(self, wait_ms: int) -> None:
        self._idle_seconds = max(wait_ms, MIN_IDLE_MS) / 1000
        self._samples, self._lock = deque[_Sample](), threading.Lock()

    def compute_progress(
        self, positions: Mapping[int, Position], stable_offsets: Mapping[int, int], end_offsets: Mapping[int, int]
    ) -> int:
        """`end_offsets` include open transactions, unlike `stable_offsets`. `positions` must have their partitions."""
        newest_ms = {partition: positions[partition].newest_ms for partition, offset in end_offsets.items() if offset}
        if earlier := self._add_sample(_Sample(time.monotonic(), max(newest_ms.values(), default=0), end_offsets)):
            for partition in newest_ms:
                offset = end_offsets[partition]
                if earlier.end_offsets.get(partition) == stable_offsets[partition] == offset:
                    newest_ms[partition] = max(newest_ms[partition], earlier.newest_ms)
        return min(min(newest_ms.values(), default=0), get_now_ms())

    def _add_sample(self, sample: _Sample) -> _Sample | None:
        """Return the latest sample that is at least one idle period older."""
        with self._lock:
            samples, cutoff_time = self._samples, sample.time - self._idle_seconds
            if not samples or sample.time - samples[-1].time >= self._idle_seconds / _SAMPLES_PER_IDLE_PERIOD:
                samples.append(sample)
            while len(samples) > 1 and samples[1].time <= cutoff_time:
                samples.popleft()
            return samples[0] if samples[0].time <= cutoff_time else None
