from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

import click

from streamdq.cli.options import add_connection_options, json_option
from streamdq.cli.progress import show_progress_bar
from streamdq.cli.source_options import add_source_options, load_rules_or_topology, sensitive_rules_option
from streamdq.infra.connections import Connections

if TYPE_CHECKING:
    from streamdq.sources import SourceOptions


@click.command()
@click.argument("source")
@click.option("--html", type=Path, metavar="FILE", help="Write a self-contained HTML report with charts.")
@sensitive_rules_option
@click.option("--unmask", is_flag=True, help="Do not mask sensitive values, or those that look like secrets.")
@click.option("--all", "read_all", is_flag=True, help="Topic: read all records, not only about the newest 100,000.")
@json_option
@add_source_options
@add_connection_options
def profile(
    source: str,
    html: Path | None,
    rules: Path | None,
    unmask: bool,
    read_all: bool,
    as_json: bool,
    source_options: SourceOptions,
    connections: Connections,
) -> None:
    """Describe every field of a file or a topic. It needs no rules.

    SOURCE is a file (JSON Lines, JSON, CSV, TSV, Parquet or Avro, gzipped or not), a quoted glob, - for standard
    input, or kafka:TOPIC.
    """
    from streamdq.analysis.check.atomic_write import open_atomic, validate_output_paths
    from streamdq.analysis.profile.html_report import render_html_report
    from streamdq.analysis.profile.profiler import TOPIC_SAMPLE_SIZE, profile_source
    from streamdq.cli import output
    from streamdq.cli.views.profile import print_profile
    from streamdq.sources import open_source

    rule_set = None
    if rules:
        _, rule_set, source_options = load_rules_or_topology(rules, source_options, connections)
    record_source = open_source(source, source_options, connections)
    input_paths = [rules, source_options.schema, *(rule_set.files if rule_set else ()), *record_source.files]
    validate_output_paths([html], input_paths)
    sample_size = None if read_all else TOPIC_SAMPLE_SIZE
    with open_atomic(html) if html else nullcontext() as html_file, show_progress_bar("Profiling") as on_progress:
        result = profile_source(
            record_source, source, rules=rule_set, unmask=unmask, sample_size=sample_size, on_progress=on_progress
        )
        if html_file:
            html_file.write(render_html_report(result).encode())
    if as_json:
        output.print_json(result.as_json())
    elif html:
        output.print_lines(f"Wrote {html}: {result.records:,} records, {len(result.fields):,} fields", stderr=True)
    else:
        print_profile(result)
