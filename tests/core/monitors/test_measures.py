import math
import random
import statistics
from itertools import pairwise

import pytest

from streamdq.core.monitors.measures import MEASURES
from streamdq.core.monitors.monitor import MAX_GROUPS
from tests.core.monitors.timeline import MonitorSimulator, make_record, to_timestamp_ms


def build_monitor_settings(measure, **overrides):
    field = {} if MEASURES[measure].input_type in ("nothing", "failure") else {"field": "v"}
    return {"measure": measure, "window": "10s", "every": "1s", "max": 1, **field, **overrides}


def compute_expected_measure(measure, records, start_ms, end_ms):
    window_records = [record for record in records if start_ms <= record["at"] < end_ms]
    values = sorted(record["v"] for record in window_records if record["v"] is not None)
    event_times_ms = sorted(record["at"] for record in records if record["at"] < end_ms)
    if measure == "count":
        return len(window_records)
    if measure == "age":
        return (end_ms - event_times_ms[-1]) / 1000
    if measure == "gap":
        gaps_ms = [later - earlier for earlier, later in pairwise(event_times_ms) if later >= start_ms]
        return max(gaps_ms) / 1000 if gaps_ms else None
    if measure in ("null_rate", "fail_rate"):
        null_count = len(window_records) - len(values)
        failed_count = null_count if measure == "null_rate" else sum(value < 0 for value in values)
        return failed_count / len(window_records) if window_records else None
    if not values:
        return None
    if measure[0] == "p":
        return values[math.ceil(len(values) * int(measure[1:]) / 100) - 1]
    reference_functions = {
        "sum": math.fsum,
        "mean": statistics.fmean,
        "min": min,
        "max": max,
        "stddev": statistics.pstdev,
    }
    return len(set(values)) if measure == "distinct" else reference_functions[measure](values)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("measure", MEASURES)
