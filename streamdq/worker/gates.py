"""Runs gates in a Faust app. Each has record, monitor and resolver agents, and maintenance and reload timers."""

import asyncio
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, override

import faust
import mode

from streamdq.config.topology import Topology, ValidationTopics
from streamdq.core.errors import StreamdqError
from streamdq.core.ruleset import RuleSet
from streamdq.gate.backlog_slots import BacklogSlots
from streamdq.gate.gate import Gate
from streamdq.gate.maintenance import MAINTENANCE_INTERVAL_SECONDS
from streamdq.gate.resolver import ResolverSession
from streamdq.gate.session import GateSession
from streamdq.gate.state import GateState
from streamdq.gate.validation.session import RequestSession
from streamdq.infra import metrics
from streamdq.infra.connections import Connections
from streamdq.infra.dependency_status import DependencyStatus
from streamdq.infra.threads import BACKGROUND_EXECUTOR
from streamdq.infra.topics.deployment import Deployment
from streamdq.infra.topics.registrations import GateConflict, GateRegistry
from streamdq.monitoring.session import MonitorSession
from streamdq.worker.agent import AgentService
from streamdq.worker.reload import Reloader

type StartupErrorHandler = Callable[[StreamdqError], None] | None
_RESOLVER_IDLE_SECONDS = 60  # without a deferred record, after which the resolver closes its clients
_MAX_MAINTENANCE_SECONDS = 15  # the interval with many gates; each run makes over ten requests
_MAX_CONCURRENT_BACKLOGS = 3  # one computes while the others wait for I/O; more would only contend for the GIL


@dataclass
class ChildRole:
    """The work of a child process: the record agents of `gate_names`, which its parent may change at any time."""

    is_permanent: bool  # a permanent child also serves validation request topics
    gate_names: set[str] = field(default_factory=set)


