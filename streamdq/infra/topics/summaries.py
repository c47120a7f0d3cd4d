"""Batch summaries for the gate's monitor agent, written in the same transaction as the records that they describe.

Each monitor's summary is one record, keyed by the monitor's signature. A `BatchReport` follows them.
"""

from collections.abc import Iterator

import msgspec

from streamdq.core.batch import Batch
from streamdq.core.monitors.watermark import PartitionProgress
from streamdq.infra.topics.activity import ActivityCounts
from streamdq.infra.topics.internal_topic import InternalTopic, add_version_prefix, strip_version_prefix

_REPORT_KEY = "report"


class FieldReport(msgspec.Struct):
    """The fields for which no decoded record of a batch has a value, as indexes into `RuleSet.columns_by_path`."""

    fingerprint: str  # of the rule set
    record_count: int = msgspec.field(name="records")
    unmatched_indices: list[int] = msgspec.field(name="unmatched")
    suggestions: dict[int, str] = {}  # only in the batches that were sampled
    # With variants, replaces `record_count` for each unmatched field: only the records of its cases count.
    record_counts: list[int] | msgspec.UnsetType = msgspec.field(name="counts", default=msgspec.UNSET)


class BatchReport(msgspec.Struct):
    timestamp_ms: int = msgspec.field(name="at")
    partition_count: int = msgspec.field(name="partitions")  # of the source
    progress: dict[int, PartitionProgress]
    monitors: list[str]  # the signatures of the monitors that this worker runs
    failure_counts: dict[str, int] = msgspec.field(name="flaws")
    counts: ActivityCounts | None = None  # None without records
    fields: FieldReport | None = None  # None without decoded records


def to_records(topic: InternalTopic, summaries: dict[str, bytes], report: BatchReport) -> Batch:
    values = {**summaries, _REPORT_KEY: msgspec.msgpack.encode(report)}
    return topic.build_batch({key: add_version_prefix(value) for key, value in values.items()})


def from_records(batch: Batch) -> Iterator[BatchReport | tuple[str, bytes]]:
    for key, value in zip(batch.keys or (), batch.values, strict=True):
        if key and value:
            name, data = key.decode(), strip_version_prefix(value)
            yield msgspec.msgpack.decode(data, type=BatchReport) if name == _REPORT_KEY else (name, data)
