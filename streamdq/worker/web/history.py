"""A gate's recent activity as evenly spaced points, ready to chart."""

import math
from collections import defaultdict
from datetime import datetime

import msgspec

from streamdq.core.units import SECOND_MS, to_datetime, to_epoch_ms
from streamdq.infra.topics.activity import ActivityCounts, Measurement, estimate_quantile
from streamdq.infra.topics.deployment import Deployment
from streamdq.infra.topics.status import Status

_REPORTING_DELAY_MS = SECOND_MS  # the usual maximum between reading a batch and reporting it


class Point(msgspec.Struct):
    """Rates in records per second, and latencies in seconds, over the step that starts at `at`."""

    timestamp: datetime = msgspec.field(name="at")
    clean: float
    quarantined: float
    skipped: float
    delay_p50: float | None  # from event time until the gate read the record
    delay_p95: float | None
    in_gate_p50: float | None  # from then until the gate wrote it
    in_gate_p95: float | None


class History(msgspec.Struct):
    start: datetime
    end: datetime
    step_seconds: float
    points: list[Point]  # from the first traffic until the gate's latest report
    evaluated_count: int = msgspec.field(name="judged")
    deferred_count: int = msgspec.field(name="deferred")  # each is also evaluated, once it is resolved
    failures: dict[str, int]  # by rule, in descending order, warnings included
    monitors: dict[str, list[Measurement]]


def build_history(deployment: Deployment, status: Status, now_ms: int, period_ms: int, max_points: int) -> History:
    start_ms = now_ms - period_ms
    gate_count = len(deployment.cluster_state.get_statuses())
    activities = list(deployment.activity.iter_since(status.gate, start_ms, gate_count))
    min_step_ms = max((activity.step_ms for activity in activities), default=SECOND_MS)
    step_ms = min_step_ms * math.ceil(period_ms / min_step_ms / max_points)
    counts_by_step, total_counts = defaultdict[int, ActivityCounts](ActivityCounts), ActivityCounts()
    series_by_monitor = defaultdict[str, dict[int, Measurement]](dict)
    for activity in activities:
        for timestamp_ms, counts in activity.counts.items():
            if (step_start_ms := timestamp_ms // step_ms * step_ms) >= start_ms:
                counts_by_step[step_start_ms].merge_counts(counts)
        for monitor, measurements in activity.measurements.items():
            for measurement in measurements:
                series = series_by_monitor[monitor]
                step_start_ms = to_epoch_ms(measurement.timestamp) // step_ms * step_ms
                retained = series.get(step_start_ms, measurement)
                if step_start_ms >= start_ms and measurement.broken_groups >= retained.broken_groups:
                    series[step_start_ms] = measurement  # downsampling must not hide a breach
    for counts in counts_by_step.values():
        total_counts.merge_counts(counts)
    complete_until_ms = (to_epoch_ms(status.reported_at) - _REPORTING_DELAY_MS) // step_ms * step_ms
    step_starts_ms = range(min(counts_by_step, default=now_ms), complete_until_ms, step_ms)
    return History(
        start=to_datetime(start_ms),
        end=to_datetime(now_ms),
        step_seconds=step_ms / 1000,
        points=[_build_point(time_ms, counts_by_step[time_ms], step_ms / 1000) for time_ms in step_starts_ms],
        evaluated_count=total_counts.clean_count + total_counts.quarantined_count,
        deferred_count=total_counts.deferred_count,
        failures=dict(sorted(total_counts.failed_counts.items(), key=lambda item: -item[1])),
        monitors={name: [series[step] for step in sorted(series)] for name, series in series_by_monitor.items()},
    )


def _build_point(timestamp_ms: int, counts: ActivityCounts, step_seconds: float) -> Point:
    clean, quarantined, skipped = (round(count / step_seconds, 3) for count in counts.outcome_counts.values())
    histograms = counts.event_latency, counts.gate_latency
    latencies = (estimate_quantile(histogram, fraction) for histogram in histograms for fraction in (0.5, 0.95))
    return Point(to_datetime(timestamp_ms), clean, quarantined, skipped, *latencies)
