"""Counts a gate's open quarantined records, by following its quarantine topic and its ledger."""

import threading
import time
from collections.abc import Callable, Iterator
from datetime import datetime
from typing import NamedTuple

import numpy as np

from streamdq.config.topology import TopologySettings
from streamdq.core.batch import Batch, Mask
from streamdq.core.errors import StreamdqError
from streamdq.core.quarantine import QuarantinedBatch, SkippedRecordCounts, unpack_quarantine_records
from streamdq.core.record_set import RecordIds, RecordSet
from streamdq.core.units import to_datetime
from streamdq.infra.clock import get_now_ms
from streamdq.infra.kafka.cluster import Cluster, Topic
from streamdq.infra.kafka.scan import scan_topic
from streamdq.infra.topics import ledger
from streamdq.monitoring.expiry_recorder import OPEN_RECORD_DTYPE, ExpiryRecorder, OpenRecordArray

_SLEEP_TO_WORK_RATIO = 4  # limits the CPU time that a large quarantine topic takes from the gates
_SCAN_SCALE_FACTOR = 0.1  # of a gate's batch size, for the same reason


class OpenRecordStats(NamedTuple):
    open_count: int
    expires_at: datetime | None  # from when retention may delete the oldest open record


class OpenRecordCounter:
    """Each count reads only the records that were added since the previous count."""

    def __init__(self, settings: TopologySettings, cluster: Cluster, stop_event: threading.Event) -> None:
        self._settings, self._cluster, self._stop_event = settings, cluster, stop_event
        self.reset_state()

    def reset_state(self) -> None:
        self._topic_ids: set[str] = set()
        self._quarantine: Topic | None = None
        self._expiry_recorder = ExpiryRecorder(self._cluster, self._settings.gate)
        self._next_offsets: dict[str, dict[int, int]] = {}
        self._records: dict[str, OpenRecordArray] = {}  # by source topic
        self._counted_records, self._resolved_records = RecordSet(), RecordSet()
        self._resolved_offsets: list[ledger.ResolvedOffsets] = []  # the source of `_resolved_records`
        self._source_start_offsets: dict[int, int] = {}

    def count_open_records(self) -> OpenRecordStats:
        """Raises `StreamdqError` if Kafka is unavailable or `stop_event` is set."""
        cluster = self._cluster
        quarantine = cluster.get_topic(str(self._settings.quarantine))
        ledger_topic = cluster.find_topic(ledger.get_ledger_topic(self._settings.gate).name)
        if not self._topic_ids <= (topic_ids := {topic.id for topic in (quarantine, ledger_topic) if topic}):
            if self._quarantine:
                self._expiry_recorder.record_expiring(self._quarantine, self._records, None, 0)
            self.reset_state()
        self._topic_ids, self._quarantine = topic_ids, quarantine
        if ledger_topic and self._read_ledger(ledger_topic):
            self._drop_records(self._is_resolved)
        self._read_quarantine(quarantine)
        start_offsets = np.array([offset for _, offset in sorted(cluster.get_start_offsets(quarantine).items())])
        if self._get_record_count():
            retention_ms = cluster.get_topic_config(quarantine.name).retention_ms
            cutoff_ms = get_now_ms() - retention_ms // 2 if retention_ms >= 0 else 0
            self._expiry_recorder.record_expiring(quarantine, self._records, start_offsets, cutoff_ms)
        self._drop_records(lambda _, records: records["offset"] < start_offsets[records["partition"]])
        self._prune_resolved_offsets()
        timestamps_ms = [int(records["time"].min()) for records in self._records.values() if len(records)]
        expiry_ms = ledger.get_expiry_ms(cluster, quarantine.name, min(timestamps_ms)) if timestamps_ms else None
        return OpenRecordStats(self._get_record_count(), None if expiry_ms is None else to_datetime(expiry_ms))

    def _get_record_count(self) -> int:
        return sum(map(len, self._records.values()))

    def _read_ledger(self, topic: Topic) -> bool:
        """Returns whether the new ledger entries resolve any records."""
        decode = ledger.get_ledger_topic(self._settings.gate).decode
        resolved_offsets = []
        for batch in self._iter_new_batches(topic):
            resolved_offsets += [offset_set for entry in decode(batch.values) for offset_set in entry.records]
            self._expiry_recorder.load_entries(batch.values)
        self._mark_resolved(resolved_offsets)
        return bool(resolved_offsets)

    def _mark_resolved(self, resolved_offsets: list[ledger.ResolvedOffsets]) -> None:
        self._resolved_offsets += resolved_offsets
        for offset_set in resolved_offsets:
            self._resolved_records.add_records(offset_set.get_source_records())

    def _read_quarantine(self, topic: Topic) -> None:
        arrays_by_source: dict[str, list[OpenRecordArray]] = {}
        for batch in self._iter_new_batches(topic):
            for quarantined in unpack_quarantine_records(batch, self._settings.gate, SkippedRecordCounts()):
                arrays_by_source.setdefault(quarantined.batch.origin, []).append(self._select_open_records(quarantined))
        for source, arrays in arrays_by_source.items():
            previous_records = self._records.get(source, np.empty(0, OPEN_RECORD_DTYPE))
            self._records[source] = np.concatenate([previous_records, *arrays])

    def _iter_new_batches(self, topic: Topic) -> Iterator[Batch]:
        start_offsets, end_offsets = self._cluster.get_start_offsets(topic), self._cluster.get_end_offsets(topic)
        next_offsets = self._next_offsets.get(topic.name, {})
        ranges = {
            partition: range(max(start_offsets[partition], next_offsets.get(partition, 0)), end_offset)
            for partition, end_offset in end_offsets.items()
        }
        cpu_start_time = time.thread_time()
        try:
            for batch in scan_topic(self._cluster, topic.name, ranges, _SCAN_SCALE_FACTOR):
                yield batch
                if self._stop_event.wait(_SLEEP_TO_WORK_RATIO * (time.thread_time() - cpu_start_time)):
                    raise StreamdqError(f"the scan of {topic.name} was cancelled")
                cpu_start_time = time.thread_time()
        except StreamdqError:
            self.reset_state()  # the range is only partly counted
            raise
        self._next_offsets[topic.name] = end_offsets

    def _select_open_records(self, quarantined: QuarantinedBatch) -> OpenRecordArray:
        batch = quarantined.batch
        records = np.empty(len(quarantined), OPEN_RECORD_DTYPE)
        records["partition"], records["offset"] = quarantined.partitions, quarantined.offsets
        records["time"] = quarantined.quarantine_timestamps
        records["origin"] = np.transpose(np.array([batch.partitions, batch.offsets, batch.timestamps]))
        record_ids = RecordIds.from_batch(batch)
        is_new = self._counted_records.add_records(record_ids)
        return records[is_new & ~self._resolved_records.contains_records(record_ids)]

    def _is_resolved(self, source: str, records: OpenRecordArray) -> Mask:
        return self._resolved_records.contains_records(RecordIds(source, *records["origin"].T))

    def _drop_records(self, should_drop: Callable[[str, OpenRecordArray], Mask]) -> None:
        previous_count = self._get_record_count()
        for source, records in self._records.items():
            drop_mask = should_drop(source, records)
            self._records[source] = records[~drop_mask] if drop_mask.any() else records
        if self._get_record_count() < previous_count:
            self._counted_records = RecordSet()
            for source, records in self._records.items():
                self._counted_records.add_records(RecordIds(source, *records["origin"].T))

    def _prune_resolved_offsets(self) -> None:
        """The ledger never expires, but a record that was deleted from the source cannot be quarantined again."""
        source = self._cluster.find_topic(self._settings.source) if self._resolved_offsets else None
        if source is None or (start_offsets := self._cluster.get_start_offsets(source)) == self._source_start_offsets:
            return
        self._source_start_offsets = start_offsets
        retained_offsets = [
            offset_set
            for offset_set in self._resolved_offsets
            if offset_set.source == source.name and _has_retained_offsets(offset_set, start_offsets)
        ]
        if len(retained_offsets) < len(self._resolved_offsets):
            self._resolved_offsets, self._resolved_records = [], RecordSet()
            self._mark_resolved(retained_offsets)


def _has_retained_offsets(resolved_offsets: ledger.ResolvedOffsets, start_offsets: dict[int, int]) -> bool:
    partitions, offsets = resolved_offsets.unpack_columns()[2:4]
    return any((offsets[partitions == partition] >= start).any() for partition, start in start_offsets.items())
