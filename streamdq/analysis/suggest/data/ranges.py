"""Infers numeric bounds that tolerate normal variation, and reject a wrong sign or an extreme outlier."""

import math

from streamdq.analysis.profile import Distribution, FieldProfile
from streamdq.analysis.profile.name_heuristics import (
    get_domain_bounds,
    is_amount_name,
    is_code_name,
    is_sequence_name,
    is_temporal_name,
    is_timestamp_name,
    is_unsigned_name,
)
from streamdq.analysis.suggest.data.thresholds import MAX_OUTLIER_RATIO, MIN_SAMPLE_COUNT, format_rounded_number
from streamdq.core.text import format_count

_TAIL_QUANTILE = 0.001
_OUTLIER_FACTOR = 20  # a value this many times the tail quantile is an outlier, and does not widen the range
_MAX_MAGNITUDE = 1e30
_MIN_DISTINCT_COUNT = 20  # with fewer distinct values, a number is more likely a code or a setting than a measurement
_MAX_SIGN_ERROR_RATIO = 0.05  # for a field whose name excludes negative values


def infer_range(field: FieldProfile) -> tuple[dict[str, float], str] | None:
    """The `min` and `max` settings, and a comment with the observed range."""
    numbers = field.numbers
    if numbers is None or numbers.zero == numbers.count or max(-numbers.min, numbers.max) > _MAX_MAGNITUDE:
        return None
    domain = get_domain_bounds(field.path)
    if domain and domain[0] <= numbers.quantile(_TAIL_QUANTILE) and numbers.quantile(1 - _TAIL_QUANTILE) <= domain[1]:
        bounds: dict[str, float] = {"min": domain[0], "max": domain[1]}
    else:
        bounds = _compute_padded_bounds(numbers, field.distinct) if _is_measurement(field, numbers) else {}
        max_negative_ratio = _MAX_SIGN_ERROR_RATIO if is_unsigned_name(field.path) else MAX_OUTLIER_RATIO
        if numbers.negative <= max_negative_ratio * (numbers.count - numbers.zero):
            bounds["min"] = 0
    comment = f"seen {format_rounded_number(numbers.min)}"
    if numbers.max > numbers.min:
        comment += f" to {format_rounded_number(numbers.max)}"
    if bounds.get("min") == 0 and numbers.negative:
        comment += f"; {format_count(numbers.negative, 'negative value')} would fail"
    elif numbers.min < bounds.get("min", -math.inf) or numbers.max > bounds.get("max", math.inf):
        comment += "; outliers would fail"
    return (bounds, comment) if bounds else None


def _compute_padded_bounds(numbers: Distribution, distinct_count: int) -> dict[str, float]:
    nonzero_count = numbers.count - numbers.zero
    positive_count = nonzero_count - numbers.negative
    # Fewer values, or fewer distinct values, predict the range less well, and so need a wider margin.
    margin_factor = 100 if distinct_count < 3 else 20 if nonzero_count < 10 * MIN_SAMPLE_COUNT else 5
    upper_magnitude = _compute_bound_magnitude(numbers.quantile(1 - _TAIL_QUANTILE), numbers.max, margin_factor)
    lower_magnitude = _compute_bound_magnitude(-numbers.quantile(_TAIL_QUANTILE), -numbers.min, margin_factor)
    if positive_count <= MAX_OUTLIER_RATIO * nonzero_count:
        return {"min": -_round_up(lower_magnitude), "max": 0}
    # The shorter tail predicts its extreme less well, so its bound is at least a tenth of the other.
    return {
        "min": -_round_up(max(lower_magnitude, upper_magnitude / 10)),
        "max": _round_up(max(upper_magnitude, lower_magnitude / 10 if numbers.quantile(0.05) < 0 else 0)),
    }


def _compute_bound_magnitude(tail_value: float, extreme_value: float, margin_factor: int) -> float:
    if tail_value <= 0:  # nearly all values are zero or have the opposite sign
        return margin_factor * extreme_value
    return max(margin_factor * tail_value, 2 * extreme_value if extreme_value < _OUTLIER_FACTOR * tail_value else 0)


def _round_up(number: float) -> float:
    """Rounds up to 1, 2 or 5 times a power of ten."""
    exponent = math.floor(math.log10(max(number, 1e-9)))
    bound = next(bound for digit in (1, 2, 5, 10) if (bound := float(f"{digit}e{exponent}")) >= number * (1 - 1e-9))
    return int(bound) if 1 <= bound < 1e16 else bound


def _is_measurement(field: FieldProfile, numbers: Distribution) -> bool:
    """Whether a multiple of the values is a meaningful bound, unlike for an id, a code, a counter or a year."""
    path = field.path
    if numbers.count - numbers.zero < MIN_SAMPLE_COUNT:
        return False
    if numbers.is_integer and (is_sequence_name(path) or is_code_name(path)):
        return False
    if is_amount_name(path) or is_unsigned_name(path):
        return True
    is_consecutive = field.unique and numbers.max - numbers.min < 2 * numbers.count
    is_far_from_zero = numbers.quantile(0.05) > numbers.quantile(0.95) / 2 > 0
    is_position = is_consecutive or is_far_from_zero or is_temporal_name(path) or is_timestamp_name(path)
    return field.distinct >= _MIN_DISTINCT_COUNT and not (numbers.is_integer and is_position)
