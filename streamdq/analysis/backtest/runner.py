"""Runs monitors over history, on event time, with the same code as the monitor leader."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from streamdq.analysis.backtest.time_range import TimeRangeEstimator
from streamdq.core.batch import Batch
from streamdq.core.engine import Engine
from streamdq.core.errors import StreamdqError
from streamdq.core.memory_claims import MemoryClaims
from streamdq.core.monitors.alerts import resolve_alert, update_alert
from streamdq.core.monitors.evaluator import MonitorEvaluator
from streamdq.core.monitors.incident import Alert, Incident
from streamdq.core.monitors.summary import Summarizer


@dataclass
class BacktestResult:
    record_count: int = 0
    invalid_timestamp_count: int = 0  # records whose timestamp is missing or an outlier
    start_ms: int = 0
    end_ms: int = 0
    incidents: list[Incident] = field(default_factory=list)
    alerts: list[Alert] = field(default_factory=list)  # as they would have been sent
    unevaluated_monitors: list[str] = field(default_factory=list)  # monitors that never had a value to evaluate
    learning_monitors: list[str] = field(default_factory=list)  # monitors that were still learning at the end


def backtest_monitors(
    engine: Engine, batches: Iterable[Batch], gate: str, on_progress: Callable[[float], object] = lambda ratio: None
) -> BacktestResult:
    """The records may come in any order: all are summarized before the first window is evaluated.

    `on_progress` is then called with the completed fraction of the evaluations.
    """
    if not engine.rules.monitors:
        raise StreamdqError("the rule file has no monitors")
    evaluators = [MonitorEvaluator(gate, monitor) for monitor in engine.rules.monitors]
    result, time_range, claims = BacktestResult(), TimeRangeEstimator(), MemoryClaims()
    event_time = engine.rules.event_time
    for batch in engine.split_batches(batches):
        if batch.timestamps is None and event_time is None:
            raise StreamdqError("a file has no Kafka timestamps, so the rule file must set event_time")
        verdicts = engine.evaluate_batch(batch)
        engine.deduplicate_batch(verdicts, claims.claim_ids)
        summarizer = Summarizer(verdicts, event_time, now_ms=None, previous_time_ms=time_range.last_timestamp_ms)
        for evaluator in evaluators:
            evaluator.window.add_summary(summarizer.summarize_batch(evaluator.monitor))
        kafka_timestamps = None if batch.timestamps is None else batch.timestamp_array
        time_range.add_timestamps(summarizer.timestamps_ms[summarizer.has_timestamp], kafka_timestamps)
        result.record_count += len(batch)
    if time_range.last_timestamp_ms is None:
        raise StreamdqError("no record has a usable event time")
    result.start_ms, result.end_ms = time_range.compute_bounds()
    result.invalid_timestamp_count = result.record_count - time_range.count_in_range(result.start_ms, result.end_ms)
    result.start_ms = time_range.get_observation_start(result.start_ms)
    for index, evaluator in enumerate(evaluators):
        for end_ms in _evaluate_history(evaluator, result):
            on_progress((index + (end_ms - result.start_ms) / (result.end_ms - result.start_ms)) / len(evaluators))
    result.incidents.sort(key=lambda incident: incident.opened_at)
    result.alerts.sort(key=lambda alert: alert.ended_at or alert.started_at)
    return result


def _evaluate_history(evaluator: MonitorEvaluator, result: BacktestResult) -> Iterator[int]:
    """Adds to `result`, and yields each evaluation's time."""
    name, tracker = evaluator.monitor.name, evaluator.tracker
    has_values = False
    for changed_incidents in evaluator.advance_to(result.start_ms, result.end_ms):
        assert evaluator.latest_evaluation
        has_values = has_values or not np.isnan(evaluator.latest_evaluation.values).all()
        result.incidents += [incident for incident in changed_incidents if incident.closed_at]
        if tracker.breaches or tracker.firing:
            end_ms, group_count = evaluator.latest_evaluation.end_ms, len(evaluator.window.groups.ids_by_name)
            result.alerts += filter(None, [update_alert(tracker, evaluator.monitor, end_ms, group_count)])
        yield evaluator.latest_evaluation.end_ms
    result.incidents += [*tracker.close_all_incidents(result.end_ms, only_healthy=True), *tracker.list_open_incidents()]
    result.alerts += filter(None, [resolve_alert(tracker, result.end_ms, immediately=True)])
    if not has_values:
        result.unevaluated_monitors.append(name)
    elif evaluator.is_learning:
        result.learning_monitors.append(name)
