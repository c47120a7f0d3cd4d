"""Validates the creation of missing topics with the broker, using the same requests as a worker."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from streamdq.cli.doctor.findings import Finding
from streamdq.config.topology import Topology
from streamdq.core.errors import Unavailable
from streamdq.core.text import format_count
from streamdq.gate.validation.messages import build_validation_spec
from streamdq.infra.kafka.cluster import Cluster, TopicRejected, TopicSpec
from streamdq.infra.topics.checkpoints import REQUEST_CHECKPOINTS
from streamdq.infra.topics.deployment import list_internal_topics
from streamdq.infra.topics.epochs import get_epochs_topic
from streamdq.infra.topics.ledger import get_ledger_topic
from streamdq.infra.topics.runs import RUNS
from streamdq.infra.topics.time_index import get_time_index_topic
from streamdq.sinks.kafka import Kafka


def check_creation(cluster: Cluster, specs: Iterable[TopicSpec]) -> Iterator[Finding]:
    for spec in specs:
        with suppress(Unavailable):  # the other checks report a missing ACL or an outage
            try:
                cluster.create_topic(spec, validate_only=True)
            except TopicRejected as error:
                settings = ", ".join(f"{name}={value}" for name, value in spec.configs[-1].items())
                partitions = format_count(spec.partition_count, "partition")
                remediation = f"Create it with {partitions}, and these settings where allowed: {settings}"
                yield Finding("problem", "topics", f"A worker would wait, because {error.cause}", remediation)


def iter_auxiliary_specs(topology: Topology) -> Iterator[TopicSpec]:
    """Yield each topic that a worker may create for `topology`, except clean and quarantine."""
    settings = topology.settings
    yield from (topic.build_spec() for topic in list_internal_topics(settings.gate, settings.is_observe_only))
    if settings.quarantine:
        yield get_ledger_topic(settings.gate).build_spec()
        if topology.rules.unique_rules:
            yield get_epochs_topic(settings.gate).build_spec()
            yield get_time_index_topic(settings.gate).build_spec()
    if topology.scheduled:
        yield RUNS.build_spec()
    if validation := settings.validation:
        yield REQUEST_CHECKPOINTS.build_spec()
        yield from (build_validation_spec(validation, name) for name in (validation.requests, validation.responses))
    yield from (TopicSpec(sink.topic) for sink in topology.sinks.values() if isinstance(sink, Kafka))
    if topology.lineage and topology.lineage.topic:
        yield TopicSpec(topology.lineage.topic)
