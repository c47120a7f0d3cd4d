from typing import Literal, override

from pydantic import SecretStr

from streamdq.core.monitors.incident import Alert
from streamdq.infra.connections import Connections
from streamdq.sinks import formatting
from streamdq.sinks.http import HeaderValue, HttpSink, Url

_MAX_MESSAGE_LENGTH, _MAX_DESCRIPTION_LENGTH = 130, 15_000


class Opsgenie(HttpSink):
    """Opens an Opsgenie alert, and closes it on recovery by its alias, so a restart in between does not matter."""

    api_key: HeaderValue
    """The key of an API integration."""
    priority: Literal["P1", "P2", "P3", "P4", "P5"] = "P3"
    url: Url = SecretStr("https://api.opsgenie.com")
    """The API's address, if it is not https://api.opsgenie.com."""

    @override
    def send(self, alert: Alert, connections: Connections) -> None:
        url = self.url.get_secret_value().rstrip("/") + "/v2/alerts"
        alias = formatting.compute_deduplication_key(alert)
        text = formatting.format_body(alert)[:_MAX_DESCRIPTION_LENGTH]
        if alert.status == "firing":
            message = formatting.format_title(alert)[:_MAX_MESSAGE_LENGTH]
            body = {"alias": alias, "message": message, "description": text, "priority": self.priority}
        else:
            url, body = f"{url}/{alias}/close?identifierType=alias", {"note": text}
        headers = {"Authorization": f"GenieKey {self.api_key.get_secret_value()}"}
        self._post_json("opsgenie", url, body | {"source": "streamdq"}, headers)
