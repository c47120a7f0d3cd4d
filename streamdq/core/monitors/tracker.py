"""Opens and closes a monitor's incidents."""

import math

import numpy as np
from msgspec import Struct, field, structs

from streamdq.core.monitors.evaluation import Evaluation
from streamdq.core.monitors.groups import GroupIndex
from streamdq.core.monitors.incident import Alert, Condition, Incident
from streamdq.core.monitors.monitor import MAX_GROUPS, Monitor
from streamdq.core.monitors.summary import OVERFLOW_GROUP
from streamdq.core.units import HOUR_MS, to_datetime


class _Breach(Struct):
    incident: Incident
    excess: float
    started_ms: int = field(name="since")
    last_evaluated_ms: int = field(name="last_judged")
    opened: bool = False  # it has lasted `breach_for_ms`
    healthy_since: int | None = field(name="well_since", default=None)


class IncidentTracker(Struct):
    """The state that must survive a restart for an incident to alert only once. Times are watermark times."""

    next_end_ms: int | None = field(name="next_end", default=None)  # the next evaluation
    breaches: dict[str, _Breach] = field(default_factory=dict)  # by group
    firing: Alert | None = None  # sent, and not yet resolved
    resolved_since: int | None = field(name="calm_since", default=None)  # when the last incident ended
    recovery_delay_ms: int = field(name="calm_needed", default=0)

    def list_open_incidents(self) -> list[Incident]:
        """Returns the open incidents, worst first."""
        breaches = sorted(self.breaches.values(), key=lambda breach: -breach.excess)
        return [breach.incident for breach in breaches if breach.opened]

    def has_open_incidents(self) -> bool:
        return any(breach.opened for breach in self.breaches.values())

    def get_last_evaluated_ms(self) -> int:
        return max((breach.last_evaluated_ms for breach in self.breaches.values()), default=0)

    def update_incidents(
        self, gate: str, monitor: Monitor, groups: GroupIndex, evaluation: Evaluation
    ) -> list[Incident]:
        """Returns the incidents that opened or closed."""
        end_ms, changed_incidents = evaluation.end_ms, []
        for group_id in np.flatnonzero(evaluation.breached_mask).tolist():
            group_name, excess = str(groups.names[group_id]), float(evaluation.excess[group_id])
            breach = self.breaches.get(group_name)
            if breach is None or excess > breach.excess:
                incident = build_incident(gate, monitor, group_name, evaluation, group_id)
                if breach:
                    incident.opened_at = breach.incident.opened_at
                    breach.incident, breach.excess = incident, excess
                else:
                    breach = self.breaches[group_name] = _Breach(incident, excess, end_ms, end_ms)
            breach.last_evaluated_ms, breach.healthy_since = end_ms, None
            if not breach.opened and end_ms - breach.started_ms >= monitor.policy.breach_for_ms:
                breach.opened, breach.incident.opened_at = True, to_datetime(end_ms)
                changed_incidents.append(structs.replace(breach.incident))
        for group_name, breach in list(self.breaches.items()):
            if breach.last_evaluated_ms < end_ms:
                ended_ms = _update_recovery(monitor, breach, groups.ids_by_name.get(group_name), evaluation)
                if ended_ms is not None:
                    changed_incidents += self._close_breach(group_name, ended_ms)
        if self.firing and self.has_open_incidents():  # the recovery delay restarts when the last one closes
            self.resolved_since = None
        return changed_incidents

    def record_breach(self, incident: Incident, excess: float, now_ms: int) -> list[Incident]:
        """Opens or updates the only incident of a built-in monitor. Returns it if it opened."""
        if breach := self.breaches.get(""):
            breach.last_evaluated_ms = now_ms
            if excess > breach.excess:
                breach.incident, breach.excess = structs.replace(incident, opened_at=breach.incident.opened_at), excess
            return []
        self.breaches[""] = _Breach(incident, excess, now_ms, now_ms, opened=True)
        if self.firing:
            self.resolved_since = None
        return [incident]

    def list_deadlines(self, monitor: Monitor, end_ms: int) -> list[int]:
        """Returns when an incident or the alert could change state, even if no measurement changes after `end_ms`."""
        deadlines_ms = []
        if self.firing and self.resolved_since is not None:
            deadlines_ms.append(self.resolved_since + self.recovery_delay_ms)
        for breach in self.breaches.values():
            if breach.healthy_since is not None:
                deadlines_ms.append(breach.healthy_since + monitor.recover_after_ms)
            elif breach.last_evaluated_ms < end_ms:
                deadlines_ms.append(breach.last_evaluated_ms + _get_breach_expiry_ms(monitor) + 1)
            elif not breach.opened:
                deadlines_ms.append(breach.started_ms + monitor.policy.breach_for_ms)
        return deadlines_ms

    def close_all_incidents(self, end_ms: int, *, only_healthy: bool = False) -> list[Incident]:
        closed_incidents = []
        for group_name, breach in list(self.breaches.items()):
            if breach.healthy_since or not only_healthy:
                closed_incidents += self._close_breach(group_name, breach.healthy_since or end_ms)
        return closed_incidents

    def _close_breach(self, group_name: str, end_ms: int) -> list[Incident]:
        breach = self.breaches.pop(group_name)
        if not breach.opened:
            return []
        closed = structs.replace(breach.incident, closed_at=to_datetime(end_ms))
        self.resolved_since = end_ms if self.resolved_since is None else max(end_ms, self.resolved_since)
        if self.firing:  # so that the resolved alert reports the worst value
            self.firing.incidents = [
                closed if incident.id == closed.id else incident for incident in self.firing.incidents
            ]
        return [closed]


