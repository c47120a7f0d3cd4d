"""A client for validation over HTTP and over the request topic."""

import json
import uuid

import requests

from tests.harness import Record, wait_until
from tests.harness.polling import TIMEOUT_SECONDS


def create_validation_topics(environment, **extra_settings):
    """Create both topics, so that a test can produce before the worker starts. Return the `validation` settings."""
    name = environment.broker.generate_unique_name()
    topic_names = {"requests": f"{name}.requests", "responses": f"{name}.responses"}
    for topic in topic_names.values():
        environment.broker.create_topic(topic, 2)
    return topic_names | extra_settings


def send_http_request(worker, method, path, **options):
    with requests.Session() as session:
        session.trust_env = False
        return session.request(method, worker.url + path, timeout=TIMEOUT_SECONDS, **options)


def post_to_gate(worker, gate, body, action="validate", **options):
    data = body if isinstance(body, bytes) else json.dumps(body)
    return send_http_request(worker, "POST", f"/v1/gates/{gate.name}/{action}", data=data, **options)


def get_verdict(worker, gate, body, **options):
    response = post_to_gate(worker, gate, body, **options)
    assert response.status_code == 200, response.text
    return response.json()


def fetch_event(worker, gate, event_id, wait_seconds=0):
    return send_http_request(worker, "GET", f"/v1/gates/{gate.name}/events/{event_id}", params={"wait": wait_seconds})


def build_request_record(gate, record, *extra_headers):
    """Return `record` as a validation request with a new correlation id."""
    headers = [
        *(record.headers or ()),
        ("streamdq.gate", gate.name.encode()),
        ("streamdq.correlation_id", uuid.uuid4().bytes),
        *extra_headers,
    ]
    return Record(record.value, record.key, headers, record.timestamp, record.partition)


def validate_over_kafka(environment, topics, request_records):
    """Return the responses in request order. A request without a correlation id is identified by its position."""
    sent_records = environment.broker.produce_records(topics["requests"], request_records)
    correlation_ids = [
        request.get_header("streamdq.correlation_id") or request.position.encode() for request in sent_records
    ]

    def get_all_responses():
        responses_by_key = {response.key: response for response in environment.broker.read(topics["responses"])}
        if responses_by_key.keys() >= set(correlation_ids):
            return [responses_by_key[correlation_id] for correlation_id in correlation_ids]
        return None

    responses = wait_until(get_all_responses, "every request has a response")
    assert [response.get_header("streamdq.correlation_id") for response in responses] == correlation_ids
    return [json.loads(response.value) for response in responses]


def get_failed_rules(response):
    return [violation["rule"] for violation in response["violations"]]
