"""How far the consumer group of a gate, or of its resolver, had read when the audit began."""

from streamdq.infra.kafka.cluster import Cluster, Topic
from streamdq.infra.topics.checkpoints import CheckpointStore, find_unread_ranges, get_checkpoints_topic
from streamdq.infra.topics.gaps import Gap, read_gaps


class GroupProgress:
    def __init__(self, cluster: Cluster, gate: str, group: str, topic: Topic, *, starts_at_earliest: bool) -> None:
        self.gate, self.group, self.topic, self._starts_at_earliest = gate, group, topic, starts_at_earliest
        self.checkpoint_store = CheckpointStore(cluster, get_checkpoints_topic(gate), topic)
        log_start_offsets = cluster.get_start_offsets(topic)  # first: a group can only have advanced past these
        self.committed_offsets = cluster.get_committed_offsets(group, topic)
        if len(self.committed_offsets) < topic.partition_count:  # the group's offsets may have expired
            self.committed_offsets = self.checkpoint_store.read_offsets() | self.committed_offsets
        gaps = [*self._find_unrecorded_gaps(log_start_offsets), *read_gaps(cluster, group)]
        self.gaps = list({gap.id: gap for gap in gaps}.values())

    def _find_unrecorded_gaps(self, log_start_offsets: dict[int, int]) -> list[Gap]:
        """Return the gaps that a stopped gate has yet to record."""
        deleted_ranges = {
            partition: range(offset, log_start_offsets[partition])
            for partition, offset in self.committed_offsets.items()
            if offset < log_start_offsets.get(partition, offset)
        }
        if not deleted_ranges:
            return []
        checkpoints = self.checkpoint_store.create_snapshot()
        processed_ranges = checkpoints.get_processed_ranges(starts_at_earliest=self._starts_at_earliest)
        return [
            Gap.from_range("deleted", self, self.topic, partition, unread_offsets)
            for partition, offsets in deleted_ranges.items()
            for unread_offsets in find_unread_ranges(offsets, processed_ranges.get(partition, ()))
        ]
