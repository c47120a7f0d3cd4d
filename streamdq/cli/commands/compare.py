from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from streamdq.cli.options import (
    add_connection_options,
    json_option,
    parse_duration_option,
    parse_ratio_option,
    parse_time_option,
)
from streamdq.cli.progress import show_progress_bar
from streamdq.cli.source_options import add_source_options, load_rules_or_topology, sensitive_rules_option
from streamdq.infra.clock import get_now_ms
from streamdq.infra.connections import Connections

if TYPE_CHECKING:
    from streamdq.analysis.compare.sources import Comparison
    from streamdq.sources import SourceOptions


@click.command()
@click.argument("a")
@click.argument("b")
@click.argument("source", required=False)
@click.option("--key", multiple=True, metavar="FIELD", help="Pair records by this field, or by $key. Repeatable.")
@click.option("--ignore", multiple=True, metavar="FIELD", help="Exclude this field from the comparison. Repeatable.")
@click.option("--tolerance", type=parse_ratio_option, metavar="RATIO", help="Allowed change in rates. [default: 5%]")
@click.option(
    "--count-tolerance",
    type=parse_ratio_option,
    metavar="RATIO",
    help="Allowed change in the record count. [default: 0; for periods, --tolerance]",
)
@click.option(
    "--examples", type=click.IntRange(0, 10_000), default=3, metavar="N", help="Examples per category. [default: 3]"
)
@click.option("--earlier", type=parse_duration_option, metavar="DURATION", help="Topic: A is this much earlier than B.")
@click.option("--a-since", type=parse_time_option, metavar="TIME", help="Replaces --since for A.")
@click.option("--a-until", type=parse_time_option, metavar="TIME", help="Replaces --until for A.")
@click.option("--a-format", metavar="NAME", help="Replaces --format for A.")
@click.option("--a-schema", type=Path, metavar="FILE", help="Replaces --schema for A.")
@sensitive_rules_option
@json_option
@add_source_options
@add_connection_options
def compare(
    a: str,
    b: str,
    source: str | None,
    examples: int,
    as_json: bool,
    source_options: SourceOptions,
    connections: Connections,
    **flags: Any,
) -> int:
    """Show how two sources or two periods differ, or what a change of rules would reject.

    \b
    streamdq compare old.csv new.jsonl --key id
    streamdq compare kafka:ads kafka:ads --last 1h --earlier 1d
    streamdq compare old-rules.yaml new-rules.yaml kafka:ads --last 1d

    Exit status: 1 if the sources differ, or if the new rules reject a record that the old rules accept.
    """
    from streamdq.analysis.compare.rules import compare_rules
    from streamdq.cli import output
    from streamdq.cli.views.compare import print_comparison, print_rule_change
    from streamdq.sources import open_source

    if source is None:
        comparison = _compare_sources((a, b), examples, source_options, connections, flags)
        if as_json:
            output.print_json(comparison.to_json())
        else:
            print_comparison(comparison)
        return 1 if comparison.has_differences else 0
    for name, value in flags.items():
        if value not in (None, ()):
            raise click.UsageError(f"--{name.replace('_', '-')} is for two sources, not for two rule files")
    _, old_rules, source_options = load_rules_or_topology(Path(a), source_options, connections)
    _, new_rules, source_options = load_rules_or_topology(Path(b), source_options, connections)
    with show_progress_bar("Comparing") as on_progress:
        record_source = open_source(source, source_options, connections)
        rule_change = compare_rules(old_rules, new_rules, record_source, examples, on_progress)
    if as_json:
        output.print_json(rule_change.to_json())
    else:
        print_rule_change(rule_change)
    return 1 if rule_change.newly_rejected.record_count else 0


