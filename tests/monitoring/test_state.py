"""Monitor state, in memory and in a checkpoint."""

import gc
import random
import tracemalloc

import pytest

from streamdq.monitoring.state import MonitorState
from tests.core.monitors.timeline import MonitorSimulator, make_record, to_timestamp_ms


@pytest.mark.parametrize(
    ("corrupt", "should_relearn"),
    [(bytes, False), (lambda data: data[:-5], True), (lambda data: b"", True), (lambda data: b"\x09" + data[1:], True)],
)
def test_an_unreadable_baseline_is_logged_and_relearned(caplog, corrupt, should_relearn):
    simulator = MonitorSimulator({"measure": "mean", "field": "v", "window": "1s", "anomaly": True})
    key = simulator.monitor.signature

    def restore_state(checkpoint_entries):
        state = MonitorState("gate", (simulator.monitor,), checkpoint_entries)
        simulator.evaluator = state.evaluators[key]
        return state

    state = restore_state({})
    simulator.send([make_record(second, v=5) for second in range(100)]).advance_to(40)
    checkpoint_entries = state.dump_checkpoint(is_final=True)
    restore_state(checkpoint_entries | {f"{key}/baseline": corrupt(checkpoint_entries[f"{key}/baseline"])})
    assert ("gate: m relearns its baseline" in caplog.text) == should_relearn
    assert simulator.advance_to(41).evaluator.latest_evaluation.is_learning == should_relearn
    assert not simulator.advance_to(90).evaluator.latest_evaluation.is_learning and not simulator.incidents


@pytest.mark.parametrize(
    "settings",
    [
        {"measure": "count", "change": {"max": "90%"}},
        {"measure": "mean", "field": "v", "anomaly": True},
        {"measure": "p99", "field": "v", "max": 1000},
        {"measure": "distinct", "field": "v", "min": 1},
        {"measure": "gap", "max": "1m"},
        {"measure": "fail_rate", "max": "1%"},
    ],
    ids=lambda settings: settings["measure"],
)
def test_memory_does_not_grow_with_the_number_of_records(settings):
    simulator = MonitorSimulator({"window": "2s", "every": "1s", "by": "g", **settings})
    rng = random.Random(4)

    def measure_memory_after(seconds):
        for second in seconds:
            simulator.send([make_record(second + n / 500, v=rng.uniform(1, 100), g="abcde"[n % 5]) for n in range(500)])
            simulator.advance_to(second + 1)
        assert len(simulator.latest_values) == 5
        assert simulator.evaluator.latest_evaluation.end_ms == to_timestamp_ms(seconds.stop)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    measure_memory_after(range(4))  # untraced, so that imports and caches do not count
    tracemalloc.start()
    try:
        early_bytes, late_bytes = measure_memory_after(range(4, 9)), measure_memory_after(range(9, 24))
    finally:
        tracemalloc.stop()
    # Allow 2 bytes per record; retaining one float per record would take 8.
    assert late_bytes - early_bytes < 2 * 15 * 500
