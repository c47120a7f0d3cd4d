"""The result of an audit."""

from collections.abc import Iterable
from datetime import datetime
from itertools import islice
from typing import Literal

import msgspec

MAX_FINDINGS_PER_TYPE = 100
type FindingType = Literal["missing", "doubled", "unexplained", "altered"]


class Finding(msgspec.Struct):
    type: FindingType = msgspec.field(name="kind")
    position: str
    detail: str


class AuditReport(msgspec.Struct, kw_only=True):
    """source = clean + quarantined + deferred + unprocessed + lost + unproven.

    quarantined = released + discarded + open + expired.
    """

    gate: str
    since: datetime | None
    until: datetime | None
    ok: bool = True  # False if there is any finding
    source: int = 0
    clean: int = 0
    quarantined: int = 0
    deferred: int = 0  # pending in the deferred topic
    unprocessed: int = 0
    lost: int = 0
    unproven: int = 0
    released: int = 0
    discarded: int = 0
    open: int = 0
    expired: int = 0  # deleted from the quarantine topic while open
    deferred_total: int = 0  # in the deferred topic, whether pending or resolved
    finding_counts: dict[FindingType, int] = msgspec.field(name="found", default_factory=dict)
    findings: list[Finding] = []  # the first MAX_FINDINGS_PER_TYPE of each type
    not_proven: dict[str, int] = {}  # record counts by reason
    notes: list[str] = []

    def add_findings(self, finding_type: FindingType, count: int, positions: Iterable[str], detail: str) -> None:
        if count:
            self.ok = False
            previous_count = self.finding_counts.get(finding_type, 0)
            self.finding_counts[finding_type] = previous_count + count
            capacity = max(MAX_FINDINGS_PER_TYPE - previous_count, 0)
            self.findings += [Finding(finding_type, position, detail) for position in islice(positions, capacity)]

    def record_unproven(self, record_count: int, reason: str) -> None:
        if record_count:
            self.not_proven[reason] = self.not_proven.get(reason, 0) + record_count
