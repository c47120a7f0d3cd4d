"""The programs under test. To add one, write a function that builds its command and list it in IMPLEMENTATIONS."""

import json
import os
import subprocess
import sys
import tempfile
import time
import venv
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import KW_ONLY, asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import override

import psutil
import yaml

from benchmarks.topics import RunConfig
from benchmarks.workload import DUPLICATE_RULE, RULES_PATH, SIX_MONITORS, Record
from tests.services.maven import CACHE_DIRECTORY
from tests.services.process import Process
from tests.services.server import HOST, find_free_ports

PROGRAMS_DIRECTORY = Path(__file__).resolve().parent / "programs"

type Command = list[str | Path]


class BenchmarkError(Exception):
    """An implementation exited, stalled or wrote incorrect output, so it has no result."""


class Worker:
    """The process tree of a running implementation, and its resource usage."""

    def __init__(self, process: Process) -> None:
        self._process = process
        self._psutil_process = psutil.Process(process.pid)
        self._children, self._children_refresh_time = [], 0.0

    def get_cpu_seconds(self) -> float:
        """Includes the descendants that have exited."""
        return self._sum_over_processes(lambda process: sum(process.cpu_times()[:4]))

    def get_memory_mb(self) -> float:
        """The proportional set size, in which a page that the processes share counts once. Requires Linux."""
        return self._sum_over_processes(lambda process: process.memory_full_info().pss) / 1e6

    def _sum_over_processes(self, get_value: Callable[[psutil.Process], float]) -> float:
        # Listing descendants scans every process, which takes CPU from the implementation.
        if time.monotonic() - self._children_refresh_time > 1:
            self._children = self._psutil_process.children(recursive=True)
            self._children_refresh_time = time.monotonic()
        total = 0.0
        for process in [self._psutil_process, *self._children]:
            with suppress(psutil.NoSuchProcess):
                total += get_value(process)
        return total

    def check_alive(self) -> None:
        if not self._process.is_running():
            raise BenchmarkError("the process exited early")


@contextmanager
def append_log_to_errors(process: Process) -> Iterator[None]:
    try:
        yield
    except BenchmarkError as error:
        raise BenchmarkError(f"{error}. Its log ends:\n{process.read_log()[-3000:]}") from None


@dataclass(frozen=True)
class Contender(ABC):
    name: str
    _: KW_ONLY
    evaluates_rules: bool = True
    preserves_order: bool = True  # and partition numbers
    writes_output: bool = True
    reads_avro: bool = True
    replacement: tuple[bytes, bytes] | None = None  # what its transform replaces in a clean value, and with what
    max_records: int | None = None  # a slow implementation gets a shorter backlog

    @abstractmethod
    def run_worker(self, run_config: RunConfig) -> AbstractContextManager[Worker]: ...

    def should_accept_record(self, record: Record, checks_uniqueness: bool) -> bool:
        is_unchecked_duplicate = record.violated_rule == DUPLICATE_RULE and not checks_uniqueness
        return record.violated_rule is None or is_unchecked_duplicate or not self.evaluates_rules


@dataclass(frozen=True)
class Implementation(Contender):
    """A contender with a new process for each run."""

    build_command: Callable[[RunConfig, Path], Command]  # takes a work directory; must exit on SIGTERM

    @override
    @contextmanager
    def run_worker(self, run_config: RunConfig) -> Iterator[Worker]:
        env = os.environ | {
            "STREAMDQ_KAFKA": run_config.kafka,
            "STREAMDQ_REDIS": run_config.redis,
            "STREAMDQ_REGISTRY": run_config.registry,
            "STREAMDQ_HTTP": f"{HOST}:{find_free_ports(1)[0]}",
        }
        env.pop("STREAMDQ_KAFKA_CONFIG", None)  # the user's credentials are for some other broker
        env.pop("STREAMDQ_REGISTRY_CONFIG", None)
        env.pop("STREAMDQ_WORKERS", None)
        with (
            tempfile.TemporaryDirectory(prefix="streamdq-bench-") as work_directory,
            Process(self.build_command(run_config, Path(work_directory)), Path(work_directory, "log"), env) as process,
        ):
            process.start()
            with append_log_to_errors(process):
                yield Worker(process)
            process.terminate_process()


