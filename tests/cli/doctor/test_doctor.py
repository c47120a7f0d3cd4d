import json
import shlex

import pytest
from confluent_kafka.admin import AdminClient

from streamdq.cli.doctor.redis import BYTES_PER_ID
from tests.cli.doctor.cli_runner import get_findings, get_warnings_and_problems, invoke_cli
from tests.harness import Record, get_now_ms
from tests.services.registry import run_registry

HOUR_MS = 3_600_000
UNIQUENESS_RULES = "fields: {id: {unique_within: 1h}}"
MAX_DELAY_RULES = "fields: {at: {type: timestamp, unit: ms, max_delay: 10m}}"


def get_levels_and_checks(findings):
    return sorted((finding["level"], finding["check"]) for finding in findings)


def apply_remediation(environment, finding):
    """Apply the change that the Kafka command in `finding["mend"]` would make."""
    arguments = shlex.split(finding["mend"])
    topic = arguments[arguments.index("--topic") + 1]
    if arguments[-2] == "--partitions":
        environment.broker.set_partition_count(topic, int(arguments[-1]))
    else:
        environment.broker.set_topic_config(topic, *arguments[-1].split("="))


def test_a_healthy_gate_has_no_warnings_and_doctor_changes_nothing(environment):
    gate = environment.create_gate(UNIQUENESS_RULES, partition_count=2)
    gate.send([Record({"id": index}) for index in range(20)])
    result = invoke_cli(environment, "doctor", gate.topology_path)
    assert result.exception is None
    assert result.stdout.endswith("Found no problems and no warnings.\n")
    admin = AdminClient({"bootstrap.servers": environment.broker.address})
    assert [name for name in admin.list_topics().topics if gate.name in name] == [gate.source]
    assert not [group for group in admin.list_consumer_groups().result().valid if gate.name in group.group_id]
    assert environment.redis.keys() == []


def test_applying_the_remediations_resolves_every_topic_finding(environment):
    gate = environment.create_gate(UNIQUENESS_RULES, partition_count=2, source_settings={"retention.ms": HOUR_MS})
    clean_config = {"message.timestamp.type": "LogAppendTime", "retention.ms": HOUR_MS, "max.message.bytes": 50_000}
    environment.broker.create_topic(gate.clean, 1, clean_config)
    environment.broker.create_topic(gate.quarantine, 1, {"cleanup.policy": "compact"})
    findings = get_warnings_and_problems(environment, gate)
    problems = [("problem", "topics")] * 3
    warnings = [("warning", check) for check in ("partitions", "retention", "sizes", "sizes")]
    assert get_levels_and_checks(findings) == problems + warnings
    for finding in findings:
        apply_remediation(environment, finding)
    assert get_warnings_and_problems(environment, gate) == []


def test_size_retention_and_undeliverable_records_are_checked_against_recent_traffic(environment):
    gate = environment.create_gate("fields: {id: {required: true}}", source_settings={"retention.bytes": 1000})
    environment.broker.create_topic(gate.clean, 1, {"cleanup.policy": "compact"})
    gate.send([Record({"id": index}) for index in range(50)])
    messages = " ".join(finding["message"] for finding in get_warnings_and_problems(environment, gate))
    assert "50 of 50 recent records would be quarantined: it has no key" in messages
    assert f"{gate.source} is capped at 1.0 kB" in messages


def test_using_event_time_as_the_kafka_timestamp_is_a_warning(environment):
    event_time_gate, send_time_gate = environment.create_gate(MAX_DELAY_RULES), environment.create_gate(MAX_DELAY_RULES)
    event_times_ms = range(get_now_ms() - 5000, get_now_ms() - 4950)
    event_time_gate.send([Record({"at": event_time_ms}, timestamp=event_time_ms) for event_time_ms in event_times_ms])
    send_time_gate.send([Record({"at": event_time_ms}) for event_time_ms in event_times_ms])
    [finding] = get_warnings_and_problems(environment, event_time_gate, send_time_gate)
    assert (finding["level"], finding["check"], finding["gate"]) == ("warning", "timestamps", event_time_gate.name)


