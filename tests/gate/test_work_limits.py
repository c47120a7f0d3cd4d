"""Small records that are expensive to evaluate, because they fail many rules or have many list elements."""

import json

import pytest

from streamdq.core.json_depth import count_list_elements
from tests.gate.validation.client import (
    build_request_record,
    create_validation_topics,
    get_verdict,
    post_to_gate,
    validate_over_kafka,
)
from tests.harness import Record
from tests.harness.memory import RUN_CLI, get_peak_megabytes, run_and_measure

MAX_MEGABYTES = 600
RECORD_COUNT = 5000
WIDE_RULES = json.dumps(
    {"fields": {"seq": {"unique_within": "1h"}} | {f"field_{index}": {"required": True} for index in range(500)}}
)
LIST_RULES = json.dumps({"fields": {f"items[].field_{index}": {"type": "integer", "min": 0} for index in range(30)}})
JUDGE_PROGRAM = """
import sys, streamdq
verdicts = streamdq.Judge(streamdq.load_rules(sys.argv[1])).judge([{"seq": seq} for seq in range(int(sys.argv[2]))])
print(sum(len(verdict.violations) for verdict in verdicts))
"""


def make_complete_document(seq):
    return {"seq": seq} | {f"field_{index}": 1 for index in range(500)}


def make_list_documents():
    """Every tenth document fails, in its last element."""
    return [{"items": [{}] * 5000 + [{"field_0": -1 if index % 10 == 0 else 1}]} for index in range(150)]


def test_records_that_fail_500_rules_are_quarantined_in_bounded_memory(environment):
    gate = environment.create_gate(WIDE_RULES, 2)
    valid_record = Record(make_complete_document(-1))
    failing_records = [Record({"seq": seq}, partition=seq % 2) for seq in range(RECORD_COUNT)]
    original, *rejected_records = gate.send([valid_record, *failing_records, valid_record])
    worker = environment.start_worker(gate)
    gate.wait_until_drained()
    assert get_peak_megabytes(worker) < MAX_MEGABYTES
    assert [record.content for record in gate.read_clean()] == [original.content]
    rejected_records.sort(key=lambda record: record.partition)
    quarantined_records = gate.read_quarantine()
    assert [record.origin for record in quarantined_records] == [record.position for record in rejected_records]
    assert len(quarantined_records[0].rules) == len(quarantined_records[-1].rules) == 500


def test_records_with_many_list_elements_are_routed_in_bounded_memory(environment):
    gate = environment.create_gate(LIST_RULES)
    producer = environment.broker.create_producer({"compression.type": "zstd"})
    sent_records = environment.broker.produce_records(gate.source, map(Record, make_list_documents()), producer)
    largest_records = [Record({"items": [{}] * element_count}) for element_count in (235_294, 2_000_000)]
    _, oversized_record = environment.broker.produce_records(gate.source, largest_records, producer)
    worker = environment.start_worker(gate)
    gate.wait_until_drained()
    assert get_peak_megabytes(worker) < MAX_MEGABYTES
    *invalid_records, last_record = gate.read_quarantine()
    assert [record.origin for record in invalid_records] == [record.position for record in sent_records[::10]]
    assert last_record.origin == oversized_record.position
    assert last_record.violations == {"decode": "more than 235,294 list elements"}
    assert len(gate.read_clean()) == 136


@pytest.mark.parametrize(
    ("document", "element_count"),
    [({"a": 1, "b": {}}, 0), ({"a": [[], [1], ["x", {"b": 1, "c": 2}]]}, 6), ({"[,": ["\\", '",[:', ""]}, 3)],
)
def test_list_elements_are_counted_without_object_members_or_text(document, element_count):
    assert count_list_elements(json.dumps(document, indent=1).encode()) == element_count


@pytest.mark.slow
def test_validation_of_records_that_fail_500_rules_uses_bounded_memory(environment):
    topics = create_validation_topics(environment)
    gate = environment.create_gate(WIDE_RULES, validation=topics)
    worker = environment.start_worker(gate).wait_until_ready()
    documents = [{"seq": seq} for seq in range(RECORD_COUNT)]
    response = post_to_gate(worker, gate, documents)
    assert response.status_code == 413
    assert "2,500,000 violations" in response.text
    first, *_, last = get_verdict(
        worker, gate, [make_complete_document(-1), *documents[:1500], make_complete_document(-1)]
    )
    assert first["valid"]
    assert [violation["rule"] for violation in last["violations"]] == ["seq.unique_within"]
    requests = [build_request_record(gate, Record(document)) for document in documents[:1500]]
    assert len(validate_over_kafka(environment, topics, requests)[-1]["violations"]) == 500
    assert get_peak_megabytes(worker) < MAX_MEGABYTES


def test_judge_returns_every_violation_in_bounded_memory(tmp_path):
    (rules_path := tmp_path / "rules.yaml").write_text(WIDE_RULES)
    output, peak_megabytes = run_and_measure(JUDGE_PROGRAM, rules_path, RECORD_COUNT)
    assert peak_megabytes < MAX_MEGABYTES
    assert int(output) == RECORD_COUNT * 500


@pytest.mark.parametrize("process_count", [1, 2])
@pytest.mark.slow
def test_check_writes_every_violation_in_bounded_memory(tmp_path, process_count):
    (rules_path := tmp_path / "rules.yaml").write_text(WIDE_RULES)
    (input_path := tmp_path / "input.jsonl").write_text("".join(f'{{"seq":{seq}}}\n' for seq in range(RECORD_COUNT)))
    output_path = tmp_path / "failing.jsonl"
    options = "--failing", output_path, "--processes", process_count
    _, peak_megabytes = run_and_measure(RUN_CLI, "check", rules_path, input_path, *options)
    assert peak_megabytes < MAX_MEGABYTES
    with output_path.open() as lines:
        assert [line.count(".required") for line in lines] == [500] * RECORD_COUNT
