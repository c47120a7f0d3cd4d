"""A large batch with many fields is decoded to columns. It must get the same results as its documents."""

import random

import pytest

from streamdq.core.batch import Batch
from streamdq.core.columnar import JsonColumns
from tests.core.helpers import build_engine, extract_messages

RECORD_COUNT, SLICE_SIZE = 600, 300
STRINGS = ['"abc"', '""', '"é\\n\\""', '"12"', '"2026-01-01T00:00:00.123456789Z"', '"10.0.0.1"', '"x 10.0.0.1"']
INTEGERS = ["0", "-1", "7", "1767225600000", "9007199254740993", str(2**63 - 1), str(-(2**63))]
FLOATS = ["1.5", "3.0", "3.0000000000000001", "9007199254740993.5", "1e3"]
VALUE_POOLS = [
    STRINGS,
    INTEGERS,
    FLOATS,
    [],
    [*INTEGERS, str(2**63), str(10**40)],
    [*INTEGERS, "true"],
    [*STRINGS, *INTEGERS, *FLOATS, "false", "[1.10]", '{"a":0.30000000000000001}'],
]
FIELD_RULES = [
    {"type": "string", "max_length": 3},
    {"type": "integer", "min": 0},
    {"type": "number", "max": 5, "unique_within": "1h"},
    {"type": "decimal", "min": 2},
    {"type": "timestamp", "max": "2025-01-01T00:00:00Z"},
    {"type": "timestamp", "unit": "ms"},
    {"type": "boolean"},
    {"type": "list"},
    {"type": "object"},
    {"unique_within": "1h"},
]
MEMBER_NAMES = [f"field_{index}" for index in range(2 * len(FIELD_RULES))]
INVALID_VALUES = [None, b"", b"[]", b'{"field_0":', b'{"other":"\xff"}', b'{"other":' + b"[" * 600 + b"]" * 600 + b"}"]


def build_rules(generator):
    fields = {name: rule | {"required": True} for name, rule in zip(MEMBER_NAMES, 2 * FIELD_RULES, strict=True)}
    return {
        "fields": fields
        | {
            "device.id": generator.choice(FIELD_RULES),
            "device.ip": {"type": "string", "sensitive": True},
            "bids[].price": generator.choice(FIELD_RULES[:2] + FIELD_RULES[3:-1]),
            "$key": {"type": "string", "required": True},
        },
        "checks": {"sum": {"sql": "field_1 + field_3 > field_11"}},
    }


def generate_values(generator):
    pools = {name: [*generator.choice(VALUE_POOLS), "null"] for name in [*MEMBER_NAMES, "id", "price"]}
    has_invalid_parents = generator.random() < 0.5
    for _ in range(RECORD_COUNT):
        members = {name: generator.choice(pools[name]) for name in MEMBER_NAMES}
        members["device"] = f'{{"id":{generator.choice(pools["id"])},"ip":"10.0.0.1"}}'
        members["device.id"] = generator.choice(pools["id"])
        prices = generator.choices(pools["price"], k=generator.randrange(3))
        members["bids"] = "[" + ",".join(f'{{"price":{price}}}' for price in prices) + "]"
        if has_invalid_parents and generator.random() < 0.1:
            members[generator.choice(["device", "bids"])] = "1"
        text = ",".join(f'"{name}":{value}' for name, value in members.items() if generator.random() < 0.9)
        yield generator.choice(INVALID_VALUES) if generator.random() < 0.05 else f"{{{text}}}".encode()


def evaluate_values(engine, values):
    """Return the verdicts, and the messages, checked rules and ids of each record."""
    verdicts = engine.evaluate_batch(Batch(values, keys=[b"key"] * len(values)))
    ids = engine.extract_ids(verdicts)
    return verdicts, [
        (
            messages,
            [outcome.checked[row] for outcome in verdicts.outcomes.values()],
            ids.digests[ids.rows == row].tolist(),
        )
        for row, messages in enumerate(extract_messages(verdicts))
    ]


@pytest.mark.parametrize("seed", range(8))
def test_columns_give_the_same_results_as_documents(seed):
    generator = random.Random(seed)
    engine, values = build_engine(build_rules(generator)), list(generate_values(generator))
    verdicts, results = evaluate_values(engine, values)
    assert isinstance(verdicts.table.documents, JsonColumns)
    for start in range(0, RECORD_COUNT, SLICE_SIZE):
        slice_verdicts, expected_results = evaluate_values(engine, values[start : start + SLICE_SIZE])
        assert not isinstance(slice_verdicts.table.documents, JsonColumns)
        assert results[start : start + SLICE_SIZE] == expected_results
    assert "_documents" not in vars(verdicts.table.documents), "the batch was decoded twice"


def test_a_large_batch_is_evaluated_if_a_field_name_needs_an_escape():
    engine = build_engine({"fields": {name: {"type": "integer"} for name in [*MEMBER_NAMES, "a\\b"]}})
    verdicts = engine.evaluate_batch(Batch([rb'{"a\\b":"x"}'] * RECORD_COUNT))
    assert verdicts.compute_rejected_mask().all()
