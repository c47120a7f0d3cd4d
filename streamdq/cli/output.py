"""Prints results as text, tables or JSON."""

import json
from collections.abc import Sequence
from datetime import datetime
from decimal import Decimal
from typing import Any

import click
import msgspec
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from streamdq.core.decimals import mark_number, parse_float, unquote_numbers
from streamdq.core.text import escape_unprintable


def print_json(result: Any) -> None:
    """Print with `json`, since orjson and msgspec reject integers over 64 bits or file names that are not UTF-8."""
    # Timestamps become ISO 8601, and NaN and infinities, which JSON lacks, become null.
    text = unquote_numbers(json.dumps(msgspec.to_builtins(result, builtin_types=[Decimal]), default=mark_number))
    data = json.loads(text, parse_float=parse_float, parse_constant=lambda _: None)
    click.echo(unquote_numbers(json.dumps(data, indent=2, default=mark_number)))


def create_console(*, stderr: bool = False) -> Console:
    """Return a console that never interprets user data as markup."""
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def print_lines(*lines: str | Text, style: str = "", stderr: bool = False) -> None:
    """Print each line unwrapped, so that it can be copied. A `str` is escaped here, and a `Text` by the caller."""
    terminal = create_console(stderr=stderr)
    for line in lines:
        terminal.print(escape_unprintable(line) if isinstance(line, str) else line, style=style, soft_wrap=True)


def print_heading(text: str, style: str = "") -> None:
    print_lines("", text, style=f"bold {style}")


def print_table(
    headings: Sequence[str],
    rows: Sequence[Sequence[Any]],
    empty_message: str = "",
    *,
    row_styles: Sequence[str] = (),
    wrapped_column_index: int = -1,
) -> None:
    """Integer columns are right-aligned. Only the column at `wrapped_column_index` wraps."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, row_styles=row_styles)
    for index, heading in enumerate(headings):
        is_numeric = any(type(row[index]) is int for row in rows)
        table.add_column(heading, justify="right" if is_numeric else "left", no_wrap=True, overflow="fold")
    table.columns[wrapped_column_index].no_wrap = False
    for row in rows:
        table.add_row(*map(_format_cell, row))
    terminal = create_console()
    if not terminal.is_terminal:  # a pipe has no width, and grep needs whole lines
        terminal.width = 1000
    terminal.print(table if rows else empty_message)


def _format_cell(value: Any) -> str:
    if isinstance(value, datetime):
        return f"{value:%Y-%m-%d %H:%M:%S}Z"
    if type(value) is int:
        return f"{value:,}"
    return "" if value is None else escape_unprintable(str(value))
