"""Declares endpoints. The route, authorization, parsing and OpenAPI entry are all derived from one declaration.

    @routes.post("/v1/gates/{gate}/actions", Role.OPERATOR)
    def create_action(context: RequestContext, gate: str, body: NewAction) -> Action:
        '''The first line is the summary, and the rest the description.'''

`context` is followed by the path parameters, as strings, and optionally `query` and `body`, each an `ApiModel`. The
result is sent as JSON, unless it is an aiohttp response. A plain function runs in a thread; a coroutine must not block.
Give a slow endpoint its own `concurrency_limit`, or it delays the other endpoints of its role.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, get_origin, get_type_hints

import msgspec
from aiohttp import web
from pydantic import BaseModel, ConfigDict, TypeAdapter

from streamdq.core.errors import ConfigError
from streamdq.core.settings import Settings, prefix_config_errors
from streamdq.infra.kafka.cluster import Cluster
from streamdq.worker.web.access import Role
from streamdq.worker.web.admission import ACTION_LIMIT, PAGE_LIMIT, READ_LIMIT, ConcurrencyLimit
from streamdq.worker.web.context import AppContext
from streamdq.worker.web.errors import HttpError

type _Handler = Callable[..., Any]
_DEFAULT_LIMITS = {Role.ANYONE: PAGE_LIMIT, Role.VIEWER: READ_LIMIT, Role.OPERATOR: ACTION_LIMIT}


class ApiModel(Settings):
    """A query, body or response. Unknown keys are rejected, and field docstrings appear in the OpenAPI document."""

    model_config = ConfigDict(json_schema_serialization_defaults_required=True)


@dataclass(frozen=True)
class RequestContext:
    app: AppContext
    request: web.Request
    role: Role

    @property
    def cluster(self) -> Cluster:
        return self.app.deployment.cluster

    async def read_body(self) -> bytes:
        return await self.app.admission_controller.read_body(self.request)


@dataclass(frozen=True)
class Endpoint:
    method: str
    path: str
    role: Role
    handler: _Handler
    tag: str | None
    concurrency_limit: ConcurrencyLimit
    status: int = 200
    # These affect only the OpenAPI document.
    operation_id: str | None = None  # defaults to the name of `handler`
    request_body_type: Any = None  # for a `handler` that reads the body itself
    response_types: dict[int, Any] | None = None  # by status, for a `handler` that builds its own responses

    @cached_property
    def type_hints(self) -> dict[str, Any]:
        return get_type_hints(self.handler, include_extras=True)

    @cached_property
    def _response_adapter(self) -> TypeAdapter[Any]:
        return TypeAdapter(self.type_hints["return"])

    async def handle_request(self, context: RequestContext) -> web.StreamResponse:
        with context.app.admission_controller.acquire_slot(self.concurrency_limit):
            body = await context.read_body() if "body" in self.type_hints else b""
            if inspect.iscoroutinefunction(self.handler):
                return self._to_response(await self._invoke_handler(context, body))
            return await context.app.admission_controller.run_in_thread(
                self.concurrency_limit, lambda: self._to_response(self._invoke_handler(context, body))
            )

    def _invoke_handler(self, context: RequestContext, body: bytes) -> Any:
        arguments: dict[str, Any] = dict(context.request.match_info)
        try:
            if model := self.type_hints.get("query"):
                request = context.request
                arguments["query"] = _parse_query(model, request) if request.query_string else _get_default_query(model)
            if model := self.type_hints.get("body"):
                with prefix_config_errors("body"):
                    arguments["body"] = model.model_validate_json(body or b"{}")
        except ConfigError as error:
            raise HttpError(400, f"{'.'.join(str(key)[:100] for key in error.key_path)}: {error}") from None
        return self.handler(context, **arguments)

    def _to_response(self, result: Any) -> web.StreamResponse:
        if isinstance(result, web.StreamResponse):
            return result
        is_struct = isinstance(result, msgspec.Struct)  # the type of the results that the CLI prints with --json
        body = _encode_json(result) if is_struct else self._response_adapter.dump_json(result, by_alias=True)
        return web.Response(body=body, status=self.status, content_type="application/json")


_encode_json = msgspec.json.Encoder(decimal_format="number").encode


class Routes:
    """The endpoints with one OpenAPI `tag`. Those without a tag, such as pages, are omitted from the document."""

    def __init__(self, tag: str | None = None, prefix: str = "") -> None:
        self.endpoints: list[Endpoint] = []
        self._tag, self._prefix = tag, prefix

    def get(self, path: str, role: Role, **options: Any) -> Callable[[_Handler], _Handler]:
        return self._add_route("GET", path, role, **options)

    def post(self, path: str, role: Role, **options: Any) -> Callable[[_Handler], _Handler]:
        return self._add_route("POST", path, role, **options)

    def _add_route(self, method: str, path: str, role: Role, **options: Any) -> Callable[[_Handler], _Handler]:
        options.setdefault("concurrency_limit", _DEFAULT_LIMITS[role])

        def register_handler(handler: _Handler) -> _Handler:
            self.endpoints.append(Endpoint(method, self._prefix + path, role, handler, self._tag, **options))
            return handler

        return register_handler


def _parse_query(model: type[BaseModel], request: web.Request) -> BaseModel:
    """A list parameter is passed by repeating its name."""
    fields = model.model_fields.items()
    list_names = {field.alias or name for name, field in fields if get_origin(field.annotation) is list}
    values = {key: request.query.getall(key) if key in list_names else value for key, value in request.query.items()}
    with prefix_config_errors("query"):
        return model.model_validate(values)


@cache
def _get_default_query(model: type[BaseModel]) -> BaseModel:
    with prefix_config_errors("query"):
        return model.model_validate({})
