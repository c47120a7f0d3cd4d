"""A gate's claims in Redis, format version 1.

A shard's keys start with `streamdq:v1:{TAG}:`, so they share a slot. The tag of shard 0 is the name of the claims.

    RULE:WINDOW:GENERATION    a hash from an id's digest to its owner; a generation is one window of timestamps
    RULE/N:WINDOW:GENERATION  the same for `max_count: N`, with an id's owners concatenated in time order
    used                      when each generation was last written to
    progress                  each partition's watermark, in seconds
    state                     a hash with these fields:

    spec, shards              what the claims depend on, and the shard count
    epoch, lease              the current epoch; during a rebuild, a random token and the expiry of its lease
    built, renewed            when the last rebuild ended, and when the TTLs were last renewed
    replication, sequence     the server's replication id at the last rebuild, and a count of writes
    server                    the server's run id, which release 0.1.0 checks; empty if there are several shards
    checkpoint, probe         a `Checkpoint`, and the token that guards its update
    newest                    the latest timestamp of any claim
    horizon, horizon:WINDOW   the timestamp before which claims may be missing, after a rebuild and after a sweep
    horizon:WINDOW:far        the same for timestamps after `FAR_FUTURE_MS`, which no watermark reaches

For `unique_within`, a replayed record owns its id twice: at its timestamp, and at its replay.
"""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import msgspec
import numpy as np

from streamdq.core.batch import IntArray, Mask
from streamdq.core.claims import IdBatch
from streamdq.core.errors import Unavailable
from streamdq.infra.claims.entries import OwnerTopics, find_distinct_values, pack_entries
from streamdq.infra.claims.shards import ClaimShards, ScriptCall, ScriptReply

# Values of `history_horizon_ms`.
NO_HISTORY = np.iinfo(np.int64).max  # only Redis's horizon counts
FULL_HISTORY = 0  # no record is late

FAR_FUTURE_MS, _MAX_HORIZON_MS = 2**43, 2**62  # as in the script; the first is in the year 2248


class ClaimsMissing(Unavailable):
    def __init__(self, cause: str = "claims were lost or are being rebuilt") -> None:
        super().__init__(cause, "redis")


class Checkpoint(msgspec.Struct):
    """Every clean record below `offsets` has its claims in the shard that stores this, unless it is past a horizon."""

    epoch: str
    offsets: dict[int, int]
    rejection_offsets: dict[str, dict[int, int]]  # no rejected record below them owns a claim, unless it was replayed
    saved_at_ms: int


@dataclass(frozen=True)
class ClaimResult:
    duplicates: dict[int, str]  # the owner's position, by entry index
    late_mask: Mask  # the blocking entries of records that would pass, but are older than the horizon; none is claimed
    epoch: bytes  # must still be current when the batch commits
    has_released_claims: bool
    unverified_mask: Mask  # the entries that are older than the horizon, so their owner may be missing

    def merge_late_result(self, entry_mask: Mask, late_result: ClaimResult) -> ClaimResult:
        """Return this result with `late_result`, which is that of the entries in `entry_mask` after a scan."""
        entries, unverified_mask = np.flatnonzero(entry_mask).tolist(), self.unverified_mask.copy()
        duplicates = self.duplicates | {entries[index]: owner for index, owner in late_result.duplicates.items()}
        unverified_mask[entry_mask] = late_result.unverified_mask
        has_released_claims = self.has_released_claims or late_result.has_released_claims
        return ClaimResult(duplicates, self.late_mask & ~entry_mask, self.epoch, has_released_claims, unverified_mask)


@dataclass(frozen=True)
class ShardState:
    epoch: bytes
    shard_count: int
    checkpoint: Checkpoint | None
    has_spec: bool
    has_horizon: bool  # from a rebuild
    age_seconds: int  # since the last rebuild ended
    is_complete: bool  # in `epoch`, which may not be the current one
    is_unversioned: bool  # complete according to release 0.1.0, which stores no replication id
    is_leased: bool  # a rebuild is in progress on this server, for any spec


