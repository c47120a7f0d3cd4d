"""The life cycle of a monitor's alert: deduplication, firing and resolution. Its state is stored in the tracker."""

from enum import StrEnum

from msgspec import structs

from streamdq.core.monitors.builtin import BuiltinMonitor
from streamdq.core.monitors.incident import Alert
from streamdq.core.monitors.monitor import Monitor
from streamdq.core.monitors.tracker import IncidentTracker
from streamdq.core.units import HOUR_MS, SECOND_MS, to_datetime

_MAX_INCIDENTS_PER_ALERT = 10
_MIN_RECOVERY_DELAY_MS = 10 * SECOND_MS


class Suppression(StrEnum):
    """The reason that a stage of the alerting pipeline gives for not firing an alert for open incidents."""

    DUPLICATE = "duplicate"  # an alert is already firing
    SILENCED = "silenced"  # an operator's silence matches the monitor
    AWAITING_UPSTREAM = "awaiting_upstream"  # an upstream gate may not have reported the cause yet
    INHIBITED = "inhibited"  # an upstream incident or pause accounts for the incidents


def check_duplicate(tracker: IncidentTracker) -> Suppression | None:
    """The deduplication stage: a monitor has one alert until it resolves, however many incidents open meanwhile."""
    return Suppression.DUPLICATE if tracker.firing else None


def update_alert(tracker: IncidentTracker, monitor: Monitor, end_ms: int, group_count: int) -> Alert | None:
    """Fires or resolves the alert after an evaluation where no silence or upstream gate applies, as in a backtest."""
    if tracker.has_open_incidents() and not check_duplicate(tracker):
        return fire_alert(tracker, monitor, end_ms, group_count)
    return resolve_alert(tracker, end_ms)


def fire_alert(tracker: IncidentTracker, monitor: Monitor | BuiltinMonitor, end_ms: int, group_count: int) -> Alert:
    """Creates the alert for the open incidents, of which there must be at least one, and records it as firing."""
    incidents, policy = tracker.list_open_incidents(), monitor.policy
    worst_incident, other_count = incidents[0], len(incidents) - 1
    suffix = f" (and {other_count:,} more of {group_count:,} groups)" if other_count else ""
    tracker.recovery_delay_ms, tracker.resolved_since = _compute_recovery_delay_ms(tracker, monitor, end_ms), None
    tracker.firing = Alert(
        id=f"{worst_incident.gate}/{monitor.name}/{end_ms}",
        status="firing",
        gate=worst_incident.gate,
        monitor=monitor.name,
        summary=worst_incident.format_summary() + suffix,
        started_at=min(incident.opened_at for incident in incidents),
        broken_groups=len(incidents),
        total_groups=group_count,
        incidents=[structs.replace(incident) for incident in incidents[:_MAX_INCIDENTS_PER_ALERT]],
        paused=policy.pauses_gate,
        description=policy.description,
        owner=policy.owner,
        runbook=policy.runbook,
    )
    return tracker.firing


def resolve_alert(tracker: IncidentTracker, end_ms: int, *, immediately: bool = False) -> Alert | None:
    """Resolves the firing alert once no incident has been open for the recovery delay, which `immediately` skips."""
    if tracker.firing is None or tracker.has_open_incidents():
        return None
    resolved_at_ms = end_ms if tracker.resolved_since is None else tracker.resolved_since
    if end_ms - resolved_at_ms < tracker.recovery_delay_ms and not immediately:
        return None
    alert, tracker.firing = tracker.firing, None
    summary = f"Recovered: {alert.summary}"
    return structs.replace(
        alert, status="resolved", summary=summary, ended_at=to_datetime(resolved_at_ms), broken_groups=0, paused=False
    )


def _compute_recovery_delay_ms(tracker: IncidentTracker, monitor: Monitor | BuiltinMonitor, end_ms: int) -> int:
    """A monitor that fires again soon is flapping, so it must then stay healthy for longer than it just did."""
    if monitor.policy.recover_after_ms is not None:
        return monitor.recover_after_ms
    base_delay_ms = max(monitor.recover_after_ms, _MIN_RECOVERY_DELAY_MS)
    if tracker.resolved_since is None:
        return base_delay_ms
    healthy_ms = end_ms - tracker.resolved_since
    is_flapping = healthy_ms < 3 * max(base_delay_ms, tracker.recovery_delay_ms)
    return max(min(2 * healthy_ms, HOUR_MS), base_delay_ms) if is_flapping else base_delay_ms
