"""Topics and records, through plain confluent-kafka, so that streamdq is never checked with its own code."""

import json
import time
import uuid
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

from confluent_kafka import (
    OFFSET_BEGINNING,
    Consumer,
    ConsumerGroupTopicPartitions,
    IsolationLevel,
    KafkaError,
    Producer,
    TopicPartition,
)
from confluent_kafka.admin import (
    AdminClient,
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    NewPartitions,
    NewTopic,
    OffsetSpec,
)

from tests.harness.polling import TIMEOUT_SECONDS, wait_until


def get_now_ms():
    return int(time.time() * 1000)


@dataclass
class Record:
    value: bytes | dict | None  # a dict becomes JSON
    key: bytes | None = None
    headers: list | None = None
    timestamp: int = 0  # 0 means the send time
    partition: int = 0
    topic: str | None = None  # `topic` and `offset` are set on delivery
    offset: int | None = None

    def __post_init__(self):
        if isinstance(self.value, dict):
            self.value = json.dumps(self.value).encode()

    @property
    def content(self):
        """The parts of a clean record that a gate must not modify."""
        return self.key, self.value, self.headers, self.timestamp

    @property
    def position(self):
        return f"{self.topic}:{self.partition}:{self.offset}"

    @property
    def origin(self):
        return self.get_header("streamdq.origin").decode()

    @property
    def violations(self):
        """Messages by rule."""
        violations = json.loads(self.get_header("streamdq.violations"))
        return {violation["rule"]: violation["message"] for violation in violations}

    @property
    def rules(self):
        return sorted(self.violations)

    def get_header(self, name):
        """The last header of this name."""
        return dict(self.headers or ()).get(name)


