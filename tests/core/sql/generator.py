"""Generates random well-typed expressions, each in streamdq's spelling and in PostgreSQL's, and records for them.

A template is `SQL` or `SQL => REFERENCE`. The second form marks a spelling that PostgreSQL lacks, or a difference
that docs/sql.md lists. In SQL, `{type}` is an operand; in REFERENCE, `{0}` is the first operand.
"""

import json
import re
from itertools import product

FIELDS = {
    "f": {"type": "boolean"},
    "g": {"type": "boolean"},
    "n": {"type": "integer"},
    "a": {"type": "integer"},
    "b": {"type": "integer"},
    "c": {"type": "decimal"},
    "d": {"type": "decimal", "scale": 2},
    "x": {"type": "number"},
    "y": {"type": "number"},
    "s": {"type": "string"},
    "p": {"type": "string"},
    "t": {"type": "timestamp"},
    "u": {"type": "timestamp", "unit": "ms"},
    "l": {"type": "list"},
}
POSTGRESQL_SETUP = """
create table records (id int, f boolean, g boolean, n numeric, a numeric, b numeric, c numeric,
    d numeric, x float8, y float8, s text, p text, t timestamp, u timestamp, l jsonb);
-- Hides a literal from the planner, which would raise the errors of constants in branches that do not run.
create function hide(value anyelement) returns anyelement language plpgsql as 'begin return value; end';
create function require(is_valid boolean, value anyelement) returns anyelement language plpgsql as
    'begin if not is_valid then raise ''out of range''; end if; return value; end';
create function check_integer(value numeric) returns numeric language plpgsql as
    'begin return require(abs(value) < 1e38, value); end';
create function check_calendar(value timestamp) returns timestamp language plpgsql as
    'begin return require(value >= ''0001-01-01'' and value < ''10000-01-01'', value); end';
-- A cast keeps only 15 digits, and a float's text is not always the shortest: 5e22 gives 4.9999999999999996e22.
create function to_shortest_decimal(value float8) returns numeric language plpgsql as 'begin return coalesce(
    (select digits::numeric from to_char(value, ''9.99999999999999EEEE'') digits where digits::float8 = value),
    (select digits::numeric from to_char(value, ''9.999999999999999EEEE'') digits where digits::float8 = value),
    value::text::numeric); end';
create function check_finite(value float8) returns float8 language plpgsql as
    'begin return require(abs(value) < ''infinity'', value); end';
"""

_INTEGERS = [0, 1, -1, 2, 3, 7, -7, 10, 100, 1999, 2**31, 2**53 + 1, 2**63 - 1, -(2**63), 10**19, 9 * 10**37]
_DECIMALS = ["0.0", "0.1", "0.2", "0.3", "0.5", "-0.5", "1.0", "2.5", "-2.5", "19.99", "100.01", "12345678901234567.89"]
_LONG_DECIMALS = ["2.675", "-1.005", "-1.123456789012345678", "0.000000000000000001"]
_FLOATS = [*_DECIMALS, *_LONG_DECIMALS, "-0.0", "1000", "8", "0.49999999999999994", "1e22", "4503599627370497"]
_WORDS = [
    "",
    " ",
    "a",
    "b",
    "ab",
    "abc",
    "Abc",
    " a b ",
    "a,b,,c",
    "a_c",
    "50%",
    "a\\c",
    "a\nb",
    "it's",
    "$1",
    "éÉ",
    "日本語",
]
_NUMERALS = [
    "0",
    "1",
    "-7",
    " 12 ",
    "+3",
    "1.5",
    ".5",
    "1e3",
    "1e",
    "99999999999",
    "true",
    "No",
    "t",
    "o",
    "NaN",
    "😀1",
]
_DATES = ["2026-03-01", "2024-02-29", "2026-02-30", "0001-01-01", "9999-12-31"]
_TIMESTAMPS = [
    *("2026-03-01T00:00:00", "2026-03-01T12:30:15.25", "2024-02-29T23:59:59.999999", "2026-01-31T09:00:00"),
    *("2021-01-03T17:00:00", "2000-12-31T00:00:00.000001", "1969-12-31T23:59:59.5", "1600-03-01T01:02:03"),
    *("0001-01-01T00:00:00", "9999-12-31T23:59:59.999999"),
]
_EPOCH_MS = [0, -1, 1772323200000, 1772368215250, 1772368220250, 1709251199999, 253402300799999]
_INTERVALS = ["0 seconds", "5 seconds", "1 millisecond", "90 minutes", "1 day", "-1 day", "1.5 hours", "2 weeks 3 days"]
_LIKE_PATTERNS = [
    "%",
    "",
    "_",
    "a%",
    "%c",
    "%b%",
    "a_c",
    r"a\_c",
    r"%\%",
    r"a\\c",
    "a_b",
    "é_",
    "___",
    "%.%",
    "A%",
    "$1",
]
_REGULAR_EXPRESSIONS = ["a", "^a", "c$", "^[0-9]+$", "a|,", "^(ab)?$", "[A-Z]", r"\.", "b{1,2}c"]


