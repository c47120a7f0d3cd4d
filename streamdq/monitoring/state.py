"""The state of a gate's monitors, and its serialization to checkpoint entries."""

import logging
import time

import msgspec

from streamdq.core.errors import StreamdqError
from streamdq.core.monitors.builtin import BUILTIN_MONITORS
from streamdq.core.monitors.check_evaluator import CheckEvaluator
from streamdq.core.monitors.evaluator import MonitorEvaluator
from streamdq.core.monitors.incident import Alert
from streamdq.core.monitors.monitor import Monitor
from streamdq.core.monitors.quality import Quality
from streamdq.core.monitors.summary import Summary
from streamdq.core.monitors.tracker import IncidentTracker
from streamdq.core.monitors.watermark import Watermark
from streamdq.infra.topics.summaries import BatchReport
from streamdq.monitoring.field_tracker import FieldState
from streamdq.monitoring.gap_reader import GapCursor
from streamdq.monitoring.scheduled.scheduler import SchedulerState

log = logging.getLogger(__name__)
_BASELINE_CHECKPOINT_INTERVAL_SECONDS = 60  # a baseline is large, and changes little in this time


class _CoreState(msgspec.Struct):
    watermark: Watermark = msgspec.field(name="clock", default_factory=Watermark)
    quality: Quality = msgspec.field(default_factory=Quality)
    trackers: dict[str, IncidentTracker] = {}  # by signature, or by name for a built-in monitor
    unobserved_until: dict[str, int] = {}  # by signature, for a monitor that some worker did not have
    outbox: dict[str, list[Alert]] = {}  # by sink, oldest first
    gap_cursor: GapCursor = msgspec.field(default_factory=GapCursor)  # after the gaps that are reported
    scheduler_state: SchedulerState = msgspec.field(name="agenda", default_factory=SchedulerState)
    field_state: FieldState = msgspec.field(name="fields", default_factory=FieldState)


class MonitorState:
    def __init__(self, gate: str, monitors: tuple[Monitor, ...], entries: dict[str, bytes]) -> None:
        self._core = core = msgspec.msgpack.decode(entries["core"], type=_CoreState) if entries else _CoreState()
        self.watermark, self.quality, self.outbox = core.watermark, core.quality, core.outbox
        self.scheduler_state, self.gap_cursor, self.field_state = (
            core.scheduler_state,
            core.gap_cursor,
            core.field_state,
        )
        self.evaluators: dict[str, MonitorEvaluator] = {}
        for monitor in monitors:
            signature, prefix = monitor.signature, f"{monitor.signature}/"
            evaluator_class = CheckEvaluator if monitor.check else MonitorEvaluator
            evaluator = self.evaluators[signature] = evaluator_class(gate, monitor, core.trackers.pop(signature, None))
            monitor_entries = {key.removeprefix(prefix): entries[key] for key in entries if key.startswith(prefix)}
            if monitor_entries:
                evaluator.load_checkpoint(monitor_entries)
                _load_baseline(evaluator, monitor_entries.get("baseline"))
            elif core.watermark.partition_watermarks:
                core.unobserved_until[signature] = max(core.watermark.partition_watermarks.values())
        # A leader that lacks a built-in monitor retires its tracker, so no incident stays open.
        self.builtin_trackers = {
            monitor: core.trackers.pop(monitor.name, IncidentTracker()) for monitor in BUILTIN_MONITORS
        }
        self.retired_trackers = list(core.trackers.values())  # of monitors that were removed or redefined
        core.trackers = {signature: evaluator.tracker for signature, evaluator in self.evaluators.items()}
        core.trackers |= {monitor.name: tracker for monitor, tracker in self.builtin_trackers.items()}
        core.unobserved_until = {signature: core.unobserved_until.get(signature, 0) for signature in self.evaluators}
        self._serialized_baselines: dict[str, bytes] = {}
        self._baselines_serialized_at = -float("inf")

    def list_trackers(self) -> list[IncidentTracker]:
        return list(self._core.trackers.values())

    def add_summary(self, signature: str, data: bytes) -> None:
        if evaluator := self.evaluators.get(signature):
            evaluator.window.add_summary(Summary.from_bytes(data, evaluator.monitor.measure))

    def add_report(self, report: BatchReport) -> None:
        self.watermark.record_progress(report.partition_count, report.progress)
        self.quality.add_counts(report.timestamp_ms, report.failure_counts)
        unobserved_until = self._core.unobserved_until
        for signature in self.evaluators.keys() - report.monitors:  # as during a rollout of new rules
            for progress in report.progress.values():
                unobserved_until[signature] = max(unobserved_until[signature], progress.watermark_ms)

    def get_observation_start(self, evaluator: MonitorEvaluator) -> int:
        return max(self.watermark.observed_from_ms or 0, self._core.unobserved_until[evaluator.monitor.signature])

    def dump_checkpoint(self, *, is_final: bool) -> dict[str, bytes]:
        if is_final or time.monotonic() - self._baselines_serialized_at > _BASELINE_CHECKPOINT_INTERVAL_SECONDS:
            for signature, evaluator in self.evaluators.items():
                if evaluator.baseline:
                    self._serialized_baselines[f"{signature}/baseline"] = evaluator.baseline.to_bytes()
            self._baselines_serialized_at = time.monotonic()
        window_entries = {
            f"{signature}/{name}": data
            for signature, evaluator in self.evaluators.items()
            for name, data in evaluator.dump_checkpoint().items()
        }
        return {"core": msgspec.msgpack.encode(self._core), **window_entries, **self._serialized_baselines}


def _load_baseline(evaluator: MonitorEvaluator, serialized_baseline: bytes | None) -> None:
    """A baseline can be relearned, so an unreadable one must not stop the gate's monitors."""
    if evaluator.baseline and serialized_baseline is not None:
        try:
            evaluator.baseline.load_bytes(serialized_baseline)
        except StreamdqError as error:
            log.warning("%s: %s relearns its baseline, because %s", evaluator.gate, evaluator.monitor.name, error)
