import random
from decimal import Decimal
from fractions import Fraction

import polars as pl
import pytest

from streamdq import Judge
from streamdq.authoring.examples import load_examples
from streamdq.core.decimals import parse_float
from streamdq.core.errors import ConfigError
from streamdq.core.fieldtypes import DecimalType
from tests.core.helpers import build_engine, get_failed_rules, get_failure_messages
from tests.core.monitors.timeline import MonitorSimulator, make_record
from tests.formats.support import build_logical_type, evaluate_values, open_format
from tests.sources.support import encode_avro_file, encode_parquet_file, get_source_failed_rules

LARGE_AMOUNT, NEXT_AMOUNT = "12345678901234567.89", "12345678901234567.9"  # the same float


def build_records(*literals):
    return [f'{{"v":{literal}}}'.encode() for literal in literals]


@pytest.fixture(params=["fields", "whole record"])
def build_rules(request, tmp_path):
    """Return rules for the field `v`. With a JSON Schema, they decode whole records."""
    (schema_path := tmp_path / "schema.json").write_text("true")
    checks = "{}" if request.param == "fields" else f"{{schema: {{json_schema: {schema_path}}}}}"
    return lambda settings: f"{{fields: {{v: {{{settings}}}}}, checks: {checks}}}"


@pytest.mark.parametrize(
    ("settings", "valid_literals", "invalid_literals"),
    [
        (
            "type: decimal",
            [
                "0",
                "-0.0",
                "1e19",
                "1e-18",
                f"-{'9' * 20}.{'9' * 18}",
                f"1.5{'0' * 100}",
                "0e-99999999999999999999",
                "null",
            ],
            ["1e20", "1" + "0" * 20, "1e-19", "1.0000000000000000001", "1e-400", '"1"', "true", "[1.5]", '{"a":1.5}'],
        ),
        ("scale: 2", ["12.3", "12.300", "1230e-2", "9" * 36], ["12.301", "0.1000000000000000055", "1" + "0" * 36]),
        ("scale: 0", ["3.0", "9" * 38, "9" * 38 + ".0"], ["0.5", "1e38"]),
        ("scale: 38", ["0", "0." + "9" * 38], ["1", "1e-39"]),
        (
            "scale: 2, quoted: true",
            ['"12.30"', '"-0.500"', '"+5"', '"1e2"', '".5"', "12.3"],
            [
                '"12.301"',
                '""',
                '" 1"',
                '"1,5"',
                '"1_0"',
                '"NaN"',
                '"Infinity"',
                '"1\\n"',
                '"\\"1\\""',
                '"\\u0661"',
                '"null"',
            ],
        ),
        (
            "type: integer",
            ["3.0", "9007199254740993.0", "1e30", "9" * 38 + ".0"],
            ["9007199254740993.5", "3.0000000000000001", "1e-400", "1e38"],
        ),
    ],
)
def test_a_value_that_does_not_fit_fails_type(build_rules, settings, valid_literals, invalid_literals):
    failed_rules = get_failed_rules(build_rules(settings), build_records(*valid_literals, *invalid_literals))
    assert failed_rules == [[]] * len(valid_literals) + [["v.type"]] * len(invalid_literals)


def test_the_type_message_names_the_limit_or_the_setting(build_rules):
    messages = get_failure_messages(build_rules("scale: 2"), build_records("0.125", "1e36", '"12.30"', '"free"'))
    assert [record_messages["v.type"] for record_messages in messages] == [
        "v is 0.125 (over the limit of 2 digits after the point), not a decimal",
        "v is 1E+36 (over the limit of 36 digits before the point), not a decimal",
        "v is \"12.30\" (text, which needs 'quoted: true'), not a decimal",
        'v is "free", not a decimal',
    ]


def test_huge_exponents_and_a_million_digits_fail_without_being_expanded(build_rules):
    digits = "7" * 1_000_000
    numbers = ["1e-999999999", "1e-" + "9" * 30, f"0.{digits}"]
    texts = [f'"{text}"' for text in (*numbers, "1e999999999", "1e" + "9" * 30, digits, f"{digits}x", f"1e{digits}")]
    records = build_records("1e999999999", digits, *numbers, *texts)
    assert get_failed_rules(build_rules("quoted: true"), records) == [["decode"]] * 2 + [["v.type"]] * 11


