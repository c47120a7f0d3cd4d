"""`variants` gives each type of record its own rules."""

import gc
import json
import random
import weakref
from collections import Counter
from itertools import compress

import numpy as np
import pytest

from streamdq.config.rules import load_rules
from streamdq.core.engine import Engine
from streamdq.core.errors import ConfigError, FileError
from streamdq.core.monitors.summary import Summarizer
from streamdq.formats.json.codec import JsonFormat
from streamdq.infra.claims.manager import format_claims_spec
from tests.core.helpers import (
    NOW_MS,
    build_batch,
    build_engine,
    evaluate_batch,
    evaluate_in_batches,
    extract_messages,
    get_failed_rules,
    get_failure_messages,
)
from tests.replay.fix_helpers import apply_fix

RULES = """
fields:
  type: {type: string}
  id: {type: integer, min: 1}
variants:
  by: type
  cases:
    impression:
      fields:
        price: {type: number, required: true}
      checks:
        covers_id: {sql: price >= id}
    click:
      fields:
        price: {type: string, one_of: [low, high]}
        id: {required: true, max: 10}
    heartbeat:
"""


def build_variants(cases, fields=None, **settings):
    return {"fields": fields or {}, "variants": {"by": "type", "cases": cases, **settings}}


def test_each_case_has_its_own_rules_and_types():
    records = [
        {"type": "click", "id": 1, "price": "low"},
        {"type": "impression", "id": 1, "price": 2},
        {"type": "impression"},
        {"type": "click", "id": 11, "price": 2},
        {"type": "impression", "id": 11, "price": 2},
        {"type": "heartbeat", "id": 0, "price": []},
    ]
    assert get_failure_messages(RULES, records) == [
        {},
        {},
        {"impression/price.required": "price is required"},
        {"click/price.type": "price is 2, not a string", "click/id.max": "id is 11, above the maximum of 10"},
        {"impression/covers_id": "price >= id is false: price is 2, id is 11"},
        {"id.min": "id is 0, below the minimum of 1"},
    ]


def test_record_without_a_case_fails_variants_and_gets_the_common_rules():
    records = [{"type": "view", "id": 0}, {}, {"type": None}, {"type": 7}, b"{", None]
    assert get_failed_rules(RULES, records) == [
        ["id.min", "variants"],
        ["variants"],
        ["variants"],
        ["type.type", "variants"],
        ["decode"],
        [],
    ]
    message = 'type is "view", not one of impression, click, heartbeat'
    assert get_failure_messages(RULES, records)[0]["variants"] == message


def test_on_fail_warn_applies_only_to_the_rule_variants():
    engine = build_engine(build_variants({"a": {"fields": {"x": {"required": True}}}}, on_fail="warn"))
    verdicts = evaluate_batch(engine, build_batch([{"type": "b"}, {"type": "a"}])).to_list()
    assert [(verdict.valid, verdict.violations[0]["rule"]) for verdict in verdicts] == [
        (True, "variants"),
        (False, "a/x.required"),
    ]


@pytest.mark.parametrize(
    ("declaration", "expected_cases"),
    [
        ("{type: integer}", ["1", None, None, None]),
        ("{type: string}", [None, "1", None, "true"]),
        ("{required: true}", ["1", "1", "true", "true"]),
    ],
)
def test_case_name_is_read_as_the_type_of_the_discriminator(tmp_path, declaration, expected_cases):
    case = "{fields: {x: {required: true}}}"
    cases = f"1: {case}" if "integer" in declaration else f"1: {case}, true: {case}"
    (tmp_path / "rules.yaml").write_text(f"fields: {{v: {declaration}}}\nvariants: {{by: v, cases: {{{cases}}}}}")
    engine = Engine(load_rules(tmp_path / "rules.yaml"), JsonFormat())
    messages = evaluate_in_batches(engine, [{"v": 1}, {"v": "1"}, {"v": True}, {"v": "true"}], 10)
    expected_rules = [f"{name}/x.required" if name else "variants" for name in expected_cases]
    assert [list(record_messages)[-1] for record_messages in messages] == expected_rules


