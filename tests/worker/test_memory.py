import platform

import pytest

from tests.harness import Record
from tests.harness.memory import RUN_CLI

PRINT_ARENAS_AT_EXIT = "import atexit, ctypes; atexit.register(ctypes.CDLL(None).malloc_stats)\n"


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="requires glibc's allocator")
def test_a_worker_uses_one_malloc_arena(environment, monkeypatch):
    """Each further arena retains the freed memory of backlogs and rebuilds."""
    monkeypatch.delenv("MALLOC_ARENA_MAX", raising=False)
    gate = environment.create_gate("fields: {price: {min: 0}}")
    worker = environment.start_worker(gate, program=("-c", PRINT_ARENAS_AT_EXIT + RUN_CLI, "run"))
    gate.process_records([Record({"price": 1})])
    assert worker.stop() == 0
    assert [line for line in worker.read_log().splitlines() if line.startswith("Arena")] == ["Arena 0:"]
