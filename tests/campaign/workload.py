"""The records, indexed from 0. Arrays hold each record's parameters, so the verifier can regenerate its bytes."""

from collections import Counter
from enum import IntEnum

import numpy as np

from tests.campaign.impressions import (
    BID_RULE,
    DECODE_RULE,
    DUPLICATE_RULE,
    POISON_PAYLOADS,
    BidTiming,
    generate_templates,
)

UNIQUENESS_WINDOW_MS = 120_000  # bounds Redis and each rebuild, and lets claims expire during a long run
TOTAL_MONITOR_WINDOW_MS = 3 * 3_600_000  # longer than any run, so no record leaves the window
_MAX_DUPLICATE_DELAY_MS = 90_000
_TEMPLATE_COUNT = 20_000  # generating every record afresh would cost more than gating it
_MINUTE_MS, _DAY_MS = 60_000, 86_400_000


class RecordKind(IntEnum):
    LIVE = 0
    BACKFILL = 1
    FUTURE = 2
    POISON = 3


_PERIOD_SHIFTS_MS = {
    RecordKind.BACKFILL: [-_DAY_MS - _MAX_DUPLICATE_DELAY_MS, -2 * _DAY_MS, -5 * _DAY_MS],
    RecordKind.FUTURE: [30 * _MINUTE_MS, _DAY_MS, 36_500 * _DAY_MS],
}


