"""The metrics of one batch. They are published after the commit, so that a retried batch is counted once."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Iterable

import numpy as np

from streamdq.core.claims import NO_TIMESTAMP
from streamdq.core.rule_counts import RuleCounts
from streamdq.core.table import Column
from streamdq.core.verdicts import Verdicts
from streamdq.infra import metrics
from streamdq.infra.topics.activity import ActivityCounts, build_duration_histogram

log = logging.getLogger(__name__)
_SUMMARY_INTERVAL_SECONDS = 10
_MAX_SUMMARY_RULES = 10


def initialize_metric_series(gate: str, rule_names: Iterable[str]) -> None:
    """Create each series at 0, because Prometheus' `increase()` ignores the first sample of a series."""
    for outcome in metrics.OUTCOMES:
        metrics.RECORDS.labels(gate, outcome)
    for rule in rule_names:
        metrics.CHECKS.labels(gate, rule)
        metrics.FAILURES.labels(gate, rule)
    for histogram in (metrics.EVENT_LATENCY, metrics.GATE_LATENCY):
        histogram.observe_batch(gate, [])
    for gate_metric in (metrics.LAG, metrics.PARTITIONS, metrics.PAUSED, metrics.RESTARTS, metrics.REBUILDS):
        gate_metric.labels(gate)
    for gate_metric in (metrics.SOURCE_RECORDS_LOST, metrics.DEFERRED, metrics.DEFERRED_LAG):
        gate_metric.labels(gate)


class BatchMetrics:
    def __init__(
        self, verdicts: Verdicts, event_time: Column | None, record_count: int, read_at: float, deferred_count: int = 0
    ) -> None:
        """`record_count` includes the deferred records, which `verdicts` must exclude."""
        self.rule_counts = RuleCounts.from_verdicts(verdicts, record_count)
        self.rule_counts.skipped_count -= deferred_count
        self.rule_counts.deferred_count = deferred_count
        self._record_count, self._read_at = record_count - deferred_count, read_at
        timestamps = verdicts.batch.timestamp_array
        if event_time:
            event_timestamps = verdicts.table.get_epoch_ms(event_time)
            timestamps = np.where(event_timestamps == NO_TIMESTAMP, timestamps, event_timestamps)
        is_measured = verdicts.evaluated & (timestamps > 0)
        delays = read_at - timestamps[is_measured] / 1000
        self._event_latencies_seconds = np.maximum(delays, 0)

    def to_activity_counts(self) -> ActivityCounts:
        """Return the counts that the monitor leader sums over all workers."""
        counts = self.rule_counts
        gate_latency = build_duration_histogram([time.time() - self._read_at], weight=self._record_count)
        return ActivityCounts(
            counts.clean_count,
            counts.quarantined_count,
            counts.skipped_count,
            counts.failed_counts,
            deferred_count=counts.deferred_count,
            event_latency=build_duration_histogram(self._event_latencies_seconds),
            gate_latency=gate_latency,
        )

    def publish_metrics(self, gate: str) -> None:
        for outcome, count in self.rule_counts.outcome_counts.items():
            metrics.RECORDS.labels(gate, outcome).inc(count)
        metrics.DEFERRED.labels(gate).inc(self.rule_counts.deferred_count)
        for rule, checked_count, failed_count in self.rule_counts.iter_rules():
            metrics.CHECKS.labels(gate, rule).inc(checked_count)
            if failed_count:
                metrics.FAILURES.labels(gate, rule).inc(failed_count)
        metrics.EVENT_LATENCY.observe_batch(gate, self._event_latencies_seconds)
        metrics.GATE_LATENCY.observe_batch(gate, [max(time.time() - self._read_at, 0)], weight=self._record_count)


class ShadowLogSummary:
    """Logs what a shadow gate's rules would reject. It logs only counts, because values may be sensitive."""

    def __init__(self, gate: str) -> None:
        self._gate = gate
        self._counts = RuleCounts()
        self._next_log_time = 0.0
        self._lock = threading.Lock()

    def add_counts(self, counts: RuleCounts) -> None:
        with self._lock:
            self._counts.merge_counts(counts)

    def log_summary(self, *, force: bool = False) -> None:
        with self._lock:
            counts = self._counts
            evaluated_count = counts.quarantined_count + counts.clean_count
            if evaluated_count and (force or time.monotonic() >= self._next_log_time):
                top_failures = Counter(counts.failed_counts).most_common(_MAX_SUMMARY_RULES)
                failures = ", ".join(f"{rule} {count}" for rule, count in top_failures) or "none"
                message = "%s would reject %d of %d records; failures: %s"
                log.info(message, self._gate, counts.quarantined_count, evaluated_count, failures)
                self._counts, self._next_log_time = RuleCounts(), time.monotonic() + _SUMMARY_INTERVAL_SECONDS
