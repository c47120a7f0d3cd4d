"""Compiles `fields` and `checks` into columns and rules."""

from collections.abc import Iterable
from dataclasses import replace
from decimal import Decimal
from functools import partial
from typing import Any

from streamdq.config.excluded_literals import AllowedValues
from streamdq.config.rule_file import (
    MODIFIER_KEYS,
    CaseSettings,
    CheckSettings,
    FieldSettings,
    Keywords,
    RuleFile,
    RuleSettings,
)
from streamdq.config.yaml_file import KeyPath
from streamdq.core.decimals import EXACT_CONTEXT, to_decimal
from streamdq.core.errors import ConfigError
from streamdq.core.fieldtypes import AnyType, DecimalType, FieldType, create_field_type
from streamdq.core.paths import TIMESTAMP_PATH, Path
from streamdq.core.rules.base import Keyword, LoadContext, Scope
from streamdq.core.rules.unique import Unique
from streamdq.core.rules.values import Required, Type
from streamdq.core.ruleset import DECODE_RULE, DELIVER_RULE, Rule
from streamdq.core.sensitive import SensitivePaths
from streamdq.core.settings import prefix_config_errors
from streamdq.core.sql import SqlPredicate
from streamdq.core.table import KAFKA_TIMESTAMP_COLUMN, Column
from streamdq.core.units import format_duration
from streamdq.core.variants import Case

_FRACTION_TYPES = ("number", "decimal")
_DECIMAL_KEYS = ("quoted", "scale")
_TYPE_KEYS = ("unit", *_DECIMAL_KEYS)


