"""The records that pass the rules, spooled to disk until the topic history shows which can be released."""

import pickle
import tempfile
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace

import lz4.frame
import msgspec
import numpy as np

from streamdq.core.batch import Batch, Mask
from streamdq.core.claims import IdBatch
from streamdq.core.quarantine import QuarantinedBatch


@dataclass(frozen=True)
class Candidates:
    quarantined: QuarantinedBatch  # with the fixes, the transforms and the masks applied
    ids: IdBatch

    def __len__(self) -> int:
        return len(self.quarantined)

    def filter_rows(self, mask: Mask) -> Candidates:
        if mask.all():
            return self
        quarantined, ids = self.quarantined.filter_rows(mask), self.ids.filter_entries(mask[self.ids.rows])
        return Candidates(quarantined, replace(ids, batch=quarantined.batch, rows=(np.cumsum(mask) - 1)[ids.rows]))


class Spool:
    """Stores candidates in an anonymous file. A background thread compresses and writes during the next evaluation.

    Reading the quarantine topic twice instead would call each fix twice, and a function that generates ids would then
    release different ids from those that were checked.
    """

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - closed by `close`
        self._executor = ThreadPoolExecutor(1, "spool")
        self._write_futures: list[Future[int]] = []
        self.record_count = 0
        self._excluded_mask = np.zeros(0, bool)

    def close(self) -> None:
        self._executor.shutdown()
        self._file.close()

    def add_candidates(self, candidates: Candidates) -> None:
        packed = _serialize_candidates(candidates)
        if self._write_futures:
            self._write_futures[-1].result()
        self._write_futures.append(self._executor.submit(lambda: self._file.write(lz4.frame.compress(packed))))
        self.record_count += len(candidates)

    def exclude_records(self, mask: Mask) -> None:
        """Call it once, after the last `add_candidates`, with a flag for each record."""
        self._excluded_mask = mask
        self.record_count -= int(np.count_nonzero(mask))

    def iter_chunks(self, max_records: int, max_bytes: int) -> Iterator[list[Candidates]]:
        """Yield all candidates in order. A chunk ends at `max_records`, or once it exceeds `max_bytes`."""
        compressed_sizes = [future.result() for future in self._write_futures]
        self._file.seek(0)
        excluded_mask = self._excluded_mask
        chunk, remaining_records, chunk_bytes = list[Candidates](), max_records, 0
        for compressed_bytes in compressed_sizes:
            packed = lz4.frame.decompress(self._file.read(compressed_bytes))
            candidates, start_row = _deserialize_candidates(packed), 0
            is_excluded, excluded_mask = excluded_mask[: len(candidates)], excluded_mask[len(candidates) :]
            candidates = candidates.filter_rows(~is_excluded) if is_excluded.any() else candidates
            rows = np.arange(len(candidates))
            while start_row < len(candidates):
                part = candidates.filter_rows((start_row <= rows) & (rows < start_row + remaining_records))
                chunk.append(part)
                start_row += len(part)
                remaining_records -= len(part)
                chunk_bytes += len(packed) * len(part) // len(candidates)
                if not remaining_records or chunk_bytes > max_bytes:
                    yield chunk
                    chunk, remaining_records, chunk_bytes = [], max_records, 0
        if chunk:
            yield chunk


def _serialize_candidates(candidates: Candidates) -> bytes:
    """The batch is encoded as MessagePack, which is several times faster than pickle for many small objects."""
    quarantined, empty_values = candidates.quarantined, [b""] * len(candidates)
    metadata = replace(quarantined, batch=Batch([]), encoded_violations=empty_values, fingerprints=empty_values)
    ids = replace(candidates.ids, batch=metadata.batch)
    return pickle.dumps((metadata, ids, msgspec.msgpack.encode(quarantined.batch)))


def _deserialize_candidates(packed: bytes) -> Candidates:
    quarantined, ids, encoded_batch = pickle.loads(packed)
    batch = msgspec.msgpack.decode(encoded_batch, type=Batch)
    return Candidates(replace(quarantined, batch=batch), replace(ids, batch=batch))
