"""Converts an Avro schema to rules."""

import json
from typing import Any

from streamdq.analysis.suggest.draft import ROOT_PATH, Draft, get_child_path
from streamdq.analysis.suggest.schemas.constraints import NUMERIC_TYPES, get_decimal_settings
from streamdq.core.errors import StreamdqError
from streamdq.core.paths import LIST_WILDCARD, Path
from streamdq.formats.avro.logical import build_logical_codec
from streamdq.formats.avro.schema import Node, Schema
from streamdq.formats.binary import InvalidSchemaError

_FIELD_TYPES = {
    **dict.fromkeys(("int", "long"), "integer"),
    **dict.fromkeys(("float", "double"), "number"),
    **dict.fromkeys(("string", "enum"), "string"),
    **dict.fromkeys(("record", "map"), "object"),
    "boolean": "boolean",
    "array": "list",
}
_TIMESTAMP_UNITS = {"millis": "ms", "micros": "us", "nanos": "ns"}
_LOGICAL_TYPE_SETTINGS = {
    "date": {"type": "string", "format": "date"},
    "uuid": {"type": "string", "format": "uuid"},
    "time": {"type": "string"},
}


def import_avro(draft: Draft, document: Any) -> None:
    try:
        schema = Schema(json.dumps(document, default=float), ())
    except InvalidSchemaError as error:
        raise StreamdqError(f"not a usable Avro schema: {error}") from None
    root = schema.resolve_node(schema.root)
    # A file may be a list of named types, of which the last references the others.
    root = schema.resolve_node(root["branches"][-1]) if root.get("branches") else root
    if root["type"] != "record":
        raise StreamdqError(f"the Avro schema must be of type record, but is of type {root['type']}")
    _add_members(draft, schema, root, ROOT_PATH, ())


def _add_members(draft: Draft, schema: Schema, record: Node, path: Path, ancestor_names: tuple[str, ...]) -> None:
    if record["name"] in ancestor_names:
        draft.record_omission(path, "the members of a recursive record")
        return
    for field in record["fields"]:
        _add_field(draft, schema, field, get_child_path(path, str(field["name"])), (*ancestor_names, record["name"]))


def _add_field(draft: Draft, schema: Schema, field: Node, path: Path, ancestor_names: tuple[str, ...]) -> None:
    type_node = schema.resolve_node(field["type"])
    branches = list(map(schema.resolve_node, type_node["branches"])) if type_node["type"] == "union" else [type_node]
    non_null_branches = [branch for branch in branches if branch["type"] != "null"]
    branch_settings = [_get_field_settings(branch) for branch in non_null_branches]
    settings = branch_settings[0] if branch_settings else {}
    if len(branch_settings) > 1:
        if any(candidate != settings for candidate in branch_settings):
            is_numeric = all(candidate.get("type") in NUMERIC_TYPES for candidate in branch_settings)
            settings = {"type": "number"} if is_numeric else {}
        if settings.get("type") in (None, "object"):
            draft.record_omission(path, "a union of several types")
    elif non_null_branches and not settings:
        draft.record_omission(path, "rules have no type for bytes")
    required = len(non_null_branches) == len(branches)
    if not draft.add_field(path, settings | {"required": required}, str(field.get("doc") or "")):
        return
    match non_null_branches:
        case [{"type": "record"} as record]:
            _add_members(draft, schema, record, path, ancestor_names)
        case [{"type": "array", "items": items}]:
            _add_field(draft, schema, {"type": items}, get_child_path(path, LIST_WILDCARD), ancestor_names)
        case [{"type": "map"}]:
            draft.record_omission(path, "the type of a map's values")


def _get_field_settings(node: Node) -> dict[str, Any]:
    name, _, unit = str(node.get("logicalType")).removeprefix("local-").partition("-")
    if build_logical_codec(node) or (name, node["type"]) == ("uuid", "string"):
        if name == "timestamp":
            return {"type": "timestamp", "unit": _TIMESTAMP_UNITS[unit]}
        if name == "decimal":
            return get_decimal_settings(int(node.get("precision") or 0), int(node.get("scale") or 0))
        return _LOGICAL_TYPE_SETTINGS[name]
    if node["type"] == "enum":
        return {"type": "string", "one_of": node["symbols"]}
    return {"type": _FIELD_TYPES[node["type"]]} if node["type"] in _FIELD_TYPES else {}
