"""`exists_in` in running gates, with validation, replay, audit and doctor."""

import json
from dataclasses import replace
from types import SimpleNamespace
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from streamdq.config.topology import load_topology
from streamdq.core.batch import Batch
from streamdq.core.units import HOUR_MS
from streamdq.infra.connections import Connections
from streamdq.infra.kafka.cluster import Cluster
from streamdq.infra.kafka.writer import send_batch
from streamdq.infra.topics.deferred import DeferredTopic
from streamdq.quarantine.audit.reconcile import audit_gate
from tests.cli.doctor.cli_runner import get_warnings_and_problems, invoke_cli
from tests.harness import Record, get_now_ms, wait_until
from tests.harness.polling import TIMEOUT_SECONDS
from tests.infra.claims.support import DAY_MS, shift_last_use_back
from tests.replay.helpers import get_reason_counts, run_replay

START_MS = get_now_ms() - 120_000
EXISTS_IN = "{topic: TOPIC, field: id, within: 1m, wait: 5s}"
RULES = f"""
fields:
  click: {{type: integer, unique_within: 1h}}
variants:
  by: $key
  cases:
    view: {{}}
    click: {{fields: {{ref: {{type: string, sensitive: true, exists_in: {EXISTS_IN}}}}}}}
monitors:
  orphans: {{measure: fail_rate, rule: click/ref.exists_in, window: 5m, max: 1%}}
"""
RULE = "click/ref.exists_in"


def create_pipeline(environment, rules=RULES, *, has_topic=True, **settings):
    topic = environment.broker.generate_unique_name()
    if has_topic:
        environment.broker.create_topic(topic)
    gate = environment.create_gate(rules.replace("TOPIC", topic), **settings)

    def send_impressions(*ids, timestamp_ms=START_MS):
        environment.broker.produce_records(topic, [Record({"id": value}, timestamp=timestamp_ms) for value in ids])

    return SimpleNamespace(gate=gate, topic=topic, send_impressions=send_impressions)


def make_click(click_id, reference, timestamp_ms=START_MS, key=b"click"):
    return Record({"click": click_id, "ref": reference}, key=key, timestamp=timestamp_ms)


def get_click_ids(records):
    return [json.loads(record.value)["click"] for record in records]


def wait_for_clean_ids(gate, expected_ids):
    wait_until(lambda: get_click_ids(gate.read_clean()) == expected_ids, f"the clean topic has {expected_ids}")


def assert_audit_counts(environment, gate, **expected_counts):
    cluster = Cluster(Connections(kafka=environment.broker.address))
    report = audit_gate(cluster, load_topology(gate.topology_path))
    assert report.findings == []
    assert {name: getattr(report, name) for name in expected_counts} == expected_counts


def validate_record(worker, gate, record):
    url, headers = f"{worker.url}/v1/gates/{gate.name}/validate?key=click", {"Content-Type": "application/json"}
    with build_opener(ProxyHandler({})).open(Request(url, record.value, headers), timeout=TIMEOUT_SECONDS) as response:
        return json.load(response)


def test_a_record_waits_for_its_reference_without_blocking_others(environment):
    pipeline = create_pipeline(environment)
    gate, worker = pipeline.gate, environment.start_worker(pipeline.gate)
    pipeline.send_impressions("secret-a")
    clicks = [make_click(1, "orphan"), make_click(2, "early"), make_click(3, "secret-a"), make_click(1, "secret-a")]
    sent = gate.process_records([*clicks, make_click(4, "unused", key=b"view")])
    assert get_click_ids(gate.read_clean()) == [3, 1, 4]  # the waiting record has not claimed its id
    assert not any(b"secret" in environment.redis.dump(key) + key for key in environment.redis.scan_iter())
    verdict = validate_record(worker, gate, make_click(9, "unknown"))
    assert (verdict["valid"], verdict["unchecked"]) == (True, [RULE])

    environment.redis.flushall()
    pipeline.send_impressions("early", timestamp_ms=START_MS + 5000)
    wait_for_clean_ids(gate, [3, 1, 4, 2])
    assert (gate.read_clean()[-1].content, gate.read_quarantine()) == (sent[1].content, [])

    pipeline.send_impressions("orphan", timestamp_ms=START_MS + 5001)
    _, [quarantined] = gate.wait_for_outputs(5)
    assert (
        quarantined.violations[RULE]
        == f"ref is (hidden), not in {pipeline.topic} in the 1m before it or the 5s after it"
    )
    gate.process_records([make_click(5, "replayed"), make_click(6, "never")])
    gate.wait_for_outputs(7)
    wait_until(lambda: worker.get_metric("streamdq_rule_failures_total", rule=RULE) == 3, "the failures are counted")
    assert worker.get_metric("streamdq_rule_checks_total", rule=RULE) == 6
    assert worker.get_metric("streamdq_records_total") == 7

    pipeline.send_impressions("replayed")
    for is_dry_run in (True, False):
        result = run_replay(environment, gate, dry_run=is_dry_run)
        assert (result.released, result.still_failing, get_reason_counts(result)) == (1, 2, {RULE: 2})
    assert_audit_counts(environment, gate, source=7, clean=4, quarantined=3, released=1, deferred=0)


