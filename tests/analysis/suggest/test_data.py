import csv
import json
import random
from contextlib import closing
from pathlib import Path
from uuid import UUID

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.harness import Broker, Record, get_now_ms

START_MS = 1_767_225_600_000


def generate_orders(first_index, order_count, start_ms=START_MS):
    """Yield orders whose timestamps and serial numbers increase with the index."""
    for n in range(first_index, first_index + order_count):
        rng = random.Random(n)
        order = {
            "user_id": str(UUID(int=rng.getrandbits(128))),
            "event_id": str(UUID(int=rng.getrandbits(128))),
            "serial": n,
            "updated_at": start_ms + 100 * n + 5000,
            "created_at": start_ms + 100 * n,
            "month": 1 + n // 1000,
            "price": round(rng.lognormvariate(1, 1), 2),
            "change": rng.gauss(0, 3),
            "currency": rng.choice(["USD", "EUR", "NO"]),
            "status_code": rng.choice([200, 404]),
            "contact": f"user{n % 3}@example.com",
            "auth": {"password": "hunter2", "pin_token": 4711},
            "lines": [{"count": rng.randint(1, 9)} for _ in range(rng.randint(0, 2))],
            "never": None,
        }
        yield order | ({"coupon": {"percent": rng.randint(5, 50)}} if n % 4 else {})


@pytest.fixture
def orders_draft(cli):
    return cli.suggest_rules(cli.write("orders.jsonl", generate_orders(0, 1000)))


