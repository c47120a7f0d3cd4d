"""Rules on a value's presence, type, range and length."""

from decimal import Decimal
from math import ceil, floor
from operator import ge, le
from typing import Annotated, Any, ClassVar, get_args, override

import polars as pl
from pydantic import Field, StrictBool, StrictInt, WithJsonSchema

from streamdq.core.errors import ConfigError
from streamdq.core.fieldtypes import AnyType, FieldType, IntegerType, TimestampType, TypeName
from streamdq.core.rules.base import Expression, Scope
from streamdq.core.table import Column, Table

_ALL_TYPES = ("any", *get_args(TypeName))
Scalar = Annotated[Any, WithJsonSchema({"type": ["string", "number", "boolean"]})]
_MAX_LISTED_CHOICES = 10


class Type(Expression):
    """The value's type. JSON values are not coerced: "12" is not an integer."""

    setting, types = TypeName, _ALL_TYPES

    def __init__(self, setting: str, scope: Scope) -> None:
        super().__init__(setting, scope)
        self.passes = ~self.column.wrong_type
        self.problem = f"not {self.column.type.noun}"


class Required(Expression):
    """The field is present and not null."""

    setting, types, dimension = StrictBool, _ALL_TYPES, "completeness"

    def __init__(self, setting: bool, scope: Scope) -> None:
        super().__init__(setting, scope)
        self.passes = self.column.value.is_not_null()
        if not isinstance(self.column.type, AnyType):  # `AnyType` has no `type` rule to report an unreachable value
            self.passes |= self.column.wrong_type

    @override
    def explain(self, table: Table, element_indices: list[int]) -> list[str]:
        return [f"{label} is required" for label in table.format_labels(self.column, element_indices)]


class _Bound(Expression):
    setting, types, dimension = Scalar, ("number", "integer", "decimal", "timestamp"), "accuracy"
    compare: ClassVar[Any]
    round_inward: ClassVar[Any]  # to the nearest integer that is within the bound
    violation_text: ClassVar[str]

    def __init__(self, setting: Any, scope: Scope) -> None:
        super().__init__(setting, scope)
        column = self.column
        bound_type, bound = _parse_constant(setting, column)
        if isinstance(bound_type, IntegerType) and type(bound) in (float, Decimal) and abs(float(bound)) < 1e39:
            bound = self.round_inward(bound)
        bound_value = pl.lit(_build_constant_series(bound, bound_type, column)).first()
        self.passes = self.compare(column.value, bound_value)
        if isinstance(bound_type, TimestampType):
            remainder_passes = self.compare(column.nanosecond_remainder, (bound_type.to_nanoseconds(bound) or 0) % 1000)
            self.passes = pl.when(column.value == bound_value).then(remainder_passes).otherwise(self.passes)
        self.problem = f"{self.violation_text} of {setting}"

    @classmethod
    @override
    def assumed_type(cls, setting: Any) -> str:
        is_number = type(setting) is str and setting.isdigit()  # such as 20260301 from the environment
        return "number" if is_number or TimestampType().convert(setting) is None else "timestamp"


class Min(_Bound):
    """The lowest number or earliest timestamp allowed."""

    compare, round_inward, violation_text = ge, ceil, "below the minimum"


class Max(_Bound):
    """The highest number or latest timestamp allowed."""

    compare, round_inward, violation_text = le, floor, "above the maximum"


class _LengthBound(Expression):
    setting, types = Annotated[StrictInt, Field(ge=0, lt=2**31)], ("string", "list")
    compare: ClassVar[Any]
    violation_text: ClassVar[str]

    def __init__(self, setting: int, scope: Scope) -> None:
        super().__init__(setting, scope)
        value, is_list = self.column.value, self.column.type.name == "list"
        self.passes = self.compare(value.struct.field("length") if is_list else value.str.len_chars(), setting)
        unit = "item" if is_list else "character"
        self.problem = f"{self.violation_text} than {setting} {unit}{'s' * (setting != 1)}"


class MinLength(_LengthBound):
    """The minimum number of characters in a string, or of items in a list."""

    compare, violation_text = ge, "shorter"


class MaxLength(_LengthBound):
    """The maximum number of characters in a string, or of items in a list."""

    compare, violation_text = le, "longer"


class OneOf(Expression):
    """The values allowed."""

    setting = Annotated[list[Scalar], Field(min_length=1)]
    types = ("string", "integer", "number", "decimal", "boolean")

    def __init__(self, setting: list[Any], scope: Scope) -> None:
        super().__init__(setting, scope)
        choices = [_parse_constant(choice, self.column)[1] for choice in setting]
        allowed = pl.concat(
            [_build_constant_series(choice, self.column.type, self.column) for choice in choices], rechunk=True
        )
        self.passes = self.column.value.is_in(allowed.implode())
        if len(setting) <= _MAX_LISTED_CHOICES and not self.column.sensitive:
            self.problem = f"not one of {', '.join(map(str, setting))}"
        else:
            self.problem = f"not one of the {len(setting)} allowed values"

    @classmethod
    @override
    def assumed_type(cls, setting: list[Any]) -> str:
        if all(type(choice) is int for choice in setting):
            return "integer"
        return {bool: "boolean", int: "number", float: "number", Decimal: "number"}.get(type(setting[0]), "string")


class NotOneOf(Expression):
    """The values denied."""

    setting, types = OneOf.setting, OneOf.types

    def __init__(self, setting: list[Any], scope: Scope) -> None:
        super().__init__(setting, scope)
        self.passes, self.problem = ~OneOf(setting, scope).passes, "which is denied"

    @classmethod
    @override
    def assumed_type(cls, setting: list[Any]) -> str:
        """Unlike allowed integers, denied ones do not exclude fractions. Only `integer` tells large ones apart."""
        type_name = OneOf.assumed_type(setting)
        return "number" if type_name == "integer" and max(map(abs, setting)) < 2**53 else type_name


def _parse_constant(setting: Any, column: Column) -> tuple[FieldType, Any]:
    """Return the type that reads `setting` as a value of `column`, and `setting` as a decoded value."""
    if setting is None:
        raise ConfigError("null is not allowed here: a missing or null value fails only 'required'")
    if isinstance(setting, str):  # quoted, or taken from the environment
        setting = column.type.parse(setting)
    is_timestamp_text = isinstance(column.type, TimestampType) and isinstance(setting, str)
    return TimestampType() if is_timestamp_text else column.type, setting


def _build_constant_series(setting: Any, field_type: FieldType, column: Column) -> pl.Series:
    """Convert `setting` to a one-element series of the type of `column`."""
    series, _ = field_type.read_values([setting])
    if series.has_nulls():
        hint = "; put it in quotes" if field_type.name == "string" else ""
        raise ConfigError(f"{column.path} is {column.type.noun}, but {column.show(setting)} is not{hint}")
    return series
