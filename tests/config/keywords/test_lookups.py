import polars as pl
import pytest
import redis

from streamdq import Connections, Judge, StreamdqError, Unavailable, load_rules
from tests.core.helpers import build_engine, get_failed_rules, get_failure_messages


def build_in_file_rules(name, column=None, **settings):
    return {"fields": {"id": {"in_file": {"path": name, "column": column} if column else name, **settings}}}


@pytest.mark.parametrize(
    ("name", "column", "content"),
    [
        ("ids.txt", None, "\ufeff007\r\n\r\n NA \r\n"),
        ("ids.csv", "id", '\ufeffname,id\r\n"a,\nb",007\r\n,\r\nc,NA\r\nd,\r\n'),
        ("ids.tsv", "id", "name\tid\na\t007\n\tNA\n"),
        ("ids.jsonl", "id", '{"id": "007"}\n\n{"id": "NA"}\n{}\n'),
        ("ids.parquet", "id", None),
    ],
)
def test_each_file_format_gives_the_same_verdicts(file_writer, name, column, content):
    if content:
        file_writer(name, content)
    else:
        pl.DataFrame({"id": ["007", "NA", None]}).write_parquet(name)
    records = [{"id": "007"}, {"id": "NA"}, {}, {"id": "7"}, {"id": ""}]
    record_messages = get_failure_messages(build_in_file_rules(name, column), records)
    assert record_messages == [{}, {}, {}, *({"id.in_file": f'id is "{text}", not in {name}'} for text in ("7", ""))]


def test_integers_in_lists_are_looked_up_exactly(file_writer):
    file_writer("ids.txt", "9007199254740992\n3\n")
    rules = {"fields": {"ids[]": {"type": "integer", "in_file": "ids.txt"}}}
    records = [{"ids": [3.0, 9007199254740992]}, {"ids": [3, 9007199254740993]}, {"ids": ["3"]}]
    assert get_failed_rules(rules, records) == [[], ["ids[].in_file"], ["ids[].type"]]


@pytest.mark.parametrize(
    ("name", "column", "content", "cause"),
    [
        ("ids.txt", None, "\n", "has no values"),
        ("ids.txt", None, "1\nx\n", 'ids.txt:2: id is an integer, but "x" is not'),
        ("ids.txt", None, "1\n".encode("utf-16"), "not UTF-8"),
        ("ids.csv", None, "id\n1\n", "'column' is required"),
        ("ids.csv", "id", "ID\n1\n", "did you mean 'ID'"),
        ("ids.csv", "id", "id;name\n1;a\n", "separated by commas"),
        ("ids.csv", "id", "name,id\na,2,1\n", "ids.csv:2: 3 cells"),
        ("ids.csv", "id", 'id\n1\n"2\n3\n', "ids.csv:3: unexpected end of data; close the quote"),
        ("ids.json", None, "[1]", "must end in"),
        ("ids.parquet", "id", "PAR1", "cannot be read"),
    ],
)
def test_an_ambiguous_or_invalid_lookup_file_is_rejected(file_writer, name, column, content, cause):
    file_writer(name, content)
    with pytest.raises(StreamdqError, match=cause):
        build_engine(build_in_file_rules(name, column, type="integer"))


@pytest.fixture
def rules_path(file_writer):
    return file_writer("rules.yaml", "fields: {id: {in_redis_set: allowed_ids, sensitive: true}}")


def test_redis_is_queried_once_per_batch_and_not_at_load(rules_path, redis_server):
    client = redis.Redis.from_url(redis_server.url)
    client.sadd("allowed_ids", "a")
    judge = Judge(load_rules(rules_path, Connections(redis=redis_server.url)))
    assert len(client.client_list()) == 1
    verdicts = judge.judge([{"id": "a"}, {"id": "b"}, {}] * 100)
    assert [verdict.valid for verdict in verdicts] == [True, False, True] * 100
    assert verdicts[1].violations[0]["message"] == "id is (hidden), not in the Redis set allowed_ids"
    assert client.info("commandstats")["cmdstat_smismember"]["calls"] == 1


def test_a_missing_set_or_an_outage_raises_unavailable(rules_path, redis_server):
    judge = Judge(load_rules(rules_path, Connections(redis=redis_server.url)))
    with pytest.raises(Unavailable, match="the set allowed_ids does not exist"):
        judge.judge([{"id": "a"}])
    redis.Redis.from_url(redis_server.url).set("allowed_ids", "not a set")
    with pytest.raises(Unavailable, match="WRONGTYPE") as exc_info:
        judge.judge([{"id": "SECRET"}])
    assert "SECRET" not in str(exc_info.value)
    redis_server.stop()
    with pytest.raises(Unavailable):
        judge.judge([{"id": "a"}])
    redis_server.start()
    redis.Redis.from_url(redis_server.url).pipeline().delete("allowed_ids").sadd("allowed_ids", "a").execute()
    assert judge.judge([{"id": "a"}])[0].valid


def test_connections_without_redis_are_rejected_at_load(rules_path):
    with pytest.raises(StreamdqError, match="these rules need Redis"):
        load_rules(rules_path, Connections())
