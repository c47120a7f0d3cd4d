"""The stages of a batch: evaluate the rules, look up references, claim ids, route the records, and write them.

One thread does all the work on records, because Python objects are slow to pass between cores. Only network calls run
concurrently: under a backlog, Redis processes the claims of one batch while the previous batch is written.
"""

import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

from streamdq.core.batch import Batch, Mask
from streamdq.core.claims import IdBatch
from streamdq.core.engine import Engine
from streamdq.core.monitors.quality import count_failures_by_dimension
from streamdq.core.monitors.summary import Summarizer
from streamdq.core.monitors.watermark import PartitionProgress
from streamdq.core.priority import yield_to_requests
from streamdq.core.verdicts import Verdicts
from streamdq.gate.batch_metrics import BatchMetrics
from streamdq.gate.claim_stage import ClaimStage
from streamdq.gate.field_reporter import FieldReporter
from streamdq.gate.progress import WatermarkTracker
from streamdq.gate.reference_stage import ReferenceStage
from streamdq.gate.state import GateState
from streamdq.gate.transaction import Transaction
from streamdq.infra.claims.store import ClaimResult
from streamdq.infra.dependency_status import OperationCancelled
from streamdq.infra.kafka.fetch import FetchResult
from streamdq.infra.kafka.router import Router
from streamdq.infra.threads import BACKGROUND_EXECUTOR
from streamdq.infra.topics.internal_topic import InternalTopic
from streamdq.infra.topics.summaries import BatchReport, FieldReport, to_records


@dataclass
class _PendingBatch:
    fetched: FetchResult
    read_at: float
    progress: dict[int, PartitionProgress]
    router: Router | None = None
    verdicts: Verdicts | None = None  # None if the fetch returned no records
    field_report: FieldReport | None = None
    waiting_mask: Mask | None = None  # None if no record waits for a reference
    ids: IdBatch | None = None
    claim_future: Future[ClaimResult] | None = None


