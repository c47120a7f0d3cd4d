from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Self

from pydantic import model_validator

from streamdq.core.errors import ConfigError
from streamdq.core.formats.base import Format
from streamdq.core.settings import RelativePath
from streamdq.formats.avro.codec import AvroFormat
from streamdq.formats.avro.schema import Schema
from streamdq.formats.binary import InvalidSchemaError
from streamdq.formats.framed import PayloadFormatResolver
from streamdq.formats.schemas import WriterSchema
from streamdq.formats.settings import SchemaFormatSettings, read_schema_file


class AvroSettings(SchemaFormatSettings):
    """Avro's binary encoding, one record per value."""

    schema_type = "AVRO"

    references: list[RelativePath] = []
    """Files that define the named types which the schema file uses, in dependency order."""

    @model_validator(mode="after")
    def _check_references(self) -> Self:
        if self.references and not self.schema_file:
            raise ConfigError("requires a `schema` file; a registry schema has its own references", ("references",))
        return self

    def get_file_schema(self) -> Schema | None:
        return self._schema_file_format.schema if isinstance(self._schema_file_format, AvroFormat) else None

    def from_file(self, file: Path) -> Format:
        references = []
        for index, reference in enumerate(self.references):
            try:
                references.append(_read_schema_text(reference))
            except InvalidSchemaError as error:
                raise ConfigError(f"{reference}: {error}", ("references", index)) from None
        return AvroFormat(_read_schema_text(file), references)

    def from_registry(self, schema: WriterSchema) -> PayloadFormatResolver:
        payload_format = AvroFormat(schema.text, list(schema.references.values()), partial(_load_versions, schema))
        return lambda indexes: payload_format


def _load_versions(schema: WriterSchema) -> list[Schema]:
    versions = []
    for version in schema.fetch_versions():
        with suppress(InvalidSchemaError):  # no record of that version decodes, and it declares no alias
            versions.append(Schema(version.text, list(version.references.values())))
    return versions


def _read_schema_text(file: Path) -> str:
    return read_schema_file(file).decode("utf-8-sig", "replace")
