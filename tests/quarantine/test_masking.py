import io
import json
import re

import fastavro
import pytest

from streamdq.core.errors import StreamdqError
from streamdq.sources.envelope import read_envelopes
from tests.harness import Record
from tests.quarantine.support import QuarantineFixture

RULES = """
fields:
  price: {type: number, min: 0}
  device.ip: {type: string, format: ipv4, sensitive: true}
  users[].age: {type: integer, min: 18, max: 120, sensitive: true}
  $key: {sensitive: true}
  $headers.token: {sensitive: true}
"""
SECRETS = ("203.0.113.77", "secret", "424242424242")


def find_leaked_secrets(text):
    return [secret for secret in SECRETS if secret in text]


@pytest.fixture(scope="module")
def shared_quarantine(module_environment):
    quarantine = QuarantineFixture(module_environment, RULES)
    values = [
        {"price": -1, "device": {"ip": "203.0.113.77", "os": "ios"}},
        {"price": 1, "device": {"ip": "secret"}},
        b'{"price": -12345678901234567.89, "device.ip": "203.0.113.77"}',
        {"price": 1, "device": '{"ip": "203.0.113.77"}'},
        b'{"price": -1, "device": {"ip": "203.0.113.77"}, "device": {}}',
        b'{"device": {"ip": "203.0.113.77"',
        {"users": [{"age": 424242424242}]},
    ]
    quarantine.process_records(
        [Record(value, b"secret-key", [("token", b"secret-token"), ("app", b"ios")]) for value in values]
    )
    return quarantine


def export_and_evaluate(quarantine, *options):
    """Export the quarantine and evaluate it again. Return the batch and the rules that each row fails."""
    lines = quarantine.run("quarantine export", *options)[1].encode().splitlines()
    [batch] = read_envelopes("export", enumerate(lines))
    verdicts = quarantine.engine.evaluate_batch(batch)
    violations_by_row = verdicts.collect_violations(verdicts.compute_rejected_mask())
    failed_rules = [
        sorted(violation["rule"] for violation in violations_by_row.get(row, [])) for row in range(len(batch))
    ]
    return batch, failed_rules


@pytest.mark.parametrize(
    "command",
    [
        ["quarantine show"],
        ["quarantine show", "--json"],
        ["quarantine export"],
        ["quarantine summary", "--by", "device.ip", "--by", "device", "--by", '"device.ip"', "--by", "users[].age"],
        ["quarantine summary", "--by", "$key", "--by", "$headers.token"],
    ],
)
def test_sensitive_values_appear_only_with_unmask(shared_quarantine, command):
    assert not find_leaked_secrets(shared_quarantine.run(*command)[1] + shared_quarantine.stderr)
    assert find_leaked_secrets(shared_quarantine.run(*command, "--unmask")[1])


def test_the_siblings_of_a_sensitive_field_are_not_masked(shared_quarantine):
    first_record = shared_quarantine.run_json("quarantine show")["records"][0]
    assert first_record["value"] == {"price": -1, "device": {"ip": "(hidden)", "os": "ios"}}
    assert first_record["headers"] == [["token", "(hidden)"], ["app", "ios"]]


def test_a_condition_on_a_sensitive_field_needs_unmask(shared_quarantine):
    with pytest.raises(StreamdqError, match="--unmask"):
        shared_quarantine.run("quarantine summary", "--where", "device.ip LIKE '203%'")


def test_a_masked_export_fails_the_same_rules_or_warns(shared_quarantine):
    original_failures = [record.rules for record in shared_quarantine.gate.read_quarantine()]
    assert export_and_evaluate(shared_quarantine, "--unmask")[1] == original_failures
    masked_failures = export_and_evaluate(shared_quarantine)[1]
    assert masked_failures[:-1] == original_failures[:-1]
    assert masked_failures[-1] != original_failures[-1]
    assert "1 will not get the gate's verdict on: " in shared_quarantine.stderr


def test_a_message_from_before_a_field_became_sensitive_is_hidden(module_environment):
    quarantine = QuarantineFixture(module_environment, "fields: {ip: {type: string, format: ipv4}, price: {min: 0}}")
    quarantine.process_records([Record({"ip": "secret", "price": -1})])
    quarantine.gate.rules_path.write_text(
        "fields: {ip: {type: string, format: ipv4, sensitive: true}, price: {min: 0}}"
    )
    for command in ("summary", "show", "export"):
        text = quarantine.run(f"quarantine {command}")[1]
        assert not find_leaked_secrets(text) and "price is -1" in text


@pytest.mark.parametrize("command", [["quarantine show"], ["quarantine show", "--json"], ["quarantine export"]])
def test_a_masked_record_keeps_every_digit_of_its_other_numbers(shared_quarantine, command):
    assert re.search(r'price\\?": ?-12345678901234567\.89[,}\n]', shared_quarantine.run(*command)[1])


def test_a_dotted_field_name_does_not_unmask_a_sensitive_object(module_environment):
    quarantine = QuarantineFixture(module_environment, """fields: {user: {sensitive: true}, '"user.age"': {min: 0}}""")
    quarantine.process_records([Record({"user": {"name": "secret"}, "user.age": -1})])
    for command in ("show", "export"):
        assert not find_leaked_secrets(quarantine.run(f"quarantine {command}")[1])


def test_an_avro_export_is_masked_and_keeps_its_schema(module_environment):
    fields = [{"name": "price", "type": "double"}, {"name": "ip", "type": "string"}]
    schema = {"type": "record", "name": "Bid", "fields": fields}
    (module_environment.directory / "bid.avsc").write_text(json.dumps(schema))
    rules = "fields: {price: {min: 0}, ip: {type: string, format: ipv4, sensitive: true}}"
    quarantine = QuarantineFixture(module_environment, rules, format={"type": "avro", "schema": "bid.avsc"})
    encoded = io.BytesIO()
    fastavro.schemaless_writer(encoded, schema, {"price": -1, "ip": "203.0.113.77"})
    quarantine.process_records([Record(encoded.getvalue())])
    batch, failed_rules = export_and_evaluate(quarantine)
    assert fastavro.schemaless_reader(io.BytesIO(batch.values[0]), schema) == {"price": -1, "ip": "111.1.111.11"}
    assert failed_rules == [["price.min"]]
