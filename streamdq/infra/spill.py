"""Rows of integers on disk, hashed into partitions that each fit in memory."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl

ROWS_PER_PARTITION = 250_000
_ROWS_PER_WRITE = 500  # per partition; with fewer, opening the files would take most of the time


class SpillPartitions:
    """Rows with the same value in `key_column` are in the same partition, in insertion order."""

    def __init__(self, directory: Path, columns: tuple[str, ...], key_column: str, max_rows: int) -> None:
        directory.mkdir()
        self._directory, self._columns, self._key_column = directory, columns, key_column
        self._partition_count = max_rows // ROWS_PER_PARTITION + 1
        self._buffered_frames: list[pl.DataFrame] = []

    def add_rows(self, frame: pl.DataFrame, **computed_columns: int | pl.Expr) -> None:
        """A column that is in neither `frame` nor `computed_columns` is filled with 0."""
        if frame.is_empty():
            return
        zeros = {name: 0 for name in self._columns if name not in frame.columns}
        frame = frame.with_columns(**(zeros | computed_columns))
        self._buffered_frames.append(frame.select(pl.col(self._columns).cast(pl.Int64)))
        if sum(map(len, self._buffered_frames)) >= self._partition_count * _ROWS_PER_WRITE:
            self._flush_buffer()

    def _flush_buffer(self) -> None:
        frame, self._buffered_frames = pl.concat(self._buffered_frames), []
        # Split in NumPy, because one Polars call per partition would cost more than its few rows.
        rows = frame.to_numpy(order="c")
        row_partitions = (frame[self._key_column].hash() % self._partition_count).to_numpy()
        order = row_partitions.argsort(kind="stable")
        partitions, starts = np.unique(row_partitions[order], return_index=True)
        for partition, partition_rows in zip(partitions.tolist(), np.split(rows[order], starts[1:]), strict=True):
            with (self._directory / str(partition)).open("ab") as file:
                file.write(partition_rows.tobytes())

    def __iter__(self) -> Iterator[pl.DataFrame]:
        if self._buffered_frames:
            self._flush_buffer()
        for file in sorted(self._directory.iterdir()):
            rows = np.fromfile(file, np.int64).reshape(-1, len(self._columns))
            yield pl.from_numpy(rows, list(self._columns), orient="row")
