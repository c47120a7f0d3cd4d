"""Stores the records of two sources on disk, partitioned by key, so that memory use does not grow with their count."""

import os
import pathlib
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

import msgspec
import numpy as np
import polars as pl
from xxhash import xxh3_64_digest, xxh3_128_digest

from streamdq.analysis.compare.equality import decode_canonical, drop_field, encode_canonical, normalize_key
from streamdq.core.batch import Batch, format_position
from streamdq.core.extract import EMPTY_DOCUMENT
from streamdq.core.fieldtypes import AnyType
from streamdq.core.formats.base import Document, Format
from streamdq.core.masking import create_record_masker
from streamdq.core.paths import Path
from streamdq.core.sensitive import SensitivePaths
from streamdq.core.table import Column, Table
from streamdq.infra.spill import SpillPartitions
from streamdq.sources import Source

SIDE_A, SIDE_B = 0, 1
KEY_COLUMNS = ["key", "key_low"]  # the two halves of the key's 128-bit digest
# At `byte_offset`, the file has `size` bytes: a `StoredKey` in `key_size` bytes, and then the record.
BYTE_RANGE_COLUMNS = ("byte_offset", "size", "key_size")
ENTRY_COLUMNS = (*KEY_COLUMNS, "content", "side", *BYTE_RANGE_COLUMNS, "origin", "partition", "offset")
_MAX_ESTIMATED_ROWS = 50_000_000  # caps the spill partition count; with more rows, each partition grows
_MIN_BYTES_PER_RECORD = 20  # compressed or not
_encode_json = msgspec.json.Encoder(enc_hook=str).encode

type SpoolEntry = Mapping[str, int]  # one record's `ENTRY_COLUMNS`; `content` is a digest of the record


class StoredKey(NamedTuple):
    components: list[Any]
    hidden_indices: Sequence[int] = ()  # of the components that must not be shown
    secret_texts: Sequence[str] = ()  # of the whole record, with its ignored fields, key and headers


@contextmanager
def open_spool(
    sources: Sequence[Source], key_paths: Sequence[Path], ignored_paths: Sequence[Path], sensitive_paths: SensitivePaths
) -> Iterator[Spool]:
    row_count = min(sum(map(_estimate_row_count, sources)), _MAX_ESTIMATED_ROWS)
    # The records are stored in an anonymous file, which is deleted even if the process is killed.
    with tempfile.TemporaryDirectory(prefix="streamdq-") as directory, tempfile.TemporaryFile() as file:
        spill_partitions = SpillPartitions(pathlib.Path(directory, "keys"), ENTRY_COLUMNS, "key", row_count)
        yield Spool(
            key_paths, ignored_paths, sensitive_paths, [source.format for source in sources], spill_partitions, file
        )


def _estimate_row_count(source: Source) -> int:
    if source.total is None:
        return _MAX_ESTIMATED_ROWS
    return source.total // _MIN_BYTES_PER_RECORD if source.unit == "bytes" else source.total


@dataclass
class Spool:
    _key_paths: Sequence[Path]
    _ignored_paths: Sequence[Path]
    _sensitive_paths: SensitivePaths
    _formats: list[Format]
    _spill_partitions: SpillPartitions
    _file: IO[bytes]
    _origin_ids: dict[str, int] = field(default_factory=dict)
    keyed_counts: list[int] = field(default_factory=lambda: [0, 0])  # record counts by side
    unkeyed_counts: list[int] = field(default_factory=lambda: [0, 0])

    def add_batch(self, side: int, batch: Batch, documents: list[Document | None]) -> None:
        """Removes the ignored fields from `documents` in place."""
        table = Table(batch, [EMPTY_DOCUMENT if document is None else document for document in documents])
        key_columns = [table.extract_column(Column(path, AnyType())).values for path in self._key_paths]
        side_format, other_format = self._formats[side], self._formats[1 - side]
        is_cell = side_format.all_text and not other_format.all_text
        is_finite = side_format.all_text or side_format.has_only_finite_numbers
        normalized_columns = ([normalize_key(value, is_cell=is_cell) for value in column] for column in key_columns)
        keys = list(zip(*normalized_columns, strict=True))
        keyed_documents = {
            row: document for row, document in enumerate(documents) if document is not None and None not in keys[row]
        }
        rows = list(keyed_documents)
        self.unkeyed_counts[side] += len(batch) - len(rows)
        self.keyed_counts[side] += len(rows)
        if not rows:
            return
        raw_keys = list(zip(*key_columns, strict=True))
        if self._sensitive_paths.paths:
            encoded_keys = [self._encode_masked_key(raw_keys[row], batch, row, documents[row]) for row in rows]
        else:
            encoded_keys = [_encode_json((raw_keys[row],)) for row in rows]
        for path in self._ignored_paths:
            for document in keyed_documents.values():
                drop_field(document, path)
        contents = [encode_canonical(document, is_finite=is_finite) for document in keyed_documents.values()]
        digests = np.frombuffer(b"".join([xxh3_128_digest(_encode_json(keys[row])) for row in rows]), np.int64)
        key_sizes = np.array(list(map(len, encoded_keys)))
        sizes = key_sizes + list(map(len, contents))
        columns = {
            "key": digests[::2],
            "key_low": digests[1::2],
            "content": np.frombuffer(b"".join(map(xxh3_64_digest, contents)), np.int64),
            "byte_offset": self._file.tell() + sizes.cumsum() - sizes,
            "size": sizes,
            "key_size": key_sizes,
            "partition": np.array(batch.partitions or [-1] * len(batch))[rows],
            "offset": np.array(batch.offsets or range(len(batch)))[rows],
        }
        self._file.write(b"".join(map(bytes.__add__, encoded_keys, contents, strict=True)))
        origin_id = self._origin_ids.setdefault(batch.origin, len(self._origin_ids))
        self._spill_partitions.add_rows(pl.DataFrame(columns), side=side, origin=origin_id)

    def iter_partitions(self) -> Iterator[tuple[pl.DataFrame, pl.DataFrame]]:
        """Yield the entries of side A and of side B for each spill partition."""
        self._file.flush()
        return ((partition.filter(side=SIDE_A), partition.filter(side=SIDE_B)) for partition in self._spill_partitions)

    def read_record(self, byte_offset: int, size_bytes: int, key_size_bytes: int) -> Any:
        return self._read_value(byte_offset + key_size_bytes, size_bytes - key_size_bytes)

    def read_key(self, byte_offset: int, key_size_bytes: int) -> StoredKey:
        return StoredKey(*self._read_value(byte_offset, key_size_bytes))

    def format_position(self, entry: SpoolEntry) -> str:
        partition = None if entry["partition"] < 0 else entry["partition"]
        return format_position(list(self._origin_ids)[entry["origin"]], partition, entry["offset"])

    def _encode_masked_key(self, key: Sequence[Any], batch: Batch, row: int, document: Document | None) -> bytes:
        masker = create_record_masker(self._sensitive_paths, batch, row, document)
        hidden_indices = [index for index, path in enumerate(self._key_paths) if masker.is_hidden(path, key[index])]
        return _encode_json((key, hidden_indices, list(masker.iter_secret_texts())))

    def _read_value(self, byte_offset: int, size_bytes: int) -> Any:
        return decode_canonical(os.pread(self._file.fileno(), size_bytes, byte_offset))
