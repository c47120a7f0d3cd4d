"""Endpoints that validate records: synchronously, or as an event whose response is fetched later."""

from typing import Annotated, Any

import msgspec
from aiohttp import web
from pydantic import Field

from streamdq.config.topology import ValidationTopics
from streamdq.core.batch import Headers
from streamdq.core.json_depth import check_depth
from streamdq.core.verdicts import Verdict
from streamdq.gate.validation.messages import ValidationResponse, parse_event_time_ms
from streamdq.gate.validation.publisher import RecordTooLargeError
from streamdq.gate.validation.response_cache import ResponseExpiredError
from streamdq.gate.validation.service import ValidationRequest
from streamdq.worker.web.access import Role
from streamdq.worker.web.admission import RESPONSE_POLL_LIMIT, VALIDATION_LIMIT
from streamdq.worker.web.endpoints import ApiModel, RequestContext, Routes
from streamdq.worker.web.errors import HttpError
from streamdq.worker.web.long_poll import Pending, WaitQuery, build_pending_response

routes = Routes("Validation")
MAX_RECORDS = 10_000
_MAX_REQUEST_BYTES = 16 * 2**20
_MAX_VIOLATIONS = 1_000_000  # in one response, which is about 60 MB
_Record = dict[str, Any]
_split_json_array = msgspec.json.Decoder(list[msgspec.Raw]).decode


class Envelope(ApiModel):
    key: str | None = None
    """The record's Kafka key, for rules on `$key`."""
    header: Annotated[list[Annotated[str, Field(pattern=r"^[^:\x00]+:")]], Field(max_length=100)] = []
    """One of the record's Kafka headers, as NAME:VALUE. Repeat it for more."""

    def to_bytes(self) -> tuple[bytes | None, Headers]:
        pairs = [header_text.partition(":") for header_text in self.header]
        return None if self.key is None else self.key.encode(), [(name, value.encode()) for name, _, value in pairs]


@routes.post(
    "/v1/gates/{gate}/validate",
    Role.VIEWER,
    concurrency_limit=VALIDATION_LIMIT,
    request_body_type=_Record | Annotated[list[_Record], Field(max_length=MAX_RECORDS)],
    operation_id="validate",
)
async def validate_records(context: RequestContext, gate: str, query: Envelope) -> Verdict | list[Verdict]:
    """The verdict that the gate would give a record now, or a list of verdicts for a list of records.

    No id is claimed. Send `Content-Type: application/octet-stream` for one record in the gate's format.
    """
    context.app.get_gate(gate)
    body, as_json = await context.read_body(), _is_json(context)
    is_list = as_json and body.lstrip().startswith(b"[")
    request = ValidationRequest(_split_records(body) if is_list else [body], *query.to_bytes(), as_json)
    if request.size_bytes > _MAX_REQUEST_BYTES:
        limit_text = f"{_MAX_REQUEST_BYTES // 2**20} MiB"
        raise HttpError(413, f"with the key and headers on each, the records are over {limit_text}; send fewer at once")
    verdicts = await context.app.validation_service.validate_request(gate, request)
    if (violation_count := sum(len(verdict.violations) for verdict in verdicts)) > _MAX_VIOLATIONS:
        cause = f"a response may have at most {_MAX_VIOLATIONS:,} violations"
        raise HttpError(413, f"{cause}, and these records have {violation_count:,} violations; send fewer at once")
    if (unchecked_count := sum(len(verdict.unchecked) for verdict in verdicts)) > _MAX_VIOLATIONS:
        cause = f"a response may list at most {_MAX_VIOLATIONS:,} unchecked rules"
        raise HttpError(413, f"{cause}, and these records have {unchecked_count:,}; send fewer at once")
    return verdicts if is_list else verdicts[0]


@routes.post(
    "/v1/gates/{gate}/events", Role.VIEWER, concurrency_limit=VALIDATION_LIMIT, status=202, request_body_type=_Record
)
async def publish_event(context: RequestContext, gate: str, query: Envelope) -> Pending:
    """Publish one record to the gate's request topic, and get the event id with which to fetch the response."""
    publisher, _ = context.app.validation_service.get_event_clients(_get_validation_topics(context, gate))
    key, headers = query.to_bytes()
    body = await context.read_body()
    try:
        event_id = await publisher.publish_event(gate, key, body, headers, as_json=_is_json(context))
    except RecordTooLargeError as error:
        raise HttpError(413, str(error)) from None
    return Pending(id=event_id)


@routes.get(
    "/v1/gates/{gate}/events/{event}",
    Role.VIEWER,
    concurrency_limit=RESPONSE_POLL_LIMIT,
    response_types={200: ValidationResponse, 202: Pending},
    operation_id="fetch_answer",
)
async def fetch_event_response(
    context: RequestContext, gate: str, event: str, query: WaitQuery
) -> ValidationResponse | web.Response:
    """The response to an event, from any worker. 202 while it is pending, and 410 once it has expired."""
    _, response_cache = context.app.validation_service.get_event_clients(_get_validation_topics(context, gate))
    if parse_event_time_ms(event) is None:
        raise HttpError(404, "that is not the id of an event")
    try:
        response = await response_cache.fetch_response(event, query.wait)
    except ResponseExpiredError as error:
        raise HttpError(410, str(error)) from None
    if response and response.gate != gate:
        raise HttpError(404, f"the event belongs to a gate other than {gate}")
    return response or build_pending_response(event)


def _is_json(context: RequestContext) -> bool:
    """Treat every content type but application/octet-stream as JSON, because `curl -d` declares a form."""
    return context.request.content_type != "application/octet-stream" or "Content-Type" not in context.request.headers


def _split_records(body: bytes) -> list[bytes]:
    """Return the original bytes of each element, because a sampled rule hashes them."""
    try:
        records = _split_json_array(check_depth(body))
    except (msgspec.MsgspecError, ValueError) as error:
        raise HttpError(400, f"the list of records cannot be read: {error}") from None
    if len(records) > MAX_RECORDS:
        raise HttpError(413, f"a request may have at most {MAX_RECORDS:,} records, and this one has {len(records):,}")
    return list(map(bytes, records))


def _get_validation_topics(context: RequestContext, gate_name: str) -> ValidationTopics:
    if topics := context.app.get_gate(gate_name).settings.validation:
        return topics
    example = "validation: {requests: TOPIC, responses: TOPIC}"
    raise HttpError(409, f"{gate_name} has no request topic; add '{example}' to its topology")
