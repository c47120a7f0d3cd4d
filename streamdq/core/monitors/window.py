"""A monitor's trailing window, which merges summaries and computes one measurement per group."""

import math
from collections.abc import Mapping
from itertools import pairwise

import numpy as np

from streamdq.core.batch import IntArray
from streamdq.core.monitors.aggregates import Aggregates, FloatArray
from streamdq.core.monitors.groups import GroupIndex
from streamdq.core.monitors.monitor import Monitor
from streamdq.core.monitors.summary import NULL_GROUP, Summary

_MAX_UNMERGED_ROWS = 100_000


@np.errstate(all="ignore")
def measure_aggregates(
    monitor: Monitor, groups: GroupIndex, aggregates: Aggregates, end_ms: int, expired: Aggregates | None = None
) -> tuple[FloatArray, FloatArray]:
    """Returns each group's value (NaN gives no verdict) and record count. `expired` is from before the window."""
    all_aggregates = Aggregates.concat_parts([expired, aggregates]) if expired else aggregates
    values = np.array(monitor.measure.compute_values(all_aggregates, len(groups), end_ms), np.float64)
    record_counts = np.bincount(aggregates.group_ids, aggregates.stats[0], len(groups)).astype(np.float64)
    if monitor.settings.measure not in ("count", "age"):
        values[record_counts < monitor.settings.min_records] = np.nan
    if (null_group := groups.ids_by_name.get(NULL_GROUP)) is not None and monitor.measure.input_type == "failure":
        # Records that lack a group are typically invalid, so their rate is relative to all records, not always 100%.
        values[null_group] *= record_counts[null_group] / record_counts.sum()
    return values, record_counts


class Window:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor, self._measure = monitor, monitor.measure
        self.groups = GroupIndex()
        self.late_record_count = 0  # records that arrived after their last window was evaluated
        empty_aggregates = Aggregates.create_empty(self._measure.statistic_count)
        self._pending_summary = Summary([], empty_aggregates)  # merged, and not yet in any window
        self._unmerged_summaries: list[Summary] = []
        self._unmerged_row_count = 0
        self._slices: dict[int, Aggregates] = {}  # by start time
        self._expired_aggregates = empty_aggregates  # retained if the measure `needs_previous_point`
        self._start_ms: int | None = None

    def add_summary(self, summary: Summary) -> None:
        self._unmerged_summaries.append(summary)
        self._unmerged_row_count += len(summary.aggregates) + len(summary.group_names) + 100
        if self._unmerged_row_count > _MAX_UNMERGED_ROWS + len(self._pending_summary.aggregates):
            self._merge_summaries()

    def get_next_change_time(self) -> float:
        """Returns the earliest window end at which a slice enters or leaves the window."""
        self._merge_summaries()
        slice_ms, pending = self._monitor.slice_ms, self._pending_summary.aggregates
        next_entry_ms = int(pending.slice_starts_ms[0]) + 1 if pending else math.inf
        next_exit_ms = min(self._slices, default=math.inf) + self._monitor.window_ms + slice_ms - slice_ms // 2
        return min(next_entry_ms, next_exit_ms)

    def measure_groups(self, end_ms: int) -> tuple[FloatArray, FloatArray]:
        """Advances the window to `end_ms`, and returns each group's value and record count."""
        slice_ms = self._monitor.slice_ms
        start_ms = (end_ms - self._monitor.window_ms + slice_ms // 2) // slice_ms * slice_ms
        self._add_due_slices(end_ms, start_ms)
        self._start_ms = start_ms
        expired_slices = [self._slices.pop(time_ms) for time_ms in list(self._slices) if time_ms < start_ms]
        if expired_slices and self._measure.needs_previous_point:
            expired = Aggregates.concat_parts([self._expired_aggregates, *expired_slices])
            self._expired_aggregates = self._measure.compact_expired(expired)
        aggregates = Aggregates.concat_parts([*self._slices.values()] or [self._expired_aggregates[:0]])
        return measure_aggregates(self._monitor, self.groups, aggregates, end_ms, self._expired_aggregates)

    def evict_groups(self, group_ids: IntArray) -> None:
        """The groups must have no records in the window."""
        self.groups.evict_groups(group_ids)
        self._expired_aggregates = self._expired_aggregates[~np.isin(self._expired_aggregates.group_ids, group_ids)]

    def dump_checkpoint(self) -> dict[str, bytes]:
        """Returns separate entries, because most are unchanged from one checkpoint to the next."""
        self._merge_summaries()
        return {
            "groups": self.groups.to_bytes(),
            "ahead": self._pending_summary.to_bytes(),
            "before": self._expired_aggregates.to_bytes(),
            **{f"slice/{start_ms}": aggregates.to_bytes() for start_ms, aggregates in self._slices.items()},
        }

    def load_checkpoint(self, entries: Mapping[str, bytes]) -> None:
        statistic_count = self._measure.statistic_count
        self.groups.load_bytes(entries["groups"])
        self._pending_summary = Summary.from_bytes(entries["ahead"], self._measure)
        self._expired_aggregates = Aggregates.from_bytes(entries["before"], statistic_count)
        for name, data in entries.items():
            if name.startswith("slice/"):
                self._slices[int(name.removeprefix("slice/"))] = Aggregates.from_bytes(data, statistic_count)

    @np.errstate(all="ignore")
    def _merge_summaries(self) -> None:
        if self._unmerged_summaries:
            summaries = [self._pending_summary, *self._unmerged_summaries]
            self._pending_summary = Summary.merge_summaries(summaries, self._measure)
            self._unmerged_summaries, self._unmerged_row_count = [], 0

    def _add_due_slices(self, end_ms: int, start_ms: int) -> None:
        self._merge_summaries()
        pending = self._pending_summary.aggregates
        due_count = int(pending.slice_starts_ms.searchsorted(end_ms))
        if not due_count:
            return
        incoming, names = pending[:due_count], self._pending_summary.group_names
        self._pending_summary = Summary(names, pending[due_count:])
        if self._start_ms is not None:
            late_row_count = incoming.slice_starts_ms.searchsorted(min(self._start_ms, start_ms))
            self.late_record_count += int(incoming.stats[0, :late_row_count].sum())
        if not self._measure.needs_previous_point:
            incoming = incoming[int(incoming.slice_starts_ms.searchsorted(start_ms)) :]
        if not len(incoming):
            return
        used_indices = sorted(set(incoming.group_ids.tolist()))
        used_ids = self.groups.assign_ids(names[index] for index in used_indices)
        group_ids = used_ids[np.array(used_indices).searchsorted(incoming.group_ids)]
        self.groups.record_timestamps(group_ids, incoming.slice_starts_ms)
        slice_ms = self._monitor.slice_ms
        slice_starts_ms = np.maximum(incoming.slice_starts_ms // slice_ms * slice_ms, start_ms - slice_ms)
        incoming = Aggregates(slice_starts_ms, group_ids, incoming.buckets, incoming.stats)
        boundary_rows = (slice_starts_ms[1:] != slice_starts_ms[:-1]).nonzero()[0] + 1
        for start_row, stop_row in pairwise([0, *boundary_rows.tolist(), len(incoming)]):
            slice_start_ms, aggregates = int(slice_starts_ms[start_row]), incoming[start_row:stop_row]
            if slice_start_ms in self._slices:
                aggregates = Aggregates.concat_parts([aggregates, self._slices[slice_start_ms]])
            self._slices[slice_start_ms] = self._measure.merge_aggregates(aggregates)
