"""The current code reads what release 0.1.0 stored.

One worker runs three gates: one restored from the whole fixture, one from its summaries alone, and one with plug-ins.
"""

import json
import time
from datetime import datetime
from types import SimpleNamespace

import pytest
import redis

from tests.golden.broker import Broker, KafkaRecord, generate_gate_name
from tests.golden.scenario import (
    GATE_PLACEHOLDER,
    MINUTE_MS,
    SHARED_TOPICS,
    SUMMARIES_TOPIC,
    create_order,
    decode_bytes,
    get_service_ids,
)
from tests.golden.support import (
    STORED_FIXTURE,
    Installation,
    assert_matches_golden,
    get_time_ms,
    serve_webhook,
    wait_until,
    write_yaml,
)
from tests.golden.workspace import copy_data, install_plugin, write_orders_topology, write_topology

pytestmark = pytest.mark.services
DATA_ROLES = ("source", "clean", "quarantine")


def load_fixture(gate):
    return json.loads(STORED_FIXTURE.read_text().replace(GATE_PLACEHOLDER, gate))


def replace_ids(data, replacements):
    for old, new in replacements.items():
        data = data and data.replace(old.encode(), new.encode())
    return data


def decode_record(record, replacements, timestamp_ms=0):
    key, value = (replace_ids(decode_bytes(record[part]), replacements) for part in ("key", "value"))
    return KafkaRecord(value, key, [(name, decode_bytes(data)) for name, data in record["headers"]], timestamp_ms)


def restore_gate(broker, redis_url, gate):
    """Loads the fixture under the name `gate`, with the ids of this broker and this Redis server."""
    stored = load_fixture(gate)
    data_topics = [f"{gate}.{role}" for role in DATA_ROLES]
    del stored["topics"][f"{gate}.responses"]  # the worker answers the stored request again
    for name, topic in stored["topics"].items():
        # Data records keep their timestamps, so retention must not delete them.
        broker.create_topic(name, topic["config"] | ({"retention.ms": "-1"} if name in data_topics else {}))
    with redis.Redis.from_url(redis_url) as client:
        replacements = {stored["ids"][name]: new for name, new in get_service_ids(broker, client, gate).items()}
        replacements[GATE_PLACEHOLDER] = gate
        for key, items in stored["redis_hashes"].items():
            fields = {decode_bytes(field): replace_ids(decode_bytes(value), replacements) for field, value in items}
            client.hset(replace_ids(key.encode(), replacements), mapping=fields)
        for key, members in stored["redis_sorted_sets"].items():
            # A score is the time of the last write. The captured one would let the claims expire.
            scores = {replace_ids(member.encode(), replacements): int(time.time()) for member in members}
            client.zadd(replace_ids(key.encode(), replacements), scores)
    for name, topic in stored["topics"].items():
        records = [
            decode_record(record, replacements, record["timestamp_ms"] if name in data_topics else 0)
            for record in topic["records"]
        ]
        broker.produce_records(name, records)
    for group, (topic, offset) in stored["offsets"].items():
        # The restored topics have no transaction markers, so their offsets are consecutive.
        broker.commit_offset(
            group, topic, sum(record["offset"] < offset for record in stored["topics"][topic]["records"])
        )


def restore_summaries(broker, directory, gate):
    """Gives `gate` an empty source and no checkpoint, so that only the stored summaries can open an incident."""
    stored, summaries_topic = load_fixture(gate), SUMMARIES_TOPIC.replace(GATE_PLACEHOLDER, gate)
    topic = stored["topics"][summaries_topic]
    broker.create_topic(f"{gate}.source")
    broker.create_topic(summaries_topic, topic["config"])
    records = [decode_record(record, {}) for record in topic["records"] if record["key"] != "trigger"]
    broker.produce_records(summaries_topic, records)
    write_topology(directory / "summaries.yaml", gate, rules="orders.yaml")


def prepare_plugin_gate(broker, directory, gate):
    broker.create_topic(f"{gate}.source")
    start_ms = get_time_ms() - 5 * MINUTE_MS
    values = [b"n=5|country=FR", b"n=7|country=FR"]
    records = [KafkaRecord(value, timestamp_ms=start_ms + 2 * index * MINUTE_MS) for index, value in enumerate(values)]
    broker.produce_records(f"{gate}.source", records)
    write_yaml(directory / "file-sink.yaml", {"type": "file", "path": "alerts.txt"})
    settings = {"format": {"type": "pairs", "separator": "|"}, "notify": ["file-sink.yaml"]}
    write_topology(directory / "plugins.yaml", gate, rules="plugin_rules.yaml", **settings)


def get_stored_values(stored, topic):
    return [json.loads(decode_bytes(record["value"])) for record in stored["topics"][topic]["records"]]


def get_violations(record):
    return json.loads(dict(record.headers)["streamdq.violations"])


def get_messages(violations):
    return {violation["rule"]: violation["message"] for violation in violations}


