"""The program that loads a file of checks and calls them. It imports little, so that it starts quickly.

Its arguments are the descriptors of a connection, a shared file, a log socket and a trace file. The shared file holds
three integers, followed by the serialized records of the current request. The parent times each call by reading
`CALL_INDEX`, so the child reads no clock.
"""

import fcntl
import gc
import inspect
import logging
import mmap
import os
import signal
import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import islice
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from streamdq.core.errors import ConfigError, Unavailable
from streamdq.infra import plugins
from streamdq.infra.checks.log_channel import ForwardingHandler
from streamdq.infra.checks.network_trace import NetworkTrace, NetworkTracer

CALL_INDEX = 0  # the index of the running call in its request, or `NO_CALL`
TIMED_OUT_INDEX = 1  # the index of the call to interrupt, or `NO_CALL`
STOP_FLAG = 2  # if set, the child replies after the running call
HEADER_BYTES = 24
NO_CALL = -1
TIMEOUT_SIGNAL, ABORT_SIGNAL = signal.SIGUSR1, signal.SIGUSR2


class CheckFunction(NamedTuple):
    reference: str  # file.py:function, or an entry point's name
    base_directory: Path
    takes_batch: bool
    hides_exception_messages: bool


@dataclass
class Reply:
    """The result of one request."""

    evaluated_count: int = 0  # this many leading records have a verdict
    reasons: dict[int, str] = field(default_factory=dict)  # by record index, for the failing records
    error: str | None = None  # why no verdict exists for `suspect_indices`
    suspect_indices: range = range(0)  # the records, one of which caused `error` or `outage`
    outage: Unavailable | None = None
    trace: NetworkTrace = field(default_factory=NetworkTrace)  # the parent sets it for a traced request


class CheckAborted(BaseException):
    """Raised in a check that has timed out. `except Exception` does not catch it."""


class _Server:
    def __init__(self, shared_descriptor: int, trace_descriptor: int) -> None:
        self._tracer = NetworkTracer(trace_descriptor)
        self._shared_descriptor = shared_descriptor
        self._header = map_header(shared_descriptor)
        self._functions: dict[str, Callable[..., Any]] = {}

    def load_function(self, check: CheckFunction, source: bytes) -> ConfigError | None:
        try:
            function = plugins.load_function("check", check.reference, check.base_directory, lambda path: source)
        except ConfigError as error:
            return ConfigError(str(error))
        if inspect.iscoroutinefunction(function):
            return ConfigError(f"{get_function_name(check)} is async, but a check must be a plain function")
        self._functions[check.reference] = function
        return None

    def evaluate_records(
        self, check: CheckFunction, deserialize: Callable[[bytes], Any], payload_bytes: int, is_traced: bool
    ) -> Reply:
        reply = Reply()
        with self._tracer.trace_call() if is_traced else nullcontext():
            try:
                records = deserialize(os.pread(self._shared_descriptor, payload_bytes, HEADER_BYTES))
                (self._call_with_batch if check.takes_batch else self._call_with_each)(check, records, reply)
            except Unavailable as error:
                reply.outage = Unavailable(error.cause, str(error.dependency))  # the parent cannot unpickle a subclass
            except BaseException as error:
                reply.error = describe_error(check, error)
            self._header[CALL_INDEX] = NO_CALL
        return reply

    def interrupt_call(self, signal_number: int, _: object) -> None:
        if self._header[CALL_INDEX] == self._header[TIMED_OUT_INDEX] != NO_CALL:
            raise TimeoutError("the check timed out") if signal_number == TIMEOUT_SIGNAL else CheckAborted

    def _call_with_each(self, check: CheckFunction, records: list[Any], reply: Reply) -> None:
        function, header, index = self._functions[check.reference], self._header, 0
        try:
            for index, record in enumerate(records):
                header[CALL_INDEX] = index
                try:
                    result = function(record)
                    if result is not None and result is not True and (reason := _format_reason(check, result)):
                        reply.reasons[index] = reason
                except Unavailable:
                    raise
                except BaseException as error:  # includes SystemExit, KeyboardInterrupt and a Rust library's panic
                    reply.reasons[index] = describe_error(check, error)
                if header[STOP_FLAG]:
                    break
            index += 1
        finally:
            reply.evaluated_count = index

    def _call_with_batch(self, check: CheckFunction, records: list[Any], reply: Reply) -> None:
        record_count, name = len(records), get_function_name(check)  # before the function can change the list
        self._header[CALL_INDEX] = 0
        results = self._functions[check.reference](records)
        if isinstance(results, str | bytes | dict | set) or not hasattr(results, "__iter__"):
            reply.error = f"{name} returned {type(results).__name__}, not a list with a result for each record"
        elif len(results := list(islice(results, record_count + 1))) != record_count:  # it may be infinite
            reply.error = f"{name} did not return one result for each record"
        else:
            numpy_true = getattr(sys.modules.get("numpy"), "True_", True)
            reply.reasons = {
                index: reason
                for index, result in enumerate(results)
                if result is not None
                and result is not True
                and result is not numpy_true
                and (reason := _format_reason(check, result))
            }
            reply.evaluated_count = record_count


