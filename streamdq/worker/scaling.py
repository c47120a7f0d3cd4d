"""Decides how many processes run a gate. It does no I/O and reads no clock."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from statistics import fmean

from streamdq.worker.messages import GateLoad

QUIET_PERIOD_SECONDS = 60
_MAX_QUIET_PERIOD_SECONDS = 960
_MIN_BACKLOG_SECONDS = 3  # of work; a shorter backlog ends before a new process has joined the group
_ASSUMED_RECORDS_PER_SECOND = 100_000  # of one process, until a backlog has been measured
_TARGET_UTILIZATION = 0.7  # after a scale-down; without headroom, the next backlog would undo it
_CAPACITY_SAMPLES = 1000


class GateScaler:
    """`loads` has one entry for each of the gate's `process_count` processes."""

    def __init__(self) -> None:
        self.process_count = 1
        self._backlog_rates = deque[float](maxlen=_CAPACITY_SAMPLES)  # of one process
        self._quiet_rates: list[float] = []  # of all processes
        self._quiet_since: float | None = None
        self._quiet_period_seconds = QUIET_PERIOD_SECONDS
        self._latest_load_time = 0.0
        self._scale_down_time: float | None = None  # None once a scale-up has followed it

    def is_overloaded(self, loads: Sequence[GateLoad]) -> bool:
        """Whether another process could take work from a CPU-bound one. False until the last change is complete."""
        has_all_joined = all(load.partitions is not None for load in loads)
        return has_all_joined and any(load.is_cpu_bound and len(load.partitions or ()) > 1 for load in loads)

    def scale_up(self, lags: Mapping[int, int], loads: Sequence[GateLoad], max_process_count: int) -> None:
        """Double the count if the backlog will last. `lags` is by partition. At start-up, `loads` is empty."""
        partitions = [partition for load in loads for partition in load.partitions or ()] if loads else list(lags)
        rate = sum(load.records_per_second for load in loads) if loads else _ASSUMED_RECORDS_PER_SECOND
        lagging_partitions = [partition for partition in partitions if lags.get(partition)]
        if sum(lags[partition] for partition in lagging_partitions) > _MIN_BACKLOG_SECONDS * rate:
            new_count = min(2 * self.process_count, len(lagging_partitions), max_process_count)
            if new_count > self.process_count:
                self.process_count, self._quiet_since = new_count, None
                self._adapt_quiet_period()

    def record_loads(self, now: float, loads: Sequence[GateLoad]) -> None:
        """After each quiet period, reduce the count to what that period's traffic needs."""
        self._latest_load_time = now
        backlog_rates = [load.records_per_second for load in loads if load.has_backlog]
        self._backlog_rates.extend(backlog_rates)
        if backlog_rates or self._quiet_since is None or self.process_count == 1:
            self._quiet_since, self._quiet_rates = now, []
            return
        self._quiet_rates.append(sum(load.records_per_second for load in loads))
        if now - self._quiet_since >= self._quiet_period_seconds:
            capacity = max(fmean(self._backlog_rates or [_ASSUMED_RECORDS_PER_SECOND]), 1)
            needed_count = math.ceil(fmean(self._quiet_rates) / (_TARGET_UTILIZATION * capacity))
            if needed_count < self.process_count:
                self.process_count, self._scale_down_time = max(needed_count, 1), now
            self._quiet_since = None

    def _adapt_quiet_period(self) -> None:
        """Double the period after a premature scale-down, or periodic backlogs would cause two rebalances each."""
        if self._scale_down_time is not None:
            is_premature = self._latest_load_time - self._scale_down_time < _MAX_QUIET_PERIOD_SECONDS / 2
            doubled_seconds = min(2 * self._quiet_period_seconds, _MAX_QUIET_PERIOD_SECONDS)
            self._quiet_period_seconds = doubled_seconds if is_premature else QUIET_PERIOD_SECONDS
            self._scale_down_time = None
