"""Which misses are final, on real topics."""

import pytest

from streamdq.infra.references import indexer, upstream
from streamdq.infra.topics.registrations import REGISTRATIONS, Registration
from tests.harness import Record, get_now_ms, wait_until
from tests.infra.claims.support import DAY_MS, shift_last_use_back
from tests.infra.references.support import WAIT_MS, IndexedTopic

START_MS = get_now_ms() - 300_000


@pytest.fixture
def create_topic(module_environment, monkeypatch):
    monkeypatch.setattr(upstream, "_MIN_REFRESH_SECONDS", 0)
    monkeypatch.setattr(upstream, "_DUTY_CYCLE", 1)
    topics = []

    def create_indexed_topic(partition_count=1):
        topics.append(IndexedTopic(module_environment, partition_count))
        return topics[-1]

    yield create_indexed_topic
    for topic in topics:
        topic.stop_event.set()


def wait_for_statuses(topic, pairs, expected, **options):
    """The backlog of upstream gates is measured in the background, so a miss may wait at first."""
    wait_until(lambda: topic.find_statuses(*pairs, **options) == expected, f"the statuses are {expected}")


def test_a_miss_is_final_once_every_partition_has_passed_its_deadline(create_topic, module_environment):
    topic, pairs = create_topic(3), [(1, START_MS), (2, START_MS)]
    topic.start_indexing()
    assert topic.find_statuses(*pairs) == ["WAITING", "WAITING"]
    topic.send((1, START_MS), (9, START_MS + WAIT_MS + 1))
    topic.send((9, START_MS + WAIT_MS), partition=1)
    assert topic.find_statuses(*pairs) == ["FOUND", "WAITING"]
    producer = module_environment.broker.create_producer({"transactional.id": topic.name})
    producer.init_transactions()
    producer.begin_transaction()
    topic.send((2, START_MS), (9, START_MS + 2 * WAIT_MS), partition=1, producer=producer)
    producer.abort_transaction()
    assert topic.find_statuses(*pairs) == ["FOUND", "WAITING"]
    topic.send((9, START_MS + WAIT_MS + 1), partition=1)
    wait_for_statuses(topic, pairs, ["FOUND", "MISSING"])
    module_environment.redis.flushall()
    assert topic.find_statuses(*pairs) == ["FOUND", "MISSING"]


def test_a_future_timestamp_does_not_advance_the_topic(create_topic):
    topic = create_topic()
    topic.send((1, START_MS), (9, START_MS + 400 * DAY_MS))
    topic.start_indexing()
    assert topic.find_statuses((2, START_MS)) == ["WAITING"]
    topic.send((9, 2**62))
    assert topic.find_statuses((1, START_MS), (2, START_MS), (9, 2**62)) == ["FOUND", "WAITING", "FOUND"]
    topic.send(*[(9, START_MS + DAY_MS)] * 10)
    wait_for_statuses(topic, [(2, START_MS)], ["MISSING"])


@pytest.mark.parametrize("is_direct", [True, False])
def test_the_backlog_of_an_upstream_gate_holds_a_miss(create_topic, module_environment, is_direct):
    topic, broker = create_topic(), module_environment.broker
    group, source = f"streamdq.{topic.name}.upstream", f"{topic.name}.raw"
    broker.create_topic(source)
    broker.produce_records(source, [Record({"id": 1}, timestamp=START_MS)])
    broker.commit_offset(group, source, 0)
    clean = topic.name if is_direct else f"{topic.name}.middle"
    REGISTRATIONS.append(topic.cluster, Registration(group=group, source=source, clean=clean, quarantine="q"))
    if not is_direct:
        REGISTRATIONS.append(
            topic.cluster, Registration(group=f"{group}2", source=clean, clean=topic.name, quarantine="q2")
        )
    topic.send((9, START_MS + 2 * WAIT_MS))
    topic.start_indexing()
    pairs = [(1, START_MS - 2 * WAIT_MS), (1, START_MS)]
    wait_for_statuses(topic, pairs, ["MISSING", "WAITING"])
    broker.commit_offset(group, source, 1)
    wait_for_statuses(topic, pairs, ["MISSING", "MISSING"])


