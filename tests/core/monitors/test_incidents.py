import random

import pytest

from streamdq.core.monitors.quality import Quality, count_failures_by_dimension
from streamdq.monitoring.inhibition import has_inhibiting_incident
from tests.core.helpers import build_batch, evaluate_batch
from tests.core.monitors.timeline import MonitorSimulator, make_record, to_relative_seconds, to_timestamp_ms

MAX_VALUE_MONITOR = {"measure": "max", "field": "v", "window": "1s", "max": 10}
COUNT_MONITOR = {"measure": "count", "window": "10s", "min": 1}


def make_records(breach_seconds, duration_seconds=200, **fields):
    return [
        make_record(second, v=100 + second if second in breach_seconds else 1, **fields)
        for second in range(duration_seconds)
    ]


def test_an_incident_keeps_its_worst_value_and_alerts_once_across_restarts():
    simulator = MonitorSimulator(MAX_VALUE_MONITOR | {"owner": "ads"}).send(make_records(range(10, 50)))
    for second in range(5, 200, 15):
        simulator.advance_to(second).restart_from_checkpoint()
    assert simulator.incident_intervals == [(None, 11, 51)]
    (incident,) = simulator.incidents
    assert (incident.worst, incident.threshold, incident.owner) == (149, 10, "ads")
    assert simulator.alert_statuses == ["firing", "resolved"]
    assert simulator.alerts[0].id == simulator.alerts[1].id
    assert (to_relative_seconds(simulator.alerts[1].ended_at), simulator.alerts[1].incidents[0].worst) == (51, 149)


def test_a_breach_must_last_for_the_configured_duration():
    simulator = MonitorSimulator(MAX_VALUE_MONITOR | {"for": "5s"}).send(make_records([*range(10, 14), *range(30, 40)]))
    assert simulator.advance_to(200).incident_intervals == [(None, 36, 41)]


def test_gaps_between_sparse_records_do_not_reset_the_pending_duration():
    simulator = MonitorSimulator(MAX_VALUE_MONITOR | {"for": "50s"})
    simulator.send([make_record(second, v=99) for second in (0, 30, 60)])
    assert simulator.advance_to(70).incident_intervals == [(None, 61, None)]


def test_a_new_breach_within_recover_after_is_the_same_incident():
    simulator = MonitorSimulator(MAX_VALUE_MONITOR | {"recover_after": "30s"}).send(make_records([10, 35, 100]))
    assert simulator.advance_to(200).incident_intervals == [(None, 11, 37), (None, 101, 102)]


@pytest.mark.parametrize(("period_seconds", "alert_count"), [(2, 1), (8, 1), (25, 2)])
def test_a_flapping_value_does_not_alert_repeatedly(period_seconds, alert_count):
    simulator = MonitorSimulator(MAX_VALUE_MONITOR).send(make_records(range(0, 400, period_seconds), 600))
    assert simulator.advance_to(600).alert_statuses == ["firing", "resolved"] * alert_count


def test_the_recovery_waits_for_every_group():
    simulator = MonitorSimulator(MAX_VALUE_MONITOR | {"by": "g"})
    simulator.send(make_records(range(10, 30), g="a") + make_records(range(20, 90), g="b"))
    assert simulator.advance_to(80).alert_statuses == ["firing"]
    assert simulator.advance_to(200).alert_statuses == ["firing", "resolved"]
    assert simulator.incident_intervals == [("a", 11, 31), ("b", 21, 91)]


def test_no_data_does_not_resolve_an_incident_until_its_group_is_evicted():
    ungrouped_simulator = MonitorSimulator(MAX_VALUE_MONITOR).send([make_record(0, v=99)])
    assert ungrouped_simulator.advance_to(9000).incident_intervals == [(None, 1, None)]
    grouped_simulator = MonitorSimulator(MAX_VALUE_MONITOR | {"by": "g"}).send([make_record(0, v=99, g="a")])
    assert grouped_simulator.advance_to(9000).incident_intervals == [("a", 1, 3602)]


@pytest.mark.parametrize("overrides", [{}, {"by": "g", "forget_after": "5m"}, {"by": "g", "for": "25s"}])
@pytest.mark.parametrize(
    "settings",
    [
        COUNT_MONITOR,
        COUNT_MONITOR | {"window": "1000s", "min": 25},
        {"measure": "count", "window": "20s", "change": {"max": "50%"}},
        {"measure": "age", "window": "10s", "max": "45s"},
        {"measure": "gap", "window": "30s", "max": "20s"},
        MAX_VALUE_MONITOR | {"window": "20s"},
    ],
)
def test_backlog_and_real_time_evaluation_give_the_same_incidents(settings, overrides):
    rng = random.Random(1)
    seconds = [second for second in range(2400) if second // 400 % 2 == 0]
    records = [make_record(second, g=rng.choice("ab"), v=rng.randrange(14)) for second in rng.sample(seconds, 60)]
    monitor_settings = settings | overrides | {"every": "5s"}
    backlog_simulator = MonitorSimulator(monitor_settings).send(records)
    real_time_simulator = MonitorSimulator(monitor_settings).send(records)
    for second in range(0, 2401, 5):
        real_time_simulator.advance_to(second)
    assert backlog_simulator.advance_to(2400).incidents == real_time_simulator.incidents != []
    assert backlog_simulator.alerts == real_time_simulator.alerts


def test_an_upstream_no_data_incident_inhibits_only_volume_monitors_for_a_limited_time():
    simulator = MonitorSimulator(COUNT_MONITOR).send([make_record(second) for second in range(30, 100)])
    open_incidents = simulator.advance_to(20).incidents
    closed_incidents = simulator.advance_to(100).incidents
    age_monitor = MonitorSimulator({"measure": "age", "window": "10s", "max": 5}).monitor
    max_monitor = MonitorSimulator(MAX_VALUE_MONITOR).monitor
    assert has_inhibiting_incident(open_incidents, age_monitor, to_timestamp_ms(20))
    assert not has_inhibiting_incident(open_incidents, max_monitor, to_timestamp_ms(20))
    assert has_inhibiting_incident(closed_incidents, age_monitor, to_timestamp_ms(40))
    assert not has_inhibiting_incident(closed_incidents, age_monitor, to_timestamp_ms(100))


def test_quality_is_the_ratio_of_recent_records_without_failures():
    engine = MonitorSimulator(COUNT_MONITOR, {"g": {"type": "string", "required": True}}).engine
    verdicts = evaluate_batch(engine, build_batch([{"g": "a"}, {}, {"v": -1}, b"{"]))
    quality = Quality()
    quality.add_counts(to_timestamp_ms(0), count_failures_by_dimension(verdicts, engine.rules))
    scores = quality.compute_scores(to_timestamp_ms(60))
    assert [scores[name] for name in ("overall", "completeness", "conformity", "uniqueness")] == [0.25, 0.5, 0.75, 1]
    assert quality.compute_scores(to_timestamp_ms(400)) == {}
