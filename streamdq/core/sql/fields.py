"""Resolves field names, and reads a table's columns as vectors."""

from collections.abc import Mapping
from decimal import Decimal

import numpy as np
import polars as pl

from streamdq.core.batch import build_mask
from streamdq.core.decimals import to_decimal
from streamdq.core.diff import is_number
from streamdq.core.errors import ConfigError, format_suggestion
from streamdq.core.fieldtypes import NANOSECONDS_PER_UNIT, MixedType, StringType, TimestampType, compute_null_mask
from streamdq.core.paths import TIMESTAMP_PATH, Path
from streamdq.core.sql.calendars import SECOND_MICROSECONDS, SECOND_NANOSECONDS
from streamdq.core.sql.nodes import Field, PartialResult
from streamdq.core.sql.rationals import MICRO, Rationals, parse_ratio
from streamdq.core.sql.vectors import (
    BOOLEAN,
    DECIMAL,
    INTEGER,
    LIST,
    NO_ROWS,
    NUMBER,
    OBJECT,
    TEXT,
    TIMESTAMP,
    Values,
    Vector,
)
from streamdq.core.table import KAFKA_TIMESTAMP_COLUMN, Column, Table

_SQL_TYPES = {
    "string": TEXT,
    "integer": INTEGER,
    "decimal": DECIMAL,
    "number": NUMBER,
    "boolean": BOOLEAN,
    "timestamp": TIMESTAMP,
    "list": LIST,
    "object": OBJECT,
}


class MixedTypeError(ConfigError):
    """SQL outside the cases of `variants` names a field whose type depends on the case."""


def resolve_column(name: str, declared_columns: Mapping[Path, Column]) -> Column:
    """Return the column that `device.ip`, `"device.ip"` or `$key` refers to."""
    for path_text in (name, name.removeprefix('"').removesuffix('"')):
        try:
            column = declared_columns.get(path := Path.from_text(path_text))
        except ConfigError:
            continue
        if column and isinstance(column.type, MixedType):
            raise MixedTypeError(f"SQL names {path}, which {column.type.conflict}")
        if path.is_envelope and (column is None or column.type.name == "any"):
            text_column = Column(path, StringType(), bool(column and column.sensitive), declared=False)
            return KAFKA_TIMESTAMP_COLUMN if path == TIMESTAMP_PATH else text_column
        if column:
            return column
    is_quoted, name = name.startswith('"'), name.strip('"')
    hint = format_suggestion(name, map(str, declared_columns)) or "; text needs 'single quotes'" * is_quoted
    raise ConfigError(f"SQL names '{name}', which is not declared under fields{hint}")


def build_field(column: Column, *, is_exact: bool) -> Field:
    """With `is_exact`, a `number` field is read as the decimal that the record spells."""
    if (sql_type := _SQL_TYPES.get(column.type.name)) is None:
        raise ConfigError(f"SQL needs a type for '{column.path}'; give it one under fields")
    unit = column.type.unit if isinstance(column.type, TimestampType) else None
    return Field(DECIMAL if is_exact and sql_type is NUMBER else sql_type, column, is_exact, unit=unit)


def find_out_of_range_numbers(column: Column, table: Table) -> dict[int, tuple[int, int]]:
    """Return the ratio of each number that fails a decimal or epoch type only by its digits, by element index.

    A formula reads them, so that it can round an amount or convert a time from another unit. Times are in seconds.
    """
    unit = column.type.unit if isinstance(column.type, TimestampType) else None
    if unit is None and column.type.name != "decimal":
        return {}
    multiplier, divisor = (NANOSECONDS_PER_UNIT[unit], SECOND_NANOSECONDS) if unit else (1, 1)
    values = table.extract_column(column).values
    return {
        index: (ratio[0] * multiplier, ratio[1] * divisor)
        for index in table.series(column).is_null().arg_true()
        if is_number(values[index]) and (ratio := parse_ratio(to_decimal(values[index])))
    }


def _read_exact_numbers(column: Column, table: Table) -> PartialResult:
    """Convert the short numbers in one operation, and only the others in Python."""
    series, numbers = table.series(column), table.extract_column(column)
    floats = series.fill_null(0.0).to_numpy()
    with np.errstate(over="ignore"):
        micros = np.rint(floats * MICRO)
    is_long = (np.abs(micros) >= 1e15) | (micros / MICRO != floats)  # a float preserves any 15 digits
    if Decimal in numbers.value_types:
        is_long |= np.array([type(number) is Decimal for number in numbers.values]) & ~compute_null_mask(series)
    short_numerators = np.where(is_long, 0, micros).astype(np.int64)
    if not len(long_indices := np.flatnonzero(is_long)):
        return PartialResult(Rationals(short_numerators, np.array([MICRO])), NO_ROWS)
    ratios = [parse_ratio(to_decimal(numbers.values[index])) for index in long_indices.tolist()]
    long_values, long_error_mask = PartialResult.from_ratios(ratios)
    numerators = short_numerators.astype(long_values.numerators.dtype)
    denominators = np.full(len(floats), MICRO, long_values.denominators.dtype)
    numerators[long_indices], denominators[long_indices] = long_values.numerators, long_values.denominators
    error_indices = long_indices[np.broadcast_to(long_error_mask, len(long_indices))]
    return PartialResult(Rationals(numerators, denominators), build_mask(error_indices, len(floats)))


def read_field(field: Field, table: Table) -> Vector:
    """Return a vector with one row for each element of the field's column, which must have one."""
    column, series = field.column, table.series(field.column)
    null_mask = compute_null_mask(series) if series.has_nulls() else NO_ROWS
    error_mask = NO_ROWS
    if series.has_nulls() and not column.declared:  # no `type` rule reports a key or header that is not text
        error_mask = table.get_wrong_type_mask(column)
    values: Values
    match column.type.name:
        case "number" if field.type is DECIMAL:
            values, error_mask = _read_exact_numbers(column, table)
        case "string":
            values = series.fill_null("") if series.has_nulls() else series
        case "number" | "boolean" | "object":
            values = (series.fill_null(strategy="zero") if series.has_nulls() else series).to_numpy()
        case "timestamp":
            values = Rationals.from_series(series.to_physical(), SECOND_MICROSECONDS)
            if (remainders := table.get_nanosecond_remainders(column)) is not None:
                values += Rationals(remainders) / SECOND_NANOSECONDS
        case "list":
            values = Rationals.from_series(series.struct.field("length"))
        case _:
            scale = series.dtype.scale if isinstance(series.dtype, pl.Decimal) else 0
            values = Rationals.from_series(series.to_physical(), 10**scale)
    if (
        field.is_exact
        and isinstance(values, Rationals)
        and (ratios_by_index := find_out_of_range_numbers(column, table))
    ):
        values = Rationals.from_ratios(
            [ratios_by_index.get(index, ratio) for index, ratio in enumerate(values.iter_ratios())]
        )
        null_mask = null_mask & ~build_mask(list(ratios_by_index), len(series))
    return Vector(values, null_mask, error_mask)
