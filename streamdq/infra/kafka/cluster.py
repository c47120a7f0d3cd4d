"""A Kafka cluster: its topics and offsets, and clients that connect to it."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from typing import Any, cast

from confluent_kafka import (
    OFFSET_INVALID,
    Consumer,
    IsolationLevel,
    KafkaError,
    KafkaException,
    TopicCollection,
    TopicPartition,
)
from confluent_kafka.admin import AdminClient, ConfigResource, NewPartitions, NewTopic, OffsetSpec, ResourceType

from streamdq.core.errors import StreamdqError, Unavailable
from streamdq.core.text import format_count
from streamdq.infra.connections import Connections
from streamdq.infra.kafka.topic_config import TopicConfig

log = logging.getLogger(__name__)
TIMEOUT_SECONDS = 5
_ACL_HINT = "an ACL is missing; 'streamdq doctor' names those that a worker needs"
_BROKER_DEFAULT = -1
_FALLBACK_REPLICATION_FACTORS = (3, _BROKER_DEFAULT)  # 3 comes first, because Apache Kafka's default is 1
_STALE_LEADER_ERROR_CODES = (KafkaError.FENCED_LEADER_EPOCH, KafkaError.NOT_LEADER_FOR_PARTITION)
_REJECTION_ERROR_CODES = (KafkaError.POLICY_VIOLATION, KafkaError.INVALID_CONFIG, KafkaError.INVALID_REPLICATION_FACTOR)


@dataclass(frozen=True)
class Topic:
    name: str
    id: str  # changes when the topic is deleted and recreated
    partition_count: int
    replication_factor: int


@dataclass(frozen=True)
class TopicSpec:
    """How a missing topic is created."""

    name: str
    partition_count: int = 1
    configs: Sequence[Mapping[str, str]] = ({},)  # the first that the broker accepts is used
    replication_factor: int | None = None  # by default, that of `Cluster.source_topics`


class TopicRejected(Unavailable):
    """The broker accepts no configuration of a `TopicSpec`."""


class Cluster:
    def __init__(self, connections: Connections, scale_factor: float = 1, source_topics: Sequence[str] = ()) -> None:
        """In a process with many gates, `scale_factor` reduces their batch size, prefetch size and polling rate.

        A new topic gets the highest replication factor among `source_topics`.
        """
        self.scale_factor, self.source_topics = scale_factor, source_topics
        self.properties = connections.kafka_properties()
        self._last_error = ""
        self._admin_client = self.create_client(AdminClient, {}, {})
        self._offset_consumers: dict[tuple[str, bool], Consumer] = {}  # while not in use

    def create_client[Client](
        self, factory: Callable[[Any], Client], default_config: Mapping[str, Any], required_config: Mapping[str, Any]
    ) -> Client:
        """The user's properties override `default_config`, but not `required_config`, which the guarantees need."""
        common_defaults = {
            "client.id": "streamdq",
            "log_level": 2,  # `DependencyStatus` logs an outage once; the client would log every reconnection
            "reconnect.backoff.max.ms": 2000,
            "topic.metadata.refresh.interval.ms": 30_000,
            "socket.keepalive.enable": True,
        }
        overrides = {"error_cb": self._on_error, "allow.auto.create.topics": False}
        try:
            return factory({**common_defaults, **default_config, **self.properties, **overrides, **required_config})
        except KafkaException as error:
            raise StreamdqError(f"Kafka settings: {error.args[0].str()}") from None

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Convert `KafkaException` to `Unavailable`. Add the last connection error, since a timeout names no cause."""
        try:
            yield
        except KafkaException as error:
            self._admin_client.poll(0)
            cause = _ACL_HINT if error.args[0].name().endswith("AUTHORIZATION_FAILED") else self._last_error
            raise Unavailable(error.args[0].str() + (f" ({cause})" if cause else ""), "kafka") from error

    def get_cluster_id(self) -> str:
        with self.use_admin_client() as admin:
            return str(admin.describe_cluster(request_timeout=TIMEOUT_SECONDS).result().cluster_id)

    def count_live_brokers(self) -> int:
        with self.use_admin_client() as admin:
            return len(admin.describe_cluster(request_timeout=TIMEOUT_SECONDS).result().nodes)

    def find_topic(self, name: str) -> Topic | None:
        return self.find_topics([name]).get(name)

    def find_topics(self, names: list[str]) -> dict[str, Topic]:
        """Return the topics of `names` that exist, using one request."""
        topics = {}
        with self.use_admin_client() as admin:
            for name, future in admin.describe_topics(TopicCollection(names), request_timeout=TIMEOUT_SECONDS).items():
                with _suppress_error_code(KafkaError.UNKNOWN_TOPIC_OR_PART):
                    description = future.result()
                    partitions = description.partitions
                    topics[name] = Topic(name, str(description.topic_id), len(partitions), len(partitions[0].replicas))
        return topics

    def get_topic(self, name: str) -> Topic:
        if (topic := self.find_topic(name)) is None:
            raise Unavailable(f"the topic {name} does not exist", "kafka")
        return topic

    def get_topic_config(self, topic: str) -> TopicConfig:
        """Return an empty configuration if the broker does not support DescribeConfigs."""
        resource = ConfigResource(ResourceType.TOPIC, topic)
        with self.use_admin_client() as admin, _suppress_error_code(KafkaError._UNSUPPORTED_FEATURE):
            entries = admin.describe_configs([resource], request_timeout=TIMEOUT_SECONDS)[resource].result()
            return TopicConfig({name: entry.value for name, entry in entries.items() if entry.value is not None})
        return TopicConfig({})

    def ensure_topic(self, spec: TopicSpec) -> Topic:
        """Create the topic if it is missing."""
        if topic := self.find_topic(spec.name):
            return topic
        self.create_topic(spec)
        return self._wait_for_topic(spec.name, 1)

    def create_topic(self, spec: TopicSpec, *, validate_only: bool = False) -> None:
        """Do nothing if the topic exists. A broker that is down but still registered is assigned replicas too."""
        name, partition_count = spec.name, spec.partition_count
        factors = [spec.replication_factor] if spec.replication_factor else self._get_replication_factors()
        if factors == [1]:  # `check_replication` requires 2, unless the cluster has one broker, which refuses that
            factors = [2, 1]
        with self._use_new_admin_client() as admin, _suppress_error_code(KafkaError.TOPIC_ALREADY_EXISTS):
            for factor, config in product(factors, spec.configs):
                durability_config = {} if factor == _BROKER_DEFAULT else {"min.insync.replicas": str((factor + 1) // 2)}
                new_topic = NewTopic(name, partition_count, factor, config={**durability_config, **config})
                futures = admin.create_topics(
                    [new_topic], validate_only=validate_only, request_timeout=3 * TIMEOUT_SECONDS
                )
                with _suppress_error_code(*_REJECTION_ERROR_CODES):
                    futures[name].result()
                    if not validate_only:
                        log.info("Created the topic %s with %s", name, format_count(partition_count, "partition"))
                    return
            rejection = cast(KafkaException, futures[name].exception()).args[0].str()
            raise TopicRejected(f"the broker refuses to create the topic {name}: {rejection}", "kafka")

    def add_partitions(self, name: str, partition_count: int) -> Topic:
        """Raise the partition count to `partition_count`, unless another client has already done so."""
        with self._use_new_admin_client() as admin, _suppress_error_code(KafkaError.INVALID_PARTITIONS):
            request = NewPartitions(name, partition_count)
            admin.create_partitions([request], request_timeout=3 * TIMEOUT_SECONDS)[name].result()
            log.info("Raised the partition count of %s to %d", name, partition_count)
        return self._wait_for_topic(name, partition_count)

    def get_available_ranges(self, topic: Topic) -> dict[int, range]:
        """Return the offsets in each partition's log, including uncommitted ones. Omit a partition that is offline."""
        start_offsets = self._list_offsets(topic, OffsetSpec.earliest(), skip_failures=True)
        end_offsets = self._list_offsets(topic, OffsetSpec.latest(), skip_failures=True)
        return {key: range(start_offsets[key], end_offsets[key]) for key in start_offsets.keys() & end_offsets}

    def get_start_offsets(self, topic: Topic) -> dict[int, int]:
        return self._list_offsets(topic, OffsetSpec.earliest())

    def get_end_offsets(
        self, topic: Topic, *, include_uncommitted: bool = False, skip_failures: bool = False
    ) -> dict[int, int]:
        """Return the last stable offsets or, with `include_uncommitted`, the high watermarks."""
        isolation = IsolationLevel.READ_UNCOMMITTED if include_uncommitted else IsolationLevel.READ_COMMITTED
        return self._list_offsets(topic, OffsetSpec.latest(), isolation, skip_failures=skip_failures)

    def get_offsets_for_timestamp(self, topic: Topic, timestamp_ms: int) -> dict[int, int]:
        """Return each partition's first offset with a timestamp at or after `timestamp_ms`, or else its end offset.

        A broker with no time index, like the demo's, finds no offset even for time 0. Then return the start offsets.
        """
        end_offsets = self.get_end_offsets(topic, include_uncommitted=True)
        offsets = self._list_offsets(topic, OffsetSpec.for_timestamp(max(timestamp_ms, 0)))
        if max(offsets.values()) < 0 and max(self._list_offsets(topic, OffsetSpec.for_timestamp(0)).values()) < 0:
            return self.get_start_offsets(topic)
        return {partition: end_offsets[partition] if offset < 0 else offset for partition, offset in offsets.items()}

    def get_max_timestamps(self, topic: Topic) -> dict[int, int]:
        """Return each partition's latest timestamp, or -1 if it has none."""
        return self._list_offsets(topic, OffsetSpec.max_timestamp(), attribute="timestamp")

    def get_committed_offsets(self, group_id: str, topic: Topic, *, require_stable: bool = False) -> dict[int, int]:
        positions = self.get_committed_positions(group_id, topic, require_stable=require_stable)
        return {position.partition: position.offset for position in positions}

    def get_committed_positions(
        self, group_id: str, topic: Topic, *, require_stable: bool = False
    ) -> list[TopicPartition]:
        """Return the group's offsets and their metadata, for the partitions that have one.

        With `require_stable`, wait for the outcome of any transaction that has sent offsets.

        This uses a consumer that never joins the group, because the admin client's call crashes the process if the
        group coordinator has moved or is starting (librdkafka 2.16).
        """
        cache_key, isolation_level = (
            (group_id, require_stable),
            "read_committed" if require_stable else "read_uncommitted",
        )
        required_config = {"group.id": group_id, "enable.auto.commit": False, "isolation.level": isolation_level}
        required_config["message.max.bytes"] = 1000  # the client rejects a value above the user's `fetch.max.bytes`
        consumer = self._offset_consumers.pop(cache_key, None) or self.create_client(Consumer, {}, required_config)
        partitions = to_topic_partitions(topic.name, range(topic.partition_count))
        with self.translate_errors():
            try:
                positions = consumer.committed(partitions, TIMEOUT_SECONDS)
            finally:
                if event := consumer.poll(0):  # a broker error, which `committed` reports only as a timeout
                    raise KafkaException(event.error())
            for position in positions:
                if position.error:
                    raise KafkaException(position.error)
        self._offset_consumers[cache_key] = consumer
        return [position for position in positions if position.offset >= 0]

    def count_group_members(self, group_ids: list[str]) -> int:
        """Use a new client, because one that has cached a group's coordinator does not notice when it moves."""
        member_count = 0
        with self._use_new_admin_client() as admin:
            for future in admin.describe_consumer_groups(group_ids, request_timeout=TIMEOUT_SECONDS).values():
                with _suppress_error_code(KafkaError.GROUP_ID_NOT_FOUND):
                    member_count += len(future.result().members)
        return member_count

    def get_unprocessed_ranges(self, group_id: str, topic: Topic) -> dict[int, range]:
        """For each partition, the offsets that the group has yet to commit."""
        committed_offsets, start_offsets = self.get_committed_offsets(group_id, topic), self.get_start_offsets(topic)
        return {
            partition: range(max(committed_offsets.get(partition, 0), start_offsets[partition]), end_offset)
            for partition, end_offset in self.get_end_offsets(topic).items()
        }

    def _get_replication_factors(self) -> Sequence[int]:
        """Return the factors to try, in order. A source that is missing or has no ACL must not block other gates."""
        with self.use_admin_client() as admin:
            names = TopicCollection(list(dict.fromkeys(self.source_topics)))
            futures = admin.describe_topics(names, request_timeout=TIMEOUT_SECONDS) if self.source_topics else {}
            factors = []
            for future in futures.values():
                with _suppress_error_code(KafkaError.UNKNOWN_TOPIC_OR_PART, KafkaError.TOPIC_AUTHORIZATION_FAILED):
                    factors.append(len(future.result().partitions[0].replicas))
        return [max(factors)] if factors else _FALLBACK_REPLICATION_FACTORS

    def _wait_for_topic(self, name: str, partition_count: int) -> Topic:
        """Changed metadata reaches the brokers asynchronously."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            with suppress(Unavailable):
                self.get_end_offsets(topic := self.get_topic(name))
                if topic.partition_count >= partition_count:
                    return topic
            time.sleep(0.05)
        return self.get_topic(name)

    def _list_offsets(
        self,
        topic: Topic,
        offset_spec: Any,
        isolation: IsolationLevel = IsolationLevel.READ_UNCOMMITTED,
        *,
        skip_failures: bool = False,
        attribute: str = "offset",
    ) -> dict[int, int]:
        request = dict.fromkeys(to_topic_partitions(topic.name, range(topic.partition_count)), offset_spec)
        with self.use_admin_client() as admin:
            send_request = partial(
                admin.list_offsets, request, isolation_level=isolation, request_timeout=TIMEOUT_SECONDS
            )
            futures = send_request()
            errors = filter(None, (future.exception() for future in futures.values()))
            if any(error.args[0].code() in _STALE_LEADER_ERROR_CODES for error in errors):
                admin.list_topics(topic.name, TIMEOUT_SECONDS)  # or the client keeps the old leader for up to 90 s
                futures = send_request()
            if skip_failures:
                futures = {key: future for key, future in futures.items() if not future.exception()}
            # If the request to a leader fails or times out, its partitions get an invalid offset and no error.
            results = {key.partition: future.result() for key, future in futures.items()}
            results = {partition: result for partition, result in results.items() if result.offset != OFFSET_INVALID}
            if len(results) < len(request) and not skip_failures:
                raise KafkaException(KafkaError(KafkaError._TIMED_OUT, f"a leader of {topic.name} did not answer"))
            return {partition: getattr(result, attribute) for partition, result in results.items()}

    @contextmanager
    def use_admin_client(self) -> Iterator[AdminClient]:
        with self.translate_errors():
            yield self._admin_client
        self._last_error = ""  # only on success, because the client does not report an error again for each request

    @contextmanager
    def _use_new_admin_client(self) -> Iterator[AdminClient]:
        """A request that waits for the controller would block the connection that other gates use."""
        with self.translate_errors():
            yield self.create_client(AdminClient, {}, {})

    def _on_error(self, error: KafkaError) -> None:
        if error.code() != KafkaError._ALL_BROKERS_DOWN:
            self._last_error = error.str()


@cache
def get_shared_cluster(connections: Connections) -> Cluster:
    """For occasional writes. A `Cluster` cannot be closed, so one per write would leak threads and sockets."""
    return Cluster(connections)


def check_replication(topic_name: str, replication_factor: int, broker_count: int) -> None:
    """Raise `StreamdqError` if a transaction coordinator can keep running while the topic's only replica is down.

    Kafka 4.4's coordinator then skips the partition's marker. The transaction hangs until the producer's next marker
    there, which decides its outcome: an abort discards committed records. No client can detect or repair that.
    """
    if replication_factor == 1 and broker_count > 1:
        raise StreamdqError(
            f"{topic_name} has one replica on a cluster of {broker_count} brokers, so a restart can hang or lose "
            "a committed transaction; add a replica with kafka-reassign-partitions.sh, or set delivery: at-least-once"
        )


def to_topic_partitions(topic: str, partitions: Iterable[int]) -> list[TopicPartition]:
    return [TopicPartition(topic, partition) for partition in partitions]


def to_topic_offsets(topic: str, offsets: Mapping[int, int]) -> list[TopicPartition]:
    return [TopicPartition(topic, partition, offset) for partition, offset in offsets.items()]


@contextmanager
def _suppress_error_code(*error_codes: int) -> Iterator[None]:
    try:
        yield
    except KafkaException as error:
        if error.args[0].code() not in error_codes:
            raise
