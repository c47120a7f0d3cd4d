"""Replication and broker outages. Three brokers are too slow for the main suite: run this with `make cluster`."""

import time
from contextlib import closing, suppress
from pathlib import Path

import pytest
from confluent_kafka import Consumer, ElectionType, TopicPartition

from streamdq.core.batch import Batch
from streamdq.core.errors import Unavailable
from streamdq.infra.connections import Connections
from streamdq.infra.kafka.cluster import Cluster
from streamdq.infra.kafka.writer import Writer
from tests.cli.doctor.cli_runner import get_warnings_and_problems
from tests.conftest import skip_if_unavailable
from tests.harness import Record, run_environment, wait_until
from tests.services.kafka_cluster import run_kafka_cluster

pytestmark = pytest.mark.services
RULES = "fields: {price: {type: number, min: 0}}"


@pytest.fixture(scope="module")
def kafka_cluster():
    with skip_if_unavailable(run_kafka_cluster()) as cluster:
        yield cluster


@pytest.fixture
def environment(kafka_cluster, tmp_path):
    with skip_if_unavailable(run_environment(kafka_cluster.address, tmp_path)) as environment:
        yield environment
        for broker in kafka_cluster.brokers.values():
            broker.start()


def count_clients():
    """Each librdkafka client in this process has one main thread."""
    client_count = 0
    for path in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):  # the thread has exited
            client_count += path.read_text() == "rdk:main\n"
    return client_count


def wait_until_in_sync(broker):
    def is_in_sync():
        partitions = [partition for topic in broker.list_topics().values() for partition in topic.partitions.values()]
        return all(len(partition.isrs) == len(partition.replicas) for partition in partitions)

    wait_until(is_in_sync, "all replicas are in sync")


def test_a_producer_is_released_after_its_coordinator_or_its_replicas_are_lost(environment, kafka_cluster):
    broker, cluster = environment.broker, Cluster(Connections(kafka=kafka_cluster.address))
    topic, strict_topic = broker.generate_unique_name(), broker.generate_unique_name()
    broker.create_topic(topic, replication_factor=3)
    broker.create_topic(strict_topic, 1, {"min.insync.replicas": 3}, replication_factor=3)
    with closing(Consumer({"bootstrap.servers": kafka_cluster.address, "group.id": topic})) as consumer:
        consumer.committed([TopicPartition(topic, 0)], 60)  # waits for the coordinator
        group_metadata = consumer.consumer_group_metadata()
    del consumer
    initial_count = count_clients()
    abandoned_writer = Writer(cluster, topic)
    abandoned_writer.send_offsets([TopicPartition(topic, 0, 1)], group_metadata)
    abandoned_writer.commit_transaction()

    kafka_cluster.brokers[broker.get_coordinator_id(topic)].stop()
    wait_until(lambda: len(abandoned_writer._producer.list_topics(timeout=10).brokers) == 2, "a broker has left")
    with pytest.raises(Unavailable, match="coordinator did not answer"):
        abandoned_writer.send_offsets([TopicPartition(topic, 0, 2)], group_metadata)
    strict_writer = Writer(cluster, topic)
    strict_writer.write(Batch([b"value"], strict_topic))
    with pytest.raises(Unavailable):
        strict_writer.flush()
    for writer in (abandoned_writer, strict_writer):
        start_time = time.monotonic()
        writer.close()
        assert time.monotonic() - start_time < 5
    wait_until(lambda: count_clients() == initial_count, "both producers are destroyed")


def test_an_offline_partition_does_not_hide_the_log_ranges_of_the_others(environment, kafka_cluster):
    broker, topic = environment.broker, environment.broker.generate_unique_name()
    broker.create_topic(topic, 3)  # one partition on each broker
    broker.produce_records(topic, [Record({})] * 3)
    broker.delete_records_before(topic, 2)
    kafka_cluster.brokers[broker.list_topics()[topic].partitions[2].leader].stop()
    broker.connect_clients()
    cluster = Cluster(Connections(kafka=kafka_cluster.address))
    assert cluster.get_available_ranges(cluster.get_topic(topic)) == {0: range(2, 3), 1: range(0)}


