import json
import os
import subprocess
import sys
from pathlib import Path

import jsonschema_rs
import pytest

from streamdq.authoring.lint import lint_file
from streamdq.authoring.schemas import render_schema_files
from streamdq.config.sinks import load_sink
from streamdq.config.yaml_file import open_yaml_file
from streamdq.core.errors import StreamdqError
from tests.sinks.alerts import SECRET

SINKS_DIRECTORY = Path(__file__).parents[2] / "sinks"
SINK_PATHS = sorted(set(SINKS_DIRECTORY.glob("*.yaml")) - {SINKS_DIRECTORY / "lineage.yaml"})


@pytest.mark.parametrize("path", SINK_PATHS, ids=lambda path: path.name)
def test_an_example_sink_lints_without_variables_and_matches_the_schema(path, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    assert lint_file(path) == {"path": str(path), "kind": "sink", "error": None}
    schema = json.loads(render_schema_files()["sink.json"])
    with open_yaml_file(path) as data:
        assert jsonschema_rs.is_valid(schema, data)
        assert not jsonschema_rs.is_valid(schema, data | {"unknown": 1})


@pytest.mark.parametrize(("value", "expected_url"), [("", "http://127.0.0.1:9093"), ("http://am:1", "http://am:1")])
def test_a_variable_overrides_its_default_unless_empty(monkeypatch, value, expected_url):
    monkeypatch.setenv("ALERTMANAGER_URL", value)
    assert load_sink(SINKS_DIRECTORY / "ads-oncall.yaml").urls[0].get_secret_value() == expected_url


@pytest.mark.parametrize(
    ("sink_type", "settings", "expected_error"),
    [
        ("webhok", {}, "did you mean 'webhook'"),
        ("webhook", {"url": f"ftp://host/{SECRET}"}, "url: must be an http"),
        ("webhook", {"url": f"http://host:{SECRET}/"}, "url: must be an http"),
        ("webhook", {"url": "http://host", "headers": {"A": f"{SECRET}\nB: c"}}, "headers.A: must be one line"),
        ("webhook", {"url": "http://host", "timeout": "1h"}, "at most 1m"),
        ("alertmanager", {"urls": ["http://host"], "labels": {"gate": "x"}}, "sets this label itself"),
        ("apprise", {"url": f"slak://{SECRET}"}, "not a URL that Apprise can use"),
        ("apprise", {"url": f"slack://{SECRET}"}, "not a URL that Apprise can use"),
        ("apprise", {"url": f"json://a/{SECRET}, json://b"}, "must be one URL"),
        ("apprise", {"url": f"opsgenie://{SECRET}"}, "use 'type: opsgenie'"),
        ("kafka", {"topic": "a b"}, "topic: "),
    ],
)
def test_an_invalid_setting_is_reported_without_its_secret(sink_factory, caplog, sink_type, settings, expected_error):
    caplog.set_level(1)
    with pytest.raises(StreamdqError, match=expected_error) as exc_info:
        sink_factory(sink_type, **settings)
    assert SECRET not in f"{exc_info.value} {caplog.text}"


def test_no_delivery_library_is_imported_until_a_sink_needs_it():
    code = "import sys, streamdq.config.sinks; print({'apprise', 'requests'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
