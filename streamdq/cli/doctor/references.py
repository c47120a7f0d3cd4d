"""Checks the topics in which `exists_in` looks values up."""

from collections.abc import Iterator, Mapping

from streamdq.cli.doctor.findings import Finding, format_alter_topic_command, format_bytes
from streamdq.cli.doctor.redis import BYTES_PER_ID
from streamdq.cli.doctor.traffic import sample_traffic
from streamdq.core.claims import GRACE_PERIOD_MS
from streamdq.core.errors import Unavailable
from streamdq.core.formats.base import Format
from streamdq.core.rules.reference import Reference
from streamdq.core.units import format_duration
from streamdq.infra.kafka.cluster import Cluster
from streamdq.infra.references.decoding import ValueDecoder
from streamdq.infra.references.upstream import UpstreamGates

_CHECK = "references"


def check_reference(
    cluster: Cluster, reference: Reference, record_format: Format, group: str, gates_by_output: Mapping[str | None, str]
) -> Iterator[Finding]:
    """`group` is that of the rule's gate. `gates_by_output` has the gates that run with it."""
    name, column = reference.topic, reference.referenced_column
    if (topic := cluster.find_topic(name)) is None:
        if name in gates_by_output:
            yield Finding("skipped", _CHECK, f"{name} will be created by the gate {gates_by_output[name]}.")
        else:
            remediation = "Correct the topic of exists_in, or create it. A gate waits until it exists."
            yield Finding("problem", _CHECK, f"The referenced topic {name} does not exist.", remediation)
        return
    sample, decoder = sample_traffic(cluster, topic), ValueDecoder(reference, record_format)
    if sample.record_count and not any(map(decoder.decode_values, sample.batches)):
        message = (
            f"No recent record of {name} has {column.path} as type {column.type.name}, so every reference would fail."
        )
        yield Finding("problem", _CHECK, message, "Correct the field or the format of exists_in.")
    else:
        id_count = round(sample.records_per_second * (2 * reference.window_ms + GRACE_PERIOD_MS) / 1000)
        message = (
            f"The index of {name} needs about {format_bytes(id_count * BYTES_PER_ID)} of Redis at its current rate."
        )
        yield Finding("ok", _CHECK, message, measurements={"ids": id_count, "bytes": id_count * BYTES_PER_ID})
    config, required_ms = cluster.get_topic_config(name), reference.window_ms + GRACE_PERIOD_MS
    history_ms_by_key = {"retention.ms": config.effective_retention_ms}
    history_ms_by_key |= {"min.compaction.lag.ms": config.min_compaction_lag_ms} if config.is_compacted else {}
    for key, history_ms in history_ms_by_key.items():
        if history_ms < required_ms:
            message = (
                f"The {key} of {name} is under {format_duration(required_ms)}, so references to deleted records fail."
            )
            yield Finding("warning", _CHECK, message, format_alter_topic_command(name, f"{key}={required_ms}"))
    upstream_gates = UpstreamGates(cluster, name, group)
    try:
        upstream_gates.measure_bound()
    except Unavailable as error:
        sources = ", ".join(writer.source for writer in upstream_gates.find_writers())
        message = f"The backlog of the gate that writes {name} cannot be read: {error.cause}."
        yield Finding("problem", _CHECK, message, f"Grant Read on {sources}.")
