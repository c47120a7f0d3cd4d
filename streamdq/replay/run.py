"""Runs a replay in three stages: evaluate the open records, check the topics' history, and release."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from itertools import takewhile

import numpy as np

from streamdq.config.keywords.exists_in import open_referenced_format
from streamdq.config.topology import Topology, TopologySettings
from streamdq.core.batch import IntArray
from streamdq.core.engine import Engine
from streamdq.core.errors import StreamdqError
from streamdq.infra.claims.manager import ClaimManager, GateNames
from streamdq.infra.connections import Connections
from streamdq.infra.dependency_status import OperationCancelled
from streamdq.infra.kafka.cluster import Cluster
from streamdq.infra.kafka.outputs import open_outputs
from streamdq.infra.kafka.router import Router
from streamdq.infra.kafka.topic_config import TopicConfig
from streamdq.infra.topics.ledger import LedgerEntry, lock_ledger
from streamdq.infra.topics.operations import validate_audit_fields
from streamdq.infra.topics.registrations import GateRegistry
from streamdq.quarantine import QuarantineReader
from streamdq.replay.candidates import Candidates, Spool
from streamdq.replay.claims import ReplayClaims
from streamdq.replay.evaluator import ReplayEvaluator
from streamdq.replay.gate_rules import verify_gate_rules
from streamdq.replay.history import TopicHistory
from streamdq.replay.messages import BLOCK_REASON_MESSAGES, Progress, Request, Result, Stage
from streamdq.replay.references import ReplayReferences
from streamdq.replay.release import ReleasePlan, Releaser
from streamdq.replay.retention import CleanRetention
from streamdq.sinks.lineage.datasets import build_topic_datasets
from streamdq.sinks.lineage.model import Job, ParentRun, RunCounts
from streamdq.sinks.lineage.run import LineageRun, ReportedRun

# A chunk is one transaction, which blocks the clean topic's consumers while it is open.
_MAX_CHUNK_RECORDS = 20_000
_MAX_CHUNK_BYTES = 8_000_000
_MAX_COMPACTED_CHUNK_RECORDS = 2000  # a newer value for any key aborts the chunk, which is then retried
_REPLAY_HEADER_BYTES = 200  # excluding the source topic's name


def replay(
    topology: Topology,
    connections: Connections,
    request: Request,
    progress: Callable[[Progress], None] = lambda progress: None,
    cancel: threading.Event | None = None,
) -> Result:
    """Block until the replay ends. Once `cancel` is set, return after the one or two transactions already planned.

    On `StreamdqError`, committed releases remain, and the same request can safely be repeated.
    """
    cancel, settings, result = cancel or threading.Event(), topology.settings, Result(dry_run=request.dry_run)
    reason = "replay" if request.reason is None else request.reason
    validate_audit_fields(request.by, reason)
    if request.rate is not None and request.rate < 1:
        raise StreamdqError(f"`rate` must be at least 1 record per second, not {request.rate}")

    def report_progress(stage: Stage, done_count: int, total_count: int) -> None:
        progress(Progress(stage, done_count, total_count))
        if cancel.is_set() and stage != "releasing":
            raise OperationCancelled

    topology.rules.require_mask_key()
    engine = Engine(topology.rules, topology.format.open(connections))
    references = ReplayReferences(engine.rules, partial(open_referenced_format, topology.format, connections))
    evaluator, cluster = ReplayEvaluator(engine, request, result, references), Cluster(connections)
    reader = QuarantineReader(cluster, topology, engine, request.selection, partial(report_progress, "judging"))
    router = _create_router(cluster, settings, reader.topic.name)
    router.verify_masks(cluster, engine.rules)
    gate_fingerprint = verify_gate_rules(cluster, topology, request, result)
    history, claims = TopicHistory(cluster, router, settings.group, engine), None
    if engine.rules.unique_rules and not request.dry_run:
        names = GateNames(settings.gate, settings.group, settings.source, settings.clean, settings.quarantine)
        open_format = partial(topology.format.open, connections)
        manager = ClaimManager(names, engine.rules, open_format, cluster, connections.redis_url(), None, cancel)
        claims = ReplayClaims(manager, history.counted_owners, cancel)
    create_entry = partial(
        LedgerEntry,
        action="released",
        by=request.by,
        reason=reason,
        rules=engine.rules.fingerprint,
        gate_rules=gate_fingerprint,
        waived=list(request.waive),
        fix="; ".join(request.fixes) or None,
    )
    with ExitStack() as exit_stack:
        lineage_run = exit_stack.enter_context(_create_lineage_run(topology, connections, result))
        spool, ledger = exit_stack.enter_context(closing(Spool())), None
        if not request.dry_run:
            ledger = exit_stack.enter_context(lock_ledger(cluster, settings, router.clean.max_batch_bytes))
            result.run = ledger.run_id
            result.notes += ledger.get_warnings()
        try:
            requires_zstd = False
            for quarantined in reader.iter_open_records(ledger.resolved_records if ledger else None):
                for candidates in filter(len, evaluator.iter_candidates(quarantined, router)):
                    spool.add_candidates(candidates)
                    history.track_candidates(candidates)
                    requires_zstd = requires_zstd or router.clean.requires_zstd(candidates.quarantined.batch)
            if ledger and requires_zstd:
                ledger.set_codec("zstd")
            spool.exclude_records(references.find_failures(cluster, result, partial(report_progress, "checking")))
            history.read(partial(report_progress, "checking"))
            releaser = Releaser(router, history, CleanRetention(cluster, router.clean), ledger, claims, create_entry)
            _release_all(spool, releaser, request, result, partial(report_progress, "releasing"), cancel)
        except OperationCancelled:
            result.cancelled = True
            lineage_run.end_run("ABORT")
    result.notes += reader.get_notes()
    result.reasons.sort(key=lambda open_reason: (-open_reason.records, open_reason.kind, open_reason.detail))
    return result


def _create_lineage_run(topology: Topology, connections: Connections, result: Result) -> LineageRun:
    settings, lineage_settings = topology.settings, topology.lineage
    if not lineage_settings or not settings.quarantine or result.dry_run:
        return LineageRun()
    topics_by_role = {"source": settings.quarantine, "clean": settings.clean}
    datasets = build_topic_datasets(lineage_settings, connections, topics_by_role)
    job_name, source, parent = f"{settings.gate}.replay", datasets.pop("source"), ParentRun.from_environment()
    job = Job(job_name, "REPLAY", topology.rules, source, datasets, topology.path, settings.owner, parent)
    return ReportedRun(job, lineage_settings, connections, lambda: RunCounts(result.to_rule_counts()))


def _release_all(
    spool: Spool,
    releaser: Releaser,
    request: Request,
    result: Result,
    on_progress: Callable[[int, int], None],
    cancel_event: threading.Event,
) -> None:
    rate = None if request.dry_run else request.rate
    max_chunk_records = _MAX_COMPACTED_CHUNK_RECORDS if releaser.router.clean.is_compacted else _MAX_CHUNK_RECORDS
    all_chunks = spool.iter_chunks(min(max_chunk_records, rate or max_chunk_records), _MAX_CHUNK_BYTES)
    chunks = takewhile(lambda _: not cancel_event.is_set(), all_chunks)
    plans: Iterator[ReleasePlan] = map(releaser.plan_release, chunks)
    done_count = 0
    on_progress(done_count, spool.record_count)
    with ThreadPoolExecutor(1, "plan_release") as executor:
        if not (rate or releaser.router.clean.is_compacted):  # in those cases a prefetched plan would go stale
            plans = _iter_prefetched(plans, executor)
        for plan in plans:  # a plan is released even after cancellation, since its ids are claimed
            start_time, previous_released_count = time.monotonic(), result.released
            releaser.release_records(plan)
            for candidates, block_reasons in plan.batches:
                _record_outcomes(candidates, block_reasons, result)
                done_count += len(candidates)
            on_progress(done_count, spool.record_count)
            if rate and done_count < spool.record_count:
                deadline = start_time + (result.released - previous_released_count) / rate
                cancel_event.wait(max(deadline - time.monotonic(), 0))
    if done_count < spool.record_count:
        raise OperationCancelled


def _iter_prefetched(plans: Iterator[ReleasePlan], executor: ThreadPoolExecutor) -> Iterator[ReleasePlan]:
    """Claim the next chunk's ids in Redis while the current chunk is written to Kafka."""
    next_future = executor.submit(lambda: next(plans, None))
    while plan := next_future.result():
        next_future = executor.submit(lambda: next(plans, None))
        yield plan


def _record_outcomes(candidates: Candidates, block_reasons: IntArray, result: Result) -> None:
    result.released += int(np.count_nonzero(block_reasons == 0))
    for reason, message in BLOCK_REASON_MESSAGES.items():
        if len(rows := np.flatnonzero(block_reasons == reason)):
            result.still_failing += len(rows)
            example_position = candidates.quarantined.batch.format_position(int(rows[0]))
            result.record_open_reason(reason.name, message, len(rows), example_position)


def _create_router(cluster: Cluster, settings: TopologySettings, quarantine_name: str) -> Router:
    source = cluster.get_topic(settings.source)
    clean_name = cluster.get_topic(settings.clean or "").name  # raises if missing, so `open_outputs` creates nothing
    clean_output, quarantine_output = open_outputs(cluster, source, clean_name, quarantine_name)
    clean_output = GateRegistry(cluster, settings).mark_copartitioned(clean_output)
    max_record_bytes = clean_output.max_record_bytes - _REPLAY_HEADER_BYTES - len(source.name)
    clean_config = TopicConfig({**clean_output.config.entries, "max.message.bytes": str(max_record_bytes)})
    return Router(settings.gate, source, replace(clean_output, config=clean_config), quarantine_output)
