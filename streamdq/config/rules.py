"""Compiles a rule file into a rule set."""

import os
import pathlib
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from streamdq.config.excluded_literals import AllowedValues
from streamdq.config.includes import MergedRuleFile
from streamdq.config.monitors import MonitorCompiler
from streamdq.config.referenced_files import ReferencedFiles
from streamdq.config.rule_compiler import RuleCompiler
from streamdq.config.rule_file import MAX_ENTRIES, CaseSettings, RuleFile, RuleSettings
from streamdq.config.transforms import (
    compile_masks,
    compile_transforms,
    find_derived_paths,
    list_builtin_rules,
    load_hasher,
)
from streamdq.config.variants import build_discriminator, merge_fields
from streamdq.config.yaml_file import KeyPath
from streamdq.core.errors import ConfigError, format_suggestion
from streamdq.core.fieldtypes import MixedType, TimestampType
from streamdq.core.paths import TIMESTAMP_PATH, Path
from streamdq.core.rules.base import LoadContext
from streamdq.core.ruleset import VARIANTS_RULE, Rule, RuleSet
from streamdq.core.sensitive import SensitivePaths
from streamdq.core.settings import prefix_config_errors
from streamdq.core.table import KAFKA_TIMESTAMP_COLUMN, Column
from streamdq.core.variants import Case
from streamdq.infra.connections import Connections

_ZERO_PADDED_NUMBER = re.compile(r"0[0-9][0-9._]*")


def load_rules(path: str | os.PathLike[str], connections: Connections | None = None) -> RuleSet:
    """Load a rule file. An invalid one raises `StreamdqError`, with the file name and line number.

    Nothing connects until the first batch. If `connections` is None, lookups then use the environment variables.
    """
    rule_file_path = pathlib.Path(path)
    source = MergedRuleFile(rule_file_path)
    with source.translate_errors():
        rule_file = RuleFile.model_validate(source.data)
        _reject_zero_padded_choices(rule_file, source.find_unquoted_items)
        rules = _compile_rule_file(
            rule_file, source.fingerprint_data, rule_file_path.parent, connections, rule_file_path.absolute()
        )
    return replace(rules, files=(*dict.fromkeys(path.absolute() for path in source.paths), *rules.files))


def compile_rules(data: Any, base_directory: pathlib.Path, connections: Connections | None = None) -> RuleSet:
    """Compile the parsed content of a rule file that has no `include`. Its paths are relative to `base_directory`."""
    return _compile_rule_file(RuleFile.model_validate(data), data, base_directory, connections, None)


def _compile_rule_file(
    rule_file: RuleFile,
    fingerprint_data: Any,
    base_directory: pathlib.Path,
    connections: Connections | None,
    rule_file_path: pathlib.Path | None,
) -> RuleSet:
    files = ReferencedFiles()
    context = LoadContext(base_directory, files.read, connections, rule_file_path)
    sensitive_paths = _collect_sensitive_paths(rule_file)
    rules, cases, columns = _compile_sections(rule_file, context, sensitive_paths)
    if derived_paths := find_derived_paths(compile_transforms(rule_file.transform, columns, cases), columns):
        sensitive_paths = SensitivePaths([*sensitive_paths.paths, *derived_paths])
        rules, cases, columns = _compile_sections(rule_file, context, sensitive_paths)
    transforms = compile_transforms(rule_file.transform, columns, cases)
    masks = compile_masks(rule_file, columns, cases, rules)
    with prefix_config_errors("event_time"):
        event_time = _resolve_event_time_column(rule_file.event_time, columns)
    builtin_rules = list_builtin_rules(rule_file)
    monitor_compiler = MonitorCompiler(columns, rules, event_time, sensitive_paths, cases, builtin_rules)
    monitors = []
    for name, settings in rule_file.monitors.items():
        with prefix_config_errors("monitors", name):
            monitors.append(monitor_compiler.compile_monitor(name, settings))
    is_legacy = _has_legacy_fingerprint(rule_file, rules)
    fingerprint = files.compute_fingerprint(fingerprint_data, base_directory, ignores_swaps=is_legacy)
    file_paths = tuple(files.digests)
    rule_set = RuleSet(rules, columns, event_time, fingerprint, file_paths, tuple(monitors), sensitive_paths, cases)
    hasher, hashed_paths = load_hasher(), {mask.column.path for mask in masks if mask.method == "hash"}
    for _, reference in rule_set.reference_rules:
        reference.hasher = hasher if reference.columns[0].path in hashed_paths else None
    input_digest = files.compute_input_digest(fingerprint_data)
    return replace(rule_set, transforms=transforms, masks=masks, hasher=hasher, input_digest=input_digest)


def _has_legacy_fingerprint(rule_file: RuleFile, rules: Iterable[Rule]) -> bool:
    """Whether workers of release 0.1.0 may run this file, and store its fingerprint."""
    if rule_file.include or rule_file.variants or rule_file.transform:
        return False
    return all({"not_in_file", "in_cidr", "not_in_cidr"}.isdisjoint(rule.raw_keywords) for rule in rules)


