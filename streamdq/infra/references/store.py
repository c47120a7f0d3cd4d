"""The index of one field of another topic in Redis, format version 1.

Its shards have the keys of claims, and are swept like them:

    0:WINDOW:GENERATION   a hash from a value's digest to its first and last timestamp in the generation
    state                 a hash with `spec`, which is the topic's id, the horizons of the sweep, and these fields:

    position:PARTITION    a `Position`
    since:PARTITION       the timestamp before which the partition's records may not have been read
    demand                the latest time that the gate has reached

Every entry is a fact about a committed record, so a hit needs no epoch. A position is written with the entries below
it, and replication is ordered, so the state that a lookup returns describes its misses on any server.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from streamdq.core.batch import IntArray, Mask
from streamdq.core.claims import GRACE_PERIOD_MS
from streamdq.core.references import Lookups, Values
from streamdq.core.rules.reference import Reference
from streamdq.infra.claims.shards import CLUSTER_SHARD_COUNT, ClaimShards, ScriptCall
from streamdq.infra.claims.store import FAR_FUTURE_MS, sweep_claims
from streamdq.infra.kafka.cluster import Topic
from streamdq.infra.redis.connection import RedisClient

REFERENCE_SCRIPT = files(__package__).joinpath("script.lua").read_text()
_STATE_FIELDS = ("demand", "horizon", "far horizon")


class Position(NamedTuple):
    offset: int  # the next to index
    newest_ms: int = 0  # of the records below `offset`
    backlog_ms: int = 0  # the typical timestamp of the last records, if a large backlog or live traffic follows them
    future_count: int = 0  # of the last records, how many in a row have a future timestamp

    def to_text(self) -> str:
        return ":".join(map(str, self))


@dataclass(frozen=True)
class Coverage:
    """What every shard has."""

    positions: dict[int, Position]  # omits a partition that is not indexed
    horizon_ms: int  # earlier records may be missing
    far_horizon_ms: int  # the same for timestamps from `FAR_FUTURE_MS` on
    paused_partitions: set[int]  # too far ahead of the gate to be indexed further

    def has_offset(self, partition: int, offset: int) -> bool:
        return partition in self.positions and self.positions[partition].offset >= offset

    def find_older_entries(self, lookups: Lookups) -> Mask:
        is_far = lookups.values.timestamps_ms + lookups.reference.wait_ms >= FAR_FUTURE_MS
        horizons_ms: IntArray = np.where(is_far, max(self.far_horizon_ms, self.horizon_ms), self.horizon_ms)
        return np.less(lookups.start_times_ms.clip(0), horizons_ms)


class ReferenceStore:
    def __init__(self, redis: RedisClient, name: str, reference: Reference, topic: Topic) -> None:
        self.topic, self._window_ms, self._wait_ms = topic, reference.window_ms, reference.wait_ms
        self._shards, self._swept_shards = (
            ClaimShards(redis, name, topic.id, REFERENCE_SCRIPT),
            ClaimShards(redis, name, topic.id),
        )
        self._shard_indices = range(CLUSTER_SHARD_COUNT if self._shards.is_cluster else 1)

    def read_coverage(self, demand_ms: int = 0) -> Coverage:
        return self._run_everywhere("lookup", [demand_ms])[1]

    def add_partitions(self, starts: Mapping[int, tuple[int, int]], demand_ms: int) -> Coverage:
        """`starts` has a first offset and a `since` timestamp, for the shards that lack the partition."""
        fields: list[Sequence[str | int]] = [
            (key, Position(offset).to_text(), since_ms) for key, (offset, since_ms) in starts.items()
        ]
        return self._run_everywhere("add_partitions", [demand_ms, *chain.from_iterable(fields)])[1]

    def append_values(
        self, values: Values, start_offsets: Mapping[int, int], positions: Mapping[int, Position]
    ) -> Coverage:
        """`values` are those from `start_offsets` to `positions`. A shard with a gap before them does not advance."""
        digests, generations, times_ms = _merge_repeated_values(values, self._window_ms)
        entries = np.hstack([digests, times_ms.astype(">i8").view(np.uint8)])
        fields = [(key, start_offsets[key], position.to_text()) for key, position in positions.items()]
        groups = list(self._group_entries(digests, generations))
        return self._run_everywhere("append", list(chain.from_iterable(fields)), groups, entries)[1]

    def find_times(self, values: Values, generations: IntArray, demand_ms: int) -> tuple[IntArray, Coverage]:
        """Return a row for each value: its first and last time, or 0, in each of its row of `generations`."""
        digests = np.repeat(values.digests, generations.shape[1]).view(np.uint8).reshape(-1, 16)
        groups = list(self._group_entries(digests, generations.ravel()))
        replies, coverage = self._run_everywhere("lookup", [demand_ms], groups, digests)
        times_ms = np.zeros((len(digests), 2), np.int64)
        for shard, reply in replies.items():
            if reply:
                indices = np.concatenate([group.indices for group in groups if group.shard == shard])
                times_ms[indices] = np.frombuffer(reply, ">i8").reshape(-1, 2)
        return times_ms.reshape(len(values), 2 * generations.shape[1]), coverage

    def sweep_entries(self, watermarks: Mapping[int, int], partition_count: int) -> None:
        """Delete the generations that the gate has passed, and that no record can still be waiting for."""
        coverage = self.read_coverage(min(watermarks.values(), default=0))  # an idle gate looks nothing up
        newest_ms = max((position.newest_ms for position in coverage.positions.values()), default=0)
        watermarks = {partition: min(watermark_ms, newest_ms) for partition, watermark_ms in watermarks.items()}
        sweep_claims(self._swept_shards, len(self._shard_indices), watermarks, partition_count, GRACE_PERIOD_MS)

    def discard_index(self) -> None:
        self._shards.run_script(dict.fromkeys(self._shard_indices, ScriptCall("forget")))

    def _group_entries(self, digests: np.ndarray, generations: IntArray) -> Iterator[_EntryGroup]:
        shards: IntArray = digests[:, 15] % len(self._shard_indices)
        keys: IntArray = generations * len(self._shard_indices) + shards
        order: IntArray = keys.argsort(kind="stable")
        sorted_keys: IntArray = keys[order]
        starts: list[int] = np.flatnonzero(np.diff(sorted_keys, prepend=sorted_keys[:1] - 1)).tolist()
        for start, stop in pairwise([*starts, len(order)]):
            generation, shard = divmod(int(sorted_keys[start]), len(self._shard_indices))
            yield _EntryGroup(shard, f"0:{self._window_ms}:{generation}", order[start:stop])

    def _run_everywhere(
        self,
        operation: str,
        arguments: Sequence[str | int],
        groups: Sequence[_EntryGroup] = (),
        entries: np.ndarray | None = None,
    ) -> tuple[dict[int, bytes], Coverage]:
        calls = {}
        for shard in self._shard_indices:
            shard_groups = [group for group in groups if group.shard == shard]
            packed = [entries.take(group.indices, axis=0).tobytes() for group in shard_groups if entries is not None]
            all_arguments = [self._window_ms, self.topic.partition_count, *packed, *arguments]
            calls[shard] = ScriptCall(operation, all_arguments, [group.key for group in shard_groups])
        replies = self._shards.run_script(calls)
        coverage = self._parse_coverage([reply.result[1] for reply in replies.values()])
        return {shard: reply.result[0] for shard, reply in replies.items()}, coverage

    def _parse_coverage(self, states: list[list[bytes | None]]) -> Coverage:
        if not all(states):
            return Coverage({}, 0, 0, set())
        fields = list(zip(*states, strict=True))  # each has a value for every shard
        demand_ms, horizon_ms, far_horizon_ms = map(_parse_maximum, fields[: len(_STATE_FIELDS)])
        positions, partition_fields = {}, fields[len(_STATE_FIELDS) :]
        for partition, texts in enumerate(partition_fields[::2]):
            if all(texts):
                positions[partition] = min(Position(*map(int, text.split(b":"))) for text in set(texts) if text)
        horizon_ms = max([horizon_ms, *map(_parse_maximum, partition_fields[1::2])])
        limit_ms = demand_ms + self._wait_ms + GRACE_PERIOD_MS
        paused_partitions = {partition for partition, position in positions.items() if position.backlog_ms > limit_ms}
        return Coverage(positions, horizon_ms, far_horizon_ms, paused_partitions)


class _EntryGroup(NamedTuple):
    shard: int
    key: str
    indices: IntArray


def _parse_maximum(texts: Sequence[bytes | None]) -> int:
    return int(max(float(text or 0) for text in texts))


def _merge_repeated_values(values: Values, window_ms: int) -> tuple[np.ndarray, IntArray, IntArray]:
    """Return each distinct pair of a digest, as a row of bytes, and a generation, with its first and last time."""
    digests, times_ms = values.digests.view(np.int64).reshape(-1, 2), values.timestamps_ms
    sorted_prefixes: IntArray = np.sort(digests[:, 0])
    if np.all(sorted_prefixes[1:] != sorted_prefixes[:-1]):
        return digests.view(np.uint8), times_ms // window_ms, np.column_stack([times_ms, times_ms])
    order: IntArray = np.lexsort((times_ms, digests[:, 1], digests[:, 0]))
    digests, times_ms = digests[order], times_ms[order]
    generations: IntArray = times_ms // window_ms
    is_boundary: Mask = (digests[1:] != digests[:-1]).any(axis=1) | (generations[1:] != generations[:-1])
    is_first, is_last = np.append(True, is_boundary), np.append(is_boundary, True)
    distinct_digests: IntArray = digests[is_first]
    bounds_ms: IntArray = np.column_stack([times_ms[is_first], times_ms[is_last]])
    return distinct_digests.view(np.uint8), generations[is_first], bounds_ms