def read_states(shards: ClaimShards) -> list[ShardState]:
    """Return the state of each shard that shard 0 lists."""
    [first_state] = _read_states(shards, range(1))
    return [first_state, *_read_states(shards, range(1, first_state.shard_count))]


def _read_states(shards: ClaimShards, indexes: range) -> list[ShardState]:
    call = ScriptCall("read", ("spec", "epoch", "lease", "server", "shards", "checkpoint", "horizon", "built"))
    replies, states = shards.run_script(dict.fromkeys(indexes, call)), []
    for reply in map(replies.__getitem__, indexes):
        now_seconds, spec, epoch, lease, run_id, shard_count, checkpoint, horizon, built_at = reply.result
        has_spec = spec == shards.spec.encode()
        is_same_history = reply.stored_replication_id == reply.replication_id
        is_unversioned = not reply.stored_replication_id and run_id == reply.run_id
        state = ShardState(
            epoch=epoch or b"",
            shard_count=int(shard_count or 1) if has_spec else 1,
            checkpoint=decode_checkpoint(checkpoint),
            has_spec=has_spec,
            has_horizon=bool(horizon),
            age_seconds=now_seconds - int(built_at or 0),
            is_complete=has_spec and is_same_history and not lease,
            is_unversioned=has_spec and is_unversioned and not lease,
            is_leased=(is_same_history or is_unversioned) and int(lease or 0) > now_seconds,
        )
        states.append(state)
    return states


def read_epochs(shards: ClaimShards, indexes: range) -> dict[int, ScriptReply]:
    """Each result is the time and the epoch."""
    return shards.run_script(dict.fromkeys(indexes, ScriptCall("read", ["epoch"])))


def decode_checkpoint(stored: bytes | None) -> Checkpoint | None:
    return msgspec.json.decode(stored, type=Checkpoint) if stored else None


