"""No copy passes, and the gate resumes by itself, when Redis moves or loses writes."""

import pytest

from streamdq.core.errors import Unavailable
from streamdq.infra.redis.connection import connect_redis
from tests.conftest import skip_if_unavailable
from tests.gate.test_deferred import get_ids, make_records
from tests.harness import wait_until
from tests.services import run_redis
from tests.services.redis_failover import run_redis_failover

RULES = "fields: {id: {unique_within: 1h}}"


@pytest.fixture
def failover(environment):
    with skip_if_unavailable(run_redis_failover()) as service:
        yield service


@pytest.mark.parametrize("url_attribute", ["url", "sentinel_url"])
def test_the_gate_follows_a_failover_that_loses_writes(environment, failover, url_attribute):
    gate = environment.create_gate(RULES)
    environment.start_worker(gate, STREAMDQ_REDIS=getattr(failover, url_attribute))
    gate.process_records(make_records(range(500)))
    failover.pause_replication()
    gate.process_records(make_records(range(500, 1000)))
    failover.fail_over()
    gate.process_records(make_records(range(1001)))
    assert (get_ids(gate.read_clean()), get_ids(gate.read_quarantine())) == (list(range(1001)), list(range(1000)))


def test_a_sentinel_url_has_separate_credentials_that_no_error_reveals(failover):
    failover.primary.client.acl_setuser("gate", enabled=True, passwords="+p@ss-1", commands=["+@all"], keys="*")
    failover.sentinel.client.execute_command("ACL", "SETUSER", "default", "resetpass", ">s3cret-2")
    url = failover.sentinel_url.replace("://", "://gate:p%40ss-1@") + "/3?sentinel_password=s3cret-2"
    client = connect_redis(url)
    assert (client.acl_whoami(), client.client_info()["db"]) == ("gate", 3)
    for wrong_url in (url + "-wrong", url.replace("/3", "-unknown/3")):
        with pytest.raises(Unavailable, match="No master found") as caught:
            connect_redis(wrong_url)
        assert "s3cret" not in str(caught.value) and "ss-1" not in str(caught.value)


def test_no_copy_passes_after_a_primary_returns_with_the_data_of_a_stale_replica(environment, failover):
    gate = environment.create_gate(RULES)
    environment.start_worker(gate, STREAMDQ_REDIS=failover.primary.url)
    gate.process_records(make_records([-1]))
    failover.pause_replication()
    gate.process_records(make_records(range(1000)))
    failover.fail_over()
    failover.fail_back()
    gate.process_records(make_records(range(1000)))
    assert get_ids(gate.read_quarantine()) == list(range(1000))


def test_no_copy_passes_while_or_after_workers_use_two_writable_servers(environment):
    gate = environment.create_gate(RULES, 2)
    with run_redis() as new_server:
        old_worker = environment.start_worker(gate)
        new_worker = environment.start_worker(gate, STREAMDQ_REDIS=new_server.url)
        workers = old_worker, new_worker
        wait_until(
            lambda: all(worker.get_metric("streamdq_assigned_partitions") == 1 for worker in workers),
            "each worker has a partition",
        )
        gate.process_records(make_records(range(600)) + make_records(range(400, 1000), partition=1))
        old_worker.stop()
        gate.process_records(make_records(range(1000)))
    assert get_ids(gate.read_clean()) == list(range(1000))
