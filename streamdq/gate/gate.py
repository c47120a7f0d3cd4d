"""A gate in one worker: its rules, and the components that its sessions share."""

import uuid
from functools import partial

from streamdq.config.keywords.exists_in import open_referenced_format
from streamdq.config.topology import Topology
from streamdq.core.batch import Batch
from streamdq.core.engine import Engine
from streamdq.core.ruleset import DELIVER_RULE
from streamdq.core.units import to_datetime
from streamdq.core.verdicts import Verdicts
from streamdq.gate.batch_metrics import BatchMetrics, ShadowLogSummary, initialize_metric_series
from streamdq.gate.maintenance import Maintenance
from streamdq.gate.state import GateState
from streamdq.infra.claims.manager import ClaimManager, GateNames
from streamdq.infra.clock import get_now_ms
from streamdq.infra.connections import Connections
from streamdq.infra.kafka.outputs import open_outputs
from streamdq.infra.kafka.router import ObservedSizeLimits, Router
from streamdq.infra.references.manager import ReferenceManager
from streamdq.infra.topics.control import Controls
from streamdq.infra.topics.deferred import DeferredTopic
from streamdq.infra.topics.deployment import Deployment
from streamdq.infra.topics.registrations import GateRegistry
from streamdq.sinks.lineage.datasets import build_topic_datasets
from streamdq.sinks.lineage.model import Job, ParentRun
from streamdq.sinks.lineage.run import LineageRun, ReportedRun


class Gate:
    def __init__(self, topology: Topology, deployment: Deployment, state: GateState) -> None:
        """A gate's rules never change. A reload creates a new `Gate` with the same `state`."""
        self.topology, self.state = topology, state
        connections = deployment.connections
        self.settings = settings = topology.settings
        self.name = settings.gate
        topology.rules.require_mask_key()
        self.open_format = partial(topology.format.open, connections)
        self.engine = Engine(topology.rules, self.open_format(), settings.sample)
        redis_url = connections.redis_url() if topology.rules.unique_rules else None
        self.cluster, self.cluster_state = deployment.cluster, deployment.cluster_state
        self.registry = GateRegistry(self.cluster, settings)
        self.shadow_summary = ShadowLogSummary(self.name) if topology.shadow_start_ms else None
        self.lineage = _create_lineage_run(topology, connections)
        self.claim_manager: ClaimManager | None = None
        if redis_url:
            names = GateNames(settings.gate, settings.group, settings.source, settings.clean, settings.quarantine)
            self.claim_manager = ClaimManager(
                names,
                topology.rules,
                self.open_format,
                self.cluster,
                redis_url,
                state.dependency_status,
                state.stop_event,
            )
        self.reference_manager: ReferenceManager | None = None
        if topology.rules.reference_rules:
            self.reference_manager = ReferenceManager(
                settings.group,
                settings.source,
                topology.rules,
                partial(open_referenced_format, topology.format, connections),
                repr(settings.format),
                self.cluster,
                connections.redis_url(),
                state.dependency_status,
                state.stop_event,
            )
        self.deferred_topic = DeferredTopic(self.cluster, self.name)
        self.maintenance = Maintenance(settings, self.cluster, state, self.claim_manager, self.reference_manager)
        self._instance_id = uuid.uuid4().hex
        initialize_metric_series(self.name, topology.rules.names + [DELIVER_RULE] * bool(settings.clean))

    @property
    def controls(self) -> Controls:
        return self.cluster_state.get_controls(self.name)

    @property
    def progress_interval_seconds(self) -> float:
        """The interval between watermark reports while idle: a quarter of the shortest monitor interval, or less."""
        return min([5, *(monitor.interval_ms / 4000 for monitor in self.engine.rules.monitors)])

    def get_transactional_id(self, group: str) -> str | None:
        """The group's generation fences stale workers, so this id only has to be unique."""
        return f"{group}.{self._instance_id}" if self.settings.delivery == "exactly-once" else None

    def build_router(self) -> Router | None:
        """Build a router from the current topic metadata. Return None for an observe-only gate."""
        self.registry.verify_registration()
        source = self.cluster.get_topic(self.settings.source)
        if not self.settings.clean or not self.settings.quarantine:
            return None
        opened_outputs = open_outputs(
            self.cluster,
            source,
            self.settings.clean,
            self.settings.quarantine,
            self.engine.rules.max_blocking_window_ms,
        )
        outputs = self.registry.align_partitions(source, opened_outputs)
        state = self.state
        if (topic_configs := [output.config for output in outputs]) != state.size_limits.topic_configs:
            state.size_limits = ObservedSizeLimits(topic_configs)  # the old limits were observed under other settings
        router = Router(self.name, source, *map(state.size_limits.apply_to_output, outputs))
        router.verify_masks(self.cluster, self.engine.rules)
        state.latest_router = router
        return router

    def evaluate_batch(self, batch: Batch, router: Router | None, engine: Engine | None = None) -> Verdicts:
        """Apply the rules that need only the record, then the operators' overrides and the clean topic's limits.

        A thread other than the record agent's must pass its own `engine`.
        """
        verdicts = (engine or self.engine).evaluate_batch(batch)
        self.adjust_verdicts(verdicts, router)
        return verdicts

    def adjust_verdicts(self, verdicts: Verdicts, router: Router | None) -> None:
        now_ms = get_now_ms()
        verdicts.waive_rules(self.controls.get_overridden_rules(to_datetime(now_ms)))
        if router:
            router.check_deliverable(verdicts, now_ms)

    def publish_batch_metrics(self, batch_metrics: BatchMetrics) -> None:
        """Add a committed batch to the Prometheus metrics, the lineage run and the shadow log summary."""
        batch_metrics.publish_metrics(self.name)
        self.lineage.add_counts(batch_metrics.rule_counts)
        if self.shadow_summary:
            self.shadow_summary.add_counts(batch_metrics.rule_counts)


def _create_lineage_run(topology: Topology, connections: Connections) -> LineageRun:
    settings, lineage_settings = topology.settings, topology.lineage
    if not lineage_settings:
        return LineageRun()
    topics_by_role = {"source": settings.source, "clean": settings.clean, "quarantined": settings.quarantine}
    datasets = build_topic_datasets(lineage_settings, connections, topics_by_role)
    source, parent = datasets.pop("source"), ParentRun.from_environment()
    job = Job(settings.gate, "GATE", topology.rules, source, datasets, topology.path, settings.owner, parent)
    return ReportedRun(job, lineage_settings, connections)
