"""Compiled expressions: predicates for rules and filters, and formulas for fixes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from functools import partial
from operator import ne
from typing import Any

import numpy as np

from streamdq.core.batch import IntArray, Mask
from streamdq.core.errors import ConfigError
from streamdq.core.fieldtypes import AnyType
from streamdq.core.paths import Path
from streamdq.core.sql.calendars import SECOND_NANOSECONDS, is_outside_calendar
from streamdq.core.sql.compiler import Compiler
from streamdq.core.sql.fields import build_field, read_field, resolve_column
from streamdq.core.sql.nodes import Node, evaluate_node
from streamdq.core.sql.parser import FieldName, Syntax, parse_assignment_list, parse_expression
from streamdq.core.sql.rationals import Rationals, convert_to_decimal
from streamdq.core.sql.vectors import BOOLEAN, DATE, DECIMAL, INTEGER, TEXT, TIMESTAMP, Scalar, Vector, compare_values
from streamdq.core.table import Column, Table, find_list_path
from streamdq.core.timestamps import create_datetime

_MAX_REPEATED_TEXT_BYTES = 16_000_000


class _Expression:
    """An expression whose result for a record depends on that record alone."""

    def __init__(self, syntax: Syntax, text: str, compiler: Compiler) -> None:
        self._root = compiler.compile_syntax(syntax)
        self._fields = compiler.fields
        self.text, self.type, self.columns = text, self._root.type, tuple(compiler.fields)
        if len({column.path.list_path for column in self.columns} - {None}) > 1:
            raise ConfigError("SQL can read the elements of only one list at a time")
        self.list_path = find_list_path(self.columns)

    def _evaluate_vector(self, table: Table, element_indices: IntArray | None) -> Vector:
        """Evaluate the elements at `element_indices`, or all elements. There must be at least one."""
        return evaluate_node(self._root, self._read_vectors(table, element_indices))

    def _read_vectors(self, table: Table, element_indices: IntArray | None) -> dict[Node, Vector]:
        record_rows = table.get_row_indices(self.columns)
        if element_indices is not None:
            record_rows = element_indices if record_rows is None else record_rows[element_indices]
        vectors: dict[Node, Vector] = {}
        for column, field in self._fields.items():
            vector, indices = read_field(field, table), element_indices if column.path.list_path else record_rows
            vectors[field] = vector if indices is None else vector.take_rows(indices)
        return vectors


class SqlPredicate(_Expression):
    """A boolean expression."""

    def __init__(self, text: str, declared_columns: Mapping[Path, Column]) -> None:
        compiler = Compiler(declared_columns, is_exact=False)
        super().__init__(*parse_expression(text), compiler)
        if not self.columns:
            raise ConfigError("SQL must name at least one field")
        if self.type is not BOOLEAN:
            raise ConfigError("SQL must evaluate to true or false, as 'price >= floor' does")
        self._equalities = compiler.equalities

    def iter_compared_literals(self) -> Iterator[tuple[Column, Scalar]]:
        """Yield each column that is tested for equality with a literal other than null, and that literal."""
        return ((field.column, literal.value) for field, literal in self._equalities if literal.value is not None)

    def evaluate_masks(self, table: Table, row_mask: Mask) -> tuple[Mask, Mask, Mask]:
        """Return masks of the elements in `row_mask` that are true, that are false, and that cannot be evaluated."""
        true_mask, false_mask, error_mask = np.zeros((3, len(row_mask)), bool)
        for indices in self._split_elements(table, row_mask) if row_mask.any() else ():
            result, selection = self._evaluate_vector(table, indices), slice(None) if indices is None else indices
            true_mask[selection] = result.true_mask & ~result.error_mask
            false_mask[selection] = result.false_mask & ~result.error_mask
            error_mask[selection] = result.error_mask
        return true_mask, false_mask, error_mask

    def _split_elements(self, table: Table, row_mask: Mask) -> Sequence[IntArray | None]:
        """Return the indices in `row_mask`, or None for all, in chunks that bound the size of repeated text.

        A text field outside the list is repeated for each element, which multiplies the size of the record.
        """
        columns = [column for column, field in self._fields.items() if field.type is TEXT and not column.path.list_path]
        if not columns or (record_rows := table.get_row_indices(self.columns)) is None:
            return [None if row_mask.all() else np.flatnonzero(row_mask)]
        indices = np.flatnonzero(row_mask)
        byte_counts = np.sum([table.series(column).str.len_bytes().fill_null(0) for column in columns], axis=0)
        chunk_numbers = np.cumsum(byte_counts[record_rows[indices]], dtype=np.int64) // _MAX_REPEATED_TEXT_BYTES
        return np.split(indices, np.flatnonzero(np.diff(chunk_numbers)) + 1)


class Formula(_Expression):
    """An expression that computes a value to store."""

    def evaluate_values(self, table: Table) -> tuple[list[Any], Mask]:
        """Return the value of each element, and the mask of those that cannot be evaluated, whose value is None.

        A decimal is a `Decimal`, or a `Fraction` if its digits never end. So are the seconds of an interval or a time
        of day.
        """
        rows = table.get_row_indices(self.columns)
        if not (element_count := len(table if rows is None else rows)):
            return [], np.zeros(0, bool)
        result = self._evaluate_vector(table, None)
        error_mask = result.error_mask
        if self.type in (DATE, TIMESTAMP):
            has_remainder = ~(result.values * SECOND_NANOSECONDS % 1).is_zero()
            error_mask = error_mask | ((is_outside_calendar(result.values) | has_remainder) & ~result.null_mask)
        is_exact = isinstance(result.values, Rationals)
        values = list(result.values.iter_ratios()) if is_exact else np.array(result.values, object).tolist()
        is_absent = np.broadcast_to(result.null_mask | error_mask, element_count).tolist()
        pairs = zip(values * (element_count // len(values)), is_absent, strict=True)
        values = [None if absent else self._convert_ratio(*value) if is_exact else value for value, absent in pairs]
        return values, np.broadcast_to(error_mask, element_count).copy()

    def find_differences(self, table: Table, target: Column) -> Mask:
        """Return the elements of `target` that may differ from their result, or for which it cannot be evaluated."""
        element_count = len(table.series(target))
        is_paired = self.list_path in (None, target.path.list_path)
        if not element_count or not is_paired or isinstance(target.type, AnyType):
            return np.ones(element_count, bool)
        field = build_field(target, is_exact=True)
        if field.type is not self.type and not {field.type, self.type} <= {INTEGER, DECIMAL}:
            return np.ones(element_count, bool)
        rows = None if self.list_path or not self.columns else table.get_row_indices([target])
        vectors = self._read_vectors(table, rows)
        stored = next((vectors[read] for column, read in self._fields.items() if column == target), None)
        stored, result = stored or read_field(field, table), evaluate_node(self._root, vectors)
        differs = compare_values(ne, stored.values, result.values) & ~stored.null_mask
        differs = differs | (stored.null_mask != result.null_mask) | stored.error_mask | result.error_mask
        return np.broadcast_to(differs, element_count)

    def _convert_ratio(self, numerator: int, denominator: int) -> Any:
        if self.type is INTEGER:
            return numerator
        if self.type in (DATE, TIMESTAMP):
            timestamp = create_datetime(numerator * SECOND_NANOSECONDS // denominator)
            return timestamp.date() if self.type is DATE else timestamp
        number = convert_to_decimal(numerator, denominator, self._root.scale)
        return Fraction(numerator, denominator) if number is None else number


def parse_assignments(text: str) -> list[Callable[[Mapping[Path, Column]], tuple[Column, Formula]]]:
    """Parse `a = expression, b = expression`, as in an UPDATE statement. The formulas read numbers as decimals.

    Return a function for each assignment, which compiles its target and its formula with the declared columns.
    """
    return [partial(_compile_assignment, *assignment) for assignment in parse_assignment_list(text)]


def _compile_assignment(
    target: FieldName, syntax: Syntax, text: str, declared_columns: Mapping[Path, Column]
) -> tuple[Column, Formula]:
    column = resolve_column(target.text, declared_columns)
    return column, Formula(syntax, text, Compiler(declared_columns, is_exact=True))
