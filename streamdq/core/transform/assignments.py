"""The assignments of an SQL `UPDATE`, which a rule file's `transform` and a replay's fix share."""

from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import compress, count, islice, permutations
from operator import ne
from types import NoneType
from typing import Any, NamedTuple

import numpy as np

from streamdq.core.batch import Batch, IntArray, Mask, build_mask
from streamdq.core.case_sql import compile_by_case
from streamdq.core.diff import ElementSteps
from streamdq.core.errors import ConfigError
from streamdq.core.extract import ExtractedValues, Unreachable, extract_values
from streamdq.core.fieldtypes import NumberType, StringType, TimestampType
from streamdq.core.formats.base import Document, Unwritable
from streamdq.core.patch import FieldChanges
from streamdq.core.paths import LIST_WILDCARD, Path
from streamdq.core.sql import Formula, SqlType, parse_assignments
from streamdq.core.sql.fields import find_out_of_range_numbers
from streamdq.core.table import Column, Table
from streamdq.core.transform.stored_values import convert_result, is_unchanged
from streamdq.core.variants import Case, compute_case_mask

_CHUNK_RECORDS = 256  # so that the arrays stay in the CPU cache
_MIN_NORMAL_FLOAT = 1e-300  # a smaller one has fewer digits, or has underflowed to 0


class Assignment(NamedTuple):
    target: Column
    formula: Formula
    cases: tuple[Case, ...]  # those whose records it applies to; empty if it applies to all records


class Assignments:
    """Every formula reads the same version of the record. A field is written only where its value changes."""

    def __init__(self, text: str, declared_columns: Mapping[Path, Column], cases: Sequence[Case]) -> None:
        self.entries, self.target_paths = list[Assignment](), list[Path]()
        for compile_assignment in parse_assignments(text):
            entries = _compile_for_cases(compile_assignment, declared_columns, cases)
            if (path := entries[0].target.path) in self.target_paths:
                raise ConfigError(f"SQL sets '{path}' twice")
            self.entries += entries
            self.target_paths.append(path)
        for parent, child in permutations(self.target_paths, 2):
            if parent.is_prefix_of(child):
                raise ConfigError(f"SQL sets both {parent} and {child}, which is inside it")
        columns = [entry.target for entry in self.entries]
        columns += [column for entry in self.entries for column in entry.formula.columns]
        columns += [case.discriminator.column for entry in self.entries for case in entry.cases]
        self.columns = tuple(dict.fromkeys(columns))

    def get_derived_fields(self, source_fields: Collection[Path]) -> set[Path]:
        """Return the fields that are computed from any of `source_fields`."""
        return {
            target.path
            for target, formula, _ in self.entries
            if any(column.path in source_fields for column in formula.columns)
        }

    def has_inputs(self, table: Table) -> bool:
        """False if a formula reads a key, header or timestamp that the source does not provide."""
        return all(table.has_path(column.path) for column in self.columns)

    def find_candidate_rows(self, table: Table) -> Mask:
        """Return a superset of the rows that change or fail. It uses column operations, unlike `compute_changes`."""
        row_mask = np.zeros(len(table), bool)

        def add_elements(column: Column, element_mask: Mask, cases: Sequence[Case] = ()) -> None:
            element_rows = table.get_row_indices([column])
            rows = np.flatnonzero(element_mask) if element_rows is None else element_rows[element_mask]
            row_mask[rows[compute_case_mask(cases, table)[rows]] if cases else rows] = True

        for target, formula, cases in self.entries:
            add_elements(target, formula.find_differences(table, target), cases)
            for column in dict.fromkeys([target, *formula.columns]):
                if table.series(column).has_nulls():
                    add_elements(column, table.get_wrong_type_mask(column), cases)
        number_columns = [column for column in self.columns if isinstance(column.type, NumberType)]
        if number_columns and table.json_documents is not None:  # the table has rounded their digits to floats
            for column in number_columns:
                numbers = table.series(column).to_numpy()
                add_elements(column, np.less(np.abs(numbers), _MIN_NORMAL_FLOAT))
            row_mask |= _find_long_numbers(table.batch)
        return row_mask

    def compute_changes(
        self, batch: Batch, documents: Sequence[Document], skipped_rows: Collection[int], *, all_text: bool
    ) -> tuple[list[FieldChanges], dict[int, str]]:
        """Return each field's changes, and an error message for each row that fails. Such a row must not be written.

        `documents` must have every digit of their numbers.
        """
        builder = _ChangeBuilder(batch, documents, skipped_rows, all_text=all_text)
        return [builder.build_changes(*assignment) for assignment in self.entries], builder.errors_by_row