def quote_text(text):
    return "'" + text.replace("'", "''") + "'"


def _list_literals(type_name, texts, sql_format="{}"):
    return [(sql_format.format(text), f"hide(({text})::{type_name})") for text in texts]


# Fields, and then literals. `small` is an integer that PostgreSQL's text and date functions accept.
_LEAVES = {
    "boolean": (["f", "g"], _list_literals("boolean", ["true", "false"])),
    "small": (["n"], _list_literals("numeric", range(-4, 6))),
    "integer": (["a", "b", "n"], _list_literals("numeric", _INTEGERS)),
    "decimal": (["c", "d"], _list_literals("numeric", _DECIMALS + _LONG_DECIMALS)),
    "number": (["x", "y"], _list_literals("float8", map(quote_text, _FLOATS), "cast({} as double)")),
    "text": (["s", "p"], _list_literals("text", map(quote_text, _WORDS + _NUMERALS + _DATES))),
    "timestamp": (["t", "u"], _list_literals("timestamp", map(quote_text, _TIMESTAMPS), "timestamp {}")),
    "date": ([], _list_literals("date", map(quote_text, _DATES[:2] + _DATES[3:]), "date {}")),
    "time": ([], _list_literals("time", ["'00:00'", "'09:00:00'", "'12:30:15.25'", "'23:59:59.999999'"], "time {}")),
    "interval": ([], _list_literals("interval", map(quote_text, _INTERVALS), "interval {}")),
    "time_text": ([], _list_literals("timestamp", map(quote_text, _TIMESTAMPS + _DATES[:2]))),
    "epoch_ms": ([], _list_literals("numeric", [*_EPOCH_MS, 5000, 5000.5])),
    "word": ([], [(text, text) for text in map(quote_text, _WORDS)]),
    "like_pattern": ([], [(text, text) for text in map(quote_text, _LIKE_PATTERNS)]),
    "regex": ([], [(text, text) for text in map(quote_text, _REGULAR_EXPRESSIONS)]),
    "digits": ([], [(text, text) for text in ["0", "1", "2", "5", "-1"]]),
    "months": ([], [(f"interval '{text}'",) * 2 for text in ["1 month", "1 year", "-13 months", "1 month 1 day"]]),
}
VALUE_TYPES = ["boolean", "integer", "decimal", "number", "text", "timestamp", "date", "time", "interval"]
_COMPARISONS = ["=", "<>", "<", "<=", ">", ">="]
_MIXED_TYPES = [("integer", "decimal"), ("decimal", "number"), ("number", "integer")]
_DATE_PARTS = "millennium century decade year isoyear quarter month week day doy dow isodow"
_FLOAT_FUNCTIONS = "abs ceil floor sign sqrt exp ln log10 sin cos tan asin acos atan radians -"
_AS_DECIMAL = "to_shortest_decimal({0})"
_PRECISE = "{0}::numeric(1000, 400)"  # `quotient` is exact in streamdq, so PostgreSQL's is rounded before it is used

