"""The leader of a gate's monitors for one assignment. It runs evaluation, alerting, publishing and checkpointing."""

import math
import time

from streamdq.config.topology import Topology
from streamdq.core.batch import Batch
from streamdq.core.monitors.builtin import BUILTIN_MONITORS
from streamdq.infra.clock import get_now_ms
from streamdq.infra.kafka.fetch import FetchResult
from streamdq.infra.topics.deployment import Deployment
from streamdq.monitoring.alerting import AlertPipeline
from streamdq.monitoring.builtin_evaluation import BuiltinEvaluator
from streamdq.monitoring.checkpointing import Checkpointer
from streamdq.monitoring.evaluation import GateEvaluator
from streamdq.monitoring.gap_reader import GapReader
from streamdq.monitoring.lag_poller import LagPoller
from streamdq.monitoring.publishing import IncidentPublisher, StatusPublisher

_CHECKPOINT_INTERVAL_SECONDS = 10


class MonitorLeader:
    """Commits incidents, pending alerts, the checkpoint and the offset together, so none is lost or duplicated."""

    def __init__(self, topology: Topology, deployment: Deployment) -> None:
        self._checkpointer = Checkpointer(topology, deployment.cluster)
        state = self._checkpointer.state
        self._evaluator = GateEvaluator(topology, deployment.connections, state)
        gap_reader = GapReader(deployment.cluster, topology.settings, state.gap_cursor)
        self._lag_poller = poller = LagPoller(topology.settings, deployment.cluster, gap_reader)
        self._builtin_evaluator = BuiltinEvaluator(topology.settings, state, poller)
        self._incident_publisher = IncidentPublisher(state)
        self._status_publisher = StatusPublisher(
            topology, deployment, state, self._evaluator.scheduler, poller, self._evaluator.field_tracker
        )
        self._alert_pipeline = AlertPipeline(topology, deployment, state, self._status_publisher.build_status)
        self.offsets: dict[int, int] = {}
        self._committed_at = -math.inf  # so that the first step commits
        self._alert_pipeline.update_muted(get_now_ms())
        for tracker in state.retired_trackers:
            end_ms = max(state.watermark.time_ms or 0, tracker.get_last_evaluated_ms())
            self._incident_publisher.add_incidents(tracker.close_all_incidents(end_ms))
            self._alert_pipeline.resolve_alert(tracker, end_ms, immediately=True)
        poller.start()

    def run_step(self, fetched: FetchResult | None) -> bool:
        """Consumes the summaries in `fetched`, runs the evaluations that are due, and returns whether to commit."""
        now_ms = get_now_ms()
        self._alert_pipeline.update_muted(now_ms)
        if fetched:
            self._evaluator.consume_summaries(fetched, now_ms)
            self.offsets |= fetched.next_offsets
        for evaluator, changed_incidents in self._evaluator.iter_evaluations(now_ms):
            self._incident_publisher.add_incidents(changed_incidents)
            self._alert_pipeline.process_evaluation(evaluator, now_ms)
        self._alert_pipeline.retry_suppressed(now_ms)
        self._evaluate_builtin_monitors(now_ms)
        self._status_publisher.update_gauges(now_ms, self._alert_pipeline.count_pending_alerts())
        seconds_since_commit = time.monotonic() - self._committed_at
        return (
            self._incident_publisher.needs_commit
            or self._alert_pipeline.needs_commit
            or self._evaluator.is_commit_due(seconds_since_commit)
            or seconds_since_commit > _CHECKPOINT_INTERVAL_SECONDS
        )

    def build_commit_batches(self, *, is_final: bool = False) -> list[Batch]:
        if is_final:
            self._alert_pipeline.stop()
            self._evaluate_builtin_monitors(get_now_ms())
        is_muted = self._alert_pipeline.is_muted
        batches = [self._incident_publisher.build_batch(is_muted=is_muted), self._alert_pipeline.build_batch()]
        if not is_muted:
            batches += [*self._evaluator.build_batches(), self._status_publisher.build_batch(get_now_ms())]
        return [*batches, self._checkpointer.build_batch(is_final=is_final)]

    def on_commit(self) -> None:
        self._committed_at = time.monotonic()
        self._incident_publisher.on_commit()
        self._evaluator.on_commit()
        self._alert_pipeline.on_commit()

    def close(self) -> None:
        self._evaluator.close()
        self._alert_pipeline.stop()
        self._status_publisher.close()
        self._lag_poller.close()

    def _evaluate_builtin_monitors(self, now_ms: int) -> None:
        """Also collects deliveries, so that an alert is dropped in the same commit as the incident that reports it."""
        dropped_alerts = self._alert_pipeline.collect_deliveries()
        self._incident_publisher.add_incidents(self._builtin_evaluator.evaluate_monitors(dropped_alerts, now_ms))
        for monitor in BUILTIN_MONITORS:
            self._alert_pipeline.process_builtin_monitor(monitor, now_ms)
