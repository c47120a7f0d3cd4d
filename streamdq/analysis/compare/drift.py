"""The differences between two profiles."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from math import sqrt
from typing import Any, Literal

import numpy as np

from streamdq.analysis.profile import Distribution, FieldProfile, Profile, formatting
from streamdq.analysis.profile.fields import infer_epoch_unit
from streamdq.analysis.profile.formatting import Measure, format_percent, get_field_measures
from streamdq.analysis.profile.name_heuristics import is_amount_name, is_sequence_name
from streamdq.core.paths import Path

type DifferenceType = Literal[
    "count", "undecodable", "tombstones", "field", "type", "null_rate", "uniqueness", "distribution", "range", "values"
]

# Each test has a false-positive rate of about 1 in 10,000, since one comparison runs hundreds of tests.
_CRITICAL_Z_SCORE = 3.9
_CRITICAL_KS_COEFFICIENT = 2.2
_MAX_CATEGORY_COUNT = 50  # up to this many distinct values, every added or removed value is reported
_OUTLIER_RANGE_FACTOR = 10  # times the width of the other side's range
_MAX_LISTED_VALUES = 5
_MIN_DISTINCT_RATIO = 0.9
_EPSILON = 1e-9


@dataclass(frozen=True)
class Difference:
    kind: DifferenceType
    field: str | None
    a: Any
    b: Any
    message: str
    significant: bool = True  # False if sampling noise can explain it


@dataclass(frozen=True)
class Tolerance:
    count_ratio: float = 0  # relative to A's record count
    rate_delta: float = 0.05  # for rates and distributions


class _RatePair:
    """The rate of some property on each side, with a two-proportion z-test of the difference."""

    def __init__(self, a_count: int, a_total: int, b_count: int, b_total: int) -> None:
        self.a, self.b = a_count / (a_total or 1), b_count / (b_total or 1)
        self.delta = abs(self.a - self.b)
        self._count, self._a_total, self._b_total = a_count + b_count, a_total, b_total

    @property
    def is_significant(self) -> bool:
        if not (self._a_total and self._b_total):
            return False
        pooled_rate = self._count / (self._a_total + self._b_total)
        variance = pooled_rate * (1 - pooled_rate) * (1 / self._a_total + 1 / self._b_total)
        return self.delta > _CRITICAL_Z_SCORE * sqrt(variance)

    def format_change(self) -> str:
        return f"{format_percent(self.a)} → {format_percent(self.b)}"

    def iter_differences(
        self, difference_type: DifferenceType, field: str | None, label: str, tolerance: float
    ) -> Iterator[Difference]:
        """A rate that doubles exceeds any `tolerance`, since an error rate that rises from 1% to 3% matters."""
        min_rate = min(self.a, self.b)
        has_doubled = self.delta >= min_rate and self.is_significant
        if self.delta > tolerance + _EPSILON or has_doubled or (self.delta and not min_rate):
            message = f"{label}: {self.format_change()}"
            yield Difference(difference_type, field, self.a, self.b, message, self.is_significant)


def compare_profiles(
    a: Profile, b: Profile, tolerance: Tolerance, ignored_paths: Collection[Path] = ()
) -> list[Difference]:
    results = list(_compare_record_counts(a, b, tolerance))
    if not (a.readable_count and b.readable_count):
        return results
    include_envelope = bool(a.traffic and b.traffic)  # a file has no keys or headers, so it has not lost them
    a_fields, b_fields = (_select_fields(side, ignored_paths, include_envelope) for side in (a, b))
    for name, field in a_fields.items():
        if name in b_fields:
            comparator = _FieldComparator(name, field, b_fields[name], a.all_text, b.all_text, tolerance.rate_delta)
            results += comparator.iter_differences()
    results += _find_exclusive_fields("A", a_fields, b_fields)
    results += _find_exclusive_fields("B", b_fields, a_fields)
    return results


def _select_fields(profile: Profile, ignored: Collection[Path], include_envelope: bool) -> dict[str, FieldProfile]:
    fields = profile.fields | profile.envelope if include_envelope else profile.fields
    fields_by_name = {_get_field_name(field.path): field for field in fields.values()}
    ignored_names = list(map(_get_field_name, ignored))
    return {name: field for name, field in fields_by_name.items() if not _is_in_subtrees(name, ignored_names)}


def _compare_record_counts(a: Profile, b: Profile, tolerance: Tolerance) -> Iterator[Difference]:
    if abs(delta := b.records - a.records) > tolerance.count_ratio * a.records:
        percent_suffix = f", {format_percent(abs(delta) / a.records)}" if 0 < abs(delta) <= a.records else ""
        message = f"records: {a.records:,} → {b.records:,} ({delta:+,}{percent_suffix})"
        yield Difference("count", None, a.records, b.records, message)
    difference_types: tuple[DifferenceType, ...] = ("undecodable", "tombstones")
    for difference_type in difference_types:
        rates = _RatePair(getattr(a, difference_type), a.records, getattr(b, difference_type), b.records)
        yield from rates.iter_differences(difference_type, None, difference_type, tolerance.rate_delta)


def _get_field_name(path: Path) -> str:
    """A table column `device.ip` gets the same name as the nested field."""
    is_dotted_column = len(path.steps) == 1 and not path.is_envelope and "." in str(path.steps[0]).strip(".")
    return str(path.steps[0]) if is_dotted_column else path.text


def _is_in_subtrees(name: str, root_names: list[str]) -> bool:
    return any(name == root or name.startswith((f"{root}.", f"{root}[")) for root in root_names)


def _find_exclusive_fields(
    side: str, side_fields: dict[str, FieldProfile], other_fields: dict[str, FieldProfile]
) -> Iterator[Difference]:
    skipped_roots: list[str] = []  # fields whose descendants are not reported
    for name, field in side_fields.items():
        if name in other_fields:
            if other_fields[name].is_map or other_fields[name].type != field.type:
                skipped_roots.append(name)
        elif field.present_count and not _is_in_subtrees(name, skipped_roots):
            if field.type == "object" and any(_is_in_subtrees(other_name, [name]) for other_name in other_fields):
                continue  # the other side has this object as flattened columns
            skipped_roots.append(name)
            a_type, b_type = (field.type, None) if side == "A" else (None, field.type)
            percent = format_percent(field.present_count / field.places)
            unit = "elements" if field.path.list_path else "records"
            message = f"only in {side}: {formatting.format_type_name(field)}, in {percent} of {unit}"
            yield Difference("field", name, a_type, b_type, message)


@dataclass(frozen=True)
class _FieldComparator:
    name: str
    a: FieldProfile
    b: FieldProfile
    a_is_text: bool
    b_is_text: bool
    tolerance: float

    def iter_differences(self) -> Iterator[Difference]:
        a, b = self.a, self.b
        # Some formats write a null where others omit the field, and no rule distinguishes the two.
        absent_rates = _RatePair(a.places - a.present_count, a.places, b.places - b.present_count, b.places)
        yield from absent_rates.iter_differences("null_rate", self.name, "null or missing", self.tolerance)
        if not (a.present_count and b.present_count):
            return
        if (self.a_is_text and b.type == "string" != a.type) or (self.b_is_text and a.type == "string" != b.type):
            return  # a numeric-looking cell may be a string
        if _get_comparable_type(a) != _get_comparable_type(b):
            a_type, b_type = formatting.format_type_name(a), formatting.format_type_name(b)
            yield Difference("type", self.name, a_type, b_type, f"type: {a_type} → {b_type}")
            return
        yield from self._compare_type_mismatches()
        yield from self._compare_duplicate_rates()
        if a.sensitive or b.sensitive:
            return  # a profile may hide a field on one side only, where it held a copy of a sensitive value
        has_few_values = max(a.distinct, b.distinct) <= formatting.MAX_LISTED_DISTINCT_VALUES
        if a.type == b.type == "integer" and self._is_categorical and has_few_values:
            yield from self._compare_value_frequencies()  # more likely codes than amounts
            return
        for a_measure, b_measure in zip(get_field_measures(a), get_field_measures(b), strict=False):
            if a_measure.name == "Values" and _is_sequence_field(a) and _is_sequence_field(b):
                yield from self._compare_negative_rates(a_measure.distribution, b_measure.distribution)
            elif a_measure.name != "Times" and not (a_measure.name == "Length" and self._is_categorical):
                yield from self._compare_distributions(a_measure, b_measure)
                yield from self._compare_ranges(a_measure, b_measure)
        if a.type in ("string", "boolean") and not (a.unique or b.unique):
            yield from self._compare_value_frequencies()

    @property
    def _is_categorical(self) -> bool:
        return all(0 < side.distinct <= min(_MAX_CATEGORY_COUNT, side.present_count / 2) for side in (self.a, self.b))

    def _compute_rates(self, get_count: Callable[[FieldProfile], int]) -> _RatePair:
        return _RatePair(get_count(self.a), self.a.present_count, get_count(self.b), self.b.present_count)

    def _compare_type_mismatches(self) -> Iterator[Difference]:
        if self.a.type == "string" and (self.a_is_text or self.b_is_text):
            return
        rates = self._compute_rates(lambda field: field.type_mismatch_count)
        if rates.delta and not min(rates.a, rates.b):  # one mismatch is significant if the other side has none
            message = f"types seen: {formatting.format_type_counts(self.a)} → {formatting.format_type_counts(self.b)}"
            yield Difference("type", self.name, self.a.types, self.b.types, message)
        else:
            yield from rates.iter_differences("type", self.name, "values of another type", self.tolerance)

    def _compare_duplicate_rates(self) -> Iterator[Difference]:
        # A much larger side B is skipped, since it is more likely to repeat values by chance.
        if self.a.unique and self.a.type in ("string", "integer") and self.b.present_count <= 2 * self.a.present_count:
            rates = self._compute_rates(lambda field: field.present_count - field.distinct)
            yield from rates.iter_differences("uniqueness", self.name, "repeated values", self.tolerance)

    def _compare_distributions(self, a_measure: Measure, b_measure: Measure) -> Iterator[Difference]:
        a, b = a_measure.distribution, b_measure.distribution
        if (ks_distance := _compute_ks_distance(a, b)) > self.tolerance + _EPSILON:
            quantiles = [{f"p{rank}": side.quantile(rank / 100) for rank in (5, 50, 95)} for side in (a, b)]
            change = " → ".join(" / ".join(map(a_measure.formatter, side.values())) for side in quantiles)
            message = f"{a_measure.name.lower()} shifted for {format_percent(ks_distance)}; p5 / p50 / p95: {change}"
            significant = ks_distance > _CRITICAL_KS_COEFFICIENT * sqrt(1 / a.count + 1 / b.count)
            yield Difference("distribution", self.name, quantiles[0], quantiles[1], message, significant)
        elif a_measure.name == "Values":
            yield from self._compare_negative_rates(a, b)

    def _compare_negative_rates(self, a: Distribution, b: Distribution) -> Iterator[Difference]:
        negative_rates = _RatePair(a.negative, a.count, b.negative, b.count)
        yield from negative_rates.iter_differences("distribution", self.name, "negative values", self.tolerance)

    def _compare_ranges(self, a_measure: Measure, b_measure: Measure) -> Iterator[Difference]:
        """Report outliers, which move no quantile. They are never significant, since long tails produce them too."""
        a, b = a_measure.distribution, b_measure.distribution
        if a_measure.name == "Values":
            margin = _OUTLIER_RANGE_FACTOR * (float(a.max) - float(a.min))
            if margin and (b.max > a.max + margin or b.min < a.min - margin):
                message = f"range: {a_measure.formatted_range} → {b_measure.formatted_range}"
                yield Difference("range", self.name, [a.min, a.max], [b.min, b.max], message, significant=False)

    def _compare_value_frequencies(self) -> Iterator[Difference]:
        a, b = Counter(dict(self.a.top)), Counter(dict(self.b.top))
        rates = {value: _RatePair(a[value], self.a.present_count, b[value], self.b.present_count) for value in a | b}
        values = [
            value
            for value, rate in rates.items()
            if rate.delta > self.tolerance + _EPSILON or (self._is_categorical and not (a[value] and b[value]))
        ]
        values.sort(key=lambda value: (not rates[value].is_significant, -rates[value].delta))
        if values := values[:_MAX_LISTED_VALUES]:
            message = ", ".join(f"{formatting.format_value(value)} {rates[value].format_change()}" for value in values)
            a_counts, b_counts = ([{"value": value, "count": side[value]} for value in values] for side in (a, b))
            yield Difference("values", self.name, a_counts, b_counts, message, rates[values[0]].is_significant)


def _is_sequence_field(field: FieldProfile) -> bool:
    """Whether `field` is an id, counter or timestamp. Amounts in micros are also integers that seldom repeat."""
    numbers = field.numbers
    if not (numbers and numbers.is_integer and field.distinct > _MIN_DISTINCT_RATIO * field.present_count):
        return False
    if is_sequence_name(field.path) or numbers.max - numbers.min < 2 * numbers.count:
        return True
    return infer_epoch_unit(numbers.min) is not None and not is_amount_name(field.path)


def _get_comparable_type(field: FieldProfile) -> tuple[str | None, str | None]:
    """Treat integer and number as one type, since 3 versus 3.0 depends on the serializer."""
    return "number" if field.type == "integer" else field.type, field.unit


def _compute_ks_distance(a: Distribution, b: Distribution) -> float:
    """Return the Kolmogorov-Smirnov distance: the maximum difference between the two cumulative distributions."""
    points = np.concatenate([a.points, b.points])
    a_cdf, b_cdf = (
        np.append(0, side.cumulative_fractions)[side.points.searchsorted(points, "right")] for side in (a, b)
    )
    return float(np.abs(a_cdf - b_cdf).max())
