"""The console's static files. They contain no data, so they require no token: the page prompts for one."""

from pathlib import Path

from aiohttp import web

from streamdq.worker.web.access import Role
from streamdq.worker.web.endpoints import RequestContext, Routes
from streamdq.worker.web.errors import HttpError

routes = Routes()
_CONSOLE_DIRECTORY = Path(__file__).parent / "console"
_CONTENT_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_STATIC_FILES = {
    file.relative_to(_CONSOLE_DIRECTORY).as_posix(): file
    for file in _CONSOLE_DIRECTORY.rglob("*")
    if file.suffix in _CONTENT_TYPES
}


@routes.get("/", Role.ANYONE)
@routes.get("/console/{name:.+}", Role.ANYONE)
def serve_console_file(context: RequestContext, name: str = "index.html") -> web.Response:
    if (file := _STATIC_FILES.get(name)) is None:
        raise HttpError(404, "not found")
    return web.Response(body=file.read_bytes(), content_type=_CONTENT_TYPES[file.suffix], charset="utf-8")
