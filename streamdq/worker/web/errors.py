"""Converts exceptions to JSON error responses."""

import logging
import traceback

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import BaseModel

from streamdq.core.errors import StreamdqError, Unavailable

log = logging.getLogger(__name__)
_EXTRA_HEADERS = {401: {"WWW-Authenticate": 'Bearer realm="streamdq"'}, 503: {"Retry-After": "1"}}


class Problem(BaseModel):
    """The reason that a request failed, in one line."""

    error: str


class HttpError(StreamdqError):
    """An error with an explicit `status`. `Unavailable` maps to 503, and any other `StreamdqError` to 400."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def build_error_response(status: int, message: str) -> web.Response:
    return web.json_response({"error": message}, status=status, headers=_EXTRA_HEADERS.get(status))


@web.middleware
async def handle_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except HttpError as http_error:
        return build_error_response(http_error.status, str(http_error))
    except StreamdqError as error:
        return build_error_response(503 if isinstance(error, Unavailable) else 400, str(error))
    except web.HTTPError as error:
        response = build_error_response(error.status, error.reason.lower())
        if allowed_methods := error.headers.get("Allow"):
            response.headers["Allow"] = allowed_methods
        return response
    except web.HTTPException, ConnectionError:
        raise
    except Exception as error:
        # The exception's message is not logged, because it may contain a sensitive value.
        log.error("Unexpected %s\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
        return build_error_response(500, f"unexpected {type(error).__name__}; please report it, with the worker's log")
