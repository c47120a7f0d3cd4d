"""Starts the demo's services, worker and traffic, and stops them in reverse order."""

import json
import re
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from itertools import chain, count
from pathlib import Path

from streamdq.cli.demo.clicks import BOT_RULE, ORPHAN_RULE
from streamdq.cli.demo.impressions import PARTITION_COUNT
from streamdq.cli.demo.metrics_snapshot import MetricsHistory, MetricsSnapshot, QuarantineTail
from streamdq.cli.demo.services import start_embedded_kafka, start_embedded_redis
from streamdq.cli.demo.traffic import TrafficGenerator, iter_ticks
from streamdq.cli.demo.worker import WorkerProcess, start_worker
from streamdq.config.rules import load_rules
from streamdq.config.topology import Topology, load_topologies
from streamdq.core.errors import StreamdqError
from streamdq.core.monitors.incident import Incident
from streamdq.infra.connections import Connections
from streamdq.infra.kafka.cluster import Cluster
from streamdq.infra.topics.cluster_state import ClusterState
from streamdq.infra.topics.deferred import get_deferred_topic_name
from streamdq.infra.topics.deployment import list_internal_topics
from streamdq.infra.topics.epochs import get_epochs_topic
from streamdq.infra.topics.ledger import get_ledger_topic
from streamdq.infra.topics.time_index import get_time_index_topic

_DEMO_DIRECTORY = Path(__file__).parent
_TOPOLOGY_PATHS = [_DEMO_DIRECTORY / name for name in ("topology.yaml", "clicks.yaml", "billing.yaml")]
_SCRAPE_INTERVAL_SECONDS = 0.5
_START_TIMEOUT_SECONDS = 60
_DRAIN_TIMEOUT_SECONDS = 5
# A replay checks ids against the clean topic, and the embedded broker keeps only 5 MiB per partition.
_CLEAN_PARTITION_COUNT = 24

type InterruptCheck = Callable[[], bool]


@dataclass
class DemoEnvironment:
    topology: Topology
    clicks_topology: Topology
    worker: WorkerProcess
    traffic: TrafficGenerator
    quarantine_tail: QuarantineTail
    cluster_state: ClusterState
    metrics: MetricsHistory = field(default_factory=MetricsHistory)
    click_metrics: MetricsSnapshot = field(default_factory=MetricsSnapshot)

    def run_traffic(self, duration_seconds: float, is_interrupted: InterruptCheck) -> Iterator[None]:
        """Send traffic, and yield after each scrape of the worker's metrics."""
        next_scrape_time = time.monotonic() + _SCRAPE_INTERVAL_SECONDS
        for now in iter_ticks(duration_seconds, is_interrupted):
            self.traffic.send_due_records()
            if now >= next_scrape_time:
                next_scrape_time = now + _SCRAPE_INTERVAL_SECONDS
                self._refresh_state()
                yield

    def drain_backlog(self) -> None:
        """Wait until the gate has evaluated all sent records, so that the final counts add up."""
        sent_count = self.traffic.sent_count
        for _ in iter_ticks(_DRAIN_TIMEOUT_SECONDS, lambda: self.metrics.latest.evaluated_count >= sent_count):
            self._refresh_state()

    def list_incidents(self) -> list[Incident]:
        """Return the gate's incidents, oldest first."""
        incidents = self.cluster_state.get_incidents(self.topology.settings.gate)
        return sorted(incidents, key=lambda incident: incident.opened_at)

    def describe_clicks(self) -> str:
        snapshot = self.click_metrics
        orphan_count, bot_count = (snapshot.failed_counts.get(rule, 0) for rule in (ORPHAN_RULE, BOT_RULE))
        return (
            f"Clicks: {snapshot.clean_count:,} clean, {orphan_count:,} without an impression, "
            f"{bot_count:,} from a bot; {snapshot.deferred_count:,} had to wait"
        )

    def _refresh_state(self) -> None:
        if metrics_text := self.worker.get("/metrics"):
            self.metrics.add_snapshot(MetricsSnapshot.from_text(metrics_text, self.topology.settings.gate))
            self.click_metrics = MetricsSnapshot.from_text(metrics_text, self.clicks_topology.settings.gate)
        self.quarantine_tail.read()


