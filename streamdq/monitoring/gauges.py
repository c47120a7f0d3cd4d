"""The metrics of a gate's monitors. Only the leader exports them, so no series is duplicated or stale."""

import math

from prometheus_client import Gauge

from streamdq.config.topology import Topology
from streamdq.core.monitors.check_evaluator import RAN_MONITOR
from streamdq.core.monitors.evaluation import Evaluation
from streamdq.core.monitors.evaluator import MonitorEvaluator
from streamdq.core.monitors.monitor import Monitor
from streamdq.core.monitors.quality import DIMENSIONS
from streamdq.infra import metrics
from streamdq.monitoring.field_tracker import FieldTracker
from streamdq.monitoring.state import MonitorState
from streamdq.sinks.kafka import Kafka

_QUALITY_UPDATE_INTERVAL_MS = 1000


class MonitorGauges:
    def __init__(self, topology: Topology, field_tracker: FieldTracker) -> None:
        self._gate, self._field_tracker = topology.settings.gate, field_tracker
        self._field_names = [path.text for path in topology.rules.columns_by_path]
        # The Prometheus rules do not page if a sink does, to avoid duplicates. A Kafka sink does not page.
        self._paged_by = "prometheus" if all(isinstance(sink, Kafka) for sink in topology.sinks.values()) else "sink"
        if topology.shadow_start_ms:
            self._paged_by = "nobody"
        self._series: set[tuple[Gauge, tuple[str, ...]]] = set()
        self._published_evaluations: dict[str, Evaluation | None] = {}
        self._scored_at_ms = 0

    def publish_metrics(self, state: MonitorState, now_ms: int, pending_alert_counts: dict[str, int]) -> None:
        published = self._published_evaluations
        for signature, evaluator in state.evaluators.items():
            if signature not in published or published[signature] is not evaluator.latest_evaluation:
                published[signature] = evaluator.latest_evaluation
                self._publish_monitor(evaluator)
            labels = evaluator.monitor.name, _classify_monitor(evaluator.monitor), self._paged_by
            self._set_gauge(metrics.MONITOR_FIRING, evaluator.tracker.firing is not None, *labels)
        for monitor, tracker in state.builtin_trackers.items():
            labels = monitor.name, monitor.kind, self._paged_by
            self._set_gauge(metrics.MONITOR_FIRING, tracker.firing is not None, *labels)
        if now_ms - self._scored_at_ms >= _QUALITY_UPDATE_INTERVAL_MS:
            self._scored_at_ms, scores = now_ms, state.quality.compute_scores(now_ms)
            for dimension in DIMENSIONS:
                self._set_gauge(metrics.QUALITY, scores.get(dimension, math.nan), dimension)
            watermark_ms = state.watermark.time_ms
            self._set_gauge(metrics.MONITOR_WATERMARK, math.nan if watermark_ms is None else watermark_ms / 1000)
            for sink, count in pending_alert_counts.items():
                self._set_gauge(metrics.ALERTS_WAITING, count, sink)
            unmatched_names = {unmatched_field.path for unmatched_field in self._field_tracker.list_fields()}
            for field_name in self._field_names:
                self._set_gauge(metrics.FIELD_UNMATCHED, field_name in unmatched_names, field_name)

    def remove_series(self) -> None:
        for gauge, labels in self._series:
            gauge.remove(*labels)
        self._series.clear()

    def _publish_monitor(self, evaluator: MonitorEvaluator) -> None:
        name, evaluation, worst_value = evaluator.monitor.name, evaluator.latest_evaluation, math.nan
        breached_count = len(evaluator.tracker.list_open_incidents())
        group_count = len(evaluator.window.groups.ids_by_name)
        if evaluation:
            breached_count = int(evaluation.breached_mask.sum())
            if (group_id := evaluation.find_worst_group()) is not None:
                worst_value = float(evaluation.values[group_id])
        self._set_gauge(metrics.MONITOR_BREACHED_GROUPS, breached_count, name)
        self._set_gauge(metrics.MONITOR_WORST, worst_value, name)
        self._set_gauge(metrics.MONITOR_SCORE, 1 - breached_count / max(group_count, breached_count, 1), name)
        self._set_gauge(metrics.MONITOR_LEARNING, evaluator.is_learning, name)
        metrics.MONITOR_LATE.labels(self._gate, name).inc(evaluator.window.late_record_count)
        evaluator.window.late_record_count = 0

    def _set_gauge(self, gauge: Gauge, value: float, *labels: str) -> None:
        self._series.add((gauge, (self._gate, *labels)))
        gauge.labels(self._gate, *labels).set(value)


def _classify_monitor(monitor: Monitor) -> str:
    """Returns the label that selects the Prometheus alerting rule for `monitor`."""
    settings = monitor.settings
    if monitor.name == f"{monitor.check}.{RAN_MONITOR}":  # the source could not be read
        return "no_data"
    if monitor.measures_delay:
        return "late_data"
    if settings.measure in ("age", "gap") or (settings.measure == "count" and settings.has_lower_bound):
        return "no_data"
    return "bad_data"
