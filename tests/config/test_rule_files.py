import pytest

from streamdq import Judge, Record, StreamdqError, load_rules


@pytest.fixture
def rules_loader(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load_rules_text(text):
        (tmp_path / "rules.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_rules("rules.yaml")

    return load_rules_text


def get_load_error(rules_loader, text):
    with pytest.raises(StreamdqError) as exc_info:
        rules_loader(text)
    assert "\n" not in str(exc_info.value)
    return str(exc_info.value)


def test_a_config_error_has_file_line_key_path_and_suggestion(rules_loader):
    text = "fields:\n  price:\n    type: number\n    requierd: true\n"
    expected_error = "rules.yaml:4: fields.price.requierd: unknown key; did you mean 'required'?"
    assert get_load_error(rules_loader, text) == expected_error


@pytest.mark.parametrize(
    ("line", "expected_error"),
    [
        ("v: {type: interger}", "did you mean 'integer'?"),
        ("v: {format: uid}", "did you mean 'uuid'?"),
        ("v: {on_fail: warning}", "did you mean 'warn'?"),
        ("v: {enum: [a]}", "the keys here are"),
        ("v: string", "must be a mapping"),
        ("v: {min: }", "needs a value"),
        ("v: {required: yes}", "must be a boolean"),
        ("v: {min: low}", 'v is a number, but "low" is not'),
        ("v: {min: .nan}", "v is a number"),
        ("v: {min: 5, max: 1}", "is above max"),
        ("v: {type: string, min: 0}", "applies to type number or integer or decimal or timestamp"),
        ("v: {type: string, one_of: [1]}", "put it in quotes"),
        ("v: {one_of: [a, null]}", "null is not allowed here"),
        ("v: {one_of: []}", "at least 1 item"),
        ("v: {min_length: -1}", "greater than or equal to 0"),
        ("v: {pattern: '(?=a)'}", "look-around"),
        ("v: {type: number, unit: ms}", "only a timestamp has a unit"),
        ("v: {max_delay: 10}", "duration with a unit"),
        ("v: {unique_within: 10ms}", "at least 1s"),
        ("v: {min: 0, sample: 10}", "fraction from 0% to 100%"),
        ("v: {min: 0, sample: 0%}", "greater than 0"),
        ("v: {sql: price > 0}", "put it under checks"),
        ("v: {min: 0, when: prise > 0}", "did you mean 'price'?"),
        ("v: {one_of: ['${STREAMDQ_NOT_SET}']}", "STREAMDQ_NOT_SET is not set"),
        ("v[]: {unique_within: 1h}", "cannot be in a list"),
        ("v[].n[]: {min: 0, when: 'v[].k > 0'}\n  v[].k: {type: number}", "a different list"),
        ("v[0]: {min: 0}", "not a field path"),
        ("$header.v: {required: true}", "did you mean '$headers.v'?"),
        ("$timestamp: {type: integer}", "always a timestamp"),
        ("'\"price\"': {min: 0}", "declared twice"),
        ("price: {min: 0}", "duplicate key"),
        ("v: {min: 0]", "not valid YAML"),
        ("v: !!python/name:os.getcwd", "not valid YAML"),
        ("v: {required: !!bool x}", "the value cannot be read as bool"),
        ("v: {min: !!float ''}", "the value cannot be read as float"),
        pytest.param(f"v: {{min: {'9' * 5000}}}", "the value cannot be read as int", id="5000-digit integer"),
        (r'v: {pattern: "\U99999999"}', "outside the Unicode range"),
        (r'v: {"a\nb": 1}', r"fields.v.a\nb: unknown key"),
    ],
)
def test_a_field_error_is_reported_with_its_line(rules_loader, line, expected_error):
    error_message = get_load_error(rules_loader, f"fields:\n  price: {{type: number}}\n  {line}\n")
    assert error_message.startswith("rules.yaml:3: ")
    assert expected_error in error_message


@pytest.mark.parametrize(
    ("line", "expected_error"),
    [
        ("check: {}", "did you mean 'checks'?"),
        ("event_time: prise", "did you mean 'price'?"),
        ("event_time: price", "with type timestamp"),
        ("checks: {c: {field: price}}", "needs a rule keyword"),
        ("checks: {c: {min: 0}}", "add 'field:'"),
        ("checks: {c: {fields: [a, b], min: 0}}", "only unique_within and max_count take several"),
        ("checks: {c: {field: a, fields: [b], unique_within: 1h}}", "not both"),
        ("checks: {c: {field: price, min: 0, unique_within: 1h}}", "the only keyword in its check"),
        ("checks: {decode: {sql: price > 0}}", "another rule has this name"),
        ("checks: {price.type: {sql: price > 0}}", "another rule has this name"),
    ],
)
def test_an_error_outside_fields_is_reported_with_its_line(rules_loader, line, expected_error):
    error_message = get_load_error(rules_loader, f"fields: {{price: {{type: number}}}}\n{line}\n")
    assert error_message.startswith("rules.yaml:2: ")
    assert expected_error in error_message


NESTED_ALIASES_YAML = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9))


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        ("", "empty"),
        ("- a", "must be a mapping"),
        (b"\xff\x00", "not valid YAML"),
        ("#" * 1_000_001, "larger than the limit"),
        ("[" * 1000, "not valid YAML"),
        ("&a [*a]", "nested more than 64 deep"),
        (NESTED_ALIASES_YAML, "more than 200,000 values"),
    ],
    ids=["empty", "list", "binary", "large", "deep", "recursive", "aliases"],
)
def test_an_invalid_file_is_rejected(rules_loader, text, expected_error):
    assert expected_error in get_load_error(rules_loader, text)