def sweep_claims(
    shards: ClaimShards, shard_count: int, watermarks: Mapping[int, int], partition_count: int, grace_period_ms: int
) -> None:
    """Store these partitions' watermarks, and delete the generations that every partition has passed."""
    pairs = [(partition, watermark_ms // 1000) for partition, watermark_ms in watermarks.items()]
    call = ScriptCall("sweep", (grace_period_ms // 1000, partition_count, *chain.from_iterable(pairs)))
    shards.run_script(dict.fromkeys(range(shard_count), call))


def _list_horizon_suffixes(ids: IdBatch) -> list[str]:
    """An entry's horizon depends on its window, and on whether it is in the far future."""
    windows = [str(window_ms) for window_ms in find_distinct_values(ids.windows_ms).tolist()]
    has_far_entries = ids.timestamps_ms.max(initial=0) >= FAR_FUTURE_MS
    return [*windows, *(f"{window}:far" for window in windows if has_far_entries)]


def _find_older_entries(ids: IdBatch, horizons_ms: Mapping[str, int], history_horizon_ms: int = NO_HISTORY) -> Mask:
    """Return the entries whose window starts before both their horizon and `history_horizon_ms`."""
    older_mask = np.zeros(len(ids), bool)
    oldest_ms = min(int(ids.timestamps_ms.min(initial=NO_HISTORY)), _MAX_HORIZON_MS - 1)
    for suffix, redis_horizon_ms in horizons_ms.items():
        window_ms, horizon_ms = int(suffix.removesuffix(":far")), min(redis_horizon_ms, history_horizon_ms)
        if oldest_ms - window_ms < horizon_ms:
            clamped_ids = replace(ids, timestamps_ms=np.minimum(ids.timestamps_ms, _MAX_HORIZON_MS - 1))
            is_far = ids.timestamps_ms >= FAR_FUTURE_MS
            has_horizon = (ids.windows_ms == window_ms) & (is_far == suffix.endswith(":far"))
            older_mask |= has_horizon & clamped_ids.find_older_entries(horizon_ms)
    return older_mask


class RedisClaims:
    """The claims of one epoch. Every method raises `ClaimsMissing` once it has ended or writes may be lost."""

    def __init__(self, shards: ClaimShards, shard_count: int, epoch: bytes, topics: OwnerTopics) -> None:
        self._shards, self.shard_count, self.epoch, self._topics = shards, shard_count, epoch, topics
        self._sequences = [0] * shard_count
        self._horizons_ms: dict[str, int] = {}  # by the suffix of the field

    def claim_ids(self, ids: IdBatch, history_horizon_ms: int = NO_HISTORY) -> ClaimResult:
        """Claim all ids of a record or none. The caller has checked the clean topic since `history_horizon_ms`."""
        suffixes, has_released_claims = _list_horizon_suffixes(ids), False
        while True:
            assumed_ms = {suffix: self._horizons_ms.get(suffix, 0) for suffix in suffixes}
            late_mask = _find_older_entries(ids, assumed_ms, history_horizon_ms) & ids.blocking & ids.claim_mask
            duplicates, has_moved = dict[int, str](), False
            replies = self._send_entries(ids.unclaim(late_mask) if late_mask.any() else ids, assumed_ms)
            for entries, (current_ms, has_released, conflicts) in replies:
                has_released_claims |= bool(has_released)
                owners = map(self._topics.format_owner, conflicts[1::2])
                duplicates.update(zip(entries[conflicts[::2]].tolist(), owners, strict=True))
                has_moved |= self._update_horizons(assumed_ms, current_ms)
            if not has_moved:
                break
        if late_mask.any():
            late_mask &= ids.unclaim(ids.find_blocking_duplicates(duplicates)).claim_mask
        return ClaimResult(duplicates, late_mask, self.epoch, has_released_claims, _find_older_entries(ids, assumed_ms))

    def restore_claims(self, clean_ids: IdBatch) -> None:
        self._send_entries(clean_ids, {}, is_from_clean_topic=True)

    def release_claims(self, ids: IdBatch) -> None:
        self._send_entries(ids, {})

    def save_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Take two steps, so that it is stored only by a server that has every write before the verified first one."""
        probe = secrets.token_hex(8)
        self.run_everywhere("set_field", "probe", probe)
        self.run_everywhere("save_checkpoint", probe, msgspec.json.encode(checkpoint))

    def run_everywhere(self, operation: str, *arguments: bytes | str | int) -> None:
        self._run_in_epoch(dict.fromkeys(range(self.shard_count), ScriptCall(operation, arguments)))

    def _update_horizons(self, assumed_ms: Mapping[str, int], current_ms: list[int]) -> bool:
        """Return whether a shard's horizon is later than assumed, in which case it has claimed nothing."""
        has_moved = False
        for suffix, horizon_ms in zip(assumed_ms, current_ms, strict=True):
            has_moved |= horizon_ms > assumed_ms[suffix]
            self._horizons_ms[suffix] = max(horizon_ms, self._horizons_ms.get(suffix, 0))
        return has_moved

    def _send_entries(
        self, ids: IdBatch, horizons_ms: Mapping[str, int], *, is_from_clean_topic: bool = False
    ) -> list[tuple[IntArray, Any]]:
        """Return each shard's entry indices and result. With several shards, a record has only one entry."""
        keys, packed = pack_entries(ids, is_from_clean_topic=is_from_clean_topic)
        arguments: list[Any] = [int(ids.timestamps_ms.max(initial=0)), *chain.from_iterable(horizons_ms.items())]
        entry_shards = packed[:, 15] % self.shard_count
        indices = {shard: np.flatnonzero(entry_shards == shard) for shard in range(self.shard_count)}
        calls = {
            shard: ScriptCall("claim", (packed.take(entries, axis=0).tobytes(), *arguments), keys)
            for shard, entries in indices.items()
            if len(entries)
        }
        return [(indices[shard], result) for shard, result in self._run_in_epoch(calls).items()]

    def _run_in_epoch(self, calls: Mapping[int, ScriptCall]) -> dict[int, Any]:
        sequences = self._sequences
        calls = {shard: call._replace(epoch=self.epoch, min_sequence=sequences[shard]) for shard, call in calls.items()}
        replies = self._shards.run_script(calls)
        for shard, reply in replies.items():
            if reply.result is None or reply.stored_replication_id != reply.replication_id:
                raise ClaimsMissing
            sequences[shard] = max(reply.sequence, sequences[shard])
        return {shard: reply.result for shard, reply in replies.items()}
