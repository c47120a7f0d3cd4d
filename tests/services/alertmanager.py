"""Prometheus Alertmanager on loopback, with clustering off."""

import json
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import urllib3

from tests.services.process import Process
from tests.services.server import HOST, ServiceUnavailableError, find_free_ports, start_and_wait


class Alertmanager:
    def __init__(self, process, url):
        self._process = process
        self.url = url

    def start(self):
        """Start on the same port. Alertmanager keeps no alerts across a restart."""
        start_and_wait(self._process, self._is_ready)

    def stop(self):
        self._process.kill_process()

    def get_firing_alerts(self):
        return urllib3.request("GET", f"{self.url}/api/v2/alerts").json()

    def _is_ready(self):
        try:
            return urllib3.request("GET", f"{self.url}/api/v2/status", retries=False, timeout=1).status == 200
        except urllib3.exceptions.HTTPError:
            return False


@contextmanager
def run_alertmanager(webhook_url=None, settings=None):
    """With the default `settings`, it forwards firing and resolved alerts to `webhook_url` within a second."""
    executable = shutil.which("prometheus-alertmanager") or shutil.which("alertmanager")
    if not executable:
        raise ServiceUnavailableError("Alertmanager is missing: install it (apt install prometheus-alertmanager)")
    [port] = find_free_ports(1)
    settings = settings or {
        "route": {"receiver": "test", "group_by": ["alertname"], "group_wait": "0s", "group_interval": "1s"},
        "receivers": [{"name": "test", "webhook_configs": [{"url": webhook_url}] if webhook_url else []}],
    }
    with tempfile.TemporaryDirectory(prefix="streamdq-alertmanager-") as directory:
        Path(directory, "settings.yml").write_text(json.dumps(settings))
        command = [executable, f"--config.file={directory}/settings.yml", f"--storage.path={directory}"]
        command += [f"--web.listen-address={HOST}:{port}", "--cluster.listen-address="]
        with Process(command, Path(directory, "log")) as process:
            alertmanager = Alertmanager(process, f"http://{HOST}:{port}")
            alertmanager.start()
            yield alertmanager
