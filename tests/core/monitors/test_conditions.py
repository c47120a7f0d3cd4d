import pytest

from tests.core.monitors.timeline import MonitorSimulator, make_record

COUNT_MONITOR = {"measure": "count", "window": "10s", "every": "1s"}
MEAN_MONITOR = {"measure": "mean", "field": "v", "window": "1h", "every": "1h"}


def make_records_per_second(start, stop, **fields):
    return [make_record(second, **fields) for second in range(start, stop)]


def test_bounds_are_inclusive():
    simulator = MonitorSimulator(COUNT_MONITOR | {"min": 10, "max": 10})
    simulator.send(make_records_per_second(0, 30))
    assert not simulator.advance_to(30).incidents


def test_a_rate_equal_to_its_threshold_is_not_a_breach():
    records = [make_record(n / 1000, v=-1 if n < 7 else 1) for n in range(1000)]
    simulator = MonitorSimulator({"measure": "fail_rate", "window": "1s", "max": "0.7%"}).send(records).advance_to(1)
    assert simulator.latest_values == {"": 0.007} and not simulator.incidents


def test_a_partly_observed_window_never_fires():
    simulator = MonitorSimulator(COUNT_MONITOR | {"min": 5})
    assert not simulator.advance_to(9.9).incidents
    assert simulator.advance_to(10).incident_intervals == [(None, 10, None)]


def test_an_empty_window_gives_no_verdict_on_values():
    assert not MonitorSimulator(MEAN_MONITOR | {"min": 5}).advance_to(36_000).incidents


def test_too_few_records_give_no_verdict():
    simulator = MonitorSimulator(MEAN_MONITOR | {"min": 5, "min_records": 3})
    simulator.send(make_records_per_second(0, 2, v=1) + make_records_per_second(3600, 3603, v=1))
    assert simulator.advance_to(7200).incident_intervals == [(None, 7200, None)]


@pytest.mark.parametrize("settings", [{"min": 1}, {"measure": "age", "max": "9s"}])
def test_a_listed_group_without_records_breaches(settings):
    simulator = MonitorSimulator(COUNT_MONITOR | {"by": "g", "groups": ["a", "b"]} | settings)
    simulator.send(make_records_per_second(0, 30, g="a"))
    assert simulator.advance_to(30).incident_intervals == [("b", 10, None)]


def test_a_new_group_skips_the_minimum_until_it_has_a_full_window():
    simulator = MonitorSimulator(COUNT_MONITOR | {"by": "g", "min": 8})
    simulator.send([*make_records_per_second(20, 40, g="high_volume"), make_record(20, g="low_volume")])
    assert simulator.advance_to(40).incident_intervals == [("low_volume", 30, None)]


def test_an_idle_group_is_evaluated_until_it_is_evicted():
    simulator = MonitorSimulator(COUNT_MONITOR | {"by": "g", "min": 1, "forget_after": "1m"})
    simulator.send(make_records_per_second(0, 20, g="a"))
    assert simulator.advance_to(200).incident_intervals == [("a", 30, 80)]
    assert simulator.latest_values == {}


def test_the_null_group_has_no_minimum_count():
    assert not MonitorSimulator(COUNT_MONITOR | {"by": "g", "min": 5}).send([make_record(1)]).advance_to(60).incidents


@pytest.mark.parametrize(("against", "hours"), [("previous", 1), ("day", 24), ("week", 168)])
def test_change_compares_with_the_earlier_period_across_a_restart(against, hours):
    simulator = MonitorSimulator(MEAN_MONITOR | {"change": {"against": against, "max": "20%"}})
    earlier_records = [make_record(3600 * hour, v=100 + hour) for hour in range(hours)]
    simulator.send([*earlier_records, make_record(3600 * hours, v=50)])
    assert not simulator.advance_to(3600 * hours).incidents
    (incident,) = simulator.restart_from_checkpoint().advance_to(3600 * (hours + 1)).incidents
    assert (incident.condition, incident.worst, incident.threshold) == ("change", 50, 80)


@pytest.mark.parametrize(
    ("bound", "next_value", "expected_incident_count"), [("max_rise", 1, 0), ("max_rise", 20, 1), ("max_drop", 20, 0)]
)
def test_change_can_be_bounded_in_one_direction(bound, next_value, expected_incident_count):
    simulator = MonitorSimulator(MEAN_MONITOR | {"change": {bound: "50%"}})
    simulator.send([make_record(0, v=10), make_record(3600, v=next_value)])
    assert len(simulator.advance_to(7200).incidents) == expected_incident_count


def test_a_sampled_rate_has_a_confidence_interval():
    settings = {"measure": "fail_rate", "rule": "v.min", "window": "10s", "max": "5%"}
    simulator = MonitorSimulator(settings, {"v": {"type": "number", "min": 0, "sample": "10%"}})
    simulator.send([make_record(1, v=-n if n % 5 == 0 else n) for n in range(5000)])
    (incident,) = simulator.advance_to(10).incidents
    low, high = incident.interval
    assert 400 < incident.records < 600
    assert low < 0.2 < high < low + 0.08
    assert " to " in incident.format_summary()


@pytest.mark.parametrize(("failing_count", "expected_groups"), [(1, []), (50, ["(none)"])])
def test_the_null_groups_fail_rate_is_relative_to_all_records(failing_count, expected_groups):
    simulator = MonitorSimulator({"measure": "fail_rate", "by": "g", "window": "10s", "max": "5%"})
    simulator.send([make_record(1, g="a", v=1)] * 100 + [make_record(1, v=-1)] * failing_count)
    assert [incident.group for incident in simulator.advance_to(10).incidents] == expected_groups
