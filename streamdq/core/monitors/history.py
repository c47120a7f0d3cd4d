"""Past measurements, for a monitor that compares with an earlier period."""

import math
from collections.abc import Mapping

import numpy as np

from streamdq.core.monitors.aggregates import FloatArray, pad_array
from streamdq.core.monitors.monitor import Change, Monitor
from streamdq.core.units import DAY_MS

_MAX_STORED_EVALUATIONS = 2016  # a week of five-minute steps


class History:
    """Keeps at most about 2,000 evaluations, evenly spaced, and interpolates between them."""

    def __init__(self, monitor: Monitor, change: Change) -> None:
        self.lag_ms = {"previous": monitor.window_ms, "day": DAY_MS, "week": 7 * DAY_MS}[change.against]
        self._stride_ms = monitor.interval_ms * math.ceil(self.lag_ms / monitor.interval_ms / _MAX_STORED_EVALUATIONS)
        self._max_rise = change.max if change.max_rise is None else change.max_rise
        self._max_drop = change.max if change.max_drop is None else change.max_drop
        self._values_by_end_ms: dict[int, FloatArray] = {}  # oldest first

    def record_and_compute_bounds(
        self, end_ms: int, values: FloatArray, complete_since_ms: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Records `values`, and returns each group's range, which is NaN where the earlier period was not observed."""
        if end_ms % self._stride_ms == 0:
            self._values_by_end_ms[end_ms] = values.copy()
        reference_end_ms = (end_ms - self.lag_ms) // self._stride_ms * self._stride_ms
        while self._values_by_end_ms and (oldest_end_ms := next(iter(self._values_by_end_ms))) < reference_end_ms:
            del self._values_by_end_ms[oldest_end_ms]
        reference_values = self._get_values(reference_end_ms, len(values))
        if fraction := (end_ms - self.lag_ms - reference_end_ms) / self._stride_ms:
            next_values = self._get_values(reference_end_ms + self._stride_ms, len(values))
            reference_values = reference_values + fraction * (next_values - reference_values)
        return self.compute_bounds(np.where(complete_since_ms <= reference_end_ms, reference_values, np.nan))

    def compute_bounds(self, reference_values: FloatArray) -> tuple[FloatArray, FloatArray]:
        low = reference_values - np.abs(reference_values) * (np.nan if self._max_drop is None else self._max_drop)
        return low, reference_values + np.abs(reference_values) * (np.nan if self._max_rise is None else self._max_rise)

    def dump_checkpoint(self) -> dict[str, bytes]:
        return {f"past/{end_ms}": values.astype("<f8").tobytes() for end_ms, values in self._values_by_end_ms.items()}

    def load_checkpoint(self, entries: Mapping[str, bytes]) -> None:
        end_times_ms = sorted(int(name.removeprefix("past/")) for name in entries if name.startswith("past/"))
        self._values_by_end_ms = {end_ms: np.frombuffer(entries[f"past/{end_ms}"], "<f8") for end_ms in end_times_ms}

    def _get_values(self, end_ms: int, group_count: int) -> FloatArray:
        return pad_array(self._values_by_end_ms.get(end_ms, np.empty(0)), group_count, np.nan)