def test_a_draft_passes_later_records_and_catches_faults(cli, orders_draft):
    assert cli.get_failed_rules(*generate_orders(1000, 1000), *generate_orders(11_000, 10)) == set()
    faults = {
        "price.type": {"price": "3"},
        "currency.required": {"currency": None},
        "currency.one_of": {"currency": "XXX"},
        "status_code.one_of": {"status_code": 7},
        "price.range": {"price": -1},
        "change.range": {"change": 1e6},
        "lines[].count.range": {"lines": [{"count": 10_000}]},
        "coupon.percent.required": {"coupon": {}},
        "serial.min": {"serial": -1},
        "user_id.format": {"user_id": "me"},
        "created_at.range": {"created_at": START_MS // 1000},
    }
    valid_record = next(generate_orders(5000, 1))
    for rule, fault in faults.items():
        assert cli.get_failed_rules(valid_record | fault) == {rule}
    assert cli.get_failed_rules(valid_record, valid_record) == {"event_id.unique_within"}


def test_heuristic_rules_only_warn_and_every_rule_has_a_comment(cli, orders_draft):
    assert orders_draft["event_time"] == "created_at"
    assert {check["on_fail"] for check in orders_draft["checks"].values()} == {"warn"}
    assert not any("on_fail" in field for field in orders_draft["fields"].values())
    assert list(orders_draft["monitors"]) == ["rejects", "traffic", "mean_price"]
    assert [line for line in cli.draft_text.splitlines() if line.startswith("  ") and "  # " not in line] == []
    assert "never: never had a value" in cli.draft_comments


def test_sensitive_values_are_not_quoted(cli, orders_draft):
    def get_sensitive_paths(draft):
        return {path for path, field in draft["fields"].items() if field.get("sensitive")}

    assert get_sensitive_paths(orders_draft) == {"contact", "auth.password", "auth.pin_token"}
    assert [secret for secret in ("example.com", "hunter2", "4,711", "4711") if secret in cli.draft_text] == []
    draft_with_sensitive_flags = cli.suggest_rules("orders.jsonl", "--sensitive", "currency", "--sensitive", "coupon")
    assert get_sensitive_paths(draft_with_sensitive_flags) - get_sensitive_paths(orders_draft) == {"currency", "coupon"}
    assert "USD" not in cli.draft_text
    assert "did you mean 'currency'" in cli.get_suggest_error("orders.jsonl", "--sensitive", "curency")


def test_outliers_in_the_sample_do_not_widen_the_rules(cli):
    records = [{"amount": 1 + n % 50, "name": f"n{n}", "mixed": n if n % 2 else "x"} for n in range(3000)]
    faults = [{"amount": -5}, {"amount": 10**9}, {"amount": "7"}, {"name": None}]
    invalid_records = [records[0] | fault for fault in faults]
    lines = "".join(json.dumps(record) + "\n" for record in records + invalid_records)
    cli.suggest_rules(cli.write("outliers.jsonl", lines + "{\n"))
    expected = ["amount.range", "amount.range", "amount.type", "name.required"]
    assert [cli.get_failed_rules(record) for record in invalid_records] == [{rule} for rule in expected]
    assert "mixed: no type fits" in cli.draft_comments
    assert "1 record did not decode" in cli.draft_comments


def test_an_object_with_mixed_types_does_not_quarantine_through_its_members(cli):
    cli.suggest_rules(cli.write("users.jsonl", [{"user": {"age": 30}}] * 200 + [{"user": "anonymous"}]))
    report = cli.check_source("users.jsonl")
    assert (report["rules"]["user.type"]["failed"], report["quarantined"]) == (1, 0)


def test_a_growing_value_set_gets_no_one_of_rule(cli):
    records = [{"tag": f"t{n}" if n < 5 else "common", "side": "ab"[n % 2]} for n in range(500)]
    assert list(cli.suggest_rules(cli.write("tags.jsonl", records))["checks"]) == ["side.one_of"]
    assert "tag: no one_of" in cli.draft_comments


def test_a_long_tail_without_singletons_gets_no_one_of_rule(cli):
    counts = {"a": 400, "b": 80, "c": 11, "d": 3, "e": 2, "f": 2, "g": 2}
    tags = [tag for tag, count in counts.items() for _ in range(count)]
    random.Random(0).shuffle(tags)
    assert "checks" not in cli.suggest_rules(cli.write("tags.jsonl", [{"tag": tag} for tag in tags]))


def test_sorted_constant_and_free_form_text_gets_no_one_of_rule(cli):
    rng = random.Random(0)
    records = [
        {"region": f"r{n // 300}", "rack": "r1", "currency": "USD"}
        | {name: rng.choice("abc") for name in ("side", "site_id", "domain")}
        for n in range(1000)
    ]
    assert list(cli.suggest_rules(cli.write("a.jsonl", records))["checks"]) == ["currency.one_of", "side.one_of"]


def test_bounds_match_the_meaning_of_a_number(cli):
    rng = random.Random(0)
    records = [
        {
            "yob": rng.randint(1950, 2005),
            "built": rng.randint(1950, 2005),
            "zone_id": rng.randint(1, 260),
            "width": rng.choice([300, 728]),
            "bidfloor": -1 if n % 100 == 0 else rng.uniform(0.1, 3),
            "refund_amount": -1 if n % 100 == 0 else rng.uniform(0.1, 3),
        }
        for n in range(1000)
    ]
    draft = cli.suggest_rules(cli.write("a.jsonl", records))
    assert {check["field"]: (check["min"], check["max"]) for check in draft["checks"].values()} == {
        "yob": (1800, 2100),
        "bidfloor": (0, 20),
        "refund_amount": (-5, 20),
    }
    assert [path for path, field in draft["fields"].items() if field.get("min") == 0] == ["built", "zone_id", "width"]


def generate_sparse_requests():
    for n in range(400):
        extensions = {f"option_{index}": index for index in range(40) if n % (index + 3) == 0}
        request = {"id": f"r{n}", "imp": [{"price": n / 10, "slot": {"code": "top"}}], "ext": extensions}
        yield request | ({"debug": {"user": {"email": "ada@example.com"}, "trace": {"depth": 1}}} if n == 7 else {})


def test_rare_fields_are_summarized_unless_they_are_sensitive(cli):
    fields = cli.suggest_rules(cli.write("requests.jsonl", generate_sparse_requests()))["fields"]
    options = [f"ext.option_{index}" for index in range(8)]
    assert list(fields) == ["id", "imp", "imp[].price", "imp[].slot.code", "ext", *options, "debug.user.email"]
    assert fields["debug.user.email"] == {"sensitive": True}
    assert "and 25 more: optional or rare; --all-fields" in cli.draft_comments

    assert cli.suggest_rules("requests.jsonl", "--sensitive", "debug.trace")["fields"]["debug.trace"]["sensitive"]
    assert {"ext.option_39", "debug.trace.depth"} < set(cli.suggest_rules("requests.jsonl", "--all-fields")["fields"])


@pytest.mark.parametrize("imp", [None, [], {}, [None], [7], [{"price": 1}], [{"price": 1, "slot": "top"}]])
def test_a_container_without_its_own_entry_is_still_enforced(cli, imp):
    cli.suggest_rules(cli.write("requests.jsonl", generate_sparse_requests()))
    valid_record = next(generate_sparse_requests())
    report = cli.check_source(cli.write("a.jsonl", [valid_record, valid_record | {"id": "other", "imp": imp}]))
    assert report["quarantined"] == 1


def test_a_table_is_read_as_check_reads_it(cli):
    with Path("sales.csv").open("w") as file:
        rows = [[n, f"{n % 28 + 1:02}.01.2026", f"{n},50", f"{n:05}", "true", f"${{X{n % 2}}}"] for n in range(12, 212)]
        csv.writer(file, delimiter=";").writerows([["", "Sold on", "net.price", "zip", "paid", "a: #b"], *rows])
    fields = cli.suggest_rules("sales.csv")["fields"]
    assert [field["type"] for field in fields.values()] == ["timestamp", "number", "string", "boolean", "string"]
    report = cli.check_source("sales.csv")
    assert report["rules"]["a: #b.one_of"] == {"checked": 200, "failed": 0}
    assert not any(rule["failed"] for rule in report["rules"].values())


SPECIAL_NAMES = ["id", "time", "lat", "price", "a.b", "$key", "", "x[]", '"', "order", "<<"]
NAMES = st.sampled_from(SPECIAL_NAMES) | st.text(max_size=3)
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(max_size=5)
    | st.sampled_from([START_MS, 10**40, "2026-01-01", "0001-01-01", "9999-12-31T23:59:59Z", "${HOME}"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=5,
)


@settings(max_examples=25, suppress_health_check=list(HealthCheck))
@given(st.lists(st.dictionaries(NAMES, VALUES, max_size=4), min_size=1, max_size=3))
def test_a_draft_is_valid_and_flags_none_of_its_own_records(cli, records):
    cli.suggest_rules(cli.write("any.jsonl", records * 100))
    assert cli.get_failed_rules(*records) == set(), cli.draft_text


def test_a_source_without_records_is_rejected(cli):
    assert "no readable record" in cli.get_suggest_error(cli.write("empty.jsonl", ""))
    assert "--table is for" in cli.get_suggest_error("empty.jsonl", "--table", "t")


def test_records_with_a_schema_key_are_treated_as_data(cli):
    event = {"$schema": "/events/1.0.0", "type": "object", "properties": {"size": 3}}
    assert "properties.size" in cli.suggest_rules(cli.write("event.json", event))["fields"]


@pytest.mark.parametrize("delay_ms", [20_000, 400 * 86_400_000])
def test_a_topic_also_gives_its_delay_rate_and_key(cli, kafka, delay_ms):
    with closing(Broker(kafka)) as broker:
        broker.create_topic(topic := broker.generate_unique_name(), 2)
        orders = generate_orders(0, 200, start_ms=get_now_ms() - 60_000 - delay_ms)
        broker.produce_records(topic, [Record(order, b"k", [], order["created_at"] + delay_ms) for order in orders])
        draft = cli.suggest_rules(f"kafka:{topic}", "--kafka", kafka)
    assert "$key.required" in draft["checks"]
    if delay_ms == 20_000:
        assert draft["checks"]["created_at.delay"]["max_delay"] == "5m"
        assert draft["monitors"]["traffic"]["allowed_delay"] == "1m"
        assert "about 10 records a second" in cli.draft_text
    else:  # a backfilled topic
        assert "created_at.delay" not in draft["checks"]
        assert list(draft["monitors"]) == ["rejects"]


def test_addresses_among_other_values_and_a_list_of_secrets_are_not_quoted(cli):
    records = [{"contact": "SECRET@example.com" if n % 2 else "none", "tags": ["SECRET"]} for n in range(200)]
    cli.suggest_rules(cli.write("a.jsonl", records), "--sensitive", "tags[]")
    assert (cli.draft_text.count("sensitive: true"), "SECRET" in cli.draft_text) == (2, False)
