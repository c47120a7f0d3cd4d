"""Tests against standalone and clustered Redis with TLS. The user has only the permissions in docs/security.md."""

import re

import pytest

from streamdq.cli.doctor.redis import REQUIRED_ACL
from streamdq.core.errors import Unavailable
from streamdq.infra.claims.shards import SCRIPT
from streamdq.infra.redis.connection import connect_redis
from streamdq.infra.references.store import REFERENCE_SCRIPT
from tests.cli.doctor.cli_runner import get_warnings_and_problems
from tests.conftest import skip_if_unavailable
from tests.harness import Record, wait_until
from tests.infra.security.acl_table import load_redis_acl_rules
from tests.services.redis_cluster import run_redis_cluster, run_secured_redis

SECRET = "gate-horse-battery"
ACL_USER_ARGUMENTS = ["--user", "gate", "on", f">{SECRET}", *load_redis_acl_rules("shops")]
RULES = "fields: {id: {unique_within: 1h}, shop: {in_redis_set: shops}}"


@pytest.fixture(scope="module")
def server():
    with skip_if_unavailable(run_secured_redis(*ACL_USER_ARGUMENTS)) as server:
        server.client.sadd("shops", "a")
        yield server


def make_sale(sale_id, shop="a"):
    return Record({"id": sale_id, "shop": shop})


def read_outputs(gate):
    clean_values = [record.value for record in gate.read_clean()]
    failed_rules = [rule for record in gate.read_quarantine() for rule in record.rules]
    return clean_values, failed_rules


def test_a_gate_runs_over_tls_with_a_password(module_environment, server):
    gate, url = module_environment.create_gate(RULES), server.build_url("gate", SECRET)
    worker = module_environment.start_worker(gate, STREAMDQ_REDIS=url)
    gate.process_records([make_sale(1), make_sale(1), make_sale(2, "b")])
    assert read_outputs(gate) == ([make_sale(1).value], ["id.unique_within", "shop.in_redis_set"])
    assert get_warnings_and_problems(module_environment, gate, STREAMDQ_REDIS=url) == []
    assert SECRET not in worker.read_log()
    worker.kill_process()


@pytest.mark.services
def test_a_wrong_password_or_an_untrusted_ca_is_an_outage_that_leaks_no_secret(server):
    with pytest.raises(Unavailable, match="invalid username-password") as exc_info:
        connect_redis(server.build_url("gate", "wrong-staple"))
    assert "wrong-staple" not in str(exc_info.value)
    with pytest.raises(Unavailable, match="certificate verify failed"):
        connect_redis(server.url.partition("?")[0])


def test_doctor_reports_a_missing_command_permission(module_environment, server):
    server.run("ACL", "SETUSER", "restricted", "on", f">{SECRET}", *load_redis_acl_rules("shops"), "-zrem")
    gate = module_environment.create_gate(RULES)
    url = server.build_url("restricted", SECRET)
    [finding] = get_warnings_and_problems(module_environment, gate, STREAMDQ_REDIS=url)
    assert finding["message"] == "The Redis user may not run zrem."


def test_the_doctor_and_the_docs_list_every_command_of_the_script():
    used_commands = {f"+{name.lower()}" for name in re.findall(r"call\('(\w+)'", SCRIPT + REFERENCE_SCRIPT)}
    assert used_commands and used_commands <= set(REQUIRED_ACL.split()) <= set(load_redis_acl_rules("shops"))


def test_a_gate_keeps_its_verdicts_while_a_cluster_moves_slots_and_restarts_a_node(module_environment):
    with skip_if_unavailable(run_redis_cluster(*ACL_USER_ARGUMENTS)) as cluster:
        connect_redis(cluster.nodes[0].url).sadd("shops", "a")
        gate, url = module_environment.create_gate(RULES), cluster.nodes[0].build_url("gate", SECRET)
        worker = module_environment.start_worker(gate, STREAMDQ_REDIS=url)

        def wait_for_redis_outage():
            wait_until(lambda: worker.get_metric("streamdq_waiting", gate, dependency="redis"), "the gate waits")

        gate.process_records([make_sale(1), make_sale(1), make_sale(2, "b")])
        assert get_warnings_and_problems(module_environment, gate, STREAMDQ_REDIS=url) == []
        assert all(node.client.keys("streamdq:*:state") for node in cluster.nodes), "the claims are not sharded"
        with cluster.migrate_slot("streamdq:*:0:*"):  # the claim of id 1
            gate.send([make_sale(1), make_sale(2)])
            wait_for_redis_outage()
        gate.wait_until_drained()
        with cluster.migrate_slot("shops"):
            gate.send([make_sale(3), make_sale(4, "b")])
            wait_until(lambda: not gate.get_lag() or worker.get("/readyz")[0] == 503, "the gate is drained or waiting")
        gate.wait_until_drained()

        node, _ = cluster.find_node_and_slot("streamdq:*:0:*")
        node.stop()
        gate.send([make_sale(sale_id) for sale_id in (1, 2, 3, 4)])
        wait_for_redis_outage()
        node.start()
        cluster.wait_until_healthy()
        connect_redis(node.url).sadd("shops", "a")  # the restart lost the set if this node stored it
        gate.wait_until_drained()

        uniqueness_rule, lookup_rule = "id.unique_within", "shop.in_redis_set"
        assert read_outputs(gate) == (
            [make_sale(sale_id).value for sale_id in (1, 2, 3, 4)],
            [uniqueness_rule, lookup_rule] * 2 + [uniqueness_rule] * 3,
        )
        assert SECRET not in worker.read_log()
        worker.kill_process()