def _update_recovery(monitor: Monitor, breach: _Breach, group_id: int | None, evaluation: Evaluation) -> int | None:
    """Updates `breach`, which did not recur in `evaluation`. Returns its end time once it has recovered or expired."""
    end_ms = evaluation.end_ms
    if group_id is not None and not math.isnan(evaluation.values[group_id]):
        breach.last_evaluated_ms = end_ms
        breach.healthy_since = end_ms if breach.healthy_since is None else breach.healthy_since
    if breach.healthy_since is not None:
        has_recovered = not breach.opened or end_ms - breach.healthy_since >= monitor.recover_after_ms
        return breach.healthy_since if has_recovered else None
    # Missing data is not a recovery. But a group that never returns must expire, or it would block all new alerts.
    is_expired = monitor.group_column and end_ms - breach.last_evaluated_ms > _get_breach_expiry_ms(monitor)
    return end_ms if group_id is None or is_expired else None


def _get_breach_expiry_ms(monitor: Monitor) -> int:
    return max(HOUR_MS, monitor.window_ms)


def build_incident(gate: str, monitor: Monitor, group_name: str, evaluation: Evaluation, group_id: int) -> Incident:
    value = float(evaluation.values[group_id])
    is_finite = math.isfinite(value)
    condition: Condition
    condition, threshold = evaluation.get_breached_condition(group_id) if is_finite else ("error", None)
    default_error = "the values are too large to measure"
    if group_name == OVERFLOW_GROUP:
        default_error = f"there are more than {MAX_GROUPS:,} groups, and the newest are not watched"
    return Incident(
        gate=gate,
        monitor=monitor.name,
        group=group_name if monitor.group_column else None,
        measure=monitor.settings.measure,
        subject=monitor.subject,
        unit=monitor.unit,
        window_seconds=monitor.window_ms / 1000,
        opened_at=to_datetime(evaluation.end_ms),
        condition=condition,
        worst=value if is_finite else None,
        threshold=threshold,
        records=int(evaluation.record_counts[group_id]),
        interval=evaluation.compute_confidence_interval(group_id) if is_finite and monitor.is_sampled else None,
        error=None if is_finite else evaluation.error or default_error,
        owner=monitor.policy.owner,
        runbook=monitor.policy.runbook,
        check=monitor.check,
    )
