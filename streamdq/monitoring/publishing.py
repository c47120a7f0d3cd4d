"""Publishes the state of a gate's monitors: incidents and status to Kafka, and gauges to Prometheus."""

from streamdq.config.topology import Topology
from streamdq.core.batch import Batch
from streamdq.core.monitors.evaluator import MonitorEvaluator
from streamdq.core.monitors.incident import Incident
from streamdq.core.units import to_datetime
from streamdq.infra.topics import incidents, status
from streamdq.infra.topics.deployment import Deployment
from streamdq.infra.topics.status import MonitorStatus, Status
from streamdq.monitoring import inhibition
from streamdq.monitoring.field_tracker import FieldTracker
from streamdq.monitoring.gauges import MonitorGauges
from streamdq.monitoring.lag_poller import LagPoller
from streamdq.monitoring.recorder import build_measurement
from streamdq.monitoring.scheduled.scheduler import Scheduler
from streamdq.monitoring.state import MonitorState


class IncidentPublisher:
    """Publishes an incident when it opens or closes, and with the next commit after its worst value has changed."""

    def __init__(self, state: MonitorState) -> None:
        self._state = state
        self._pending_incidents: dict[str, Incident] = {}
        self._published_worst_values: dict[str, float | None] = {}  # of open incidents, by id

    @property
    def needs_commit(self) -> bool:
        return bool(self._pending_incidents)

    def add_incidents(self, changed_incidents: list[Incident]) -> None:
        self._pending_incidents |= {incident.id: incident for incident in changed_incidents}

    def build_batch(self, *, is_muted: bool) -> Batch:
        """If `is_muted`, only incidents that are already published are updated."""
        published, trackers = self._published_worst_values, self._state.list_trackers()
        open_incidents = [incident for tracker in trackers for incident in tracker.list_open_incidents()]
        self.add_incidents([incident for incident in open_incidents if published.get(incident.id) != incident.worst])
        updates = list(self._pending_incidents.values())
        if is_muted:
            updates = [incident for incident in updates if incident.id in published]
            open_incidents = [incident for incident in open_incidents if incident.id in published]
        self._published_worst_values = {incident.id: incident.worst for incident in open_incidents}
        return incidents.INCIDENTS.encode(updates)

    def on_commit(self) -> None:
        self._pending_incidents = {}


class StatusPublisher:
    def __init__(
        self,
        topology: Topology,
        deployment: Deployment,
        state: MonitorState,
        scheduler: Scheduler,
        lag_poller: LagPoller,
        field_tracker: FieldTracker,
    ) -> None:
        self._topology, self._cluster_state = topology, deployment.cluster_state
        self._state, self._scheduler = state, scheduler
        self._gauges = MonitorGauges(topology, field_tracker)
        self._lag_poller, self._field_tracker = lag_poller, field_tracker

    def update_gauges(self, now_ms: int, undelivered_counts: dict[str, int]) -> None:
        self._gauges.publish_metrics(self._state, now_ms, undelivered_counts)

    def build_status(self, now_ms: int) -> Status:
        """The status of the gate, without the status of each monitor and the unmatched fields."""
        topology, settings, watermark_ms = self._topology, self._topology.settings, self._state.watermark.time_ms
        return Status(
            gate=settings.gate,
            reported_at=to_datetime(now_ms),
            rules=[rule.name for rule in topology.rules.rules],
            monitors=[monitor.name for monitor in topology.monitors],
            scores=self._state.quality.compute_scores(now_ms),
            source=settings.source or None,
            clean=settings.clean,
            upstream=sorted(topology.upstream),
            quarantine_open=self._lag_poller.open_record_count,
            quarantine_expires_at=self._lag_poller.expires_at,
            quarantine=settings.quarantine,
            lag=self._lag_poller.lag,
            deferred_lag=self._lag_poller.deferred_lag,
            watermark=None if watermark_ms is None else to_datetime(watermark_ms),
            scheduled=self._scheduler.get_next_due_times(),
            rules_fingerprint=topology.rules.fingerprint,
        )

    def build_batch(self, now_ms: int) -> Batch:
        gate_status, evaluators = self.build_status(now_ms), self._state.evaluators.values()
        gate_status.monitor_statuses = [self._build_monitor_status(evaluator, gate_status) for evaluator in evaluators]
        gate_status.unmatched_fields = self._field_tracker.list_fields()
        return status.encode_status(gate_status, status.MaskStatus.from_rules(self._topology.rules))

    def close(self) -> None:
        self._gauges.remove_series()

    def _build_monitor_status(self, evaluator: MonitorEvaluator, gate_status: Status) -> MonitorStatus:
        monitor, watermark_ms = evaluator.monitor, self._state.watermark.time_ms
        inhibiting_gates = []
        if watermark_ms and not monitor.check and evaluator.tracker.has_open_incidents():
            inhibiting_gates = inhibition.find_inhibiting_gates(self._cluster_state, gate_status, monitor, watermark_ms)
        return MonitorStatus(
            name=monitor.name,
            measure=monitor.settings.measure,
            subject=monitor.subject,
            by=monitor.settings.by,
            unit=monitor.unit,
            window_seconds=monitor.window_ms / 1000,
            description=monitor.policy.description,
            learning=evaluator.is_learning,
            latest=build_measurement(evaluator),
            causes=inhibiting_gates,
        )
