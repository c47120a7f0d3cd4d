"""Kernels that convert between epoch seconds, calendar dates and text."""

import re
from collections.abc import Callable
from fractions import Fraction
from operator import ge, lt

import numpy as np
import polars as pl

from streamdq.core.batch import Mask
from streamdq.core.errors import ConfigError
from streamdq.core.fieldtypes import MAX_TIMESTAMP_NS, MIN_TIMESTAMP_NS, TimestampType
from streamdq.core.sql.nodes import PartialResult
from streamdq.core.sql.rationals import Rationals
from streamdq.core.sql.vectors import CALENDAR_INTERVAL, INTERVAL, Scalar, SqlType, compare_values

DAY_SECONDS = 86_400
SECOND_MICROSECONDS, SECOND_NANOSECONDS = 10**6, 10**9
DATE_FORMAT = "%Y-%m-%d"
_MIN_SECONDS, _END_SECONDS = MIN_TIMESTAMP_NS // SECOND_NANOSECONDS, MAX_TIMESTAMP_NS // SECOND_NANOSECONDS + 1
_MAX_MONTHS = 120_000
_MAX_NANOSECOND_SERIES_SECONDS = 2**63 // SECOND_NANOSECONDS

_TIME_PATTERN = re.compile(r"([0-9]{1,9}):([0-5][0-9])(?::([0-5][0-9](?:\.[0-9]{1,9})?))?")
_INTERVAL_PART_PATTERN = re.compile(r"[\s,]*([+-]?)\s*(?:([0-9]+:[0-9:.]+)|([0-9]{1,20}(?:\.[0-9]{1,20})?)\s*([a-z]+))")
_MONTHS_AND_SECONDS_BY_UNIT = {
    name: (months, Fraction(seconds))
    for names, months, seconds in [
        ("ns nanosecond nanoseconds", 0, "1e-9"),
        ("us microsecond microseconds", 0, "1e-6"),
        ("ms millisecond milliseconds", 0, "1e-3"),
        ("s sec secs second seconds", 0, "1"),
        ("m min mins minute minutes", 0, "60"),
        ("h hr hrs hour hours", 0, "3600"),
        ("d day days", 0, "86400"),
        ("w week weeks", 0, "604800"),
        ("mo mon mons month months", 1, "0"),
        ("q quarter quarters", 3, "0"),
        ("y yr yrs year years", 12, "0"),
    ]
    for name in names.split()
}
INTERVAL_UNITS = _MONTHS_AND_SECONDS_BY_UNIT.keys()


def parse_interval(text: str) -> tuple[SqlType, Scalar] | None:
    """Parse text such as `1 day 2 hours`, `1h30m` or `01:30:00` to a constant's type and value."""
    text, offset, months, seconds = text.strip().lower(), 0, Fraction(0), Fraction(0)
    while part := _INTERVAL_PART_PATTERN.match(text, offset):
        sign, offset = -1 if part[1] == "-" else 1, part.end()
        if part[4] in INTERVAL_UNITS:
            unit_months, unit_seconds = _MONTHS_AND_SECONDS_BY_UNIT[part[4]]
            months += sign * Fraction(part[3]) * unit_months
            seconds += sign * Fraction(part[3]) * unit_seconds
        elif (nanoseconds := _parse_time_nanoseconds(part[2] or "")) is not None:
            seconds += Fraction(sign * nanoseconds, SECOND_NANOSECONDS)
        else:
            return None
    if not text or offset < len(text) or not months.is_integer() or abs(months) > _MAX_MONTHS:
        return None
    return (CALENDAR_INTERVAL, (int(months), seconds)) if months else (INTERVAL, seconds)


def parse_timestamps(texts: pl.Series) -> PartialResult:
    return _parse_each_text(TimestampType().to_nanoseconds, texts)


def parse_dates(texts: pl.Series) -> PartialResult:
    seconds, error_mask = parse_with_format(texts, DATE_FORMAT)
    return PartialResult(seconds, error_mask | ~texts.str.contains(r"^\s*[0-9]{4}").to_numpy())  # `%Y` accepts `26`


def parse_times(texts: pl.Series) -> PartialResult:
    seconds, error_mask = _parse_each_text(_parse_time_nanoseconds, texts)
    return PartialResult(seconds, error_mask | compare_values(ge, seconds, DAY_SECONDS))


def parse_with_format(texts: pl.Series, time_format: str) -> PartialResult:
    microseconds = texts.str.to_datetime(time_format, time_unit="us", strict=False).to_physical()
    seconds = Rationals.from_series(microseconds, SECOND_MICROSECONDS)
    if re.search(r"%\.?9?f|%\+", time_format):
        # Nanoseconds wrap outside the years 1677 to 2262. Their difference from the microseconds wraps back.
        nanoseconds = texts.str.to_datetime(time_format, time_unit="ns", strict=False).to_physical()
        seconds += Rationals.from_series(nanoseconds - microseconds * 1000) / SECOND_NANOSECONDS
    return PartialResult(seconds, microseconds.is_null().to_numpy() | is_outside_calendar(seconds))


