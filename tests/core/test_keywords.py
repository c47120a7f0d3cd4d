import pytest

from tests.core.helpers import NOW_MS, build_batch, build_engine, evaluate_batch, get_failed_rules, get_failure_messages

LARGE_INTEGER = 2**100


def assert_field_verdicts(spec, rule, valid_values, invalid_values):
    """Evaluate the values in one batch and individually, because a column of one type takes a fast path."""
    rules = f"fields: {{v: {{{spec}}}}}"
    records = [{"v": value} for value in (*valid_values, *invalid_values)]
    expected = [[]] * len(valid_values) + [[f"v.{rule}"]] * len(invalid_values)
    assert get_failed_rules(rules, records) == expected
    assert [get_failed_rules(rules, [record])[0] for record in records] == expected


@pytest.mark.parametrize(
    ("spec", "valid_values", "invalid_values"),
    [
        ("type: string", ["", "é\0"], [1, True, [], {}]),
        ("type: integer", [3, 3.0, -LARGE_INTEGER, 10**38 - 1], ["12", True, 1.5, 10**38, -(10**50), 1e300, [1]]),
        ("type: number", [3, 1.5, LARGE_INTEGER, 1.7e308, 1.7e308], ["1.5", True, 10**400, {}]),
        ("type: boolean", [True, False], [0, 1, "true"]),
        ("type: list", [[], [1, "a"]], ["[]", {}, 0]),
        ("type: object", [{}, {"a": 1}], ["{}", [], False]),
        (
            "type: timestamp",
            ["2026-01-01", "2026-01-01 10:00", "2026-01-01t10:00:00.123456789z", "20260101T101010+0200"],
            [NOW_MS, "1767225600", "202601", "2026-02-30", "2026-01-01-10", "2026-01-01x10:00", "yesterday", ""],
        ),
        (
            "type: timestamp",
            ["2026-01-24T23:24:24", "2026-01-09T10:00:00-09:59", "20260124T000000+0959"],
            ["2026-01-01T24:00:00", "20260101T240000Z", "2026-01-01T10:00+01:60", "2026-01-01T10:00-01:00:60"],
        ),
        (
            "type: timestamp, unit: ms",
            [NOW_MS, NOW_MS + 0.5, 0, -1],
            [2**63 - 1, 1e300, str(NOW_MS), "2026-01-01", True],
        ),
    ],
)
def test_values_are_not_coerced(spec, valid_values, invalid_values):
    assert_field_verdicts(spec, "type", [*valid_values, None], invalid_values)


