"""The OpenAPI document, derived from the endpoints' declarations."""

import inspect
import re
from collections.abc import Iterable
from http import HTTPStatus
from importlib.metadata import version
from typing import Any

import msgspec
from aiohttp import web
from pydantic import TypeAdapter
from pydantic.json_schema import JsonSchemaMode

from streamdq.worker.web.access import Role
from streamdq.worker.web.endpoints import Endpoint
from streamdq.worker.web.errors import Problem

type _Schemas = dict[str | int, Any]  # of one endpoint, keyed by "query", "body", "default" or a response status


def build_openapi_document(endpoints: Iterable[Endpoint], gate_names: list[str]) -> dict[str, Any]:
    documented = [endpoint for endpoint in endpoints if endpoint.tag]
    types_by_key = {
        ((index, part), mode): python_type
        for index, endpoint in enumerate(documented)
        for part, mode, python_type in _iter_endpoint_types(endpoint)
    }
    struct_types = {key: value for key, value in types_by_key.items() if isinstance(value, msgspec.StructMeta)}
    schemas_by_key, shared_schemas = TypeAdapter.json_schemas(
        [(*key, TypeAdapter(python_type)) for key, python_type in types_by_key.items() if key not in struct_types],
        ref_template="#/components/schemas/{model}",
    )
    # The prefix prevents name collisions between msgspec's and pydantic's components.
    struct_schemas, struct_components = msgspec.json.schema_components(
        struct_types.values(), ref_template="#/components/schemas/Json{name}"
    )
    schemas_by_key |= dict(zip(struct_types, struct_schemas, strict=True))
    components = shared_schemas["$defs"] | {f"Json{name}": schema for name, schema in struct_components.items()}
    paths: dict[str, dict[str, Any]] = {}
    for endpoint_index, endpoint in enumerate(documented):
        schemas = {part: schema for ((index, part), _), schema in schemas_by_key.items() if index == endpoint_index}
        query_schema = components[schemas["query"]["$ref"].rpartition("/")[2]] if "query" in schemas else {}
        operation = _build_operation(endpoint, schemas)
        operation["parameters"] = _build_parameters(endpoint.path, query_schema, gate_names)
        paths.setdefault(endpoint.path, {})[endpoint.method.lower()] = operation
    bearer_scheme = {"type": "http", "scheme": "bearer"}
    security_schemes = {
        role.name.lower(): bearer_scheme | {"description": f"The worker's {role.token_variable_name}."}
        for role in (Role.VIEWER, Role.OPERATOR)
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "streamdq", "version": version("streamdq")},
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": security_schemes},
    }


def _iter_endpoint_types(endpoint: Endpoint) -> Iterable[tuple[str | int, JsonSchemaMode, Any]]:
    for part, default_type in (("query", None), ("body", endpoint.request_body_type)):
        if python_type := endpoint.type_hints.get(part, default_type):
            yield part, "validation", python_type
    yield "default", "serialization", Problem
    response_types = {endpoint.status: endpoint.type_hints["return"], **(endpoint.response_types or {})}
    for status, python_type in response_types.items():
        if not (inspect.isclass(python_type) and issubclass(python_type, web.StreamResponse)):
            yield status, "serialization", python_type


def _build_operation(endpoint: Endpoint, schemas: _Schemas) -> dict[str, Any]:
    def build_content(part: str | int) -> dict[str, Any]:
        return {"content": {"application/json": {"schema": schemas[part]}}} if part in schemas else {}

    summary, _, description = (inspect.getdoc(endpoint.handler) or "").partition("\n")
    statuses = {endpoint.status, *(endpoint.response_types or ())}
    return {
        "operationId": endpoint.operation_id or endpoint.handler.__name__,
        "tags": [endpoint.tag],
        "summary": summary,
        "description": description.strip(),
        "security": [{role.name.lower(): []} for role in Role if endpoint.role and role >= endpoint.role],
        **({"requestBody": {"required": True, **build_content("body")}} if "body" in schemas else {}),
        "responses": {
            **{str(status): {"description": HTTPStatus(status).phrase, **build_content(status)} for status in statuses},
            "default": {
                "description": "The request was refused, or a service is down. Only malformed HTTP gets plain text.",
                "content": {**build_content("default")["content"], "text/plain": {}},
            },
        },
    }


def _build_parameters(path: str, query_schema: dict[str, Any], gate_names: list[str]) -> list[dict[str, Any]]:
    path_parameters = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        | ({"examples": {gate: {"value": gate} for gate in gate_names}} if name == "gate" else {})
        for name in re.findall(r"{(\w+)}", path)
    ]
    return path_parameters + [
        {"name": name, "in": "query", "required": name in query_schema.get("required", ()), "schema": schema}
        for name, schema in query_schema.get("properties", {}).items()
    ]
