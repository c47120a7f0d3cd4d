from pathlib import Path

import click

from streamdq.cli.options import json_option


@click.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=Path)
@json_option
def test(paths: tuple[Path, ...], as_json: bool) -> int:
    """Run the example records of rule files, without connecting to any service.

    A PATH is a rule file, its NAME.examples.yaml, or a directory.

    Exit status: 1 if the rules that an example fails differ from those that it lists.
    """
    from streamdq.authoring.examples import load_examples, select_example_files
    from streamdq.authoring.lint import find_yaml_files
    from streamdq.cli import output
    from streamdq.cli.views.examples import print_example_results

    suites = [load_examples(path) for path in select_example_files(find_yaml_files(paths), paths)]
    results = [result for suite in suites for result in suite.run()]
    failed_count = sum(not result["passed"] for result in results)
    if as_json:
        output.print_json({"passed": len(results) - failed_count, "failed": failed_count, "examples": results})
    else:
        print_example_results(results)
    return 1 if failed_count else 0
