"""The messages between the parent process of `streamdq run` and a child, on a private socket pair."""

import asyncio
import os
import pickle
import socket
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from prometheus_client.samples import Sample

from streamdq.config.topology import TopologySnapshot

DESCRIPTORS_ENV_VAR = "STREAMDQ_PARENT_DESCRIPTORS"  # of the socket and of the counter file
REPORT_INTERVAL_SECONDS = 0.25
_LENGTH_BYTES = 4


@dataclass(frozen=True)
class ChildConfig:
    """The first message to a child."""

    version: str  # of the parent's streamdq package, which may have been upgraded since the parent started
    is_permanent: bool  # started by --workers, not for a backlog


@dataclass(frozen=True)
class ChildUpdate:
    """Each later message to a child."""

    gate_names: set[str]  # of the gates that it should run
    snapshots: list[TopologySnapshot]  # of every gate in the first update, and then of those with new rules


@dataclass(frozen=True)
class GateLoad:
    """One gate in one process, during the last half second."""

    partitions: list[int] | None  # None while the process is not in the gate's group
    records_per_second: float = 0
    has_backlog: bool = False
    is_cpu_bound: bool = False  # the whole process, with its Python checks


@dataclass(frozen=True)
class ChildReport:
    """A periodic message to the parent."""

    loads: dict[str, GateLoad] = field(default_factory=dict)
    not_ready_reasons: list[str] = field(default_factory=list)
    gauge_samples: list[Sample] = field(default_factory=list)
    error: str | None = None  # the cause of the child's exit


class Channel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    @classmethod
    async def from_socket(cls, connected_socket: socket.socket) -> Channel:
        return cls(*await asyncio.open_connection(sock=connected_socket))

    def send_message(self, message: object) -> None:
        """Never block, even on a suspended process. Do nothing if it has exited, which `iter_messages` detects."""
        if not self._writer.is_closing():
            payload = pickle.dumps(message)
            self._writer.write(len(payload).to_bytes(_LENGTH_BYTES) + payload)

    async def iter_messages(self) -> AsyncIterator[Any]:
        """End when the other process exits, which closes its socket even after SIGKILL."""
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                length = int.from_bytes(await self._reader.readexactly(_LENGTH_BYTES))
                yield pickle.loads(await self._reader.readexactly(length))

    def close(self) -> None:
        self._writer.transport.abort()  # `close` would wait to send the buffer


def take_parent_descriptors() -> list[int]:
    """Return an empty list unless this process is a child. Its own children do not inherit the descriptors."""
    descriptors = list(map(int, os.environ.pop(DESCRIPTORS_ENV_VAR, "").split()))
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    return descriptors
