"""The example files in rules/, topologies/ and sinks/, and the JSON Schemas in schemas/."""

import json
from pathlib import Path

import jsonschema_rs
import pytest

from streamdq import Judge, load_rules
from streamdq.authoring.examples import load_examples
from streamdq.authoring.file_types import detect_file_type
from streamdq.authoring.lint import lint_file
from streamdq.authoring.schemas import render_schema_files
from streamdq.config.topology import load_topologies
from streamdq.config.yaml_file import open_yaml_file

ROOT = Path(__file__).parents[2]
EXAMPLE_CONFIG_PATHS = sorted(
    path for directory in ("rules", "topologies", "sinks") for path in (ROOT / directory).rglob("*.yaml")
)
LIBRARY_PATH = ROOT / "rules/pipeline/common.yaml"  # the examples of the files that include it cover it
RULE_FILES = [
    path
    for path in EXAMPLE_CONFIG_PATHS
    if path.is_relative_to(ROOT / "rules") and ".examples" not in path.name and path != LIBRARY_PATH
]


def format_relative_path(path):
    return str(path.relative_to(ROOT))


@pytest.mark.parametrize("path", EXAMPLE_CONFIG_PATHS, ids=format_relative_path)
def test_an_example_file_lints_and_matches_its_declared_schema(path):
    assert lint_file(path)["error"] is None
    schema = (ROOT / f"schemas/{detect_file_type(path).name}.json").relative_to(path.parent, walk_up=True)
    assert path.read_text().startswith(f"# yaml-language-server: $schema={schema}\n")
    with open_yaml_file(path) as data:
        jsonschema_rs.validate(json.loads((path.parent / schema).read_text()), data)


def test_the_example_topologies_load_together():
    paths = [path for path in EXAMPLE_CONFIG_PATHS if path.is_relative_to(ROOT / "topologies")]
    assert len(load_topologies(paths)) == len(paths) > 0


@pytest.mark.parametrize("path", RULE_FILES, ids=format_relative_path)
def test_an_example_rule_set_passes_its_examples(path):
    results = list(load_examples(path.with_suffix(".examples.yaml")).run())
    assert [result for result in results if not result["passed"]] == []


def test_the_schemas_are_current():
    published = {path.name: path.read_text() for path in (ROOT / "schemas").glob("*.json")}
    assert published == render_schema_files(), "run: python -m streamdq.authoring.schemas schemas"


@pytest.mark.parametrize("field", [{"requierd": True}, {"max_delay": 10}, {"format": "guid"}, {"sql": "1 = 1"}])
def test_the_rule_file_schema_rejects_invalid_fields(field):
    assert not jsonschema_rs.is_valid(json.loads(render_schema_files()["rules.json"]), {"fields": {"a": field}})


def test_an_onshore_asset_in_the_southern_ocean_is_rejected_with_a_reason():
    asset = {"asset_id": "a", "latitude": -60, "longitude": -30, "location": "onshore"}
    [verdict] = Judge(load_rules(ROOT / "rules/assets.yaml")).judge([asset])
    assert not verdict.valid
    assert verdict.violations[0]["message"] == "location is onshore, but latitude -60, longitude -30 is in open water"
