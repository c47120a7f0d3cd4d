"""Follows the gaps topic for the monitor leader."""

import queue

import msgspec

from streamdq.config.topology import TopologySettings
from streamdq.infra.kafka.cluster import Cluster
from streamdq.infra.kafka.scan import scan_topic
from streamdq.infra.topics.deferred import DeferredTopic
from streamdq.infra.topics.gaps import GAPS, Gap


class GapCursor(msgspec.Struct):
    """A position in the gaps topic."""

    topic_id: str = ""
    next_offset: int = 0


class GapReader:
    """One thread calls `fetch_gaps`, and the leader's thread calls `pop_gaps`."""

    def __init__(self, cluster: Cluster, settings: TopologySettings, reported: GapCursor) -> None:
        """`reported` is part of the checkpoint, and `pop_gaps` advances it."""
        self._cluster, self._groups = cluster, {settings.group}
        if not settings.is_observe_only:  # a deferred record that is deleted while pending is lost too
            self._groups.add(DeferredTopic(cluster, settings.gate).group)
        self._reported, self._fetched = reported, msgspec.structs.replace(reported)
        self._updates = queue.SimpleQueue[tuple[GapCursor, list[Gap]]]()

    def fetch_gaps(self) -> None:
        if (topic := self._cluster.find_topic(GAPS.name)) is None:
            return
        start_offset = self._fetched.next_offset if topic.id == self._fetched.topic_id else 0
        if offsets := range(start_offset, self._cluster.get_end_offsets(topic)[0]):
            batches = scan_topic(self._cluster, topic.name, {0: offsets})
            gaps = {gap.id: gap for batch in batches for gap in GAPS.decode(batch.values) if gap.group in self._groups}
            self._fetched = GapCursor(topic.id, offsets.stop)
            self._updates.put((self._fetched, list(gaps.values())))

    def pop_gaps(self) -> list[Gap]:
        """Returns gaps that no leader has reported. The caller must report them in its next commit."""
        if self._updates.empty():
            return []
        cursor, gaps = self._updates.get()
        self._reported.topic_id, self._reported.next_offset = cursor.topic_id, cursor.next_offset
        return gaps