def build_streamdq_command(
    run_config: RunConfig,
    work_directory: Path,
    monitors: dict | None = None,
    webhook_url: str = "",
    extra_rules: dict | None = None,
    **topology_overrides: object,
) -> Command:
    """`monitors` replaces the rule file's monitors, and `webhook_url` receives their alerts."""
    rules = yaml.safe_load(RULES_PATH.read_text())
    for section, section_rules in (extra_rules or {}).items():
        rules[section] = rules[section] | section_rules if section in rules else section_rules
    if monitors is not None:
        rules["monitors"] = monitors
    if not run_config.unique:
        del rules["fields"]["impression_id"]["unique_within"]
    settings = {
        "gate": run_config.gate,
        "source": run_config.source,
        "clean": run_config.clean,
        "quarantine": run_config.quarantine,
        "format": run_config.format,
    }
    settings |= {"rules": "rules.yaml", "notify": ["webhook.yaml"] if webhook_url else None, **topology_overrides}
    for name, content in {
        "rules": rules,
        "webhook": {"type": "webhook", "url": webhook_url},
        "topology": {key: value for key, value in settings.items() if value is not None},
    }.items():
        (work_directory / f"{name}.yaml").write_text(json.dumps(content))
    return [Path(sys.executable).with_name("streamdq"), "run", work_directory / "topology.yaml"]


def build_one_process_command(run_config: RunConfig, work_directory: Path, **settings: object) -> Command:
    return [*build_streamdq_command(run_config, work_directory, **settings), "--workers", "1"]


def build_observer_command(run_config: RunConfig, work_directory: Path) -> Command:
    return build_streamdq_command(
        replace(run_config, unique=False), work_directory, monitors={}, clean=None, quarantine=None, sample="1%"
    )


def build_program_command(name: str, run_config: RunConfig, work_directory: Path) -> Command:
    return [sys.executable, PROGRAMS_DIRECTORY / name, json.dumps(asdict(run_config)), work_directory]


def build_quix_command(run_config: RunConfig, work_directory: Path) -> Command:
    python_path = _ensure_virtualenv(PROGRAMS_DIRECTORY / "quix.txt")
    return [python_path, PROGRAMS_DIRECTORY / "quix_gate.py", json.dumps(asdict(run_config)), work_directory]


def _ensure_virtualenv(requirements_path: Path) -> Path:
    """Return the interpreter of a cached virtualenv that has exactly the pins in `requirements_path`."""
    checksum = zlib.crc32(requirements_path.read_bytes())
    virtualenv_directory = CACHE_DIRECTORY / f"{requirements_path.stem}-{sys.implementation.cache_tag}-{checksum:08x}"
    python_path, ready_marker = virtualenv_directory / "bin" / "python", virtualenv_directory / "ready"
    if not ready_marker.exists():
        print(f"Setting up {virtualenv_directory}; later runs reuse it.", file=sys.stderr)
        venv.create(virtualenv_directory, clear=True, symlinks=True, with_pip=True)
        subprocess.run([python_path, "-m", "pip", "install", "--quiet", "--requirement", requirements_path], check=True)
        ready_marker.touch()
    return python_path


IMPLEMENTATIONS = {
    implementation.name: implementation
    for implementation in [
        Implementation("copy", partial(build_program_command, "bare_copy.py"), evaluates_rules=False),
        Implementation("streamdq", build_streamdq_command),
        Implementation("streamdq-1-process", build_one_process_command),
        Implementation("quix", build_quix_command, preserves_order=False, reads_avro=False, max_records=200_000),
        Implementation("faust", partial(build_program_command, "faust_gate.py"), reads_avro=False, max_records=25_000),
        Implementation("no-monitors", partial(build_streamdq_command, monitors={})),
        Implementation("six-monitors", partial(build_streamdq_command, monitors=SIX_MONITORS)),
        Implementation("consume", partial(build_program_command, "bare_consumer.py"), writes_output=False),
        Implementation("observe", build_observer_command, writes_output=False),
    ]
}
