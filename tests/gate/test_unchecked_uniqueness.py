"""A uniqueness rule that cannot look up the period of a record reports that it did not check the record."""

from tests.gate.validation.client import build_request_record, create_validation_topics, validate_over_kafka
from tests.harness import Record, get_now_ms, wait_until
from tests.infra.claims.support import DAY_MS, shift_last_use_back

RULES = "fields: {id: {unique_within: 1m}, session: {unique_within: 1m, on_fail: warn}}"
RULE_NAMES = ["id.unique_within", "session.unique_within"]


def test_a_record_older_than_the_claims_is_checked_only_against_the_clean_topic(environment):
    topics = create_validation_topics(environment)
    gate = environment.create_gate(RULES, validation=topics)
    observer = environment.create_gate(RULES, clean=None, quarantine=None)
    worker = environment.start_worker(gate, observer)
    old_record = Record({"id": 1, "session": 1}, timestamp=get_now_ms() - DAY_MS)
    for running_gate in (gate, observer):
        running_gate.process_records([old_record, Record({"id": 2, "session": 2})])
    shift_last_use_back(environment.redis, DAY_MS)
    state_keys = environment.redis.keys("*:state")
    wait_until(lambda: all(environment.redis.hget(key, "horizon:60000") for key in state_keys), "claims are evicted")

    requests = [build_request_record(gate, record) for record in (old_record, Record({"id": 3, "session": 3}))]
    responses = validate_over_kafka(environment, topics, requests)
    assert [(response["valid"], response["unchecked"]) for response in responses] == [(True, RULE_NAMES), (True, [])]

    def get_checked_counts(running_gate):
        rule_names = ["decode", *RULE_NAMES]
        return [worker.get_metric("streamdq_rule_checks_total", running_gate, rule=name) for name in rule_names]

    for running_gate, expected_counts in ((observer, [3, 2, 2]), (gate, [3, 3, 2])):
        running_gate.send([Record({"id": 4, "session": 1}, timestamp=old_record.timestamp)])
        wait_until(lambda: worker.get_metric("streamdq_gate_latency_seconds_count", running_gate) == 3, "3 are counted")  # noqa: B023
        assert get_checked_counts(running_gate) == expected_counts
