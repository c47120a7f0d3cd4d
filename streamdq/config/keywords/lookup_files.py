"""Reads the values of a lookup file: a list with one on each line, or a column of a table."""

import csv
import io
import os
import pathlib
from collections.abc import Iterator
from itertools import batched, compress, count
from typing import Any

import msgspec
import numpy as np
import polars as pl

from streamdq.core.batch import IntArray
from streamdq.core.errors import ConfigError, format_suggestion
from streamdq.core.json_depth import check_depth
from streamdq.core.settings import RelativePath, Settings
from streamdq.formats.parquet.schema import Node
from streamdq.formats.parquet.values import convert_values
from streamdq.infra.processes import create_anonymous_file
from streamdq.sources.parquet import open_parquet
from streamdq.sources.rows import iter_numbered_rows

_PLAIN_TEXT_SUFFIXES = (".txt", "")
_TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".jsonl", ".ndjson")
_MAX_COLUMN_BYTES, _MAX_COLUMN_EXPANSION_RATIO = 300_000_000, 100  # a Parquet column is refused only if it exceeds both
_SET_ENTRY_BYTES = 100
_CHUNK_ROWS = 20_000  # limits the Python objects that exist at once
_BYTE_ORDER_MARK = "\ufeff".encode()


class LookupFile(Settings):
    path: RelativePath
    """A .txt file with one value per line, or a .csv, .tsv, .parquet or .jsonl file."""
    column: str | None = None
    """The column that holds the values. A .txt file has none."""


def expand_path_shorthand(setting: Any) -> Any:
    return {"path": setting} if isinstance(setting, str) else setting


class LookupReader:
    def __init__(self, setting: LookupFile, content: bytes) -> None:
        self._path, self._column, self._content = setting.path, setting.column, content
        self._suffix = suffix = setting.path.suffix.lower()
        self.is_plain_text = suffix in _PLAIN_TEXT_SUFFIXES
        self.is_text = self.is_plain_text or suffix in (".csv", ".tsv")  # cells are strings, whatever the field's type
        self._has_table_rows = False
        if not self.is_plain_text and suffix not in _TABLE_SUFFIXES:
            raise ConfigError(f"a look-up file's name must end in .txt, {', '.join(_TABLE_SUFFIXES)}")
        if self.is_plain_text and setting.column is not None:
            raise ConfigError(f"{self._path.name} is read as one value per line, so it has no columns", ("column",))
        if not self.is_plain_text and setting.column is None:
            raise ConfigError(f"'column' is required, as in {{path: {self._path.name}, column: id}}")

    def iter_chunks(self) -> Iterator[tuple[IntArray, list[Any]]]:
        """Yield line or row numbers, and their cells. Text is trimmed, and empty cells are omitted."""
        try:
            for line_numbers, raw_cells in self._iter_raw_chunks():
                cells = list(map(str.strip, raw_cells)) if self.is_text else raw_cells
                flags = list(map(bool, cells)) if self.is_text else [cell is not None for cell in cells]
                yield line_numbers[np.array(flags)], list(compress(cells, flags))
        except UnicodeError:
            raise ConfigError(f"{self._path} is not UTF-8 text") from None

    def build_error(self, line_number: int, problem: str) -> ConfigError:
        return ConfigError(f"{self._path}:{line_number}: {problem}")

    def check_empty_list(self, *, is_deny_list: bool) -> None:
        """Accept a file without values only as a deny list that has a comment or a header, unlike a failed download."""
        problem = f"{self._path} has no values{' in that column' * bool(self._column)}"
        if not is_deny_list:
            raise ConfigError(f"{problem}, so none could pass")
        if self._has_table_rows or not self._content.removeprefix(_BYTE_ORDER_MARK).strip():
            raise ConfigError(f"{problem}, so all would pass; to deny nothing, use a .txt file with the line '# none'")

    def _iter_raw_chunks(self) -> Iterator[tuple[IntArray, tuple[Any, ...]]]:
        if self._column is None:
            # Files that were concatenated have a byte order mark each.
            stream = _open_text_stream(self._content.replace(b"\n" + _BYTE_ORDER_MARK, b"\n"))
            for start, lines in zip(count(1, _CHUNK_ROWS), batched(stream, _CHUNK_ROWS, strict=False)):
                yield np.arange(start, start + len(lines)), lines
            return
        for rows in batched(self._iter_table_cells(self._column), _CHUNK_ROWS, strict=False):
            self._has_table_rows = True
            line_numbers, cells = zip(*rows, strict=True)
            yield np.array(line_numbers), cells

    def _iter_table_cells(self, column: str) -> Iterator[tuple[int, Any]]:
        if self._suffix == ".parquet":
            return _iter_parquet_cells(self._path, self._content, column)
        if self.is_text:
            return _iter_delimited_cells(self._path, self._content, column, "," if self._suffix == ".csv" else "\t")
        return _iter_json_cells(self._path, self._content, column)


