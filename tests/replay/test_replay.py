"""Replay on real Kafka and Redis, while a worker is running. Each test uses a separate gate of that worker."""

import json
import signal
import threading
from types import SimpleNamespace
from typing import override

import pytest
from confluent_kafka import TopicPartition

from streamdq.core.errors import StreamdqError
from streamdq.infra.connections import Connections
from streamdq.infra.kafka.cluster import Cluster
from streamdq.infra.topics.ledger import Ledger, get_ledger_topic
from streamdq.quarantine import reader
from streamdq.replay import release, run
from streamdq.replay.claims import ReplayClaims
from tests.harness import Record, get_now_ms
from tests.replay.helpers import (
    HOUR_MS,
    RULES,
    UPPERCASE_CURRENCY_FIX,
    delete_claims,
    delete_redis_state,
    get_reason_counts,
    get_result_counts,
    make_order,
    read_clean_ids,
    replay_after_dry_run,
    run_replay,
    start_replay_process,
    wait_until_rules_reported,
)

APPEND_BRACE_SOURCE = """
def append_brace(value, seen=set()):
    assert value not in seen
    seen.add(value)
    return value + b"}"
"""


@pytest.fixture(scope="module")
def gates(module_environment):
    regular_gates = [module_environment.create_gate(RULES, partition_count=2) for _ in range(18)]
    compacted_gates = [
        module_environment.create_gate(RULES, source_settings={"cleanup.policy": "compact"}) for _ in range(3)
    ]
    module_environment.start_worker(*regular_gates, *compacted_gates).wait_until_ready()
    return SimpleNamespace(regular=regular_gates, compacted=compacted_gates)


@pytest.fixture
def environment(module_environment):
    return module_environment


@pytest.fixture
def gate(gates):
    return gates.regular.pop()


@pytest.fixture
def compacted_gate(gates):
    return gates.compacted.pop()


def patch_to_call_once_before(monkeypatch, target, method, action):
    """Patch `target.method` to call `action` before its first call."""
    original = getattr(target, method)
    pending = [action]

    def call_with_hook(*arguments):
        while pending:
            pending.pop()()
        return original(*arguments)

    monkeypatch.setattr(target, method, call_with_hook)


def test_records_that_now_pass_are_released_once_and_unchanged(environment, gate):
    edge_case_options = {
        "key": b"\x83\xff",
        "headers": [("t", b"1"), ("t", b"\xc3\x28"), ("n", None), ("streamdq.origin", b"x")],
    }
    sent_records = gate.process_records(
        [make_order(1, "GBP"), make_order(2, "GBP", partition=1, **edge_case_options), make_order(3, "XXX")]
    )
    gate.rules_path.write_text(RULES.replace("EUR", "EUR, GBP"))
    wait_until_rules_reported(environment, gate)

    first_result = replay_after_dry_run(environment, gate)
    assert (get_result_counts(first_result), get_reason_counts(first_result)) == ((3, 2, 1), {"currency.one_of": 1})
    assert get_result_counts(replay_after_dry_run(environment, gate)) == (1, 0, 1)
    assert len(gate.read_quarantine()) == 3
    for record, original in zip(gate.read_clean(), sent_records[:2], strict=True):
        name, replay_header = record.headers.pop()
        assert (record.key, record.value, record.headers or None, record.timestamp) == original.content
        assert (name, record.partition) == ("streamdq.replay", original.partition)
        expected_header = {"version": 1, "origin": original.position, "run": first_result.run}
        assert json.loads(replay_header).items() >= expected_header.items()


def test_a_run_stops_at_its_initial_end_offsets(environment, gate, monkeypatch):
    gate.process_records([make_order(1)])
    patch_to_call_once_before(monkeypatch, reader, "scan_topic", lambda: gate.process_records([make_order(2)]))
    assert get_result_counts(run_replay(environment, gate, UPPERCASE_CURRENCY_FIX)) == (1, 1, 0)
    assert read_clean_ids(gate) == [1]


