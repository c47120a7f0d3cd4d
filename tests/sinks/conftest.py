import json

import pytest

from streamdq.config.sinks import load_sink
from tests.services.server import HOST
from tests.services.smtp import run_smtp_server
from tests.services.webhook import run_webhook


@pytest.fixture
def sink_factory(tmp_path):
    """Returns a function that writes a sink file with the given settings and loads it."""

    def create_sink(sink_type, **settings):
        path = tmp_path / "sink.yaml"
        path.write_text(json.dumps({"type": sink_type, **settings}))
        return load_sink(path)

    return create_sink


@pytest.fixture
def webhook(monkeypatch):
    with run_webhook() as server:
        # If a test fails to patch a service's real HTTPS URL, the proxy setting routes the request to this server.
        monkeypatch.setenv("https_proxy", server.url)
        monkeypatch.setenv("no_proxy", HOST)
        yield server


@pytest.fixture
def mailbox():
    with run_smtp_server() as server:
        yield server
