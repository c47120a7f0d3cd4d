import pytest

from streamdq.core.sampling import hash_to_unit_interval
from tests.core.helpers import build_batch, build_engine, evaluate_batch, evaluate_in_batches

INVALID_RECORDS = [{"n": -index} for index in range(1, 2001)]
DUPLICATED_RECORDS = [{"id": index, "copy": copy} for copy in (1, 2) for index in range(2000)]


def test_the_hash_is_xxh3_64():
    assert hash_to_unit_interval([b""]).tolist() == [(0x2D06800538D394C2 >> 11) / 2**53]


def test_a_sampled_rule_checks_its_ratio_and_other_rules_check_all_records():
    engine = build_engine("{fields: {n: {min: 0}}, checks: {sampled: {sql: n > 0, sample: 10%}}}")
    counts = evaluate_batch(engine, build_batch(INVALID_RECORDS)).count_by_rule()
    assert counts["n.min"] == (2000, 2000)
    assert counts["sampled"][0] == counts["sampled"][1] == pytest.approx(200, abs=50)


def test_the_sample_does_not_depend_on_order_or_batch():
    rules = "fields: {n: {min: 0, sample: 10%}}"
    forward_messages = evaluate_in_batches(build_engine(rules), INVALID_RECORDS, 2000)
    reversed_messages = evaluate_in_batches(build_engine(rules), INVALID_RECORDS[::-1], 77)
    assert forward_messages == reversed_messages[::-1]


@pytest.mark.parametrize(("rule_sample", "gate_sample"), [(0.1, 1), (1, 0.1), (0.5, 0.1)])
def test_uniqueness_samples_by_id_so_both_copies_are_seen(rule_sample, gate_sample):
    engine = build_engine({"fields": {"id": {"unique_within": "1h", "sample": rule_sample}}}, gate_sample)
    counts = evaluate_batch(engine, build_batch(DUPLICATED_RECORDS)).count_by_rule()
    checked_count, duplicate_count = counts["id.unique_within"]
    assert checked_count == 2 * duplicate_count == pytest.approx(400, abs=100)


@pytest.mark.parametrize("rules", ["fields: {n: {min: 0}}", "fields: {n: {min: 0}, id: {unique_within: 1h}}"])
def test_a_sampled_gate_evaluates_its_ratio_of_decodable_and_undecodable_records(rules):
    malformed_values = [b"{%d" % index for index in range(2000)]
    verdicts = evaluate_batch(build_engine(rules, sample_ratio=0.1), build_batch([*INVALID_RECORDS, *malformed_values]))
    counts = verdicts.count_by_rule()
    evaluated_count, undecodable_count = counts["decode"]
    checked_count, failed_count = counts["n.min"]
    assert undecodable_count == pytest.approx(200, abs=50)
    assert checked_count == failed_count == pytest.approx(200, abs=50)
    assert evaluated_count == checked_count + undecodable_count
    assert evaluated_count == verdicts.evaluated.sum() == verdicts.compute_rejected_mask().sum()


def test_sampled_records_keep_their_positions():
    batch = build_batch(INVALID_RECORDS)
    sampled = build_engine("fields: {n: {min: 0}}", sample_ratio=0.1).evaluate_batch(batch).batch
    assert [batch.values[offset] for offset in sampled.offsets] == sampled.values != []
