"""Decides whether a record with an origin header may be absent from the source topic without being a finding."""

from functools import cached_property

import polars as pl
from polars import col

from streamdq.infra.spill import SpillPartitions
from streamdq.quarantine.audit.expressions import MAX_OFFSET, ORIGIN_KEY, has_role, is_below_offsets, update_minimum
from streamdq.quarantine.audit.snapshot import AuditSnapshot, RowRole, TopicRange

IS_SOURCE_ROW = has_role(RowRole.PROCESSED, RowRole.PENDING, RowRole.REJECTED)


class SourceDeletionCheck:
    """For the records of `topic_range`, which have `role` in `rows`. `rows` also holds their source records."""

    def __init__(self, snapshot: AuditSnapshot, topic_range: TopicRange, rows: SpillPartitions, role: RowRole) -> None:
        self._snapshot, self._topic_range, self._rows, self._role = snapshot, topic_range, rows, role

    def mark_deleted_rows(self, spill_partition: pl.DataFrame) -> pl.DataFrame:
        """Add the column `may_be_deleted`: retention, compaction or a new source topic can explain an absence."""
        source, has_stored_role = self._snapshot.source, has_role(self._role)
        may_be_deleted = pl.lit(source.config.is_compacted) | is_below_offsets(source.first_offsets, prefix="origin_")
        unmatched_rows = spill_partition.filter(has_stored_role, ~may_be_deleted)
        unmatched_rows = unmatched_rows.join(spill_partition.filter(IS_SOURCE_ROW), ORIGIN_KEY, "anti")
        if len(unmatched_rows) and self._snapshot.has_earlier_source:
            may_be_deleted |= has_stored_role & is_below_offsets(self._first_matched_offsets)
        return spill_partition.with_columns(may_be_deleted=may_be_deleted)

    @cached_property
    def _first_matched_offsets(self) -> dict[int, int]:
        """By partition, the first record that is in the source. Those of an earlier source were written before it."""
        offsets = dict.fromkeys(self._topic_range.ranges, MAX_OFFSET)
        for rows in self._rows:
            matched_rows = rows.filter(has_role(self._role)).join(rows.filter(IS_SOURCE_ROW), ORIGIN_KEY, "semi")
            for partition, offset in matched_rows.group_by("partition").agg(col("offset").min()).rows():
                update_minimum(offsets, partition, offset)
        return offsets
