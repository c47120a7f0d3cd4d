"""Reduces a batch of records to mergeable aggregates for each monitor."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

import msgspec
import numpy as np
import polars as pl

from streamdq.core.batch import IntArray, Mask
from streamdq.core.claims import NO_TIMESTAMP
from streamdq.core.fieldtypes import compute_null_mask
from streamdq.core.masking import MAX_SEARCHED_BYTES, BatchMasker
from streamdq.core.monitors.aggregates import Aggregates, FloatArray
from streamdq.core.monitors.measures import Measure
from streamdq.core.monitors.monitor import MAX_GROUPS, Monitor
from streamdq.core.sampling import hash_to_unit_interval
from streamdq.core.table import REDACTED, Column, Table
from streamdq.core.variants import compute_case_mask
from streamdq.core.verdicts import Verdicts

NULL_GROUP, OVERFLOW_GROUP = "(none)", "(other)"
MAX_GROUP_CHARACTERS = 200


@dataclass(frozen=True)
class Summary:
    group_names: list[str]  # indexed by `aggregates.group_ids`
    aggregates: Aggregates

    def to_bytes(self) -> bytes:
        return msgspec.msgpack.encode((self.group_names, self.aggregates.to_bytes()))

    @classmethod
    def from_bytes(cls, data: bytes, measure: Measure) -> Summary:
        names, aggregates = msgspec.msgpack.decode(data)
        return cls(names, Aggregates.from_bytes(aggregates, measure.statistic_count))

    @classmethod
    def merge_summaries(cls, parts: Sequence[Summary], measure: Measure) -> Summary:
        """Returns a summary whose rows are sorted by time."""
        ids_by_name: dict[str, int] = {}
        remapped = []
        for part in parts:
            names = part.group_names
            # Only a field of unbounded cardinality reaches this limit; the window then reports too many groups.
            if len(ids_by_name) > 10 * MAX_GROUPS:
                names = [name if name in ids_by_name else OVERFLOW_GROUP for name in names]
            id_mapping = np.array([ids_by_name.setdefault(name, len(ids_by_name)) for name in names], np.int64)
            remapped.append(part.aggregates.with_group_ids(id_mapping[part.aggregates.group_ids]))
        aggregates = measure.merge_aggregates(Aggregates.concat_parts(remapped))
        used_ids, group_ids = np.unique(aggregates.group_ids, return_inverse=True)
        all_names = list(ids_by_name)
        return cls([all_names[group_id] for group_id in used_ids.tolist()], aggregates.with_group_ids(group_ids))


class Summarizer:
    """Summarizes one batch for any number of monitors."""

    def __init__(
        self,
        verdicts: Verdicts,
        event_time: Column | None,
        now_ms: int | None,
        previous_time_ms: int | None = None,
        *,
        arrives_now: bool = False,
    ) -> None:
        """`now_ms` is None in a backtest, where records arrive at their event times, after `previous_time_ms`.

        `arrives_now` is for deferred records, whose own windows may have closed.
        """
        self._verdicts, self._groups = verdicts, dict[Column, tuple[list[str], IntArray]]()
        table = verdicts.table
        missing_timestamps = np.full(len(table), NO_TIMESTAMP)
        timestamps = missing_timestamps if table.batch.timestamps is None else table.batch.timestamp_array
        event_times = table.get_epoch_ms(event_time) if event_time else missing_timestamps
        has_both_times = (timestamps > 0) & (event_times != NO_TIMESTAMP)
        self._delays_seconds = np.where(has_both_times, timestamps / 1000 - event_times / 1000, np.nan)
        if now_ms is not None:
            timestamps = np.where((timestamps > 0) & (not arrives_now), np.minimum(timestamps, now_ms), now_ms)
        # An event time is capped at the arrival time. Otherwise a future one would mask missing data until that time.
        earliest = np.minimum(event_times, timestamps)
        capped_events = np.where(timestamps > 0, earliest, event_times)
        self.timestamps_ms = np.where(event_times == NO_TIMESTAMP, timestamps, capped_events)
        self.has_timestamp, self._arrival_times_ms = self.timestamps_ms != NO_TIMESTAMP, timestamps
        if now_ms is None:  # a record that failed to decode has no time, and takes that of the previous record
            timed_rows = np.where(self.has_timestamp, np.arange(len(table)), -1)
            previous_rows = np.maximum.accumulate(timed_rows)
            initial_ms = NO_TIMESTAMP if previous_time_ms is None else previous_time_ms
            self._arrival_times_ms = np.where(previous_rows < 0, initial_ms, self.timestamps_ms[previous_rows])

    @np.errstate(all="ignore")
    def summarize_batch(self, monitor: Monitor) -> Summary:
        measure = monitor.measure
        # By event time, the delayed and failing records that these monitors must detect would be dropped as late.
        uses_arrival_time = monitor.measures_delay or measure.input_type == "failure"
        timestamps_ms = self._arrival_times_ms if uses_arrival_time else self.timestamps_ms
        row_mask, values = self._extract_values(monitor)
        rows = np.flatnonzero(row_mask & (timestamps_ms != NO_TIMESTAMP) & ~np.isnan(values))
        names, group_ids = self._get_groups(monitor.group_column)
        timestamps_ms = timestamps_ms[rows]
        buckets, stats = measure.compute_contribution(timestamps_ms, values[rows])
        aggregates = Aggregates(
            timestamps_ms // monitor.step_ms * monitor.step_ms,
            group_ids[rows],
            np.zeros(len(rows), np.int64) if buckets is None else buckets,
            np.stack([np.ones(len(rows)), *stats]),
        )
        return Summary(names, measure.merge_aggregates(aggregates))

    def _extract_values(self, monitor: Monitor) -> tuple[Mask, FloatArray]:
        verdicts, column, table = self._verdicts, monitor.column, self._verdicts.table
        if monitor.measures_delay:
            return verdicts.readable, self._delays_seconds
        if monitor.measure.input_type == "failure":
            if outcome := verdicts.outcomes.get(monitor.settings.rule or ""):
                return outcome.applicable, outcome.failed.astype(np.float64)
            return verdicts.evaluated, verdicts.compute_rejected_mask().astype(np.float64)
        if column is None:
            return verdicts.readable, np.zeros(len(table))
        row_mask, series = verdicts.readable & table.has_path(column.path), table.series(column)
        if monitor.cases:
            row_mask &= compute_case_mask(monitor.cases, table)
        if monitor.measure.input_type == "null":
            return row_mask, compute_null_mask(series).astype(np.float64)
        if monitor.measure.input_type == "hash":
            encoded = series.to_physical().cast(pl.String).cast(pl.Binary).fill_null(b"").to_list()
            return row_mask & ~compute_null_mask(series), hash_to_unit_interval(encoded)
        return row_mask, series.cast(pl.Float64).to_numpy()

    def _get_groups(self, column: Column | None) -> tuple[list[str], IntArray]:
        if column is None:
            return [""], np.zeros(len(self.timestamps_ms), np.int64)
        if column not in self._groups:
            self._groups[column] = _assign_group_ids(self._verdicts.table, column)
        return self._groups[column]


def _assign_group_ids(table: Table, column: Column) -> tuple[list[str], IntArray]:
    ids_by_text: dict[str | None, int] = defaultdict(count().__next__)
    texts = table.series(column).cast(pl.String).to_list()
    group_ids = np.fromiter(map(ids_by_text.__getitem__, texts), np.int64, len(texts))
    names = [NULL_GROUP if text is None else text for text in ids_by_text]
    if column.type.name == "any":  # the values are JSON text
        names = [msgspec.json.decode(name) if name.startswith('"') else name for name in names]
    elif column.type.name == "decimal":  # padded to the scale
        names = [name.rstrip("0").rstrip(".") if "." in name else name for name in names]
    if table.masker:
        names = _hide_sensitive_names(table.masker, column, names, group_ids)
    # A value equal to `OVERFLOW_GROUP` is quoted, so that it is not reported as an overflow.
    return [f'"{name}"' if name == OVERFLOW_GROUP else name[:MAX_GROUP_CHARACTERS] for name in names], group_ids


def _hide_sensitive_names(masker: BatchMasker, column: Column, names: list[str], group_ids: IntArray) -> list[str]:
    if not column.path.is_envelope:
        is_embedded_in = masker.sensitive_paths.is_embedded_in
        return [REDACTED if len(name) > MAX_SEARCHED_BYTES or is_embedded_in(name) else name for name in names]
    # One record in which a key or header is no copy of a sensitive value shows its name, so few records are decoded.
    visible_ids = {group_id for group_id, name in enumerate(names) if name == NULL_GROUP}
    for row, group_id in enumerate(group_ids.tolist()):
        if group_id not in visible_ids and not masker.is_hidden(row, column.path, names[group_id]):
            visible_ids.add(group_id)
    return [name if group_id in visible_ids else REDACTED for group_id, name in enumerate(names)]
