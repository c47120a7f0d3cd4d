"""Counts open records, in total and grouped by rule or by field value."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

import msgspec

from streamdq.core.engine import Engine
from streamdq.core.extract import Unreachable
from streamdq.core.fieldtypes import AnyType
from streamdq.core.masking import BatchMasker
from streamdq.core.paths import Path
from streamdq.core.quarantine import QuarantinedBatch
from streamdq.core.ruleset import RuleSet
from streamdq.core.table import REDACTED, Column
from streamdq.core.units import to_datetime
from streamdq.infra.topics.ledger import get_expiry_ms
from streamdq.quarantine.reader import QuarantineReader

MAX_GROUPS = 10_000
_MAX_GROUP_NAME_LENGTH = 100
OTHER_GROUP, MISSING_GROUP, UNDECODED_GROUP = "(other)", "(missing)", "(not decoded)"


class Group(msgspec.Struct):
    name: str
    open: int
    first: datetime  # when its oldest and newest records were quarantined
    last: datetime
    example: str | None = None  # for a rule, one of its violation messages


class Summary(msgspec.Struct, kw_only=True):
    gate: str
    open: int
    oldest: datetime | None
    newest: datetime | None
    expires_at: datetime | None  # the earliest time at which retention may delete the oldest record
    rules: list[Group]  # largest first; a record counts under every rule that it failed
    by: dict[str, list[Group]]
    notes: list[str]


def summarize_quarantine(
    reader: QuarantineReader, *, by: Sequence[str] = (), top: int = 10, unmask: bool = False
) -> Summary:
    """`by` takes fields, `$key` and `$headers.NAME`. Each keeps its `top` largest groups and merges the rest."""
    masker = reader.create_masker(unmask=unmask)
    groupers = [_Grouper(Path.from_text(text), reader.engine) for text in dict.fromkeys(by) if text != "rule"]
    total_counts, rule_counts, examples = _GroupCounts(), _GroupCounts(), dict[str, str]()
    for quarantined in reader.iter_open_records():
        timestamps_ms = quarantined.quarantine_timestamps.tolist()
        total_counts.add_rows({"": range(len(quarantined))}, timestamps_ms)
        batch_masker = BatchMasker(masker.sensitive_paths, reader.engine.format, quarantined.batch)
        rows_by_rule = defaultdict(list)
        for row, violations in enumerate(quarantined.violations):
            for violation in violations:
                rows_by_rule[violation["rule"]].append(row)
        rule_counts.add_rows(rows_by_rule, timestamps_ms)
        for rule in (rows_by_rule.keys() & rule_counts.groups.keys()) - examples.keys():
            row = rows_by_rule[rule][0]
            masked_violations = masker.mask_violations(quarantined, row, batch_masker.get_record_masker(row))
            examples[rule] = next(entry["message"] for entry in masked_violations if entry["rule"] == rule)
        for grouper in groupers:
            grouper.counts.add_rows(grouper.group_rows(quarantined, batch_masker), timestamps_ms)
    open_count, first_ms, last_ms = total_counts.groups.get("", (0, 0, 0))
    expiry_ms = get_expiry_ms(reader.cluster, reader.topic.name, first_ms) if open_count else None
    notes = reader.get_notes()
    for grouper in groupers:
        if grouper.counts.has_overflowed:
            notes.append(f"{grouper.path} has over {MAX_GROUPS:,} values; later ones count as {OTHER_GROUP}.")
    return Summary(
        gate=reader.topology.settings.gate,
        open=open_count,
        oldest=to_datetime(first_ms) if open_count else None,
        newest=to_datetime(last_ms) if open_count else None,
        expires_at=None if expiry_ms is None else to_datetime(expiry_ms),
        rules=rule_counts.get_top_groups(MAX_GROUPS, examples),
        by={grouper.path.text: grouper.counts.get_top_groups(top, {}) for grouper in groupers},
        notes=notes,
    )


class _GroupCounts:
    def __init__(self) -> None:
        self.groups: dict[str, tuple[int, int, int]] = {}  # (record count, first_ms, last_ms) by group name
        self.has_overflowed = False

    def add_rows(self, rows_by_name: Mapping[str, Iterable[int]], timestamps_ms: list[int]) -> None:
        for name, rows in rows_by_name.items():
            if name not in self.groups and len(self.groups) >= MAX_GROUPS:
                name, self.has_overflowed = OTHER_GROUP, True
            group_timestamps_ms = [timestamps_ms[row] for row in rows]
            self._merge_group(name, len(group_timestamps_ms), min(group_timestamps_ms), max(group_timestamps_ms))

    def get_top_groups(self, limit: int, examples: Mapping[str, str]) -> list[Group]:
        names = sorted(self.groups.keys() - {OTHER_GROUP}, key=lambda name: (-self.groups[name][0], name))
        for name in names[limit:]:
            self._merge_group(OTHER_GROUP, *self.groups.pop(name))
        top_groups = {name: self.groups[name] for name in names[:limit] + [OTHER_GROUP] * (OTHER_GROUP in self.groups)}
        return [
            Group(name, record_count, to_datetime(first_ms), to_datetime(last_ms), examples.get(name))
            for name, (record_count, first_ms, last_ms) in top_groups.items()
        ]

    def _merge_group(self, name: str, record_count: int, first_ms: int, last_ms: int) -> None:
        old_count, old_first_ms, old_last_ms = self.groups.get(name, (0, first_ms, last_ms))
        self.groups[name] = old_count + record_count, min(first_ms, old_first_ms), max(last_ms, old_last_ms)


class _Grouper:
    def __init__(self, path: Path, engine: Engine) -> None:
        self.path, self.counts = path, _GroupCounts()
        self._column = Column(path, AnyType())
        # An engine without rules, which decodes only this field, whether or not it is declared.
        self._engine = Engine(RuleSet((), {path: self._column}, None, ""), engine.format)

    def group_rows(self, quarantined: QuarantinedBatch, batch_masker: BatchMasker) -> Mapping[str, Iterable[int]]:
        decoded = self._engine.decode_batch(quarantined.batch)
        extracted = decoded.table.extract_column(self._column)
        is_readable = (decoded.readable | self.path.is_envelope).tolist()
        rows = range(len(quarantined)) if extracted.rows is None else extracted.rows.tolist()
        groups: dict[str, set[int]] = defaultdict(set)
        for row, value in zip(rows, extracted.values, strict=True):
            groups[self._get_group_name(value, row, batch_masker) if is_readable[row] else UNDECODED_GROUP].add(row)
        if extracted.rows is not None:
            for row in set(range(len(quarantined))).difference(rows):
                groups[MISSING_GROUP if is_readable[row] else UNDECODED_GROUP].add(row)
        return groups

    def _get_group_name(self, value: Any, row: int, batch_masker: BatchMasker) -> str:
        if value is None or type(value) is Unreachable:
            return MISSING_GROUP
        if batch_masker.is_hidden(row, self.path, value):
            return REDACTED
        return value[:_MAX_GROUP_NAME_LENGTH] if type(value) is str else self._column.show(value)