def test_discriminator_in_a_header_is_unchecked_if_the_source_has_no_headers():
    rules = build_variants({"a": {"fields": {"x": {"required": True}, "$key": {"min": 5}}}}, by="$headers.type")
    headers = [None, [("type", b"a")], [("type", b"a")], [("type", b"\xff")], [("type", b"a")]]
    assert get_failed_rules(
        rules, [{}, {}, b"{", {}, {"x": 1}], headers=headers, keys=[b"1", b"9", b"1", b"1", b"1"]
    ) == [
        ["variants"],
        ["a/x.required"],
        ["decode"],
        ["variants"],
        ["a/$key.min"],
    ]
    [verdict] = evaluate_batch(build_engine(rules), build_batch([{}])).to_list()
    assert (verdict.valid, verdict.unchecked) == (True, ["variants", "a/x.required", "a/$key.type", "a/$key.min"])


def test_case_inherits_the_type_of_a_common_field_and_enforces_it_if_the_common_rule_only_warns():
    fields = {"at": {"unit": "s"}, "count": {"type": "number", "on_fail": "warn"}, "size": {"type": "number"}}
    case_fields = {"at": {"min": 100}, "count": {"min": 1}, "size": {"type": "integer"}}
    records = [{"type": "a", "at": 99, "count": "2", "size": 1.5}, {"type": "a", "at": "x"}, {"type": "b", "size": 1.5}]
    assert get_failed_rules(build_variants({"a": {"fields": case_fields}, "b": {}}, fields), records) == [
        ["count.type", "a/at.min", "a/count.type", "a/size.type"],
        ["at.type"],
        [],
    ]


@pytest.mark.parametrize(
    ("common_settings", "case_settings", "expected"),
    [
        ({"quoted": True}, {"scale": 2}, [[], ["a/x.type"], []]),
        ({"quoted": True, "scale": 3}, {"type": "decimal", "quoted": False}, [["a/x.type"], ["a/x.type"], []]),
        ({"quoted": True, "scale": 30}, {"quoted": True, "max": 1e-20}, [["a/x.max"]] * 3),
    ],
)
def test_case_inherits_the_decimal_settings_that_it_does_not_set(common_settings, case_settings, expected):
    rules = build_variants({"a": {"fields": {"x": case_settings}}}, {"x": common_settings})
    assert get_failed_rules(rules, [{"type": "a", "x": value} for value in ("1.20", "1.234", 1.2)]) == expected


def test_path_that_is_sensitive_in_one_case_is_hidden_in_every_record():
    cases = {"a": {"fields": {"user": {"sensitive": True}}}, "b": {"fields": {"user": {"max_length": 1}}}}
    rules = build_variants(cases, {"note": {"max_length": 1}})
    records = [{"type": name, "user": "alice@example.com", "note": "alice@example.com"} for name in "abc"]
    messages = get_failure_messages(rules, [*records, {"type": "alice@example.com", "user": "alice@example.com"}])
    assert messages[1]["b/user.max_length"] == "user is (hidden), longer than 1 character"
    assert messages[3]["variants"] == "type is (hidden), not one of a, b"
    assert "alice" not in str(messages)


def test_uniqueness_covers_only_its_case_and_is_part_of_the_claims_spec():
    case = {"fields": {"id": {"unique_within": "1h"}}}
    records = [{"type": name, "id": 1} for name in "abcabc"]
    rules = build_variants({"a": case, "b": case, "c": {}})
    expected_rules = [[], [], [], ["a/id.unique_within"], ["b/id.unique_within"], []]
    assert get_failed_rules(rules, records) == expected_rules
    id_engine = Engine(build_engine(rules).rules.select_unique_rules(), JsonFormat())
    assert id_engine.extract_ids(id_engine.decode_batch(build_batch(records))).rows.tolist() == [0, 1, 3, 4]
    rule_files = [
        case,
        build_variants({"a": case}),
        build_variants({"b": case}),
        build_variants({"a": case}, by="kind"),
    ]
    assert len({format_claims_spec([], build_engine(rule_file).rules) for rule_file in rule_files}) == 4


def test_python_check_and_json_schema_receive_only_the_records_of_their_case(tmp_path):
    (tmp_path / "checks.py").write_text("def check(record):\n    return record['size'] < 5 or f'{record[\"size\"]}'\n")
    (tmp_path / "schema.json").write_text('{"required": ["url"]}')
    cases = {
        "a": {"checks": {"small": {"python": f"{tmp_path}/checks.py:check"}}},
        "b": {"checks": {"shape": {"json_schema": f"{tmp_path}/schema.json"}}},
    }
    records = [{"type": "b"}, {"type": "a", "size": 1}, {"type": "b", "url": ""}, {"type": "a", "size": 7}]
    messages = get_failure_messages(build_variants(cases), records)
    assert list(map(list, messages)) == [["b/shape"], [], [], ["a/small"]]
    assert messages[3]["a/small"] == "7"


