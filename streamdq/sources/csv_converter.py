"""Converts CSV cells to the text that field types parse. An empty cell is null."""

from collections.abc import Callable, Iterable
from datetime import date
from itertools import chain
from typing import Any

import polars as pl

from streamdq.core.batch import Batch
from streamdq.core.diff import is_number
from streamdq.core.errors import StreamdqError
from streamdq.core.extract import extract_values
from streamdq.core.fieldtypes import DecimalType, IntegerType, ListType, NumberType, TimestampType
from streamdq.core.fieldtypes.base import select_where
from streamdq.core.formats.base import Document
from streamdq.core.paths import Path
from streamdq.core.ruleset import RuleSet
from streamdq.core.table import Column
from streamdq.core.text import normalize_name
from streamdq.core.variants import Case
from streamdq.formats.json.writer import encode_json
from streamdq.sources import columns
from streamdq.sources.base import SourceOptions
from streamdq.sources.cell_parsing import AmbiguousCellError, DateNormalizer, NumberNormalizer
from streamdq.sources.rows import HeaderRow, Row

type _Normalizer = NumberNormalizer | DateNormalizer


class RowConverter:
    """Converts one file's rows to documents."""

    def __init__(
        self,
        file_name: str,
        header_line: int,
        header_row: HeaderRow,
        rules: RuleSet | None,
        options: SourceOptions,
        sample: list[list[str]],
        *,
        writes_rows: bool = False,
    ) -> None:
        """With `writes_rows`, a field that a transform sets must have a column."""
        self._file_name, self._null_values = file_name, {"", *options.nulls}
        paths = columns.get_referenced_paths(rules)
        location = f"{file_name}:{header_line}"
        names = _match_column_names(location, header_row, get_field_names(rules)) if rules else header_row.column_names
        hint = "; add the column, or see --delimiter and --header-line"
        columns.require_columns(location, names, rules, hint, can_add_columns=not writes_rows)
        self.column_count, self.delimiter = len(names), header_row.delimiter
        reads_all_columns = rules is None or rules.paths is None
        selected_names = names if reads_all_columns else chain(*map(columns.get_candidate_column_names, paths))
        indices = {name: names.index(name) for name in selected_names if name in names}
        masks = rules.masks if rules else ()
        removed_prefixes = tuple(f"{mask.column.path.text}." for mask in masks if mask.method == "remove")
        indices |= {name: index for index, name in enumerate(names) if name.startswith(removed_prefixes)}
        self.column_indices = indices
        # Columns whose cells hold JSON, such as `imp` for `imp[].id`.
        self._json_column_names = {str(path.steps[0]) for path in paths if len(path.steps) > 1}
        self.reads_json_cells = not self._json_column_names.isdisjoint(indices)
        self._discriminator = rules.cases[0].discriminator if rules and rules.cases else None
        typed_columns = {key: column for key, column in _find_typed_columns(rules).items() if key[0] in indices}
        self._typed_columns = {name: column for (name, _), column in typed_columns.items()}
        number_keys = [key for key, column in typed_columns.items() if _is_numeric(column)]
        date_keys = [key for key, column in typed_columns.items() if column.type == TimestampType()]

        def get_sample_cells(keys: list[tuple[str, str | None]]) -> list[str]:
            names = dict.fromkeys(name for name, _ in keys)
            return [cells[indices[name]].strip() for name in names for cells in sample if indices[name] < len(cells)]

        number_normalizer = NumberNormalizer(options.decimal, get_sample_cells(number_keys), header_row.delimiter)
        date_normalizer = DateNormalizer(options.date_format, get_sample_cells(date_keys))
        self._number_normalizer, self._date_normalizer = number_normalizer, date_normalizer
        self._normalizers: dict[str, _Normalizer] = {}
        self._case_normalizers: dict[tuple[str, _Normalizer], set[str]] = {}  # the names of the cases that use each
        normalizers: dict[tuple[str, str | None], _Normalizer] = dict.fromkeys(number_keys, number_normalizer)
        normalizers |= dict.fromkeys(date_keys, date_normalizer)
        # Cells are converted before the transforms, so only a notation that all cases share is certain to be right.
        target_paths = [path for transform in rules.transforms for path in transform.target_paths] if rules else []
        can_change_case = self._discriminator is not None and self._discriminator.column.path in target_paths
        for (name, case_name), normalizer in normalizers.items():
            same_column_keys = (key for key in typed_columns if key[0] == name)
            is_shared = can_change_case and all(normalizers.get(key) is normalizer for key in same_column_keys)
            if case_name is None or is_shared:
                self._normalizers[name] = normalizer
            elif (name, None) not in normalizers:
                self._case_normalizers.setdefault((name, normalizer), set()).add(case_name)

    def build_batch(self, rows: list[tuple[int, list[str]]]) -> Batch:
        column_count, null_values, column_indices = self.column_count, self._null_values, self.column_indices.items()
        values, unreadable, update_cells = list[Row](), {}, self.update_cells
        for line_number, cells in rows:
            # Spreadsheets omit or add empty cells at the end of a row.
            padded = cells if len(cells) >= column_count else cells + [""] * (column_count - len(cells))
            if len(cells) > column_count and "".join(cells[column_count:]).strip():
                reason = f"{len(cells)} cells under {column_count} headings; quote a cell that holds the separator"
                unreadable[len(values)] = reason
                values.append(Row(cells, {}))
                continue
            document = {name: cell for name, index in column_indices if (cell := padded[index]) not in null_values}
            self._normalize_document(line_number, document)
            values.append(Row(cells, document, update_cells))
        return Batch(values, self._file_name, [line_number for line_number, _ in rows], unreadable=unreadable)

    def update_cells(self, cells: list[str], members: Document) -> list[str]:
        """Return a copy of `cells` with the values of `members`, in the file's notation."""
        cells = cells + [""] * (self.column_count - len(cells))
        for name, value in members.items():
            if name in self.column_indices:
                cells[self.column_indices[name]] = self._format_cell(name, value)
            elif type(value) is dict:  # its members may have columns under their flat names
                cells = self.update_cells(cells, {f"{name}.{key}": member for key, member in value.items()})
        return cells

    def _format_cell(self, name: str, value: Any) -> str:
        if value is None or type(value) is str:
            return value or ""
        text = encode_json(value).decode().strip('"')
        if isinstance(value, date):
            return self._date_normalizer.format_cell(value, text)
        return self._number_normalizer.format_cell(text) if is_number(value) else text

    def convert_columns(self, cells_by_name: dict[str, pl.Series]) -> dict[str, pl.Series]:
        """Return the values that `build_batch` would store under each name. Raises `AmbiguousCellError`."""
        converted = {name: self._convert_column(name, cells) for name, cells in cells_by_name.items()}
        if not (self._case_normalizers and self._discriminator):
            return converted
        if (case_cells := converted.get(_get_column_name(self._discriminator.column.path))) is None:
            return converted
        case_names = {cell: self._discriminator.find_case_name(cell) for cell in case_cells.drop_nulls().unique()}
        for (name, normalizer), selected_names in self._case_normalizers.items():
            selected_cells = [cell for cell, case_name in case_names.items() if case_name in selected_names]
            is_selected = case_cells.is_in(selected_cells).fill_null(False)
            normalized = _normalize_column(normalizer, converted[name].filter(is_selected))
            converted[name] = converted[name].clone().scatter(is_selected.arg_true(), normalized)
        return converted

    def _convert_column(self, name: str, cells: pl.Series) -> pl.Series:
        # An argument that is not UTF-8 has surrogates, which Polars rejects and no cell contains.
        null_values = [text for text in self._null_values if text.encode(errors="replace").decode() == text]
        is_value = cells != "" if len(null_values) == 1 else ~cells.is_in(null_values)
        cells = select_where(cells, is_value)
        return _normalize_column(normalizer, cells) if (normalizer := self._normalizers.get(name)) else cells

    def _normalize_document(self, line_number: int, document: Document) -> None:
        self._normalize_cells(line_number, document, self._normalizers.items())
        for name in self._json_column_names & document.keys():
            document[name] = ListType().parse(document[name])
        if self._case_normalizers and self._discriminator and not self._discriminator.column.path.is_envelope:
            [cell] = extract_values([document], self._discriminator.column.path).values
            case_name = None if cell is None else self._discriminator.find_case_name(cell)
            pairs = [pair for pair, case_names in self._case_normalizers.items() if case_name in case_names]
            self._normalize_cells(line_number, document, pairs)

    def _normalize_cells(
        self, line_number: int, document: Document, normalizers: Iterable[tuple[str, _Normalizer]]
    ) -> None:
        for name, normalizer in normalizers:
            if type(cell := document.get(name)) is str:
                try:
                    document[name] = _normalize_cell(normalizer, cell)
                except AmbiguousCellError as error:
                    value_text = self._typed_columns[name].show(cell)
                    raise StreamdqError(f"{self._file_name}:{line_number}: {name} is {value_text}, {error}") from None


