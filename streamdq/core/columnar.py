"""A batch that a format decoded to columns. Python values are built only for the elements that need them."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self, override

import numpy as np
import polars as pl

from streamdq.core.batch import IntArray
from streamdq.core.extract import ExtractedValues, Unreachable
from streamdq.core.paths import Path


@dataclass(frozen=True)
class Chunk:
    """Some elements of a column, as a series or as decoded Python values.

    A series stands for the values that `to_values` returns, and `FieldType.convert_series` reads it by its dtype. A
    `Struct` series needs only its nulls, and a `List` series its lengths: their contents come from the documents.
    """

    data: pl.Series | list[Any]
    indices: IntArray | None = None  # the element of each value; None if the chunk is the whole column
    to_values: Callable[[pl.Series], list[Any]] = pl.Series.to_list  # converts any selection of `data`

    @property
    def has_containers(self) -> bool:
        return isinstance(self.data, pl.Series) and isinstance(self.data.dtype, pl.Struct | pl.List)

    def has_values(self) -> bool:
        if isinstance(self.data, pl.Series):
            return self.data.null_count() < len(self.data)
        return any(value is not None and type(value) is not Unreachable for value in self.data)

    def select_values(self, offsets: IntArray) -> Chunk:
        """Return the values at `offsets` of `data` as Python values. An object or a list is empty."""
        indices = offsets if self.indices is None else self.indices[offsets]
        if not isinstance(self.data, pl.Series):
            return Chunk(list(map(self.data.__getitem__, offsets.tolist())), indices)
        series = self.data[offsets]  # `gather` would run a query
        if self.has_containers:
            container_type = dict if isinstance(series.dtype, pl.Struct) else list
            return Chunk([None if is_null else container_type() for is_null in series.is_null().to_list()], indices)
        return Chunk(self.to_values(series), indices)


@dataclass(frozen=True)
class ChunkedColumn:
    """The values at one path. No two chunks have the same element, and an element that none has is null."""

    size: int
    chunks: Sequence[Chunk] = ()
    rows: IntArray | None = None  # as in `ExtractedValues`
    indexes: tuple[IntArray, ...] = ()

    @classmethod
    def from_values(cls, extracted: ExtractedValues) -> Self:
        return cls(len(extracted.values), [Chunk(extracted.values)], extracted.rows, extracted.indexes)

    @property
    def has_containers(self) -> bool:
        return any(chunk.has_containers for chunk in self.chunks)

    def has_values(self) -> bool:
        return any(chunk.has_values() for chunk in self.chunks)

    def get_values(self, element_indices: IntArray | list[int]) -> list[Any]:
        """Return the Python values of the given elements. An object or a list may be empty."""
        offsets, start = self.chunk_offsets[element_indices], 0
        values: list[Any] = [None] * len(offsets)
        for chunk in self.chunks:
            selected = np.flatnonzero((offsets >= start) & (offsets < start + len(chunk.data)))
            if len(selected):
                chunk_values = list(chunk.select_values(offsets[selected] - start).data)
                if len(selected) == len(values):
                    return chunk_values
                for index, value in zip(selected.tolist(), chunk_values, strict=True):
                    values[index] = value
            start += len(chunk.data)
        return values

    def select_rows(self, rows: IntArray) -> ChunkedColumn:
        """Return the column of a batch that has only the ascending `rows`."""
        elements, new_rows = rows, None
        if self.rows is not None:
            starts = self.rows.searchsorted(rows)
            counts = self.rows.searchsorted(rows, "right") - starts
            new_rows = np.repeat(np.arange(len(rows)), counts)
            shifts = starts - (counts.cumsum() - counts)
            elements = np.arange(len(new_rows)) + shifts[new_rows]
        offsets, start, chunks = self.chunk_offsets[elements], 0, []
        for chunk in self.chunks:
            selected = np.flatnonzero((offsets >= start) & (offsets < start + len(chunk.data)))
            if len(selected):
                data, data_offsets = chunk.data, offsets[selected] - start
                data = data[data_offsets] if isinstance(data, pl.Series) else chunk.select_values(data_offsets).data
                chunks.append(Chunk(data, None if len(selected) == len(elements) else selected, chunk.to_values))
            start += len(chunk.data)
        return ChunkedColumn(len(elements), chunks, new_rows, tuple(indices[elements] for indices in self.indexes))

    @cached_property
    def chunk_offsets(self) -> IntArray:
        """Each element's offset in the concatenated chunks, or their total length. A later chunk takes precedence."""
        offsets, start = np.full(self.size, sum(len(chunk.data) for chunk in self.chunks)), 0
        for chunk in self.chunks:
            stop = start + len(chunk.data)
            offsets[slice(None) if chunk.indices is None else chunk.indices] = np.arange(start, stop)
            start = stop
        return offsets


