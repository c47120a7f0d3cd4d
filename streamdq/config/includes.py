"""Merges a rule file with the files that it includes, and traces each error to the file that defines the key.

Each file is flattened to definitions by key path. Merging is then an update of one mapping, from which the data of a
single rule file is rebuilt.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from streamdq.config.rule_file import MODIFIER_KEYS, FieldSettings, KeywordOrigin, MergedEntry, RuleFile, RuleSettings
from streamdq.config.yaml_file import KeyPath, YamlFile, translate_config_errors
from streamdq.core.errors import ConfigError
from streamdq.core.settings import prefix_config_errors
from streamdq.infra.files import read_through_snapshot

MAX_INCLUDE_DEPTH = 10
MAX_INCLUDED_FILES = 100

_PRIVACY_KEYS = ("sensitive", "mask")
_ANY_KEY = "*"
# The mappings that are merged key by key. Any other value is replaced whole.
_FIELD_LAYOUT: dict[str, Any] = {}
_CHECKS_LAYOUT: dict[str, Any] = {}
_RULES_LAYOUT = {"fields": {_ANY_KEY: _FIELD_LAYOUT}, "checks": _CHECKS_LAYOUT}
_FILE_LAYOUT = {**_RULES_LAYOUT, "monitors": {}, "variants": {"cases": {_ANY_KEY: _RULES_LAYOUT}}}


@dataclass(frozen=True)
class _Definition:
    file: YamlFile
    key_path: KeyPath  # in `file`
    value: Any  # None for a mapping that is merged key by key
    layout: dict[str, Any] | None = None  # of such a mapping
    parent_layout: dict[str, Any] | None = None
    # The `on_fail`, `when` and `sample` of a field's keyword. On the field itself, those of its `type` rule.
    modifiers: dict[str, _Definition] | None = field(default=None, repr=False)

    @property
    def location(self) -> str:
        return self.file.format_location(self.key_path)

    @property
    def modifier_values(self) -> dict[str, Any]:
        return {key: modifier.value for key, modifier in (self.modifiers or {}).items()}

    @property
    def is_privacy_setting(self) -> bool:
        return self.parent_layout is _FIELD_LAYOUT and self.key_path[-1] in _PRIVACY_KEYS


type _Definitions = dict[KeyPath, _Definition]  # a mapping precedes its keys


class MergedRuleFile:
    """`data` has the content of the rule file at `path` and of everything that it includes."""

    def __init__(self, path: Path) -> None:
        self._root_file = root_file = YamlFile(path)
        self._files = [root_file]
        self.paths = [path]  # including each link to a file that is reached twice
        self.data: Any = root_file.data
        self._definitions: _Definitions = {}
        self._definitions_by_real_path: dict[str, _Definitions] = {}
        if isinstance(root_file.data, dict) and "include" in root_file.data:
            with translate_config_errors(root_file):
                self._definitions = self._merge_file(root_file, {_get_real_path(path): root_file}, ())
            self.data = self._build_data()

    @property
    def fingerprint_data(self) -> Any:
        return [file.data for file in self._files] if len(self._files) > 1 else self._root_file.data

    def find_unquoted_items(self, key_path: KeyPath) -> list[str]:
        file, file_key_path = self._locate_key(key_path)
        return file.find_unquoted_items(file_key_path)

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Convert a `ConfigError` at a key of `data` to a `FileError` in the file that defines that key."""
        with translate_config_errors(self._root_file):
            try:
                with prefix_config_errors():
                    yield
            except ConfigError as error:
                file, key_path = self._locate_key(error.key_path)
                suffix = "" if file is self._root_file else f" (included by {self._root_file.path})"
                raise file.build_error(f"{error}{suffix}", key_path) from None

    def _merge_file(self, file: YamlFile, ancestors: dict[str, YamlFile], chain: tuple[str, ...]) -> _Definitions:
        """`ancestors` has `file` and its includers, by real path. `chain` has the location of each `include` item."""
        if not isinstance(file.data, dict):
            raise ConfigError("must be a mapping of keys to values")
        own_data = dict(file.data)
        include_setting = {"include": own_data.pop("include", [])}
        paths = RuleFile.model_validate(include_setting, context={"base_directory": file.path.parent}).include
        own_definitions = dict(_flatten_mapping(file, (), own_data, _FILE_LAYOUT))
        definitions: _Definitions = {}
        for index, path in enumerate(paths):
            with prefix_config_errors("include", index):
                item_chain = (*chain, file.format_location(("include", index)))
                for key_path, definition in self._load_include(path, ancestors, item_chain).items():
                    if (previous := definitions.get(key_path)) and not _is_agreement(previous, definition):
                        _check_conflict(previous, definition, own_definitions.get(key_path))
                    definitions[key_path] = _combine_definitions(previous, definition)
        _override_definitions(definitions, own_definitions)
        return definitions

    def _load_include(self, path: Path, ancestors: dict[str, YamlFile], chain: tuple[str, ...]) -> _Definitions:
        if not (real_path := _get_real_path(path)):  # a pipe or a device might never end
            raise ConfigError(f"there is no file {path}")
        if real_path in ancestors:
            cycle = chain[list(ancestors).index(real_path) :]
            raise ConfigError(f"the includes form a cycle: {' -> '.join(cycle)} -> {ancestors[real_path].path}")
        self.paths.append(path)
        if real_path not in self._definitions_by_real_path:
            if len(chain) > MAX_INCLUDE_DEPTH:
                raise ConfigError(f"includes are nested more than {MAX_INCLUDE_DEPTH} deep")
            if len(self._files) > MAX_INCLUDED_FILES:
                raise ConfigError(f"{self._root_file.path} includes more than {MAX_INCLUDED_FILES} files")
            self._files.append(file := YamlFile(path))
            with translate_config_errors(file):
                self._definitions_by_real_path[real_path] = self._merge_file(file, ancestors | {real_path: file}, chain)
        return self._definitions_by_real_path[real_path]

    def _build_data(self) -> dict[str, Any]:
        mappings: dict[KeyPath, Any] = {(): {}}
        for key_path, definition in self._definitions.items():
            value, origin = definition.value, KeywordOrigin(definition.file.path.parent, None)
            if key_path[0] == "transform":
                mappings[()].setdefault("transform", []).append(value)
                continue
            parent, key = mappings[key_path[:-1]], key_path[-1]
            if definition.layout is _FIELD_LAYOUT:
                value = mappings[key_path] = MergedEntry(definition.modifier_values, {})
            elif definition.layout is not None:
                value = mappings[key_path] = {}
            elif definition.parent_layout is _FIELD_LAYOUT:
                modifiers = None if definition.modifiers is None else definition.modifier_values
                parent.origins[key] = origin._replace(modifiers=modifiers)
            elif definition.parent_layout is _CHECKS_LAYOUT and isinstance(value, dict):
                value = MergedEntry(value, dict.fromkeys(value, origin))
            parent[key] = value
        data: dict[str, Any] = mappings[()]
        return data

    def _locate_key(self, key_path: KeyPath) -> tuple[YamlFile, KeyPath]:
        """Return the file that defines a key of `data`, and the key's path in that file."""
        assignments = [definition for keys, definition in self._definitions.items() if keys[0] == "transform"]
        definitions = self._definitions | {("transform", index): item for index, item in enumerate(assignments)}
        for length in range(len(key_path), 0, -1):
            if definition := definitions.get(key_path[:length]):
                inner_keys = key_path[length:]
                if inner_keys and (modifier := (definition.modifiers or {}).get(str(inner_keys[0]))):
                    return modifier.file, modifier.key_path
                return definition.file, (*definition.key_path, *inner_keys)
        return self._root_file, key_path


