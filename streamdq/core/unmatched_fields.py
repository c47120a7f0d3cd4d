"""Fields for which no record has a value. Such a field passes every rule but `required`, and is often misspelled."""

from collections.abc import Iterable

from msgspec import Struct, field

from streamdq.core.engine import Engine
from streamdq.core.path_suggestions import PathSample
from streamdq.core.paths import Path
from streamdq.core.ruleset import RuleSet
from streamdq.core.text import format_count
from streamdq.core.verdicts import Verdicts

_MAX_SAMPLED_VALUES = 100_000


class UnmatchedField(Struct):
    """Stored in the status and runs topics."""

    path: str = field(name="field")
    record_count: int = field(name="records")  # consecutive decoded records without a value
    rule_names: list[str] = field(name="rules")  # the rules that read it, also in `when`
    suggestion: str | None  # a similar path that records have

    @classmethod
    def from_path(cls, path: Path, rules: RuleSet, record_count: int, suggestion: str | None) -> UnmatchedField:
        return cls(path.text, record_count, rules.rule_names_by_path.get(path, []), suggestion)

    def format_message(self) -> str:
        hint = f"; did you mean '{self.suggestion}'?" if self.suggestion else ""
        return f"the field '{self.path}' has no value in {format_count(self.record_count, 'record')}{hint}"


class UnmatchedFieldFinder:
    """Finds the fields for which a finite source has no value."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._record_counts = dict.fromkeys(engine.rules.columns_by_path, 0)
        self._sample = PathSample(engine.rules, engine.format, _MAX_SAMPLED_VALUES)

    def add_verdicts(self, verdicts: Verdicts) -> None:
        if self._record_counts and verdicts.readable_count:
            new_counts = self._engine.find_unmatched_paths(verdicts)
            self._record_counts = {
                path: count + new_counts[path] for path, count in self._record_counts.items() if path in new_counts
            }
            if any(new_counts[path] for path in self._record_counts):
                self._sample.add_records(verdicts.batch, verdicts.readable)

    def list_fields(self) -> list[UnmatchedField]:
        paths = [path for path, count in self._record_counts.items() if count]
        suggestions = self._sample.suggest_paths(paths)
        return sort_fields(
            UnmatchedField.from_path(path, self._engine.rules, self._record_counts[path], suggestions.get(path))
            for path in paths
        )


def sort_fields(unmatched_fields: Iterable[UnmatchedField]) -> list[UnmatchedField]:
    """Put the fields with a suggestion first, because the others may only be optional."""
    return sorted(unmatched_fields, key=lambda unmatched_field: unmatched_field.suggestion is None)