class RunningGate:
    """`gate` is replaced when the rules are reloaded, so do not cache it."""

    def __init__(
        self,
        app: faust.App,
        topology: Topology,
        deployment: Deployment,
        slots: BacklogSlots,
        on_startup_error: StartupErrorHandler,
        child_role: ChildRole | None,
        timer_phase: float,
    ) -> None:
        """`timer_phase`, from 0 to 1, staggers the timers of many gates, which then need few threads between them."""
        self._deployment, self._slots = deployment, slots
        self.state = state = GateState(DependencyStatus(topology.settings.gate))
        state.has_started_reading = child_role is not None  # the parent has
        self.gate = gate = Gate(topology, deployment, state)
        self.lineage = gate.lineage  # the run of the rules that the current session uses
        self.has_lineage_begun = False

        def fail_startup(error: StreamdqError) -> None:
            assert on_startup_error
            self.lineage.end_run("FAIL", str(error))
            on_startup_error(error)

        name = f"streamdq.{gate.name}"
        self.record_agent = AgentService(
            app,
            name,
            self._open_gate_session,
            state.dependency_status,
            state.stop_event,
            on_startup_error=fail_startup if on_startup_error else None,
            on_restart=metrics.RESTARTS.labels(gate.name).inc,
            is_needed=lambda: child_role is None or gate.name in child_role.gate_names,
        )
        self.monitor_agent = AgentService(
            app, f"{name}:monitors", self._open_monitor_session, state.dependency_status, state.stop_event
        )
        self.resolver_agent = AgentService(
            app,
            f"{name}:resolver",
            lambda: ResolverSession(self.gate),
            state.dependency_status,
            state.stop_event,
            is_needed=lambda: time.monotonic() - state.deferred_at < _RESOLVER_IDLE_SECONDS,
        )
        self._fingerprint = topology.rules.fingerprint
        metrics.RULES.labels(gate.name, self._fingerprint).set(1)
        interval_seconds = min(MAINTENANCE_INTERVAL_SECONDS / gate.cluster.scale_factor**2, _MAX_MAINTENANCE_SECONDS)
        add_timer = partial(_add_timer, app, state.stop_event, timer_phase)
        add_timer(f"{name}:maintenance", interval_seconds, self._run_maintenance)
        if child_role is None:  # a child receives its rules from the parent
            reloader = Reloader(topology, deployment.connections, self._validate_and_replace_rules)
            add_timer(f"{name}:reload", MAINTENANCE_INTERVAL_SECONDS, reloader.check_for_changes)

    @property
    def agents(self) -> list[AgentService[Any]]:
        return [self.record_agent, self.monitor_agent, self.resolver_agent]

    @property
    def has_backlog(self) -> bool:
        """False while the gate is paused or waits for a dependency."""
        session = self.record_agent.session
        return bool(session and session.has_backlog and not self.state.dependency_status.get_outage_reasons())

    def get_partitions(self) -> list[int] | None:
        """Return None while this process is not in the gate's group."""
        assignment = session.consumer.assignment if (session := self.record_agent.session) else None
        return assignment.partitions if assignment else None

    def fetch_lags(self) -> dict[int, int]:
        """Return the number of offsets that the gate's group has yet to read, by partition. This blocks."""
        cluster, settings = self.gate.cluster, self.gate.settings
        source = cluster.get_topic(settings.source)
        if settings.start != "earliest" and not self.record_agent.has_joined_group:
            is_shadow = self.gate.topology.shadow_start_ms is not None
            if is_shadow or not cluster.get_committed_offsets(settings.group, source):
                return {}  # the first assignment skips records
        ranges = cluster.get_unprocessed_ranges(settings.group, source)
        return {partition: len(offsets) for partition, offsets in ranges.items()}

    def get_not_ready_reasons(self) -> list[str]:
        """Return the reasons why records are not being processed. A pause is intentional, so it is not one."""
        if outage_reasons := self.state.dependency_status.get_outage_reasons():
            return outage_reasons
        return [] if self.record_agent.has_joined_group else ["joining the consumer group"]

    def replace_rules(self, rules: RuleSet) -> None:
        """Activate rules that the parent process has validated."""
        self._replace_gate(Gate(replace(self.gate.topology, rules=rules), self._deployment, self.state))

    def _validate_and_replace_rules(self, topology: Topology) -> None:
        gate = Gate(topology, self._deployment, self.state)
        if topology.rules.max_blocking_window_ms > self.gate.engine.rules.max_blocking_window_ms:
            gate.build_router()  # raises if the clean topic cannot hold the longer window
        self._replace_gate(gate)

    def _replace_gate(self, gate: Gate) -> None:
        """A session keeps the `Gate` that it was opened with, so each batch is evaluated with one rule set."""
        self.gate = gate
        for agent in self.agents:
            agent.renew_session()

    def _open_gate_session(self) -> GateSession:
        gate = self.gate
        if (fingerprint := gate.engine.rules.fingerprint) != self._fingerprint:
            metrics.RULES.remove(gate.name, self._fingerprint)
            metrics.RULES.labels(gate.name, fingerprint).set(1)
            self._fingerprint = fingerprint
        if gate.lineage is not self.lineage:
            self.lineage.end_run("COMPLETE")
            self.lineage = gate.lineage
        self.lineage.begin_run()
        self.has_lineage_begun = True
        try:
            gate.registry.register_gate()
        except GateConflict:
            self.monitor_agent.renew_session()  # it must leave its group too
            raise
        return GateSession(gate, self._slots)

    def _open_monitor_session(self) -> MonitorSession:
        gate = self.gate
        gate.registry.register_gate()
        return MonitorSession(gate.topology, self._deployment)

    def _run_maintenance(self) -> None:
        if session := self.record_agent.session:
            session.run_maintenance()


