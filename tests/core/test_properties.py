import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import oracle
from tests.core.helpers import build_engine, evaluate_in_batches, get_failure_messages

ALL_FEATURES_RULES = """
fields:
  id: {unique_within: 1h, required: true}
  at: {type: timestamp, unit: s, max_delay: 1m, max_future: 1m}
  day: {type: timestamp}
  count: {type: integer, min: 0.5}
  price: {type: number, unique_within: 1h}
  code: {type: string, format: date}
  device: {type: object}
  device.ip: {format: ipv6}
  items[].size: {type: number, when: 'count > 0', min: 0}
  items[][]: {required: true}
  $key: {unique_within: 1h}
  $headers.n: {type: integer}
  $headers.l: {type: list}
checks:
  sums: {sql: 'count * count / price > cast(code as int) or items[].size < sqrt(price)'}
  times: {sql: "day + interval '1 month' > at and $key <> strftime(day, '%Y')"}
"""
json_values = st.recursive(
    st.none() | st.booleans() | st.integers(-(10**45), 10**45) | st.floats() | st.text(st.characters(), max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["ip", "size"]), inner),
    max_leaves=5,
)
field_names = st.sampled_from(["id", "at", "day", "count", "price", "code", "device", "device.ip", "items"])
record_values = st.none() | st.binary() | st.dictionaries(field_names, json_values)
envelope_bytes = st.none() | st.binary(max_size=4) | st.sampled_from([b"1e999", b"9" * 5000, b"[" * 5000, b"[1e999]"])


@pytest.mark.parametrize(("batch_size", "document_count"), [(1, 150), (7, 700), (100, 3000), (3000, 3000)])
def test_the_engine_matches_the_oracle_at_any_batch_size(batch_size, document_count):
    documents = oracle.generate_documents(seed=batch_size, document_count=document_count)
    record_messages = evaluate_in_batches(build_engine(oracle.RULES), documents, batch_size)
    assert list(map(set, record_messages)) == oracle.compute_expected_failures(documents)


def test_generated_documents_cover_every_rule_and_include_valid_ones():
    verdicts = oracle.compute_expected_failures(oracle.generate_documents(seed=100, document_count=3000))
    assert set().union(*verdicts) == set(build_engine(oracle.RULES).rules.names) - {"decode"}
    assert set() in verdicts


@given(st.lists(st.tuples(record_values, envelope_bytes, st.integers(-(2**63), 2**63 - 1)), max_size=20))
def test_any_record_gets_a_verdict(records):
    envelope_values = [envelope_value for _, envelope_value, _ in records]
    record_messages = get_failure_messages(
        ALL_FEATURES_RULES,
        [value for value, _, _ in records],
        keys=envelope_values,
        headers=[[("n", envelope_value), ("l", envelope_value)] for envelope_value in envelope_values],
        timestamps=[timestamp_ms for _, _, timestamp_ms in records],
    )
    assert len(json.loads(json.dumps(record_messages, ensure_ascii=False).encode())) == len(records)


def test_corrupted_records_get_the_same_verdicts_at_any_batch_size():
    rng, corrupted_values = random.Random(1), []
    for document in oracle.generate_documents(seed=1, document_count=3000):
        value = bytearray(json.dumps(document).encode())
        offset = rng.randrange(len(value))
        replacement = rng.choice([b"", b"9" * 30, b"e9", b"-", b"\\u0000", rng.randbytes(1)])
        value[offset : offset + rng.randrange(3)] = replacement
        corrupted_values.append(bytes(value))
    engine = build_engine(ALL_FEATURES_RULES)
    single_batch_messages = evaluate_in_batches(engine, corrupted_values, len(corrupted_values))
    assert evaluate_in_batches(engine, corrupted_values, 61) == single_batch_messages
    assert 0 < sum("decode" in record_messages for record_messages in single_batch_messages) < len(corrupted_values)
