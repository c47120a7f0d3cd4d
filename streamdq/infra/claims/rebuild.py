"""Restores the claims that Redis may have lost, from the clean topic, and starts a new epoch.

A worker confirms its epoch between flush and commit. So once the new epoch has started, any record that can still
commit under the old one is in the clean topic, and the scan waits for its transaction.
"""

import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from streamdq.core.errors import Unavailable
from streamdq.core.ruleset import RuleSet
from streamdq.infra.claims.entries import OwnerTopics
from streamdq.infra.claims.history import CleanHistory
from streamdq.infra.claims.rejections import Rejections
from streamdq.infra.claims.shards import CLUSTER_SHARD_COUNT, ClaimShards, ScriptCall
from streamdq.infra.claims.store import (
    Checkpoint,
    ClaimsMissing,
    RedisClaims,
    ShardState,
    decode_checkpoint,
    read_epochs,
)
from streamdq.infra.clock import get_now_ms
from streamdq.infra.threads import BACKGROUND_EXECUTOR
from streamdq.infra.topics.epochs import EpochLog

_LEASE_RENEWAL_SECONDS = 3


@dataclass(frozen=True)
class KafkaLogs:
    """What claims are verified against."""

    clean: CleanHistory
    rejections: Rejections
    epochs: EpochLog

    def build_checkpoint(self, epoch: bytes, clean_offsets: dict[int, int]) -> Checkpoint:
        """The rejections are read second, so any of them that is later replayed lands above `clean_offsets`."""
        return Checkpoint(epoch.decode(), clean_offsets, self.rejections.get_end_offsets(), get_now_ms())


@dataclass(frozen=True)
class ClaimBackend:
    shards: ClaimShards
    topics: OwnerTopics
    rules: RuleSet
    logs: KafkaLogs | None  # None for an observe-only gate, whose claims cannot be restored


@dataclass
class Rebuild:
    backend: ClaimBackend
    on_progress: Callable[[], None]  # called after each fetch; it may raise to cancel
    restored_count: int = 0

    def rebuild_claims(self, states: list[ShardState]) -> RedisClaims:
        """Raise `ClaimsMissing` if another worker has started a rebuild since `states` were read."""
        backend = self.backend
        leased, checkpoint = self._take_lease(states)
        try:
            with _renew_lease(leased):
                epoch = self._start_epoch(leased, checkpoint, states[0])
            leased.run_everywhere("end_rebuild", epoch)
        except BaseException:
            with suppress(Unavailable):
                leased.run_everywhere("set_field", "lease", 0)  # so that the next attempt need not wait for its expiry
            raise
        return RedisClaims(backend.shards, leased.shard_count, epoch, backend.topics)

    def restore_since(self, claims: RedisClaims, checkpoint: Checkpoint | None, epoch: bytes) -> None:
        """Restore the claims of the clean records after `checkpoint`. `claims` has another epoch if it is leased."""
        logs = self.backend.logs
        assert logs
        is_leased = claims.epoch != epoch
        plan = logs.clean.plan_rebuild(checkpoint, self.backend.rules, is_precaution=not is_leased)
        next_checkpoint = logs.build_checkpoint(epoch, {key: offsets.stop for key, offsets in plan.ranges.items()})
        claims.run_everywhere("raise_horizon", plan.horizon_ms)
        for _, id_batches in logs.clean.scan_ids(plan.ranges, plan.since_ms):
            self.on_progress()
            for ids in id_batches:
                claims.restore_claims(ids)
                self.restored_count += len(ids)
        if checkpoint and is_leased:  # without the lease, a replay may be claiming these records
            for ids in logs.rejections.scan_ids(checkpoint.rejection_offsets, next_checkpoint.rejection_offsets):
                self.on_progress()
                claims.release_claims(ids)
        claims.save_checkpoint(next_checkpoint)

    def _take_lease(self, states: list[ShardState]) -> tuple[RedisClaims, Checkpoint | None]:
        """Return the claims under a random epoch, which no other worker uses, and their earliest checkpoint."""
        shards, token = self.backend.shards, secrets.token_hex(8).encode()
        shard_count = len(states)
        # A record's ids are claimed atomically, so with several rules they must be in one slot.
        if not states[0].has_spec and shards.is_cluster and len(self.backend.rules.unique_rules) == 1:
            shard_count = CLUSTER_SHARD_COUNT
        checkpoints = []
        for indexes in (range(1), range(1, shard_count)):  # shard 0 decides which worker rebuilds
            calls = {}
            for shard, reply in read_epochs(shards, indexes).items():
                expected_epoch = (reply.result[1] or b"") if shard else states[0].epoch
                run_id = reply.run_id if shard_count == 1 else b""
                fields = "server", run_id, "replication", reply.replication_id, "shards", shard_count
                calls[shard] = ScriptCall("begin_rebuild", (expected_epoch, *fields), epoch=token)
            for reply in shards.run_script(calls).values():
                if reply.result is None:
                    raise ClaimsMissing
                checkpoints.append(decode_checkpoint(reply.result[0]))
        earliest = min(checkpoints, key=lambda entry: sum(entry.offsets.values()) if entry else -1)
        return RedisClaims(shards, shard_count, token, self.backend.topics), earliest

    def _start_epoch(self, leased: RedisClaims, checkpoint: Checkpoint | None, previous: ShardState) -> bytes:
        if not (logs := self.backend.logs):
            return leased.epoch
        new_epoch = logs.epochs.start_epoch()
        if previous.is_unversioned and new_epoch.is_first:
            if previous.has_horizon:  # release 0.1.0 may have stored too early a one
                leased.run_everywhere(
                    "raise_horizon", logs.clean.compute_required_time(self.backend.rules.max_window_ms)
                )
            leased.save_checkpoint(logs.build_checkpoint(new_epoch.epoch, logs.clean.get_stable_offsets()))
            return new_epoch.epoch
        if checkpoint is None or not new_epoch.can_reuse_claims(checkpoint.epoch):
            leased.run_everywhere("clear")
            checkpoint = None
        self.restore_since(leased, checkpoint, new_epoch.epoch)
        return new_epoch.epoch


@contextmanager
def _renew_lease(leased: RedisClaims) -> Iterator[None]:
    """Renew in the background, because one Kafka call can outlast the lease."""
    stop_event = threading.Event()

    def run_renewals() -> None:
        while not stop_event.wait(_LEASE_RENEWAL_SECONDS):
            with suppress(Unavailable):  # the rebuild's own next call fails too
                leased.run_everywhere("renew_lease")

    renewals = BACKGROUND_EXECUTOR.submit(run_renewals)
    try:
        yield
    finally:
        stop_event.set()
        renewals.result()
