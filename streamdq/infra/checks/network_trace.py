"""Records the network addresses that a call uses. Only the calls that diagnose a timeout are traced.

The child appends each event to a file at once, so the parent can read the events of a child that it has killed.
"""

import fcntl
import functools
import json
import os
import socket
import stat
import struct
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

_LOOKUP_EVENTS = frozenset(("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"))
_DATA_SEGMENT_COUNTS = struct.Struct("152xII")  # tcpi_data_segs_in and tcpi_data_segs_out in Linux's struct tcp_info
_REPEAT_INTERVAL_SECONDS = 0.01  # limits how fast a busy loop grows the file
_MONITORING_TOOL_ID = 4  # `sys.monitoring` assigns it to no standard tool


class NetworkTrace(NamedTuple):
    used_addresses: frozenset[str] = frozenset()
    responding_addresses: frozenset[str] = frozenset()


class _Connection(NamedTuple):
    key: str
    address: str
    is_stream: bool
    received_count: int = 0  # TCP segments with data, or 0 for another protocol
    sent_count: int = 0


def format_address(address: Any) -> str:
    """`address` is a socket address or a host name. The result is empty for an unnamed socket."""
    return f"{address[0]}:{address[1]}" if address and isinstance(address, tuple) else os.fsdecode(address or "")


def format_connection_key(local_address: Any, remote_address: Any) -> str:
    return f"{format_address(local_address)} {format_address(remote_address)}"


def read_trace(descriptor: int, offset: int, open_connections: dict[str, str] | None) -> NetworkTrace:
    """Read the events from `offset` on.

    If the call timed out while it waited, `open_connections` has the remote address of each connection at that time,
    by `format_connection_key`. The call may have been waiting for any that the child has not found to be idle.
    """
    events: dict[str, dict[str, str]] = {"used": {}, "responding": {}, "open": dict(open_connections or {})}
    for line in os.pread(descriptor, os.fstat(descriptor).st_size, offset).splitlines():
        kind, key, address = json.loads(line)
        events[kind][key] = address
    addresses = {kind: frozenset(filter(None, values.values())) for kind, values in events.items()}
    used_addresses = addresses["used"] if open_connections is None else addresses["used"] | addresses["open"]
    return NetworkTrace(used_addresses, addresses["responding"])


