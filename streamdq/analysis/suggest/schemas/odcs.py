"""Converts an Open Data Contract Standard contract to rules."""

import re
from typing import Any

import msgspec

from streamdq.analysis.suggest.draft import ROOT_PATH, Draft, get_child_path
from streamdq.analysis.suggest.schemas.constraints import add_constrained_field, get_decimal_settings
from streamdq.analysis.suggest.schemas.contract import Contract, Element, ServiceLevel
from streamdq.analysis.suggest.schemas.odcs_quality import ID_WINDOW, ID_WINDOW_COMMENT, add_quality_rule
from streamdq.core.errors import StreamdqError, format_suggestion
from streamdq.core.paths import LIST_WILDCARD, Path
from streamdq.core.units import DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS, format_duration

_FIELD_TYPES = {name: name for name in ("string", "integer", "number", "boolean", "object", "timestamp")}
_FIELD_TYPES |= {"date": "timestamp", "time": "string", "array": "list"}
_RELATIONSHIP_OMISSION_REASON = "a relationship to another table; see in_file and in_redis_set"
_SENSITIVE_LABEL = re.compile(r"(?<!non-)(?<!non)(?<!un)(restricted|confidential|secret|sensitive|pii|personal)", re.I)
_ISO_FORMAT = re.compile(r"[yu]{4}-MM-dd(( |'T'|T)HH:mm(:ss(\.S+)?)?([XxZ]+|'Z')?)?")
_SIZED_TEXT_TYPE = re.compile(r"n?(?:var)?char2?\((\d{1,9})\)", re.I)
_DECIMAL_TYPE = re.compile(r"(?:decimal|numeric|number) ?\( ?(\d{1,3}) ?(?:, ?(\d{1,3}) ?)?\)", re.I)
_MILLISECONDS_PER_UNIT = {
    "ms": 1,
    **dict.fromkeys(("s", "sec", "second"), SECOND_MS),
    **dict.fromkeys(("m", "min", "minute"), MINUTE_MS),
    **dict.fromkeys(("h", "hr", "hour"), HOUR_MS),
    **dict.fromkeys(("d", "day"), DAY_MS),
    **dict.fromkeys(("w", "week"), 7 * DAY_MS),
}


def import_contract(draft: Draft, document: Any, table_name: str | None) -> None:
    try:
        contract = msgspec.convert(document, Contract)
    except (msgspec.ValidationError, RecursionError) as error:
        raise StreamdqError(f"not a usable data contract: {error}") from None
    if not contract.api_version.lstrip("v").startswith("3"):
        raise StreamdqError(f"only version 3 is supported, but apiVersion is {contract.api_version!r:.40}")
    table = _select_table(contract.schema, table_name)
    other_tables = [element for element in contract.schema if element is not table]
    for other_table in other_tables:
        draft.record_omission(other_table.name, "a rule file is for one table or topic; choose another with --table")
    if not table.properties:
        draft.header_lines.append("The contract lists no fields. To draft from data, pass the topic or file instead.")
    paths = _add_members(draft, table, ROOT_PATH, table.logical_type_options.get("required"))
    key_paths = [paths[element.name] for element in table.properties if element.primary_key and element.name in paths]
    if key_paths and not (len(key_paths) == 1 and "unique_within" in draft.fields[key_paths[0]].settings):
        settings = {"fields": [path.text for path in key_paths], "unique_within": ID_WINDOW, "on_fail": "warn"}
        draft.add_check("primary_key", settings, "only warns, since a topic may carry updates; review the window")
    for quality in table.quality:
        add_quality_rule(draft, quality, ROOT_PATH, table, paths)
    if table.relationships:
        draft.record_omission(ROOT_PATH, _RELATIONSHIP_OMISSION_REASON)
    other_table_names = {name for element in other_tables for name in (element.name, element.physical_name)}
    for service_level in contract.sla_properties:
        element_table_name, _, name = (service_level.element or contract.sla_default_element or "").rpartition(".")
        if element_table_name not in other_table_names:
            _add_service_level(draft, service_level, paths.get(name))


def _select_table(tables: list[Element], table_name: str | None) -> Element:
    if table_name is None:
        return next((table for table in tables if table.properties), tables[0] if tables else Element())
    for table in tables:
        if table_name in (table.name, table.physical_name):
            return table
    names = [table.name for table in tables]
    hint = format_suggestion(table_name, names) or f"; the contract has {names[:20]}"
    raise StreamdqError(f"there is no table {table_name!r}{hint}")