def test_a_measure_agrees_with_brute_force_however_records_are_batched_ordered_and_restarted(measure, seed):
    rng = random.Random(f"{measure}{seed}")
    window_seconds, interval_seconds, slice_seconds = [(10, 1, 1), (15, 10, 5), (120, 1, 2), (5, 20, 5)][seed]
    durations = {"window": f"{window_seconds}s", "every": f"{interval_seconds}s"}
    simulator = MonitorSimulator(build_monitor_settings(measure, by="g", groups=list("abc"), **durations))
    active_seconds = [second for second in range(300) if second // 40 % 3 != 2]
    records = [make_record(0, g=group, v=1.0) for group in "abc"] + [
        make_record(
            rng.choice(active_seconds) + rng.choice([0, rng.random()]),
            g=rng.choices("abc", [20, 5, 1])[0],
            v=rng.choice([None, 0.0, float(rng.randrange(-3, 4)), rng.gauss(0, 100), rng.lognormvariate(0, 5)]),
        )
        for _ in range(400)
    ]
    pending_records = records
    first_end_seconds = math.ceil(window_seconds / interval_seconds) * interval_seconds
    for end_seconds in sorted(rng.sample(range(first_end_seconds, 340, interval_seconds), 10)):
        due_flags = [to_timestamp_ms(end_seconds + rng.uniform(0, 30)) > record["at"] for record in pending_records]
        due_records = [record for record, is_due in zip(pending_records, due_flags, strict=True) if is_due]
        pending_records = [record for record, is_due in zip(pending_records, due_flags, strict=True) if not is_due]
        rng.shuffle(due_records)
        worker_count = rng.randint(1, 4)
        for batch in filter(None, (due_records[worker::worker_count] for worker in range(worker_count))):
            simulator.send(batch)
        if rng.random() < 0.4:
            simulator.restart_from_checkpoint()
        start_seconds = math.floor((end_seconds - window_seconds) / slice_seconds + 0.5) * slice_seconds
        start_ms, end_ms = to_timestamp_ms(start_seconds), to_timestamp_ms(end_seconds)
        expected = {}
        for group in "abc":
            group_records = [record for record in records if record["g"] == group]
            if (value := compute_expected_measure(measure, group_records, start_ms, end_ms)) is not None:
                expected[group] = value
        absolute_tolerance = window_seconds / 1000 if measure == "gap" else 1e-6
        tolerance = {"rel": 0.01001} if measure[0] == "p" else {"abs": absolute_tolerance}
        assert simulator.advance_to(end_seconds).latest_values == pytest.approx(expected, **tolerance)


@pytest.mark.parametrize("measure", ["sum", "mean", "min", "max", "stddev", "p99", "distinct"])
def test_non_numeric_values_are_excluded_from_statistics(measure):
    valid_records = [make_record(1, v=2), make_record(2, v=4)]
    invalid_values = (b"NaN", b"1e999", b"9" * 400, b'"7"', b"true", b"[1]")
    invalid_records = [b'{"at": %d, "v": %s}' % (to_timestamp_ms(3), value) for value in invalid_values]
    valid_results, mixed_results = (
        MonitorSimulator(build_monitor_settings(measure)).send(sent_records, 5).advance_to(10).latest_values
        for sent_records in (valid_records, valid_records + invalid_records)
    )
    assert mixed_results == valid_results != {}


@pytest.mark.parametrize("event_time", [2**63 - 1, -(2**63), 1e300, "soon", None])
def test_an_invalid_event_time_is_excluded_from_delay_and_counts_at_arrival_time(event_time):
    records = [make_record(3), {"at": event_time}]
    delay_simulator = MonitorSimulator(build_monitor_settings("max", field="$delay")).send(records, 5)
    assert delay_simulator.advance_to(10).latest_values == {"": 2}
    count_simulator = MonitorSimulator(build_monitor_settings("count")).send(records, 5)
    assert count_simulator.advance_to(10).latest_values == {"": 2}


def test_a_sum_that_overflows_is_an_error_until_it_leaves_the_window():
    simulator = MonitorSimulator(build_monitor_settings("sum", max=100))
    simulator.send([make_record(1, v=1e308)] * 2 + [make_record(9, v=1)]).advance_to(12)
    assert [(incident.condition, incident.worst) for incident in simulator.incidents] == [("error", None)]
    assert simulator.latest_values == {"": 1}


def test_a_constant_value_has_a_stddev_of_exactly_zero():
    simulator = MonitorSimulator(build_monitor_settings("stddev"))
    simulator.send([make_record(n / 10, v=1e9 + 0.1) for n in range(100)])
    assert simulator.advance_to(10).latest_values == {"": 0}


@pytest.mark.parametrize(("distinct_count", "relative_tolerance"), [(4095, 0), (40_000, 0.05)])
def test_distinct_is_exact_when_small_and_approximate_when_large(distinct_count, relative_tolerance):
    simulator = MonitorSimulator(build_monitor_settings("distinct"))
    simulator.send([make_record(n % 10, v=n) for n in range(distinct_count)])
    assert simulator.advance_to(10).latest_values[""] == pytest.approx(distinct_count, rel=relative_tolerance)


@pytest.mark.parametrize("declared_fields", [{"k": {"type": "string"}}, {}])
def test_groups_are_named_as_in_the_data(declared_fields):
    names = ["é", 'say "hi"', "a\\b", ""]
    simulator = MonitorSimulator(build_monitor_settings("count", by="k"), declared_fields)
    simulator.send([make_record(1), *(make_record(1, k=name) for name in names)])
    assert simulator.advance_to(10).latest_values == dict.fromkeys([*names, "(none)"], 1)


def test_groups_past_the_limit_raise_one_error_and_the_rest_are_still_measured():
    simulator = MonitorSimulator(build_monitor_settings("count", by="g", max=5))
    simulator.send([make_record(1, g=str(n)) for n in range(MAX_GROUPS + 50)]).advance_to(10)
    assert [(incident.group, incident.condition) for incident in simulator.incidents] == [("(other)", "error")]
    assert sum(value == 1 for value in simulator.latest_values.values()) == MAX_GROUPS
    assert simulator.advance_to(100).alert_statuses == ["firing", "resolved"]


def test_a_group_named_other_is_not_treated_as_overflow():
    simulator = MonitorSimulator(build_monitor_settings("count", by="g"))
    simulator.send([make_record(1, g="(other)")])
    assert not simulator.advance_to(10).incidents


@pytest.mark.parametrize("measure", MEASURES)
def test_state_does_not_grow_with_records(measure):
    simulator = MonitorSimulator(build_monitor_settings(measure, by="g"))
    checkpoint_sizes = []
    for start in range(0, 60, 10):
        records = [make_record(start + n % 10, g="abc"[n % 3], v=n % 7) for n in range(210 + 21 * start)]
        simulator.send(records).advance_to(start + 10)
        checkpoint_sizes.append(sum(map(len, simulator.evaluator.dump_checkpoint().values())))
    assert checkpoint_sizes[-1] <= checkpoint_sizes[1]
