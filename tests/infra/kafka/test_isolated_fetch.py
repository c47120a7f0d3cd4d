"""After a worker is killed without progress, its partitions are read in a child process with a memory limit."""

import sys
from contextlib import closing
from functools import partial

import pytest

from streamdq.core.batch import OMITTED_VALUE_REASON, Batch
from streamdq.core.errors import Unavailable
from streamdq.infra.connections import Connections
from streamdq.infra.kafka import isolated_fetch, reader
from streamdq.infra.kafka.cluster import Cluster
from streamdq.infra.kafka.fetch import FetchResult
from streamdq.infra.kafka.group_consumer import GroupConsumer
from tests.harness import Record
from tests.harness.polling import wait_until

MARKER = "streamdq.attempt;"


@pytest.fixture
def cluster(environment):
    return Cluster(Connections(kafka=environment.broker.address))


@pytest.fixture
def topic(environment, cluster):
    """It has two partitions, and its name is also the group id."""
    name = environment.broker.generate_unique_name()
    environment.broker.create_topic(name, 2)
    return cluster.get_topic(name)


def join_group(cluster, topic):
    consumer = GroupConsumer(cluster, topic.name, topic.name, topic_id=topic.id)
    consumer.join_group(lambda assignment, committed: dict.fromkeys(assignment.partitions - committed.keys(), 0))
    return closing(consumer)


def get_commits(cluster, topic):
    """Return each partition's committed offset, and whether it has the marker."""
    positions = cluster.get_committed_positions(topic.name, topic)
    return {position.partition: (position.offset, position.metadata.startswith(MARKER)) for position in positions}


def mark_first_partition(environment, topic):
    environment.broker.commit_offset(topic.name, topic.name, 0, metadata=f"{MARKER}streamdq.topic_id={topic.id}")


def test_a_partition_is_marked_from_its_assignment_until_its_first_commit_or_its_revocation(cluster, topic):
    with join_group(cluster, topic) as consumer:
        wait_until(lambda: consumer.read(0.1), "the partitions are assigned")
        assert get_commits(cluster, topic) == {0: (0, True), 1: (0, True)}
        consumer.commit_offsets({0: 5})
        assert get_commits(cluster, topic) == {0: (5, False), 1: (0, True)}
    assert get_commits(cluster, topic) == {0: (5, False), 1: (0, False)}


@pytest.mark.parametrize(
    ("codec", "value_bytes", "max_growth_bytes"),
    [("lz4", 100_000_000, 20_000_000), pytest.param("zstd", 160_000_000, 10**9, marks=pytest.mark.slow)],
)
def test_only_the_oversized_record_of_a_marked_partition_is_omitted(
    environment, cluster, topic, monkeypatch, codec, value_bytes, max_growth_bytes
):
    monkeypatch.setattr(isolated_fetch, "MAX_GROWTH_BYTES", max_growth_bytes)
    broker = environment.broker
    send_records = partial(broker.produce_records, topic.name)
    producer = broker.create_producer({"transactional.id": topic.name, "compression.type": "lz4"})
    producer.init_transactions(60)
    producer.begin_transaction()
    [before] = send_records([Record(b"before", b"key", headers=[("name", b"value")], partition=0)], producer)
    producer.commit_transaction(60)
    wait_until(lambda: broker.get_end_offsets(topic.name)[0] == 2, "the transaction marker is written")
    producer = broker.create_producer({"compression.type": codec, "message.max.bytes": 10**9})
    send_records([Record(b"a" * value_bytes, partition=0)], producer)
    send_records([Record(b"after", partition=0), Record(b"other", partition=1)])
    mark_first_partition(environment, topic)
    values, batches = [], []

    def read_batch():
        if result := consumer.read(0.05):
            batches.append(batch := result[1].batch)
            rows = enumerate(zip(batch.partitions, batch.offsets, batch.values, strict=True))
            values.extend((key, offset, batch.unreadable.get(row, value)) for row, (key, offset, value) in rows)
            consumer.commit_offsets(result[1].next_offsets)
        return len(values)

    with join_group(cluster, topic) as consumer:
        wait_until(lambda: read_batch() >= 4, "every record is read")
        wait_until(lambda: read_batch() and get_commits(cluster, topic)[0] == (4, False), "the isolation ends")
        monkeypatch.setattr(isolated_fetch, "start_python", None)
        send_records([Record(b"later", partition=0)])
        wait_until(lambda: read_batch() >= 5, "the partition is read without a child process")
    expected = [(0, 0, b"before"), (0, 2, OMITTED_VALUE_REASON), (0, 3, b"after"), (0, 4, b"later"), (1, 0, b"other")]
    assert sorted(values) == expected
    [(batch, row)] = [(batch, batch.values.index(b"before")) for batch in batches if b"before" in batch.values]
    assert (batch.keys[row], batch.headers[row], batch.timestamps[row]) == (b"key", before.headers, before.timestamp)


def test_a_timeout_in_the_child_ends_the_isolation(environment, cluster, topic, monkeypatch):
    environment.broker.produce_records(topic.name, [Record(b"value", partition=0)])
    mark_first_partition(environment, topic)
    results = [FetchResult(Batch([]), {}, is_full=False)]
    monkeypatch.setattr(reader, "fetch_isolated", lambda *_: results.pop())
    with join_group(cluster, topic) as consumer:
        values = wait_until(lambda: (result := consumer.read(0.05)) and result[1].batch.values, "the record is read")
    assert (values, results) == ([b"value"], [])


def test_a_failed_child_is_an_outage_and_the_partition_stays_marked(environment, cluster, topic, monkeypatch):
    mark_first_partition(environment, topic)
    monkeypatch.setattr(sys, "executable", "false")
    with join_group(cluster, topic) as consumer, pytest.raises(Unavailable, match="ended with exit status 1"):
        wait_until(lambda: consumer.read(0.05) and False, "the child fails")
    assert get_commits(cluster, topic) == {0: (0, True), 1: (0, False)}
