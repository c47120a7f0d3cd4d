from pathlib import Path

import pytest

from streamdq.config.topology import load_topologies, load_topology
from streamdq.core.errors import StreamdqError

TOPOLOGY_SETTINGS = {"gate": "ads", "source": "in", "clean": "valid", "quarantine": "invalid", "rules": "rules.yaml"}


@pytest.fixture
def topology_writer(tmp_path):
    (tmp_path / "rules.yaml").write_text("fields: {v: {min: 0}}")

    def write_topology(name="gate.yaml", **overrides):
        lines = [f"{key}: {value}\n" for key, value in (TOPOLOGY_SETTINGS | overrides).items() if value is not None]
        (tmp_path / name).write_text("".join(lines))
        return tmp_path / name

    return write_topology


def test_the_example_topologies_load():
    assert load_topologies(sorted((Path(__file__).parents[2] / "topologies").glob("*.yaml")))


def test_rules_resolve_relative_to_the_topology_and_defaults_apply(topology_writer):
    topology = load_topology(topology_writer())
    assert topology.rules.names == ["decode", "v.type", "v.min"]
    settings = topology.settings
    assert (settings.delivery, settings.start, settings.sample) == ("exactly-once", "earliest", 1)


def test_an_observe_only_gate_can_sample_and_has_a_separate_consumer_group(topology_writer):
    observer = load_topology(topology_writer(clean=None, quarantine=None, sample="5%")).settings
    assert observer.sample == 0.05
    assert observer.group != load_topology(topology_writer()).settings.group


@pytest.mark.parametrize(
    ("overrides", "expected_error"),
    [
        ({"source": None, "sorce": "in"}, "gate.yaml:5: sorce: unknown key; did you mean 'source'?"),
        ({"source": None}, "gate.yaml:1: 'source' is missing"),
        ({"source": "a b"}, "gate.yaml:2: source: may hold only letters"),
        ({"clean": "in"}, "gate.yaml:3: clean: is also the source"),
        ({"quarantine": "valid"}, "gate.yaml:4: quarantine: must differ from clean"),
        ({"quarantine": None}, "both clean and quarantine"),
        ({"rules": "absent.yaml"}, "gate.yaml:5: rules: there is no file"),
        ({"sample": "5%"}, "gate.yaml:6: sample: only an observe-only gate"),
        ({"start": "lastest"}, "did you mean 'latest'?"),
        ({"start": 5}, "gate.yaml:6: start: must be 'earliest', 'latest' or a time"),
        ({"delivery": "exactly_once"}, "did you mean 'exactly-once'?"),
    ],
)
def test_an_invalid_topology_setting_is_reported(topology_writer, overrides, expected_error):
    with pytest.raises(StreamdqError) as exc_info:
        load_topology(topology_writer(**overrides))
    assert expected_error in str(exc_info.value)


@pytest.mark.parametrize("start", ["2024-05-01", "2024-05-01T00:00", "2024-05-01T02:00+02:00"])
def test_a_start_time_is_utc_by_default(topology_writer, start):
    assert load_topology(topology_writer(start=start)).settings.start.timestamp() == 1_714_521_600


def test_two_gates_cannot_share_a_name(topology_writer):
    with pytest.raises(StreamdqError, match="'ads' is also in"):
        load_topologies([topology_writer(), topology_writer("other.yaml")])


def test_gates_may_form_a_chain_but_not_a_cycle(topology_writer):
    first_path = topology_writer()
    downstream_path = topology_writer("downstream.yaml", gate="downstream", source="valid", clean="out")
    assert len(load_topologies([first_path, downstream_path])) == 2
    cyclic_path = topology_writer("cyclic.yaml", gate="cyclic", source="valid", clean="in")
    with pytest.raises(StreamdqError, match="form a cycle"):
        load_topologies([first_path, cyclic_path])
