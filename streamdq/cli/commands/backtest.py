from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from streamdq.cli.options import add_connection_options, json_option
from streamdq.cli.progress import show_progress_bar
from streamdq.cli.source_options import add_source_options, load_rules_or_topology
from streamdq.infra.connections import Connections

if TYPE_CHECKING:
    from streamdq.core.batch import Batch
    from streamdq.sources import SourceOptions


@click.command()
@click.argument("rules", type=Path)
@click.argument("source")
@json_option
@add_source_options
@add_connection_options
def backtest(rules: Path, source: str, as_json: bool, source_options: SourceOptions, connections: Connections) -> None:
    """Run monitors over historical records, and show the incidents that they would have opened.

    RULES is a rule file or a topology file. SOURCE is any source that check accepts. Its records may be in any order.
    """
    from streamdq.analysis.backtest.runner import backtest_monitors
    from streamdq.cli import output
    from streamdq.cli.views.backtest import print_backtest, print_caveats
    from streamdq.core.engine import Engine
    from streamdq.sources import open_source

    gate_name, rule_set, source_options = load_rules_or_topology(rules, source_options, connections)
    record_source = open_source(source, source_options, connections)
    with show_progress_bar("Backtesting") as on_progress:  # reading fills the first half, and evaluation the second

        def iter_batches() -> Iterator[Batch]:
            for batch in record_source.batches(rule_set):
                yield batch
                on_progress(50 * record_source.done // record_source.total if record_source.total else 0, 100)

        engine = Engine(rule_set, record_source.format)
        result = backtest_monitors(engine, iter_batches(), gate_name, lambda ratio: on_progress(50 + 50 * ratio, 100))
    if as_json:
        output.print_json({"incidents": result.incidents, "alerts": result.alerts, "records": result.record_count})
    else:
        print_backtest(result)
    print_caveats(result)
