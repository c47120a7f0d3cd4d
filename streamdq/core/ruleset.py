"""A compiled rule file."""

import pathlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from streamdq.core.monitors.monitor import Monitor
from streamdq.core.paths import TIMESTAMP_PATH, Path
from streamdq.core.rules.base import Condition, Dimension, Keyword
from streamdq.core.rules.reference import Reference
from streamdq.core.rules.unique import Unique
from streamdq.core.sensitive import SensitivePaths
from streamdq.core.sql import SqlPredicate
from streamdq.core.table import Column
from streamdq.core.transform.assignments import Assignments
from streamdq.core.transform.masks import FieldMask, KeyedHasher
from streamdq.core.variants import Case, VariantPaths

DECODE_RULE = "decode"  # the rule that a record fails when it cannot be decoded
DELIVER_RULE = "deliver"  # the rule that a record fails when the clean topic would reject it
TRANSFORM_RULE = "transform"  # the rule that a record fails when a transform cannot be applied to it
MASK_RULE = "mask"  # the rule that a record fails when it cannot be masked; it cannot be waived
VARIANTS_RULE = "variants"  # the rule that a record fails when it belongs to no case


@dataclass(frozen=True, eq=False)
class Rule:
    """A keyword of a field, or a named check, which fails if any of its keywords fails. Reports count by rule."""

    name: str
    keywords: tuple[Keyword, ...]
    blocking: bool = True  # False for `on_fail: warn`
    sample_rate: float = 1.0
    when: SqlPredicate | None = None
    raw_keywords: dict[str, Any] = field(default_factory=dict)  # the keywords as written in the rule file
    case: Case | None = None  # None if the rule applies to the records of every case

    @property
    def dimension(self) -> Dimension:
        return self.keywords[-1].dimension

    @cached_property
    def conditions(self) -> tuple[Condition, ...]:
        return tuple(keyword for keyword in self.keywords if isinstance(keyword, Condition))

    @cached_property
    def unique(self) -> Unique | None:
        return next((keyword for keyword in self.keywords if isinstance(keyword, Unique)), None)

    @cached_property
    def reference(self) -> Reference | None:
        return next((keyword for keyword in self.keywords if isinstance(keyword, Reference)), None)

    @cached_property
    def columns(self) -> tuple[Column, ...]:
        keyword_columns = [column for keyword in self.keywords for column in keyword.columns]
        when_columns = self.when.columns if self.when else ()
        case_columns = self.case.discriminator.columns if self.case else ()
        return tuple(dict.fromkeys([*keyword_columns, *when_columns, *case_columns]))

    @cached_property
    def envelope_columns(self) -> tuple[Column, ...]:
        return tuple(column for column in self.columns if column.path.is_envelope)


def count_rules_per_record(rules: Iterable[Rule]) -> int:
    """Return the most of `rules` that can apply to one record: the common ones and those of the largest case."""
    counts = Counter(rule.case for rule in rules)
    return counts.pop(None, 0) + max(counts.values(), default=0)


