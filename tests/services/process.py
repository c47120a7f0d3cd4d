"""A local server process that cannot outlive the Python process that started it."""

import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

TERMINATE_TIMEOUT_SECONDS = 60


class Process:
    def __init__(self, command: Sequence[str | Path], log_path: Path, env: Mapping[str, str] | None = None) -> None:
        self._command, self._log_path, self._env = command, log_path, env
        self._child: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill_process()

    @property
    def pid(self) -> int:
        assert self._child is not None
        return self._child.pid

    def start(self) -> None:
        self.kill_process()
        # A new session does not receive Ctrl-C, so the parent can stop its servers in order.
        with self._log_path.open("ab") as log_file:
            self._child = subprocess.Popen(
                self._command,
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
                start_new_session=True,
            )
        # No cleanup code runs after SIGKILL, but the kernel closes the watchdog's stdin however the parent exits.
        self._watchdog = subprocess.Popen(
            ["sh", "-c", f"read -r line; kill -9 {self.pid}"], stdin=subprocess.PIPE, start_new_session=True
        )

    def terminate_process(self) -> None:
        if self._child is not None:
            self._child.terminate()
            try:
                self._child.wait(TERMINATE_TIMEOUT_SECONDS)
            finally:
                self.kill_process()

    def kill_process(self) -> None:
        if self._child is not None:
            self._child.kill()
            self._watchdog.kill()
            self._watchdog.communicate()
            self._child.wait()
            self._child = None

    def is_running(self) -> bool:
        if self._child is not None and self._child.poll() is not None:
            self.kill_process()  # stop the watchdog, as the process id may now be reused
        return self._child is not None

    def read_log(self) -> str:
        return self._log_path.read_text(errors="replace")
