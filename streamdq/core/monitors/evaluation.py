"""One evaluation of a monitor: each group's measurement compared with its bounds."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from streamdq.core.batch import Mask
from streamdq.core.monitors.aggregates import FloatArray
from streamdq.core.monitors.incident import Condition
from streamdq.core.monitors.monitor import Monitor

_Z_95 = 1.959964
type Bounds = list[tuple[Condition, FloatArray, FloatArray]]  # each condition's range by group; NaN where it sets none


def build_fixed_bounds(monitor: Monitor, is_complete: Mask) -> Bounds:
    """`min` applies only where `is_complete`, because an incomplete group can be low without a fault."""
    unbounded = np.full(len(is_complete), np.nan)
    return [
        ("min", np.where(is_complete, monitor.min_threshold, np.nan), unbounded),
        ("max", unbounded, np.full(len(is_complete), monitor.max_threshold)),
    ]


@dataclass(frozen=True)
class Evaluation:
    end_ms: int
    values: FloatArray  # by group; NaN gives no verdict, and inf is an error
    record_counts: FloatArray
    bounds: Bounds
    is_learning: bool = False
    error: str | None = None  # the cause of an inf value, if known

    @cached_property
    def lower_bounds(self) -> FloatArray:
        return np.fmax.reduce([low for _, low, _ in self.bounds], initial=-np.inf)

    @cached_property
    def upper_bounds(self) -> FloatArray:
        return np.fmin.reduce([high for _, _, high in self.bounds], initial=np.inf)

    @cached_property
    @np.errstate(all="ignore")
    def excess(self) -> FloatArray:
        """How far each group is outside its range. Negative if it is inside."""
        distance = np.maximum(self.lower_bounds - self.values, self.values - self.upper_bounds)
        return np.where(np.isinf(self.values), np.inf, distance)

    @cached_property
    def breached_mask(self) -> Mask:
        return self.excess > 0

    def get_breached_condition(self, group_id: int) -> tuple[Condition, float]:
        """Returns the condition that a breached group exceeds most, and its threshold."""
        is_above = self.values[group_id] > self.upper_bounds[group_id]
        threshold = float((self.upper_bounds if is_above else self.lower_bounds)[group_id])
        condition = next(name for name, low, high in self.bounds if (high if is_above else low)[group_id] == threshold)
        return condition, threshold

    def find_worst_group(self) -> int | None:
        """The group that is furthest outside its range, or else nearest to leaving it."""
        evaluated_groups = np.flatnonzero(np.isfinite(self.values))
        return int(evaluated_groups[np.argmax(self.excess[evaluated_groups])]) if len(evaluated_groups) else None

    def compute_confidence_interval(self, group_id: int) -> tuple[float, float]:
        """Returns the 95% Wilson score interval of a ratio."""
        ratio, record_count = float(self.values[group_id]), float(self.record_counts[group_id])
        weight = _Z_95**2 / record_count
        center = ratio + weight / 2
        radius = _Z_95 * (ratio * (1 - ratio) / record_count + weight / (4 * record_count)) ** 0.5
        return max((center - radius) / (1 + weight), 0), min((center + radius) / (1 + weight), 1)
