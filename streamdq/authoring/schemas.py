"""JSON Schemas of the YAML files, for editors. `python -m streamdq.authoring.schemas OUTPUT_DIRECTORY` writes them."""

import inspect
import json
from pathlib import Path
from typing import Any, Literal

import click

from streamdq.authoring.file_types import FILE_TYPES, FileType
from streamdq.config.rule_file import CheckSettings, FieldSettings, get_setting_adapter
from streamdq.config.sinks import SinkFile
from streamdq.config.topology import TopologySettings
from streamdq.infra import plugins


def render_schema_files() -> dict[str, str]:
    """Return the text of each schema by file name, including the settings of installed plug-ins."""
    return {f"{file_type.name}.json": json.dumps(_build_schema(file_type), indent=2) + "\n" for file_type in FILE_TYPES}


def _build_schema(file_type: FileType) -> dict[str, Any]:
    if file_type.model is SinkFile:
        schema: dict[str, Any] = {"type": "object", "required": ["type"], "oneOf": [], "$defs": {}}
        schema["oneOf"] = _build_plugin_schemas("sink", schema["$defs"])
    else:
        schema = file_type.model.model_json_schema()
    definitions = schema.setdefault("$defs", {})
    if file_type.model is TopologySettings:
        format_schemas = _build_plugin_schemas("format", definitions)
        for format_schema in format_schemas:
            format_schema["required"] = ["type", *format_schema.get("required", [])]
        schema["properties"]["format"]["anyOf"] = [{"enum": plugins.list_plugin_names("format")}, *format_schemas]
    for model in (FieldSettings, CheckSettings):
        if (definition := definitions.get(model.__name__)) is None:
            continue
        definition["additionalProperties"] = False
        for name in plugins.list_plugin_names("rule"):
            keyword = plugins.load_plugin("rule", name)
            if keyword.types or model is CheckSettings:
                setting_schema = get_setting_adapter(keyword).json_schema()
                definitions |= setting_schema.pop("$defs", {})
                definition["properties"][name] = setting_schema | {"description": inspect.getdoc(keyword)}
    title = f"streamdq {file_type.name} file"
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, "title": title}


def _build_plugin_schemas(plugin_type: Literal["format", "sink"], definitions: dict[str, Any]) -> list[dict[str, Any]]:
    """Return each plug-in's settings schema, discriminated by `type`, and add its `$defs` to `definitions`."""
    schemas = []
    for name in plugins.list_plugin_names(plugin_type):
        schema = plugins.load_plugin(plugin_type, name).model_json_schema()
        definitions |= schema.pop("$defs", {})
        schema["properties"]["type"] = {"const": name}
        schemas.append(schema)
    return schemas


@click.command()
@click.argument("output_directory", type=Path)
def write_schemas(output_directory: Path) -> None:
    """Write the JSON Schemas of streamdq's YAML files into OUTPUT_DIRECTORY."""
    output_directory.mkdir(parents=True, exist_ok=True)
    for name, text in render_schema_files().items():
        (output_directory / name).write_text(text, "utf-8")


if __name__ == "__main__":
    write_schemas()
