"""Topic creation on a broker with a restrictive policy and tiered storage."""

import pytest

from tests.cli.doctor.cli_runner import get_warnings_and_problems
from tests.conftest import skip_if_unavailable
from tests.harness import Record, run_environment
from tests.services.managed_kafka import run_managed_kafka

pytestmark = pytest.mark.services
RULES = "fields: {price: {type: number, min: 0}}"
HOUR_MS, DAY_MS = 3_600_000, 86_400_000


@pytest.fixture(scope="module")
def managed_environment(tmp_path_factory):
    with (
        skip_if_unavailable(run_managed_kafka()) as kafka,
        skip_if_unavailable(run_environment(kafka.address, tmp_path_factory.mktemp("managed"))) as environment,
    ):
        yield environment


def test_a_gate_creates_its_topics_within_the_policy_and_keeps_the_tiering(managed_environment):
    broker = managed_environment.broker
    tiering = {"remote.storage.enable": "true", "local.retention.ms": str(HOUR_MS), "retention.ms": str(365 * DAY_MS)}
    validation = {"requests": broker.generate_unique_name(), "responses": broker.generate_unique_name()}
    gate = managed_environment.create_gate(RULES, 1, {**tiering, "max.message.bytes": 8_000_000}, validation=validation)
    assert get_warnings_and_problems(managed_environment, gate) == []
    worker = managed_environment.start_worker(gate).wait_until_ready()
    gate.process_records([Record({"price": 1}), Record({"price": -1})])
    assert (len(gate.read_clean()), len(gate.read_quarantine())) == (1, 1)
    for output in (gate.clean, gate.quarantine):
        assert tiering.items() <= broker.get_topic_config(output).items()
    assert broker.get_topic_config(f"streamdq.state.{gate.name}")["max.message.bytes"] == "8000000"
    assert broker.get_partition_count(validation["requests"]) == 3
    assert worker.stop() == 0


def test_doctor_reports_each_topic_that_the_policy_rejects(managed_environment):
    gate = managed_environment.create_gate(RULES, gate="forbidden", clean="forbidden.clean")
    findings = get_warnings_and_problems(managed_environment, gate)
    assert {finding["level"] for finding in findings} == {"problem"}
    for topic in ("forbidden.clean", "streamdq.state.forbidden", "streamdq.ledger.forbidden"):
        assert any(f"{topic}: retention.ms is not allowed" in finding["message"] for finding in findings)