class RuleCompiler:
    """Compiles the common `fields` and `checks`, or those of one case."""

    def __init__(
        self,
        section: RuleFile | CaseSettings,
        context: LoadContext,
        sensitive_paths: SensitivePaths,
        common: RuleCompiler | None = None,
    ) -> None:
        self._section, self._context, self.sensitive_paths, self._common = section, context, sensitive_paths, common
        self.declared_columns: dict[Path, Column] = dict(common.declared_columns) if common else {}
        self._field_keywords: dict[str, Keywords] = {}
        self._field_settings: dict[Path, FieldSettings] = {}
        for path_text, settings in section.fields.items():
            with prefix_config_errors("fields", path_text):
                self._declare_field(path_text, settings)

    def create_case_compiler(self, settings: CaseSettings) -> RuleCompiler:
        return RuleCompiler(settings, self._context, self.sensitive_paths, self)

    def build_rules(
        self, reserved_names: Iterable[str] = (), case: Case | None = None, common_rules: Iterable[Rule] = ()
    ) -> tuple[Rule, ...]:
        key_paths: dict[Rule, KeyPath] = {}
        names, prefix = {DECODE_RULE, DELIVER_RULE, *reserved_names}, f"{case.name}/" if case else ""

        def reserve_name(name: str) -> str:
            if prefix + name in names:
                raise ConfigError("another rule has this name")
            names.add(prefix + name)
            return prefix + name

        for path_text, settings in self._section.fields.items():
            with prefix_config_errors("fields", path_text):
                column = self.declared_columns[Path.from_text(path_text)]
                for key, (keyword_class, setting) in self._field_keywords[path_text].items():
                    with prefix_config_errors(key):
                        scope = self._build_scope((column,), settings, key)
                        keyword = self._build_keyword(keyword_class, setting, scope)
                        name = reserve_name(f"{path_text}.{key}")
                    raw_settings = {key: (settings.model_extra or {}).get(key, setting)}
                    rule_settings, inner_keys = settings.select_keyword_settings(key)
                    with prefix_config_errors(*inner_keys):
                        rule = self._build_rule(name, [keyword], rule_settings, raw_settings, case)
                    key_paths[rule] = "fields", path_text, *inner_keys
        for check_name, check in self._section.checks.items():
            with prefix_config_errors("checks", check_name):
                name, keywords = reserve_name(check_name), self._build_check_keywords(check)
                key_paths[self._build_rule(name, keywords, check, check.model_extra or {}, case)] = "checks", check_name
        allowed_values = AllowedValues([*common_rules, *key_paths])
        for rule, key_path in key_paths.items():
            with prefix_config_errors(*key_path):
                allowed_values.check_rule(rule)
        return tuple(key_paths)

    def _declare_field(self, path_text: str, settings: FieldSettings) -> None:
        path, keywords = Path.from_text(path_text), settings.parse_keywords(self._context.base_directory)
        if path in self._field_settings:
            raise ConfigError("this field is declared twice")
        if self._common:
            self._common._reject_override(path, settings)
        common_column = self.declared_columns.get(path)
        resolved_type = _resolve_field_type(path, keywords, settings)
        if common_column and not isinstance(common_column.type, AnyType):
            resolved_type = _refine_common_type(common_column, resolved_type, keywords, settings)
        _check_bounds(keywords)
        column = Column(path, resolved_type, self.sensitive_paths.is_overlapping(path))
        if not isinstance(resolved_type, AnyType) and not self._is_type_enforced(settings, column):
            keywords = {"type": (Type, resolved_type.name), **keywords}
        self._field_keywords[path_text], self._field_settings[path] = keywords, settings
        self.declared_columns[path] = column

    def _reject_override(self, path: Path, case_settings: FieldSettings) -> None:
        """Refuse a setting that would change an included rule, since in a case it would have no effect."""
        if (settings := self._field_settings.get(path)) is None:
            return
        keywords, case_keywords = settings.model_extra or {}, case_settings.model_extra or {}
        keys = [key for key, value in case_keywords.items() if value is False and keywords.get(key) is True]
        if keywords and not case_keywords and case_settings.model_fields_set.isdisjoint(_TYPE_KEYS):
            keys += sorted(case_settings.model_fields_set.intersection(MODIFIER_KEYS))
        if keys:
            message = f"cannot change the common rules of {path}; move them into the cases, or limit them with 'when'"
            raise ConfigError(message, (keys[0],))

    def _build_check_keywords(self, check: CheckSettings) -> list[Keyword]:
        keywords = check.parse_keywords(self._context.base_directory)
        if not keywords:
            raise ConfigError("a check needs a rule keyword, such as sql")
        _check_bounds(keywords)
        if check.field is not None and check.fields:
            raise ConfigError("set field or fields, not both")
        path_texts = check.fields or ([] if check.field is None else [check.field])
        columns = tuple(self._resolve_column(Path.from_text(path_text), keywords) for path_text in path_texts)
        # A value of another type is null, and would pass the check. `required` only tests that it is present.
        reads_values = any(keyword_class is not Required for keyword_class, _ in keywords.values())
        compiled_keywords: list[Keyword] = [
            Type(column.type.name, self._build_scope((column,), check, "type"))
            for column in columns
            if reads_values and not isinstance(column.type, AnyType) and not self._is_type_enforced(check, column)
        ]
        for key, (keyword_class, setting) in keywords.items():
            with prefix_config_errors(key):
                if issubclass(keyword_class, Unique) and len(keywords) > 1:
                    raise ConfigError("must be the only keyword in its check")
                scope = replace(
                    self._build_scope(columns, check, key), is_type_enforced=partial(self._is_type_enforced, check)
                )
                compiled_keywords.append(self._build_keyword(keyword_class, setting, scope))
        return compiled_keywords

    def _is_type_enforced(self, check: RuleSettings, column: Column) -> bool:
        """Whether the `type` rule of `column` covers every record that `check` does, and is as severe."""
        if self._common and self._common._is_type_enforced(check, column):
            return True
        field = self._field_settings.get(column.path)
        if field is None or not column.declared or column != self.declared_columns[column.path]:
            return False
        # Samples are nested, except those of uniqueness, which selects by id.
        samples_by_id = not {"unique_within", "max_count"}.isdisjoint(check.model_extra or {})
        covers_sample = field.sample >= (1 if samples_by_id else check.sample)
        return covers_sample and field.when in (None, check.when) and field.on_fail in ("quarantine", check.on_fail)

    def _resolve_column(self, path: Path, keywords: Keywords) -> Column:
        resolved_type = _resolve_field_type(path, keywords, FieldSettings())
        declared_column = self.declared_columns.get(path)
        has_different_type = declared_column and "type" in keywords and resolved_type.name != declared_column.type.name
        if declared_column and not has_different_type and not isinstance(declared_column.type, AnyType):
            return declared_column
        return Column(path, resolved_type, self.sensitive_paths.is_overlapping(path), declared=False)

    def _build_keyword(self, keyword_class: type[Keyword], setting: Any, scope: Scope) -> Keyword:
        columns = scope.columns
        if keyword_class.types and not columns:
            raise ConfigError("applies to a field; add 'field:'")
        if columns and not keyword_class.types:
            raise ConfigError("applies to the whole record; put it under checks, with no field")
        if len(columns) > 1 and not issubclass(keyword_class, Unique):
            raise ConfigError("applies to one field; only unique_within and max_count take several")
        for column in columns:
            if column.type.name not in keyword_class.types:
                types = " or ".join(name for name in keyword_class.types if name != "any")
                raise ConfigError(f"applies to type {types}, but {column.path} has type {column.type.name}")
        return keyword_class(setting, scope)

    def _build_scope(self, columns: tuple[Column, ...], settings: RuleSettings, keyword_name: str) -> Scope:
        base_directory = settings.get_base_directory(keyword_name, self._context.base_directory)
        context = replace(self._context, base_directory=base_directory)
        sensitive_paths = self.sensitive_paths.paths
        return Scope(columns, self.declared_columns, sensitive_paths, context, window_ms=settings.within)

    def _build_rule(
        self,
        name: str,
        keywords: list[Keyword],
        settings: RuleSettings,
        raw_settings: dict[str, Any],
        case: Case | None,
    ) -> Rule:
        with prefix_config_errors("when"):
            when = None if settings.when is None else SqlPredicate(settings.when, self.declared_columns)
            if when and when.list_path and any(keyword.list_path not in (None, when.list_path) for keyword in keywords):
                raise ConfigError("reads a different list than its rule, so their elements cannot be paired")
        if "max_count" in raw_settings:
            raw_settings = {**raw_settings, "within": format_duration(settings.within or 0)}
        return Rule(name, tuple(keywords), settings.on_fail == "quarantine", settings.sample, when, raw_settings, case)


