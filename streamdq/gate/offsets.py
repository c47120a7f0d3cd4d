"""Decides where a gate reads its source, and commits its offsets. No offset is reset without a record of it."""

import logging
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Literal, NamedTuple

from streamdq.core.errors import Unavailable
from streamdq.core.units import to_epoch_ms
from streamdq.infra import metrics
from streamdq.infra.claims.manager import ClaimManager
from streamdq.infra.kafka.cluster import Cluster, Topic
from streamdq.infra.kafka.group_consumer import Assignment, CommittedOffset, GroupConsumer
from streamdq.infra.kafka.writer import Writer
from streamdq.infra.threads import BACKGROUND_EXECUTOR
from streamdq.infra.topics.checkpoints import (
    CheckpointSnapshot,
    CheckpointStore,
    find_unread_ranges,
    get_checkpoints_topic,
)
from streamdq.infra.topics.gaps import GAPS, Gap

log = logging.getLogger(__name__)
# librdkafka finds the truncation point by leader epoch, and reports it only in the text of its error.
_TRUNCATION_PATTERN = re.compile(r"log truncation detected .* broker end offset is (\d+)")


class Subscription(NamedTuple):
    """How a gate's group reads one topic."""

    gate: str
    group: str
    start: Literal["earliest", "latest"] | datetime = "earliest"
    is_observe_only: bool = False
    claim_manager: ClaimManager | None = None  # set if the topic's positions own claims


