"""Random histories of two workers, the resolver and a real Redis, checked against a brute-force oracle."""

import random
from collections import Counter
from dataclasses import replace
from datetime import timedelta
from itertools import takewhile

import pytest
import redis

from streamdq.core.claims import HISTORY_GONE
from streamdq.core.units import HOUR_MS
from streamdq.infra.claims import history, manager
from streamdq.infra.claims.entries import DEFERRED_PARTITION
from streamdq.infra.claims.store import ClaimsMissing
from streamdq.infra.topics.deferred import DeferredTopic
from streamdq.infra.topics.time_index import TimeIndexWriter
from tests.harness import get_now_ms
from tests.infra.claims.fake_kafka import PARTITION_COUNT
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
    restore_keys,
    shift_last_use_back,
)

STEP_COUNT = 250
ID_FIELDS = [["a"], ["c"], ["a", "b"], ["a"], ["a", "c"]]
OUTCOMES = {"clean", "duplicate", "deferred"}
EXTREME_TIMESTAMPS_MS = [2, 1_800_000_000, 2**42, 2**62, 2**63 - 1]


class Model:
    def __init__(self, rng, kafka, redis_urls, id_fields):
        self.rng, self.kafka, self.redis_urls, self.id_fields = rng, kafka, redis_urls, id_fields
        self.engine, self.now_ms = create_engine(id_fields), history.get_now_ms()
        self.clients = [redis.Redis.from_url(url) for url in redis_urls]
        self.managers = [create_manager(kafka, url, self.engine) for url in redis_urls]
        self.snapshots = [[{}] for _ in redis_urls]
        self.pending = {partition: [] for partition in [*range(PARTITION_COUNT), DEFERRED_PARTITION]}
        self.next_offsets = Counter()
        self.source_rows = []  # by offset in the deferred topic
        self.in_flight = {}  # by partition: a worker's claimed batch
        self.attempted, self.clean, self.counts = [], [], Counter()
        self.index_writers = {partition: TimeIndexWriter(kafka, "gate", "clean") for partition in self.pending}

    def produce_records(self):
        rng = self.rng
        for _ in range(rng.randint(1, 8)):
            base_ms = self.now_ms - rng.choice([0, 0, 0, 660_000, 720_000, DAY_MS, -DAY_MS])
            timestamp_ms = base_ms + rng.choice([0, 1, 25_000, 59_999, 60_000, rng.randrange(-100_000, 100_000)])
            fields = {name: rng.randrange(2 if name == "c" else 25) for name in self.id_fields if rng.random() < 0.9}
            fields["price"] = -1 if rng.random() < 0.1 else 1
            row = Row(fields, rng.choice(EXTREME_TIMESTAMPS_MS) if rng.random() < 0.05 else timestamp_ms)
            self.kafka.append_batch(build_batch([self.enqueue_row(row, rng.randrange(PARTITION_COUNT))]))

    def enqueue_row(self, row, partition):
        row = replace(row, partition=partition, offset=self.next_offsets[partition])
        self.next_offsets[partition] += 1
        self.pending[partition].append(row)
        return row

    def claim_batch(self):
        """Claiming a partition's records again abandons its batch in flight, as a crash does."""
        partition, worker = self.rng.choice(list(self.pending)), self.rng.choice(self.managers)
        if not (rows := self.pending[partition][: self.rng.randint(1, 12)]):
            return
        ids = extract_ids(self.engine, rows)
        self.in_flight.pop(partition, None)
        self.attempted += [row for row in rows if row.fields["price"] > 0 and row not in self.attempted]
        try:
            result = claim_late_ids(worker, ids) if partition == DEFERRED_PARTITION else worker.claim_ids(ids)
        except ClaimsMissing:
            return
        outcomes = ["clean"] * len(rows)
        for index in ids.rows[result.late_mask]:
            outcomes[index] = "deferred"
        for entry in result.duplicates:
            row, name = rows[ids.rows[entry]], self.id_fields[ids.rule_indices[entry]]
            has_owner = row.find_conflicts([other for other in self.clean + self.attempted if other != row], name)
            is_unverifiable = result.duplicates[entry] == HISTORY_GONE and any(self.kafka.log_starts["clean"].values())
            is_justified = has_owner or is_unverifiable
            outcomes[ids.rows[entry]] = "duplicate" if is_justified else f"no duplicate of {result.duplicates[entry]}"
        self.in_flight[partition] = worker, result.epoch, rows, outcomes

    def commit_batch(self):
        if not self.in_flight:
            return
        partition = self.rng.choice(list(self.in_flight))
        worker, epoch, rows, outcomes = self.in_flight.pop(partition)
        try:
            worker.confirm_epoch(epoch)
        except ClaimsMissing:
            return
        for row, outcome in zip(rows, outcomes, strict=True):
            self.pending[partition].remove(row)
            if row.fields["price"] < 0:
                continue
            assert outcome in OUTCOMES, row
            self.counts[outcome] += 1
            self.attempted.remove(row)
            if outcome != "clean":
                source_row = self.source_rows[row.offset] if partition == DEFERRED_PARTITION else row
                rejected = DeferredTopic(self.kafka, "gate").build_batch(build_batch([source_row]), {0: []}, "")
                self.kafka.append_batch(rejected if outcome == "deferred" else replace(rejected, origin="quarantine"))
            if outcome == "deferred":
                self.enqueue_row(row, DEFERRED_PARTITION)
                self.source_rows.append(row)
            elif outcome == "clean":
                assert not any(row.find_conflicts(self.clean, name) for name in self.id_fields), f"{row} is clean"
                self.clean.append(row)
                clean_batch = build_batch([replace(row, partition=partition % PARTITION_COUNT)], "clean")
                self.kafka.append_indexed_batch(clean_batch, self.index_writers[partition])
        if partition == DEFERRED_PARTITION:
            self.kafka.resolver_offset = rows[-1].offset + 1
        else:
            self.kafka.committed_offsets[partition] = rows[-1].offset + 1

    def run_maintenance(self):
        self.rng.choice(self.managers).run_maintenance({}, PARTITION_COUNT)

    def sweep_claims(self):
        """An hour has passed, which no batch stays in flight for."""
        self.in_flight.clear()
        index = self.rng.randrange(len(self.managers))
        shift_last_use_back(self.clients[index], 3_600_000)
        self.managers[index].run_maintenance(dict.fromkeys(range(PARTITION_COUNT), self.now_ms), PARTITION_COUNT)

    def take_snapshot(self):
        for client, snapshots in zip(self.clients, self.snapshots, strict=True):
            snapshots.append(dump_keys(client))

    def lose_writes(self):
        """Fail over to a replica that is any number of writes behind."""
        index = self.rng.randrange(len(self.clients))
        restore_keys(self.clients[index], self.rng.choice(self.snapshots[index][-3:]))
        change_replication_id(self.clients[index])

    def delete_clean_records(self):
        """Stop at a record from the future, since the time index limits its timestamp."""
        partition, log_starts = self.rng.randrange(PARTITION_COUNT), self.kafka.log_starts["clean"]
        oldest_records = self.kafka.logs["clean"][partition][log_starts[partition] :][: self.rng.randint(1, 10)]
        log_starts[partition] += len(list(takewhile(lambda record: record[1] < self.now_ms + HOUR_MS, oldest_records)))

    def flush_redis(self):
        self.rng.choice(self.clients).flushdb()

    def restart_worker(self):
        index = self.rng.randrange(len(self.managers))
        self.managers[index] = create_manager(self.kafka, self.redis_urls[index], self.engine)


