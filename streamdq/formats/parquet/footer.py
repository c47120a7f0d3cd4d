"""Reads a Parquet footer, and copies column chunks to an in-memory file for Polars to decode.

Polars imports every type of a file's schema, whichever columns are selected. It panics on some, and drops or clamps
others. The copy therefore has only the selected columns, with their physical types.
"""

import binascii
import io
import os
import struct
from collections.abc import Collection
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import IO, Any, NamedTuple

from streamdq.formats.parquet.arrow_schema import apply_arrow_schema
from streamdq.formats.parquet.schema import ELEMENT_SELECTION, Node, build_storage_elements, parse_columns
from streamdq.formats.parquet.thrift import CompactDecoder, Int64, Selection, encode_struct

_MAGIC, _ENCRYPTED_MAGIC = b"PAR1", b"PARE"
_TRAILER_BYTES = 8  # the footer's size, and the magic bytes
_COPY_BYTES = 1 << 20
# Field ids in parquet.thrift, of FileMetaData, KeyValue, RowGroup, ColumnChunk and ColumnMetaData.
_VERSION, _SCHEMA, _NUM_ROWS, _ROW_GROUPS, _KEY_VALUE_METADATA = range(1, 6)
_KEY, _VALUE = 1, 2
_COLUMNS, _TOTAL_BYTE_SIZE, _GROUP_NUM_ROWS = range(1, 4)
_FILE_PATH, _FILE_OFFSET, _META_DATA, _CRYPTO_METADATA = 1, 2, 3, 8
_TYPE, _ENCODINGS, _PATH_IN_SCHEMA, _CODEC, _NUM_VALUES, _UNCOMPRESSED_SIZE, _COMPRESSED_SIZE = range(1, 8)
_DATA_PAGE_OFFSET, _DICTIONARY_PAGE_OFFSET = 9, 11
_CHUNK_FIELD_IDS = _CODEC, _NUM_VALUES, _UNCOMPRESSED_SIZE, _COMPRESSED_SIZE, _DATA_PAGE_OFFSET, _DICTIONARY_PAGE_OFFSET
_CHUNK_SELECTION: Selection = {
    _FILE_PATH: {},
    _META_DATA: {field_id: {} for field_id in _CHUNK_FIELD_IDS},
    _CRYPTO_METADATA: {},
}
_FOOTER_SELECTION: Selection = {
    _SCHEMA: ELEMENT_SELECTION,
    _NUM_ROWS: {},
    _ROW_GROUPS: {_COLUMNS: _CHUNK_SELECTION, _GROUP_NUM_ROWS: {}},
    _KEY_VALUE_METADATA: {_KEY: {}, _VALUE: {}},
}


class Chunk(NamedTuple):
    """The pages of one leaf in one row group."""

    offset: int
    stored_bytes: int
    uncompressed_bytes: int
    value_count: int  # with nulls and empty lists
    codec: int


@dataclass
class RowGroup:
    number: int  # from 1
    row_count: int
    chunks_by_column: list[list[Chunk]]  # for the selected columns


class Footer(NamedTuple):
    column_names: list[str]  # of all columns
    columns: list[Node]  # the selected ones
    row_groups: list[RowGroup]  # those with rows


def read_footer(file: IO[bytes], selected_names: Collection[str] | None) -> Footer:
    """Select the columns in `selected_names`, or all if it is None. Raise `ValueError` if one cannot be read."""
    try:
        return _parse_footer(_read_metadata(file), selected_names)
    except LookupError, TypeError, AttributeError, RecursionError, struct.error, binascii.Error:
        raise ValueError("its footer is corrupt") from None


def _parse_footer(metadata: dict[int, Any], selected_names: Collection[str] | None) -> Footer:
    columns = parse_columns(metadata[_SCHEMA])
    for entry in metadata.get(_KEY_VALUE_METADATA, ()):
        if entry[_KEY] == b"ARROW:schema":
            apply_arrow_schema(columns, entry[_VALUE])
    leaf_offsets = list(accumulate((len(column.list_leaves()) for column in columns), initial=0))
    selection: dict[str, tuple[Node, slice]] = {}
    for column, (start, stop) in zip(columns, pairwise(leaf_offsets), strict=True):
        if selected_names is None or column.name in selected_names:
            if column.name in selection:
                raise ValueError(f"it has two columns named '{column.name}'")
            if any(node.logical_type == "variant" for node in column.iter_nodes()):
                raise ValueError(f"column '{column.name}' has the unsupported type VARIANT; write it as JSON")
            selection[column.name] = column, slice(start, stop)
    row_groups = []
    for number, group in enumerate(metadata[_ROW_GROUPS], 1):
        if len(group[_COLUMNS]) != leaf_offsets[-1]:
            raise ValueError(f"row group {number} does not have the columns of the schema")
        row_groups.append(RowGroup(number, group[_GROUP_NUM_ROWS], []))
        for column, leaf_slice in selection.values():
            chunks = [_parse_chunk(chunk, column, row_groups[-1]) for chunk in group[_COLUMNS][leaf_slice]]
            row_groups[-1].chunks_by_column.append(chunks)
    row_groups = [group for group in row_groups if group.row_count > 0]
    if (row_count := sum(group.row_count for group in row_groups)) != metadata[_NUM_ROWS]:
        raise ValueError(f"its footer declares {metadata[_NUM_ROWS]:,} rows, but its row groups have {row_count:,}")
    return Footer([column.name for column in columns], [column for column, _ in selection.values()], row_groups)


