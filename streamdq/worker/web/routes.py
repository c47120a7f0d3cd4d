"""Every endpoint that the worker serves."""

from typing import Any

from streamdq.worker.web import actions, form, health, pages, quarantine, rulesets, runs, status, validate
from streamdq.worker.web.access import Role
from streamdq.worker.web.endpoints import ApiModel, RequestContext, Routes
from streamdq.worker.web.openapi import build_openapi_document

about_routes = Routes("About")


class Caller(ApiModel):
    role: str
    """`viewer` or `operator`."""


@about_routes.get("/v1/whoami", Role.VIEWER, operation_id="whoami")
async def get_caller(context: RequestContext) -> Caller:
    """The role of this request's token."""
    return Caller(role=context.role.name.lower())


@about_routes.get("/openapi.json", Role.VIEWER, operation_id="openapi")
def get_openapi_document(context: RequestContext) -> dict[str, Any]:
    """This document."""
    return build_openapi_document(ENDPOINTS, list(context.app.running_gates))


_MODULES = (validate, rulesets, status, actions, quarantine, runs, form, health, pages)
ENDPOINTS = about_routes.endpoints + [endpoint for module in _MODULES for endpoint in module.routes.endpoints]
