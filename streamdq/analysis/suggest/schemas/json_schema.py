"""Converts a JSON Schema to rules."""

import pathlib
from contextlib import suppress
from decimal import Decimal
from typing import Any, Literal, NamedTuple
from urllib.parse import unquote, urljoin

import msgspec

from streamdq.analysis.suggest.draft import ROOT_PATH, Draft, get_child_path
from streamdq.analysis.suggest.schemas.constraints import add_constrained_field
from streamdq.analysis.suggest.schemas.files import read_document
from streamdq.core.errors import StreamdqError
from streamdq.core.paths import LIST_WILDCARD, Path

MAX_SUBSCHEMAS = 100_000  # a few references can expand to billions of subschemas
_FIELD_TYPES = {"string": "string", "integer": "integer", "number": "number", "boolean": "boolean"}
_FIELD_TYPES |= {"array": "list", "object": "object"}
_JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_JSON_TYPES |= {Decimal: "number"}
_KEYWORDS_BY_TYPE = {
    "object": ("properties", "required"),
    "array": ("items", "minItems", "maxItems"),
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    "string": ("minLength", "maxLength", "pattern", "format"),
}
# The other keywords that affect validation. Any key that is not listed is an annotation or unknown, and is ignored.
_VALIDATION_KEYWORDS = {
    *(keyword for keywords in _KEYWORDS_BY_TYPE.values() for keyword in keywords),
    *("anyOf", "oneOf", "not", "if", "enum", "$dynamicRef", "$recursiveRef", "prefixItems", "contains", "uniqueItems"),
    *("additionalProperties", "patternProperties", "propertyNames", "minProperties", "maxProperties", "dependencies"),
    *("dependentRequired", "dependentSchemas", "unevaluatedProperties", "unevaluatedItems"),
}
_NO_OP_KEYWORDS = [("uniqueItems", False), ("additionalProperties", True), ("additionalProperties", {})]


type _TypeName = Literal["string", "integer", "number", "boolean", "array", "object", "null"]


class _Shape(msgspec.Struct):
    """Validates the keywords that the importer traverses. The rule compiler validates the values of the others."""

    type: _TypeName | list[_TypeName] = []
    properties: dict[str, Any] = {}
    required: list[str] = []
    enum: list[Any] = []
    all_of: list[Any] = msgspec.field(default=[], name="allOf")
    any_of: list[Any] = msgspec.field(default=[], name="anyOf")
    one_of: list[Any] = msgspec.field(default=[], name="oneOf")
    reference: str = msgspec.field(default="", name="$ref")


class _Subschema(NamedTuple):
    """A subschema, with the base file for its references and the ids of the `$ref` targets that led to it."""

    schema: Any
    file: pathlib.Path
    reference_chain: tuple[int, ...]

    def create_child(self, schema: Any) -> _Subschema:
        return _Subschema(schema, self.file, self.reference_chain)


def import_json_schema(draft: Draft, document: Any, file: pathlib.Path) -> None:
    if not isinstance(document, dict):
        raise StreamdqError("not a JSON Schema: it must be an object")
    try:
        _Importer(draft, document, file.resolve()).run()
    except RecursionError:
        raise StreamdqError("the schema is nested too deeply") from None
    if draft.omissions:
        draft.omissions_title += f" (the check {{json_schema: {file.name}}} enforces the entire schema)"


