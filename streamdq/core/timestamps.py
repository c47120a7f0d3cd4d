"""Timestamps to the nanosecond: a `datetime` that stores them, and the grammar of timestamp text."""

import operator
import re
from collections.abc import Callable
from datetime import date, datetime, timedelta, tzinfo
from typing import Any, override

import polars as pl

from streamdq.core.units import EPOCH

_MICROSECOND = timedelta(microseconds=1)
_NAIVE_EPOCH = EPOCH.replace(tzinfo=None)
# `fromisoformat` alone accepts any separator, hour 24, minute 60 in an offset, and other text before the offset.
_TIMESTAMP_PATTERN = re.compile(
    r"""
    \d\d\d\d (?: -\d\d-\d\d | \d\d\d\d | -W\d\d-\d | W\d\d\d | -?W\d\d\Z | -?(?P<day_of_year>\d\d\d) )
    (?: [Tt\ ] (?:[01]\d|2[0-3])
        (?: (?: :\d\d:\d\d | \d\d\d\d ) (?: [.,]\d{1,6}+ (?P<nanoseconds>\d*+) |) | :?\d\d |)
        (?: (?P<space>\ ?) (?: [Zz] | [+-]\d\d (?: :[0-5]\d (?: :[0-5]\d |) | [0-5]\d (?: [0-5]\d |) |) ) |)
    |)
    """,
    re.VERBOSE | re.ASCII,
)
# The part of that grammar that Polars parses identically, in years whose nanoseconds fit in 64 bits.
_COMMON_FORM_PATTERN = (
    r"^(?:19|20|21)[0-9]{2}-[0-9]{2}-[0-9]{2}"
    r"(?:[Tt ](?:[01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](?:[.][0-9]{1,9})?"
    r"(?:[Zz]|[+-](?:[01][0-9]|2[0-3]):?[0-5][0-9])?)?$"
)


def _build_comparison(compare: Callable[[Any, Any], bool]) -> Callable[[Any, Any], Any]:
    def compare_datetimes(left: NanosecondDatetime, right: Any) -> Any:
        if not isinstance(right, datetime):
            return NotImplemented
        return compare((_truncate(left), left.nanosecond), (_truncate(right), _get_remainder(right)))

    return compare_datetimes


class NanosecondDatetime(datetime):
    """A `datetime` with 1 to 999 further nanoseconds. With `nanosecond=0`, the constructor returns a `datetime`.

    The difference of two is a `timedelta`, which omits the nanoseconds.
    """

    __slots__ = ("nanosecond",)
    nanosecond: int

    def __new__(cls, *args: Any, nanosecond: int = 0, **kwargs: Any) -> datetime:  # type: ignore[misc]
        if not 0 <= nanosecond <= 999:
            raise ValueError(f"nanosecond must be from 0 to 999, not {nanosecond}")
        if not nanosecond:
            return datetime(*args, **kwargs)
        timestamp = super().__new__(cls, *args, **kwargs)
        timestamp.nanosecond = nanosecond
        return timestamp

    __eq__, __ne__ = _build_comparison(operator.eq), _build_comparison(operator.ne)
    __lt__, __le__ = _build_comparison(operator.lt), _build_comparison(operator.le)
    __gt__, __ge__ = _build_comparison(operator.gt), _build_comparison(operator.ge)

    @override
    def __hash__(self) -> int:
        return hash((_truncate(self), self.nanosecond))

    @override
    def __reduce_ex__(self, protocol: Any) -> Any:
        return _add_remainder, (_truncate(self), self.nanosecond)

    @override
    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, nanosecond={self.nanosecond})"

    @override
    def __add__(self, other: timedelta) -> Any:
        return _add_remainder(_truncate(self) + other, self.nanosecond)

    __radd__ = __add__

    @override
    def __sub__(self, other: Any) -> Any:
        return self + -other if isinstance(other, timedelta) else super().__sub__(other)

    @override
    def replace(self, *args: Any, **changes: Any) -> Any:
        """Setting `microsecond` also clears `nanosecond`, so that `replace(microsecond=0)` gives a whole second."""
        nanosecond = changes.pop("nanosecond", 0 if "microsecond" in changes else self.nanosecond)
        return _add_remainder(_truncate(self).replace(*args, **changes), nanosecond)

    __replace__ = replace

    @override
    def astimezone(self, tz: tzinfo | None = None) -> Any:
        return _add_remainder(_truncate(self).astimezone(tz), self.nanosecond)

    @override
    def isoformat(self, sep: str = "T", timespec: str = "auto") -> str:
        if timespec != "auto":
            return super().isoformat(sep, timespec)
        text = super().isoformat(sep, "microseconds")
        return f"{text[:26]}{self.nanosecond:03}{text[26:]}"


