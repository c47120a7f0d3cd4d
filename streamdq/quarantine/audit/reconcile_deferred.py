"""Reconciles each deferred record with its source record, and gives it the role in which the outputs are checked."""

import polars as pl
from polars import col

from streamdq.quarantine.audit.expressions import ORIGIN_KEY, has_role, report_rows, split_rows
from streamdq.quarantine.audit.group_progress import GroupProgress
from streamdq.quarantine.audit.report import AuditReport, FindingType
from streamdq.quarantine.audit.snapshot import AuditSnapshot, RowRole
from streamdq.quarantine.audit.source_deletion import SourceDeletionCheck

_CONTENT_NAMES = ("content", "key", "is_tombstone", "in_range")


def reconcile_deferred(snapshot: AuditSnapshot, report: AuditReport) -> None:
    """Call this after the topics are read, and before the other reconciliations, to which it adds rows."""
    if not (snapshot.deferred and snapshot.resolver_progress):
        return
    resolving_offsets = _find_resolving_offsets(snapshot, snapshot.resolver_progress, snapshot.deferred.ranges[0].stop)
    deletion_check = SourceDeletionCheck(snapshot, snapshot.deferred, snapshot.deferred_rows, RowRole.DEFERRED)
    for spill_partition in snapshot.deferred_rows:
        records = _group_records(deletion_check.mark_deleted_rows(spill_partition), resolving_offsets)
        _report_records(records.filter(in_range=1), snapshot, report)
        # The deferred topic may outlast the source. Its copy then explains an output record that is out of order.
        records = records.filter(col("is_in_source") | col("may_be_deleted"))
        quarantined, records = split_rows(records, col("is_quarantined"))
        snapshot.rows_by_content.add_rows(records)
        snapshot.rows_by_content.add_rows(quarantined.filter("is_in_source"), role=RowRole.REJECTED.value)
        snapshot.rows_by_origin.add_rows(
            quarantined.filter(is_in_source=False, in_range=1), role=RowRole.DEFERRED.value
        )


def _find_resolving_offsets(snapshot: AuditSnapshot, progress: GroupProgress, end_offset: int) -> range:
    """Return the deferred offsets that the resolver may have committed while the outputs were read."""
    start_offset = progress.committed_offsets.get(0, 0)
    if start_offset < end_offset and snapshot.settings.delivery != "at-least-once":
        # A checkpoint is atomic with its output, and reading it waits for the transaction. The group's offset may lag.
        end_offset = progress.checkpoint_store.read_offsets().get(0, 0)
    return range(start_offset, max(start_offset, end_offset))


def _group_records(rows: pl.DataFrame, resolving_offsets: range) -> pl.DataFrame:
    """Return one row per source position. Its content is that of the source record, if there is one."""
    is_copy = has_role(RowRole.DEFERRED)
    role = (
        pl.when(col("deferred_offset") < resolving_offsets.start)
        .then(RowRole.RESOLVED.value)
        .when(col("deferred_offset") < resolving_offsets.stop)
        .then(RowRole.RESOLVING.value)
        .otherwise(RowRole.UNRESOLVED.value)
    )
    records = (
        rows.sort("role")
        .group_by(ORIGIN_KEY)
        .agg(
            col(_CONTENT_NAMES).first(),
            copy_count=(is_copy & (col("is_requeued") == 0)).sum(),
            deferred_offset=col("offset").filter(is_copy).max(),  # a requeued copy replaces the earlier ones
            is_in_source=(~is_copy).any(),
            is_altered=col("content").filter(col("is_stub") == 0).n_unique() > 1,
            is_quarantined=(col("is_quarantined") == 1).any(),
            may_be_deleted=col("may_be_deleted").any(),
        )
    )
    return records.with_columns(role=role, partition="origin_partition", offset="origin_offset")


def _report_records(records: pl.DataFrame, snapshot: AuditSnapshot, report: AuditReport) -> None:
    def report_matches(finding_type: FindingType, condition: pl.Expr, detail: str) -> None:
        report_rows(report, finding_type, snapshot.source, records.filter(condition), detail)

    is_in_source, may_be_deleted, is_quarantined = col("is_in_source"), col("may_be_deleted"), col("is_quarantined")
    report_matches("doubled", col("copy_count") > 1, "it is in the deferred topic more than once")
    is_routed_early = is_quarantined & has_role(RowRole.UNRESOLVED)
    report_matches("doubled", is_routed_early, "it is quarantined, but is also pending in the deferred topic")
    detail = "it is in the deferred topic with a different key, value or headers"
    report_matches("altered", is_in_source & col("is_altered"), detail)
    detail = "it is in the deferred topic, but the source has no such record"
    report_matches("unexplained", ~is_in_source & ~may_be_deleted, detail)
    reason = "deferred and counted, although the source no longer has them"
    report.record_unproven(len(records.filter(~is_in_source, may_be_deleted, ~is_quarantined)), reason)
    report.deferred_total += len(records.filter(is_in_source | may_be_deleted))
