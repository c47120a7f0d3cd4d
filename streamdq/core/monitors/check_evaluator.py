"""Evaluates a monitor of a scheduled check, once per run, on all records of the run."""

from collections.abc import Iterator, Mapping
from typing import override

import msgspec
import numpy as np

from streamdq.core.monitors.evaluation import Evaluation, build_fixed_bounds
from streamdq.core.monitors.evaluator import MonitorEvaluator
from streamdq.core.monitors.groups import GroupIndex
from streamdq.core.monitors.incident import Incident
from streamdq.core.monitors.summary import NULL_GROUP
from streamdq.core.monitors.tracker import build_incident

RAN_MONITOR, ARRIVED_MONITOR, REJECTS_MONITOR = "ran", "arrived", "rejects"  # a check's implicit monitors


class RunMeasurements(msgspec.Struct):
    """One monitor's measurements in one run, as parallel lists."""

    groups: list[str]
    values: list[float]  # NaN gives no verdict, and inf is an error
    records: list[float]
    error: str | None = None


class _LatestRun(msgspec.Struct):
    end_ms: int = msgspec.field(name="end")
    measurements: RunMeasurements = msgspec.field(name="measured")
    previous_values: list[float] = msgspec.field(name="before")  # each group's value in the previous run


class CheckEvaluator(MonitorEvaluator):
    _latest_run: _LatestRun | None = None

    @override
    def advance_to(self, observed_from_ms: int, watermark_ms: int) -> Iterator[list[Incident]]:
        """Yields nothing, because only a run triggers an evaluation."""
        return iter(())

    def evaluate_run(self, measurements: RunMeasurements, now_ms: int) -> list[Incident]:
        """Returns the incidents that opened or closed."""
        end_ms, previous_values = now_ms, {}
        if previous_run := self._latest_run:
            end_ms = max(now_ms, previous_run.end_ms + 1)  # that run may have ended on a worker whose clock was ahead
            previous_values = dict(zip(previous_run.measurements.groups, previous_run.measurements.values, strict=True))
        reference_values = [previous_values.get(name, np.nan) for name in measurements.groups]
        evaluation = self._apply_run(_LatestRun(end_ms, measurements, reference_values))
        return self.tracker.update_incidents(self.gate, self.monitor, self.window.groups, evaluation)

    def describe_latest_breach(self) -> str | None:
        """Describes the worst breach in the latest run, whereas an incident describes the worst of all its runs."""
        evaluation = self.latest_evaluation
        if evaluation is None or not (breached_groups := np.flatnonzero(evaluation.breached_mask)).size:
            return None
        group_id = int(breached_groups[np.argmax(evaluation.excess[breached_groups])])
        group_name, other_count = str(self.window.groups.names[group_id]), breached_groups.size - 1
        summary = build_incident(self.gate, self.monitor, group_name, evaluation, group_id).format_summary()
        return f"{summary} (and {other_count:,} more)" if other_count else summary

    @override
    def dump_checkpoint(self) -> dict[str, bytes]:
        return {"run": msgspec.msgpack.encode(self._latest_run)} if self._latest_run else {}

    @override
    def load_checkpoint(self, entries: Mapping[str, bytes]) -> None:
        self._apply_run(msgspec.msgpack.decode(entries["run"], type=_LatestRun))

    @np.errstate(all="ignore")
    def _apply_run(self, run: _LatestRun) -> Evaluation:
        monitor, measurements = self.monitor, run.measurements
        self._latest_run, self.window.groups = run, GroupIndex()
        self.window.groups.assign_ids(measurements.groups)
        # The null group has no minimum volume, because records without a group are not expected.
        is_volume_dependent = monitor.measure.is_volume_dependent
        is_complete = np.array([name != NULL_GROUP or not is_volume_dependent for name in measurements.groups], bool)
        bounds = build_fixed_bounds(monitor, is_complete)
        if self._history:
            bounds.append(("change", *self._history.compute_bounds(np.where(is_complete, run.previous_values, np.nan))))
        values, record_counts = np.array([measurements.values, measurements.records], np.float64)
        self.latest_evaluation = Evaluation(run.end_ms, values, record_counts, bounds, error=measurements.error)
        return self.latest_evaluation
