"""The running state of one monitor. The leader and a backtest both use it, each with its own watermark."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from streamdq.core.monitors.baseline import Baseline
from streamdq.core.monitors.evaluation import Evaluation, build_fixed_bounds
from streamdq.core.monitors.history import History
from streamdq.core.monitors.incident import Incident
from streamdq.core.monitors.monitor import Monitor
from streamdq.core.monitors.summary import NULL_GROUP, OVERFLOW_GROUP
from streamdq.core.monitors.tracker import IncidentTracker
from streamdq.core.monitors.window import Window
from streamdq.core.units import DAY_MS, HOUR_MS

_IDLE_LEARNING_MS = 3 * DAY_MS


class MonitorEvaluator:
    def __init__(self, gate: str, monitor: Monitor, tracker: IncidentTracker | None = None) -> None:
        self.gate, self.monitor = gate, monitor
        self.window = Window(monitor)
        self.tracker = tracker or IncidentTracker()
        self.latest_evaluation: Evaluation | None = None
        settings, policy = monitor.settings, monitor.policy
        self._history = History(monitor, settings.change) if settings.change else None
        self.baseline = Baseline(monitor.window_ms, monitor.interval_ms) if policy.detects_anomalies else None
        self._expected_group_ids = self.window.groups.assign_ids(monitor.expected_groups)
        self._group_retention_ms = 2 * monitor.window_ms + HOUR_MS
        # An idle group matters only if missing records can breach a bound, or if the monitor has learned state for it.
        if monitor.measure.is_volume_dependent or self._history or self.baseline:
            self._group_retention_ms = max(policy.forget_after_ms, 2 * monitor.window_ms)

    @property
    def is_learning(self) -> bool:
        """Whether this is an anomaly monitor that has no baseline yet."""
        return self.latest_evaluation.is_learning if self.latest_evaluation else self.baseline is not None

    def advance_to(self, observed_from_ms: int, watermark_ms: int) -> Iterator[list[Incident]]:
        """Evaluates each complete window up to `watermark_ms`, and yields the incidents that it opened or closed.

        Skips evaluations that could only repeat the previous result, except for the last one before `watermark_ms`.
        """
        interval_ms, tracker = self.monitor.interval_ms, self.tracker
        first_end_ms = -((observed_from_ms + self.monitor.window_ms) // -interval_ms) * interval_ms
        while True:
            end_ms = first_end_ms if tracker.next_end_ms is None else max(tracker.next_end_ms, first_end_ms)
            if end_ms > watermark_ms:
                return
            self.latest_evaluation = self._evaluate_window(observed_from_ms, end_ms)
            tracker.next_end_ms = end_ms + interval_ms
            yield tracker.update_incidents(self.gate, self.monitor, self.window.groups, self.latest_evaluation)
            next_change_ms = self._get_next_change_time(observed_from_ms, self.latest_evaluation)
            if next_change_ms > end_ms + interval_ms:
                steps = math.ceil(min(next_change_ms, watermark_ms + interval_ms) / interval_ms)
                if tracker.breaches:  # evaluate once more before the change, to record their duration and worst value
                    steps -= 1
                tracker.next_end_ms = max(tracker.next_end_ms, min(steps, watermark_ms // interval_ms) * interval_ms)

    def _get_next_change_time(self, observed_from_ms: int, evaluation: Evaluation) -> float:
        """Returns the earliest time at which the outcome could differ from that of `evaluation`."""
        monitor, groups, end_ms = self.monitor, self.window.groups, evaluation.end_ms
        next_change_ms = self.window.get_next_change_time()
        if self._history or self.baseline:
            # These learn from every evaluation, so only the middle of a long idle period can be skipped.
            lag_ms = 2 * self._history.lag_ms if self._history else 0
            stable_from_ms = groups.last_seen_ms.max(initial=observed_from_ms) + 2 * monitor.window_ms + lag_ms
            if end_ms <= stable_from_ms + (_IDLE_LEARNING_MS if self.baseline else 0):
                return end_ms
            next_change_ms -= lag_ms
        if next_change_ms <= end_ms + monitor.interval_ms:
            return next_change_ms
        candidate_times = [groups.first_seen_ms + monitor.window_ms, groups.last_seen_ms + self._group_retention_ms + 1]
        if OVERFLOW_GROUP in groups.ids_by_name:
            candidate_times.append(groups.last_seen_ms + 2 * monitor.window_ms + 1)
        if monitor.settings.measure == "age":  # it increases without new records
            ages = evaluation.values[np.isfinite(evaluation.values)]
            for bound in (monitor.min_threshold - 0.001, monitor.max_threshold):
                candidate_times.append(end_ms + (bound - ages) * 1000 + 0.5)
        deadlines = np.concatenate([*candidate_times, self.tracker.list_deadlines(monitor, end_ms)])
        return float(deadlines[deadlines > end_ms].min(initial=next_change_ms))

    @np.errstate(all="ignore")
    def _evaluate_window(self, observed_from_ms: int, end_ms: int) -> Evaluation:
        monitor, groups = self.monitor, self.window.groups
        values, record_counts = self.window.measure_groups(end_ms)
        self._evict_idle_groups(end_ms)
        if monitor.settings.measure == "age":  # NaN is an expected group that has never had a record
            values = np.where(np.isnan(values), (end_ms - observed_from_ms) / 1000, values)
        values[~groups.compute_active_mask()] = np.nan

        # A new group covers only part of the window, so its volume cannot count as low yet.
        complete_since_ms = groups.first_seen_ms + monitor.window_ms * monitor.measure.is_volume_dependent
        complete_since_ms[self._expected_group_ids] = -np.inf
        if monitor.measure.is_volume_dependent and (null_group := groups.ids_by_name.get(NULL_GROUP)) is not None:
            complete_since_ms[null_group] = np.inf  # it has no minimum volume: records without a group are not expected
            if not record_counts[null_group]:
                values[null_group] = np.nan
        complete_values = np.where(complete_since_ms <= end_ms, values, np.nan)
        bounds = build_fixed_bounds(monitor, ~np.isnan(complete_values))
        complete_values[np.isinf(complete_values)] = np.nan
        if self._history:
            low, high = self._history.record_and_compute_bounds(end_ms, complete_values, complete_since_ms)
            bounds.append(("change", low, high))
        is_learning = self.is_learning
        if self.baseline:
            low, high = self.baseline.observe_values(end_ms, complete_values)
            bounds.append(("anomaly", low, high))
            if record_counts.any():
                is_learning = bool(np.isnan(high[~np.isnan(complete_values)]).all())
        if (overflow_group := groups.ids_by_name.get(OVERFLOW_GROUP)) is not None and record_counts[overflow_group]:
            values[overflow_group] = np.inf
        return Evaluation(end_ms, values, record_counts, bounds, is_learning)

    def _evict_idle_groups(self, end_ms: int) -> None:
        monitor, groups = self.monitor, self.window.groups
        if monitor.group_column is None:
            return
        idle_mask = (groups.last_seen_ms < end_ms - self._group_retention_ms) & groups.compute_active_mask()
        if (overflow_group := groups.ids_by_name.get(OVERFLOW_GROUP)) is not None:
            idle_mask[overflow_group] = groups.last_seen_ms[overflow_group] < end_ms - 2 * monitor.window_ms
        idle_mask[self._expected_group_ids] = False
        if len(group_ids := np.flatnonzero(idle_mask)):
            self.window.evict_groups(group_ids)
            if self.baseline:
                self.baseline.evict_groups(group_ids)

    def dump_checkpoint(self) -> dict[str, bytes]:
        """Excludes the tracker and the baseline, which are checkpointed at other intervals."""
        return self.window.dump_checkpoint() | (self._history.dump_checkpoint() if self._history else {})

    def load_checkpoint(self, entries: Mapping[str, bytes]) -> None:
        self.window.load_checkpoint(entries)
        self._expected_group_ids = self.window.groups.assign_ids(self.monitor.expected_groups)
        if self._history:
            self._history.load_checkpoint(entries)
