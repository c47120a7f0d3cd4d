"""A client for the read-only part of the Schema Registry's HTTP API."""

import logging
import ssl
from collections.abc import Mapping
from functools import partial
from typing import Any
from urllib.parse import quote, unquote, urlencode
from uuid import UUID

import msgspec
import urllib3
from urllib3.exceptions import HTTPError

from streamdq.core.errors import StreamdqError, Unavailable, format_suggestion
from streamdq.infra.http import DirectClient

type SchemaId = int | UUID

log = logging.getLogger(__name__)

_PAGE_SIZE = 200
_DEFAULT_CONTEXT = "."
_UNSUPPORTED_STATUSES = (400, 403, 404, 405, 501)
_NOT_FOUND_ERROR_CODES = (40401, 40402, 40403)  # subject, version, schema
_SUPPORTED_PROPERTIES = (
    "url",
    "timeout",
    "basic.auth.user.info",
    "bearer.auth.token",
    "bearer.auth.logical.cluster",
    "bearer.auth.identity.pool.id",
    "ssl.ca.location",
    "ssl.certificate.location",
    "ssl.key.location",
    "ssl.key.password",
)


class SchemaReference(msgspec.Struct, frozen=True):
    name: str
    subject: str
    version: int


class RegisteredSchema(msgspec.Struct, rename="camel"):
    schema: str
    schema_type: str | None = None  # absent for Avro
    references: list[SchemaReference] | None = None


class _SchemaListEntry(msgspec.Struct):
    id: int
    guid: UUID | None = None


class _ContextId(msgspec.Struct):
    context: str
    id: int


class _SubjectVersion(msgspec.Struct):
    subject: str


class _ErrorResponse(msgspec.Struct):
    error_code: int = 0


class RegistryClient:
    """Raises `Unavailable` unless the registry itself returns a schema or reports that it does not exist."""

    def __init__(self, properties: Mapping[str, str]) -> None:
        for name in properties:
            if name not in _SUPPORTED_PROPERTIES:
                suggestion = format_suggestion(name, _SUPPORTED_PROPERTIES)
                raise StreamdqError(f"unknown registry setting '{name}'{suggestion}")
        self._servers = [_parse_server_url(url.strip(), properties) for url in properties["url"].split(",")]
        timeout_seconds = _parse_timeout_seconds(properties.get("timeout", "5"))
        self._client = DirectClient(timeout_seconds, _create_ssl_context(properties))

    def fetch_schema(self, schema_id: SchemaId, query: Mapping[str, str]) -> RegisteredSchema | None:
        return self._find_schema(f"schemas/{'ids' if isinstance(schema_id, int) else 'guids'}/{schema_id}", query)

    def fetch_referenced_schema(self, reference: SchemaReference, query: Mapping[str, str]) -> RegisteredSchema | None:
        path = f"subjects/{quote(reference.subject, safe='')}/versions/{reference.version}"
        return self._find_schema(path, {**query, "deleted": "true"})

    def list_versions(self, schema_id: SchemaId) -> dict[str, list[int]]:
        """Return the version numbers of each subject that has the schema, in ascending order."""
        fetch_list = partial(self._fetch_optional_list, schema_id)
        if isinstance(schema_id, UUID):
            entries = fetch_list(f"schemas/guids/{schema_id}/ids", list[_ContextId])
            ids = [entry.id for entry in entries if len(entries) == 1 or entry.context == _DEFAULT_CONTEXT]
            return self.list_versions(ids[0]) if ids else {}
        subjects = {entry.subject for entry in fetch_list(f"schemas/ids/{schema_id}/versions", list[_SubjectVersion])}
        return {
            subject: sorted(fetch_list(f"subjects/{quote(subject, safe='')}/versions", list[int]))
            for subject in sorted(subjects)
        }

    def fetch_latest_id(self, subject: str) -> int | None:
        """Return None if the registry has no such subject."""
        status, body = self._send_get(f"subjects/{quote(subject, safe='')}/versions/latest", {})
        if status == 404 and _parse_error_code(body) in _NOT_FOUND_ERROR_CODES:
            return None
        return _parse_response(status, body, _SchemaListEntry).id

    def list_schema_ids(self) -> set[SchemaId] | None:
        """Return None if the registry does not support or allow listing schemas."""
        ids: set[SchemaId] = set()
        offset, previous_body = 0, None
        while True:
            status, body = self._send_get("schemas", {"deleted": "true", "offset": offset, "limit": _PAGE_SIZE})
            if status in _UNSUPPORTED_STATUSES or body == previous_body:  # a repeated page: `offset` is ignored
                return None
            if not (page := _parse_response(status, body, list[_SchemaListEntry])):
                return ids
            ids.update(schema_id for entry in page for schema_id in (entry.id, entry.guid) if schema_id is not None)
            offset, previous_body = offset + len(page), body

    def _fetch_optional_list(self, schema_id: SchemaId, path: str, response_type: type[list[Any]]) -> list[Any]:
        """Return an empty list if the registry serves `schema_id`, but does not have, support or allow `path`."""
        status, body = self._send_get(path, {"deleted": "true"})
        if status in _UNSUPPORTED_STATUSES:
            self.fetch_schema(schema_id, {})  # raises in an outage, when a proxy or a registry refuses every path
            status, body = self._send_get(path, {"deleted": "true"})  # the outage may have just ended
        if status in _UNSUPPORTED_STATUSES:
            log.warning("the registry answers %s with HTTP status %d, so Avro aliases may not apply", path, status)
            return []
        return _parse_response(status, body, response_type)

    def _find_schema(self, path: str, query: Mapping[str, str]) -> RegisteredSchema | None:
        status, body = self._send_get(path, query)
        if status == 404 and _parse_error_code(body) in _NOT_FOUND_ERROR_CODES:
            return None
        if status == 404 and path.startswith("schemas/guids/") and self._is_guid_route_missing():
            return None
        return _parse_response(status, body, RegisteredSchema)  # any other 404: a wrong URL, or a proxy with no backend

    def _is_guid_route_missing(self) -> bool:
        """Distinguish a registry without the GUID route from another server, or a registry that has just recovered."""
        status, _ = self._send_get("schemas/types", {})
        return status == 200 and _parse_error_code(self._send_get(f"schemas/guids/{UUID(int=0)}", {})[1]) == 404

    def _send_get(self, path: str, query: Mapping[str, Any]) -> tuple[int, bytes]:
        url, headers = self._servers[0]
        request_url = f"{url}/{path}?{urlencode(query)}".removesuffix("?")
        try:
            status, body = self._client.send_request("GET", request_url, headers)
            if status < 500:
                return status, body
            cause = f"HTTP status {status}"
        except OSError as error:
            cause = _describe_root_cause(error)
        self._servers.append(self._servers.pop(0))  # the caller's next attempt goes to the next server
        raise Unavailable(f"{url}: {cause}", "registry")


