"""Reconciles each quarantined record with its source record, its ledger entries and its replayed copy."""

import polars as pl
from polars import col

from streamdq.quarantine.audit.expressions import ORIGIN_KEY, has_role, report_rows
from streamdq.quarantine.audit.report import AuditReport, FindingType
from streamdq.quarantine.audit.snapshot import AuditSnapshot, RowRole
from streamdq.quarantine.audit.source_deletion import SourceDeletionCheck


def reconcile_quarantine(snapshot: AuditSnapshot, report: AuditReport) -> None:
    deletion_check = SourceDeletionCheck(snapshot, snapshot.quarantine, snapshot.rows_by_origin, RowRole.QUARANTINED)
    for spill_partition in snapshot.rows_by_origin:
        _reconcile_spill_partition(deletion_check.mark_deleted_rows(spill_partition), snapshot, report)


def _reconcile_spill_partition(spill_partition: pl.DataFrame, snapshot: AuditSnapshot, report: AuditReport) -> None:
    source, clean = snapshot.source, snapshot.clean
    is_released, is_replayed = has_role(RowRole.RELEASED), has_role(RowRole.REPLAYED)
    records = spill_partition.group_by(ORIGIN_KEY).agg(
        may_be_deleted=(col("may_be_deleted") | has_role(RowRole.DEFERRED)).any(),
        source_count=has_role(RowRole.REJECTED).sum(),
        quarantined_count=has_role(RowRole.QUARANTINED).sum(),
        released_count=is_released.sum(),
        discarded_count=has_role(RowRole.DISCARDED).sum(),
        replayed_count=is_replayed.sum(),
        is_deleted=has_role(RowRole.DELETED).any(),
        is_released_before_snapshot=(is_released & (col("is_before_snapshot") == 1)).any(),
        is_released_unmodified=(is_released & (col("is_unmodified") == 1)).any(),
        ledger_run=col("run").filter(is_released).min(),
        header_run=col("run").filter(is_replayed).min(),
        quarantined_body=col("body").filter(has_role(RowRole.QUARANTINED)).first(),  # 0 for a stub
        replayed_body=col("body").filter(is_replayed).first(),  # 0 if a transform or a mask changed it
    )
    records = records.with_columns(partition="origin_partition", offset="origin_offset")
    resolution_count, replayed_count = col("released_count") + col("discarded_count"), col("replayed_count")

    def report_matches(finding_type: FindingType, condition: pl.Expr, detail: str) -> None:
        report_rows(report, finding_type, source, records.filter(condition), detail)

    report_matches("doubled", col("quarantined_count") > 1, "it is in the quarantine topic more than once")
    report_matches("doubled", resolution_count > 1, "the ledger releases or discards it more than once")
    report_matches("doubled", replayed_count > 1, "it was replayed to the clean topic more than once")
    is_unrecorded = (replayed_count == 1) & (resolution_count <= 1) & col("header_run").ne_missing(col("ledger_run"))
    report_matches("unexplained", is_unrecorded, "the clean topic has a replay of it that the ledger does not record")
    body, replayed_body = col("quarantined_body"), col("replayed_body")
    is_altered = col("is_released_unmodified") & (body != 0) & (replayed_body != 0) & (body != replayed_body)
    report_matches("altered", is_altered, "it was released without a fix, but with a different key or value")
    is_undelivered = col("is_released_before_snapshot") & (replayed_count == 0)
    if clean.config.is_compacted or clean.truncated_partitions:
        reason = "released, and perhaps since removed from the clean topic"
        report.record_unproven(len(records.filter(is_undelivered)), reason)
    else:
        report_matches("missing", is_undelivered, "the ledger records its release, but it is not in the clean topic")

    may_be_deleted = col("may_be_deleted")
    is_in_source, is_quarantined = col("source_count") > 0, col("quarantined_count") > 0
    detail = "it is in the quarantine topic, but the source has no such record"
    report_matches("unexplained", is_quarantined & ~is_in_source & ~may_be_deleted, detail)
    is_expired = col("is_deleted") & ~is_quarantined & (resolution_count == 0)
    records = records.filter(is_in_source | is_expired | (is_quarantined & may_be_deleted))
    reason = "quarantined and counted, although the source no longer has them"
    report.record_unproven(len(records.filter(~is_in_source)), reason)
    report.source += len(records)
    report.quarantined += len(records)
    report.released += len(records.filter(col("released_count") > 0))
    report.discarded += len(records.filter(col("discarded_count") > 0, released_count=0))
    report.expired += len(records.filter(is_expired))
    report.open += len(records.filter(resolution_count == 0, ~is_expired))
