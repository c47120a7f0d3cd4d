import logging
import re
from typing import Any, override

import apprise
from apprise.plugins.email import NotifyEmail
from apprise.plugins.jira import NotifyJira
from apprise.plugins.opsgenie import NotifyOpsgenie
from apprise.plugins.pagerduty import NotifyPagerDuty, PagerDutyAction
from pydantic import SecretStr, field_validator

from streamdq.core.errors import Unavailable
from streamdq.core.monitors.incident import Alert
from streamdq.infra.connections import Connections
from streamdq.infra.log_filter import suppress_library_logs
from streamdq.sinks import formatting
from streamdq.sinks.base import AlertRejected, Sink
from streamdq.sinks.http import REJECTION_STATUSES


class Apprise(Sink):
    """Email, Slack, PagerDuty, Teams and the other services that Apprise supports."""

    url: SecretStr
    """One Apprise URL, such as slack://TOKEN_A/TOKEN_B/TOKEN_C. Use one file per URL, so retries are independent."""

    @field_validator("url")
    @classmethod
    def _validate_url(cls, url: SecretStr) -> SecretStr:
        services = _load_services(url)
        if len(services) > 1:
            raise ValueError("must be one URL; use a separate sink file for each")
        if not services:
            raise ValueError("is not a URL that Apprise can use; check its scheme and its tokens")
        if isinstance(services[0], NotifyOpsgenie | NotifyJira):
            raise ValueError("use 'type: opsgenie' for this service, since Apprise does not store which alert to close")
        return url

    @override
    def send(self, alert: Alert, connections: Connections) -> None:
        services = _load_services(self.url)
        service = services[0]
        if isinstance(service, NotifyPagerDuty):  # overrides the URL's options, so a recovery resolves the same alert
            service.action, service.dedup = PagerDutyAction.MAP, formatting.compute_deduplication_key(alert)
        with suppress_library_logs() as log_records:
            delivered = services.notify(
                title=formatting.format_title(alert),
                body=formatting.format_body(alert, escape_markup=not isinstance(service, NotifyEmail)),
                body_format=apprise.NotifyFormat.TEXT,  # so that Apprise escapes it for HTML and Markdown
                notify_type=apprise.NotifyType.FAILURE if alert.status == "firing" else apprise.NotifyType.SUCCESS,
            )
        if not delivered:
            warnings = [record for record in log_records if record.levelno >= logging.WARNING]
            if (statuses := list(map(_parse_rejection_status, warnings))) and all(statuses):
                raise AlertRejected(f"{service.service_name} responded with HTTP status {statuses[0]}", "apprise")
            raise Unavailable(f"{service.service_name} did not accept the alert; `apprise -vv` shows why", "apprise")


def _parse_rejection_status(record: logging.LogRecord) -> int | None:
    """Return the status of a rejection, or None for any other failure. Apprise reports a status only in its log."""
    match = re.search(r"\berror=(\d+)\.?$", record.getMessage())
    return int(match[1]) if match and int(match[1]) in REJECTION_STATUSES else None


def _load_services(url: SecretStr) -> Any:
    """Parse `url` without opening a connection."""
    asset = apprise.AppriseAsset(app_id="streamdq", app_desc="streamdq", async_mode=False, http_redirects=False)
    services = apprise.Apprise(asset=asset)
    with suppress_library_logs():
        if not services.add(url.get_secret_value().strip()):
            services.clear()
    return services
