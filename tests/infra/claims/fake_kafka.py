"""An in-memory Kafka with the calls that claims make, so that a test can run thousands of steps on a real Redis."""

from collections import defaultdict
from types import SimpleNamespace
from uuid import uuid4

from streamdq.core.batch import Batch
from streamdq.infra.claims import history, rejections
from streamdq.infra.clock import get_now_ms
from streamdq.infra.kafka.cluster import Topic
from streamdq.infra.kafka.topic_config import TopicConfig
from streamdq.infra.topics import deferred, internal_topic, time_index

PARTITION_COUNT = 3


class FakeKafka:
    def __init__(self, monkeypatch):
        self._cluster_id = uuid4().hex
        self.logs = defaultdict(lambda: [[] for _ in range(PARTITION_COUNT)])  # (value, timestamp, headers)
        self.log_starts = defaultdict(lambda: dict.fromkeys(range(PARTITION_COUNT), 0))
        self.committed_offsets = dict.fromkeys(range(PARTITION_COUNT), 0)
        self.resolver_offset = 0
        self.config_entries = {}
        self.scanned_count = 0  # clean records
        for module in (history, rejections, deferred, internal_topic, time_index):
            monkeypatch.setattr(module, "scan_topic", FakeKafka.scan_topic)
        monkeypatch.setattr(internal_topic, "send_batch", FakeKafka.append_batch)

    def append_batch(self, batch):
        if not len(batch):
            return
        timestamps = batch.timestamps or [get_now_ms()] * len(batch)
        headers = batch.headers or [None] * len(batch)
        for partition, *record in zip(batch.partitions, batch.values, timestamps, headers, strict=True):
            self.logs[batch.origin][partition].append(record)

    def append_indexed_batch(self, clean_batch, index_writer):
        self.append_batch(index_writer.build_batch([clean_batch]))
        self.append_batch(clean_batch)

    def scan_topic(self, topic, ranges, scale_factor=1):
        for partition, offsets in ranges.items():
            if offsets:
                values, timestamps, headers = zip(
                    *self.logs[topic][partition][offsets.start : offsets.stop], strict=True
                )
                self.scanned_count += len(values) * (topic == "clean")
                yield Batch(
                    values, topic, offsets, [partition] * len(values), timestamps, [None] * len(values), headers
                )

    def get_cluster_id(self):
        return self._cluster_id

    def get_topic(self, name):
        return Topic(name, f"{name}-id", PARTITION_COUNT, 1)

    find_topic = get_topic

    def find_topics(self, names):
        return {name: self.get_topic(name) for name in names}

    def ensure_topic(self, spec):
        return self.get_topic(spec.name)

    def get_topic_config(self, name):
        return TopicConfig(self.config_entries)

    def get_start_offsets(self, topic):
        return dict(self.log_starts[topic.name])

    def get_end_offsets(self, topic, include_uncommitted=False, skip_failures=False):
        return dict(enumerate(map(len, self.logs[topic.name])))

    def get_max_timestamps(self, topic):
        return {key: max((record[1] for record in log), default=-1) for key, log in enumerate(self.logs[topic.name])}

    def get_offsets_for_timestamp(self, topic, timestamp_ms):
        return {
            partition: next((offset for offset, record in enumerate(log) if record[1] >= timestamp_ms), len(log))
            for partition, log in enumerate(self.logs[topic.name])
        }

    def get_committed_offsets(self, group_id, topic, require_stable=False):
        return {0: self.resolver_offset}

    def get_committed_positions(self, group_id, topic):
        return [SimpleNamespace(metadata="streamdq.topic_id=in-id")]

    def get_unprocessed_ranges(self, group_id, topic):
        return {key: range(self.committed_offsets[key], end) for key, end in self.get_end_offsets(topic).items()}
