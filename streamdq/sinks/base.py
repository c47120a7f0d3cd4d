from abc import ABC, abstractmethod
from collections.abc import Sequence

from streamdq.core.errors import Unavailable
from streamdq.core.monitors.incident import Alert
from streamdq.core.settings import Settings
from streamdq.infra.connections import Connections


class AlertRejected(Unavailable):
    """The service rejects the content or size of one alert, so a retry of that alert cannot succeed."""


class Sink(Settings, ABC):
    """An alert destination. A subclass declares its settings as fields, and its docstring is its help text."""

    @abstractmethod
    def send(self, alert: Alert, connections: Connections) -> None:
        """Return once `alert` is accepted. The call must have a timeout. Any error but `AlertRejected` is retried.

        Only the message of a `StreamdqError` is logged, and it must not contain a secret.
        """

    def refresh_alerts(self, firing_alerts: Sequence[Alert], connections: Connections) -> None:
        """Called about once a minute with the firing alerts, for a service in which they would otherwise expire."""
