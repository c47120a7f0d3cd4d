"""The model that `anomaly: true` learns.

A value must stay near three references: the recent level, the seasonal range of this hour, and the extremes so far.
The tolerance is slightly above the largest past deviation, so no distribution is assumed, and the bounds of a reference
that does not fit a series widen until they have no effect. As in `seasonality`, a range is the pair (-low, high) and
the last axis is the group.
"""

import math

import msgspec
import numpy as np
from numpy.typing import NDArray

from streamdq.core.batch import IntArray, Mask
from streamdq.core.errors import StreamdqError
from streamdq.core.monitors.aggregates import FloatArray
from streamdq.core.monitors.seasonality import Seasonality
from streamdq.core.units import DAY_MS, HOUR_MS

_VERSION = 1
_BOUND_SIGNS = np.array([[-1.0], [1.0]])
_RECENT, _SEASONAL = range(2)  # indices of the references
_LEARNING_WINDOWS = 24
_LEVEL_WINDOWS = 5
_SEASONALITY_WARMUP_MS = 2 * DAY_MS  # one day to observe the daily pattern, and one for its variation
_DEVIATION_MARGIN = 1.25  # times the peak deviation
_MIN_SPREAD_FACTOR, _MIN_NOISE_FACTOR = 6, 4  # minimum tolerance around the level, and the seasonal range
_WIDTH_MARGIN = 0.1  # of this hour's expected range, as busy hours are noisier
_EXTREMES_MARGIN = 0.05  # of the distance between the extremes
_HALF_LIFE_MS, _PAST_BREACH_HALF_LIFE_MS = 14 * DAY_MS, DAY_MS
_NONZERO_NOISE_FACTOR = 6  # times the noise
_PRECISION, _MAX_MAGNITUDE = 1e-6, 1e36  # `Seasonality` uses float32


class _BaselineState:
    """Per-group arrays, which `Baseline` resizes and serializes."""

    def __init__(self, group_count: int) -> None:
        self.first_observed_ms = np.full(group_count, np.nan)
        self.observed_duration_ms = np.zeros(group_count)  # time with a measurement
        self.level = np.full(group_count, np.nan)
        self.mean_deviation = np.zeros(group_count)  # mean distance from the level
        self.noise = np.zeros((2, group_count))  # about one standard deviation: recent, and over a day
        self.previous_values = np.full((2, group_count), np.nan)  # one and two windows ago
        self.extremes = np.full((2, group_count), np.nan)  # they decay towards those of a typical day
        # Maximum deviations, by reference and bound. Pending ones, of this window and the last, are not yet trusted.
        self.peak_deviation = np.zeros((2, 2, group_count))
        self.pending_deviation = np.zeros((2, 2, 2, group_count))
        self.past_breach_deviation = np.zeros((2, 2, group_count))  # decays faster than `peak_deviation`
        self.current_breach_deviation = np.zeros((2, 2, group_count))  # excluded from the bounds until the breach ends
        self.level_is_stale = np.zeros(group_count, bool)  # not updated, because of a breach or missing values
        self.breach_duration_ms = np.zeros(group_count)  # time in breach minus time healthy

    def list_arrays(self) -> list[NDArray[np.generic]]:
        """Every attribute, in the order of the stored format."""
        return [
            self.first_observed_ms,
            self.observed_duration_ms,
            self.level,
            self.mean_deviation,
            self.noise,
            self.previous_values,
            self.extremes,
            self.peak_deviation,
            self.pending_deviation,
            self.past_breach_deviation,
            self.current_breach_deviation,
            self.level_is_stale,
            self.breach_duration_ms,
        ]