def _parse_response[Response](status: int, body: bytes, response_type: type[Response]) -> Response:
    if status != 200:
        hint = "; check the credentials" if status in (401, 403) else "; check the URL" if status < 405 else ""
        raise Unavailable(f"HTTP status {status}{hint}", "registry")
    try:
        return msgspec.json.decode(body, type=response_type)
    except ValueError, msgspec.MsgspecError, RecursionError:
        raise Unavailable("the response is not a schema registry response; check the URL", "registry") from None


def _parse_error_code(body: bytes) -> int:
    try:
        return _parse_response(200, body, _ErrorResponse).error_code
    except Unavailable:
        return 0


def _describe_root_cause(error: BaseException) -> str:
    while inner_error := error.__cause__ or next((value for value in error.args if isinstance(value, Exception)), None):
        error = inner_error
    return getattr(error, "strerror", None) or str(error)


def _parse_server_url(url_text: str, properties: Mapping[str, str]) -> tuple[str, dict[str, str]]:
    """Return the URL without its credentials, and the request headers."""
    try:
        url = urllib3.util.parse_url(url_text)
    except HTTPError:  # its message quotes the password
        url = urllib3.util.Url()
    if url.scheme not in ("http", "https") or not url.host or url.query or url.fragment or "@" in (url.path or ""):
        raise StreamdqError("the registry's address must be a URL, such as http://localhost:8081")
    user_info = properties.get("basic.auth.user.info") or unquote(url.auth or "")
    token = properties.get("bearer.auth.token")
    if user_info and token:
        raise StreamdqError("give the registry either a user and password or a bearer token, not both")
    headers = {
        "accept": "application/vnd.schemaregistry.v1+json, application/json",
        "authorization": token and f"Bearer {token}",
        "target-sr-cluster": properties.get("bearer.auth.logical.cluster"),
        "confluent-identity-pool-id": properties.get("bearer.auth.identity.pool.id"),
        **urllib3.make_headers(basic_auth=user_info or None, basic_auth_encoding="utf-8"),
    }
    nonempty_headers = {name: value for name, value in headers.items() if value}
    if not all(value.isascii() and value.isprintable() for value in nonempty_headers.values()):
        raise StreamdqError("the registry's bearer.auth settings must be printable ASCII")
    return url._replace(auth=None).url.rstrip("/"), nonempty_headers


def _parse_timeout_seconds(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal() or not 0 < float(text) <= 300:
        raise StreamdqError("the registry's timeout must be a number of seconds, above 0 and up to 300")
    return float(text)


def _create_ssl_context(properties: Mapping[str, str]) -> ssl.SSLContext:
    property_names = "ssl.ca.location"
    try:
        context = ssl.create_default_context(cafile=properties.get("ssl.ca.location"))
        property_names = "ssl.certificate.location, ssl.key.location or ssl.key.password"
        if "ssl.certificate.location" in properties or "ssl.key.location" in properties:
            context.load_cert_chain(
                properties.get("ssl.certificate.location", ""),
                properties.get("ssl.key.location"),
                lambda: properties.get("ssl.key.password", ""),  # otherwise OpenSSL would prompt for one
            )
    except OSError as error:
        raise StreamdqError(f"cannot use the registry's {property_names}: {error.strerror}") from None
    return context
