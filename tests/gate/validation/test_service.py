"""Validation requests over HTTP and Kafka to two workers that run the same gates."""

import io
import json
import random
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import fastavro
import pytest

from tests.cli.doctor.cli_runner import invoke_cli
from tests.gate.validation.client import (
    build_request_record,
    create_validation_topics,
    fetch_event,
    get_failed_rules,
    get_verdict,
    post_to_gate,
    send_http_request,
    validate_over_kafka,
)
from tests.harness import Record, get_now_ms, wait_until

RULES = """
event_time: at
fields:
  id: {type: string, unique_within: 1h}
  at: {type: timestamp, unit: ms, max_delay: 1h}
  price: {type: number, required: true, min: 0}
  floor: {type: number}
  tags[]: {type: string, max_length: 3}
  card: {type: string, one_of: [gold-4111, gold-4222], sensitive: true}
  $key: {pattern: '^k'}
  $headers.via: {one_of: [app]}
checks:
  above_floor: {sql: price >= floor}
  max_price: {field: price, max: 50, on_fail: warn}
  sampled_floor: {field: floor, max: 5, sample: 50%}
"""
AVRO_SCHEMA = {"type": "record", "name": "Sale", "fields": [{"name": "price", "type": "double"}]}
BINARY_HEADERS = {"Content-Type": "application/octet-stream"}


@pytest.fixture(scope="module")
def deployment(module_environment):
    environment = module_environment
    validation_settings = create_validation_topics(environment)
    short_expiry_settings = create_validation_topics(environment, answers_expire="1s")
    (environment.directory / "sale.avsc").write_text(json.dumps(AVRO_SCHEMA))
    gates = {
        "gate": environment.create_gate(RULES, validation=validation_settings),
        "avro": environment.create_gate(
            "fields: {price: {min: 0}}", validation=validation_settings, format={"type": "avro", "schema": "sale.avsc"}
        ),
        "short_expiry": environment.create_gate("fields: {price: {min: 0}}", validation=short_expiry_settings),
        "assets": environment.create_gate(
            f"checks: {{map: {{python_batch: {Path('rules/onshore.py').absolute()}:location_matches}}}}"
        ),
    }
    workers = [environment.start_worker(*gates.values()) for _ in range(2)]
    worker, other_worker = (started_worker.wait_until_ready() for started_worker in workers)
    gates["gate"].process_records([Record({"id": "first", "price": 1})])  # builds the claims
    return SimpleNamespace(
        environment=environment, topics=validation_settings, worker=worker, other_worker=other_worker, **gates
    )


def make_sale(**overrides):
    return {"id": uuid.uuid4().hex, "price": 1} | overrides


