"""Packs ids into the script's entries. Redis parses one large argument much faster than many small ones.

An entry is 34 bytes: the id's 16-byte digest, its claimant, the 3-byte index of its generation's key, and flags.
A claimant, which becomes the id's owner, is 14 bytes, big-endian: 5 of time within the generation, 3 of partition and
6 of offset. The top bit of the partition marks a position in the clean topic.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamdq.core.batch import IntArray, Mask, format_position
from streamdq.core.claims import IdBatch

# No source has these partitions.
LOOKUP_PARTITION = 2**23 - 1  # for a claimant that conflicts with every owner
DEFERRED_PARTITION = 2**23 - 2  # for an offset in the deferred topic

_CLEAN_TOPIC_BIT = 1 << 23
_BLOCKING_FLAG, _CLAIMING_FLAG, _LAST_OF_RECORD_FLAG, _REPEATED_FLAG, _COUNTED_FLAG = 1, 2, 4, 8, 16
_FIRST_GENERATION_KEY_INDEX = 4


class OwnerTopics(NamedTuple):
    source: str
    clean: str
    deferred: str

    def format_owner(self, owner: bytes) -> str:
        partition, offset = int.from_bytes(owner[5:8]), int.from_bytes(owner[8:])
        if partition == DEFERRED_PARTITION:
            return format_position(self.deferred, 0, offset)
        topic = self.clean if partition & _CLEAN_TOPIC_BIT else self.source
        return format_position(topic, partition & ~_CLEAN_TOPIC_BIT, offset)


def assign_deferred_owners(ids: IdBatch, deferred_offsets: IntArray) -> IdBatch:
    """A source position must not own these claims, because the gate processes it again after a rewind."""
    partitions = [DEFERRED_PARTITION] * len(deferred_offsets)
    return replace(ids, batch=replace(ids.batch, partitions=partitions, offsets=deferred_offsets.tolist()))


def pack_entries(ids: IdBatch, *, is_from_clean_topic: bool) -> tuple[list[str], NDArray[np.uint8]]:
    """Return the generation keys to read, and one row of bytes per entry."""
    keys, key_indices = _build_generation_keys(ids)
    last_entry_mask = np.diff(ids.rows, append=-1) != 0
    flags = ids.blocking * _BLOCKING_FLAG + ids.claim_mask * _CLAIMING_FLAG
    flags += last_entry_mask * _LAST_OF_RECORD_FLAG + _find_possible_duplicates(ids.digests) * _REPEATED_FLAG
    flags += ids.counted_mask * _COUNTED_FLAG
    partitions = ids.batch.partition_array[ids.rows]
    byte_columns = [
        ids.digests.view(np.uint8).reshape(-1, 16),
        _to_big_endian(ids.timestamps_ms % ids.windows_ms, 5),
        _to_big_endian(partitions | is_from_clean_topic * _CLEAN_TOPIC_BIT, 3),
        _to_big_endian(ids.batch.offset_array[ids.rows], 6),
        _to_big_endian(key_indices, 3),
        _to_big_endian(flags, 1),
    ]
    return keys, np.hstack(byte_columns)


def _build_generation_keys(ids: IdBatch) -> tuple[list[str], IntArray]:
    """Return the keys, with each generation between its two neighbours, and each entry's key index."""
    keys: list[str] = []
    key_indices = np.zeros(len(ids), np.int64)
    for rule_index in find_distinct_values(ids.rule_indices).tolist():
        rule_mask = ids.rule_indices == rule_index
        first_entry = rule_mask.argmax()
        window_ms, max_count = int(ids.windows_ms[first_entry]), int(ids.max_counts[first_entry])
        generations = ids.timestamps_ms[rule_mask] // window_ms
        distinct_generations = find_distinct_values(generations)
        required_generations = np.unique([distinct_generations - 1, distinct_generations, distinct_generations + 1])
        first_index = _FIRST_GENERATION_KEY_INDEX + len(keys)
        key_indices[rule_mask] = first_index + np.searchsorted(required_generations, generations)
        rule_key = f"{rule_index}/{max_count}" if max_count else rule_index
        keys += [f"{rule_key}:{window_ms}:{generation}" for generation in required_generations.tolist()]
    return keys, key_indices


def find_distinct_values(values: IntArray) -> IntArray:
    """Return them sorted. A batch usually has only one."""
    return values[:1] if len(values) and values.min() == values.max() else np.unique(values)


def _find_possible_duplicates(digests: NDArray[np.void]) -> Mask:
    """True for every repeated digest, with a few false positives. The script tracks only these in a batch."""
    prefixes = digests.view(np.uint32)[::4]
    sorted_prefixes, is_repeated = np.sort(prefixes), np.zeros(2**16, bool)
    equals_previous: Mask = sorted_prefixes[1:] == sorted_prefixes[:-1]
    repeated_prefixes: NDArray[np.uint32] = sorted_prefixes[1:][equals_previous]
    is_repeated[repeated_prefixes >> 16] = True
    return is_repeated[prefixes >> 16]


def _to_big_endian(values: IntArray, width_bytes: int) -> NDArray[np.uint8]:
    return values.astype(">i8").view(np.uint8).reshape(-1, 8)[:, 8 - width_bytes :]
