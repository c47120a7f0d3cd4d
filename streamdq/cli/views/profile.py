"""A profile in the terminal."""

from collections.abc import Iterator
from math import ceil

from rich.cells import cell_len
from rich.text import Text

from streamdq.analysis.profile import Distribution, FieldProfile, Profile, formatting
from streamdq.analysis.profile.formatting import Measure
from streamdq.cli import output
from streamdq.core.text import escape_unprintable

_SPARKLINE_BLOCKS = " ▁▂▃▄▅▆▇█"
_ROW_FORMAT = "{}  {:<14} {:>7} {:>7} {:>11}"
_MAX_NAME_WIDTH = 40
_MAX_TOP_VALUES = 5


def print_profile(profile: Profile) -> None:
    lines = [Text(escape_unprintable(profile.source), style="bold")]
    lines += [Text(f"  {name}: {text}") for name, text in formatting.summarize_source(profile)]
    lines += [_render_measure("  ", measure) for measure in formatting.get_source_measures(profile)]
    lines += [Text(f"  {notice}", style="yellow") for notice in formatting.format_warnings(profile)]
    fields = {escape_unprintable(name): field for name, field in (profile.fields | profile.envelope).items()}
    width = min(max(map(cell_len, ["Field", *fields])), _MAX_NAME_WIDTH)
    if fields:
        header = _ROW_FORMAT.format("Field".ljust(width), "Type", "Missing", "Null", "Distinct")
        lines += [Text(), Text(header, style="underline")]
    for name, field in fields.items():
        padded_name = name + " " * (width - cell_len(name))
        rates = [formatting.format_percent(rate) if rate else "-" for rate in (field.missing_rate, field.null_rate)]
        distinct_count = formatting.format_distinct_count(field) or "-"
        row = Text(_ROW_FORMAT.format(padded_name, formatting.format_type_name(field), *rates, distinct_count))
        row.stylize("bold", 0, len(name))
        lines += [row, *_render_field_details(field)]
    output.print_lines(*lines)


def _render_field_details(field: FieldProfile) -> Iterator[Text]:
    if len(field.types) > 1:
        style = "yellow" if field.type_mismatch_count else "dim"
        yield Text(f"    Types: {formatting.format_type_counts(field)}", style=style)
    if note := formatting.get_omission_reason(field):
        yield Text(f"    {note}", style="dim")
    if not 0 < field.distinct <= _MAX_TOP_VALUES:  # a range is redundant if all values are listed
        yield from (_render_measure("    ", measure) for measure in formatting.get_field_measures(field))
    yield from (Text(f"    {name}: {text}") for name, text in formatting.describe_ordering(field))
    if formatting.should_show_top_values(field):
        top_values = [
            f"{formatting.format_value(value, 80)} {formatting.format_percent(count / field.present_count)}"
            for value, count in field.top[: 2 if len(str(field.top[0][0])) > 24 else _MAX_TOP_VALUES]
        ]
        yield Text(f"    Top: {', '.join(top_values)}", style="dim")
    elif field.top and field.type == "string":
        yield Text(f"    Such as: {formatting.format_value(field.top[0][0], 60)}", style="dim")


def _render_measure(indent: str, measure: Measure) -> Text:
    line, distribution = Text(f"{indent}{measure.name}: {measure.formatted_range}"), measure.distribution
    if distribution.min < distribution.max:
        if measure.formatter is not formatting.format_timestamp_to_second:
            line.append(f" ({measure.format_percentiles(5, 50, 95)})")
        line.append(f"  {_render_sparkline(distribution)}", style="cyan")
    return line


def _render_sparkline(distribution: Distribution) -> str:
    max_count = max(bucket.value_count for bucket in distribution.histogram)
    return "".join(_SPARKLINE_BLOCKS[ceil(8 * bucket.value_count / max_count)] for bucket in distribution.histogram)
