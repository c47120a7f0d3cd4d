"""Infers the event time field and bounds on timestamps."""

from streamdq.analysis.profile import FieldProfile
from streamdq.analysis.profile.model import format_timestamp
from streamdq.analysis.profile.name_heuristics import infer_event_time_path
from streamdq.analysis.suggest.data.thresholds import MAX_OUTLIER_RATIO, MIN_SAMPLE_COUNT
from streamdq.analysis.suggest.draft import Draft
from streamdq.core.units import DAY_MS, HOUR_MS, MINUTE_MS, format_duration

_ROUND_DURATIONS_MS = (MINUTE_MS, 5 * MINUTE_MS, 15 * MINUTE_MS, HOUR_MS, 6 * HOUR_MS, DAY_MS, 7 * DAY_MS, 30 * DAY_MS)
_MARGIN_YEARS, _MAX_YEAR = 10, 2100  # the bounds never need updating, but still exclude 1970 and 9999


def format_rounded_duration(duration_ms: float, max_duration_ms: int = _ROUND_DURATIONS_MS[-1]) -> str:
    """Rounds `duration_ms` up to one of `_ROUND_DURATIONS_MS`, capped at `max_duration_ms`."""
    candidates_ms = [candidate_ms for candidate_ms in _ROUND_DURATIONS_MS if candidate_ms >= duration_ms]
    return format_duration(min([*candidates_ms, max_duration_ms]))


def is_real_time(timestamp_field: FieldProfile) -> bool:
    """Whether the field's values are close to the Kafka timestamps, unlike in a backfill."""
    delay = timestamp_field.delay
    return delay is not None and max(delay.quantile(0.95), -delay.quantile(0.05)) <= HOUR_MS


def add_event_time(draft: Draft, fields: list[FieldProfile]) -> FieldProfile | None:
    candidates = filter(_has_visible_timestamps, fields)
    timestamp_fields = {field.path: field for field in candidates if field.present_count >= 0.95 * field.places}
    real_time_paths = [path for path, field in timestamp_fields.items() if is_real_time(field)]
    if (path := infer_event_time_path(real_time_paths) or infer_event_time_path(timestamp_fields)) is None:
        return None
    comment_suffix = f" from {len(timestamp_fields)} timestamp fields" if len(timestamp_fields) > 1 else ""
    draft.event_time = path, f"inferred{comment_suffix}; {_format_observed_range(timestamp_fields[path])}"
    return timestamp_fields[path]


def add_time_bounds(draft: Draft, fields: list[FieldProfile], event_time: FieldProfile | None) -> None:
    for field in filter(_has_visible_timestamps, fields):
        if field is event_time and field.delay and is_real_time(field) and field.present_count >= MIN_SAMPLE_COUNT:
            delay_ms = field.delay.quantile(1 - MAX_OUTLIER_RATIO / 2)
            future_skew_ms = -field.delay.quantile(MAX_OUTLIER_RATIO / 2)
            bounds = {
                "max_delay": format_rounded_duration(max(5 * delay_ms, 5 * MINUTE_MS)),
                "max_future": format_rounded_duration(5 * future_skew_ms),
            }
            comment = f"99.9% reached Kafka within {format_duration(max(delay_ms, 0))}"
            draft.add_warning_check(field.path, "delay", bounds, comment)
        elif field.times and (field is event_time or field.unit):  # an epoch number in the wrong unit passes `type`
            first_year = int(format_timestamp(field.times.quantile(MAX_OUTLIER_RATIO))[:4])
            last_year = int(format_timestamp(field.times.quantile(1 - MAX_OUTLIER_RATIO))[:4])
            bounds = {"min": f"{max(first_year - _MARGIN_YEARS, 1):04}-01-01"}
            bounds |= {"max": f"{_MAX_YEAR}-01-01"} if last_year < _MAX_YEAR - _MARGIN_YEARS else {}
            draft.add_warning_check(field.path, "range", bounds, _format_observed_range(field))


def _has_visible_timestamps(field: FieldProfile) -> bool:
    return field.type == "timestamp" and field.times is not None and not field.sensitive


def _format_observed_range(field: FieldProfile) -> str:
    bounds_ms = (field.times.min, field.times.max) if field.times else ()
    return "seen " + " to ".join(dict.fromkeys(format_timestamp(bound_ms)[:10] for bound_ms in bounds_ms))