def _get_column_name(path: Path) -> str:
    return str(path.steps[0]) if len(path.steps) == 1 else path.text


def _find_typed_columns(rules: RuleSet | None) -> dict[tuple[str, str | None], Column]:
    """Return the column that decides how a cell is read, by column name and case name. None stands for every case."""
    if rules is None:
        return {}
    pairs: list[tuple[Column, Case | None]] = [(column, None) for column in columns.get_monitor_columns(rules)]
    pairs += [(column, rule.case) for rule in rules.rules for column in rule.columns]
    return {
        (_get_column_name(column.path), case.name if case else None): column
        for column, case in pairs
        if column.declared or column.path not in (case.fields if case else rules.fields)
    }


def _normalize_column(normalizer: _Normalizer, cells: pl.Series) -> pl.Series:
    texts = normalizer.normalize_plain_cells(cells)
    if texts.null_count() == cells.null_count():
        return texts
    rows = (texts.is_null() & cells.is_not_null()).arg_true()
    other_texts = [_normalize_cell(normalizer, cell) for cell in cells.gather(rows).to_list()]
    return texts.scatter(rows, pl.Series(other_texts, dtype=pl.String))


def _normalize_cell(normalizer: Callable[[str], str], cell: str) -> str | None:
    return None if cell.isspace() else normalizer(cell)


def get_field_names(rules: RuleSet | None) -> set[str]:
    return {name for path in columns.get_referenced_paths(rules) for name in columns.get_candidate_column_names(path)}


def _is_numeric(column: Column) -> bool:
    is_epoch = isinstance(column.type, TimestampType) and bool(column.type.unit)
    return is_epoch or isinstance(column.type, NumberType | IntegerType | DecimalType)


def _match_column_names(location: str, header_row: HeaderRow, field_names: set[str]) -> list[str]:
    """Return the column names, with each replaced by the field name that it matches, ignoring case and spacing."""
    names = [cell.strip() for cell in header_row.cells]
    for field in sorted(field_names):
        matches = [index for index, name in enumerate(names) if name == field] or [
            index
            for index, name in enumerate(names)
            if normalize_name(name) == normalize_name(field) and name not in field_names
        ]
        if len(matches) > 1:
            first, second = matches[:2]
            raise StreamdqError(f"{location}: columns {first + 1} and {second + 1} both match '{field}'; rename one")
        if matches:
            names[matches[0]] = field
    return names
