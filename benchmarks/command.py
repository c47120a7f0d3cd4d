"""Runs a Python program, and measures it from start to exit."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import click

# A small intermediate process, because Linux includes the forking process's memory in a child's peak RSS.
_MEASUREMENT_SCRIPT = (
    "import resource, subprocess, sys; status = subprocess.call(sys.argv[1:]);"
    "usage = resource.getrusage(resource.RUSAGE_CHILDREN);"
    "print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss, file=sys.stderr); sys.exit(status)"
)


class CommandResult(NamedTuple):
    stdout: str
    seconds: float
    cpu_seconds: float
    peak_mb: float  # of the largest process

    @property
    def json_output(self) -> Any:
        return json.loads(self.stdout)


def run_python(*arguments: str | Path, environment: Mapping[str, str] | None = None) -> CommandResult:
    command = [sys.executable, "-S", "-c", _MEASUREMENT_SCRIPT, sys.executable, *arguments]
    start_time = time.perf_counter()
    process = subprocess.run(command, env={**os.environ, **(environment or {})}, capture_output=True, text=True)
    seconds = time.perf_counter() - start_time
    if process.returncode not in (0, 1) or not process.stdout:  # 1 means that some records failed
        raise click.ClickException(f"{' '.join(map(str, arguments))} failed: {process.stderr}")
    cpu_seconds, max_rss = map(float, process.stderr.split()[-2:])
    return CommandResult(process.stdout, seconds, cpu_seconds, max_rss / (2**20 if sys.platform == "darwin" else 2**10))
