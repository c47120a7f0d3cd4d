"""Evaluates a check's monitors on the result of one run."""

from collections.abc import Iterable
from typing import NamedTuple

from streamdq.core.monitors.check_evaluator import CheckEvaluator
from streamdq.core.monitors.incident import Incident
from streamdq.core.units import to_datetime
from streamdq.infra.topics.runs import Run, RunRequest
from streamdq.monitoring.scheduled.runner import CheckResult


class RunEvaluation(NamedTuple):
    run: Run
    changed_incidents: dict[CheckEvaluator, list[Incident]]  # those that opened or closed, for each evaluated monitor


def evaluate_run(
    gate: str, request: RunRequest, check_result: CheckResult, evaluators: Iterable[CheckEvaluator], now_ms: int
) -> RunEvaluation:
    changed_incidents, problems = {}, {}
    for evaluator in evaluators:
        if measurements := check_result.measurements.get(evaluator.monitor.name):
            changed_incidents[evaluator] = evaluator.evaluate_run(measurements, now_ms)
            if problem := evaluator.describe_latest_breach():
                problems[evaluator.monitor.name] = problem
    run = Run(
        id=request.id,
        gate=gate,
        check=request.check,
        scheduled_at=request.scheduled_at,
        by=request.by,
        finished_at=to_datetime(now_ms),
        result="error" if check_result.error else "failed" if problems else "passed",
        problems=problems,
        records=check_result.counts.record_count,
        quarantined=check_result.counts.quarantined_count,
        rules=check_result.counts.to_rules_json(),
        from_offsets=check_result.from_offsets,
        unmatched_fields=check_result.unmatched_fields,
    )
    return RunEvaluation(run, changed_incidents)
