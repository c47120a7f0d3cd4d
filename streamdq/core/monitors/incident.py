"""Incidents and alerts as they are stored and sent, format version 1."""

from datetime import datetime
from typing import Literal

from msgspec import Struct

from streamdq.core.monitors.monitor import format_measurement
from streamdq.core.units import format_duration

Condition = Literal["min", "max", "change", "anomaly", "error"]
_BOUND_LABELS = {"min": "minimum of", "max": "maximum of", "change": "allowed change to"}


class Incident(Struct, kw_only=True):
    """One group of one monitor, from its first breach until it recovers."""

    version: int = 1
    gate: str
    monitor: str
    group: str | None  # None for a monitor of the whole topic
    measure: str
    subject: str | None  # the field or rule that is measured
    unit: str
    window_seconds: float
    opened_at: datetime
    closed_at: datetime | None = None
    # The next five fields describe the worst evaluation.
    condition: Condition
    worst: float | None
    threshold: float | None
    records: int
    interval: tuple[float, float] | None = None  # of a sampled rate, at 95% confidence
    error: str | None = None
    owner: str | None = None
    runbook: str | None = None
    check: str | None = None  # the scheduled check; None for a monitor of the gate's records

    @property
    def id(self) -> str:
        return f"{self.gate}/{self.monitor}/{self.opened_at.isoformat()}/{self.group or ''}"

    def format_summary(self) -> str:
        """Such as `fail_rate for news.example over 1m was 12%, above the maximum of 5%`."""
        description = self.measure + (f" of {self.subject}" if self.subject else "")
        description += "" if self.group is None else f" for {self.group}"
        if self.worst is None or self.threshold is None:
            return str(self.error) if self.check and self.group is None else f"{description}: {self.error}"
        worst, threshold = (format_measurement(value, self.unit) for value in (self.worst, self.threshold))
        if self.interval:
            worst += " ({} to {})".format(*(format_measurement(endpoint, self.unit) for endpoint in self.interval))
        bound = _BOUND_LABELS.get(self.condition, "expected")
        direction = "above" if self.worst > self.threshold else "below"
        description += f" over {format_duration(self.window_seconds * 1000)}" if self.window_seconds else ""
        return f"{description} was {worst}, {direction} the {bound} {threshold}"


class Alert(Struct, kw_only=True):
    """A notification that a monitor is in breach, or that all of its groups have recovered."""

    version: int = 1
    id: str  # the same for an alert and its recovery, and for any repeated delivery
    status: Literal["firing", "resolved"]
    gate: str
    monitor: str
    summary: str  # one line; it may quote a group, which is text from the data
    started_at: datetime
    ended_at: datetime | None = None
    broken_groups: int
    total_groups: int
    incidents: list[Incident]  # the worst few
    paused: bool = False  # the monitor pauses the gate
    description: str | None = None
    owner: str | None = None
    runbook: str | None = None