class _ChangeBuilder:
    """Collects each field's changes, and the first reason why a row has none."""

    def __init__(
        self, batch: Batch, documents: Sequence[Document], skipped_rows: Collection[int], *, all_text: bool
    ) -> None:
        self._documents, self._skipped_rows = documents, skipped_rows
        self._table = Table(batch, documents, all_text=all_text)
        self._lenient_table = Table(batch, documents, all_text=True)  # so that "12" in a number field can be repaired
        self.errors_by_row: dict[int, str] = {}

    def build_changes(self, target: Column, formula: Formula, cases: Sequence[Case]) -> FieldChanges:
        elements, field_type, path = self._table.extract_column(target), target.type, target.path
        results, changes = self._evaluate_formula(target, formula), FieldChanges(path)
        skipped_rows = self._skipped_rows
        if cases:
            other_rows = np.flatnonzero(~compute_case_mask(cases, self._table))
            skipped_rows = {*skipped_rows, *other_rows.tolist()}
        is_text = isinstance(field_type, StringType) and elements.value_types | set(map(type, results)) <= {
            str,
            NoneType,
        }
        if is_text and elements.rows is None and not skipped_rows:  # nothing needs a conversion, or can fail
            flags = list(map(ne, elements.values, results, strict=True))
            return FieldChanges(path, list(compress(count(), flags)), list(compress(results, flags)))
        for index, row in enumerate(range(len(results)) if elements.rows is None else elements.rows.tolist()):
            if row in skipped_rows:
                continue
            old_value, result = elements.values[index], results[index]
            try:
                if type(result) is Unwritable:
                    self.errors_by_row.setdefault(row, str(result))
                elif type(old_value) is Unreachable:
                    raise Unwritable(f"{old_value.parent} is not {old_value.expected}")
                elif not is_unchanged(
                    field_type, old_value, new_value := convert_result(field_type, result, old_value)
                ):
                    changes.rows.append(row)
                    changes.values.append(new_value)
                    if elements.rows is not None:
                        changes.element_steps.append(_get_element_steps(path, elements, index))
            except Unwritable as error:
                self.errors_by_row.setdefault(row, f"cannot set {path}: {error}")
        return changes

    def _evaluate_formula(self, target: Column, formula: Formula) -> list[Any]:
        """Return the result for each element of `target`, or an `Unwritable` with the reason why it has none."""
        reads_only_text = all(isinstance(column.type, StringType) for column in formula.columns)
        table = self._table if reads_only_text else self._lenient_table
        results, error_mask = formula.evaluate_values(table)
        errors = [(error_mask, f"the formula for {target.path} cannot be evaluated")]
        # A value of the wrong type reads as null. Writing that back would erase it and let the record pass.
        rows = table.get_row_indices(formula.columns)
        for column in formula.columns:
            if column.declared and table.series(column).has_nulls():
                wrong_type_mask = table.get_wrong_type_mask(column)
                wrong_type_mask[list(find_out_of_range_numbers(column, table))] = False
                if rows is not None and not column.path.list_path:
                    wrong_type_mask = wrong_type_mask[rows]
                errors.append((wrong_type_mask, f"{column.path} is not {column.type.noun}"))
        for mask, message in errors:
            error = Unwritable(message)
            for index in np.flatnonzero(mask).tolist():
                results[index] = error
        if formula.list_path == target.path.list_path:
            return results
        return [results[index] for index in self._find_ancestor_indices(target, formula.list_path).tolist()]

    def _find_ancestor_indices(self, target: Column, list_path: Path | None) -> IntArray:
        """For each element of `target`, return the index of the element of `list_path`, or the record, that has it."""
        elements = self._table.extract_column(target)
        assert elements.rows is not None
        if list_path is None:
            return elements.rows
        ancestors = extract_values(self._documents, list_path)
        assert ancestors.rows is not None
        indices = {key: index for index, key in enumerate(zip(ancestors.rows, *ancestors.indexes, strict=True))}
        keys = zip(elements.rows, *elements.indexes[: len(ancestors.indexes)], strict=True)
        return np.array([indices[key] for key in keys], np.int64)


