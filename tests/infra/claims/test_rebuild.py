"""What a rebuild restores and reads, on a real Redis."""

from dataclasses import replace
from datetime import timedelta

import numpy as np
import pytest

from streamdq.core.claims import HISTORY_GONE
from streamdq.core.table import Table
from streamdq.infra.claims import history, manager, rebuild
from streamdq.infra.claims.entries import assign_deferred_owners
from streamdq.infra.claims.late import LateClaims
from streamdq.infra.claims.store import ClaimsMissing
from streamdq.infra.dependency_status import OperationCancelled
from streamdq.infra.topics.deferred import DeferredTopic
from streamdq.infra.topics.time_index import TimeIndexWriter
from tests.core.helpers import build_engine
from tests.harness import get_now_ms, wait_until
from tests.infra.claims.support import (
    DAY_MS,
    Row,
    build_batch,
    change_replication_id,
    claim_late_ids,
    create_engine,
    create_manager,
    dump_keys,
    extract_ids,
    make_rows,
    restore_keys,
)

ENGINE = create_engine(["a"])


class Worker:
    """Claims the ids of new source records."""

    def __init__(self, kafka, redis_url):
        self._kafka, self.manager = kafka, create_manager(kafka, redis_url, ENGINE)
        self._index_writer = TimeIndexWriter(kafka, "gate", "clean")

    def create_rows(self, ids, age_ms=0):
        first_offset = len(self._kafka.logs["in"][0])
        rows = [Row({"a": value}, get_now_ms() - age_ms, 0, offset) for offset, value in enumerate(ids, first_offset)]
        self._kafka.append_batch(build_batch(rows))
        return rows

    def claim_ids(self, ids, age_ms=0):
        return self.manager.claim_ids(extract_ids(ENGINE, self.create_rows(ids, age_ms)))

    def pass_ids(self, ids, age_ms=0):
        rows = self.create_rows(ids, age_ms)
        assert not self.manager.claim_ids(extract_ids(ENGINE, rows)).duplicates
        self._kafka.append_indexed_batch(build_batch(rows, "clean"), self._index_writer)
        self._kafka.committed_offsets[0] = rows[-1].offset + 1

    def resolve_ids(self, ids, age_ms):
        late_ids = extract_ids(ENGINE, self.create_rows(ids, age_ms))
        return claim_late_ids(self.manager, late_ids).duplicates


@pytest.fixture
def create_worker(client, module_redis_server, fake_kafka):
    return lambda: Worker(fake_kafka, module_redis_server.url)


def test_a_failover_restores_only_the_claims_after_the_checkpoint(client, fake_kafka, create_worker):
    worker, idle_worker = create_worker(), create_worker()
    worker.pass_ids(range(1000))
    idle_worker.pass_ids([1000])
    worker.manager.run_maintenance({}, 1)
    snapshot = dump_keys(client)
    worker.pass_ids([1001, 1002])
    restore_keys(client, snapshot)
    change_replication_id(client)
    assert idle_worker.claim_ids([0, 1002, 1003]).duplicates == {0: "in:0:0", 1: "clean:0:1002"}
    assert fake_kafka.scanned_count == 2


@pytest.mark.parametrize("is_restarted", [False, True])
def test_lost_writes_are_detected_without_a_new_replication_id(client, create_worker, monkeypatch, is_restarted):
    worker = create_worker()
    worker.pass_ids([1])
    snapshot = dump_keys(client)
    worker.pass_ids([2])
    restore_keys(client, snapshot)
    if is_restarted:
        monkeypatch.setattr(manager, "_MAX_CHECKPOINT_AGE_MS", -1)
        worker = create_worker()
    assert worker.claim_ids([2]).duplicates == {0: "clean:0:1"}


def test_a_rebuild_ends_the_epoch_of_batches_in_flight(client, create_worker):
    worker = create_worker()
    epoch = worker.claim_ids([1]).epoch
    worker.manager.confirm_epoch(epoch)
    client.flushall()
    assert not create_worker().claim_ids([1]).duplicates
    with pytest.raises(ClaimsMissing):
        worker.manager.confirm_epoch(epoch)


