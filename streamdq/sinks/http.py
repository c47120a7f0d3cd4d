"""The base class and setting types of HTTP sinks."""

import re
from collections.abc import Mapping
from typing import Annotated
from urllib.parse import urlsplit

import msgspec
import requests
from pydantic import AfterValidator, Field, SecretStr

from streamdq.core.units import MINUTE_MS, SECOND_MS, Duration
from streamdq.infra.http import HttpStatusError, post_json
from streamdq.sinks.base import AlertRejected, Sink

REJECTION_STATUSES = (400, 413, 422)  # these refer to the body; any other status would also apply to later alerts


def _validate_http_url(secret: SecretStr) -> SecretStr:
    url = secret.get_secret_value()
    try:
        requests.PreparedRequest().prepare_url(url, None)
        is_valid = urlsplit(url).scheme in ("http", "https") and not re.search(r"\s", url)
    except ValueError:  # its message quotes the URL
        is_valid = False
    if not is_valid:
        raise ValueError("must be an http:// or https:// URL, with no spaces")
    return secret


def _validate_header_value(secret: SecretStr) -> SecretStr:
    value = secret.get_secret_value().strip()  # a secret from a file often ends in a newline
    if not re.fullmatch(r"[ -~]+", value):
        raise ValueError("must be one line of printable ASCII")
    return SecretStr(value)


def _validate_timeout(timeout_ms: int) -> int:
    if not 0 < timeout_ms <= MINUTE_MS:
        raise ValueError("must be above 0 and at most 1m")
    return timeout_ms


Url = Annotated[SecretStr, AfterValidator(_validate_http_url)]
HeaderValue = Annotated[SecretStr, AfterValidator(_validate_header_value)]


class HttpSink(Sink):
    timeout: Annotated[Duration, AfterValidator(_validate_timeout)] = Field(default_factory=lambda: 10 * SECOND_MS)
    """The timeout for connecting, and then for the response. The default is 10s."""

    def _post_json(self, service: str, url: str, body: object, headers: Mapping[str, str]) -> None:
        """Errors name `service` and no part of `url`."""
        try:
            post_json(service, url, msgspec.json.encode(body), headers, self.timeout / SECOND_MS)
        except HttpStatusError as error:
            if error.status in REJECTION_STATUSES:
                raise AlertRejected(error.cause, service) from None
            raise
