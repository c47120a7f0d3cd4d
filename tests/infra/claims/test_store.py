"""Claims in Redis and in memory give the same verdicts as a reference implementation."""

import random
import re

import pytest

from streamdq.cli.doctor.redis import REQUIRED_ACL
from streamdq.core.claims import GRACE_PERIOD_MS
from streamdq.core.memory_claims import MemoryClaims
from streamdq.infra.claims.shards import SCRIPT
from tests.core.helpers import build_engine
from tests.harness import get_now_ms
from tests.infra.claims.support import (
    DAY_MS,
    START_MS,
    WINDOW_MS_BY_FIELD,
    Row,
    build_batch,
    create_engine,
    create_manager,
    extract_ids,
    make_rows,
    shift_last_use_back,
)

ENGINE = create_engine(WINDOW_MS_BY_FIELD)


def evaluate_rows(claim_function, rows):
    """Return, per row, whether it is clean and the owner's position for each duplicate id."""
    verdicts = ENGINE.evaluate_batch(build_batch(rows))
    ENGINE.deduplicate_batch(verdicts, claim_function)
    owners = [
        {
            violation["rule"][0]: violation["message"].split()[-3]
            for violation in violations
            if violation["rule"] != "price.min"
        }
        for violations in verdicts.collect_violations(verdicts.evaluated).values()
    ]
    return list(zip((~verdicts.compute_rejected_mask()).tolist(), owners, strict=True))


def get_clean_flags(claim_function, rows):
    return [is_clean for is_clean, _ in evaluate_rows(claim_function, rows)]


def create_claim_function(store):
    return lambda ids: store.claim_ids(ids).duplicates


@pytest.fixture
def store(client, module_redis_server, fake_kafka):
    store = create_manager(fake_kafka, module_redis_server.url, ENGINE)
    store.get_epoch()
    return store


@pytest.fixture(params=["memory", pytest.param("redis", marks=pytest.mark.services)])
def claim_function(request):
    if request.param == "memory":
        return MemoryClaims().claim_ids
    return create_claim_function(request.getfixturevalue("store"))


def test_duplicates_reference_the_first_record(claim_function):
    first, second, third = make_rows({"a": 1}, {"a": 1}, {"a": 1})
    third.partition = 5
    results = evaluate_rows(claim_function, [first, second]) + evaluate_rows(claim_function, [third])
    assert results == [(True, {}), (False, {"a": "in:0:0"}), (False, {"a": "in:0:0"})]


@pytest.mark.parametrize("direction", [1, -1])
def test_a_window_excludes_its_end_and_extends_in_both_directions(claim_function, direction):
    offsets_ms = [direction * distance_ms for distance_ms in (0, 30_000, 59_999, 60_000)]
    rows = make_rows(*({"a": 1, "t": 7 + offset_ms} for offset_ms in offsets_ms))
    assert get_clean_flags(claim_function, rows) == [True, False, False, True]


@pytest.mark.parametrize("direction", [1, -1])
def test_max_count_limits_every_window(claim_function, direction):
    offsets_ms = [direction * distance_ms for distance_ms in (0, 0, 30_000, 49_999, 50_000, 50_000, 50_000, 80_000)]
    rows = make_rows(*({"c": 1, "t": 7 + offset_ms} for offset_ms in offsets_ms))
    assert get_clean_flags(claim_function, rows) == [True, True, True, False, True, True, False, True]


def test_max_count_passes_a_record_between_owners_that_share_no_window(claim_function):
    rows = make_rows(*({"c": 1, "t": offset_ms} for offset_ms in (-30_000, -30_000, 30_000, 30_000, 0, 0)))
    assert get_clean_flags(claim_function, rows) == [True] * 5 + [False]


