"""Runs the checks in order. An error in one check becomes a finding, and the other checks still run."""

from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from streamdq.cli.doctor import redis, topics, traffic
from streamdq.cli.doctor.creation import check_creation, iter_auxiliary_specs
from streamdq.cli.doctor.findings import Finding
from streamdq.cli.doctor.permissions import check_permissions
from streamdq.cli.doctor.references import check_reference
from streamdq.config.keywords.exists_in import open_referenced_format
from streamdq.config.topology import Topology
from streamdq.core.engine import Engine
from streamdq.core.errors import StreamdqError, Unavailable, format_suggestion
from streamdq.infra.connections import Connections
from streamdq.infra.kafka.cluster import Cluster
from streamdq.infra.registry import RegistryClient

# By dependency, then by a substring of the error's cause. The first match applies.
_REMEDIATIONS = {
    "kafka": {
        "authorization": "Grant the missing ACLs, and run the doctor again.",
        "token": "Check the sasl.oauthbearer settings in the file that STREAMDQ_KAFKA_CONFIG names.",
        "authentication": "Check sasl.mechanism and the credentials in the file that STREAMDQ_KAFKA_CONFIG names.",
        "certificate": "Set ssl.ca.location to the brokers' CA, and use a host name from their certificates.",
        "": "Check STREAMDQ_KAFKA, and that security.protocol in STREAMDQ_KAFKA_CONFIG matches the listener.",
    },
    "redis": {
        "permission": f"Give the Redis user: {redis.REQUIRED_ACL}",
        "password": "Put the right user and password in STREAMDQ_REDIS, as in rediss://USER:PASSWORD@HOST:6379.",
        "authenticat": "Put a password in STREAMDQ_REDIS, as in rediss://USER:PASSWORD@HOST:6379.",
        "certificate": "Add ?ssl_ca_certs=FILE to STREAMDQ_REDIS, and use a host name that is in the certificate.",
        "": "Check that Redis is up at STREAMDQ_REDIS. The URL starts with rediss:// for TLS, and redis:// without.",
    },
    "registry": {"": "Check STREAMDQ_REGISTRY, and the credentials in the file that STREAMDQ_REGISTRY_CONFIG names."},
}


