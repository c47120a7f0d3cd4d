"""`variants` in a running gate, its quarantine, its validation endpoint and its form."""

import json

import pytest
import requests

from streamdq.config.topology import load_topology
from streamdq.infra.connections import Connections
from streamdq.quarantine import Selection
from streamdq.replay import Request, replay
from tests.harness import Record
from tests.replay.helpers import delete_redis_state

RULES = """
fields:
  id: {type: integer}
variants:
  by: type
  cases:
    impression:
      fields:
        id:    {unique_within: 1h}
        price: {type: number, min: 0}
    click:
      fields:
        id:    {max_count: 2, within: 1h}
        price: {type: string, one_of: [low]}
"""


@pytest.mark.slow
def test_gate_applies_the_rules_of_each_case_across_a_rebuild_and_a_replay(environment):
    gate = environment.create_gate(RULES)
    worker = environment.start_worker(gate)
    impression, click = {"type": "impression", "id": 1}, {"type": "click", "id": 1}
    invalid_values = [impression | {"id": 2, "price": -1}, click | {"id": 2, "price": "LOW"}, {"type": "view"}]
    gate.process_records([Record(value) for value in (click, impression, *invalid_values)])
    delete_redis_state(environment, gate)
    gate.send([Record(value) for value in (click, impression, click)])
    clean, quarantined = gate.wait_for_outputs(8)
    assert [json.loads(record.value) for record in clean] == [click, impression, click]
    expected_rules = ["impression/price.min", "click/price.one_of", "variants"]
    expected_rules += ["impression/id.unique_within", "click/id.max_count"]
    assert [record.rules for record in quarantined] == [[rule] for rule in expected_rules]

    worker.wait_until_ready()
    verdict = requests.post(f"{worker.url}/v1/gates/{gate.name}/validate", json=impression).json()
    assert [violation["rule"] for violation in verdict["violations"]] == ["impression/id.unique_within"]
    inputs = requests.get(f"{worker.url}/v1/gates/{gate.name}/form").json()["inputs"]
    assert [(entry["name"], entry["type"], entry.get("case"), entry["choices"]) for entry in inputs] == [
        ("id", "integer", None, []),
        ("type", "string", None, ["impression", "click"]),
        ("price", "number", "impression", []),
        ("price", "string", "click", ["low"]),
    ]

    connections = Connections(kafka=environment.broker.address, redis=environment.redis_server.url)
    selection = Selection(where="price < 0")
    request = Request(by="test", reason="refund", selection=selection, waive=("impression/price.min",))
    result = replay(load_topology(gate.topology_path), connections, request)
    assert (result.selected, result.released) == (1, 1)
