import math
from pathlib import Path

import click

from streamdq.cli.signals import install_stop_signal_handlers


@click.command()
@click.option("--seconds", metavar="N", type=click.IntRange(1), help="Stop after N seconds of traffic, not at Ctrl-C.")
@click.option("--rules", multiple=True, type=Path, metavar="FILE", help="Add rules to the console's Try a record page.")
def demo(seconds: int | None, rules: tuple[Path, ...]) -> None:
    """Run a gate on generated ad impressions, with embedded Kafka and Redis."""
    is_interrupted = install_stop_signal_handlers()  # before the slow imports

    from streamdq.cli.demo.runner import run_demo

    run_demo(seconds or math.inf, rules, is_interrupted)