def test_a_rebuild_releases_the_claim_of_a_rejected_record(client, fake_kafka, create_worker):
    worker = create_worker()
    rows = worker.create_rows([1])
    worker.manager.claim_ids(extract_ids(ENGINE, rows))
    rejected = DeferredTopic(fake_kafka, "gate").build_batch(build_batch(rows), {0: []}, "")
    fake_kafka.append_batch(replace(rejected, origin="quarantine"))
    change_replication_id(client)
    assert not worker.claim_ids([1]).duplicates


@pytest.mark.parametrize("outcome", ["quarantine", "clean", "clean before the checkpoint"])
def test_a_rebuild_releases_a_resolvers_claim_unless_the_record_is_clean(client, fake_kafka, create_worker, outcome):
    worker = create_worker()
    rows = worker.create_rows([1])
    deferred_batch = DeferredTopic(fake_kafka, "gate").build_batch(build_batch(rows), {0: []}, "")
    fake_kafka.append_batch(deferred_batch)
    worker.manager.claim_ids(assign_deferred_owners(extract_ids(ENGINE, rows), np.array([0])))
    is_clean, fake_kafka.resolver_offset = outcome != "quarantine", 1
    fake_kafka.append_batch(build_batch(rows, "clean") if is_clean else replace(deferred_batch, origin="quarantine"))
    if outcome == "clean before the checkpoint":
        worker.manager.run_maintenance({}, 1)
    change_replication_id(client)
    assert bool(worker.claim_ids([1]).duplicates) == is_clean


@pytest.mark.parametrize("is_claim_lost", [False, True])
def test_a_rebuild_counts_records_with_one_timestamp_once(client, module_redis_server, fake_kafka, is_claim_lost):
    engine = create_engine(["c"])
    worker = create_manager(fake_kafka, module_redis_server.url, engine)
    rows = make_rows(*[{"c": 1}] * 4, start_ms=get_now_ms())
    for row in rows[:2]:  # one before the checkpoint and one after it
        worker.run_maintenance({}, 1)
        snapshot = dump_keys(client)
        worker.claim_ids(extract_ids(engine, [row]))
        fake_kafka.append_batch(build_batch([row], "clean"))
    if is_claim_lost:
        restore_keys(client, snapshot)
    change_replication_id(client)
    assert list(worker.claim_ids(extract_ids(engine, rows[2:])).duplicates) == [1]


def test_an_interrupted_scan_continues_from_its_last_fetch(fake_kafka, create_worker, monkeypatch):
    scanned_topics = []

    def scan_in_tens(cluster, topic, ranges, scale_factor=1):
        scanned_topics.append(topic)
        for batch in fake_kafka.scan_topic(topic, ranges):
            yield from (batch.slice_rows(range(len(batch))[row : row + 10]) for row in range(0, len(batch), 10))

    def interrupt_scan():
        raise OperationCancelled

    worker = create_worker()
    worker.pass_ids([0])
    fake_kafka.append_batch(build_batch(worker.create_rows(range(1, 100)), "clean"))  # Redis lacks these
    monkeypatch.setattr(history, "scan_topic", scan_in_tens)
    late_ids, late_claims = extract_ids(ENGINE, worker.create_rows([5, 95, 100, -1])), LateClaims(worker.manager)
    late_claims.add_ids(late_ids)
    for new_id in range(100, 110):  # these must not move the end of the scan
        with pytest.raises(OperationCancelled):
            late_claims.ensure_scanned(interrupt_scan)
        worker.pass_ids([new_id])
    late_claims.ensure_scanned(interrupt_scan)
    assert scanned_topics == ["clean"]  # one client reads it all
    duplicates = late_claims.claim_ids(late_ids, lambda: None).duplicates
    assert duplicates == {0: "clean:0:5", 1: "clean:0:95", 2: "in:0:104"}


