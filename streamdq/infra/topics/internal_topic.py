"""Topics that streamdq creates for its own state. Each has one partition, so its records are totally ordered."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import msgspec

from streamdq.core.batch import Batch
from streamdq.core.errors import StreamdqError
from streamdq.core.units import DAY_MS, HOUR_MS
from streamdq.infra.kafka.cluster import Cluster, TopicSpec
from streamdq.infra.kafka.scan import scan_topic
from streamdq.infra.kafka.topic_config import format_retention_setting
from streamdq.infra.kafka.writer import send_batch


@dataclass(frozen=True)
class InternalTopic:
    name: str
    is_compacted: bool
    retention_ms: float = math.inf
    marker_retention_ms: int | None = None  # compaction keeps transaction markers this long; by default, a day

    def build_spec(self, replication_factor: int | None = None) -> TopicSpec:
        policies = ["compact"] * self.is_compacted + ["delete"] * (
            self.retention_ms < math.inf or not self.is_compacted
        )
        required = {
            "cleanup.policy": ",".join(policies),
            "retention.ms": format_retention_setting(self.retention_ms),
            "retention.bytes": "-1",
            "max.message.bytes": "8000000",  # managed services commonly allow no more
        }
        # Only closed segments are compacted or deleted, so small ones keep the topic quick to read.
        segments = {"segment.bytes": str(64 * 2**20), "segment.ms": str(HOUR_MS if self.is_compacted else DAY_MS)}
        if self.marker_retention_ms:
            segments["delete.retention.ms"] = str(self.marker_retention_ms)
        configs = [required | segments | {"max.message.bytes": "16000000"}, required | segments, required]
        return TopicSpec(self.name, 1, configs, replication_factor)

    def ensure_exists(self, cluster: Cluster, replication_factor: int | None = None) -> None:
        cluster.ensure_topic(self.build_spec(replication_factor))

    def read(self, cluster: Cluster) -> Iterator[Batch]:
        """Yield all records written so far, waiting for open transactions. Yield nothing if the topic is missing."""
        if topic := cluster.find_topic(self.name):
            start_offsets = cluster.get_start_offsets(topic)
            end_offsets = cluster.get_end_offsets(topic, include_uncommitted=True)
            ranges = {partition: range(start_offsets[partition], end) for partition, end in end_offsets.items()}
            yield from scan_topic(cluster, self.name, ranges)

    def build_batch(self, pairs: dict[str, bytes | None] | list[tuple[str, bytes | None]]) -> Batch:
        pairs = list(pairs.items()) if isinstance(pairs, dict) else pairs
        keys = [key.encode() for key, _ in pairs]
        return Batch([value for _, value in pairs], self.name, partitions=[0] * len(pairs), keys=keys)


@dataclass(frozen=True, kw_only=True)
class JsonTopic[Value](InternalTopic):
    """An internal topic whose records each hold one `value_type` as JSON, under the key that `get_key` returns."""

    value_type: type[Value]
    get_key: Callable[[Value], str]

    def encode(self, values: Iterable[Value]) -> Batch:
        return self.build_batch([(self.get_key(value), msgspec.json.encode(value)) for value in values])

    def decode(self, payloads: Iterable[bytes | None]) -> Iterator[Value]:
        """Skip payloads that are not a `value_type`. Raise `StreamdqError` for an unsupported format version."""
        return filter(None, (from_json(payload, self.value_type) for payload in payloads))

    def read_all(self, cluster: Cluster) -> Iterator[Value]:
        """Yield every value in offset order."""
        return (value for batch in self.read(cluster) for value in self.decode(batch.values))

    def append(self, cluster: Cluster, value: Value) -> None:
        """Write `value` outside any transaction, creating the topic if it is missing."""
        self.ensure_exists(cluster)
        send_batch(cluster, self.encode([value]))


def get_summaries_topic(gate: str, is_observer: bool = False) -> InternalTopic:
    """An observer has separate topics, because an enforcing gate with the same name counts the same records."""
    name = f"streamdq.{'observer-' * is_observer}summaries.{gate}"
    return InternalTopic(name, is_compacted=False, retention_ms=DAY_MS)


def get_state_topic(gate: str, is_observer: bool = False) -> InternalTopic:
    return InternalTopic(f"streamdq.{'observer-' * is_observer}state.{gate}", is_compacted=True)


class _VersionHeader(msgspec.Struct):
    version: int


def from_json[Stored](value: bytes | None, record_type: type[Stored]) -> Stored | None:
    """Return None if `value` is not a `record_type`. Raise for a newer version: skipping it would leave stale state."""
    try:
        _check_version(msgspec.json.decode(value or b"", type=_VersionHeader).version)
        return msgspec.json.decode(value or b"", type=record_type)
    except msgspec.MsgspecError:
        return None


def add_version_prefix(data: bytes) -> bytes:
    return b"\x01" + data


def strip_version_prefix(value: bytes) -> bytes:
    _check_version(value[0])
    return value[1:]


def _check_version(version: int) -> None:
    if version != 1:
        raise StreamdqError(f"a streamdq.* topic holds format version {version}; this release reads version 1")
