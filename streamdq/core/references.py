"""The values that `exists_in` looks up in another topic, and the verdicts that follow from the results.

An index stores the first and last time of each value in each *generation*, which is one window long. A window covers
the end of one generation and the start of the next, so it has the value if and only if it has one of those times.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import partial

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from streamdq.core.batch import Batch, IntArray, Mask, build_mask
from streamdq.core.claims import MAX_MISSING_TIMESTAMP
from streamdq.core.priority import iter_yielding
from streamdq.core.rules.reference import Reference
from streamdq.core.ruleset import Rule
from streamdq.core.table import Table
from streamdq.core.verdicts import Verdicts

type IdEncoder = Callable[[Table, Mask], tuple[IntArray, list[bytes]]]

_MAX_TIMESTAMP_MS = 2**61  # so that adding a window cannot overflow


class Status(IntEnum):
    FOUND = 0
    MISSING = 1
    HISTORY_GONE = 2  # missing, but Kafka may have deleted it
    EXPIRED = 3  # it cannot wait longer, because Kafka would delete the deferred record
    WAITING = 4  # the other topic has yet to pass the deadline
    UNINDEXED = 5  # only a scan of the other topic can tell


@dataclass(frozen=True)
class Values:
    """Digests of a field's values, each with the row and the time of its record."""

    rows: IntArray
    digests: NDArray[np.void]  # 16 bytes each
    timestamps_ms: IntArray
    arrival_times_ms: IntArray  # when a gate first read the record

    def __len__(self) -> int:
        return len(self.rows)

    @classmethod
    def from_table(
        cls, table: Table, encode_ids: IdEncoder, row_mask: Mask, arrival_times_ms: IntArray | int
    ) -> Values:
        """Omit the rows without a value. A record without a timestamp has the time of its arrival."""
        rows, encoded_ids = encode_ids(table, row_mask)
        digests = np.frombuffer(b"".join(map(xxh3_128_digest, iter_yielding(encoded_ids))), "V16")
        arrivals_ms: IntArray = np.broadcast_to(arrival_times_ms, len(table))
        return cls(rows, digests, get_record_times(table.batch, arrivals_ms)[rows], arrivals_ms[rows])

    @classmethod
    def from_parts(cls, parts: Sequence[Values]) -> Values:
        empty = cls(np.empty(0, np.int64), np.empty(0, "V16"), np.empty(0, np.int64), np.empty(0, np.int64))
        return cls(*(np.concatenate([vars(part)[name] for part in (empty, *parts)]) for name in vars(empty)))

    @property
    def digest_prefixes(self) -> IntArray:
        return self.digests.view(np.int64)[::2]

    def select_entries(self, selection: Mask | IntArray) -> Values:
        return Values(*(array[selection] for array in vars(self).values()))


@dataclass(frozen=True)
class Lookups:
    """The values that one rule looks up."""

    rule: str
    reference: Reference
    blocking: bool
    values: Values

    def __len__(self) -> int:
        return len(self.values)

    @property
    def start_times_ms(self) -> IntArray:
        """The first millisecond of each window."""
        return self.values.timestamps_ms - (self.reference.within_ms - 1)

    @property
    def first_generations(self) -> IntArray:
        """Each window ends in this generation or the next."""
        return self.start_times_ms // self.reference.window_ms

    @property
    def deadlines_ms(self) -> IntArray:
        """The time that the other topic must pass before a miss is final. A future timestamp does not extend it."""
        times_ms: IntArray = np.minimum(self.values.timestamps_ms, self.values.arrival_times_ms)
        return times_ms + self.reference.wait_ms

    def select_entries(self, selection: Mask | IntArray) -> Lookups:
        return replace(self, values=self.values.select_entries(selection))

    def select_rows(self, row_mask: Mask, new_rows: IntArray) -> Lookups:
        """Return the entries of the rows in `row_mask`, renumbered. Both arrays have an item for each row."""
        values = self.values.select_entries(row_mask[self.values.rows])
        return replace(self, values=replace(values, rows=new_rows[values.rows]))

    def expire_statuses(self, statuses: IntArray, min_arrival_ms: int) -> IntArray:
        """End the wait of the blocking entries that arrived before `min_arrival_ms`."""
        is_expired: Mask = (statuses == Status.WAITING) & (self.values.arrival_times_ms < min_arrival_ms)
        return np.where(is_expired, Status.EXPIRED, statuses) if self.blocking else statuses

    def match_times(self, times_ms: IntArray) -> Mask:
        """`times_ms` has a row for each entry. Return the entries whose window contains one; 0 is no time."""
        distances_ms: IntArray = times_ms - self.start_times_ms[:, None]
        is_match: Mask = (times_ms > 0) & (distances_ms >= 0) & (distances_ms < self.reference.window_ms)
        return np.logical_or.reduce(is_match, axis=1)