def test_memory_is_estimated_from_the_last_hour_and_compared_with_maxmemory(environment):
    gate = environment.create_gate(UNIQUENESS_RULES)
    gate.send([Record({"id": 0}, timestamp=get_now_ms() - 2 * HOUR_MS)] * 500 + [Record({"id": 1})] * 36_000)
    environment.redis.config_set("maxmemory", 5_000_000)
    findings = get_findings(environment, gate)
    estimate, capacity_finding = (finding for finding in findings if finding["check"] == "memory")
    assert estimate["figures"] == {"ids": 78_000, "bytes": 78_000 * BYTES_PER_ID}  # 10 ids/s for 130 minutes
    assert capacity_finding["level"] == "warning"


@pytest.mark.parametrize(("max_memory_bytes", "level"), [(0, "warning"), (10**9, "problem")])
def test_an_eviction_policy_is_a_problem_only_if_maxmemory_is_set(environment, max_memory_bytes, level):
    environment.redis.config_set("maxmemory-policy", "allkeys-lru", "maxmemory", max_memory_bytes)
    findings = get_warnings_and_problems(environment, environment.create_gate(UNIQUENESS_RULES))
    assert get_levels_and_checks(findings) == [(level, "eviction")]


def test_a_missing_redis_set_and_an_unknown_source_topic_are_problems(environment):
    existing_gate = environment.create_gate(UNIQUENESS_RULES)
    rules = "fields: {id: {in_redis_set: allowed_ids}}"
    gate = environment.create_gate(rules, partition_count=0, source=f"{existing_gate.source}n")
    missing_set, missing_source = get_warnings_and_problems(environment, gate)
    assert "the set allowed_ids does not exist" in missing_set["message"]
    assert f"did you mean '{existing_gate.source}'" in missing_source["message"]


def test_a_source_that_another_gate_will_create_is_no_problem(environment):
    upstream_gate = environment.create_gate(UNIQUENESS_RULES)
    downstream_gate = environment.create_gate(UNIQUENESS_RULES, partition_count=0, source=upstream_gate.clean)
    assert get_warnings_and_problems(environment, upstream_gate, downstream_gate) == []


def test_a_service_that_fails_does_not_hide_other_findings(environment):
    gate = environment.create_gate(UNIQUENESS_RULES, source_settings={"retention.ms": 2 * HOUR_MS}, format="avro")
    environment.redis_server.stop()
    with run_registry() as registry:
        registry.status = 401
        findings = get_warnings_and_problems(environment, gate, STREAMDQ_REGISTRY=registry.url)
    assert get_levels_and_checks(findings) == [("problem", "redis"), ("problem", "registry"), ("warning", "retention")]


def test_records_in_another_format_are_a_warning(environment):
    gate = environment.create_gate(MAX_DELAY_RULES, clean=None, quarantine=None)
    gate.send([Record(b"\0\0\0\0\1avro")] * 20)
    report = json.loads(invoke_cli(environment, "doctor", "--json", gate.topology_path).stdout)
    assert (report["problems"], report["warnings"]) == (0, 1)
    assert any("20 of 20 recent records cannot be decoded" in finding["message"] for finding in report["findings"])


@pytest.mark.parametrize("retention_ms", [90 * 24 * HOUR_MS, -1])
def test_a_quarantine_that_expires_before_its_source_is_a_warning(environment, retention_ms):
    gate = environment.create_gate(MAX_DELAY_RULES, source_settings={"retention.ms": retention_ms})
    environment.broker.create_topic(gate.quarantine, 1, {"retention.ms": 30 * 24 * HOUR_MS, "max.message.bytes": 2**21})
    [finding] = get_warnings_and_problems(environment, gate)
    assert finding["mend"].endswith(f"retention.ms={retention_ms}")