def test_a_gate_that_first_starts_while_a_broker_is_down_is_fully_replicated_and_reports_a_halt(
    environment, kafka_cluster
):
    broker, gate = environment.broker, environment.create_gate(RULES, 0)
    broker.create_topic(gate.source, 1, {"min.insync.replicas": 2}, replication_factor=3)
    wait_until_in_sync(broker)
    kafka_cluster.brokers[3].stop()
    broker.connect_clients()
    worker = environment.start_worker(gate).wait_until_ready()
    records = gate.process_records([Record({"price": 1})])
    wait_until(lambda: "streamdq.activity" in broker.list_topics(), "the monitor agent has created its topics")
    for name, topic in broker.list_topics().items():
        if name.startswith(("streamdq.", gate.name)):
            replica_count, config = len(topic.partitions[0].replicas), broker.get_topic_config(name)
            assert (name, replica_count, config["min.insync.replicas"]) == (name, 3, "2")

    broker.set_topic_config(gate.clean, "min.insync.replicas", 3)
    start_time = time.monotonic()
    records += gate.send([Record({"price": 2})])
    wait_until(lambda: f"{gate.name}: kafka: " in worker.get("/readyz")[1], "the halt is reported")
    print(f"The halt was reported after {time.monotonic() - start_time:.1f} s")
    assert time.monotonic() - start_time < 30
    assert f"{gate.name} is waiting for kafka" in worker.read_log()

    kafka_cluster.brokers[3].start()
    gate.wait_until_drained()
    broker.set_topic_config(gate.clean, "min.insync.replicas", 2)
    wait_until_in_sync(broker)
    kafka_cluster.brokers[1].stop()
    broker.connect_clients()
    records += gate.process_records([Record({"price": 3})])
    assert [record.content for record in gate.read_clean()] == [record.content for record in records]


def test_the_outputs_of_a_source_with_one_replica_get_two_replicas(environment):
    gate = environment.create_gate(RULES)
    environment.start_worker(gate)
    gate.process_records([Record({"price": 1})])
    topics = environment.broker.list_topics()
    for name in (gate.clean, gate.quarantine, f"streamdq.summaries.{gate.name}"):
        assert len(topics[name].partitions[0].replicas) == 2


def test_an_output_with_one_replica_is_refused_unless_delivery_is_at_least_once(environment):
    exactly_once_gate = environment.create_gate(RULES)
    at_least_once_gate = environment.create_gate(RULES, delivery="at-least-once")
    for gate in (exactly_once_gate, at_least_once_gate):
        environment.broker.create_topic(gate.clean, replication_factor=1)
    expected_message = f"{exactly_once_gate.clean} has one replica on a cluster of 3 brokers"

    findings = get_warnings_and_problems(environment, exactly_once_gate, at_least_once_gate)
    [problem] = [finding for finding in findings if finding["level"] == "problem"]
    assert problem["message"].startswith(expected_message)
    worker = environment.start_worker(exactly_once_gate)
    assert worker.wait_for_exit() == 2
    assert expected_message in worker.read_log()

    environment.start_worker(at_least_once_gate)
    at_least_once_gate.process_records([Record({"price": 1})])
    assert len(at_least_once_gate.read_clean()) == 1


def test_offsets_are_listed_directly_after_a_preferred_leader_election(environment, kafka_cluster):
    broker, name = environment.broker, environment.broker.generate_unique_name()
    broker.create_topic(name, replication_factor=3)

    def get_leader_id():
        return broker.list_topics()[name].partitions[0].leader

    preferred_id = get_leader_id()
    kafka_cluster.brokers[preferred_id].stop()
    kafka_cluster.brokers[preferred_id].start()
    wait_until_in_sync(broker)
    cluster = Cluster(Connections(kafka=kafka_cluster.address))
    topic = cluster.get_topic(name)
    assert cluster.get_end_offsets(topic) == {0: 0}  # this caches the leader
    with cluster.use_admin_client() as admin:
        admin.elect_leaders(ElectionType.PREFERRED, [TopicPartition(name, 0)]).result()
    wait_until(lambda: get_leader_id() == preferred_id, "the preferred replica leads")
    time.sleep(2)  # for the other brokers to learn of it
    assert cluster.get_end_offsets(topic) == {0: 0}
