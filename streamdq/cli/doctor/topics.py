"""Checks a gate's topics. A missing output is checked with the settings that the gate would create it with."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

from streamdq.cli.doctor.creation import check_creation
from streamdq.cli.doctor.findings import Finding, format_alter_topic_command, format_bytes
from streamdq.cli.doctor.traffic import TrafficSample
from streamdq.config.topology import Topology
from streamdq.core.claims import GRACE_PERIOD_MS
from streamdq.core.errors import StreamdqError, Unavailable
from streamdq.core.units import DAY_MS, format_duration
from streamdq.infra.clock import get_now_ms
from streamdq.infra.kafka.cluster import Cluster, Topic, check_replication
from streamdq.infra.kafka.outputs import OutputTopic, build_output_specs, iter_config_errors
from streamdq.infra.kafka.topic_config import TopicConfig, format_retention_setting
from streamdq.infra.topics.deployment import list_internal_topics
from streamdq.infra.topics.registrations import GateRegistry

_MIN_SOURCE_RETENTION_MS = DAY_MS  # the time that an operator has to restart a stopped gate
_MIN_QUARANTINE_RETENTION_MS = 7 * DAY_MS


def check_topics(
    cluster: Cluster, topology: Topology, topic: Topic, config: TopicConfig, sample: TrafficSample
) -> Iterator[Finding]:
    settings = topology.settings
    internal_names = [internal.name for internal in list_internal_topics(settings.gate, settings.is_observe_only)]
    with suppress(Unavailable):  # the permissions check reports a missing ACL
        yield from _check_replication(topic, cluster.find_topics(internal_names).values())
        if settings.delivery == "exactly-once":
            written_names = [*filter(None, (settings.clean, settings.quarantine)), *internal_names]
            yield from _check_single_replicas(cluster, written_names)
    if not settings.clean or not settings.quarantine:
        yield Finding("ok", "topics", f"The source {topic.name} exists. This gate only observes, so it has no outputs.")
        return
    source, window_ms = OutputTopic(topic, config), topology.rules.max_blocking_window_ms
    planned_outputs, outputs, missing_names = [], [], []
    for spec in build_output_specs(topic, config, settings.clean, settings.quarantine, window_ms):
        name = spec.name
        planned = OutputTopic(replace(topic, name=name), TopicConfig(spec.configs[0]))
        planned_outputs.append(planned)
        if existing := cluster.find_topic(name):
            outputs.append(OutputTopic(existing, cluster.get_topic_config(name)))
        else:
            outputs.append(planned)
            missing_names.append(name)
            yield from check_creation(cluster, [spec])
    clean, quarantine = outputs

    message = f"The gate will create {' and '.join(missing_names)}." if missing_names else "All three exist."
    yield from list(_check_settings(source, clean, quarantine, sample, window_ms)) or [Finding("ok", "topics", message)]
    if clean.topic.partition_count != topic.partition_count:
        clean = GateRegistry(cluster, settings).mark_copartitioned(clean)
    yield _check_partitions(topic, clean)
    message = "Source {}, clean {}, quarantine {}.".format(*map(_format_retention, (source, clean, quarantine)))
    retention_warnings = list(_check_retention(topology, source, clean, quarantine, sample))
    yield from retention_warnings or [Finding("ok", "retention", message)]
    message = f"Both outputs accept the source's maximum record size, {format_bytes(source.max_record_bytes)}."
    yield from list(_check_record_sizes(source, outputs, planned_outputs)) or [Finding("ok", "sizes", message)]


def _check_settings(
    source: OutputTopic, clean: OutputTopic, quarantine: OutputTopic, sample: TrafficSample, window_ms: int
) -> Iterator[Finding]:
    for name, consequence, setting in iter_config_errors(clean, quarantine, window_ms):
        message = f"{name} {consequence}. A worker refuses to start."
        yield Finding("problem", "topics", message, format_alter_topic_command(name, setting))
    now_ms = get_now_ms()
    reasons = [reason for batch in sample.batches for reason in clean.find_undeliverable_rows(batch, now_ms).values()]
    if reasons:
        message = f"{len(reasons):,} of {sample.record_count:,} recent records would be quarantined: {reasons[0]}."
        yield Finding("warning", "topics", message, f"Give {clean.topic.name} the same limits as {source.topic.name}.")
    yield from _check_replication(source.topic, [clean.topic, quarantine.topic])


def _check_replication(source: Topic, topics: Iterable[Topic]) -> Iterator[Finding]:
    for topic in topics:
        if topic.replication_factor < source.replication_factor:
            message = f"{topic.name} is less durable than the source, with fewer replicas ({topic.replication_factor})."
            remediation = f"Give it {source.replication_factor} replicas with kafka-reassign-partitions.sh."
            yield Finding("warning", "topics", message, remediation)


def _check_single_replicas(cluster: Cluster, topic_names: list[str]) -> Iterator[Finding]:
    broker_count = cluster.count_live_brokers()
    for topic in cluster.find_topics(topic_names).values():
        try:
            check_replication(topic.name, topic.replication_factor, broker_count)
        except StreamdqError as error:
            yield Finding("problem", "topics", f"{error}.")


def _check_partitions(source: Topic, clean_output: OutputTopic) -> Finding:
    count, clean = source.partition_count, clean_output.topic
    if clean.partition_count == count:
        scaling = f"up to {count} workers can share the load" if count > 1 else "a second worker would only stand by"
        return Finding("ok", "partitions", f"Source and clean have {count} each, so {scaling}.")
    message = f"The source has {count} and clean has {clean.partition_count}"
    if not clean_output.is_copartitioned:
        message += ", so records are partitioned by key, and those without a key lose their order."
    elif clean.partition_count < count:
        message += ". A worker adds the missing partitions, or waits if it lacks Alter on the topic."
    else:
        return Finding("ok", "partitions", f"{message}. Records keep their partition.")
    smaller, larger = sorted((source, clean), key=lambda topic: topic.partition_count)
    remediation = f"kafka-topics.sh --alter --topic {smaller.name} --partitions {larger.partition_count}"
    return Finding("warning", "partitions", message, remediation)


def _check_retention(
    topology: Topology, source: OutputTopic, clean: OutputTopic, quarantine: OutputTopic, sample: TrafficSample
) -> Iterator[Finding]:
    window_ms = topology.rules.max_blocking_window_ms
    rebuild_ms = window_ms + GRACE_PERIOD_MS if window_ms else 0
    quarantine_ms = max(_MIN_QUARANTINE_RETENTION_MS, source.config.effective_retention_ms)
    requirements = [
        (source, _MIN_SOURCE_RETENTION_MS, "A gate that is stopped or paused for longer never reads them."),
        (clean, rebuild_ms, "If Redis loses its claims, those of older records cannot be rebuilt."),
        (quarantine, quarantine_ms, "They may expire before they are triaged, or before they do in the source."),
    ]
    for output, required_ms, risk in requirements:
        name = output.topic.name
        if output is not clean and output.config.effective_retention_ms < required_ms:  # for clean, it is an error
            message = f"{name} keeps records for only {_format_retention(output)}. {risk}"
            remediation = format_alter_topic_command(name, f"retention.ms={format_retention_setting(required_ms)}")
            yield Finding("warning", "retention", message, remediation)
        limit_bytes = output.config.retention_bytes * output.topic.partition_count
        if limit_bytes > 0 and output.config.has_delete_policy and sample.bytes_per_second:
            retained_ms = 1000 * limit_bytes / sample.bytes_per_second
            if retained_ms < required_ms:
                limit = f"{format_bytes(limit_bytes)}, which is {format_duration(retained_ms)} of uncompressed traffic"
                remediation = format_alter_topic_command(name, "retention.bytes=-1")
                yield Finding("warning", "retention", f"{name} is capped at {limit}. {risk}", remediation)


def _check_record_sizes(
    source: OutputTopic, outputs: list[OutputTopic], planned_outputs: list[OutputTopic]
) -> Iterator[Finding]:
    requirements = [
        (source.max_record_bytes, "A larger good record is quarantined."),
        (planned_outputs[1].max_record_bytes, "A bad record near that size loses its reasons, or leaves only a stub."),
    ]
    for output, planned, (required_bytes, risk) in zip(outputs, planned_outputs, requirements, strict=True):
        if output.max_record_bytes < required_bytes:
            name = output.topic.name
            sizes = f"{format_bytes(output.max_record_bytes)}, and needs {format_bytes(required_bytes)}"
            remediation = format_alter_topic_command(name, f"max.message.bytes={planned.config.max_message_bytes}")
            yield Finding("warning", "sizes", f"{name} accepts records of {sizes}. {risk}", remediation)


def _format_retention(output: OutputTopic) -> str:
    retention_ms = output.config.effective_retention_ms
    return "without a time limit" if math.isinf(retention_ms) else format_duration(retention_ms)
