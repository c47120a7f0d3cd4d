"""Functions on dates, timestamps and times of day, in UTC."""

from collections.abc import Callable, Sequence
from functools import partial

import polars as pl

from streamdq.core.errors import ConfigError, format_suggestion
from streamdq.core.sql import calendars
from streamdq.core.sql.calendars import DAY_SECONDS
from streamdq.core.sql.conversions import convert_node
from streamdq.core.sql.nodes import Constant, Kernel, Node, PartialResult
from streamdq.core.sql.overloads import Builder, ConstantParameter, Function, check_argument_count, create_builder
from streamdq.core.sql.vectors import DATE, DECIMAL, INTEGER, INTERVAL, TEXT, TIME, TIMESTAMP, SqlType

_PARSE_FORMAT = ConstantParameter(TEXT, "a time format", calendars.prepare_parse_format)
_OUTPUT_FORMAT = ConstantParameter(TEXT, "a time format", calendars.check_time_format)


def _create_date_part_builder(function: Callable[[pl.Series], pl.Series]) -> Builder:
    return create_builder(((TIMESTAMP,), INTEGER, partial(calendars.apply_to_dates, function)))


def _create_time_part_builder(result_type: SqlType, kernel: Kernel, *other_types: SqlType) -> Builder:
    return create_builder(*(((sql_type,), result_type, kernel) for sql_type in (TIMESTAMP, TIME, *other_types)))


_BUILDERS_BY_PART = {
    name: builder
    for names, builder in {
        "millennium millennia": _create_date_part_builder(lambda dates: dates.dt.millennium()),
        "century centuries c": _create_date_part_builder(lambda dates: dates.dt.century()),
        "decade decades": _create_date_part_builder(lambda dates: dates.dt.year() // 10),
        "year years y": _create_date_part_builder(lambda dates: dates.dt.year()),
        "isoyear": _create_date_part_builder(lambda dates: dates.dt.iso_year()),
        "quarter quarters": _create_date_part_builder(lambda dates: dates.dt.quarter()),
        "month months mon mons": _create_date_part_builder(lambda dates: dates.dt.month()),
        "week weeks isoweek": _create_date_part_builder(lambda dates: dates.dt.week()),
        "day days d dayofmonth": _create_date_part_builder(lambda dates: dates.dt.day()),
        "doy dayofyear": _create_date_part_builder(lambda dates: dates.dt.ordinal_day()),
        "dow dayofweek": _create_date_part_builder(lambda dates: dates.dt.weekday() % 7),
        "isodow": _create_date_part_builder(lambda dates: dates.dt.weekday()),
        "hour hours h": _create_time_part_builder(INTEGER, lambda time: (time / 3600).round_down() % 24),
        "minute minutes min mins m": _create_time_part_builder(INTEGER, lambda time: (time / 60).round_down() % 60),
        "second seconds sec secs s": _create_time_part_builder(INTEGER, lambda time: time.round_down() % 60),
        "millisecond milliseconds ms": _create_time_part_builder(DECIMAL, lambda time: time % 60 * 10**3),
        "microsecond microseconds us": _create_time_part_builder(DECIMAL, lambda time: time % 60 * 10**6),
        "nanosecond nanoseconds ns": _create_time_part_builder(DECIMAL, lambda time: time % 60 * 10**9),
        "epoch": _create_time_part_builder(DECIMAL, lambda seconds: seconds, INTERVAL),
        "time": _create_time_part_builder(TIME, lambda time: time % DAY_SECONDS),
    }.items()
    for name in names.split()
}


def _build_extraction(name: str, arguments: Sequence[Node]) -> Node:
    check_argument_count(name, arguments, [2])
    part, source = arguments
    if not isinstance(part, Constant) or not isinstance(part.value, str):
        raise ConfigError(f"SQL: {name} needs the name of a part, as in extract(hour from served_at)")
    if (build := _BUILDERS_BY_PART.get(part_name := part.value.lower())) is None:
        raise ConfigError(f"SQL: a time has no part '{part_name}'{format_suggestion(part_name, _BUILDERS_BY_PART)}")
    if source.type is INTERVAL and part_name != "epoch":
        raise ConfigError("SQL: an interval has only the part epoch, its length in seconds")
    return build(f"{name}({part_name})", [source])


def _parse_date(texts: pl.Series, time_format: str) -> PartialResult:
    seconds, error_mask = calendars.parse_with_format(texts, time_format)
    return PartialResult(calendars.truncate_to_date(seconds), error_mask)


_build_formatted_date = create_builder(((TEXT, _PARSE_FORMAT), DATE, _parse_date))


def _build_date(name: str, arguments: Sequence[Node]) -> Node:
    check_argument_count(name, arguments, [1, 2])
    return convert_node(arguments[0], DATE) if len(arguments) == 1 else _build_formatted_date(name, arguments)


FUNCTIONS = (
    Function(
        "extract date_part",
        _build_extraction,
        "extract(part from t)",
        "`epoch` (in seconds, also of an interval), `millennium`, `century`, `decade`, `year`, `isoyear`, `quarter`, "
        "`month`, `week`, `day`, `doy`, `dow`, `isodow`, `hour`, `minute`, `second`, `millisecond`, `microsecond` or "
        "`nanosecond`. The last three include the seconds",
    ),
    Function("date", _build_date, "date(x[, format])", "The date of a timestamp, or of `YYYY-MM-DD` text"),
    Function(
        "strftime",
        create_builder(
            *(((sql_type, _OUTPUT_FORMAT), TEXT, calendars.format_with_format) for sql_type in (TIMESTAMP, TIME))
        ),
        "strftime(t, format)",
        "Formats a time, with the directives of Rust's `chrono` crate, such as `%Y-%m-%d %H:%M:%S`",
    ),
    Function(
        "strptime",
        create_builder(((TEXT, _PARSE_FORMAT), TIMESTAMP, calendars.parse_with_format)),
        "strptime(s, format)",
        "Parses a timestamp. `.%f` reads a fraction of a second",
    ),
)
