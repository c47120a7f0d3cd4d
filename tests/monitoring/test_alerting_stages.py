"""Each stage of the alerting pipeline, with given state. Times are seconds after a fixed start."""

from functools import reduce

import pytest

from streamdq.core.monitors.alerts import Suppression, check_duplicate
from streamdq.core.units import to_datetime
from streamdq.infra.topics.control import Action, Controls
from streamdq.infra.topics.status import Status
from streamdq.monitoring.inhibition import check_inhibition
from streamdq.monitoring.silencing import check_silence
from tests.core.monitors.timeline import MonitorSimulator, make_record, to_timestamp_ms

COUNT_MONITOR = {"measure": "count", "window": "10s", "min": 1}
MAXIMUM_MONITOR = {"measure": "max", "field": "v", "window": "1s", "max": 10}


def create_controls(*actions):
    fields = {"gate": "gate", "by": "ada", "created_at": to_datetime(to_timestamp_ms(0)), "reason": "test"}
    return reduce(Controls.apply_action, (Action(**fields | action) for action in actions), Controls())


class FakeClusterState:
    """A cluster in which every gate in `upstream_gates` has the same incidents and controls."""

    def __init__(self, upstream_gates=("upstream",), incidents=(), actions=()):
        self._upstream_gates, self._incidents, self._actions = upstream_gates, incidents, actions

    def find_upstream_gates(self, gate_status):
        return set(self._upstream_gates)

    def get_incidents(self, gate):
        return list(self._incidents)

    def get_controls(self, gate):
        return create_controls(*self._actions)


def get_inhibition(cluster_state, simulator, end_seconds, configured_upstream=()):
    end_ms = to_timestamp_ms(end_seconds)
    open_incidents = simulator.evaluator.tracker.list_open_incidents()
    gate_status = Status(
        gate="gate",
        reported_at=to_datetime(end_ms),
        rules=[],
        monitors=[],
        scores={},
        upstream=list(configured_upstream),
    )
    return check_inhibition(cluster_state, gate_status, simulator.monitor, open_incidents, end_ms)


def test_an_alert_is_a_duplicate_from_firing_until_resolution():
    records = [make_record(second, v=99 if second == 5 else 1) for second in range(30)]
    simulator = MonitorSimulator(MAXIMUM_MONITOR).send(records)
    # The incident is open from 6 s to 7 s, and the recovery delay is 10 s.
    actual = [check_duplicate(simulator.advance_to(seconds).evaluator.tracker) for seconds in (5, 6, 16, 17)]
    assert actual == [None, Suppression.DUPLICATE, Suppression.DUPLICATE, None]


@pytest.mark.parametrize(
    ("kind", "subject", "now_seconds", "expected"),
    [
        ("silence", "volume", 59, Suppression.SILENCED),
        ("silence", None, 59, Suppression.SILENCED),
        ("silence", "volume", 60, None),
        ("silence", "latency", 59, None),
        ("override", "volume", 59, None),
    ],
)
def test_a_silence_applies_to_its_subject_until_it_expires(kind, subject, now_seconds, expected):
    controls = create_controls({"kind": kind, "subject": subject, "until": to_datetime(to_timestamp_ms(60))})
    assert check_silence(controls, "volume", to_timestamp_ms(now_seconds)) is expected


def test_a_new_incident_awaits_upstream_for_one_interval_plus_the_propagation_delay():
    simulator = MonitorSimulator(COUNT_MONITOR).advance_to(10)
    assert get_inhibition(FakeClusterState(), simulator, 12.9) is Suppression.AWAITING_UPSTREAM
    assert get_inhibition(FakeClusterState(), simulator, 13) is None


def test_a_new_incident_awaits_only_a_running_or_configured_upstream_gate():
    simulator = MonitorSimulator(COUNT_MONITOR).advance_to(10)
    cluster_state = FakeClusterState(upstream_gates=())
    assert get_inhibition(cluster_state, simulator, 10) is None
    assert get_inhibition(cluster_state, simulator, 10, ["upstream"]) is Suppression.AWAITING_UPSTREAM


def test_an_upstream_volume_incident_inhibits_only_a_volume_monitor():
    count_simulator = MonitorSimulator(COUNT_MONITOR).advance_to(20)
    maximum_simulator = MonitorSimulator(MAXIMUM_MONITOR).send([make_record(0, v=99)]).advance_to(20)
    cluster_state = FakeClusterState(incidents=count_simulator.incidents)
    assert get_inhibition(cluster_state, count_simulator, 20) is Suppression.INHIBITED
    assert get_inhibition(cluster_state, maximum_simulator, 20) is None


def test_an_upstream_pause_inhibits_until_it_has_left_the_window_and_the_recovery_delay():
    simulator = MonitorSimulator(COUNT_MONITOR).advance_to(20)
    assert get_inhibition(FakeClusterState(actions=[{"kind": "pause"}]), simulator, 100) is Suppression.INHIBITED
    resume_action = {"kind": "resume", "created_at": to_datetime(to_timestamp_ms(20))}
    resumed_state = FakeClusterState(actions=[{"kind": "pause"}, resume_action])
    assert get_inhibition(resumed_state, simulator, 42) is Suppression.INHIBITED
    assert get_inhibition(resumed_state, simulator, 43) is None


@pytest.mark.parametrize(("on_break", "expected"), [("alert", Suppression.INHIBITED), ("pause", None)])
def test_a_monitor_that_pauses_its_gate_is_never_inhibited(on_break, expected):
    simulator = MonitorSimulator(MAXIMUM_MONITOR | {"on_break": on_break}).send([make_record(0, v=99)]).advance_to(20)
    assert get_inhibition(FakeClusterState(incidents=simulator.incidents), simulator, 20) is expected
