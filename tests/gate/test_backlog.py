"""Behaviour with full batches: several batches share a transaction, and gates compete for evaluation slots."""

import json
import operator
import subprocess
import sys
from dataclasses import replace
from typing import override

import pytest
from confluent_kafka import IsolationLevel

from tests.gate.traffic import RULES, TrafficGenerator
from tests.harness import Record, wait_until

CHECKS_SOURCE = """
import time
from pathlib import Path

def delay_batch(records):
    if Path({directory!r}, "slow").exists():
        time.sleep(0.6)  # below the threshold at which a batch counts as blocked
    return [None] * len(records)

def block_record(record):
    while record["sequence"] == {blocked_sequence_number} and Path({directory!r}, "block").exists():
        time.sleep(0.05)
    return True
"""
SLOW_CHECK_RULES = "checks: {slow: {python_batch: 'checks.py:delay_batch'}}"
BLOCKING_CHECK_RULES = "checks: {block: {python: {function: 'checks.py:block_record', timeout: 1h}}}"
BATCH_RECORD_COUNT = 80  # this many records fill the largest batch
BLOCKED_SEQUENCE_NUMBER = 2 * BATCH_RECORD_COUNT + 10


class BacklogGenerator(TrafficGenerator):
    """Large records that compress well, so that one fetch returns several full batches."""

    def __init__(self, environment, rules, partition_count=1, **topology_settings):
        self.gate = environment.create_gate(rules, partition_count, **topology_settings)
        super().__init__(self.gate, partition_count)
        self._broker = environment.broker
        self.producer = environment.broker.create_producer({"compression.type": "lz4", "batch.size": 900_000})

    @override
    def send(self, record_count):
        records = [self._generate_record(len(self.sent_records) + index) for index in range(record_count)]
        self.sent_records += self._broker.produce_records(self.gate.source, records, self.producer)

    def fill_backlog(self):
        if self.gate.get_lag() < 4 * BATCH_RECORD_COUNT:
            self.send(2 * BATCH_RECORD_COUNT)

    def get_committed_count(self):
        return len(self.sent_records) - self.gate.get_lag()

    @override
    def _generate_record(self, sequence_number):
        record = super()._generate_record(sequence_number)
        value = {**json.loads(record.value), "sequence": sequence_number, "padding": "x" * 100_000}
        return replace(record, value=value)


@pytest.fixture(autouse=True)
def check_files(environment):
    """Write the Python checks. Each is active until its flag file, `slow` or `block`, is removed."""
    source = CHECKS_SOURCE.format(directory=str(environment.directory), blocked_sequence_number=BLOCKED_SEQUENCE_NUMBER)
    (environment.directory / "checks.py").write_text(source)
    for name in ("slow", "block"):
        (environment.directory / name).touch()


@pytest.fixture
def backlogs(environment):
    """The rules include `unique_within`: only then does a gate buffer an evaluated batch while it reads the next."""
    return [
        BacklogGenerator(environment, RULES + SLOW_CHECK_RULES, 2, delivery=delivery)
        for delivery in ("exactly-once", "at-least-once")
    ]


def send_backlog_until(backlogs, condition, description):
    def fill_backlogs_and_check_condition():
        for backlog in backlogs:
            backlog.fill_backlog()
        return condition()

    wait_until(fill_backlogs_and_check_condition, description)


def wait_for_commits(backlogs, worker):
    worker.wait_until_listening()

    def get_processed_counts():
        return [worker.get_metric("streamdq_records_total", backlog.gate) or 0 for backlog in backlogs]

    initial_counts = get_processed_counts()
    send_backlog_until(
        backlogs,
        lambda: all(map(operator.gt, get_processed_counts(), initial_counts, strict=True)),
        "each gate has committed",
    )


def test_a_worker_joins_and_leaves_during_a_backlog(environment, backlogs):
    gates = [backlog.gate for backlog in backlogs]
    first_worker = environment.start_worker(*gates).wait_until_ready()
    second_worker = environment.start_worker(*gates)
    wait_for_commits(backlogs, first_worker)
    wait_for_commits(backlogs, second_worker)
    assert second_worker.stop() == 0
    wait_for_commits(backlogs, first_worker)
    (environment.directory / "slow").unlink()
    for backlog in backlogs:
        backlog.verify_outputs()
    assert first_worker.get_metric("streamdq_restarts_total") == 0


