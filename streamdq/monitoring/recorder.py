"""Collects a gate's activity between two commits of its monitor leader."""

import math
from collections.abc import Iterable

from streamdq.core.monitors.evaluator import MonitorEvaluator
from streamdq.core.monitors.monitor import Monitor
from streamdq.core.units import SECOND_MS, to_datetime
from streamdq.infra.topics.activity import (
    ACTIVITY_RETENTION_MS,
    MIN_PUBLISH_INTERVAL_MS,
    Activity,
    ActivityCounts,
    Measurement,
)
from streamdq.infra.topics.summaries import BatchReport

_DEFAULT_STEP_MS = 5 * SECOND_MS


class ActivityRecorder:
    def __init__(self, monitors: Iterable[Monitor]) -> None:
        """Uses a shorter step, and so finer charts, if any monitor has a short evaluation interval."""
        has_short_interval = any(monitor.interval_ms < _DEFAULT_STEP_MS for monitor in monitors)
        self._step_ms = SECOND_MS if has_short_interval else _DEFAULT_STEP_MS
        self.pending_activity = Activity(step_ms=self._step_ms)

    def record_counts(self, report: BatchReport) -> None:
        if report.counts:
            step_start_ms = report.timestamp_ms // self._step_ms * self._step_ms
            self.pending_activity.counts.setdefault(step_start_ms, ActivityCounts()).merge_counts(report.counts)

    def record_measurement(self, evaluator: MonitorEvaluator, now_ms: int) -> None:
        is_recent = evaluator.latest_evaluation and evaluator.latest_evaluation.end_ms > now_ms - ACTIVITY_RETENTION_MS
        if is_recent and (measurement := build_measurement(evaluator)):
            self.pending_activity.measurements.setdefault(evaluator.monitor.name, []).append(measurement)

    def is_due(self, seconds_since_commit: float) -> bool:
        """Without traffic, pending measurements wait for the next checkpoint."""
        interval_ms = max(self._step_ms, MIN_PUBLISH_INTERVAL_MS)
        return bool(self.pending_activity.counts) and seconds_since_commit * 1000 >= interval_ms

    def on_commit(self) -> None:
        self.pending_activity = Activity(step_ms=self._step_ms)


def build_measurement(evaluator: MonitorEvaluator) -> Measurement | None:
    if (evaluation := evaluator.latest_evaluation) is None:
        return None
    breached_group_count = int(evaluation.breached_mask.sum())
    if (group_id := evaluation.find_worst_group()) is None:
        return Measurement(to_datetime(evaluation.end_ms), broken_groups=breached_group_count)
    value, low, high = (
        float(values[group_id]) if math.isfinite(values[group_id]) else None
        for values in (evaluation.values, evaluation.lower_bounds, evaluation.upper_bounds)
    )
    group_name = evaluator.window.groups.names[group_id] or None
    return Measurement(to_datetime(evaluation.end_ms), value, low, high, group_name, breached_group_count)
