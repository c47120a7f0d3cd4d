"""Runs commands and the gate's router in the test process, because a worker takes seconds to start."""

import json
from contextlib import closing

from click.testing import CliRunner
from confluent_kafka import Consumer

from streamdq.cli import streamdq
from streamdq.config.topology import load_topology
from streamdq.core.batch import Batch
from streamdq.core.engine import Engine
from streamdq.infra.connections import Connections
from streamdq.infra.kafka.cluster import Cluster, to_topic_offsets
from streamdq.infra.kafka.outputs import open_outputs
from streamdq.infra.kafka.router import Router
from streamdq.infra.kafka.writer import send_batch
from streamdq.quarantine import QuarantineReader, Selection

_RECORD_ATTRIBUTES = ("value", "offset", "partition", "timestamp", "key", "headers")


def build_source_batch(topic, sent_records):
    values, *metadata_columns = ([getattr(record, name) for record in sent_records] for name in _RECORD_ATTRIBUTES)
    return Batch(values, topic, *metadata_columns)


class QuarantineFixture:
    """A gate without a worker, with methods to fill its topics and run commands on it."""

    def __init__(self, environment, rules, **settings):
        self.broker = environment.broker
        self.gate = environment.create_gate(rules, **settings)
        self.connections = Connections(kafka=environment.broker.address, redis=environment.redis_server.url)
        self.cluster = Cluster(self.connections)

    @property
    def topology(self):
        return load_topology(self.gate.topology_path, self.connections)

    @property
    def engine(self):
        return Engine(self.topology.rules, self.topology.format.open(self.connections))

    def create_reader(self):
        return QuarantineReader(self.cluster, self.topology, self.engine, Selection())

    def process_records(self, records, dropped_indices=()):
        """Send, route and commit `records`. Those at `dropped_indices` are written to neither output topic."""
        sent_records = self.gate.send(records)
        self.route_records([record for index, record in enumerate(sent_records) if index not in dropped_indices])
        self.commit_offsets()
        return sent_records

    def commit_offsets(self):
        offsets = to_topic_offsets(self.gate.source, self.broker.get_end_offsets(self.gate.source))
        with closing(Consumer({"bootstrap.servers": self.broker.address, "group.id": self.gate.group})) as consumer:
            consumer.commit(offsets=offsets, asynchronous=False)

    def route_records(self, sent_records):
        gate, engine, source = self.gate, self.engine, self.cluster.get_topic(self.gate.source)
        router = Router(gate.name, source, *open_outputs(self.cluster, source, gate.clean, gate.quarantine))
        verdicts = engine.evaluate_batch(build_source_batch(gate.source, sent_records))
        for batch in router.route_records(verdicts, engine.rules.fingerprint):
            send_batch(self.cluster, batch)

    def run(self, command, *options):
        """Run a CLI command on the gate. Return its exit status and stdout, and keep its stderr in `self.stderr`."""
        arguments = [*command.split(), str(self.gate.topology_path), *map(str, options)]
        variables = {"STREAMDQ_KAFKA": self.connections.kafka, "STREAMDQ_REDIS": self.connections.redis}
        result = CliRunner().invoke(streamdq, arguments, env=variables, standalone_mode=False, catch_exceptions=False)
        self.stderr = result.stderr
        return result.return_value or 0, result.stdout

    def run_json(self, command, *options):
        return json.loads(self.run(command, *options, "--json")[1])

    def delete_records_before(self, topic, offset):
        """Simulate retention on partition 0 of `topic`."""
        for future in self.broker._admin.delete_records(to_topic_offsets(topic, {0: offset})).values():
            future.result()