def run_restored_gates(directory, kafka, redis_url):
    broker = Broker(kafka)
    gate, summaries_gate, plugin_gate = (generate_gate_name() for _ in range(3))
    stored = load_fixture(gate)
    copy_data(directory)
    variables = {"STREAMDQ_KAFKA": kafka, "STREAMDQ_REDIS": redis_url, "PYTHONPATH": install_plugin(directory)}
    installation = Installation(directory, **variables)
    restore_gate(broker, redis_url, gate)
    restore_summaries(broker, directory, summaries_gate)
    prepare_plugin_gate(broker, directory, plugin_gate)
    (directory / "export.jsonl").write_text(stored["export"])
    alerts_path = directory / "alerts.txt"
    alerts_path.touch()
    results = SimpleNamespace(gate=gate, plugin_gate=plugin_gate, stored=stored)

    with serve_webhook() as (url, results.requests):
        write_orders_topology(directory, gate, url)
        # A command finds a gate by name only if it can read the gate's status record.
        commands = [f"{name} {gate} --json" for name in ("incidents", "actions", "runs")]
        commands += ["audit gate.yaml --json", "quarantine show gate.yaml --json"]
        outputs = installation.run_commands([*commands, "check orders.yaml export.jsonl --json"])
        results.commands = {command.split()[0]: output for command, output in outputs.items()}

        # These records continue the stored timeline, so the results do not depend on the fixture's age.
        [original] = [
            record for record in stored["topics"][f"{gate}.source"]["records"] if record["key"] == "expensive"
        ]
        outlier = create_order("outlier", stored["captured_at_ms"], latency=1000, quantity=5000)
        duplicate = decode_record(original, {}, stored["captured_at_ms"])
        broker.produce_records(f"{gate}.source", [duplicate, outlier])

        with installation.start_worker("gate.yaml", "summaries.yaml", "plugins.yaml") as worker:

            def has_fired(monitor):
                return any(body.get("monitor") == monitor for path, body in results.requests if path == "/secondary")

            def has_new_run():
                return worker.get_metric("streamdq_scheduled_runs_total", gate=gate, check="yearly")

            def has_summary_incident():
                return worker.get_metric("streamdq_monitor_firing", gate=summaries_gate, monitor="top_price")

            wait_until(lambda: has_fired("volume") and has_fired("growth"), "volume and growth fire")
            wait_until(lambda: has_new_anomaly(results.requests, stored), "the outlier is an anomaly")
            wait_until(has_new_run, "the stored trigger has run")
            wait_until(has_summary_incident, "the stored summaries open an incident")
            wait_until(lambda: broker.read_topic(f"{gate}.responses"), "the stored request is answered")
            wait_until(alerts_path.read_text, "the plug-in sink receives an alert")
            results.rebuild_count = worker.get_metric("streamdq_claim_rebuilds_total", gate=gate)
            results.finished_seconds = worker.get_metric("streamdq_scheduled_finished_seconds", check="manual")
            worker.stop()

    names = [f"{name}.{role}" for name in (gate, plugin_gate) for role in ("clean", "quarantine")]
    results.topics = broker.read_topics(*names, f"{gate}.responses", *SHARED_TOPICS)
    results.incidents = get_incidents(results.topics, gate)
    results.summaries_incidents = get_incidents(results.topics, summaries_gate)
    results.plugin_alerts = alerts_path.read_text().splitlines()
    return results


def has_new_anomaly(requests, stored):
    stored_ids = {alert["id"] for alert in stored["alerts"]}
    return any(body.get("monitor") == "latency" and body["id"] not in stored_ids for _, body in requests)


def get_incidents(topics, gate):
    """Returns the latest state of each incident of `gate`."""
    records = [record for record in topics["streamdq.incidents"] if record.key.startswith(f"{gate}/".encode())]
    return list({record.key: json.loads(record.value) for record in records}.values())


def select_monitor(incidents, monitor):
    return [incident for incident in incidents if incident["monitor"] == monitor]


@pytest.fixture(scope="module")
def results_cache():
    return {}


@pytest.fixture
def results(results_cache, request, tmp_path, kafka):
    """Cached here because `redis_server` has function scope."""
    if not results_cache:
        redis_url = request.getfixturevalue("redis_server").url
        results_cache["results"] = None
        results_cache["results"] = run_restored_gates(tmp_path, kafka, redis_url)
    assert results_cache["results"], "The restored gates failed in an earlier test"
    return results_cache["results"]


def get_output(results, command, exit_code=0):
    result = results.commands[command]
    assert result.returncode == exit_code, result.stdout + result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize(
    ("command", "topic"),
    [("incidents", "streamdq.incidents"), ("actions", "streamdq.control"), ("runs", "streamdq.runs")],
)
def test_commands_list_every_stored_field(results, command, topic):
    stored_values, listed = get_stored_values(results.stored, topic), get_output(results, command)[command]
    assert len(listed) == len(stored_values) > 0
    for value in stored_values:
        assert any(value.items() <= item.items() for item in listed), value


