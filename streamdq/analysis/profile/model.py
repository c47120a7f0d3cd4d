"""The result types of profiling. Timestamps are epoch milliseconds here, and ISO 8601 in JSON."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamdq.core.fieldtypes import TimeUnit
from streamdq.core.paths import Path
from streamdq.core.units import format_iso_time

type Scalar = str | int | float | bool
type Floats = NDArray[np.float64]

VERSION = 1
MAX_DISPLAYED_TOP_VALUES = 10
_QUANTILES = {"p1": 0.01, "p5": 0.05, "p25": 0.25, "p50": 0.5, "p75": 0.75, "p95": 0.95, "p99": 0.99}
_MAX_TIMESTAMP_MS = 253_402_300_799_000  # the last second of the year 9999


class TimestampOrdering(NamedTuple):
    """Counts of the records in which a timestamp is after, equal to and before the timestamp in `field`."""

    field: str
    after: int
    equal: int
    before: int


class Bin(NamedTuple):
    low: float
    high: float
    value_count: int


@dataclass(frozen=True, eq=False)
class Distribution:
    """Quantiles and `histogram` are estimates unless `exact`. The other statistics are always exact."""

    count: int
    min: float
    max: float
    mean: float
    negative: int
    zero: int
    is_integer: bool  # no value has a fraction
    exact: bool
    histogram: list[Bin]
    points: Floats = field(repr=False)  # observed values, ascending
    cumulative_fractions: Floats = field(repr=False)  # for each point, the fraction of values at or below it

    def quantile(self, fraction: float) -> float:
        """The smallest value with at least `fraction` of the values at or below it."""
        value = float(self.points.take(self.cumulative_fractions.searchsorted(fraction - 1e-12), mode="clip"))
        return to_int_if_integral(value, self.is_integer)

    def as_json(self, format_value: Callable[[float], Any] = lambda value: value) -> dict[str, Any]:
        bins = [{"from": format_value(low), "to": format_value(high), "count": n} for low, high, n in self.histogram]
        return {
            "count": self.count,
            "min": format_value(self.min),
            "max": format_value(self.max),
            "mean": format_value(self.mean),
            "quantiles": {name: format_value(self.quantile(fraction)) for name, fraction in _QUANTILES.items()},
            "histogram": bins,
            "exact": self.exact,
        }


@dataclass(frozen=True, eq=False)
class FieldProfile:
    path: Path  # `path.text` is the path in rule file syntax
    places: int  # the positions that `required` checks: readable records or, for a path through [], list elements
    missing: int
    null: int
    # Value counts by type, most common first: the rule file types, "bytes" and "other" (NaN or out of range).
    # Each value counts once, as its narrowest type: ISO 8601 text as "timestamp", not as "string".
    types: dict[str, int]
    type: str | None  # the inferred type; None if there were no values
    distinct: int  # of scalars only, not objects or lists
    exact: bool  # if False, `distinct` is an estimate and the counts in `top` may be too low
    unit: TimeUnit | None = None  # set if `type` is "timestamp" and the values are epoch numbers
    sensitive: bool = False  # if True, the attributes after `is_map` are empty
    is_map: bool = False  # an object with dynamic keys, whose members are not profiled
    top: list[tuple[Scalar, int]] = field(default_factory=list, repr=False)  # up to 1,000, most common first
    sample: list[Scalar] = field(default_factory=list, repr=False)  # up to 1,000, random; both truncate long text
    numbers: Distribution | None = None
    times: Distribution | None = None
    lengths: Distribution | None = None  # of text in characters, of a list in elements
    delay: Distribution | None = None  # the Kafka timestamp minus this timestamp, in milliseconds
    order: Literal["rising", "falling"] | None = None  # set if the timestamps are monotonic in read order
    follows: list[TimestampOrdering] = field(default_factory=list)  # timestamp fields that are nearly always earlier
    change_ratio: float = 0  # the estimated fraction of scalar values that differ from the previous one

    @property
    def present_count(self) -> int:
        return self.places - self.missing - self.null

    @property
    def missing_rate(self) -> float:
        return self.missing / (self.places or 1)

    @property
    def null_rate(self) -> float:
        return self.null / (self.places or 1)

    @property
    def type_mismatch_count(self) -> int:
        """The number of values whose type is incompatible with `type`."""
        compatible_types = {"integer": ["number"], "number": ["integer"], "string": ["timestamp"]}
        accepted_types = ["integer", "number"] if self.unit else [self.type, *compatible_types.get(self.type or "", [])]
        return sum(count for name, count in self.types.items() if name not in accepted_types)

    @property
    def unique(self) -> bool:
        return self.distinct == self.present_count > 1

    def hide_values(self) -> FieldProfile:
        """Return this profile as a sensitive field's: with only its types and counts."""
        counts = self.places, self.missing, self.null, self.types, self.type, self.distinct, self.exact
        return FieldProfile(self.path, *counts, self.unit, sensitive=True, is_map=self.is_map)

    def remove_values(self, is_omitted: Callable[[Any], bool]) -> FieldProfile:
        """Return this profile without the listed values that `is_omitted`, nor a distribution that could quote one."""
        top = [(value, count) for value, count in self.top if not is_omitted(value)]
        sample = [value for value in self.sample if not is_omitted(value)]
        bounds = (self.numbers.min, self.numbers.max) if self.numbers else ()
        numbers = (value for value in (*dict(self.top), *self.sample, *bounds) if not isinstance(value, str))
        return replace(self, top=top, sample=sample, numbers=None if any(map(is_omitted, numbers)) else self.numbers)

    def as_json(self) -> dict[str, Any]:
        names = ("type", "unit", "types", "places", "missing", "null", "missing_rate", "null_rate", "distinct")
        flag_names = ("unique", "exact", "sensitive", "is_map")
        numbers = self.numbers
        return {name: getattr(self, name) for name in names + flag_names} | {
            "top": [{"value": value, "count": count} for value, count in self.top[:MAX_DISPLAYED_TOP_VALUES]],
            "numbers": numbers and numbers.as_json() | {"negative": numbers.negative, "zero": numbers.zero},
            "times": self.times and self.times.as_json(format_timestamp),
            "lengths": self.lengths and self.lengths.as_json(),
            "order": self.order,
            "follows": [ordering._asdict() for ordering in self.follows],
            "delay_ms": self.delay and self.delay.as_json(),
        }