def test_tables_of_cases_are_freed_without_the_garbage_collector():
    engine = build_engine(RULES)
    verdicts = evaluate_batch(engine, build_batch([{"type": "impression"}]))
    reference = weakref.ref(engine.rules.cases[0].select_records(verdicts.table).table)
    gc.disable()
    try:
        del verdicts
        assert reference() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("fields", "by", "case", "expected_line", "expected_message"),
    [
        (
            "{}",
            "type",
            "a: {fields: {x: {mni: 1}}}",
            6,
            "variants.cases.a.fields.x.mni: unknown key; did you mean 'min'",
        ),
        ("{}", "type", "a: {monitors: {}}", 6, "variants.cases.a.monitors: unknown key"),
        ("{}", "type", "a: {checks: {c: {sql: other > 1}}}", 6, "SQL names 'other', which is not declared"),
        ("{}", "type", "a: {fields: {zip: {one_of: [02138]}}}", 6, "YAML drops a number's leading zero"),
        ("{}", "type", "a: {fields: {x: {min: 1}}, checks: {x.min: {sql: x > 1}}}", 6, "another rule has this name"),
        ("{}\nchecks: {variants: {field: x, min: 1}}", "type", "a:", 2, "another rule has this name"),
        ("{x: {type: string}}", "type", "a: {fields: {x: {type: integer}}}", 6, "common fields declare x as a string"),
        ("{x: {required: true}}", "type", "a: {fields: {x: {required: false}}}", 6, "x.required: cannot change"),
        ("{x: {min: 0}}", "type", "a: {fields: {x: {on_fail: warn}}}", 6, "x.on_fail: cannot change"),
        ("{x: {min: 0}}", "type", "a: {fields: {x: {when: x > 1}}}", 6, "x.when: cannot change"),
        ("{type: {type: integer}}", "type", "a:", 6, 'type is an integer, but "a" is not'),
        ("{type: {type: integer}}", "type", "+1:", 6, "is the same value as the case '1'"),
        ("{type: {one_of: ['1', click]}}", "type", "clik:", 6, "type.one_of does not allow; did you mean 'click'"),
        ("{type: {type: number}}", "type", "2:", 3, "must have type string, integer or boolean"),
        ("{}", "'tags[]'", "a:", 3, "cannot be in a list"),
        ("{}", "type", "a: {fields: {type: {sensitive: true}}}", 3, "type is sensitive"),
        ("{user: {sensitive: true}}", "user.kind", "a:", 3, "user.kind is sensitive"),
        ("{}\nevent_time: other", "type", "a: {fields: {other: {unit: s}}}", 2, "different types in the cases 1 and a"),
    ],
)
def test_load_error_has_the_line_number(tmp_path, fields, by, case, expected_line, expected_message):
    path = tmp_path / "rules.yaml"
    path.write_text(
        f"fields: {fields}\nvariants:\n  by: {by}\n  cases:\n    1: {{fields: {{other: {{min: 1}}}}}}\n    {case}"
    )
    with pytest.raises(FileError) as caught:
        load_rules(path)
    assert str(caught.value).startswith(f"{path}:{expected_line}:")
    assert expected_message in str(caught.value)


def test_monitor_measures_the_field_of_a_case_only_in_that_case():
    rules = build_variants({"a": {"fields": {"price": {"type": "number"}}}, "b": {}})
    rules["monitors"] = {
        "total": {"measure": "sum", "field": "price", "window": "1m", "max": 1},
        "nulls": {"measure": "null_rate", "field": "price", "window": "1m", "max": 1},
        "failures": {"measure": "fail_rate", "rule": "a/price.type", "window": "1m", "max": 1},
    }
    engine = build_engine(rules)
    records = [{"type": "a", "price": 2}, {"type": "a", "price": "x"}, {"type": "b", "price": 5}, {"type": "b"}]
    summarizer = Summarizer(engine.evaluate_batch(build_batch(records)), None, NOW_MS)
    statistics = [summarizer.summarize_batch(monitor).aggregates.stats.tolist() for monitor in engine.rules.monitors]
    assert statistics == [[[1], [2]], [[2], [1]], [[2], [1]]]


