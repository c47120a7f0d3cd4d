"""CSV and TSV. Cells are text, which is read as the field's declared type; an empty cell is null."""

import csv
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice

from streamdq.core.batch import Batch
from streamdq.core.errors import StreamdqError
from streamdq.core.ruleset import RuleSet
from streamdq.sources.base import MAX_RECORD_BYTES
from streamdq.sources.csv_blocks import CsvRows
from streamdq.sources.csv_converter import RowConverter, get_field_names
from streamdq.sources.csv_header import DetectedHeader, find_header
from streamdq.sources.files import FileSource, Input, split_into_batches
from streamdq.sources.line_blocks import LineBlock
from streamdq.sources.rows import CsvRowFormat, HeaderRow, iter_numbered_rows

_HEADER_DETECTION_LINES = 100
_FORMAT_DETECTION_ROWS = 1000
_MAX_SAMPLE_BYTES = 4_000_000
_MAX_PREVIEW_BLOCKS = 8  # blank rows do not count towards the sample's limits

type _NumberedRow = tuple[int, list[str]]


class CsvSource(FileSource):
    format = CsvRowFormat()
    is_delimited = depends_on_field_types = has_lazy_values = True
    default_delimiter = ","

    def read(self, file: Input, rules: RuleSet | None) -> Iterator[Batch]:
        csv.field_size_limit(MAX_RECORD_BYTES)
        blocks = _BlockReader(file)
        lines = chain.from_iterable(_decode_lines(file.name, block) for block in blocks.iter_preview())
        leading_lines = list(islice(lines, self.options.header_line or 0))
        leading_lines += _take_sample(lines, _HEADER_DETECTION_LINES, len)
        header = find_header(leading_lines, get_field_names(rules), self.options, self.default_delimiter)
        if header is None:
            if self.options.header_line:
                raise StreamdqError(f"{file.name}: there is no header at line {self.options.header_line}")
            return
        blocks.skip_to_line(header.line_number)
        preview = _RowReader(file.name, header, blocks.iter_preview(), header.line_number)
        header_row = self.header_row = HeaderRow(tuple(next(preview.rows, (0, []))[1]), header.delimiter)
        blocks.skip_to_line(preview.next_line_number)
        blocks.can_discard_preview = True
        sample = _take_sample(preview.rows, _FORMAT_DETECTION_ROWS, _estimate_row_bytes)
        sample_cells = [cells for _, cells in sample]
        converter = RowConverter(
            file.name,
            header.line_number,
            header_row,
            rules,
            self.options,
            sample_cells,
            writes_rows=self.needs_whole_records,
        )
        if blocks.has_discarded_preview:
            blocks.skip_to_line(preview.next_line_number)
            yield from _build_batches(converter, sample)
        del lines, leading_lines, preview, sample, sample_cells
        reads_columns = rules is not None and not header.skip_initial_space
        for block in blocks:
            if reads_columns and (values := CsvRows.from_block(block, converter)):
                yield Batch(values, file.name, values.line_numbers)
            else:
                rows = _RowReader(file.name, header, chain([block], blocks), block.first_line_number).iter_block_rows()
                yield from _build_batches(converter, rows)


class TsvSource(CsvSource):
    default_delimiter = "\t"


class _BlockReader:
    """An iterator over a file's blocks that can look ahead."""

    def __init__(self, file: Input) -> None:
        self._blocks, self._previewed_blocks = file.iter_line_blocks(), list[LineBlock]()
        self._min_line_number = 1
        self.can_discard_preview = self.has_discarded_preview = False

    def __iter__(self) -> Iterator[LineBlock]:
        return self

    def __next__(self) -> LineBlock:
        while True:
            block = self._previewed_blocks.pop(0) if self._previewed_blocks else next(self._blocks)
            if self._min_line_number < block.line_numbers.stop:
                return block.drop_lines_before(self._min_line_number)

    def skip_to_line(self, line_number: int) -> None:
        """It does not affect a preview that has started."""
        self._min_line_number = line_number

    def iter_preview(self) -> Iterator[LineBlock]:
        min_line_number = self._min_line_number
        for block in chain(list(self._previewed_blocks), map(self._store_block, self._blocks)):
            if min_line_number < block.line_numbers.stop:
                yield block.drop_lines_before(min_line_number)

    def _store_block(self, block: LineBlock) -> LineBlock:
        if self.can_discard_preview and len(self._previewed_blocks) >= _MAX_PREVIEW_BLOCKS:
            self._previewed_blocks.clear()
            self.has_discarded_preview = True
        self._previewed_blocks.append(block)
        return block


class _RowReader:
    """Reads rows of any shape with the `csv` module, from blocks of which the first starts at a row."""

    def __init__(self, file_name: str, header: DetectedHeader, blocks: Iterable[LineBlock], line_number: int) -> None:
        self._file_name, self._first_line_number, self._block_end_line_number = file_name, line_number, 0
        self._pending_sizes: list[int] = []  # of the blocks that were read since the last row ended
        lines = chain.from_iterable(map(self._read_block, blocks))
        self._reader = csv.reader(
            lines, delimiter=header.delimiter, skipinitialspace=header.skip_initial_space, strict=True
        )
        self.rows = iter_numbered_rows(file_name, self._reader, line_number, self._pending_sizes)

    @property
    def next_line_number(self) -> int:
        return self._first_line_number + self._reader.line_num

    def iter_block_rows(self) -> Iterator[_NumberedRow]:
        """Stop after the first row that ends with a block."""
        for row in self.rows:
            yield row
            if self.next_line_number == self._block_end_line_number:
                return

    def _read_block(self, block: LineBlock) -> list[str]:
        if sum(self._pending_sizes) > MAX_RECORD_BYTES:
            raise StreamdqError(f"{self._file_name}:{block.first_line_number}: a row is over the limit of 16 MB")
        self._pending_sizes.append(len(block.data))
        self._block_end_line_number = block.line_numbers.stop
        return _decode_lines(self._file_name, block)


def _build_batches(converter: RowConverter, rows: Iterable[_NumberedRow]) -> Iterator[Batch]:
    return map(converter.build_batch, split_into_batches((row, _estimate_row_bytes(row)) for row in rows))


def _estimate_row_bytes(row: _NumberedRow) -> int:
    return sum(map(len, row[1])) + 8 * len(row[1])


def _take_sample[Item](items: Iterator[Item], max_count: int, get_size: Callable[[Item], int]) -> list[Item]:
    """Consume up to `max_count` items, but no more once their sizes exceed `_MAX_SAMPLE_BYTES`."""
    sample, sample_bytes = [], 0
    for item in islice(items, max_count):
        sample.append(item)
        if (sample_bytes := sample_bytes + get_size(item)) > _MAX_SAMPLE_BYTES:
            break
    return sample


def _decode_lines(file_name: str, block: LineBlock) -> list[str]:
    lines = block.split_lines()
    if block.first_line_number == 1 and b"\0" in lines[0]:
        raise StreamdqError(f"{file_name}: not UTF-8 text; give --format, or --encoding, such as utf-16-le")
    try:
        return list(map(bytes.decode, lines))
    except UnicodeDecodeError as error:
        line_number = block.first_line_number + lines.index(error.object)
        raise StreamdqError(f"{file_name}:{line_number}: not UTF-8 text; give --encoding, such as cp1252") from None