def _open_text_stream(content: bytes) -> io.TextIOWrapper:
    return io.TextIOWrapper(io.BytesIO(content), "utf-8-sig", newline="")


def _iter_delimited_cells(path: pathlib.Path, content: bytes, column: str, delimiter: str) -> Iterator[tuple[int, str]]:
    reader = csv.reader(_open_text_stream(content), delimiter=delimiter, strict=True, skipinitialspace=True)
    rows = iter_numbered_rows(str(path), reader, 1)
    header = [name.strip() for name in next(rows, (0, []))[1]]
    index = _find_column_index(column, header, path)
    for line_number, cells in rows:
        if len(cells) != len(header):
            raise ConfigError(f"{path}:{line_number}: {len(cells)} cells, but the header has {len(header)}")
        yield line_number, cells[index]


def _iter_parquet_cells(path: pathlib.Path, content: bytes, column: str) -> Iterator[tuple[int, Any]]:
    """Yield each distinct value with the number of its first row. Only these count towards the size limit."""
    seen_values: set[Any] = set()
    start_row = 1
    limit = f"{_MAX_COLUMN_BYTES // 10**6} MB and {_MAX_COLUMN_EXPANSION_RATIO} times the file's size"
    remaining_bytes = max(_MAX_COLUMN_BYTES, _MAX_COLUMN_EXPANSION_RATIO * len(content))
    try:
        with os.fdopen(create_anonymous_file(), "r+b") as file:
            file.write(content)
            file.seek(0)
            with open_parquet(file, len(content), [column]) as table:
                _find_column_index(column, table.column_names, path)
                for frame in (rows.frame for rows in table.batches):
                    for index, value in _iter_unseen_values(frame.to_series(), table.columns[0], seen_values):
                        remaining_bytes -= _SET_ENTRY_BYTES + (len(value.encode()) if isinstance(value, str) else 0)
                        if remaining_bytes < 0:
                            raise ValueError(f"'{column}' expands past the limit of {limit}")
                        yield start_row + index, value
                    start_row += len(frame)
    except (ValueError, pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise ConfigError(f"{path} cannot be read: {str(error).partition('\n')[0]}") from None


def _iter_unseen_values(series: pl.Series, column: Node, seen_values: set[Any]) -> Iterator[tuple[int, Any]]:
    """Yield each value that is not in `seen_values` with its index, and add it to that set."""
    if series.dtype.is_nested():  # unhashable; the keyword rejects the first value that is not null
        yield from enumerate(convert_values(series, column))
        return
    indices = series.arg_unique()
    for index, value in zip(indices.to_list(), convert_values(series.gather(indices), column), strict=True):
        if value not in seen_values:
            seen_values.add(value)
            yield index, value


def _iter_json_cells(path: pathlib.Path, content: bytes, column: str) -> Iterator[tuple[int, Any]]:
    for line_number, line in enumerate(_open_text_stream(content), 1):
        try:
            yield line_number, msgspec.json.decode(check_depth(line), type=dict).get(column) if line.strip() else None
        except msgspec.MsgspecError, ValueError:
            raise ConfigError(f"{path}:{line_number}: not a JSON object") from None


def _find_column_index(column: str, names: list[str], path: pathlib.Path) -> int:
    if column not in names:
        hint = format_suggestion(column, names) or "; its first line must name them" * (path.suffix != ".parquet")
        if len(names) == 1 and column in names[0] and path.suffix == ".csv":
            hint = "; its cells must be separated by commas"
        raise ConfigError(f"'{column}' is not among the columns of {path}{hint}", ("column",))
    if names.count(column) > 1:
        raise ConfigError(f"{path} has several columns named '{column}'", ("column",))
    return names.index(column)
