"""The properties of the test services that outage tests rely on."""

import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import redis

from tests.conftest import skip_if_unavailable
from tests.harness.polling import TIMEOUT_SECONDS, wait_until
from tests.services import Redis
from tests.services.redis_failover import SERVICE_NAME, run_redis_failover
from tests.services.server import HOST


def test_a_restarted_redis_holds_only_what_was_saved(redis_server: Redis) -> None:
    with redis.Redis.from_url(redis_server.url) as client:
        client.set("saved", 1)
        client.save()
        client.set("unsaved", 1)
    redis_server.stop()
    redis_server.start()
    with redis.Redis.from_url(redis_server.url) as client:
        assert client.keys() == [b"saved"]


@pytest.mark.services
def test_a_failover_loses_unreplicated_writes_and_moves_only_new_connections() -> None:
    with (
        skip_if_unavailable(run_redis_failover()) as service,
        redis.Redis.from_url(service.url) as old_client,
        redis.Redis.from_url(service.url) as new_client,
    ):
        sentinel, initial_port = redis.Sentinel([(HOST, service.sentinel.port)]), service.primary.port
        old_client.set("replicated", 1)
        service.pause_replication()
        old_client.set("lost", 1)
        service.fail_over()
        with pytest.raises(redis.ReadOnlyError):
            old_client.set("refused", 1)
        new_client.set("new", 1)
        assert sorted(new_client.keys()) == [b"new", b"replicated"]
        wait_until(lambda: sentinel.discover_master(SERVICE_NAME)[1] != initial_port, "Sentinel reports the failover")

        service.wait_for_replication()
        service.fail_back()
        assert service.primary.port == initial_port
        assert sorted(service.primary.client.keys()) == [b"new", b"replicated"]


def is_process_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_server_exits_when_its_parent_process_is_killed(tmp_path: Path) -> None:
    # The server outlasts the timeout of `wait_until`, so only the watchdog can end it in time.
    parent_program = f"""
import pathlib, sys
from tests.services.process import Process
server = Process(["sleep", "{2 * TIMEOUT_SECONDS}"], pathlib.Path({str(tmp_path / "log")!r}))
server.start()
print(server.pid, flush=True)
sys.stdin.read()
"""
    command, root = [sys.executable, "-c", parent_program], Path(__file__).parents[2]
    with subprocess.Popen(command, cwd=root, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        server = psutil.Process(int(parent.stdout.readline()))
        assert is_process_alive(server)
        parent.kill()
        assert parent.wait() == -signal.SIGKILL
    wait_until(lambda: not is_process_alive(server), "the server has exited")
