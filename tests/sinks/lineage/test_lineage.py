"""The OpenLineage events that gates, checks and replays emit."""

import json
import uuid

import pytest

from streamdq.authoring.lint import lint_file
from streamdq.core.errors import StreamdqError
from tests.harness import Record, wait_until
from tests.monitoring.scheduled.support import RULES, run_cli, wait_until_status_published, write_json_lines
from tests.replay.helpers import wait_until_rules_reported
from tests.services.server import HOST, find_free_ports
from tests.services.webhook import run_webhook

PARENT_RUN_ID, ROOT_RUN_ID = str(uuid.uuid4()), str(uuid.uuid4())
ORCHESTRATOR_VARIABLES = {
    "OPENLINEAGE_PARENT_ID": f"https://airflow.example/billing.check/{PARENT_RUN_ID}",
    "OPENLINEAGE_ROOT_PARENT_ID": f"https://airflow.example/billing/{ROOT_RUN_ID}",
}
SALES = [{"price": 1}, {"price": 2}, {"price": -1}, {"shop": "a"}]


@pytest.fixture
def lineage_server():
    with run_webhook() as server:
        yield server


def write_lineage_file(directory, **settings):
    path = directory / "lineage.yaml"
    path.write_text(json.dumps({"openlineage": settings}))
    return path


def wait_for_events(lineage_server, job, final_event_type):
    def find_events():
        job_events = [event for event in lineage_server.accepted_payloads if event["job"]["name"] == job]
        return final_event_type in get_event_types(job_events) and job_events

    return wait_until(find_events, f"{job} has sent {final_event_type}")


def get_event_types(events):
    return [event["eventType"] for event in events]


def get_assertions(event):
    facet = event["inputs"][0]["inputFacets"].get("dataQualityAssertions", {"assertions": []})
    return {assertion["name"]: assertion for assertion in facet["assertions"]}


def count_output_rows(events, name):
    facets = [dataset["outputFacets"] for event in events for dataset in event["outputs"] if dataset["name"] == name]
    return sum(facet["outputStatistics"]["rowCount"] for facet in facets if facet)


