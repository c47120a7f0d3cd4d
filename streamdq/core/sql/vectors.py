"""The SQL types, and a column of values of each."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from fractions import Fraction
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from streamdq.core.batch import IntArray, Mask
from streamdq.core.sql.rationals import FloatArray, Rationals


class SqlType(Enum):
    """A value is the type's noun in messages. Where several types fit an expression, the first applies."""

    NULL = "null"  # the literal, which converts to any type
    BOOLEAN = "a boolean"
    INTEGER = "an integer"
    DECIMAL = "a decimal"  # any exact fraction
    NUMBER = "a number"  # a finite 64-bit float
    TEXT = "text"
    DATE = "a date"  # the epoch seconds of its midnight
    TIMESTAMP = "a timestamp"  # epoch seconds
    TIME = "a time of day"  # seconds since midnight
    INTERVAL = "an interval"  # seconds
    CALENDAR_INTERVAL = "an interval with months"  # only a constant: a pair of months and seconds
    LIST = "a list"  # its length
    OBJECT = "an object"  # only its presence


NULL, BOOLEAN, INTEGER, DECIMAL, NUMBER, TEXT, DATE, TIMESTAMP, TIME, INTERVAL, CALENDAR_INTERVAL, LIST, OBJECT = (
    SqlType
)
NUMERIC_TYPES = (INTEGER, DECIMAL, NUMBER)
TEMPORAL_TYPES = (DATE, TIMESTAMP, TIME, INTERVAL)
ORDERED_TYPES = (BOOLEAN, *NUMERIC_TYPES, TEXT, *TEMPORAL_TYPES)

# BOOLEAN and OBJECT are masks, NUMBER is floats, TEXT is a series, and the other types are rationals.
type Values = Mask | FloatArray | pl.Series | Rationals
type Scalar = bool | float | str | Fraction | tuple[int, Fraction] | None

NO_ROWS = np.zeros(1, bool)
_NULL_PLACEHOLDERS: dict[SqlType, Scalar] = {BOOLEAN: False, OBJECT: False, NUMBER: 0.0, TEXT: ""}


@dataclass(slots=True, eq=False)
class Vector:
    """Each array has one element for each row, or one for all rows. It is never empty.

    A row that is null or an error still holds a valid value, so a kernel need not treat it specially.
    """

    values: Any  # `Values`, which the checked types narrow
    null_mask: Mask
    error_mask: Mask

    @classmethod
    def from_scalar(cls, sql_type: SqlType, scalar: Scalar) -> Vector:
        values: Values
        match _NULL_PLACEHOLDERS.get(sql_type) if scalar is None else scalar:
            case str(text):
                values = pl.Series([text], dtype=pl.String)
            case bool(value) | float(value):
                values = np.array([value])
            case other:
                values = Rationals.from_operand(other if isinstance(other, Fraction) else 0)
        return cls(values, np.array([scalar is None]), NO_ROWS)

    def to_scalar(self) -> Scalar:
        if self.null_mask.item():
            return None
        return Fraction(*next(self.values.iter_ratios())) if isinstance(self.values, Rationals) else self.values.item()

    def take_rows(self, indices: IntArray) -> Vector:
        """Valid for a field's vector, which has a value for each row."""
        values = self.values.take_rows(indices) if isinstance(self.values, Rationals) else self.values[indices]
        null_mask, error_mask = (mask if mask is NO_ROWS else mask[indices] for mask in self.masks)
        return Vector(values, null_mask, error_mask)

    @property
    def masks(self) -> tuple[Mask, Mask]:
        return self.null_mask, self.error_mask

    @property
    def true_mask(self) -> Mask:
        return np.asarray(self.values & ~self.null_mask)

    @property
    def false_mask(self) -> Mask:
        return np.asarray(~(self.values | self.null_mask))


def compare_values(compare: Callable[[Any, Any], Any], left: Any, right: Any) -> Mask:
    """Apply an operator, such as `operator.lt`, to `Values` of one type."""
    if isinstance(left, Rationals):
        left, right, _ = left.align_with(right)
    result = compare(left, right)
    return result.to_numpy() if isinstance(result, pl.Series) else np.asarray(result)


def map_rows[Result](function: Callable[..., Result], *arrays: NDArray[Any] | pl.Series) -> list[Result]:
    """Call `function` with each row's Python values, where no column operation has the right semantics."""
    lists = [array.to_list() if isinstance(array, pl.Series) else array.tolist() for array in arrays]
    row_count = max(map(len, lists))
    return list(map(function, *(values * (row_count // len(values)) for values in lists), strict=True))


def select_vector(mask: Mask, if_true: Vector, if_false: Vector) -> Vector:
    """Take each row, with its error, from one of two vectors of one type."""
    left, right = if_true.values, if_false.values
    values: Values
    if isinstance(left, Rationals) and len(left.denominators) == len(right.denominators) == 1:
        left_numerators, right_numerators, denominators = left.align_with(right)
        values = Rationals(np.where(mask, left_numerators, right_numerators), denominators)
    elif isinstance(left, Rationals):
        numerators = np.where(mask, left.numerators, right.numerators)
        values = Rationals(numerators, np.where(mask, left.denominators, right.denominators))
    elif isinstance(left, pl.Series):
        values = (left if mask.item() else right) if len(mask) == 1 else left.zip_with(pl.Series(mask), right)
    else:
        values = np.where(mask, left, right)
    return Vector(values, *(np.where(mask, *masks) for masks in zip(if_true.masks, if_false.masks, strict=True)))