def _get_element_steps(path: Path, elements: ExtractedValues, index: int) -> ElementSteps:
    list_indices = (int(indices[index]) for indices in elements.indexes)
    return tuple([next(list_indices) if step is LIST_WILDCARD else step for step in path.steps])


def _find_long_numbers(batch: Batch) -> Mask:
    """Return the JSON records that may have a number with more digits than a float holds."""
    values = batch.values if all(batch.values) else [value or b"" for value in batch.values]
    pending_values, masks = iter(values), []
    while chunk := list(islice(pending_values, _CHUNK_RECORDS)):
        codes = np.frombuffer(b"".join(chunk), np.uint8) - np.uint8(ord("."))
        starts_run = codes <= ord("9") - ord(".")
        for length in (1, 2, 4, 8):  # each step doubles the run, to 16; a float preserves any 15 digits
            starts_run = starts_run[:-length] & starts_run[length:]
        indices = np.flatnonzero(starts_run)
        rows = np.cumsum(list(map(len, chunk))).searchsorted(indices, "right") if len(indices) else indices
        masks.append(build_mask(rows, len(chunk)))
    return np.concatenate([np.zeros(0, bool), *masks])


def _compile_for_cases(
    compile_assignment: Callable[[Mapping[Path, Column]], tuple[Column, Formula]],
    declared_columns: Mapping[Path, Column],
    cases: Sequence[Case],
) -> list[Assignment]:
    """An assignment that names the field of a case applies only to the cases that declare all of its fields."""

    def compile_and_check(columns: Mapping[Path, Column]) -> tuple[Column, Formula]:
        target, formula = compile_assignment(columns)
        _check_assignment(target, formula)
        return target, formula

    case_paths, assignments = {path for case in cases for path in case.own_paths}, []
    for typed_case, (target, formula) in compile_by_case(declared_columns, cases, compile_and_check).items():
        paths = case_paths.intersection(column.path for column in (target, *formula.columns))
        if not paths:
            return [Assignment(target, formula, ())]
        if matches := tuple(case for case in cases if typed_case in (None, case) and paths <= case.fields.keys()):
            assignments.append(Assignment(target, formula, matches))
    if not assignments:
        raise ConfigError(f"SQL sets {target.path}, but no case declares all of {', '.join(sorted(map(str, paths)))}")
    return assignments


def _check_assignment(target: Column, formula: Formula) -> None:
    if target.path.is_envelope:
        raise ConfigError(f"{target.path} is not part of the value, so SQL cannot change it")
    if formula.list_path and not formula.list_path.is_prefix_of(target.path):
        raise ConfigError(
            f"{formula.text} has a value for each of {formula.list_path}, but {target.path} is not in that list; "
            "use a function"
        )
    is_epoch = isinstance(target.type, TimestampType) and target.type.unit is not None
    numeric_types = (SqlType.INTEGER, SqlType.DECIMAL, SqlType.NUMBER)
    timestamp_types = (SqlType.TIMESTAMP, SqlType.DATE)
    compatible_types = {
        "any": (*numeric_types, *timestamp_types, SqlType.TEXT, SqlType.BOOLEAN),
        "string": (SqlType.TEXT,),
        "integer": numeric_types,
        "decimal": numeric_types,
        "number": numeric_types,
        "boolean": (SqlType.BOOLEAN,),
        "timestamp": (*timestamp_types, *(numeric_types if is_epoch else (SqlType.TEXT,))),
    }.get(target.type.name, ())
    if formula.type not in (SqlType.NULL, *compatible_types):
        raise ConfigError(f"{target.path} must be {target.type.noun}, but {formula.text} is {formula.type.value}")
