"""Converts a formula's result to the representation that its field has in a record. Nothing is rounded."""

from datetime import date, datetime
from decimal import Decimal
from fractions import Fraction
from typing import Any

from streamdq.core.decimals import EXACT_CONTEXT, parse_float, to_decimal
from streamdq.core.diff import is_equal_number, is_number
from streamdq.core.fieldtypes import (
    INTEGER_LIMIT,
    NANOSECONDS_PER_UNIT,
    DecimalType,
    FieldType,
    IntegerType,
    TimestampType,
)
from streamdq.core.formats.base import Unwritable
from streamdq.core.patch import EpochInteger
from streamdq.core.timestamps import create_datetime

_DAY_NANOSECONDS = 86_400 * 10**9


def convert_result(field_type: FieldType, result: Any, old_value: Any) -> Any:
    """Raises `Unwritable` if the field cannot hold `result` exactly."""
    if type(result) is str and isinstance(field_type, TimestampType) and isinstance(old_value, date):
        if (epoch_ns := field_type.to_nanoseconds(result)) is None:
            raise Unwritable("the result is not an ISO 8601 timestamp")
        result = create_datetime(epoch_ns)  # the schema stores a time, not text
    if result is None or type(result) in (str, bool):
        return result
    if type(result) is Fraction:
        raise Unwritable("the result has no finite decimal form; use round()")
    if isinstance(field_type, TimestampType):
        return _convert_timestamp(field_type, result, old_value)
    if isinstance(field_type, IntegerType):
        if (integer := field_type.convert(result)) is None:
            raise Unwritable("the result has a fraction, or over 38 digits; use round()")
        return integer
    if isinstance(field_type, DecimalType):
        if field_type.convert(result) is None:
            raise Unwritable(f"the result has more digits than a decimal of scale {field_type.scale}; use round()")
        if field_type.quoted and not is_number(old_value):
            return _format_decimal(field_type, to_decimal(result), old_value)
    return _convert_number(result, old_value) if is_number(result) else result


def is_unchanged(field_type: FieldType, old_value: Any, new_value: Any) -> bool:
    """Whether `old_value` is of the field's type and equals `new_value`, so that it keeps its spelling."""
    if old_value is None or new_value is None:
        return old_value is new_value
    if type(old_value) is type(new_value) and (old_value == new_value or type(old_value) in (int, float)):
        return bool(old_value == new_value)
    if is_number(old_value) and is_number(new_value):
        return is_equal_number(old_value, new_value)
    convert = field_type.to_nanoseconds if isinstance(field_type, TimestampType) else field_type.convert
    return (converted_value := convert(old_value)) is not None and bool(converted_value == convert(new_value))


def _convert_number(number: float | Decimal, old_value: Any) -> float | Decimal:
    """Return the type that decoding would give: a Decimal only for digits that a float cannot hold."""
    if type(number) is float:
        return number
    if -INTEGER_LIMIT < number < INTEGER_LIMIT and number == (integer := int(number)):
        return float(integer) if type(old_value) is float and abs(integer) < 10**15 else integer
    return parse_float(str(number))


def _format_decimal(field_type: DecimalType, number: Decimal, old_value: Any) -> str:
    """Keep at least as many digits after the point as the old text has, or the field's scale if it exceeded that."""
    old_digits = old_value.partition(".")[2] if type(old_value) is str else ""
    if field_type.convert(old_value) is None:
        old_digits = old_digits[: field_type.scale]
    digit_count = max(
        len(old_digits) * old_digits.isdecimal(), -int(number.normalize(EXACT_CONTEXT).as_tuple().exponent)
    )
    return f"{number:.{digit_count}f}"


def _convert_timestamp(field_type: TimestampType, result: Any, old_value: Any) -> Any:
    unit = field_type.unit
    if unit and is_number(result):
        exact_ns = EXACT_CONTEXT.multiply(to_decimal(result), NANOSECONDS_PER_UNIT[unit])
        if exact_ns != exact_ns.to_integral_value():
            raise Unwritable("the result has a fraction of a nanosecond; use round()")
    if (epoch_ns := field_type.to_nanoseconds(result)) is None:
        raise Unwritable("the result is outside the years 1 to 9999")
    timestamp = create_datetime(epoch_ns)
    if unit is None or isinstance(old_value, date):
        has_only_date = type(old_value) is date or (type(old_value) is str and len(old_value) == len("2026-01-01"))
        return timestamp.date() if has_only_date and not epoch_ns % _DAY_NANOSECONDS else timestamp
    return _convert_to_epoch(
        timestamp, epoch_ns, unit, field_type.parse(old_value) if type(old_value) is str else old_value
    )


def _convert_to_epoch(timestamp: datetime, epoch_ns: int, unit: str, old_value: Any) -> float | Decimal:
    """A fraction of the unit is written only where the record already has a number with a point."""
    count, remainder_ns = divmod(epoch_ns, NANOSECONDS_PER_UNIT[unit])
    if not remainder_ns:
        return EpochInteger(count, timestamp) if old_value is None else count
    if type(old_value) not in (float, Decimal):
        raise Unwritable(f"the result is finer than the field's unit, {unit}; apply floor() to its number in that unit")
    return _convert_number(EXACT_CONTEXT.divide(epoch_ns, NANOSECONDS_PER_UNIT[unit]), old_value)
