"""A gate's state for the demo, read from the worker's /metrics and the quarantine topic."""

import time
from collections import deque
from dataclasses import dataclass, field
from typing import Self

import orjson
from prometheus_client.parser import text_string_to_metric_families

from streamdq.core.verdicts import Violation
from streamdq.infra.kafka.cluster import Cluster, to_topic_offsets
from streamdq.infra.kafka.fetch import create_consumer, fetch_batch

_RATE_WINDOW_SECONDS = 5
_MAX_TAIL_RECORDS = 100


@dataclass(frozen=True)
class MetricsSnapshot:
    """One scrape of the worker's metrics. Counts are totals since the worker started."""

    monotonic_time: float = field(default_factory=time.monotonic)
    clean_count: int = 0
    quarantined_count: int = 0
    deferred_count: int = 0  # including those that have since been evaluated
    checked_counts: dict[str, int] = field(default_factory=dict)  # by rule
    failed_counts: dict[str, int] = field(default_factory=dict)
    total_latency_seconds: float = 0  # summed over records
    lag: int = 0
    unavailable_dependencies: list[str] = field(default_factory=list)

    @classmethod
    def from_text(cls, metrics_text: str, gate_name: str) -> Self:
        gate_metrics_text = "\n".join(line for line in metrics_text.splitlines() if f'gate="{gate_name}"' in line)
        samples = [sample for family in text_string_to_metric_families(gate_metrics_text) for sample in family.samples]

        def get_values_by_label(label: str, name: str) -> dict[str, int]:
            return {sample.labels[label]: int(sample.value) for sample in samples if sample.name == name}

        def sum_samples(name: str) -> float:
            return sum(sample.value for sample in samples if sample.name == name)

        counts_by_outcome = get_values_by_label("outcome", "streamdq_records_total")
        waiting_by_dependency = get_values_by_label("dependency", "streamdq_waiting")
        return cls(
            clean_count=counts_by_outcome["clean"],
            quarantined_count=counts_by_outcome["quarantined"],
            deferred_count=int(sum_samples("streamdq_deferred_records_total")),
            checked_counts=get_values_by_label("rule", "streamdq_rule_checks_total"),
            failed_counts=get_values_by_label("rule", "streamdq_rule_failures_total"),
            total_latency_seconds=sum_samples("streamdq_gate_latency_seconds_sum"),
            lag=int(sum_samples("streamdq_consumer_lag")),
            unavailable_dependencies=[name for name, is_waiting in waiting_by_dependency.items() if is_waiting],
        )

    @property
    def evaluated_count(self) -> int:
        return self.clean_count + self.quarantined_count

    def get_failing_rules(self) -> list[str]:
        """Return the rules that have failed, by descending failure count."""
        return sorted(filter(self.failed_counts.get, self.failed_counts), key=lambda rule: -self.failed_counts[rule])


@dataclass(frozen=True)
class Rates:
    """Means over the last `_RATE_WINDOW_SECONDS`."""

    evaluated_per_second: float
    clean_per_second: float
    quarantined_per_second: float
    latency_ms: float  # from read to commit


class MetricsHistory:
    def __init__(self) -> None:
        self._snapshots = deque([MetricsSnapshot()])
        self._start_time = self.latest.monotonic_time

    def add_snapshot(self, snapshot: MetricsSnapshot) -> None:
        self._snapshots.append(snapshot)
        while snapshot.monotonic_time - self._snapshots[1].monotonic_time > _RATE_WINDOW_SECONDS:
            self._snapshots.popleft()

    @property
    def latest(self) -> MetricsSnapshot:
        return self._snapshots[-1]

    @property
    def elapsed_seconds(self) -> float:
        return self.latest.monotonic_time - self._start_time

    def compute_rates(self) -> Rates:
        oldest, newest = self._snapshots[0], self.latest
        interval_seconds = newest.monotonic_time - oldest.monotonic_time or 1
        evaluated_count = newest.evaluated_count - oldest.evaluated_count
        return Rates(
            evaluated_count / interval_seconds,
            (newest.clean_count - oldest.clean_count) / interval_seconds,
            (newest.quarantined_count - oldest.quarantined_count) / interval_seconds,
            1000 * (newest.total_latency_seconds - oldest.total_latency_seconds) / (evaluated_count or 1),
        )


@dataclass(frozen=True)
class QuarantineEntry:
    timestamp_ms: int  # when the record was quarantined
    origin: str
    violations: list[Violation]


class QuarantineTail:
    """The latest records of a quarantine topic, newest first. It keeps no values, which may hold sensitive fields."""

    def __init__(self, cluster: Cluster, topic: str) -> None:
        self.latest_records: list[QuarantineEntry] = []
        self._cluster, self._topic = cluster, topic
        start_offsets = cluster.get_start_offsets(cluster.get_topic(topic))
        self._consumer = create_consumer(cluster, {}, {"group.id": "streamdq.reader"})
        self._consumer.assign(to_topic_offsets(topic, start_offsets))

    def read(self) -> None:
        with self._cluster.translate_errors():
            batch = fetch_batch(self._consumer, self._topic, 0).batch
        for timestamp_ms, headers in zip(batch.timestamps or (), batch.headers or (), strict=True):
            header_values = {name: value or b"" for name, value in headers or ()}
            violations = orjson.loads(header_values["streamdq.violations"])
            origin = header_values["streamdq.origin"].decode()
            self.latest_records.append(QuarantineEntry(timestamp_ms, origin, violations))
        self.latest_records = sorted(self.latest_records, key=lambda record: -record.timestamp_ms)[:_MAX_TAIL_RECORDS]

    def close(self) -> None:
        self._consumer.close()
