"""The base classes for the `streamdq.formats` entry point, and the look-up of a format by name."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, override

from pydantic import Field, model_validator

from streamdq.core.errors import ConfigError
from streamdq.core.formats.base import Format
from streamdq.core.settings import RelativePath, Settings, prefix_config_errors
from streamdq.formats.binary import InvalidSchemaError
from streamdq.formats.framed import FramedJsonFormat, PayloadFormatResolver, RegistryFramedFormat
from streamdq.formats.schemas import SchemaFetcher, WriterSchema
from streamdq.infra import plugins
from streamdq.infra.connections import Connections
from streamdq.infra.files import read_bytes
from streamdq.infra.registry import RegistryClient

MAX_SCHEMA_BYTES = 5_000_000


class FormatSettings(Settings, ABC):
    """The keys other than `type` in a topology's `format`, as pydantic fields. Validation must not use a service."""

    @abstractmethod
    def open(self, connections: Connections) -> Format:
        """Return a `Format` with these settings. It may be called more than once.

        It must not connect to a service. The format connects while decoding, and raises `Unavailable` on failure, so
        that an outage at startup is retried like any other.
        """


class SchemaFormatSettings(FormatSettings):
    """A format whose records cannot be read without a schema, from the registry or from a file."""

    schema_type: ClassVar[str]  # as the registry names it

    schema_file: RelativePath | None = Field(None, alias="schema")
    """The schema with which every record was written, for a topic that has no registry."""
    framing: Literal["none", "registry"] | None = None
    """Defaults to `none` if `schema` is set, and otherwise to `registry`."""

    _schema_file_format: Format | None = None

    @abstractmethod
    def from_file(self, file: Path) -> Format:
        """Return the format for unframed records written with the schema in `file`. Raises `InvalidSchemaError`."""

    @abstractmethod
    def from_registry(self, schema: WriterSchema) -> PayloadFormatResolver:
        """Compile `schema` to a function from message indexes to the payload's format. Raises `InvalidSchemaError`."""

    @model_validator(mode="after")
    def _load_schema(self) -> Self:
        if self.schema_file is None:
            if self.framing == "none":
                raise ConfigError("records without framing need a `schema` file", ("framing",))
        elif self.framing == "registry":
            raise ConfigError("cannot be set with `framing: registry`, which uses the registry's schemas", ("schema",))
        else:
            try:
                self._schema_file_format = self.from_file(self.schema_file)
            except InvalidSchemaError as error:
                raise ConfigError(f"{self.schema_file}: {error}", ("schema",)) from None
        return self

    @override
    def open(self, connections: Connections) -> Format:
        if self._schema_file_format is not None:
            return self._schema_file_format
        return create_registry_framed_format(connections, self.schema_type, self.from_registry)


def parse_format_settings(data: Any, base_directory: Path) -> FormatSettings:
    """Validate `data` and any schema file that it names relative to `base_directory`, without using a service.

    `data` is a name such as `avro`, or a mapping of `type` and that format's settings.
    """
    settings = dict(data) if isinstance(data, dict) else {"type": data}
    name = settings.pop("type", None)
    if not isinstance(name, str):
        format_names = ", ".join(plugins.list_plugin_names("format"))
        raise ConfigError(f"must be one of {format_names}, or a mapping with that as its `type`")
    settings_class = plugins.load_plugin("format", name)
    if not (isinstance(settings_class, type) and issubclass(settings_class, FormatSettings)):
        raise ConfigError(f"the format '{name}' is installed but is not a subclass of FormatSettings")
    with prefix_config_errors():
        return settings_class.model_validate(settings, context={"base_directory": base_directory})


def create_registry_framed_format(
    connections: Connections, schema_type: str, compile_schema: Callable[[WriterSchema], PayloadFormatResolver]
) -> Format:
    is_protobuf = schema_type == "PROTOBUF"
    query = {"format": "serialized"} if is_protobuf else {}  # descriptors, instead of text that would need compiling
    schema_fetcher = SchemaFetcher(RegistryClient(connections.registry_properties()), schema_type, query)
    format_class = FramedJsonFormat if schema_type == "JSON" else RegistryFramedFormat
    return format_class(schema_fetcher, compile_schema, has_message_indexes=is_protobuf)


def read_schema_file(file: Path) -> bytes:
    try:
        return read_bytes(file, MAX_SCHEMA_BYTES)
    except OSError as error:
        raise InvalidSchemaError(error.strerror) from None
