"""Writes cli.md from the help of the commands. `make docs` runs it."""

import inspect
from collections.abc import Iterator
from pathlib import Path

import click

from streamdq.cli import streamdq

PAGE_PATH = Path(__file__).with_name("cli.md")
EXIT_STATUS_PREFIX = "Exit status: "
INTRODUCTION = """\
# Command reference

`make docs` generates this page from `--help`.

## Exit codes

Every command exits with 0 on success. It exits with 2, and prints one line to standard error, if an error stopped it.
The table lists the other cases.
"""


def iter_contexts(context: click.Context) -> Iterator[click.Context]:
    """Yield a context for each command below `context`, in alphabetical order."""
    for name, command in sorted(context.command.commands.items()):
        child = click.Context(command, context, name, terminal_width=116, max_content_width=116)
        yield from iter_contexts(child) if isinstance(command, click.Group) else [child]


def format_summary_row(context: click.Context) -> str:
    name = context.command_path.removeprefix("streamdq ")
    exit_status = " ".join(inspect.cleandoc(context.command.help).partition(EXIT_STATUS_PREFIX)[2].split())
    summary = context.command.get_short_help_str(limit=200)
    return f"| [`{name}`](#{name.replace(' ', '-')}) | {summary} | {exit_status} |"


def render_page() -> str:
    contexts = list(iter_contexts(click.Context(streamdq, info_name="streamdq", help_option_names=[])))
    lines = [INTRODUCTION, "| Command | Purpose | Other exit codes |", "|---|---|---|"]
    lines += map(format_summary_row, contexts)
    for context in contexts:
        lines.append(f"\n## {context.command_path.removeprefix('streamdq ')}\n\n```text\n{context.get_help()}\n```")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(), "utf-8")
