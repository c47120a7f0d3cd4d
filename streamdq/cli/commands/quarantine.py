"""Triage of a gate's quarantine."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from streamdq.cli.options import (
    Callback,
    add_connection_options,
    by_option,
    describe_option,
    group_options,
    json_option,
    parse_time_option,
    reason_option,
)
from streamdq.cli.progress import show_progress_bar
from streamdq.core.errors import StreamdqError
from streamdq.core.text import format_count
from streamdq.infra.connections import Connections

if TYPE_CHECKING:
    from streamdq.quarantine import QuarantineReader, Selection


def _build_selection(rule: tuple[str, ...], position: tuple[str, ...], **filters: Any) -> Selection:
    from streamdq.quarantine import Selection

    return Selection(rules=rule, positions=position, **filters)


add_selection_options = group_options(
    "selection",
    _build_selection,
    rule=describe_option("NAME", "Records that failed this rule. Repeat it to match any of several.", multiple=True),
    since=describe_option("TIME", "Records quarantined from this time (ISO 8601) or age (2h).", type=parse_time_option),
    until=describe_option("TIME", "Records quarantined before this time.", type=parse_time_option),
    where=describe_option("SQL", "Records for which this is true, such as \"currency = 'usd'\"."),
    position=describe_option("TOPIC:P:OFFSET", "The record at this source or quarantine position.", multiple=True),
)
_unmask_option = click.option("--unmask", is_flag=True, help="Do not mask sensitive values.")


@click.group()
def quarantine() -> None:
    """Triage a gate's open records: those that are neither released nor discarded.

    Each command takes the gate's TOPOLOGY file.
    """


def _register_triage_command(command: Callback) -> click.Command:
    """Register a subcommand of `quarantine`, and add the parameters that it passes on to `_open_reader`."""
    command = add_selection_options(add_connection_options(command))
    return quarantine.command()(click.argument("topology", type=Path)(command))


@contextmanager
def _open_reader(topology: Path, connections: Connections, selection: Selection) -> Iterator[QuarantineReader]:
    from streamdq.config.topology import load_topology
    from streamdq.core.engine import Engine
    from streamdq.infra.kafka.cluster import Cluster
    from streamdq.quarantine import QuarantineReader
    from streamdq.quarantine.masking import SensitiveFieldError

    loaded_topology = load_topology(topology, connections)
    engine = Engine(loaded_topology.rules, loaded_topology.format.open(connections))
    try:
        with show_progress_bar("Reading the quarantine") as on_progress:
            yield QuarantineReader(Cluster(connections), loaded_topology, engine, selection, on_progress)
    except SensitiveFieldError as error:
        raise StreamdqError(f"{error} without --unmask") from None


@_register_triage_command
@click.option("--by", multiple=True, metavar="FIELD", help="Also group by a field, '$key' or '$headers.NAME'.")
@click.option("--top", default=10, show_default=True, type=click.IntRange(1), help="Groups to list for each --by.")
@_unmask_option
@json_option
def summary(by: tuple[str, ...], top: int, unmask: bool, as_json: bool, **reader_arguments: Any) -> None:
    """Count open records by rule and by field, with their ages."""
    from streamdq.cli import output
    from streamdq.cli.views.quarantine import print_summary
    from streamdq.quarantine.summary import summarize_quarantine

    with _open_reader(**reader_arguments) as reader:
        result = summarize_quarantine(reader, by=by, top=top, unmask=unmask)
    if as_json:
        output.print_json(result)
    else:
        print_summary(result)


@_register_triage_command
@click.option("--limit", default=10, show_default=True, type=click.IntRange(1, 1000), help="Records to print.")
@_unmask_option
@json_option
def show(limit: int, unmask: bool, as_json: bool, **reader_arguments: Any) -> None:
    """Print open records, decoded, with their violations."""
    from streamdq.cli import output
    from streamdq.cli.views.quarantine import print_page
    from streamdq.quarantine.pagination import read_page

    with _open_reader(**reader_arguments) as reader:
        page = read_page(reader, limit=limit, unmask=unmask)
    if as_json:
        output.print_json(page)
    else:
        print_page(page)


@_register_triage_command
@click.option("-o", "--output", "path", default="-", metavar="FILE", help="Output file. [default: standard output]")
@_unmask_option
@json_option
def export(path: str, unmask: bool, as_json: bool, **reader_arguments: Any) -> None:
    """Write open records as JSON Lines that 'streamdq check' reads. With -o, --json prints their count."""
    from streamdq.cli import output
    from streamdq.quarantine.export import export_records

    if as_json and path == "-":
        raise click.UsageError("--json needs -o FILE, since the records would also go to standard output")
    # Open the file lazily, so that a rejected command does not truncate an earlier export.
    with click.open_file(path, "wb", lazy=True) as output_file, _open_reader(**reader_arguments) as reader:
        result = export_records(reader, lambda lines: output_file.write(lines), unmask=unmask)
        output_file.flush()  # also truncates the file if no record was selected
    if as_json:
        output.print_json(result)
    else:
        output.print_lines(f"Exported {format_count(result.records, 'record')}.", *result.notes, stderr=True)


@_register_triage_command
@reason_option
@by_option
@click.option("--all", "discard_all", is_flag=True, help="Discard every open record.")
@click.option("--dry-run", is_flag=True, help="Count the selected records without discarding them.")
@json_option
def discard(reason: str, by: str, discard_all: bool, dry_run: bool, as_json: bool, **reader_arguments: Any) -> None:
    """Close records permanently, without releasing them. This stops any replay that is running for the gate."""
    from streamdq.cli import output
    from streamdq.quarantine import Selection
    from streamdq.quarantine.discard import discard_records

    if discard_all != (reader_arguments["selection"] == Selection()):
        raise click.UsageError("specify either --all, or any of --rule, --since, --until, --where and --position")
    with _open_reader(**reader_arguments) as reader:
        result = discard_records(reader, by=by, reason=reason, dry_run=dry_run)
    if as_json:
        output.print_json(result)
    else:
        verb = "Would discard" if dry_run else "Discarded"
        output.print_lines(f"{verb} {format_count(result.discarded, 'record')}.", *result.notes)