def _check_bounds(keywords: Keywords) -> None:
    bounds = {
        key: to_decimal(setting) for key, (_, setting) in keywords.items() if type(setting) in (int, float, Decimal)
    }
    for min_key, max_key in (("min", "max"), ("min_length", "max_length")):
        if min_key in bounds and max_key in bounds and EXACT_CONTEXT.compare(bounds[min_key], bounds[max_key]) == 1:
            raise ConfigError(f"is above {max_key}, so no value could pass", (min_key,))


def _refine_common_type(common: Column, case_type: FieldType, keywords: Keywords, settings: FieldSettings) -> FieldType:
    """Return the type of a common field in a case, which inherits it or narrows it."""
    has_type_settings = not settings.model_fields_set.isdisjoint(_TYPE_KEYS)
    if not has_type_settings and ("type" not in keywords or case_type.name == common.type.name):
        return common.type
    if isinstance(common.type, DecimalType) and isinstance(case_type, DecimalType):
        return replace(common.type, **settings.model_dump(include=settings.model_fields_set & {*_DECIMAL_KEYS}))
    if case_type == common.type or (case_type.name in ("integer", "decimal") and common.type.name in _FRACTION_TYPES):
        return case_type
    raise ConfigError(f"the common fields declare {common.path} as {common.type.noun}; declare its type in each case")


def _resolve_field_type(path: Path, keywords: Keywords, settings: FieldSettings) -> FieldType:
    """Return the declared type, or else the one that `settings` or the keywords imply."""
    decimal_keys = [key for key in _DECIMAL_KEYS if key in settings.model_fields_set]
    if path == TIMESTAMP_PATH:
        has_other_type = decimal_keys or ("type" in keywords and keywords["type"][1] != "timestamp")
        if settings.unit not in (None, "ms") or has_other_type:
            raise ConfigError("is always a timestamp in ms")
        return KAFKA_TIMESTAMP_COLUMN.type
    assumed_types = [keyword.assumed_type(setting) for keyword, setting in keywords.values() if keyword.types]
    assumed_type = next((name for name in assumed_types if name != "any"), "any")
    implied_type = "timestamp" if settings.unit else "decimal" if decimal_keys else assumed_type
    type_name = keywords["type"][1] if "type" in keywords else implied_type
    if settings.unit and type_name != "timestamp":
        raise ConfigError("only a timestamp has a unit", ("unit",))
    if decimal_keys and type_name != "decimal":
        raise ConfigError(f"applies to type decimal, but {path} has type {type_name}", (decimal_keys[0],))
    return create_field_type(type_name, settings.unit, settings.scale, quoted=settings.quoted)