@pytest.mark.services
@pytest.mark.parametrize(
    ("max_count", "row_count", "period_ms"),
    [
        pytest.param(10_000, 12_000, 1, marks=pytest.mark.slow),
        pytest.param(10_000, 12_000, 12_000, marks=pytest.mark.slow),
        (400, 1500, 150_000),
    ],
)
def test_a_hot_key_with_a_large_count_is_claimed_and_redelivered(store, max_count, row_count, period_ms):
    """A script that copies the key's owners for each record makes Redis reply BUSY to every gate."""
    engine = build_engine(f"fields: {{c: {{max_count: {max_count}, within: 1m}}}}")
    ids = extract_ids(engine, make_rows(*({"c": 1, "t": index * 7919 % period_ms} for index in range(row_count))))
    expected_entries = MemoryClaims().claim_ids(ids).keys()
    assert len(expected_entries) >= row_count // 6
    for _ in range(2):
        assert store.claim_ids(ids).duplicates.keys() == expected_entries


def test_a_record_claims_all_of_its_ids_or_none(claim_function):
    rows = make_rows({"a": 1, "b": 1}, {"a": 1, "b": 2}, {"a": 2, "b": 2})
    assert get_clean_flags(claim_function, rows) == [True, False, True]


def test_rules_do_not_share_ids(claim_function):
    assert evaluate_rows(claim_function, make_rows({"a": 1}, {"b": 1}, {"w": 1})) == [(True, {})] * 3


def test_an_invalid_record_claims_nothing_but_reports_an_existing_owner(claim_function):
    results = evaluate_rows(claim_function, make_rows({"a": 1, "price": -1}, {"a": 1}, {"a": 1, "price": -1}))
    assert results == [(False, {}), (True, {}), (False, {"a": "in:0:1"})]


def test_a_warned_record_still_claims_its_other_ids(claim_function):
    results = evaluate_rows(claim_function, make_rows({"w": 1}, {"w": 1, "a": 1}, {"a": 1}))
    assert results == [(True, {}), (True, {"w": "in:0:0"}), (False, {"a": "in:0:1"})]


def test_a_batch_may_hold_more_ids_than_one_redis_command_takes(claim_function):
    rows = make_rows(*({"a": index % 9000} for index in range(18_000)))
    clean_flags = get_clean_flags(claim_function, rows[:10_000]) + get_clean_flags(claim_function, rows[10_000:])
    assert clean_flags == [True] * 9000 + [False] * 9000


def generate_rows(rng):
    """Return rows with 8 distinct ids per field and out-of-order timestamps that span many windows."""
    generated_rows, timestamp_ms = [], START_MS
    for offset in range(300):
        timestamp_ms += rng.choice([0, 1, 1000, 5000, 5000, 25_000, -20_000, -1])
        fields = {name: rng.randrange(8) for name in WINDOW_MS_BY_FIELD if rng.random() < 0.8}
        if "c" in fields:
            fields["c"] %= 2
        fields["price"] = -1 if rng.random() < 0.15 else 1
        generated_rows.append(Row(fields, timestamp_ms, rng.randrange(3), offset))
    return generated_rows


def compute_expected_verdicts(rows):
    """Return, per row, whether it is clean and the positions of all owners within the window of each duplicate id."""
    owners, verdicts = {name: [] for name in WINDOW_MS_BY_FIELD}, []
    for row in rows:
        names = WINDOW_MS_BY_FIELD.keys() & row.fields.keys()
        conflicts = {
            name: [owner.position for owner in conflicting_rows]
            for name in names
            if (conflicting_rows := row.find_conflicts(owners[name], name))
        }
        is_clean = row.fields["price"] >= 0 and not conflicts.keys() - {"w"}
        for name in names - conflicts.keys() if is_clean else ():
            owners[name].append(row)
        verdicts.append((is_clean, conflicts))
    return verdicts


