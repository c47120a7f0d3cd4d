"""Live clicks refer to the clean topic of a gate that stops for longer than `wait`."""

import json
import random
import signal
import time

import pytest

from tests.gate.test_exists_in import assert_audit_counts, get_click_ids
from tests.harness import Record, get_now_ms, wait_until

PARTITION_COUNT, STEP_COUNT, STEP_RECORDS = 3, 200, 30


@pytest.mark.slow
def test_only_orphans_are_quarantined_through_an_upstream_outage_and_a_flush(environment):
    impressions = environment.create_gate("fields: {id: {type: integer}}", PARTITION_COUNT)
    exists_in = {"topic": impressions.clean, "field": "id", "within": "1h", "wait": "3s"}
    rules = {"fields": {"click": {"type": "integer", "unique_within": "1h", "exists_in": exists_in}}}
    clicks = environment.create_gate(json.dumps(rules), PARTITION_COUNT)
    upstream_worker = environment.start_worker(impressions).wait_until_ready()
    workers = [environment.start_worker(clicks) for _ in range(2)]
    for worker in workers:
        worker.wait_until_ready()
    generator, orphan_ids, delayed_records = random.Random(1), [], []

    def make_records(field, ids, timestamp_ms):
        return [Record({field: value}, timestamp=timestamp_ms, partition=value % PARTITION_COUNT) for value in ids]

    for step in range(STEP_COUNT):
        ids, now_ms = range(step * STEP_RECORDS, (step + 1) * STEP_RECORDS), get_now_ms()
        orphan_id, *late_ids = generator.sample(ids, 6)
        orphan_ids.append(orphan_id)
        impressions.send(delayed_records + make_records("id", set(ids) - {orphan_id, *late_ids}, now_ms))
        delayed_records = make_records("id", late_ids, now_ms + 1000)
        clicks.send(make_records("click", ids, now_ms))
        if step == 80:
            upstream_worker.send_signal(signal.SIGKILL)
        elif step == 140:
            environment.redis.flushall()
        elif step == 160:
            environment.start_worker(impressions)
        time.sleep(0.1)
    impressions.send(delayed_records)

    def are_all_routed():
        impressions.send(make_records("id", range(-PARTITION_COUNT, 0), get_now_ms()))
        return len(clicks.read_clean()) + len(clicks.read_quarantine()) >= STEP_COUNT * STEP_RECORDS

    wait_until(are_all_routed, "every click is routed")
    assert sorted(get_click_ids(clicks.read_quarantine())) == orphan_ids
    assert_audit_counts(environment, clicks, clean=STEP_COUNT * STEP_RECORDS - STEP_COUNT, quarantined=STEP_COUNT)