class Baseline:
    """The expected range of one monitor's measurements, for all of its groups at once."""

    def __init__(self, window_ms: int, interval_ms: int) -> None:
        self._interval_ms = interval_ms
        self._span_ms = max(window_ms, interval_ms)  # measurements closer than this share records
        self._learning_period_ms = min(_LEARNING_WINDOWS * self._span_ms, max(7 * DAY_MS, 5 * self._span_ms))
        self._averaging_periods_ms = np.array([[self._learning_period_ms], [max(DAY_MS, self._learning_period_ms)]])
        self._level_rate = -math.expm1(-interval_ms / min(_LEVEL_WINDOWS * self._span_ms, max(HOUR_MS, self._span_ms)))
        self._hour = 0
        self._state, self._seasonality = _BaselineState(0), Seasonality(0)

    @np.errstate(all="ignore")
    def observe_values(self, end_ms: int, values: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Returns each group's expected range at `end_ms`, or NaN during its learning period, then learns `values`."""
        group_count, capacity = len(values), len(self._state.level)
        if group_count > capacity:
            capacity = group_count + group_count // 32  # spare capacity, because resizing copies every array
            self._resize_arrays(capacity)
        padded_values = np.full(capacity, np.nan)
        padded_values[:group_count] = values.clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE)
        if (hour := (end_ms - 1) // HOUR_MS) != self._hour:
            self._begin_hour(hour)
        bounds = self._evaluate_and_update(end_ms, padded_values)[:, :group_count]
        bounds[bounds >= _MAX_MAGNITUDE] = np.inf
        return -bounds[0], bounds[1]

    def evict_groups(self, group_ids: IntArray) -> None:
        group_ids = group_ids[group_ids < len(self._state.level)]
        for array, initial_array in zip(self._get_arrays(), _create_arrays(1), strict=True):
            array[..., group_ids] = initial_array

    def to_bytes(self) -> bytes:
        arrays = [array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes() for array in self._get_arrays()]
        return bytes([_VERSION]) + msgspec.msgpack.encode((self._hour, len(self._state.level), arrays))

    def load_bytes(self, data: bytes) -> None:
        if data[:1] != bytes([_VERSION]):
            raise StreamdqError(f"the stored baseline is not in format version {_VERSION}")
        try:
            hour, capacity, encoded_arrays = msgspec.msgpack.decode(data[1:], type=tuple[int, int, list[bytes]])
            stored_arrays = [
                np.frombuffer(encoded, template.dtype.newbyteorder("<")).reshape(*template.shape[:-1], capacity)
                for template, encoded in zip(_create_arrays(0), encoded_arrays, strict=True)
            ]
            # Allocate only now that `capacity` has been validated against the data. A negative one raises here.
            self._hour, self._state, self._seasonality = hour, _BaselineState(capacity), Seasonality(capacity)
        except (ValueError, msgspec.DecodeError) as error:
            raise StreamdqError("the stored baseline is corrupt") from error
        for array, stored_array in zip(self._get_arrays(), stored_arrays, strict=True):
            array[...] = stored_array

    def _evaluate_and_update(self, end_ms: int, values: FloatArray) -> FloatArray:
        state, seasonality, signed_values = self._state, self._seasonality, _BOUND_SIGNS * values
        has_value = ~np.isnan(values)
        np.copyto(state.level, values, where=np.isnan(state.level))
        np.copyto(state.first_observed_ms, end_ms, where=has_value & np.isnan(state.first_observed_ms))
        age_ms = end_ms - state.first_observed_ms
        is_seasonal = (age_ms >= _SEASONALITY_WARMUP_MS) & ~np.isnan(seasonality.expected_range[0])

        references = np.array([_BOUND_SIGNS * state.level + seasonality.excess_variation, seasonality.expected_range])
        min_tolerance = np.array([_MIN_SPREAD_FACTOR * state.mean_deviation, _MIN_NOISE_FACTOR * state.noise[1]])
        max_deviation = np.maximum(state.peak_deviation, state.past_breach_deviation)
        tolerance = np.maximum(_DEVIATION_MARGIN * max_deviation, min_tolerance[:, None])
        # The tolerance is wider while there are few observations.
        tolerance *= 1 + self._learning_period_ms / np.maximum(state.observed_duration_ms, self._learning_period_ms)
        # A burst shifts the level, so the return to the earlier level must be within the bounds.
        recent_allowance: FloatArray = tolerance[_RECENT]
        return_allowance = recent_allowance[::-1] / 3
        np.maximum(recent_allowance, return_allowance, out=recent_allowance)
        tolerance[_SEASONAL] += _WIDTH_MARGIN * (seasonality.expected_range[0] + seasonality.expected_range[1])
        tolerance += _PRECISION * np.abs(references)
        bounds = self._compute_bounds(references + tolerance, is_seasonal)

        deviations, breached = signed_values - references, (signed_values > bounds).any(0)
        healthy = has_value & ~breached
        duration_change_ms = self._interval_ms * (2.0 * breached - has_value)
        state.breach_duration_ms = np.maximum(state.breach_duration_ms + duration_change_ms, 0)
        if (breached | state.level_is_stale).any():
            healthy &= ~self._update_breach_state(values, breached, deviations, tolerance, is_seasonal, age_ms)
        state.observed_duration_ms += self._interval_ms * has_value
        self._update_state(values, healthy, deviations, tolerance)
        if end_ms % self._span_ms < self._interval_ms:
            self._end_window(values, healthy)
        np.fmax(state.extremes, signed_values, out=state.extremes)
        seasonality.add_values(signed_values)
        return bounds

    def _compute_bounds(self, limits: FloatArray, is_seasonal: Mask) -> FloatArray:
        state, seasonality = self._state, self._seasonality
        margin = np.maximum(_EXTREMES_MARGIN * (state.extremes[0] + state.extremes[1]), state.mean_deviation)
        extreme_limits = state.extremes + margin + _PRECISION * np.abs(state.extremes)
        bounds: FloatArray = np.minimum(limits[_SEASONAL], extreme_limits)
        np.minimum(bounds, limits[_RECENT], out=bounds, where=~state.level_is_stale)
        bounds = np.where(is_seasonal, bounds, limits[_RECENT])
        bounds += seasonality.uncertainty
        # However wide the range, a series that stays far from zero breaches it when it falls to a tenth.
        min_reference = np.fmin.reduce([state.level, -seasonality.expected_range[0], *state.previous_values])
        threshold = np.maximum(_NONZERO_NOISE_FACTOR * state.noise[0], 2 * state.mean_deviation * ~is_seasonal)
        is_far_from_zero = min_reference > threshold
        negated_low: FloatArray = bounds[0]
        negated_floor: FloatArray = min_reference / -10
        np.minimum(negated_low, negated_floor, out=negated_low, where=is_far_from_zero)
        np.copyto(bounds, np.nan, where=state.observed_duration_ms < self._learning_period_ms)
        return bounds

    def _update_state(self, values: FloatArray, healthy: Mask, deviations: FloatArray, tolerance: FloatArray) -> None:
        state, error = self._state, values - self._state.level
        distance = np.abs(error)
        # The first weekend deviates far from the seasonal range, but that deviation is not noise.
        seasonal_deviations: FloatArray = deviations[_SEASONAL]
        is_uncertain = self._seasonality.uncertainty > tolerance[_SEASONAL]
        np.minimum(seasonal_deviations, distance, out=seasonal_deviations, where=is_uncertain)
        pending: FloatArray = state.pending_deviation[0]
        np.fmax(pending, deviations, out=pending, where=healthy)
        rate = self._interval_ms / np.minimum(state.observed_duration_ms, self._averaging_periods_ms[1])
        np.add(state.mean_deviation, rate * (distance - state.mean_deviation), out=state.mean_deviation, where=healthy)
        np.add(state.level, self._level_rate * error, out=state.level, where=healthy)

    def _end_window(self, values: FloatArray, healthy: Mask) -> None:
        state = self._state
        # A fault enters overlapping windows gradually, so learning without this delay would widen the range to fit it.
        np.maximum(state.peak_deviation, state.pending_deviation[1], out=state.peak_deviation)
        state.pending_deviation[1], state.pending_deviation[0] = state.pending_deviation[0], 0
        # A step makes one of these three terms zero, and so does a slope. Only noise contributes to all of them.
        change, previous_change = values - state.previous_values[0], state.previous_values[0] - state.previous_values[1]
        noise = 1.5 * np.abs([change, previous_change, change - previous_change]).min(0)
        rates = np.minimum(self._span_ms / np.minimum(state.observed_duration_ms, self._averaging_periods_ms), 1)
        np.add(state.noise, rates * (noise - state.noise), out=state.noise, where=healthy & ~np.isnan(noise))
        np.copyto(state.previous_values, [values, state.previous_values[0]], where=healthy)

    def _update_breach_state(
        self,
        values: FloatArray,
        breached: Mask,
        deviations: FloatArray,
        tolerance: FloatArray,
        is_seasonal: Mask,
        age_ms: FloatArray,
    ) -> Mask:
        """Widens the range by a limited amount after a breach. Returns the mask of groups whose level was reset."""
        state = self._state
        recovered = state.level_is_stale & ~breached & ~np.isnan(values)
        state.level_is_stale = (state.level_is_stale | breached) & ~recovered
        np.copyto(state.pending_deviation, 0, where=breached)
        # The cap is loose before there is a seasonal model, and absent for a constant series, which has no scale.
        scaled_allowance: FloatArray = np.where(is_seasonal, 3, 100) * tolerance
        max_deviation: FloatArray = np.where(state.mean_deviation > 0, scaled_allowance, np.inf)
        capped_deviations = np.minimum(deviations, max_deviation)
        breach_deviation: FloatArray = state.current_breach_deviation
        np.fmax(breach_deviation, capped_deviations, out=breach_deviation, where=breached)
        np.maximum(state.past_breach_deviation, breach_deviation, out=state.past_breach_deviation, where=recovered)
        breach_peak = np.fmin(breach_deviation, 2 * tolerance)
        np.maximum(state.peak_deviation, breach_peak, out=state.peak_deviation, where=recovered)
        np.copyto(breach_deviation, 0, where=recovered)

        # Before there is a seasonal model, a lasting level shift may be seasonal, in which case it will reverse.
        has_level_shift = breached & ~is_seasonal & (state.breach_duration_ms >= np.minimum(age_ms / 2, 4 * HOUR_MS))
        distance = np.abs(values - state.level)
        recent_peak: FloatArray = state.peak_deviation[_RECENT]
        np.fmax(recent_peak, distance, out=recent_peak, where=has_level_shift)
        np.copyto(state.breach_duration_ms, 0, where=has_level_shift)
        reset_mask: Mask = has_level_shift | (recovered & (deviations[_RECENT] > tolerance[_RECENT]).any(0))
        np.copyto(state.level, values, where=reset_mask)
        return reset_mask

    def _begin_hour(self, hour: int) -> None:
        state, seasonality = self._state, self._seasonality
        is_idle = np.isnan(seasonality.current_hour_range[0])
        has_skipped_hours = (hour - self._hour - 1) * HOUR_MS >= self._interval_ms
        state.level_is_stale |= (is_idle | has_skipped_hours) & (state.observed_duration_ms > 0)
        elapsed_ms = max(HOUR_MS, self._interval_ms) * ~is_idle  # the state of an idle group does not decay
        decay_factor = 0.5 ** (elapsed_ms / _HALF_LIFE_MS)
        state.peak_deviation *= decay_factor
        state.extremes += (1 - decay_factor) * np.fmin(seasonality.overall_range - state.extremes, 0)
        state.past_breach_deviation *= 0.5 ** (elapsed_ms / _PAST_BREACH_HALF_LIFE_MS)
        shifted = state.breach_duration_ms >= max(DAY_MS, self._span_ms)
        state.breach_duration_ms[shifted], state.current_breach_deviation[..., shifted] = 0, 0
        seasonality.accept_shift(shifted)
        seasonality.predict_hour(hour, state.noise[1])
        seasonality.close_hour(self._hour, state.noise[1])  # last: it overwrites an hour that `predict_hour` reads
        self._hour = hour

    def _resize_arrays(self, capacity: int) -> None:
        old_arrays = self._get_arrays()
        self._state, self._seasonality = _BaselineState(capacity), Seasonality(capacity)
        for array, old_array in zip(self._get_arrays(), old_arrays, strict=True):
            array[..., : old_array.shape[-1]] = old_array

    def _get_arrays(self) -> list[NDArray[np.generic]]:
        return self._state.list_arrays() + self._seasonality.list_arrays()


def _create_arrays(group_count: int) -> list[NDArray[np.generic]]:
    return _BaselineState(group_count).list_arrays() + Seasonality(group_count).list_arrays()
