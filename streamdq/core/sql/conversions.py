"""Conversions between types, and which of them apply without a cast."""

from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from functools import partial

import numpy as np
import polars as pl

from streamdq.core.decimals import parse_number, to_decimal
from streamdq.core.errors import ConfigError
from streamdq.core.fieldtypes import NANOSECONDS_PER_UNIT, TimeUnit
from streamdq.core.sql import calendars
from streamdq.core.sql.calendars import DATE_FORMAT, DAY_SECONDS, SECOND_NANOSECONDS
from streamdq.core.sql.nodes import Constant, Kernel, Node, PartialResult, build_kernel_call, find_common_unit
from streamdq.core.sql.rationals import Rationals, convert_to_decimal, parse_ratio
from streamdq.core.sql.vectors import (
    BOOLEAN,
    CALENDAR_INTERVAL,
    DATE,
    DECIMAL,
    INTEGER,
    INTERVAL,
    NULL,
    NUMBER,
    NUMERIC_TYPES,
    TEMPORAL_TYPES,
    TEXT,
    TIME,
    TIMESTAMP,
    SqlType,
)

_TRUE_TEXTS = ["true", "tru", "tr", "t", "yes", "ye", "y", "on", "1"]
_FALSE_TEXTS = ["false", "fals", "fal", "fa", "f", "no", "n", "off", "of", "0"]
_QUOTIENT_TEXT_SCALE = 20  # the digits after the point in the text of a decimal that never ends


def _parse_booleans(texts: pl.Series) -> PartialResult:
    words = texts.str.strip_chars().str.to_lowercase()
    is_true = words.is_in(_TRUE_TEXTS).to_numpy()
    return PartialResult(is_true, ~(is_true | words.is_in(_FALSE_TEXTS).to_numpy()))


def _parse_integers(texts: pl.Series) -> PartialResult:
    integers = texts.str.strip_chars().cast(pl.Int128, strict=False)
    return PartialResult(Rationals.from_series(integers), integers.is_null().to_numpy())


def _parse_decimals(texts: pl.Series) -> PartialResult:
    numbers = map(parse_number, texts.str.strip_chars().to_list())
    return PartialResult.from_ratios([None if value is None else parse_ratio(to_decimal(value)) for value in numbers])


def _format_decimals(decimals: Rationals, min_scale: int = 0) -> pl.Series:
    numbers = [convert_to_decimal(*ratio, min_scale) for ratio in decimals.iter_ratios()]
    if None in numbers:
        rounded = decimals.round_to_nearest(_QUOTIENT_TEXT_SCALE).iter_ratios()
        numbers = [number or convert_to_decimal(*ratio) for number, ratio in zip(numbers, rounded, strict=True)]
    return pl.Series([f"{number:f}" for number in numbers], dtype=pl.String)


def _format_integers(integers: Rationals) -> pl.Series:
    numerators = integers.numerators
    return pl.Series(numerators.tolist() if numerators.dtype == object else numerators, dtype=pl.Int128).cast(pl.String)


_KERNELS: dict[tuple[SqlType, SqlType], Kernel] = {
    (BOOLEAN, INTEGER): lambda flags: Rationals(flags.astype(np.int64)),
    (BOOLEAN, TEXT): lambda flags: pl.Series(flags).cast(pl.String),
    (INTEGER, DECIMAL): lambda integers: integers,
    (INTEGER, NUMBER): Rationals.to_floats,
    (INTEGER, TEXT): _format_integers,
    (INTEGER, DATE): lambda days: days * DAY_SECONDS,
    (DECIMAL, BOOLEAN): lambda decimals: ~decimals.is_zero(),
    (DECIMAL, INTEGER): Rationals.round_to_nearest,
    (DECIMAL, NUMBER): Rationals.to_floats,
    (DECIMAL, TEXT): _format_decimals,
    (NUMBER, DECIMAL): Rationals.from_floats,
    (TEXT, BOOLEAN): _parse_booleans,
    (TEXT, INTEGER): _parse_integers,
    (TEXT, DECIMAL): _parse_decimals,
    (TEXT, NUMBER): lambda texts: texts.str.strip_chars().cast(pl.Float64, strict=False).to_numpy(),
    (TEXT, DATE): calendars.parse_dates,
    (TEXT, TIMESTAMP): calendars.parse_timestamps,
    (TEXT, TIME): calendars.parse_times,
    (DATE, INTEGER): lambda seconds: (seconds / DAY_SECONDS).round_down(),
    (DATE, TEXT): partial(calendars.format_with_format, time_format=DATE_FORMAT),
    (DATE, TIMESTAMP): lambda seconds: seconds,
    (TIMESTAMP, TEXT): partial(calendars.format_with_fraction, time_format=f"{DATE_FORMAT} %H:%M:%S"),
    (TIMESTAMP, DATE): calendars.truncate_to_date,
    (TIMESTAMP, TIME): lambda seconds: seconds % DAY_SECONDS,
    (TIME, TEXT): partial(calendars.format_with_fraction, time_format="%H:%M:%S"),
}
# The conversions that need no cast. The overload with the lowest total cost applies.
_IMPLICIT_COSTS = {
    (INTEGER, DECIMAL): 1,
    (DATE, TIMESTAMP): 1,
    (DECIMAL, NUMBER): 2,
    (INTEGER, NUMBER): 3,
    (NUMBER, DECIMAL): 10,
}
_LITERAL_COST, _NUMBER_TO_TIME_COST, _TIME_TO_NUMBER_COST = 4, 20, 50
_TYPES_WITH_UNIT = (TIMESTAMP, INTERVAL)


