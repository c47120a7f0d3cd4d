"""A PostgreSQL server with UTF-8 text in code point order."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psycopg

from tests.services.container import Container, is_docker_available
from tests.services.process import Process
from tests.services.server import HOST, ServiceUnavailableError, find_free_ports, start_and_wait

IMAGE = "postgres:18"
_INITDB_OPTIONS = ["--encoding=UTF8", "--locale=C.UTF-8", "--no-sync"]


@contextmanager
def run_postgresql() -> Iterator[str]:
    """Yield the URL of an empty database. Raises ServiceUnavailableError if this machine cannot run one."""
    [port] = find_free_ports(1)
    url = f"postgresql://postgres@{HOST}:{port}/postgres"
    options = ["-p", str(port), "-c", "fsync=off", "-c", "timezone=UTC", "-c", "log_min_messages=fatal"]
    env = {"POSTGRES_HOST_AUTH_METHOD": "trust", "POSTGRES_INITDB_ARGS": " ".join(_INITDB_OPTIONS)}
    with Container(IMAGE, port, options, env) if is_docker_available() else _create_process(options) as server:
        start_and_wait(server, lambda: _is_ready(url))
        yield url
        server.terminate_process()  # a killed server leaves its shared memory allocated


def _is_ready(url: str) -> bool:
    try:
        psycopg.connect(url, connect_timeout=2).close()
    except psycopg.OperationalError:
        return False
    return True


@contextmanager
def _create_process(options: list[str]) -> Iterator[Process]:
    # Debian does not put the server's programs on the PATH.
    initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    if initdb is None:
        raise ServiceUnavailableError("PostgreSQL is missing: install it (apt install postgresql) or start Docker")
    with tempfile.TemporaryDirectory(prefix="streamdq-postgresql-") as directory:
        prefix, data_directory = [], f"{directory}/data"
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            prefix = ["setpriv", "--reuid=nobody"]
            shutil.chown(directory, "nobody")
        command = [*prefix, initdb, data_directory, "--username=postgres", "--auth=trust", *_INITDB_OPTIONS]
        subprocess.run(command, check=True, capture_output=True, cwd=directory)
        command = [*prefix, Path(initdb).with_name("postgres"), "-D", data_directory, "-h", HOST, "-k", "", *options]
        with Process(command, Path(directory, "log")) as process:
            yield process
