"""The options of every command that takes a SOURCE."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from streamdq.cli.options import describe_option, group_options, parse_time_option
from streamdq.core.encodings import parse_encoding
from streamdq.infra.connections import Connections

if TYPE_CHECKING:
    from streamdq.core.ruleset import RuleSet
    from streamdq.sources import SourceOptions


def _parse_last_option(text: str) -> dict[str, int]:
    if text.isdecimal() and int(text):
        return {"last": int(text)}
    if text[-1:].islower():
        return {"since": parse_time_option(text)}
    raise ValueError("must be a number of records, such as 1000, or a duration, such as 2h")


def _parse_delimiter(text: str) -> str:
    character = "\t" if text in ("tab", r"\t") else text
    if len(character) != 1 or character in '"\r\n':
        raise ValueError("must be one character, or tab")
    return character


def _build_source_options(last: dict[str, Any] | None, null: tuple[str, ...], **values: Any) -> SourceOptions:
    from streamdq.sources import SourceOptions

    since_ms, until_ms = values["since"], values["until"]
    if last and "since" in last and (since_ms, until_ms) != (None, None):
        raise click.UsageError("--last with a duration ends now, so it cannot be combined with --since or --until")
    if None not in (since_ms, until_ms) and since_ms >= until_ms:
        raise click.UsageError("--since must be before --until")
    return SourceOptions(**values | (last or {}), nulls=null)


add_source_options = group_options(
    "source_options",
    _build_source_options,
    since=describe_option("TIME", "Topic: the start, in ISO 8601 or as an age (2h).", type=parse_time_option),
    until=describe_option("TIME", "Topic: the end, which is exclusive.", type=parse_time_option),
    last=describe_option("N|DURATION", "Topic: the newest N records, or the last 2h.", type=_parse_last_option),
    format=describe_option(
        "NAME", "File: jsonl, json, csv, tsv, parquet or avro. Topic or export: json, avro or protobuf."
    ),
    schema=describe_option("FILE", "Topic or export: the values' schema, if not in a registry.", type=Path),
    encoding=describe_option("NAME", "Text file: the encoding, such as cp1252. [default: utf-8]", type=parse_encoding),
    delimiter=describe_option("CHAR", "CSV: the delimiter character, or tab.", type=_parse_delimiter),
    header_line=describe_option("N", "CSV: the line that has the column names.", type=click.IntRange(1, 10_000)),
    decimal=describe_option(None, "CSV: the decimal separator.", type=click.Choice([".", ","])),
    date_format=describe_option("FORMAT", "CSV: the format of timestamps, such as '%d/%m/%Y %H:%M'."),
    null=describe_option("TEXT", "CSV: a cell value that means null, such as NA. Repeatable.", multiple=True),
    query=describe_option("SQL", "sql:URL: the query, which may use :since and :until."),
)
sensitive_rules_option = click.option(
    "--rules", type=Path, metavar="FILE", help="Mask the fields that this rule file or topology marks as sensitive."
)


def load_rules_or_topology(
    path: Path, source_options: SourceOptions, connections: Connections
) -> tuple[str, RuleSet, SourceOptions]:
    """Return the name and rules of a RULES argument, and `source_options` with a topology's format as the default."""
    from streamdq.config.rules import load_rules
    from streamdq.config.yaml_file import read_top_level_keys

    if not path.is_file() or "gate" not in read_top_level_keys(path):  # a pipe can be read only once
        return path.stem, load_rules(path, connections), source_options
    from streamdq.config.topology import load_topology

    topology = load_topology(path, connections)
    return topology.settings.gate, topology.rules, replace(source_options, default_format=topology.format)
