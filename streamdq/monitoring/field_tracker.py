"""Tracks the fields for which a gate's records have no value, over all its workers."""

import logging

import msgspec

from streamdq.core.ruleset import RuleSet
from streamdq.core.text import escape_unprintable
from streamdq.core.units import HOUR_MS, MINUTE_MS
from streamdq.core.unmatched_fields import UnmatchedField, sort_fields
from streamdq.infra.topics.summaries import FieldReport

log = logging.getLogger(__name__)
# A field that has had a value is unmatched after both of these, so that a rare field does not flap.
_MIN_ABSENCE_MS, _MIN_RECORD_COUNT = 10 * MINUTE_MS, 100
_LOG_INTERVAL_MS = HOUR_MS  # for each field
_MAX_LOGGED_FIELDS = 10  # in one line


class _Absence(msgspec.Struct):
    start_ms: int
    is_unmatched: bool
    record_count: int = 0
    suggestion: str | None = None


class FieldState(msgspec.Struct):
    """Part of the monitors' checkpoint."""

    fingerprint: str | None = None
    absences: dict[int, _Absence] = {}  # by index into `RuleSet.columns_by_path`


class FieldTracker:
    def __init__(self, gate: str, rules: RuleSet, state: FieldState) -> None:
        self._gate, self._rules, self._state = gate, rules, state
        self._paths = list(rules.columns_by_path)
        self._next_log_times_ms: dict[str, int] = {}
        if state.fingerprint != rules.fingerprint:
            state.fingerprint, state.absences = None, {}

    def add_report(self, report: FieldReport, timestamp_ms: int) -> None:
        state = self._state
        if report.fingerprint != self._rules.fingerprint:  # as during a rollout of new rules
            return
        is_first_report, state.fingerprint = state.fingerprint is None, report.fingerprint
        state.absences = {
            index: state.absences.get(index) or _Absence(timestamp_ms, is_unmatched=is_first_report)
            for index in report.unmatched_indices
        }
        record_counts = report.record_counts or [report.record_count] * len(state.absences)
        for (index, absence), record_count in zip(state.absences.items(), record_counts, strict=True):
            absence.record_count += record_count
            absence.suggestion = report.suggestions.get(index, absence.suggestion)
            is_prolonged = timestamp_ms - absence.start_ms >= _MIN_ABSENCE_MS
            absence.is_unmatched |= is_prolonged and absence.record_count >= _MIN_RECORD_COUNT

    def list_fields(self) -> list[UnmatchedField]:
        return sort_fields(
            UnmatchedField.from_path(self._paths[index], self._rules, absence.record_count, absence.suggestion)
            for index, absence in self._state.absences.items()
            if absence.is_unmatched and absence.record_count
        )

    def log_fields(self, now_ms: int) -> None:
        """Without a suggestion, a few records are no evidence that a field is misspelled."""
        due_fields = [
            unmatched_field
            for unmatched_field in self.list_fields()
            if (unmatched_field.suggestion or unmatched_field.record_count >= _MIN_RECORD_COUNT)
            and now_ms >= self._next_log_times_ms.get(unmatched_field.path, 0)
        ]
        if due_fields:
            self._next_log_times_ms |= {entry.path: now_ms + _LOG_INTERVAL_MS for entry in due_fields}
            messages = [entry.format_message() for entry in due_fields[:_MAX_LOGGED_FIELDS]]
            if omitted_count := len(due_fields) - len(messages):
                messages.append(f"{omitted_count:,} more are in the status")
            log.warning("%s has unmatched fields: %s", self._gate, escape_unprintable(" | ".join(messages)))
