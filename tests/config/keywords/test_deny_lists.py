import polars as pl
import pytest
import redis

from streamdq import Connections, Judge, StreamdqError, Unavailable, load_rules
from streamdq.authoring.examples import load_examples
from streamdq.config.rule_file import FieldSettings
from streamdq.core.errors import format_suggestion
from streamdq.core.value_set import create_value_set
from tests.core.helpers import build_engine, get_failed_rules, get_failure_messages


def test_not_one_of_fails_the_listed_values_and_other_types():
    records = [{"id": "a"}, {"id": "A"}, {}, {"id": 1}]
    assert get_failure_messages("fields: {id: {not_one_of: [a, b]}}", records) == [
        {"id.not_one_of": 'id is "a", which is denied'},
        {},
        {},
        {"id.type": "id is 1, not a string"},
    ]
    failed_rules = get_failed_rules("fields: {x: {not_one_of: [0, 1.5]}}", [{"x": -0.0}, {"x": 1.5}, {"x": 2}])
    assert failed_rules == [["x.not_one_of"], ["x.not_one_of"], []]


def test_not_one_of_refuses_an_unquoted_leading_zero(file_writer):
    with pytest.raises(StreamdqError, match="YAML drops a number's leading zero"):
        load_rules(file_writer("rules.yaml", "fields: {zip: {not_one_of: [02138]}}"))


@pytest.mark.parametrize("max_object_count", [0, 100])
def test_not_in_file_fails_the_listed_values_and_skips_comments(file_writer, monkeypatch, max_object_count):
    monkeypatch.setattr("streamdq.core.value_set._MAX_OBJECT_COUNT", max_object_count)
    file_writer("ids.txt", "\ufeff# denied, for now\r\n a \r\n\r\n\ufeff#sale\r\nAcme, Inc.\r\na")
    records = [{"id": value} for value in ("a", "#sale", "Acme, Inc.", "b", "", None)]
    messages = get_failure_messages("fields: {id: {not_in_file: ids.txt}}", records)
    assert messages[0] == {"id.not_in_file": 'id is "a", which is in ids.txt'}
    assert list(map(bool, messages)) == [True] * 3 + [False] * 3


@pytest.mark.parametrize("entry_count", [1, 50_000])
def test_integers_of_any_size_are_denied_exactly(file_writer, entry_count):
    file_writer("ids.txt", "".join(f"{-1 - index}\n" for index in range(entry_count)) + f"# large\n{10**30}\n")
    records = [{"id": value} for value in (-1, 10**30, 10**30 + 1, 2**64 - 1)]
    failed_rules = get_failed_rules("fields: {id: {type: integer, not_in_file: ids.txt}}", records)
    assert list(map(bool, failed_rules)) == [True, True, False, False]


@pytest.mark.parametrize("content", ["a # spam\nb", "a\tspam\nb", "a,\nb,", '"a"\n"b"', "a,b,c", "a;b", "a\0\nb\0"])
def test_an_ambiguous_line_of_a_deny_file_is_rejected(file_writer, content):
    file_writer("ids.txt", content)
    with pytest.raises(StreamdqError, match=r"ids\.txt:1: .* write one bare value on each line"):
        build_engine("fields: {id: {not_in_file: ids.txt}}")


@pytest.mark.parametrize("keyword", ["not_in_file", "not_in_cidr"])
@pytest.mark.parametrize(
    ("name", "content", "is_accepted"),
    [
        ("ids.txt", "# none\n", True),
        ("ids.csv", "id,name\n", True),
        ("ids.txt", "", False),
        ("ids.txt", "\ufeff\r\n", False),
        ("ids.csv", "id,name\n,a\n", False),
        ("ids.jsonl", '{"ID": "a"}', False),
    ],
)
def test_an_empty_deny_file_needs_a_comment_or_a_header(file_writer, keyword, name, content, is_accepted):
    file_writer(name, content)
    rules = {"fields": {"id": {keyword: name if name == "ids.txt" else {"path": name, "column": "id"}}}}
    if is_accepted:
        assert get_failed_rules(rules, [{"id": "::1"}]) == [[]]
    else:
        with pytest.raises(StreamdqError, match="so all would pass"):
            build_engine(rules)


