"""The records of a source of delimited text."""

import csv
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, override

from streamdq.core.batch import Headers
from streamdq.core.errors import StreamdqError
from streamdq.core.formats.base import Document
from streamdq.core.patch import ObjectPatch, patch_value
from streamdq.core.paths import Path
from streamdq.sources.tabular import TabularFormat

MAX_ROW_CELLS = 1_000_000  # a cell of three bytes takes 60 bytes of memory


@dataclass(frozen=True)
class HeaderRow:
    cells: tuple[str, ...]
    delimiter: str

    @property
    def column_names(self) -> list[str]:
        """The column names used without rules. A second `note` becomes `note[2]`, so that no column is lost."""
        name_counts: Counter[str] = Counter()
        names = []
        for name in map(str.strip, self.cells):
            name_counts[name] += 1
            names.append(name if name_counts[name] == 1 else f"{name}[{name_counts[name]}]")
        return names


class Row(NamedTuple):
    cells: list[str]  # as in the file
    document: Document
    update_cells: Callable[[list[str], Document], list[str]] | None = None  # returns the cells with members changed


class CsvRowFormat(TabularFormat):
    all_text = True

    @override
    def decoder(self, paths: Collection[Path] | None) -> Callable[[Row], Document]:
        return lambda row: row.document

    @override
    def apply_patch(self, original: Any, before: Document, patch: ObjectPatch, headers: Headers | None) -> Any:
        document = patch_value(before, patch)
        members = {name: document.get(name) for name in patch}
        return original._replace(cells=original.update_cells(original.cells, members), document=document)

    @override
    def encode_values(self, values: Sequence[Row]) -> Sequence[bytes]:
        return [",".join(row.cells).encode() for row in values]


def iter_numbered_rows(
    file_name: str, reader: Any, first_line_number: int, pending_sizes: list[int] | None = None
) -> Iterator[tuple[int, list[str]]]:
    """Yield each non-blank row of a `csv.reader`, with the number of its first line. A row clears `pending_sizes`."""
    line_number = first_line_number
    try:
        for cells in reader:
            if pending_sizes:
                pending_sizes.clear()
            if len(cells) > MAX_ROW_CELLS:
                raise StreamdqError(f"{file_name}:{line_number}: a row is over the limit of {MAX_ROW_CELLS:,} cells")
            if cells and (cells[0].strip() or "".join(cells).strip()):
                yield line_number, cells
            line_number = first_line_number + reader.line_num
    except csv.Error as error:  # fatal, since after an unbalanced quote the start of the next row is unknown
        hint = 'close the quote, and write a quote inside one as ""'
        raise StreamdqError(f"{file_name}:{line_number}: {error}; {hint}") from None