@dataclass
class Pipeline:
    """Processes the batches of one assignment, in fetch order."""

    transaction: Transaction
    watermark_tracker: WatermarkTracker
    engine: Engine
    get_router: Callable[[], Router | None]
    evaluate_batch: Callable[[Batch, Router | None], Verdicts]  # the rules that need only the record
    reference_stage: ReferenceStage | None  # None without `exists_in`
    claim_stage: ClaimStage | None  # None without uniqueness rules
    summaries_topic: InternalTopic
    state: GateState

    def __post_init__(self) -> None:
        self.assignment = self.transaction.assignment
        self.evaluation_start_time: float | None = None
        self._field_reporter = FieldReporter(self.engine)
        self._in_flight: _PendingBatch | None = None  # evaluated and sent to Redis, but not written
        self._latest_claim_future: Future[ClaimResult] | None = None

    @property
    def has_pending_work(self) -> bool:
        """Whether a batch is unwritten or uncommitted. If so, process another batch soon, even an empty one."""
        return not self.assignment.ended.is_set() and bool(self._in_flight or self.transaction.batch_count)

    def process_batch(self, fetched: FetchResult) -> None:
        """Block during any outage. A full batch with ids to claim is not written until the next call."""
        try:
            if not self.assignment.ended.is_set():
                read_at = time.time()
                self._run_stages(_PendingBatch(fetched, read_at, self.watermark_tracker.advance_watermarks(fetched)))
        except BaseException as error:  # a Polars panic is not an `Exception`
            self.transaction.end_assignment()  # otherwise a later batch could commit offsets past this one
            if not isinstance(error, OperationCancelled):
                raise

    def _run_stages(self, pending: _PendingBatch) -> None:
        if pending.fetched.record_count:
            self._evaluate_rules(pending)
        previous, self._in_flight = self._in_flight, None
        if earlier_future := self._latest_claim_future:
            earlier_future.result()  # so that ids are claimed in fetch order
        if self.assignment.ended.is_set():  # after a check has hung, claim nothing: the rules may have been reloaded
            return
        if pending.ids:
            claim_future = BACKGROUND_EXECUTOR.submit(self._claim_ids, pending.ids, pending.router, earlier_future)
            pending.claim_future = self._latest_claim_future = claim_future
            self.transaction.track_claim_future(pending.claim_future)
        if previous:
            self._write_batch(previous)
        if pending.claim_future and pending.fetched.is_full:
            self._in_flight = pending
        elif pending.fetched.next_offsets or pending.progress:
            self._write_batch(pending)

    def _evaluate_rules(self, pending: _PendingBatch) -> None:
        def try_evaluate() -> Verdicts:
            self.evaluation_start_time = time.monotonic()
            try:
                verdicts = self.evaluate_batch(pending.fetched.batch, pending.router)
                pending.field_report = self._field_reporter.build_report(verdicts)
                return verdicts
            finally:
                self.evaluation_start_time = None

        pending.router = self.state.retry_operation("build router", self.get_router, self.assignment)
        pending.verdicts = self.state.retry_operation("evaluate rules", try_evaluate, self.assignment)
        yield_to_requests()
        if self.reference_stage:
            arguments = pending.verdicts, pending.router, int(pending.read_at * 1000)
            check_references = partial(self.reference_stage.check_references, *arguments)
            waiting_mask = self.state.retry_operation("look up references", check_references, self.assignment)
            pending.waiting_mask = waiting_mask if waiting_mask.any() else None
        pending.ids = self.engine.extract_ids(pending.verdicts) if self.claim_stage else None
        if pending.ids and pending.waiting_mask is not None:
            pending.ids = pending.ids.unclaim(pending.waiting_mask[pending.ids.rows])

    def _claim_ids(
        self, ids: IdBatch, router: Router | None, earlier_future: Future[ClaimResult] | None
    ) -> ClaimResult:
        """If claims are lost, this waits until `on_stall` has committed the earlier batches, and then rebuilds them.

        In a new epoch before that, a duplicate in `ids` could take the id of an earlier record whose claim was lost.
        """

        def try_claim() -> ClaimResult:
            assert self.claim_stage
            return self.claim_stage.claim_ids(ids, router, self.transaction.get_required_epoch(earlier_future))

        return self.state.retry_operation("claim ids", try_claim, self.assignment)

    def _write_batch(self, pending: _PendingBatch) -> None:
        """Add the duplicates to the verdicts, then write the records and the summaries, which include deferred ones."""
        rules, fetched, claim_future = self.engine.rules, pending.fetched, pending.claim_future
        read_at_ms = int(pending.read_at * 1000)
        signatures = [monitor.signature for monitor in rules.monitors]
        report = BatchReport(read_at_ms, self.watermark_tracker.partition_count, pending.progress, signatures, {})
        outputs, summaries, batch_metrics = list[Batch](), {}, None
        if verdicts := pending.verdicts:
            decided = verdicts
            if (ids := pending.ids) is not None:
                result = claim_future.result() if claim_future else None
                duplicates, unverified_mask = (result.duplicates, result.unverified_mask) if result else ({}, None)
                self.engine.record_duplicates(verdicts, ids, duplicates, unverified_mask)
                if result and self.claim_stage and result.late_mask.any():
                    outputs.append(self.claim_stage.build_deferred_batch(ids, result.late_mask))
                    decided = verdicts.exclude_rows(ids.to_row_mask(result.late_mask))
            if self.reference_stage:
                if pending.waiting_mask is not None:
                    outputs.append(self.reference_stage.build_deferred_batch(verdicts, pending.waiting_mask))
                    decided = decided.exclude_rows(pending.waiting_mask)
                verdicts = decided  # the resolver reports the verdicts of the others to the monitors
            deferred_count = sum(map(len, outputs))
            outputs += pending.router.route_records(decided, rules.fingerprint) if pending.router else []
            yield_to_requests()
            batch_metrics = BatchMetrics(
                decided, rules.event_time, fetched.record_count, pending.read_at, deferred_count
            )
            report.failure_counts = count_failures_by_dimension(verdicts, rules)
            report.counts, report.fields = batch_metrics.to_activity_counts(), pending.field_report
            if rules.monitors:
                summarizer = Summarizer(verdicts, rules.event_time, read_at_ms)
                for monitor in rules.monitors:
                    yield_to_requests()
                    summaries[monitor.signature] = summarizer.summarize_batch(monitor).to_bytes()
        outputs.append(to_records(self.summaries_topic, summaries, report))
        self.transaction.write(outputs, fetched.next_offsets, pending.progress, batch_metrics, claim_future)