def test_triage_lists_the_records_that_the_ledger_leaves_open(results):
    stored_records = results.stored["topics"][f"{results.gate}.quarantine"]["records"]
    open_headers = [
        dict(record["headers"]) for record in stored_records if record["key"] not in ("released", "discarded")
    ]
    listed = get_output(results, "quarantine")["records"]
    assert len(listed) == 3
    assert {record["origin"]: get_messages(record["violations"]) for record in listed} == {
        headers["streamdq.origin"]: get_messages(json.loads(headers["streamdq.violations"])) for headers in open_headers
    }


def test_audit_accepts_the_ledger_and_the_replay_header(results):
    report = get_output(results, "audit")
    expected = {"source": 46, "clean": 41, "quarantined": 5, "released": 1, "discarded": 1, "open": 3, "findings": []}
    assert {key: report[key] for key in expected} == expected


def test_check_reads_an_export(results):
    report = get_output(results, "check", exit_code=1)
    assert report["records"] == 3
    failures = {rule: counts["failed"] for rule, counts in report["rules"].items() if counts["failed"]}
    assert failures == {"decode": 1, "currency.one_of": 1}


def test_stored_claims_reject_a_duplicate_without_a_rebuild(results):
    duplicate = results.topics[f"{results.gate}.quarantine"][-1]
    messages = get_messages(get_violations(duplicate))
    assert duplicate.key == b"expensive"
    # After a rebuild, the owner would be a position in the clean topic.
    assert f"{results.gate}.source:0:40" in messages["id.unique_within"]
    assert f"{results.gate}.source:0:40" in messages["every_type"]
    assert not results.rebuild_count


def test_the_gate_resumes_from_its_committed_offset(results):
    stored_keys = [record["key"].encode() for record in results.stored["topics"][f"{results.gate}.clean"]["records"]]
    assert [record.key for record in results.topics[f"{results.gate}.clean"]] == [*stored_keys, b"outlier"]


@pytest.mark.parametrize("monitor", ["top_price", "manual.rejects"])
def test_an_open_incident_stays_open_and_is_not_sent_again(results, monitor):
    [stored] = select_monitor(get_stored_values(results.stored, "streamdq.incidents"), monitor)
    assert stored["closed_at"] is None
    assert select_monitor(results.incidents, monitor) == [stored]
    assert [body for path, body in results.requests if path == "/primary" and body["monitor"] == monitor] == []


def test_unsent_alerts_are_delivered(results):
    delivered = [body for path, body in results.requests if path == "/secondary"]
    assert delivered[: len(results.stored["alerts"])] == results.stored["alerts"]


def test_windows_history_and_baseline_give_the_same_bounds(results):
    """An empty baseline opens no incident, and one whose arrays are reordered has another threshold."""
    actual = {}
    for monitor in ("latency", "volume", "growth"):
        incident = max(select_monitor(results.incidents, monitor), key=lambda incident: incident["opened_at"])
        actual[monitor] = {key: round(incident[key], 4) for key in ("threshold", "worst", "records")}
    assert_matches_golden("restored_monitors", actual, update_target="stored")


def test_stored_summaries_open_the_same_incidents(results):
    stored = get_stored_values(results.stored, "streamdq.incidents")
    for monitor in ("top_price", "latency"):
        [expected], [actual] = select_monitor(stored, monitor), select_monitor(results.summaries_incidents, monitor)
        assert actual | {"gate": results.gate} == expected


def test_the_scheduler_keeps_its_latest_run_and_takes_a_stored_trigger(results):
    [stored_run] = get_stored_values(results.stored, "streamdq.runs")
    assert results.finished_seconds == pytest.approx(
        datetime.fromisoformat(stored_run["finished_at"]).timestamp(), abs=0.001
    )
    key = f"{results.gate}/yearly".encode()
    runs = [json.loads(record.value) for record in results.topics["streamdq.runs"] if record.key == key]
    assert [(run["result"], run["records"]) for run in runs if run["by"] == "ada"] == [("passed", 2)]


def test_a_stored_validation_request_gets_the_stored_response(results):
    [stored] = results.stored["topics"][f"{results.gate}.responses"]["records"]
    [response], expected = results.topics[f"{results.gate}.responses"], decode_record(stored, {})
    assert (response.key, response.headers) == (expected.key, expected.headers)
    assert json.loads(response.value) == json.loads(expected.value) | {"unchecked": []}  # a key added since


def test_format_rule_and_sink_plugins_work_in_a_gate(results, kafka):
    gate = results.plugin_gate
    [clean], [quarantined] = results.topics[f"{gate}.clean"], results.topics[f"{gate}.quarantine"]
    assert clean.value == b"n=5|country=FR"
    assert [violation["rule"] for violation in get_violations(quarantined)] == ["n.multiple_of", "not_seven"]
    assert results.plugin_alerts == [f"{gate} largest firing {kafka}"]
