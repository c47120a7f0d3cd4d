import math
from contextlib import closing

import click

from streamdq.cli.options import add_connection_options
from streamdq.cli.signals import install_stop_signal_handlers
from streamdq.core.errors import StreamdqError
from streamdq.infra.connections import Connections


@click.command()
@click.argument("topic")
@click.option("--seconds", metavar="N", type=click.IntRange(1), help="Stop after N seconds, not at Ctrl-C.")
@add_connection_options
def traffic(topic: str, seconds: int | None, connections: Connections) -> None:
    """Send the demo's generated ad impressions to TOPIC, 500 a second. A missing topic is created."""
    from streamdq.cli.demo.impressions import PARTITION_COUNT
    from streamdq.cli.demo.traffic import TrafficGenerator, iter_ticks
    from streamdq.infra.kafka.cluster import Cluster, TopicSpec

    cluster = Cluster(connections)
    if cluster.ensure_topic(TopicSpec(topic, PARTITION_COUNT)).partition_count < PARTITION_COUNT:
        raise StreamdqError(f"{topic} needs at least {PARTITION_COUNT} partitions for this traffic")
    is_interrupted = install_stop_signal_handlers()
    with closing(TrafficGenerator(cluster, topic)) as generator:
        for _ in iter_ticks(seconds or math.inf, is_interrupted):
            generator.send_due_records()
    click.echo(f"Sent {generator.sent_count:,} records to {topic}")