def format_with_format(seconds: Rationals, time_format: str) -> PartialResult:
    error_mask = is_outside_calendar(seconds)
    microseconds = (seconds * SECOND_MICROSECONDS).to_int64(_END_SECONDS * SECOND_MICROSECONDS)
    texts = pl.Series(microseconds).cast(pl.Datetime("us", "UTC")).dt.to_string(time_format)
    if (has_nanoseconds := ~(seconds * SECOND_MICROSECONDS % 1).is_zero()).any():
        nanoseconds = pl.Series((seconds * SECOND_NANOSECONDS).to_int64()).cast(pl.Datetime("ns", "UTC"))
        has_nanoseconds &= compare_values(lt, abs(seconds), _MAX_NANOSECOND_SERIES_SECONDS)
        texts = nanoseconds.dt.to_string(time_format).zip_with(pl.Series(has_nanoseconds), texts)
    return PartialResult(texts, error_mask)


def format_with_fraction(seconds: Rationals, time_format: str) -> PartialResult:
    """Append the fraction of a second, without trailing zeros."""
    texts, error_mask = format_with_format(seconds.round_down(), time_format)
    digits = pl.Series((seconds % 1 * SECOND_NANOSECONDS).to_int64()).cast(pl.String).str.zfill(9)
    return PartialResult(texts + ("." + digits).str.strip_chars_end("0").str.strip_suffix("."), error_mask)


def check_time_format(time_format: str) -> str:
    try:
        format_with_format(Rationals.from_operand(0), time_format)
    except pl.exceptions.PolarsError:
        raise ConfigError(f"SQL: '{time_format}' is not a time format, such as '%Y-%m-%d %H:%M:%S'") from None
    return time_format


def prepare_parse_format(time_format: str) -> str:
    """Read `.%f` as a fraction of a second, as Python does. Polars would read `.9` as 9 nanoseconds."""
    time_format = re.sub(r"%%|\.%f", lambda part: "%.f" if part[0] == ".%f" else part[0], time_format)
    if "%f" in re.findall("%.", time_format):
        raise ConfigError("SQL: in a time format, write '.%f' for a fraction, or '%3f' or '%6f' for digits alone")
    check_time_format(time_format.replace("%#z", "%z"))  # that directive can only parse
    try:
        parse_with_format(pl.Series([""]), time_format)
    except pl.exceptions.PolarsError as error:
        raise ConfigError(f"SQL: the time format '{time_format}': {str(error).splitlines()[0]}") from None
    return time_format


def apply_to_dates(function: Callable[[pl.Series], pl.Series], seconds: Rationals) -> PartialResult:
    """Apply `function` to the date of each timestamp. It returns integers, or dates, which become epoch days."""
    days = (seconds / DAY_SECONDS).to_int64(_END_SECONDS // DAY_SECONDS)
    results = function(pl.Series(days).cast(pl.Date)).to_physical()
    return PartialResult(Rationals.from_series(results), is_outside_calendar(seconds))


def add_calendar_interval(seconds: Rationals, interval: tuple[int, Fraction], sign: int = 1) -> PartialResult:
    """A day that the resulting month lacks becomes its last day."""
    days, error_mask = apply_to_dates(lambda dates: dates.dt.offset_by(f"{sign * interval[0]}mo"), seconds)
    return PartialResult(days * DAY_SECONDS + seconds % DAY_SECONDS + sign * interval[1], error_mask)


def truncate_to_date(seconds: Rationals) -> Rationals:
    return (seconds / DAY_SECONDS).round_down() * DAY_SECONDS


def is_outside_calendar(seconds: Rationals) -> Mask:
    return compare_values(lt, seconds, _MIN_SECONDS) | compare_values(ge, seconds, _END_SECONDS)


def _parse_time_nanoseconds(text: str) -> int | None:
    if not (parts := _TIME_PATTERN.fullmatch(text)):
        return None
    return int((int(parts[1]) * 3600 + int(parts[2]) * 60 + Fraction(parts[3] or 0)) * SECOND_NANOSECONDS)


def _parse_each_text(parse: Callable[[str], int | None], texts: pl.Series) -> PartialResult:
    nanoseconds = [parse(text.strip()) for text in texts.to_list()]
    seconds = Rationals.from_integers([value or 0 for value in nanoseconds], SECOND_NANOSECONDS)
    return PartialResult(seconds, np.array([value is None for value in nanoseconds]))
