"""Checks a source's recent records: their rate, whether they decode, and how their timestamps are set."""

from collections.abc import Iterator
from dataclasses import dataclass

from streamdq.cli.doctor.findings import Finding, format_alter_topic_command, format_bytes
from streamdq.core.batch import Batch
from streamdq.core.claims import NO_TIMESTAMP
from streamdq.core.engine import Engine
from streamdq.core.quarantine import estimate_record_bytes
from streamdq.core.rules.timeliness import MaxDelay, MaxFuture
from streamdq.core.ruleset import DECODE_RULE
from streamdq.core.table import Column, Table
from streamdq.core.units import HOUR_MS, MINUTE_MS, format_duration
from streamdq.infra.clock import get_now_ms
from streamdq.infra.kafka.cluster import Cluster, Topic
from streamdq.infra.kafka.scan import scan_topic
from streamdq.infra.kafka.topic_config import TopicConfig

_SAMPLE_RECORD_COUNT = 1000
_MAX_SAMPLE_BYTES = 32_000_000
_MIN_SAMPLE_COUNT = 10
_MAJORITY_RATIO = 0.9


@dataclass(frozen=True)
class TrafficSample:
    batches: list[Batch]  # the newest records
    records_per_second: float
    window_ms: int  # the period over which the rate was measured

    @property
    def record_count(self) -> int:
        return sum(map(len, self.batches))

    @property
    def mean_record_bytes(self) -> float:
        total_bytes = 0
        for batch in self.batches:
            sizes = map(estimate_record_bytes, batch.keys or (), batch.values, batch.headers or (), strict=True)
            total_bytes += sum(sizes)
        return total_bytes / max(self.record_count, 1)

    @property
    def bytes_per_second(self) -> float:
        return self.records_per_second * self.mean_record_bytes


def sample_traffic(cluster: Cluster, source: Topic) -> TrafficSample:
    """Read the newest records, and measure the mean rate over the last hour or the part of it that `source` has."""
    now_ms = get_now_ms()
    log_starts = cluster.get_start_offsets(source)
    ends = cluster.get_end_offsets(source)
    window_starts = cluster.get_offsets_for_timestamp(source, now_ms - HOUR_MS)
    recent_ranges = {partition: range(window_starts[partition], end) for partition, end in ends.items()}
    window_ms = HOUR_MS
    if window_starts == log_starts:
        first_offsets = {partition: offsets[:1] for partition, offsets in recent_ranges.items()}
        oldest_batches = _read_batches(cluster, source, first_offsets)
        timestamps_ms = [timestamp_ms for batch in oldest_batches for timestamp_ms in batch.timestamps or ()]
        window_ms = max(now_ms - min(timestamps_ms, default=now_ms - HOUR_MS), MINUTE_MS)
    # At least two per partition, since the last offset may be a transaction marker.
    count = max(_SAMPLE_RECORD_COUNT // source.partition_count, 2)
    sample_ranges = {partition: range(log_starts[partition], end)[-count:] for partition, end in ends.items()}
    records_per_second = 1000 * sum(map(len, recent_ranges.values())) / window_ms
    return TrafficSample(_read_batches(cluster, source, sample_ranges), records_per_second, window_ms)


def check_traffic(engine: Engine, source: Topic, config: TopicConfig, sample: TrafficSample) -> Iterator[Finding]:
    if not sample.batches:
        yield Finding("skipped", "traffic", f"{source.name} is empty. Run the doctor again once it has records.")
        return
    rate, record_bytes = sample.records_per_second, sample.mean_record_bytes
    message = f"{rate:,.{0 if rate >= 10 else 2}f} records a second over the last {format_duration(sample.window_ms)}"
    message += f", of about {format_bytes(record_bytes)} each."
    yield Finding("ok", "traffic", message, measurements={"records_per_second": rate, "record_bytes": record_bytes})

    decoded_batches = [engine.decode_batch(batch) for batch in sample.batches]
    outcomes = [verdicts.outcomes[DECODE_RULE] for verdicts in decoded_batches]
    failed_count = sum(int(outcome.failed.sum()) for outcome in outcomes)
    if 2 * failed_count > sample.record_count:
        first_failure = next(outcome for outcome in outcomes if outcome.failed.any())
        [reason] = first_failure.explain([int(first_failure.failed.argmax())])
        message = f"{failed_count:,} of {sample.record_count:,} recent records cannot be decoded: {reason}."
        yield Finding("warning", "traffic", message, "Check 'format' in the topology file.")
    for column in _find_event_time_columns(engine):
        yield _check_timestamps(column, [verdicts.table for verdicts in decoded_batches], source.name, config)


def _find_event_time_columns(engine: Engine) -> list[Column]:
    """Return the columns that rules or monitors compare with the Kafka timestamp."""
    keywords = [keyword for rule in engine.rules.rules for keyword in rule.keywords]
    rule_columns = [keyword.column for keyword in keywords if isinstance(keyword, MaxDelay | MaxFuture)]
    columns = [engine.rules.event_time, *rule_columns]
    return list({column.path: column for column in columns if column and not column.path.is_envelope}.values())


def _check_timestamps(column: Column, tables: list[Table], source_topic: str, config: TopicConfig) -> Finding:
    if config.uses_log_append_time:
        return Finding("ok", "timestamps", f"The broker sets the timestamps, so the delay of {column.path} is real.")
    delays_ms: list[int] = []
    for table in tables:
        event_times_ms = table.get_epoch_ms(column)
        kafka_timestamps_ms = table.batch.timestamp_array
        if (rows := table.get_row_indices([column])) is not None:
            kafka_timestamps_ms = kafka_timestamps_ms[rows]
        delays_ms += (kafka_timestamps_ms - event_times_ms)[event_times_ms != NO_TIMESTAMP].tolist()
    if len(delays_ms) < _MIN_SAMPLE_COUNT:
        return Finding("skipped", "timestamps", f"Too few recent records have {column.path} to compare timestamps.")
    if (equal_count := delays_ms.count(0)) < _MAJORITY_RATIO * len(delays_ms):
        return Finding("ok", "timestamps", f"Kafka timestamps differ from {column.path}, so delays can be measured.")
    message = (
        f"In {equal_count:,} of {len(delays_ms):,} recent records the Kafka timestamp equals {column.path}. "
        "If producers copy it, no record ever looks late or early."
    )
    command = format_alter_topic_command(source_topic, "message.timestamp.type=LogAppendTime")
    return Finding("warning", "timestamps", message, f"Have producers leave the timestamp unset, or: {command}")


def _read_batches(cluster: Cluster, source: Topic, offset_ranges: dict[int, range]) -> list[Batch]:
    batches, total_bytes = [], 0
    for batch in filter(len, scan_topic(cluster, source.name, offset_ranges)):
        batches.append(batch)
        total_bytes += sum(map(len, filter(None, batch.values)))
        if total_bytes > _MAX_SAMPLE_BYTES:
            break
    return batches
