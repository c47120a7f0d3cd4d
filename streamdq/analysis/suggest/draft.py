"""A draft rule file. It keeps only entries that the rule compiler accepts, and records the others as omissions."""

import pathlib
import re
from collections import ChainMap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import chain, count
from typing import Any

from streamdq.config.rule_file import MAX_ENTRIES, MAX_MONITORS
from streamdq.config.rules import compile_rules
from streamdq.core.errors import ConfigError, StreamdqError, format_suggestion
from streamdq.core.paths import LIST_WILDCARD, MAX_STEPS, Path
from streamdq.core.settings import prefix_config_errors

MAX_FIELDS = 1000
MAX_PATH_CHARACTERS = 200
ROOT_PATH = Path(())


@dataclass
class Entry:
    settings: dict[str, Any]
    comment: str = ""


@dataclass
class Draft:
    header_lines: list[str]
    event_time: tuple[Path, str] | None = None  # with its comment
    fields: dict[Path, Entry] = field(default_factory=dict)
    checks: dict[str, Entry] = field(default_factory=dict)
    monitors: dict[str, Entry] = field(default_factory=dict)
    omissions: dict[str, list[str]] = field(default_factory=dict)  # paths or names, by reason
    omissions_title: str = "Not converted"
    max_listed_subjects: int = 30  # for each reason
    source_paths: list[Path] = field(default_factory=list)  # every field of the data, also those without an entry
    discriminator: Path | None = None
    cases: dict[str | int, Draft] = field(default_factory=dict)  # each with its comment in `header_lines`
    common_fields: dict[Path, Entry] = field(default_factory=dict)  # of a case: the fields of its rule file

    @property
    def sections(self) -> list[Draft]:
        return [self, *self.cases.values()]

    @property
    def visible_fields(self) -> Mapping[Path, Entry]:
        return ChainMap(self.fields, self.common_fields)

    def add_case(self, discriminator: Path, name: str | int, comment: str) -> Draft:
        self.discriminator = discriminator
        self.cases[name] = Draft([comment], omissions=self.omissions, common_fields=self.fields)
        return self.cases[name]

    def find_field_entries(self, path: Path) -> list[Entry]:
        """The entries for `path`, including those in cases."""
        return [section.fields[path] for section in self.sections if path in section.fields]

    def is_omitted(self, subject: object) -> bool:
        return any(str(subject) in subjects for subjects in self.omissions.values())

    def record_omission(self, subject: object, reason: str) -> None:
        self.omissions.setdefault(reason, []).append(str(subject) or "the record")

    def add_field(self, path: Path, settings: dict[str, Any], comment: str = "") -> bool:
        """Add a parent before its members. Returns False if the field, and thus its members, cannot be declared."""
        if rejection_reason := self._get_rejection_reason(path):
            self.record_omission(path, rejection_reason)
            return False
        settings = {key: value for key, value in settings.items() if value is not None and value is not False}
        if settings.get("required") and (condition := self.get_required_condition(path)):
            settings["when"] = condition
        while error := _find_config_error({"fields": self._get_referenced_fields(settings) | {path.text: settings}}):
            key = next((key for key in error.key_path[2:3] if key in settings), None)
            self.record_omission(path, f"{key}: {error}" if key else str(error))
            if key is None:
                return False
            del settings[str(key)]
            if key in ("required", "when"):  # either one alone would change the meaning
                settings = {key: value for key, value in settings.items() if key not in ("required", "when")}
        self.fields[path] = Entry(settings, comment)
        return True

    def add_check(self, name: str, settings: dict[str, Any], comment: str = "") -> str | None:
        """Returns the check's unique name, or None if it is omitted."""
        field_name, _, keyword = name.rpartition(".")
        fields = self._get_referenced_fields(settings)
        has_name_conflict = keyword in fields.get(field_name, ())
        name = _make_unique_name(f"{name}_too" if has_name_conflict else name, self.checks)
        error = _find_config_error({"fields": fields, "checks": {name: settings}})
        if error or len(self.checks) == MAX_ENTRIES:
            self.record_omission(name, str(error or f"a rule file is limited to {MAX_ENTRIES:,} checks"))
            return None
        self.checks[name] = Entry(settings, comment)
        return name

    def add_warning_check(self, path: Path, name_suffix: str, keywords: dict[str, Any], comment: str) -> None:
        """Adds a separate check, because `on_fail: warn` on the field would apply to all of its rules."""
        self.add_check(f"{path}.{name_suffix}", {"field": path.text, **keywords, "on_fail": "warn"}, comment)

    def add_monitor(self, name: str, settings: dict[str, Any], comment: str = "") -> None:
        name = _make_unique_name(re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_")[-60:] or "monitor", self.monitors)
        checks = {rule: self.checks[rule].settings for rule in [settings.get("rule")] if rule}
        event_time = {"event_time": self.event_time[0].text} if self.event_time else {}
        fields = self._get_referenced_fields(settings, *checks.values(), event_time)
        error = _find_config_error({"fields": fields, "checks": checks, "monitors": {name: settings}} | event_time)
        if error or len(self.monitors) == MAX_MONITORS:
            self.record_omission(name, str(error or f"a rule file is limited to {MAX_MONITORS} monitors"))
        else:
            self.monitors[name] = Entry(settings, comment)

    def mark_sensitive(self, path_text: str) -> None:
        """Raises for an unknown `path_text`, since after a typo the draft could quote the intended field's values."""
        path = Path.from_text(path_text)
        candidates = [path, Path((path_text,))]  # a column name may contain a dot
        if path.steps[-1] is LIST_WILDCARD:  # a profile omits the elements of a sensitive list
            candidates.append(Path(path.steps[:-1]))
        known_paths = [*self.source_paths, *self.fields]
        known_path = next((candidate for candidate in candidates if candidate in known_paths), None)
        if not (known_path or path.is_envelope or self.is_omitted(path_text)):
            suggestion = format_suggestion(path_text, map(str, known_paths))
            raise StreamdqError(f"there is no field '{path_text}' to mark as sensitive{suggestion}")
        self.declare_sensitive(known_path or path)

    def declare_sensitive(self, path: Path, comment: str = "") -> None:
        entries = self.find_field_entries(path)
        for entry in entries:
            entry.settings["sensitive"] = True
        if not entries:
            self.add_field(path, {"sensitive": True}, comment)

    def get_field_type(self, path: Path) -> str | None:
        return entry.settings.get("type") if (entry := self.visible_fields.get(path)) else None

    def get_required_condition(self, path: Path) -> str | None:
        """The `when` that keeps `required` from failing wherever an optional parent is absent."""
        parent = Path(path.steps[:-1])
        if parent == ROOT_PATH or path.steps[-1] is LIST_WILDCARD or parent not in self.visible_fields:
            return None
        settings = self.visible_fields[parent].settings
        is_always_present = settings.get("required") and "when" not in settings
        return None if is_always_present else f"{to_sql_identifier(parent)} is not null"

    def _get_rejection_reason(self, path: Path) -> str | None:
        if len(self.fields) == MAX_FIELDS:
            return f"a draft is limited to {MAX_FIELDS:,} fields"
        if len(path.steps) > MAX_STEPS or len(path.text) > MAX_PATH_CHARACTERS:
            return f"a path in a draft has at most {MAX_STEPS} steps and {MAX_PATH_CHARACTERS} characters"
        return "it is declared twice" if path in self.fields else None

    def _get_referenced_fields(self, *entries: dict[str, Any]) -> dict[str, Any]:
        """The fields that `entries` may reference. Compiling each entry with all fields would take quadratic time."""
        keys = ("field", "event_time", "sql", "when")
        texts = [str(text) for entry in entries for text in (*map(entry.get, keys), *entry.get("fields", ())) if text]
        if not (reference_text := " ".join(texts).replace('"', "")):
            return {}
        return {
            path.text: {key: value for key, value in entry.settings.items() if key != "when"}
            for path, entry in self.visible_fields.items()
            if path.text.replace('"', "") in reference_text
        }


def get_child_path(parent: Path, name: str | None) -> Path:
    return Path((*parent.steps, name))


def to_sql_identifier(path: Path) -> str:
    """Quotes every step, since any name may be a SQL keyword."""
    return "".join("[]" if step is LIST_WILDCARD else '."' + step.replace('"', '""') + '"' for step in path.steps)[1:]


def to_sql_literal(value: Any) -> str:
    return "'" + value.replace("'", "''") + "'" if isinstance(value, str) else str(value)


def are_valid_cases(discriminator: Path, type_name: str | None, names: Iterable[str | int]) -> bool:
    variants = {"by": discriminator.text, "cases": {str(name): {} for name in names}}
    return not _find_config_error({"fields": {discriminator.text: {"type": type_name}}, "variants": variants})


def _make_unique_name(name: str, existing_entries: dict[str, Entry]) -> str:
    candidates = chain([name], (f"{name}_{suffix}" for suffix in count(2)))
    return next(candidate for candidate in candidates if candidate not in existing_entries)


def _find_config_error(rule_file: dict[str, Any]) -> ConfigError | None:
    try:
        with prefix_config_errors():
            compile_rules(rule_file, pathlib.Path())
    except ConfigError as error:
        return error
    return None