def map_header(shared_descriptor: int) -> memoryview:
    return memoryview(mmap.mmap(shared_descriptor, HEADER_BYTES)).cast("q")


def get_function_name(check: CheckFunction) -> str:
    return check.reference.rpartition(":")[2]


def describe_error(check: CheckFunction, error: BaseException) -> str:
    # The message may contain any part of a sensitive value in any form, so it cannot be redacted reliably.
    cause = type(error).__name__ if check.hides_exception_messages else plugins.describe_exception(error)
    return f"{get_function_name(check)} raised {cause}"


def _format_reason(check: CheckFunction, result: Any) -> str | None:
    """Return None if `result`, which is not None, passes the record."""
    if isinstance(result, str):
        return str.__str__(str(result)) or f"{get_function_name(check)} returned an empty reason"
    if isinstance(result, bool | getattr(sys.modules.get("numpy"), "bool_", bool)):
        return None if result else f"{get_function_name(check)} returned False"
    return f"{get_function_name(check)} returned {type(result).__name__}, not None, True, False or a reason"


def _terminate_with_parent() -> None:
    """Standard input is a pipe from the parent. When it closes, the kernel sends SIGIO, which ends the process group.

    Unlike `exit_with_parent`, this works while a check holds the GIL.
    """
    pipe_descriptor = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    fcntl.fcntl(pipe_descriptor, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(pipe_descriptor, fcntl.F_SETFL, os.O_ASYNC)


def _ignore_sigterm_except_in_forks() -> None:
    """systemd signals the whole service, and the parent must finish its batch. `Pool.terminate` needs the default."""

    def ignore_signal(*_: object) -> None:
        pass

    def unblock_sigterm() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])

    def restore_default_handler() -> None:
        if signal.getsignal(signal.SIGTERM) is ignore_signal:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        unblock_sigterm()

    signal.signal(signal.SIGTERM, ignore_signal)
    # Unless SIGTERM is blocked, a fork loses one that arrives before `restore_default_handler` runs.
    os.register_at_fork(
        before=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]),
        after_in_parent=unblock_sigterm,
        after_in_child=restore_default_handler,
    )


def serve_requests() -> None:
    _terminate_with_parent()
    gc.set_threshold(100_000)  # records have no reference cycles, so frequent collections would only cost time
    connection, server = Connection(int(sys.argv[1])), _Server(int(sys.argv[2]), int(sys.argv[4]))
    _ignore_sigterm_except_in_forks()
    for signal_number in (TIMEOUT_SIGNAL, ABORT_SIGNAL):
        signal.signal(signal_number, server.interrupt_call)
    logging.root.addHandler(ForwardingHandler(int(sys.argv[3])))
    logging.captureWarnings(True)
    while True:
        try:
            changed_levels, method_name, *arguments = connection.recv()
            for logger_name, level in changed_levels.items():
                logging.getLogger(logger_name).setLevel(level)
            connection.send(getattr(server, method_name)(*arguments))
        except EOFError, ConnectionError:
            return
