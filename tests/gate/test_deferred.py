"""Records that are older than the claims in Redis get exact verdicts from the clean topic."""

import json
from itertools import batched

from tests.harness import Record, get_now_ms, wait_until
from tests.infra.claims.support import DAY_MS, shift_last_use_back
from tests.replay.helpers import get_reason_counts, run_replay

RULES = "fields: {id: {unique_within: 1m}, price: {min: 0}}"
MINUTE_MS, HOUR_MS = 60_000, 3_600_000


def make_records(ids, timestamp_ms=0, **attributes):
    return [Record({"id": value}, timestamp=timestamp_ms, **attributes) for value in ids]


def get_ids(records):
    return sorted(json.loads(record.value)["id"] for record in records)


def evict_old_claims(environment):
    """Make two hours pass for Redis, and wait for the gate's sweep."""
    shift_last_use_back(environment.redis, 2 * HOUR_MS)
    [state_key] = environment.redis.keys("*:state")
    wait_until(lambda: environment.redis.hget(state_key, f"horizon:{MINUTE_MS}"), "the gate has evicted claims")


def test_late_records_are_routed_once_and_unmodified(environment):
    gate = environment.create_gate(RULES, 2)
    worker = environment.start_worker(gate)
    yesterday_ms, half_hour_ago_ms = get_now_ms() - DAY_MS, get_now_ms() - 30 * MINUTE_MS
    gate.process_records([*make_records([1], yesterday_ms), *make_records([2], half_hour_ago_ms)])
    gate.process_records(make_records([3], get_now_ms() + 30 * MINUTE_MS))  # must not affect the verdicts below
    evict_old_claims(environment)
    new_records = make_records(range(100, 2100), yesterday_ms, key=b"\xff", headers=[("trace", None)], partition=1)
    new_records += make_records([1], yesterday_ms + MINUTE_MS) + make_records([4], half_hour_ago_ms)
    copies = make_records([1], yesterday_ms - 59_999) + make_records([2], half_hour_ago_ms + 50_000)
    copies += make_records([100], yesterday_ms, partition=1)
    gate.send([*new_records, Record({"id": 5, "price": -1}, timestamp=yesterday_ms)])
    copies = gate.send(copies)

    clean, quarantined = gate.wait_for_outputs(3 + len(new_records) + len(copies) + 1)
    resolved = [record for record in clean if record.value not in (b'{"id": 3}', b'{"id": 2}')][1:]
    assert sorted((record.partition, record.value) for record in resolved) == sorted(
        (record.partition, record.value) for record in new_records
    )
    assert [record.content for record in clean if record.partition == 1] == [r.content for r in new_records[:2000]]
    messages = {record.origin: record.violations.get("id.unique_within") for record in quarantined}
    assert len(messages) == 4
    assert all(f"a duplicate of {gate.clean}:0:{index} " in messages[copies[index].position] for index in (0, 1))
    assert "a duplicate of" in messages[copies[2].position]

    wait_until(lambda: worker.get_metric("streamdq_deferred_lag") == 0, "no deferred record is pending")
    assert worker.get_metric("streamdq_deferred_records_total") == len(new_records) + len(copies)
    assert worker.get_metric("streamdq_records_total", outcome="clean") == len(clean)
    checked_count = worker.get_metric("streamdq_rule_checks_total", rule="id.unique_within")
    assert checked_count == len(clean) + len(quarantined) - 1  # the late record with a negative price is not deferred


def test_no_copy_passes_after_redis_is_flushed_behind_a_backfill(environment):
    gate = environment.create_gate(RULES)
    originals = make_records(range(100), get_now_ms() - 3 * HOUR_MS)
    backfill = make_records(range(100, 205_100), get_now_ms() - 27 * HOUR_MS)
    environment.broker.create_topic(gate.clean)
    for records in batched(originals + backfill, 50_000, strict=False):
        environment.broker.produce_records(gate.clean, records)
    environment.start_worker(gate)
    gate.process_records(make_records([-1]))
    environment.redis.flushall()
    gate.send(make_records([*range(100), -2], originals[0].timestamp))
    wait_until(lambda: len(gate.read_quarantine()) == 100, "the copies are quarantined")
    assert get_ids(gate.read_quarantine()) == list(range(100))


