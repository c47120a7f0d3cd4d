"""The deferred records that the resolver has fetched, and which of them it processes next.

The resolver commits one offset, so it can pass a record that still waits only by *requeuing* it: it appends a copy to
the deferred topic, in the same transaction. It does so only to reach a record that can be decided, at a bounded rate.
"""

import time
from collections.abc import Callable, Generator, Iterable

import numpy as np

from streamdq.core.batch import Batch, IntArray, Mask
from streamdq.core.quarantine import QuarantinedBatch
from streamdq.core.references import Lookups, Status, merge_lookups
from streamdq.gate.deferred_scan import SCALE_FACTOR
from streamdq.infra.kafka.fetch import FetchResult
from streamdq.infra.topics.deferred import DeferredTopic

LOOKUP_INTERVAL_SECONDS = 0.2
_MAX_RECORDS, _MAX_BYTES = 20_000, 32_000_000
_REQUEUED_RECORDS_PER_SECOND = 500  # in addition to one for each record that is decided
_MIN_REQUEUE_INTERVAL_SECONDS = 0.5
_MIN_SEARCH_INTERVAL_SECONDS = 5


class DeferredQueue:
    """Create one for each assignment. If a method raises, it may be called again."""

    def __init__(
        self,
        topic: DeferredTopic,
        extract_lookups: Callable[[QuarantinedBatch], Iterable[Lookups]],
        find_statuses: Callable[[Lookups], IntArray],
    ) -> None:
        """`extract_lookups` returns those that can make a record wait, with deferred offsets as their rows."""
        self._topic, self._extract_lookups, self._find_statuses = topic, extract_lookups, find_statuses
        self._batch = Batch([], topic.name, [], [], [], [], [])  # as stored in the topic
        self._waiting_lookups: list[Lookups] = []
        self._next_offset = self._taken_offset = self._decidable_offset = -1
        self._byte_count = 0
        self._lookup_time = self._requeue_time = self._search_time = 0.0  # the earliest time of each step
        self._search: Generator[None] | None = None

    def __len__(self) -> int:
        return len(self._batch)

    @property
    def is_full(self) -> bool:
        return len(self) >= _MAX_RECORDS or self._byte_count >= _MAX_BYTES

    @property
    def is_searching(self) -> bool:
        return self._search is not None

    def add_records(self, fetched: FetchResult) -> None:
        if len(batch := fetched.batch):
            self._waiting_lookups = merge_lookups([*self._waiting_lookups, *self._extract_all(batch)])
            names = ("values", "offsets", "partitions", "timestamps", "keys", "headers")
            columns = {name: [*getattr(self._batch, name), *getattr(batch, name)] for name in names}
            self._batch = Batch(origin=batch.origin, **columns)  # type: ignore[arg-type]
            self._byte_count += fetched.byte_count
        self._next_offset = fetched.next_offsets.get(0, self._next_offset)

    def pop_records(self) -> FetchResult | None:
        """Remove and return the records to process now, with the offset that follows them."""
        if any(self._waiting_lookups) and not self.is_full and time.monotonic() < self._lookup_time:
            return None
        self._lookup_time = time.monotonic() + LOOKUP_INTERVAL_SECONDS * any(self._waiting_lookups)
        self._waiting_lookups = self._select_waiting(self._waiting_lookups)
        offsets, now = self._batch.offset_array, time.monotonic()
        is_waiting = _find_offsets_with_entries(offsets, self._waiting_lookups)
        count = int(is_waiting.argmax()) if is_waiting.any() else len(self)
        if count < len(self) and now >= self._requeue_time:
            if self.is_full and is_waiting.all() and self._decidable_offset < offsets[0]:
                self._advance_search()
            decidable_offset = int(offsets[~is_waiting].max(initial=self._decidable_offset))
            if decidable_offset > offsets[count]:
                count = int(offsets.searchsorted(decidable_offset, "right"))
                excess_count = 2 * np.count_nonzero(is_waiting[:count]) - count
                delay_seconds = max(excess_count / _REQUEUED_RECORDS_PER_SECOND, _MIN_REQUEUE_INTERVAL_SECONDS)
                self._requeue_time = now + delay_seconds
        if not count and (len(self) or self._taken_offset == self._next_offset):
            return None
        self._taken_offset = self._next_offset if count == len(self) else int(offsets[count - 1]) + 1
        self._byte_count -= self._byte_count * count // max(len(self), 1)
        self._waiting_lookups = [
            lookups.select_entries(lookups.values.rows >= self._taken_offset) for lookups in self._waiting_lookups
        ]
        taken, self._batch = self._batch.slice_rows(range(count)), self._batch.slice_rows(range(count, len(self)))
        self._search = None
        return FetchResult(taken, {0: self._taken_offset}, is_full=False)

    def _extract_all(self, stored_batch: Batch) -> list[Lookups]:
        parts = map(self._extract_lookups, self._topic.unpack_records(stored_batch))
        return [lookups for part in parts for lookups in part]

    def _select_waiting(self, all_lookups: list[Lookups]) -> list[Lookups]:
        """Omit the entries that were found, and every entry of a record that has failed a rule."""
        results = [(lookups, self._find_statuses(lookups)) for lookups in all_lookups if len(lookups)]
        failed = [
            lookups.select_entries((statuses != Status.FOUND) & (statuses < Status.WAITING))
            for lookups, statuses in results
        ]
        return [
            lookups.select_entries(
                (statuses >= Status.WAITING) & ~_find_offsets_with_entries(lookups.values.rows, failed)
            )
            for lookups, statuses in results
        ]

    def _advance_search(self) -> None:
        if self._search is None and time.monotonic() >= self._search_time:
            self._search = self._search_unfetched_records()
        search, self._search = self._search, None  # an error ends it
        if search and next(search, False) is None:
            self._search = search

    def _search_unfetched_records(self) -> Generator[None]:
        """Find a record that can be decided, behind those that fill the queue. Yield after each batch."""
        start_time, offsets = time.monotonic(), range(self._next_offset, self._topic.get_pending_offsets().stop)
        for deferred in self._topic.scan_records(offsets, SCALE_FACTOR):
            waiting_lookups = self._select_waiting(list(self._extract_lookups(deferred)))
            if not (is_waiting := _find_offsets_with_entries(deferred.offsets, waiting_lookups)).all():
                self._decidable_offset = int(deferred.offsets[~is_waiting].max())
                return
            yield
        now = time.monotonic()
        self._search_time = now + max(now - start_time, _MIN_SEARCH_INTERVAL_SECONDS)


def _find_offsets_with_entries(offsets: IntArray, all_lookups: list[Lookups]) -> Mask:
    return np.isin(offsets, np.concatenate([offsets[:0], *(lookups.values.rows for lookups in all_lookups)]))