class Broker:
    def __init__(self, address):
        self.address = address
        self._client_config = {"bootstrap.servers": address, "log_level": 0, "reconnect.backoff.max.ms": 200}
        self._name_prefix, self._name_count = f"test-{uuid.uuid4().hex[:8]}-", 0
        self.connect_clients()

    def connect_clients(self):
        """Call again after a broker restart, or librdkafka may keep querying a stale coordinator."""
        self._admin, self._producer = AdminClient(self._client_config), self.create_producer()
        self._groups_with_coordinator = set()

    def generate_unique_name(self):
        """`close` deletes every topic whose name contains the result, including a gate's `streamdq.*` topics."""
        self._name_count += 1
        return f"{self._name_prefix}{self._name_count}"

    def close(self):
        topics = self._admin.list_topics(timeout=TIMEOUT_SECONDS).topics
        self.delete_topics(*(name for name in topics if self._name_prefix in name))

    def create_topic(self, topic, partition_count=1, settings=None, replication_factor=1):
        config = {name: str(value) for name, value in (settings or {}).items()}
        new_topic = NewTopic(topic, partition_count, replication_factor, config=config)
        self._admin.create_topics([new_topic])[topic].result()
        wait_until(lambda: self.get_partition_count(topic), f"{topic} exists")

    def delete_topics(self, *topics):
        for future in self._admin.delete_topics(list(topics)).values() if topics else ():
            future.result()
        wait_until(lambda: not any(map(self.get_partition_count, topics)), "the topics are deleted")

    def get_partition_count(self, topic):
        """0 if there is no such topic."""
        metadata = self._admin.list_topics(timeout=TIMEOUT_SECONDS).topics.get(topic)
        return len(metadata.partitions) if metadata else 0

    def list_topics(self):
        """Metadata by topic name."""
        return self._admin.list_topics(timeout=TIMEOUT_SECONDS).topics

    def get_coordinator_id(self, group):
        return self._admin.describe_consumer_groups([group])[group].result().coordinator.id

    def set_partition_count(self, topic, partition_count):
        self._admin.create_partitions([NewPartitions(topic, partition_count)])[topic].result()
        wait_until(
            lambda: self.get_partition_count(topic) == partition_count, f"{topic} has {partition_count} partitions"
        )

    def get_topic_config(self, topic):
        [future] = self._admin.describe_configs([ConfigResource("topic", topic)]).values()
        return {name: entry.value for name, entry in future.result().items()}

    def set_topic_config(self, topic, name, value):
        entry = ConfigEntry(name, str(value), incremental_operation=AlterConfigOpType.SET)
        resource = ConfigResource("topic", topic, incremental_configs=[entry])
        self._admin.incremental_alter_configs([resource])[resource].result()
        wait_until(lambda: self.get_topic_config(topic)[name] == str(value), f"{topic} has {name}={value}")

    def create_producer(self, settings=None):
        defaults = {"enable.idempotence": True, "message.max.bytes": 10_000_000, "batch.size": 8000}
        return Producer({**self._client_config, **defaults, **(settings or {})})

    def produce_records(self, topic, records, producer=None):
        """Return copies of `records` with their topic, offset and timestamp set."""
        producer = self._producer if producer is None else producer
        sent_records = [replace(record, topic=topic, timestamp=record.timestamp or get_now_ms()) for record in records]
        errors = []

        def on_delivery(record, error, message):
            record.partition, record.offset = message.partition(), message.offset()
            errors.extend([error] if error else [])

        producer.list_topics(topic, TIMEOUT_SECONDS)
        for record in sent_records:
            options = {"timestamp": record.timestamp, "headers": record.headers}
            options["on_delivery"] = partial(on_delivery, record)
            producer.produce(topic, record.value, record.key, record.partition, **options)
        assert producer.flush(TIMEOUT_SECONDS) == 0
        assert not errors
        return sent_records

    def read(self, topic, isolation="read_committed"):
        """Return all records, sorted by partition and offset. Waits for open transactions to end."""
        records = [_to_record(message) for messages in self.iter_batches(topic, isolation) for message in messages]
        return sorted(records, key=lambda record: (record.partition, record.offset))

    def iter_batches(self, topic, isolation="read_committed", start_offsets=None):
        """Yield lists of raw messages, for a topic that does not fit in memory. `start_offsets` is by partition."""
        start_offsets = start_offsets or {}
        pending_end_offsets = {
            partition: end_offset
            for partition, end_offset in self.get_end_offsets(topic).items()
            if end_offset > start_offsets.get(partition, 0)
        }
        settings = {"group.id": "unused", "enable.auto.commit": False, "enable.partition.eof": True}
        settings |= {"isolation.level": isolation, "fetch.wait.max.ms": 10, "fetch.queue.backoff.ms": 10}
        with closing(Consumer({**self._client_config, **settings})) as consumer:
            offsets = {partition: start_offsets.get(partition, OFFSET_BEGINNING) for partition in pending_end_offsets}
            consumer.assign([TopicPartition(topic, partition, offset) for partition, offset in offsets.items()])
            while pending_end_offsets:
                messages = []
                for message in wait_until(lambda: consumer.consume(10_000, 0.02), f"{topic} is read to its end"):
                    if not message.error():
                        messages.append(message)
                    elif message.error().code() != KafkaError._PARTITION_EOF:
                        raise AssertionError(message.error())
                    elif message.offset() >= pending_end_offsets.get(message.partition(), 0):
                        pending_end_offsets.pop(message.partition(), None)
                yield messages

    def get_end_offsets(self, topic, isolation=IsolationLevel.READ_UNCOMMITTED):
        """Each partition's high watermark or, with READ_COMMITTED, its last stable offset."""
        partitions = range(self.get_partition_count(topic))
        request = {TopicPartition(topic, partition): OffsetSpec.latest() for partition in partitions}
        futures = self._admin.list_offsets(request, isolation_level=isolation)
        return {partition.partition: future.result().offset for partition, future in futures.items()}

    def get_committed_offsets(self, group):
        """By partition, for a group that reads one topic."""
        wait_until(lambda: self._has_coordinator(group), f"{group} has a coordinator")
        group_offsets = self._admin.list_consumer_group_offsets([ConsumerGroupTopicPartitions(group)])[group].result()
        return {topic_partition.partition: topic_partition.offset for topic_partition in group_offsets.topic_partitions}

    def _has_coordinator(self, group):
        """librdkafka crashes if it requests offsets from a coordinator that is still loading."""
        if group not in self._groups_with_coordinator:
            error = self._admin.describe_consumer_groups([group])[group].exception()
            if error is None or error.args[0].code() == KafkaError.GROUP_ID_NOT_FOUND:
                self._groups_with_coordinator.add(group)
        return group in self._groups_with_coordinator

    def commit_offset(self, group, topic, offset, **attributes):
        """Set the offset of partition 0, as an operator would. The group must be empty."""
        request = ConsumerGroupTopicPartitions(group, [TopicPartition(topic, 0, offset, **attributes)])
        self._admin.alter_consumer_group_offsets([request])[group].result()

    def delete_group(self, group):
        """Delete the group's offsets, as their expiry would."""
        self._admin.delete_consumer_groups([group])[group].result()

    def delete_records_before(self, topic, offset, partition=0):
        for future in self._admin.delete_records([TopicPartition(topic, partition, offset)]).values():
            future.result()

    def get_member_count(self, group):
        return len(self._admin.describe_consumer_groups([group])[group].result().members)


def _to_record(message):
    timestamp_ms, position = message.timestamp()[1], (message.partition(), message.topic(), message.offset())
    return Record(message.value(), message.key(), message.headers(), timestamp_ms, *position)
