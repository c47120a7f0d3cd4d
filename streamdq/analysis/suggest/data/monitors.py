"""Drafts initial monitors. None has a threshold that is derived from the sample."""

from streamdq.analysis.profile import FieldProfile, Traffic
from streamdq.analysis.profile.name_heuristics import is_amount_name
from streamdq.analysis.suggest.data.thresholds import MIN_BLOCKING_COUNT, MIN_SAMPLE_COUNT, format_rounded_number
from streamdq.analysis.suggest.data.times import format_rounded_duration, is_real_time
from streamdq.analysis.suggest.draft import Draft
from streamdq.core.units import DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS, format_duration

_DEFAULT_INTERVAL_MS = 3 * SECOND_MS  # between records, if the rate is unknown; gives 5-minute windows


def add_monitors(
    draft: Draft, fields: list[FieldProfile], event_time: FieldProfile | None, traffic: Traffic | None
) -> None:
    interval_ms = _estimate_mean_interval_ms(event_time, traffic)
    window_ms = max(MIN_BLOCKING_COUNT * (interval_ms or _DEFAULT_INTERVAL_MS), 5 * MINUTE_MS)
    window = {"window": format_rounded_duration(window_ms, DAY_MS)}
    fail_rate_settings = {"measure": "fail_rate", **window, "max": "5%", "min_records": 20}
    draft.add_monitor("rejects", fail_rate_settings, "the fraction of records that are quarantined")
    if event_time and event_time.delay:
        if not is_real_time(event_time):
            reason = "event times are far from the Kafka timestamps, so windows would be empty"
            draft.record_omission("monitors of traffic and values", reason)
            return
        if (delay_ms := event_time.delay.quantile(0.95)) > SECOND_MS:
            window["allowed_delay"] = format_rounded_duration(delay_ms)
    rate = _format_rate(interval_ms) if interval_ms else ""
    draft.add_monitor("traffic", {"measure": "count", **window, "anomaly": True}, rate)
    amount = next(filter(_is_amount_field, fields), None)
    if amount and amount.numbers:
        settings = {"measure": "mean", "field": amount.path.text, **window, "anomaly": True}
        draft.add_monitor(f"mean_{amount.path}", settings, f"{format_rounded_number(amount.numbers.mean)} overall")


def _estimate_mean_interval_ms(event_time: FieldProfile | None, traffic: Traffic | None) -> float | None:
    """Event times are limited to the 5th to 95th percentile, so that outliers do not inflate the estimate."""
    if traffic and traffic.per_second:
        return SECOND_MS / traffic.per_second
    if event_time and (times := event_time.times) and times.count >= MIN_SAMPLE_COUNT:
        return (times.quantile(0.95) - times.quantile(0.05)) / (0.9 * times.count)
    return None


def _format_rate(interval_ms: float) -> str:
    units = {"a second": SECOND_MS, "a minute": MINUTE_MS, "an hour": HOUR_MS, "a day": DAY_MS}
    for unit_name, unit_ms in units.items():
        if unit_ms >= 2 * interval_ms:
            return f"about {unit_ms / interval_ms:,.0f} records {unit_name}"
    return f"about a record every {format_duration(interval_ms)}"


def _is_amount_field(field: FieldProfile) -> bool:
    is_eligible = field.type in ("integer", "number") and not field.sensitive and not field.path.list_path
    return is_eligible and is_amount_name(field.path) and field.present_count >= max(MIN_SAMPLE_COUNT, field.places / 2)
