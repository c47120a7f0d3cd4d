"""Compiles a rule file's `transform` list and its fields' `mask` settings."""

import os
from collections.abc import Iterable, Mapping, Sequence

from streamdq.config.rule_file import RuleFile
from streamdq.core.errors import ConfigError
from streamdq.core.masking import SCHEMA_ID_HEADER
from streamdq.core.paths import LIST_WILDCARD, TIMESTAMP_PATH, Path
from streamdq.core.ruleset import MASK_RULE, TRANSFORM_RULE, Rule
from streamdq.core.sensitive import KEY_PATH, get_header_path
from streamdq.core.settings import prefix_config_errors
from streamdq.core.table import Column
from streamdq.core.transform.assignments import Assignments
from streamdq.core.transform.masks import MASK_KEY_VARIABLE, FieldMask, KeyedHasher, MaskMethod
from streamdq.core.transform.overlay import is_overlapping
from streamdq.core.variants import Case


def compile_transforms(
    texts: Sequence[str], declared_columns: Mapping[Path, Column], cases: Sequence[Case]
) -> tuple[Assignments, ...]:
    transforms = []
    for index, text in enumerate(texts):
        with prefix_config_errors("transform", index):
            transforms.append(Assignments(text, declared_columns, cases))
    return tuple(transforms)


def find_derived_paths(transforms: Iterable[Assignments], declared_columns: Mapping[Path, Column]) -> list[Path]:
    """Return the fields that are not sensitive, but that `transforms` compute from a sensitive one."""
    paths = {path for path, column in declared_columns.items() if column.sensitive}
    for transform in transforms:
        paths |= transform.get_derived_fields(paths)
    return [path for path, column in declared_columns.items() if path in paths and not column.sensitive]


def compile_masks(
    rule_file: RuleFile, columns: Mapping[Path, Column], cases: Sequence[Case], rules: Sequence[Rule]
) -> tuple[FieldMask, ...]:
    """Return one mask for each path and method. Hashes come first, so that none is written to a removed field."""
    masked_cases: dict[tuple[MaskMethod, Path], set[Case]] = {}
    for (key_path, section), case in zip(rule_file.iter_sections(), [None, *cases], strict=True):
        section_cases = {case} if case else set(cases)
        for path_text, settings in section.fields.items():
            if settings.mask:
                column = (case.fields if case else columns)[Path.from_text(path_text)]
                with prefix_config_errors(*key_path, "fields", path_text, "mask"):
                    _check_column(column, settings.mask, cases)
                    for rule in rules:
                        if rule.case is None or rule.case in section_cases:
                            _check_restorable(rule, column.path, settings.mask)
                masked_cases.setdefault((settings.mask, column.path), set()).update(section_cases)
    return tuple(
        FieldMask(columns[path], method, tuple(case for case in cases if case not in masked_cases[method, path]))
        for method, path in sorted(masked_cases, key=lambda key: key[0] != "hash")
    )


def list_builtin_rules(rule_file: RuleFile) -> list[str]:
    """Return the rules that fail a record which cannot be transformed or masked, if the file has such settings."""
    has_masks = any(field.mask for _, section in rule_file.iter_sections() for field in section.fields.values())
    return [TRANSFORM_RULE] * bool(rule_file.transform) + [MASK_RULE] * has_masks


def load_hasher() -> KeyedHasher:
    """Whitespace is stripped, since a secret that was created from a file often ends with a line break."""
    return KeyedHasher(os.fsencode(os.environ.get(MASK_KEY_VARIABLE, "").strip()))


def _check_column(column: Column, method: MaskMethod, cases: Sequence[Case]) -> None:
    path, type_name, is_hash = column.path, column.type.name, method == "hash"
    if cases and path.is_prefix_of(discriminator_path := cases[0].discriminator.column.path):
        raise ConfigError(f"{discriminator_path} selects a record's case, so it cannot be masked")
    if path in (TIMESTAMP_PATH, get_header_path(SCHEMA_ID_HEADER)):
        raise ConfigError(f"{path} cannot be masked")
    if is_hash and type_name not in ("any", "string"):
        raise ConfigError(f"a hash is a string, but {path} has type {type_name}; use 'mask: remove'")
    if not is_hash and path == KEY_PATH:
        raise ConfigError("the key determines the partition, so it cannot be removed; use 'mask: hash'")
    if not is_hash and path.steps[-1] is LIST_WILDCARD:
        raise ConfigError("cannot remove the elements of a list; put the mask on the list")


def _check_restorable(rule: Rule, path: Path, method: MaskMethod) -> None:
    """Refuse a mask after which the clean topic could not restore the claims of `rule`."""
    if rule.unique is None:
        return
    reason = f"the ids of {rule.name} are restored from the clean topic"
    for column in rule.unique.columns:
        if is_overlapping(path, [column.path]) and not (method == "hash" and path == column.path):
            raise ConfigError(f"{reason}, which must have {column.path} or its hash")
    for column in rule.when.columns if rule.when else ():
        if path.is_prefix_of(column.path):
            raise ConfigError(f"{reason}, which must have {column.path} for that rule's 'when'")
