"""A gate with transforms and masks: its outputs, its claims, replay and audit."""

import json
from dataclasses import replace

import pytest

from streamdq.core.errors import StreamdqError
from tests.cli.doctor.cli_runner import get_warnings_and_problems
from tests.core.transform.support import MASK_KEY, compute_hash
from tests.gate.test_deferred import evict_old_claims
from tests.gate.test_offsets import run_audit
from tests.harness import Record, get_now_ms
from tests.infra.claims.support import DAY_MS
from tests.replay.helpers import get_reason_counts, run_replay, wait_until_rules_reported

RULES = """
transform:
  - id = id || '!'
  - price = price * 2
fields:
  id:    {type: string, unique_within: 1m, mask: hash}
  price: {type: integer, min: 0}
  note:  {type: string}
"""


def make_record(record_id, price=1, **attributes):
    return Record({"id": record_id, "price": price}, **attributes)


def get_audit_summary(environment, gate):
    _, report = run_audit(environment, gate)
    return report["clean"], report["released"], report["found"]


def test_records_are_changed_once_through_a_rebuild_a_deferral_and_a_replay(environment, monkeypatch):
    monkeypatch.setenv("STREAMDQ_MASK_KEY", MASK_KEY)
    gate = environment.create_gate(RULES)
    worker = environment.start_worker(gate, STREAMDQ_MASK_KEY=MASK_KEY)
    yesterday_ms = get_now_ms() - DAY_MS
    unchanged, changed, *_ = gate.process_records(
        [Record({"note": "n"}), make_record("a", headers=[("trace", b"1")]), make_record("old", timestamp=yesterday_ms)]
    )
    clean, _ = gate.wait_for_outputs(3)
    assert clean[0].content == unchanged.content
    assert clean[1].headers == [("trace", b"1"), ("streamdq.transform", changed.position.encode())]

    environment.redis.flushall()
    rejected = gate.process_records([make_record("a"), make_record("b", price=-3), make_record(5)])
    evict_old_claims(environment)
    rejected += gate.send([make_record("old", timestamp=yesterday_ms)])
    gate.send([make_record("late", timestamp=yesterday_ms), Record(unchanged.value, headers=clean[1].headers)])
    _, quarantined = gate.wait_for_outputs(9)
    assert [record.value for record in quarantined] == [record.value for record in rejected]
    duplicate_rules = ["id.unique_within"]
    assert [record.rules for record in quarantined] == [
        duplicate_rules,
        ["price.min"],
        ["id.type", "mask", "transform"],
        duplicate_rules,
    ]

    with pytest.raises(StreamdqError, match="'mask' cannot be waived"):
        run_replay(environment, gate, waive=("mask",), reason="test")
    result = run_replay(environment, gate, waive=("price.min", "id.type", "transform"), reason="test")
    assert (result.released, get_reason_counts(result)) == (1, {"duplicate": 2, "mask": 1})
    prices_by_id = {
        value["id"]: value["price"] for record in gate.read_clean() if "id" in (value := json.loads(record.value))
    }
    assert prices_by_id == {
        compute_hash(f"{text}!"): price for text, price in [("a", 2), ("old", 2), ("late", 2), ("b", -6)]
    }

    wait_until_rules_reported(environment, gate)
    worker.stop()
    monkeypatch.setenv("STREAMDQ_MASK_KEY", MASK_KEY.upper())
    with pytest.raises(StreamdqError, match="STREAMDQ_MASK_KEY differs from the key of"):
        run_replay(environment, gate)
    monkeypatch.delenv("STREAMDQ_MASK_KEY")
    with pytest.raises(StreamdqError, match="needs a secret key"):
        run_replay(environment, gate)
    gate.rules_path.write_text("fields: {id: {type: string}}")
    with pytest.raises(StreamdqError, match="these rules lack 'mask: hash' on id, which"):
        run_replay(environment, gate, allow_different_rules=True, reason="test")
    assert get_audit_summary(environment, gate) == (5, 1, {})
    environment.broker.produce_records(
        gate.clean, [clean[1], replace(clean[1], headers=[("streamdq.transform", f"{gate.source}:0:99".encode())])]
    )
    assert get_audit_summary(environment, gate) == (5, 1, {"doubled": 1, "unexplained": 1})


@pytest.mark.slow
def test_a_gate_refuses_a_missing_key_and_a_masked_key_in_a_compacted_topic(environment):
    gate = environment.create_gate("fields: {$key: {mask: hash}}", 1, {"cleanup.policy": "compact"})
    assert "mask key" in [finding["check"] for finding in get_warnings_and_problems(environment, gate)]
    workers = {
        "needs a secret key in STREAMDQ_MASK_KEY": environment.start_worker(gate),
        "$key cannot be masked": environment.start_worker(gate, STREAMDQ_MASK_KEY=MASK_KEY),
    }
    for message, worker in workers.items():
        assert worker.wait_for_exit() == 2
        assert message in worker.read_log()
