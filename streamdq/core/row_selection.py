"""Views of some rows of a decoded batch. Their cost is proportional to those rows, not to the batch."""

from array import array
from collections.abc import Sequence
from typing import Any, override

import numpy as np

from streamdq.core.batch import Batch, IntArray
from streamdq.core.columnar import ChunkedColumn, ColumnarDocuments, JsonColumns
from streamdq.core.formats.base import Document, JsonDocuments, PlainDocuments
from streamdq.core.lazy_values import LazyValues
from streamdq.core.paths import Path
from streamdq.core.table import Table


def select_table_rows(table: Table, rows: IntArray) -> Table:
    """Return a table of the ascending `rows` of `table`, without decoding them again."""
    batch = _select_batch_rows(table.batch, rows)
    masker = table.masker and table.masker.with_batch(batch)
    return Table(batch, _select_documents(table.documents, rows), all_text=table.all_text, masker=masker)


class _SelectedValues(LazyValues[Any]):
    def __init__(self, values: Sequence[Any], rows: IntArray) -> None:
        self._values, self._rows = values, rows

    @override
    def __len__(self) -> int:
        return len(self._rows)

    @override
    def select_values(self, rows: Sequence[int]) -> list[Any]:
        source_rows = self._rows[np.asarray(rows, np.int64)].tolist()
        if isinstance(self._values, LazyValues):
            return self._values.select_values(source_rows)
        return list(map(self._values.__getitem__, source_rows))


class _SelectedColumns(ColumnarDocuments):
    def __init__(self, documents: ColumnarDocuments, rows: IntArray) -> None:
        super().__init__(len(rows), lambda path: None, lambda: list(map(documents.__getitem__, rows.tolist())))
        self._source, self._rows = documents, rows

    @override
    def get_column(self, path: Path) -> ChunkedColumn | None:
        if path not in self._columns:
            column = self._source.get_column(path)
            self._columns[path] = column and column.select_rows(self._rows)
        return self._columns[path]


def _select_batch_rows(batch: Batch, rows: IntArray) -> Batch:
    def select_column(column: Sequence[Any] | None) -> Sequence[Any] | None:
        if type(column) is array:
            return array("q", np.frombuffer(column, np.int64)[rows].tobytes())
        return None if column is None else _SelectedValues(column, rows)

    return Batch(
        _SelectedValues(batch.values, rows),
        batch.origin,
        select_column(range(len(batch)) if batch.offsets is None else batch.offsets),
        select_column(batch.partitions),
        select_column(batch.timestamps),
        select_column(batch.keys),
        select_column(batch.headers),
    )


def _select_documents(documents: Sequence[Document], rows: IntArray) -> Sequence[Document]:
    if isinstance(documents, JsonDocuments | JsonColumns):
        documents_class = PlainDocuments if isinstance(documents, PlainDocuments) else JsonDocuments
        decode_exactly = documents.decode_exactly
        selected = map(documents.__getitem__, rows.tolist())
        return documents_class(selected, lambda indices: decode_exactly(rows[indices].tolist()))
    if isinstance(documents, ColumnarDocuments):
        return _SelectedColumns(documents, rows)
    return list(map(documents.__getitem__, rows.tolist()))
