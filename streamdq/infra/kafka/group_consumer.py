"""A member of a consumer group."""

import logging
import threading
import time
from collections.abc import Callable, Container, Iterable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, KafkaException, TopicPartition

from streamdq.core.errors import Unavailable
from streamdq.infra.kafka.cluster import Cluster
from streamdq.infra.kafka.fetch import MAX_RECORDS, FetchResult, Sampler
from streamdq.infra.kafka.reader import TopicReader
from streamdq.infra.kafka.writer import Writer

log = logging.getLogger(__name__)
SESSION_TIMEOUT_MS = 6000  # bounds the failover time after a crash
_DEFAULT_CONFIG = {"session.timeout.ms": SESSION_TIMEOUT_MS, "heartbeat.interval.ms": 1000}
# An eager rebalance revokes every partition, so each assignment starts from the committed offsets.
_REQUIRED_CONFIG = {"group.protocol": "classic", "partition.assignment.strategy": "roundrobin"}
_PENDING_OFFSETS_TIMEOUT_SECONDS = 25  # for a dead worker's transaction to time out, and the broker to abort it
_TERMINATION_TIMEOUT_SECONDS = 7  # the client waits up to 6 s for the response to LeaveGroup
_TOPIC_ID_PREFIX = "streamdq.topic_id="  # of the metadata of a committed offset
# Precedes the topic id from the assignment of a partition until its first commit or its revocation. If the next owner
# finds it, a worker was killed before any progress, possibly by a record batch that exhausted its memory.
_ATTEMPT_MARKER = "streamdq.attempt;"
_REBALANCE_ERROR_CODES = (
    KafkaError.REBALANCE_IN_PROGRESS,
    KafkaError.ILLEGAL_GENERATION,
    KafkaError.UNKNOWN_MEMBER_ID,
    KafkaError._ASSIGNMENT_LOST,
)


class CommittedOffset(NamedTuple):
    offset: int
    topic_id: str | None  # None unless the commit's metadata has one

    @classmethod
    def from_position(cls, position: TopicPartition) -> CommittedOffset:
        return cls(position.offset, (position.metadata or "").partition(_TOPIC_ID_PREFIX)[2] or None)


@dataclass
class Assignment:
    """The partitions that a consumer owns between two rebalances.

    Kafka fences by group generation, not by partition. So a batch must be committed with the `group_metadata` of the
    assignment that read it, while `commit_lock` is held and `ended` is not set.
    """

    partitions: list[int]
    group_metadata: Any
    ended: threading.Event = field(default_factory=threading.Event)
    commit_lock: threading.RLock = field(default_factory=threading.RLock)

    def mark_ended(self) -> None:
        """Allow no further commit, and wait for one that is in progress."""
        self.ended.set()
        with self.commit_lock:
            pass


type OffsetResolver = Callable[[Assignment, Mapping[int, CommittedOffset]], Mapping[int, int]]