@dataclass(frozen=True)
class Traffic:
    """Throughput by Kafka timestamp, for a topic or an export."""

    times: Distribution
    per_second: float | None  # None if all records have one timestamp
    partitions: dict[int, int]  # record counts by partition

    def as_json(self) -> dict[str, Any]:
        partitions = {str(partition): count for partition, count in self.partitions.items()}
        return {"per_second": self.per_second, "partitions": partitions, "times": self.times.as_json(format_timestamp)}


@dataclass(frozen=True)
class Profile:
    source: str
    records: int  # including tombstones and undecodable records
    tombstones: int
    undecodable: int
    undecodable_examples: list[tuple[str, str]]  # position and reason
    fields: dict[str, FieldProfile]  # by path, each parent before its members
    envelope: dict[str, FieldProfile]  # $key and $headers.NAME
    all_text: bool  # as in CSV: types are inferred by parsing cells, and every cell is also a valid string
    sizes: Distribution | None  # of record values in bytes, if the source provides raw bytes
    traffic: Traffic | None
    sampled_from: int | None  # the topic's offset count, if only a sample was read
    left_out: list[str]  # a message for each limit that was reached

    @property
    def readable_count(self) -> int:
        return self.records - self.tombstones - self.undecodable

    def as_json(self) -> dict[str, Any]:
        attribute_names = ("source", "records", "sampled_from", "tombstones", "undecodable")
        examples = [{"position": position, "message": reason} for position, reason in self.undecodable_examples]
        return {
            "version": VERSION,
            **{name: getattr(self, name) for name in attribute_names},
            "undecodable_examples": examples,
            "sizes": self.sizes and self.sizes.as_json(),
            "traffic": self.traffic and self.traffic.as_json(),
            "fields": {name: field_profile.as_json() for name, field_profile in (self.fields | self.envelope).items()},
            "left_out": self.left_out,
        }


def to_int_if_integral(value: float, is_integer: bool) -> float:
    return int(value) if is_integer and abs(value) < 2**53 else value


def format_timestamp(timestamp_ms: float) -> str:
    """Clamps to the years 1 to 9999, since a Kafka timestamp can be any 64-bit integer."""
    try:
        return format_iso_time(min(timestamp_ms, _MAX_TIMESTAMP_MS))
    except ValueError, OverflowError, OSError:
        return "0001-01-01T00:00:00Z"
