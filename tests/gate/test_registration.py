"""What a gate remembers about its topics: which outputs are co-partitioned, and which topics its name belongs to."""

from contextlib import closing
from types import SimpleNamespace

import pytest
from confluent_kafka import Consumer

from streamdq.config.topology import load_topology
from streamdq.infra.connections import Connections
from streamdq.infra.kafka.cluster import Cluster
from streamdq.infra.topics import registrations
from streamdq.infra.topics.registrations import REGISTRATIONS, GateConflict, GateRegistry, Registration
from tests.harness import Record, wait_until
from tests.harness.polling import TIMEOUT_SECONDS

RULES = "fields: {price: {type: number, min: 0}}"


def send_keys(gate, partition_count):
    """Send a valid and an invalid record for three keys in each partition. A key names its partition."""
    keys = [(b"%d-%d" % (partition, index), partition) for partition in range(partition_count) for index in range(3)]
    gate.send([Record({"price": price}, key, partition=partition) for key, partition in keys for price in (1, -1)])


def assert_partitions_are_kept(gate, expected_count):
    gate.wait_until_drained()
    for records in (gate.read_clean(), gate.read_quarantine()):
        assert [record.partition for record in records] == [int(record.key.split(b"-")[0]) for record in records]
        assert len(records) == expected_count


def test_records_keep_their_partition_when_partitions_are_added(environment):
    broker, config_path = environment.broker, environment.directory / "kafka.properties"
    config_path.write_text("topic.metadata.refresh.interval.ms=1000")
    names = ("while_running", "while_stopped", "outputs_first")
    gates = SimpleNamespace(
        **{name: environment.create_gate(RULES, 3, {"cleanup.policy": "compact"}) for name in names}
    )
    all_gates = list(vars(gates).values())
    worker = environment.start_worker(*all_gates, STREAMDQ_KAFKA_CONFIG=str(config_path)).wait_until_ready()
    for gate in all_gates:
        send_keys(gate, 3)
        assert_partitions_are_kept(gate, 9)

    broker.set_partition_count(gates.while_running.source, 5)
    gates.while_running.send([Record({"price": price}, b"4-0", partition=4) for price in (1, -1)])
    assert_partitions_are_kept(gates.while_running, 10)
    assert "Unknown partition" not in worker.read_log()
    assert worker.stop() == 0

    broker.set_partition_count(gates.while_stopped.source, 5)
    broker.set_partition_count(gates.outputs_first.clean, 5)
    send_keys(gates.while_stopped, 3)
    send_keys(gates.outputs_first, 3)
    environment.start_worker(gates.while_stopped, gates.outputs_first)
    assert_partitions_are_kept(gates.while_stopped, 18)
    assert_partitions_are_kept(gates.outputs_first, 18)
    assert broker.get_partition_count(gates.while_stopped.clean) == 5


@pytest.mark.slow
def test_a_gate_name_is_refused_for_other_topics_until_its_workers_have_stopped(environment):
    first = environment.create_gate(RULES)
    second = environment.create_gate(RULES, gate=first.name)
    first_worker = environment.start_worker(first).wait_until_ready()
    refused_worker = environment.start_worker(second)
    assert refused_worker.wait_for_exit() == 2
    expected = f"streamdq: the gate '{first.name}' is already running with other topics (source: {first.source},"
    assert expected in refused_worker.read_log()
    assert not environment.broker.get_partition_count(second.clean)
    first.process_records([Record({"price": 1})])

    first_worker.kill_process()  # it remains a member of its groups for a session timeout
    [record] = second.send([Record({"price": 2})])
    environment.start_worker(second).wait_until_ready()
    assert [clean.content for clean in wait_until(second.read_clean, "the record is clean")] == [record.content]


def test_a_gate_name_is_refused_although_its_group_is_briefly_empty_as_during_a_reload(environment, monkeypatch):
    monkeypatch.setattr(registrations, "_MIN_EMPTY_SECONDS", TIMEOUT_SECONDS)
    monkeypatch.setattr(registrations, "_EXPIRY_MARGIN_SECONDS", -TIMEOUT_SECONDS)  # the member is known to be alive
    gate, cluster = environment.create_gate(RULES), Cluster(Connections(kafka=environment.broker.address))
    REGISTRATIONS.append(cluster, Registration(group=gate.group, source=gate.source, clean="a", quarantine="b"))
    count_group_members = cluster.count_group_members
    with closing(Consumer({"bootstrap.servers": environment.broker.address, "group.id": gate.group})) as consumer:

        def count_members_and_rejoin(groups):
            member_count = count_group_members(groups)
            consumer.subscribe([gate.source])
            consumer.poll(0)
            return member_count

        monkeypatch.setattr(cluster, "count_group_members", count_members_and_rejoin)
        with pytest.raises(GateConflict, match="clean: a, quarantine: b"):
            GateRegistry(cluster, load_topology(gate.topology_path).settings).register_gate()


def test_the_later_of_two_concurrent_registrations_holds(environment):
    gate = environment.create_gate(RULES)
    cluster = Cluster(Connections(kafka=environment.broker.address))
    registry = GateRegistry(cluster, load_topology(gate.topology_path).settings)
    registry.register_gate()
    registry.verify_registration()
    REGISTRATIONS.append(cluster, Registration(group=gate.group, source=gate.source, clean="a", quarantine="b"))
    with pytest.raises(GateConflict, match="clean: a, quarantine: b"):
        registry.verify_registration()