@pytest.mark.slow
def test_a_waiting_record_is_quarantined_before_kafka_deletes_it(environment):
    pipeline = create_pipeline(environment, RULES.replace(", unique_within: 1h", ""))
    cluster, old_ms = Cluster(Connections(kafka=environment.broker.address)), get_now_ms() - 26 * HOUR_MS
    gate, deferred_topic = pipeline.gate, DeferredTopic(cluster, pipeline.gate.name)
    environment.broker.create_topic(gate.quarantine, 1, {"retention.ms": str(2 * DAY_MS)})
    deferred_topic.ensure_exists(2 * DAY_MS)
    values = [make_click(click_id, reference).value for click_id, reference in enumerate("abc")]
    source_batch = Batch(values, gate.source, [0, 1, 2], [0] * 3, [old_ms] * 3, [b"click"] * 3, [None] * 3)
    deferred_batch = deferred_topic.build_batch(source_batch, {row: [] for row in range(3)}, "rules")
    deferral_times_ms = [get_now_ms() - hours * HOUR_MS for hours in (25, 25, 23)]
    send_batch(cluster, replace(deferred_batch, timestamps=deferral_times_ms))
    pipeline.send_impressions("a", timestamp_ms=old_ms)
    environment.start_worker(gate)
    _, [quarantined] = gate.wait_for_outputs(2)
    assert quarantined.violations[RULE] == (
        f"ref is (hidden), not checked, since {pipeline.topic} did not reach its time "
        "within half the quarantine topic's retention"
    )
    pipeline.send_impressions("c", timestamp_ms=old_ms)
    wait_for_clean_ids(gate, [0, 2])


@pytest.mark.slow
def test_monitors_overrides_and_waivers_apply_to_waiting_records(environment):
    pipeline = create_pipeline(environment, RULES.replace("window: 5m", "window: 10s"))
    gate, worker = pipeline.gate, environment.start_worker(pipeline.gate)
    later_ms = START_MS + 60_000
    gate.process_records([make_click(1, "orphan"), make_click(2, "b", later_ms), make_click(3, "c", later_ms)])
    pipeline.send_impressions("c", timestamp_ms=later_ms)
    wait_for_clean_ids(gate, [3])
    assert_audit_counts(environment, gate, clean=1, quarantined=1, deferred=1, deferred_total=3)
    assert worker.get_metric("streamdq_deferred_records_total") == 3
    wait_until(lambda: worker.get_metric("streamdq_monitor_worst", monitor="orphans"), "the monitor has the orphan")
    assert run_replay(environment, gate, waive=(RULE,), reason="test").released == 1
    result = invoke_cli(environment, "override", gate.topology_path, RULE, "--for", "1h", "--reason", "test")
    assert not result.exception
    wait_for_clean_ids(gate, [3, 1, 2])


@pytest.mark.slow
def test_a_reference_is_found_behind_a_full_queue_of_waiting_records(environment):
    pipeline = create_pipeline(environment)
    gate, _ = pipeline.gate, environment.start_worker(pipeline.gate)
    gate.process_records([make_click(index, f"i{index}") for index in range(25_000)])
    deferred_topic = DeferredTopic(None, gate.name)
    wait_until(lambda: environment.broker.get_member_count(deferred_topic.group), "the resolver has started")
    assert environment.broker.get_end_offsets(deferred_topic.name)[0] < 25_100  # nothing is requeued yet
    pipeline.send_impressions("i24999")
    wait_for_clean_ids(gate, [24_999])
    pipeline.send_impressions(*(f"i{index}" for index in range(100, 25_000)), timestamp_ms=START_MS + 1)
    pipeline.send_impressions("later", timestamp_ms=START_MS + 6000)
    gate.wait_for_outputs(25_000)
    assert_audit_counts(environment, gate, clean=24_900, quarantined=100, deferred_total=25_000)


