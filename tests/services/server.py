"""The interface of a test server, which can be stopped and restarted with the same ports and data."""

import socket
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Protocol

HOST = "127.0.0.1"
START_TIMEOUT_SECONDS = 120


class ServiceUnavailableError(Exception):
    """This machine cannot run the service. The message is one line that says what to install."""


class Server(Protocol):
    """A local process or a container. Leaving its `with` block kills it."""

    def start(self) -> None: ...
    def terminate_process(self) -> None: ...
    def kill_process(self) -> None: ...
    def is_running(self) -> bool: ...
    def read_log(self) -> str: ...


def find_free_ports(port_count: int) -> list[int]:
    # Hold every socket until the last is bound, or the system may hand out one port twice.
    with ExitStack() as open_sockets:
        return [open_sockets.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(port_count)]


def start_and_wait(server: Server, is_ready: Callable[[], bool]) -> None:
    """Start the server unless it is running, and return once it is ready."""
    if not server.is_running():
        server.start()
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    while not is_ready():
        if not server.is_running() or time.monotonic() > deadline:
            raise RuntimeError(f"The server did not start. Its log ends:\n{server.read_log()[-3000:]}")
        time.sleep(0.02)
