"""The topics of one run, and their committed offsets."""

import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from confluent_kafka import (
    OFFSET_BEGINNING,
    OFFSET_INVALID,
    Consumer,
    IsolationLevel,
    KafkaException,
    Producer,
    TopicPartition,
)
from confluent_kafka.admin import AdminClient, NewTopic, OffsetSpec

from benchmarks.workload import PARTITION_COUNT

SOURCE_TOPIC = "impressions"
OUTPUT_TOPIC_SETTINGS = {"message.timestamp.after.max.ms": str(2**63 - 1), "max.message.bytes": str(2 * 1024 * 1024)}


@dataclass(frozen=True)
class RunConfig:
    """The parameters of a run. `gate` is unique per run, and is part of the name of every topic it creates."""

    kafka: str
    redis: str
    gate: str
    source: str
    clean: str
    quarantine: str
    unique: bool = True  # whether the rules include uniqueness
    format: object = "json"  # as in a topology
    registry: str = ""


class BenchmarkTopics:
    """A source topic on a dedicated broker, and new outputs for each run."""

    def __init__(
        self,
        bootstrap_servers: str,
        source: str = SOURCE_TOPIC,
        partition_count: int = PARTITION_COUNT,
        format: object = "json",
        registry: str = "",
    ) -> None:
        self._format, self._registry = format, registry
        self._bootstrap_servers, self.source, self.partition_count = bootstrap_servers, source, partition_count
        # Failures are raised. The log would only add retries at the broker's startup and shutdown.
        self._client_config = {"bootstrap.servers": bootstrap_servers, "log_level": 2}
        self._admin = AdminClient(self._client_config)
        self._create_topic(source, {})

    @contextmanager
    def create_outputs(self, redis: str, unique: bool = True) -> Iterator[RunConfig]:
        gate = f"bench-{uuid.uuid4().hex[:8]}"
        run_config = RunConfig(
            self._bootstrap_servers,
            redis,
            gate,
            self.source,
            f"{gate}.clean",
            f"{gate}.quarantine",
            unique,
            self._format,
            self._registry,
        )
        self._create_topic(run_config.clean, OUTPUT_TOPIC_SETTINGS)
        self._create_topic(run_config.quarantine, OUTPUT_TOPIC_SETTINGS | {"retention.ms": "-1"})  # no expiry alert
        yield run_config
        # Otherwise the system would still be writing this run's output to disk during the next.
        self.delete_topics(gate)

    def delete_topics(self, name_substring: str) -> None:
        matching_topics = [topic for topic in self._admin.list_topics(timeout=30).topics if name_substring in topic]
        for deletion in self._admin.delete_topics(matching_topics).values():
            deletion.result()

    @contextmanager
    def track_group_progress(self, group: str) -> Iterator[Callable[[], int]]:
        """Yield a function that sums the committed offsets of `group`, for an implementation with no output."""
        with Consumer({**self._client_config, "group.id": group, "isolation.level": "read_uncommitted"}) as consumer:
            partitions = self._list_partitions(self.source)
            yield lambda: sum(max(partition.offset, 0) for partition in consumer.committed(partitions, 30))

    def count_output_offsets(self, run_config: RunConfig) -> int:
        """The outputs' committed offsets: one per record, and one marker per transaction and partition."""
        return self._sum_offsets(IsolationLevel.READ_COMMITTED, run_config.clean, run_config.quarantine)

    def count_written_offsets(self, run_config: RunConfig) -> int:
        """Like `count_output_offsets`, but including open transactions."""
        return self._sum_offsets(IsolationLevel.READ_UNCOMMITTED, run_config.clean, run_config.quarantine)

    def create_producer(self, linger_ms: int) -> Producer:
        settings = {"enable.idempotence": True, "linger.ms": linger_ms, "delivery.report.only.error": True}
        return Producer(self._client_config | settings)

    @contextmanager
    def open_consumer(
        self, *topics: str, enable_partition_eof: bool = False, positions: Iterable[TopicPartition] = ()
    ) -> Iterator[Consumer]:
        """A read_committed consumer at the last of `positions` for each partition, or else at its start."""
        settings = {
            **self._client_config,
            "group.id": "reader",
            "enable.auto.commit": False,
            "auto.offset.reset": "earliest",
            "isolation.level": "read_committed",
            "enable.partition.eof": enable_partition_eof,
            "fetch.queue.backoff.ms": 10,
            "fetch.wait.max.ms": 20 if enable_partition_eof else 500,  # the end is reported after an empty fetch
        }
        with Consumer(settings) as consumer:
            starts = [*self._list_partitions(*topics, offset=OFFSET_BEGINNING), *positions]
            consumer.assign(list({(start.topic, start.partition): start for start in starts}.values()))
            yield consumer

    def _create_topic(self, topic: str, settings: dict[str, str]) -> None:
        self._admin.create_topics([NewTopic(topic, self.partition_count, config=settings)])[topic].result()
        # The controller responds before the broker leads the new partitions.
        for _ in range(200):
            with suppress(KafkaException):
                self._admin.list_topics(topic, 5)  # or the client would keep cached metadata without a leader
                self._sum_offsets(IsolationLevel.READ_COMMITTED, topic)
                return
            time.sleep(0.05)
        raise TimeoutError(f"The broker does not serve {topic}")

    def _sum_offsets(self, isolation_level: IsolationLevel, *topics: str) -> int:
        offset_specs = {partition: OffsetSpec.latest() for partition in self._list_partitions(*topics)}
        offset_futures = self._admin.list_offsets(offset_specs, isolation_level=isolation_level)
        return sum(future.result().offset for future in offset_futures.values())

    def _list_partitions(self, *topics: str, offset: int = OFFSET_INVALID) -> list[TopicPartition]:
        return [
            TopicPartition(topic, partition, offset) for topic in topics for partition in range(self.partition_count)
        ]
