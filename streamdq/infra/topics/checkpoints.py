"""A copy of a consumer group's offsets, written with each commit. Unlike those offsets, it never expires."""

from collections.abc import Iterable, Mapping
from functools import cached_property

import msgspec

from streamdq.core.batch import Batch
from streamdq.core.units import HOUR_MS
from streamdq.infra.kafka.cluster import Cluster, Topic
from streamdq.infra.kafka.group_consumer import Assignment, CommittedOffset
from streamdq.infra.topics.internal_topic import JsonTopic


class OffsetCheckpoint(msgspec.Struct, kw_only=True):
    version: int = 1
    topic: str
    topic_id: str
    partition: int
    offset: int  # of the next record to read
    # Where a new gate starts. It has its own key, so any worker can write it without overwriting the owner's progress.
    is_initial: bool = False
    # Set if an operator reset the group to `offset`: the [start, stop) ranges read before. This also has its own key.
    processed_ranges: list[tuple[int, int]] | msgspec.UnsetType = msgspec.UNSET

    @property
    def is_reset(self) -> bool:
        return self.processed_ranges is not msgspec.UNSET


def _format_key(checkpoint: OffsetCheckpoint) -> str:
    suffix = ":initial" * checkpoint.is_initial + ":reset" * checkpoint.is_reset
    return f"{checkpoint.topic}:{checkpoint.partition}{suffix}"


def find_unread_ranges(offsets: range, processed_ranges: Iterable[tuple[int, int]]) -> list[range]:
    """Return the parts of `offsets` that are in none of `processed_ranges`."""
    unread_ranges, next_offset = [], offsets.start
    for start, stop in [*sorted(processed_ranges), (offsets.stop, offsets.stop)]:
        unread_ranges.append(range(next_offset, min(start, offsets.stop)))
        next_offset = max(next_offset, stop)
    return list(filter(None, unread_ranges))


# For validation request topics, which gates may share.
REQUEST_CHECKPOINTS = JsonTopic(
    "streamdq.request-checkpoints", is_compacted=True, value_type=OffsetCheckpoint, get_key=_format_key
)


def get_checkpoints_topic(gate: str, is_observer: bool = False) -> JsonTopic[OffsetCheckpoint]:
    """Return the topic for the checkpoints of a gate's source and summaries."""
    name = f"streamdq.{'observer-' * is_observer}checkpoints.{gate}"
    # Every commit adds a transaction marker, and a reader must fetch them all.
    return JsonTopic(
        name, is_compacted=True, marker_retention_ms=HOUR_MS, value_type=OffsetCheckpoint, get_key=_format_key
    )


class CheckpointSnapshot:
    """The checkpoints of `consumed_topic` at first use, which reads all of `topic`. Prefer the group's offsets."""

    def __init__(self, cluster: Cluster, topic: JsonTopic[OffsetCheckpoint], consumed_topic: Topic) -> None:
        self._cluster, self._topic, self._consumed_topic = cluster, topic, consumed_topic

    def get_checkpoints(self) -> dict[int, OffsetCheckpoint]:
        """Return the latest checkpoint by partition."""
        name, entries = self._consumed_topic.name, self._entries
        return {entry.partition: entry for entry in entries if entry.topic == name and not entry.is_reset}

    def get_processed_ranges(self, *, starts_at_earliest: bool) -> dict[int, list[tuple[int, int]]]:
        """Return the [start, stop) ranges that have been read, by partition. A reset of the offsets begins a new one.

        With `starts_at_earliest`, the first range includes what Kafka had deleted before the initial offset.
        """
        start_offsets: dict[int, int] = {}
        earlier_ranges: dict[int, list[tuple[int, int]]] = {}
        processed_ranges = {}
        for entry in self._entries:
            partition = entry.partition
            if entry.topic_id != self._consumed_topic.id:
                continue
            if entry.processed_ranges is not msgspec.UNSET:
                start_offsets[partition], earlier_ranges[partition] = entry.offset, entry.processed_ranges
                continue
            if entry.is_initial and not starts_at_earliest:
                start_offsets[partition] = entry.offset
            ranges = {*earlier_ranges.get(partition, ()), (start_offsets.get(partition, 0), entry.offset)}
            processed_ranges[partition] = sorted((start, stop) for start, stop in ranges if start < stop)
        return processed_ranges

    def has_earlier_source(self) -> bool:
        """Return whether the gate began on another topic, or on one of this name that has since been recreated."""
        source_entries = (entry for entry in self._entries if not entry.topic.startswith("streamdq."))
        return any(entry.topic_id != self._consumed_topic.id for entry in source_entries)

    def get_offsets(self) -> dict[int, int]:
        """Return the offset at which each checkpoint resumes, which is 0 if the topic has been recreated since."""
        topic_id, checkpoints = self._consumed_topic.id, self.get_checkpoints()
        return {key: entry.offset if entry.topic_id == topic_id else 0 for key, entry in checkpoints.items()}

    @cached_property
    def _entries(self) -> list[OffsetCheckpoint]:
        """The latest value of each key: the initial offsets, then the resets, then the checkpoints."""
        latest_values: dict[bytes | None, bytes | None] = {}
        for batch in self._topic.read(self._cluster):
            latest_values.update(zip(batch.keys or (), batch.values, strict=True))
        entries = self._topic.decode(latest_values.values())
        return sorted(entries, key=lambda entry: (not entry.is_initial, not entry.is_reset))


class CheckpointStore:
    """The checkpoints of `consumed_topic`, which are stored in `topic`."""

    def __init__(self, cluster: Cluster, topic: JsonTopic[OffsetCheckpoint], consumed_topic: Topic) -> None:
        self._cluster, self.topic, self._consumed_topic = cluster, topic, consumed_topic

    def build_batch(self, offsets: Mapping[int, int], *, is_initial: bool = False) -> Batch:
        name, topic_id = self._consumed_topic.name, self._consumed_topic.id
        return self.topic.encode(
            OffsetCheckpoint(topic=name, topic_id=topic_id, partition=partition, offset=offset, is_initial=is_initial)
            for partition, offset in offsets.items()
        )

    def build_reset_batch(
        self, offsets: Mapping[int, int], processed_ranges: Mapping[int, list[tuple[int, int]]]
    ) -> Batch:
        """Record that reading resumes at `offsets`, since the next checkpoints overwrite how far it had come."""
        name, topic_id = self._consumed_topic.name, self._consumed_topic.id
        return self.topic.encode(
            OffsetCheckpoint(topic=name, topic_id=topic_id, partition=key, offset=offset, processed_ranges=ranges)
            for key, offset in offsets.items()
            if (ranges := processed_ranges.get(key)) is not None
        )

    def create_snapshot(self) -> CheckpointSnapshot:
        return CheckpointSnapshot(self._cluster, self.topic, self._consumed_topic)

    def read_offsets(self) -> dict[int, int]:
        return self.create_snapshot().get_offsets()

    def restore_missing_offsets(
        self, assignment: Assignment, committed: Mapping[int, CommittedOffset]
    ) -> dict[int, int]:
        """An `OffsetResolver` that resumes a partition from its checkpoint if the group's offset has expired."""
        missing_partitions = set(assignment.partitions) - committed.keys()
        offsets = self.read_offsets() if missing_partitions else {}
        return {partition: offsets[partition] for partition in missing_partitions & offsets.keys()}