def _add_timer(
    app: faust.App,
    stop_event: threading.Event,
    phase: float,
    name: str,
    interval_seconds: float,
    function: Callable[[], None],
) -> None:
    """Call `function` on a background thread, `phase` intervals after each tick, unless its last call is running."""
    previous_call: asyncio.Future[None] | None = None

    def start_call() -> None:
        nonlocal previous_call
        if not stop_event.is_set() and (previous_call is None or previous_call.done()):
            previous_call = asyncio.get_running_loop().run_in_executor(BACKGROUND_EXECUTOR, function)

    async def schedule_call() -> None:
        # Not awaited: `function` blocks during an outage, and Faust logs a warning about a slow timer.
        asyncio.get_running_loop().call_later(phase * interval_seconds, start_call)

    app.timer(interval_seconds, name=name, max_drift_correction=0)(schedule_call)


class GateService(mode.Service):
    """Starts and stops with the app."""

    mundane_level = "debug"

    def __init__(
        self,
        app: faust.App,
        topologies: Sequence[Topology],
        connections: Connections,
        on_startup_error: StartupErrorHandler = None,
        child_role: ChildRole | None = None,
    ) -> None:
        super().__init__()
        self._is_child = child_role is not None
        source_topics = [topology.settings.source for topology in topologies if topology.settings.source]
        self.deployment = Deployment(connections, len(topologies), source_topics)
        slots = BacklogSlots(_MAX_CONCURRENT_BACKLOGS)
        deployments = self.deployment.iter_gate_copies()
        self.running_gates = [
            RunningGate(app, topology, next(deployments), slots, on_startup_error, child_role, index / len(topologies))
            for index, topology in enumerate(topologies)
            if topology.settings.source
        ]
        self._agents: list[mode.Service] = []
        for running_gate in self.running_gates:
            self._agents += [running_gate.record_agent] if child_role else running_gate.agents
        if child_role is None or child_role.is_permanent:
            for topics in dict.fromkeys(filter(None, (topology.settings.validation for topology in topologies))):
                self._agents.append(self._create_validation_agent(app, topics))
        for topology in topologies:
            if not topology.settings.source:
                self._agents.append(self._create_scheduled_checks_agent(app, topology))
        app.service(self)  # type: ignore[arg-type]

    def _create_validation_agent(self, app: faust.App, topics: ValidationTopics) -> mode.Service:
        """Create the agent of a request topic. Its outages are attributed to the first gate that uses the topic."""
        served = [running for running in self.running_gates if running.gate.settings.validation == topics]
        open_session = partial(RequestSession, topics, lambda: [running.gate for running in served], self.deployment)
        state = served[0].state
        return AgentService(app, topics.group, open_session, state.dependency_status, state.stop_event)

    def _create_scheduled_checks_agent(self, app: faust.App, topology: Topology) -> mode.Service:
        """Create the monitor agent of a topology without a source, which has no other agent."""
        name = topology.settings.gate
        registry = GateRegistry(self.deployment.cluster, topology.settings)

        def open_session() -> MonitorSession:
            registry.register_gate()
            return MonitorSession(topology, self.deployment)

        agent = AgentService(app, f"streamdq.{name}:monitors", open_session, DependencyStatus(name), threading.Event())

        def count_assigned_partitions() -> int:
            assignment = session.consumer.assignment if (session := agent.session) else None
            return len(assignment.partitions) if assignment else 0

        # As with a gate, this lets Prometheus alert when no worker has the assignment.
        metrics.PARTITIONS.labels(name).set_function(count_assigned_partitions)
        return agent

    @override
    async def on_start(self) -> None:
        self.deployment.cluster_state.start(controls_only=self._is_child)
        for agent in self._agents:
            await agent.start()

    @override
    async def on_stop(self) -> None:
        await asyncio.gather(
            asyncio.to_thread(self.deployment.cluster_state.close),
            asyncio.to_thread(self.deployment.activity.close),
            *(agent.stop() for agent in self._agents),
        )
        for running_gate in self.running_gates:
            if running_gate.has_lineage_begun:
                running_gate.lineage.end_run("COMPLETE")
