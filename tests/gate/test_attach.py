from tests.gate import host_app
from tests.gate.traffic import RULES, TrafficGenerator
from tests.harness import Record, wait_until


def test_an_attached_gate_runs_and_stops_with_the_host_apps_agent(environment):
    gate = environment.create_gate(RULES, 2)
    topic = environment.broker.generate_unique_name()
    environment.broker.create_topic(topic, 2)
    environment.broker.produce_records(topic, [Record(b"hello")])
    program = (host_app.__file__, environment.directory, topic)
    traffic = TrafficGenerator(gate, 2)
    traffic.send(500)
    first_worker = environment.start_worker(gate, program=program)
    wait_until(lambda: "host agent received hello" in first_worker.read_log(), "the host agent has run")
    traffic.verify_outputs()

    def is_rebalanced():
        traffic.send(20)
        return environment.broker.get_member_count(topic) == environment.broker.get_member_count(gate.group) == 2

    second_worker = environment.start_worker(gate, program=program)
    wait_until(is_rebalanced, "both groups have rebalanced under traffic")
    traffic.verify_outputs()
    assert (first_worker.stop(), second_worker.stop()) == (0, 0)
    assert environment.broker.get_member_count(gate.group) == 0
