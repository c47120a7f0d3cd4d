from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamdq.core.units import to_datetime
from streamdq.infra.topics.activity import (
    Activity,
    ActivityCounts,
    Measurement,
    build_duration_histogram,
    estimate_quantile,
)
from streamdq.worker.web.history import build_history


def build_stub_history(*activities, reported_at_ms=60_000, point_count=60):
    activity = SimpleNamespace(iter_since=lambda *_: activities)
    cluster_state = SimpleNamespace(get_statuses=dict)
    status = SimpleNamespace(gate="g", reported_at=to_datetime(reported_at_ms))
    deployment = SimpleNamespace(activity=activity, cluster_state=cluster_state)
    return build_history(deployment, status, 60_000, 60_000, point_count)


@given(st.lists(st.floats(0.01, 1e7), min_size=1), st.integers(0, 10), st.sampled_from([0.5, 0.95]))
def test_a_quantile_of_merged_durations_is_within_five_percent(durations_seconds, split_index, probability):
    total = ActivityCounts(event_latency=build_duration_histogram(durations_seconds[:split_index]))
    total.merge_counts(ActivityCounts(event_latency=build_duration_histogram(durations_seconds[split_index:])))

    expected = np.quantile(durations_seconds, probability, method="inverted_cdf")
    assert estimate_quantile(total.event_latency, probability) == pytest.approx(expected, rel=0.05)


def test_counts_are_summed_per_step_and_gaps_are_zero_until_the_last_report():
    first = Activity(step_ms=5000, counts={10_000: ActivityCounts(clean_count=10)})
    second = Activity(
        step_ms=5000,
        counts={10_000: ActivityCounts(clean_count=5, quarantined_count=5), 20_000: ActivityCounts(clean_count=5)},
    )

    points = build_stub_history(first, second, reported_at_ms=33_000).points

    assert [(point.clean, point.quarantined) for point in points] == [(3, 1), (0, 0), (1, 0), (0, 0)]


def test_downsampling_keeps_a_breach():
    measurements = [
        Measurement(to_datetime(second * 1000), second, broken_groups=second == 13) for second in range(10, 30)
    ]

    history = build_stub_history(Activity(step_ms=1000, measurements={"m": measurements}), point_count=6)

    assert [measurement.value for measurement in history.monitors["m"]] == [13, 29]
