"""Plants secrets in random shapes, and searches every output for them."""

import json
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import ProxyHandler, Request, build_opener

import pytest

import streamdq
from streamdq.sources.envelope import write_envelopes
from tests.analysis.profile.support import run_cli
from tests.harness.polling import TIMEOUT_SECONDS, wait_until
from tests.masking.generator import RULES, SCHEMA, VISIBLE_TEXT, generate_sample
from tests.quarantine.support import QuarantineFixture, build_source_batch

RECORD_COUNT, GATE_RECORD_COUNT = 200, 60


def write_export(name, records):
    batch = build_source_batch("events", records)
    batch.offsets, batch.partitions = range(len(records)), [0] * len(records)
    batch.timestamps = [1_767_225_600_000 + 100 * index for index in range(len(records))]
    Path(name).write_bytes(b"".join(write_envelopes(batch)))


@pytest.fixture
def sample(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rules.yaml").write_text(RULES)
    Path("empty.yaml").write_text("fields: {id: {type: integer}}")
    Path("plain.yaml").write_text("fields: {note: {max_length: 3}, $key: {max_length: 3}, payload: {type: integer}}")
    Path("record.schema.json").write_text(json.dumps(SCHEMA))
    sample = generate_sample(1, RECORD_COUNT)
    other_sample = generate_sample(2, RECORD_COUNT)
    write_export("a.jsonl", sample.records)
    write_export("b.jsonl", other_sample.records)
    sample.records_by_secret |= other_sample.records_by_secret
    return sample


@pytest.mark.parametrize(
    "command",
    [
        "check rules.yaml a.jsonl --failing output --junit output.xml",
        "profile a.jsonl --rules rules.yaml",
        "profile a.jsonl --rules rules.yaml --json --html output",
        "compare a.jsonl b.jsonl --rules rules.yaml --key id --examples 1000",
        "compare a.jsonl b.jsonl --rules rules.yaml --key $key --examples 1000 --json",
        "compare empty.yaml rules.yaml a.jsonl --examples 1000 --json",
        "compare plain.yaml rules.yaml a.jsonl --examples 1000",
        "backtest rules.yaml a.jsonl",
        "backtest rules.yaml a.jsonl --json",
    ],
)
def test_no_command_reveals_a_secret(sample, command):
    output = run_cli(*command.split()).output + "".join(path.read_text() for path in Path().glob("output*"))
    assert len(output) > 500
    assert not sample.find_leaks(output)


def test_the_python_api_reveals_no_secret(sample):
    rules = streamdq.load_rules("rules.yaml")
    records = [streamdq.Record(record.value, record.key, record.headers) for record in sample.records]
    assert not sample.find_leaks(repr(streamdq.Judge(rules).judge(records)))
    profile = streamdq.profile_of(records, rules=rules)
    fields = (profile.fields | profile.envelope).values()
    assert not sample.find_leaks(repr([(field, field.top, field.sample) for field in fields]))


def test_failing_records_keep_their_other_values_and_unmask_keeps_all(sample):
    run_cli("check", "rules.yaml", "a.jsonl", "--failing", "masked")
    run_cli("check", "rules.yaml", "a.jsonl", "--failing", "unmasked", "--unmask")
    values = [json.loads(line)["value"] for line in Path("masked").read_text().splitlines()]
    assert [VISIBLE_TEXT in value for value in values] == [is_json(record.value) for record in sample.records]
    assert len(sample.find_leaks(Path("unmasked").read_text())) == RECORD_COUNT


def test_a_running_gate_reveals_no_secret(environment):
    directory, broker = environment.directory, environment.broker
    (directory / "record.schema.json").write_text(json.dumps(SCHEMA))
    alert_topic, lineage_topic = broker.generate_unique_name(), broker.generate_unique_name()
    broker.create_topic(alert_topic, 1)
    (directory / "lineage.yaml").write_text(json.dumps({"openlineage": {"topic": lineage_topic}}))
    sink = environment.create_sink("kafka", topic=alert_topic)
    quarantine = QuarantineFixture(environment, RULES, notify=[sink], lineage="lineage.yaml")
    gate, sample = quarantine.gate, generate_sample(3, GATE_RECORD_COUNT)
    worker = environment.start_worker(gate, STREAMDQ_LOG_LEVEL="debug").wait_until_ready()
    gate.process_records(sample.records)

    def send_and_read_alerts():
        gate.process_records(sample.records)  # a new monitor has no result for its first window
        text = "".join(record.value.decode() for record in broker.read(alert_topic))
        return all(monitor in text for monitor in ("by_key", "by_header", "by_payload")) and text

    def validate_record(record):
        header_texts = [f"{name}:{value.decode()}" for name, value in record.headers]
        query = urlencode({"key": record.key.decode(errors="replace"), "header": header_texts}, doseq=True)
        headers = {"Content-Type": "application/octet-stream"}
        request = Request(f"{worker.url}/v1/gates/{gate.name}/validate?{query}", record.value, headers)
        with build_opener(ProxyHandler({})).open(request, timeout=TIMEOUT_SECONDS) as response:
            return response.read().decode()

    outputs = {"validation": "".join(map(validate_record, sample.records[:30]))}
    outputs["violation headers"] = repr(
        [dict(record.headers)["streamdq.violations"] for record in gate.read_quarantine()]
    )
    groupings = ["$key", "$headers.trace", "$headers.AUTH", "note", "payload", "SSN", "cards.2.pan"]
    fix = "note = upper(note) || 'x', price = 1"
    for command, *options in [
        ["quarantine show", "--limit", 1000],
        ["quarantine show", "--limit", 1000, "--json"],
        ["quarantine export"],
        ["quarantine summary", "--top", 1000, *(f"--by={path}" for path in groupings)],
        ["replay", "--dry-run", "--fix", fix, "--json"],
    ]:
        outputs[f"{command} {options}"] = quarantine.run(command, *options)[1] + quarantine.stderr
    assert len(sample.find_leaks(quarantine.run("quarantine export", "--unmask")[1])) == GATE_RECORD_COUNT
    outputs["alerts"] = wait_until(send_and_read_alerts, "each monitor has sent an alert")
    gate_url = f"/v1/gates/{gate.name}"
    for url in [
        f"{gate_url}/quarantine/records?limit={GATE_RECORD_COUNT}",
        f"{gate_url}/quarantine?{urlencode({'by': groupings[:5], 'top': 100}, doseq=True)}",
        f"{gate_url}/history",
        "/v1/incidents",
        "/v1/status",
        "/metrics",
    ]:
        status, outputs[url] = worker.get(url)
        assert status == 200, outputs[url]
    assert worker.stop() == 0
    outputs["lineage"] = repr([record.value for record in broker.read(lineage_topic)])
    outputs["log"] = worker.read_log()
    assert {name: leaks for name, output in outputs.items() if (leaks := sample.find_leaks(output))} == {}


def is_json(value):
    try:
        return bool(json.loads(value))
    except ValueError:
        return False
