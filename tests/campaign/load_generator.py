"""Sends the workload at a steady rate, so as to finish at a given time."""

import threading
import time

from tests.campaign.bids import BidSender
from tests.campaign.workload import RecordKind
from tests.harness import get_now_ms, wait_until

_TICK_SECONDS = 0.02
_MAX_RECORDS_PER_TICK = 5000
_MAX_RECORDS_PER_SECOND = 30_000
_PRODUCER_CONFIG = {
    "compression.type": "lz4",
    "batch.size": 500_000,
    "message.max.bytes": 50_000_000,  # before compression
    "linger.ms": 20,
    "message.timeout.ms": 0,  # no timeout, so that records survive any outage
    "queue.buffering.max.messages": 300_000,
}


class LoadGenerator:
    def __init__(self, workload, broker, topic, bid_topic, registry):
        self.workload, self.records_per_second = workload, 0
        self.reserve_seconds = 0  # the rate drops so that the remaining records last at least this long
        self._topic, self._registry, self._producer = topic, registry, broker.create_producer(_PRODUCER_CONFIG)
        self.bid_sender = BidSender(broker.create_producer(_PRODUCER_CONFIG), bid_topic, workload)
        self._schema_id, self._stop_event = 0, threading.Event()
        self._produce_lock = threading.Lock()  # records must be sent in the order of their indices
        self.register_new_schema()
        self.refresh_partition_count()

    @property
    def remaining_count(self):
        return self.workload.record_count - self.workload.generated_count

    def register_new_schema(self):
        """Switch to a schema id that no worker has cached, so that decoding requires the registry."""
        schema = {"type": "object", "title": f"Impression {self._schema_id + 1}"}
        self._schema_id = self._registry.register_schema(f"{self._topic}-value", schema, "JSON")["id"]

    def refresh_partition_count(self):
        self.partition_count = len(self._producer.list_topics(self._topic, 60).topics[self._topic].partitions)
        return self.partition_count

    def stop(self):
        self._stop_event.set()

    def send_first_record(self):
        """Send record 0, which initializes the monitors' watermark."""
        self._produce_records(RecordKind.LIVE, 1)
        self._producer.flush(30)

    def send_burst(self, kind, record_count):
        """Send records of `kind` at once. They are part of the workload's record count."""
        with self._produce_lock:
            self._produce_records(kind, record_count)

    def send(self, end_time):
        """Return when all records are sent, or after `stop`."""
        due_count, last_tick_time = 0, time.monotonic()
        while self.remaining_count and not self._stop_event.wait(_TICK_SECONDS):
            now = time.monotonic()
            remaining_seconds = max(end_time - now, self.reserve_seconds, 0.1)
            self.records_per_second = min(self.remaining_count / remaining_seconds, _MAX_RECORDS_PER_SECOND)
            due_count, last_tick_time = due_count + (now - last_tick_time) * self.records_per_second, now
            if record_count := min(int(due_count), _MAX_RECORDS_PER_TICK):
                self.send_burst(RecordKind.LIVE, record_count)
                due_count -= record_count
        assert self._producer.flush(30) == 0, "records are still undelivered after a 30 s flush"
        self.bid_sender.add_final_bids()
        wait_until(self.bid_sender.is_done, "every bid is sent")

    def _produce_records(self, kind, record_count):
        producer, topic, workload = self._producer, self._topic, self.workload
        while len(producer) + record_count > _PRODUCER_CONFIG["queue.buffering.max.messages"]:
            producer.poll(0.05)
            assert not self._stop_event.is_set(), "stopped while the producer's queue was full"
        record_indices = workload.generate_records(
            kind, record_count, get_now_ms(), self.partition_count, self._schema_id
        )
        self.bid_sender.add_bids(kind, record_indices)
        partitions = workload.partitions[record_indices].tolist()
        contents = workload.iter_contents(record_indices)
        for (key, value, headers, timestamp_ms), partition in zip(contents, partitions, strict=True):
            producer.produce(topic, value, key, partition, timestamp=timestamp_ms, headers=headers)
        producer.poll(0)
