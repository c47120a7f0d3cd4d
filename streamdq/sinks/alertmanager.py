import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Annotated, override

from pydantic import AfterValidator, Field, PrivateAttr

from streamdq.core.errors import Unavailable
from streamdq.core.monitors.incident import Alert
from streamdq.infra.connections import Connections
from streamdq.sinks import formatting
from streamdq.sinks.base import AlertRejected
from streamdq.sinks.http import HttpSink, Url

# Renewed by each refresh. It is long so that an outage of streamdq does not resolve firing alerts.
ALERT_TTL = timedelta(days=1)


def _validate_label_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError("a label's name may hold only letters, digits and '_', and may not start with a digit")
    if name in ("alertname", "gate", "monitor"):
        raise ValueError("streamdq sets this label itself")
    return name


class Alertmanager(HttpSink):
    """Fires and resolves alerts in Prometheus Alertmanager, labelled with `alertname`, `gate` and `monitor`."""

    urls: list[Url] = Field(min_length=1, max_length=10)
    """Every replica, such as http://localhost:9093. An alert is delivered once any of them accepts it."""
    labels: dict[Annotated[str, AfterValidator(_validate_label_name)], str] = {}
    """Extra labels to route by, such as severity."""

    # Resolved alerts that a replica has not received, by replica index and then by (gate, monitor).
    _undelivered_resolutions: dict[int, dict[tuple[str, str], Alert]] = PrivateAttr(default_factory=dict)

    @override
    def send(self, alert: Alert, connections: Connections) -> None:
        # One unavailable replica must not block later alerts. `refresh_alerts` brings it up to date.
        if len(failures := self._post_to_replicas([alert])) == len(self.urls):
            raise min(failures, key=lambda failure: isinstance(failure, AlertRejected))  # retry if a replica is down

    @override
    def refresh_alerts(self, firing_alerts: Sequence[Alert], connections: Connections) -> None:
        if failures := self._post_to_replicas(firing_alerts):
            raise failures[0]

    def _post_to_replicas(self, alerts: Sequence[Alert]) -> list[Unavailable]:
        failures: list[Unavailable] = []
        for index, url in enumerate(self.urls):
            pending = self._undelivered_resolutions.pop(index, {})
            pending |= {(alert.gate, alert.monitor): alert for alert in alerts}
            if not pending:
                continue
            service = "alertmanager" if len(self.urls) == 1 else f"alertmanager {index + 1} of {len(self.urls)}"
            endpoint = url.get_secret_value().rstrip("/").removesuffix("/api/v2/alerts") + "/api/v2/alerts"
            try:
                self._post_json(service, endpoint, [self._build_payload(alert) for alert in pending.values()], {})
            except AlertRejected as failure:  # a retained resolution would fail every later request
                failures.append(failure)
            except Unavailable as failure:
                failures.append(failure)
                resolutions = {key: alert for key, alert in pending.items() if alert.status == "resolved"}
                self._undelivered_resolutions[index] = resolutions
        return failures

    def _build_payload(self, alert: Alert) -> dict[str, object]:
        now = datetime.now(UTC)
        end_time = now + ALERT_TTL if alert.status == "firing" else min(alert.ended_at or now, now)
        annotations = {
            "summary": formatting.format_summary(alert),  # Alertmanager's templates put it into chats unescaped
            "description": alert.description,
            "owner": alert.owner,
            "runbook_url": alert.runbook,
            "paused": "true" if alert.paused else None,
        }
        labels = {"alertname": f"{alert.gate}/{alert.monitor}", "gate": alert.gate, "monitor": alert.monitor}
        return {
            "labels": self.labels | labels,
            "annotations": {name: text for name, text in annotations.items() if text},
            "startsAt": min(alert.started_at, now, end_time),
            "endsAt": end_time,
        }
