"""The catalogue of metrics. Every label is bounded by configuration, never by data."""

import threading
from collections.abc import Iterator, Sequence
from typing import override

import numpy as np
import prometheus_client
from numpy.typing import ArrayLike, NDArray
from prometheus_client import REGISTRY, Gauge
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from streamdq.infra.shared_counters import CounterWriter

_counter_writer: CounterWriter | None = None


def share_counters(writer: CounterWriter) -> None:
    """In a child process: also add every later increment of a counter or a histogram to `writer`."""
    global _counter_writer
    _counter_writer = writer


class Counter(prometheus_client.Counter):
    @override
    def inc(self, amount: float = 1, exemplar: dict[str, str] | None = None) -> None:
        super().inc(amount, exemplar)
        if _counter_writer:
            labels = tuple(zip(self._labelnames, self._labelvalues, strict=True))
            _counter_writer.add_amount(self._name, "_total", labels, amount)

    @override
    def _metric_init(self) -> None:
        super()._metric_init()
        self.inc(0)  # creates the shared series


class BatchHistogram(Collector):
    """A histogram by gate that takes a whole batch of observations at once."""

    def __init__(self, name: str, documentation: str, bounds: Sequence[float]) -> None:
        self._name, self._documentation = name, documentation
        self._bounds = np.array([*bounds, np.inf])
        self._bound_labels = list(map(floatToGoString, self._bounds))
        self._series: dict[str, tuple[NDArray[np.int64], float]] = {}
        self._lock = threading.Lock()
        REGISTRY.register(self)

    def observe_batch(self, gate: str, seconds: ArrayLike, weight: int = 1) -> None:
        """Count each value in `seconds` as `weight` observations."""
        counts = np.bincount(np.searchsorted(self._bounds, seconds), minlength=len(self._bounds)) * weight
        sum_seconds = float(np.asarray(seconds).sum()) * weight
        with self._lock:
            previous_counts, total = self._series.get(gate, (0, 0.0))
            self._series[gate] = previous_counts + counts, total + sum_seconds
        if _counter_writer:
            labels, cumulative_counts = (("gate", gate),), counts.cumsum().tolist()
            for bound, count in zip(self._bound_labels, cumulative_counts, strict=True):
                _counter_writer.add_amount(self._name, "_bucket", (*labels, ("le", bound)), count)
            _counter_writer.add_amount(self._name, "_count", labels, cumulative_counts[-1])
            _counter_writer.add_amount(self._name, "_sum", labels, sum_seconds)

    @override
    def collect(self) -> Iterator[HistogramMetricFamily]:
        family = HistogramMetricFamily(self._name, self._documentation, labels=["gate"])
        for gate, (counts, total) in self._series.copy().items():
            buckets = zip(self._bound_labels, counts.cumsum().tolist(), strict=True)
            family.add_metric([gate], list(buckets), total)
        yield family


_LATENCY_BUCKETS = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60]

RECORDS = Counter("streamdq_records", "Committed records: clean, quarantined or skipped.", ["gate", "outcome"])
CHECKS = Counter("streamdq_rule_checks", "Records that a rule checked.", ["gate", "rule"])
FAILURES = Counter("streamdq_rule_failures", "Records that failed a rule, warnings included.", ["gate", "rule"])
EVENT_LATENCY = BatchHistogram(
    "streamdq_event_latency_seconds",
    "From a record's event time, or else its Kafka timestamp, until the gate read it.",
    [*_LATENCY_BUCKETS, 120, 300, 600, 1800, 3600, 21_600, 86_400],
)
GATE_LATENCY = BatchHistogram("streamdq_gate_latency_seconds", "From a record's read to its commit.", _LATENCY_BUCKETS)
LAG = Gauge("streamdq_consumer_lag", "Uncommitted offsets in this worker's partitions of the source.", ["gate"])
SOURCE_RECORDS_LOST = Counter("streamdq_source_records_lost", "Offsets deleted before the gate read them.", ["gate"])
PARTITIONS = Gauge("streamdq_assigned_partitions", "Source partitions assigned to this worker.", ["gate"])
WAITING = Gauge("streamdq_waiting", "1 while the gate waits for a dependency.", ["gate", "dependency"])
RESTARTS = Counter("streamdq_restarts", "Times that the gate aborted and resumed from its committed offsets.", ["gate"])
REBUILDS = Counter("streamdq_claim_rebuilds", "Times that this worker rebuilt the claims in Redis.", ["gate"])
DEFERRED = Counter("streamdq_deferred_records", "Records whose verdict was left to the resolver.", ["gate"])
DEFERRED_LAG = Gauge("streamdq_deferred_lag", "Offsets of the deferred topic that are not resolved yet.", ["gate"])
VALIDATIONS = Counter("streamdq_validations", "Records in validation requests.", ["gate", "verdict"])
RULES = Gauge("streamdq_rules_info", "1 for the active rules.", ["gate", "fingerprint"])
RULES_INVALID = Gauge("streamdq_rules_invalid", "1 while the rule files are invalid and older rules run.", ["gate"])
RESTART_NEEDED = Gauge("streamdq_restart_needed", "1 while a topology or sink file differs from what runs.", ["gate"])