def _get_real_path(path: Path) -> str:
    """Identify a regular file, or return "". The snapshot has the result, since a child process may load much later."""

    def resolve_path() -> bytes:
        return os.fsencode(path.resolve()) if path.is_file() else b""

    return os.fsdecode(read_through_snapshot(f"real path of {path}", resolve_path))


def _flatten_mapping(
    file: YamlFile, parent_key_path: KeyPath, mapping: Any, layout: dict[str, Any]
) -> Iterator[tuple[KeyPath, _Definition]]:
    for key, value in mapping.items():
        key_path, inner_layout = (*parent_key_path, key), layout.get(key, layout.get(_ANY_KEY))
        if key_path == ("transform",):
            if not isinstance(value, list):
                raise ConfigError("must be a list", key_path)
            for index, assignment in enumerate(value):  # the file in the key keeps each file's list, once
                yield (key, id(file), index), _Definition(file, (key, index), assignment)
        elif inner_layout is None:
            yield key_path, _Definition(file, key_path, value, parent_layout=layout)
        elif value is None and inner_layout is _RULES_LAYOUT:  # a case without rules
            yield key_path, _Definition(file, key_path, None, inner_layout)
        elif not isinstance(value, dict):
            raise ConfigError("must be a mapping of keys to values", key_path)
        elif inner_layout is _FIELD_LAYOUT:
            yield from _flatten_field(file, key_path, value)
        else:
            # With the default made explicit, another file's `warn` cannot apply to this file's cases unnoticed.
            defaults = {"on_fail": "quarantine"} if key_path == ("variants",) and "cases" in value else {}
            yield key_path, _Definition(file, key_path, None, inner_layout)
            yield from _flatten_mapping(file, key_path, defaults | value, inner_layout)