class NetworkTracer:
    """Python's sockets are traced by an audit hook and method wrappers, and a C library's by the kernel's counters."""

    def __init__(self, descriptor: int) -> None:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_APPEND)
        self._descriptor = descriptor
        self._is_tracing = self._has_audit_hook = False
        self._latest_host = ""  # of the latest name lookup
        self._destinations: dict[int, tuple[str, str]] = {}  # the event key and the address, by socket descriptor
        self._latest_events: dict[tuple[str, str], tuple[str, float]] = {}  # the address and time, by kind and key

    @contextmanager
    def trace_call(self) -> Iterator[None]:
        import ssl

        if not self._has_audit_hook:  # it cannot be removed
            sys.addaudithook(self._handle_audit_event)
            self._has_audit_hook = True
        self._latest_host, self._destinations, self._latest_events = "", {}, {}
        previous_connections = _get_connections()
        for connection in previous_connections.values():
            self._write_event("open", connection.address, connection.key)
        with ExitStack() as stack:
            for method_name in ("recv", "recv_into", "recvfrom"):
                stack.enter_context(self._wrap_receive_method(socket.socket, method_name))
            stack.enter_context(self._wrap_receive_method(ssl.SSLSocket, "read"))
            stack.enter_context(self._monitor_exceptions())
            self._is_tracing = True
            try:
                yield
            finally:
                self._is_tracing = False
                self._compare_connections(previous_connections)

    def _write_event(self, kind: str, address: str, key: str | None = None) -> None:
        """An event replaces an earlier one of the same kind and `key`. An empty `address` only removes that event."""
        key, now = key or address, time.monotonic()
        latest_address, latest_time = self._latest_events.get((kind, key), (None, 0))
        if address != latest_address or now > latest_time + _REPEAT_INTERVAL_SECONDS:
            os.write(self._descriptor, json.dumps([kind, key, address]).encode() + b"\n")
            self._latest_events[kind, key] = address, now

    def _handle_audit_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if not self._is_tracing:
            return
        if event in _LOOKUP_EVENTS:
            self._latest_host = format_address(arguments[0])
            self._write_event("used", self._latest_host)
            self._write_event("responding", self._latest_host)  # unless the lookup raises
        elif event in ("socket.connect", "socket.sendto"):
            client, destination = arguments
            key = address = format_address(destination)
            if self._latest_host and isinstance(destination, tuple):
                self._write_event("used", "", self._latest_host)  # the address replaces the host name
                key = f"{self._latest_host} port {destination[1]}"  # a client tries a host's addresses in turn
            self._destinations[client.fileno()] = key, address
            if client.type == socket.SOCK_STREAM:  # a datagram, such as a metric, may need no response
                self._write_event("used", address, key)

    @contextmanager
    def _wrap_receive_method(self, socket_class: type, method_name: str) -> Iterator[None]:
        method = getattr(socket_class, method_name)

        @functools.wraps(method)
        def receive_with_trace(client: socket.socket, *arguments: Any, **options: Any) -> Any:
            key, destination = self._destinations.get(client.fileno(), (None, ""))
            address = _get_peer_address(client) or ("" if client.type == socket.SOCK_STREAM else destination)
            if address:
                self._write_event("used", address, key)
            if result := method(client, *arguments, **options):
                self._write_event("responding", address)
            return result

        setattr(socket_class, method_name, receive_with_trace)
        try:
            yield
        finally:
            setattr(socket_class, method_name, method)

    @contextmanager
    def _monitor_exceptions(self) -> Iterator[None]:
        def handle_exception(_code: object, _offset: int, error: BaseException) -> None:
            if isinstance(error, socket.gaierror | socket.herror):
                self._write_event("responding", "", self._latest_host)
            # A C driver's refused connection leaves no socket to observe, but PEP 249 names the exception for it.
            elif type(error).__name__ == "OperationalError":
                self._write_event("used", f"the database of {type(error).__module__}")

        monitoring = sys.monitoring
        monitoring.use_tool_id(_MONITORING_TOOL_ID, "streamdq")
        monitoring.register_callback(_MONITORING_TOOL_ID, monitoring.events.RAISE, handle_exception)
        monitoring.set_events(_MONITORING_TOOL_ID, monitoring.events.RAISE)
        try:
            yield
        finally:
            monitoring.free_tool_id(_MONITORING_TOOL_ID)

    def _compare_connections(self, previous_connections: dict[int, _Connection]) -> None:
        for inode, connection in _get_connections().items():
            previous = previous_connections.get(inode, connection._replace(received_count=0, sent_count=0))
            if connection.received_count > previous.received_count:
                self._write_event("responding", connection.address)
            is_idle = connection == previous and (connection.received_count > 0 or not connection.is_stream)
            self._write_event("open", "" if is_idle else connection.address, connection.key)


def _get_peer_address(client: socket.socket) -> str:
    try:
        return format_address(client.getpeername())
    except TimeoutError:  # raised by the signal handler that interrupts the call
        raise
    except OSError:  # it is not connected
        return ""


def _get_connections() -> dict[int, _Connection]:
    """Return this process's connections by inode, including those of C libraries."""
    connections = {}
    # Unless it is declared non-blocking, a new socket object applies the default timeout to the shared descriptor.
    socket_type = socket.SOCK_STREAM | getattr(socket, "SOCK_NONBLOCK", 0)
    for descriptor in map(int, os.listdir("/dev/fd")):  # noqa: PTH208
        with suppress(OSError):  # it has been closed
            if not stat.S_ISSOCK((status := os.fstat(descriptor)).st_mode):
                continue
            with socket.socket(type=socket_type, fileno=os.dup(descriptor)) as client:
                if address := _get_peer_address(client):
                    is_stream = client.getsockopt(socket.SOL_SOCKET, socket.SO_TYPE) == socket.SOCK_STREAM
                    key = format_connection_key(client.getsockname(), address)
                    connections[status.st_ino] = _Connection(key, address, is_stream, *_get_segment_counts(client))
    return connections


def _get_segment_counts(client: socket.socket) -> tuple[int, ...]:
    if sys.platform == "linux":
        with suppress(OSError, struct.error):  # it is not a TCP socket
            tcp_info = client.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _DATA_SEGMENT_COUNTS.size)
            return _DATA_SEGMENT_COUNTS.unpack(tcp_info)
    return 0, 0