class Workload:
    def __init__(self, record_count, seed):
        self.record_count, self.generated_count, self._rng = record_count, 0, np.random.default_rng(seed)
        self.ids, self.offsets = np.zeros(record_count, np.uint32), np.zeros(record_count, np.uint32)
        self.partitions, self.schema_ids = np.zeros(record_count, np.uint16), np.zeros(record_count, np.uint16)
        self.timestamps_ms, self._send_times_ms = np.zeros((2, record_count), np.int64)
        self.kinds = np.zeros(record_count, np.uint8)
        self.end_offsets = {}  # the offset that each source partition's next record will have
        self._ids_by_period = {kind: {} for kind in _PERIOD_SHIFTS_MS}  # by kind, then by the period's start in ms
        self._templates = generate_templates(_TEMPLATE_COUNT, seed)
        self._duplicate_mask = np.array([template.violated_rule == DUPLICATE_RULE for template in self._templates])

    def generate_records(self, kind, record_count, now_ms, partition_count, schema_id):
        """Generate the parameters of the next records, and return their indices."""
        record_indices = np.arange(self.generated_count, min(self.generated_count + record_count, self.record_count))
        self.kinds[record_indices], self.schema_ids[record_indices] = kind, schema_id
        self.timestamps_ms[record_indices] = self._send_times_ms[record_indices] = now_ms
        self.ids[record_indices] = record_indices
        if self.generated_count == 0:  # backdate record 0, because a monitor evaluates only complete windows
            self.timestamps_ms[0] -= TOTAL_MONITOR_WINDOW_MS + _MINUTE_MS
            self.kinds[0] = RecordKind.BACKFILL
        elif kind == RecordKind.LIVE:
            self._repeat_recent_ids(record_indices[self._duplicate_mask[record_indices % _TEMPLATE_COUNT]], now_ms)
        elif kind in _PERIOD_SHIFTS_MS:
            self._move_to_period(kind, record_indices, now_ms)
        self._assign_positions(record_indices, partition_count)
        self.generated_count += len(record_indices)
        return record_indices

    def _repeat_recent_ids(self, record_indices, now_ms):
        """Half of the copies race with the original in another worker, and half span earlier faults."""
        send_times_ms = self._send_times_ms[: self.generated_count]
        oldest_index = max(np.searchsorted(send_times_ms, now_ms - _MAX_DUPLICATE_DELAY_MS), 1)
        max_lookback = np.maximum(record_indices - oldest_index, 0)
        max_lookback = np.where(self._rng.random(len(record_indices)) < 0.5, np.minimum(max_lookback, 20), max_lookback)
        self.ids[record_indices] = record_indices - self._rng.integers(max_lookback + 1)

    def _move_to_period(self, kind, record_indices, now_ms):
        """Stamp the records within one period that is shorter than the window. Every second call reuses a period.

        A tenth of the records repeat an id from outside the period, and a third may repeat one from inside it.
        """
        rng, ids_by_period = self._rng, self._ids_by_period[kind]
        start_ms, earlier_ids = ids_by_period.popitem() if ids_by_period else (None, [])
        if start_ms is None:
            start_ms = now_ms + int(rng.choice(_PERIOD_SHIFTS_MS[kind]))
            ids_by_period[start_ms] = record_indices
        self.timestamps_ms[record_indices] = start_ms + rng.integers(_MAX_DUPLICATE_DELAY_MS, size=len(record_indices))
        samples = rng.random(len(record_indices))
        unrelated_indices, copy_indices = record_indices[samples < 0.1], record_indices[samples > 2 / 3]
        self.ids[unrelated_indices] = np.maximum(unrelated_indices - len(record_indices), 1)
        self.ids[copy_indices] = rng.choice([*earlier_ids, *record_indices], len(copy_indices))

    def _assign_positions(self, record_indices, partition_count):
        self.partitions[record_indices] = partitions = self._rng.integers(partition_count, size=len(record_indices))
        for partition in range(partition_count):
            partition_record_indices = record_indices[partitions == partition]
            end_offset = self.end_offsets.get(partition, 0)
            self.offsets[partition_record_indices] = end_offset + np.arange(len(partition_record_indices))
            self.end_offsets[partition] = end_offset + len(partition_record_indices)

    def iter_contents(self, record_indices, *, is_transformed=False):
        """Each record's key, value, headers and timestamp. The header of a transformed record is not included."""
        arrays = self.kinds, self.ids, self.timestamps_ms, self.schema_ids
        columns = [array[record_indices].tolist() for array in arrays]
        for index, kind, impression_id, timestamp_ms, schema_id in zip(record_indices.tolist(), *columns, strict=True):
            template, framing = self._templates[index % _TEMPLATE_COUNT], schema_id.to_bytes(5)
            if kind == RecordKind.POISON:
                value = framing + POISON_PAYLOADS[index % len(POISON_PAYLOADS)]
            else:
                currency = (
                    template.currency.lower() if template.is_lower_case and not is_transformed else template.currency
                )
                value = template.value_format % {
                    b"framing": framing,
                    b"id": impression_id,
                    b"served_at": timestamp_ms + template.event_time_skew_ms,
                    b"bid_id": index,
                    b"currency": currency.encode(),
                }
            yield template.key, value, [("seq", b"%d" % index)], timestamp_ms

    def iter_bids(self, record_indices):
        """The bid id, its timing and the record's timestamp, for each record that refers to a bid."""
        for index in record_indices.tolist():
            if timing := self.get_template(index).bid_timing:
                yield index, timing, int(self.timestamps_ms[index])

    def get_template(self, record_index):
        return self._templates[record_index % _TEMPLATE_COUNT]

    def get_ip_indices(self):
        """A number for each record's `device.ip`."""
        _, ip_indices = np.unique([template.ip for template in self._templates], return_inverse=True)
        return np.resize(ip_indices, self.record_count)

    def get_deferrable_mask(self):
        """The records that the gate may defer, and so write out of order."""
        has_bid = np.resize([bool(template.bid_timing) for template in self._templates], self.record_count)
        return has_bid | (self.kinds == RecordKind.BACKFILL)

    def find_record_index(self, partition, offset):
        [record_index] = np.flatnonzero((self.offsets == offset) & (self.partitions == partition))[:1]
        return record_index

    def get_expected_rule(self, record_index):
        """The one rule that this record fails regardless of other impressions, or None."""
        is_poison = self.kinds[record_index] == RecordKind.POISON
        return DECODE_RULE if is_poison else _get_expected_rule(self.get_template(record_index))

    def get_valid_mask(self):
        """The mask of records that can fail only uniqueness and `max_count`."""
        template_mask = [_get_expected_rule(template) is None for template in self._templates]
        poison_mask = self.kinds[: self.generated_count] == RecordKind.POISON
        return np.resize(template_mask, self.generated_count) & ~poison_mask

    def count_by_kind(self):
        return {kind: int((self.kinds[: self.generated_count] == kind).sum()) for kind in RecordKind}

    def count_by_currency(self):
        """The records that decode and are not older than the window of the monitor `total`."""
        counted_mask = np.isin(self.kinds[: self.generated_count], [RecordKind.LIVE, RecordKind.FUTURE])
        use_counts = np.bincount(np.flatnonzero(counted_mask) % _TEMPLATE_COUNT, minlength=_TEMPLATE_COUNT)
        record_counts = Counter()
        for template, use_count in zip(self._templates, use_counts.tolist(), strict=True):
            if template.violated_rule != DECODE_RULE:
                record_counts[template.currency] += use_count
        return dict(+record_counts)


def _get_expected_rule(template):
    if template.bid_timing in (BidTiming.EXPIRED, BidTiming.MISSING):
        return BID_RULE
    return None if template.violated_rule == DUPLICATE_RULE else template.violated_rule
