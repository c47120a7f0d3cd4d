"""The time range that a backtest's source covers."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from streamdq.core.batch import IntArray
from streamdq.core.units import DAY_MS, MINUTE_MS

_MAX_EXTREME_COUNT = 1000
_MIN_RECORDS_FOR_OUTLIERS = 100  # with fewer, an outlier cannot be distinguished from a sparse source
_MEDIAN_WINDOW_RADIUS = 4  # records on each side; in a source sorted by time, their median removes an outlier
_BACKFILL_RATIO = 0.1


class TimeRangeEstimator:
    """Excludes the few records whose timestamps are clear outliers."""

    def __init__(self) -> None:
        self._record_count = self._out_of_order_count = self._backfill_count = 0
        self.last_timestamp_ms: int | None = None  # in source order
        self._oldest = self._newest = self._recent = self._median_bounds = np.empty(0, np.int64)  # event timestamps
        self._first_arrival_ms: int | None = None

    def add_timestamps(self, event_timestamps: IntArray, kafka_timestamps: IntArray | None) -> None:
        if kafka_timestamps is not None and (valid_timestamps := kafka_timestamps[kafka_timestamps > 0]).size:
            self._first_arrival_ms = int(valid_timestamps.min(initial=self._first_arrival_ms or valid_timestamps[0]))
            self._backfill_count += int((event_timestamps < self._first_arrival_ms).sum())
        if not len(event_timestamps):
            return
        if self.last_timestamp_ms is None:
            self._recent = np.repeat(event_timestamps[0], _MEDIAN_WINDOW_RADIUS)
        differences = np.diff(event_timestamps, prepend=self._recent[-1])
        self._out_of_order_count += int((differences < 0).sum())
        timestamps = np.concatenate([self._recent, event_timestamps])
        self._median_bounds = self._extend_median_bounds(timestamps)
        self._recent = timestamps[-2 * _MEDIAN_WINDOW_RADIUS :]
        self.last_timestamp_ms = int(event_timestamps[-1])
        self._record_count += len(event_timestamps)
        self._oldest = np.sort(np.concatenate([self._oldest, event_timestamps]))[:_MAX_EXTREME_COUNT]
        self._newest = np.sort(np.concatenate([self._newest, event_timestamps]))[-_MAX_EXTREME_COUNT:]

    def compute_bounds(self) -> tuple[int, int]:
        max_outlier_count = min(1 + self._record_count // 200, _MAX_EXTREME_COUNT - 1)
        head, tail = self._oldest[: max_outlier_count + 1], self._newest[-max_outlier_count - 1 :]
        # An outlier is separated from the other records by a gap longer than the range that they cover.
        can_detect_outliers = self._record_count >= _MIN_RECORDS_FOR_OUTLIERS
        outlier_gap_ms = max(int(tail[0] - head[-1]), DAY_MS) if can_detect_outliers else np.inf
        head_gap_mask, tail_gap_mask = np.diff(head) > outlier_gap_ms, np.diff(tail) > outlier_gap_ms
        start_ms = int(head[np.flatnonzero(head_gap_mask)[-1] + 1] if head_gap_mask.any() else head[0])
        end_ms = int(tail[tail_gap_mask.argmax()] if tail_gap_mask.any() else tail[-1])
        if self._out_of_order_count <= self._record_count / 4:  # the source is mostly sorted by time
            padded = np.pad(self._recent, (0, _MEDIAN_WINDOW_RADIUS), "edge")
            min_median_ms, max_median_ms = self._extend_median_bounds(padded).tolist()
            start_ms = min_median_ms if start_ms < min_median_ms - MINUTE_MS else start_ms
            end_ms = max_median_ms if end_ms > max_median_ms + MINUTE_MS else end_ms
        return start_ms, end_ms

    def _extend_median_bounds(self, timestamps: IntArray) -> IntArray:
        """Returns the minimum and maximum, so far, of the rolling median of the timestamps in source order."""
        if len(timestamps) <= 2 * _MEDIAN_WINDOW_RADIUS:
            return self._median_bounds
        medians = np.sort(sliding_window_view(timestamps, 2 * _MEDIAN_WINDOW_RADIUS + 1))[:, _MEDIAN_WINDOW_RADIUS]
        candidates = np.concatenate([self._median_bounds, medians])
        return np.array([candidates.min(), candidates.max()])

    def get_observation_start(self, start_ms: int) -> int:
        """Starts at the first arrival, because late records do not represent earlier traffic, except in a backfill."""
        if self._first_arrival_ms is None or self._backfill_count > _BACKFILL_RATIO * self._record_count:
            return start_ms
        return max(start_ms, self._first_arrival_ms)

    def count_in_range(self, start_ms: int, end_ms: int) -> int:
        return self._record_count - int((self._oldest < start_ms).sum() + (self._newest > end_ms).sum())
