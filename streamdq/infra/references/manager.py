"""The indexes of one gate's `exists_in` rules."""

import statistics
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

from xxhash import xxh3_64_hexdigest

from streamdq.core.batch import IntArray, Mask
from streamdq.core.formats.base import Format
from streamdq.core.references import Lookups, extract_lookups, record_statuses
from streamdq.core.rules.reference import Reference
from streamdq.core.ruleset import RuleSet
from streamdq.core.verdicts import Verdicts
from streamdq.infra.clock import get_now_ms
from streamdq.infra.dependency_status import DependencyStatus
from streamdq.infra.kafka.cluster import Cluster
from streamdq.infra.kafka.group_consumer import Assignment
from streamdq.infra.redis.connection import RedisClient, connect_redis, validate_redis_url
from streamdq.infra.references.index import ReferenceIndex, ScanOptions
from streamdq.infra.references.indexer import Indexer
from streamdq.infra.references.store import ReferenceStore
from streamdq.infra.references.upstream import UpstreamGates, sample_unprocessed_times


@dataclass
class ReferenceManager:
    """Thread-safe. It connects to nothing before its first use."""

    group: str
    source: str
    rules: RuleSet
    open_format: Callable[[Reference], Format]
    gate_format_key: str  # identifies the format of a topic for which a rule names none
    cluster: Cluster
    redis_url: str
    dependency_status: DependencyStatus
    stop_event: threading.Event

    def __post_init__(self) -> None:
        validate_redis_url(self.redis_url)
        references = {reference.index_key: reference for _, reference in self.rules.reference_rules}
        self._indexes = {key: self._create_index(reference) for key, reference in references.items()}
        self._stores: dict[str, ReferenceStore] = {}

    def start_indexing(self, assignment: Assignment, source_partition_count: int) -> None:
        for index in self._indexes.values():
            index.indexer.set_assignment(assignment, source_partition_count)

    def find_statuses(self, lookups: Lookups, scan_options: ScanOptions | None = None) -> IntArray:
        return self._indexes[lookups.reference.index_key].find_statuses(lookups, scan_options)

    def check_references(
        self,
        verdicts: Verdicts,
        arrival_times_ms: IntArray | int,
        scan_options: ScanOptions | None = None,
        *,
        can_wait: bool = True,
        is_from_source: bool = True,
    ) -> Mask:
        """Add the results to `verdicts`, and return the rows that must wait. It may be called again on `verdicts`.

        Without `can_wait`, every rule is decided like a warning. A validated record is not `is_from_source`.
        """
        all_lookups = extract_lookups(self.rules.reference_rules, verdicts, arrival_times_ms)
        all_lookups = [replace(lookups, blocking=lookups.blocking and can_wait) for lookups in all_lookups]
        all_statuses = [
            self._indexes[lookups.reference.index_key].find_statuses(
                lookups, scan_options, is_from_source=is_from_source
            )
            for lookups in all_lookups
        ]
        return record_statuses(verdicts, all_lookups, all_statuses)

    def run_maintenance(self, watermarks: dict[int, int], source_partition_count: int) -> None:
        for index in self._indexes.values():
            index.sweep_entries(watermarks, source_partition_count)

    @cached_property
    def _redis(self) -> RedisClient:
        return connect_redis(self.redis_url)

    def _create_index(self, reference: Reference) -> ReferenceIndex:
        indexer = Indexer(
            reference,
            self.cluster,
            partial(self._open_store, reference),
            partial(self.open_format, reference),
            self._find_gate_time,
            self.dependency_status,
            self.stop_event,
        )
        return ReferenceIndex(indexer, UpstreamGates(self.cluster, reference.topic, self.group))

    def _open_store(self, reference: Reference) -> ReferenceStore:
        """Return the same object until the topic is recreated or has more partitions."""
        key, topic = reference.index_key, self.cluster.get_topic(reference.topic)
        if key not in self._stores or self._stores[key].topic != topic:
            # Workers with different rules use different keys, so neither discards the other's index.
            digest = xxh3_64_hexdigest((key + (reference.format_key or self.gate_format_key)).encode())
            name = f"{self.group.removeprefix('streamdq.')}@{self.cluster.get_cluster_id()}/{digest}"
            self._stores[key] = ReferenceStore(self._redis, name, reference, topic)
        return self._stores[key]

    def _find_gate_time(self) -> int:
        """A wrong estimate only causes scans, or a longer rebuild."""
        samples = sample_unprocessed_times(self.cluster, self.group, self.cluster.get_topic(self.source))
        return min([get_now_ms(), *map(statistics.median_low, samples)])
