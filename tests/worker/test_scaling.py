"""The decision of how many processes run a gate."""

import subprocess
import sys

import pytest

from streamdq.worker.messages import GateLoad
from streamdq.worker.scaling import QUIET_PERIOD_SECONDS, GateScaler
from streamdq.worker.supervisor import _measure_resident_bytes

LARGE_LAGS = dict.fromkeys(range(8), 1_000_000)


def build_busy_load(partitions):
    return GateLoad(list(partitions), 100_000, has_backlog=True, is_cpu_bound=True)


@pytest.mark.parametrize(
    ("loads", "is_overloaded"),
    [
        ([build_busy_load([0, 1])], True),
        ([build_busy_load([0])], False),
        ([GateLoad([0, 1], 500, has_backlog=True)], False),  # waits for a server
        ([build_busy_load([0, 1]), GateLoad(None)], False),  # a child is still joining
        ([GateLoad([0, 1]), build_busy_load([2, 3])], True),
    ],
)
def test_only_a_cpu_bound_process_with_several_partitions_is_overloaded(loads, is_overloaded):
    assert GateScaler().is_overloaded(loads) == is_overloaded


@pytest.mark.parametrize(
    ("lags", "loads", "max_process_count", "expected_count"),
    [
        (LARGE_LAGS, [build_busy_load(range(8))], 64, 2),
        (LARGE_LAGS, [build_busy_load(range(8))], 1, 1),
        (LARGE_LAGS, [build_busy_load(range(8))], 0, 1),  # less memory than one process is allowed
        ({0: 50_000, 1: 50_000}, [build_busy_load([0, 1])], 64, 1),  # a second of work
        ({0: 1_000_000, 1: 0}, [build_busy_load([0, 1])], 64, 1),  # one partition cannot be split
        ({0: 1, 1: 1, 2: 1_000_000}, [build_busy_load([0, 1])], 64, 1),  # another machine has the backlog
        (LARGE_LAGS, [], 64, 2),
        ({0: 1000, 1: 1000}, [], 64, 1),
    ],
)
def test_a_lasting_backlog_adds_processes_within_the_limits(lags, loads, max_process_count, expected_count):
    scaler = GateScaler()
    scaler.scale_up(lags, loads, max_process_count)
    assert scaler.process_count == expected_count


def test_the_count_doubles_up_to_the_partition_count():
    scaler, counts = GateScaler(), []
    for _ in range(4):
        scaler.scale_up(LARGE_LAGS, [build_busy_load(range(6))], 64)
        counts.append(scaler.process_count)
    assert counts == [2, 4, 6, 6]


@pytest.mark.parametrize(("quiet_rate", "expected_count"), [(0, 1), (60_000, 1), (120_000, 2), (390_000, 4)])
def test_a_quiet_period_leaves_the_processes_that_its_traffic_needs(quiet_rate, expected_count):
    scaler = GateScaler()
    scaler.process_count = 4
    quiet_loads = [GateLoad([0], quiet_rate / 4)] * 4
    for now in range(2 * QUIET_PERIOD_SECONDS):
        has_backlog = now in (0, QUIET_PERIOD_SECONDS)  # the second one restarts the period
        scaler.record_loads(now, [build_busy_load([0])] * 4 if has_backlog else quiet_loads)
    assert scaler.process_count == 4
    scaler.record_loads(2 * QUIET_PERIOD_SECONDS, quiet_loads)
    assert scaler.process_count == expected_count


@pytest.mark.parametrize(("interval_seconds", "expected_scale_up_count"), [(90, 2), (300, 4), (1800, 10)])
def test_frequent_backlogs_keep_their_processes(interval_seconds, expected_scale_up_count):
    scaler, scale_up_count, busy_loads = GateScaler(), 0, [build_busy_load([0, 1])]
    for now in range(10 * interval_seconds):
        has_backlog = now % interval_seconds == 0
        scaler.record_loads(now, busy_loads if has_backlog else [GateLoad([0, 1])])
        if has_backlog and scaler.process_count == 1:
            scaler.scale_up(LARGE_LAGS, busy_loads, 2)
            scale_up_count += 1
    assert scale_up_count == expected_scale_up_count


def test_the_memory_estimate_includes_check_processes_but_not_workers():
    program = "data = b'x' * 100_000_000; print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        check_bytes = _measure_resident_bytes(()) - _measure_resident_bytes({process.pid})
        process.communicate(b"\n")
    assert check_bytes > 50_000_000