@pytest.mark.parametrize("seed", range(20))
def test_no_id_is_clean_twice_and_no_new_id_is_quarantined(client, module_redis_server, fake_kafka, monkeypatch, seed):
    monkeypatch.setattr(manager, "_MIN_EPOCH_DURATION", timedelta(0))
    monkeypatch.setattr(history, "_MAX_FULL_SCAN_OFFSETS", 10)
    now_ms = get_now_ms() // 300_000 * 300_000  # a multiple of both windows, so that a seed fixes the generations
    monkeypatch.setattr(history, "get_now_ms", lambda: now_ms)
    url = module_redis_server.url
    second_url = f"{url.removesuffix('/0')}/1" if seed % 4 == 3 else url  # another database acts as another server
    model = Model(random.Random(seed), fake_kafka, [url, second_url], ID_FIELDS[seed % len(ID_FIELDS)])
    weights = {
        model.produce_records: 16,
        model.claim_batch: 34,
        model.commit_batch: 28,
        model.run_maintenance: 6,
        model.take_snapshot: 5,
        model.sweep_claims: 3,
        model.lose_writes: 4,
        model.flush_redis: 1,
        model.delete_clean_records: 4 * (seed >= 15),
        model.restart_worker: 2,
    }
    for step in model.rng.choices(list(weights), list(weights.values()), k=STEP_COUNT):
        step()
    for _ in range(10 * STEP_COUNT):
        model.claim_batch()
        model.commit_batch()
    assert not any(model.pending.values())
    assert model.counts.keys() == OUTCOMES
