"""Splits a batch by the value of a discriminator field, so that each case's rules read only that case's records."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, override
from weakref import WeakKeyDictionary

import numpy as np
import polars as pl
from numpy.typing import NDArray

from streamdq.core.batch import IntArray, Mask
from streamdq.core.paths import Path
from streamdq.core.row_selection import select_table_rows
from streamdq.core.rules.base import Condition, Failures
from streamdq.core.table import Column, Table

_MAX_LISTED_CASES = 10


class CaseTable(NamedTuple):
    rows: IntArray  # in the batch, ascending
    table: Table  # of those rows


class _SplitTable(NamedTuple):
    case_tables: dict[str, CaseTable]  # by name, only of the cases that have a record
    has_no_case: Mask


class Discriminator(Condition):
    """The condition of the rule `variants`, which fails a record whose value selects no case."""

    def __init__(self, column: Column, names_by_value: Mapping[Any, str]) -> None:
        """`names_by_value` has the name of the case for each value, as `column` stores it."""
        self.column, self.columns, self._names_by_value = column, (column,), names_by_value
        self._names = list(dict.fromkeys(names_by_value.values()))
        self._values = pl.Series(list(names_by_value), dtype=column.type.dtype)
        self._case_indices = pl.Series(list(map(self._names.index, names_by_value.values())), dtype=pl.Int16)
        self._split_tables = WeakKeyDictionary[Table, _SplitTable]()

    @override
    def failures(self, table: Table, row_mask: Mask) -> Failures:
        names = self._names
        choices = ", ".join(names) if len(names) <= _MAX_LISTED_CASES else f"the {len(names)} cases"

        def explain_rows(rows: list[int]) -> list[str]:
            return [f"{description}, not one of {choices}" for description in table.describe(self.column, rows)]

        return Failures(self.split_table(table).has_no_case, explain_rows)

    def find_case_name(self, cell: Any) -> str | None:
        """Return the case that a value of a text-only source selects, if any."""
        field_type = self.column.type
        return self._names_by_value.get(field_type.convert(field_type.parse(cell) if type(cell) is str else cell))

    def compute_case_indices(self, table: Table) -> NDArray[np.int16]:
        """Return the index of each row's case, or the number of cases if it has none."""
        series = table.series(self.column)
        return series.replace_strict(self._values, self._case_indices, default=len(self._names)).to_numpy()

    def split_table(self, table: Table) -> _SplitTable:
        """The result is cached while `table` exists, so that rules, ids and monitors share each case's columns."""
        if (split_table := self._split_tables.get(table)) is None:
            no_case, case_indices = len(self._names), self.compute_case_indices(table)
            case_tables = {
                name: CaseTable(rows, select_table_rows(table, rows))
                for name, rows in zip(self._names, group_rows(case_indices, no_case), strict=True)
                if len(rows)
            }
            split_table = self._split_tables[table] = _SplitTable(case_tables, case_indices == no_case)
        return split_table


@dataclass(frozen=True, eq=False)
class Case:
    name: str
    discriminator: Discriminator
    fields: Mapping[Path, Column]  # the common fields and its own
    own_paths: tuple[Path, ...]  # the fields that it declares and that are not common

    def select_records(self, table: Table) -> CaseTable | None:
        """Return None if `table` has no record of this case."""
        return self.discriminator.split_table(table).case_tables.get(self.name)


class VariantPaths(set[Path]):
    """The paths of all cases. A decoder may omit from a record those that are not in the `case_paths` of its case."""

    def __init__(self, paths: Iterable[Path], discriminator: Discriminator, case_paths: list[list[Path]]) -> None:
        super().__init__(paths)
        self.discriminator, self.case_paths = discriminator, case_paths


def group_rows(group_indices: NDArray[np.int16], group_count: int) -> list[IntArray]:
    """Return the ascending rows of each group below `group_count`."""
    stops = np.bincount(group_indices, minlength=group_count).cumsum()
    return np.split(np.argsort(group_indices, kind="stable"), stops[:group_count])[:group_count]


def compute_case_mask(cases: Sequence[Case], table: Table) -> Mask:
    """Return the rows of `table` that belong to one of `cases`."""
    mask = np.zeros(len(table), bool)
    for case in cases:
        if selection := case.select_records(table):
            mask[selection.rows] = True
    return mask
