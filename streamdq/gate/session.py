"""A gate's consumer and producer. Any error closes the session, and the next one starts from the committed offsets."""

import logging
import time
from contextlib import suppress
from dataclasses import replace

from streamdq.core.batch import Batch
from streamdq.core.errors import Unavailable
from streamdq.gate.backlog_slots import BacklogSlots
from streamdq.gate.claim_stage import ClaimStage
from streamdq.gate.clients import GateClients
from streamdq.gate.deferral import Deferral
from streamdq.gate.gate import Gate
from streamdq.gate.offsets import Subscription
from streamdq.gate.pipeline import Pipeline
from streamdq.gate.progress import WatermarkTracker
from streamdq.gate.reference_stage import ReferenceStage
from streamdq.infra import metrics
from streamdq.infra.kafka.fetch import FetchResult
from streamdq.infra.kafka.group_consumer import Assignment, GroupConsumer

log = logging.getLogger(__name__)
_MIN_BATCH_INTERVAL_SECONDS = 0.01  # applies only without a backlog
_POLL_TIMEOUT_SECONDS = 0.5
_LAGGING_POLL_TIMEOUT_SECONDS = 0.1  # for records that are known to exist, while a transaction is open
_SLOT_TIMEOUT_SECONDS = 1.5  # between the polls of a gate that waits for a slot
_EMPTY_FETCH = FetchResult(Batch([]), {}, is_full=False)


