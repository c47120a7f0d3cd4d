"""The filters that select open records."""

import re
from dataclasses import replace
from functools import partial

import msgspec
import numpy as np

from streamdq.config.topology import Topology
from streamdq.core.batch import build_mask
from streamdq.core.case_sql import compile_by_case
from streamdq.core.engine import Engine
from streamdq.core.errors import StreamdqError
from streamdq.core.quarantine import QuarantinedBatch
from streamdq.core.record_set import RecordIds, RecordSet
from streamdq.core.sql import SqlPredicate
from streamdq.core.variants import compute_case_mask

_POSITION_PATTERN = re.compile(r"([A-Za-z0-9._-]+):([0-9]{1,9}):([0-9]{1,15})")


class Selection(msgspec.Struct, frozen=True, kw_only=True):
    """A record must match every filter that is set."""

    rules: tuple[str, ...] = ()  # the record failed any of these when it was quarantined
    since: int | None = None  # the record was quarantined in [since, until), in epoch milliseconds
    until: int | None = None
    where: str | None = None  # SQL, as in a check
    positions: tuple[str, ...] = ()  # `topic:partition:offset`, in the source or in the quarantine topic


class Selector:
    """A validated and compiled `Selection`."""

    def __init__(self, selection: Selection, topology: Topology, engine: Engine) -> None:
        self._selection, self._engine = selection, engine
        if selection.where is not None and engine.rules.cases:  # it reads the fields of every case in every record
            self._engine = Engine(replace(engine.rules, cases=()), engine.format)
        if selection.since is not None and selection.until is not None and selection.since >= selection.until:
            raise StreamdqError("`since` must be before `until`")
        where, rules = selection.where, engine.rules
        self._predicates = (
            {} if where is None else compile_by_case(rules.fields, rules.cases, partial(SqlPredicate, where))
        )
        self._positions = RecordSet()
        topics = [name for name in (topology.settings.source, topology.settings.quarantine) if name]
        for position in selection.positions:
            if not (match := _POSITION_PATTERN.fullmatch(position)) or match[1] not in topics:
                raise StreamdqError(f"'{position}' is not TOPIC:PARTITION:OFFSET in {' or '.join(topics)}")
            self._positions.add_records(RecordIds(match[1], [int(match[2])], [int(match[3])]))

    def filter_by_headers(self, quarantined: QuarantinedBatch) -> QuarantinedBatch:
        """Apply every filter except `where`, without decoding values."""
        selection, batch = self._selection, quarantined.batch
        row_mask = np.ones(len(quarantined), bool)
        if selection.since is not None:
            row_mask &= quarantined.quarantine_timestamps >= selection.since
        if selection.until is not None:
            row_mask &= quarantined.quarantine_timestamps < selection.until
        if selection.positions:
            quarantine_ids = RecordIds(quarantined.topic, quarantined.partitions, quarantined.offsets)
            source_ids = RecordIds(batch.origin, batch.partitions or (), batch.offsets or ())
            row_mask &= self._positions.contains_records(quarantine_ids) | self._positions.contains_records(source_ids)
        quarantined = quarantined.filter_rows(row_mask)
        if rules := set(selection.rules):
            matches = [any(entry["rule"] in rules for entry in violations) for violations in quarantined.violations]
            quarantined = quarantined.filter_rows(np.array(matches, bool))
        return quarantined

    def filter_by_content(self, quarantined: QuarantinedBatch) -> QuarantinedBatch:
        if not self._predicates or not len(quarantined):
            return quarantined
        decoded = self._engine.decode_batch(quarantined.batch)
        table, selected = decoded.table, np.zeros(len(quarantined), bool)
        for case, predicate in self._predicates.items():
            # The fields of an undecodable record are unknown rather than null, so only its envelope can match.
            row_mask = decoded.readable | all(column.path.is_envelope for column in predicate.columns)
            if case:
                row_mask &= compute_case_mask([case], table)
            rows = table.get_row_indices(predicate.columns)
            match_mask, _, _ = predicate.evaluate_masks(table, row_mask if rows is None else row_mask[rows])
            selected |= match_mask if rows is None else build_mask(rows[match_mask], len(quarantined))
        return quarantined.filter_rows(selected)