class Diagnostics:
    def __init__(self, topologies: Sequence[Topology], connections: Connections) -> None:
        self._topologies, self._connections = topologies, connections
        source_topics = [topology.settings.source for topology in topologies if topology.settings.source]
        self._cluster = Cluster(connections, source_topics=source_topics)
        self._engines = {
            topology.settings.gate: Engine(topology.rules, topology.format.open(connections)) for topology in topologies
        }
        self._is_kafka_reachable = False
        self._redis_servers: redis.RedisServers | None = None
        self._claim_bytes_by_gate: dict[str, float] = {}

    def iter_findings(self) -> Iterator[Finding]:
        yield from _report_errors("kafka", self._check_kafka())
        if any(_has_redis_state(topology) or redis.find_redis_sets(topology.rules) for topology in self._topologies):
            yield from _report_errors("redis", self._check_redis())
        if any(engine.format.uses_registry for engine in self._engines.values()):
            yield from _report_errors("registry", self._check_registry())
        for topology in self._topologies:
            yield from (replace(finding, gate=topology.settings.gate) for finding in self._check_gate(topology))
        if self._redis_servers and self._claim_bytes_by_gate:
            unsharded_gates = [entry.settings.gate for entry in self._topologies if len(entry.rules.unique_rules) > 1]
            yield self._redis_servers.check_memory_capacity(self._claim_bytes_by_gate, unsharded_gates)

    def _check_kafka(self) -> Iterator[Finding]:
        cluster_id, properties = self._cluster.get_cluster_id(), self._connections.kafka_properties()
        self._is_kafka_reachable = True
        protocol = properties.get("security.protocol", "plaintext").upper()
        yield Finding("ok", "kafka", f"Connected to the cluster {cluster_id} over {protocol}.")
        if protocol == "SASL_PLAINTEXT":
            yield Finding("warning", "kafka", "Credentials are sent without TLS.", "Set security.protocol=SASL_SSL.")

    def _check_redis(self) -> Iterator[Finding]:
        self._redis_servers = redis.RedisServers(self._connections.redis_url())
        yield self._redis_servers.describe_connection()
        if any(map(_has_redis_state, self._topologies)):
            yield self._redis_servers.check_eviction()
            yield self._redis_servers.check_permissions()

    def _check_registry(self) -> Iterator[Finding]:
        RegistryClient(self._connections.registry_properties()).fetch_schema(1, {})  # "not found" also counts
        yield Finding("ok", "registry", "The schema registry responds.")

    def _check_gate(self, topology: Topology) -> Iterator[Finding]:
        if topology.rules.mask_key_id:
            yield from _report_errors("mask key", _check_mask_key(topology))
        if self._redis_servers:
            yield from _report_errors("look-ups", self._redis_servers.check_sets(topology.rules))
        if not self._is_kafka_reachable:
            yield Finding("skipped", "topics", "Permissions, topics and traffic cannot be checked without Kafka.")
            return
        yield from _report_errors("permissions", check_permissions(self._cluster, topology))
        yield from check_creation(self._cluster, iter_auxiliary_specs(topology))
        if topology.settings.source:
            yield from _report_errors("topics", self._check_topics_and_traffic(topology))
            yield from _report_errors("references", self._check_references(topology))

    def _check_references(self, topology: Topology) -> Iterator[Finding]:
        settings, bytes_by_gate = topology.settings, self._claim_bytes_by_gate
        gates_by_output = {other.settings.clean: other.settings.gate for other in self._topologies}
        for reference in {reference.index_key: reference for _, reference in topology.rules.reference_rules}.values():
            record_format = open_referenced_format(topology.format, self._connections, reference)
            for finding in check_reference(self._cluster, reference, record_format, settings.group, gates_by_output):
                bytes_by_gate[settings.gate] = bytes_by_gate.get(settings.gate, 0) + finding.measurements.get(
                    "bytes", 0
                )
                yield finding

    def _check_topics_and_traffic(self, topology: Topology) -> Iterator[Finding]:
        cluster, settings = self._cluster, topology.settings
        if (source := cluster.find_topic(settings.source)) is None:
            yield self._report_missing_source(settings.source)
            return
        sample = traffic.sample_traffic(cluster, source)
        config = cluster.get_topic_config(source.name)
        engine = self._engines[settings.gate]
        yield from _report_errors("topics", topics.check_topics(cluster, topology, source, config, sample))
        yield from _report_errors("traffic", traffic.check_traffic(engine, source, config, sample))
        if topology.rules.unique_rules:
            estimate = redis.estimate_claim_memory(topology, sample.records_per_second)
            yield estimate
            if "bytes" in estimate.measurements:
                self._claim_bytes_by_gate[settings.gate] = estimate.measurements["bytes"]

    def _report_missing_source(self, topic_name: str) -> Finding:
        for upstream in self._topologies:
            if topic_name in (upstream.settings.clean, upstream.settings.quarantine):
                message = f"The source {topic_name} will be created by the gate {upstream.settings.gate}."
                return Finding("skipped", "topics", message)
        with self._cluster.use_admin_client() as admin:
            hint = format_suggestion(topic_name, admin.list_topics(timeout=5).topics, 0.8) or "."
        remediation = "Correct 'source', or create the topic. A gate waits until it exists."
        return Finding("problem", "topics", f"The source {topic_name} does not exist{hint}", remediation)


def _has_redis_state(topology: Topology) -> bool:
    return bool(topology.rules.unique_rules or topology.rules.reference_rules)


def _check_mask_key(topology: Topology) -> Iterator[Finding]:
    topology.rules.require_mask_key()
    yield Finding("ok", "mask key", "The key of 'mask: hash' is set.")


def _report_errors(check_name: str, findings: Iterable[Finding]) -> Iterator[Finding]:
    """Yield `findings`, and then a problem if iterating over them raises `StreamdqError`."""
    try:
        yield from findings
    except Unavailable as error:
        remediations = _REMEDIATIONS.get(error.dependency, {"": "Run the doctor again once it is available."})
        remediation = next(text for substring, text in remediations.items() if substring in error.cause.lower())
        yield Finding("problem", check_name, f"Failed at {error.dependency.title()}: {error.cause}", remediation)
    except StreamdqError as error:
        yield Finding("problem", check_name, str(error), "Correct that setting.")