class OffsetManager:
    """The source offsets of one session. Offsets are corrected only at assignment, so a problem ends the session."""

    def __init__(
        self, settings: Subscription, cluster: Cluster, source: Topic, consumer: GroupConsumer, writer: Writer
    ) -> None:
        self._settings, self._cluster, self._source = settings, cluster, source
        self._consumer, self._writer = consumer, writer
        self._store = CheckpointStore(cluster, get_checkpoints_topic(settings.gate, settings.is_observe_only), source)
        for topic in (self._store.topic, GAPS):
            topic.ensure_exists(cluster)
        writer.prefetch_metadata([self._store.topic.name, GAPS.name])
        self._restart_cause: str | None = None

    @property
    def needs_restart(self) -> bool:
        return bool(self._restart_cause or self._consumer.reset_reasons)

    def commit_offsets(
        self, assignment: Assignment, offsets: dict[int, int], before_commit: Callable[[], None] = lambda: None
    ) -> None:
        """Commit `offsets`, their checkpoints and the writer's output. `before_commit` runs after the flush."""
        # Every record has been fetched by now, so an unchanged id proves that none is from a recreated topic.
        verification = BACKGROUND_EXECUTOR.submit(self._verify_source) if offsets else None

        def confirm_commit() -> None:
            if verification:
                verification.result()
            before_commit()

        writer, checkpoints = self._writer, self._store.build_batch(offsets)
        if writer.is_transactional:
            writer.write(checkpoints)
        self._consumer.commit_with_writer(writer, assignment, offsets, confirm_commit)
        if not writer.is_transactional:  # last, so that a checkpoint is never ahead of the output
            writer.write(checkpoints)

    def resolve_offsets(self, assignment: Assignment, committed: Mapping[int, CommittedOffset]) -> dict[int, int]:
        """Return the start offsets of `assignment`, after committing those that the checkpoints may lack."""
        self._writer.abort_transaction()  # output that the previous assignment discarded must not be committed here
        source = self._source = self._verify_source()
        offsets = {partition: entry.offset for partition, entry in committed.items() if entry.topic_id == source.id}
        initial_offsets: dict[int, int] = {}
        gaps: list[Gap] = []
        snapshot = self._store.create_snapshot()
        if unverified_partitions := [partition for partition in assignment.partitions if partition not in offsets]:
            restored_offsets, initial_offsets, gaps = self._restore_offsets(unverified_partitions, committed, snapshot)
            offsets |= restored_offsets
        gaps += self._clamp_offsets(offsets, snapshot)
        changed_offsets = {key: offset for key, offset in offsets.items() if committed.get(key) != (offset, source.id)}
        if reset_offsets := {key: offsets[key] for key, entry in committed.items() if entry.topic_id is None}:
            self._verify_claims(reset_offsets, snapshot)
            self._writer.write(self._store.build_reset_batch(reset_offsets, self._get_processed_ranges(snapshot)))
        self._writer.write(self._store.build_batch(initial_offsets, is_initial=True))
        self._commit_gaps(assignment, changed_offsets, gaps, snapshot)
        return offsets

    def check_source(self, assignment: Assignment, *, is_paused: bool) -> None:
        """Set `needs_restart` for a change that a consumer may not notice. Called periodically, on another thread."""
        with suppress(Unavailable):  # `Maintenance` reports the outage
            source = self._cluster.get_topic(self._source.name)
            if source.id != self._source.id:
                self._restart_cause = f"the topic {source.name} was recreated"
            elif is_paused:  # a running gate may already have fetched the records that were deleted
                start_offsets = self._cluster.get_start_offsets(source)
                committed_offsets = self._cluster.get_committed_offsets(self._settings.group, source)
                for partition in committed_offsets.keys() & assignment.partitions:
                    if committed_offsets[partition] < start_offsets[partition]:
                        self._restart_cause = f"unread records of {source.name} were deleted"

    def prepare_restart(self, assignment: Assignment | None) -> Unavailable:
        """Return the error that ends the session. Call it once every batch is committed.

        Commit any truncation point first: unlike a log start, the next assignment cannot query it.
        """
        cause, settings, source = self._restart_cause, self._settings, self._source
        if assignment and (reasons := self._consumer.reset_reasons):
            committed_offsets = self._cluster.get_committed_offsets(settings.group, source)
            offsets = {partition: committed_offsets[partition] for partition in reasons.keys() & committed_offsets}
            gaps = []
            for partition, offset in offsets.items():
                if (match := _TRUNCATION_PATTERN.search(reasons[partition])) and int(match[1]) < offset:
                    offsets[partition] = int(match[1])
                    gaps.append(Gap.from_range("truncated", settings, source, partition, range(int(match[1]), offset)))
            self._commit_gaps(assignment, offsets, gaps, self._store.create_snapshot())
        cause = cause or f"the gate's offset is no longer in the log of {source.name}"
        return Unavailable(f"{cause}; restarting the session", "kafka")

    def _verify_claims(self, foreign_offsets: dict[int, int], snapshot: CheckpointSnapshot) -> None:
        """Call it before committing offsets that an operator or release 0.1.0 had committed."""
        if claim_manager := self._settings.claim_manager:
            checkpoint_offsets = snapshot.get_offsets()
            if any(offset < checkpoint_offsets.get(partition, 0) for partition, offset in foreign_offsets.items()):
                claim_manager.invalidate_claims()  # or each clean record would pass again, as the owner of its id
            else:
                claim_manager.restore_foreign_claims()

    def _verify_source(self) -> Topic:
        if (source := self._cluster.get_topic(self._source.name)).id != self._source.id:
            raise Unavailable(f"the topic {source.name} was recreated; restarting the session", "kafka")
        return source

    def _restore_offsets(
        self, partitions: list[int], committed: Mapping[int, CommittedOffset], snapshot: CheckpointSnapshot
    ) -> tuple[dict[int, int], dict[int, int], list[Gap]]:
        """Return the offsets of `partitions`, the initial offsets of a source without checkpoints, and any gaps."""
        gate, source = self._settings.gate, self._source
        # In this order, another worker's first commit is never mistaken for progress without a checkpoint.
        group_offsets = self._cluster.get_committed_offsets(self._settings.group, source)
        checkpoints = snapshot.get_checkpoints()
        initial_offsets = {} if checkpoints else self._find_initial_offsets(group_offsets)
        offsets, gaps = {}, []
        for partition in partitions:
            entry = committed.get(partition) or checkpoints.get(partition)
            if entry is None:
                offsets[partition] = initial_offsets.get(partition, 0)  # 0 for a partition that was added later
            elif entry.topic_id in (None, source.id):  # None if an operator or release 0.1.0 committed the offset
                offsets[partition] = entry.offset
                if partition not in committed and not checkpoints[partition].is_initial:
                    message = "%s has no committed offset for %s partition %d; resuming from its checkpoint, offset %d"
                    log.warning(message, gate, source.name, partition, entry.offset)
            else:
                offsets[partition], unread_offsets = 0, range(entry.offset, entry.offset)
                gaps.append(Gap.from_range("recreated", self._settings, source, partition, unread_offsets))
        return offsets, initial_offsets, gaps

    def _find_initial_offsets(self, group_offsets: dict[int, int]) -> dict[int, int]:
        start = self._settings.start
        if group_offsets or start == "earliest":
            return self._cluster.get_start_offsets(self._source) | group_offsets
        if start == "latest":
            return self._cluster.get_end_offsets(self._source)
        if start > datetime.now(UTC):
            raise Unavailable(f"`start` is {start.isoformat()}, which {self._source.name} has yet to reach", "kafka")
        return self._cluster.get_offsets_for_timestamp(self._source, to_epoch_ms(start))

    def _clamp_offsets(self, offsets: dict[int, int], snapshot: CheckpointSnapshot) -> list[Gap]:
        """Move each of `offsets` into its partition's log, in place, and return the resulting gaps."""
        # An offline partition must not stop the others. Its fetch fails later if its offset is out of range.
        log_ranges = self._cluster.get_available_ranges(self._source)
        invalid_offsets = {
            partition: offset
            for partition, offset in offsets.items()
            if partition in log_ranges and not log_ranges[partition].start <= offset <= log_ranges[partition].stop
        }
        settings, source, gaps = self._settings, self._source, []
        for partition, offset in invalid_offsets.items():
            log_range, checkpoint_offset = log_ranges[partition], snapshot.get_offsets().get(partition, offset)
            if offset > log_range.stop:
                # If only the group's offset is wrong, the checkpoint is lower than the log end, and skips nothing.
                resume_offset = min(checkpoint_offset, log_range.stop)
                gaps.append(Gap.from_range("truncated", settings, source, partition, range(resume_offset, offset)))
                offset = resume_offset
            # After an operator's rewind, some of the deleted records have already been read.
            processed_ranges = self._get_processed_ranges(snapshot).get(partition, ())
            for unread in find_unread_ranges(range(offset, log_range.start), processed_ranges):
                gaps.append(Gap.from_range("deleted", settings, source, partition, unread))
            offsets[partition] = max(offset, log_range.start)
        return gaps

    def _get_processed_ranges(self, snapshot: CheckpointSnapshot) -> dict[int, list[tuple[int, int]]]:
        return snapshot.get_processed_ranges(starts_at_earliest=self._settings.start == "earliest")

    def _commit_gaps(
        self, assignment: Assignment, offsets: dict[int, int], gaps: list[Gap], snapshot: CheckpointSnapshot
    ) -> None:
        if truncation_offsets := {gap.partition: gap.start_offset for gap in gaps if gap.kind == "truncated"}:
            self._forget_truncated_offsets(truncation_offsets, snapshot)
        self._writer.write(GAPS.encode(gaps))
        self.commit_offsets(assignment, offsets)
        for gap in gaps:
            log.error("%s: %s", gap.gate, gap.format_description())
            if gap.kind == "deleted":
                metrics.SOURCE_RECORDS_LOST.labels(gap.gate).inc(gap.offset_count)

    def _forget_truncated_offsets(self, truncation_offsets: dict[int, int], snapshot: CheckpointSnapshot) -> None:
        """New records will take these offsets, so the offsets must neither own claims nor count as read."""
        if self._settings.claim_manager:
            self._settings.claim_manager.invalidate_claims()
        processed_ranges = self._get_processed_ranges(snapshot)
        retained_ranges = {
            partition: [(start, min(stop, end)) for start, stop in processed_ranges.get(partition, ()) if start < end]
            for partition, end in truncation_offsets.items()
        }
        self._writer.write(self._store.build_reset_batch(truncation_offsets, retained_ranges))
