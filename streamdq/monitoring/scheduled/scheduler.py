"""Schedules the runs of a topology's checks. Only the monitor leader has a scheduler, so one worker runs each check."""

import logging
import math
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime

import msgspec

from streamdq.config.scheduled import ScheduledCheck
from streamdq.config.topology import Topology
from streamdq.core.monitors.check_evaluator import CheckEvaluator
from streamdq.core.monitors.evaluator import MonitorEvaluator
from streamdq.core.units import to_datetime
from streamdq.infra import metrics
from streamdq.infra.clock import get_now_ms
from streamdq.infra.connections import Connections
from streamdq.infra.topics.runs import Run, RunRequest
from streamdq.monitoring.scheduled.evaluation import RunEvaluation, evaluate_run
from streamdq.monitoring.scheduled.period import Period
from streamdq.monitoring.scheduled.process import CheckProcess
from streamdq.monitoring.scheduled.runner import CheckResult
from streamdq.sinks.lineage.datasets import build_source_dataset
from streamdq.sinks.lineage.model import Job, ParentRun, RunCounts
from streamdq.sinks.lineage.run import LineageRun, ReportedRun

log = logging.getLogger(__name__)
MAX_CONCURRENT_RUNS = 2
MAX_PENDING_TRIGGERS = 100  # per check
_RESULT_LABELS = ("passed", "failed", "error")


class SchedulerState(msgspec.Struct):
    """Part of the checkpoint. A request stays until its result commits, so the next leader runs unfinished ones."""

    pending_requests: list[RunRequest] = msgspec.field(name="waiting", default_factory=list)
    # By check: its cron expression with the time zone, and the next due time.
    next_due_times: dict[str, tuple[str, int]] = msgspec.field(name="due", default_factory=dict)
    latest_runs: dict[str, Run] = msgspec.field(name="latest", default_factory=dict)  # by check


@dataclass
class _ActiveRun:
    request: RunRequest
    process: CheckProcess
    lineage: LineageRun


