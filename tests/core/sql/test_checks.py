import pytest

from streamdq.core.errors import ConfigError
from streamdq.core.sql.functions import FUNCTIONS_BY_NAME
from tests.core.helpers import NOW_MS, build_engine, evaluate_in_batches, get_failure_messages
from tests.core.sql.fuzz import fuzz_expressions

TYPES = {"integer": ["a", "b", "d.e", "l[].n", "m[].n"], "number": ["x", "y"], "string": ["s", "p"], "list": ["l"]}
FIELDS = {name: {"type": field_type} for field_type, names in TYPES.items() for name in names}
FIELDS |= {"t": {"type": "timestamp"}, "untyped": {"required": False}}
LARGE_INTEGER = 10**37


def build_rules(sql):
    return {"fields": FIELDS, "checks": {"c": {"sql": sql}}}


def classify_result(record_messages):
    if not record_messages:
        return "pass"
    return "error" if "cannot be evaluated" in record_messages["c"] else "fail"


@pytest.mark.parametrize(
    ("sql", "passing_records", "failing_records", "error_records"),
    [
        ("x >= y", [{"x": 1, "y": 1}, {"x": 1}, {}], [{"x": 1, "y": 1.5}], []),
        ("x is not null or y is not null", [{"x": 0}], [{}], []),
        (f"a > {LARGE_INTEGER}", [{"a": LARGE_INTEGER + 1}], [{"a": LARGE_INTEGER}], []),
        (f"a in (1, {2**64})", [{"a": 2**64}], [{"a": 2**64 + 1}], []),
        ("a * b > 0", [{"a": 2**62, "b": 2**62}], [{"a": 2**62, "b": -2}], [{"a": LARGE_INTEGER, "b": LARGE_INTEGER}]),
        (
            "a + b > 0",
            [{"a": LARGE_INTEGER, "b": LARGE_INTEGER}],
            [],
            [{"a": 9 * LARGE_INTEGER, "b": 9 * LARGE_INTEGER}],
        ),
        ("cast(a as int) * 100000 > 0", [{"a": 30_000}], [{"a": 0}], [{"a": 2**31}]),
        ("a < 1024 * 1024 * 1024 * 1024", [{"a": 2**40 - 1}], [{"a": 2**40}], []),
        ("a * 1.5 > 1", [{"a": 9 * LARGE_INTEGER}], [{"a": 0}], []),
        ("power(a, 3) > 0", [{"a": 2**63}], [{"a": -1}], []),
        ("a / b = 0.5", [{"a": 1, "b": 2}, {"b": 0}], [{"a": 1, "b": 1}], [{"a": 1, "b": 0}, {"a": 0, "b": 0}]),
        ("a % b = -1", [{"a": -7, "b": 2}], [{"a": 7, "b": 2}], [{"a": 1, "b": 0}]),
        ("x / y > 0", [{"x": 1, "y": 2}], [], [{"x": 1, "y": 0}, {"x": 0, "y": 0}, {"x": 1e308, "y": 1e-9}]),
        ("sqrt(x) >= 0", [{"x": 0}], [], [{"x": -1}]),
        ("x = 0.1", [{"x": 0.1}], [{"x": 0.2}], []),
        ("b = 0 or a / b > 1", [{"a": 1, "b": 0}], [{"a": 1, "b": 1}], []),
        ("b <> 0 and a / b > 1", [{"a": 2, "b": 1}], [{"a": 1, "b": 0}], []),
        ("a / b > 1 or b = 0", [], [], [{"a": 1, "b": 0}]),
        ("a / nullif(b, 0) > 1", [{"a": 1, "b": 0}], [{"a": 1, "b": 1}], []),
        ("cast(s as int) > 0", [{"s": "1"}, {}], [{"s": "0"}], [{"s": "x"}, {"s": ""}]),
        ("s::int > 0", [{"s": "1"}], [], [{"s": "x"}]),
        ("try_cast(s as int) is not null", [{"s": "1"}], [{"s": "x"}], []),
        ("coalesce(a, cast(s as int)) > 0", [{"a": 1, "s": "x"}], [], [{"s": "x"}]),
        (
            "case when p = 'n' then s::int > 0 else true end",
            [{"s": "x"}],
            [{"s": "0", "p": "n"}],
            [{"s": "x", "p": "n"}],
        ),
        (
            "date(s) > '2026-01-01'",
            [{"s": "2026-01-02"}],
            [{"s": "2025-01-02"}],
            [{"s": "02/01/2026"}, {"s": "26-01-02"}],
        ),
        ("cast(s as date) = cast(t as date)", [{"s": "2026-01-02", "t": "2026-01-02T10:00"}], [], [{"s": "x"}]),
        ("strptime(s, '%d/%m/%Y') = t", [{"s": "02/01/2026", "t": "2026-01-02"}], [], [{"s": "2026-01-02"}]),
        ("t < '2026-01-01T01:00:00+01:00'", [{"t": "2025-12-31T23:59:59"}], [{"t": "2026-01-01"}], []),
        ("t + interval '1 day' > timestamp '2026-01-02 00:00:00'", [{"t": "9999-12-31"}], [{"t": "2026-01-01"}], []),
        ("right(s, a) = 'c'", [{"s": "abc", "a": 1}], [{"s": "abc", "a": 2}, {"s": "abc", "a": LARGE_INTEGER}], []),
        ("s like 'a%' and s ~ 'z$'", [{"s": "abz"}], [{"s": "ab"}], []),
        ("s in ('d.e', 'now()', 'cardinality(l)', '--') -- it's now()", [{"s": "cardinality(l)"}], [{"s": ""}], []),
        ('d.e > 0 and "d.e" < 9', [{"d": {"e": 1}}], [{"d": {"e": 9}}, {"d.e": 0}], []),
        ("array_length(l) = a", [{"l": [{}], "a": 1}, {"a": 1}], [{"l": [], "a": 1}], []),
        ("6 / l[].n > a", [{"l": [{"n": 1}], "a": 1}], [{"l": [{"n": 1}, {"n": 6}], "a": 1}], [{"l": [{"n": 0}]}]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_records_result_is_independent_of_its_batch(sql, passing_records, failing_records, error_records):
    engine = build_engine(build_rules(sql))
    records = [*error_records, *passing_records, *failing_records]
    expected = ["error"] * len(error_records) + ["pass"] * len(passing_records) + ["fail"] * len(failing_records)
    for batch_size in (1, len(records)):
        assert list(map(classify_result, evaluate_in_batches(engine, records, batch_size))) == expected


CALLS = """
abs(x) ceil(x) floor(x) round(x,1) sign(x) mod(a,2) div(a,2) power(x,2) pow(a,2) sqrt(x) exp(x) ln(x) log10(x) log2(x)
sin(x) cos(x) tan(x) asin(x) acos(x) atan(x) atan2(x,a) radians(x) degrees(x) pi()*x length(s) octet_length(s) lower(s)
upper(s) trim(s) ltrim(s) rtrim(s) left(s,2) right(s,2) substr(s,2,3) substring(s,2) concat(s,a) concat_ws('-',s,s)
replace(s,'-','') split_part(s,'-',2) strpos(s,'-') starts_with(s,'2') ends_with(s,'2') regexp_like(s,'2')
extract(year~from~t) date_part('hour',t) date(s) strftime(t,'%Y') strptime(s,'%Y-%m-%d') array_length(l) cardinality(l)
cast(a~as~varchar) try_cast(x~as~decimal(5,2)) coalesce(b,a) ifnull(b,a) nullif(a,0) if(a>0,a,b)
least(a,x) greatest(a,x) ceiling(x) char_length(s)
"""


def test_every_listed_function_gives_a_value():
    calls = [call.replace("~", " ") for call in CALLS.split()]
    assert {call.partition("(")[0] for call in calls} == {
        name for name, function in FUNCTIONS_BY_NAME.items() if function.usage and name.isidentifier()
    }
    checks = {call: {"sql": f"{call} is not null"} for call in calls}
    record = {"a": 3, "x": 0.5, "s": "2026-01-02", "t": "2026-01-02", "l": []}
    assert get_failure_messages({"fields": FIELDS, "checks": checks}, [record]) == [{}]


def test_the_message_includes_the_field_values():
    record = {"a": 2, "l": [{"n": 2}, {"n": 1}]}
    (record_messages,) = get_failure_messages(build_rules("l[].n  >= a"), [record])
    assert record_messages == {"c": "l[].n >= a is false: l[1].n is 1, a is 2"}


def test_the_key_headers_and_timestamp_need_no_declaration():
    record_messages = get_failure_messages(
        build_rules('$key = s and $headers."x-v" = s and t <= $timestamp'),
        [{"s": "k", "t": "2026-01-01"}] * 5,
        keys=[b"k", b"other", b"k", b"k", b"\xff"],
        headers=[[("x-v", value)] for value in (b"k", b"k", b"other", b"k", b"k")],
        timestamps=[NOW_MS, NOW_MS, NOW_MS, NOW_MS - 1, NOW_MS],
    )
    assert list(map(classify_result, record_messages)) == ["pass", "fail", "fail", "fail", "error"]


@pytest.mark.parametrize(
    ("sql", "expected_error"),
    [
        ("x > avg(x)", "no aggregate"),
        ("count(*) > a", "no aggregate"),
        ("a > lag(a) over (order by b)", "no aggregate"),
        ("t < now()", "cannot use the clock"),
        ("t < CURRENT_DATE", "cannot use the clock"),
        ("x < random()", "cannot use the clock"),
        ("a in (select 1)", "subquery"),
        ("z > 0", "'z', which is not declared"),
        ("d.f > 0", "did you mean 'd.e'"),
        ("untyped > 0", "needs a type"),
        ("a + 1", "true or false"),
        ("1 = 1", "at least one field"),
        ("a >", "unexpected end"),
        ("a > 0 b", "unexpected 'b'"),
        ("s > 1", "cannot compare"),
        ("lenght(s) > 1", "did you mean 'length'"),
        ("lpad(s, a, '0') = p", "no function 'lpad'"),
        ("unnest(string_to_array(s, ',')) = p", "no function 'unnest'"),
        ("regexp_like(s, p)", "must be a constant"),
        ("replace(s, 'a', p) = s", "must be a constant"),
        ("array_length(s) > 0", "cannot apply 'array_length' to text"),
        ("l[].n = m[].n", "one list"),
        pytest.param("+".join("a" * 1500) + " > 0", "too deeply", id="sum"),
        pytest.param("(" * 1000 + "a > 0" + ")" * 1000, "too deeply", id="deep"),
        pytest.param("a > 0" + " " * 4000, "4000 characters", id="long"),
    ],
)
def test_unsupported_sql_is_rejected_at_load(sql, expected_error):
    with pytest.raises(ConfigError, match=expected_error):
        build_engine(build_rules(sql))


def test_forty_terms_are_within_the_depth_limit():
    record_messages = get_failure_messages(build_rules("+".join("a" * 40) + " = 40"), [{"a": 1}, {"a": 2}])
    assert list(map(classify_result, record_messages)) == ["pass", "fail"]


def test_a_long_chain_of_alternatives_is_not_deep():
    sql = " or ".join(f"a={value}" for value in range(450))
    record_messages = get_failure_messages(build_rules(sql), [{"a": 449}, {"a": 450}])
    assert list(map(classify_result, record_messages)) == ["pass", "fail"]


@pytest.mark.parametrize(
    "template", ["coalesce({}, x)", "nullif({}, 1)", "cast({} as int)", "case {} when 1 then 1 when 2 then 2 end"]
)
def test_the_deepest_expression_is_evaluated(template):
    sql = "a"
    for _ in range(49 if "case" in template else 98):
        sql = template.format(sql)
    assert get_failure_messages(build_rules(f"{sql} = 2"), [{"a": 2}]) == [{}]


def test_a_mutated_expression_is_refused_or_evaluates():
    failures, counts, _ = fuzz_expressions(1000, seed=0)
    assert failures == []
    assert min(counts["refused"], counts["evaluated"]) > 200
