import signal
import sys

import psutil
import pytest

from tests.campaign.worker import SupervisedWorker
from tests.harness import wait_until, worker

pytestmark = pytest.mark.services
SERVER_PROGRAM = """
import http.server, os

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()

host, port = os.environ["STREAMDQ_HTTP"].split(":")
http.server.HTTPServer((host, int(port)), Handler).serve_forever()
"""


@pytest.fixture
def supervised_worker(tmp_path):
    with SupervisedWorker([sys.executable, "-c", SERVER_PROGRAM], tmp_path, {}) as process:
        process.start()
        process.wait_until_listening()
        assert process.list_findings() == []
        yield process


def test_an_unresponsive_worker_is_reported_and_restarted(supervised_worker, monkeypatch):
    supervised_worker.send_signal(signal.SIGSTOP)
    with monkeypatch.context() as patch:
        patch.setattr(worker, "TIMEOUT_SECONDS", 0.1)
        wait_until(lambda: supervised_worker.get("/healthz") == (None, ""), "the request times out")
    supervised_worker.wait_until_listening()
    [finding] = supervised_worker.list_findings()
    assert "did not respond to GET /healthz (TimeoutError)" in finding


def test_a_worker_that_exits_is_reported_and_restarted(supervised_worker):
    initial_pid = supervised_worker.pid
    supervised_worker.send_signal(signal.SIGKILL)
    wait_until(lambda: supervised_worker.is_running() and supervised_worker.pid != initial_pid, "it is restarted")
    [finding] = supervised_worker.list_findings()
    assert "exited unexpectedly with status -9" in finding


def test_a_worker_that_ignores_sigterm_is_reported_and_killed(supervised_worker, monkeypatch):
    supervised_worker.send_signal(signal.SIGSTOP)
    wait_until(lambda: psutil.Process(supervised_worker.pid).status() == psutil.STATUS_STOPPED, "it is suspended")
    monkeypatch.setattr(worker, "TIMEOUT_SECONDS", 0.1)
    supervised_worker.stop()
    assert not supervised_worker.is_running()
    [finding] = supervised_worker.list_findings()
    assert "did not exit after SIGTERM" in finding