def test_a_missing_file_is_reported(tmp_path):
    with pytest.raises(StreamdqError, match=r"absent\.yaml: No such file"):
        load_rules(tmp_path / "absent.yaml")


def test_variable_interpolation_cannot_change_the_yaml_structure(rules_loader, monkeypatch):
    monkeypatch.setenv("ALLOWED", "a, b]")
    verdicts = Judge(rules_loader("fields: {v: {one_of: ['${ALLOWED}']}}")).judge([{"v": "a, b]"}, {"v": "a"}])
    assert [verdict.valid for verdict in verdicts] == [True, False]


def test_yaml_leaves_dates_and_country_codes_as_text(rules_loader):
    verdicts = Judge(rules_loader("fields: {v: {one_of: [NO, 2026-01-01]}}")).judge([{"v": "NO"}, {"v": "2026-01-01"}])
    assert [verdict.valid for verdict in verdicts] == [True, True]


def test_the_fingerprint_depends_on_rules_and_not_on_formatting(rules_loader):
    fingerprint = rules_loader("fields: {v: {min: 0, max: 1}}").fingerprint
    assert rules_loader("# a comment\nfields:\n  v:\n    max: 1\n    min: 0\n").fingerprint == fingerprint
    assert rules_loader("fields: {v: {min: 0, max: 2}}").fingerprint != fingerprint


def get_failed_rules(rules, *records):
    return [[violation["rule"] for violation in verdict.violations] for verdict in Judge(rules).judge(records)]


@pytest.mark.parametrize(
    "settings",
    [
        "type: decimal, max: 12345678901234567.89",
        "type: decimal, one_of: [0.1, 12_345_678_901_234_567.890]",
        "scale: 2, min: 0.1, max: 1234567890123456789e-2",
    ],
)
def test_a_number_in_a_rule_file_keeps_every_digit(rules_loader, settings):
    records = (f'{{"v":{literal}}}' for literal in ("0.1", "12345678901234567.89", "12345678901234567.9"))
    assert list(map(len, get_failed_rules(rules_loader(f"fields: {{v: {{{settings}}}}}"), *records))) == [0, 0, 1]


