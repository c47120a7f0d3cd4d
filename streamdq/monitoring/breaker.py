"""The circuit breaker: a monitor with `on_break: pause` pauses its gate."""

from streamdq.core.monitors.evaluator import MonitorEvaluator
from streamdq.core.monitors.incident import Incident
from streamdq.core.monitors.monitor import Monitor
from streamdq.core.units import SECOND_MS, to_datetime, to_epoch_ms
from streamdq.infra.topics.control import Action, Controls

_PROPAGATION_DELAY_MS = 30 * SECOND_MS  # round trip through Kafka, during which the gate still appears unpaused


class CircuitBreaker:
    def __init__(self) -> None:
        self._tripped_at_ms = 0

    def try_trip(
        self, evaluator: MonitorEvaluator, worst_incident: Incident, controls: Controls, now_ms: int
    ) -> Action | None:
        """Returns the pause action that the latest evaluation requires, if any."""
        monitor, evaluation = evaluator.monitor, evaluator.latest_evaluation
        assert evaluation
        if not monitor.policy.pauses_gate or controls.pause_action or not evaluation.breached_mask.any():
            return None
        was_resumed = controls.resumed_at and to_epoch_ms(controls.resumed_at) > self._tripped_at_ms
        is_pause_in_flight = not was_resumed and now_ms - self._tripped_at_ms <= _PROPAGATION_DELAY_MS
        if is_pause_in_flight or not is_armed(controls, monitor, evaluation.end_ms):
            return None
        self._tripped_at_ms = now_ms
        actor, reason = f"monitor {monitor.name}", worst_incident.format_summary()
        return Action(gate=evaluator.gate, kind="pause", by=actor, created_at=to_datetime(now_ms), reason=reason)


def is_armed(controls: Controls, monitor: Monitor, end_ms: int) -> bool:
    """After a resume, only a window that lies entirely after it can pause the gate again."""
    return controls.resumed_at is None or to_datetime(end_ms - monitor.window_ms) >= controls.resumed_at
