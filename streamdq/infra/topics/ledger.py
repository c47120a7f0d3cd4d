"""The log of released and discarded records, with author and reason. Every other quarantined record is open."""

import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from datetime import UTC, datetime
from typing import Literal, Protocol

import msgspec
import numpy as np
from confluent_kafka import KafkaError, KafkaException

from streamdq.core.batch import Batch, IntArray, Mask
from streamdq.core.errors import StreamdqError, Unavailable
from streamdq.core.quarantine import QuarantinedBatch
from streamdq.core.record_set import RecordIds, RecordSet
from streamdq.core.units import DAY_MS
from streamdq.infra.kafka.cluster import Cluster, Topic
from streamdq.infra.kafka.writer import TRANSACTION_TIMEOUT_SECONDS, Codec, Writer
from streamdq.infra.topics.internal_topic import JsonTopic

_NO_LOCK_WARNING = (
    "This gate is at-least-once, so there is no transaction to lock the ledger: "
    "a crash, or two runs at once, can release or discard a batch twice."
)
_MAX_FINITE_RETENTION_MS = 100 * 365 * DAY_MS
_FENCED_ERROR_CODES = (KafkaError._FENCED, KafkaError.PRODUCER_FENCED, KafkaError.INVALID_PRODUCER_EPOCH)


class _LedgerSettings(Protocol):
    """The part of `TopologySettings` that the ledger reads."""

    @property
    def gate(self) -> str: ...
    @property
    def quarantine(self) -> str | None: ...
    @property
    def delivery(self) -> str: ...


class ResolvedOffsets(msgspec.Struct):
    """The positions of resolved records from one source topic."""

    quarantine_id: str  # the topic id, because offsets are invalid once the topic is recreated
    source: str
    count: int
    packed: bytes  # see `unpack_columns`; delta-encoded, little-endian int64, compressed with zlib

    @classmethod
    def from_quarantined_batch(cls, quarantined: QuarantinedBatch, quarantine_id: str) -> ResolvedOffsets:
        batch = quarantined.batch
        columns = [quarantined.partitions, quarantined.offsets, batch.partitions, batch.offsets, batch.timestamps]
        return cls.from_columns(np.array(columns, np.int64), quarantine_id, batch.origin)

    @classmethod
    def from_columns(cls, columns: IntArray, quarantine_id: str, source: str) -> ResolvedOffsets:
        deltas = np.diff(columns, prepend=0)
        return cls(quarantine_id, source, columns.shape[1], zlib.compress(deltas.astype("<i8").tobytes(), 1))

    def unpack_columns(self) -> IntArray:
        """Return five rows: quarantine partition and offset, then source partition, offset and timestamp."""
        return np.frombuffer(zlib.decompress(self.packed), "<i8").reshape(5, self.count).cumsum(axis=1)

    def get_source_records(self) -> RecordIds:
        return RecordIds(self.source, *self.unpack_columns()[2:])


class LedgerEntry(msgspec.Struct, kw_only=True):
    """One transaction of one run."""

    version: int = 1
    action: Literal["released", "discarded"]
    by: str
    created_at: datetime = msgspec.field(name="at", default_factory=lambda: datetime.now(UTC))
    reason: str
    run: str
    rules: str  # the rule set's fingerprint
    gate_rules: str | None = None  # in a replay, the fingerprint that the gate last reported
    waived: list[str] = []
    fix: str | None = None
    records: list[ResolvedOffsets]


class ResolvedRecords:
    """The set of records that ledger entries have released or discarded."""

    def __init__(self, entries: Iterable[LedgerEntry] = ()) -> None:
        # Keyed by source position, so resolving a record also resolves its duplicates, even those quarantined later.
        self._source_records = RecordSet()
        for entry in entries:
            self.add_entry(entry)

    def add_entry(self, entry: LedgerEntry) -> None:
        for resolved_offsets in entry.records:
            self._source_records.add_records(resolved_offsets.get_source_records())

    def contains_records(self, quarantined: QuarantinedBatch) -> Mask:
        if not self._source_records:
            return np.zeros(len(quarantined), bool)
        return self._source_records.contains_records(RecordIds.from_batch(quarantined.batch))


def get_ledger_topic(gate: str) -> JsonTopic[LedgerEntry]:
    name = f"streamdq.ledger.{gate}"
    return JsonTopic(name, is_compacted=False, value_type=LedgerEntry, get_key=lambda entry: entry.run)


def get_expiry_ms(cluster: Cluster, topic: str, quarantined_at_ms: int) -> int | None:
    """Return the earliest time at which retention may delete the record, or None if retention is unlimited."""
    retention_ms = cluster.get_topic_config(topic).retention_ms
    return quarantined_at_ms + retention_ms if 0 <= retention_ms <= _MAX_FINITE_RETENTION_MS else None