def get_record_times(batch: Batch, default_ms: IntArray | int) -> IntArray:
    timestamps_ms = np.zeros(len(batch), np.int64) if batch.timestamps is None else batch.timestamp_array
    clamped_ms: IntArray = np.minimum(timestamps_ms, _MAX_TIMESTAMP_MS)
    return np.where(timestamps_ms > MAX_MISSING_TIMESTAMP, clamped_ms, default_ms)


def extract_lookups(
    rules: Sequence[tuple[Rule, Reference]], verdicts: Verdicts, arrival_times_ms: IntArray | int
) -> list[Lookups]:
    """Return one item for each of `rules`. Call it after `Verdicts.waive_rules`."""
    all_lookups = []
    for rule, reference in rules:
        outcome = verdicts.outcomes[rule.name]
        row_mask = outcome.applicable & ~outcome.failed
        if rule.case is None:
            values = Values.from_table(verdicts.table, reference.encode_own_ids, row_mask, arrival_times_ms)
        elif selection := rule.case.select_records(verdicts.table):
            rows, arrivals_ms = selection.rows, np.broadcast_to(arrival_times_ms, len(row_mask))
            values = Values.from_table(selection.table, reference.encode_own_ids, row_mask[rows], arrivals_ms[rows])
            values = replace(values, rows=rows[values.rows])
        else:
            values = Values.from_parts([])
        all_lookups.append(Lookups(rule.name, reference, outcome.blocking, values))
    return all_lookups


def merge_lookups(all_lookups: Sequence[Lookups]) -> list[Lookups]:
    """Return one item for each rule."""
    return [
        replace(last, values=Values.from_parts([lookups.values for lookups in all_lookups if lookups.rule == rule]))
        for rule, last in {lookups.rule: lookups for lookups in all_lookups}.items()
    ]


def record_statuses(verdicts: Verdicts, all_lookups: Sequence[Lookups], all_statuses: Sequence[IntArray]) -> Mask:
    """Add the results to `verdicts`, and return the rows that no rule rejects, but that a blocking one still may."""
    row_count = len(verdicts.table)
    undecided_mask = np.zeros(row_count, bool)
    for lookups, statuses in zip(all_lookups, all_statuses, strict=True):
        rows, outcome = lookups.values.rows, verdicts.outcomes[lookups.rule]
        decided = build_mask(rows[statuses < Status.WAITING], row_count)
        failed = decided & ~build_mask(rows[statuses == Status.FOUND], row_count)
        cause_indices = np.zeros(row_count, np.int64)
        cause_indices[rows] = statuses - Status.MISSING
        explain = partial(lookups.reference.explain_misses, verdicts.table, cause_indices)
        verdicts.add_outcome(replace(outcome, checked=outcome.checked | decided).merge_failures(failed, explain))
        if lookups.blocking:
            undecided_mask[rows[statuses >= Status.WAITING]] = True
    return undecided_mask & ~verdicts.compute_rejected_mask()