def test_a_gate_its_scheduled_check_and_its_replay_emit_lineage_events(environment, lineage_server):
    url = f"{lineage_server.url}/api/v1/lineage"
    settings = {"api_key": "s3cret", "every": "1s", "repository": "https://git.example/dq", "revision": "abc"}
    write_json_lines(environment.directory / "sales.jsonl", SALES)
    checks = {"sales": {"source": "sales.jsonl", "min_records": 10}}
    lineage_path = write_lineage_file(environment.directory, url=url, **settings)
    gate = environment.create_gate(RULES, lineage=lineage_path.name, owner="team:ads", scheduled=checks)
    records = [Record(sale) for sale in SALES]

    lineage_server.responses_enabled.clear()  # the gate must keep running while the server hangs or returns 503
    worker = environment.start_worker(gate)
    gate.process_records(records)
    lineage_server.status = 503
    lineage_server.responses_enabled.set()
    wait_until(lambda: worker.get_metric("streamdq_lineage_events_total", result="failed"), "a delivery has failed")
    gate.process_records(records)
    lineage_server.status = 200
    wait_until_status_published(gate.name, environment.broker.address)
    run_cli(f"trigger {gate.name} sales", environment.broker.address, **ORCHESTRATOR_VARIABLES)
    start_event, *_, check_event = wait_for_events(lineage_server, f"{gate.name}.sales", final_event_type="COMPLETE")
    assert start_event["run"]["facets"]["parent"]["run"]["runId"] == PARENT_RUN_ID
    assert check_event["inputs"][0]["name"] == str(environment.directory / "sales.jsonl")
    results = {name: assertion["success"] for name, assertion in get_assertions(check_event).items()}
    assert results == {"sales.ran": True, "sales.arrived": False}

    wait_for_events(lineage_server, gate.name, final_event_type="RUNNING")
    gate.rules_path.write_text(RULES.replace("min: 0", "min: -5"))
    gate_events = wait_for_events(lineage_server, gate.name, final_event_type="COMPLETE")
    first_run_events = [event for event in gate_events if event["run"]["runId"] == gate_events[0]["run"]["runId"]]
    assert get_event_types(first_run_events) == ["START", *["RUNNING"] * (len(first_run_events) - 2), "COMPLETE"]
    assert count_output_rows(first_run_events, gate.clean) == 4
    assert count_output_rows(first_run_events, gate.quarantine) == 4
    price_assertions = [get_assertions(event).get("price.min", {}) for event in first_run_events[1:]]
    assert sum(assertion.get("params", {}).get("failed", 0) for assertion in price_assertions) == 2
    [source] = first_run_events[0]["inputs"]
    assert (source["namespace"], source["name"]) == (f"kafka://{environment.broker.address}", gate.source)
    assert source["facets"]["schema"]["fields"][0].items() >= {"name": "price", "type": "number"}.items()
    job_facets = first_run_events[0]["job"]["facets"]
    assert job_facets["ownership"]["owners"] == [{"name": "team:ads"}]
    expected_url = f"https://git.example/dq/{environment.directory.name}/{gate.topology_path.name}"
    assert job_facets["sourceCodeLocation"]["url"] == expected_url

    wait_until_rules_reported(environment, gate)
    run_cli(f"replay {gate.topology_path} --dry-run", environment.broker.address)
    run_cli(f"replay {gate.topology_path}", environment.broker.address)
    replay_events = wait_for_events(lineage_server, f"{gate.name}.replay", final_event_type="COMPLETE")
    assert get_event_types(replay_events).count("START") == 1
    assert replay_events[0]["inputs"][0]["name"] == gate.quarantine
    assert count_output_rows(replay_events[-1:], gate.clean) == 2
    assert not get_assertions(replay_events[-1])["price.required"]["success"]

    assert worker.stop() == 0
    gate_events = wait_for_events(lineage_server, gate.name, final_event_type="COMPLETE")
    complete_events = [event for event in gate_events if event["eventType"] == "COMPLETE"]
    tag_values = {event["run"]["facets"]["tags"]["tags"][0]["value"] for event in complete_events}
    assert len(tag_values) == len(complete_events) == 2
    assert {request.path for request in lineage_server.requests} == {"/api/v1/lineage"}
    assert {request.headers["Authorization"] for request in lineage_server.requests} == {"Bearer s3cret"}
    assert "s3cret" not in worker.read_log()


def test_a_gate_that_cannot_start_emits_a_fail_event(environment, lineage_server):
    lineage_path = write_lineage_file(environment.directory, url=lineage_server.url)
    gate = environment.create_gate(RULES, lineage=lineage_path.name)
    environment.broker.create_topic(gate.clean, 1, {"message.timestamp.type": "LogAppendTime"})
    assert environment.start_worker(gate).wait_for_exit() == 2
    assert get_event_types(lineage_server.accepted_payloads) == ["START", "FAIL"]
    assert gate.clean in lineage_server.accepted_payloads[1]["run"]["facets"]["errorMessage"]["message"]


def test_the_check_command_publishes_lineage_events_to_a_topic(module_environment, tmp_path):
    broker, topic = module_environment.broker, module_environment.broker.generate_unique_name()
    broker.create_topic(topic)
    (tmp_path / "sales.yaml").write_text(RULES)
    write_json_lines(tmp_path / "a.jsonl", SALES)
    options = f"--clean {tmp_path}/clean.jsonl --lineage {write_lineage_file(tmp_path, topic=topic, namespace='ads')}"
    command = f"check {tmp_path}/sales.yaml {tmp_path}/a.jsonl {options}"
    exit_status, _ = run_cli(command, broker.address, **ORCHESTRATOR_VARIABLES)
    assert exit_status == 1
    wait_until(lambda: len(broker.read(topic)) == 2, "the topic has 2 events")
    assert {record.key for record in broker.read(topic)} == {b"run:ads/sales.check"}
    start_event, complete_event = (json.loads(record.value) for record in broker.read(topic))
    assert get_event_types([start_event, complete_event]) == ["START", "COMPLETE"]
    assert count_output_rows([complete_event], f"{tmp_path}/clean.jsonl") == 2
    metrics = complete_event["inputs"][0]["inputFacets"]["dataQualityMetrics"]
    assert (metrics["rowCount"], metrics["columnMetrics"]["price"]["nullCount"]) == (4, 1)
    price_assertion = get_assertions(complete_event)["price.min"]
    assert price_assertion.items() >= {"success": False, "column": "price", "actual": "1"}.items()
    parent = complete_event["run"]["facets"]["parent"]
    assert (parent["job"]["namespace"], parent["root"]["run"]["runId"]) == ("https://airflow.example", ROOT_RUN_ID)


