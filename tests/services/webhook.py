"""A local HTTP server that records POST requests."""

import json
import threading
from contextlib import contextmanager, suppress
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple, override

from tests.services.server import HOST


class RecordedRequest(NamedTuple):
    path: str
    headers: Message
    json: Any
    status: int  # of the response


class Webhook(ThreadingHTTPServer):
    def __init__(self):
        super().__init__((HOST, 0), _Handler)
        self.url = f"http://{HOST}:{self.server_port}"
        self.status, self.response_headers = 200, {}
        self.get_status = lambda body: self.status
        self.requests = []
        self.responses_enabled = threading.Event()  # requests block while it is cleared
        self.responses_enabled.set()

    @property
    def accepted_payloads(self):
        """The JSON of each request that got a 2xx response."""
        return [request.json for request in self.requests if request.status < 300]


@contextmanager
def run_webhook():
    with Webhook() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.responses_enabled.set()
            server.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.responses_enabled.wait()
        status = self.server.get_status(body)
        self.server.requests.append(RecordedRequest(self.path, self.headers, body, status))
        with suppress(OSError):  # the client may have timed out
            self.send_response(status)
            for name, value in {"Content-Length": "2", **self.server.response_headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"ok")

    @override
    def log_message(self, *_):
        pass
