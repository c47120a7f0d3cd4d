import re
from typing import Annotated, override

from pydantic import AfterValidator

from streamdq.core.monitors.incident import Alert
from streamdq.infra.connections import Connections
from streamdq.sinks import formatting
from streamdq.sinks.http import HeaderValue, HttpSink, Url


def _validate_header_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_.-]+", name):
        raise ValueError("a header's name may hold only letters, digits, '.', '_' and '-'")
    if name.lower() in ("idempotency-key", "content-length", "transfer-encoding"):
        raise ValueError("streamdq sets this header itself")
    return name


class Webhook(HttpSink):
    """Posts each alert as JSON. A repeated delivery has the same `Idempotency-Key` header."""

    url: Url
    """Where to post. A user and password in it are sent as basic authentication."""
    headers: dict[Annotated[str, AfterValidator(_validate_header_name)], HeaderValue] = {}
    """Extra headers, such as Authorization."""

    @override
    def send(self, alert: Alert, connections: Connections) -> None:
        headers = {name: value.get_secret_value() for name, value in self.headers.items()}
        headers["Idempotency-Key"] = f"{formatting.compute_deduplication_key(alert)}-{alert.status}"
        self._post_json("webhook", self.url.get_secret_value(), alert, headers)