@pytest.mark.parametrize("seed", range(12))
def test_verdicts_match_the_oracle_for_any_batch_boundaries(claim_function, seed):
    rng, results = random.Random(seed), []
    stream, max_batch_size = generate_rows(rng), [1, 7, 40, 300][seed % 4]
    while len(results) < len(stream):
        results += evaluate_rows(claim_function, stream[len(results) :][: rng.randint(1, max_batch_size)])
    expected = compute_expected_verdicts(stream)
    for (is_clean, reported_owners), (expected_is_clean, owners) in zip(results, expected, strict=True):
        assert (is_clean, reported_owners.keys()) == (expected_is_clean, owners.keys())
        assert all(owner in owners[name] for name, owner in reported_owners.items() if name != "c")


@pytest.mark.parametrize("seed", range(12))
def test_redelivery_changes_no_verdict(store, seed):
    """Only for Redis: a run that keeps its claims in memory never sees a record twice."""
    rng, start_index = random.Random(seed), 0
    stream = generate_rows(rng)
    expected = compute_expected_verdicts(stream)
    while start_index < len(stream):
        end_index = start_index + rng.randint(1, 40)
        results = evaluate_rows(create_claim_function(store), stream[start_index:end_index])
        expected_results = expected[start_index:end_index]
        for (is_clean, reported_owners), (expected_is_clean, owners) in zip(results, expected_results, strict=True):
            assert is_clean == expected_is_clean
            # A quarantined record may also report an owner that claimed the id after its first delivery.
            assert reported_owners.keys() == owners.keys() if is_clean else reported_owners.keys() >= owners.keys()
        start_index = end_index if rng.random() < 0.6 else max(start_index - rng.randrange(30), 0)


def test_an_owner_that_fails_on_a_retry_releases_its_claim(store):
    assert get_clean_flags(create_claim_function(store), make_rows({"a": 1})) == [True]
    assert get_clean_flags(create_claim_function(store), make_rows({"a": 1, "price": -1}, {"a": 1})) == [False, True]


def is_claimed(store, timestamp_ms):
    """Look up id 1 with an invalid record, which claims nothing."""
    row = Row({"a": 1, "price": -1}, timestamp_ms, 9, 9)
    return bool(evaluate_rows(lambda ids: store.claim_ids(ids).duplicates, [row])[0][1])


def test_a_sweep_drops_only_claims_behind_every_partitions_watermark(client, store):
    now_ms = get_now_ms()
    old_timestamp_ms = now_ms - DAY_MS
    rows = make_rows({"a": 1}, {"a": 1, "t": DAY_MS}, start_ms=old_timestamp_ms)
    assert get_clean_flags(create_claim_function(store), rows) == [True, True]
    shift_last_use_back(client, 2 * GRACE_PERIOD_MS)
    # The watermark of partition 1 is first unknown, then too old.
    for watermarks in ({0: now_ms}, {1: old_timestamp_ms + GRACE_PERIOD_MS}):
        store.run_maintenance(watermarks, partition_count=2)
        assert is_claimed(store, old_timestamp_ms)
    store.run_maintenance({1: now_ms}, partition_count=2)
    assert (is_claimed(store, old_timestamp_ms), is_claimed(store, now_ms)) == (False, True)


def get_late_flags(store, rows):
    return store.claim_ids(extract_ids(ENGINE, rows)).late_mask.tolist()


def sweep_old_claim(client, store, *newer_fields):
    """Claim id 1 yesterday, 10 s into a generation, and evict it. Return its timestamp."""
    timestamp_ms = (get_now_ms() - DAY_MS) // WINDOW_MS_BY_FIELD["a"] * WINDOW_MS_BY_FIELD["a"] + 10_000
    get_clean_flags(create_claim_function(store), make_rows({"a": 1}, *newer_fields, start_ms=timestamp_ms))
    shift_last_use_back(client, 2 * GRACE_PERIOD_MS)
    store.run_maintenance({0: get_now_ms()}, partition_count=1)
    assert not is_claimed(store, timestamp_ms)
    return timestamp_ms


def test_a_record_within_a_window_of_evicted_claims_is_late_and_claims_nothing(client, store):
    timestamp_ms = sweep_old_claim(client, store)
    rows = make_rows({"a": 1}, {"a": 1, "t": 59_999}, {"a": 2, "t": 60_000}, start_ms=timestamp_ms)
    assert get_late_flags(store, rows) == [True, True, False]
    assert not is_claimed(store, timestamp_ms)