def test_a_scan_decides_records_that_are_older_than_the_index(create_topic, module_environment):
    topic, old_ms = create_topic(), START_MS - DAY_MS
    topic.send((1, old_ms - DAY_MS), (2, old_ms), (9, START_MS))
    topic.start_indexing()
    pairs = [(1, old_ms - DAY_MS), (2, old_ms), (3, old_ms + DAY_MS // 2)]
    wait_for_statuses(topic, pairs, ["FOUND", "FOUND", "MISSING"])
    shift_last_use_back(module_environment.redis, DAY_MS)
    topic.manager.run_maintenance({0: get_now_ms()}, 1)
    assert topic.find_statuses(*pairs, (4, old_ms)) == ["UNINDEXED", "UNINDEXED", "MISSING", "UNINDEXED"]
    module_environment.broker.delete_records_before(topic.name, 1)
    wait_for_statuses(topic, pairs, ["HISTORY_GONE", "FOUND", "MISSING"], can_scan=True)


def test_the_index_follows_live_traffic_only_as_the_gate_advances(create_topic, module_environment):
    topic, now_ms = create_topic(), get_now_ms()
    module_environment.broker.produce_records(topic.manager.source, [Record({}, timestamp=now_ms - DAY_MS)])
    topic.send((1, now_ms))
    topic.start_indexing()
    [index] = topic.manager._indexes.values()
    store = index.indexer.open_store()
    wait_until(lambda: store.read_coverage().paused_partitions == {0}, "the index is too far ahead")
    topic.send((2, now_ms))
    topic.manager.run_maintenance({0: now_ms}, 1)
    wait_until(lambda: store.read_coverage().has_offset(0, 2), "the index has resumed")
    assert not store.read_coverage().paused_partitions


@pytest.mark.slow
def test_the_index_stops_ahead_of_the_gate_and_a_scan_reads_the_rest(create_topic, module_environment, monkeypatch):
    monkeypatch.setattr(indexer, "_LARGE_BACKLOG_OFFSETS", 100)
    topic, old_ms = create_topic(), START_MS - DAY_MS
    module_environment.broker.produce_records(topic.manager.source, [Record({}, timestamp=old_ms)])
    topic.send((1, old_ms), *[(9, START_MS)] * 50_000, (2, old_ms))
    topic.start_indexing()
    pairs = [(1, old_ms), (2, old_ms), (3, old_ms)]
    assert topic.find_statuses(*pairs) == ["FOUND", "UNINDEXED", "UNINDEXED"]
    wait_for_statuses(topic, pairs, ["FOUND", "FOUND", "MISSING"], can_scan=True)
    assert topic.find_statuses((3, START_MS), (2, old_ms), (3, START_MS)) == ["WAITING", "FOUND", "WAITING"]


@pytest.mark.slow
def test_the_index_follows_new_partitions_a_missing_worker_and_a_recreated_topic(create_topic, module_environment):
    topic, broker = create_topic(), module_environment.broker
    topic.start_indexing(source_partition_count=2)  # another worker would index partition 1
    topic.send((1, START_MS))
    assert topic.find_statuses((1, START_MS)) == ["FOUND"]
    broker.set_partition_count(topic.name, 2)
    topic.send((2, START_MS), partition=1)
    assert topic.find_statuses((2, START_MS)) == ["FOUND"]
    broker.delete_topics(topic.name)
    broker.create_topic(topic.name)
    topic.send((3, START_MS), (9, START_MS + 2 * WAIT_MS))
    assert topic.find_statuses((3, START_MS)) == ["FOUND"]
    wait_for_statuses(topic, [(1, START_MS)], ["MISSING"])