class _Importer:
    def __init__(self, draft: Draft, document: dict[str, Any], file: pathlib.Path) -> None:
        self._draft, self._file, self._subschema_count = draft, file, 0
        self._documents = {file: document}

    def run(self) -> None:
        root = self._documents[self._file]
        subschemas, _ = self._flatten_subschema(_Subschema(root, self._file, (id(root),)), ROOT_PATH)
        keywords = self._merge_keywords(subschemas, ROOT_PATH)
        if (types := _get_allowed_types(subschemas, keywords) - {"null"}) and "object" not in types:
            raise StreamdqError(f"the schema must be of type object, but is of type {' or '.join(sorted(types))}")
        for keyword in sorted(keywords.keys() - set(_KEYWORDS_BY_TYPE["object"])):
            self._draft.record_omission(ROOT_PATH, keyword)
        self._add_members(subschemas, ROOT_PATH)

    def _add_members(self, subschemas: list[_Subschema], path: Path) -> None:
        required = dict.fromkeys(name for subschema in subschemas for name in subschema.schema.get("required", ()))
        members: dict[str, list[_Subschema]] = {}
        for subschema in subschemas:
            for name, schema in subschema.schema.get("properties", {}).items():
                members.setdefault(name, []).append(subschema.create_child(schema))
        for name in members | required:
            self._add_field(members.get(name, []), get_child_path(path, name), name in required)

    def _add_field(self, schemas: list[_Subschema], path: Path, required: bool) -> None:
        subschemas, nullable = self._flatten_subschemas(schemas, path)
        keywords = self._merge_keywords(subschemas, path)
        declared_types = _get_allowed_types(subschemas, keywords)
        nullable |= "null" in declared_types
        implied_types = {name for name, keys in _KEYWORDS_BY_TYPE.items() if keywords.keys() & keys}
        types = (declared_types or implied_types) - {"null"}
        types -= {"integer"} if "number" in types else set()
        if len(types) > 1:
            self._draft.record_omission(path, "a union of several types")
        if required and nullable and path.steps[-1] is not LIST_WILDCARD:
            self._draft.record_omission(path, "must be present but may be null; rules treat null as missing")
        field_type = _FIELD_TYPES[next(iter(types))] if len(types) == 1 else None
        settings: dict[str, Any] = {"type": field_type, "required": required and not nullable}
        if field_type in ("string", "integer", "number", "boolean") and "enum" in keywords:
            settings["one_of"] = [value for value in keywords.pop("enum") if value is not None]
        elif field_type == "string" and keywords.get("format") == "date-time":
            settings["type"], keywords["format"] = "timestamp", None
        items = [
            subschema.create_child(item)
            for subschema in (subschemas if field_type == "list" else ())
            if isinstance(item := subschema.schema.get("items"), dict) and "prefixItems" not in subschema.schema
        ]
        for keyword in _KEYWORDS_BY_TYPE["object"] if field_type == "object" else ["items"] if items else []:
            keywords.pop(keyword, None)
        descriptions = (source.schema["description"] for source in subschemas if "description" in source.schema)
        if not add_constrained_field(self._draft, path, settings, keywords, str(next(descriptions, ""))):
            return
        if field_type == "object":
            self._add_members(subschemas, path)
        elif any(item.schema for item in items):
            self._add_field(items, get_child_path(path, LIST_WILDCARD), required=True)

    def _merge_keywords(self, subschemas: list[_Subschema], path: Path) -> dict[str, Any]:
        keywords: dict[str, Any] = {}
        for subschema in subschemas:
            for key, value in subschema.schema.items():
                key, value = ("enum", [value]) if key == "const" else (key, value)
                if key in _VALIDATION_KEYWORDS and (key, value) not in _NO_OP_KEYWORDS:
                    first_value = keywords.setdefault(key, value)
                    if first_value != value and key not in ("properties", "required", "items"):
                        self._draft.record_omission(path, f"a second, different {key}")
        return keywords

    def _flatten_subschemas(self, subschemas: list[_Subschema], path: Path) -> tuple[list[_Subschema], bool]:
        results = [self._flatten_subschema(subschema, path) for subschema in subschemas]
        return [child for children, _ in results for child in children], any(nullable for _, nullable in results)

    def _flatten_subschema(self, subschema: _Subschema, path: Path) -> tuple[list[_Subschema], bool]:
        """The subschemas that a value must all match, and whether `anyOf`, `oneOf` or `nullable` also allows null."""
        self._subschema_count += 1
        if self._subschema_count > MAX_SUBSCHEMAS:
            raise StreamdqError(f"the schema has more than {MAX_SUBSCHEMAS:,} subschemas with its references expanded")
        if not isinstance(subschema.schema, dict):
            if subschema.schema is False:
                self._draft.record_omission(path, "must be absent")
            return [], False
        try:
            msgspec.convert(subschema.schema, _Shape)
        except msgspec.ValidationError as error:
            raise StreamdqError(f"not a usable JSON Schema: for {path.text or 'the record'}: {error}") from None
        local_schema, nullable = dict(subschema.schema), subschema.schema.get("nullable") is True  # OpenAPI 3.0
        children = [subschema.create_child(schema) for schema in local_schema.get("allOf", ())]
        for key in ("anyOf", "oneOf"):
            branches = local_schema.get(key, ())
            non_null = [branch for branch in branches if not isinstance(branch, dict) or branch.get("type") != "null"]
            nullable |= len(non_null) < len(branches)
            if len(non_null) == 1:
                children.append(subschema.create_child(non_null[0]))
                del local_schema[key]
        if "$ref" in local_schema and (target := self._resolve_reference(subschema, path)):
            children.append(target)
        descendants, allows_null = self._flatten_subschemas(children, path)
        return [subschema.create_child(local_schema), *descendants], nullable or allows_null

    def _resolve_reference(self, subschema: _Subschema, path: Path) -> _Subschema | None:
        reference, file = subschema.schema["$ref"], subschema.file
        uri, _, pointer = reference.partition("#")
        with suppress(LookupError, ValueError, TypeError, OSError):
            if uri:
                file = self._load_referenced_file(subschema.file, uri)
            target = self._documents[file]
            anchor, *steps = unquote(pointer).split("/")
            for step in steps:
                target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
            if id(target) in subschema.reference_chain:
                self._draft.record_omission(path, "the members of a recursive schema")
                return None
            if not anchor:  # named anchors are not supported
                return _Subschema(target, file, (*subschema.reference_chain, id(target)))
        reason = f"$ref {reference}, which is not a JSON pointer into a file in or below the schema's directory"
        self._draft.record_omission(path, reason)
        return None

    def _load_referenced_file(self, base_file: pathlib.Path, uri: str) -> pathlib.Path:
        """Reads only local files. A `uri` in the directory of the schema's `$id` maps to that of `base_file`."""
        base_uri = str(self._documents[base_file].get("$id", "")).removesuffix("#")
        if urljoin(base_uri, uri) == base_uri:
            return base_file
        file = (base_file.parent / unquote(uri.removeprefix(urljoin(base_uri, ".")))).resolve()
        if not file.is_relative_to(self._file.parent) or not file.is_file():
            raise LookupError
        if file not in self._documents:
            self._documents[file] = dict(read_document(file))
        return file


def _get_allowed_types(subschemas: list[_Subschema], keywords: dict[str, Any]) -> set[str]:
    """The types that all `subschemas` allow. Empty if none constrains the type."""
    declared_types = [subschema.schema["type"] for subschema in subschemas if "type" in subschema.schema]
    type_sets = [{names} if isinstance(names, str) else set(names) for names in declared_types]
    type_sets = [types | {"integer"} if "number" in types else types for types in type_sets]
    if "enum" in keywords:
        enum_types = {_JSON_TYPES.get(type(value), "null") for value in keywords["enum"]}
        if type_sets and enum_types & {"integer", "number"}:
            enum_types |= {"integer", "number"}
        type_sets.append(enum_types)
    return set.intersection(*type_sets) if type_sets else set()
