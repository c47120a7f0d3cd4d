"""The monitors that every gate has without configuration. They measure the gate itself, in wall-clock time."""

from dataclasses import dataclass
from functools import cached_property

from streamdq.core.monitors.incident import Incident
from streamdq.core.monitors.monitor import MonitorPolicy
from streamdq.core.units import to_datetime


@dataclass(frozen=True)
class BuiltinMonitor:
    kind: str  # the label that selects its Prometheus alerting rule
    measure: str
    unit: str
    description: str
    recover_after_ms = 0

    @property
    def name(self) -> str:
        return f"streamdq.{self.kind}"

    @cached_property
    def policy(self) -> MonitorPolicy:
        return MonitorPolicy(
            window_ms=0, interval_ms=0, recover_after_ms=None, description=self.description, owner=None, runbook=None
        )

    def build_incident(self, gate: str, subject: str | None, value: float, cause: str, now_ms: int) -> Incident:
        return Incident(
            gate=gate,
            monitor=self.name,
            group=None,
            measure=self.measure,
            subject=subject,
            unit=self.unit,
            window_seconds=0,
            opened_at=to_datetime(now_ms),
            condition="error",
            worst=value,
            threshold=None,
            records=0,
            error=cause,
        )


SOURCE_EXPIRING = BuiltinMonitor(
    "source_expiring",
    "retention",
    "share",
    "Kafka will delete records that the gate has not read. Raise the source's retention, and resume or scale the gate.",
)
QUARANTINE_EXPIRING = BuiltinMonitor(
    "quarantine_expiring",
    "retention",
    "seconds",
    "Kafka will delete open quarantined records. Replay or discard them, or raise the topic's retention.ms.",
)
SOURCE_LOST = BuiltinMonitor(
    "source_lost",
    "loss",
    "number",
    "The source topic lost records. 'streamdq audit' lists the offsets; have the producers send them again.",
)
ALERTS_DROPPED = BuiltinMonitor(
    "alerts_dropped",
    "delivery",
    "number",
    "A sink did not receive an alert. 'streamdq incidents' lists the incident that it was about.",
)
BUILTIN_MONITORS = (SOURCE_EXPIRING, SOURCE_LOST, QUARANTINE_EXPIRING, ALERTS_DROPPED)
