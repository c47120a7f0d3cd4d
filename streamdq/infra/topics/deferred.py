"""Records whose verdict must wait. The gate writes them in the batch's transaction, and its resolver routes them later.

They have the format of quarantined records, and their violations name what they are waiting for. A record is pending
until the resolver's group has committed its offset, which is atomic with its output or with a requeued copy.
"""

from collections.abc import Iterator
from dataclasses import replace

import msgspec
import numpy as np

from streamdq.core.batch import Batch, Mask
from streamdq.core.quarantine import (
    QuarantinedBatch,
    SkippedRecordCounts,
    build_quarantine_records,
    estimate_record_bytes,
    unpack_quarantine_records,
)
from streamdq.core.verdicts import Violation
from streamdq.infra.kafka.cluster import Cluster
from streamdq.infra.kafka.scan import scan_topic
from streamdq.infra.topics.checkpoints import CheckpointStore, get_checkpoints_topic
from streamdq.infra.topics.internal_topic import InternalTopic

_MAX_RECORD_BYTES = 7_900_000  # with the gate's headers, this fits in any internal topic
_REQUEUED_REASONS = [Violation(rule="(requeued)", message="a copy of an earlier deferred record, which still waits")]


def get_deferred_topic_name(gate: str) -> str:
    return f"streamdq.deferred.{gate}"


class DeferredTopic:
    """It has one partition, and is created when the gate first defers a record."""

    def __init__(self, cluster: Cluster, gate: str) -> None:
        self._cluster, self._gate = cluster, gate
        self.name, self.group = get_deferred_topic_name(gate), f"streamdq.{gate}:resolver"

    def ensure_exists(self, retention_ms: float) -> None:
        InternalTopic(self.name, is_compacted=False, retention_ms=retention_ms).ensure_exists(self._cluster)

    def build_batch(self, batch: Batch, reasons: dict[int, list[Violation]], fingerprint: str) -> Batch:
        """Return the deferred form of the rows in `reasons`, which must not be oversized."""
        keys, values, headers = build_quarantine_records(
            batch, reasons, self._gate, fingerprint, lambda *record: True, _MAX_RECORD_BYTES
        )
        return Batch(values, self.name, partitions=[0] * len(values), keys=keys, headers=headers)

    def build_requeued_batch(self, deferred: QuarantinedBatch, fingerprint: str) -> Batch:
        """Return copies of `deferred`. They keep the time of their deferral, which limits their wait."""
        batch = self.build_batch(deferred.batch, dict.fromkeys(range(len(deferred)), _REQUEUED_REASONS), fingerprint)
        return replace(batch, timestamps=deferred.quarantine_timestamps.tolist())

    def get_pending_offsets(self, *, require_stable: bool = False) -> range:
        """Return the offsets that the resolver has yet to commit. Some may be transaction markers."""
        cluster = self._cluster
        if (topic := cluster.find_topic(self.name)) is None:
            return range(0)
        offsets = cluster.get_committed_offsets(self.group, topic, require_stable=require_stable)
        offsets = offsets or CheckpointStore(cluster, get_checkpoints_topic(self._gate), topic).read_offsets()
        start_offset = max(offsets.get(0, 0), cluster.get_start_offsets(topic)[0])
        return range(start_offset, cluster.get_end_offsets(topic, include_uncommitted=True)[0])

    def scan_records(self, offsets: range, scale_factor: float = 0.5) -> Iterator[QuarantinedBatch]:
        """Yield the records at `offsets`. `QuarantinedBatch.batch` has their source positions and timestamps."""
        for batch in scan_topic(self._cluster, self.name, {0: offsets}, scale_factor):
            yield from self.unpack_records(batch)

    def unpack_records(self, batch: Batch) -> Iterator[QuarantinedBatch]:
        return unpack_quarantine_records(batch, self._gate, SkippedRecordCounts())


def find_requeued_rows(deferred: QuarantinedBatch) -> Mask:
    encoded_reasons = msgspec.json.encode(_REQUEUED_REASONS)
    return np.array([encoded == encoded_reasons for encoded in deferred.encoded_violations], bool)


def find_oversized_rows(batch: Batch) -> Mask:
    """Return the records that are too large to defer."""
    sizes_bytes = map(estimate_record_bytes, batch.keys or (), batch.values, batch.headers or (), strict=True)
    return np.fromiter(sizes_bytes, np.int64, len(batch)) > _MAX_RECORD_BYTES
