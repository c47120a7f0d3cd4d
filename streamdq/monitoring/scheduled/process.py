"""Runs a check in a child process, at a low priority.

A thread would share the interpreter with the gates, could not be stopped, and would crash them if memory ran out.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
from datetime import datetime

import msgspec

from streamdq.config.scheduled import ScheduledCheck, compile_check
from streamdq.core.errors import StreamdqError
from streamdq.core.settings import prefix_config_errors
from streamdq.core.units import format_duration
from streamdq.infra.connections import Connections
from streamdq.infra.processes import describe_exit_status, exit_with_parent, start_python
from streamdq.monitoring.scheduled.runner import CheckResult, run_check

_NICENESS = 10


class CheckProcess:
    def __init__(self, check: ScheduledCheck, scheduled_at: datetime, connections: Connections) -> None:
        self.result: CheckResult | None = None  # None until the run has ended
        self._check = check
        self._process: subprocess.Popen[bytes] | None = None
        self._stopped = threading.Event()
        # The job is sent through a pipe, because it contains passwords.
        pickled_job = pickle.dumps((check.name, check.settings, check.base_directory, scheduled_at, connections))
        threading.Thread(target=self._run_job, args=(pickled_job,), name=f"check {check.name}", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()
        if self._process:
            self._process.kill()

    def _run_job(self, pickled_job: bytes) -> None:
        timer = threading.Timer(self._check.settings.timeout / 1000, self.stop)
        timer.daemon = True
        timer.start()
        try:
            self.result = msgspec.msgpack.decode(self._run_subprocess(pickled_job), type=CheckResult)
        except (OSError, StreamdqError, msgspec.MsgspecError) as error:
            timeout_message = f"it took longer than its timeout of {format_duration(self._check.settings.timeout)}"
            cause = timeout_message if self._stopped.is_set() else str(error)
            self.result = CheckResult.from_error(self._check.name, cause)
        finally:
            timer.cancel()

    def _run_subprocess(self, pickled_job: bytes) -> bytes:
        # A separate process group shields it from Ctrl-C, which would be reported as a failed run. In a separate
        # session, Linux would give it an equal share of CPU time, whatever its priority.
        with start_python("-m", __name__, stdin=subprocess.PIPE, stdout=subprocess.PIPE, process_group=0) as process:
            assert process.stdin and process.stdout
            self._process = process
            if self._stopped.is_set():
                process.kill()
            process.stdin.write(pickled_job)
            process.stdin.flush()
            output = process.stdout.read()
            if exit_code := process.wait():
                raise StreamdqError(f"its process ended with {describe_exit_status(exit_code)}")
        return output


def _run_child() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # systemd signals the whole service; the worker stops this run
    name, settings, base_directory, scheduled_at, connections = pickle.load(sys.stdin.buffer)
    os.nice(_NICENESS)
    exit_with_parent(sys.stdin.fileno())
    result_stream = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # output from a plug-in must not corrupt the result
    try:
        with prefix_config_errors():  # the rules are reloaded, so an edit needs no restart
            check = compile_check(name, settings, base_directory, connections)
        result = run_check(check, scheduled_at, connections)
    except Exception as error:
        # Only these messages are known to contain no sensitive value.
        is_safe_message = isinstance(error, StreamdqError | OSError)
        cause = str(error)[:1000] if is_safe_message else f"an unexpected {type(error).__name__}"
        result = CheckResult.from_error(name, cause)
    with result_stream:
        result_stream.write(msgspec.msgpack.encode(result))


if __name__ == "__main__":
    _run_child()
