"""The request, progress and result types of a replay."""

from enum import IntEnum
from typing import Literal

import msgspec

from streamdq.core.rule_counts import RuleCounts
from streamdq.quarantine import Selection

type Stage = Literal["judging", "checking", "releasing"]


class Request(msgspec.Struct, frozen=True, kw_only=True):
    by: str
    reason: str | None = None  # required with `waive` and `allow_different_rules`
    selection: Selection = Selection()
    fixes: tuple[str, ...] = ()  # in order; each is SQL assignments, or `file.py:function`, which runs that file
    sql_only: bool = False  # rejects function fixes, for a caller who may not run code
    waive: tuple[str, ...] = ()
    allow_duplicates: bool = False  # required to waive a uniqueness rule
    dry_run: bool = False
    rate: int | None = None  # records per second
    allow_different_rules: bool = False  # required if the gate runs other rules, except in a dry run


class Progress(msgspec.Struct, frozen=True):
    stage: Stage
    done: int
    total: int


class BlockReason(IntEnum):
    """Why a record that passes the rules stays open. In arrays, 0 means that it is not blocked."""

    duplicate = 1
    id_pending = 2
    id_history_gone = 3
    newer_value = 4
    key_history_gone = 5
    past_retention = 6
    over_max_count = 7


BLOCK_REASON_MESSAGES = {
    BlockReason.duplicate: "its id is in the clean topic, or is claimed by another record",
    BlockReason.id_pending: "an unprocessed source record has its id; replay again once the gate has processed it",
    BlockReason.id_history_gone: "retention has deleted clean records that are needed to prove that its id is unique",
    BlockReason.newer_value: "the clean topic is compacted, and its key has a newer value or was deleted",
    BlockReason.key_history_gone: "the clean topic is compacted, and a newer value or tombstone may have expired",
    BlockReason.past_retention: "the clean topic could delete a record this old unread; raise its retention.ms",
    BlockReason.over_max_count: "its window already has max_count clean records",
}


class Reason(msgspec.Struct):
    """Why some records stay open. A record that fails several rules counts under each."""

    kind: str  # "rule", "fix", "incomplete", or the name of a `BlockReason`
    detail: str  # the rule's name, or a sentence
    records: int
    example: str  # a position in the source


class Change(msgspec.Struct):
    field: str
    before: str  # as JSON, shortened, with sensitive values hidden
    after: str


class Example(msgspec.Struct):
    origin: str
    changes: list[Change]
    failing: list[str]  # the rules that the record fails after the fix, except uniqueness


class Result(msgspec.Struct, kw_only=True):
    selected: int = 0
    released: int = 0
    still_failing: int = 0  # records that stay open for one of the `reasons`
    reasons: list[Reason] = []
    fixed: int = 0  # records that a fix changed
    examples: list[Example] = []
    dry_run: bool = False
    cancelled: bool = False  # if True, some selected records are neither released nor failing
    run: str | None = None  # the run id in the ledger and in each released record's replay header
    notes: list[str] = []

    def to_rule_counts(self) -> RuleCounts:
        failed_counts = {reason.detail: reason.records for reason in self.reasons if reason.kind == "rule"}
        return RuleCounts(
            clean_count=self.released,
            quarantined_count=self.selected - self.released,
            failed_counts=failed_counts,
            checked_counts=dict.fromkeys(failed_counts, self.selected),
        )

    def record_open_reason(self, reason_type: str, detail: str, record_count: int, example_position: str) -> None:
        for reason in self.reasons:
            if (reason.kind, reason.detail) == (reason_type, detail):
                reason.records += record_count
                return
        self.reasons.append(Reason(reason_type, detail, record_count, example_position))
