from streamdq.core.rule_counts import RuleCounts
from tests.core.helpers import build_batch, build_engine, evaluate_batch

RULES = "fields: {price: {min: 0}}"


def test_merged_counts_equal_the_counts_of_one_batch():
    engine, records = build_engine(RULES), [{"price": 1}, {"price": 2}, {"price": -1}, {"price": -2}, {"price": 3}]
    merged_counts = RuleCounts.from_rules(engine.rules)

    for chunk in (records[:2], records[2:3], records[3:]):
        merged_counts.merge_counts(RuleCounts.from_verdicts(evaluate_batch(engine, build_batch(chunk))))

    assert merged_counts == RuleCounts.from_verdicts(evaluate_batch(engine, build_batch(records)))
    assert merged_counts.outcome_counts == {"clean": 3, "quarantined": 2, "skipped": 0}
    assert merged_counts.failed_counts == {"price.min": 2}


def test_records_removed_by_sampling_count_as_skipped():
    verdicts = evaluate_batch(build_engine(RULES), build_batch([{"price": 1}, {"price": -1}]))

    counts = RuleCounts.from_verdicts(verdicts, record_count=10)

    assert counts.outcome_counts == {"clean": 1, "quarantined": 1, "skipped": 8}
    assert counts.record_count == 10
