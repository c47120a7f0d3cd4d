"""Tests against a broker with SASL over TLS. Users are granted only the ACLs in docs/security.md."""

import json
import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.cli.doctor.cli_runner import get_findings, get_warnings_and_problems, invoke_cli
from tests.conftest import skip_if_unavailable
from tests.harness import Record, run_environment, wait_until
from tests.infra.security.acl_table import load_kafka_acls
from tests.services.secured_kafka import PASSWORD, PLAIN_USER, run_secured_kafka

WRONG_PASSWORD = "wrong-staple-secret"
RULES = """
fields: {id: {unique_within: 1h}, price: {type: number, min: 0}}
monitors: {traffic: {measure: count, window: 1s, min: 100}}
"""


@pytest.fixture(scope="module")
def secured_kafka():
    with skip_if_unavailable(run_secured_kafka()) as kafka:
        yield kafka


@pytest.fixture(scope="module")
def environment(secured_kafka, tmp_path_factory):
    directory = tmp_path_factory.mktemp("environment")
    with skip_if_unavailable(run_environment(secured_kafka.plaintext_address, directory)) as environment:
        yield environment


@pytest.fixture(scope="module")
def user_factory(secured_kafka, environment):
    def create_user_variables(acls=(), mechanism="SCRAM-SHA-512", password=PASSWORD):
        """Create a user with `acls` and return the environment variables that authenticate as that user."""
        name = environment.broker.generate_unique_name()
        user = PLAIN_USER if mechanism == "PLAIN" else name
        path = environment.directory / f"{name}.properties"
        path.write_text(secured_kafka.create_client_properties(mechanism, user))
        if acls:
            secured_kafka.grant_acls(user, acls)
        return {"STREAMDQ_KAFKA": secured_kafka.address, "STREAMDQ_KAFKA_CONFIG": str(path), "KAFKA_PASSWORD": password}

    return create_user_variables


@pytest.fixture(scope="module")
def deployment(environment, user_factory):
    gate = environment.create_gate(RULES, partition_count=2)
    acls = load_kafka_acls(gate)
    variables = user_factory(acls["run"], "OAUTHBEARER")
    worker = environment.start_worker(gate, **variables)
    records = [{"id": 1, "price": 500}, {"id": 1, "price": 1}, {"id": 2, "price": -1}]
    gate.process_records(map(Record, records))
    yield SimpleNamespace(gate=gate, acls=acls, worker=worker, variables=variables)
    worker.kill_process()


def test_a_gate_routes_rebuilds_and_monitors_with_the_listed_acls(environment, deployment):
    gate = deployment.gate
    assert get_warnings_and_problems(environment, gate, **deployment.variables) == []
    environment.redis.flushall()
    gate.process_records([Record({"id": 1, "price": 2})])
    assert len(gate.read_clean()) == 1
    failed_rules = sorted(rule for record in gate.read_quarantine() for rule in record.rules)
    assert failed_rules == ["id.unique_within", "id.unique_within", "price.min"]
    wait_until(lambda: deployment.worker.get_metric("streamdq_quarantine_open", gate) == 3, "open records are counted")
    wait_until(
        lambda: json.loads(invoke_cli(environment, "incidents", "--json").stdout)["incidents"],
        "an incident is recorded",
    )
    assert deployment.worker.get_metric("streamdq_restarts_total", gate) == 0  # doctor fenced no producer
    assert "ACL" not in deployment.worker.read_log() and PASSWORD not in deployment.worker.read_log()


def test_each_command_works_with_its_listed_acls(environment, deployment, user_factory):
    gate, attribution_flags = deployment.gate, "--reason test --by me"
    wait_until(lambda: not invoke_cli(environment, "actions", gate.name).exception, "the gate is registered")
    arguments = {
        **dict.fromkeys(["check", "backtest"], f"{gate.rules_path} kafka:{gate.source}"),
        **dict.fromkeys(["pause", "resume"], f"{gate.name} {attribution_flags}"),
        "override": f"{gate.name} price.type --for 1m {attribution_flags}",
        "silence": f"{gate.name} --for 1m {attribution_flags}",
        **dict.fromkeys(["incidents", "actions"], gate.name),
        "replay": f"{gate.topology_path} --rule price.min --fix 'price = 0' {attribution_flags}",
        **dict.fromkeys(["quarantine summary", "quarantine show", "quarantine export"], gate.topology_path),
        "quarantine discard": f"{gate.topology_path} --all {attribution_flags}",
        "audit": gate.topology_path,
    }
    assert {*arguments, "run", "doctor"} == deployment.acls.keys()
    failures = {}
    for command, command_arguments in arguments.items():
        variables = user_factory(deployment.acls[command])
        result = invoke_cli(environment, *shlex.split(f"{command} {command_arguments}"), **variables)
        if result.exception:
            failures[command] = result.exception
    assert failures == {}
    assert len(gate.read_clean()) == 2


