"""Lists open quarantined records in the ledger before retention deletes them, since no worker may be running then."""

from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import NDArray

from streamdq.infra.kafka.cluster import Cluster, Topic
from streamdq.infra.kafka.writer import send_batch
from streamdq.infra.topics.expiry import ExpiryEntry, get_expiry_topic
from streamdq.infra.topics.ledger import ResolvedOffsets

OPEN_RECORD_DTYPE = np.dtype([("partition", "i4"), ("offset", "i8"), ("time", "i8"), ("origin", "i8", 3)])
type OpenRecordArray = NDArray[np.void]
_MAX_RECORDS_PER_ENTRY = 100_000  # under 6 MB, even if it does not compress


class ExpiryRecorder:
    def __init__(self, cluster: Cluster, gate: str) -> None:
        self._cluster, self._topic = cluster, get_expiry_topic(gate)
        self._listed_offsets: dict[tuple[str, int], int] = {}  # the highest, by quarantine topic id and partition

    def load_entries(self, payloads: Iterable[bytes | None]) -> None:
        """`payloads` are records of the ledger's topic."""
        for entry in self._topic.decode(payloads):
            partitions, offsets = entry.expiring.unpack_columns()[:2]
            for partition in np.unique(partitions).tolist():
                key, partition_offsets = (entry.expiring.quarantine_id, partition), offsets[partitions == partition]
                self._listed_offsets[key] = max(self._listed_offsets.get(key, -1), int(partition_offsets.max()))

    def record_expiring(
        self,
        quarantine: Topic,
        records_by_source: Mapping[str, OpenRecordArray],
        start_offsets: NDArray[np.int64] | None,
        cutoff_ms: int,
    ) -> None:
        """Lists all unlisted records if one is deleted or older than `cutoff_ms`, so that entries are infrequent.

        `start_offsets` is by partition, or None if all records are deleted.
        """
        partitions = range(quarantine.partition_count)
        listed_offsets = np.array([self._listed_offsets.get((quarantine.id, index), -1) for index in partitions])
        unlisted_masks, is_due = {}, start_offsets is None
        for source, records in records_by_source.items():
            unlisted_masks[source] = is_unlisted = records["offset"] > listed_offsets[records["partition"]]
            if start_offsets is not None:
                is_deleted = records["offset"] < start_offsets[records["partition"]]
                is_due |= bool((is_unlisted & (is_deleted | (records["time"] < cutoff_ms))).any())
        if not is_due:
            return
        entries = []
        for source, is_unlisted in unlisted_masks.items():
            records = records_by_source[source][is_unlisted]
            columns = np.vstack([records["partition"], records["offset"], records["origin"].T])
            for start in range(0, len(records), _MAX_RECORDS_PER_ENTRY):
                chunk = columns[:, start : start + _MAX_RECORDS_PER_ENTRY]
                entries.append(ExpiryEntry(expiring=ResolvedOffsets.from_columns(chunk, quarantine.id, source)))
        if entries:
            self._topic.ensure_exists(self._cluster, quarantine.replication_factor)
            send_batch(self._cluster, batch := self._topic.encode(entries))
            self.load_entries(batch.values)
