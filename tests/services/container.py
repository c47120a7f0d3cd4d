"""A server in a container. Testcontainers' reaper removes it if the Python process dies first."""

from collections.abc import Mapping
from contextlib import closing
from functools import cache
from typing import Self

import docker
from testcontainers.core.container import DockerContainer

from tests.services.server import HOST


@cache
def is_docker_available() -> bool:
    try:
        with closing(docker.from_env(timeout=5)) as client:
            return bool(client.ping())
    except docker.errors.DockerException, OSError:
        return False


class Container:
    def __init__(
        self, image: str, port: int, command: list[str] | None = None, env: Mapping[str, str] | None = None
    ) -> None:
        # The host port is fixed because Docker would pick a new random one at each restart.
        self._testcontainer = DockerContainer(image, command=command, env=dict(env or {}))
        self._testcontainer.with_bind_ports(port, (HOST, port))

    def __enter__(self) -> Self:
        self._container = self._testcontainer.start().get_wrapped_container()
        return self

    def __exit__(self, *_: object) -> None:
        self._testcontainer.stop()

    def start(self) -> None:
        self._container.start()

    def terminate_process(self) -> None:
        self._container.stop(timeout=60)

    def kill_process(self) -> None:
        if self.is_running():
            self._container.kill()
            self._container.wait()

    def is_running(self) -> bool:
        self._container.reload()
        return self._container.status == "running"

    def read_log(self) -> str:
        return self._container.logs().decode(errors="replace")
