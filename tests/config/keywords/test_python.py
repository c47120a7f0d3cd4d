import json
import os
import subprocess
import sys
from decimal import Decimal

import pytest

from streamdq import StreamdqError, Unavailable
from tests.config.keywords.typed_documents import evaluate_typed_documents
from tests.core.helpers import build_engine, get_failed_rules, get_failure_messages

parametrize_check_keywords = pytest.mark.parametrize("keyword", ["python", "python_batch"])


@pytest.fixture
def check_rules_factory(file_writer):
    """Build rules with the check `custom`, which runs `body` on each record `r`, directly or in a batch function."""

    def write_check(keyword, body, **extra_settings):
        batch_source = "def python_batch(records): return [python(r) for r in records]"
        file_writer("c.py", f"import sys, streamdq\ndef python(r):\n    {body}\n{batch_source}\n")
        checks = {"custom": {keyword: f"c.py:{keyword}"}, **extra_settings.pop("checks", {})}
        return {"checks": checks, **extra_settings}

    return write_check


@parametrize_check_keywords
def test_only_none_and_true_pass(check_rules_factory, keyword):
    rules = check_rules_factory(keyword, "return r['v']")
    records = [{"v": return_value} for return_value in (None, True, False, "too big", 1, "")]
    assert get_failure_messages(rules, records) == [
        {},
        {},
        {"custom": f"{keyword} returned False"},
        {"custom": "too big"},
        {"custom": f"{keyword} returned int, not None, True, False or a reason"},
        {"custom": f"{keyword} returned an empty reason"},
    ]


@parametrize_check_keywords
@pytest.mark.parametrize(
    ("fault", "cause"), [("1 / 0", "ZeroDivisionError: division by zero"), ("sys.exit(3)", "SystemExit: 3")]
)
def test_a_check_that_raises_fails_that_record_only(check_rules_factory, keyword, fault, cause):
    rules = check_rules_factory(keyword, f"if r.pop('n') in (2, 7): {fault}")
    record_messages = get_failure_messages(rules, [{"n": n} for n in range(9)])
    assert record_messages == [{"custom": f"{keyword} raised {cause}"} if n in (2, 7) else {} for n in range(9)]


def test_a_batch_check_that_drops_a_result_fails_that_record_only(file_writer):
    file_writer("c.py", "def f(records): return [None for r in records if r]")
    rules = "checks: {custom: {python_batch: 'c.py:f'}}"
    assert get_failed_rules(rules, [{"n": 1}, {}, {"n": 1}]) == [[], ["custom"], []]


@parametrize_check_keywords
def test_a_check_cannot_mutate_the_input_of_other_rules(check_rules_factory, keyword):
    rules = check_rules_factory(keyword, "return r['a'].pop('n') == 1", checks={"second": {keyword: f"c.py:{keyword}"}})
    assert get_failed_rules(rules, [{"a": {"n": 1}}]) == [[]]
    assert evaluate_typed_documents(rules, [{"a": {"n": Decimal(1)}}]) == [{}]


@parametrize_check_keywords
def test_a_check_receives_only_decoded_records_that_match_its_when(check_rules_factory, keyword):
    rules = check_rules_factory(keyword, "return False", fields={"n": {"type": "integer"}})
    rules["checks"]["custom"]["when"] = "n = 1"
    assert get_failed_rules(rules, [{"n": 1}, {"n": 2}, b"{", None]) == [["custom"], [], ["decode"], []]


@parametrize_check_keywords
def test_unavailable_propagates_with_sensitive_values_masked(check_rules_factory, keyword):
    body = "raise streamdq.Unavailable(f'no response for {r}', 'geo')"
    rules = check_rules_factory(keyword, body, fields={"ip": {"sensitive": True}})
    with pytest.raises(Unavailable, match=r"^geo: no response for \{'ip': '\(hidden\)'\}$"):
        get_failed_rules(rules, [{"ip": "SECRET"}])


@parametrize_check_keywords
@pytest.mark.parametrize("body", ["return f'bad: {r}'", "return str(r).lower()", "raise ValueError(str(r)[:-9])"])
@pytest.mark.parametrize(
    "record", [{"u": {"id": "SECRET\n'1"}}, {"u.id": "SECRET"}, {"u": "id=SECRET"}, {"u": {"id": {"SECRET": [1]}}}]
)
def test_no_sensitive_value_reaches_a_message(check_rules_factory, keyword, body, record):
    rules = check_rules_factory(keyword, body, fields={"u.id": {"sensitive": True}})
    [record_messages] = get_failure_messages(rules, [record])
    assert "SEC" not in record_messages["custom"].upper()


@pytest.mark.parametrize(
    ("source", "reference", "cause"),
    [
        ("\nimport absent_library", "c.py:f", "c.py:2 failed to import: ModuleNotFoundError.*absent_library"),
        ("def f(:", "c.py:f", "failed to import: SyntaxError.*line 1"),
        ("raise SystemExit", "c.py:f", "failed to import: SystemExit"),
        ("def check(r): pass", "c.py:chek", "did you mean 'check'"),
        ("f = 1", "c.py:f", "not a function"),
        ("async def f(r): pass", "c.py:f", "must be a plain function"),
        ("", "c.py", "must be file.py:function"),
        ("", "d.py:f", "there is no file d.py"),
        ("", "absent", "unknown check 'absent'"),
    ],
)
def test_a_check_that_cannot_be_loaded_reports_the_cause(file_writer, source, reference, cause):
    file_writer("c.py", source)
    with pytest.raises(StreamdqError, match=cause):
        build_engine({"checks": {"custom": {"python": reference}}})


def test_an_edited_check_takes_effect_on_the_next_load(check_rules_factory):
    original_rules = build_engine(check_rules_factory("python", "return True")).rules
    rules = check_rules_factory("python", "return False")
    assert get_failed_rules(rules, [{}]) == [["custom"]]
    assert build_engine(rules).rules.fingerprint != original_rules.fingerprint


PLUGIN_SOURCE = '''
import streamdq

class MultipleOf(streamdq.Expression):
    """The value must be a multiple of this integer."""

    setting, types = int, ("integer",)

    def __init__(self, setting, scope):
        super().__init__(setting, scope)
        self.passes = self.column.value % setting == 0
        self.problem = f"not a multiple of {setting}"

def is_small(record):
    return record["n"] < 10
'''


def test_another_package_adds_a_keyword_and_a_check_through_entry_points(file_writer, tmp_path):
    file_writer("site/acme.py", PLUGIN_SOURCE)
    file_writer("site/acme-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: acme\nVersion: 1\n")
    entry_points = "[streamdq.rules]\nmultiple_of = acme:MultipleOf\nbroken = absent:Rule\n"
    entry_points += "[streamdq.checks]\nis_small = acme:is_small\n"
    file_writer("site/acme-1.dist-info/entry_points.txt", entry_points)
    file_writer("a.yaml", "fields: {n: {multiple_of: 5}}\nchecks: {small: {python: is_small}}")
    example = {"record": {"n": 11}, "fails": ["n.multiple_of", "small"]}
    file_writer("a.examples.yaml", json.dumps({"examples": {"x": example}}))
    file_writer("b.yaml", "fields: {n: {broken: 1}}")

    def run_cli(*arguments):
        variables = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
        return subprocess.run([sys.executable, "-m", "streamdq", *arguments], env=variables, capture_output=True)

    assert run_cli("test", "a.yaml").stdout == b"1 passed, 0 failed\n"
    assert b"the rule 'broken' is installed but failed to load" in run_cli("lint", "b.yaml").stderr
