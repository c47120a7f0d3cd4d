"""Detects the delimiter and the header row in the first lines of a CSV file."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from streamdq.core.errors import StreamdqError
from streamdq.core.text import normalize_name
from streamdq.sources.base import SourceOptions
from streamdq.sources.rows import iter_numbered_rows

_CANDIDATE_DELIMITERS = ",;\t|"
_MAX_HEADER_CANDIDATES = 30


@dataclass(frozen=True)
class DetectedHeader:
    line_number: int
    delimiter: str
    skip_initial_space: bool  # a space follows each delimiter


def find_header(
    lines: list[str], field_names: set[str], options: SourceOptions, default_delimiter: str
) -> DetectedHeader | None:
    """Return the first row with the most `field_names` or, if none has any, the first that is as wide as most rows."""
    sep_line = re.fullmatch(r'"?sep=(.)"?\s*', lines[0], re.DOTALL) if lines else None  # Excel's delimiter declaration
    delimiters = options.delimiter or (sep_line[1] if sep_line else default_delimiter + _CANDIDATE_DELIMITERS)
    expected_names = set(map(normalize_name, field_names))
    candidates: dict[DetectedHeader, tuple[int, ...]] = {}  # with their scores
    for delimiter in dict.fromkeys(delimiters):
        rows = list(_iter_rows(lines, delimiter, options.header_line or (2 if sep_line else 1)))
        width_counts = Counter(len(cells) for _, cells in rows)
        row_count, width = max(((count, width) for width, count in width_counts.items()), default=(0, 0))
        for line_number, cells in rows[: 1 if options.header_line else _MAX_HEADER_CANDIDATES]:
            non_empty_count = sum(bool(cell.strip()) for cell in cells)
            is_dense = len(cells) > 1 and 2 * non_empty_count > width
            is_padded = non_empty_count > 1 and all(cell.startswith(" ") for cell in cells[1:] if cell)
            match_count = len(expected_names.intersection(normalize_name(cell).strip('"') for cell in cells))
            header = DetectedHeader(line_number, delimiter, is_padded and delimiter != " ")
            candidates[header] = match_count, is_dense, row_count * (width > 1), width
    return max(candidates, key=candidates.__getitem__, default=None)


def _iter_rows(lines: list[str], delimiter: str, first_line_number: int) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines[first_line_number - 1 :], delimiter=delimiter)
    with suppress(StreamdqError):  # score the rows before a syntax error
        yield from iter_numbered_rows("", reader, first_line_number)
