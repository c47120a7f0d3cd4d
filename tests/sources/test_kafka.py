"""`streamdq check RULES kafka:TOPIC`, against a real broker."""

import io
import json
from contextlib import closing
from pathlib import Path

import fastavro
import pytest
from click.testing import CliRunner

from streamdq.cli import streamdq
from streamdq.core.errors import StreamdqError
from streamdq.core.units import format_iso_time
from tests.harness import Broker, Record, get_now_ms

HOUR_MS = 3_600_000
START_MS = get_now_ms() - 10 * HOUR_MS + HOUR_MS // 2
RULES = "fields: {n: {max: 7}, $key: {required: true}}"


@pytest.fixture(scope="module")
def broker(kafka):
    with closing(Broker(kafka)) as broker:
        yield broker


@pytest.fixture(scope="module")
def topic(broker):
    """A topic with records 0 to 9, one hour apart on two of its three partitions, followed by 40 aborted records."""
    broker.create_topic(topic := broker.generate_unique_name(), 3)
    records = [Record({"n": n}, b"\xff", [("h", b"1")], START_MS + n * HOUR_MS, n % 2) for n in range(10)]
    broker.produce_records(topic, records)
    producer = broker.create_producer({"transactional.id": topic})
    producer.init_transactions()
    producer.begin_transaction()
    broker.produce_records(topic, [Record({"n": -1})] * 40, producer)
    producer.abort_transaction()
    return topic


@pytest.fixture
def check_runner(kafka):
    def run_check(*arguments):
        Path("rules.yaml").write_text(RULES)
        result = CliRunner().invoke(streamdq, ["check", *arguments, "--json", "--kafka", kafka], catch_exceptions=False)
        return json.loads(result.stdout)

    return run_check


def format_hour(hours_after_start):
    return format_iso_time(START_MS + hours_after_start * HOUR_MS)


def read_json_lines(*names):
    return [json.loads(line) for name in names for line in Path(name).read_text().splitlines()]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], range(10)),
        (["--since", format_hour(3)], range(3, 10)),
        (["--since", format_hour(3), "--until", format_hour(6)], range(3, 6)),
        (["--since", format_hour(20)], []),
        (["--last", "3"], range(7, 10)),
        (["--last", "99"], range(10)),
        (["--last", "2h"], range(8, 10)),
        (["--last", "3", "--until", format_hour(5)], range(2, 5)),
        (["--last", "3", "--until", format_hour(0)], []),
    ],
)
def test_a_range_selects_exactly_its_committed_records(check_runner, topic, flags, expected):
    check_runner("rules.yaml", f"kafka:{topic}", "--clean", "clean.jsonl", "--failing", "failing.jsonl", *flags)
    envelopes = read_json_lines("clean.jsonl", "failing.jsonl")
    assert sorted(json.loads(envelope["value"])["n"] for envelope in envelopes) == list(expected)


def test_an_empty_range_fails_unless_it_is_allowed(check_runner, topic):
    arguments = ["rules.yaml", f"kafka:{topic}", "--since", format_hour(20)]
    assert [check_runner(*arguments, *flags)["passed"] for flags in ([], ["--allow-empty"])] == [False, True]


def test_failing_records_keep_their_keys_and_fail_again_and_nothing_is_committed(check_runner, topic, broker):
    assert check_runner("rules.yaml", f"kafka:{topic}", "--failing", "failing.jsonl")["quarantined"] == 2
    rule_counts = check_runner("rules.yaml", "failing.jsonl")["rules"]
    assert rule_counts["n.max"] == {"checked": 2, "failed": 2}
    assert rule_counts["$key.required"] == {"checked": 2, "failed": 0}
    assert broker.get_committed_offsets("streamdq.reader") == {}


def test_a_topology_or_a_schema_gives_the_format_of_the_values(check_runner, broker):
    schema = {"type": "record", "name": "r", "fields": [{"name": "n", "type": "int"}]}
    fastavro.schemaless_writer(value := io.BytesIO(), schema, {"n": 8})
    broker.create_topic(topic := broker.generate_unique_name())
    broker.produce_records(topic, [Record(value.getvalue())])
    Path("r.avsc").write_text(json.dumps(schema))
    Path("gate.yaml").write_text("{gate: g, source: s, rules: rules.yaml, format: {type: avro, schema: r.avsc}}")
    for arguments in (["gate.yaml"], ["rules.yaml", "--schema", "r.avsc"]):
        assert check_runner(*arguments, f"kafka:{topic}")["rules"]["n.max"] == {"checked": 1, "failed": 1}


def test_a_missing_topic_is_reported_and_not_created(check_runner, broker):
    with pytest.raises(StreamdqError, match=(name := broker.generate_unique_name())):
        check_runner("rules.yaml", f"kafka:{name}")
    assert not broker.get_partition_count(name)
