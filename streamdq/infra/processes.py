"""Starting and stopping child processes."""

import ctypes
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import wait
from typing import Any

_MFD_CLOEXEC = 1


@contextmanager
def start_python(*arguments: str, **popen_options: Any) -> Iterator[subprocess.Popen[bytes]]:
    """Run this interpreter as a child process, which is killed if it is still running at the end of the block."""
    # With -P, a file in the working directory cannot shadow a module.
    with subprocess.Popen([sys.executable, "-P", *arguments], **popen_options) as process:
        try:
            yield process
        finally:
            process.kill()


def stop_process(process: subprocess.Popen[bytes], timeout_seconds: float) -> None:
    """Send SIGTERM, and SIGKILL if the process is still running after `timeout_seconds`."""
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(timeout_seconds)
    process.kill()


def exit_with_parent(pipe_descriptor: int) -> None:
    """In a child: start a thread that exits the process when the parent's end of a pipe is closed.

    The operating system closes it however the parent dies. The parent must write nothing more to it.
    """

    def wait_and_exit() -> None:
        wait([pipe_descriptor])
        os._exit(1)

    threading.Thread(target=wait_and_exit, daemon=True).start()


def create_anonymous_file() -> int:
    """Return the descriptor of an empty file to share with a child. On Linux it needs no writable directory."""
    if sys.platform != "linux":
        with tempfile.TemporaryFile() as file:
            return os.dup(file.fileno())
    # Some builds of Python lack `os.memfd_create`.
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"streamdq", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def describe_exit_status(status: int) -> str:
    """Describe a `returncode`, which is negative if a signal ended the process."""
    return f"signal {-status}" if status < 0 else f"exit status {status}"
