"""A Redis server that never evicts, and keeps across a restart only what SAVE wrote."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import redis

from tests.services.container import Container, is_docker_available
from tests.services.process import Process
from tests.services.server import HOST, Server, ServiceUnavailableError, find_free_ports, start_and_wait

IMAGE = "redis:7.4-alpine"


class Redis:
    def __init__(self, server: Server, url: str) -> None:
        self._server = server
        self.url = url

    def start(self) -> None:
        """Start on the same port and directory, and return once any snapshot is loaded."""
        start_and_wait(self._server, self._is_ready)

    def stop(self) -> None:
        """Stop as a crash would, without saving."""
        self._server.kill_process()

    def _is_ready(self) -> bool:
        try:
            with redis.Redis.from_url(self.url, socket_timeout=1) as client:
                return bool(client.ping())
        except redis.RedisError:
            return False


@contextmanager
def run_redis() -> Iterator[Redis]:
    """An empty Redis. Raises ServiceUnavailableError if this machine cannot run one."""
    [port] = find_free_ports(1)
    command = ["redis-server", "--port", str(port), "--save", "", "--maxmemory-policy", "noeviction"]
    with Container(IMAGE, port, command) if is_docker_available() else create_redis_process(command) as server:
        service = Redis(server, f"redis://{HOST}:{port}/0")
        service.start()
        yield service


@contextmanager
def create_redis_process(command: list[str]) -> Iterator[Process]:
    if not shutil.which("redis-server"):
        raise ServiceUnavailableError("Redis is missing: install it (apt install redis-server) or start Docker")
    with (
        tempfile.TemporaryDirectory(prefix="streamdq-redis-") as directory,
        Process([*command, "--bind", HOST, "--dir", directory], Path(directory, "log")) as process,
    ):
        yield process
