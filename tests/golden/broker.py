"""Reads and writes Kafka with a plain client."""

import secrets
import time
from contextlib import closing
from typing import NamedTuple

from confluent_kafka import (
    Consumer,
    ConsumerGroupTopicPartitions,
    KafkaError,
    KafkaException,
    Producer,
    TopicCollection,
    TopicPartition,
)
from confluent_kafka.admin import AdminClient, ConfigResource, NewTopic

from tests.golden.support import TIMEOUT_SECONDS, wait_until


class KafkaRecord(NamedTuple):
    value: bytes | None
    key: bytes | None = None
    headers: list | None = None
    timestamp_ms: int = 0  # 0 selects the current time
    partition: int = 0
    offset: int | None = None


def generate_gate_name():
    """All names have the same length, so one can replace another inside a MessagePack value."""
    return f"golden-{secrets.token_hex(4)}"


class Broker:
    def __init__(self, address):
        self._config = {"bootstrap.servers": address}
        self._admin, self._producer = AdminClient(self._config), Producer(self._config)

    def create_topic(self, name, config=None, partition_count=1):
        """Does nothing if the topic exists."""
        try:
            self._admin.create_topics([NewTopic(name, partition_count, config=config or {})])[name].result()
        except KafkaException as error:
            if error.args[0].code() != KafkaError.TOPIC_ALREADY_EXISTS:
                raise
        wait_until(lambda: name in self.list_topics(), f"the topic {name} exists")

    def list_topics(self):
        return self._admin.list_topics(timeout=TIMEOUT_SECONDS).topics

    def get_cluster_id(self):
        return self._admin.list_topics(timeout=TIMEOUT_SECONDS).cluster_id

    def get_topic_id(self, name):
        return str(self._admin.describe_topics(TopicCollection([name]))[name].result().topic_id)

    def get_topic_config(self, name):
        """Returns the settings that were set on the topic itself."""
        [future] = self._admin.describe_configs([ConfigResource("topic", name)]).values()
        return {key: entry.value for key, entry in future.result().items() if entry.source == 1}

    def get_committed_offset(self, group, topic):
        request = ConsumerGroupTopicPartitions(group, [TopicPartition(topic, 0)])
        return self._admin.list_consumer_group_offsets([request])[group].result().topic_partitions[0].offset

    def commit_offset(self, group, topic, offset):
        request = ConsumerGroupTopicPartitions(group, [TopicPartition(topic, 0, offset)])
        [partition] = self._admin.alter_consumer_group_offsets([request])[group].result().topic_partitions
        assert partition.error is None

    def produce_records(self, topic, records):
        errors = []
        for record in records:
            self._producer.produce(
                topic,
                record.value,
                record.key,
                partition=record.partition,
                timestamp=record.timestamp_ms,
                headers=record.headers or [],
                on_delivery=lambda error, _: errors.append(error),
            )
        assert self._producer.flush(TIMEOUT_SECONDS) == 0
        assert not any(errors), errors

    def read_topics(self, *names):
        """Returns the committed records of each topic, up to the end offsets at the time of the call."""
        config = {"group.id": "golden-reader", "enable.auto.commit": False, "enable.partition.eof": True}
        records, metadata = {name: [] for name in names}, self.list_topics()
        with closing(Consumer(self._config | config | {"fetch.wait.max.ms": 10})) as consumer:
            pending = {(name, partition) for name in names for partition in metadata[name].partitions}
            consumer.assign([TopicPartition(name, partition, -2) for name, partition in pending])
            deadline = time.monotonic() + TIMEOUT_SECONDS
            while pending:
                assert time.monotonic() < deadline, f"Timed out reading {pending}"
                if (message := consumer.poll(0.1)) is None:
                    continue
                if message.error():
                    assert message.error().code() == KafkaError._PARTITION_EOF, message.error()
                    pending.discard((message.topic(), message.partition()))
                else:
                    content = message.value(), message.key(), message.headers(), message.timestamp()[1]
                    records[message.topic()].append(KafkaRecord(*content, message.partition(), message.offset()))
        return records

    def read_topic(self, name):
        return self.read_topics(name)[name]
