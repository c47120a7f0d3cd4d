"""An outage quarantines nothing: the gate waits, reports the dependency and resumes without losing records."""

import time

import pytest

from tests.conftest import skip_if_unavailable
from tests.gate.traffic import RULES, TrafficGenerator
from tests.harness import run_environment, wait_until
from tests.services import run_kafka


@pytest.fixture
def dedicated_kafka():
    with skip_if_unavailable(run_kafka()) as broker:
        yield broker


def wait_until_outage_reported(worker, gate, dependency, cause=""):
    def is_outage_reported():
        status, reasons = worker.get("/readyz")
        return status == 503 and f"{gate.name}: {dependency}: " in reasons and cause in reasons

    wait_until(is_outage_reported, f"/readyz names {dependency}")
    wait_until(lambda: worker.get_metric("streamdq_waiting", gate, dependency=dependency), "streamdq_waiting is set")
    assert f"{gate.name} is waiting for {dependency}: " in worker.read_log()
    assert worker.get("/healthz")[0] == 200


def wait_until_recovered(worker, gate, dependency):
    worker.wait_until_ready()
    assert worker.get_metric("streamdq_waiting", gate) == 0
    assert f"{gate.name} is no longer waiting for {dependency}" in worker.read_log()


def send_slowly(traffic, batch_count):
    """Send more batches than a gate keeps in flight, slowly enough that a blocked gate pauses its consumer."""
    for _ in range(batch_count):
        traffic.send(50)
        time.sleep(0.2)


def test_a_missing_source_is_awaited_without_blocking_other_gates(environment):
    gate, other_gate = environment.create_gate(RULES, partition_count=0), environment.create_gate(RULES)
    worker = environment.start_worker(gate, other_gate)
    wait_until_outage_reported(worker, gate, "kafka", f"{gate.source} does not exist")
    other_traffic = TrafficGenerator(other_gate)
    other_traffic.send(100)
    other_traffic.verify_outputs()

    environment.broker.create_topic(gate.source, 2)
    traffic = TrafficGenerator(gate, 2)
    traffic.send(100)
    traffic.verify_outputs()
    wait_until_recovered(worker, gate, "kafka")


def test_a_gate_waits_for_redis_through_a_pause_and_a_rebalance(environment):
    gate = environment.create_gate(RULES, 4)
    traffic, first_worker = TrafficGenerator(gate, 4), environment.start_worker(gate)
    traffic.send(500)
    gate.wait_until_drained()

    environment.redis_server.stop()
    send_slowly(traffic, 20)
    wait_until_outage_reported(first_worker, gate, "redis")
    assert gate.get_lag() == 1000
    wait_until(lambda: first_worker.get_metric("streamdq_consumer_lag", gate) == 1000, "the lag metric is 1000")
    environment.redis_server.start()
    traffic.verify_outputs()
    wait_until_recovered(first_worker, gate, "redis")

    environment.redis_server.stop()
    send_slowly(traffic, 20)
    second_worker = environment.start_worker(gate)
    wait_until(lambda: second_worker.get_metric("streamdq_assigned_partitions", gate) == 2, "2 partitions are assigned")
    send_slowly(traffic, 20)
    assert second_worker.stop() == 0  # exits cleanly while waiting for Redis
    wait_until(lambda: first_worker.get_metric("streamdq_assigned_partitions", gate) == 4, "4 partitions are assigned")
    environment.redis_server.start()
    traffic.verify_outputs()
    wait_until_recovered(first_worker, gate, "redis")
    assert first_worker.get_metric("streamdq_restarts_total", gate) == 0


def test_no_duplicate_passes_when_redis_is_emptied_rolled_back_full_or_evicting(environment):
    gate = environment.create_gate(RULES, 2)
    traffic, worker = TrafficGenerator(gate, 2), environment.start_worker(gate)
    traffic.send(500)
    gate.wait_until_drained()

    environment.redis.flushall()
    traffic.send(500)
    traffic.verify_outputs()
    assert worker.get_metric("streamdq_claim_rebuilds_total", gate) == 2  # includes the initial build

    environment.redis.save()
    traffic.send(500)
    gate.wait_until_drained()
    environment.redis_server.stop()
    environment.redis_server.start()
    traffic.send(500)
    traffic.verify_outputs()

    environment.redis.config_set("maxmemory", 1)
    traffic.send(500)
    wait_until_outage_reported(worker, gate, "redis", "maxmemory")
    assert gate.get_lag()
    environment.redis.config_set("maxmemory", "1gb")
    traffic.verify_outputs()

    environment.redis.config_set("maxmemory-policy", "allkeys-lru")
    # Simulate an eviction that removes the claims and keeps the gate's state key.
    environment.redis.delete(*environment.redis.keys("*:3600000:*"))
    traffic.send(500)
    wait_until_outage_reported(worker, gate, "redis", "set maxmemory-policy noeviction")
    assert gate.get_lag()
    environment.redis.config_set("maxmemory-policy", "noeviction")
    traffic.verify_outputs()
    wait_until_recovered(worker, gate, "redis")


@pytest.mark.slow
def test_a_gate_waits_for_kafka_whether_it_started_before_or_during_the_outage(dedicated_kafka, tmp_path):
    with skip_if_unavailable(run_environment(dedicated_kafka.address, tmp_path)) as environment:
        gate = environment.create_gate(RULES, 4)
        traffic = TrafficGenerator(gate, 4)
        first_worker = environment.start_worker(gate)
        leaving_worker = environment.start_worker(gate)
        wait_until(lambda: leaving_worker.get_metric("streamdq_assigned_partitions") == 2, "2 partitions are assigned")
        traffic.send(500)
        gate.wait_until_drained()

        environment.redis.client_pause(3000)  # so that batches are in flight when Kafka stops
        traffic.send(5000)
        dedicated_kafka.stop()
        second_worker = environment.start_worker(gate)
        for worker in (first_worker, second_worker, leaving_worker):
            wait_until_outage_reported(worker, gate, "kafka")
        assert leaving_worker.stop() == 0
        wait_until(lambda: first_worker.get_metric("streamdq_restarts_total"), "a transaction has timed out")

        dedicated_kafka.start()
        environment.broker.connect_clients()
        traffic.send(500)
        traffic.verify_outputs()
        for worker in (first_worker, second_worker):
            wait_until_recovered(worker, gate, "kafka")