def test_a_late_record_is_quarantined_only_if_the_clean_topic_has_lost_its_period(environment):
    gates = {name: environment.create_gate(RULES, 2) for name in ("ordered", "uneven", "unordered")}
    environment.start_worker(*gates.values())
    yesterday_ms, earlier_ms = get_now_ms() - DAY_MS, get_now_ms() - 3 * DAY_MS
    gates["uneven"].process_records(make_records([10, 11], earlier_ms, partition=1))
    environment.broker.delete_records_before(gates["uneven"].clean, 1, partition=1)
    for name, gate in gates.items():
        oldest_remaining_ms = earlier_ms if name == "unordered" else yesterday_ms + HOUR_MS
        gate.process_records(make_records([1], yesterday_ms) + make_records([2], oldest_remaining_ms))
        environment.broker.delete_records_before(gate.clean, 1)
    environment.redis.flushall()
    for gate in gates.values():
        gate.send(make_records([1], yesterday_ms) + make_records([3], yesterday_ms + 2 * HOUR_MS))

    outputs = {name: gate.wait_for_outputs(3 + (name == "uneven")) for name, gate in gates.items()}
    clean_ids = {name: get_ids(clean) for name, (clean, _) in outputs.items()}
    assert clean_ids == {"ordered": [2, 3], "uneven": [2, 3, 11], "unordered": [2, 3]}
    for name, (_, [quarantined]) in outputs.items():
        assert "the clean topic no longer has the records of its time" in quarantined.violations["id.unique_within"]
        assert get_reason_counts(run_replay(environment, gates[name], dry_run=True)) == {"id_history_gone": 1}


def test_a_rewind_puts_no_id_in_the_clean_topic_twice(environment):
    gate = environment.create_gate(RULES)
    worker = environment.start_worker(gate)
    gate.process_records(make_records(range(10), get_now_ms() - DAY_MS) + make_records(range(10, 20)))
    worker.stop()
    environment.broker.commit_offset(gate.group, gate.source, 0)
    environment.start_worker(gate)
    clean, quarantined = gate.wait_for_outputs(40)
    assert get_ids(clean) == get_ids(quarantined) == list(range(20))


def test_a_compacted_clean_topic_keeps_its_ids_and_its_order(environment):
    gate = environment.create_gate(
        RULES, source_settings={"cleanup.policy": "compact", "min.compaction.lag.ms": DAY_MS}
    )
    environment.start_worker(gate)
    past_ms = get_now_ms() - 3 * HOUR_MS
    gate.process_records(make_records([1], past_ms, key=b"k"))
    evict_old_claims(environment)
    gate.process_records(make_records([1, 2], past_ms, key=b"k") + make_records([3], key=b"k"))
    assert [json.loads(record.value)["id"] for record in gate.read_clean()] == [1, 2, 3]
    assert get_ids(gate.read_quarantine()) == [1]


def test_a_new_clean_topic_outlasts_the_window_and_a_reload_cannot_exceed_it(environment):
    settings = {"cleanup.policy": "compact,delete", "retention.ms": 5 * MINUTE_MS}
    gate = environment.create_gate(RULES, source_settings=settings)
    worker = environment.start_worker(gate).wait_until_ready()
    config = environment.broker.get_topic_config(gate.clean)
    assert int(config["retention.ms"]) == DAY_MS + MINUTE_MS
    assert int(config["min.compaction.lag.ms"]) == HOUR_MS + MINUTE_MS
    gate.rules_path.write_text(RULES.replace("1m", "2d"))
    wait_until(lambda: "keeps its rules" in worker.read_log(), "the reload is refused")
    gate.process_records(make_records([1], key=b"k"))
    assert get_ids(gate.read_clean()) == [1]


def test_a_clean_topic_that_could_not_restore_the_claims_is_refused(environment):
    gate = environment.create_gate(RULES)
    environment.broker.create_topic(gate.clean, 1, {"cleanup.policy": "compact"})
    worker = environment.start_worker(gate)
    assert worker.wait_for_exit() != 0
    assert f"set min.compaction.lag.ms={HOUR_MS + MINUTE_MS}" in worker.read_log()