TEMPLATES = {
    "boolean": [
        *(f"{{{name}}} {operator} {{{name}}}" for name, operator in product(VALUE_TYPES, _COMPARISONS)),
        *(
            f"{{{left}}} {operator} {{{right}}}"
            for (left, right), operator in product([*_MIXED_TYPES, ("date", "timestamp")], _COMPARISONS)
        ),
        *(f"{{{name}}} {operator} {{time_text}}" for name, operator in product(["timestamp", "date"], ["=", "<"])),
        *(f"{{quotient}} {operator} {{decimal}} => round({{0}} - {{1}}, 300) {operator} 0" for operator in "=<>"),
        *(f"{{quotient}} {operator} {{number}} => round({{0}}, 300) {operator} {{1}}" for operator in "=<"),
        *(f"u {operator} {{epoch_ms}} => extract(epoch from u) * 1000 {operator} {{0}}" for operator in "=<>"),
        *(f"{{{name}}} {test}" for name, test in product(VALUE_TYPES, ["is null", "is not null"])),
        *(f"{{{name}}} is {word}distinct from {{{name}}}" for name, word in product(VALUE_TYPES, ["", "not "])),
        *(f"{{{name}}} {word}between {{{name}}} and {{{name}}}" for name, word in product(VALUE_TYPES, ["", "not "])),
        *(
            f"{{{name}}} {word} ({{leaf_{name}}}, {{leaf_{name}}})"
            for name, word in product(VALUE_TYPES, ["in", "not in"])
        ),
        *["{boolean} and {boolean}", "{boolean} or {boolean}", "not {boolean}"] * 12,
        *(f"{{boolean}} is {test}" for test in ["true", "not true", "false", "not false"]),
        *["{boolean} and {boolean} and {boolean}", "{boolean} or {boolean} and {boolean}", "l is null"],
        *(f"{{text}} {operator} {{like_pattern}}" for operator in ["like", "not like", "ilike", "~~", "!~~*"] * 2),
        *(f"{{text}} {operator} {{regex}}" for operator in ["~", "~*", "!~"]),
        "{text} like {like_pattern} escape '!'",
        "regexp_like({text}, {regex}, 'i')",
        "starts_with({text}, {text})",
        "ends_with({text}, {text}) => starts_with(reverse({0}), reverse({1}))",
        "cast({text} as boolean)",
        "cast({integer} as boolean) => {0} <> 0",
    ],
    "small": ["length({text})", "{leaf_small} + {leaf_small}", "strpos({text}, {text})"],
    "integer": [
        *(f"{{integer}} {operator} {{integer}} => check_integer({{0}} {operator} {{1}})" for operator in "+-*" * 3),
        *(f"{name}({{integer}})" for name in ["abs", "sign", "round", "floor", "-", "+"]),
        *(
            f"{name}({{decimal}}) => check_integer({name}({{0}}))"
            for name in ["ceil", "ceiling", "floor", "round", "sign"]
        ),
        *(f"{name}({{quotient}}) => check_integer({name}(round({{0}}, 300)))" for name in ["ceil", "floor", "round"]),
        *(
            f"cast({{{name}}} as {target})"
            for name, target in product(["integer", "decimal"], ["smallint", "int", "bigint"])
        ),
        *(
            f"extract({part} from {{timestamp}}) => extract({part} from check_calendar({{0}}))"
            for part in _DATE_PARTS.split()
        ),
        *(f"extract({part} from {{{name}}})" for part, name in product(["hour", "minute"], ["timestamp", "time"])),
        "date_part('second', {timestamp}) => floor(extract(second from {0}))",
        "{integer} % {integer}",
        "mod({integer}, {integer})",
        "div({integer}, {integer})",
        "div({decimal}, {decimal}) => check_integer(div({0}, {1}))",
        "{small} & {small} => {0}::int & {1}::int",
        "{small} | {small} => {0}::int | {1}::int",
        f"cast({{number}} as bigint) => {_AS_DECIMAL}::bigint",
        "cast({text} as int)",
        "cast({boolean} as int)",
        "{boolean} + {boolean} => {0}::int + {1}::int",
        r"try_cast({leaf_text} as bigint) => case when {0} ~ '^ *[+-]?[0-9]+ *$' then {0}::bigint end",
        "length({text})",
        "char_length({text})",
        "octet_length({text})",
        "position({text} in {text})",
        "{date} - {date}",
        "array_length(l) => jsonb_array_length(l)",
        "cardinality(l) => jsonb_array_length(l)",
    ],
    "decimal": [
        *(f"{{decimal}} {operator} {{{name}}}" for operator, name in product("+-*%", ["decimal", "integer"])),
        "- {decimal}",
        "abs({decimal})",
        "round({decimal}, {digits})",
        "round({quotient}, {digits}) => round(round({0}, 300), {1})",
        f"round({{number}}, {{digits}}) => round({_AS_DECIMAL}, {{1}})",
        f"mod({{number}}, {{leaf_decimal}}) => mod({_AS_DECIMAL}, {{1}})",
        "cast({integer} as decimal)",
        "cast({decimal} as decimal(6, 2))",
        f"cast({{number}} as decimal(20, 1)) => {_AS_DECIMAL}::decimal(20, 1)",
        "cast({text} as decimal) => require({0}::numeric <> 'NaN', {0}::numeric)",
        *(f"extract(epoch from {{{name}}})" for name in ["timestamp", "interval", "time"]),
        *(f"extract({part} from {{timestamp}})" for part in ["milliseconds", "microseconds"]),
    ],
    "quotient": [
        *(f"{{{name}}} / {{{name}}} => {_PRECISE} / {{1}}" for name in ["integer", "decimal"] * 2),
        f"power({{leaf_decimal}}, {{leaf_small}}) => power({_PRECISE}, {{1}})",
        f"pow({{leaf_integer}}, {{leaf_small}}) => ({_PRECISE} ^ abs({{1}})) ^ sign({{1}})",
        *(f"{{quotient}} {operator} {{decimal}}" for operator in "+*/"),
        "{quotient} - {quotient}",
        "{interval} / {interval} => extract(epoch from {0})::numeric(1000, 400) / extract(epoch from {1})",
    ],
    "number": [
        *(f"{{number}} {operator} {{{name}}}" for operator, name in product("+-*/", ["number", "integer", "decimal"])),
        *(f"{name}({{number}})" for name in _FLOAT_FUNCTIONS.split()),
        f"round({{number}}) => abs(round({_AS_DECIMAL}))::float8 * (case when {{0}}::text ~ '^-' then -1 else 1 end)",
        "degrees({number}) => {0} * (180 / pi())",
        "log2(power(2, {leaf_small})) => {0}::float8",
        "power({number}, {number})",
        "atan2({number}, {number})",
        "pi() => hide(pi())",
        *(f"cast({{{name}}} as double precision)" for name in ["integer", "decimal"]),
        "cast({quotient} as double) => round({0}, 300)::float8",
        "cast({number} as real) => {0}::real::float8",
        "cast({text} as float) => check_finite({0}::float8)",
    ],
    "text": [
        *(f"{name}({{text}})" for name in ["lower", "upper"]),
        *(f"{name}({{text}}) => {name}({{0}}, e' \\n')" for name in ["trim", "ltrim", "rtrim"]),
        *(f"{name}({{text}}, {{text}})" for name in ["trim", "ltrim", "rtrim", "concat"]),
        *(f"trim({side} {{text}} from {{text}})" for side in ["", "both", "leading", "trailing"]),
        *(f"{name}({{text}}, {{small}}) => {name}({{0}}, {{1}}::int)" for name in ["left", "right", "substr"] * 2),
        "substr({text}, {small}, {small}) => substr({0}, {1}::int, {2}::int)",
        "substring({text} from {small} for {small}) => substring({0} from {1}::int for {2}::int)",
        "split_part({text}, {text}, {small}) => split_part({0}, {1}, {2}::int)",
        "split_part({text}, ',', {small}) => split_part({0}, ',', {1}::int)",
        "replace({text}, {word}, {word})",
        "{text} || {text}",
        "{text} || {boolean}",
        "concat_ws({text}, {text}, {text}, {leaf_integer})",
        "cast({text} as varchar(2))",
        "cast({integer} as text) => trim_scale({0})::text",
        "cast({leaf_decimal} * {leaf_decimal} as text) => trim_scale({0} * {1})::text",
        "cast(cast({decimal} as decimal(30, 2)) as text)",
        f"cast({{number}} as text) => trim_scale({_AS_DECIMAL})::text",
        "cast({time} as text)",
        "cast({date} as text) => check_calendar({0})::date::text",
        "cast({timestamp} as text) => check_calendar({0})::text",
        "strftime({timestamp}, '%d/%m/%Y %H:%M:%S%.6f') => to_char(check_calendar({0}), 'DD/MM/YYYY HH24:MI:SS.US')",
    ],
    "timestamp": [
        *(f"{{timestamp}} {operator} {{interval}}" for operator in "+-"),
        *(f"{{timestamp}} {operator} {{months}} => check_calendar({{0}}) {operator} {{1}}" for operator in "+-"),
        *(f"u {operator} {{leaf_small}} => u {operator} {{0}} * interval '1 millisecond'" for operator in "+-"),
        "{interval} + {timestamp}",
        "{date} + {interval}",
        "cast({date} as timestamp)",
        "coalesce({timestamp}, {time_text})",
        "cast(cast({timestamp} as text) as timestamp) => check_calendar({0})",
        "strptime(strftime({timestamp}, '%Y%m%d %T%.6f'), '%Y%m%d %T.%f') => check_calendar({0})",
    ],
    "date": [
        "date({timestamp})",
        "cast({timestamp} as date)",
        "date({leaf_text}) => require({0} ~ '^....-..-..$', {0})::date",
        *(f"{{date}} {operator} {{small}} => {{0}} {operator} {{1}}::int" for operator in "+-"),
    ],
    "time": ["cast({timestamp} as time)", "{time} + {interval}", "{time} - {interval}"],
    "interval": [
        *(f"{{{name}}} - {{{name}}}" for name in ["timestamp", "timestamp", "time", "interval"]),
        "{interval} + {interval}",
        "- {interval}",
        "{leaf_interval} * {leaf_small}",
        "abs({interval}) => greatest({0}, -{0})",
    ],
}
for _name in VALUE_TYPES:
    TEMPLATES[_name] += [
        template.replace("T", _name)
        for template in [
            "case when {boolean} then {T} else {T} end",
            "case when {boolean} then {T} when {boolean} then {T} end",
            "case {small} when {small} then {T} else {T} end",
            "if({boolean}, {T}, {T}) => case when {0} then {1} else {2} end",
            "coalesce({T}, {T}, {T})",
            "ifnull({T}, {T}) => coalesce({0}, {1})",
            "nullif({T}, {T})",
            "least({T}, {T})",
            "greatest({T}, {T}, {T})",
        ]
    ]


