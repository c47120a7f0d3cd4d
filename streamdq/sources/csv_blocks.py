"""Reads a block of CSV as columns, if its rows are so regular that Polars and the `csv` module agree on them."""

import csv
import io
import re
from collections.abc import Collection, Sequence
from itertools import repeat
from typing import override

import numpy as np
import polars as pl

from streamdq.core.batch import IntArray, Mask, build_mask
from streamdq.core.columnar import Chunk, ChunkedColumn
from streamdq.core.paths import Path
from streamdq.sources.cell_parsing import AmbiguousCellError
from streamdq.sources.csv_converter import RowConverter
from streamdq.sources.line_blocks import LineBlock
from streamdq.sources.rows import MAX_ROW_CELLS, Row
from streamdq.sources.tabular import ColumnReader, TabularValues

_MIN_BLOCK_LINES = 200  # for fewer, the calls into Polars cost more than they save
_DELIMITERS = {",", ";", "\t", "|"}
_QUOTE, _LINE_FEED, _CARRIAGE_RETURN = b'"\n\r'
_ALPHANUMERIC_PATTERN = re.compile(rb"[0-9A-Za-z]")
_IS_ALPHANUMERIC = np.array([bytes([byte]).isalnum() for byte in range(256)])


class CsvRows(TabularValues[Row]):
    """Valid UTF-8, in which each row has a cell for every heading, is not blank, and follows RFC 4180's quoting."""

    def __init__(self, data: bytes, row_offsets: IntArray, line_numbers: Sequence[int], converter: RowConverter):
        """`row_offsets` has the start of each row, and then the length of `data`."""
        self._data, self._row_offsets, self.line_numbers, self._converter = data, row_offsets, line_numbers, converter

    @classmethod
    def from_block(cls, block: LineBlock, converter: RowConverter) -> CsvRows | None:
        """`block` must start at a row. Return None if it has an irregular row, or ends inside one."""
        if len(block.line_ends) < _MIN_BLOCK_LINES or converter.delimiter not in _DELIMITERS:
            return None
        if converter.column_count > MAX_ROW_CELLS or block.has_bare_carriage_return or not _is_utf8(block.data):
            return None
        characters, delimiter = np.frombuffer(block.data, np.uint8), ord(converter.delimiter)
        delimiter_offsets, row_ends = np.flatnonzero(characters == delimiter), block.line_ends
        line_numbers: Sequence[int] = block.line_numbers
        if _QUOTE in block.data:
            quote_offsets = np.flatnonzero(characters == _QUOTE)
            if not _are_valid_quotes(characters, quote_offsets, delimiter):
                return None
            delimiter_offsets = delimiter_offsets[_find_unquoted(delimiter_offsets, quote_offsets)]
            if not (is_row_end := _find_unquoted(row_ends - 1, quote_offsets)).all():
                row_ends = row_ends[is_row_end]
                line_numbers = (block.first_line_number + np.flatnonzero(np.append(True, is_row_end[:-1]))).tolist()
        row_offsets = np.append(0, row_ends)
        delimiter_counts = np.diff(delimiter_offsets.searchsorted(row_offsets))
        if (delimiter_counts != converter.column_count - 1).any() or _may_have_blank_row(block.data, row_offsets):
            return None
        return cls(block.data, row_offsets, line_numbers, converter)

    @override
    def __len__(self) -> int:
        return len(self.line_numbers)

    @override
    def select_values(self, rows: Sequence[int]) -> list[Row]:
        offsets, data = self._row_offsets.tolist(), self._data
        texts = [data[offsets[row] : offsets[row + 1]].decode() for row in rows]
        csv.field_size_limit(max(csv.field_size_limit(), len(data)))  # a worker process has the default limit
        reader = csv.reader(texts, delimiter=self._converter.delimiter)
        numbered_rows = list(zip(map(self.line_numbers.__getitem__, rows), reader, strict=True))
        return list(self._converter.build_batch(numbered_rows).values)

    @override
    def slice_values(self, rows: range) -> CsvRows:
        offsets, line_numbers = self._row_offsets[rows.start : rows.stop + 1], self.line_numbers[rows.start : rows.stop]
        return CsvRows(self._data[offsets[0] : offsets[-1]], offsets - offsets[0], line_numbers, self._converter)

    @override
    def build_column_reader(self, paths: Collection[Path]) -> ColumnReader | None:
        if self._converter.reads_json_cells or not (indices := self._converter.column_indices):
            return None
        frame = self._read_frame(sorted(indices.values()))
        try:
            columns = self._converter.convert_columns({name: frame[str(index)] for name, index in indices.items()})
        except AmbiguousCellError:  # building the documents reports the first one, with its line number
            return None

        def read_column(path: Path) -> ChunkedColumn | None:
            series = columns.get(str(path.steps[0]))
            return None if path.list_path else ChunkedColumn(len(self), [] if series is None else [Chunk(series)])

        return read_column

    @override
    def encode_values(self) -> Sequence[bytes]:
        if _QUOTE not in self._data:
            lines = io.BytesIO(self._data.replace(self._converter.delimiter.encode(), b","))
            return list(map(bytes.rstrip, lines, repeat(b"\r\n")))
        frame = self._read_frame(list(range(self._converter.column_count)))
        return frame.select(pl.concat_str(pl.all().fill_null(""), separator=",").cast(pl.Binary)).to_series().to_list()

    def _read_frame(self, column_indices: list[int]) -> pl.DataFrame:
        """Each column is named by its index. The added header also keeps Polars from detecting a BOM or compression."""
        delimiter = self._converter.delimiter
        header = delimiter.join(map(str, range(self._converter.column_count))).encode()
        content = b"\n".join([header, self._data])
        return pl.read_csv(content, separator=delimiter, columns=column_indices, infer_schema=False).rechunk()


def _is_utf8(data: bytes) -> bool:
    try:
        return data.isascii() or bool(data.decode())
    except UnicodeDecodeError:
        return False


def _are_valid_quotes(characters: np.typing.NDArray[np.uint8], quote_offsets: IntArray, delimiter: int) -> bool:
    """Whether each pair of quotes encloses a whole cell, or the part of one up to an escaped quote."""
    if len(quote_offsets) % 2:
        return False
    is_boundary = build_mask([delimiter, _QUOTE, _LINE_FEED, _CARRIAGE_RETURN], 256)
    # At either end of the block, clipping selects the quote itself.
    neighbors = characters.take(quote_offsets.reshape(-1, 2) + np.array([-1, 1]), mode="clip")
    return bool(is_boundary[neighbors].all())


def _find_unquoted(offsets: IntArray, quote_offsets: IntArray) -> Mask:
    return np.equal(quote_offsets.searchsorted(offsets, "right") & 1, 0)


def _may_have_blank_row(data: bytes, row_offsets: IntArray) -> bool:
    """A row with an ASCII letter or digit is not blank. Most rows start with one."""
    characters, starts = np.frombuffer(data, np.uint8), row_offsets[:-1]
    first_characters = characters.take(starts + (characters[starts] == _QUOTE), mode="clip")
    rows = np.flatnonzero(~_IS_ALPHANUMERIC[first_characters])
    return not all(
        map(_ALPHANUMERIC_PATTERN.search, repeat(data), starts[rows].tolist(), row_offsets[rows + 1].tolist())
    )
