from pathlib import Path
from typing import Any

import click

from streamdq.cli.commands.quarantine import add_selection_options
from streamdq.cli.options import add_connection_options, by_option, json_option
from streamdq.cli.progress import show_progress_bar
from streamdq.infra.connections import Connections


@click.command("replay")
@click.argument("topology", type=Path)
@add_selection_options
@click.option(
    "--fix",
    "fixes",
    multiple=True,
    metavar="SQL|FILE.py:FUNCTION",
    help='Apply this fix before evaluation, such as "currency = upper(currency)". Repeatable.',
)
@click.option("--dry-run", is_flag=True, help="Count and show examples, but change nothing.")
@click.option("--waive", multiple=True, metavar="RULE", help="Ignore this rule. Needs --reason. Repeatable.")
@click.option("--allow-duplicates", is_flag=True, help="Confirm that --waive may name a uniqueness rule.")
@click.option(
    "--allow-different-rules", is_flag=True, help="Confirm that the rules may differ from the gate's. Needs --reason."
)
@click.option("--rate", type=click.IntRange(1), metavar="N", help="Release at most this many records a second.")
@click.option("--reason", metavar="TEXT", help="The reason to record in the ledger.")
@by_option
@json_option
@add_connection_options
def replay_records(topology: Path, as_json: bool, connections: Connections, **request: Any) -> None:
    """Evaluate open records against the current rules, and release those that pass to the clean topic.

    No record is released twice, even if the command is repeated after a crash.
    """
    from streamdq.cli import output
    from streamdq.cli.views.replay import print_replay_result
    from streamdq.config.topology import load_topology
    from streamdq.replay import Progress, Request, replay

    with show_progress_bar("Starting") as update_progress:

        def on_progress(progress: Progress) -> None:
            update_progress(progress.done, progress.total, progress.stage.capitalize())

        result = replay(load_topology(topology, connections), connections, Request(**request), on_progress)
    if as_json:
        output.print_json(result)
    else:
        print_replay_result(result, has_fixes=bool(request["fixes"]))
