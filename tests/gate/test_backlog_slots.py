"""The order in which gates with backlogs work."""

from streamdq.gate import backlog_slots
from streamdq.gate.backlog_slots import BacklogSlots
from tests.gate.traffic import RULES, TrafficGenerator

# Small batches make a thousand records a backlog, and a gate pauses its consumer whenever it has to wait.
ONE_SLOT_CODE = """
from streamdq.cli import main
from streamdq.gate import session
from streamdq.infra.kafka import fetch
from streamdq.worker import gates

fetch.MAX_RECORDS, gates._MAX_CONCURRENT_BACKLOGS, session._SLOT_TIMEOUT_SECONDS = 50, 1, 0.005
main()
"""


def try_acquire_all(slots, owners):
    return [owner for owner in owners if slots.acquire(owner, 0)]


def test_slots_are_granted_in_request_order_despite_timeouts(monkeypatch):
    monkeypatch.setattr(backlog_slots, "_LEASE_SECONDS", 3600)
    slots = BacklogSlots(2)
    assert try_acquire_all(slots, "abcde") == ["a", "b"]
    slots.release("a")
    assert try_acquire_all(slots, "aedcb") == ["c", "b"]
    for owner in "ddb":  # d leaves the queue, and its second release has no effect
        slots.release(owner)
    assert try_acquire_all(slots, "ace") == ["c", "e"]
    assert slots.has_waiters
    slots.release("c")
    assert not slots.has_waiters


def test_a_blocked_owner_loses_its_slot_when_the_lease_expires(monkeypatch):
    monkeypatch.setattr(backlog_slots, "_LEASE_SECONDS", 0)
    assert try_acquire_all(BacklogSlots(1), "ab") == ["a", "b"]


def test_gates_that_wait_for_a_slot_deliver_every_record_once(environment):
    gates = [environment.create_gate(RULES, partition_count=2) for _ in range(2)]
    generators = [TrafficGenerator(gate, 2) for gate in gates]
    for traffic in generators:
        traffic.send(1500)
    worker = environment.start_worker(*gates, program=("-c", ONE_SLOT_CODE, "run"))
    for traffic in generators:
        traffic.verify_outputs()
    assert worker.get_metric("streamdq_restarts_total") == 0
