"""HTTP requests. No redirect is followed, so credentials go only to the configured server."""

import ssl
import time
from collections.abc import Mapping

import urllib3

from streamdq.core.errors import Unavailable
from streamdq.infra.log_filter import suppress_library_logs

MAX_RESPONSE_BYTES = 64_000_000


class DirectClient:
    """Sends requests over pooled connections, without retries. It ignores proxy variables."""

    def __init__(self, timeout_seconds: float, ssl_context: ssl.SSLContext | None = None) -> None:
        self._timeout_seconds = timeout_seconds
        self._pool = urllib3.PoolManager(ssl_context=ssl_context, timeout=timeout_seconds, retries=False)

    def send_request(
        self, method: str, url: str, headers: Mapping[str, str], body: bytes | None = None
    ) -> tuple[int, bytes]:
        """Return the status and the content, which must arrive within the timeout. Raise `OSError` on failure."""
        deadline, content = time.monotonic() + self._timeout_seconds, bytearray()
        try:
            response = self._pool.request(method, url, body, headers=headers, redirect=False, preload_content=False)
            with response:
                while chunk := response.read1(1 << 16):
                    content += chunk
                    if time.monotonic() > deadline:
                        raise TimeoutError("timed out")
                    if len(content) > MAX_RESPONSE_BYTES:
                        raise OSError(f"the response exceeds the limit of {MAX_RESPONSE_BYTES:,} bytes")
                return response.status, bytes(content)
        except urllib3.exceptions.HTTPError as error:
            raise OSError from error


class HttpStatusError(Unavailable):
    """A response with a status of 300 or above."""

    def __init__(self, status: int, service: str) -> None:
        super().__init__(f"HTTP status {status}{'; redirects are not followed' if status < 400 else ''}", service)
        self.status = status


def post_json(service: str, url: str, body: bytes, headers: Mapping[str, str], timeout_seconds: float) -> None:
    """POST to a URL that may contain a secret. Proxy variables and `REQUESTS_CA_BUNDLE` apply; ~/.netrc does not.

    Raise `Unavailable` on failure. Its message names `service` and no part of `url`.
    """
    import requests  # slow to import, and most commands send no POST

    credentials = requests.utils.get_auth_from_url(url)
    # `requests` reads ~/.netrc if `auth` is None, and then replaces the Authorization header.
    auth = credentials if any(credentials) else lambda request: request
    try:
        with suppress_library_logs():
            response = requests.post(
                url,
                data=body,
                headers={"Content-Type": "application/json", "User-Agent": "streamdq", **headers},
                auth=auth,
                timeout=timeout_seconds,
                allow_redirects=False,  # a redirected POST may also become a GET, whose success would hide the loss
                stream=True,  # the response body is never read, so it needs no size limit
            )
            response.close()
    except (OSError, ValueError) as error:
        raise Unavailable(_describe_root_cause(error), service) from None
    if response.status_code >= 300:
        raise HttpStatusError(response.status_code, service)


def _describe_root_cause(error: BaseException) -> str:
    """Return the operating system's message, because the HTTP library's messages contain the URL."""
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, TimeoutError):
            return "timed out"
        if isinstance(cause, OSError) and cause.strerror:
            return getattr(cause, "reason", None) or cause.strerror  # a TLS error's text may name the host
        cause = cause.__cause__ or cause.__context__
    return f"the request failed ({type(error).__name__})"
