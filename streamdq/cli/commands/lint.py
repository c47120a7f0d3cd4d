from pathlib import Path

import click

from streamdq.cli.options import json_option
from streamdq.core.errors import StreamdqError
from streamdq.core.text import format_count


@click.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=Path)
@json_option
def lint(paths: tuple[Path, ...], as_json: bool) -> None:
    """Check configuration files, without connecting to any service.

    A PATH is a YAML file or a directory. The first error in each file is reported. Python files that rules reference
    are imported.

    Exit status: 2 if any file has an error.
    """
    from streamdq.authoring.lint import find_yaml_files, lint_files
    from streamdq.cli import output

    results = lint_files(find_yaml_files(paths))
    errors = [result["error"] for result in results if result["error"]]
    if as_json:
        output.print_json({"files": results})
    else:
        output.print_lines(*errors, stderr=True)
    if errors:
        raise StreamdqError(f"errors in {len(errors)} of {format_count(len(results), 'file')}")
    if not as_json:
        click.echo(f"No errors in {format_count(len(results), 'file')}")
