"""Asynchronous results: the caller receives an id, and then polls or long-polls for the result."""

from typing import Annotated, Literal

from aiohttp import web
from pydantic import Field

from streamdq.worker.web.endpoints import ApiModel


class Pending(ApiModel):
    id: str
    status: Literal["pending"] = "pending"


class WaitQuery(ApiModel):
    wait: Annotated[float, Field(ge=0, le=60)] = 0
    """Seconds to wait for a pending result."""


def build_pending_response(result_id: str) -> web.Response:
    return web.json_response(Pending(id=result_id).model_dump(), status=202)
