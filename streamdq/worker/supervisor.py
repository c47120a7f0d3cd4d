"""Runs the child processes of `streamdq run`: a fixed number with --workers N, and otherwise as backlogs require."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Container, Sequence
from contextlib import asynccontextmanager, suppress
from importlib.metadata import version

import psutil

from streamdq.config.topology import TopologySnapshot
from streamdq.core.errors import StreamdqError
from streamdq.core.text import format_count
from streamdq.infra.resources import count_usable_cpus, get_free_memory_bytes, get_memory_limit_bytes
from streamdq.infra.threads import BACKGROUND_EXECUTOR
from streamdq.worker.child_process import ChildProcess
from streamdq.worker.gates import RunningGate
from streamdq.worker.load import LoadSampler
from streamdq.worker.messages import REPORT_INTERVAL_SECONDS, ChildConfig, ChildReport, GateLoad
from streamdq.worker.scaling import GateScaler

log = logging.getLogger(__name__)
_PROCESS_MEMORY_BYTES = 10**9  # reserved for each process, or twice the parent's resident memory if that is more
_LAG_POLL_INTERVAL_SECONDS = 1
_NOT_JOINED = GateLoad(None)


class Supervisor:
    """The parent is worker 0 and runs every gate. A gate with N processes also runs in the first N - 1 children."""

    def __init__(self, running_gates: Sequence[RunningGate], fixed_count: int | None) -> None:
        """`fixed_count` includes the parent. With None, the count follows the load."""
        self.children: list[ChildProcess] = []  # also the stopped ones, whose counters remain
        self.has_permanent_children = (fixed_count or 1) > 1
        self._running_gates = {running_gate.gate.name: running_gate for running_gate in running_gates}
        self._config = ChildConfig(version("streamdq"), self.has_permanent_children)
        self._fixed_count, self._cpu_count = fixed_count, count_usable_cpus()
        self._scalers = {name: GateScaler() for name in self._running_gates}
        self._lag_tasks: dict[str, asyncio.Task[None]] = {}  # by gate

    def get_not_ready_reasons(self) -> list[tuple[int, str]]:
        """Return each reason with its child's index. The parent covers for a child that is started on demand."""
        missing_report = ChildReport(not_ready_reasons=["not responding"] if self.has_permanent_children else [])
        reports = {child.index: child.report or missing_report for child in self.children}
        return [(index, reason) for index, report in reports.items() for reason in report.not_ready_reasons]

    @asynccontextmanager
    async def run_children(self) -> AsyncIterator[None]:
        """On exit, wait until every child has committed its batches and exited."""
        self._assign_gates()
        tasks = [asyncio.create_task(self._run_control_loop())] if (self._fixed_count or self._cpu_count) > 1 else []
        try:
            yield
        finally:
            for task in (*tasks, *self._lag_tasks.values()):
                task.cancel()
            await asyncio.gather(*(child.stop() for child in self.children))

    async def _run_control_loop(self) -> None:
        load_sampler = LoadSampler(list(self._running_gates.values()))
        if not self._fixed_count:  # with a backlog at start-up, the children start while the parent joins its groups
            self._lag_tasks = {name: asyncio.create_task(self._scale_up(name, [])) for name in self._scalers}
        while True:
            await asyncio.sleep(REPORT_INTERVAL_SECONDS)
            if not self._fixed_count:
                for name, parent_load in load_sampler.measure_loads().items():
                    self._scale_gate(name, parent_load)
            self._assign_gates()

    def _scale_gate(self, name: str, parent_load: GateLoad) -> None:
        scaler = self._scalers[name]
        previous_count = scaler.process_count
        reports = [child.report for child in self.children[: previous_count - 1]]
        loads = [parent_load, *(report.loads.get(name, _NOT_JOINED) if report else _NOT_JOINED for report in reports)]
        scaler.record_loads(time.monotonic(), loads)
        if scaler.process_count < previous_count:
            log.info("%s has no backlog, and scales down to %s", name, _format_process_count(scaler))
        elif previous_count < self._cpu_count and scaler.is_overloaded(loads) and self._lag_tasks[name].done():
            self._lag_tasks[name] = asyncio.create_task(self._scale_up(name, loads))

    async def _scale_up(self, name: str, loads: Sequence[GateLoad]) -> None:
        scaler, loop = self._scalers[name], asyncio.get_running_loop()
        with suppress(StreamdqError):  # the gate reports the outage
            lags = await loop.run_in_executor(BACKGROUND_EXECUTOR, self._running_gates[name].fetch_lags)
            max_process_count = await loop.run_in_executor(BACKGROUND_EXECUTOR, self._compute_max_process_count)
            previous_count = scaler.process_count
            scaler.scale_up(lags, loads, max_process_count)
            if scaler.process_count > previous_count:
                log.info("%s has a backlog, and scales up to %s", name, _format_process_count(scaler))
                self._assign_gates()
        await asyncio.sleep(_LAG_POLL_INTERVAL_SECONDS)

    def _compute_max_process_count(self) -> int:
        process_bytes = max(_PROCESS_MEMORY_BYTES, 2 * _measure_resident_bytes({child.pid for child in self.children}))
        running_count = max(scaler.process_count for scaler in self._scalers.values())
        free_count = min(psutil.virtual_memory().available, get_free_memory_bytes()) / process_bytes
        return int(min(self._cpu_count, get_memory_limit_bytes() / process_bytes, running_count + free_count))

    def _assign_gates(self) -> None:
        """A child joins a group after the parent, which creates the topics and reports any start-up error once."""
        counts = {name: self._fixed_count or scaler.process_count for name, scaler in self._scalers.items()}
        total_count = self._fixed_count or max(counts.values(), default=1)
        self.children += [ChildProcess(index, self._config) for index in range(len(self.children) + 1, total_count)]
        opened_names = [name for name, gate in self._running_gates.items() if gate.state.has_started_reading]
        gates = [running_gate.gate for running_gate in self._running_gates.values()] if total_count > 1 else []
        snapshots = [TopologySnapshot.from_topology(gate.topology) for gate in gates]
        for child in self.children:
            gate_names = {name for name in opened_names if child.index < counts[name]}
            child.assign_gates(gate_names, snapshots, is_needed=child.index < total_count)


def _measure_resident_bytes(worker_pids: Container[int | None]) -> int:
    """Measure this process and its Python checks, of which each child starts its own copies."""
    parent = psutil.Process()
    total_bytes: int = parent.memory_info().rss
    for process in parent.children():
        if process.pid not in worker_pids:
            with suppress(psutil.Error):  # the process has exited
                total_bytes += process.memory_info().rss
    return total_bytes


def _format_process_count(scaler: GateScaler) -> str:
    return format_count(scaler.process_count, "worker")
