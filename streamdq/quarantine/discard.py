"""Resolves records without releasing them. They stay in the quarantine topic until its retention deletes them."""

import msgspec

from streamdq.infra.topics.ledger import LedgerEntry, lock_ledger
from streamdq.infra.topics.operations import validate_audit_fields
from streamdq.quarantine.reader import QuarantineReader


class Discarded(msgspec.Struct):
    discarded: int
    dry_run: bool
    run: str | None  # the run id in the ledger entries
    notes: list[str]


def discard_records(reader: QuarantineReader, *, by: str, reason: str, dry_run: bool = False) -> Discarded:
    """Discard the selected records. An empty selection matches every open record."""
    validate_audit_fields(by, reason)
    if dry_run:
        return Discarded(sum(map(len, reader.iter_open_records())), True, None, reader.get_notes())
    discarded_count, fingerprint = 0, reader.engine.rules.fingerprint
    with lock_ledger(reader.cluster, reader.topology.settings) as ledger:
        for quarantined in reader.iter_open_records(ledger.resolved_records):
            records = ledger.build_resolved_offsets(quarantined)
            entry = LedgerEntry(
                action="discarded", by=by, reason=reason, run=ledger.run_id, rules=fingerprint, records=records
            )
            ledger.commit_entry(entry)
            discarded_count += len(quarantined)
    return Discarded(discarded_count, False, ledger.run_id, reader.get_notes() + ledger.get_warnings())
