"""The daily and weekly seasonality of a measurement, from its minimum and maximum in each hour of the last week.

A range is held as the pair (-low, high), so that on either side the larger number is the wider bound.
The last axis of every array is the group.
"""

import numpy as np
from numpy.typing import NDArray

from streamdq.core.batch import Mask
from streamdq.core.monitors.aggregates import FloatArray

_HOURS_PER_WEEK = 168
_ADJACENT_HOUR_OFFSETS = np.array([-1, 0, 1])  # a pattern may shift by an hour, as with daylight saving time
_DAILY_LAG_HOURS = 24 * np.arange(1, 8)


class Seasonality:
    """Per-group arrays, which `Baseline` resizes and serializes. NaN means not observed yet."""

    def __init__(self, group_count: int) -> None:
        self.hourly_ranges = np.full((_HOURS_PER_WEEK, 2, group_count), np.nan, np.float32)
        self.matches_previous_week = np.zeros((_HOURS_PER_WEEK, group_count), bool)  # by hour, to within the noise
        self.daily_profile = np.full((24, 2, group_count), np.nan, np.float32)  # the typical range by hour of the day
        self.current_hour_range = np.full((2, group_count), np.nan, np.float32)
        self.remaining_shift_hours = np.zeros(group_count, np.int16)  # of the week that follows a lasting shift
        # `predict_hour` computes the rest.
        self.expected_range = np.full((2, group_count), np.nan, np.float32)
        self.overall_range = np.full((2, group_count), np.nan, np.float32)
        self.excess_variation = np.zeros(group_count, np.float32)  # width of this hour's range above the median width
        self.has_daily_seasonality = np.zeros(group_count, bool)
        self.uncertainty = np.zeros(group_count, np.float32)  # how much an unobserved day of the week may differ

    def list_arrays(self) -> list[NDArray[np.generic]]:
        """Every attribute, in the order of the stored format."""
        return [
            self.hourly_ranges,
            self.matches_previous_week,
            self.daily_profile,
            self.current_hour_range,
            self.remaining_shift_hours,
            self.expected_range,
            self.overall_range,
            self.excess_variation,
            self.has_daily_seasonality,
            self.uncertainty,
        ]

    def add_values(self, signed_values: FloatArray) -> None:
        np.fmax(self.current_hour_range, signed_values, out=self.current_hour_range)

    def close_hour(self, hour: int, noise: FloatArray) -> None:
        """Stores the range of `hour`, which has ended. A group without a measurement keeps its stored range."""
        stored_range, has_value = self.hourly_ranges[hour % _HOURS_PER_WEEK], ~np.isnan(self.current_hour_range[0])
        is_match = _compute_range_distance(stored_range, self.current_hour_range) <= noise
        np.copyto(self.matches_previous_week[hour % _HOURS_PER_WEEK], is_match, where=has_value)
        np.copyto(stored_range, self.current_hour_range, where=has_value)
        self.current_hour_range[:] = np.nan
        self.remaining_shift_hours -= has_value & (self.remaining_shift_hours > 0)

    def predict_hour(self, hour: int, noise: FloatArray) -> None:
        """Computes the expected range for `hour`, which is beginning."""
        past_hours = (hour - _DAILY_LAG_HOURS + _ADJACENT_HOUR_OFFSETS[:, None]) % _HOURS_PER_WEEK
        daily_ranges = np.fmax.reduce(self.hourly_ranges[past_hours])
        last_week, is_first_week = daily_ranges[-1], np.isnan(self.hourly_ranges[hour % _HOURS_PER_WEEK, 0])
        # The median ignores an outage. Until a whole week is known, it might ignore the working days instead.
        typical = np.where(is_first_week, np.fmax.reduce(daily_ranges), _compute_median(daily_ranges))
        self.daily_profile[hour % 24] = typical
        # An atypical hour a week ago may have been an incident, so it only widens the range unless it has repeated.
        is_repeated = self.matches_previous_week[(hour + _ADJACENT_HOUR_OFFSETS) % _HOURS_PER_WEEK].all(0)
        has_weekly_seasonality = is_repeated & (_compute_range_distance(last_week, typical) > noise)
        widened = np.fmax(typical, last_week)
        self.expected_range[:] = np.where(has_weekly_seasonality, last_week, widened)
        np.fmax(self.expected_range, daily_ranges[0], out=self.expected_range, where=self.remaining_shift_hours > 0)
        narrowest, widest = np.fmin.reduce(self.daily_profile), np.fmax.reduce(self.daily_profile)
        self.overall_range[:] = np.fmax(widest, self.expected_range)
        extra_width = self.expected_range.sum(0) - _compute_median(self.daily_profile.sum(1))
        self.excess_variation[:] = np.fmax(extra_width, 0)
        # A series with daily seasonality (one hour's range entirely above another's) probably has weekly seasonality.
        self.has_daily_seasonality |= -narrowest.sum(0) > noise
        is_unobserved = np.isnan(self.hourly_ranges[(hour + 1) % _HOURS_PER_WEEK, 0])
        amplitude = np.fmax(2 * (widest - narrowest).min(0), 0)
        self.uncertainty[:] = np.where(is_unobserved & self.has_daily_seasonality, amplitude, 0)

    def accept_shift(self, group_mask: Mask) -> None:
        """Includes the previous day's range in the expected range, until the stored week has been overwritten."""
        self.remaining_shift_hours[group_mask] = _HOURS_PER_WEEK


def _compute_range_distance(first_range: NDArray[np.float32], second_range: NDArray[np.float32]) -> NDArray[np.float32]:
    """The distance between two ranges, which is negative if they overlap."""
    gap_below, gap_above = -first_range[0] - second_range[1], -second_range[0] - first_range[1]
    gap: NDArray[np.float32] = np.maximum(gap_below, gap_above)
    return gap


def _compute_median(daily_ranges: NDArray[np.float32]) -> NDArray[np.float32]:
    """Skips NaN, many times faster than numpy's nanmedian, and takes the wider of two middle values."""
    middle = (~np.isnan(daily_ranges)).sum(0, keepdims=True) // 2
    medians: NDArray[np.float32] = np.take_along_axis(np.sort(daily_ranges, axis=0), middle, 0)[0]
    return medians