def create_datetime(epoch_ns: int) -> datetime:
    """Return the time in UTC. Raises OverflowError outside the years 1 to 9999."""
    microseconds, nanosecond = divmod(epoch_ns, 1000)
    timestamp = EPOCH + _MICROSECOND * microseconds
    return _add_remainder(timestamp, nanosecond) if nanosecond else timestamp


def get_epoch_ns(timestamp: datetime) -> int:
    """A `timestamp` without a time zone is in UTC."""
    elapsed = timestamp - (EPOCH if timestamp.tzinfo else _NAIVE_EPOCH)
    return elapsed // _MICROSECOND * 1000 + _get_remainder(timestamp)


def parse_epoch_ns(text: str) -> int | None:
    """Parse ISO 8601 text, or return None. The default zone is UTC, and digits below a nanosecond are dropped."""
    if (match := _TIMESTAMP_PATTERN.fullmatch(text)) is None:
        return None
    day_of_year, nanoseconds, space = match.groups()
    if space:
        text = text[: match.start("space")] + text[match.end("space") :]
    try:
        if day_of_year:
            text = _parse_ordinal_date(int(text[:4]), int(day_of_year)).isoformat() + text[match.end("day_of_year") :]
        timestamp = datetime.fromisoformat(text.upper())
    except ValueError:
        return None
    elapsed = timestamp - (EPOCH if timestamp.tzinfo else _NAIVE_EPOCH)
    epoch_ns = (elapsed.days * 86_400 + elapsed.seconds) * 10**9 + elapsed.microseconds * 1000
    return epoch_ns + int(nanoseconds[:3].ljust(3, "0")) if nanoseconds else epoch_ns


def parse_common_timestamps(texts: pl.Series) -> pl.Series:
    """A faster `parse_epoch_ns` for RFC 3339 with an optional zone or time. Text in any other form gives null."""
    text = pl.first()
    zone_suffix = pl.when(text.str.contains("(?:[Zz]|[+-][0-9]{2}:?[0-9]{2})$")).then(pl.lit("")).otherwise(pl.lit("Z"))
    suffix = pl.when(text.str.len_bytes() == len("2026-01-01")).then(pl.lit("T00:00:00Z")).otherwise(zone_suffix)
    complete_text = pl.when(text.str.contains(_COMMON_FORM_PATTERN)).then(text + suffix)
    timestamps = complete_text.str.to_datetime("%+", time_unit="ns", time_zone="UTC", strict=False, cache=False)
    return texts.to_frame().select_seq(timestamps.to_physical()).to_series()


def encode_datetime(value: Any, fallback: Callable[[Any], Any] | None = None) -> Any:
    """An `enc_hook` for msgspec, which rejects subclasses of `datetime`. `fallback` encodes any other `value`."""
    if type(value) is NanosecondDatetime:
        return value.isoformat().replace("+00:00", "Z")
    if fallback is None:
        raise TypeError(f"{type(value).__name__} has no JSON form")
    return fallback(value)


def _parse_ordinal_date(year: int, day_of_year: int) -> date:
    day = date.fromordinal(date(year, 1, 1).toordinal() + day_of_year - 1)
    if day.year != year:
        raise ValueError(f"the year {year} has no day {day_of_year}")
    return day


def _get_remainder(timestamp: datetime) -> int:
    return getattr(timestamp, "nanosecond", 0)


def _truncate(timestamp: datetime) -> datetime:
    return datetime.combine(timestamp.date(), timestamp.timetz())


def _add_remainder(timestamp: datetime, nanosecond: int) -> datetime:
    date_fields = timestamp.year, timestamp.month, timestamp.day
    time_fields = timestamp.hour, timestamp.minute, timestamp.second, timestamp.microsecond
    return NanosecondDatetime(*date_fields, *time_fields, timestamp.tzinfo, fold=timestamp.fold, nanosecond=nanosecond)