def test_a_duplicate_and_a_resent_record_stay_open_after_their_claims_expired(environment, gate):
    past_ms = get_now_ms() - 9 * HOUR_MS
    gate.process_records([make_order(1, "USD", timestamp=past_ms), make_order(1, "USD", timestamp=past_ms + 1)])
    resent_record = make_order(2, "USD", timestamp=past_ms + 4 * HOUR_MS, partition=1)
    gate.process_records([make_order(2, timestamp=past_ms), resent_record])
    # These two are in different uniqueness windows, so the second is not a duplicate.
    gate.process_records([make_order(3, "USD", timestamp=past_ms), make_order(3, timestamp=past_ms + 2 * HOUR_MS)])
    delete_claims(environment, gate)
    result = replay_after_dry_run(environment, gate, UPPERCASE_CURRENCY_FIX)
    assert (get_result_counts(result), get_reason_counts(result)) == ((3, 1, 2), {"duplicate": 2})
    assert read_clean_ids(gate) == [1, 2, 3, 3]


def test_of_two_candidates_with_one_id_only_one_is_ever_released(environment, gate):
    gate.process_records(
        [make_order(1, timestamp=get_now_ms() - 9 * HOUR_MS), make_order(1, timestamp=get_now_ms() - 3 * HOUR_MS)]
    )
    assert get_result_counts(replay_after_dry_run(environment, gate, UPPERCASE_CURRENCY_FIX)) == (2, 1, 1)
    delete_claims(environment, gate)
    assert get_result_counts(replay_after_dry_run(environment, gate, UPPERCASE_CURRENCY_FIX)) == (1, 0, 1)


@pytest.mark.parametrize("rebuilt", [False, True])
def test_the_gate_rejects_a_replayed_id_at_its_original_and_current_timestamps(environment, gate, rebuilt):
    past_ms = get_now_ms() - 9 * HOUR_MS
    gate.process_records([make_order(1, timestamp=past_ms)])
    assert get_result_counts(run_replay(environment, gate, UPPERCASE_CURRENCY_FIX)) == (1, 1, 0)
    if rebuilt:
        delete_redis_state(environment, gate)
    gate.process_records([make_order(1, "USD"), make_order(1, "USD", timestamp=past_ms + 5)])
    assert read_clean_ids(gate) == [1]


def test_a_duplicate_arriving_during_a_run_takes_precedence_and_the_unused_claim_is_released(
    environment, gate, monkeypatch
):
    past_ms = get_now_ms() - 9 * HOUR_MS
    gate.process_records([make_order(order_id, timestamp=past_ms) for order_id in (1, 2, 3)])
    # This timestamp is outside the window of every claim that the replay makes.
    concurrent_record = make_order(1, "USD", timestamp=past_ms + 4 * HOUR_MS)
    patch_to_call_once_before(
        monkeypatch, release.Releaser, "plan_release", lambda: gate.process_records([concurrent_record, make_order(4)])
    )
    patch_to_call_once_before(
        monkeypatch, ReplayClaims, "claim_ids", lambda: gate.process_records([make_order(2, "USD")])
    )
    result = run_replay(environment, gate, UPPERCASE_CURRENCY_FIX)
    assert (get_result_counts(result), get_reason_counts(result)) == ((3, 1, 2), {"id_pending": 1, "duplicate": 1})
    assert read_clean_ids(gate) == [1, 2, 3]
    [generation_key] = environment.redis.keys(f"*{{{gate.name}@*:{past_ms // HOUR_MS}")
    assert environment.redis.hlen(generation_key) == 1


def test_claims_lost_before_the_commit_are_rebuilt_and_made_again(environment, gate, monkeypatch):
    gate.process_records([make_order(order_id) for order_id in range(3)])
    monkeypatch.setattr(run, "_MAX_CHUNK_RECORDS", 1)  # so that the next chunk's claims are lost too
    patch_to_call_once_before(monkeypatch, Ledger, "commit_entry", lambda: delete_redis_state(environment, gate))
    assert get_result_counts(run_replay(environment, gate, UPPERCASE_CURRENCY_FIX)) == (3, 3, 0)
    gate.process_records([make_order(order_id, "USD") for order_id in range(3)])
    assert read_clean_ids(gate) == [0, 1, 2]


def test_a_cancelled_run_leaves_no_claim_on_a_record_that_it_did_not_release(environment, gate, monkeypatch):
    gate.process_records([make_order(order_id) for order_id in range(5)])
    monkeypatch.setattr(run, "_MAX_CHUNK_RECORDS", 1)
    cancel = threading.Event()
    patch_to_call_once_before(monkeypatch, Ledger, "commit_entry", cancel.set)
    result = run_replay(environment, gate, UPPERCASE_CURRENCY_FIX, cancel=cancel)
    assert result.cancelled and result.released in (1, 2)
    gate.process_records([make_order(order_id, "USD") for order_id in range(5)])
    assert read_clean_ids(gate) == list(range(5))