def test_bounds_choices_and_ids_compare_every_digit(build_rules):
    records = build_records(LARGE_AMOUNT, NEXT_AMOUNT, f"{LARGE_AMOUNT}000", "0.1", "0.100000000000000001", "1", "1.00")
    expected_rows = {
        f"max: '{LARGE_AMOUNT}'": [1],
        "min: '0.100000000000000001'": [3],
        f"one_of: [0.1, 1, '{LARGE_AMOUNT}']": [1, 4],
        "unique_within: 1h": [2, 6],
    }
    for keyword, expected in expected_rows.items():
        failed_rules = get_failed_rules(build_rules(f"type: decimal, {keyword}"), records)
        assert [row for row, rules in enumerate(failed_rules) if rules] == expected


def test_a_fractional_bound_on_a_large_integer_is_exact():
    records = build_records(9007199254740993, 9007199254740994)
    assert get_failed_rules("fields: {v: {type: integer, min: '9007199254740993.5'}}", records) == [["v.min"], []]


def test_list_elements_nested_fields_keys_and_headers_keep_every_digit():
    settings = f"{{type: decimal, max: '{LARGE_AMOUNT}'}}"
    rules = f"fields: {{'a[].v': {settings}, b.v: {settings}, $key: {settings}, $headers.h: {settings}}}"
    amounts = [LARGE_AMOUNT, NEXT_AMOUNT]
    records = [None, b"{", *(f'{{"a":[{{"v":1}},{{"v":{amount}}}],"b.v":{amount}}}'.encode() for amount in amounts)]
    keys = [b"1", b"1", *map(str.encode, amounts)]
    messages = get_failure_messages(rules, records, keys=keys, headers=[[("h", key)] for key in keys])
    assert list(map(list, messages)) == [[], ["decode"], [], ["a[].v.max", "b.v.max", "$key.max", "$headers.h.max"]]
    assert messages[3]["a[].v.max"] == f"a[1].v is {NEXT_AMOUNT}, above the maximum of {LARGE_AMOUNT}"


def test_files_of_each_format_keep_every_digit(tmp_path):
    amounts = [LARGE_AMOUNT, NEXT_AMOUNT]
    records = [{"v": Decimal(amount)} for amount in amounts]
    contents = {
        "a.csv": 'v\n"$12,345,678,901,234,567.89"\n' + NEXT_AMOUNT,
        "a.json": b"[" + b",".join(build_records(*amounts)) + b"]",
        "a.avro": encode_avro_file(records, {"v": build_logical_type("bytes", "decimal", precision=20, scale=2)}),
        "a.parquet": encode_parquet_file(records, {"v": pl.Decimal(20, 2)}),
    }
    rules = f"fields: {{v: {{scale: 2, max: '{LARGE_AMOUNT}'}}}}"
    for name, content in contents.items():
        assert get_source_failed_rules(rules, tmp_path / name, content) == [[], ["v.max"]], name
    cells = "v\n" + "\n".join(f"[{amount}]" for amount in amounts)
    list_rules = rules.replace("v:", "'v[]':")
    assert get_source_failed_rules(list_rules, tmp_path / "list.csv", cells) == [[], ["v[].max"]]


def test_a_float_of_a_typed_format_is_its_shortest_decimal_form(tmp_path):
    content = encode_avro_file([{"v": value} for value in (0.1, 0.1 + 0.2, float("nan"))], {"v": "double"})
    failed_rules = get_source_failed_rules("fields: {v: {scale: 2, one_of: [0.1]}}", tmp_path / "a.avro", content)
    assert failed_rules == [[], ["v.type"], ["v.type"]]


def test_registry_framed_json_keeps_every_digit(registry):
    frame = b"\0" + registry.register_schema("amounts", "{}", "JSON")["id"].to_bytes(4)
    record_format = open_format({"type": "json", "framing": "registry"}, registry)
    valid_record, invalid_record = build_records(LARGE_AMOUNT, NEXT_AMOUNT)
    messages = evaluate_values(
        record_format,
        f"fields: {{v: {{scale: 2, max: '{LARGE_AMOUNT}'}}}}",
        [frame + valid_record, frame + invalid_record, invalid_record],
        headers=[None, None, [("__value_schema_id", frame)]],
    )
    assert list(map(list, messages)) == [[], ["v.max"], ["v.max"]]


def test_a_python_check_receives_floats_beside_a_decimal_field(tmp_path):
    (tmp_path / "checks.py").write_text("def is_float(record):\n    return type(record['v']) is float\n")
    checks = f"{{is_float: {{python: '{tmp_path}/checks.py:is_float'}}}}"
    rules = f"{{fields: {{v: {{scale: 2, max: '{LARGE_AMOUNT}'}}}}, checks: {checks}}}"
    assert get_failed_rules(rules, build_records(LARGE_AMOUNT, NEXT_AMOUNT)) == [[], ["v.max"]]


