"""The results that the manual states, and those that PostgreSQL cannot check."""

from datetime import UTC, datetime
from decimal import Decimal
from fractions import Fraction

import pytest

from streamdq.core.errors import ConfigError
from streamdq.core.sql import expressions, parse_assignments
from streamdq.core.timestamps import create_datetime
from tests.core.helpers import build_batch, build_engine, evaluate_in_batches

FIELDS = {
    **{name: {"type": "integer"} for name in ("cents", "a")},
    **{name: {"type": "number"} for name in ("price", "amount")},
    **{name: {"type": "decimal"} for name in ("net", "tax", "total")},
    **{name: {"type": "string"} for name in ("start", "finish", "s")},
    **{name: {"type": "timestamp", "unit": "ms"} for name in ("served_at", "sent_at")},
    **{f"ts_{unit}": {"type": "timestamp", "unit": unit} for unit in ("s", "ns")},
    **{name: {"type": "object"} for name in ("site", "app")},
    "t": {"type": "timestamp"},
    "flag": {"type": "boolean"},
}
NS = 1767225600123456789


def build_check_engine(sql, **fields):
    return build_engine({"fields": FIELDS | fields, "checks": {"c": {"sql": sql}}})


@pytest.mark.parametrize(
    ("sql", "passing_record", "failing_record"),
    [
        ("cents / 100 = price", '"cents":1999,"price":19.99', '"cents":1999,"price":19.990000000000002'),
        ("amount / 100 = price", '"amount":35,"price":0.35', '"amount":35,"price":0.35000000000000003'),
        (
            "cents / 100 = net",
            '"cents":1234567890123456789,"net":12345678901234567.89',
            '"cents":1234567890123456788,"net":12345678901234567.89',
        ),
        ("net + tax = total", '"net":0.1,"tax":0.2,"total":0.3', '"net":0.1,"tax":0.2,"total":0.300000000000000001'),
        ("cents / 3 * 3 = a", '"cents":1,"a":1', '"cents":1,"a":2'),
        ("cents / power(10, a) = net", '"cents":35,"a":2,"net":0.35', '"cents":35,"a":3,"net":0.35'),
        ("power(1.01, a) > 1e15", '"a":3650', '"a":365'),
        ("floor(log10(amount)) = 3", '"amount":1000', '"amount":999.99'),
        ("log2(amount) = 29", '"amount":536870912', '"amount":536870913'),
        ("round(amount) = 3", '"amount":2.5', '"amount":3.5'),
        ("round(amount, 2) = -2.68", '"amount":-2.675', '"amount":-2.6749'),
        ("round(amount, 2) > 0", '"amount":1e308', '"amount":5e-324'),
        ("price % 0.01 = 0", '"price":19.99', '"price":19.995'),
        ("served_at >= 1767225600000", '"served_at":1767225600000', '"served_at":1000000000000'),
        ("served_at - sent_at <= 5000", '"served_at":5100,"sent_at":100', '"served_at":5101,"sent_at":100'),
        ("abs(served_at - sent_at) / 1000 <= 5", '"served_at":0,"sent_at":5000', '"served_at":0,"sent_at":5001'),
        ("served_at + 500 > ts_s", '"served_at":1501,"ts_s":2', '"served_at":1500,"ts_s":2'),
        ("served_at - a > '1970-01-01'", '"served_at":2,"a":1', '"served_at":2,"a":2'),
        ("served_at in (1, 2)", '"served_at":2', '"served_at":3'),
        ("served_at % 1000 = 0", '"served_at":2000', '"served_at":2001'),
        ("coalesce(served_at, 0) < 5", '"served_at":null', '"served_at":5'),
        ("cast(served_at as bigint) = 5", '"served_at":5', '"served_at":5000'),
        ("cast(t as bigint) = 1000000", '"t":"1970-01-01T00:00:01Z"', '"t":"1970-01-01T00:00:02Z"'),
        (f"ts_ns = {NS}", f'"ts_ns":{NS}', f'"ts_ns":{NS + 1}'),
        (
            "t = ts_ns",
            f'"ts_ns":{NS},"t":"2026-01-01T00:00:00.123456789Z"',
            f'"ts_ns":{NS},"t":"2026-01-01T00:00:00.123456788Z"',
        ),
        ("strftime(ts_ns, '%S%.9f') = '00.123456789'", f'"ts_ns":{NS}', f'"ts_ns":{NS + 1}'),
        ("cast(ts_ns as text) like '%00.123456789'", f'"ts_ns":{NS}', f'"ts_ns":{NS + 1}'),
        (
            "date(finish) - date(start) <= 30",
            '"start":"2026-03-01","finish":"2026-03-31"',
            '"start":"2026-03-01","finish":"2026-04-01"',
        ),
        (
            "coalesce(t, '9999-12-31') > '2026-03-01T12:30:00Z'",
            '"t":"2026-03-01T13:00:00Z"',
            '"t":"2026-03-01T12:00:00Z"',
        ),
        ("if(t is null, '9999-12-31', t) > '2026-03-01T12:30Z'", '"t":"2026-03-01T13:00Z"', '"t":"2026-03-01T12:00Z"'),
        (
            "case when t is null then '9999-12-31' else t end > '2026-03-01T12:30Z'",
            '"t":null',
            '"t":"2026-03-01T12:00Z"',
        ),
        ("t > s", '"t":"2026-03-01T13:00Z","s":"2026-03-01 14:00+02:00"', '"t":"2026-03-01T13:00Z","s":"2026-03-02"'),
        ("date(t) < '2026-03-01T12:00'", '"t":"2026-03-01T13:00Z"', '"t":"2026-03-02"'),
        ("t::time between '09:00' and '17:00'", '"t":"2026-03-01T17:00Z"', '"t":"2026-03-01T17:00:01Z"'),
        ("extract(epoch from t) between 1500000000 and 2000000000", '"t":"2026-03-01"', '"t":"0001-01-01T00:00:00Z"'),
        ("extract(epoch from t) < 2000000000", '"t":"2026-03-01"', '"t":"9999-12-31T00:00:00Z"'),
        (
            "strptime(s, '%Y-%m-%d %H:%M:%S.%f') > '2026-03-01T12:00:00.5Z'",
            '"s":"2026-03-01 12:00:00.900000"',
            '"s":"2026-03-01 12:00:00.500"',
        ),
        (
            "strptime(s, '%F %T.%f') > '9999-12-31'",
            '"s":"9999-12-31 00:00:00.000000001"',
            '"s":"9999-12-31 00:00:00.0"',
        ),
        (r"s not like '%\_test'", '"s":"latest"', '"s":"load_test"'),
        ("s like '100!%' escape '!'", '"s":"100%"', '"s":"1000"'),
        ("cast(s as boolean)", '"s":"true"', '"s":"false"'),
        (
            "abs(date(start) - date(finish)) <= interval '30 days'",
            '"start":"2026-03-01","finish":"2026-03-31"',
            '"start":"2026-03-01","finish":"2026-04-01"',
        ),
        (
            "served_at + (date(finish) - date(start)) = '1970-01-02'",
            '"served_at":0,"start":"2026-03-01","finish":"2026-03-02"',
            '"served_at":86399999,"start":"2026-03-01","finish":"2026-03-02"',
        ),
        ("power(-1, a) = -1", '"a":9007199254740993', '"a":9007199254740992'),
        ("flag = 1", '"flag":true', '"flag":false'),
        ("(site is null) + (app is null) = 1", '"site":{}', '"site":{},"app":{}'),
        ("coalesce(site, app) is not null", '"app":{}', '"app":null'),
        ("coalesce(a, s) = '7'", '"a":7', '"s":"x"'),
        ("left(s, length(s) / 2) = 'ab'", '"s":"abcde"', '"s":"abcdef"'),
        (
            "right(s, -price) || substr(s, 1, net) = 'bca'",
            '"s":"abc","price":1.9,"net":1.9',
            '"s":"abc","price":2,"net":1',
        ),
        ("split_part(s, ',', a / 2) = 'x'", '"s":"x,y","a":3', '"s":"x,y","a":4'),
        ("cast(a as int64) = 2026 - 10 - 10", '"a":2006', '"a":2026'),
        ("a & 4 = 4", '"a":6', '"a":3'),
        (r"s = e'a\tb'", r'"s":"a\tb"', '"s":"a b"'),
    ],
)
def test_a_check_gives_the_stated_verdict_in_any_batch(sql, passing_record, failing_record):
    engine = build_check_engine(sql)
    records = [b"{%s}" % members.encode() for members in (passing_record, passing_record, failing_record)]
    for batch_size in (1, 3):
        *passing_messages, failing_messages = evaluate_in_batches(engine, records, batch_size)
        assert passing_messages == [{}, {}]
        assert list(failing_messages) == ["c"]
        assert " is false: " in failing_messages["c"]


