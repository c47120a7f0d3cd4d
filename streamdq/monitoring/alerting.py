"""The alerting pipeline: decides which open incidents fire an alert, and queues alerts for the sinks.

Incidents pass through deduplication, silencing and inhibition, in that order. Each stage is a function of past state
and of the time that it is given, and returns a `Suppression`, or None to pass the incidents on.
"""

import logging
from collections.abc import Callable

from streamdq.config.topology import Topology
from streamdq.core.batch import Batch
from streamdq.core.monitors.alerts import check_duplicate, fire_alert, resolve_alert
from streamdq.core.monitors.builtin import BuiltinMonitor
from streamdq.core.monitors.evaluator import MonitorEvaluator
from streamdq.core.monitors.incident import Alert
from streamdq.core.monitors.tracker import IncidentTracker
from streamdq.core.units import SECOND_MS, to_datetime
from streamdq.infra.topics import control
from streamdq.infra.topics.control import Action
from streamdq.infra.topics.deployment import Deployment
from streamdq.infra.topics.status import Status
from streamdq.monitoring.breaker import CircuitBreaker, is_armed
from streamdq.monitoring.dispatcher import AlertDispatcher, DroppedAlert
from streamdq.monitoring.inhibition import check_inhibition
from streamdq.monitoring.silencing import check_silence
from streamdq.monitoring.state import MonitorState

log = logging.getLogger(__name__)
_RETRY_INTERVAL_MS = SECOND_MS


class AlertPipeline:
    """Also trips the circuit breaker, because an alert states whether its monitor paused the gate."""

    def __init__(
        self, topology: Topology, deployment: Deployment, state: MonitorState, build_status: Callable[[int], Status]
    ) -> None:
        self._topology, self._gate, self._cluster_state = topology, topology.settings.gate, deployment.cluster_state
        self._state, self._build_status = state, build_status
        self._dispatcher = AlertDispatcher(self._gate, topology.sinks, deployment.connections, state.outbox)
        self._breaker = CircuitBreaker()
        self._pending_actions: list[Action] = []
        self._retried_at_ms = 0
        self.is_muted = self.needs_commit = False

    def update_muted(self, now_ms: int) -> None:
        """Mutes a shadow gate, and an observer that has the name of an enforcing gate.

        Status, incidents, alerts and pauses are keyed by gate name, so a muted gate publishes none of them.
        Unlike a suppressed alert, a muted alert still fires in the log and the metrics.
        """
        is_observer = self._topology.settings.is_observe_only
        has_enforcing_gate = is_observer and self._cluster_state.has_enforcing_gate(self._gate, to_datetime(now_ms))
        if has_enforcing_gate and not self.is_muted:
            log.warning("%s is also an enforcing gate, so this observer sends no alerts; rename it", self._gate)
        self.is_muted = has_enforcing_gate or bool(self._topology.shadow_start_ms)

    def process_evaluation(self, evaluator: MonitorEvaluator, now_ms: int) -> None:
        assert evaluator.latest_evaluation
        if open_incidents := evaluator.tracker.list_open_incidents():
            controls = self._cluster_state.get_controls(self._gate)
            if not self.is_muted and (pause := self._breaker.try_trip(evaluator, open_incidents[0], controls, now_ms)):
                self._pending_actions.append(pause)
                self.needs_commit = True
            self._try_fire_alert(evaluator, evaluator.latest_evaluation.end_ms, now_ms)
        else:
            self.resolve_alert(evaluator.tracker, evaluator.latest_evaluation.end_ms)

    def process_builtin_monitor(self, monitor: BuiltinMonitor, now_ms: int) -> None:
        """Inhibition does not apply, because no upstream incident accounts for a fault of this gate."""
        tracker, controls = self._state.builtin_trackers[monitor], self._cluster_state.get_controls(self._gate)
        if not tracker.has_open_incidents():
            self.resolve_alert(tracker, now_ms)
        elif not (check_duplicate(tracker) or check_silence(controls, monitor.name, now_ms)):
            self._enqueue_alert(fire_alert(tracker, monitor, now_ms, group_count=1))

    def retry_suppressed(self, now_ms: int) -> None:
        """A suppression can end long before the next evaluation, which a paused gate never reaches."""
        if now_ms - self._retried_at_ms < _RETRY_INTERVAL_MS:
            return
        self._retried_at_ms, watermark_ms = now_ms, self._state.watermark.time_ms
        for evaluator in self._state.evaluators.values():
            monitor, tracker = evaluator.monitor, evaluator.tracker
            if not tracker.has_open_incidents():
                continue
            if watermark_ms and tracker.next_end_ms:
                end_ms = min(watermark_ms - monitor.policy.allowed_delay_ms, tracker.next_end_ms)
                self._try_fire_alert(evaluator, end_ms, now_ms)
            elif monitor.check and evaluator.latest_evaluation:
                self._try_fire_alert(evaluator, evaluator.latest_evaluation.end_ms, now_ms)

    def resolve_alert(self, tracker: IncidentTracker, end_ms: int, *, immediately: bool = False) -> None:
        """No stage applies: every alert that fired is resolved, even during a silence."""
        if alert := resolve_alert(tracker, end_ms, immediately=immediately):
            self._enqueue_alert(alert)

    def collect_deliveries(self) -> list[DroppedAlert]:
        """Removes delivered and rejected alerts from the outbox. Returns the alerts dropped since the previous call."""
        self.needs_commit |= self._dispatcher.remove_completed_alerts()
        return self._dispatcher.pop_dropped_alerts()

    def count_pending_alerts(self) -> dict[str, int]:
        return self._dispatcher.count_pending_alerts()

    def build_batch(self) -> Batch:
        return control.CONTROL.encode(self._pending_actions)

    def on_commit(self) -> None:
        self._pending_actions, self.needs_commit = [], False
        firing_alerts = [tracker.firing for tracker in self._state.list_trackers() if tracker.firing]
        self._dispatcher.dispatch_alerts([] if self.is_muted else firing_alerts)

    def stop(self) -> None:
        self._dispatcher.stop()

    def _try_fire_alert(self, evaluator: MonitorEvaluator, end_ms: int, now_ms: int) -> None:
        monitor, tracker = evaluator.monitor, evaluator.tracker
        controls = self._cluster_state.get_controls(self._gate)
        suppression = (
            check_duplicate(tracker)
            or check_silence(controls, monitor.name, now_ms)
            or check_inhibition(
                self._cluster_state, self._build_status(now_ms), monitor, tracker.list_open_incidents(), end_ms
            )
        )
        if suppression:
            log.debug("%s: the alert of %s is suppressed: %s", self._gate, monitor.name, suppression)
            return
        alert = fire_alert(tracker, monitor, end_ms, len(evaluator.window.groups.ids_by_name))
        alert.paused &= not self.is_muted and (bool(controls.pause_action) or is_armed(controls, monitor, end_ms))
        self._enqueue_alert(alert)

    def _enqueue_alert(self, alert: Alert) -> None:
        log.warning("%s: %s is %s: %r", self._gate, alert.monitor, alert.status, alert.summary)
        if not self.is_muted:
            self._dispatcher.enqueue_alert(alert)
        self.needs_commit = True
