"""CPU and memory limits, read from a copy of the cgroup file system."""

import math
import os

import pytest

from streamdq.infra.resources import count_usable_cpus, get_free_memory_bytes, get_memory_limit_bytes

V1_CGROUPS = "4:memory:/docker/a1\n2:cpu,cpuacct:/docker/a1\n0::/\n"


@pytest.mark.parametrize(
    ("cgroups", "files", "cpu_count", "memory_bytes"),
    [
        (None, {}, 8, math.inf),
        ("0::/\n", {"cpu.max": "max 100000", "memory.max": "max"}, 8, math.inf),
        ("0::/\n", {"cpu.max": "250000 100000", "memory.max": "4096", "memory.high": "2048"}, 3, 2048),
        ("0::/\n", {"cpu.max": "10000 100000"}, 1, math.inf),
        ("0::/\n", {"cpu.max": "6400000 100000"}, 8, math.inf),
        ("0::/a/b\n", {"a/cpu.max": "220000 100000", "a/b/cpu.max": "max 100000", "a/b/memory.max": "512"}, 2, 512),
        (V1_CGROUPS, {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8, math.inf),
        (V1_CGROUPS, {"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "50000"}, 4, math.inf),
        (V1_CGROUPS, {"memory/docker/a1/memory.limit_in_bytes": "1024"}, 8, 1024),
    ],
)
def test_the_lowest_limit_applies(tmp_path, monkeypatch, cgroups, files, cpu_count, memory_bytes):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 8)
    write_cgroup_files(tmp_path, cgroups, files)
    assert (count_usable_cpus(tmp_path), get_memory_limit_bytes(tmp_path)) == (cpu_count, memory_bytes)


@pytest.mark.parametrize(
    ("cgroups", "files", "free_bytes"),
    [
        (None, {}, math.inf),
        ("0::/\n", {"memory.max": "4000", "memory.stat": "anon 1000\nfile 2900\nshmem 100"}, 2900),
        ("0::/a/b\n", {"a/memory.max": "4000", "a/memory.stat": "anon 3900", "a/b/memory.max": "2000"}, 100),
        (V1_CGROUPS, {"memory/memory.limit_in_bytes": "4000", "memory/memory.stat": "rss 1\ntotal_rss 3000"}, 1000),
    ],
)
def test_free_memory_excludes_what_any_process_of_a_cgroup_uses(tmp_path, cgroups, files, free_bytes):
    write_cgroup_files(tmp_path, cgroups, files)
    assert get_free_memory_bytes(tmp_path) == free_bytes


def write_cgroup_files(tmp_path, cgroups, files):
    contents = {f"sys/fs/cgroup/{name}": f"{text}\n" for name, text in files.items()}
    for name, text in (contents | ({"proc/self/cgroup": cgroups} if cgroups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
