"""Workers receive SIGTERM, SIGKILL or SIGSTOP at fixed steps. tests/campaign sends them at random times under load."""

import time
from contextlib import closing
from signal import SIGCONT, SIGKILL, SIGSTOP, SIGTERM

import psutil
from confluent_kafka import Consumer, TopicPartition

from tests.gate.signalled_worker import build_signal_program
from tests.gate.traffic import RULES, TrafficGenerator
from tests.harness import Record, wait_until


def wait_until_suspended(worker):
    wait_until(lambda: psutil.Process(worker.pid).status() == psutil.STATUS_STOPPED, "the worker is suspended")


def test_sigterm_commits_the_current_batch_and_leaves_the_group(environment):
    gate = environment.create_gate(RULES)
    traffic = TrafficGenerator(gate)
    traffic.send(500)
    assert environment.start_worker(gate, program=build_signal_program(SIGTERM, "evaluate_batch")).wait_for_exit() == 0
    assert environment.broker.get_member_count(gate.group) == 0
    committed = environment.broker.get_committed_offsets(gate.group)[0]
    assert committed == len(gate.read_clean() + gate.read_quarantine()) > 0

    environment.start_worker(gate)
    traffic.send(500)  # some repeat ids from before the restart
    traffic.verify_outputs()


def test_a_batch_is_reevaluated_when_claims_are_lost_before_commit(environment):
    gate = environment.create_gate(RULES, 2)
    first_worker = environment.start_worker(gate).wait_until_ready()
    second_worker = environment.start_worker(gate, program=build_signal_program(SIGSTOP, "write"))
    for worker in (first_worker, second_worker):
        wait_until(
            lambda worker=worker: worker.get_metric("streamdq_assigned_partitions") == 1,
            "the worker is assigned one partition",
        )
    gate.send([Record({"id": partition}, partition=partition) for partition in (0, 1)])
    wait_until_suspended(second_worker)
    wait_until(lambda: gate.get_lag() == 1, "the other worker has committed")
    committed_offsets = environment.broker.get_committed_offsets(gate.group)
    active_partition = next(partition for partition, offset in committed_offsets.items() if offset)

    environment.redis.flushall()
    # Repeat the id that the suspended worker claimed before the flush.
    gate.send([Record({"id": 1 - active_partition}, partition=active_partition)])
    wait_until(lambda: gate.get_lag() <= 1, "the duplicate is committed")
    second_worker.send_signal(SIGCONT)
    gate.wait_until_drained()
    assert len(gate.read_clean()) == 2
    assert [record.rules for record in gate.read_quarantine()] == [["id.unique_within"]]


def test_a_rebalance_while_a_dead_workers_offsets_are_pending_rewinds_nothing(environment):
    gate = environment.create_gate(RULES, 2)
    sent_records = gate.send([Record({"id": n}, partition=n // 2) for n in range(4)])
    with closing(Consumer({"bootstrap.servers": environment.broker.address, "group.id": gate.group})) as consumer:
        consumer.commit(offsets=[TopicPartition(gate.source, partition, 1) for partition in (0, 1)], asynchronous=False)
        abandoned_producer = environment.broker.create_producer({"transactional.id": gate.name})
        abandoned_producer.init_transactions()
        abandoned_producer.begin_transaction()
        pending_offsets = [TopicPartition(gate.source, partition, 2) for partition in (0, 1)]
        abandoned_producer.send_offsets_to_transaction(pending_offsets, consumer.consumer_group_metadata())
    for member_count in (1, 2):
        environment.start_worker(gate)
        wait_until(
            lambda member_count=member_count: environment.broker.get_member_count(gate.group) == member_count,
            "the worker has joined",
        )
    time.sleep(3)  # covers the heartbeat that reports the rebalance and one retry of the offset fetch
    abandoned_producer.abort_transaction()
    gate.wait_until_drained()
    assert [record.value for record in gate.read_clean()] == [sent_records[1].value, sent_records[3].value]


def test_a_batch_is_written_once_despite_a_crash_at_commit_and_a_resumed_zombie(environment):
    gate = environment.create_gate(RULES)
    traffic = TrafficGenerator(gate)
    traffic.send(500)
    killed_worker = environment.start_worker(gate, program=build_signal_program(SIGKILL, "commit_transaction"))
    assert killed_worker.wait_for_exit() == -SIGKILL
    zombie = environment.start_worker(gate, program=build_signal_program(SIGSTOP, "write"))
    wait_until_suspended(zombie)
    successor = environment.start_worker(gate)
    gate.wait_until_drained()
    assert successor.stop() == 0
    zombie.send_signal(SIGCONT)
    traffic.send(500)
    traffic.verify_outputs()
    assert len(environment.broker.read(gate.clean, "read_uncommitted")) > len(gate.read_clean()), "nothing was aborted"
