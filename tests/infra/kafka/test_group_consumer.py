"""A rebalance callback that returns while the group is terminating can deadlock the process, with the GIL held."""

from contextlib import closing

import pytest
from confluent_kafka import ConsumerGroupState, KafkaError, KafkaException, TopicPartition

from streamdq.infra.connections import Connections
from streamdq.infra.kafka import group_consumer
from streamdq.infra.kafka.cluster import Cluster
from streamdq.infra.kafka.fetch import BatchConsumer
from streamdq.infra.kafka.group_consumer import GroupConsumer
from tests.harness.polling import TIMEOUT_SECONDS, wait_until


class CallbackRecorder:
    """Records each rebalance callback of one group member, with the state of its client when the callback returned."""

    def __init__(self, cluster, topic, monkeypatch):
        self._cluster, self._topic = cluster, topic
        self.events, self._is_client_closing = [], False
        self.before_client_close = self.after_callback = lambda: None
        self.member = GroupConsumer(cluster, topic, topic)
        for name in ("_on_assign", "_on_revoke"):
            monkeypatch.setattr(self.member, name, self._wrap_callback(name))
        monkeypatch.setattr(self.member._consumer, "close", self._close_client)
        self.member.join_group()

    def wait_for_group(self, state, member_count):
        def has_state():
            with self._cluster.use_admin_client() as admin:
                future = admin.describe_consumer_groups([self._topic], request_timeout=TIMEOUT_SECONDS)[self._topic]
                if future.exception():  # the group does not exist yet
                    return False
                return (future.result().state, len(future.result().members)) == (state, member_count)

        wait_until(has_state, f"the group is {state.name} with {member_count} members")

    def wait_for_queued_assignment(self):
        self.wait_for_group(ConsumerGroupState.STABLE, 1)
        # The coordinator responds in order, so the client has received its assignment when this returns.
        self.member._consumer.committed([TopicPartition(self._topic, 0)], TIMEOUT_SECONDS)

    def _close_client(self):
        self.before_client_close()
        self._is_client_closing = True
        BatchConsumer.close(self.member._consumer)

    def _wrap_callback(self, name):
        callback = getattr(self.member, name)

        def run_and_record(consumer, partitions):
            callback(consumer, partitions)
            self.events.append((name, self._get_client_state(consumer)))
            self.after_callback()

        return run_and_record

    def _get_client_state(self, consumer):
        if not self._is_client_closing:
            return "open"
        with pytest.raises(KafkaException) as error:
            consumer.committed([TopicPartition(self._topic, 0)], 0.01)
        return "terminated" if error.value.args[0].code() == KafkaError._DESTROY else "terminating"


@pytest.fixture
def cluster(environment):
    return Cluster(Connections(kafka=environment.broker.address))


@pytest.fixture
def topic(environment):
    environment.broker.create_topic(topic := environment.broker.generate_unique_name(), 2)
    return topic


def wait_for_assignment(member):
    wait_until(lambda: member.poll_paused(0.05) or member.assignment, "the member has an assignment")


def test_close_revokes_the_assignment_before_the_client_terminates(cluster, topic, monkeypatch):
    recorder = CallbackRecorder(cluster, topic, monkeypatch)
    with closing(recorder.member):
        wait_for_assignment(recorder.member)
    assert recorder.events == [("_on_assign", "open"), ("_on_revoke", "open")]
    recorder.wait_for_group(ConsumerGroupState.EMPTY, 0)


def test_close_runs_a_queued_callback_before_the_client_terminates(cluster, topic, monkeypatch):
    recorder = CallbackRecorder(cluster, topic, monkeypatch)
    with closing(recorder.member):
        recorder.wait_for_queued_assignment()
    assert recorder.events == [("_on_assign", "open"), ("_on_revoke", "open")]
    recorder.wait_for_group(ConsumerGroupState.EMPTY, 0)


def test_the_last_callback_of_a_late_rebalance_waits_until_the_client_has_terminated(cluster, topic, monkeypatch):
    with closing(GroupConsumer(cluster, topic, topic)) as first_member:
        first_member.join_group()
        wait_for_assignment(first_member)
        recorder = CallbackRecorder(cluster, topic, monkeypatch)
        recorder.wait_for_group(ConsumerGroupState.PREPARING_REBALANCING, 2)  # until `first_member` polls or leaves

        def complete_rebalance():
            first_member.close()
            recorder.wait_for_queued_assignment()

        def set_termination_timeout(seconds):
            monkeypatch.setattr(group_consumer, "_TERMINATION_TIMEOUT_SECONDS", seconds)

        set_termination_timeout(0.5)  # the group waits for the first callback, which therefore reaches the timeout
        recorder.after_callback = lambda: set_termination_timeout(TIMEOUT_SECONDS)
        recorder.before_client_close = complete_rebalance
        recorder.member.close()
    assert recorder.events == [("_on_assign", "terminating"), ("_on_revoke", "terminated")]
    recorder.wait_for_group(ConsumerGroupState.EMPTY, 0)
