"""Authentication and authorization of HTTP requests."""

import hmac
import ipaddress
import os
import re
from dataclasses import dataclass, field
from enum import IntEnum
from functools import lru_cache
from typing import Self

from aiohttp import web

from streamdq.core.errors import StreamdqError
from streamdq.worker.web.errors import HttpError


class Role(IntEnum):
    """Each role includes the permissions of the lower roles."""

    ANYONE = 0
    VIEWER = 1  # reads and validates
    OPERATOR = 2  # also changes state

    @property
    def token_variable_name(self) -> str:
        return f"STREAMDQ_{self.name}_TOKEN"


@dataclass(frozen=True)
class AccessPolicy:
    """Without tokens, a caller is an OPERATOR if the worker listens on loopback, and has no permissions otherwise."""

    is_loopback: bool
    tokens: dict[Role, bytes] = field(default_factory=dict, repr=False)

    @classmethod
    def from_environment(cls, address: str) -> Self:
        tokens = {}
        for role in (Role.VIEWER, Role.OPERATOR):
            variable = role.token_variable_name
            if token := os.environ.get(variable, "").strip():
                if not re.fullmatch("[!-~]+", token):
                    raise StreamdqError(f"{variable} may contain only printable ASCII characters, and no spaces")
                tokens[role] = token.encode()
        if len(set(tokens.values())) < len(tokens):
            raise StreamdqError("STREAMDQ_VIEWER_TOKEN and STREAMDQ_OPERATOR_TOKEN must differ")
        return cls(_is_loopback(address), tokens)

    @property
    def allows_unauthenticated(self) -> bool:
        return self.is_loopback and not self.tokens

    def authorize_request(self, request: web.Request, required_role: Role) -> Role:
        """Return the caller's role. Raise `HttpError` if it is below `required_role`, or the origin is untrusted."""
        if self.allows_unauthenticated and not _is_loopback(request.headers.get("Host", "localhost")):
            # DNS rebinding: a web page can resolve its host name to 127.0.0.1, but cannot change the Host header.
            raise HttpError(403, "the Host header names another site; use localhost, or set the tokens")
        role = self._authenticate_request(request)
        if required_role is Role.ANYONE:
            return role
        if _is_cross_site(request):
            raise HttpError(403, "requests from other sites are refused")
        if role >= required_role:
            return role
        status = 401 if role is Role.ANYONE else 403
        message = f"the {required_role.name.lower()} token is required"
        if all(configured_role < required_role for configured_role in self.tokens):
            # console/main.js matches "is not configured".
            raise HttpError(status, f"{message}, but is not configured; set {required_role.token_variable_name}")
        raise HttpError(status, f"{message}; send it as 'Authorization: Bearer TOKEN'")

    def _authenticate_request(self, request: web.Request) -> Role:
        if self.allows_unauthenticated:
            return Role.OPERATOR
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        presented_token = token.strip().encode(errors="replace") if scheme.lower() == "bearer" else b""
        for role, expected_token in self.tokens.items():
            if hmac.compare_digest(presented_token, expected_token):
                return role
        return Role.ANYONE


@lru_cache(maxsize=32)
def _is_loopback(address: str) -> bool:
    host = re.sub(r":[0-9]+$", "", address).strip("[]").lower()
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _is_cross_site(request: web.Request) -> bool:
    """Browsers send `Sec-Fetch-Site`, `Origin` or both. Other clients send neither."""
    if fetch_site := request.headers.get("Sec-Fetch-Site"):
        return fetch_site not in ("same-origin", "none")
    origin = request.headers.get("Origin")
    return origin is not None and origin.partition("://")[2] != request.headers.get("Host")
