"""`streamdq run --shadow`, which evaluates candidate rules on the source topic of a gate."""

from tests.cli.doctor.cli_runner import invoke_cli
from tests.harness import Record, wait_until

ENFORCED_RULES = "fields: {id: {unique_within: 1h}, price: {min: 0}}"
CANDIDATE_RULES = """
fields: {id: {unique_within: 1h}, price: {min: 10}}
monitors: {high_price: {measure: max, field: price, window: 1s, recover_after: 5m, max: 1, on_break: pause}}
"""


def test_a_shadow_evaluates_new_records_without_affecting_the_gate(environment):
    gate = environment.create_gate(ENFORCED_RULES)
    gate.send([Record({"id": 0, "price": 5})])
    candidate_path = environment.directory / "candidate.yaml"
    candidate_path.write_text(CANDIDATE_RULES)
    shadow = environment.start_worker(gate, program=("-m", "streamdq", "run", "--shadow", candidate_path))
    shadow.wait_until_ready()

    gate.send([Record({"id": record_id, "price": price}) for record_id, price in [(1, 5), (2, 50), (2, 50), (3, 50)]])
    wait_until(lambda: shadow.get_metric("streamdq_records_total") == 4, "the shadow has evaluated the new records")
    assert shadow.get_metric("streamdq_records_total", outcome="quarantined") == 2

    def is_monitor_firing():
        gate.send([Record({"price": 50})])
        return shadow.get_metric("streamdq_monitor_firing", paged_by="nobody")

    wait_until(is_monitor_firing, "the shadow's monitor fires")
    assert shadow.stop() == 0
    assert f"{gate.name}.shadow would reject" in shadow.read_log() and "price.min 1" in shadow.read_log()

    assert environment.broker.get_committed_offsets(gate.group) == {}
    assert not environment.broker.get_partition_count(gate.clean)
    assert not environment.broker.get_partition_count(gate.quarantine)
    assert {gate.name + ".shadow" in key.decode() for key in environment.redis.keys()} == {True}  # noqa: SIM118
    for internal_topic in ("streamdq.incidents", "streamdq.control", "streamdq.status"):
        records = environment.broker.read(internal_topic)
        assert not [record for record in records if gate.name.encode() in (record.value or b"")]

    environment.start_worker(gate)
    gate.wait_until_drained()
    assert [record.rules for record in gate.read_quarantine()] == [["id.unique_within"]]


def test_a_shadow_rejects_missing_rules_or_multiple_topologies(environment):
    first, second = (environment.create_gate(ENFORCED_RULES, partition_count=0) for _ in range(2))
    result = invoke_cli(environment, "run", "--shadow", "missing.yaml", first.topology_path)
    assert "missing.yaml" in str(result.exception)
    result = invoke_cli(environment, "run", "--shadow", first.rules_path, first.topology_path, second.topology_path)
    assert "one TOPOLOGY" in str(result.exception)