class Scheduler:
    def __init__(
        self,
        topology: Topology,
        connections: Connections,
        state: SchedulerState,
        evaluators: Iterable[MonitorEvaluator],
    ) -> None:
        self._topology, self._connections, self._state = topology, connections, state
        self._gate, self._checks = topology.settings.gate, topology.scheduled
        self._evaluators = [evaluator for evaluator in evaluators if isinstance(evaluator, CheckEvaluator)]
        self._active_runs: dict[str, _ActiveRun] = {}
        self.uncommitted_runs: list[Run] = []
        self.has_changes = False
        state.pending_requests = [request for request in state.pending_requests if request.check in self._checks]
        state.latest_runs = {name: run for name, run in state.latest_runs.items() if name in self._checks}
        stored_due_times, state.next_due_times = state.next_due_times, {}
        for name, check in self._checks.items():
            if check.cron:
                cron = f"{check.settings.cron} {check.settings.timezone}"
                if name in stored_due_times and stored_due_times[name][0] == cron:
                    state.next_due_times[name] = stored_due_times[name]
                else:
                    state.next_due_times[name] = cron, check.cron.get_next_due_ms(get_now_ms())
            for result in _RESULT_LABELS:
                metrics.SCHEDULED_RUNS.labels(self._gate, name, result)
            self._publish_metrics(name)

    def get_next_due_times(self) -> dict[str, datetime | None]:
        due_times = self._state.next_due_times
        return {name: to_datetime(due_times[name][1]) if name in due_times else None for name in self._checks}

    def handle_trigger(self, data: bytes, now_ms: int) -> None:
        request = msgspec.msgpack.decode(data, type=RunRequest)
        pending_count = sum(pending_request.check == request.check for pending_request in self._state.pending_requests)
        if request.check in self._checks and pending_count < MAX_PENDING_TRIGGERS:
            self._state.pending_requests.append(request)
        else:  # record a run, because the requester may be waiting for its result
            reason = f"{pending_count} runs are waiting already" if pending_count else "this worker has no such check"
            run = evaluate_run(self._gate, request, CheckResult.from_error(request.check, reason), [], now_ms).run
            run.problems = {request.check: f"refused: {reason}"}
            self.uncommitted_runs.append(run)
        self.has_changes = True

    def run_step(self, now_ms: int) -> list[RunEvaluation]:
        """Never blocks. Returns the runs that have ended."""
        for name, (cron, due_ms) in self._state.next_due_times.items():
            if due_ms <= now_ms:
                self._state.next_due_times[name] = cron, self._enqueue_due_run(self._checks[name], due_ms, now_ms)
        active_runs = list(self._active_runs.values())
        evaluations = [self._finish_run(run, run.process.result, now_ms) for run in active_runs if run.process.result]
        for request in self._state.pending_requests:
            if len(self._active_runs) < MAX_CONCURRENT_RUNS and request.check not in self._active_runs:
                self._start_run(request)
        return evaluations

    def on_commit(self) -> None:
        for run in self.uncommitted_runs:
            if run.check in self._checks:
                metrics.SCHEDULED_RUNS.labels(self._gate, run.check, run.result).inc()
                self._publish_metrics(run.check)
        self.uncommitted_runs, self.has_changes = [], False

    def close(self) -> None:
        for active_run in self._active_runs.values():
            active_run.process.stop()
            active_run.lineage.end_run("ABORT")
        for gauge in (metrics.SCHEDULED_FINISHED, metrics.SCHEDULED_RECORDS, metrics.SCHEDULED_FAILURES):
            gauge.remove_by_labels({"gate": self._gate})

    def _enqueue_due_run(self, check: ScheduledCheck, due_ms: int, now_ms: int) -> int:
        """Requests a run for the latest due time up to `now_ms`, and returns the next due time."""
        assert check.cron
        due_ms = check.cron.get_latest_due_ms(due_ms, now_ms)
        pending, started = self._state.pending_requests, [run.request for run in self._active_runs.values()]
        # A check that is slower than its cron must not build up a backlog.
        pending[:] = [request for request in pending if request.check != check.name or request.by or request in started]
        pending.append(RunRequest(check=check.name, scheduled_at=to_datetime(due_ms)))
        self.has_changes = True
        return check.cron.get_next_due_ms(due_ms)

    def _start_run(self, request: RunRequest) -> None:
        check = self._checks[request.check]
        lineage_run = self._create_lineage_run(check, request)
        lineage_run.begin_run()
        process = CheckProcess(check, request.scheduled_at, self._connections)
        self._active_runs[check.name] = _ActiveRun(request, process, lineage_run)

    def _create_lineage_run(self, check: ScheduledCheck, request: RunRequest) -> LineageRun:
        topology, connections = self._topology, self._connections
        if not topology.lineage:
            return LineageRun()
        location = Period.from_check(check, request.scheduled_at).location
        source = build_source_dataset(location, topology.lineage, connections, check.settings.dataset, check.name)
        owner, parent = check.settings.owner or topology.settings.owner, ParentRun(request.parent, request.root)
        job = Job(f"{self._gate}.{check.name}", "CHECK", check.rules, source, {}, topology.path, owner, parent)
        return ReportedRun(job, topology.lineage, connections)

    def _finish_run(self, active_run: _ActiveRun, check_result: CheckResult, now_ms: int) -> RunEvaluation:
        request = active_run.request
        del self._active_runs[request.check]
        self._state.pending_requests.remove(request)
        run_evaluation = evaluate_run(self._gate, request, check_result, self._evaluators, now_ms)
        run = self._state.latest_runs[request.check] = run_evaluation.run
        self.uncommitted_runs.append(run)
        self.has_changes = True
        log.info("%s: the check %s ended, %s, with %d records", self._gate, run.check, run.result, run.records)
        monitor_names = [evaluator.monitor.name for evaluator in run_evaluation.changed_incidents]
        has_passed = {name: name not in run.problems for name in monitor_names}
        active_run.lineage.get_totals = lambda: RunCounts(check_result.counts, has_passed, check_result.fingerprint)
        active_run.lineage.end_run("FAIL" if check_result.error else "COMPLETE", check_result.error)
        return run_evaluation

    def _publish_metrics(self, check: str) -> None:
        run = self._state.latest_runs.get(check)
        metrics.SCHEDULED_FINISHED.labels(self._gate, check).set(run.finished_at.timestamp() if run else math.nan)
        record_count = run.records if run and run.result != "error" else math.nan
        metrics.SCHEDULED_RECORDS.labels(self._gate, check).set(record_count)
        metrics.SCHEDULED_FAILURES.remove_by_labels({"gate": self._gate, "check": check})
        for rule, counts in run.rules.items() if run else ():
            metrics.SCHEDULED_FAILURES.labels(self._gate, check, rule).set(counts["failed"])
