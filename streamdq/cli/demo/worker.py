"""`streamdq run` as a child process, observed only through HTTP and its log."""

import os
import secrets
import signal
import socket
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO

from streamdq.core.errors import StreamdqError
from streamdq.core.transform.masks import MASK_KEY_VARIABLE
from streamdq.infra.connections import Connections
from streamdq.infra.http import DirectClient
from streamdq.infra.processes import describe_exit_status, start_python, stop_process

_DEFAULT_PORT = 6066
_HTTP_TIMEOUT_SECONDS = 2
_STOP_TIMEOUT_SECONDS = 5
_LOG_TAIL_BYTES = 64 * 1024


@dataclass
class WorkerProcess:
    address: str
    process: subprocess.Popen[bytes]
    _log_file: IO[bytes]
    _is_listening: bool = False

    def get(self, path: str) -> str | None:
        """Return the response body if the status is 200. Raise `StreamdqError` if the worker has exited."""
        if (exit_code := self.process.poll()) is not None:
            raise StreamdqError(f"the worker stopped: {self._describe_exit(exit_code)}")
        # Until the worker logs its address, a response could come from another program on that port.
        self._is_listening = self._is_listening or f"http://{self.address}" in self._read_log_tail()
        if self._is_listening:
            with suppress(OSError):
                client = DirectClient(_HTTP_TIMEOUT_SECONDS)
                status, body = client.send_request("GET", f"http://{self.address}{path}", {"Connection": "close"}, None)
                if status == 200:
                    return body.decode()
        return None

    def get_last_log_line(self) -> str:
        return self._read_log_tail().strip().rpartition("\n")[2].removeprefix("streamdq: ") or "its log is empty"

    def _describe_exit(self, exit_code: int) -> str:
        if exit_code < 0:
            return f"it got {describe_exit_status(exit_code)} ({signal.strsignal(-exit_code)})"
        return self.get_last_log_line() if exit_code else "another process stopped it"

    def _read_log_tail(self) -> str:
        # The worker shares this file's offset, so a read must not move it.
        descriptor = self._log_file.fileno()
        offset = max(os.fstat(descriptor).st_size - _LOG_TAIL_BYTES, 0)
        return os.pread(descriptor, _LOG_TAIL_BYTES, offset).decode(errors="replace")


@contextmanager
def start_worker(topology_paths: Iterable[Path], connections: Connections) -> Iterator[WorkerProcess]:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("STREAMDQ_")}
    environment |= {f"STREAMDQ_{name.upper()}": value for name, value in asdict(connections).items() if value}
    environment[MASK_KEY_VARIABLE] = secrets.token_hex(32)  # for a file of --rules that has `mask: hash`
    with _reserve_address() as address, tempfile.TemporaryFile() as log_file:
        arguments = ["-m", "streamdq", "run", *map(str, topology_paths), "--http", address, "--workers", "1"]
        streams = {"stdin": subprocess.DEVNULL, "stdout": log_file, "stderr": log_file}
        # In a new session the worker does not receive Ctrl-C, so the demo can scrape its final metrics first.
        with start_python(*arguments, env=environment, start_new_session=True, **streams) as process:
            # No clean-up runs after SIGKILL or SIGHUP, but the watchdog's stdin closes however this process exits.
            watchdog_command = ["/bin/sh", "-c", f"read -r line; kill -9 {process.pid}"]
            with subprocess.Popen(watchdog_command, stdin=subprocess.PIPE, start_new_session=True) as watchdog:
                try:
                    yield WorkerProcess(address, process, log_file)
                finally:
                    stop_process(process, _STOP_TIMEOUT_SECONDS)
                    watchdog.kill()


@contextmanager
def _reserve_address() -> Iterator[str]:
    # The worker takes a second to listen. Binding the same UDP port stops another demo from choosing it meanwhile.
    with socket.socket(type=socket.SOCK_DGRAM) as reservation_socket:
        try:
            reservation_socket.bind(("127.0.0.1", _DEFAULT_PORT))
            probe_socket = socket.create_server(("127.0.0.1", _DEFAULT_PORT))
        except OSError:
            probe_socket = socket.create_server(("127.0.0.1", 0))
        with probe_socket:
            port = probe_socket.getsockname()[1]
        yield f"127.0.0.1:{port}"
