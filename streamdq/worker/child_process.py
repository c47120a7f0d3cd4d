"""The parent's handle on one child process, which it starts, restarts and stops."""

import asyncio
import logging
import os
import socket
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress

from prometheus_client.samples import Sample

from streamdq.config.topology import TopologySnapshot
from streamdq.infra.backoff import iter_backoff_seconds
from streamdq.infra.processes import describe_exit_status
from streamdq.infra.shared_counters import create_counter_file, iter_counter_samples
from streamdq.worker.messages import DESCRIPTORS_ENV_VAR, Channel, ChildConfig, ChildReport, ChildUpdate

log = logging.getLogger(__name__)
_STOP_TIMEOUT_SECONDS = 28  # longer than the stop timeout of an agent
_REPORT_TIMEOUT_SECONDS = 4
# The initial and the maximum delay before a restart. A process that runs for the maximum resets the delay.
_PERMANENT_BACKOFF_SECONDS = 1, 30
_ON_DEMAND_BACKOFF_SECONDS = 10, 600  # the parent covers for this child, but each crash stalls partitions for seconds


class ChildProcess:
    """A child runs the parent's command line, so it has the same connections, log settings and plug-ins."""

    def __init__(self, index: int, config: ChildConfig) -> None:
        self.index, self._config = index, config
        self._counter_descriptor = create_counter_file()
        self.pid: int | None = None  # of the latest process
        self._gate_names: set[str] = set()
        self._snapshots: Sequence[TopologySnapshot] = ()
        self._is_needed = False
        self._changed = asyncio.Event()  # set on a change of the three attributes above
        self._backoff_range = _PERMANENT_BACKOFF_SECONDS if config.is_permanent else _ON_DEMAND_BACKOFF_SECONDS
        self._backoff_delays = iter_backoff_seconds(*self._backoff_range)
        self._task: asyncio.Task[None] | None = None
        self._report, self._report_time = ChildReport(), -float("inf")

    @property
    def report(self) -> ChildReport | None:
        """The latest report, or None if the process is not running or not responding."""
        return self._report if time.monotonic() - self._report_time < _REPORT_TIMEOUT_SECONDS else None

    def iter_samples(self) -> Iterator[tuple[str, Sample]]:
        """Yield each sample with the name of its metric. Counters include every earlier process of this index."""
        yield from iter_counter_samples(self._counter_descriptor)
        if report := self.report:
            yield from ((sample.name, sample) for sample in report.gauge_samples)

    def assign_gates(self, gate_names: set[str], snapshots: Sequence[TopologySnapshot], *, is_needed: bool) -> None:
        """`snapshots` has the active rules of every gate. The process runs while `is_needed`, even with no gates."""
        if (gate_names, snapshots, is_needed) != (self._gate_names, self._snapshots, self._is_needed):
            self._gate_names, self._snapshots, self._is_needed = gate_names, snapshots, is_needed
            self._changed.set()
        if is_needed and (self._task is None or self._task.done()):
            self._task = asyncio.create_task(self._run_with_restarts())

    async def stop(self) -> None:
        """Return once the process has committed its batches and exited."""
        self.assign_gates(set(), (), is_needed=False)
        if self._task:
            await self._task

    async def _run_with_restarts(self) -> None:
        while self._is_needed:
            start_time = time.monotonic()
            try:
                failure = await self._run_once()
            except OSError as error:
                failure = f"cannot start: {error.strerror}"
            if failure and self._is_needed:
                if time.monotonic() - start_time > max(self._backoff_range):
                    self._backoff_delays = iter_backoff_seconds(*self._backoff_range)
                backoff_seconds = next(self._backoff_delays)
                log.error("Worker %d ended (%s); restarting it in %d s", self.index, failure, backoff_seconds)
                with suppress(TimeoutError):
                    async with asyncio.timeout(backoff_seconds):
                        while self._is_needed:
                            await self._wait_for_change()

    async def _run_once(self) -> str | None:
        """Return the cause of the exit, or None if it was requested."""
        parent_socket, child_socket = socket.socketpair()
        with closing(await Channel.from_socket(parent_socket)) as channel:
            with child_socket:
                descriptors = child_socket.fileno(), self._counter_descriptor
                environment = {**os.environ, DESCRIPTORS_ENV_VAR: " ".join(map(str, descriptors))}
                # In a new session the child does not receive Ctrl-C; the parent sends it SIGTERM.
                process = await asyncio.create_subprocess_exec(
                    sys.executable, *sys.orig_argv[1:], env=environment, pass_fds=descriptors, start_new_session=True
                )
            log.info("Worker %d is process %d", self.index, process.pid)
            self.pid, self._report = process.pid, ChildReport()
            receive_task = asyncio.create_task(self._receive_reports(channel))
            send_task = asyncio.create_task(self._send_updates(channel))
            exit_task = asyncio.create_task(process.wait())
            await asyncio.wait([send_task, exit_task], return_when=asyncio.FIRST_COMPLETED)
            send_task.cancel()
            if is_requested := not exit_task.done():
                await self._terminate_process(process)
            await receive_task
        return None if is_requested else self._report.error or describe_exit_status(await exit_task)

    async def _receive_reports(self, channel: Channel) -> None:
        async for report in channel.iter_messages():
            self._report, self._report_time = report, time.monotonic()
        self._report_time = -float("inf")

    async def _send_updates(self, channel: Channel) -> None:
        """Return when the process is no longer needed."""
        channel.send_message(self._config)
        sent_snapshots: Sequence[TopologySnapshot] = ()
        while self._is_needed:
            new_snapshots = [snapshot for snapshot in self._snapshots if snapshot not in sent_snapshots]
            channel.send_message(ChildUpdate(self._gate_names, new_snapshots))
            sent_snapshots = self._snapshots
            await self._wait_for_change()

    async def _wait_for_change(self) -> None:
        await self._changed.wait()
        self._changed.clear()

    async def _terminate_process(self, process: asyncio.subprocess.Process) -> None:
        with suppress(ProcessLookupError):
            process.terminate()
            try:
                await asyncio.wait_for(process.wait(), _STOP_TIMEOUT_SECONDS)
            except TimeoutError:
                log.error("Worker %d did not stop within %d s, and is killed", self.index, _STOP_TIMEOUT_SECONDS)
                process.kill()
        await process.wait()