@pytest.mark.parametrize(
    ("sql", "expected_error"),
    [
        ("t >= 1767225600000", "a number has no unit here"),
        ("served_at - ts_s <= 5", "interval '5 seconds'"),
        ("$timestamp - t <= 5000", "a number has no unit here"),
        ("t > '2026-13-01'", "cannot compare a timestamp with '2026-13-01'"),
        ("served_at > '2026'", "cannot compare a timestamp with '2026'"),
        ("served_at >= 2026-01-01", "2026-01-01 looks like a date"),
        ("served_at >= 2026/01/01", "2026/01/01 looks like a date"),
        ('s = "USD"', "text needs 'single quotes'"),
        ("max(a, cents) > 0", "use least or greatest"),
        ("date(s) > 5", "cannot compare a date with an integer"),
        ("served_at >= cast(1767225600000 as timestamp)", "would cast 1767225600000 as microseconds"),
        ("price <> null", "write 'is null' or 'is not null'"),
        ("0 < a < 1", "cannot chain comparisons"),
        ("s + s = s", r"join text with \|\|"),
        ("app and flag", "is not null"),
        ("t + interval '1 fortnight' > t", "not an interval"),
        ("t - t < interval '1 month'", "an interval with months"),
        ("t + coalesce(interval '1 month', null) > t", "an interval with months"),
        ("strptime(s, '%S%f') > t", "write '.%f'"),
        ("strptime(s, '%Q') > t", "not a time format"),
        (r"s like 'a\'", "cannot end with its escape"),
        ("s ~ '('", "not a usable regular expression"),
        ("extract(huor from t) = 1", "did you mean 'hour'"),
        ("cast(s as intger) = 1", "did you mean 'integer'"),
        ("a = 1e5000", "limited to 1000 digits"),
        ("replace(replace(s, 'a', '" + "a" * 40 + "'), 'a', '" + "a" * 40 + "') = s", "1000 times as long"),
    ],
)
def test_an_unclear_expression_is_refused_with_its_cause(sql, expected_error):
    with pytest.raises(ConfigError, match=expected_error):
        build_check_engine(sql)