def test_a_value_set_is_exact_when_hashes_collide(monkeypatch):
    monkeypatch.setattr(pl.Series, "hash", lambda values, seed: values % (10 + seed))
    monkeypatch.setattr("streamdq.core.value_set._MAX_OBJECT_COUNT", 0)
    value_set = create_value_set(pl.Series([1, 11, 11, 5]))
    assert value_set.find_members(pl.Series([1, 11, 5, 12, 21])).tolist() == [True, True, True, False, False]


def test_a_flush_of_a_redis_deny_set_lets_no_value_pass(file_writer, redis_server):
    path = file_writer("rules.yaml", "fields: {id: {type: integer, not_in_redis_set: denied}}")
    judge = Judge(load_rules(path, Connections(redis=redis_server.url)))
    client = redis.Redis.from_url(redis_server.url)
    client.sadd("denied", 7)
    assert [verdict.valid for verdict in judge.judge([{"id": 7}, {"id": 8}, {}])] == [False, True, True]
    client.flushall()
    with pytest.raises(Unavailable, match="does not exist; to deny nothing, give it a placeholder member"):
        judge.judge([{"id": 7}])


def test_examples_list_the_members_of_a_redis_deny_set(file_writer):
    file_writer("rules.yaml", "fields: {id: {not_in_redis_set: denied}}")
    examples = """
    redis_sets: {denied: [a]}
    examples: {denied: {record: {id: a}, fails: [id.not_in_redis_set]}, allowed: {record: {id: b}}}
    """
    results = load_examples(file_writer("rules.examples.yaml", examples)).run()
    assert [result["passed"] for result in results] == [True, True]


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        *((word, "not_in_file") for word in ("nto_in_file", "no_in_file", "notinfile", "notInFile", "nit_in_file")),
        *((word, "in_file") for word in ("in_fiel", "must_in_file", "only_in_file")),
        ("none_of", "not_one_of"),
        ("oneof", "one_of"),
        ("min_lenght", "min_length"),
        ("maximum_length", "max_length"),
        ("mni", "min"),
        *((word, None) for word in ("not_pattern", "not_required", "non_unique_within", "insensitive", "min_delay")),
        *((word, None) for word in ("mix", "length", "max_past")),
    ],
)
def test_a_suggestion_is_never_the_opposite_keyword(word, expected):
    suggestion = format_suggestion(word, FieldSettings.get_allowed_keys())
    assert suggestion == (f"; did you mean '{expected}'?" if expected else "")


@pytest.mark.parametrize(
    ("word", "choice"),
    [("price.min", "price.max"), ("ip.not_in_cidr", "ip.in_cidr"), ("max_rise", "max_drop"), ("ltrim", "rtrim")],
)
def test_the_only_similar_choice_is_not_suggested_if_it_is_the_opposite(word, choice):
    assert format_suggestion(word, [choice]) == format_suggestion(choice, [word]) == ""


def test_whole_numbers_in_not_one_of_do_not_deny_fractions():
    records = [{"price": 1.5}, {"price": 0}, {"price": 0.0}, {"price": "1"}]
    expected = [[], ["price.not_one_of"], ["price.not_one_of"], ["price.type"]]
    assert get_failed_rules("fields: {price: {not_one_of: [0]}}", records) == expected


def test_not_one_of_compares_large_integers_exactly():
    rules = {"fields": {"id": {"not_one_of": [1, 2**53]}}}
    assert get_failed_rules(rules, [{"id": 2**53}, {"id": 2**53 + 1}]) == [["id.not_one_of"], []]
