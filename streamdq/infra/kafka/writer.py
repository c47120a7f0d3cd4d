"""Produces batches and, if it is transactional, commits them atomically with their source offsets."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import wait
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import repeat
from typing import Any, Literal

from confluent_kafka import KafkaError, KafkaException, Message, Producer, TopicPartition

from streamdq.core.batch import Batch
from streamdq.core.priority import iter_yielding
from streamdq.infra.kafka.cluster import Cluster, check_replication
from streamdq.infra.threads import BACKGROUND_EXECUTOR

type Codec = Literal["lz4", "zstd"]

TRANSACTION_TIMEOUT_SECONDS = 10  # how long a killed worker's open transaction blocks readers
_FLUSH_TIMEOUT_SECONDS = 0.001  # a longer flush would poll only every 10 ms, because a success raises no event
_GRACE_SECONDS = 2  # a second wait after the deadline, which a suspended process may have missed entirely
_ABORT_TIMEOUT_SECONDS = 3
# One large record can take a batch far past its byte limit. The client must not queue copies of several such batches.
_FLUSH_BYTES = 16_000_000
_MAX_OVERSIZED_BATCH_RECORDS = 100  # measuring larger batches would slow the standard path
ANY_PARTITION = -1  # the partitioner chooses, by key
_CURRENT_TIMESTAMP = 0
_SECONDARY_ERROR_CODES = (KafkaError._STATE, KafkaError._PURGE_QUEUE, KafkaError._PURGE_INFLIGHT)

_DEFAULT_CONFIG = {
    "linger.ms": 30,  # few, large requests under a backlog; a commit does not wait for it
    "retry.backoff.ms": 5,  # a transaction often starts before the broker has finished the last
}
_REQUIRED_CONFIG = {
    "enable.idempotence": True,
    "partitioner": "murmur2_random",  # the Java client's
    "delivery.report.only.error": True,
    # The caller bounds what is in flight, and the broker decides what is too large.
    "queue.buffering.max.messages": 0,
    "queue.buffering.max.kbytes": 2**31 - 1,
    "message.max.bytes": 1_000_000_000,
}


class Writer:
    """After any error, close this writer and create a new one."""

    def __init__(
        self, cluster: Cluster, transactional_id: str | None, batch_bytes: int = 1_000_000, codec: Codec = "lz4"
    ) -> None:
        self._cluster = cluster
        self.is_transactional = transactional_id is not None
        self.delivery_failures: list[tuple[KafkaError, Message]] = []
        self._is_transaction_open = False
        default_config: dict[str, Any] = {**_DEFAULT_CONFIG, "message.timeout.ms": TRANSACTION_TIMEOUT_SECONDS * 1000}
        default_config["compression.type"] = codec
        required_config = {
            **_REQUIRED_CONFIG,
            "batch.size": batch_bytes,
            "on_delivery": lambda *delivery_report: self.delivery_failures.append(delivery_report),
        }
        if transactional_id:
            default_config["transaction.timeout.ms"] = default_config.pop("message.timeout.ms")
            # A re-bootstrap drops the known brokers, which hangs `send_offsets`. The next writer bootstraps instead.
            default_config["metadata.recovery.strategy"] = "none"
            # A hung `send_offsets` resumes only when a connection opens or closes, which an idle one then does.
            default_config["connections.max.idle.ms"] = 2 * TRANSACTION_TIMEOUT_SECONDS * 1000
            required_config["transactional.id"] = transactional_id
        self._producer = cluster.create_client(Producer, default_config, required_config)
        if self.is_transactional:
            with cluster.translate_errors(), ExitStack() as on_failure:
                on_failure.callback(self.close)
                self._producer.init_transactions(TRANSACTION_TIMEOUT_SECONDS)  # aborts this id's open transaction
                on_failure.pop_all()

    def prefetch_metadata(self, topics: Iterable[str]) -> None:
        """Fetch the metadata of `topics` now. During the first write, that can take a second.

        A transactional writer raises `StreamdqError` if a topic has too few replicas.
        """
        with self._cluster.translate_errors():
            for topic in topics:
                metadata = self._producer.list_topics(topic, TRANSACTION_TIMEOUT_SECONDS)
                if self.is_transactional:
                    for partition in metadata.topics[topic].partitions.values():
                        check_replication(topic, len(partition.replicas), len(metadata.brokers))

    def write(self, batch: Batch) -> None:
        """Enqueue `batch` for the topic `batch.origin`. By default, partition by key and use the current time."""
        if not len(batch):
            return
        none_values, timestamps = repeat(None), batch.timestamps or ()
        # The client replaces 0 with the current time, so write 1 instead.
        if timestamps and not batch.timestamp_array.all():
            timestamps = [timestamp_ms or 1 for timestamp_ms in timestamps]
        with self._translate_errors():
            self._ensure_transaction()
            # One positional call per record, with no Python loop around it: this is the gate's hottest line.
            produce_calls = map(
                self._producer.produce,
                repeat(batch.origin),
                iter_yielding(batch.values),
                batch.keys or none_values,
                batch.partitions or repeat(ANY_PARTITION),
                none_values,
                none_values,
                timestamps or repeat(_CURRENT_TIMESTAMP),
                batch.headers or none_values,
            )
            deque(produce_calls, maxlen=0)
        if len(batch) <= _MAX_OVERSIZED_BATCH_RECORDS and sum(map(len, filter(None, batch.values))) > _FLUSH_BYTES:
            self.flush()

    def send_offsets(self, offsets: list[TopicPartition], group_metadata: Any) -> None:
        """Add `offsets` to the transaction. The broker rejects them if the generation in `group_metadata` is stale."""
        with self._translate_errors():
            self._ensure_transaction()
            # Use a thread: this call ignores its timeout if the coordinator has left the cluster (librdkafka 2.16).
            arguments = offsets, group_metadata, TRANSACTION_TIMEOUT_SECONDS
            send_future = BACKGROUND_EXECUTOR.submit(lambda: self._producer.send_offsets_to_transaction(*arguments))
            deadline = time.monotonic() + TRANSACTION_TIMEOUT_SECONDS
            self._flush_until(lambda: send_future.done() or time.monotonic() > deadline)  # overlaps the two requests
            wait([send_future], deadline - time.monotonic())
            if not wait([send_future], _GRACE_SECONDS).done:
                raise KafkaException(KafkaError(KafkaError._TIMED_OUT, "the group's coordinator did not answer"))
            send_future.result()

    def flush(self) -> None:
        """Block until the brokers have acknowledged every record. Raise `Unavailable` if a delivery failed."""
        deadline = time.monotonic() + 2 * TRANSACTION_TIMEOUT_SECONDS
        with self._translate_errors():
            if not self._flush_until(lambda: time.monotonic() > deadline):
                raise KafkaException(KafkaError(KafkaError._MSG_TIMED_OUT))
            if self.delivery_failures:
                raise KafkaException(self.delivery_failures[0][0])

    def commit_transaction(self) -> None:
        if self._is_transaction_open:
            with self._cluster.translate_errors():
                self._producer.commit_transaction(TRANSACTION_TIMEOUT_SECONDS)
            self._is_transaction_open = False

    def abort_transaction(self) -> None:
        """Abort the open transaction. The writer remains usable."""
        if self._is_transaction_open:
            with self._cluster.translate_errors():
                self._producer.abort_transaction(TRANSACTION_TIMEOUT_SECONDS)
            self._is_transaction_open = False

    def close(self) -> None:
        """Abort the open transaction. If that fails, the broker aborts it after `transaction.timeout.ms`.

        Call this once. It returns within a few seconds, also during an outage.
        """
        with suppress(KafkaException):
            self._producer.poll(0)
        wait([BACKGROUND_EXECUTOR.submit(self._release_producer)], _ABORT_TIMEOUT_SECONDS + 1)

    def _release_producer(self) -> None:
        """Drop the reference, which destroys the producer as soon as no other thread is in one of its calls.

        `Producer.close` would abort without a timeout, and so block while a partition lacks in-sync replicas.
        """
        with suppress(KafkaException):
            if self._is_transaction_open:
                self._producer.abort_transaction(_ABORT_TIMEOUT_SECONDS)
        with suppress(KafkaException):
            self._producer.purge()
            self._producer.poll(0)  # frees the purged records
        del self._producer

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """A call during which the transaction fails raises a secondary error. The next call raises the cause."""
        with self._cluster.translate_errors():
            try:
                yield
            except KafkaException as error:
                if self._is_transaction_open and error.args[0].code() in _SECONDARY_ERROR_CODES:
                    self._producer.begin_transaction()
                raise

    def _flush_until(self, should_stop: Callable[[], bool]) -> bool:
        """Send the queued records, ignoring `linger.ms`. Return False if `should_stop` ended the wait."""
        while self._producer.flush(_FLUSH_TIMEOUT_SECONDS / self._cluster.scale_factor):  # each poll takes the GIL
            if should_stop():
                return False
        return True

    def _ensure_transaction(self) -> None:
        if self.is_transactional and not self._is_transaction_open:
            self._producer.begin_transaction()
            self._is_transaction_open = True


def send_batch(cluster: Cluster, batch: Batch) -> None:
    """Write a few records outside any transaction, and wait until the brokers have acknowledged them."""
    with closing(Writer(cluster, None)) as writer:
        writer.prefetch_metadata([batch.origin])
        writer.write(batch)
        writer.flush()
