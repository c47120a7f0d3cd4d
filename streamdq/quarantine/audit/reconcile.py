"""Runs an audit: takes a snapshot, then reconciles the source topic with the gate's output topics."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from streamdq.config.topology import Topology
from streamdq.core.batch import format_position
from streamdq.core.errors import StreamdqError
from streamdq.core.units import format_iso_time, to_datetime, to_epoch_ms
from streamdq.infra.kafka.cluster import Cluster
from streamdq.infra.topics.gaps import Gap
from streamdq.quarantine.audit.reconcile_clean import CleanTopicReconciler
from streamdq.quarantine.audit.reconcile_deferred import reconcile_deferred
from streamdq.quarantine.audit.reconcile_quarantine import reconcile_quarantine
from streamdq.quarantine.audit.report import AuditReport
from streamdq.quarantine.audit.snapshot import AuditSnapshot


def audit_gate(
    cluster: Cluster,
    topology: Topology,
    since_ms: int | None = None,
    until_ms: int | None = None,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> AuditReport:
    """Audit the records whose source timestamp is in [`since_ms`, `until_ms`). Nothing is written to Kafka."""
    if since_ms is not None and until_ms is not None and since_ms >= until_ms:
        raise StreamdqError("`since` must be before `until`")
    start, end = (None if timestamp_ms is None else to_datetime(timestamp_ms) for timestamp_ms in (since_ms, until_ms))
    report = AuditReport(gate=topology.settings.gate, since=start, until=end)
    with tempfile.TemporaryDirectory(prefix="streamdq-audit-") as spill_directory:
        snapshot = AuditSnapshot(cluster, topology, since_ms, until_ms, Path(spill_directory))
        snapshot.read_topics(on_progress)
        reconcile_deferred(snapshot, report)
        CleanTopicReconciler(snapshot, report).reconcile_records()
        reconcile_quarantine(snapshot, report)
    for progress in filter(None, (snapshot.gate_progress, snapshot.resolver_progress)):
        for gap in progress.gaps:
            if start is None or gap.detected_at >= start:  # a deleted record's timestamp is known only to be earlier
                _report_gap(gap, report, is_source=progress is snapshot.gate_progress)
    for name, counts in (("quarantine", snapshot.skipped_counts), ("deferred", snapshot.deferred_skipped_counts)):
        detail = f"it is in the {name} topic, but no gate wrote it"
        report.add_findings("unexplained", counts.malformed_count, counts.malformed_positions, detail)
    report.record_unproven(snapshot.deferred_other_source_count, "deferred from a topic that is no longer the source")
    report.record_unproven(snapshot.other_source_count, "quarantined from a topic that is no longer the source")
    if report.expired:
        report.notes.append(f"Kafka deleted {report.expired:,} of the quarantined records while they were open.")
    if "doubled" in report.finding_counts and topology.settings.delivery == "at-least-once":
        report.notes.append("This gate is at-least-once, so a crash or a rebalance can repeat records.")
    return report


def _report_gap(gap: Gap, report: AuditReport, *, is_source: bool) -> None:
    detail = f"{gap.format_description()} (detected at {format_iso_time(to_epoch_ms(gap.detected_at))})"
    if gap.kind == "recreated":  # the number of unread records is unknown, and may be 0
        report.notes.append(f"{detail}.")
        return
    if gap.kind == "truncated":  # any record that this skipped or orphaned is a finding of its own
        report.notes.append(f"The {detail}.")
        return
    position = format_position(gap.topic, gap.partition, gap.start_offset)
    if not is_source:  # the deleted records are already counted if the source still has them
        report.add_findings("missing", 1, [position], detail)
        return
    report.source += gap.offset_count
    report.lost += gap.offset_count
    report.add_findings("missing", gap.offset_count, [position], detail)