def test_the_last_digit_of_a_bound_is_part_of_the_fingerprint_and_of_validation(rules_loader):
    template = "fields: {v: {type: decimal, min: 12345678901234567.88, max: 12345678901234567.8%d}}"
    assert rules_loader(template % 8).fingerprint != rules_loader(template % 9).fingerprint
    assert "is above max" in get_load_error(rules_loader, template % 7)


@pytest.mark.parametrize(
    "text",
    [
        "fields: {zip: {one_of: [02138, 10001]}}",
        "fields: {zip: {type: string, one_of: ['10001', 02138]}}",
        "fields: {zip: {<<: {one_of: [01.10]}}}",
        "checks: {known_zip: {field: zip, one_of: [02138]}}",
    ],
)
def test_a_choice_with_a_leading_zero_does_not_imply_a_number(rules_loader, text):
    assert "one_of: YAML drops a number's leading zero; quote each value" in get_load_error(rules_loader, text)


def test_a_choice_with_a_leading_zero_may_be_quoted_or_of_a_numeric_type(rules_loader):
    fields = "{zip: {one_of: ['02138']}, month: {type: integer, one_of: [01, 010]}, rate: {one_of: [0, 0.5]}}"
    rules = rules_loader(f"{{fields: {fields}, checks: {{october: {{field: month, one_of: [010]}}}}}}")
    assert get_failed_rules(rules, {"zip": "02138", "month": 10, "rate": 0.5}) == [[]]


@pytest.mark.parametrize("check", ["min: 0, max: 100", "one_of: [1]", "type: number", "unique_within: 1h"])
@pytest.mark.parametrize("field_setting", ["when: kind = 'impression'", "sample: 0.000001", "on_fail: warn"])
def test_a_check_fails_a_wrong_type_that_the_field_does_not_reject(rules_loader, field_setting, check):
    fields = f"{{kind: {{type: string}}, price: {{type: number, required: true, {field_setting}}}}}"
    rules = rules_loader(f"{{fields: {fields}, checks: {{price_check: {{field: price, {check}}}}}}}")
    valid, invalid = Judge(rules).judge([{"kind": "click", "price": 1}, {"kind": "click", "price": "9999"}])
    assert valid.valid and not invalid.valid
    assert invalid.violations[-1] == {"rule": "price_check", "message": 'price is "9999", not a number'}


@pytest.mark.parametrize("settings", ["when: kind = 'click'", "sample: 100%", "on_fail: warn"])
def test_a_wrong_type_fails_only_type_if_that_rule_covers_the_check(rules_loader, settings):
    fields = f"{{kind: {{type: string}}, price: {{type: number, {settings}}}}}"
    checks = f"{{price_range: {{field: price, max: 100, {settings}}}, has_price: {{field: price, required: true}}}}"
    rules = rules_loader(f"{{fields: {fields}, checks: {checks}}}")
    assert get_failed_rules(rules, {"kind": "click", "price": "9999"}) == [["price.type"]]


def test_sql_fails_if_a_wrong_type_that_no_rule_rejects_makes_it_null(rules_loader):
    fields = "{kind: {type: string}, 'prices[]': {type: number, when: kind = 'impression'}}"
    rules = rules_loader(f"""{{fields: {fields}, checks: {{cheap: {{sql: "kind = 'free' or prices[] <= 100"}}}}}}""")
    records = [{"kind": "click", "prices": [1, "9999"]}, {"kind": "free", "prices": ["none"]}, {"prices": [None]}]
    assert get_failed_rules(rules, *records) == [["cheap"], [], []]


def test_sql_fails_if_a_key_without_a_type_is_not_text(rules_loader):
    rules = rules_loader("{fields: {user: {type: string}}, checks: {keyed: {sql: $key = user}}}")
    records = [Record({"user": "a"}, key) for key in (b"a", b"\xff", None)]
    assert get_failed_rules(rules, *records) == [[], ["keyed"], []]
