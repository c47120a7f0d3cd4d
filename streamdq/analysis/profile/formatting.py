"""Formats profile statistics for the terminal and the HTML report."""

from collections.abc import Callable
from typing import NamedTuple

from streamdq.analysis.profile.model import Distribution, FieldProfile, Profile, format_timestamp
from streamdq.core.text import escape_unprintable
from streamdq.core.units import format_duration

MAX_LISTED_DISTINCT_VALUES = 12  # up to this count, a list of the values is more informative than a histogram


class Measure(NamedTuple):
    name: str
    distribution: Distribution
    formatter: Callable[[float], str]

    @property
    def formatted_range(self) -> str:
        low, high = self.formatter(self.distribution.min), self.formatter(self.distribution.max)
        return low if low == high else f"{low} to {high}"

    def format_percentiles(self, *ranks: int) -> str:
        return ", ".join(f"p{rank} {self.formatter(self.distribution.quantile(rank / 100))}" for rank in ranks)


def format_number(value: float) -> str:
    if type(value) is int and abs(value) < 10**20:
        return f"{value:,}"
    return f"{value:,.0f}" if 1e5 <= abs(value) < 1e15 else f"{value:,.6g}"


def format_percent(fraction: float) -> str:
    """Never rounds to 0% or 100%."""
    if 0 < fraction < 0.001 or 0.999 < fraction < 1:
        return "<0.1%" if fraction < 0.5 else ">99.9%"
    return f"{100 * fraction:.3g}%"


def format_timestamp_to_second(timestamp_ms: float) -> str:
    return format_timestamp(timestamp_ms // 1000 * 1000)


def format_signed_duration(duration_ms: float) -> str:
    return "-" * (duration_ms <= -1) + format_duration(abs(duration_ms))


def format_value(raw_value: object, max_length: int = 40) -> str:
    if not isinstance(raw_value, str):
        return str(raw_value).lower()
    return f'"{escape_unprintable(raw_value[:max_length])}{"…" * (len(raw_value) > max_length)}"'


def format_type_name(field: FieldProfile) -> str:
    name = "map" if field.is_map else field.type or "no values"
    return f"{name} ({field.unit})" if field.unit else name


def format_type_counts(field: FieldProfile) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in field.types.items())


def format_distinct_count(field: FieldProfile) -> str:
    return f"{'' if field.exact else '~'}{field.distinct:,}" if field.distinct else ""


def get_field_measures(field: FieldProfile) -> list[Measure]:
    """The measures that apply to `field.type`, the primary one first."""
    candidates = [
        ("Values", field.numbers if field.type in ("integer", "number") else None, format_number),
        ("Times", field.times if field.type == "timestamp" else None, format_timestamp_to_second),
        ("Length", field.lengths, format_number),
        ("Delay", field.delay, format_signed_duration),
    ]
    return [Measure(name, distribution, formatter) for name, distribution, formatter in candidates if distribution]


def describe_ordering(field: FieldProfile) -> list[tuple[str, str]]:
    items = [("Order", "oldest first" if field.order == "rising" else "newest first")] if field.order else []
    for other_field, _, equal_count, before_count in field.follows:
        exception_count = equal_count + before_count
        frequency = f"in all but {exception_count:,} ({equal_count:,} equal)" if exception_count else "always"
        items.append(("After", f"{escape_unprintable(other_field)}, {frequency}"))
    return items


def should_show_top_values(field: FieldProfile) -> bool:
    """False if there are many values and all are rare, since their ranking is then arbitrary."""
    has_few_values = field.distinct <= MAX_LISTED_DISTINCT_VALUES
    return bool(field.top) and (has_few_values or field.top[0][1] > max(1, field.present_count / 1000))


def get_source_measures(profile: Profile) -> list[Measure]:
    candidates = [
        ("Record size", profile.sizes, lambda size_bytes: f"{size_bytes:,.0f} B"),
        ("Kafka timestamps", profile.traffic and profile.traffic.times, format_timestamp_to_second),
    ]
    return [Measure(name, distribution, formatter) for name, distribution, formatter in candidates if distribution]


def summarize_source(profile: Profile) -> list[tuple[str, str]]:
    sample_suffix = f", the newest of about {profile.sampled_from:,}" if profile.sampled_from else ""
    items = [("Records", f"{profile.records:,}{sample_suffix}"), ("Fields", f"{len(profile.fields):,}")]
    for name, count in (("Undecodable", profile.undecodable), ("Tombstones", profile.tombstones)):
        items += [(name, f"{count:,} ({format_percent(count / profile.records)})")] if count else []
    if profile.traffic and (rate := profile.traffic.per_second):
        items.append(("Rate", f"{rate:,.0f} a second" if rate >= 100 else f"{rate:.3g} a second"))
    if profile.traffic and (counts := profile.traffic.partitions.values()):
        items.append(("Partitions", f"{len(counts):,}, with {min(counts):,} to {max(counts):,} records each"))
    return items


def format_warnings(profile: Profile) -> list[str]:
    undecodable = [f"{position} does not decode: {reason}" for position, reason in profile.undecodable_examples]
    return [escape_unprintable(message) for message in (*undecodable, *profile.left_out)]


def get_omission_reason(field: FieldProfile) -> str:
    if field.sensitive:
        return "Sensitive: its values are hidden. See --unmask."
    return "Its keys are dynamic, so its members are not profiled." if field.is_map else ""
