"""What a running gate shows and stores. The scenario runs once, and every test reads its results."""

import json

import pytest

from tests.golden.scenario import describe_stored_formats, run_scenario
from tests.golden.support import (
    STORED_FIXTURE,
    UPDATE_TARGETS,
    assert_matches_golden,
    compact_structure,
    format_json,
)

pytestmark = pytest.mark.services


@pytest.fixture(scope="module")
def scenario_cache():
    return {}


@pytest.fixture
def scenario(scenario_cache, request, tmp_path, kafka):
    """Cached here because `redis_server` has function scope."""
    if not scenario_cache:
        redis_url = request.getfixturevalue("redis_server").url
        scenario_cache["results"] = None
        scenario_cache["results"] = run_scenario(tmp_path, kafka, redis_url)
    assert scenario_cache["results"], "The scenario failed in an earlier test"
    return scenario_cache["results"]


@pytest.mark.parametrize("section", ["service_output", "metrics", "openapi"])
def test_interface_is_unchanged(scenario, section):
    assert_matches_golden(section, scenario[section])


def test_stored_formats_are_unchanged(scenario):
    formats = describe_stored_formats(scenario["stored"])
    assert_matches_golden("stored_formats", {name: compact_structure(lines) for name, lines in formats.items()})


def test_every_key_of_the_released_formats_is_still_written(scenario):
    """Regenerating `expected/` does not change the fixture, so it cannot hide a renamed key from this test."""
    if "stored" in UPDATE_TARGETS:
        STORED_FIXTURE.write_text(format_json(scenario["stored"]) + "\n")
    released = describe_stored_formats(json.loads(STORED_FIXTURE.read_text()))
    current = describe_stored_formats(scenario["stored"])
    assert {name: missing for name, lines in released.items() if (missing := lines - current.get(name, set()))} == {}
