"""Applies `exists_in` to a replay's candidates, with one scan of the other topic for each rule. It needs no Redis."""

from collections.abc import Callable

import numpy as np

from streamdq.core.batch import Batch, IntArray, Mask, format_position
from streamdq.core.formats.base import Format
from streamdq.core.references import Lookups, Status, extract_lookups, merge_lookups
from streamdq.core.rules.reference import Reference
from streamdq.core.ruleset import RuleSet
from streamdq.core.verdicts import Verdicts
from streamdq.infra.clock import get_now_ms
from streamdq.infra.kafka.cluster import Cluster
from streamdq.infra.references.decoding import ValueDecoder
from streamdq.infra.references.scan import ReferenceScan
from streamdq.replay.messages import Result


class ReplayReferences:
    """Nothing waits: a record whose reference has not arrived stays open."""

    def __init__(self, rules: RuleSet, open_format: Callable[[Reference], Format]) -> None:
        self._rules, self._open_format = rules.reference_rules, open_format
        self._all_lookups: list[Lookups] = []  # their rows count the candidates of all batches
        self._positions: list[tuple[str, IntArray, IntArray]] = []  # the topic, partitions and offsets of each batch
        self._candidate_count = 0

    def add_candidates(self, verdicts: Verdicts, candidate_mask: Mask) -> None:
        """Call it for every batch, in the order of the spool."""
        indices: IntArray = np.cumsum(candidate_mask) + (self._candidate_count - 1)
        self._candidate_count += int(np.count_nonzero(candidate_mask))
        for lookups in extract_lookups(self._rules, verdicts, get_now_ms()):
            if lookups.blocking:
                self._all_lookups.append(lookups.select_rows(candidate_mask, indices))
        if self._rules:
            batch: Batch = verdicts.batch
            self._positions.append(
                (batch.origin, batch.partition_array[candidate_mask], batch.offset_array[candidate_mask])
            )

    def find_failures(self, cluster: Cluster, result: Result, on_progress: Callable[[int, int], None]) -> Mask:
        """Return a flag for each candidate, and count those that fail in `result`."""
        failed_mask = np.zeros(self._candidate_count, bool)
        for lookups in filter(len, merge_lookups(self._all_lookups)):
            reference = lookups.reference
            topic = cluster.get_topic(reference.topic)
            scan = ReferenceScan(cluster, topic, ValueDecoder(reference, self._open_format(reference)), lookups)
            for _ in scan.read_records(cluster.get_end_offsets(topic), 0, 1):
                on_progress(0, len(lookups))
            if len(rows := lookups.values.rows[scan.find_statuses(lookups) != Status.FOUND]):
                result.record_open_reason("rule", lookups.rule, len(rows), self._format_position(int(rows[0])))
                failed_mask[rows] = True
        result.still_failing += int(np.count_nonzero(failed_mask))
        return failed_mask

    def _format_position(self, index: int) -> str:
        for topic, partitions, offsets in self._positions:
            if index < len(offsets):
                return format_position(topic, int(partitions[index]), int(offsets[index]))
            index -= len(offsets)
        raise IndexError(index)
