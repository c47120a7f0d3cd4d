"""A child process of `streamdq run`. It runs the record agents of the gates that its parent assigns to it."""

import asyncio
import socket
from collections.abc import AsyncIterator
from importlib.metadata import version

from streamdq.config.topology import TopologySnapshot
from streamdq.core.errors import StreamdqError
from streamdq.infra import metrics
from streamdq.infra.connections import Connections
from streamdq.infra.shared_counters import CounterWriter
from streamdq.infra.threads import BACKGROUND_EXECUTOR
from streamdq.worker.app import create_app, install_signal_handlers
from streamdq.worker.gates import ChildRole, GateService
from streamdq.worker.load import LoadSampler
from streamdq.worker.memory import prefer_oom_kill
from streamdq.worker.messages import REPORT_INTERVAL_SECONDS, Channel, ChildReport, ChildUpdate
from streamdq.worker.watchdog import watch_event_loop


async def run_child(connections: Connections, socket_descriptor: int, counter_descriptor: int) -> int:
    """Return the exit status, after SIGTERM or the parent's exit."""
    metrics.share_counters(CounterWriter(counter_descriptor))
    channel = await Channel.from_socket(socket.socket(fileno=socket_descriptor))
    messages = channel.iter_messages()
    if (config := await anext(messages, None)) is None:
        return 0
    try:
        if (installed_version := version("streamdq")) != config.version:
            raise StreamdqError(f"streamdq {installed_version} is installed, but the parent runs {config.version}")
        if not config.is_permanent:
            prefer_oom_kill()
        await _run_gates(connections, channel, messages, ChildRole(config.is_permanent))
    except StreamdqError as error:
        channel.send_message(ChildReport(error=str(error)))
        return 2
    return 0


async def _run_gates(
    connections: Connections, channel: Channel, updates: AsyncIterator[ChildUpdate], role: ChildRole
) -> None:
    if (update := await anext(updates, None)) is None:
        return
    role.gate_names = update.gate_names
    topologies = [snapshot.load_topology(connections) for snapshot in update.snapshots]
    app, stop_event = create_app(), install_signal_handlers()
    gate_service = GateService(app, topologies, connections, child_role=role)
    del update, topologies  # so that a reload frees the first rules
    receive_task = asyncio.create_task(_receive_updates(updates, connections, gate_service, role))
    receive_task.add_done_callback(lambda _: stop_event.set())
    async with watch_event_loop():
        await app.start()
        report_task = asyncio.create_task(_send_reports(channel, gate_service, role))
        await stop_event.wait()
        await gate_service.stop()
        await app.stop()
        report_task.cancel()
    if receive_task.done():
        receive_task.result()  # raises if new rules failed to load


async def _receive_updates(
    updates: AsyncIterator[ChildUpdate], connections: Connections, gate_service: GateService, role: ChildRole
) -> None:
    running_gates = {running_gate.gate.name: running_gate for running_gate in gate_service.running_gates}

    def apply_snapshots(snapshots: list[TopologySnapshot]) -> None:
        for snapshot in snapshots:
            running_gates[snapshot.settings.gate].replace_rules(snapshot.load_rules(connections))

    async for update in updates:
        # While new rules load, leave the gate's group, so that the old rules evaluate no more records.
        role.gate_names = update.gate_names - {snapshot.settings.gate for snapshot in update.snapshots}
        await asyncio.get_running_loop().run_in_executor(BACKGROUND_EXECUTOR, apply_snapshots, update.snapshots)
        role.gate_names = update.gate_names


async def _send_reports(channel: Channel, gate_service: GateService, role: ChildRole) -> None:
    load_sampler = LoadSampler(gate_service.running_gates)
    while True:
        reasons = [
            f"{running_gate.gate.name}: {reason}"
            for running_gate in gate_service.running_gates
            for reason in (
                running_gate.get_not_ready_reasons()
                if role.is_permanent
                else running_gate.state.dependency_status.get_outage_reasons()
            )
            if role.is_permanent or running_gate.gate.name in role.gate_names
        ]
        samples = [
            sample
            for gauge in metrics.PER_PROCESS_GAUGES
            for family in gauge.collect()
            for sample in family.samples
            if sample.labels["gate"] in role.gate_names
        ]
        channel.send_message(ChildReport(load_sampler.measure_loads(), reasons, samples))
        await asyncio.sleep(REPORT_INTERVAL_SECONDS)