SOURCE_RETENTION = Gauge(
    "streamdq_source_retention_used_ratio", "Share of retention that the oldest unread record has reached.", ["gate"]
)

_MONITOR_LABELS = ["gate", "monitor"]
MONITOR_BREACHED_GROUPS = Gauge("streamdq_monitor_broken_groups", "Groups currently out of bounds.", _MONITOR_LABELS)
MONITOR_WORST = Gauge("streamdq_monitor_worst", "The value furthest out of bounds, or nearest to one.", _MONITOR_LABELS)
MONITOR_SCORE = Gauge("streamdq_monitor_score", "1 - breached groups / all groups.", _MONITOR_LABELS)
MONITOR_LEARNING = Gauge("streamdq_monitor_learning", "1 while an anomaly monitor has no baseline.", _MONITOR_LABELS)
MONITOR_FIRING = Gauge(
    "streamdq_monitor_firing", "1 from a monitor's alert until its recovery.", [*_MONITOR_LABELS, "kind", "paged_by"]
)
MONITOR_LATE = Counter("streamdq_monitor_late_records", "Records that came too late for any window.", _MONITOR_LABELS)
MONITOR_WATERMARK = Gauge("streamdq_monitor_clock_seconds", "The monitors' watermark, as a Unix time.", ["gate"])
QUALITY = Gauge("streamdq_quality_score", "Ratio of records with no failure, over 5 minutes.", ["gate", "dimension"])
FIELD_UNMATCHED = Gauge("streamdq_field_unmatched", "1 while no record has a value for a field.", ["gate", "field"])
DELIVERIES = Counter("streamdq_alert_deliveries", "Attempts to deliver an alert.", ["gate", "sink", "result"])
ALERTS_WAITING = Gauge("streamdq_alerts_waiting", "Alerts that a sink has yet to accept.", ["gate", "sink"])
PAUSED = Gauge("streamdq_paused", "1 while an operator or a monitor has paused the gate.", ["gate"])
QUARANTINE_OPEN = Gauge("streamdq_quarantine_open", "Quarantined records neither released nor discarded.", ["gate"])
QUARANTINE_EXPIRY = Gauge("streamdq_quarantine_expiry_seconds", "Retention left for the oldest open record.", ["gate"])

_CHECK_LABELS = ["gate", "check"]
SCHEDULED_RUNS = Counter("streamdq_scheduled_runs", "Runs of a scheduled check.", [*_CHECK_LABELS, "result"])
SCHEDULED_FINISHED = Gauge("streamdq_scheduled_finished_seconds", "When the latest run ended.", _CHECK_LABELS)
SCHEDULED_RECORDS = Gauge("streamdq_scheduled_records", "Records in the latest run.", _CHECK_LABELS)
SCHEDULED_FAILURES = Gauge("streamdq_scheduled_rule_failures", "Failures in the latest run.", [*_CHECK_LABELS, "rule"])
LINEAGE_EVENTS = Counter("streamdq_lineage_events", "Attempts to deliver a lineage event.", ["lineage_job", "result"])

PER_PROCESS_GAUGES = (LAG, PARTITIONS, WAITING, PAUSED, DEFERRED_LAG, RULES)
OUTCOMES = ("clean", "quarantined", "skipped")
DEPENDENCIES = ("kafka", "redis", "registry", "plugin")
