"""Claims for a single run, stored in memory at 33 to 36 bytes per id."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from streamdq.core.batch import IntArray, Mask, build_mask, format_position
from streamdq.core.claims import NO_TIMESTAMP, IdBatch

_PREFIX, _TIMESTAMP = (
    0,
    2,
)  # a run's columns: digest prefix, digest suffix, owner's timestamp and owner's encoded position
_OFFSET_BITS = 44
_MAX_RUN_LENGTH = 1 << 20  # merging runs briefly takes twice their memory
_MERGED_RUN_COUNT = 8  # runs of a similar length are merged once there are this many
_PREFIXES_PER_WORD = 8  # of a full Bloom filter, of whose answers about 4% are false positives

type _Owners = list[tuple[int, int]]  # sorted (timestamp, encoded position) pairs
type _OwnersByDigest = dict[tuple[int, int], _Owners]


class _Run(NamedTuple):
    columns: list[IntArray]  # sorted by digest prefix
    min_timestamp_ms: int
    max_timestamp_ms: int

    @classmethod
    def from_columns(cls, columns: list[IntArray]) -> _Run:
        return cls(columns, int(columns[_TIMESTAMP].min()), int(columns[_TIMESTAMP].max()))


class _BloomFilter:
    """A set of digest prefixes with false positives. Each sets three bits of one word, so it costs one cache miss."""

    def __init__(self, min_capacity: int) -> None:
        index_bits = (min_capacity // _PREFIXES_PER_WORD).bit_length() + 1
        self.capacity = _PREFIXES_PER_WORD << index_bits
        self._words, self._index_shift = np.zeros(1 << index_bits, np.int64), 64 - index_bits

    def add_prefixes(self, prefixes: IntArray) -> None:
        np.bitwise_or.at(self._words, *self._locate_bits(prefixes))

    def may_contain(self, prefixes: IntArray) -> Mask:
        word_indices, bits = self._locate_bits(prefixes)
        words: IntArray = self._words[word_indices]
        return np.equal(words & bits, bits)

    def _locate_bits(self, prefixes: IntArray) -> tuple[IntArray, IntArray]:
        """A negative word index counts from the end."""
        bits = np.zeros(len(prefixes), np.int64)
        for shift in (0, 6, 12):
            bits |= 1 << (prefixes >> shift & 63)
        return prefixes >> self._index_shift, bits


class MemoryClaims:
    """Stores claims as sorted runs of arrays. Only ids that occur more than once are processed one by one."""

    def __init__(self) -> None:
        self._sorted_runs: list[_Run] = []
        # Most ids are new, and the filter spares them a binary search of every run.
        self._filter, self._owner_count = _BloomFilter(0), 0
        self._origins: list[tuple[str, int | None]] = []  # files, or a topic's partitions
        self._origin_indices: dict[tuple[str, int | None], int] = {}

    def claim_ids(self, ids: IdBatch) -> dict[int, str]:
        if not len(ids):
            return {}
        entries = self._build_columns(ids)
        order = np.argsort(entries[_PREFIX])
        stored, conflict_mask = self._find_existing_owners(entries[_PREFIX], order, *ids.compute_period())
        if ids.counted_mask.any():
            stored, conflict_mask = _select_ids_over_limit(ids, stored)
        duplicates, claim_mask = self._resolve_conflicts(ids, entries, _group_owners(stored), conflict_mask)
        is_claimed: Mask = claim_mask[order]
        claimed_indexes: IntArray = order[is_claimed]
        self._add_run([column[claimed_indexes] for column in entries])
        return duplicates

    def add_owners(self, ids: IdBatch) -> None:
        """Store every entry as an owner, even if its id has another."""
        if len(ids):
            order = np.argsort(ids.digest_prefixes)
            self._add_run([column[order] for column in self._build_columns(ids)])

    def _build_columns(self, ids: IdBatch) -> list[IntArray]:
        return [ids.digest_prefixes, ids.digests.view(np.int64)[1::2], ids.timestamps_ms, self._encode_positions(ids)]

    def _find_existing_owners(
        self, prefixes: IntArray, order: IntArray, since_ms: int, until_ms: int
    ) -> tuple[list[IntArray], Mask]:
        """Return these ids' stored owners in a period, and a mask with each entry whose id has one or is repeated.

        Runs outside the period are skipped. Otherwise each batch would read the whole history of a frequent id.
        """
        matches = [[np.empty(0, np.int64)] * 4]
        sorted_prefixes, conflict_mask = prefixes[order], np.zeros(len(order), bool)
        repeated = sorted_prefixes[1:] == sorted_prefixes[:-1]
        conflict_mask[order[1:][repeated]] = conflict_mask[order[:-1][repeated]] = True
        is_candidate = self._filter.may_contain(sorted_prefixes)
        sorted_prefixes, order = sorted_prefixes[is_candidate], order[is_candidate]
        for run, min_timestamp_ms, max_timestamp_ms in self._sorted_runs if len(order) else ():
            has_timestamps = min(since_ms, min_timestamp_ms) > NO_TIMESTAMP
            if has_timestamps and (max_timestamp_ms < since_ms or min_timestamp_ms > until_ms):
                continue
            starts = run[_PREFIX].searchsorted(sorted_prefixes)
            if not (is_stored := run[_PREFIX].take(starts, mode="clip") == sorted_prefixes).any():
                continue
            conflict_mask[order[is_stored]] = True
            starts = np.unique(starts[is_stored])
            counts = np.searchsorted(run[_PREFIX], run[_PREFIX][starts], "right") - starts
            stored_indices = np.repeat(starts - np.cumsum(counts) + counts, counts) + np.arange(counts.sum())
            if since_ms > NO_TIMESTAMP:
                times_ms = run[_TIMESTAMP][stored_indices]
                in_period: Mask = ((times_ms >= since_ms) & (times_ms <= until_ms)) | (times_ms == NO_TIMESTAMP)
                stored_indices = stored_indices[in_period]
            matches.append([column[stored_indices] for column in run])
        return [np.concatenate(columns) for columns in zip(*matches, strict=True)], conflict_mask

    def _resolve_conflicts(
        self, ids: IdBatch, entries: list[IntArray], owners: _OwnersByDigest, conflict_mask: Mask
    ) -> tuple[dict[int, str], Mask]:
        """Process the records with a conflicting id in order. Return the duplicates and the mask of claimed entries."""
        duplicates: dict[int, str] = {}
        claim_mask = ids.claim_mask.copy()
        conflict_indices = np.flatnonzero(np.isin(ids.rows, ids.rows[conflict_mask]))
        columns = (ids.rows, np.arange(len(ids)), ids.windows_ms, ids.max_counts, ids.blocking, *entries)
        conflicts = zip(*(column[conflict_indices].tolist() for column in columns), strict=True)
        for _, record in groupby(conflicts, itemgetter(0)):
            unowned_entries, blocked = [], False
            for _, entry, window_ms, max_count, blocking, prefix, suffix, timestamp_ms, owner in record:
                pairs = owners[prefix, suffix]
                if (existing_owner := _find_owner(pairs, timestamp_ms, window_ms, max_count or 1)) is None:
                    unowned_entries.append((entry, pairs, (timestamp_ms, owner)))
                else:
                    duplicates[entry] = self._decode_position(existing_owner)
                    claim_mask[entry] = False
                    blocked |= blocking
            for entry, pairs, pair in unowned_entries:
                if blocked:
                    claim_mask[entry] = False
                elif claim_mask[entry]:
                    pairs.insert(bisect_right(pairs, pair), pair)
        return duplicates, claim_mask

    def _add_run(self, columns: list[IntArray]) -> None:
        if not len(columns[_PREFIX]):
            return
        runs = self._sorted_runs
        runs.append(_Run.from_columns(columns))
        self._owner_count += len(columns[_PREFIX])
        if is_full := self._owner_count > self._filter.capacity:
            self._filter = _BloomFilter(self._owner_count)
        for run in runs if is_full else runs[-1:]:
            self._filter.add_prefixes(run.columns[_PREFIX])
        while _should_merge([len(run.columns[_PREFIX]) for run in runs[-_MERGED_RUN_COUNT:]]):
            runs[-_MERGED_RUN_COUNT:] = [_merge_runs([run.columns for run in runs[-_MERGED_RUN_COUNT:]])]

    def _encode_positions(self, ids: IdBatch) -> IntArray:
        batch = ids.batch
        index_by_partition = {}
        for partition in set(batch.partitions) if batch.partitions else [None]:
            origin = (batch.origin, partition)
            if origin not in self._origin_indices:
                self._origin_indices[origin] = len(self._origins)
                self._origins.append(origin)
            index_by_partition[partition] = self._origin_indices[origin]
        if isinstance(all_offsets := batch.offsets or range(len(batch)), range):
            offsets = all_offsets.start + all_offsets.step * ids.rows
        else:
            offsets = np.array(all_offsets, np.int64)[ids.rows]
        if not batch.partitions:
            return index_by_partition[None] << _OFFSET_BITS | offsets
        origin_indices: IntArray = np.array(list(map(index_by_partition.get, batch.partitions)))[ids.rows]
        return origin_indices << _OFFSET_BITS | offsets

    def _decode_position(self, owner: int) -> str:
        return format_position(*self._origins[owner >> _OFFSET_BITS], owner & (1 << _OFFSET_BITS) - 1)


def _should_merge(lengths: list[int]) -> bool:
    """`lengths` are those of the newest runs, oldest first. Merging must lengthen the oldest several times."""
    return len(lengths) == _MERGED_RUN_COUNT and 4 * lengths[0] <= sum(lengths) <= _MAX_RUN_LENGTH


def _merge_runs(runs: list[list[IntArray]]) -> _Run:
    order = np.argsort(np.concatenate([run[_PREFIX] for run in runs]), kind="stable")
    return _Run.from_columns([np.concatenate(columns)[order] for columns in zip(*runs, strict=True)])


def _select_ids_over_limit(ids: IdBatch, stored: list[IntArray]) -> tuple[list[IntArray], Mask]:
    """Return the stored owners and the entries of the ids that occur over `max_count` times in the batch's period."""
    _, indices, counts = np.unique(
        np.concatenate([ids.digest_prefixes, stored[_PREFIX]]), return_inverse=True, return_counts=True
    )
    entry_indices, stored_indices = indices[: len(ids)], indices[len(ids) :]
    entry_counts: IntArray = counts[entry_indices]
    conflict_mask: Mask = entry_counts > np.maximum(ids.max_counts, 1)
    is_needed: Mask = build_mask(entry_indices[conflict_mask], len(counts))[stored_indices]
    return [column[is_needed] for column in stored], conflict_mask


def _group_owners(stored: list[IntArray]) -> _OwnersByDigest:
    owners: _OwnersByDigest = defaultdict(list)
    for prefix, suffix, timestamp_ms, owner in zip(*(column.tolist() for column in stored), strict=True):
        owners[prefix, suffix].append((timestamp_ms, owner))
    for pairs in owners.values():
        pairs.sort()
    return owners


def _find_owner(pairs: _Owners, timestamp_ms: int, window_ms: int, max_count: int) -> int | None:
    """Return the encoded position of the first of `max_count` owners that share a window with `timestamp_ms`."""
    if len(pairs) < max_count:
        return None
    timed_count = max_count - bisect_left(pairs, (NO_TIMESTAMP + 1,))  # the other owners are in every window
    if timestamp_ms == NO_TIMESTAMP or timed_count <= 0:
        return pairs[0][1]
    end_ms = timestamp_ms
    while end_ms < timestamp_ms + window_ms:
        first = bisect_left(pairs, (end_ms - window_ms + 1,))
        if (last := first + timed_count - 1) >= len(pairs):
            break
        if pairs[last][0] <= end_ms:
            return pairs[first][1]
        end_ms = pairs[last][0]  # no window that ends earlier is full
    return None
