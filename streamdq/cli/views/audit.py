"""An audit report in the terminal."""

from streamdq.cli import output
from streamdq.quarantine.audit.report import AuditReport


def print_audit_report(report: AuditReport) -> None:
    outcomes = f"{report.clean:,} clean + {report.quarantined:,} quarantined + {report.unprocessed:,} not yet processed"
    for label, count in (("deferred", report.deferred), ("missing", report.lost), ("unproven", report.unproven)):
        if count:
            outcomes += f" + {count:,} {label}"
    states = f"{report.released:,} released + {report.discarded:,} discarded + {report.open:,} open"
    if report.expired:
        states += f" + {report.expired:,} expired"
    lines = [f"{report.source:,} source = {outcomes}", f"{report.quarantined:,} quarantined = {states}"]
    if report.deferred_total:
        resolved_count = report.deferred_total - report.deferred
        deferred_states = f"{resolved_count:,} resolved + {report.deferred:,} pending"
        lines.append(f"{report.deferred_total:,} ever deferred = {deferred_states}")
    lines.append("")
    lines += [f"{finding.type}: {finding.position}: {finding.detail}" for finding in report.findings]
    lines += [f"Not proven for {count:,}: {reason}." for reason, count in report.not_proven.items()]
    summary = ", ".join(f"{count:,} {finding_type}" for finding_type, count in report.finding_counts.items())
    if not summary:
        summary = "nothing is missing or doubled" + (", as far as the topics can show" if report.not_proven else "")
    output.print_lines(*lines, *report.notes, f"{report.gate}: {summary}.")
