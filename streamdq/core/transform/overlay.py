"""Replaces some documents of a decoded batch, so that the unchanged records are not decoded again."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import override

import numpy as np

from streamdq.core.batch import IntArray, build_mask, replace_items
from streamdq.core.columnar import Chunk, ChunkedColumn, ColumnarDocuments, JsonColumns
from streamdq.core.extract import ExtractedValues, extract_values
from streamdq.core.formats.base import Document, JsonDocuments
from streamdq.core.paths import Path


def replace_documents(
    documents: Sequence[Document], rows: IntArray, new_documents: Sequence[Document], changed_paths: Collection[Path]
) -> Sequence[Document]:
    """`new_documents` are those of `rows`, from the same decoder, and differ from the old only at `changed_paths`."""
    overlay = _Overlay(documents, rows, new_documents, changed_paths)
    if isinstance(documents, JsonColumns):
        columns = {path: overlay.build_json_column(path, column) for path, column in documents.columns_by_path.items()}
        built_columns = {path: column for path, column in columns.items() if column}
        return JsonColumns(
            len(documents), built_columns, overlay.build_list, overlay.decode_exactly, documents.empty_rows
        )
    if isinstance(documents, ColumnarDocuments):
        return _OverlaidColumns(len(documents), partial(overlay.build_column, documents), overlay.build_list)
    if isinstance(documents, JsonDocuments):
        return type(documents)(overlay.build_list(), overlay.decode_exactly)
    return overlay.build_list()


def is_overlapping(path: Path, other_paths: Iterable[Path]) -> bool:
    return any(path.is_prefix_of(other) or other.is_prefix_of(path) for other in other_paths)


class _OverlaidColumns(ColumnarDocuments):
    @override
    def get_column(self, path: Path) -> ChunkedColumn | None:
        """`read_column` has already looked for the flat name."""
        if path not in self._columns:
            self._columns[path] = self._read_column(path)
        return self._columns[path]


class _Overlay:
    def __init__(
        self, old: Sequence[Document], rows: IntArray, new: Sequence[Document], changed_paths: Collection[Path]
    ) -> None:
        self._old, self._rows, self._new, self._changed_paths = old, rows, new, changed_paths

    def build_list(self) -> list[Document]:
        return replace_items(self._old, self._rows, self._new)

    def decode_exactly(self, rows: list[int]) -> list[Document]:
        assert isinstance(self._old, JsonDocuments | JsonColumns) and isinstance(self._new, JsonDocuments | JsonColumns)
        indices = dict(zip(self._rows.tolist(), range(len(self._rows)), strict=True))
        old_documents = iter(self._old.decode_exactly([row for row in rows if row not in indices]))
        new_documents = iter(self._new.decode_exactly([indices[row] for row in rows if row in indices]))
        return [next(new_documents if row in indices else old_documents) for row in rows]

    def build_column(self, documents: ColumnarDocuments, path: Path) -> ChunkedColumn | None:
        if (column := documents.get_column(path)) is None or not is_overlapping(path, self._changed_paths):
            return column
        chunk = self._build_chunk(path, column.rows)
        return None if chunk is None else replace(column, chunks=[*column.chunks, chunk])

    def build_json_column(
        self, path: Path, column: ChunkedColumn | ExtractedValues
    ) -> ChunkedColumn | ExtractedValues | None:
        """A changed column has Python values, because `Table` restores the digits only of those."""
        if not is_overlapping(path, self._changed_paths):
            return column
        if (chunk := self._build_chunk(path, column.rows)) is None:
            return None
        assert chunk.indices is not None
        values = column.values if isinstance(column, ExtractedValues) else column.get_values(np.arange(column.size))
        return ExtractedValues(replace_items(values, chunk.indices, chunk.data), column.rows, column.indexes)

    def _build_chunk(self, path: Path, element_rows: IntArray | None) -> Chunk | None:
        """Return the new values at `path`, or None if a change has removed elements of its list."""
        indices = self._rows
        if element_rows is not None:
            is_replaced = build_mask(self._rows, len(self._old))[element_rows]
            indices = np.flatnonzero(is_replaced)
        values = extract_values(self._new, path).values
        return Chunk(values, indices) if len(values) == len(indices) else None
