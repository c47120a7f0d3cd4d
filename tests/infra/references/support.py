"""Rules, lookups and an in-process index for the tests of references."""

import json
import threading
from pathlib import Path

from streamdq.config.rules import compile_rules
from streamdq.core.batch import Batch
from streamdq.core.engine import Engine
from streamdq.core.references import Status, extract_lookups
from streamdq.formats.json.codec import JsonFormat
from streamdq.infra.clock import get_now_ms
from streamdq.infra.connections import Connections
from streamdq.infra.dependency_status import DependencyStatus
from streamdq.infra.kafka.cluster import Cluster
from streamdq.infra.kafka.group_consumer import Assignment
from streamdq.infra.references.index import ScanOptions
from streamdq.infra.references.manager import ReferenceManager
from tests.harness import Record

WITHIN_MS, WAIT_MS = 60_000, 5000


def create_rules(topic):
    exists_in = {"topic": topic, "field": "id", "within": "1m", "wait": "5s"}
    return compile_rules({"fields": {"ref": {"type": "integer", "exists_in": exists_in}}}, Path())


def build_batch(field, pairs):
    """`pairs` has the value and the timestamp of each record."""
    values = [json.dumps({field: value}).encode() for value, _ in pairs]
    return Batch(values, timestamps=[timestamp_ms for _, timestamp_ms in pairs])


def build_lookups(rules, pairs):
    verdicts = Engine(rules, JsonFormat()).evaluate_batch(build_batch("ref", pairs))
    return extract_lookups(rules.reference_rules, verdicts, get_now_ms())[0]


class IndexedTopic:
    """A topic, and the index that one worker keeps of it."""

    def __init__(self, environment, partition_count=1):
        self._broker, name = environment.broker, environment.broker.generate_unique_name()
        self.name, self.rules, self.stop_event = name, create_rules(name), threading.Event()
        self._broker.create_topic(name, partition_count, {"message.timestamp.after.max.ms": str(2**63 - 1)})
        self.cluster, redis_url = Cluster(Connections(kafka=self._broker.address)), environment.redis_server.url
        group, status = f"streamdq.{name}.gate", DependencyStatus(name)
        self._broker.create_topic(source := f"{name}.in")
        self.manager = ReferenceManager(
            group, source, self.rules, lambda _: JsonFormat(), "json", self.cluster, redis_url, status, self.stop_event
        )

    def start_indexing(self, source_partition_count=1):
        self.manager.start_indexing(Assignment([0], None), source_partition_count)

    def send(self, *pairs, partition=0, producer=None):
        records = [Record({"id": value}, timestamp=time_ms, partition=partition) for value, time_ms in pairs]
        self._broker.produce_records(self.name, records, producer)

    def find_statuses(self, *pairs, can_scan=False):
        def try_lookup():
            scan_options = ScanOptions("test", lambda: None) if can_scan else None
            return self.manager.find_statuses(build_lookups(self.rules, pairs), scan_options)

        statuses = self.manager.dependency_status.retry_until_available("test", try_lookup, lambda: False)
        return [Status(status).name for status in statuses]