@contextmanager
def start_demo_environment(rule_files: Sequence[Path], is_interrupted: InterruptCheck) -> Iterator[DemoEnvironment]:
    """Yield once the worker is ready for records, or `is_interrupted()` is true."""
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        topologies = load_topologies(_TOPOLOGY_PATHS)
        for path in rule_files:
            gate_names = {topology.settings.gate for topology in topologies}
            topologies += load_topologies([_write_idle_topology(path, directory, gate_names)])
        impressions_topology, clicks_topology = topologies[:2]
        settings = impressions_topology.settings
        source, clean, quarantine = settings.source, settings.clean, settings.quarantine
        assert clean and quarantine
        # The embedded broker cannot create topics after it has started.
        partition_counts = {name: 1 for topology in topologies for name in _list_topics(topology)}
        partition_counts |= {source: PARTITION_COUNT, quarantine: PARTITION_COUNT, clean: _CLEAN_PARTITION_COUNT}
        connections = Connections(
            kafka=stack.enter_context(start_embedded_kafka(partition_counts)),
            kafka_config=str(_DEMO_DIRECTORY / "kafka.properties"),
            redis=stack.enter_context(start_embedded_redis()),
        )
        worker = stack.enter_context(start_worker([topology.path for topology in topologies], connections))
        cluster = Cluster(connections)
        quarantine_tail = stack.enter_context(closing(QuarantineTail(cluster, quarantine)))
        is_ready = any(worker.get("/readyz") for _ in iter_ticks(_START_TIMEOUT_SECONDS, is_interrupted))
        if not is_ready and not is_interrupted():
            cause = worker.get_last_log_line()
            raise StreamdqError(f"the worker was not ready after {_START_TIMEOUT_SECONDS} s: {cause}")
        cluster_state = stack.enter_context(closing(ClusterState(cluster)))
        cluster_state.start()
        traffic = stack.enter_context(closing(TrafficGenerator(cluster, source, clicks_topology.settings.source)))
        yield DemoEnvironment(impressions_topology, clicks_topology, worker, traffic, quarantine_tail, cluster_state)


def _write_idle_topology(rules_path: Path, directory: Path, used_gate_names: set[str]) -> Path:
    """Write the topology of a gate without traffic, which lets the console evaluate records against `rules_path`."""
    load_rules(rules_path)  # so that an error is reported against the user's file
    stem = re.sub("[^A-Za-z0-9_-]", "-", rules_path.stem)
    candidate_names = chain([stem], (f"{stem}-{number}" for number in count(2)))
    name = next(name for name in candidate_names if name not in used_gate_names)
    topics = {"source": name, "clean": f"{name}.clean", "quarantine": f"{name}.quarantine"}
    settings = {"gate": name, "rules": str(rules_path.resolve()), "delivery": "at-least-once", **topics}
    topology_path = directory / f"{name}.yaml"
    topology_path.write_text(json.dumps(settings))
    return topology_path


def _list_topics(topology: Topology) -> list[str]:
    settings = topology.settings
    internal_topics = [*list_internal_topics(settings.gate, settings.is_observe_only), get_ledger_topic(settings.gate)]
    internal_topics += [get_epochs_topic(settings.gate), get_time_index_topic(settings.gate)]
    record_topics = filter(None, (settings.source, settings.clean, settings.quarantine))
    referenced_topics = (reference.topic for _, reference in topology.rules.reference_rules)
    return [
        *record_topics,
        *referenced_topics,
        get_deferred_topic_name(settings.gate),
        *(topic.name for topic in internal_topics),
    ]