class GroupConsumer:
    def __init__(
        self,
        cluster: Cluster,
        group_id: str,
        topic: str,
        on_revoke: Callable[[Assignment], None] | None = None,
        topic_id: str | None = None,
    ) -> None:
        """`on_revoke` is called just before an assignment ends, while it can still commit.

        With `topic_id`, each commit carries that id, and an offset that is out of range is not reset: its partition
        stops, and is added to `reset_reasons`. A partition whose last owner was killed before its first commit starts
        with isolated reads.
        """
        self._cluster, self._topic, self._revoke_callback = cluster, topic, on_revoke
        required_config = {**_REQUIRED_CONFIG, "group.id": group_id}
        if topic_id:
            required_config["auto.offset.reset"] = "error"
        self._metadata = _TOPIC_ID_PREFIX + topic_id if topic_id else ""
        self._reader = TopicReader(
            cluster, topic, _DEFAULT_CONFIG, required_config, cluster.scale_factor, self._build_positions
        )
        self._consumer = self._reader.consumer
        self._is_paused = self._is_closing = self._is_terminating = False
        self.assignment: Assignment | None = None
        self.reset_reasons: dict[int, str] = {}  # by partition of the current assignment
        self._epoch_positions: dict[int, TopicPartition] = {}  # the latest position that has a leader epoch
        self._marked_offsets: dict[int, int] = {}  # start offsets with `_ATTEMPT_MARKER`, until a commit is attempted

    def join_group(self, resolve_offsets: OffsetResolver = lambda assignment, committed: {}) -> None:
        """`resolve_offsets` returns an assignment's start offsets, which override the committed ones. It may commit."""
        self._resolve_offsets = resolve_offsets
        self._consumer.subscribe([self._topic], on_assign=self._on_assign, on_revoke=self._on_revoke)

    def poll_paused(self, timeout_seconds: float) -> None:
        """Poll to stay in the group, and fetch nothing until the next `read`. Another thread may be committing."""
        # Lock first, to avoid a deadlock: a commit may need the consumer, which `poll` holds while `_on_revoke` waits.
        with self.assignment.commit_lock if self.assignment else nullcontext():
            result = self.read(timeout_seconds, paused=True)
        if result:
            raise Unavailable("records arrived while their partitions were paused", "kafka")

    def read(
        self, timeout_seconds: float, *, paused: bool = False, sampler: Sampler = None
    ) -> tuple[Assignment, FetchResult] | None:
        with self._cluster.translate_errors():
            if self.assignment and paused != self._is_paused:
                pause_or_resume = self._reader.pause if paused else self._reader.resume
                pause_or_resume(self.assignment.partitions)
            self._is_paused = paused
            fetched = self._reader.read_isolated()
            first_event = None if fetched else self._reader.poll(timeout_seconds)
            assignment = self.assignment  # after `poll`, which runs the rebalance callbacks
            fetched = fetched or self._reader.collect_batch(first_event, sampler)
            if self._metadata and fetched.next_offsets:
                self._track_epochs(self._reader.get_positions(fetched.next_offsets))
        for partition, reason in fetched.reset_reasons.items():
            self.reset_reasons[partition] = reason
            if "No epoch found" in reason:  # the log predates the committed epoch, which must not be committed again
                self._epoch_positions.pop(partition, None)
        if self.assignment is None or not (fetched.next_offsets or fetched.reset_reasons):
            return None
        if self.assignment is not assignment:
            raise Unavailable(
                "a rebalance completed during one read, so its records have no single assignment", "kafka"
            )
        return (self.assignment, fetched) if fetched.next_offsets else None

    def is_lagging(self, fetched: FetchResult) -> bool:
        """Whether more than a batch follows `fetched`, the latest read, even if it has not been prefetched."""
        with self._cluster.translate_errors():
            return self._reader.count_unread_offsets(fetched) > MAX_RECORDS * self._cluster.scale_factor

    def commit_with_writer(
        self,
        writer: Writer,
        assignment: Assignment,
        offsets: dict[int, int],
        before_commit: Callable[[], None] = lambda: None,
    ) -> None:
        """Commit `offsets` with the output of `writer`. `before_commit` runs after the flush, and may raise."""
        if writer.is_transactional and offsets:
            writer.send_offsets(self._prepare_commit(offsets), assignment.group_metadata)
        writer.flush()
        before_commit()
        if writer.is_transactional:
            writer.commit_transaction()
        elif offsets:
            self.commit_offsets(offsets)

    def commit_offsets(self, offsets: dict[int, int]) -> None:
        """Commit synchronously, outside any transaction."""
        with self._cluster.translate_errors():
            self._consumer.commit(offsets=self._prepare_commit(offsets), asynchronous=False)

    def close(self) -> None:
        """Unsubscribe and run the rebalance callbacks first, so that `Consumer.close` normally has none to run.

        After a callback, confluent-kafka holds the GIL until librdkafka acknowledges the new assignment. If the group
        terminates at that moment, librdkafka 2.17 drops the request, and no Python thread ever runs again.
        """
        if self._is_closing:
            return
        self._is_closing = True
        try:
            with suppress(KafkaException):  # after a fatal error
                self._consumer.unsubscribe()
            while self._consumer.poll(0) is not None:
                pass
        finally:
            self._is_terminating = True
            self._reader.close()

    def _track_epochs(self, positions: Iterable[TopicPartition]) -> None:
        self._epoch_positions |= {entry.partition: entry for entry in positions if entry.leader_epoch is not None}

    def _prepare_commit(self, offsets: Mapping[int, int]) -> list[TopicPartition]:
        """Even a commit that raises may take effect, so the start offsets must never be committed after it."""
        for partition in offsets:
            self._marked_offsets.pop(partition, None)
        return self._build_positions(offsets, self._reader.isolated_partitions)

    def _build_positions(self, offsets: Mapping[int, int], marked: Container[int] = ()) -> list[TopicPartition]:
        """Add the metadata and the leader epoch, with which the client detects a truncated log."""
        positions = []
        for partition, offset in offsets.items():
            known = self._epoch_positions.get(partition)
            # An epoch that ended before `offset` would be mistaken for a truncation.
            leader_epoch = known.leader_epoch if known and known.offset >= offset else -1
            metadata = _ATTEMPT_MARKER + self._metadata if partition in marked else self._metadata
            positions.append(TopicPartition(self._topic, partition, offset, metadata, leader_epoch))
        return positions

    def _set_attempt_markers(self, offsets: Mapping[int, int]) -> None:
        """Raise unless the broker responds: only a new generation keeps a delayed request from rewinding the group."""
        self._marked_offsets = {key: offset for key, offset in offsets.items() if self._metadata and offset >= 0}
        if positions := self._build_positions(self._marked_offsets, self._marked_offsets):
            try:
                self._consumer.commit(offsets=positions, asynchronous=False)
            except KafkaException as error:
                if error.args[0].code() not in _REBALANCE_ERROR_CODES:
                    raise

    def _clear_attempt_markers(self) -> None:
        offsets = {
            key: value for key, value in self._marked_offsets.items() if key not in self._reader.isolated_partitions
        }
        self._marked_offsets = {}
        if offsets and not self._is_terminating:
            with suppress(KafkaException):  # then the next owner only starts more slowly
                self._consumer.commit(offsets=self._build_positions(offsets), asynchronous=False)

    def _on_assign(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        if self._is_terminating:  # the rebalance completed after the last poll
            self._wait_for_termination()
            return
        if self._is_closing:
            with suppress(KafkaException):
                consumer.assign([])  # completes the rebalance, which postponed the first `unsubscribe`
                consumer.unsubscribe()
            return
        with self._cluster.translate_errors():  # the client corrupts a `KafkaException` that leaves a callback
            assignment = Assignment([position.partition for position in partitions], consumer.consumer_group_metadata())
            positions = _fetch_committed_positions(consumer, partitions)
            self._epoch_positions = {}
            marked_metadata = _ATTEMPT_MARKER + self._metadata
            self._track_epochs(entry for entry in positions if entry.metadata in (self._metadata, marked_metadata))
            committed = {position.partition: CommittedOffset.from_position(position) for position in positions}
            offsets = dict.fromkeys(assignment.partitions, OFFSET_BEGINNING)
            offsets |= {partition: entry.offset for partition, entry in committed.items()}
            offsets |= self._resolve_offsets(assignment, committed)
            self._set_attempt_markers(offsets)
            if isolated := [entry.partition for entry in positions if entry.metadata == marked_metadata]:
                message = "A worker was killed before it committed partitions %s of %s; reading them in a child process"
                log.warning(message, isolated, self._topic)
            self._reader.assign(offsets, paused=self._is_paused, isolated=isolated)
        self.assignment, self.reset_reasons = assignment, {}

    def _on_revoke(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        if self.assignment:
            if self._revoke_callback:
                self._revoke_callback(self.assignment)
            self.assignment.mark_ended()
            self._clear_attempt_markers()
        self.assignment = None
        self._reader.unassign()
        if self._is_terminating:
            self._wait_for_termination()

    def _wait_for_termination(self) -> None:
        """Block until a callback can return without the deadlock that `close` describes.

        Then the group has terminated and rejects requests or, after the timeout, it is waiting for this callback.
        """
        deadline = time.monotonic() + _TERMINATION_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            try:
                self._consumer.committed([TopicPartition(self._topic, 0)], 0.05)  # releases the GIL, and times out
            except KafkaException as error:
                if error.args[0].code() == KafkaError._DESTROY:
                    return


def _fetch_committed_positions(consumer: Consumer, partitions: list[TopicPartition]) -> list[TopicPartition]:
    """Return the committed offsets, after waiting for any open transaction that may change them.

    librdkafka's own lookup treats a pending offset as missing if another rebalance starts while it waits, and then
    reads the partition again from its beginning.
    """
    positions = consumer.committed(partitions, _PENDING_OFFSETS_TIMEOUT_SECONDS) if partitions else []
    for position in positions:
        if position.error:
            raise KafkaException(position.error)
    return [position for position in positions if position.offset >= 0]