def test_a_check_that_cannot_run_emits_a_fail_event_without_its_password(tmp_path, lineage_server):
    (tmp_path / "sales.yaml").write_text(RULES)
    [port] = find_free_ports(1)
    command = f"check {tmp_path}/sales.yaml sql:postgresql://user:hunter2@{HOST}:{port}/shop"
    with pytest.raises(StreamdqError):
        run_cli(f"{command} --query 'SELECT 1' --lineage {write_lineage_file(tmp_path, url=lineage_server.url)}")
    _, fail_event = wait_for_events(lineage_server, "sales.check", final_event_type="FAIL")
    assert fail_event["inputs"][0]["namespace"] == f"postgres://{HOST}:{port}"
    assert not fail_event["inputs"][0]["inputFacets"]
    assert "hunter2" not in json.dumps(fail_event)
    with pytest.raises(StreamdqError, match="OPENLINEAGE_PARENT_ID must be NAMESPACE/JOB/RUN_ID"):
        run_cli(f"{command} --lineage {tmp_path}/lineage.yaml", OPENLINEAGE_PARENT_ID="a/b/c")


@pytest.mark.parametrize(("settings", "expected_header"), [({"api_key": "s3cret"}, "Bearer s3cret"), ({}, None)])
def test_netrc_credentials_are_never_sent(tmp_path, lineage_server, settings, expected_header):
    (tmp_path / "netrc").write_text(f"machine {HOST} login user password hunter2\n")
    (tmp_path / "sales.yaml").write_text(RULES)
    write_json_lines(tmp_path / "a.jsonl", SALES[:1])
    lineage_path = write_lineage_file(tmp_path, url=lineage_server.url, **settings)
    run_cli(f"check {tmp_path}/sales.yaml {tmp_path}/a.jsonl --lineage {lineage_path}", NETRC=str(tmp_path / "netrc"))
    wait_until(lambda: len(lineage_server.requests) == 2, "START and COMPLETE were sent")
    assert [request.headers.get("Authorization") for request in lineage_server.requests] == [expected_header] * 2


def test_a_permanently_rejected_event_does_not_block_the_next(tmp_path, lineage_server):
    lineage_server.status = 422
    (tmp_path / "sales.yaml").write_text(RULES)
    write_json_lines(tmp_path / "a.jsonl", SALES[:1])
    lineage_path = write_lineage_file(tmp_path, url=lineage_server.url)
    assert run_cli(f"check {tmp_path}/sales.yaml {tmp_path}/a.jsonl --lineage {lineage_path}")[0] == 0
    wait_until(lambda: len(lineage_server.requests) == 2, "START and COMPLETE were sent")
    assert get_event_types([request.json for request in lineage_server.requests]) == ["START", "COMPLETE"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "give either url or topic"),
        ({"url": "marquez:5000"}, "must be an http"),
        ({"topic": "a", "api_key": "k"}, "is only for url"),
        ({"topic": "a", "repository": "https://user:token@git.example/dq"}, "repository"),
    ],
)
def test_an_invalid_lineage_file_fails_lint(tmp_path, settings, message):
    assert message in lint_file(write_lineage_file(tmp_path, **settings))["error"]