def test_a_rebuild_of_a_long_topic_leaves_old_ids_to_the_resolver(client, create_worker, monkeypatch):
    monkeypatch.setattr(history, "_MAX_FULL_SCAN_OFFSETS", 10)
    worker = create_worker()
    worker.pass_ids([1], age_ms=DAY_MS // 8)
    worker.pass_ids(range(100, 200), age_ms=DAY_MS)
    worker.pass_ids([2])
    client.flushall()
    assert worker.claim_ids([2]).duplicates == {0: "clean:0:101"}
    assert worker.claim_ids([1, 3], age_ms=DAY_MS // 8).late_mask.tolist() == [True, True]
    assert worker.resolve_ids([1, 3], age_ms=DAY_MS // 8) == {0: "clean:0:0"}


@pytest.mark.parametrize("is_compacted", [False, True])
def test_a_rebuild_reads_further_back_if_no_record_can_be_deferred(
    client, fake_kafka, create_worker, monkeypatch, is_compacted
):
    monkeypatch.setattr(history, "_MAX_FULL_SCAN_OFFSETS", 10)
    if is_compacted:
        fake_kafka.config_entries = {"cleanup.policy": "compact", "min.compaction.lag.ms": str(DAY_MS)}
    worker = create_worker()
    worker.pass_ids(range(20))
    client.flushall()
    assert not worker.claim_ids([100], age_ms=60_000).late_mask.any()
    assert worker.claim_ids([101], age_ms=300_000).late_mask.tolist() == [not is_compacted]


def test_retention_in_a_quiet_partition_does_not_hide_the_history_of_the_others(fake_kafka, create_worker):
    fake_kafka.config_entries = {"retention.ms": str(7 * DAY_MS)}
    index_writer = TimeIndexWriter(fake_kafka, "gate", "clean")
    for partition, age_days in [(0, 9), (1, 9), (0, 7), (0, 3)]:
        row = Row({"a": age_days}, get_now_ms() - age_days * DAY_MS, partition)
        fake_kafka.append_indexed_batch(build_batch([row], "clean"), index_writer)
        fake_kafka.log_starts["clean"][partition] = 1
    worker = create_worker()
    assert worker.resolve_ids([1], age_ms=8 * DAY_MS) == {0: HISTORY_GONE}
    assert worker.resolve_ids([1, 3], age_ms=3 * DAY_MS) == {1: "clean:0:2"}


@pytest.mark.parametrize("has_later_index", [False, True])
def test_the_history_from_before_the_index_starts_at_the_latest_truncation(fake_kafka, create_worker, has_later_index):
    fake_kafka.config_entries = {"retention.ms": str(7 * DAY_MS)}
    for partition, ages_days in enumerate([[9, 8, 6], [4, 3]]):
        rows = [Row({"a": age}, get_now_ms() - age * DAY_MS, partition) for age in ages_days]
        fake_kafka.append_batch(build_batch(rows, "clean"))
        fake_kafka.log_starts["clean"][partition] = 1
    worker = create_worker()
    worker.manager.get_epoch()
    if has_later_index:
        worker.pass_ids([100])
    assert worker.resolve_ids([4], age_ms=4 * DAY_MS) == {0: HISTORY_GONE}
    assert worker.resolve_ids([1], age_ms=2 * DAY_MS) == {}


def test_a_deleted_record_from_the_far_future_does_not_end_the_history(fake_kafka, create_worker):
    worker = create_worker()
    worker.pass_ids([1], age_ms=-1000 * DAY_MS)
    fake_kafka.log_starts["clean"][0] = 1
    assert worker.manager.backend.logs.clean.compute_horizon() < get_now_ms() + DAY_MS // 12


@pytest.mark.parametrize("is_redis_flushed", [False, True])
def test_deleting_current_records_matters_only_if_their_claims_are_lost(
    client, fake_kafka, create_worker, monkeypatch, is_redis_flushed
):
    monkeypatch.setattr(manager, "_MAX_CHECKPOINT_AGE_MS", -1)
    create_worker().pass_ids([1])
    fake_kafka.log_starts["clean"][0] = 1
    if is_redis_flushed:
        client.flushall()
    result = create_worker().claim_ids([1, 2])
    assert result.late_mask.tolist() == [is_redis_flushed] * 2
    assert result.duplicates == ({} if is_redis_flushed else {0: "in:0:0"})


def test_a_clean_topic_that_retention_has_emptied_defers_no_current_record(fake_kafka, create_worker):
    fake_kafka.config_entries = {"retention.ms": str(7 * DAY_MS)}
    fake_kafka.append_batch(build_batch([Row({"a": 1}, get_now_ms() - 9 * DAY_MS)], "clean"))
    fake_kafka.log_starts["clean"][0] = 1
    assert create_worker().claim_ids([1]).late_mask.tolist() == [False]


@pytest.mark.parametrize(("retention_bytes", "is_late"), [(10**9, False), (10, True)])
def test_a_size_limit_shortens_the_history_only_if_it_is_reached(fake_kafka, create_worker, retention_bytes, is_late):
    fake_kafka.config_entries = {"retention.ms": str(7 * DAY_MS), "retention.bytes": str(retention_bytes)}
    fake_kafka.append_batch(build_batch([Row({"a": age}, get_now_ms() - age * DAY_MS) for age in (9, 0)], "clean"))
    fake_kafka.log_starts["clean"][0] = 1
    assert create_worker().claim_ids([1]).late_mask.tolist() == [is_late]


def test_workers_with_different_rules_take_turns(module_redis_server, fake_kafka, create_worker, monkeypatch):
    worker, other_engine = create_worker(), create_engine(["a", "b"])
    other_manager = create_manager(fake_kafka, module_redis_server.url, other_engine)
    other_ids = extract_ids(other_engine, [Row({"a": 1}, get_now_ms(), 1)])
    plan_rebuild = history.CleanHistory.plan_rebuild

    def plan_and_compete(*arguments, **options):
        with pytest.raises(ClaimsMissing, match="is rebuilding"):
            other_manager.claim_ids(other_ids)
        return plan_rebuild(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(history.CleanHistory, "plan_rebuild", plan_and_compete)
        patch.setattr(manager, "_MIN_EPOCH_DURATION", timedelta(hours=1))
        worker.claim_ids([1])
        with pytest.raises(ClaimsMissing, match="different rules"):
            other_manager.claim_ids(other_ids)
    monkeypatch.setattr(manager, "_MIN_EPOCH_DURATION", timedelta(0))
    assert not other_manager.claim_ids(other_ids).duplicates


def test_a_rebuild_renews_its_lease_while_it_waits_for_kafka(client, create_worker, monkeypatch):
    plan_rebuild = history.CleanHistory.plan_rebuild

    def plan_after_renewal(*arguments, **options):
        [state_key] = client.keys("*:state")
        client.hset(state_key, "lease", 1)
        wait_until(lambda: int(client.hget(state_key, "lease")) > 1, "the lease is renewed")
        return plan_rebuild(*arguments, **options)

    monkeypatch.setattr(rebuild, "_LEASE_RENEWAL_SECONDS", 0.01)
    monkeypatch.setattr(history.CleanHistory, "plan_rebuild", plan_after_renewal)
    assert not create_worker().claim_ids([1]).duplicates


def test_an_epoch_that_started_only_in_redis_blocks_a_commit(client, create_worker):
    """A worker of release 0.1.0 starts its epochs that way."""
    worker = create_worker()
    epoch = worker.claim_ids([1]).epoch
    client.hset(*client.keys("*:state"), "epoch", "foreign")
    with pytest.raises(ClaimsMissing):
        worker.manager.confirm_epoch(epoch)


def test_deleting_the_state_key_rebuilds_claims_that_lost_nanoseconds(client, create_worker, monkeypatch):
    """This is the upgrade step for ids that release 0.1.0 rounded."""
    monkeypatch.setitem(globals(), "ENGINE", build_engine("fields: {a: {unit: ns, unique_within: 1m}}"))
    monkeypatch.setattr(manager, "_MIN_EPOCH_DURATION", timedelta(0))
    worker = create_worker()
    with monkeypatch.context() as old_release:
        old_release.setattr(Table, "get_nanosecond_remainders", lambda table, column: None)
        worker.pass_ids([1100, 2000])
    worker.manager.run_maintenance({}, 1)
    assert worker.claim_ids([2000]).duplicates == {0: "in:0:1"}
    client.delete(*client.keys("*:state"))
    assert worker.claim_ids([1100, 1000, 2000]).duplicates == {0: "clean:0:0", 2: "clean:0:1"}
