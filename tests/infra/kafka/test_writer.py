import threading
import time
from contextlib import closing
from unittest.mock import Mock

import pytest
from confluent_kafka import TopicPartition

from streamdq.core.batch import Batch
from streamdq.core.errors import Unavailable
from streamdq.infra.connections import Connections
from streamdq.infra.kafka import writer
from streamdq.infra.kafka.cluster import Cluster
from tests.harness.polling import wait_until


def test_an_offset_request_timeout_raises_unavailable_and_commits_nothing(environment, monkeypatch):
    cluster = Cluster(Connections(kafka=environment.broker.address))
    topic = environment.broker.generate_unique_name()
    environment.broker.create_topic(topic, 1)
    with closing(writer.Writer(cluster, topic)) as stalled_writer, monkeypatch.context() as patch:
        stalled_writer.write(Batch([b"abandoned"], topic))
        stalled_writer.flush()
        stalled_writer._producer = Mock(
            wraps=stalled_writer._producer, send_offsets_to_transaction=lambda *_: threading.Event().wait()
        )
        patch.setattr(writer, "TRANSACTION_TIMEOUT_SECONDS", 0)
        with pytest.raises(Unavailable, match="coordinator did not answer"):
            stalled_writer.send_offsets([TopicPartition(topic, 0, 1)], None)
    with closing(writer.Writer(cluster, topic)) as successor:
        successor.write(Batch([b"committed"], topic))
        successor.commit_transaction()

    def read_values():
        return [message.value() for messages in environment.broker.iter_batches(topic) for message in messages]

    assert wait_until(read_values, "the successor's record can be read") == [b"committed"]


def test_a_response_within_the_grace_period_is_accepted(environment, monkeypatch):
    cluster = Cluster(Connections(kafka=environment.broker.address))
    topic = environment.broker.generate_unique_name()
    environment.broker.create_topic(topic, 1)
    with closing(writer.Writer(cluster, topic)) as delayed_writer:
        delayed_writer.write(Batch([b"committed"], topic))
        delayed_writer._producer = Mock(
            wraps=delayed_writer._producer, send_offsets_to_transaction=lambda *_: time.sleep(0.2)
        )
        with monkeypatch.context() as patch:
            patch.setattr(writer, "TRANSACTION_TIMEOUT_SECONDS", -1)
            delayed_writer.send_offsets([TopicPartition(topic, 0, 1)], None)
        delayed_writer.commit_transaction()
    records = wait_until(lambda: environment.broker.read(topic), "the committed record is readable")
    assert [record.value for record in records] == [b"committed"]
