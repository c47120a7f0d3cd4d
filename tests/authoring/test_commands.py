import json
import sys
from pathlib import Path

import pytest

from streamdq.cli import main

RULES = "fields: {n: {type: integer, min: 0, sample: 0.0001%}, user: {in_redis_set: users}}"


@pytest.fixture
def cli_runner(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run_cli(command, files):
        for name, text in files.items():
            Path(name).parent.mkdir(exist_ok=True)
            Path(name).write_text(text)
        monkeypatch.setattr(sys, "argv", ["streamdq", *command.split()])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code or 0, "".join(capsys.readouterr())

    return run_cli


def test_lint_detects_file_types_without_services(cli_runner):
    topology = "{gate: g, source: s, rules: ../a.yaml}"
    examples = "{redis_sets: {users: []}, examples: {one: {record: {}}}}"
    files = {"a.yaml": RULES, "a.examples.yaml": examples, "gates/g.yml": topology, ".hidden/x.yaml": "{"}
    status, output = cli_runner("lint . --json", files)
    assert status == 0
    assert [file["kind"] for file in json.loads(output)["files"]] == ["examples", "rules", "topology"]


def test_lint_rejects_two_topologies_with_one_gate_name(cli_runner):
    files = {"r.yaml": RULES, **{f"{name}.yaml": f"{{gate: g, source: {name}, rules: r.yaml}}" for name in "ab"}}
    status, output = cli_runner("lint .", files)
    assert status == 2
    assert "b.yaml: the gate 'g' is also in a.yaml" in output


def test_lint_reports_every_invalid_file(cli_runner):
    files = {
        "a.yaml": "fields: {price: {type: number}}\nchecks:\n  c: {sql: prise > 0}",
        "b.yaml": "feilds: {}",
        "c.yaml": "{gate: g, source: s, rules: b.yaml}",
        "d.yaml": "xyzzy: 1",
        "e.yaml": RULES,
    }
    status, output = cli_runner("lint . absent.yaml", files)
    expected = [
        ("a.yaml:3: checks.c.sql", "did you mean 'price'"),
        ("b.yaml:1: feilds", "did you mean 'fields'"),
        ("c.yaml: b.yaml:1", "unknown key"),
        ("d.yaml", "no key of any streamdq file type"),
        ("absent.yaml", "No such file"),
        ("streamdq", "errors in 5 of 6 files"),
    ]
    assert status == 2
    for line, (prefix, cause) in zip(output.splitlines(), expected, strict=True):
        assert line.startswith(prefix) and cause in line


def test_a_yaml_key_that_resembles_a_scalar_stays_a_string(cli_runner):
    rules = "fields: {007: {required: true}, true: {required: true}, null: {required: true}}"
    examples = "examples: {x: {record: {}, fails: [007.required, true.required, null.required]}}"
    assert cli_runner("test .", {"a.yaml": rules, "a.examples.yaml": examples}) == (0, "1 passed, 0 failed\n")


def test_an_example_must_fail_exactly_its_listed_rules_regardless_of_sampling(cli_runner):
    examples = """
redis_sets: {users: [ann]}
examples:
  passing: {record: {n: -1, user: ann, macro: '$${PRICE}'}, fails: [n.min]}
  failing: {record: {n: 1, user: '$${BOB}'}, fails: [n.min]}
"""
    assert cli_runner("test a.yaml", {"a.yaml": RULES, "a.examples.yaml": examples}) == (
        1,
        "a.examples.yaml: failing\n"
        "  should fail n.min, but does not\n"
        '  should pass user.in_redis_set, but: user is "${BOB}", not in the Redis set users\n'
        "1 passed, 1 failed\n",
    )


@pytest.mark.parametrize(
    ("command", "examples", "cause"),
    [
        ("test .", None, "there are no examples"),
        ("test a.yaml", None, "a.examples.yaml: No such file"),
        ("test .", "examples: {x: {record: {}, fails: [n.mim]}}", "did you mean 'n.min'"),
        ("test .", "examples: {x: {record: {}}}", "list the members of 'users'"),
        ("test .", "examples: {}", "at least 1"),
    ],
)
def test_missing_or_invalid_examples_exit_with_status_2(cli_runner, command, examples, cause):
    status, output = cli_runner(command, {"a.yaml": RULES} | ({"a.examples.yaml": examples} if examples else {}))
    assert status == 2 and cause in output