def _flatten_field(file: YamlFile, key_path: KeyPath, entry: dict[str, Any]) -> Iterator[tuple[KeyPath, _Definition]]:
    with prefix_config_errors(*key_path):
        settings = RuleSettings.model_validate({key: entry[key] for key in MODIFIER_KEYS if key in entry})
    modifiers = {key: _Definition(file, (*key_path, key), getattr(settings, key)) for key in settings.model_fields_set}
    has_rules = any(key not in (*MODIFIER_KEYS, *_PRIVACY_KEYS) for key in entry)
    yield key_path, _Definition(file, key_path, None, _FIELD_LAYOUT, modifiers=modifiers if has_rules else None)
    for key, value in entry.items():
        if key not in MODIFIER_KEYS or not has_rules:
            is_keyword = key != "type" and key not in FieldSettings.model_fields
            value = modifiers[key].value if key in modifiers else value
            definition = _Definition(file, (*key_path, key), value, None, _FIELD_LAYOUT)
            yield definition.key_path, replace(definition, modifiers=modifiers if is_keyword else None)


def _override_definitions(definitions: _Definitions, own_definitions: _Definitions) -> None:
    for key_path, definition in own_definitions.items():
        previous = definitions.get(key_path)
        if definition.parent_layout is _FIELD_LAYOUT and key_path[-1] in MODIFIER_KEYS:
            _override_modifier(definitions, definition)
            continue
        if previous and previous.value and previous.value != definition.value:
            if definition.is_privacy_setting and not definition.value:
                raise ConfigError(f"cannot be turned off, because {previous.location} sets it", key_path)
            if key_path == ("variants", "by"):
                raise ConfigError(f"differs from {previous.location}, whose cases are for that field", key_path)
        is_merged = definition.layout is not None
        definitions[key_path] = _combine_definitions(previous, definition) if is_merged else definition


def _override_modifier(definitions: _Definitions, modifier: _Definition) -> None:
    """Apply a modifier that has no keyword beside it to the field's included rules."""
    field_key_path, key = modifier.key_path[:-1], str(modifier.key_path[-1])
    for key_path, definition in definitions.items():
        if field_key_path in (key_path, key_path[:-1]) and definition.modifiers is not None:
            definitions[key_path] = replace(definition, modifiers=definition.modifiers | {key: modifier})


def _combine_definitions(previous: _Definition | None, definition: _Definition) -> _Definition:
    """Combine two entries of a mapping, or two values of which either can be used."""
    if previous is None or (previous.modifiers is None and definition.layout is not None):
        return definition
    if definition.layout is None:
        return definition if definition.is_privacy_setting and not previous.value else previous
    if definition.modifiers is None:
        return previous
    # A value of the wrong type is null to every keyword, so `type` must be as strict as each of them.
    previous_values, values = previous.modifier_values, definition.modifier_values
    modifiers = {key: item for key, item in definition.modifiers.items() if previous_values.get(key) == item.value}
    if previous.modifiers and "sample" in previous_values and "sample" in values:
        modifiers["sample"] = max(previous.modifiers["sample"], definition.modifiers["sample"], key=lambda x: x.value)
    return replace(definition, modifiers=modifiers)


def _is_agreement(first: _Definition, second: _Definition) -> bool:
    if first is second or first.layout is not None:
        return True
    first_value, second_value = (_resolve_file_names(item.value, item.file.path.parent) for item in (first, second))
    first_modifiers, second_modifiers = (RuleSettings(**item.modifier_values).__dict__ for item in (first, second))
    return bool(first_value == second_value) and first_modifiers == second_modifiers


def _check_conflict(first: _Definition, second: _Definition, own_definition: _Definition | None) -> None:
    is_overridable = first.key_path != ("variants", "by")
    if own_definition is None or not is_overridable:
        name = ".".join(map(str, first.key_path))
        hint = "; set it in this file, or make them equal" * is_overridable
        locations = f"{_locate_difference(first, second)} and {_locate_difference(second, first)}"
        raise ConfigError(f"{name} differs between {locations}{hint}")


def _locate_difference(definition: _Definition, other: _Definition) -> str:
    """If both come from one line, another file has set a modifier of that keyword."""
    if definition.location == other.location:
        for key, modifier in (definition.modifiers or {}).items():
            if other.modifier_values.get(key) != modifier.value:
                return modifier.location
    return definition.location


def _resolve_file_names(value: Any, base_directory: Path) -> Any:
    """Make values from two directories comparable. A keyword need not declare which of its strings are paths."""
    if isinstance(value, dict):
        return {key: _resolve_file_names(item, base_directory) for key, item in value.items()}
    if isinstance(value, list):
        return [_resolve_file_names(item, base_directory) for item in value]
    if isinstance(value, str):
        for file_name, _, function_name in ((value, "", ""), value.rpartition(":")):
            if real_path := _get_real_path(base_directory / file_name):
                return real_path, function_name
    return value, isinstance(value, bool)  # in Python, True equals 1
