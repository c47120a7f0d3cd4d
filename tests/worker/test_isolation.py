"""A failure in one gate does not affect the other gates of its worker."""

from tests.harness import Record, wait_until

HANGING_CHECK_SOURCE = """
import pathlib, threading

def check(record):
    pathlib.Path({!r}).touch()
    threading.Event().wait()
"""


def test_a_gate_is_isolated_from_hung_waiting_and_sourceless_gates(environment):
    marker_path = environment.directory / "entered"
    (environment.directory / "hanging.py").write_text(HANGING_CHECK_SOURCE.format(str(marker_path)))
    hanging_gate = environment.create_gate("checks: {hanging: {python: {function: 'hanging.py:check', timeout: 1h}}}")
    waiting_gate = environment.create_gate("fields: {id: {unique_within: 1h}}")
    sourceless_gate = environment.create_gate("fields: {id: {min: 0}}", partition_count=0)
    healthy_gate = environment.create_gate("fields: {id: {min: 0}}")
    backlog = [Record({"id": index}) for index in range(20_000)]  # large enough to use all spare batch capacity
    for gate in (hanging_gate, waiting_gate):
        gate.send(backlog)
    environment.redis_server.stop()
    worker = environment.start_worker(hanging_gate, waiting_gate, sourceless_gate, healthy_gate)
    wait_until(marker_path.exists, "the check hangs")
    wait_until(
        lambda: worker.get_metric("streamdq_waiting", waiting_gate, dependency="redis"), "a gate waits for Redis"
    )

    healthy_gate.process_records(backlog)
    assert len(healthy_gate.read_clean()) == len(backlog)
    assert hanging_gate.get_lag() == waiting_gate.get_lag() == len(backlog)
    reasons = worker.get("/readyz")[1]
    assert f"{waiting_gate.name}: " in reasons
    assert f"{sourceless_gate.name}: " in reasons
    assert f"{healthy_gate.name}: " not in reasons