def test_a_decimal_in_a_mapping_is_a_number_only_in_a_decimal_field():
    settings = f"{{scale: 2, max: '{LARGE_AMOUNT}'}}"
    fields = f"{{v: {settings}, a.b: {settings}, 'lines[].v': {settings}, text: {{type: string}}, q: {{quoted: true}}}}"
    valid, invalid = Decimal(LARGE_AMOUNT), Decimal(NEXT_AMOUNT)
    records = [
        {"v": valid, "a": {"b": 0.1}, "lines": ({"v": valid}, {}), "text": valid, "q": valid},
        {"v": invalid, "a.b": invalid, "lines": [{"v": valid}, {"v": invalid}]},
        {"v": LARGE_AMOUNT},
        {"v": Decimal("NaN")},
    ]
    verdicts = Judge(build_engine(f"fields: {fields}").rules).judge(records)
    failed_rules = [[violation["rule"] for violation in verdict.violations] for verdict in verdicts]
    assert failed_rules == [[], ["v.max", "a.b.max", "lines[].v.max"], ["v.type"], ["decode"]]
    assert records[0]["lines"][0]["v"] is valid


def test_an_example_record_keeps_every_digit(tmp_path):
    (tmp_path / "r.yaml").write_text(f"fields: {{v: {{type: decimal, max: {LARGE_AMOUNT}}}}}")
    examples = f"{{a: {{record: {{v: {LARGE_AMOUNT}}}}}, b: {{record: {{v: {NEXT_AMOUNT}}}, fails: [v.max]}}}}"
    (tmp_path / "r.examples.yaml").write_text(f"examples: {examples}")
    assert [result["passed"] for result in load_examples(tmp_path / "r.examples.yaml").run()] == [True, True]


def test_a_sum_of_decimals_is_exact_in_sql():
    fields = "{net: {type: decimal}, tax: {scale: 2, quoted: true}, total: {scale: 2}}"
    records = [
        f'{{"net":{net},"tax":"{tax}","total":{total}}}'.encode()
        for net, tax, total in [
            ("0.1", "0.2", "0.3"),
            (LARGE_AMOUNT, "0.01", NEXT_AMOUNT),
            (LARGE_AMOUNT, "0", NEXT_AMOUNT),
        ]
    ]
    assert get_failed_rules(f"{{fields: {fields}, checks: {{sum: {{sql: net + tax = total}}}}}}", records) == [
        [],
        [],
        ["sum"],
    ]


@pytest.mark.parametrize(("measure", "expected"), [("max", 19.99), ("sum", 39.98), ("distinct", 1), ("null_rate", 0)])
def test_a_monitor_measures_and_groups_by_a_decimal(measure, expected):
    settings = {"measure": measure, "field": "v", "by": "g", "window": "10s", "every": "1s", "max": 1}
    simulator = MonitorSimulator(settings, {"v": {"quoted": True}, "g": {"type": "decimal"}})
    records = [make_record(1, v=value, g=group) for value in (19.99, "19.990") for group in (100, 0.5)]
    latest_values = simulator.send(records).advance_to(10).latest_values
    assert latest_values == pytest.approx(
        {"100": expected, "0.5": expected}, rel=1e-3 if measure == "distinct" else 0, abs=0
    )


@pytest.mark.parametrize("scale", [0, 2, 18, 38])
def test_a_column_equals_exact_arithmetic_on_random_literals(scale):
    rng, literals = random.Random(scale), []
    for _ in range(1500):
        integer_part, fraction = (rng.randrange(10 ** rng.choice([0, 2, 16, 21, 38])) for _ in range(2))
        literals.append(f"{rng.choice('+-')}{integer_part}.{fraction}{rng.choice(['', '00', 'e3', 'e-2'])}")
    unscaled_values = [Fraction(literal) * 10**scale for literal in literals]
    expected = [int(value) if value.is_integer() and abs(value) < 10**38 else None for value in unscaled_values]
    for values in (literals, list(map(parse_float, literals))):
        assert DecimalType(scale, quoted=True).read_values(values)[0].to_physical().to_list() == expected


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ("scale: 39", "less than or equal to 38"),
        ("type: number, scale: 2", "applies to type decimal, but v has type number"),
        ("type: string, quoted: true", "applies to type decimal, but v has type string"),
        ("scale: 2, min: 0.001", r"0.001 \(over the limit of 2 digits after the point\)"),
    ],
)
def test_an_invalid_decimal_setting_is_a_configuration_error(settings, expected_message):
    with pytest.raises((ConfigError, ValueError), match=expected_message):
        build_engine(f"fields: {{v: {{{settings}}}}}")
