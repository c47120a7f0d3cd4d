"""A worker process, with access to its health endpoints and metrics."""

import http.client
import os
from contextlib import closing

from prometheus_client.parser import text_string_to_metric_families

from tests.harness.polling import TIMEOUT_SECONDS, wait_until
from tests.services.process import Process
from tests.services.server import HOST, find_free_ports


class Worker(Process):
    def __init__(self, command, directory, variables):
        [self._port] = find_free_ports(1)
        inherited_variables = {name: value for name, value in os.environ.items() if not name.startswith("STREAMDQ_")}
        variables = {**inherited_variables, **variables, "STREAMDQ_HTTP": f"{HOST}:{self._port}"}
        self.url = f"http://{HOST}:{self._port}"
        super().__init__(command, directory / f"worker-{self._port}.log", variables)

    def send_signal(self, signal_number):
        self._child.send_signal(signal_number)

    def wait_for_exit(self):
        """Return the exit status."""
        exit_status = self._child.wait(TIMEOUT_SECONDS)
        self.kill_process()
        return exit_status

    def stop(self):
        """Send SIGTERM, and return the exit status."""
        self._child.terminate()
        return self.wait_for_exit()

    def get(self, path):
        """Return the HTTP status and body, or (None, "") if the worker is not listening yet."""
        assert self.is_running(), f"the worker has exited:\n{self.read_log()}"
        with closing(http.client.HTTPConnection(HOST, self._port, timeout=TIMEOUT_SECONDS)) as connection:
            try:
                connection.request("GET", path)
            except ConnectionRefusedError:
                return None, ""
            response = connection.getresponse()
            return response.status, response.read().decode()

    def wait_until_listening(self):
        wait_until(lambda: self.get("/healthz")[0] == 200, "the worker listens")

    def wait_until_ready(self):
        wait_until(lambda: self.get("/readyz")[0] == 200, "the worker is ready")
        return self

    def get_metric(self, name, gate=None, **labels):
        """The sum of the samples that have these labels, or None if there are none."""
        labels |= {"gate": gate.name} if gate else {}
        lines = [line for line in self.get("/metrics")[1].splitlines() if line.startswith(name)]
        samples = [sample for family in text_string_to_metric_families("\n".join(lines)) for sample in family.samples]
        values = [sample.value for sample in samples if sample.name == name and labels.items() <= sample.labels.items()]
        return sum(values) if values else None