@pytest.mark.parametrize("settings", ["measure: sum, field: price", "measure: count, by: price"])
def test_monitor_on_a_field_with_mixed_types_is_refused(settings):
    with pytest.raises(ConfigError, match="price has different types in the cases impression and click"):
        build_engine(RULES + f"monitors: {{total: {{{settings}, window: 1m, max: 1}}}}")


ASSIGNMENT_VALUES = [
    b'{"type":"impression","id":1,"price":-2}',
    b'{"type":"click","id":1,"price":"LOW"}',
    b'{"type":"click","id":1}',
    b'{"type":"heartbeat","id":1,"price":[]}',
    b'{"type":"view","id":1}',
]


@pytest.mark.parametrize(
    ("assignment", "expected_changes"),
    [
        ("price = abs(price)", {0: {"price": 2}}),
        ("price = lower(coalesce(price, 'high'))", {1: {"price": "low"}, 2: {"price": "high"}}),
        ("id = length(price) + 1, price = 5", {0: {"price": 5}, 1: {"id": 4}, 2: {"id": None}}),
        ("url = coalesce(url, 'none')", {1: {"url": "none"}, 2: {"url": "none"}}),
        ("id = 2", {row: {"id": 2} for row in range(5)}),
    ],
)
def test_assignment_applies_only_to_the_cases_of_its_fields(assignment, expected_changes):
    rules = RULES.replace("    heartbeat:", "        url: {type: string}\n    heartbeat:")
    expected = [json.loads(value) | expected_changes.get(row, {}) for row, value in enumerate(ASSIGNMENT_VALUES)]
    assert list(map(json.loads, apply_fix(assignment, *ASSIGNMENT_VALUES, rules=rules))) == expected
    verdicts = build_engine(f'{rules}transform: ["{assignment}"]').evaluate_batch(build_batch(ASSIGNMENT_VALUES))
    assert list(map(json.loads, verdicts.table.batch.values)) == expected
    assert not verdicts.outcomes["transform"].failed.any()


def test_assignment_that_is_valid_in_no_case_is_refused():
    with pytest.raises(ConfigError, match="in the case impression: price must be a number"):
        apply_fix("price = true", rules=RULES)
    rules = RULES.replace("    heartbeat:", "    heartbeat: {fields: {load: {type: number}}}")
    with pytest.raises(ConfigError, match="no case declares all of load, price"):
        apply_fix("load = price", rules=rules)


def test_assignment_uses_the_case_that_an_earlier_transform_selects():
    rules = RULES + "transform: [type = lower(type), price = abs(price)]"
    assert get_failed_rules(rules, [{"type": "IMPRESSION", "id": 1, "price": -2}]) == [[]]


def test_number_that_only_another_case_reads_is_not_decoded():
    cases = {"a": {"fields": {"x": {"type": "decimal"}}}, "b": {"fields": {"y": {"type": "number"}}}}
    values = [b'{"type":"a","x":0.1,"y":1e999}', b'{"type":"b","y":1e999}', b'{"type":1e999}', b'{"type":"b"', b""]
    assert get_failed_rules(build_variants(cases), values) == [[], *[["decode"]] * 4]


def test_number_of_cases_and_their_fields_is_limited():
    cases = {str(index): {"fields": {"x": {"min": index}}} for index in range(200)}
    records = [{"type": 199, "x": 198}, {"type": "198", "x": 198}, {"type": 200}]
    assert get_failed_rules(build_variants(cases), records) == [["199/x.min"], [], ["variants"]]
    with pytest.raises(ValueError, match="at most 200 items"):
        build_engine(build_variants(cases | {"200": {}}))
    case = {"fields": {f"field_{index}": {} for index in range(1001)}}
    with pytest.raises(ConfigError, match="more than 2,000 fields"):
        build_engine(build_variants({"a": case, "b": case}))


def test_many_cases_do_not_shrink_a_batch():
    case = {"fields": {f"field_{index}": {"min": 0} for index in range(10)}}
    engine = build_engine(build_variants({f"case_{index}": case for index in range(10)}))
    assert engine.compute_row_ranges(build_batch([{}] * 12_000)) == [range(12_000)]


