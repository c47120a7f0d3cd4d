"""The settings of the Protobuf format, which build message types from descriptors."""

import base64
import importlib
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Self, override

from pydantic import model_validator

from streamdq.core.errors import ConfigError
from streamdq.core.formats.base import Format, Undecodable
from streamdq.core.settings import RelativePath
from streamdq.formats.binary import InvalidSchemaError
from streamdq.formats.framed import MessageIndexes, PayloadFormatResolver
from streamdq.formats.schemas import WriterSchema
from streamdq.formats.settings import SchemaFormatSettings, read_schema_file
from streamdq.infra.files import read_through_snapshot

try:
    from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
    from google.protobuf.descriptor_pool import DescriptorPool
    from google.protobuf.message import DecodeError
    from google.type import date_pb2  # type: ignore[import-untyped]

    from streamdq.formats.protobuf.codec import ProtobufFormat
except ImportError:
    raise ConfigError("Protobuf needs an extra: pip install 'streamdq[protobuf]'") from None

_GOOGLE_PROTO_PATTERN = re.compile(r"(google/(?:protobuf|type)/\w+)\.proto")
_REGISTERED_SCHEMA_NAME = "registered schema"


class ProtobufSettings(SchemaFormatSettings):
    """One Protobuf message per record. A schema file is a .proto file or a descriptor set."""

    schema_type = "PROTOBUF"

    message: str | None = None
    """The full name of the records' message type. Optional if the schema file defines only one."""
    import_paths: list[RelativePath] = []
    """Directories to search for a .proto file's imports, in addition to the file's directory."""

    @model_validator(mode="after")
    def _check_file_settings(self) -> Self:
        if (self.message or self.import_paths) and not self.schema_file:
            raise ConfigError("`message` and `import_paths` require a `schema` file; framed records specify their type")
        return self

    @override
    def from_file(self, file: Path) -> Format:
        content = read_schema_file(file)
        if file.suffix == ".proto":
            content = read_through_snapshot(f"descriptors of {file}", partial(self._compile_proto_file, file))
        try:
            protos = FileDescriptorSet.FromString(content).file
            descriptor = _link_descriptors(protos[-1].name, {proto.name: proto for proto in protos})
        except DecodeError, IndexError:
            raise InvalidSchemaError("it is neither a .proto file nor a descriptor set") from None
        names = [message.full_name for message in descriptor.message_types_by_name.values()]
        message_name = self.message or (names[0] if len(names) == 1 else "")
        try:
            return ProtobufFormat(descriptor.pool.FindMessageTypeByName(message_name))
        except KeyError:
            error_message = f"must name the records' type; {file.name} has {', '.join(names)}"
            raise ConfigError(error_message, ("message",)) from None

    @override
    def from_registry(self, schema: WriterSchema) -> PayloadFormatResolver:
        texts = {**schema.references, _REGISTERED_SCHEMA_NAME: schema.text}
        try:
            protos = {name: FileDescriptorProto.FromString(base64.b64decode(text)) for name, text in texts.items()}
        except DecodeError, ValueError:
            raise InvalidSchemaError("the registry did not give it as a descriptor (format=serialized)") from None
        descriptor = _link_descriptors(_REGISTERED_SCHEMA_NAME, protos)
        return partial(_resolve_message_format, protos[_REGISTERED_SCHEMA_NAME], descriptor)

    def _compile_proto_file(self, file: Path) -> bytes:
        # Paths are absolute, so that protoc parses none as an option. The last directory contains google/type.
        directories = (*self.import_paths, file.parent, Path(date_pb2.__file__).parents[2])
        with tempfile.TemporaryDirectory() as output_directory:
            output_path = Path(output_directory, "descriptors")
            command = [sys.executable, "-Pm", "grpc_tools.protoc", *(f"-I{path.absolute()}" for path in directories)]
            command += ["--include_imports", f"-o{output_path}", str(file.absolute())]
            process = subprocess.run(command, capture_output=True)
            if process.returncode:
                raise InvalidSchemaError(process.stderr.decode(errors="replace").partition("\n")[0])
            return output_path.read_bytes()


def _resolve_message_format(proto: FileDescriptorProto, file_descriptor: Any, indexes: MessageIndexes) -> Format:
    """`indexes` refer to declaration order, which only the unlinked `proto` is guaranteed to preserve."""
    names, messages = [proto.package], proto.message_type
    for index in indexes:
        if not 0 <= index < len(messages):
            raise Undecodable("the Protobuf message indexes name no message of the schema")
        names.append(messages[index].name)
        messages = messages[index].nested_type
    return ProtobufFormat(file_descriptor.pool.FindMessageTypeByName(".".join(filter(None, names))))


def _link_descriptors(main_file_name: str, descriptors: Mapping[str, FileDescriptorProto]) -> Any:
    """Link the files in a new pool, since versions of a schema define the same names."""
    pool, added_names = DescriptorPool(), set()

    def add_file(name: str) -> None:
        if name not in added_names:
            added_names.add(name)
            descriptor = descriptors[name] if name in descriptors else _load_builtin_descriptor(name)
            descriptor.name = name
            for dependency in descriptor.dependency:
                add_file(dependency)
            pool.Add(descriptor)

    try:
        add_file(main_file_name)
        return pool.FindFileByName(main_file_name)
    except (TypeError, KeyError, RecursionError) as error:
        raise InvalidSchemaError(str(error)) from None


def _load_builtin_descriptor(name: str) -> FileDescriptorProto:
    """Load a well-known file, which registries omit from a schema's references."""
    if google_match := _GOOGLE_PROTO_PATTERN.fullmatch(name):
        with suppress(ImportError):
            module = importlib.import_module(google_match[1].replace("/", ".") + "_pb2")
            return FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
    if name == "confluent/meta.proto":  # only options, which do not affect reading
        return FileDescriptorProto()
    if name in ("confluent/type/decimal.proto", "confluent/types/decimal.proto"):
        descriptor = FileDescriptorProto(package="confluent.type", syntax="proto3")
        add_field = partial(descriptor.message_type.add(name="Decimal").field.add, label="LABEL_OPTIONAL")
        add_field(name="value", number=1, type="TYPE_BYTES")
        add_field(name="precision", number=2, type="TYPE_UINT32")
        add_field(name="scale", number=3, type="TYPE_INT32")
        return descriptor
    raise InvalidSchemaError(f"it imports {name}, which is not among its references")