def test_a_record_is_blocked_when_retention_has_deleted_its_id_history(environment, gate):
    now_ms = get_now_ms()
    gate.process_records(
        [make_order(1, timestamp=now_ms - 9 * HOUR_MS), make_order(1, "USD", timestamp=now_ms - 8 * HOUR_MS)]
    )
    gate.process_records([make_order(2, "USD", timestamp=now_ms - 3 * HOUR_MS), make_order(3)])
    for deletion in environment.broker._admin.delete_records([TopicPartition(gate.clean, 0, 1)]).values():
        deletion.result()
    result = replay_after_dry_run(environment, gate, UPPERCASE_CURRENCY_FIX)
    assert (get_result_counts(result), get_reason_counts(result)) == ((2, 1, 1), {"id_history_gone": 1})

    # Only the replay has written a record this recent.
    environment.broker.delete_records_before(gate.clean, environment.broker.get_end_offsets(gate.clean)[0])
    gate.process_records([make_order(3)])
    assert get_reason_counts(run_replay(environment, gate, UPPERCASE_CURRENCY_FIX)) == {"id_history_gone": 2}


def test_a_newer_value_or_tombstone_of_a_key_is_not_overwritten(environment, compacted_gate):
    compacted_gate.process_records(
        [make_order(1, key=b"changed"), make_order(2, key=b"deleted"), make_order(3, "USD", key=b"older")]
    )
    older_timestamp_record = make_order(4, "USD", key=b"changed", timestamp=get_now_ms() - HOUR_MS)
    compacted_gate.process_records([older_timestamp_record, Record(None, b"deleted"), make_order(5, key=b"older")])
    compacted_gate.process_records([make_order(6, key=b"twice"), make_order(7, key=b"twice")])
    result = replay_after_dry_run(environment, compacted_gate, UPPERCASE_CURRENCY_FIX)
    assert (get_result_counts(result), get_reason_counts(result)) == ((5, 2, 3), {"newer_value": 3})
    latest = {record.key: record.value and json.loads(record.value)["id"] for record in compacted_gate.read_clean()}
    assert latest == {b"changed": 4, b"deleted": None, b"older": 5, b"twice": 7}


def test_a_value_that_arrives_just_before_the_write_is_not_overwritten(environment, compacted_gate, monkeypatch):
    compacted_gate.process_records([make_order(1, key=b"a"), make_order(2, key=b"b")])
    patch_to_call_once_before(
        monkeypatch, Ledger, "commit_entry", lambda: compacted_gate.process_records([make_order(3, "USD", key=b"a")])
    )
    assert get_reason_counts(run_replay(environment, compacted_gate, UPPERCASE_CURRENCY_FIX)) == {"newer_value": 1}
    compacted_gate.process_records([make_order(1, "USD", key=b"c")])  # the claim on id 1 was released
    assert read_clean_ids(compacted_gate) == [1, 2, 3]


def test_a_key_is_blocked_once_its_tombstone_may_have_been_compacted(environment, compacted_gate):
    compacted_gate.process_records([make_order(1, key=b"a")])
    environment.broker.set_topic_config(compacted_gate.clean, "delete.retention.ms", 0)
    result = replay_after_dry_run(environment, compacted_gate, UPPERCASE_CURRENCY_FIX)
    assert get_reason_counts(result) == {"key_history_gone": 1}


def test_a_waiver_requires_a_reason_is_recorded_and_needs_allow_duplicates_for_uniqueness(environment, gate):
    gate.process_records([make_order(1, "USD"), make_order(1, "USD", -1), make_order(2, "USD", -1), make_order(3)])
    for request, expected_error in [
        ({"waive": ("price.min",)}, "needs a reason"),
        ({"waive": ("price.mni",), "reason": "x"}, "did you mean 'price.min'"),
        ({"waive": ("decode",), "reason": "x"}, "cannot be waived"),
        ({"waive": ("id.unique_within",), "reason": "x"}, "--allow-duplicates"),
    ]:
        with pytest.raises(StreamdqError, match=expected_error):
            run_replay(environment, gate, **request)
    result = replay_after_dry_run(environment, gate, rules=("price.min",), waive=("price.min",), reason="refunds")
    assert get_result_counts(result) == (2, 1, 1)
    [entry] = get_ledger_topic(gate.name).read_all(Cluster(Connections(kafka=environment.broker.address)))
    assert (entry.by, entry.reason, entry.waived) == ("test", "refunds", ["price.min"])
    assert read_clean_ids(gate) == [1, 2]
    replay_after_dry_run(
        environment, gate, waive=("price.min", "id.unique_within"), allow_duplicates=True, reason="intended"
    )
    assert read_clean_ids(gate) == [1, 1, 2]