def test_large_batch_with_many_paths_gets_the_verdicts_of_small_batches():
    cases = {
        name: {"fields": {f"{name}_{index}": {"type": "decimal", "max": 0.1, "required": True} for index in range(8)}}
        for name in "abc"
    }
    generator, engine = random.Random(0), build_engine(build_variants(cases))
    values = ["0.1", "0.10000000000000001", "null", '"x"']
    records = [
        f'{{"{name}_{generator.randrange(8)}": {generator.choice(values)}, "type": "{name}"}}'.encode()
        for name in generator.choices("abcd", k=600)
    ] + [None, b"{"]
    assert evaluate_in_batches(engine, records, 1000) == evaluate_in_batches(engine, records, 200)


FIELD_CHOICES = [
    {"required": True},
    {"type": "integer", "min": 1, "required": True},
    {"type": "number", "max": 2, "sample": 0.5},
    {"type": "decimal", "max": 0.1},
    {"type": "string", "one_of": ["a", "b"], "on_fail": "warn"},
    {"min_length": 2, "when": "level > 1"},
    {"unit": "ms", "max_delay": "1s"},
]
ID_CHOICES = [{"unique_within": "1s"}, {"type": "integer", "unique_within": "1h", "when": "level = 1"}]
CHECK_CHOICES = [
    {"sql": "level < 3", "sample": 0.7},
    {"fields": ["level", "x"], "max_count": 2, "within": "2s"},
    {"field": "tags[]", "one_of": [1, 2], "when": "level <> 2"},
    {"field": "$headers.trace", "required": True},
]
VALUES = [None, 0, 1, 2, 3, 1.5, 0.1, "a", "bc", True, [], {}, NOW_MS]


def generate_case(generator):
    paths = generator.sample(["x", "y", "inner.z", "items[].size", "$key"], generator.randint(0, 4))
    fields = {path: generator.choice(FIELD_CHOICES) for path in paths}
    fields |= {"id": generator.choice(ID_CHOICES)} if generator.random() < 0.5 else {}
    checks = generator.sample(CHECK_CHOICES, generator.randint(0, 3))
    return {"fields": fields, "checks": {f"check_{index}": check for index, check in enumerate(checks)}}


def generate_record(generator):
    def choose_value():
        return generator.choice(VALUES)

    record = {name: choose_value() for name in ("x", "y", "id") if generator.random() < 0.9}
    record["inner"] = {"z": choose_value()} if generator.random() < 0.8 else choose_value()
    record["items"] = [{"size": choose_value()} for _ in range(generator.randrange(3))]
    record["tags"] = [generator.randint(1, 3) for _ in range(generator.randrange(3))]
    return record | {"type": generator.choice("aabbcx"), "level": generator.randrange(4)}


@pytest.mark.parametrize("seed", range(20))
def test_variants_equal_a_separate_rule_file_for_each_case(seed):
    generator = random.Random(seed)
    common_fields = {"level": {"type": "integer", "min": 1}}
    cases = {name: generate_case(generator) for name in "abcd"}
    records = [generate_record(generator) for _ in range(120)]
    batch = build_batch(
        records,
        timestamps=[NOW_MS + generator.randrange(5000) for _ in records],
        keys=[generator.choice([None, b"1", b"a", b"\xff"]) for _ in records],
        headers=[generator.choice([None, [("trace", b"1")]]) for _ in records],
    )
    verdicts = evaluate_batch(build_engine(build_variants(cases, common_fields)), batch)
    messages, counts = extract_messages(verdicts), verdicts.count_by_rule()
    assert counts["variants"] == (len(records), Counter(record["type"] for record in records)["x"])
    for name, case in cases.items():
        row_mask = np.array([record["type"] == name for record in records])
        engine = build_engine(case | {"fields": common_fields | case["fields"]})
        expected = evaluate_batch(engine, batch.filter_rows(row_mask))
        assert [
            {rule.removeprefix(f"{name}/"): message for rule, message in record_messages.items()}
            for record_messages in compress(messages, row_mask)
        ] == extract_messages(expected)
        assert verdicts.compute_rejected_mask()[row_mask].tolist() == expected.compute_rejected_mask().tolist()
        for rule, expected_counts in expected.count_by_rule().items():
            assert rule in counts or counts[f"{name}/{rule}"] == expected_counts