def test_a_claim_in_the_future_moves_the_horizon_no_further_than_the_evicted_generation(client, store):
    generation_end_ms = sweep_old_claim(client, store, {"a": 9, "t": 2 * DAY_MS}) + 50_000
    rows = make_rows({"a": 2, "t": 59_998}, {"a": 3, "t": 59_999}, start_ms=generation_end_ms)
    assert get_late_flags(store, rows) == [True, False]


@pytest.mark.parametrize("fields", [{"w": 1}, {"a": 1, "price": -1}])
def test_a_warned_or_invalid_record_is_not_late(client, store, fields):
    get_clean_flags(create_claim_function(store), make_rows({"w": 5}, start_ms=get_now_ms() - DAY_MS))
    assert get_late_flags(store, [Row(fields, sweep_old_claim(client, store))]) == [False]


@pytest.mark.parametrize("timestamp_ms", [0, -1])
def test_a_record_without_a_timestamp_is_not_late(client, store, timestamp_ms):
    sweep_old_claim(client, store)
    rows = make_rows({"a": 1}, {"a": 1}, start_ms=timestamp_ms)
    assert get_late_flags(store, rows) == [False, False]
    assert get_clean_flags(create_claim_function(store), rows) == [True, False]


@pytest.mark.parametrize("timestamp_ms", [START_MS * 1000, START_MS * 1_000_000, 2**63 - 1])
def test_idle_claims_in_the_far_future_are_evicted_and_make_only_such_records_late(client, store, timestamp_ms):
    get_clean_flags(create_claim_function(store), [Row({"a": 1}, timestamp_ms)])
    shift_last_use_back(client, 2 * GRACE_PERIOD_MS)
    store.run_maintenance({}, partition_count=1)
    assert not client.keys("*}:0:*")
    assert get_late_flags(store, [Row({"a": 1}, timestamp_ms), Row({"a": 1}, get_now_ms())]) == [True, False]


def test_a_sweep_keeps_recently_created_claims_with_old_timestamps(store):
    old_timestamp_ms = get_now_ms() - DAY_MS
    get_clean_flags(create_claim_function(store), make_rows({"a": 1}, start_ms=old_timestamp_ms))
    store.run_maintenance({0: get_now_ms()}, partition_count=1)
    assert is_claimed(store, old_timestamp_ms)


def test_a_sweep_works_when_redis_is_at_maxmemory(client, store):
    old_timestamp_ms = get_now_ms() - DAY_MS
    get_clean_flags(create_claim_function(store), make_rows({"a": 1}, start_ms=old_timestamp_ms))
    store.run_maintenance({0: get_now_ms()}, partition_count=1)
    shift_last_use_back(client, 2 * GRACE_PERIOD_MS)
    client.config_set("maxmemory", 1)
    try:
        store.run_maintenance({0: get_now_ms()}, partition_count=1)
    finally:
        client.config_set("maxmemory", 0)
    assert not is_claimed(store, old_timestamp_ms)


def test_the_documented_acl_allows_every_command_of_the_script():
    used_commands = {f"+{name.lower()}" for name in re.findall(r"call\('(\w+)'", SCRIPT)}
    assert "+hmget" in used_commands
    assert "+info" not in used_commands  # managed Redis forbids it in scripts
    assert used_commands <= set(REQUIRED_ACL.split())


def test_every_key_has_a_ttl_and_the_state_key_expires_first(client, store):
    get_clean_flags(create_claim_function(store), make_rows({"a": 1}))
    store.run_maintenance({0: get_now_ms()}, partition_count=1)
    [state], [generation] = client.keys("*:state"), client.keys("*}:0:60000:*")
    assert all(client.ttl(key) > 0 for key in client.keys("*"))
    assert client.ttl(state) < client.ttl(generation)
