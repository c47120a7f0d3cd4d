"""Prometheus on loopback."""

import json
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import urllib3

from tests.services.process import Process
from tests.services.server import HOST, ServiceUnavailableError, find_free_ports, start_and_wait


class Prometheus:
    def __init__(self, url):
        self.url = url

    def run_query(self, expression):
        """Run an instant query, and return the labels and value of each series."""
        response = urllib3.request("GET", f"{self.url}/api/v1/query", fields={"query": expression}).json()
        assert response["status"] == "success", f"{expression}: {response}"
        return [(series["metric"], float(series["value"][1])) for series in response["data"]["result"]]

    def is_ready(self):
        try:
            return urllib3.request("GET", f"{self.url}/-/ready", retries=False, timeout=1).status == 200
        except urllib3.exceptions.HTTPError:
            return False


@contextmanager
def run_prometheus(settings):
    """Raises ServiceUnavailableError if Prometheus is not installed."""
    if not shutil.which("prometheus"):
        raise ServiceUnavailableError("Prometheus is missing: install it (apt install prometheus)")
    [port] = find_free_ports(1)
    with tempfile.TemporaryDirectory(prefix="streamdq-prometheus-") as directory:
        Path(directory, "settings.yml").write_text(json.dumps(settings))
        command = ["prometheus", f"--config.file={directory}/settings.yml", f"--storage.tsdb.path={directory}/data"]
        with Process([*command, f"--web.listen-address={HOST}:{port}"], Path(directory, "log")) as process:
            prometheus = Prometheus(f"http://{HOST}:{port}")
            start_and_wait(process, prometheus.is_ready)
            yield prometheus