class GateSession:
    def __init__(self, gate: Gate, slots: BacklogSlots) -> None:
        """Gates share one interpreter, so a gate with a backlog holds one of the `slots` during each transaction."""
        self.gate, self._slots = gate, slots
        self.pipeline: Pipeline | None = None  # of the latest assignment
        self._was_paused = self._has_backlog = self._is_lagging = False
        self._next_read_time = time.monotonic()
        settings = gate.settings
        if gate.claim_manager:
            gate.claim_manager.reset_backend()
        subscription = Subscription(
            gate.name, settings.group, settings.start, settings.is_observe_only, gate.claim_manager
        )
        self._clients = GateClients(
            gate, gate.cluster, settings.source, subscription, self._commit_on_revoke, self._skip_shadow_backlog
        )
        self.consumer, self._offset_manager = self._clients.consumer, self._clients.offset_manager
        log.info("%s is reading %s, %s", gate.name, settings.source, settings.delivery)

    @property
    def commit_count(self) -> int:
        return self.pipeline.transaction.commit_count if self.pipeline else 0

    @property
    def has_backlog(self) -> bool:
        return self._has_backlog and not self._was_paused

    def read(self) -> FetchResult | None:
        """Fetch a batch, which may be empty. Return None if there is nothing to process: no assignment, or a pause."""
        if self.pipeline:
            self.pipeline.transaction.raise_if_failed()
        has_pending_work = self.pipeline is not None and self.pipeline.has_pending_work
        if self._offset_manager.needs_restart:
            if has_pending_work:  # commit first, because Kafka may no longer have these records
                return _EMPTY_FETCH
            if self.pipeline:
                self.pipeline.transaction.commit_batches()  # waits for a background commit
            raise self._offset_manager.prepare_restart(self.consumer.assignment)
        if self._refresh_pause_state():
            self._release_slot()
            self.consumer.poll_paused(0 if has_pending_work else _POLL_TIMEOUT_SECONDS)
            return _EMPTY_FETCH if has_pending_work else None
        if self._has_backlog and not self._slots.acquire(self, 0 if has_pending_work else _SLOT_TIMEOUT_SECONDS):
            if has_pending_work:  # commit first, because the open transaction would time out during the wait
                return _EMPTY_FETCH
            self.consumer.poll_paused(0)  # a client with a full prefetch queue would wake up every 5 ms
            return None
        if (delay_seconds := self._next_read_time - time.monotonic()) > 0:
            time.sleep(delay_seconds)
        timeout_seconds = _POLL_TIMEOUT_SECONDS
        if self.pipeline and self.consumer.assignment:
            idle_timeout_seconds = min(timeout_seconds, self.pipeline.watermark_tracker.get_seconds_until_poll())
            timeout_seconds = _MIN_BATCH_INTERVAL_SECONDS if has_pending_work else idle_timeout_seconds
            if self._is_lagging:
                timeout_seconds = _LAGGING_POLL_TIMEOUT_SECONDS if has_pending_work else _POLL_TIMEOUT_SECONDS
        sampler = self.gate.engine.compute_sample_mask if self.gate.engine.skips_unsampled else None
        result = self.consumer.read(timeout_seconds, sampler=sampler)
        fetched = result[1] if result else _EMPTY_FETCH
        # With many gates, the small prefetch often ends before the batch limit. Such a backlog needs a slot too.
        self._is_lagging = self.gate.cluster.scale_factor < 1 and self.consumer.is_lagging(fetched)
        if self._is_lagging:
            fetched = replace(fetched, is_full=True)
        self._has_backlog = fetched.is_full
        self.gate.state.fetched_count += fetched.record_count
        self._next_read_time = time.monotonic() + _MIN_BATCH_INTERVAL_SECONDS * (not fetched.is_full)
        if (assignment := self.consumer.assignment) is None:
            self._release_slot()
            return None
        if self.pipeline is None or self.pipeline.assignment is not assignment:
            self.pipeline = self._create_pipeline(assignment)
        return fetched

    def process_work(self, fetched: FetchResult) -> None:
        """Run the pipeline and commit. Under a backlog, several batches share one transaction."""
        pipeline = self.pipeline
        assert pipeline
        for part in fetched.iter_parts(self.gate.engine.compute_row_ranges(fetched.batch)):
            pipeline.process_batch(part)
            if not part.is_full:
                self._release_slot()
                pipeline.transaction.commit_batches()
            elif pipeline.transaction.is_commit_due:
                must_wait = self._slots.has_waiters
                self._release_slot()
                if must_wait:  # the batch in flight would otherwise need a second transaction
                    pipeline.process_batch(_EMPTY_FETCH)
                pipeline.transaction.start_commit()

    def on_stall(self) -> None:
        """While a batch is blocked: free the slot, commit the earlier batches, and poll to stay in the group."""
        self._release_slot()
        self._refresh_pause_state()  # only for its log line and metric
        if self.pipeline:
            self.pipeline.transaction.commit_batches()
        self.consumer.poll_paused(0)

    def finish_pending_work(self) -> None:
        if self.pipeline:
            self.process_work(_EMPTY_FETCH)
            self._clients.writer.flush()  # without transactions, the last checkpoint follows the commit

    def run_maintenance(self) -> None:
        """Called periodically, on another thread."""
        if self.gate.shadow_summary:
            self.gate.shadow_summary.log_summary()
        if assignment := self.consumer.assignment:
            self._offset_manager.check_source(assignment, is_paused=self._was_paused)
        self.gate.maintenance.run_tasks(self.consumer.assignment, self.pipeline)

    def close(self) -> None:
        """Abort the open transaction, and leave the consumer group."""
        self._release_slot()
        if self.pipeline:
            self.pipeline.transaction.end_assignment()
        self.pipeline = None
        self._clients.close()
        if self.gate.shadow_summary:
            self.gate.shadow_summary.log_summary(force=True)
        for gauge in (metrics.LAG, metrics.PARTITIONS):
            gauge.labels(self.gate.name).set(0)

    def _create_pipeline(self, assignment: Assignment) -> Pipeline:
        gate, clients, claim_stage, reference_stage = self.gate, self._clients, None, None
        deferral = Deferral(gate.deferred_topic, clients.writer)
        watermark_tracker = WatermarkTracker(
            gate.cluster, gate.settings.source, assignment, gate.progress_interval_seconds
        )
        if manager := gate.claim_manager:
            claim_stage = ClaimStage(manager, gate.engine.rules, deferral, assignment.ended)
        if reference_manager := gate.reference_manager:
            reference_manager.start_indexing(assignment, watermark_tracker.partition_count)
            reference_stage = ReferenceStage(reference_manager, deferral, assignment.ended)
        return Pipeline(
            clients.create_transaction(assignment),
            watermark_tracker,
            engine=gate.engine,
            get_router=clients.create_router_cache().get_router,
            evaluate_batch=gate.evaluate_batch,
            reference_stage=reference_stage,
            claim_stage=claim_stage,
            summaries_topic=clients.summaries_topic,
            state=gate.state,
        )

    def _commit_on_revoke(self, assignment: Assignment) -> None:
        if self.pipeline:
            self.pipeline.transaction.commit_batches(is_final=True)

    def _release_slot(self) -> None:
        self._slots.release(self)

    def _refresh_pause_state(self) -> bool:
        pause = self.gate.controls.pause_action
        if self._was_paused != bool(pause):
            self._was_paused = bool(pause)
            change = f"is paused by {pause.by!r}: {pause.reason!r}" if pause else "has resumed"
            log.warning("%s %s", self.gate.name, change)
        metrics.PAUSED.labels(self.gate.name).set(self._was_paused)
        return self._was_paused

    def _skip_shadow_backlog(self, consumer: GroupConsumer) -> None:
        """A shadow run starts at the end offsets, not at those that an earlier shadow run committed."""
        cluster, settings = self.gate.cluster, self.gate.settings
        if self.gate.topology.shadow_start_ms and not self.gate.state.has_started_reading:
            end_offsets = cluster.get_end_offsets(cluster.get_topic(settings.source))
            with suppress(Unavailable):  # refused if another worker of this run is already reading
                consumer.commit_offsets(end_offsets)
        self.gate.state.has_started_reading = True