def get_quarantine_topic(cluster: Cluster, settings: _LedgerSettings) -> Topic:
    if settings.quarantine is None:
        raise StreamdqError(f"{settings.gate} only observes, so it has no quarantine")
    if (topic := cluster.find_topic(settings.quarantine)) is None:
        raise StreamdqError(f"the topic {settings.quarantine} does not exist; has {settings.gate} run on this cluster?")
    return topic


def read_resolved_records(cluster: Cluster, gate: str) -> ResolvedRecords:
    """Read the ledger without locking it, so that a run in progress is not fenced."""
    return ResolvedRecords(get_ledger_topic(gate).read_all(cluster))


class Ledger:
    """One run's write access to a gate's ledger. It must not be used after `commit_entry` fails."""

    def __init__(self, cluster: Cluster, gate: str, quarantine: Topic, open_writer: Callable[[Codec], Writer]) -> None:
        self.run_id = uuid.uuid4().hex
        self._cluster, self._gate, self._quarantine_topic = cluster, gate, quarantine
        self._open_writer, self._writer = open_writer, open_writer("lz4")
        self.is_transactional = self._writer.is_transactional
        self._topic = get_ledger_topic(gate)
        self._prefetched_topics: set[str] = set()
        self._expected_end_offset = self._get_end_offset()
        self.resolved_records = ResolvedRecords(self._topic.read_all(cluster))

    def set_codec(self, codec: Codec) -> None:
        """Call before the first commit. A new writer takes the lock again, which a later run may have held."""
        self._writer = self._open_writer(codec)
        self._check_end_offset()

    def get_warnings(self) -> list[str]:
        return [] if self.is_transactional else [_NO_LOCK_WARNING]

    def build_resolved_offsets(self, *batches: QuarantinedBatch) -> list[ResolvedOffsets]:
        """Build the `records` of a `LedgerEntry`."""
        topic_id = self._quarantine_topic.id
        return [ResolvedOffsets.from_quarantined_batch(batch, topic_id) for batch in batches if len(batch)]

    def commit_entry(
        self, entry: LedgerEntry, outputs: Iterable[Batch] = (), before_commit: Callable[[], object] = lambda: None
    ) -> None:
        """Write `outputs` and `entry` atomically. `before_commit` runs after `outputs` are flushed, and may raise."""
        writer, entry_batch = self._writer, self._topic.encode([entry])
        if not writer.is_transactional:
            self._check_end_offset()
        try:
            self._write_batches([*outputs, entry_batch] if writer.is_transactional else [*outputs])
            before_commit()
            if not writer.is_transactional:  # the entry goes last, so a crash duplicates records but never loses them
                self._write_batches([entry_batch])
            writer.commit_transaction()
        except Unavailable as error:
            if not _is_fenced(error):
                raise
            raise StreamdqError(
                f"another run took over the ledger of {self._gate}, or this run stalled for "
                f"{TRANSACTION_TIMEOUT_SECONDS} s. This run stopped; its commits are kept, and it is safe to repeat"
            ) from None
        self._expected_end_offset += 1
        self.resolved_records.add_entry(entry)

    def abort_transaction(self) -> None:
        """Abort a `commit_entry` whose `before_commit` raised. The ledger is then usable again."""
        self._writer.abort_transaction()

    def _write_batches(self, batches: list[Batch]) -> None:
        new_topics = {batch.origin for batch in batches if len(batch)} - self._prefetched_topics
        self._writer.prefetch_metadata(new_topics)
        self._prefetched_topics |= new_topics
        for batch in batches:
            self._writer.write(batch)
        self._writer.flush()

    def _check_end_offset(self) -> None:
        if self._get_end_offset() != self._expected_end_offset:
            raise StreamdqError(f"another run is writing to the ledger of {self._gate}, so this one stopped")

    def _get_end_offset(self) -> int:
        return self._cluster.get_end_offsets(self._cluster.get_topic(self._topic.name))[0]


@contextmanager
def lock_ledger(cluster: Cluster, settings: _LedgerSettings, batch_bytes: int = 1_000_000) -> Iterator[Ledger]:
    """Fence any earlier run by acquiring the gate's ledger transactional id, and only then read the ledger."""
    gate, quarantine = settings.gate, get_quarantine_topic(cluster, settings)
    get_ledger_topic(gate).ensure_exists(cluster, quarantine.replication_factor)
    transactional_id = f"streamdq.{gate}:ledger" if settings.delivery == "exactly-once" else None
    with ExitStack() as exit_stack:

        def open_writer(codec: Codec) -> Writer:
            return exit_stack.enter_context(closing(Writer(cluster, transactional_id, batch_bytes, codec)))

        yield Ledger(cluster, gate, quarantine, open_writer)


def _is_fenced(error: Unavailable) -> bool:
    cause = error.__cause__
    return isinstance(cause, KafkaException) and (
        cause.args[0].code() in _FENCED_ERROR_CODES or "fenced" in error.cause.lower()
    )
