"""The health of every gate on the cluster, whichever workers run it."""

from datetime import datetime, timedelta
from typing import Annotated, Literal

import msgspec
from pydantic import Field

from streamdq.core.monitors.incident import Incident
from streamdq.core.units import MINUTE_MS, Duration, to_datetime
from streamdq.infra.clock import get_now_ms
from streamdq.infra.topics.activity import ACTIVITY_RETENTION_MS
from streamdq.infra.topics.control import TIMED_ACTION_TYPES, Action
from streamdq.infra.topics.status import Status
from streamdq.worker.web.access import Role
from streamdq.worker.web.context import AppContext
from streamdq.worker.web.endpoints import ApiModel, RequestContext, Routes
from streamdq.worker.web.history import History, Point, build_history

routes = Routes("Status")
GateHealthState = Literal["starting", "running", "behind", "waiting", "paused", "stopped"]
_HEARTBEAT_TIMEOUT = timedelta(seconds=40)  # a gate reports every 10 s, and a leader failover takes about as long
_LAG_THRESHOLD = timedelta(minutes=1)
_TREND_PERIOD_MS, _MAX_TREND_POINTS, _MAX_CHART_POINTS = 2 * MINUTE_MS, 24, 300


class GateHealth(msgspec.Struct):
    gate: str
    state: GateHealthState
    reason: str | None = msgspec.field(name="why")
    is_local: bool = msgspec.field(name="runs_here")  # validation and quarantine endpoints serve only local gates
    status: Status
    trend: list[Point]  # the last two minutes
    open_incidents: int
    active_actions: list[Action] = msgspec.field(name="in_force")  # a pause, overrides and silences


class Health(msgspec.Struct):
    timestamp: datetime = msgspec.field(name="at")
    gates: list[GateHealth]


class Listed(msgspec.Struct):
    incident: Incident
    summary: str
    causes: list[str]  # the upstream gates that inhibit the incident while it is open


class Incidents(msgspec.Struct):
    total: int
    incidents: list[Listed]


class Period(ApiModel):
    last: Annotated[Duration, Field(ge=MINUTE_MS, le=ACTIVITY_RETENTION_MS)] = Field("15m", validate_default=True)
    """From 1m to 1h."""


class IncidentFilter(ApiModel):
    gate: str | None = None
    open: bool = False
    """Return only open incidents."""
    limit: int = Field(100, ge=1, le=1000)


@routes.get("/v1/status", Role.VIEWER, operation_id="status")
def get_status(context: RequestContext) -> Health:
    """Each gate's state, traffic, lag, quality scores and monitors."""
    now_ms = get_now_ms()
    gates = [_build_gate_health(context.app, status, now_ms) for status in context.app.get_statuses().values()]
    return Health(to_datetime(now_ms), sorted(gates, key=lambda health: (health.state == "stopped", health.gate)))


@routes.get("/v1/gates/{gate}/history", Role.VIEWER, operation_id="history")
def get_history(context: RequestContext, gate: str, query: Period) -> History:
    """Outcomes, latency, failures by rule and the monitors' measurements, summed over all workers."""
    status = context.app.get_gate_status(gate)
    return build_history(context.app.deployment, status, get_now_ms(), query.last, _MAX_CHART_POINTS)


@routes.get("/v1/incidents", Role.VIEWER, operation_id="incidents")
def list_incidents(context: RequestContext, query: IncidentFilter) -> Incidents:
    """Incidents that are open or closed in the last three days: the open ones first, then the newest."""
    app = context.app
    statuses = app.get_statuses().values() if query.gate is None else [app.get_gate_status(query.gate)]
    causes = {(status.gate, monitor.name): monitor.causes for status in statuses for monitor in status.monitor_statuses}
    incidents = [
        incident
        for status in statuses
        for incident in app.deployment.cluster_state.get_incidents(status.gate)
        if not (query.open and incident.closed_at)
    ]
    incidents.sort(key=lambda incident: (incident.closed_at is None, incident.opened_at), reverse=True)
    entries = []
    for incident in incidents[: query.limit]:
        upstream_gates = [] if incident.closed_at else causes.get((incident.gate, incident.monitor), [])
        entries.append(Listed(incident, incident.format_summary(), upstream_gates))
    return Incidents(len(incidents), entries)


def _build_gate_health(app: AppContext, status: Status, now_ms: int) -> GateHealth:
    now = to_datetime(now_ms)
    cluster_state = app.deployment.cluster_state
    controls = cluster_state.get_controls(status.gate)
    active_actions = [controls.pause_action] if controls.pause_action else []
    for action_type in TIMED_ACTION_TYPES:
        active_actions += controls.get_active_actions(action_type, now)
    return GateHealth(
        status.gate,
        *_derive_gate_state(app, status, controls.pause_action, now),
        is_local=status.gate in app.running_gates,
        status=status,
        trend=build_history(app.deployment, status, now_ms, _TREND_PERIOD_MS, _MAX_TREND_POINTS).points,
        open_incidents=sum(incident.closed_at is None for incident in cluster_state.get_incidents(status.gate)),
        active_actions=active_actions,
    )


def _derive_gate_state(
    app: AppContext, status: Status, pause_action: Action | None, now: datetime
) -> tuple[GateHealthState, str | None]:
    running_gate = app.running_gates.get(status.gate)
    if running_gate and (causes := running_gate.gate.state.dependency_status.get_outage_reasons()):
        return "waiting", "; ".join(causes)
    if status.reported_at < now - _HEARTBEAT_TIMEOUT:
        return ("starting", "it has yet to report") if running_gate else ("stopped", "no worker is reporting on it")
    if pause_action:
        return "paused", f"{pause_action.by}: {pause_action.reason}"
    if status.lag and status.watermark and status.watermark < status.reported_at - _LAG_THRESHOLD:
        return "behind", "records over a minute old are still waiting"
    return "running", None
