"""The public interface that needs no service: commands, schemas, the Python API and plug-ins."""

import json

import pytest

from tests.golden.support import (
    CHECKOUT,
    GOLDEN_DIRECTORY,
    Installation,
    assert_matches_golden,
    compact_structure,
    describe_result,
    describe_structure,
    normalize_schema,
    write_yaml,
)
from tests.golden.workspace import copy_data, install_plugin, write_orders_topology


@pytest.fixture
def installation(tmp_path):
    copy_data(tmp_path)
    return Installation(tmp_path)


@pytest.fixture(scope="module")
def probe_sections(tmp_path_factory):
    directory = tmp_path_factory.mktemp("probe")
    copy_data(directory)
    result = Installation(directory).run_python(GOLDEN_DIRECTORY / "probe.py", CHECKOUT / "rules")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize("section", ["commands", "python_api", "profile", "shipped_rules", "verdicts"])
def test_interface_is_unchanged(probe_sections, section):
    assert_matches_golden(section, probe_sections[section])


def test_public_functions_support_inspect_signature(installation):
    """By default, `inspect.signature` evaluates annotations, so it fails on a name imported only for type checking."""
    script = (
        "import inspect, streamdq as s; print(len([*map(inspect.signature, (s.attach, s.load_rules, s.profile_of))]))"
    )
    result = installation.run_python("-c", script)
    assert result.stdout == "3\n", result.stderr


def test_editor_schemas_are_unchanged(installation):
    result = installation.run_python("-m", "streamdq.authoring.schemas", "schemas")
    assert result.returncode == 0, result.stderr
    schemas = {path.name: json.loads(path.read_text()) for path in (installation.directory / "schemas").iterdir()}
    assert_matches_golden("editor_schemas", {name: normalize_schema(root, root) for name, root in schemas.items()})


def write_json_lines(path, documents):
    path.write_text("".join(json.dumps(document) + "\n" for document in documents))


def test_json_output_and_exit_codes_are_unchanged(installation):
    directory = installation.directory
    write_orders_topology(directory, "offline", "http://127.0.0.1:1")  # no command below sends a request
    write_yaml(directory / "invalid.yaml", {"fields": {"price": {"minimum": 0}}})
    write_yaml(directory / "strict.yaml", {"fields": {"price": {"min": 2}, "id": {"required": True}}})
    examples = {"passes": {"record": {"price": 1}}, "fails": {"record": {"price": -1}, "fails": ["price.type"]}}
    write_yaml(directory / "prices.examples.yaml", {"examples": examples})
    (directory / "a.jsonl").write_text('{"id": 1, "price": 1}\n{"id": 2, "price": -1}\n{"id": 3, "price": 3}\n')
    (directory / "b.jsonl").write_text('{"id": 1, "price": 2}\n{"id": 3, "price": 3}\n{"id": 4, "note": "x"}\n')
    timeline = [{"at": f"2026-01-01T00:0{minute}:00Z", "price": 500 if minute == 2 else 1} for minute in range(9)]
    write_json_lines(directory / "timeline.jsonl", timeline)
    envelope = {"streamdq.envelope": 1, "origin": "topic", "partition": 0, "key": "k"}
    values = [*map(json.dumps, timeline), "text"]
    write_json_lines(
        directory / "export.jsonl",
        [
            envelope | {"offset": index, "timestamp": 1767226200000 + index, "value": value}
            for index, value in enumerate(values)
        ],
    )
    results = installation.run_commands(
        [
            "check keywords.yaml keywords.jsonl --failing failing.jsonl --json",
            "check prices.yaml b.jsonl --json",
            "check invalid.yaml b.jsonl --json",
            "backtest keywords.yaml timeline.jsonl --json",
            "profile export.jsonl --json",
            "compare a.jsonl b.jsonl --key id --json",
            "compare a.jsonl b.jsonl --json",
            "compare prices.yaml strict.yaml a.jsonl --json",
            "lint prices.yaml --json",
            "lint invalid.yaml --json",
            "test prices.yaml --json",
            "trigger gate.yaml yearly --dry-run --by ada --json",
            "suggest a.jsonl",
            "--version",
            "unknown-command",
        ]
    )
    actual = {command: describe_result(result) for command, result in results.items()}
    failing = [json.loads(line) for line in (directory / "failing.jsonl").read_text().splitlines()]
    actual["failing.jsonl"] = compact_structure(describe_structure(failing))
    assert_matches_golden("offline_output", actual)


def test_rule_and_source_plugins_work(installation):
    directory = installation.directory
    installation.environment["PYTHONPATH"] = install_plugin(directory)
    (directory / "records.pairs").write_text("n=5;country=FR\nn=7;country=DE\ntext\n")
    write_yaml(directory / "zero.yaml", {"fields": {"n": {"multiple_of": 0}}})
    checked, refused = installation.run_commands(
        ["check plugin_rules.yaml records.pairs --failing failing.jsonl", "check zero.yaml records.pairs"]
    ).values()
    assert checked.returncode == 1, checked.stderr
    failing = [json.loads(line) for line in (directory / "failing.jsonl").read_text().splitlines()]
    assert [[violation["message"] for violation in record["violations"]] for record in failing] == [
        ["n is 7, not a multiple of 5", 'country is "DE", which is listed', "n must not be 7"],
        ["no pairs"],
    ]
    assert refused.returncode == 2
    assert "zero.yaml:1" in refused.stderr
    assert "multiple_of must not be 0" in refused.stderr
