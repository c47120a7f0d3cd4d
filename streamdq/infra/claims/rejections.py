"""Finds the records that did not reach the clean topic, but may own a claim from an earlier attempt.

The gate or the resolver releases such a claim when it rejects the record. A failover can lose that write, and a worker
on another Redis server cannot make it.
"""

from collections.abc import Callable, Iterator, Mapping

from streamdq.core.batch import Batch
from streamdq.core.claims import IdBatch
from streamdq.core.engine import Engine
from streamdq.core.quarantine import SkippedRecordCounts, unpack_quarantine_records
from streamdq.infra.claims.entries import assign_deferred_owners
from streamdq.infra.kafka.cluster import Cluster
from streamdq.infra.kafka.scan import scan_topic
from streamdq.infra.topics.deferred import DeferredTopic

type RejectionOffsets = dict[str, dict[int, int]]  # of the quarantine and deferred topics, and of the resolver's group


class Rejections:
    def __init__(self, cluster: Cluster, gate: str, quarantine: str, get_engine: Callable[[], Engine]) -> None:
        self._cluster, self._gate, self._get_engine = cluster, gate, get_engine
        self._deferred_topic = DeferredTopic(cluster, gate)
        self._topics = [quarantine, self._deferred_topic.name]  # they have the same format

    def get_end_offsets(self) -> RejectionOffsets:
        """The resolver's offset must be stable, so that it is past each of its records that is already clean."""
        cluster, deferred = self._cluster, self._deferred_topic
        topics = cluster.find_topics(self._topics)
        offsets = {name: cluster.get_end_offsets(topics[name]) if name in topics else {} for name in self._topics}
        resolver_offset = deferred.get_pending_offsets(require_stable=True).start if deferred.name in topics else 0
        return offsets | {deferred.group: {0: resolver_offset}}

    def scan_ids(
        self, start_offsets: Mapping[str, Mapping[int, int]], end_offsets: RejectionOffsets
    ) -> Iterator[IdBatch]:
        """Yield the blocking ids of the records in these ranges, with no claiming entry.

        A quarantined record does not name its deferred offset, so this yields every resolved record. Restore the clean
        topic's claims first: a resolved record that is clean then owns its id by its position there.
        """
        engine, deferred_topic = self._get_engine(), self._deferred_topic

        def extract_ids(batch: Batch) -> IdBatch:
            ids = engine.read_source_ids(batch)
            return ids.unclaim(ids.blocking).filter_entries(ids.blocking)

        for name in start_offsets.keys() & end_offsets.keys():
            ranges = {key: range(start_offsets[name].get(key, 0), end) for key, end in end_offsets[name].items()}
            if name == deferred_topic.group:
                for resolved in deferred_topic.scan_records(ranges[0]):
                    yield assign_deferred_owners(extract_ids(resolved.batch), resolved.offsets)
            else:
                for batch in scan_topic(self._cluster, name, ranges):
                    for rejected in unpack_quarantine_records(batch, self._gate, SkippedRecordCounts()):
                        yield extract_ids(rejected.batch)
