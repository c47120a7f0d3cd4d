"""Decompresses the blocks of an Avro container file, up to a size limit."""

import bz2
import io
import lzma
import zlib
from collections.abc import Callable
from compression import zstd
from typing import Any

import cramjam
import lz4.block

MAX_BLOCK_BYTES = 100_000_000
_CHUNK_BYTES = 1 << 20
_DECOMPRESSOR_FACTORIES: dict[str, Callable[[], Any]] = {
    "deflate": lambda: zlib.decompressobj(-zlib.MAX_WBITS),
    "bzip2": bz2.BZ2Decompressor,
    "xz": lzma.LZMADecompressor,
    "zstandard": zstd.ZstdDecompressor,
}


def check_block_size(size_bytes: int) -> None:
    if size_bytes > MAX_BLOCK_BYTES:
        limit = f"{MAX_BLOCK_BYTES // 10**6} MB, decompressed"
        raise ValueError(f"a block is over the limit of {limit}; write the file with a smaller sync interval")


def decompress_block(codec: str, data: bytes) -> memoryview:
    if codec == "null":
        return memoryview(data)
    if codec == "snappy":
        compressed = memoryview(data)[:-4]  # without the checksum
        check_block_size(cramjam.snappy.decompress_raw_len(compressed))
        return memoryview(cramjam.snappy.decompress_raw(compressed))
    if codec == "lz4":  # not in the specification, but fastavro writes it
        check_block_size(int.from_bytes(data[:4], "little"))
        return memoryview(lz4.block.decompress(data, return_bytearray=True))
    if codec not in _DECOMPRESSOR_FACTORIES:
        raise ValueError(f"its codec, {codec!r}, is not supported")
    output = io.BytesIO()
    while data:  # a block may hold several streams
        decompressor = _DECOMPRESSOR_FACTORIES[codec]()
        while not decompressor.eof:
            if not output.write(decompressor.decompress(data, _CHUNK_BYTES)):
                break  # if the stream is truncated, decoding the records fails
            check_block_size(output.tell())
            data = decompressor.unconsumed_tail if codec == "deflate" else b""
        data = b"" if codec == "deflate" else decompressor.unused_data  # some writers leave part of zlib's checksum
    return output.getbuffer()