def _compare_sources(
    names: tuple[str, str], max_examples: int, options: SourceOptions, connections: Connections, flags: dict[str, Any]
) -> Comparison:
    from streamdq.analysis.compare.drift import Tolerance
    from streamdq.analysis.compare.records import DiffOptions
    from streamdq.analysis.compare.sources import compare_sources
    from streamdq.core.paths import Path as FieldPath
    from streamdq.core.sensitive import SensitivePaths
    from streamdq.sources import open_source

    if names == ("-", "-"):
        raise click.UsageError("only one of A and B can be standard input")
    if all(name.endswith((".yaml", ".yml")) for name in names) and not options.format:
        raise click.UsageError("two rule files need a SOURCE as the third argument")
    masked_paths = SensitivePaths()
    if flags["rules"]:
        _, rules, options = load_rules_or_topology(flags["rules"], options, connections)
        masked_paths = rules.masked_paths
    key_paths = list(map(FieldPath.from_text, flags["key"]))
    for path in key_paths:
        if path.list_path:
            raise click.UsageError(f"--key must have one value per record, but {path} lies in a list")
    sides = list(zip(names, _build_options_per_source(names, options, flags), strict=True))
    rate_tolerance = Tolerance.rate_delta if flags["tolerance"] is None else flags["tolerance"]
    count_tolerance = flags["count_tolerance"]
    if count_tolerance is None:
        compares_periods = any(flags[name] is not None for name in ("earlier", "a_since", "a_until"))
        count_tolerance = rate_tolerance if compares_periods else 0.0
    sources = [open_source(name, side_options, connections) for name, side_options in sides]
    labels = [_format_source_label(name, side_options) for name, side_options in sides]
    diff_options = DiffOptions(key_paths, list(map(FieldPath.from_text, flags["ignore"])), masked_paths, max_examples)
    with show_progress_bar("Comparing") as on_progress:
        return compare_sources(sources, labels, diff_options, Tolerance(count_tolerance, rate_tolerance), on_progress)


def _build_options_per_source(
    names: tuple[str, str], options: SourceOptions, flags: dict[str, Any]
) -> tuple[SourceOptions, SourceOptions]:
    options_a = options_b = options
    since_ms, until_ms = flags["a_since"], flags["a_until"]
    if (shift_ms := flags["earlier"]) is not None:
        if options.since is None or (since_ms, until_ms) != (None, None):
            raise click.UsageError("--earlier needs --since, or --last with a duration, and no --a-since or --a-until")
        end_ms = get_now_ms() if options.until is None else options.until
        options_a = replace(options, since=options.since - shift_ms, until=end_ms - shift_ms)
        options_b = replace(options, until=end_ms)
    elif (since_ms, until_ms) != (None, None):
        if None not in (since_ms, until_ms) and since_ms >= until_ms:
            raise click.UsageError("--a-since must be before --a-until")
        options_a = replace(options, since=since_ms, until=until_ms, last=None)
    if flags["a_format"] or flags["a_schema"]:
        options_a = replace(options_a, format=flags["a_format"], schema=flags["a_schema"])
    return _drop_inapplicable_options(options_a, *names), _drop_inapplicable_options(options_b, *reversed(names))


def _drop_inapplicable_options(options: SourceOptions, source_name: str, other_source_name: str) -> SourceOptions:
    """Return `options` without those that apply only to the source type of `other_source_name`."""
    time_range_schemes = ("kafka:", "sql:")
    if other_source_name.startswith(time_range_schemes) and not source_name.startswith(time_range_schemes):
        options = replace(options, since=None, until=None, last=None)
    if other_source_name.startswith("kafka:") and source_name.startswith("sql:"):
        options = replace(options, last=None)
    if other_source_name.startswith("sql:") and not source_name.startswith("sql:"):
        options = replace(options, query=None)
    return options


def _format_source_label(source_name: str, options: SourceOptions) -> str:
    from streamdq.analysis.profile.formatting import format_timestamp_to_second
    from streamdq.core.urls import redact_url

    label = redact_url(source_name)
    for preposition, timestamp_ms in (("from", options.since), ("until", options.until)):
        if timestamp_ms is not None:
            label += f" {preposition} {format_timestamp_to_second(timestamp_ms)}"
    return label
