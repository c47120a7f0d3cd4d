"""Evaluates a gate's monitors on its workers' summaries, and its scheduled checks on their runs."""

import time
from collections.abc import Iterator
from itertools import chain

from streamdq.config.topology import Topology
from streamdq.core.batch import Batch
from streamdq.core.monitors.evaluator import MonitorEvaluator
from streamdq.core.monitors.incident import Incident
from streamdq.infra.clock import get_now_ms
from streamdq.infra.connections import Connections
from streamdq.infra.kafka.fetch import FetchResult
from streamdq.infra.topics import activity, runs, summaries
from streamdq.monitoring.field_tracker import FieldTracker
from streamdq.monitoring.recorder import ActivityRecorder
from streamdq.monitoring.scheduled.scheduler import Scheduler
from streamdq.monitoring.state import MonitorState

_STEP_TIMEOUT_SECONDS = 1  # per monitor, so that a long catch-up still commits and polls


class GateEvaluator:
    def __init__(self, topology: Topology, connections: Connections, state: MonitorState) -> None:
        self._gate, self._state, self._shadow_start_ms = topology.settings.gate, state, topology.shadow_start_ms or 0
        self._recorder = ActivityRecorder(topology.rules.monitors)
        self.field_tracker = FieldTracker(self._gate, topology.rules, state.field_state)
        self.scheduler = Scheduler(topology, connections, state.scheduler_state, state.evaluators.values())

    def consume_summaries(self, fetched: FetchResult, now_ms: int) -> None:
        for message in summaries.from_records(fetched.batch):
            if isinstance(message, summaries.BatchReport):
                self._recorder.record_counts(message)
                if message.fields:
                    self.field_tracker.add_report(message.fields, message.timestamp_ms)
                if message.timestamp_ms >= self._shadow_start_ms:
                    self._state.add_report(message)
            elif message[0] == runs.TRIGGER_KEY:
                self.scheduler.handle_trigger(message[1], now_ms)
            else:
                self._state.add_summary(*message)

    def iter_evaluations(self, now_ms: int) -> Iterator[tuple[MonitorEvaluator, list[Incident]]]:
        """Runs each evaluation that is due, and yields its monitor's evaluator and the incidents it opened or closed.

        Process each item before requesting the next: the state of an alert determines which evaluations are skipped.
        """
        for evaluator, changed_incidents in chain(self._evaluate_windows(now_ms), self._evaluate_runs(now_ms)):
            self._recorder.record_measurement(evaluator, now_ms)
            yield evaluator, changed_incidents

    def is_commit_due(self, seconds_since_commit: float) -> bool:
        return self.scheduler.has_changes or self._recorder.is_due(seconds_since_commit)

    def build_batches(self) -> list[Batch]:
        return [
            runs.RUNS.encode(self.scheduler.uncommitted_runs),
            activity.to_records(self._gate, self._recorder.pending_activity),
        ]

    def on_commit(self) -> None:
        self._recorder.on_commit()
        self.field_tracker.log_fields(get_now_ms())
        self.scheduler.on_commit()

    def close(self) -> None:
        self.scheduler.close()

    def _evaluate_windows(self, now_ms: int) -> Iterator[tuple[MonitorEvaluator, list[Incident]]]:
        self._state.watermark.advance_time(now_ms)
        if (watermark_ms := self._state.watermark.time_ms) is None:
            return
        for evaluator in self._state.evaluators.values():
            deadline = time.monotonic() + _STEP_TIMEOUT_SECONDS
            end_ms = watermark_ms - evaluator.monitor.policy.allowed_delay_ms
            for changed_incidents in evaluator.advance_to(self._state.get_observation_start(evaluator), end_ms):
                yield evaluator, changed_incidents
                if time.monotonic() > deadline:
                    break

    def _evaluate_runs(self, now_ms: int) -> Iterator[tuple[MonitorEvaluator, list[Incident]]]:
        for run_evaluation in self.scheduler.run_step(now_ms):
            yield from run_evaluation.changed_incidents.items()
