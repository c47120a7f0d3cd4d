"""`max_count` limits a key's clean records across workers, a loss of Redis, late records and replays."""

import json
from collections import Counter

from tests.gate.test_deferred import evict_old_claims
from tests.harness import Record, get_now_ms
from tests.infra.claims.support import DAY_MS
from tests.replay.helpers import get_reason_counts, replay_after_dry_run

RULES = """
fields:
  ip:    {type: string, sensitive: true}
  price: {min: 0}
checks:
  not_a_bot: {fields: [ip], max_count: 3, within: 1m}
"""


def make_records(ip, count, timestamp_ms, price=1):
    return [Record({"ip": ip, "price": price}, timestamp=timestamp_ms, partition=index % 2) for index in range(count)]


def count_clean_records(gate):
    return Counter(json.loads(record.value)["ip"] for record in gate.read_clean())


def test_a_count_includes_every_clean_record_once(environment):
    gate = environment.create_gate(RULES, 2)
    environment.start_worker(gate)
    now_ms, yesterday_ms = get_now_ms(), get_now_ms() - DAY_MS
    for ip, count, timestamp_ms in [("bot", 10, now_ms), ("flushed", 2, now_ms), ("replayed", 1, yesterday_ms)]:
        gate.send(make_records(ip, count, timestamp_ms))
    gate.send(make_records("replayed", 4, yesterday_ms, price=-1))
    gate.send(make_records("late", 2, yesterday_ms))
    _, quarantined = gate.wait_for_outputs(19)
    messages = {record.violations.get("not_a_bot") for record in quarantined} - {None}
    assert messages == {"ip is (hidden), over the limit of 3 within 1m"}

    environment.redis.flushall()
    gate.process_records(make_records("flushed", 5, now_ms))
    evict_old_claims(environment)
    gate.send(make_records("late", 5, yesterday_ms + 1))
    gate.wait_for_outputs(29)
    assert count_clean_records(gate) == {"bot": 3, "flushed": 3, "late": 3, "replayed": 1}

    result = replay_after_dry_run(environment, gate, "price = 1")
    assert (result.released, get_reason_counts(result)) == (2, {"over_max_count": 17})
    assert count_clean_records(gate) == {"bot": 3, "flushed": 3, "late": 3, "replayed": 3}
