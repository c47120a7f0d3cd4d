"""The index in Redis agrees with a brute-force search, and never claims to have records that it has lost."""

import random

import numpy as np
import pytest

from streamdq.formats.json.codec import JsonFormat
from streamdq.infra.kafka.cluster import Topic
from streamdq.infra.redis.connection import connect_redis
from streamdq.infra.references.decoding import ValueDecoder
from streamdq.infra.references.store import Position, ReferenceStore
from tests.conftest import skip_if_unavailable
from tests.infra.claims.support import START_MS, dump_keys, restore_keys
from tests.infra.references.support import WAIT_MS, WITHIN_MS, build_batch, build_lookups, create_rules
from tests.services.redis_cluster import run_redis_cluster

RULES = create_rules("other")
[(_, REFERENCE)] = RULES.reference_rules


def create_store(client, topic_id="a"):
    return ReferenceStore(client, "gate", REFERENCE, Topic("other", topic_id, 1, 1))


def append_pairs(store, pairs, start_offset):
    values = ValueDecoder(REFERENCE, JsonFormat()).decode_values(build_batch("id", pairs))
    return store.append_values(values, {0: start_offset}, {0: Position(start_offset + len(pairs))})


def find_pairs(store, pairs):
    lookups = build_lookups(RULES, pairs)
    times_ms, coverage = store.find_times(lookups.values, lookups.first_generations[:, None] + np.arange(2), 0)
    return lookups.match_times(times_ms).tolist(), coverage


def assert_matches_brute_force(client):
    generator, store = random.Random(1), create_store(client)

    def generate_pairs(count):
        # Multiples of the wait, and their neighbours, fall on the bounds of windows and of generations.
        times_ms = [START_MS + generator.randrange(60) * WAIT_MS + generator.randint(-1, 1) for _ in range(count)]
        return [(generator.randrange(200), time_ms) for time_ms in times_ms]

    stored, requested = generate_pairs(900), generate_pairs(2000)
    store.add_partitions({0: (0, 0)}, 0)
    for start, stop in [(0, 1), (1, 10), (10, 900), (5, 20)]:
        append_pairs(store, stored[start:stop], start)
    found, coverage = find_pairs(store, requested)
    assert found == [
        any(value == other and -WITHIN_MS < other_ms - time_ms <= WAIT_MS for other, other_ms in stored)
        for value, time_ms in requested
    ]
    assert 500 < sum(found) < 1500
    assert coverage.positions[0].offset == 900


def test_lookups_match_a_brute_force_search(module_redis_server):
    assert_matches_brute_force(connect_redis(module_redis_server.url))


@pytest.mark.slow
@pytest.mark.services
def test_a_cluster_shards_the_index_and_reports_the_loss_of_one_node():
    with skip_if_unavailable(run_redis_cluster()) as cluster:
        assert_matches_brute_force(client := connect_redis(cluster.nodes[0].url))
        assert all(node.client.keys("*:0:*") for node in cluster.nodes)
        cluster.nodes[1].run("FLUSHALL")
        store = create_store(client)
        assert not append_pairs(store, [(1, START_MS)], 900).positions
        assert store.add_partitions({0: (7, 0)}, 0).positions[0].offset == 7


def test_a_position_does_not_advance_over_lost_entries(module_redis_server):
    client = connect_redis(module_redis_server.url)
    client.flushall()
    store = create_store(client)
    store.add_partitions({0: (0, 0)}, 0)
    append_pairs(store, [(1, START_MS)], 0)
    stale_keys = dump_keys(client)
    append_pairs(store, [(2, START_MS)], 1)
    restore_keys(client, stale_keys)
    append_pairs(store, [(3, START_MS)], 2)
    found, coverage = find_pairs(store, [(value, START_MS) for value in (1, 2, 3)])
    assert (found, coverage.positions[0].offset) == ([True, False, True], 1)

    recreated_store = create_store(client, "b")
    assert not recreated_store.read_coverage().positions
    recreated_store.add_partitions({0: (0, 0)}, 0)
    assert find_pairs(recreated_store, [(1, START_MS)])[0] == [False]
