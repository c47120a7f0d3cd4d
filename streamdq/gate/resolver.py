"""Gives deferred records their verdicts, and routes each to the clean or quarantine topic exactly once.

It shares the interpreter with the gate. So it works in small batches, commits each, and sleeps between them.
"""

import time
from concurrent.futures import Future
from copy import copy
from dataclasses import dataclass
from functools import partial

import numpy as np

from streamdq.core.batch import Batch, Mask
from streamdq.core.engine import Engine
from streamdq.core.monitors.quality import count_failures_by_dimension
from streamdq.core.monitors.summary import Summarizer
from streamdq.core.quarantine import QuarantinedBatch
from streamdq.core.verdicts import Verdicts
from streamdq.gate.batch_metrics import BatchMetrics
from streamdq.gate.clients import GateClients
from streamdq.gate.deferred_claims import DeferredClaims
from streamdq.gate.deferred_lookups import DeferredLookups
from streamdq.gate.deferred_queue import LOOKUP_INTERVAL_SECONDS, DeferredQueue
from streamdq.gate.deferred_scan import SCALE_FACTOR
from streamdq.gate.gate import Gate
from streamdq.gate.offsets import Subscription
from streamdq.gate.router_cache import RouterCache
from streamdq.gate.transaction import Transaction
from streamdq.infra.claims.entries import assign_deferred_owners
from streamdq.infra.claims.store import ClaimResult
from streamdq.infra.clock import get_now_ms
from streamdq.infra.dependency_status import OperationCancelled
from streamdq.infra.kafka.fetch import MAX_RECORDS, FetchResult
from streamdq.infra.kafka.group_consumer import Assignment
from streamdq.infra.topics.summaries import BatchReport, to_records

_DUTY_CYCLE = 1 / 3  # by wall time, so that the resolver slows down when the machine or the broker is busy
_MAX_SLEEP_SECONDS = 1
_POLL_TIMEOUT_SECONDS = 0.5


@dataclass
class _AssignmentState:
    transaction: Transaction
    router_cache: RouterCache
    queue: DeferredQueue
    lookups: DeferredLookups
    claims: DeferredClaims | None  # None without uniqueness rules


