import msgspec
import numpy as np
import pytest

from streamdq.core.errors import StreamdqError
from streamdq.core.monitors.baseline import Baseline
from streamdq.core.units import DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS

MONDAY_MS = 1767571200000
STEP_MS = 10 * MINUTE_MS
DAILY_PATTERNS = {
    "wave": lambda hour: 1000 - 600 * np.cos(hour / 24 * 2 * np.pi),
    "office hours": lambda hour: np.where((hour >= 9) & (hour < 17), 1600, 400),
    "two peaks": lambda hour: 300 + 1000 * np.exp(-((hour - 12) ** 2) / 2) + 1300 * np.exp(-((hour - 19) ** 2) / 4),
}
parametrize_patterns = pytest.mark.parametrize("pattern", DAILY_PATTERNS)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def generate_seasonal_series(pattern, day_count, weekend_factor=1.0, interval_ms=STEP_MS, first_hour=0):
    hours = first_hour + np.arange(day_count * DAY_MS // interval_ms) * interval_ms / HOUR_MS
    return DAILY_PATTERNS[pattern](hours % 24) * np.where(hours % 168 >= 120, weekend_factor, 1)


def add_noise(rng, values, relative_stddev=0.03):
    return values * rng.normal(1, relative_stddev, np.shape(values))


def to_step_index(day, hour=0):
    return (day * DAY_MS + hour * HOUR_MS) // STEP_MS


def compute_bounds(values, window_ms=STEP_MS, interval_ms=STEP_MS, baseline=None, start_ms=MONDAY_MS):
    """Return the lower and upper bounds for `values`, which is one series or has one column per group."""
    baseline = baseline or Baseline(window_ms, interval_ms)
    bounds = [
        baseline.observe_values(start_ms + step * interval_ms, np.atleast_1d(row)) for step, row in enumerate(values, 1)
    ]
    return np.moveaxis(bounds, 1, 0).reshape(2, *values.shape)


def find_breaches(values, **options):
    low, high = compute_bounds(values, **options)
    return (values < low) | (values > high)


def count_incidents(breach_mask, recovery_steps=3):
    return int((np.diff(np.flatnonzero(breach_mask), prepend=-recovery_steps - 2) > recovery_steps + 1).sum())


@pytest.mark.parametrize(
    ("window_ms", "interval_ms"), [(HOUR_MS, HOUR_MS), (STEP_MS, STEP_MS), (100 * MINUTE_MS, STEP_MS)]
)
def test_a_clean_seasonal_series_raises_under_one_incident_a_week_from_the_start(rng, window_ms, interval_ms):
    slice_count, series = window_ms // interval_ms, []
    for pattern in DAILY_PATTERNS:
        for weekend_factor in (1, 0.5):
            for first_hour in (0, 61, 110, 130):
                mean = generate_seasonal_series(pattern, 28, weekend_factor, interval_ms, first_hour)
                growing = mean * np.linspace(1, 1.3, len(mean))
                series += [add_noise(rng, mean, 0.01), add_noise(rng, mean, 0.1), add_noise(rng, growing)]
                series += [rng.poisson(mean / 2), rng.poisson(mean / 500)]
    sums = np.transpose([np.convolve(series_values, np.ones(slice_count), "valid") for series_values in series])
    breach_mask = find_breaches(sums, window_ms=window_ms, interval_ms=interval_ms)
    weekly_incident_counts = np.array([count_incidents(series_mask) for series_mask in breach_mask.T]) / 4
    assert weekly_incident_counts.mean() < 0.5
    assert (weekly_incident_counts < 1).mean() >= 0.95


@pytest.mark.parametrize("rate", [0.02, 0.2, 2])
def test_zero_is_not_an_anomaly_for_a_small_count(rng, rate):
    values = rng.poisson(rate, (to_step_index(3), 50))
    assert not find_breaches(values)[values == 0].any()


def test_heavy_tails_are_learned(rng):
    breach_mask = find_breaches(np.exp(rng.normal(size=(to_step_index(28), 20))))
    assert np.mean([count_incidents(series_mask) for series_mask in breach_mask[to_step_index(14) :].T]) / 2 < 1


@parametrize_patterns
def test_a_value_that_is_normal_at_noon_is_an_anomaly_at_night(rng, pattern):
    values = add_noise(rng, generate_seasonal_series(pattern, 10, weekend_factor=0.6))
    values[to_step_index(9, 3)] = values[to_step_index(9, 12)]
    breach_mask = find_breaches(values)
    assert breach_mask[to_step_index(9, 3)]
    assert not breach_mask[to_step_index(9, 12)]


@pytest.mark.parametrize("pattern", ["wave", "office hours"])
def test_weekly_seasonality_is_learned_from_two_weekends(rng, pattern):
    values = add_noise(rng, generate_seasonal_series(pattern, 21, weekend_factor=0.3))
    tuesday = slice(to_step_index(15, 12), to_step_index(15, 13))
    sunday = slice(to_step_index(20, 12), to_step_index(20, 13))
    values[tuesday], values[sunday] = values[sunday].copy(), values[tuesday].copy()
    breach_mask = find_breaches(values)
    assert breach_mask[tuesday].all()
    assert breach_mask[sunday].all()


@parametrize_patterns
@pytest.mark.parametrize("day", [0, 1, 3, 12])
def test_a_drop_to_zero_is_detected_at_any_baseline_age(request, rng, pattern, day):
    if (pattern, day) == ("two peaks", 1):
        request.applymarker(
            pytest.mark.xfail(reason="steep peaks inflate the variance until seasonality is learned", strict=True)
        )
    values = add_noise(rng, generate_seasonal_series(pattern, day + 1))
    values[to_step_index(day, 23) :] = 0
    assert find_breaches(values)[to_step_index(day, 23) :].all()


@parametrize_patterns
def test_an_outage_is_excluded_from_the_baseline(rng, pattern):
    values = add_noise(rng, generate_seasonal_series(pattern, 24))
    outage = np.zeros(len(values), bool)
    outage[to_step_index(15, 6) : to_step_index(15, 18)] = outage[to_step_index(16, 10) : to_step_index(16, 12)] = True
    values[outage] = 0
    assert (find_breaches(values) == outage)[to_step_index(15) :].all()


@pytest.mark.parametrize("spike", [10_000, 1e300])
def test_one_spike_does_not_hide_the_next(rng, spike):
    values = add_noise(rng, generate_seasonal_series("wave", 12))
    values[to_step_index(9, 15)], values[to_step_index(10, 3)] = spike, 1600
    breach_indices = np.flatnonzero(find_breaches(values)[to_step_index(9) :])
    assert breach_indices.tolist() == [to_step_index(0, 15), to_step_index(1, 3)]


@pytest.mark.parametrize("shift", [3000, -3000])
def test_a_lasting_shift_is_one_incident_of_about_a_day(rng, shift):
    values = add_noise(rng, generate_seasonal_series("wave", 28)) + 5000
    values[to_step_index(15) :] += shift
    values[to_step_index(27, 3)] += 1200
    breach_mask = find_breaches(values)
    assert breach_mask[to_step_index(15) : to_step_index(16)].all()
    assert np.flatnonzero(breach_mask[to_step_index(16, 2) :]).tolist() == [to_step_index(11, 1)]


def test_a_one_second_monitor_detects_anomalies_within_minutes(rng):
    counts = rng.poisson(100, 1200)
    counts[600:660] //= 2
    values = np.convolve(counts, np.ones(10), "valid")
    low, high = compute_bounds(values, window_ms=10 * SECOND_MS, interval_ms=SECOND_MS)
    assert np.isnan(low[:240]).all()
    assert np.isfinite(low[240:]).all()
    breach_mask = (values < low) | (values > high)
    assert breach_mask[598:650].all()
    assert not breach_mask[:591].any()
    assert not breach_mask[660:].any()


def test_a_new_baseline_adapts_to_a_level_shift_sooner(rng):
    values = add_noise(rng, np.repeat([100.0, 200.0], [600, 1200]))
    breach_mask = find_breaches(values, window_ms=SECOND_MS, interval_ms=SECOND_MS)
    assert breach_mask[600:1100].all()
    assert not breach_mask[1250:].any()


@pytest.mark.parametrize("constant", [0.0, 0.1, -7.3, 1e12 + 1])
def test_a_constant_series_has_no_breach_until_it_changes(constant):
    values = np.full(to_step_index(9), constant)
    values[-1] = 1.01 * constant or 1
    assert np.flatnonzero(find_breaches(values)).tolist() == [len(values) - 1]


def test_seasonality_persists_across_a_gap(rng):
    baseline = Baseline(STEP_MS, STEP_MS)
    values = add_noise(rng, generate_seasonal_series("wave", 10))
    compute_bounds(values[: to_step_index(9)], baseline=baseline)
    values_after_gap = values[to_step_index(9, 12) :]
    values_after_gap[-1] = 1600
    breach_mask = find_breaches(values_after_gap, baseline=baseline, start_ms=MONDAY_MS + 30 * DAY_MS + 12 * HOUR_MS)
    assert np.flatnonzero(breach_mask).tolist() == [len(values_after_gap) - 1]


def test_groups_are_learned_independently(rng):
    values = add_noise(rng, np.outer(generate_seasonal_series("wave", 4), np.arange(1, 41)))
    values[: to_step_index(1), 1:] = values[::7, 39] = np.nan
    baseline = Baseline(STEP_MS, STEP_MS)
    compute_bounds(values[: to_step_index(1), :1], baseline=baseline)
    joint_bounds = compute_bounds(values[to_step_index(1) :], baseline=baseline, start_ms=MONDAY_MS + DAY_MS)
    for group in (0, 39):
        np.testing.assert_allclose(joint_bounds[..., group], compute_bounds(values[:, group])[:, to_step_index(1) :])


def test_an_evicted_group_restarts_learning(rng):
    baseline = Baseline(STEP_MS, STEP_MS)
    values = add_noise(rng, np.full((to_step_index(3), 2), 100.0))
    compute_bounds(values, baseline=baseline)
    baseline.evict_groups(np.array([1, 500]))
    bounds_after_eviction = compute_bounds(values, baseline=baseline, start_ms=MONDAY_MS + 3 * DAY_MS)
    assert np.isfinite(bounds_after_eviction[..., 0]).all()
    np.testing.assert_allclose(bounds_after_eviction[..., 1], compute_bounds(values[:, 1]))


def test_a_restored_baseline_gives_identical_bounds(rng):
    values = add_noise(rng, np.outer(generate_seasonal_series("two peaks", 10), np.arange(1, 21)))
    split_index = to_step_index(8, 12) + 2
    values[split_index - 3 : split_index + 3, 0] = 0
    original, restored = Baseline(STEP_MS, STEP_MS), Baseline(STEP_MS, STEP_MS)
    compute_bounds(values[:split_index], baseline=original)
    restored.load_bytes(original.to_bytes())
    restart_ms = MONDAY_MS + split_index * STEP_MS
    original_bounds = compute_bounds(values[split_index:], baseline=original, start_ms=restart_ms)
    restored_bounds = compute_bounds(values[split_index:], baseline=restored, start_ms=restart_ms)
    np.testing.assert_array_equal(original_bounds, restored_bounds)
    assert original.to_bytes() == restored.to_bytes()


def test_a_group_takes_about_two_kilobytes():
    baseline = Baseline(STEP_MS, STEP_MS)
    baseline.observe_values(MONDAY_MS, np.ones(1000))
    assert len(baseline.to_bytes()) < 2100 * 1000


def test_unreadable_stored_state_is_rejected():
    baseline = Baseline(STEP_MS, STEP_MS)
    baseline.observe_values(MONDAY_MS, np.ones(3))
    stored = baseline.to_bytes()
    with pytest.raises(StreamdqError, match="format"):
        baseline.load_bytes(b"\x02" + stored[1:])
    with pytest.raises(StreamdqError, match="corrupt"):
        baseline.load_bytes(stored[:-5])
    hour, _, arrays = msgspec.msgpack.decode(stored[1:])
    with pytest.raises(StreamdqError, match="corrupt"):
        baseline.load_bytes(stored[:1] + msgspec.msgpack.encode((hour, -1, arrays)))  # `reshape` accepts -1
    assert baseline.to_bytes() == stored
