"""Opens and closes the incidents of the built-in monitors. A measurement that is unknown changes nothing."""

from streamdq.config.topology import TopologySettings
from streamdq.core.monitors.builtin import (
    ALERTS_DROPPED,
    QUARANTINE_EXPIRING,
    SOURCE_EXPIRING,
    SOURCE_LOST,
    BuiltinMonitor,
)
from streamdq.core.monitors.incident import Incident
from streamdq.core.units import DAY_MS, HOUR_MS, SECOND_MS, to_epoch_ms
from streamdq.monitoring.dispatcher import DroppedAlert
from streamdq.monitoring.lag_poller import LagPoller
from streamdq.monitoring.state import MonitorState

_OPEN_RETENTION_RATIO, _CLOSE_RETENTION_RATIO = 0.5, 0.4
_EXPIRY_WARNING_MS = 7 * DAY_MS
_EVENT_INCIDENT_DURATION_MS = HOUR_MS  # after the last event, since an event has no recovery


class BuiltinEvaluator:
    def __init__(self, settings: TopologySettings, state: MonitorState, lag_poller: LagPoller) -> None:
        self._settings, self._trackers, self._lag_poller = settings, state.builtin_trackers, lag_poller

    def evaluate_monitors(self, dropped_alerts: list[DroppedAlert], now_ms: int) -> list[Incident]:
        """Returns the incidents to publish now."""
        # A sink that rejects every alert also rejects this monitor's, which must not reopen its incident.
        drops = [(1, description) for alert, description in dropped_alerts if alert.monitor != ALERTS_DROPPED.name]
        losses = [(gap.offset_count, gap.format_description()) for gap in self._lag_poller.gap_reader.pop_gaps()]
        return [
            *self._record_events(SOURCE_LOST, self._settings.source, losses, now_ms),
            *self._evaluate_source_retention(now_ms),
            *self._evaluate_quarantine_retention(now_ms),
            *self._record_events(ALERTS_DROPPED, None, drops, now_ms),
        ]

    def _evaluate_source_retention(self, now_ms: int) -> list[Incident]:
        settings, tracker = self._settings, self._trackers[SOURCE_EXPIRING]
        if (usage := self._lag_poller.retention_usage) is None:
            return []
        if usage.ratio < _CLOSE_RETENTION_RATIO:
            return tracker.close_all_incidents(now_ms)
        if usage.ratio < _OPEN_RETENTION_RATIO or usage.is_catching_up:
            return []
        cause = f"unread records have reached {usage.ratio:.0%} of {usage.limit}"
        incident = SOURCE_EXPIRING.build_incident(settings.gate, settings.source, usage.ratio, cause, now_ms)
        return tracker.record_breach(incident, usage.ratio, now_ms)

    def _evaluate_quarantine_retention(self, now_ms: int) -> list[Incident]:
        settings, tracker = self._settings, self._trackers[QUARANTINE_EXPIRING]
        stats = self._lag_poller.open_record_stats
        if stats is None and settings.quarantine:
            return []
        if not stats or not stats.expires_at or to_epoch_ms(stats.expires_at) - now_ms > _EXPIRY_WARNING_MS:
            return tracker.close_all_incidents(now_ms)
        expiry_ms, expiry_text = to_epoch_ms(stats.expires_at), stats.expires_at.isoformat(timespec="seconds")
        cause = f"Kafka may delete the oldest open record from {expiry_text} ({stats.open_count:,} open)"
        seconds_left = max(expiry_ms - now_ms, 0) / SECOND_MS
        incident = QUARANTINE_EXPIRING.build_incident(settings.gate, settings.quarantine, seconds_left, cause, now_ms)
        return tracker.record_breach(incident, -expiry_ms, now_ms)

    def _record_events(
        self, monitor: BuiltinMonitor, subject: str | None, events: list[tuple[int, str]], now_ms: int
    ) -> list[Incident]:
        """Adds `events`, each a count and a description, to the monitor's incident."""
        tracker = self._trackers[monitor]
        if not events:
            has_ended = now_ms - tracker.get_last_evaluated_ms() > _EVENT_INCIDENT_DURATION_MS
            return tracker.close_all_incidents(now_ms) if has_ended else []
        previous_count = sum(incident.worst or 0 for incident in tracker.list_open_incidents())
        total_count, (last_count, cause) = previous_count + sum(count for count, _ in events), events[-1]
        if total_count > last_count:
            cause += f"; {total_count:,.0f} in total"
        incident = monitor.build_incident(self._settings.gate, subject, total_count, cause, now_ms)
        tracker.record_breach(incident, total_count, now_ms)
        return tracker.list_open_incidents()
