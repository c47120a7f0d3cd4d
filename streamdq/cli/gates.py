"""Resolves the GATE argument of a command."""

from pathlib import Path
from typing import NamedTuple

from streamdq.config.topology import load_topology
from streamdq.infra.kafka.cluster import Cluster
from streamdq.infra.topics import status


class GateInfo(NamedTuple):
    name: str
    rules: list[str]
    monitors: list[str]


def find_gate(name_or_path: str, cluster: Cluster) -> GateInfo:
    """Resolve `name_or_path`, which is a topology file or the name of a gate that has run on `cluster`."""
    if Path(name_or_path).is_file() or name_or_path.endswith((".yaml", ".yml")):
        topology = load_topology(name_or_path)
        rule_names = [rule.name for rule in topology.rules.rules]
        return GateInfo(topology.settings.gate, rule_names, [monitor.name for monitor in topology.monitors])
    gate_status = status.read_gate_status(cluster, name_or_path)
    return GateInfo(name_or_path, gate_status.rules, gate_status.monitors)