def convert_node(node: Node, target: SqlType, unit: TimeUnit | None = None) -> Node:
    """Convert `node` as a cast does. A number stands for a time in `unit`, or else in the time's own, or in `us`."""
    source = node.type
    if source is target:
        return node
    if isinstance(node, Constant) and node.value is None:
        return Constant(target, None)
    if source is TEXT and isinstance(node, Constant):
        if (constant := _parse_literal(node, target)) is None:
            raise ConfigError(f"SQL: '{node.value}' is not {target.value}")
        return constant
    if (source, target) == (DECIMAL, TEXT):
        return build_kernel_call(TEXT, partial(_format_decimals, min_scale=node.scale), [node])
    if kernel := _KERNELS.get((source, target)):
        return build_kernel_call(target, kernel, [node])
    if node.is_day_count and target is INTERVAL:
        return build_kernel_call(INTERVAL, lambda days: days * DAY_SECONDS, [node])
    unit_seconds = Fraction(NANOSECONDS_PER_UNIT[node.unit or unit or "us"], SECOND_NANOSECONDS)
    if source is DECIMAL and target in _TYPES_WITH_UNIT:
        return replace(build_kernel_call(target, lambda counts: counts * unit_seconds, [node]), unit=unit)
    if source in _TYPES_WITH_UNIT and target is DECIMAL:
        return build_kernel_call(DECIMAL, lambda seconds: seconds / unit_seconds, [node])
    if source is BOOLEAN and target in NUMERIC_TYPES:
        return convert_node(convert_node(node, INTEGER), target)
    is_numeric_source = source in NUMERIC_TYPES and target in (BOOLEAN, INTEGER, TEXT, *_TYPES_WITH_UNIT)
    if is_numeric_source or (source in _TYPES_WITH_UNIT and target in NUMERIC_TYPES):
        return convert_node(convert_node(node, DECIMAL), target, unit)
    raise ConfigError(f"SQL cannot cast {source.value} to {target.value}")


def compute_conversion_cost(node: Node, target: SqlType, operands: Sequence[Node]) -> int | None:
    """Return the cost of converting `node`, one of `operands`, without a cast, or None if that needs a cast."""
    source = node.type
    if source in (target, NULL):
        return 0
    if isinstance(node, Constant):
        if source is TEXT:
            return _LITERAL_COST if node.value is None or _parse_literal(node, target) else None
        if (source, target) == (INTEGER, BOOLEAN) and node.value in (0, 1):
            return _LITERAL_COST if any(operand.type is BOOLEAN for operand in operands) else None
    if source is TEXT and target in (DATE, TIMESTAMP, TIME):
        return _LITERAL_COST if any(operand.type in TEMPORAL_TYPES for operand in operands) else None
    if node.is_day_count and target in _TYPES_WITH_UNIT:
        return _NUMBER_TO_TIME_COST if target is INTERVAL else None
    if source in NUMERIC_TYPES and target in _TYPES_WITH_UNIT:
        return _NUMBER_TO_TIME_COST if find_common_unit(operands) else None
    if source in _TYPES_WITH_UNIT and target is DECIMAL:
        has_text = any(operand.type is TEXT for operand in operands)  # `'2026'` must not become an epoch number
        return _TIME_TO_NUMBER_COST if node.unit and find_common_unit(operands) and not has_text else None
    return _IMPLICIT_COSTS.get((source, target))


def _parse_literal(text: Constant, target: SqlType) -> Constant | None:
    if target in (INTERVAL, CALENDAR_INTERVAL):
        parsed = calendars.parse_interval(str(text.value))
        return Constant(*parsed) if parsed and parsed[0] is target else None
    kernel = _KERNELS.get((TEXT, target))
    result = kernel and build_kernel_call(target, kernel, [text])
    return result if isinstance(result, Constant) else None
