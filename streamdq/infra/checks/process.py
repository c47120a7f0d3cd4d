"""Starts the child process of a file of checks, sends it records, and interrupts or replaces it when a call hangs."""

import io
import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple, override

import msgspec
import psutil

from streamdq.core.errors import ConfigError, Unavailable
from streamdq.core.units import SECOND_MS, format_duration
from streamdq.infra.checks import child, log_channel
from streamdq.infra.checks.child import CALL_INDEX, NO_CALL, STOP_FLAG, TIMED_OUT_INDEX, CheckFunction, Reply
from streamdq.infra.checks.clock import SAMPLE_INTERVAL_SECONDS, CallClock
from streamdq.infra.checks.network_trace import format_address, format_connection_key, read_trace
from streamdq.infra.processes import create_anonymous_file, describe_exit_status

_TIME_SLICE_SECONDS = 0.5  # then a request returns its verdicts so far, so that another thread can send one
_GRACE_SECONDS = 1  # between the first interruption of a call and SIGKILL
_TRANSFER_TIMEOUT_SECONDS = 30  # outside a call, only a thread that a check started can block the child
# Takes the parent's import path from the last arguments.
_PROGRAM = f"import sys; sys.path[:] = sys.argv[5:]; from {child.__name__} import serve_requests; serve_requests()"


@dataclass
class TimeoutReply(Reply):
    was_waiting: bool = False  # the call spent more time blocked than computing


class Payload(NamedTuple):
    data: bytes
    deserialize: Callable[[bytes], Any]
    record_count: int


class CheckProcess:
    """Thread-safe. The child handles one request at a time, and ends when this object is garbage collected."""

    def __init__(self) -> None:
        self._sources: dict[CheckFunction, bytes] = {}
        self._child: _Child | None = None
        self._working_directory = Path.cwd()  # a replacement child must resolve relative paths like the first
        self._create_locks()
        _instances.add(self)

    def load_function(self, check: CheckFunction, source: bytes) -> None:
        """`source` is the content of the function's file, or empty for an entry point."""
        with self._acquire_child() as running_child:
            if not (error := running_child.load_function(check, source)):
                self._sources[check] = source
        if error:
            raise error

    def evaluate_records(
        self, check: CheckFunction, payload: Payload, timeout_ms: int, *, is_traced: bool = False
    ) -> Reply:
        """The reply has a verdict for at least one record, an error, or an outage."""
        try:
            for _ in range(2):  # the first exit may be unrelated to the records, as when an operator kills the child
                with self._acquire_child() as running_child:
                    reply = running_child.evaluate_records(check, payload, timeout_ms, is_traced=is_traced)
                    if isinstance(reply, TimeoutReply) and (reply.was_waiting or reply.trace.used_addresses):
                        # The call may have left a lock held or a response unread, and a cache could answer a probe.
                        running_child.kill()
                    if running_child.is_usable or isinstance(reply, TimeoutReply):
                        break
        except (ConfigError, OSError) as error:
            raise Unavailable(f"cannot restart the process of the check {check.reference}: {error}") from None
        return reply

    def _create_locks(self) -> None:
        self._lock, self._queue_lock = threading.Lock(), threading.Lock()

    @contextmanager
    def _acquire_child(self) -> Iterator[_Child]:
        with self._queue_lock:  # held by the next thread, so that the thread that releases `_lock` cannot overtake it
            self._lock.acquire()
        try:
            if self._child is None or not self._child.is_usable:
                self._child = _Child(self._working_directory)
                for check, source in self._sources.items():
                    if error := self._child.load_function(check, source):
                        raise error
            yield self._child
        except BaseException:  # after Ctrl-C, the next request must not receive this request's reply
            if self._child:
                self._child.kill()
            raise
        finally:
            self._lock.release()