def generate_varied_records():
    choose = random.Random(8).choice
    choices = {
        "at": [get_now_ms(), get_now_ms(), get_now_ms() - 7_200_000, get_now_ms() // 1000, "noon", None],
        "price": [1, 9.5, 9.5, 70, 70, -1, "12", None, 2**70],
        "floor": [None, 0, 0, 7, True],
        "tags": [[], ["a"], ["a"], None, ["a", "long"], "a"],
        "card": [None, None, "gold-4111", "gold-4111", "<b>secret-card</b>"],
    }
    values = [make_sale(**{name: choose(options) for name, options in choices.items()}) for _ in range(80)]
    values += [make_sale(price=70), b"", b"null", b"[1]", b'{"price":', b'{"price":NaN}', b'{"price":1,"x":"\xff"}']
    values += [b'{"price":1}{}', b'{"x":' + b"[" * 5000 + b"]" * 5000 + b"}"]
    return [
        Record(value, choose([None, b"k1", b"k2", b"x"]), choose([None, [("via", b"app")], [("via", b"fax")]]))
        for value in values
    ]


def test_http_the_request_topic_check_and_the_gate_agree(deployment, tmp_path):
    records, gate = generate_varied_records(), deployment.gate

    def build_envelope_params(record):
        return {"key": record.key, "header": [f"{name}:{value.decode()}" for name, value in record.headers or ()]}

    http_verdicts = [
        get_verdict(deployment.worker, gate, record.value, params=build_envelope_params(record), headers=BINARY_HEADERS)
        for record in records
    ]
    event_ids = [
        post_to_gate(deployment.worker, gate, record.value, "events", params=build_envelope_params(record)).json()["id"]
        for record in records
    ]
    event_verdicts = [
        fetch_event(deployment.other_worker, gate, event_id, wait_seconds=60).json() for event_id in event_ids
    ]
    request_records = [build_request_record(gate, record) for record in records]
    topic_verdicts = validate_over_kafka(deployment.environment, deployment.topics, request_records)
    for responses in (event_verdicts, topic_verdicts):
        assert [{key: response[key] for key in http_verdicts[0]} for response in responses] == http_verdicts

    sent_records = gate.process_records(records)
    violations_by_position = {
        record.position: http_verdict["violations"]
        for record, http_verdict in zip(sent_records, http_verdicts, strict=True)
        if not http_verdict["valid"]
    }
    quarantined_violations = {
        record.origin: json.loads(record.get_header("streamdq.violations")) for record in gate.read_quarantine()
    }
    assert quarantined_violations == violations_by_position
    assert len(gate.read_clean()) == 1 + len(records) - len(violations_by_position)

    failing_path = tmp_path / "failing.jsonl"
    check_arguments = [gate.topology_path, f"kafka:{gate.source}", "--failing", failing_path]
    assert invoke_cli(deployment.environment, "check", *check_arguments).return_value == 1
    check_violations = [json.loads(line)["violations"] for line in failing_path.read_text().splitlines()]
    assert check_violations == list(violations_by_position.values())

    assert 1 < len(records) - len(violations_by_position) < len(violations_by_position)
    failed_rules = {rule for verdict in http_verdicts for rule in get_failed_rules(verdict)}
    assert {"decode", "sampled_floor", "max_price", "above_floor", "$key.pattern", "at.max_delay"} <= failed_rules
    assert "secret-card" not in json.dumps(http_verdicts)
    for record, verdict in zip(records, http_verdicts, strict=True):
        lacks_key = record.key is None and get_failed_rules(verdict) != ["decode"]
        assert ("$key.pattern" in verdict["unchecked"]) == lacks_key


def test_validation_claims_no_id_but_reports_a_duplicate(deployment):
    record = make_sale()
    assert [get_verdict(deployment.worker, deployment.gate, record)["valid"] for _ in range(2)] == [True, True]
    request_records = [build_request_record(deployment.gate, Record(record)) for _ in range(2)]
    assert validate_over_kafka(deployment.environment, deployment.topics, request_records)[1]["valid"]

    [owner] = deployment.gate.process_records([Record(record)])
    assert deployment.gate.read_clean()[-1].value == owner.value
    for response in (
        get_verdict(deployment.other_worker, deployment.gate, record),
        *validate_over_kafka(deployment.environment, deployment.topics, [build_request_record(deployment.gate, owner)]),
    ):
        assert not response["valid"] and f"a duplicate of {owner.position} " in response["violations"][0]["message"]

    deployment.environment.redis.flushall()
    wait_until(lambda: post_to_gate(deployment.worker, deployment.gate, record).ok, "the claims are rebuilt")
    assert get_failed_rules(get_verdict(deployment.worker, deployment.gate, record)) == ["id.unique_within"]


def test_a_list_is_evaluated_in_order_as_in_the_gate(deployment):
    record = make_sale()
    records = [record | {"price": -1}, record, record, 7, make_sale(id="first")]
    responses = get_verdict(deployment.worker, deployment.gate, records)
    expected_rules = [["price.min"], [], ["id.unique_within"], ["decode"], ["id.unique_within"]]
    assert list(map(get_failed_rules, responses)) == expected_rules
    assert "a duplicate of request:1 " in responses[2]["violations"][0]["message"]
    assert get_verdict(deployment.worker, deployment.gate, []) == []


def test_concurrent_callers_get_their_own_verdicts_and_are_no_duplicates_of_each_other(deployment):
    shared_record = make_sale()
    bodies = [[shared_record, make_sale(price=-index)] for index in range(1, 100)]
    with ThreadPoolExecutor(16) as pool:
        responses = list(pool.map(lambda body: get_verdict(deployment.worker, deployment.gate, body), bodies))
    for index, (first, second) in enumerate(responses, 1):
        assert first["valid"] and second["violations"][0]["message"].startswith(f"price is -{index},")


def test_an_override_applies_to_validation_requests(deployment):
    def validate_refund():
        return get_verdict(deployment.worker, deployment.short_expiry, {"price": -1})

    arguments = [deployment.short_expiry.name, "price.min", "--for", "1h", "--reason", "refunds"]
    assert not validate_refund()["valid"]
    wait_until(lambda: invoke_cli(deployment.environment, "override", *arguments).exit_code == 0, "the override is set")
    wait_until(lambda: validate_refund()["valid"], "the worker applies the override")
    assert get_failed_rules(validate_refund()) == ["price.min"]


def test_new_rules_apply_without_a_restart(deployment):
    deployment.avro.rules_path.write_text("fields: {price: {min: 0, max: 99}}")
    wait_until(
        lambda: not get_verdict(deployment.worker, deployment.avro, {"price": 100})["valid"], "the rules are reloaded"
    )


def test_an_avro_gate_takes_avro_or_json(deployment):
    fastavro.schemaless_writer(buffer := io.BytesIO(), AVRO_SCHEMA, {"price": -1.5})
    avro, as_json = Record(buffer.getvalue()), Record({"price": -1.5})
    request_records = [
        build_request_record(deployment.avro, avro),
        build_request_record(deployment.avro, as_json, ("streamdq.format", b"json")),
    ]
    responses = [
        get_verdict(deployment.worker, deployment.avro, avro.value, headers=BINARY_HEADERS),
        get_verdict(deployment.worker, deployment.avro, as_json.value),
    ]
    responses += validate_over_kafka(deployment.environment, deployment.topics, request_records)
    assert list(map(get_failed_rules, responses)) == [["price.min"]] * 4


def test_json_that_the_avro_schema_refuses_is_not_valid(deployment):
    request_record = build_request_record(deployment.avro, Record({}), ("streamdq.format", b"json"))
    responses = validate_over_kafka(deployment.environment, deployment.topics, [request_record])
    violations = [{"rule": "decode", "message": "price is missing, and the schema requires it"}]
    for response in (*responses, get_verdict(deployment.worker, deployment.avro, {})):
        assert (response["valid"], response["violations"]) == (False, violations)


def test_an_asset_in_open_water_is_not_onshore(deployment):
    asset = {"latitude": -60, "longitude": -30, "location": "onshore"}
    response = get_verdict(deployment.worker, deployment.assets, asset)
    message = "location is onshore, but latitude -60, longitude -30 is in open water"
    assert response == {"valid": False, "violations": [{"rule": "map", "message": message}], "unchecked": []}


def test_a_record_too_large_for_the_clean_topic_is_not_valid(deployment):
    large_record = {"price": 1, "text": random.Random(1).randbytes(1_200_000).hex()}
    assert get_failed_rules(get_verdict(deployment.worker, deployment.gate, large_record)) == ["deliver"]
    assert post_to_gate(deployment.worker, deployment.gate, large_record, "events").status_code == 413


def test_a_malformed_request_gets_an_error_and_blocks_no_other(deployment):
    valid_record = Record(make_sale())
    request_records = [
        Record(b"{}"),
        build_request_record(SimpleNamespace(name=deployment.gate.name + "x"), valid_record),
        build_request_record(deployment.gate, valid_record, ("streamdq.format", b"xml")),
        build_request_record(deployment.gate, Record(None)),
        build_request_record(deployment.gate, valid_record),
    ]
    responses = validate_over_kafka(deployment.environment, deployment.topics, request_records)
    assert [response["valid"] for response in responses] == [None, None, None, True, True]
    causes = ["needs a streamdq.gate header", "did you mean", "json or gate"]
    for response, cause in zip(responses, causes, strict=False):
        assert cause in response["error"]


def test_responses_expire(deployment):
    event_id = post_to_gate(deployment.worker, deployment.short_expiry, {"price": 1}, "events").json()["id"]
    wait_until(
        lambda: fetch_event(deployment.other_worker, deployment.short_expiry, event_id).status_code == 410,
        "the response has expired",
    )


def test_an_event_is_pending_and_validation_returns_503_while_redis_is_down(deployment):
    deployment.environment.redis_server.stop()
    try:
        error_response = post_to_gate(deployment.worker, deployment.gate, make_sale())
        assert error_response.status_code == 503 and error_response.json()["error"].startswith("redis: ")
        event_id = post_to_gate(deployment.worker, deployment.gate, make_sale(id="first"), "events").json()["id"]
        pending_response = fetch_event(deployment.other_worker, deployment.gate, event_id, wait_seconds=0.3)
        assert (pending_response.status_code, pending_response.json()) == (202, {"id": event_id, "status": "pending"})
    finally:
        deployment.environment.redis_server.start()
    response = fetch_event(deployment.other_worker, deployment.gate, event_id, wait_seconds=60)
    assert get_failed_rules(response.json()) == ["id.unique_within"]
    assert fetch_event(deployment.other_worker, deployment.avro, event_id).status_code == 404


def test_invalid_requests_are_rejected_with_their_cause(deployment):
    worker, gate = deployment.worker, deployment.gate
    for response, status, cause in [
        (post_to_gate(worker, SimpleNamespace(name="unknown"), {}), 404, "no gate 'unknown'"),
        (post_to_gate(worker, gate, b"[{},"), 400, "list of records cannot be read"),
        (post_to_gate(worker, gate, b"[" * 100_000), 400, "nested too deeply"),
        (post_to_gate(worker, gate, b"[" * 1001 + b"]" * 1001), 400, "the limit is 1,000 levels"),
        (post_to_gate(worker, gate, [{}] * 10_001), 413, "at most 10,000 records"),
        (post_to_gate(worker, gate, [{}] * 10_000, params={"key": "k" * 5000}), 413, "key and headers on each"),
        (post_to_gate(worker, gate, {}, params={"header": "via"}), 400, "query.header"),
        (post_to_gate(worker, deployment.assets, {}, "events"), 409, "no request topic"),
        (fetch_event(worker, gate, "17"), 404, "not the id of an event"),
        (fetch_event(worker, gate, "17", wait_seconds=61), 400, "query.wait"),
    ]:
        assert response.status_code == status and cause in response.json()["error"]


def test_a_list_at_the_depth_limit_gets_a_verdict_for_each_record(deployment):
    body = b'[{"x":' + b"[" * 998 + b"]" * 998 + b"}]"
    assert list(map(get_failed_rules, post_to_gate(deployment.worker, deployment.gate, body).json())) == [["decode"]]


def test_the_rulesets_endpoint_lists_rules_without_sensitive_values(deployment):
    list_response = send_http_request(deployment.worker, "GET", "/v1/rulesets")
    entry = send_http_request(deployment.worker, "GET", f"/v1/rulesets/{deployment.gate.name}").json()
    assert len(list_response.json()) == 4 and list_response.json()[0] == entry and "gold-4111" not in list_response.text
    rules = {rule["name"]: (rule["fields"], rule["keywords"], rule["on_fail"]) for rule in entry["rules"]}
    assert rules["at.max_delay"] == (["at"], {"max_delay": "1h"}, "quarantine")
    assert rules["above_floor"] == (["price", "floor"], {"sql": "price >= floor"}, "quarantine")
    assert rules["max_price"] == (["price"], {"max": 50}, "warn")
    assert entry["requests"] == deployment.topics["requests"]
