"""Selects and opens the source for a SOURCE argument."""

import re
from pathlib import Path

from streamdq.core.errors import StreamdqError
from streamdq.core.urls import redact_url
from streamdq.infra import plugins
from streamdq.infra.connections import Connections
from streamdq.sources.base import Source, SourceOptions
from streamdq.sources.envelope import is_envelope
from streamdq.sources.files import FileSource, Input, find_inputs

_FORMATS_BY_MAGIC_BYTES = {b"PAR1": "parquet", b"Obj\x01": "avro"}
_SUFFIX_ALIASES = {"jsonl": "json", "ndjson": "json", "tab": "tsv"}
_SOURCES_WITHOUT_SUFFIX = ("kafka", "sql", "export")  # never selected by a file suffix
_UNSUPPORTED_ARCHIVE_MAGIC_BYTES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh91AY")


def open_source(source_spec: str, options: SourceOptions, connections: Connections) -> Source:
    """Open a file, a glob, `-` for standard input, or `NAME:LOCATION`, such as `kafka:TOPIC`."""
    name, colon, location = source_spec.partition(":")
    if "://" in source_spec and name not in plugins.list_plugin_names("source"):
        raise StreamdqError(f"cannot read {redact_url(source_spec)}; a source is a file, kafka:TOPIC or sql:URL")
    if options.query and name != "sql":
        raise StreamdqError("--query requires a source of sql:URL")
    if colon and name in plugins.list_plugin_names("source") and not Path(source_spec).exists():
        source: Source = plugins.load_plugin("source", name).open(location, options, connections)
        return source
    return open_files(source_spec, find_inputs(source_spec, options), options, connections)


def open_files(pattern: str, inputs: list[Input], options: SourceOptions, connections: Connections) -> Source:
    non_empty_inputs = [file for file in inputs if file.head.strip()] or inputs
    file_names_by_format = {_detect_format(file, options): file.name for file in non_empty_inputs}
    if len(file_names_by_format) > 1:
        formats = " and ".join(f"{name} ({file_name})" for name, file_name in file_names_by_format.items())
        raise StreamdqError(f"{pattern} matches {formats}; read one format at a time")
    [format_name] = file_names_by_format
    source_class = plugins.load_plugin("source", format_name)
    if not issubclass(source_class, FileSource):
        raise StreamdqError(f"{format_name} is not a file format; give another with --format")
    source: FileSource = source_class(inputs, options, connections)
    return source


def _detect_format(file: Input, options: SourceOptions) -> str:
    # For an export, --format applies to the values. jsonl is not a value format, so it selects the raw lines.
    if options.format != "jsonl" and file.first_line.startswith(b"{") and is_envelope(file.first_line):
        return "export"
    if options.format:
        return options.format
    if magic_format := _FORMATS_BY_MAGIC_BYTES.get(file.head[:4]):
        return magic_format
    if file.head.startswith(_UNSUPPORTED_ARCHIVE_MAGIC_BYTES):
        raise StreamdqError(f"{file.name}: a workbook or an archive other than gzip; save it as CSV, or unpack it")
    suffix_format = _SUFFIX_ALIASES.get(file.suffix[1:], file.suffix[1:])
    if suffix_format in plugins.list_plugin_names("source") and suffix_format not in _SOURCES_WITHOUT_SUFFIX:
        return suffix_format
    return "json" if not file.head.strip() or re.search(rb"\A\s*\[|^\s*\{", file.head, re.MULTILINE) else "csv"