@pytest.mark.parametrize(
    ("spec", "valid_values", "invalid_values"),
    [
        ("min: 0", [0, -0.0, 1e300], [-1, -1e-300]),
        ("max: 99.9", [99.9, -LARGE_INTEGER], [99.91, LARGE_INTEGER]),
        ("max: '5'", [5], [6]),
        ("type: integer, min: 0.5", [1, LARGE_INTEGER], [0, -LARGE_INTEGER]),
        (f"type: integer, min: {LARGE_INTEGER}", [LARGE_INTEGER, LARGE_INTEGER + 1], [LARGE_INTEGER - 1, 0]),
        (f"type: integer, max: {2**53}", [2**53], [2**53 + 1]),
        ("min: '2026-01-01'", ["2026-01-01", "2025-12-31T23:30:00-01:00"], ["2026-01-01T00:30:00+01:00"]),
        ("unit: s, max: '2026-01-01'", [NOW_MS // 1000], [NOW_MS // 1000 + 0.5]),
        (f"unit: us, max: {NOW_MS * 1000}", [NOW_MS * 1000], [NOW_MS * 1000 + 1]),
        ("unit: ns, min: '2026-01-01'", [NOW_MS * 10**6], [NOW_MS * 10**6 - 1]),
        ("min_length: 2", ["ab", "éé"], ["", "é"]),
        ("max_length: 2", ["", "😀😀"], ["abc"]),
        ("type: list, min_length: 1", [[None]], [[]]),
        ("type: list, max_length: 1", [[], [[1, 2]]], [[1, 2]]),
        ("one_of: [USD, 'NO']", ["USD", "NO"], ["usd", "USD ", ""]),
        ("one_of: [1, 2.5]", [1, 1.0, 2.5], [2]),
        ("one_of: [0.0]", [0, -0.0], [1]),
        (f"one_of: [{2**53 + 1}, {LARGE_INTEGER}]", [2**53 + 1, LARGE_INTEGER], [2**53, LARGE_INTEGER + 1]),
        ("one_of: [true]", [True], [False]),
        ("pattern: 'b+'", ["abba"], ["", "B"]),
        ("pattern: '^[0-9]+$'", ["12"], ["12\n", "١٢"]),
        ("pattern: '^(a+)+$'", ["aaa"], ["a" * 10_000 + "!"]),
        ("format: uuid", ["123E4567-e89b-12d3-a456-426614174000"], ["123e4567e89b12d3a456426614174000", ""]),
        ("format: email", ["a.b+c@example.com", '"a b"@[10.0.0.1]'], ["a..b@example.com", "a@", "a@b@c", "é@b.fr"]),
        ("format: ipv4", ["0.0.0.0", "255.1.10.199"], ["256.1.1.1", "01.1.1.1", "1.1.1", "1.1.1.1\n"]),
        ("format: ipv6", ["::", "fe80::1", "::ffff:10.0.0.1", "1:2:3:4:5:6:7:8"], ["1::2::3", "fe80::1%eth0", "1:2"]),
        ("format: url", ["https://a.b/c%20?d=e#f", "s3://[::1]:80"], ["a.b/c", "http://a b", "mailto:a@b", "http://"]),
        ("format: date", ["2024-02-29"], ["2026-02-29", "2026-1-01", "2026-01-01T00:00:00Z"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_keyword_passes_valid_and_null_values_and_fails_invalid_ones(spec, valid_values, invalid_values):
    keyword = spec.split(", ", 1)[1] if spec.startswith(("type", "unit")) else spec
    assert_field_verdicts(spec, keyword.partition(":")[0], [*valid_values, None], invalid_values)


@pytest.mark.parametrize(
    ("type_name", "empty_value"),
    [("string", ""), ("integer", 0), ("number", 0), ("boolean", False), ("list", []), ("object", {})],
)
def test_required_accepts_an_empty_value_but_not_null(type_name, empty_value):
    assert_field_verdicts(f"type: {type_name}, required: true", "required", [empty_value], [None])
    assert_field_verdicts("required: true", "required", [empty_value], [None])


def test_required_false_makes_no_rule():
    assert build_engine("fields: {v: {required: false}}").rules.names == ["decode"]


def test_a_wrong_type_fails_only_type():
    assert_field_verdicts(
        "type: integer, required: true, min: 5, one_of: [5], unique_within: 1h", "type", [], ["1", "1"]
    )


def test_time_bounds_are_inclusive_and_relative_to_the_kafka_timestamp():
    timestamp_ms = NOW_MS - 10**10
    records = [{"at": timestamp_ms + offset_ms} for offset_ms in (-60_000, 1000, -60_001, 1001)]
    rules = "fields: {at: {unit: ms, max_delay: 1m, max_future: 1s}}"
    failed_rules = get_failed_rules(rules, records, timestamps=[timestamp_ms] * 4)
    assert failed_rules == [[], [], ["at.max_delay"], ["at.max_future"]]


def test_seconds_in_a_millisecond_field_get_a_hint():
    rules = "fields: {at: {unit: ms, max_delay: 10m}}"
    (record_messages,) = get_failure_messages(rules, [{"at": 1767225600}], timestamps=[NOW_MS])
    assert "looks like seconds" in record_messages["at.max_delay"]


def test_a_time_rule_fails_when_the_kafka_timestamp_is_out_of_range():
    rules = "fields: {at: {unit: ms, max_future: 1m}}"
    assert get_failed_rules(rules, [{"at": NOW_MS}], timestamps=[2**63 - 1]) == [["at.max_future"]]


def test_a_warning_is_counted_but_leaves_the_record_clean():
    engine = build_engine("fields: {v: {min: 0, on_fail: warn}}")
    verdicts = evaluate_batch(engine, build_batch([{"v": -1}, {"v": "x"}, {}]))
    assert not verdicts.compute_rejected_mask().any()
    assert verdicts.count_by_rule() == {"decode": (3, 0), "v.type": (2, 1), "v.min": (1, 1)}


def test_a_check_is_one_rule_that_fails_if_any_keyword_or_the_type_does():
    rules = "checks: {range: {field: v, min: 0, max: 9}}"
    record_messages = get_failure_messages(rules, [{"v": 5}, {"v": -1}, {"v": 10}, {"v": "5"}])
    assert [messages_by_rule.get("range") for messages_by_rule in record_messages] == [
        None,
        "v is -1, below the minimum of 0",
        "v is 10, above the maximum of 9",
        'v is "5", not a number',
    ]


def test_when_checks_only_the_records_for_which_it_is_true():
    rules = "fields: {kind: {type: string}, size: {required: true, when: kind = 'video'}}"
    verdicts = evaluate_batch(build_engine(rules), build_batch([{"kind": "video"}, {"kind": "text"}, {}]))
    assert verdicts.count_by_rule()["size.required"] == (1, 1)
    assert verdicts.compute_rejected_mask().tolist() == [True, False, False]


def test_when_is_evaluated_per_list_element():
    rules = "fields: {'a[].on': {type: boolean}, 'a[].n': {min: 0, when: 'a[].on'}}"
    records = [{"a": [{"on": True, "n": 1}, {"on": False, "n": -1}]}, {"a": [{"n": -1}, {"on": True, "n": -2}]}]
    assert get_failure_messages(rules, records) == [{}, {"a[].n.min": "a[1].n is -2, below the minimum of 0"}]


def test_a_when_that_cannot_be_evaluated_fails_the_rule():
    rules = "fields: {s: {type: string}, v: {required: true, when: cast(s as int) > 0}}"
    (record_messages,) = get_failure_messages(rules, [{"s": "x", "v": 1}])
    assert record_messages == {"v.required": "when: cast(s as int) > 0 cannot be evaluated"}


def test_a_long_value_is_truncated_in_its_message():
    (record_messages,) = get_failure_messages("fields: {v: {max_length: 1}}", [{"v": "x" * 10_000}])
    assert record_messages == {"v.max_length": f'v is "{"x" * 60}"..., longer than 1 character'}


SENSITIVE_RULES = """
fields:
  card: {type: string, sensitive: true, format: uuid, max_length: 1, pattern: x, one_of: [x]}
  account: {sensitive: true}
  account.id: {type: integer, max: 0}
  user: {type: object}
  user.pin: {type: string, sensitive: true}
  codes: {type: list}
  codes[]: {type: integer, sensitive: true, max: 0}
  token: {sensitive: true, unique_within: 1h}
  $key: {type: integer, sensitive: true, max: 0}
  $headers.auth: {sensitive: true}
checks:
  header: {sql: $headers.auth = ''}
  cast: {sql: cast(card as int) > 0}
  compare: {sql: account.id < 0}
  retyped: {field: card, type: integer}
  nested: {field: account.name, max_length: 1}
  flattened: {field: '"user.pin"', max_length: 1}
  pair: {fields: [token, token], unique_within: 1h}
"""


def test_sensitive_values_never_appear_in_messages():
    records = [
        {"card": "4242a", "account": {"id": 4242, "name": "4242"}, "codes": [4242], "user.pin": "4242"},
        {"card": 4242, "account": "4242", "user": '{"pin": "4242"}', "codes": "4242"},
        {"card": ["4242"], "user": {"pin": 4242}, "codes": [{"4242": 4242}]},
        {"token": "4242"},
        {"token": "4242"},
        b'{"card": "4242" 4242}',
        b'"4242"',
    ]
    keys = [b"4242", b"4242\xff", *[None] * 5]
    headers = [[("auth", b"4242")], *[None] * 6]
    record_messages = get_failure_messages(SENSITIVE_RULES, records, keys=keys, headers=headers)
    assert set().union(*record_messages) == set(build_engine(SENSITIVE_RULES).rules.names)
    assert "4242" not in str(record_messages)
