"""Compiles the discriminator of `variants`, and combines the fields of its cases."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import msgspec

from streamdq.core.errors import ConfigError
from streamdq.core.fieldtypes import AnyType, BooleanType, FieldType, IntegerType, MixedType, StringType
from streamdq.core.paths import Path
from streamdq.core.sensitive import SensitivePaths
from streamdq.core.settings import prefix_config_errors
from streamdq.core.table import Column
from streamdq.core.variants import Case, Discriminator


def build_discriminator(
    path_text: str, case_names: Collection[str], common_fields: Mapping[Path, Column], sensitive_paths: SensitivePaths
) -> Discriminator:
    with prefix_config_errors("by"):
        column = _resolve_column(Path.from_text(path_text), case_names, common_fields, sensitive_paths)
    names_by_value: dict[Any, str] = {}
    for name in case_names:
        with prefix_config_errors("cases", name):
            for value in _parse_case_name(name, column):
                if (other_name := names_by_value.setdefault(column.type.convert(value), name)) != name:
                    raise ConfigError(f"is the same value as the case '{other_name}'")
    return Discriminator(column, names_by_value)


def merge_fields(common_fields: Mapping[Path, Column], cases: Iterable[Case]) -> dict[Path, Column]:
    """Return the fields of all cases. One whose type depends on the case has a `MixedType`."""
    fields, first_case_names = dict(common_fields), dict[Path, str]()
    for case in cases:
        for path in case.own_paths:
            column, first_column = case.fields[path], fields.setdefault(path, case.fields[path])
            first_name = first_case_names.setdefault(path, case.name)
            if column.type != first_column.type and not isinstance(first_column.type, MixedType):
                conflict = f"has different types in the cases {first_name} and {case.name}"
                fields[path] = Column(path, MixedType(conflict), column.sensitive)
    return fields


def _resolve_column(
    path: Path, case_names: Collection[str], common_fields: Mapping[Path, Column], sensitive_paths: SensitivePaths
) -> Column:
    if path.list_path:
        raise ConfigError(f"a record has one case, so {path} cannot be in a list")
    if sensitive_paths.is_overlapping(path):
        raise ConfigError(f"{path} is sensitive, and rule names would reveal its value; use 'when' instead of variants")
    column = common_fields.get(path)
    if column and not isinstance(column.type, AnyType):
        if not isinstance(column.type, StringType | IntegerType | BooleanType):
            raise ConfigError(f"must have type string, integer or boolean, but {path} has type {column.type.name}")
        return column
    if path.text == "$timestamp":
        raise ConfigError(f"must have type string, integer or boolean, but {path} has type timestamp")
    is_text = path.is_envelope or all(_parse_scalar(name) is None for name in case_names)
    field_type: FieldType = StringType() if is_text else AnyType()
    return Column(path, field_type, declared=False)


def _parse_case_name(name: str, column: Column) -> list[Any]:
    """Return the values that select the case. Without a type, both `1` and `"1"` select the case 1."""
    if isinstance(column.type, AnyType):
        return [name] if (scalar := _parse_scalar(name)) is None else [name, scalar]
    if column.type.convert(value := column.type.parse(name)) is None:
        raise ConfigError(f"{column.path} is {column.type.noun}, but {column.show(name)} is not")
    return [value]


def _parse_scalar(name: str) -> int | bool | None:
    """Return the integer or the boolean that `name` spells, if any."""
    if name.lower() in ("true", "false"):
        return name.lower() == "true"
    try:
        return IntegerType().convert(msgspec.json.decode(name, type=int))
    except msgspec.MsgspecError:
        return None