def generate_expression(rng, type_name, depth):
    """Return our spelling and PostgreSQL's."""
    is_leaf = type_name.startswith("leaf_") or type_name not in TEMPLATES or depth <= 0 or rng.random() < 0.15
    type_name = type_name.removeprefix("leaf_")
    if is_leaf and type_name in _LEAVES:
        fields, literals = _LEAVES[type_name]
        if fields and rng.random() < 0.7:
            return (rng.choice(fields),) * 2
        sql, reference = rng.choice(literals)
        return f"({sql})" if sql.startswith("-") else sql, reference
    template, _, reference = rng.choice(TEMPLATES[type_name][: 4 if is_leaf else None]).partition(" => ")
    operands = [generate_expression(rng, name, depth - 1) for name in re.findall(r"\{(\w+)\}", template)]
    template = re.sub(r"\{\w+\}", "{}", template)
    sql = template.format(*(operand[0] for operand in operands))
    reference = (reference or template).format(*(operand[1] for operand in operands))
    return f"({sql})", f"(({reference})::numeric)" if type_name in ("small", "integer") else f"({reference})"


def generate_record(rng):
    """Return a JSON document, in which each field is sometimes missing."""
    choices = {
        "fg": ["true", "false"],
        "n": range(-4, 6),
        "ab": _INTEGERS,
        "c": _DECIMALS + _LONG_DECIMALS,
        "d": _DECIMALS,
        "xy": _FLOATS,
        "sp": [json.dumps(text) for text in _WORDS * 2 + _NUMERALS + _DATES],
        "t": [json.dumps(text) for text in _TIMESTAMPS],
        "u": _EPOCH_MS,
        "l": ["[]", "[1]", "[null, {}]"],
    }
    members = [f'"{name}": {rng.choice(values)}' for names, values in choices.items() for name in names]
    return "{" + ", ".join(member for member in members if rng.random() < 0.85) + "}"
