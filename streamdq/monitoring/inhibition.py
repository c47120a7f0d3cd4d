"""The inhibition stage of alerting: whether an upstream incident or pause accounts for a monitor's incidents."""

from collections.abc import Iterable

from streamdq.core.monitors.alerts import Suppression
from streamdq.core.monitors.incident import Incident
from streamdq.core.monitors.measures import MEASURES
from streamdq.core.monitors.monitor import DELAY_FIELD, Monitor
from streamdq.core.units import MINUTE_MS, SECOND_MS, to_datetime
from streamdq.infra.topics.cluster_state import ClusterState
from streamdq.infra.topics.control import Controls
from streamdq.infra.topics.status import Status

_PROPAGATION_DELAY_MS = 2 * SECOND_MS


def check_inhibition(
    cluster_state: ClusterState, gate_status: Status, monitor: Monitor, open_incidents: list[Incident], end_ms: int
) -> Suppression | None:
    if monitor.check:  # the data that a scheduled check reads need not pass through any gate
        return None
    if monitor.policy.pauses_gate:  # only an operator can resume the gate, so one must be notified
        return None
    # An upstream gate may detect the cause shortly after this gate has detected its effect.
    opened_at = min(incident.opened_at for incident in open_incidents)
    if opened_at > to_datetime(end_ms - min(monitor.interval_ms, MINUTE_MS) - _PROPAGATION_DELAY_MS):
        has_upstream = gate_status.upstream or cluster_state.find_upstream_gates(gate_status)
        return Suppression.AWAITING_UPSTREAM if has_upstream else None
    return Suppression.INHIBITED if find_inhibiting_gates(cluster_state, gate_status, monitor, end_ms) else None


def find_inhibiting_gates(cluster_state: ClusterState, gate_status: Status, monitor: Monitor, end_ms: int) -> list[str]:
    """Returns the upstream gates whose incidents or pauses can cause a breach of `monitor`."""
    return [
        name
        for name in sorted(cluster_state.find_upstream_gates(gate_status))
        if has_inhibiting_incident(cluster_state.get_incidents(name), monitor, end_ms)
        or _has_inhibiting_pause(cluster_state.get_controls(name), monitor, end_ms)
    ]


def has_inhibiting_incident(upstream_incidents: Iterable[Incident], monitor: Monitor, end_ms: int) -> bool:
    inhibition_start = to_datetime(_get_inhibition_start(monitor, end_ms))
    for incident in upstream_incidents:
        if not incident.check and (incident.closed_at is None or incident.closed_at > inhibition_start):
            is_same_measure = (incident.measure, incident.subject) == (monitor.settings.measure, monitor.subject)
            measure = MEASURES.get(incident.measure)
            reduces_volume = measure is not None and (
                measure.is_volume_dependent or measure.unit == "share" or incident.subject == DELAY_FIELD
            )
            if is_same_measure or (reduces_volume and _is_traffic_dependent(monitor)):
                return True
    return False


def _has_inhibiting_pause(upstream_controls: Controls, monitor: Monitor, end_ms: int) -> bool:
    inhibition_start = to_datetime(_get_inhibition_start(monitor, end_ms) - _PROPAGATION_DELAY_MS)
    was_paused = upstream_controls.pause_action or (upstream_controls.resumed_at or inhibition_start) > inhibition_start
    return bool(was_paused) and _is_traffic_dependent(monitor)


def _get_inhibition_start(monitor: Monitor, end_ms: int) -> int:
    """An upstream fault affects `monitor` until it has left the window and the recovery delay has passed."""
    return end_ms - monitor.window_ms - monitor.recover_after_ms - monitor.interval_ms


def _is_traffic_dependent(monitor: Monitor) -> bool:
    """Whether upstream records that stop, are delayed or are quarantined can cause a breach of `monitor`."""
    return monitor.measure.is_volume_dependent or monitor.measures_delay
