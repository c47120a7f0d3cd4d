"""Writes open records as lines that `streamdq check` reads, so that a producer can reproduce the failure."""

from collections import Counter
from collections.abc import Callable

import msgspec

from streamdq.core.masking import BatchMasker
from streamdq.core.placeholders import mask_batch
from streamdq.quarantine.reader import QuarantineReader
from streamdq.sources.envelope import write_envelopes


class ExportResult(msgspec.Struct):
    records: int
    not_reproduced: int  # records whose exported form, evaluated alone, fails different rules than in the gate
    notes: list[str]


def export_records(reader: QuarantineReader, write: Callable[[bytes], object], *, unmask: bool = False) -> ExportResult:
    engine, masker = reader.engine, reader.create_masker(unmask=unmask)
    warning_rules = {rule.name for rule in engine.rules.rules if not rule.blocking}
    record_count, not_reproduced_count, mismatch_counts = 0, 0, Counter[str]()
    for quarantined in reader.iter_open_records():
        batch, failures = mask_batch(quarantined.batch, engine, masker.sensitive_paths)
        get_record_masker = BatchMasker(masker.sensitive_paths, engine.format, quarantined.batch).get_record_masker
        violations = {
            row: list(masker.mask_violations(quarantined, row, get_record_masker(row))) for row in range(len(batch))
        }
        for row, failed_rules in enumerate(failures):
            expected_rules = {violation["rule"] for violation in violations[row]} - warning_rules
            if mismatches := sorted(failed_rules ^ expected_rules):
                not_reproduced_count += 1
                mismatch_counts.update(mismatches)
                message = f"as exported, this record does not get the gate's verdict on {', '.join(mismatches)}"
                violations[row].append({"rule": "(export)", "message": message})
        write(b"".join(write_envelopes(batch, violations)))
        record_count += len(quarantined)
    notes = reader.get_notes()
    if not_reproduced_count:
        rules_text = ", ".join(f"{rule} ({count:,})" for rule, count in mismatch_counts.most_common(10))
        notes.append(
            f"{not_reproduced_count:,} will not get the gate's verdict on: {rules_text}. A value is masked, "
            "the rules have changed, or the verdict depended on another record or on the clean topic."
        )
    for rule, _ in engine.rules.unique_rules:
        if any(map(masker.sensitive_paths.is_overlapping, engine.rules.get_rule_fields(rule.name))):
            notes.append(f"Distinct ids can be equal once masked, so ignore the result of 'check' for {rule.name}.")
    return ExportResult(record_count, not_reproduced_count, notes)
