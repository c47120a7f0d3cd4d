"""Ranges of source offsets that a gate could not read. A gap is committed atomically with the corrected offset."""

from datetime import UTC, datetime
from typing import Literal, Protocol

import msgspec

from streamdq.core.units import DAY_MS
from streamdq.infra.kafka.cluster import Cluster, Topic
from streamdq.infra.topics.internal_topic import JsonTopic

type GapKind = Literal["deleted", "truncated", "recreated"]


class _GateSettings(Protocol):
    @property
    def gate(self) -> str: ...
    @property
    def group(self) -> str: ...


class Gap(msgspec.Struct, kw_only=True):
    """`deleted`: Kafka deleted the range before the gate read it. `truncated`: the log lost its end, after a commit.

    `recreated`: the topic was deleted. The range is empty, at the gate's last offset, because the log's end is unknown.
    """

    version: int = 1
    kind: GapKind
    gate: str
    group: str  # distinguishes an observer from an enforcing gate with the same name
    topic: str
    topic_id: str
    partition: int
    start_offset: int
    end_offset: int  # exclusive
    detected_at: datetime

    @classmethod
    def from_range(cls, kind: GapKind, settings: _GateSettings, source: Topic, partition: int, offsets: range) -> Gap:
        return cls(
            kind=kind,
            gate=settings.gate,
            group=settings.group,
            topic=source.name,
            topic_id=source.id,
            partition=partition,
            start_offset=offsets.start,
            end_offset=offsets.stop,
            detected_at=datetime.now(UTC),
        )

    @property
    def id(self) -> str:
        """Identical if a retry records the gap again, even if the gap has grown."""
        committed_offset = self.start_offset if self.kind == "deleted" else self.end_offset
        return f"{self.group}/{self.topic_id}/{self.partition}/{self.kind}/{committed_offset}"

    @property
    def offset_count(self) -> int:
        """An upper bound on the record count, because transaction markers and compacted records also have offsets."""
        return self.end_offset - self.start_offset

    def format_description(self) -> str:
        if self.kind == "recreated":
            partition = f"{self.topic} partition {self.partition}"
            return f"{partition} was deleted and recreated; any records from offset {self.start_offset} were not read"
        offsets = f"offsets {self.start_offset} to {self.end_offset - 1} of {self.topic} partition {self.partition}"
        if self.kind == "deleted":
            return f"Kafka deleted {offsets} before the gate read them"
        return f"{offsets} were committed but are not in the log; the gate resumed at offset {self.start_offset}"


# Separate from the checkpoints, which every commit writes, so that this topic is cheap to read in full.
GAPS = JsonTopic(
    "streamdq.gaps", is_compacted=True, retention_ms=365 * DAY_MS, value_type=Gap, get_key=lambda gap: gap.id
)


def read_gaps(cluster: Cluster, group: str) -> list[Gap]:
    """Return the gaps of the gate whose consumer group is `group`, oldest first."""
    return list({gap.id: gap for gap in GAPS.read_all(cluster) if gap.group == group}.values())
