"""Field types: the decoded values that each accepts, and their representation as a Polars column."""

from streamdq.core.fieldtypes.base import INTEGER_LIMIT, FieldType, TypeName, compute_null_mask
from streamdq.core.fieldtypes.basic import BooleanType, ListType, ObjectType, StringType
from streamdq.core.fieldtypes.numbers import DECIMAL_PRECISION, DEFAULT_SCALE, DecimalType, IntegerType, NumberType
from streamdq.core.fieldtypes.timestamp import (
    MAX_TIMESTAMP_NS,
    MIN_TIMESTAMP_NS,
    NANOSECONDS_PER_UNIT,
    TimestampType,
    TimeUnit,
)
from streamdq.core.fieldtypes.untyped import AnyType, JsonIdType, MixedType, NumberIdType

__all__ = [
    "DECIMAL_PRECISION",
    "DEFAULT_SCALE",
    "INTEGER_LIMIT",
    "MAX_TIMESTAMP_NS",
    "MIN_TIMESTAMP_NS",
    "NANOSECONDS_PER_UNIT",
    "AnyType",
    "BooleanType",
    "DecimalType",
    "FieldType",
    "IntegerType",
    "JsonIdType",
    "ListType",
    "MixedType",
    "NumberIdType",
    "NumberType",
    "ObjectType",
    "StringType",
    "TimeUnit",
    "TimestampType",
    "TypeName",
    "compute_null_mask",
    "create_field_type",
]


def create_field_type(
    name: str, unit: TimeUnit | None = None, scale: int = DEFAULT_SCALE, *, quoted: bool = False
) -> FieldType:
    if name == "decimal":
        return DecimalType(scale, quoted)
    if name == "timestamp":
        return TimestampType(unit)
    field_types = (StringType(), IntegerType(), NumberType(), BooleanType(), ListType(), ObjectType(), AnyType())
    return next(field_type for field_type in field_types if field_type.name == name)
