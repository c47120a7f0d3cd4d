"""The monitor agent releases memory and threads, while it runs and when its session ends."""

import gc
import threading
import weakref

import pytest

from streamdq.core.errors import Unavailable
from streamdq.infra.kafka.group_consumer import GroupConsumer
from streamdq.infra.topics.deployment import Deployment
from streamdq.monitoring.leader import MonitorLeader
from streamdq.monitoring.open_records import OpenRecordCounter
from streamdq.monitoring.session import MonitorSession
from tests.harness import Record, wait_until
from tests.quarantine.support import QuarantineFixture

RULES = "fields: {price: {type: number, min: 0}}"
INVALID_RECORDS = [Record(b'{"price": -1}', partition=0)] * 3


@pytest.fixture
def leader_session(module_environment):
    """Yields a session that is a gate's monitor leader, and the name of its lag poller thread."""
    quarantine_fixture = QuarantineFixture(module_environment, RULES)
    quarantine_fixture.process_records(INVALID_RECORDS)
    deployment = Deployment(quarantine_fixture.connections)
    deployment.cluster_state.start()
    deployment.cluster_state.wait_until_caught_up(30)
    session = MonitorSession(quarantine_fixture.topology, deployment)
    wait_until(lambda: (work := session.read()) and not session.process_work(work), "the session is the leader")
    yield session, f"lag-poller-{quarantine_fixture.gate.name}"
    deployment.cluster_state.close()


def has_thread(name):
    return any(thread.name == name for thread in threading.enumerate())


def raise_unavailable(*_):
    raise Unavailable("down", "kafka")


def test_a_failed_session_frees_its_leader_without_garbage_collection(leader_session, monkeypatch):
    session, thread_name = leader_session
    leader_ref = weakref.ref(session._leadership[0])
    monkeypatch.setattr(MonitorLeader, "run_step", raise_unavailable)
    gc.disable()  # a worker rarely runs the cyclic garbage collector
    try:
        with pytest.raises(Unavailable):
            session.process_work(session.read())
        session.close()
        wait_until(lambda: not has_thread(thread_name), f"{thread_name} has exited")
        assert leader_ref() is None
    finally:
        gc.enable()


def test_the_leader_stops_even_if_leaving_the_group_fails(leader_session, monkeypatch):
    session, thread_name = leader_session
    assert has_thread(thread_name)
    with monkeypatch.context() as patch, pytest.raises(Unavailable):
        patch.setattr(GroupConsumer, "close", raise_unavailable)
        session.close()
    wait_until(lambda: not has_thread(thread_name), f"{thread_name} has exited")
    session.consumer.close()


def test_a_resolved_record_is_tracked_only_while_the_source_retains_it(module_environment):
    quarantine_fixture = QuarantineFixture(module_environment, RULES)
    sent_records = quarantine_fixture.process_records(INVALID_RECORDS)
    quarantine_fixture.run("quarantine discard", "--all", "--reason", "done")
    counter = OpenRecordCounter(quarantine_fixture.topology.settings, quarantine_fixture.cluster, threading.Event())
    assert counter.count_open_records().open_count == 0
    quarantine_fixture.route_records(sent_records)
    assert counter.count_open_records().open_count == 0 and counter._resolved_records
    quarantine_fixture.delete_records_before(quarantine_fixture.gate.source, 3)
    assert counter.count_open_records().open_count == 0 and not counter._resolved_records
