"""The silencing stage of alerting."""

from streamdq.core.monitors.alerts import Suppression
from streamdq.core.units import to_datetime
from streamdq.infra.topics.control import Controls


def check_silence(controls: Controls, monitor_name: str, now_ms: int) -> Suppression | None:
    """A silence expires in wall-clock time, so `now_ms` must not be the monitor's event time."""
    return Suppression.SILENCED if controls.is_silenced(monitor_name, to_datetime(now_ms)) else None