@dataclass(frozen=True, eq=False)
class RuleSet:
    rules: tuple[Rule, ...]
    fields: dict[Path, Column]  # including those of every case
    event_time: Column | None
    fingerprint: str  # identifies the rules and their referenced files in records and reports
    files: tuple[pathlib.Path, ...] = ()  # the rule file and the files that it references
    monitors: tuple[Monitor, ...] = ()
    sensitive_paths: SensitivePaths = field(default_factory=SensitivePaths)  # the fields with `sensitive: true`
    cases: tuple[Case, ...] = ()
    transforms: tuple[Assignments, ...] = ()
    masks: tuple[FieldMask, ...] = ()
    hasher: KeyedHasher = field(default_factory=KeyedHasher)
    input_digest: bytes = b""  # changes with everything that can affect a verdict; never stored

    @property
    def names(self) -> list[str]:
        transform_names, mask_names = [TRANSFORM_RULE] * bool(self.transforms), [MASK_RULE] * bool(self.masks)
        return [DECODE_RULE, *transform_names, *(rule.name for rule in self.rules), *mask_names]

    @cached_property
    def mask_key_id(self) -> str | None:
        """Identifies the key of `mask: hash`, if there is such a mask. Store it only in Kafka or Redis."""
        return self.hasher.compute_key_id() if any(mask.method == "hash" for mask in self.masks) else None

    def require_mask_key(self) -> None:
        """Raise `StreamdqError` if a mask needs a key, and there is no strong one. Call it before writing records."""
        if self.mask_key_id:
            self.hasher.require_key()

    def get_id_masks(self, rule: Rule) -> list[FieldMask]:
        """Return the masks that hash a column of the ids of `rule`."""
        paths = [column.path for column in rule.unique.columns] if rule.unique else []
        masks = [mask for mask in self.masks if mask.method == "hash" and mask.column.path in paths]
        return [mask for mask in masks if rule.case not in mask.exempt_cases]

    @property
    def sensitive_fields(self) -> list[Path]:
        return [path for path, column in self.fields.items() if column.sensitive]

    @cached_property
    def redacted_paths(self) -> SensitivePaths:
        """The paths to hide in messages: also a key or header that a check compares with a sensitive field."""
        paths = list(self.sensitive_paths.paths)
        for condition in (condition for rule in self.rules for condition in rule.conditions) if paths else ():
            read_paths = [column.path for column in condition.columns]
            if any(map(self.sensitive_paths.is_overlapping, read_paths)):
                paths += [path for path in read_paths if path.is_envelope and path != TIMESTAMP_PATH]
        return SensitivePaths(paths, self.fields)

    @cached_property
    def masked_paths(self) -> SensitivePaths:
        """The paths to mask in whole records: also a sensitive field's declared ancestor, if it has no other field."""
        visible_paths = [path for path, column in self.fields.items() if not column.sensitive]
        paths = [path for path in self.sensitive_fields if not any(map(path.is_prefix_of, visible_paths))]
        return SensitivePaths([*self.redacted_paths.paths, *paths], self.fields)

    @cached_property
    def _fields_by_rule(self) -> dict[str, list[Path]]:
        return {
            rule.name: list(dict.fromkeys(column.path for keyword in rule.keywords for column in keyword.columns))
            for rule in self.rules
        }

    def get_rule_fields(self, rule_name: str) -> list[Path]:
        """Return the fields that a rule checks: none for a whole-record rule or an unknown `rule_name`."""
        return self._fields_by_rule.get(rule_name, [])

    @cached_property
    def unique_rules(self) -> list[tuple[Rule, Unique]]:
        """The rules that claim ids: `unique_within` and `max_count`."""
        return [(rule, rule.unique) for rule in self.rules if rule.unique]

    @cached_property
    def reference_rules(self) -> list[tuple[Rule, Reference]]:
        """The rules that look a value up in another topic: `exists_in`."""
        return [(rule, rule.reference) for rule in self.rules if rule.reference]

    @property
    def has_count_rules(self) -> bool:
        return any(unique.max_count for _, unique in self.unique_rules)

    @property
    def max_window_ms(self) -> int:
        """The longest window of a uniqueness rule, or 0."""
        return max((unique.window_ms for _, unique in self.unique_rules), default=0)

    @property
    def max_blocking_window_ms(self) -> int:
        return max((unique.window_ms for rule, unique in self.unique_rules if rule.blocking), default=0)

    def select_unique_rules(self) -> RuleSet:
        """Return a rule set that decodes only what ids need."""
        return replace(self, rules=tuple(rule for rule, _ in self.unique_rules), fields={}, monitors=())

    @cached_property
    def paths(self) -> set[Path] | None:
        """The paths that must be decoded, or None if a keyword reads whole records."""
        if any(keyword.reads_whole_record for rule in self.rules for keyword in rule.keywords):
            return None
        paths = self.columns_by_path
        if not self.cases:
            return set(paths)
        # These are read in all records, outside the tables of the cases.
        columns = [self.event_time, *(monitor.group_column for monitor in self.monitors)]
        columns += [monitor.column for monitor in self.monitors]
        columns += [column for transform in self.transforms for column in transform.columns]
        columns += [mask.column for mask in self.masks]
        columns += [column for rule, _ in self.unique_rules for column in rule.columns]
        shared_paths = {*self.redacted_paths.paths, *(column.path for column in columns if column)}
        cases_by_path = {path: cases for path, cases in self.cases_by_path.items() if path not in shared_paths}
        case_paths = [[path for path in paths if case in cases_by_path.get(path, [case])] for case in self.cases]
        return VariantPaths(paths, self.cases[0].discriminator, case_paths)

    @cached_property
    def columns_by_path(self) -> dict[Path, Column]:
        """One column for each path that is declared or read, sorted by path. Batch reports store indexes into it."""
        columns = [column for monitor in self.monitors for column in (monitor.column, monitor.group_column) if column]
        columns += [column for rule in self.rules for column in rule.columns]
        columns += [column for transform in self.transforms for column in transform.columns]
        columns += [case.discriminator.column for mask in self.masks for case in mask.exempt_cases[:1]]
        columns_by_path = {column.path: column for column in columns} | self.fields
        return dict(sorted(columns_by_path.items(), key=lambda item: item[0].text))

    @cached_property
    def cases_by_path(self) -> dict[Path, list[Case]]:
        """The paths that only cases declare or read, and those cases."""
        own_paths = {path for case in self.cases for path in case.own_paths}
        common_paths = self.fields.keys() - own_paths
        common_paths.update(column.path for rule in self.rules if not rule.case for column in rule.columns)
        pairs = [(path, case) for case in self.cases for path in case.own_paths]
        pairs += [(column.path, rule.case) for rule in self.rules if rule.case for column in rule.columns]
        cases_by_path: dict[Path, list[Case]] = {}
        for path, case in dict.fromkeys(pairs):
            if path not in common_paths:
                cases_by_path.setdefault(path, []).append(case)
        return cases_by_path

    @cached_property
    def rule_names_by_path(self) -> dict[Path, list[str]]:
        """The rules that read each path, also in `when`."""
        rule_names: dict[Path, list[str]] = {}
        for rule in self.rules:
            for path in {column.path for column in rule.columns}:
                rule_names.setdefault(path, []).append(rule.name)
        return rule_names