@pytest.mark.parametrize("mechanism", ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"])
def test_each_password_mechanism_authenticates(environment, deployment, user_factory, mechanism):
    variables = user_factory(deployment.acls["doctor"], mechanism)
    assert get_warnings_and_problems(environment, deployment.gate, **variables) == []


def test_doctor_reports_each_missing_acl(environment, deployment, user_factory):
    gate = deployment.gate
    omitted_acls = {
        ("Topic", gate.clean, "Write"): f"Write on the topic {gate.clean}",
        ("Topic", "streamdq.*", "Write"): "Write on the topic streamdq.*",
        ("Group", "streamdq.*", "Read"): "Read, Describe on the group streamdq.*",
        ("TransactionalId", "streamdq.*", "Write"): "Write on the transactional-id streamdq.*",
    }
    variables = user_factory([acl for acl in deployment.acls["run"] if acl not in omitted_acls])
    messages = [
        finding["message"]
        for finding in get_findings(environment, gate, **variables)
        if (finding["check"], finding["level"]) == ("permissions", "problem")
    ]
    assert messages == [f"This user lacks {description}." for description in omitted_acls.values()]


def test_doctor_checks_permission_to_create_a_missing_topic(environment, user_factory):
    gate = environment.create_gate(RULES)
    acls = [acl for acl in load_kafka_acls(gate)["run"] if acl != ("Topic", gate.clean, "Create")]
    [finding] = get_warnings_and_problems(environment, gate, **user_factory(acls))
    assert finding["mend"].endswith(f"--operation Create --topic {gate.clean}")
    assert not environment.broker.get_partition_count(gate.quarantine)


def test_wrong_credentials_and_a_missing_acl_are_outages_that_leak_no_secret(environment, secured_kafka, user_factory):
    gate = environment.create_gate("fields: {price: {min: 0}}")
    gate.send([Record({"price": 1})])
    omitted_acl = ("Topic", gate.clean, "Write")
    unauthorized_variables = user_factory([acl for acl in load_kafka_acls(gate)["run"] if acl != omitted_acl])
    workers = {
        "SASL authentication error": environment.start_worker(gate, **user_factory(password=WRONG_PASSWORD)),
        "token": environment.start_worker(gate, **user_factory(mechanism="OAUTHBEARER", password=WRONG_PASSWORD)),
        "an ACL is missing": environment.start_worker(gate, **unauthorized_variables),
    }
    for cause, worker in workers.items():
        wait_until(lambda cause=cause, worker=worker: cause in worker.read_log(), f"the log contains '{cause}'")
        assert "is waiting for kafka" in worker.read_log()
        output = worker.read_log() + worker.get("/readyz")[1]
        assert WRONG_PASSWORD not in output and PASSWORD not in output
    assert gate.get_lag() == 1
    unauthorized_user = Path(unauthorized_variables["STREAMDQ_KAFKA_CONFIG"]).stem
    secured_kafka.grant_acls(unauthorized_user, [omitted_acl])
    gate.wait_until_drained()
    assert (len(gate.read_clean()), gate.read_quarantine()) == (1, [])


def test_without_alter_a_gate_waits_until_its_outputs_have_the_added_partitions(environment, user_factory):
    gate = environment.create_gate("fields: {price: {type: number, min: 0}}")
    variables = user_factory(load_kafka_acls(gate)["run"])
    assert environment.start_worker(gate, **variables).wait_until_ready().stop() == 0
    environment.broker.set_partition_count(gate.source, 2)
    gate.send([Record({"price": 1}, b"key", partition=1)])
    worker = environment.start_worker(gate, **variables)
    for output in (gate.clean, gate.quarantine):
        command = f"--topic {output} --partitions 2"
        wait_until(lambda command=command: command in worker.get("/readyz")[1], f"the gate waits for {output}")
        assert gate.get_lag() == 1
        environment.broker.set_partition_count(output, 2)
    gate.wait_until_drained()
    assert [record.partition for record in gate.read_clean()] == [1]
    worker.kill_process()
