"""A Redis primary and replica, reachable through a Sentinel and through a stable address. Always local processes.

with run_redis_failover() as service:
    ...  # connect to service.url or service.sentinel_url
    service.pause_replication()
    ...  # these writes will be lost
    service.fail_over()
    service.fail_back()
"""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import redis

from tests.harness.polling import TIMEOUT_SECONDS, wait_until
from tests.services.redis import Redis, create_redis_process
from tests.services.server import HOST, Server, find_free_ports
from tests.services.tcp_proxy import TcpProxy, run_tcp_proxy

SERVICE_NAME = "claims"
_NODE_OPTIONS = ["--save", "", "--maxmemory-policy", "noeviction", "--repl-diskless-sync-delay", "0"]


class RedisNode(Redis):
    def __init__(self, server: Server, port: int) -> None:
        super().__init__(server, f"redis://{HOST}:{port}/0")
        self.port, self.client = port, redis.Redis(HOST, port, socket_timeout=TIMEOUT_SECONDS)


class RedisFailover:
    """`primary` and `replica` are the current roles. `url` is the stable address, which a proxy forwards."""

    def __init__(self, primary: RedisNode, replica: RedisNode, sentinel: RedisNode, proxy: TcpProxy) -> None:
        self.primary, self.replica, self.sentinel = primary, replica, sentinel
        self._initial_primary, self._proxy = primary, proxy
        self.url = f"redis://{HOST}:{proxy.port}/0"
        self.sentinel_url = f"redis+sentinel://{HOST}:{sentinel.port}/{SERVICE_NAME}"

    def pause_replication(self) -> None:
        """The replica keeps every earlier write and receives no later one, so the next failover loses those."""
        self.wait_for_replication()
        self.replica.client.config_set("masterauth", "wrong")  # it stays a replica, but cannot reconnect
        self.replica.client.client_kill_filter(_type="master")

    def resume_replication(self) -> None:
        """Make `replica` replicate `primary`, and return once it has caught up."""
        self.replica.client.config_set("masterauth", "")
        self.replica.client.replicaof(HOST, self.primary.port)
        self.wait_for_replication()

    def wait_for_replication(self) -> None:
        """Return once the replica has every write that preceded the call."""
        primary_offset = self.primary.client.info("replication")["master_repl_offset"]

        def has_caught_up() -> bool:
            status = self.replica.client.info("replication")
            return status.get("master_link_status") == "up" and status["slave_repl_offset"] >= primary_offset

        wait_until(has_caught_up, "the replica has caught up")

    def fail_over(self, *, crash: bool = False) -> None:
        """Swap the roles, and return once the former primary replicates the new one.

        Existing connections stay on the former primary, which is now read-only. With `crash`, it is killed before the
        promotion, and restarted after it.
        """
        if crash:
            self.primary.stop()
        self.promote_replica()
        self.replica.start()
        self.resume_replication()

    def fail_back(self) -> None:
        """Promote the initial primary again. It now has only what it replicated from the other node."""
        assert self.replica is self._initial_primary, "fail_back requires an earlier fail_over"
        self.fail_over()

    def promote_replica(self) -> None:
        """The first half of `fail_over`. Both nodes accept writes until `resume_replication`, or Sentinel after 8 s."""
        wait_until(self._try_failover, "Sentinel has promoted the replica")
        self.primary, self.replica = self.replica, self.primary
        self._proxy.target_port = self.primary.port

    def _try_failover(self) -> bool:
        """Sentinel refuses or aborts a failover if it has no recent status of the replica, as on a busy machine."""

        def is_promoted() -> bool:
            return self._get_sentinel_primary_port() == self.replica.port

        def has_ended() -> bool:
            return "failover_in_progress" not in self.sentinel.client.sentinel_master(SERVICE_NAME)["flags"]

        with suppress(redis.ResponseError):
            self.sentinel.client.execute_command("SENTINEL", "FAILOVER", SERVICE_NAME)
        wait_until(lambda: is_promoted() or has_ended(), "the failover has an outcome")
        return is_promoted()

    def _get_sentinel_primary_port(self) -> int:
        return int(self.sentinel.client.execute_command("SENTINEL", "GET-MASTER-ADDR-BY-NAME", SERVICE_NAME)[1])


@contextmanager
def run_redis_failover(*options: str) -> Iterator[RedisFailover]:
    """`options` are for the command lines of the primary and the replica. May raise ServiceUnavailableError."""
    *node_ports, sentinel_port = find_free_ports(3)
    with tempfile.TemporaryDirectory(prefix="streamdq-sentinel-") as directory, ExitStack() as exit_stack:
        primary, replica = (exit_stack.enter_context(_run_node(port, *_NODE_OPTIONS, *options)) for port in node_ports)
        replica.client.replicaof(HOST, primary.port)
        wait_until(lambda: primary.client.info("replication")["connected_slaves"], "the replica has connected")
        # With an hour until a node counts as down, Sentinel fails over only on request, however stale the replica is.
        config_path = Path(directory, "sentinel.conf")
        config_path.write_text(
            f"sentinel monitor {SERVICE_NAME} {HOST} {primary.port} 1\n"
            f"sentinel down-after-milliseconds {SERVICE_NAME} 3600000\n"
        )
        sentinel = exit_stack.enter_context(_run_node(sentinel_port, str(config_path), "--sentinel"))
        sentinel.client.execute_command("SENTINEL", "DEBUG", "INFO-PERIOD", 200)  # from 10 s, for repeated failovers
        service = RedisFailover(primary, replica, sentinel, exit_stack.enter_context(run_tcp_proxy(primary.port)))
        service.wait_for_replication()
        yield service


@contextmanager
def _run_node(port: int, *arguments: str) -> Iterator[RedisNode]:
    with create_redis_process(["redis-server", *arguments, "--port", str(port)]) as process:
        node = RedisNode(process, port)
        node.start()
        with node.client:
            yield node