def copy_row_groups(file: IO[bytes], columns: list[Node], row_groups: list[RowGroup]) -> bytes:
    """Return a Parquet file that has the chunks of `row_groups`, under the storage schema of `columns`."""
    output, encoded_groups = io.BytesIO(), []
    output.write(_MAGIC)
    leaves = [leaf for column in columns for leaf in column.list_leaves()]
    for group in row_groups:
        chunks = [chunk for column_chunks in group.chunks_by_column for chunk in column_chunks]
        encoded_chunks = [_copy_chunk(file, chunk, leaf, output) for chunk, leaf in zip(chunks, leaves, strict=True)]
        total_bytes, row_count = Int64(sum(chunk.uncompressed_bytes for chunk in chunks)), Int64(group.row_count)
        encoded_groups.append({_COLUMNS: encoded_chunks, _TOTAL_BYTE_SIZE: total_bytes, _GROUP_NUM_ROWS: row_count})
    row_count = Int64(sum(group.row_count for group in row_groups))
    elements = build_storage_elements(columns)
    footer = encode_struct({_VERSION: 1, _SCHEMA: elements, _NUM_ROWS: row_count, _ROW_GROUPS: encoded_groups})
    output.write(footer + len(footer).to_bytes(4, "little") + _MAGIC)
    return output.getvalue()


def _read_metadata(file: IO[bytes]) -> dict[int, Any]:
    end_offset = os.fstat(file.fileno()).st_size - _TRAILER_BYTES
    trailer = os.pread(file.fileno(), _TRAILER_BYTES, max(end_offset, 0))
    if trailer.endswith(_ENCRYPTED_MAGIC):
        raise ValueError("it is encrypted")
    footer_bytes = int.from_bytes(trailer[:4], "little")
    if not trailer.endswith(_MAGIC) or footer_bytes > end_offset:
        raise ValueError("it does not end with a footer, so it may be truncated")
    return CompactDecoder(os.pread(file.fileno(), footer_bytes, end_offset - footer_bytes)).read_struct(
        _FOOTER_SELECTION
    )


def _parse_chunk(column_chunk: dict[int, Any], column: Node, group: RowGroup) -> Chunk:
    if _CRYPTO_METADATA in column_chunk:
        raise ValueError(f"column '{column.name}' is encrypted")
    if column_chunk.get(_FILE_PATH):
        raise ValueError(f"column '{column.name}' is stored in another file")
    metadata = column_chunk[_META_DATA]
    value_count = metadata[_NUM_VALUES]
    has_lists = any(node.logical_type in ("list", "map") for node in column.iter_nodes())
    if value_count != group.row_count and not (has_lists and value_count > group.row_count > 0):
        counts = f"{group.row_count:,} rows, but column '{column.name}' has {value_count:,} values"
        raise ValueError(f"row group {group.number} declares {counts}")
    # Some writers store 0 for a page that does not exist.
    offset = min(filter(None, [metadata[_DATA_PAGE_OFFSET], metadata.get(_DICTIONARY_PAGE_OFFSET)]), default=0)
    return Chunk(offset, metadata[_COMPRESSED_SIZE], metadata[_UNCOMPRESSED_SIZE], value_count, metadata[_CODEC])


def _copy_chunk(file: IO[bytes], chunk: Chunk, leaf: Node, output: IO[bytes]) -> dict[int, Any]:
    """Append the pages of `chunk` to `output`, and return their ColumnChunk."""
    output_offset, end_offset = Int64(output.tell()), chunk.offset + chunk.stored_bytes
    if not 0 <= chunk.offset <= end_offset <= os.fstat(file.fileno()).st_size:
        raise ValueError("its pages are outside the file")
    for offset in range(chunk.offset, end_offset, _COPY_BYTES):
        output.write(os.pread(file.fileno(), min(_COPY_BYTES, end_offset - offset), offset))
    metadata = {
        _TYPE: leaf.stored_type,
        _ENCODINGS: [0],  # required, but each page declares its own
        _PATH_IN_SCHEMA: [b""],  # required, but chunks are matched to leaves by index
        _CODEC: chunk.codec,
        _NUM_VALUES: Int64(chunk.value_count),
        _UNCOMPRESSED_SIZE: Int64(chunk.uncompressed_bytes),
        _COMPRESSED_SIZE: Int64(chunk.stored_bytes),
        _DATA_PAGE_OFFSET: output_offset,
    }
    return {_FILE_OFFSET: output_offset, _META_DATA: metadata}
