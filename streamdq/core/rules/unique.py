from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any, ClassVar, override

import numpy as np
import polars as pl
from pydantic import AfterValidator, Field, StrictInt

from streamdq.core.batch import IntArray, Mask
from streamdq.core.claims import HISTORY_GONE
from streamdq.core.errors import ConfigError
from streamdq.core.fieldtypes import AnyType, JsonIdType, NumberIdType, NumberType, TimestampType, compute_null_mask
from streamdq.core.rules.base import Keyword, Scope
from streamdq.core.table import Column, Table
from streamdq.core.units import Duration, format_duration


def _validate_window(milliseconds: int) -> int:
    if milliseconds < 1000:
        raise ValueError("must be at least 1s")
    return milliseconds


Window = Annotated[Duration, AfterValidator(_validate_window)]
type IdHasher = Callable[[Table, Column], pl.Series | None]  # returns the hashes that replace a column's texts


class Unique(Keyword):
    """No other record of the topic has the same value within this duration of the record."""

    setting: ClassVar[Any] = Window
    types = ("any", "string", "integer", "number", "decimal", "boolean", "timestamp")
    dimension = "uniqueness"
    max_count = 0  # not 1, because a count has its own stored format and its own rules for a replay

    def __init__(self, setting: int, scope: Scope) -> None:
        super().__init__(setting, scope)
        if self.list_path:
            raise ConfigError("an id is one value per record, so it cannot be in a list")
        self.window_ms = setting
        self._formatted_window = format_duration(setting)

    def encode_ids(
        self, table: Table, row_mask: Mask, hash_ids: IdHasher | None = None
    ) -> tuple[IntArray, list[bytes]]:
        """Return the rows in `row_mask` that have an id (no column of it is null), and each encoded id."""
        parts = []
        for column in self.columns:
            part = _encode_id_part(table, column)
            if hash_ids and (hashes := hash_ids(table, column)) is not None:
                part = hashes.fill_null(part)
            row_mask = row_mask & ~compute_null_mask(part)
            parts.append(part)
        joined = parts[0]
        for part in parts[1:]:  # the length prefix distinguishes ("ab", "c") from ("a", "bc")
            joined = joined.str.len_bytes().cast(pl.String) + ":" + joined + part
        rows = np.flatnonzero(row_mask)
        return rows, (joined if len(rows) == len(joined) else joined.gather(rows)).cast(pl.Binary).to_list()

    def explain_duplicates(self, table: Table, owners: dict[int, str], rows: list[int]) -> list[str]:
        descriptions = [table.describe(column, rows) for column in self.columns]
        return [
            f"{', '.join(parts)}, {self._format_cause(owners[row])}"
            for row, *parts in zip(rows, *descriptions, strict=True)
        ]

    def _format_cause(self, owner: str) -> str:
        if owner == HISTORY_GONE:
            return "too old to check, since the clean topic no longer has the records of its time"
        return self._format_conflict(owner)

    def _format_conflict(self, owner: str) -> str:
        return f"a duplicate of {owner} within {self._formatted_window}"


class MaxCount(Unique):
    """At most this many clean records of the topic have the same value in any period of the duration `within`."""

    setting = Annotated[StrictInt, Field(ge=1, le=10_000)]

    def __init__(self, setting: int, scope: Scope) -> None:
        if scope.window_ms is None:
            raise ConfigError("needs a window; add one such as 'within: 1m'")
        super().__init__(scope.window_ms, scope)
        self.max_count = setting

    @override
    def _format_conflict(self, owner: str) -> str:
        return f"over the limit of {self.max_count:,} within {self._formatted_window}"


def _encode_id_part(table: Table, column: Column) -> pl.Series:
    """Return text that differs for different values, or null. Redis stores its digest, so it is a stored format."""
    series = table.series(_resolve_id_column(table, column))
    if isinstance(column.type, NumberType):  # the id column also has the values of other types
        return pl.select(pl.when(table.series(column).is_not_null()).then(series)).to_series()
    text = series if series.dtype == pl.String else series.to_physical().cast(pl.String)
    if not isinstance(column.type, TimestampType) or (remainders := table.get_nanosecond_remainders(column)) is None:
        return text
    return text + pl.Series(remainders).cast(pl.String).str.zfill(3).str.replace("^", ".").replace(".000", "")


def _resolve_id_column(table: Table, column: Column) -> Column:
    """Return the column that has every digit of the values of `column`."""
    is_number = isinstance(column.type, NumberType)
    if not is_number and not isinstance(column.type, AnyType):
        return column
    if column.path.is_envelope:  # compared as text
        return replace(column, type=AnyType(), declared=False) if is_number else column
    if table.json_documents is not None:
        return replace(column, type=JsonIdType(), declared=False)
    return replace(column, type=NumberIdType(), declared=False) if is_number else column