def merge_columns(path: Path, parts: Sequence[tuple[IntArray, ChunkedColumn]], row_count: int) -> ChunkedColumn:
    """Combine the columns at `path` of disjoint parts of a batch. Each part has its rows in the batch."""
    if path.list_path is None:
        return ChunkedColumn(row_count, [chunk for rows, column in parts for chunk in _move_chunks(column, rows)])
    no_elements = np.empty(0, np.int64)
    element_rows = np.concatenate([no_elements, *(rows[column.rows] for rows, column in parts)])
    order = np.argsort(element_rows, kind="stable")
    new_indices, chunks, start = np.empty_like(order), list[Chunk](), 0
    new_indices[order] = np.arange(len(order))
    for _, column in parts:
        chunks += _move_chunks(column, new_indices[start : start + column.size])
        start += column.size
    indexes = tuple(
        np.concatenate([no_elements, *(column.indexes[depth] for _, column in parts)])[order]
        for depth in range(path.steps.count(None))
    )
    return ChunkedColumn(len(order), chunks, element_rows[order], indexes)


def _move_chunks(column: ChunkedColumn, new_indices: IntArray) -> list[Chunk]:
    return [
        replace(chunk, indices=new_indices if chunk.indices is None else new_indices[chunk.indices])
        for chunk in column.chunks
    ]


class ColumnarDocuments(Sequence[dict[str, Any]]):
    """Documents that `Table` reads by column. Accessing any document builds all of them, once.

    `read_column` returns the values that `extract_values` would find at a path, except under its `flat_name`. It
    returns None if only the documents have them.
    """

    empty_rows: Container[int] = ()  # some of the rows that have no value at any path

    def __init__(
        self,
        row_count: int,
        read_column: Callable[[Path], ChunkedColumn | None],
        build_documents: Callable[[], list[dict[str, Any]]],
    ) -> None:
        self._row_count, self._read_column, self._build_documents = row_count, read_column, build_documents
        self._columns: dict[Path, ChunkedColumn | None] = {}

    def get_column(self, path: Path) -> ChunkedColumn | None:
        if path not in self._columns:
            column = self._read_column(path)
            if column and path.flat_name:
                flat_column = self._read_column(Path((path.flat_name,)))
                if flat_column is None or flat_column.has_values():
                    column = None if column.chunks else flat_column
            self._columns[path] = column
        return self._columns[path]

    @cached_property
    def _documents(self) -> list[dict[str, Any]]:
        return self._build_documents()

    @override
    def __len__(self) -> int:
        return self._row_count

    @override
    def __getitem__(self, index: Any) -> Any:
        return self._documents[index]

    @override
    def __iter__(self) -> Iterator[dict[str, Any]]:
        return iter(self._documents)


class JsonColumns(ColumnarDocuments):
    """The columnar form of `JsonDocuments`. `columns` has the results of `extract_values`, some of them as series."""

    def __init__(
        self,
        row_count: int,
        columns: Mapping[Path, ChunkedColumn | ExtractedValues],
        build_documents: Callable[[], list[dict[str, Any]]],
        decode_exactly: Callable[[list[int]], Iterable[dict[str, Any]]],
        empty_rows: Container[int],
    ) -> None:
        super().__init__(row_count, lambda path: None, build_documents)
        self._columns = {path: column for path, column in columns.items() if isinstance(column, ChunkedColumn)}
        self.values_by_path = {path: column for path, column in columns.items() if isinstance(column, ExtractedValues)}
        self.decode_exactly, self.empty_rows, self.columns_by_path = decode_exactly, empty_rows, columns
