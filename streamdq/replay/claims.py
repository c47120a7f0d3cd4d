"""A replay's claims in Redis, which keep the live gate from passing the same id."""

import threading
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from streamdq.core.batch import IntArray, Mask
from streamdq.core.claims import IdBatch
from streamdq.infra.backoff import iter_backoff_seconds
from streamdq.infra.claims.counted_owners import CountedOwners
from streamdq.infra.claims.manager import ClaimManager
from streamdq.infra.claims.store import FULL_HISTORY, ClaimsMissing
from streamdq.infra.dependency_status import OperationCancelled
from streamdq.replay.candidates import Candidates
from streamdq.replay.messages import BlockReason


class ReplayClaims:
    """Claims each id at its record's timestamp, and a unique one also at the replay's. The owner is the origin.

    The next run therefore owns the claims of a run that crashed. Claims are never released after an error: the commit
    may have succeeded, or a run that fenced this one may have released the record.
    """

    def __init__(self, manager: ClaimManager, counted_owners: CountedOwners, cancel_event: threading.Event) -> None:
        self._manager, self._counted_owners, self._cancel_event = manager, counted_owners, cancel_event
        self._epochs: set[bytes] = set()

    def claim_ids(self, candidates: Candidates, row_mask: Mask, timestamp_ms: int) -> IntArray:
        """Return each record's `BlockReason`, or 0. A blocked record may keep one of its two claims."""
        reasons = np.zeros(len(candidates), np.int64)
        for ids in _expand_to_replay_time(candidates.ids, timestamp_ms):
            ids = ids.filter_entries((row_mask & (reasons == 0))[ids.rows])
            reasons += to_block_reasons(ids, self._claim_with_retry(ids))
        return reasons

    def release_claims(self, candidates: Candidates, unused_mask: Mask, timestamp_ms: int) -> None:
        ids = candidates.ids.filter_entries(unused_mask[candidates.ids.rows])
        for timestamped_ids in _expand_to_replay_time(replace(ids, claim_mask=np.zeros(len(ids), bool)), timestamp_ms):
            self._claim_with_retry(timestamped_ids)

    def pop_epochs(self) -> set[bytes]:
        """Return the epochs under which claims were made since the last call."""
        epochs, self._epochs = self._epochs, set()
        return epochs

    def confirm_epochs(self, epochs: set[bytes]) -> None:
        for epoch in epochs:
            self._manager.confirm_epoch(epoch)

    def _claim_with_retry(self, ids: IdBatch) -> dict[int, str]:
        backoff_delays = iter_backoff_seconds()
        while len(ids):
            try:
                epoch = self._manager.get_epoch()
                self._manager.restore_owners(self._counted_owners.iter_owners(ids), epoch)
                result = self._manager.claim_ids(ids, epoch, FULL_HISTORY)  # `TopicHistory` has read the clean topic
            except ClaimsMissing:
                if self._cancel_event.wait(next(backoff_delays)):
                    raise OperationCancelled from None
            else:
                self._epochs.add(result.epoch)
                return result.duplicates
        return {}


def to_block_reasons(ids: IdBatch, duplicate_entries: Collection[int]) -> IntArray:
    """Return each record's `BlockReason`, or 0."""
    reasons, duplicate_mask = np.zeros(len(ids.batch), np.int64), ids.find_blocking_duplicates(duplicate_entries)
    reasons[ids.rows[duplicate_mask]] = BlockReason.over_max_count
    reasons[ids.rows[duplicate_mask & ~ids.counted_mask]] = BlockReason.duplicate
    return reasons


def _expand_to_replay_time(ids: IdBatch, timestamp_ms: int) -> tuple[IdBatch, IdBatch]:
    """A generation holds one claim per id, so if both times are in one generation, only the record's time is used."""
    is_other_generation = ids.timestamps_ms // ids.windows_ms != timestamp_ms // ids.windows_ms
    return ids, replace(ids, timestamps_ms=np.full(len(ids), timestamp_ms)).filter_entries(
        is_other_generation & ~ids.counted_mask
    )