def _add_members(draft: Draft, parent: Element, path: Path, required: Any) -> dict[str, Path]:
    """Returns the path of each added member, by its logical and its physical name."""
    required_names = [str(name) for name in required] if isinstance(required, list) else []
    declared_names = {name for element in parent.properties for name in (element.name, element.physical_name)}
    paths = {}
    for element in (*parent.properties, *(Element(name=name) for name in required_names if name not in declared_names)):
        member_path = get_child_path(path, element.stored_name)
        if _add_element(draft, element, member_path, element.required or element.name in required_names):
            paths[element.name] = paths[element.stored_name] = member_path
    for element in parent.properties:  # a second pass, since a query may reference any field
        for quality in element.quality if element.name in paths else ():
            add_quality_rule(draft, quality, paths[element.name], parent, paths)
    return paths


def _add_element(draft: Draft, element: Element, path: Path, required: bool) -> bool:
    options = dict(element.logical_type_options)
    required_names, field_type = options.pop("required", None), _infer_field_type(element, options)
    if field_type is None and element.logical_type:
        draft.record_omission(path, f"logicalType {element.logical_type}")
    if field_type == "string" and (size_match := _SIZED_TEXT_TYPE.fullmatch(element.physical_type or "")):
        options.setdefault("maxLength", int(size_match[1]))
    settings = {
        "type": field_type,
        "required": required,
        "unique_within": ID_WINDOW if element.unique else None,
        "sensitive": bool(_SENSITIVE_LABEL.search(element.classification or "")),
    }
    if field_type == "number" and (decimal_match := _DECIMAL_TYPE.fullmatch(element.physical_type or "")):
        settings |= get_decimal_settings(int(decimal_match[1]), int(decimal_match[2] or 0))
    comment = ID_WINDOW_COMMENT if element.unique else element.description or element.business_name or ""
    options = {key: value for key, value in options.items() if value is not False}
    if not add_constrained_field(draft, path, settings, options, comment):
        return False
    if element.relationships:
        draft.record_omission(path, _RELATIONSHIP_OMISSION_REASON)
    _add_members(draft, element, path, required_names)
    item_path = get_child_path(path, LIST_WILDCARD)
    if element.items and _add_element(draft, element.items, item_path, element.items.required):
        for quality in element.items.quality:
            add_quality_rule(draft, quality, item_path, element, {})
    return True


def _infer_field_type(element: Element, options: dict[str, Any]) -> str | None:
    """Also removes from `options` the entries that the returned type implies."""
    implied_type = "object" if element.properties else "list" if element.items else None
    field_type, format_text = _FIELD_TYPES.get(element.logical_type or "", implied_type), str(options.get("format", ""))
    if field_type == "timestamp":
        if re.fullmatch(r"long|bigint|int(eger|32|64)?", element.physical_type or "", re.I):
            options["an epoch timestamp with an unknown unit; set type: timestamp and unit"] = True  # listed as omitted
            return "integer"
        if format_text and not _ISO_FORMAT.fullmatch(format_text):
            return "string"
        options.pop("format", None)
        if options.get("defaultTimezone") in ("UTC", "Etc/UTC"):
            del options["defaultTimezone"]
    elif field_type in ("integer", "number") and re.fullmatch(r"[iuf]\d+", format_text):  # a bit width, such as u32
        del options["format"]
        if format_text.startswith("u") and "exclusiveMinimum" not in options:
            options.setdefault("minimum", 0)
    return field_type


def _add_service_level(draft: Draft, service_level: ServiceLevel, path: Path | None) -> None:
    unit = (service_level.unit or "").lower()
    unit_ms = _MILLISECONDS_PER_UNIT.get(unit) or _MILLISECONDS_PER_UNIT.get(unit.removesuffix("s"))
    name, value = service_level.property, service_level.value
    is_duration = unit_ms and type(value) in (int, float) and 0 < value * unit_ms <= 3650 * DAY_MS
    duration = format_duration(value * unit_ms) if is_duration else None
    if duration and name in ("latency", "ly") and path and draft.get_field_type(path) == "timestamp":
        draft.add_warning_check(path, "max_delay", {"max_delay": duration}, f"service level: {name}")
    elif duration and name in ("frequency", "fy"):
        draft.add_monitor("freshness", {"measure": "age", "window": "1h", "max": duration}, f"service level: {name}")
    else:
        draft.record_omission(name, "a service level with no equivalent rule, or not on a timestamp field")
