"""Keeps a worker's memory small and flat, without slowing its batches."""

import ctypes
import gc
import os
import platform
from contextlib import suppress
from pathlib import Path

RELEASE_INTERVAL_SECONDS = 20
_M_ARENA_MAX = -8
_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def limit_malloc_arenas() -> None:
    """Make all threads share glibc's main arena, the only one whose free top `malloc_trim` releases.

    Call this before importing Polars. Each of its threads would create an arena, which later threads then reuse.
    """
    if _glibc and "MALLOC_ARENA_MAX" not in os.environ:
        _glibc.mallopt(_M_ARENA_MAX, 1)


def tune_memory() -> None:
    """Call this after all imports."""
    gc.freeze()  # otherwise each collection traverses all modules


def prefer_oom_kill() -> None:
    """Make Linux kill this process or its descendants first when memory runs out."""
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def release_memory() -> None:
    """Collect the garbage of ended sessions, and return free memory to the operating system.

    Automatic collection is rare at the configured threshold, and tracebacks keep whole batches in reference cycles.
    """
    gc.collect()
    if _glibc:
        _glibc.malloc_trim(0)