def _compile_sections(
    rule_file: RuleFile, context: LoadContext, sensitive_paths: SensitivePaths
) -> tuple[tuple[Rule, ...], tuple[Case, ...], dict[Path, Column]]:
    """Return the rules, the cases and the declared fields."""
    compiler = RuleCompiler(rule_file, context, sensitive_paths)
    if rule_file.variants:
        rules, cases = _compile_variants(rule_file, compiler)
    else:
        rules, cases = compiler.build_rules(list_builtin_rules(rule_file)), ()
    return rules, cases, merge_fields(compiler.declared_columns, cases)


def _collect_sensitive_paths(rule_file: RuleFile) -> SensitivePaths:
    """A path that is sensitive in one case is sensitive in all records, since a record may claim the wrong case."""
    paths: list[Path] = []
    for key_path, section in rule_file.iter_sections():
        for path_text, settings in section.fields.items():
            with prefix_config_errors(*key_path, "fields", path_text):
                paths += [Path.from_text(path_text)] if settings.sensitive else []
    return SensitivePaths(paths)


def _compile_variants(rule_file: RuleFile, compiler: RuleCompiler) -> tuple[tuple[Rule, ...], tuple[Case, ...]]:
    """Return the common rules, the rule `variants` and the rules of each case, and the cases."""
    variants, common_fields = rule_file.variants, compiler.declared_columns
    assert variants
    with prefix_config_errors("variants"):
        for key in ("fields", "checks"):
            if sum(len(getattr(section, key)) for _, section in rule_file.iter_sections()) > MAX_ENTRIES:
                raise ConfigError(f"the file has more than {MAX_ENTRIES:,} {key}, including those of its cases")
        discriminator = build_discriminator(variants.by, variants.cases, common_fields, compiler.sensitive_paths)
    common_fields.setdefault(discriminator.column.path, discriminator.column)
    common_rules = compiler.build_rules([VARIANTS_RULE, *list_builtin_rules(rule_file)])
    raw_keywords = {"by": variants.by, "cases": list(variants.cases)}
    variants_rule = Rule(VARIANTS_RULE, (discriminator,), variants.on_fail == "quarantine", raw_keywords=raw_keywords)
    rules, cases, allowed_values = [*common_rules, variants_rule], [], AllowedValues(common_rules)
    for name, settings in variants.cases.items():
        with prefix_config_errors("variants", "cases", name):
            allowed_values.check_value(discriminator.column, name, "there is a case for")
            case_compiler = compiler.create_case_compiler(settings)
            fields = case_compiler.declared_columns
            case = Case(name, discriminator, fields, tuple(path for path in fields if path not in common_fields))
            rules += case_compiler.build_rules([rule.name for rule in rules], case, common_rules)
            cases.append(case)
    return tuple(rules), tuple(cases)


def _resolve_event_time_column(path_text: str | None, declared_columns: dict[Path, Column]) -> Column | None:
    if path_text is None:
        return None
    path = Path.from_text(path_text)
    column = declared_columns.get(path) or (KAFKA_TIMESTAMP_COLUMN if path == TIMESTAMP_PATH else None)
    if column and isinstance(column.type, TimestampType) and not path.list_path:
        return column
    if column and isinstance(column.type, MixedType):
        raise ConfigError(f"{path} {column.type.conflict}")
    hint = "" if column else format_suggestion(path_text, map(str, declared_columns))
    raise ConfigError(f"'{path_text}' must be declared under fields, with type timestamp and outside any list{hint}")


def _reject_zero_padded_choices(rule_file: RuleFile, find_unquoted_items: Callable[[KeyPath], list[str]]) -> None:
    """YAML reads 02138 as 2138, so a field of such codes would silently become an integer."""
    entries: list[tuple[KeyPath, RuleFile | CaseSettings, str, RuleSettings]] = []
    for prefix, section in rule_file.iter_sections():
        entries += [((*prefix, "fields", name), section, name, field) for name, field in section.fields.items()]
        entries += [
            ((*prefix, "checks", name), section, check.field or "", check) for name, check in section.checks.items()
        ]
    for entry_path, section, path_text, settings in entries:
        keywords = settings.model_extra or {}
        declarations = filter(None, (settings, section.fields.get(path_text), rule_file.fields.get(path_text)))
        type_name = next(filter(None, ((entry.model_extra or {}).get("type") for entry in declarations)), None)
        if type_name in ("integer", "number", "decimal"):
            continue
        for key_path in ((*entry_path, key) for key in ("one_of", "not_one_of") if isinstance(keywords.get(key), list)):
            if not any(map(_ZERO_PADDED_NUMBER.fullmatch, find_unquoted_items(key_path))):
                continue
            # The value is not quoted, because the field may be sensitive.
            message = "YAML drops a number's leading zero; quote each value, as in '007', or set a numeric type"
            raise ConfigError(message, key_path)
