import csv
import random
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st


def generate_events(event_count, seed=0, names=("impression", "click", "conversion")):
    rng = random.Random(seed)
    for n in range(event_count):
        index = rng.choices(range(3), [6, 3, 2])[0]
        case_fields = [
            {"price": rng.uniform(0.1, 9), "device": {"ip": f"10.0.0.{n % 250}"}},
            {"impression_id": f"i{n}", "payload": {"value": "button"}},
            {"payload": {"value": rng.uniform(1, 99)}, "items": [{"sku": f"s{n}"}]},
        ]
        yield {"type": names[index], "id": f"{seed}-{n}"} | case_fields[index]


@pytest.mark.parametrize("is_sorted", [False, True])
def test_each_event_type_gets_its_own_fields(cli, is_sorted):
    events = sorted(generate_events(1200), key=lambda event: is_sorted and event["type"], reverse=True)
    draft = cli.suggest_rules(cli.write("events.jsonl", events))
    assert list(draft["fields"]) == ["type", "id"]
    assert draft["variants"]["by"] == "type"
    assert {name: sorted(case["fields"]) for name, case in draft["variants"]["cases"].items()} == {
        "impression": ["device.ip", "price"],
        "click": ["impression_id", "payload.value"],
        "conversion": ["items", "items[].sku", "payload.value"],
    }
    assert cli.get_failed_rules(*generate_events(500, seed=1)) == set()
    faults = [
        {"type": "impression", "device": {"ip": "10.0.0.1"}},
        {"type": "impression", "device": {"ip": "10.0.0.1"}, "price": -1},
        {"type": "conversion", "payload": {"value": "button"}, "items": [{"sku": "s"}]},
        {"type": "conversion", "payload": {"value": 1e6}, "items": [{"sku": "s"}]},
        {"type": "view"},
    ]
    assert cli.get_failed_rules(*(fault | {"id": str(n)} for n, fault in enumerate(faults))) == {
        "impression/price.required",
        "price.range",
        "conversion/payload.value.type",
        "conversion/payload.value.range",
        "variants",
    }
    assert cli.check_source(cli.write("new.jsonl", [{"type": "view", "id": "1"}]))["quarantined"] == 0


def test_a_field_that_is_sensitive_in_one_case_is_hidden_in_every_record(cli):
    cli.suggest_rules(cli.write("events.jsonl", generate_events(1200)), "--sensitive", "impression_id")
    record = {"device": {"ip": "SECRET"}, "impression_id": "SECRET"}
    source = cli.write("a.jsonl", [record | {"type": "view"}, record | {"type": "conversion"}])
    cli.run("check", "draft.yaml", source, "--failing", "failing.jsonl")
    failing_text = Path("failing.jsonl").read_text()
    assert (failing_text.count("\n"), "SECRET" in failing_text) == (2, False)


def test_a_csv_table_gets_variants(cli):
    with Path("events.csv").open("w") as file:
        rows = [["sale", n + 0.5, ""] if n % 2 else ["note", "", f"text {n}"] for n in range(300)]
        csv.writer(file).writerows([["kind", "price", "text"], *rows])
    cases = cli.suggest_rules("events.csv")["variants"]["cases"]
    assert cases["sale"] == {"fields": {"price": {"type": "number", "required": True}}}
    assert cli.check_source("events.csv")["quarantined"] == 0


def test_a_uniform_shape_gets_no_variants(cli):
    rng = random.Random(0)
    records = [{"type": rng.choice("abc"), "note": rng.choice([None, "text"])} for _ in range(600)]
    assert "variants" not in cli.suggest_rules(cli.write("a.jsonl", records))


def test_a_type_field_with_unseen_or_missing_values_gets_no_variants(cli):
    for other_types in ([f"rare_{n}" for n in range(5)], [None] * 5):
        events = [*generate_events(600), *({"type": name} for name in other_types)]
        assert "variants" not in cli.suggest_rules(cli.write("a.jsonl", events))


@pytest.mark.parametrize(("name", "options"), [("SECRET@example.com", []), ("SECRET", ["--sensitive", "type"])])
def test_a_sensitive_value_does_not_name_a_case(cli, name, options):
    events = generate_events(600, names=("impression", "click", name))
    assert "variants" not in cli.suggest_rules(cli.write("a.jsonl", events), *options)
    assert "SECRET" not in cli.draft_text


CASE_NAMES = st.sampled_from(["a", "a/b", "null", "true", "1", "", " ", "${HOME}", "<<", "a: #b", "é\n", 0, 7])
VALUES = st.sampled_from([None, 1, 1.5, True, "x", "2026-01-01", [], [1], {}, {"a": 1}, {"a": "x"}, [{"a": None}]])


@settings(max_examples=15, suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(CASE_NAMES, st.dictionaries(st.sampled_from("pq"), VALUES)), min_size=2, max_size=4))
def test_a_draft_with_any_cases_is_valid_and_flags_none_of_its_own_records(cli, shapes):
    records = [{"type": name} | fields for name, fields in shapes]
    cli.suggest_rules(cli.write("any.jsonl", records * 100))
    assert cli.get_failed_rules(*records) == set(), cli.draft_text
