from pathlib import Path
from typing import TYPE_CHECKING

import click

from streamdq.cli.options import add_connection_options
from streamdq.cli.progress import show_progress_bar
from streamdq.cli.source_options import add_source_options
from streamdq.infra.connections import Connections

if TYPE_CHECKING:
    from streamdq.analysis.suggest.draft import Draft
    from streamdq.sources import SourceOptions


@click.command()
@click.argument("source")
@click.option(
    "--from",
    "origin",
    type=click.Choice(["data", "avro-schema", "json-schema", "odcs"]),
    help="The type of SOURCE. [default: detected from its name and content]",
)
@click.option("--table", metavar="NAME", help="Contract: the table or topic to use. [default: the first]")
@click.option("--all-fields", is_flag=True, help="Data: also draft rules for every optional or rare field.")
@click.option("--sensitive", multiple=True, metavar="PATH", help="Mark a field sensitive; omit its values. Repeatable.")
@click.option("--unmask", is_flag=True, help="Also quote values that look like secrets or personal data.")
@add_source_options
@add_connection_options
def suggest(
    source: str,
    origin: str | None,
    table: str | None,
    all_fields: bool,
    sensitive: tuple[str, ...],
    unmask: bool,
    source_options: SourceOptions,
    connections: Connections,
) -> None:
    """Draft a rule file, and print it to standard output.

    SOURCE is data: a file, a quoted glob, - for standard input, or kafka:TOPIC. Or it is an Avro schema, a JSON Schema
    or an Open Data Contract Standard contract. A rule inferred from data has its evidence in a comment, and an
    uncertain rule only warns.
    """
    from streamdq.analysis.suggest.schemas import build_draft_from_schema, detect_schema_type
    from streamdq.analysis.suggest.writer import render_yaml

    origin = origin or (None if source_options.format else detect_schema_type(Path(source))) or "data"
    if table is not None and origin != "odcs":
        raise click.UsageError("--table is for a data contract")
    if origin == "data":
        draft = _build_draft_from_data(source, sensitive, source_options, connections, unmask, all_fields)
    else:
        draft = build_draft_from_schema(Path("/dev/stdin" if source == "-" else source), origin, table)
    for path in sensitive:
        draft.mark_sensitive(path)
    click.echo(render_yaml(draft).encode(), nl=False)


def _build_draft_from_data(
    source: str,
    sensitive_paths: tuple[str, ...],
    source_options: SourceOptions,
    connections: Connections,
    unmask: bool,
    all_fields: bool,
) -> Draft:
    from streamdq.analysis.profile.cases import CaseCounter
    from streamdq.analysis.profile.profiler import TOPIC_SAMPLE_SIZE, Profiler
    from streamdq.analysis.suggest.data import build_draft_from_profile
    from streamdq.config.rules import compile_rules
    from streamdq.sources import open_source

    rules = compile_rules({"fields": {path: {"sensitive": True} for path in sensitive_paths}}, Path())
    record_source = open_source(source, source_options, connections)
    label = "standard input" if source == "-" else source
    case_counter = CaseCounter()
    with show_progress_bar("Reading") as on_progress:
        profiler = Profiler(
            record_source, rules.masked_paths, hides_identifier_names=not unmask, case_counter=case_counter
        )
        profile = profiler.read_source(label, TOPIC_SAMPLE_SIZE, on_progress)
    return build_draft_from_profile(profile, case_counter.build_cases(), unmask=unmask, all_fields=all_fields)
