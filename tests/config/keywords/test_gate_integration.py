import json

import pytest

from tests.gate.test_outages import wait_until_outage_reported
from tests.gate.validation.client import create_validation_topics, get_failed_rules, get_verdict
from tests.harness.broker import Record
from tests.replay.helpers import get_result_counts, run_replay


def test_a_gate_waits_for_a_missing_redis_set_and_then_evaluates_against_it(environment):
    gate = environment.create_gate("fields: {id: {in_redis_set: allowed_ids}}")
    gate.send([Record(value=b'{"id": "%b"}' % name) for name in (b"a", b"a", b"b")])
    wait_until_outage_reported(environment.start_worker(gate), gate, "redis", "the set allowed_ids does not exist")
    assert gate.get_lag() == 3
    environment.redis.sadd("allowed_ids", "a")
    gate.wait_until_drained()
    assert (len(gate.read_clean()), len(gate.read_quarantine())) == (2, 1)


@pytest.mark.slow
def test_included_deny_lists_apply_in_the_gate_validation_and_replay(environment):
    library_directory = environment.directory / "lib"
    library_directory.mkdir()
    (library_directory / "networks.txt").write_text("192.0.2.0/24")
    (library_directory / "ids.txt").write_text("b")
    (library_directory / "shared.yaml").write_text("""
    fields:
      id: {not_one_of: [a], not_in_file: ids.txt, not_in_redis_set: denied_ids}
      ip: {in_cidr: [192.0.0.0/16], not_in_cidr: networks.txt}
    """)
    environment.redis.sadd("denied_ids", "c")
    gate = environment.create_gate("include: [lib/shared.yaml]", validation=create_validation_topics(environment))
    worker = environment.start_worker(gate).wait_until_ready()
    documents = [{"id": name} for name in "abc"] + [{"ip": ip} for ip in ("::1", "::ffff:192.0.2.1", "192.0.3.1")]
    gate.process_records([Record(value=json.dumps(document).encode()) for document in documents])
    assert [json.loads(record.value) for record in gate.read_clean()] == documents[-1:]

    rule_names = ["id.not_one_of", "id.not_in_file", "id.not_in_redis_set", "ip.in_cidr", "ip.not_in_cidr"]
    expected = [*([name] for name in rule_names), []]
    assert list(map(get_failed_rules, get_verdict(worker, gate, documents))) == expected

    fix_path = environment.directory / "fix.py"
    fix_path.write_text("def fix(record): return record | {'id': 'd'}")
    assert get_result_counts(run_replay(environment, gate, f"{fix_path}:fix")) == (5, 3, 2)


HANGING_CHECK_SOURCE = """
import re, time
def check(record):
    if record["id"] == "regex": re.match("(a+)+$", "a" * 100 + "b")
    if record["id"] == "sleep": time.sleep(1000)
    if record["id"] == "interrupt": raise KeyboardInterrupt
    return record["id"] != "fixable" or "fixed" in record
"""


def test_a_hanging_check_fails_only_its_record_in_the_gate_validation_and_replay(environment):
    (environment.directory / "hanging.py").write_text(HANGING_CHECK_SOURCE)
    rules = "checks: {c: {python: {function: 'hanging.py:check', timeout: 200ms}}}"
    gate = environment.create_gate(rules, validation=create_validation_topics(environment))
    worker = environment.start_worker(gate).wait_until_ready()
    documents = [{"id": name} for name in ("first", "regex", "sleep", "interrupt", "fixable", "last")]
    gate.process_records([Record(value=json.dumps(document).encode()) for document in documents])
    assert [json.loads(record.value)["id"] for record in gate.read_clean()] == ["first", "last"]
    assert len(gate.read_quarantine()) == 4

    assert list(map(get_failed_rules, get_verdict(worker, gate, documents))) == [[], ["c"], ["c"], ["c"], ["c"], []]

    fix_path = environment.directory / "fix.py"
    fix_path.write_text("def fix(record): return record | {'fixed': True}")
    result = run_replay(environment, gate, f"{fix_path}:fix")
    assert get_result_counts(result) == (4, 1, 3)
    assert worker.get_metric("streamdq_restarts_total") == 0
