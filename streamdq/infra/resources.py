"""The CPU and memory that this process may use, according to its affinity and its cgroups (v1 or v2)."""

import math
import os
from collections.abc import Iterator
from itertools import batched
from pathlib import Path, PurePosixPath

_ROOT = Path("/")


def count_usable_cpus(root: Path = _ROOT) -> int:
    """A fractional quota is rounded to the nearest count."""
    cpu_count: float = os.process_cpu_count() or 1
    for directory in _iter_cgroup_directories(root, "cpu"):
        words = _read_words(directory / "cpu.max")
        words = words or _read_words(directory / "cpu.cfs_quota_us") + _read_words(directory / "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdecimal():  # otherwise "max" or "-1"
            cpu_count = min(cpu_count, int(words[0]) / int(words[1]))
    return max(math.floor(cpu_count + 0.5), 1)


def get_memory_limit_bytes(root: Path = _ROOT) -> float:
    """Return infinity if no cgroup sets a limit."""
    return min(map(_read_memory_limit, _iter_cgroup_directories(root, "memory")), default=math.inf)


def get_free_memory_bytes(root: Path = _ROOT) -> float:
    """Return the least that any cgroup has left. Its page cache counts as free, because the kernel reclaims it."""
    free_bytes = math.inf
    for directory in _iter_cgroup_directories(root, "memory"):
        statistics = dict(batched(_read_words(directory / "memory.stat"), 2, strict=True))
        names = ("total_rss", "total_shmem") if "total_rss" in statistics else ("anon", "shmem")
        free_bytes = min(free_bytes, _read_memory_limit(directory) - sum(int(statistics.get(key, 0)) for key in names))
    return free_bytes


def _read_memory_limit(directory: Path) -> float:
    names = "memory.max", "memory.high", "memory.limit_in_bytes"
    return min(
        (int(word) for name in names for word in _read_words(directory / name) if word.isdecimal()), default=math.inf
    )


def _iter_cgroup_directories(root: Path, controller: str) -> Iterator[Path]:
    """Yield this process's cgroup and its ancestors. A container may have its own cgroup mounted as the top one."""
    for line in _read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount_point = root / "sys/fs/cgroup" / (controller if controllers else "")
            path = PurePosixPath(name.lstrip("/"))
            yield from (mount_point / ancestor for ancestor in (path, *path.parents))


def _read_words(path: Path) -> list[str]:
    return _read_text(path).split()


def _read_text(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""
