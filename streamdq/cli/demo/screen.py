"""The live view, rendered for the current terminal size on each update."""

import time
from datetime import timedelta

from rich import box
from rich.console import ConsoleDimensions, RenderableType
from rich.layout import Layout
from rich.panel import Panel
from rich.table import Column, Table
from rich.text import Text

from streamdq.cli.demo.environment import DemoEnvironment
from streamdq.cli.demo.metrics_snapshot import MetricsSnapshot, Rates

# Widths in columns.
_NARROW_WIDTH = 80  # below this, details are omitted
_MEDIUM_WIDTH = 110  # from this, a rule and its reason have a column each
_WIDE_WIDTH = 180  # from this, the rules and quarantine panels are side by side
_RULES_WIDTH = 70
_BAR_WIDTH = 12

_PANEL_FRAME_LINES = 3  # the border and a row of headings
_DEFAULT_BORDER_COLOUR = "bright_black"


def render_screen(demo: DemoEnvironment, size: ConsoleDimensions) -> Layout:
    is_narrow = size.width < _NARROW_WIDTH
    tile_lines = 6 if is_narrow else 4
    available_lines = size.height - tile_lines - 4  # less the header, the clicks, the incident and the footer
    quarantine_panel = _render_quarantine_panel(demo, available_lines, size.width)
    snapshot = demo.metrics.latest
    body = Layout()
    if size.width >= _WIDE_WIDTH:
        rules_panel = _render_rules_panel(snapshot, available_lines - _PANEL_FRAME_LINES, is_narrow)
        body.split_row(Layout(rules_panel, size=_RULES_WIDTH), quarantine_panel)
    else:
        row_count = max(min(len(snapshot.get_failing_rules()), available_lines // 2 - _PANEL_FRAME_LINES), 1)
        rules_panel = _render_rules_panel(snapshot, row_count, is_narrow)
        body.split_column(Layout(rules_panel, size=row_count + _PANEL_FRAME_LINES), quarantine_panel)
    console_link = Text.assemble(" Console: ", (f"http://{demo.worker.address}/", "bold cyan"))
    screen = Layout()
    screen.split_column(
        Layout(_render_header(demo, is_narrow), size=1),
        Layout(_render_tiles(snapshot, demo.metrics.compute_rates(), is_narrow), size=tile_lines),
        Layout(_render_incident(demo), size=1),
        Layout(Text(f" {demo.describe_clicks()}", no_wrap=True, overflow="ellipsis"), size=1),
        body,
        Layout(_render_justified_line(console_link, Text("Ctrl-C stops ", "dim")), size=1),
    )
    return screen


def _render_header(demo: DemoEnvironment, is_narrow: bool) -> RenderableType:
    dependencies = demo.metrics.latest.unavailable_dependencies
    state = (f"● waiting for {', '.join(dependencies)}", "yellow") if dependencies else ("● running", "green")
    description = "" if is_narrow else f"  {demo.topology.settings.source}, on embedded Kafka and Redis"
    return _render_justified_line(
        Text.assemble((" streamdq demo ", "bold reverse cyan"), description),
        Text.assemble(state, f"  {timedelta(seconds=int(demo.metrics.elapsed_seconds))} "),
    )


def _render_incident(demo: DemoEnvironment) -> RenderableType:
    if not (incidents := demo.list_incidents()):
        return Text(" No incident yet. A simulated bad release starts soon.", "dim", no_wrap=True)
    latest = incidents[-1]
    state = (" RECOVERED ", "bold reverse green") if latest.closed_at else (" INCIDENT ", "bold reverse red")
    return Text.assemble(state, f" {latest.monitor}: {latest.format_summary()}", no_wrap=True, overflow="ellipsis")


def _render_tiles(snapshot: MetricsSnapshot, rates: Rates, is_narrow: bool) -> RenderableType:
    def format_total(count: int) -> str:
        return f"{count:,} ({count / (snapshot.evaluated_count or 1):.1%})"

    tiles = [
        ("Evaluated", "cyan", f"{rates.evaluated_per_second:,.0f}/s", f"{snapshot.evaluated_count:,} records"),
        ("Clean", "green", f"{rates.clean_per_second:,.0f}/s", format_total(snapshot.clean_count)),
        ("Quarantined", "red", f"{rates.quarantined_per_second:,.0f}/s", format_total(snapshot.quarantined_count)),
        ("Mean latency", "blue", f"{rates.latency_ms:,.0f} ms", f"lag {snapshot.lag:,}"),
    ]
    if is_narrow:
        grid = Table.grid("", Column(justify="right"), Column(justify="right"), padding=(0, 2), expand=True)
        for title, colour, headline, detail in tiles:
            grid.add_row(title, Text(headline, f"bold {colour}"), detail)
        return _create_panel(grid, "Traffic")
    panels = [
        _create_panel(Text.assemble((headline, f"bold {colour}"), "\n", detail, justify="center"), title, colour)
        for title, colour, headline, detail in tiles
    ]
    grid = Table.grid(*(Column(ratio=1) for _ in panels), expand=True)
    grid.add_row(*panels)
    return grid


def _render_rules_panel(snapshot: MetricsSnapshot, max_rows: int, is_narrow: bool) -> Panel:
    failing_rules = snapshot.get_failing_rules()
    table = _create_table()
    table.add_column("Rule", no_wrap=True, ratio=1)
    for heading in ("Failed", "Rate") if is_narrow else ("Failed", "Checked", "Rate"):
        table.add_column(heading, justify="right", no_wrap=True)
    if not is_narrow:
        table.add_column(width=_BAR_WIDTH)
    for rule in failing_rules[:max_rows]:
        failed_count, checked_count = snapshot.failed_counts[rule], snapshot.checked_counts[rule]
        rate = f"{failed_count / (checked_count or 1):.2%}"
        bar = "━" * max(_BAR_WIDTH * failed_count // snapshot.failed_counts[failing_rules[0]], 1)
        details = [rate] if is_narrow else [Text(f"{checked_count:,}", "dim"), rate, Text(bar, "red")]
        table.add_row(Text(rule), f"{failed_count:,}", *details)
    limit_text = f", top {max_rows}" if max_rows < len(failing_rules) else ""
    return _create_panel(table, f"Failing rules: {len(failing_rules)} of {len(snapshot.checked_counts)}{limit_text}")


def _render_quarantine_panel(demo: DemoEnvironment, max_rows: int, width: int) -> Panel:
    is_narrow, has_rule_column = width < _NARROW_WIDTH, width >= _MEDIUM_WIDTH
    table = _create_table()
    table.show_header = not is_narrow
    if not is_narrow:
        table.add_column("Time", style="dim", no_wrap=True)
        table.add_column("Origin", style="dim", no_wrap=True)
    if has_rule_column:
        table.add_column("Rule", no_wrap=True, width=max(map(len, demo.topology.rules.names)))
    table.add_column("Reason" if has_rule_column else "Rule and reason", ratio=1)
    for record in demo.quarantine_tail.latest_records[:max_rows]:
        time_text = time.strftime("%H:%M:%S", time.localtime(record.timestamp_ms / 1000))
        origin_cells = [] if is_narrow else [time_text, record.origin.partition(":")[2]]
        for violation in record.violations:
            reason_cells = [Text.assemble((violation["rule"], "red")), Text(violation["message"])]
            table.add_row(*origin_cells, *(reason_cells if has_rule_column else [Text("  ").join(reason_cells)]))
    return _create_panel(table, "Latest in quarantine")


def _create_table() -> Table:
    return Table(box=None, expand=True, pad_edge=False, header_style="dim")


def _create_panel(content: RenderableType, title: str, colour: str = _DEFAULT_BORDER_COLOUR) -> Panel:
    heading = Text(title, "bold default" if colour == _DEFAULT_BORDER_COLOUR else "bold")
    return Panel(content, box.ROUNDED, title=heading, title_align="left", border_style=colour)


def _render_justified_line(left: Text, right: Text) -> Table:
    line = Table.grid(Column(no_wrap=True, ratio=1), Column(no_wrap=True, justify="right"), expand=True)
    line.add_row(left, right)
    return line