@pytest.mark.slow
def test_a_pause_and_a_sigterm_during_a_backlog_commit_all_that_was_written(environment, backlogs):
    gates = [backlog.gate for backlog in backlogs]

    def run_action(action):
        arguments = ["--kafka", environment.broker.address, "--by", "test", "--reason", "test"]
        processes = [
            subprocess.Popen([sys.executable, "-m", "streamdq", action, gate.name, *arguments]) for gate in gates
        ]
        send_backlog_until(
            backlogs, lambda: None not in [process.poll() for process in processes], f"the {action} is recorded"
        )
        assert [process.returncode for process in processes] == [0, 0]

    def count_output_records(backlog):
        return len(backlog.gate.read_clean() + backlog.gate.read_quarantine())

    worker = environment.start_worker(*gates).wait_until_ready()
    wait_for_commits(backlogs, worker)
    run_action("pause")
    send_backlog_until(backlogs, lambda: worker.get_metric("streamdq_paused") == len(gates), "the gates are paused")
    for backlog in backlogs:
        wait_until(
            lambda backlog=backlog: count_output_records(backlog) == backlog.get_committed_count(),
            "every written record is committed",
        )
    run_action("resume")
    wait_for_commits(backlogs, worker)
    assert worker.stop() == 0
    for backlog in backlogs:
        assert count_output_records(backlog) == backlog.get_committed_count() < len(backlog.sent_records)

    (environment.directory / "slow").unlink()
    environment.start_worker(*gates)
    for backlog in backlogs:
        backlog.verify_outputs()


def test_a_blocked_batch_blocks_neither_earlier_batches_nor_other_gates(environment):
    # One more gate than there are evaluation slots.
    blocked_backlogs = [BacklogGenerator(environment, RULES + BLOCKING_CHECK_RULES) for _ in range(3)]
    unblocked_backlog = BacklogGenerator(environment, RULES)
    for backlog in blocked_backlogs:
        backlog.send(BLOCKED_SEQUENCE_NUMBER + BATCH_RECORD_COUNT)
    worker = environment.start_worker(*(backlog.gate for backlog in [*blocked_backlogs, unblocked_backlog]))

    def has_committed_earlier_batches(backlog):
        if not backlog.get_committed_count():
            return False
        stable_offsets = environment.broker.get_end_offsets(backlog.gate.clean, IsolationLevel.READ_COMMITTED)
        return stable_offsets == environment.broker.get_end_offsets(backlog.gate.clean)

    for backlog in blocked_backlogs:
        wait_until(lambda backlog=backlog: has_committed_earlier_batches(backlog), "earlier batches are committed")
    unblocked_backlog.send(4 * BATCH_RECORD_COUNT)
    unblocked_backlog.verify_outputs()
    assert all(backlog.get_committed_count() <= BLOCKED_SEQUENCE_NUMBER for backlog in blocked_backlogs)

    (environment.directory / "block").unlink()
    for backlog in blocked_backlogs:
        backlog.verify_outputs()
    assert worker.get_metric("streamdq_restarts_total") == 0  # a transaction timeout would cause a restart


def test_the_first_record_keeps_its_id_when_its_claim_is_lost_before_commit(environment):
    backlog = BacklogGenerator(environment, "fields: {id: {unique_within: 1h}}\n" + BLOCKING_CHECK_RULES)
    gate = backlog.gate
    first_index = BATCH_RECORD_COUNT + 40
    duplicate_index = BLOCKED_SEQUENCE_NUMBER + 20
    ids = list(range(BLOCKED_SEQUENCE_NUMBER + BATCH_RECORD_COUNT))
    ids[duplicate_index] = first_index
    records = [
        Record({"id": record_id, "sequence": sequence_number, "padding": "x" * 100_000})
        for sequence_number, record_id in enumerate(ids)
    ]
    backlog.sent_records = environment.broker.produce_records(gate.source, records, backlog.producer)
    environment.start_worker(gate)
    wait_until(backlog.get_committed_count, "the first batch commits, because the third is blocked")
    environment.redis.flushall()
    (environment.directory / "block").unlink()
    wait_until(lambda: not gate.get_lag(), "all records are committed")
    assert [json.loads(record.value)["sequence"] for record in gate.read_quarantine()] == [duplicate_index]