def test_a_long_run_of_digits_is_rejected_without_backtracking():
    records = [b'{"s":"%sx"}' % (b"1" * 1_000_000)]
    [messages] = evaluate_in_batches(build_check_engine("s::decimal > 0"), records, 1)
    assert "cannot be evaluated" in messages["c"]


def test_text_beside_a_list_is_evaluated_in_chunks(monkeypatch):
    chunk_sizes, evaluate_node = [], expressions.evaluate_node

    def record_chunk_size(root, vectors):
        chunk_sizes.extend({len(vector.values) for vector in vectors.values()})
        return evaluate_node(root, vectors)

    monkeypatch.setattr(expressions, "evaluate_node", record_chunk_size)
    monkeypatch.setattr(expressions, "_MAX_REPEATED_TEXT_BYTES", 8)
    engine = build_check_engine("lower(s) <> tags[]", **{"tags[]": {"type": "string"}})
    records = [b'{"s":"ABCD","tags":["x","y","z","%s"]}' % tag for tag in (b"x", b"abcd", b"y")]
    assert [list(messages) for messages in evaluate_in_batches(engine, records, 3)] == [[], ["c"], []]
    assert max(chunk_sizes) == 2


KIND = {"one_of": ["impression", "click"]}


@pytest.mark.parametrize(
    "sql",
    [
        "kind = 'impresion'",
        "'impresion' <> kind",
        "kind in ('click', 'impresion')",
        "kind is distinct from 'impresion'",
        "case kind when 'impresion' then true end",
    ],
)
def test_a_literal_that_one_of_excludes_is_refused(sql):
    expected_error = """with "impresion", which kind.one_of does not allow; did you mean 'impression'"""
    with pytest.raises(ConfigError, match=expected_error) as exc_info:
        build_check_engine(sql, kind=KIND)
    assert exc_info.value.key_path == ("checks", "c", "sql")
    with pytest.raises(ConfigError, match=expected_error) as exc_info:
        build_engine({"fields": {"a.b": {"required": True, "when": sql}, "kind": KIND}})
    assert exc_info.value.key_path == ("fields", "a.b", "when")


def test_a_number_that_one_of_excludes_is_refused():
    with pytest.raises(ConfigError, match="compares status with 201"):
        build_check_engine("status = 200.0 or status = 201", status={"one_of": [200, 404]})


@pytest.mark.parametrize(
    ("sql", "settings"),
    [
        ("kind = 'view'", {"on_fail": "warn"}),
        ("kind = 'view'", {"when": "a > 0"}),
        ("upper(kind) = 'CLICK'", {}),
        ("kind > 'd'", {}),
    ],
)
def test_other_literals_beside_one_of_are_allowed(sql, settings):
    assert "c" in build_check_engine(sql, kind=KIND | settings).rules.names


@pytest.mark.parametrize(
    ("assignment", "record", "expected_value"),
    [
        ("price = price / 100", {"price": 19.99}, Decimal("0.1999")),
        ("price = cast(s as double) * 100", {"s": "19.99"}, Decimal("1999")),
        ("price = cast(price as decimal(5, 2))", {"price": 2.5}, Decimal("2.50")),
        ("price = price / 3", {"price": 1}, Fraction(1, 3)),
        ("ts_ns = ts_ns + interval '1 hour'", {"ts_ns": NS}, create_datetime(NS + 3600 * 10**9)),
        ("ts_s = ts_s + 1", {"ts_s": 0.75}, datetime(1970, 1, 1, 0, 0, 1, 750_000, UTC)),
        ("served_at = served_at * 1000", {"served_at": 1767225600}, Decimal(1767225600000)),
        ("s = case when s = 'usd' then 'USD' end", {"s": "usd"}, "USD"),
    ],
)
def test_a_formula_keeps_every_digit(assignment, record, expected_value):
    engine = build_engine({"fields": FIELDS | {"s": {"one_of": ["USD"]}}})
    [compile_assignment] = parse_assignments(assignment)
    _, formula = compile_assignment(engine.rules.fields)
    values, error_mask = formula.evaluate_values(engine.decode_batch(build_batch([record])).table)
    assert (repr(values), error_mask.tolist()) == (repr([expected_value]), [False])
