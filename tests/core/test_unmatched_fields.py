"""Fields that no record has, and the paths that are suggested for them."""

import pytest

from streamdq.core.unmatched_fields import UnmatchedFieldFinder
from tests.core.helpers import build_batch, build_engine


def find_suggestions(fields, *batches, checks=None, **envelope):
    """Return the suggestion for each unmatched field."""
    engine = build_engine({"fields": fields, "checks": checks or {}})
    finder = UnmatchedFieldFinder(engine)
    for records in batches:
        finder.add_verdicts(engine.evaluate_batch(build_batch(records, **envelope)))
    return {entry.path: entry.suggestion for entry in finder.list_fields()}


@pytest.mark.parametrize(
    ("path", "record", "expected_suggestion"),
    [
        ("prise", {"price": 1, "prize_pool": 1}, "price"),
        ("user_id", {"userId": 1}, "userId"),
        ("device.ip", {"device_ip": 1}, "device_ip"),
        ("device.adress", {"device.address": 1}, "device.address"),
        ("devise.ip", {"device": {"ip": 1}}, "device.ip"),
        ("ip", {"device": {"ip": 1}}, "device.ip"),
        ("device.ip", {"ip": 1}, "ip"),
        ("imp.floor", {"imp": [{"floor": 1}]}, "imp[].floor"),
        ("imp[].floor", {"imp": {"floor": 1}}, "imp.floor"),
        ("tgas", {"tags": ["a"]}, "tags"),
        ("tgas[]", {"tags": ["a"]}, "tags[]"),
        ("a[].b[].prise", {"a": [{"b": [{}, {"price": 1}]}]}, "a[].b[].price"),
        ("device.ip", {"device": {"id": 1}, "user": {"ip": 1}}, None),
        ("price", {"price": None, "name": 1}, None),
        ("tags[]", {"tags": []}, None),
    ],
)
def test_the_most_similar_path_is_suggested(path, record, expected_suggestion):
    assert find_suggestions({path: {"type": "number"}}, [{}, record]) == {path: expected_suggestion}


@pytest.mark.parametrize("value", [1, 0, False, "", [], {}])
def test_one_value_of_any_type_in_any_batch_matches_a_field(value):
    assert find_suggestions({"a": {"type": "integer"}}, [{}], [{}, {"a": value}], [{}]) == {}


def test_a_source_without_decoded_records_has_no_unmatched_fields():
    assert find_suggestions({"a": {"min": 0}}, [None, b"broken"]) == {}


def test_another_declared_field_is_suggested_only_for_an_undeclared_one():
    fields, checks = {"price": {"min": 0}, "prices": {"min": 0}}, {"cap": {"field": "prise", "max": 9}}
    assert find_suggestions(fields, [{"price": 1}], checks=checks) == {"prise": "price", "prices": None}


def test_a_misspelled_header_is_reported_only_if_the_source_has_headers():
    fields = {"$headers.tarce": {"type": "string"}}
    assert find_suggestions(fields, [{}], headers=[[("trace", b"1")]]) == {"$headers.tarce": "$headers.trace"}
    assert find_suggestions(fields, [{}]) == {}


def test_a_misspelled_sensitive_field_without_rules_is_reported():
    assert find_suggestions({"emial": {"sensitive": True}}, [{"email": "a@example.com"}]) == {"emial": "email"}


@pytest.mark.parametrize(
    ("sensitive_path", "path", "records"),
    [
        ("scores", "scores.alicia", [{"scores": {"alice": 1}}]),
        ("name", "scores.alicia", [{"name": "Alice", "scores": {"alice": 1}}]),
        ("name", "scores.user_alicia", [{"scores": {"user_alice": 1}}, {"name": "alice"}]),
        ("names", "scores.alicia", [{"names": {"a": ["alice"]}, "scores": {"alice": 1}}]),
        ("user.name", "alicia", [{"user": "alice", "alice": 1}]),
        ("name", "friends.age", [{"friends": {"bob": {"age": 1}}}]),
        ("cards[].pan", "cards[].brand", [{"cards": {"secret": {"brand": "x"}}}]),
        ("$key", "scores.alicia", [{"scores": {"alice": 1}}]),
        ("$headers.user", "scores.alicia", [{"scores": {"alice": 1}}]),
    ],
)
def test_a_sensitive_value_that_is_a_map_key_is_not_suggested(sensitive_path, path, records):
    envelope = {"keys": [b"alice"] * len(records), "headers": [[("user", b"alice")]] * len(records)}
    assert find_suggestions({path: {"min": 0}}, records, **envelope)[path] is not None
    fields = {sensitive_path: {"sensitive": True}, path: {"min": 0}}
    assert find_suggestions(fields, records, **envelope)[path] is None


@pytest.mark.parametrize("key", ["alice@example.com", "078-05-1120", "user4111", "\x1b[31m"])
def test_a_map_key_that_is_not_an_identifier_is_never_suggested(key):
    assert find_suggestions({"users.age": {"min": 0}}, [{"users": {key: {"age": 1}}}]) == {"users.age": None}
