"""Releases candidates to the clean topic, one chunk per transaction."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

import numpy as np

from streamdq.core.batch import Batch, IntArray, Mask
from streamdq.core.claims import NO_TIMESTAMP
from streamdq.core.errors import StreamdqError
from streamdq.core.memory_claims import MemoryClaims
from streamdq.core.replay_header import add_replay_header
from streamdq.core.units import to_epoch_ms
from streamdq.infra.claims.store import ClaimsMissing
from streamdq.infra.kafka.router import Router
from streamdq.infra.topics.ledger import Ledger, LedgerEntry
from streamdq.replay.candidates import Candidates
from streamdq.replay.claims import ReplayClaims, to_block_reasons
from streamdq.replay.history import TopicHistory
from streamdq.replay.messages import BlockReason
from streamdq.replay.retention import CleanRetention

_MAX_COMMIT_ATTEMPTS = 20


class _ConcurrentUpdateError(Exception):
    """A key in the chunk received a newer value while the chunk was being written."""


@dataclass
class ReleasePlan:
    """The records of one transaction, and which of them are blocked."""

    batches: list[tuple[Candidates, IntArray]]  # with each record's `BlockReason`, or 0
    created_at: datetime = field(default_factory=lambda: datetime.now(UTC))
    epochs: set[bytes] = field(default_factory=set)  # under which the ids were claimed


@dataclass
class Releaser:
    """In a dry run, `ledger` and `claims` are None and planning is otherwise the same."""

    router: Router
    history: TopicHistory
    retention: CleanRetention
    ledger: Ledger | None
    claims: ReplayClaims | None
    create_entry: Callable[..., LedgerEntry]  # takes `created_at`, `run` and `records`
    _run_claims: MemoryClaims = field(default_factory=MemoryClaims)
    _planning_lock: threading.Lock = field(default_factory=threading.Lock)

    def __post_init__(self) -> None:
        for owners in self.history.counted_owners.parts:
            self._run_claims.add_owners(owners)

    def plan_release(self, chunk: list[Candidates]) -> ReleasePlan:
        """Claim the ids of `chunk`. This may run on another thread, one chunk ahead of `release_records`."""
        plan = ReleasePlan([(candidates, np.zeros(len(candidates), np.int64)) for candidates in chunk])
        self._refresh_plan(plan, is_retry=False)
        return plan

    def release_records(self, plan: ReleasePlan) -> None:
        """On return, every record whose block reason is 0 has been released."""
        for _ in range(_MAX_COMMIT_ATTEMPTS):
            if self._try_commit(plan):
                return
            self._refresh_plan(plan, is_retry=True)
        raise StreamdqError(
            f"the commit was aborted {_MAX_COMMIT_ATTEMPTS} times, because the claims were rebuilt or keys received "
            "newer values; check that the gate runs the same rules, or lower the rate"
        )

    def _refresh_plan(self, plan: ReleasePlan, *, is_retry: bool) -> None:
        timestamp_ms = round(plan.created_at.timestamp() * 1000)
        with self._planning_lock:
            self.history.read_source_tail()
            for candidates, reasons in plan.batches:
                claimed = (reasons == 0) & is_retry
                np.copyto(reasons, self.history.get_block_reasons(candidates), where=reasons == 0)
                is_expiring = self.retention.find_expiring_rows(self._assign_destination(candidates.quarantined.batch))
                reasons[is_expiring & (reasons == 0)] = BlockReason.past_retention
                if self.claims:
                    claimed |= reasons == 0
                    reasons += self.claims.claim_ids(candidates, reasons == 0, timestamp_ms)
                if not is_retry:  # after Redis, so that of two duplicates the one that a crashed run claimed wins
                    reasons += self._find_duplicates_in_run(candidates, reasons == 0)
                if self.claims:
                    self.claims.release_claims(candidates, claimed & (reasons != 0), timestamp_ms)
            plan.epochs = self.claims.pop_epochs() if self.claims else set()

    def _find_duplicates_in_run(self, candidates: Candidates, row_mask: Mask) -> IntArray:
        """Return each record's `BlockReason`, or 0. A run releases a unique id once, whatever its timestamps."""
        ids = candidates.ids.filter_entries(row_mask[candidates.ids.rows])
        ids = replace(ids, timestamps_ms=np.where(ids.counted_mask, ids.timestamps_ms, NO_TIMESTAMP))
        return to_block_reasons(ids, self._run_claims.claim_ids(ids))

    def _try_commit(self, plan: ReleasePlan) -> bool:
        ledger = self.ledger
        releasable = [candidates.filter_rows(reasons == 0) for candidates, reasons in plan.batches if 0 in reasons]
        if ledger is None or not releasable:
            return True

        def confirm_before_commit() -> None:
            """Runs after the flush, so any later source record will follow these records in the clean topic."""
            if not ledger.is_transactional:  # the writes cannot be aborted
                return
            if self.router.clean.is_compacted:
                self.history.read_source_tail()
                if any(self.history.find_superseded(candidates).any() for candidates in releasable):
                    raise _ConcurrentUpdateError
            if self.claims:
                self.claims.confirm_epochs(plan.epochs)

        records = ledger.build_resolved_offsets(*(candidates.quarantined for candidates in releasable))
        entry = self.create_entry(created_at=plan.created_at, run=ledger.run_id, records=records)
        try:
            outputs = [self._build_clean_batch(candidates.quarantined.batch, entry) for candidates in releasable]
            index_batch = self.history.build_time_index_batch(outputs, to_epoch_ms(plan.created_at))
            ledger.commit_entry(entry, [index_batch, *outputs], confirm_before_commit)
        except _ConcurrentUpdateError, ClaimsMissing:
            ledger.abort_transaction()
            return False
        return True

    def _build_clean_batch(self, batch: Batch, entry: LedgerEntry) -> Batch:
        return self._assign_destination(replace(batch, headers=add_replay_header(batch, entry.created_at, entry.run)))

    def _assign_destination(self, batch: Batch) -> Batch:
        # A record of an earlier source topic may come from a partition that no longer exists.
        has_valid_partitions = max(batch.partitions or ()) < self.router.source.partition_count
        output = replace(batch, partitions=batch.partitions if has_valid_partitions else None)
        return self.router.assign_destination(self.router.clean, output)