@pytest.mark.slow
def test_gates_that_cannot_defer(environment):
    rules = f"fields: {{ref: {{exists_in: {EXISTS_IN}}}}}"
    warning = create_pipeline(environment, rules.replace("exists_in", "on_fail: warn, exists_in"))
    observer = create_pipeline(environment, rules, clean=None, quarantine=None)
    compacted = create_pipeline(environment, rules, source_settings={"cleanup.policy": "compact"})
    missing = create_pipeline(environment, rules, has_topic=False)
    pipelines = [warning, observer, compacted, missing]
    [finding] = get_warnings_and_problems(environment, missing.gate)
    assert finding["message"] == f"The referenced topic {missing.topic} does not exist."
    worker = environment.start_worker(*(pipeline.gate for pipeline in pipelines))
    for pipeline in pipelines:
        if pipeline is not missing:
            pipeline.send_impressions("a")
        pipeline.gate.send([make_click(1, "b"), make_click(2, "a"), make_click(3, "b", START_MS + 90_000)])

    for gate in (warning.gate, observer.gate):
        gate.wait_until_drained()
        wait_until(lambda gate=gate: worker.get_metric("streamdq_records_total", gate) == 3, "the batch is counted")
        assert worker.get_metric("streamdq_rule_failures_total", gate, rule="ref.exists_in") == 1
        assert worker.get_metric("streamdq_rule_checks_total", gate, rule="ref.exists_in") == 2
    assert get_click_ids(warning.gate.read_clean()) == [1, 2, 3]
    wait_until(lambda: f"the topic {missing.topic} does not exist" in worker.get("/readyz")[1], "the gate waits")
    environment.broker.create_topic(missing.topic)
    for pipeline in (compacted, missing):
        assert pipeline.gate.read_quarantine() == []
        pipeline.send_impressions("a", "b")
        pipeline.send_impressions("later", timestamp_ms=START_MS + 100_000)
        clean, quarantined = pipeline.gate.wait_for_outputs(3)
        assert (sorted(get_click_ids(clean)), get_click_ids(quarantined)) == ([1, 2], [3])
    assert get_click_ids(compacted.gate.read_clean()) == [1, 2]


def test_doctor_reports_a_wrong_field_and_a_short_retention(environment):
    pipeline = create_pipeline(environment, RULES.replace("field: id", "field: uid"))
    environment.broker.set_topic_config(pipeline.topic, "retention.ms", 600_000)
    pipeline.send_impressions("a")
    findings = get_warnings_and_problems(environment, pipeline.gate)
    assert [finding["message"].replace(pipeline.topic, "T") for finding in findings] == [
        "No recent record of T has uid as type string, so every reference would fail.",
        "The retention.ms of T is under 11m5s, so references to deleted records fail.",
    ]


@pytest.mark.slow
def test_a_record_that_is_late_for_both_indexes_is_requeued_during_its_scans(environment, tmp_path):
    (script := tmp_path / "run.py").write_text(
        "import streamdq.cli, streamdq.infra.references.scan as scan\n"
        "scan._MIN_SLICE_SECONDS, scan._MIN_SLICE_FETCHES = 0, 2\n"
        "streamdq.cli.main()"
    )
    pipeline, old_ms = create_pipeline(environment), START_MS - DAY_MS
    gate = pipeline.gate
    environment.start_worker(gate, program=(script, "run"))
    pipeline.send_impressions("a", "b", timestamp_ms=old_ms)
    pipeline.send_impressions("now")
    gate.process_records([make_click(1, "a", old_ms)])
    shift_last_use_back(environment.redis, DAY_MS)

    def count_horizons():
        return sum(
            b"horizon:" in b"".join(environment.redis.hkeys(key)) for key in environment.redis.scan_iter("*:state")
        )

    wait_until(lambda: count_horizons() == 2, "both indexes have evicted entries")
    gate.send([make_click(1, "b", old_ms), make_click(2, "b", old_ms), make_click(3, "c", old_ms)])
    clean, quarantined = gate.wait_for_outputs(4)
    assert get_click_ids(clean) == [1, 2]
    assert sorted(record.rules for record in quarantined) == [["click.unique_within"], [RULE]]
    assert_audit_counts(environment, gate, clean=2, quarantined=2)