def test_a_run_that_is_killed_is_finished_by_the_next(environment, gate):
    orders = [
        make_order(order_id, partition=order_id % 2, timestamp=get_now_ms() - order_id % 3 * HOUR_MS)
        for order_id in range(300)
    ]
    gate.process_records(orders)
    fix_options = ("--fix", UPPERCASE_CURRENCY_FIX)
    program = ("-m", "tests.replay.kill_on_commit")
    killed_process = start_replay_process(environment, gate, *fix_options, "--rate", "120", program=program)
    killed_process.communicate()
    assert killed_process.returncode == -signal.SIGKILL
    stdout, _ = start_replay_process(environment, gate, *fix_options, "--json").communicate()
    result = json.loads(stdout)
    assert result.items() >= {"selected": 180, "released": 180, "still_failing": 0}.items()
    assert read_clean_ids(gate) == list(range(300))
    assert len(environment.broker.read(gate.clean, "read_uncommitted")) == 420


def test_a_second_run_fences_the_first(environment, gate, monkeypatch):
    gate.process_records([make_order(order_id) for order_id in range(30)])
    monkeypatch.setattr(run, "_MAX_CHUNK_RECORDS", 10)
    second_results = []

    def start_second_run(progress):
        if progress.stage == "releasing" and progress.done and not second_results:
            second_results.append(run_replay(environment, gate, UPPERCASE_CURRENCY_FIX))

    with pytest.raises(StreamdqError, match="another run took over"):
        run_replay(environment, gate, UPPERCASE_CURRENCY_FIX, progress=start_second_run)
    assert get_result_counts(second_results[0]) == (20, 20, 0)
    # These are rejected as duplicates only if the first run did not release the second run's claims.
    gate.process_records([make_order(order_id, "USD") for order_id in range(30)])
    assert read_clean_ids(gate) == list(range(30))


def test_two_concurrent_commands_release_nothing_twice(environment, gate):
    gate.process_records([make_order(order_id, partition=order_id % 2) for order_id in range(400)])
    processes = [
        start_replay_process(environment, gate, "--fix", UPPERCASE_CURRENCY_FIX, "--rate", "200") for _ in range(2)
    ]
    stderr_outputs = [process.communicate()[1] for process in processes]
    assert 0 in [process.returncode for process in processes], stderr_outputs
    assert "Traceback" not in "".join(stderr_outputs)
    assert read_clean_ids(gate) == list(range(400))


def test_the_rate_limit_waits_and_a_cancelled_run_keeps_what_it_released(environment, gate):
    gate.process_records([make_order(order_id) for order_id in range(30)])
    wait_durations = []

    class CancelOnSecondWait(threading.Event):
        @override
        def wait(self, timeout=None):
            wait_durations.append(timeout)
            if len(wait_durations) == 2:
                self.set()

    result = run_replay(environment, gate, UPPERCASE_CURRENCY_FIX, rate=10, cancel=CancelOnSecondWait())
    assert (get_result_counts(result), result.cancelled) == ((30, 20, 0), True)
    assert 0 < sum(wait_durations) <= 2
    assert get_result_counts(run_replay(environment, gate, UPPERCASE_CURRENCY_FIX)) == (10, 10, 0)


def test_a_function_repairs_bytes_and_is_called_once_for_each_record(environment, gate, tmp_path):
    gate.process_records([Record(b'{"id": 1'), Record(b'{"id": 2'), Record(b"not json")])
    script = tmp_path / "fix.py"
    script.write_text(APPEND_BRACE_SOURCE)
    result = run_replay(environment, gate, f"{script}:append_brace")
    assert (get_result_counts(result), get_reason_counts(result)) == ((3, 2, 1), {"decode": 1})
    assert read_clean_ids(gate) == [1, 2]
