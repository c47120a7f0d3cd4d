"""Drafts rules from an Avro schema, a JSON Schema or an Open Data Contract Standard contract."""

from itertools import filterfalse
from pathlib import Path
from typing import Any

from streamdq.analysis.profile.name_heuristics import infer_event_time_path
from streamdq.analysis.suggest.draft import Draft
from streamdq.analysis.suggest.schemas.avro import import_avro
from streamdq.analysis.suggest.schemas.files import read_document
from streamdq.analysis.suggest.schemas.json_schema import import_json_schema
from streamdq.analysis.suggest.schemas.odcs import import_contract
from streamdq.core.errors import StreamdqError

_SCHEMA_TYPE_LABELS = {"avro-schema": "Avro schema", "json-schema": "JSON Schema", "odcs": "data contract"}


def detect_schema_type(file: Path) -> str | None:
    """Returns None if `file` is to be read as data."""
    if not file.is_file():  # a glob, a topic, or a pipe that can be read only once
        return None
    suffix = file.suffix.lower()
    if suffix == ".avsc":
        return "avro-schema"
    if suffix in (".yaml", ".yml"):
        if schema_type := _detect_document_type(read_document(file)):
            return schema_type
        raise StreamdqError(f"{file}: neither a data contract nor a JSON Schema; set its type with --from")
    if file.name.lower().endswith(".schema.json"):
        return _detect_document_type(read_document(file)) or "json-schema"
    try:
        return _detect_document_type(read_document(file)) if suffix == ".json" else None
    except StreamdqError:  # too large for a schema, or several documents
        return None


def build_draft_from_schema(file: Path, schema_type: str, table_name: str | None = None) -> Draft:
    draft = Draft([f"Drafted by streamdq suggest from the {_SCHEMA_TYPE_LABELS[schema_type]} {file.name}."])
    document = read_document(file)
    try:
        if schema_type == "avro-schema":
            import_avro(draft, document)
        elif schema_type == "json-schema":
            import_json_schema(draft, document, file)
        else:
            import_contract(draft, document, table_name)
    except StreamdqError as error:
        raise StreamdqError(f"{file}: {error}") from None
    required_paths = [path for path, entry in draft.fields.items() if entry.settings.get("required")]
    timestamp_paths = [path for path in required_paths if draft.get_field_type(path) == "timestamp"]
    if path := infer_event_time_path(filterfalse(draft.get_required_condition, timestamp_paths)):
        draft.event_time = path, "inferred from the field name"
    return draft


def _detect_document_type(document: Any) -> str | None:
    match document:
        case {"kind": "DataContract"}:
            return "odcs"
        case {"type": "record", "name": str(), "fields": list()}:
            return "avro-schema"
        case {"$schema": str(dialect)} if "json-schema.org" in dialect:  # a data record may also have `$schema`
            return "json-schema"
        case {"type": "object", "properties": dict(members)} if set(map(type, members.values())) <= {dict, bool}:
            return "json-schema"
    return None
