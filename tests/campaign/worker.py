"""A worker whose crash or freeze is recorded as a finding, so that the campaign can continue and verify its output."""

from subprocess import TimeoutExpired

from tests.harness.worker import Worker


class SupervisedWorker(Worker):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._failures = []

    def list_findings(self):
        """The log is searched too, because a fault may have replaced the process before its failure was detected."""
        watchdog_failures = ["logged a blocked event loop"] * ("\nTimeout (" in self.read_log())
        failures = dict.fromkeys(self._failures + watchdog_failures)
        return [f"guarantee 3, a worker {failure}; see {self._log_path.name}" for failure in failures]

    def restart_if_exited(self):
        if self._child and (exit_status := self._child.poll()) is not None:
            self._restart_after(f"exited unexpectedly with status {exit_status}")

    def is_running(self):
        """Return False only after `stop` or `kill_process`."""
        self.restart_if_exited()
        return self._child is not None

    def get(self, path):
        try:
            return super().get(path)
        except (TimeoutError, ConnectionError) as error:
            self._restart_after(f"did not respond to GET {path} ({type(error).__name__})")
            return None, ""

    def stop(self):
        """Send SIGTERM, and kill the process if that does not end it."""
        try:
            if exit_status := super().stop():
                self._failures.append(f"exited with status {exit_status} after SIGTERM")
        except TimeoutExpired:
            self._failures.append("did not exit after SIGTERM")
            self.kill_process()

    def _restart_after(self, failure):
        self._failures.append(failure)
        self.start()
