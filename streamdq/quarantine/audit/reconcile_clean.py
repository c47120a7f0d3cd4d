"""Matches each source record with its copy in the clean topic, and exempts or reports the unmatched records."""

from collections.abc import Iterable
from itertools import product

import polars as pl
from polars import col

from streamdq.quarantine.audit.expressions import (
    MAX_OFFSET,
    has_role,
    is_below_offsets,
    report_rows,
    split_rows,
    update_minimum,
)
from streamdq.quarantine.audit.report import MAX_FINDINGS_PER_TYPE, AuditReport
from streamdq.quarantine.audit.snapshot import CONTENT_COLUMNS, AuditSnapshot, RowRole

_IDENTITY_COLUMNS = ["content", "timestamp"]
# The resolver writes these after later records of their partition.
_IS_DEFERRED = has_role(RowRole.RESOLVED, RowRole.RESOLVING, RowRole.UNRESOLVED)


class CleanTopicReconciler:
    """Identical records are counted: n copies in the source topic require n copies in the clean topic."""

    def __init__(self, snapshot: AuditSnapshot, report: AuditReport) -> None:
        self._snapshot, self._report = snapshot, report
        self._source, self._clean = snapshot.source, snapshot.clean
        columns = (*CONTENT_COLUMNS, "is_duplicate")
        self._unmatched_rows = snapshot.create_spill_partitions("unmatched", columns, "content")
        # The lowest offsets that match in order, by (source partition, clean partition). Retention has deleted only
        # below them.
        self._min_source_offsets: dict[tuple[int, int], int] = {}
        self._min_clean_offsets: dict[tuple[int, int], int] = {}
        self._min_rejected_offsets: dict[int, int] = {}  # of quarantined and deferred records, by source partition

    def reconcile_records(self) -> None:
        for spill_partition in self._snapshot.rows_by_content:
            self._reconcile_spill_partition(spill_partition)
        for spill_partition in self._unmatched_rows:
            self._report_missing_rows(spill_partition.filter(has_role(RowRole.PROCESSED, RowRole.RESOLVED)))
            self._report_extra_rows(spill_partition.filter(has_role(RowRole.CLEAN)))

    def _reconcile_spill_partition(self, spill_partition: pl.DataFrame) -> None:
        # Among identical records the newest are matched first, since retention deletes the oldest.
        rows = spill_partition.filter(in_range=1).sort("role", "partition", -col("offset"))
        source_rows = rows.filter(has_role(RowRole.PROCESSED, RowRole.RESOLVED, RowRole.PENDING, RowRole.RESOLVING))
        unresolved_count = len(rows.filter(has_role(RowRole.UNRESOLVED)))
        self._report.source += len(source_rows) + unresolved_count
        missing, extra = self._match_rows(source_rows, rows.filter(has_role(RowRole.CLEAN)))
        pending, missing = split_rows(missing, has_role(RowRole.PENDING))
        self._report.unprocessed += len(pending)
        resolving, missing = split_rows(missing, has_role(RowRole.RESOLVING))
        self._report.deferred += len(resolving) + unresolved_count
        rejected = rows.filter(has_role(RowRole.REJECTED) | _IS_DEFERRED)
        for partition, offset in rejected.group_by("partition").agg(col("offset").min()).rows():
            update_minimum(self._min_rejected_offsets, partition, offset)

        replayed, extra = split_rows(extra, col("run").is_in(list(self._snapshot.run_digests)))
        self._snapshot.rows_by_origin.add_rows(replayed, role=RowRole.REPLAYED.value)
        if self._snapshot.is_compacted:
            missing, extra = self._exclude_compacted_rows(spill_partition, missing, extra)
        originals = rows.filter(~has_role(RowRole.CLEAN)).unique(_IDENTITY_COLUMNS)
        originals = originals.select(
            *_IDENTITY_COLUMNS, origin_partition="partition", origin_offset="offset", is_duplicate=1
        )
        extra = extra.drop("origin_partition", "origin_offset").join(originals, _IDENTITY_COLUMNS, "left")
        self._unmatched_rows.add_rows(missing)
        self._unmatched_rows.add_rows(extra.fill_null(0))

    def _match_rows(self, source: pl.DataFrame, clean: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
        """Return the unmatched rows of `source` and of `clean`."""
        occurrence = col("offset").cum_count().over(_IDENTITY_COLUMNS)
        source, clean = source.with_columns(occurrence=occurrence), clean.with_columns(occurrence=occurrence)
        keys = [*_IDENTITY_COLUMNS, "occurrence"]
        clean_positions = clean.select(*keys, clean_partition="partition", clean_offset="offset")
        pairs = source.select(*keys, "role", "partition", "offset").join(clean_positions, keys)
        self._report.clean += len(pairs)
        ordered_pairs = pairs.remove(_IS_DEFERRED)
        min_offsets = ordered_pairs.group_by("partition", "clean_partition").agg(col("offset", "clean_offset").min())
        for partition, clean_partition, offset, clean_offset in min_offsets.rows():
            update_minimum(self._min_source_offsets, (partition, clean_partition), offset)
            update_minimum(self._min_clean_offsets, (partition, clean_partition), clean_offset)
        return source.join(pairs, keys, "anti").drop("occurrence"), clean.join(pairs, keys, "anti").drop("occurrence")

    def _exclude_compacted_rows(
        self, spill_partition: pl.DataFrame, missing: pl.DataFrame, extra: pl.DataFrame
    ) -> tuple[pl.DataFrame, pl.DataFrame]:
        """Compaction removes only a tombstone, or a record whose key has a later record."""
        in_source = ~has_role(RowRole.CLEAN)
        key_stats = spill_partition.group_by("key").agg(
            max_source_offset=col("offset").filter(in_source).max(),
            has_replay=(~in_source & (col("run") != 0)).any(),
            has_tombstone=(col("is_tombstone") == 1).any(),
            resolved_count=has_role(RowRole.RESOLVED, RowRole.RESOLVING).sum(),
        )
        if self._clean.config.is_compacted:
            is_superseded = (col("offset") < col("max_source_offset")) | col("has_replay") | col("has_tombstone")
            is_superseded |= col("resolved_count") > _IS_DEFERRED.cast(pl.UInt32)  # by another record, out of order
            reason = "not in the clean topic, where compaction may have removed them"
            missing = self._exclude_unproven_rows(missing.join(key_stats, "key"), is_superseded, reason)
        if self._source.config.is_compacted:
            is_superseded = col("max_source_offset").is_not_null() | col("has_tombstone")
            compacted, extra = split_rows(extra.join(key_stats, "key"), is_superseded)
            self._report.record_unproven(len(compacted), "clean, but compaction may have removed them from the source")
        return missing.select(CONTENT_COLUMNS), extra.select(CONTENT_COLUMNS)

    def _exclude_unproven_rows(self, rows: pl.DataFrame, condition: pl.Expr, reason: str) -> pl.DataFrame:
        """Count the rows that match `condition` as unproven, and return the others."""
        exempt, rows = split_rows(rows, condition)
        self._report.unproven += len(exempt)
        self._report.record_unproven(len(exempt), reason)
        return rows

    def _report_missing_rows(self, rows: pl.DataFrame) -> None:
        truncation_offsets = dict.fromkeys(self._source.ranges, 0)
        for partition, clean_partition in self._find_routes(self._source.ranges, self._clean.truncated_partitions):
            offset = self._min_source_offsets.get((partition, clean_partition), MAX_OFFSET)
            truncation_offsets[partition] = max(truncation_offsets[partition], offset)
        reason = "not in the clean topic, which retention has cut short"
        rows = self._exclude_unproven_rows(rows, is_below_offsets(truncation_offsets), reason)
        if self._clean.truncated_partitions and len(rows.filter(_IS_DEFERRED)) and self._snapshot.has_earlier_source:
            rows = self._exclude_unproven_rows(rows, _IS_DEFERRED, reason)  # their offsets may be of the earlier topic
        if self._snapshot.quarantine.truncated_partitions:
            reason = "perhaps quarantined, and since deleted by retention"
            rows = self._exclude_unproven_rows(rows, _build_expiry_condition(self._snapshot), reason)
        if (start := self._snapshot.settings.start) != "earliest":
            start_offsets = dict.fromkeys(self._source.ranges, MAX_OFFSET) | self._min_rejected_offsets
            for (partition, _), offset in self._min_source_offsets.items():
                update_minimum(start_offsets, partition, offset)
            reason = f"perhaps from before the gate began, as it has 'start: {start}'"
            rows = self._exclude_unproven_rows(rows, is_below_offsets(start_offsets), reason)
        self._report.lost += len(rows)
        resolved, rows = split_rows(rows, _IS_DEFERRED)
        detail = "it was deferred and resolved, but it is in neither the clean nor the quarantine topic"
        report_rows(self._report, "missing", self._source, resolved, detail)
        detail = "its offset is committed, but it is in neither the clean nor the quarantine topic"
        report_rows(self._report, "missing", self._source, rows, detail)

    def _report_extra_rows(self, rows: pl.DataFrame) -> None:
        truncation_offsets = dict.fromkeys(self._clean.ranges, 0)
        for partition, clean_partition in self._find_routes(self._source.truncated_partitions, self._clean.ranges):
            offset = self._min_clean_offsets.get((partition, clean_partition), MAX_OFFSET)
            truncation_offsets[clean_partition] = max(truncation_offsets[clean_partition], offset)
        exempt, rows = split_rows(rows, is_below_offsets(truncation_offsets))
        self._report.record_unproven(len(exempt), "clean, but older than all that retention has left in the source")
        if len(rows) and self._snapshot.has_earlier_source:
            start_offsets = dict.fromkeys(self._clean.ranges, MAX_OFFSET)
            for (_, clean_partition), offset in self._min_clean_offsets.items():
                update_minimum(start_offsets, clean_partition, offset)
            exempt, rows = split_rows(rows, is_below_offsets(start_offsets))
            self._report.record_unproven(len(exempt), "clean, but perhaps from a source topic that was since replaced")
        duplicates, unexplained = split_rows(rows, col("is_duplicate") == 1)
        for row in duplicates.sort("partition", "offset").head(MAX_FINDINGS_PER_TYPE).iter_rows(named=True):
            origin = self._source.format_position(row["origin_partition"], row["origin_offset"])
            position = self._clean.format_position(row["partition"], row["offset"])
            self._report.add_findings("doubled", 1, [origin], f"it was already written, and {position} is a duplicate")
        self._report.add_findings("doubled", max(len(duplicates) - MAX_FINDINGS_PER_TYPE, 0), [], "")
        detail = "it is in the clean topic, but not from the source or a replay"
        report_rows(self._report, "unexplained", self._clean, unexplained, detail)

    def _find_routes(self, sources: Iterable[int], targets: Iterable[int]) -> list[tuple[int, int]]:
        """Return the (source partition, clean partition) pairs between which the gate can route a record."""
        repartitions = self._source.topic.partition_count != self._clean.topic.partition_count
        return [(source, target) for source, target in product(sources, targets) if source == target or repartitions]


def _build_expiry_condition(snapshot: AuditSnapshot) -> pl.Expr:
    """A record is quarantined after its timestamp, so `retention.ms` cannot yet have deleted a recent one."""
    config = snapshot.quarantine.config
    is_expired = pl.lit(config.retention_ms >= 0) & (col("timestamp") < snapshot.start_time_ms - config.retention_ms)
    return pl.lit(config.retention_bytes >= 0) | is_expired