class ResolverSession:
    """Every worker has one while records are deferred. The assignee of the topic's only partition does the work."""

    def __init__(self, gate: Gate) -> None:
        self._gate, self._deferred_topic = gate, gate.deferred_topic
        self._engine = Engine(gate.topology.rules, gate.open_format())  # a format may keep state during a batch
        cluster = copy(gate.cluster)
        cluster.scale_factor *= SCALE_FACTOR
        subscription = Subscription(gate.name, self._deferred_topic.group)
        self._clients = GateClients(gate, cluster, self._deferred_topic.name, subscription)
        self.consumer = self._clients.consumer
        self._state: _AssignmentState | None = None
        self._step_start_time = 0.0

    @property
    def commit_count(self) -> int:
        return self._state.transaction.commit_count if self._state else 0

    def read(self) -> FetchResult | None:
        """Return an empty result if only queued records need processing."""
        if self._clients.offset_manager.needs_restart:
            raise self._clients.offset_manager.prepare_restart(self.consumer.assignment)
        if self._gate.controls.pause_action:
            self.consumer.poll_paused(_POLL_TIMEOUT_SECONDS)
            return None
        state, result = self._state, None
        queue = state.queue if state and not state.transaction.assignment.ended.is_set() else None
        if queue and queue.is_full:
            self.consumer.poll_paused(0 if queue.is_searching else LOOKUP_INTERVAL_SECONDS)
        else:
            result = self.consumer.read(LOOKUP_INTERVAL_SECONDS if queue else _POLL_TIMEOUT_SECONDS)
        if not result:
            return FetchResult(Batch([]), {}, is_full=False) if queue else None
        assignment, fetched = result
        if state is None or state.transaction.assignment is not assignment:
            self._state = self._create_state(assignment)
        return fetched

    def process_work(self, fetched: FetchResult) -> None:
        state = self._state
        assert state
        assignment = state.transaction.assignment
        if assignment.ended.is_set():
            return
        self._step_start_time = time.monotonic()
        retry = partial(self._gate.state.retry_operation, "resolve records", assignment=assignment)
        try:
            retry(partial(state.queue.add_records, fetched))
            taken: FetchResult | None = retry(state.queue.pop_records)
            for part in taken.iter_parts(self._compute_row_ranges(taken.batch)) if taken else ():
                committed_offset = None
                for deferred in self._deferred_topic.unpack_records(part.batch):
                    self._resolve_records(state, deferred)
                    committed_offset = int(deferred.offsets[-1]) + 1
                if part.next_offsets[0] != committed_offset:  # transaction markers follow the records
                    state.transaction.write([], part.next_offsets, {}, None, None)
                    state.transaction.commit_batches()
                self._throttle(assignment)
            self._throttle(assignment)
        except OperationCancelled:
            state.transaction.end_assignment()

    def on_stall(self) -> None:
        self.consumer.poll_paused(0)

    def finish_pending_work(self) -> None:
        self._clients.writer.flush()  # without transactions, the last checkpoint follows the commit

    def close(self) -> None:
        if self._state:
            self._state.transaction.end_assignment()
        self._clients.close()

    def _create_state(self, assignment: Assignment) -> _AssignmentState:
        gate, sleep, throttle = self._gate, partial(self._sleep, assignment), partial(self._throttle, assignment)
        router_cache = self._clients.create_router_cache()
        lookups = DeferredLookups(gate, self._engine, router_cache.get_router, throttle)
        return _AssignmentState(
            self._clients.create_transaction(assignment),
            router_cache,
            DeferredQueue(self._deferred_topic, lookups.extract_lookups, lookups.find_statuses),
            lookups,
            DeferredClaims(gate, gate.claim_manager, sleep, throttle) if gate.claim_manager else None,
        )

    def _compute_row_ranges(self, batch: Batch) -> list[range]:
        """The queue may return many fetches at once."""
        size = int(MAX_RECORDS * SCALE_FACTOR)
        row_ranges = self._engine.compute_row_ranges(batch)
        return [rows[start : start + size] for rows in row_ranges for start in range(0, len(rows) or 1, size)]

    def _resolve_records(self, state: _AssignmentState, deferred: QuarantinedBatch) -> None:
        """Apply every rule again, since they may have changed, and write the records and their counts."""
        gate, rules, read_at = self._gate, self._engine.rules, time.time()
        retry = partial(gate.state.retry_operation, "resolve records", assignment=state.transaction.assignment)
        router = retry(state.router_cache.get_router)
        assert router
        verdicts: Verdicts = retry(partial(gate.evaluate_batch, deferred.batch, router, self._engine))
        waiting_mask: Mask = retry(partial(state.lookups.check_references, verdicts, deferred))
        claim_future: Future[ClaimResult] | None = None
        if state.claims:
            ids = assign_deferred_owners(self._engine.extract_ids(verdicts), deferred.offsets)
            ids = ids.unclaim(waiting_mask[ids.rows])
            result: ClaimResult = retry(partial(state.claims.claim_ids, ids, deferred))
            waiting_mask |= ids.to_row_mask(result.late_mask)
            self._engine.record_duplicates(verdicts, ids, result.duplicates, result.unverified_mask)
            claim_future = Future[ClaimResult]()
            claim_future.set_result(result)
            state.transaction.track_claim_future(claim_future)
        outputs, metrics = list[Batch](), None
        if waiting_mask.any():
            verdicts = verdicts.exclude_rows(waiting_mask)
            outputs.append(
                self._deferred_topic.build_requeued_batch(deferred.filter_rows(waiting_mask), rules.fingerprint)
            )
        if decided_count := int(np.count_nonzero(~waiting_mask)):
            metrics = BatchMetrics(verdicts, rules.event_time, decided_count, read_at)
            outputs += router.route_records(verdicts, rules.fingerprint)
            outputs.append(self._build_summaries(verdicts, metrics, router.source.partition_count))
        state.transaction.write(outputs, {0: int(deferred.offsets[-1]) + 1}, {}, metrics, claim_future)
        state.transaction.commit_batches()

    def _build_summaries(self, verdicts: Verdicts, metrics: BatchMetrics, partition_count: int) -> Batch:
        """A gate with reference rules leaves the verdicts of deferred records to be counted here, at this time."""
        rules, now_ms, summaries = self._engine.rules, get_now_ms(), {}
        signatures = [monitor.signature for monitor in rules.monitors]
        report = BatchReport(now_ms, partition_count, {}, signatures, {}, metrics.to_activity_counts())
        if rules.reference_rules:
            report.failure_counts = count_failures_by_dimension(verdicts, rules)
            summarizer = Summarizer(verdicts, rules.event_time, now_ms, arrives_now=True)
            monitors = [monitor for monitor in rules.monitors if monitor.measure.input_type == "failure"]
            summaries = {monitor.signature: summarizer.summarize_batch(monitor).to_bytes() for monitor in monitors}
        return to_records(self._clients.summaries_topic, summaries, report)

    def _throttle(self, assignment: Assignment) -> None:
        """Sleep in proportion to the time since the last call."""
        sleep_seconds = min((time.monotonic() - self._step_start_time) * (1 / _DUTY_CYCLE - 1), _MAX_SLEEP_SECONDS)
        self._sleep(assignment, sleep_seconds)

    def _sleep(self, assignment: Assignment, sleep_seconds: float) -> None:
        """Raise `OperationCancelled` if the work must stop."""
        if assignment.ended.wait(sleep_seconds) or self._gate.state.stop_event.is_set():
            raise OperationCancelled
        self._step_start_time = time.monotonic()