def serialize_records(records: list[Any], json_values: list[bytes] | None = None) -> Payload:
    """`json_values`, if given, must decode to `records`. They are sent instead, because they need no encoding."""
    if json_values:
        return Payload(b"[%b]" % b",".join(json_values), msgspec.json.decode, len(records))
    pickler = pickle.Pickler(buffer := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    pickler.fast = True  # without a memo it takes half the time, and no two records share a mutable value
    pickler.dump(records)
    return Payload(buffer.getvalue(), pickle.loads, len(records))


def get_check_cpu_seconds() -> float:
    """Return the CPU time of the running check processes."""
    cpu_seconds = 0.0
    for reference in _started_processes.valuerefs():  # a copy, because another thread may start a process
        if (process := reference()) and process.returncode is None:
            with suppress(psutil.Error):
                cpu_times = psutil.Process(process.pid).cpu_times()
                cpu_seconds += cpu_times.user + cpu_times.system
    return cpu_seconds


def _recreate_locks() -> None:
    """A fork inherits held locks, but not the threads that would release them."""
    for instance in _instances:
        instance._create_locks()


_instances: weakref.WeakSet[CheckProcess] = weakref.WeakSet()
_started_processes: weakref.WeakValueDictionary[int, _GroupLeader] = weakref.WeakValueDictionary()  # by process id
os.register_at_fork(after_in_child=_recreate_locks)


class _GroupLeader(subprocess.Popen[bytes]):
    """A process whose group is killed as soon as the process is reaped. Later, its id may have been reused."""

    def __init__(self, arguments: list[str], **options: Any) -> None:
        self._parent_id, self._is_group_killed = os.getpid(), False
        super().__init__(arguments, start_new_session=True, **options)
        _started_processes[self.pid] = self

    @override
    def poll(self) -> int | None:
        if (status := super().poll()) is not None:
            self._send_sigkill_once()
        return status

    @override
    def wait(self, timeout: float | None = None) -> int:
        status = super().wait(timeout)
        self._send_sigkill_once()
        return status

    def kill_group(self) -> None:
        self._send_sigkill_once()
        self.wait()

    def _send_sigkill_once(self) -> None:
        if not self._is_group_killed and self._parent_id == os.getpid():  # a fork does not own the group
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
            self._is_group_killed = True


class _Child:
    def __init__(self, working_directory: Path) -> None:
        self._parent_id = os.getpid()
        self._connection, child_connection = Pipe()
        self._shared_descriptor, self._trace_descriptor = create_anonymous_file(), create_anonymous_file()
        os.ftruncate(self._shared_descriptor, child.HEADER_BYTES)
        self._header = child.map_header(self._shared_descriptor)
        self._log_socket, child_log_socket = log_channel.create_socket_pair()
        self._logger_levels: dict[str, int] = {}  # as last sent to the child
        self._open_connections: dict[str, str] | None = None  # set if the latest call timed out while it waited
        self._trace_midpoint = 0  # the size of the trace file after half of the latest call's timeout
        descriptors = (
            child_connection.fileno(),
            self._shared_descriptor,
            child_log_socket.fileno(),
            self._trace_descriptor,
        )
        with child_connection, child_log_socket:
            # In its own session, the child does not receive the terminal's Ctrl-C, and its descendants can be killed.
            self._process = _GroupLeader(
                [sys.executable, "-u", "-P", "-c", _PROGRAM, *map(str, (*descriptors, *sys.path))],
                stdin=subprocess.PIPE,
                cwd=working_directory,
                pass_fds=descriptors,
            )
        weakref.finalize(
            self,
            _close_child,
            self._parent_id,
            self._process,
            self._connection,
            (self._shared_descriptor, self._trace_descriptor),
            self._log_socket,
        )

    @property
    def is_usable(self) -> bool:
        """A fork of the parent must start its own child, or the two would receive each other's replies."""
        return self._parent_id == os.getpid() and self._process.poll() is None

    def kill(self) -> None:
        self._process.kill_group()

    def load_function(self, check: CheckFunction, source: bytes) -> ConfigError | None:
        try:
            self._send_request("load_function", check, source)
            while not self._poll_connection() and self._process.poll() is None:
                pass
            if not self._connection.poll():  # a descendant of the dead child still holds the connection
                raise EOFError
            error: ConfigError | None = self._connection.recv()
        except EOFError, ConnectionError:
            status = describe_exit_status(self._process.wait())
            error = ConfigError(f"{check.reference} failed to import: its process ended with {status}")
        return error

    def evaluate_records(self, check: CheckFunction, payload: Payload, timeout_ms: int, *, is_traced: bool) -> Reply:
        header, name = self._header, child.get_function_name(check)
        header[CALL_INDEX], header[TIMED_OUT_INDEX], header[STOP_FLAG] = NO_CALL, NO_CALL, False
        # Unlike a write to the connection, this cannot block on a child that hangs.
        with open(self._shared_descriptor, "wb", closefd=False) as shared_file:
            shared_file.seek(child.HEADER_BYTES)
            shared_file.write(payload.data)
        if is_traced:
            os.ftruncate(self._trace_descriptor, 0)
        self._open_connections, self._trace_midpoint = None, 0
        try:
            self._send_request("evaluate_records", check, payload.deserialize, len(payload.data), is_traced)
            self._wait_for_reply(timeout_ms / SECOND_MS)
            if not self._connection.poll():  # a descendant of the dead child still holds the connection
                raise EOFError
            reply: Reply = self._connection.recv()
            index = reply.evaluated_count if reply.outage else NO_CALL
        except EOFError, ConnectionError:
            _wait_for_exit(self._process)
            index, status = header[CALL_INDEX], describe_exit_status(self._process.wait())
            reply = Reply(error=f"{name} ended its process with {status}")
            if index == NO_CALL:
                reply.outage = Unavailable(f"the process of {name} ended between calls, with {status}")
        was_waiting = self._open_connections is not None
        # Only a call that was blocked can have been waiting for the service that it reports as unavailable.
        if header[TIMED_OUT_INDEX] != NO_CALL and not (reply.outage and was_waiting):
            index = header[TIMED_OUT_INDEX]
            reasons = {row: reason for row, reason in reply.reasons.items() if row < index}
            error = f"{name} timed out after {format_duration(timeout_ms)}"
            reply = TimeoutReply(min(reply.evaluated_count, index), reasons, error, was_waiting=was_waiting)
        if is_traced:
            # A call that computes has stopped using the network, unless it retries in a busy loop.
            offset = self._trace_midpoint if isinstance(reply, TimeoutReply) and not was_waiting else 0
            reply.trace = read_trace(self._trace_descriptor, offset, self._open_connections)
        reply.suspect_indices = (
            range(payload.record_count) if check.takes_batch or index < 0 else range(index, index + 1)
        )
        return reply

    def _send_request(self, method_name: str, *arguments: object) -> None:
        levels = log_channel.get_logger_levels()
        changed_levels = {
            name: levels.get(name, logging.NOTSET) for name, _ in levels.items() ^ self._logger_levels.items()
        }
        self._logger_levels = levels
        self._connection.send((changed_levels, method_name, *arguments))

    def _poll_connection(self) -> bool:
        """Return whether the connection is readable within one sample interval, and dispatch pending log records."""
        readable = wait([self._connection, self._log_socket], SAMPLE_INTERVAL_SECONDS)
        log_channel.dispatch_records(self._log_socket)
        return self._connection in readable

    def _wait_for_reply(self, timeout_seconds: float) -> None:
        """Wait until the child replies or ends, and interrupt a call that times out."""
        header = self._header
        index, clock = NO_CALL, CallClock(self._process.pid)
        time_slice_end = time.monotonic() + _TIME_SLICE_SECONDS
        while not self._poll_connection() and self._process.poll() is None:
            if (current_index := header[CALL_INDEX]) != index:
                index, clock = current_index, CallClock(self._process.pid)
            clock.take_sample()
            overrun_seconds = clock.elapsed_seconds - (_TRANSFER_TIMEOUT_SECONDS if index < 0 else timeout_seconds)
            header[STOP_FLAG] |= overrun_seconds > 0 or time.monotonic() > time_slice_end
            if clock.elapsed_seconds < timeout_seconds / 2:
                self._trace_midpoint = os.fstat(self._trace_descriptor).st_size
            if overrun_seconds > _GRACE_SECONDS:
                self.kill()
            elif overrun_seconds > 0 and index != NO_CALL:
                if header[TIMED_OUT_INDEX] != index:
                    header[TIMED_OUT_INDEX] = index
                    if clock.is_wait_time_dominant:
                        self._open_connections = _get_open_connections(self._process.pid)
                # A client library handles `TimeoutError` like its own timeout, so the check can raise `Unavailable`.
                is_catchable = self._open_connections is not None and overrun_seconds < _GRACE_SECONDS / 2
                self._process.send_signal(child.TIMEOUT_SIGNAL if is_catchable else child.ABORT_SIGNAL)


def _get_open_connections(process_id: int) -> dict[str, str]:
    """Return the addresses to which a process or its descendants are connected or connecting, by connection key."""
    addresses = {}
    with suppress(psutil.Error):  # the process has just ended
        root_process = psutil.Process(process_id)
        for process in (root_process, *root_process.children(recursive=True)):
            with suppress(psutil.Error):
                for connection in process.net_connections("inet"):
                    key = format_connection_key(connection.laddr, connection.raddr)
                    addresses[key] = format_address(connection.raddr)
    return addresses


def _close_child(
    parent_id: int,
    process: _GroupLeader,
    connection: Connection,
    descriptors: tuple[int, ...],
    log_socket: socket.socket,
) -> None:
    connection.close()  # an idle child then exits normally, and flushes its files
    for descriptor in descriptors:
        os.close(descriptor)
    if parent_id == os.getpid():
        _wait_for_exit(process)
        log_channel.dispatch_records(log_socket)
    log_socket.close()
    assert process.stdin
    process.stdin.close()


def _wait_for_exit(process: _GroupLeader) -> None:
    with suppress(subprocess.TimeoutExpired):
        process.wait(_GRACE_SECONDS)
    process.kill_group()
