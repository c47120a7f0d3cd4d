"""Fetches one batch in a child process, which exits if a record batch expands too far.

librdkafka has no size limit for gzip, LZ4 or Snappy, cannot be interrupted while it decompresses, and aborts if an
allocation fails. Only the end of its process stops it.
"""

import os
import pickle
import subprocess
import sys
import threading
import time
from dataclasses import replace
from typing import Any, NamedTuple

import psutil
from confluent_kafka import KafkaError, KafkaException, TopicPartition

from streamdq.infra.kafka.fetch import RETRY_CONFIG, RETRY_TIMEOUT_SECONDS, BatchBuilder, BatchConsumer, FetchResult
from streamdq.infra.processes import create_anonymous_file, describe_exit_status, start_python

MAX_GROWTH_BYTES = 160_000_000  # of resident memory; the limit on a zstd record batch, and the client's overhead
_COLLECT_SECONDS = 1
_POLL_TIMEOUT_SECONDS = 0.005
# The client requests the next record batch only after every earlier record has been polled.
_CONFIG = RETRY_CONFIG | {"fetch.queue.backoff.ms": 1}
_child_lock = threading.Lock()  # many gates must not multiply the memory of a child


class _Request(NamedTuple):
    config: dict[str, Any]
    topic: str
    partition: int
    offset: int
    leader_epoch: int | None
    scale_factor: float
    max_growth_bytes: int


def fetch_isolated(config: dict[str, Any], position: TopicPartition, scale_factor: float) -> FetchResult | None:
    """Return records from `position`, or a placeholder for one offset of an oversized record batch.

    The result is empty after a timeout. Return None if another thread has a child.
    """
    if not _child_lock.acquire(blocking=False):
        return None
    try:
        config = {name: value for name, value in config.items() if not callable(value)} | _CONFIG
        start = position.topic, position.partition, position.offset, position.leader_epoch
        return _run_child(tuple(_Request(config, *start, scale_factor, MAX_GROWTH_BYTES)))
    finally:
        _child_lock.release()


def _run_child(request_fields: tuple[Any, ...]) -> FetchResult:
    # Not a pipe, because the child's memory would keep growing while it waits for this process to read.
    with os.fdopen(create_anonymous_file(), "w+b") as response_file:
        with start_python("-m", __name__, stdin=subprocess.PIPE, stdout=response_file) as process:
            process.communicate(pickle.dumps(request_fields))  # not as arguments, because they may hold secrets
        if process.returncode:  # proves nothing about any record, so the fetch is retried
            cause = f"the child process of an isolated fetch ended with {describe_exit_status(process.returncode)}"
            raise KafkaException(KafkaError(KafkaError._FAIL, cause))
        response_file.seek(0)
        response: FetchResult | str = pickle.load(response_file)
    if isinstance(response, str):
        raise KafkaException(KafkaError(KafkaError._FAIL, response))
    return response


def _fetch_within_limit(consumer: BatchConsumer, request: _Request) -> FetchResult:
    _, topic, partition, offset, leader_epoch, scale_factor, max_growth_bytes = request
    position = TopicPartition(topic, partition, offset, "", -1 if leader_epoch is None else leader_epoch)
    consumer.assign([position])
    if leader_epoch is not None:
        consumer.seek(position)  # unlike `assign`, this validates the offset against its leader epoch
    builder, process = BatchBuilder(None), psutil.Process()
    initial_bytes, start_time = process.memory_info().rss, time.monotonic()
    while not (builder.end_offsets or builder.reset_reasons):
        is_oversized = builder.decompression_failure or process.memory_info().rss - initial_bytes > max_growth_bytes
        elapsed_seconds = time.monotonic() - start_time
        if builder.record_count:  # these records add to the growth, so only the next child can attribute it
            is_full = builder.estimate_remaining_capacity(scale_factor) <= 0
            if is_full or is_oversized or elapsed_seconds > _COLLECT_SECONDS:
                break
        elif is_oversized:
            # The client does not report the record batch's offsets. Its position is past any transaction markers.
            builder.add_placeholder(partition, max(offset, consumer.position([position])[0].offset))
            break
        elif elapsed_seconds > RETRY_TIMEOUT_SECONDS:
            break
        builder.add_prefetched(consumer, consumer.poll(_POLL_TIMEOUT_SECONDS), scale_factor)
    # A result that is not full is committed at once, so no transaction stays open during the next child.
    return replace(builder.build_result(topic, scale_factor), is_full=False)


def _serve_request() -> None:
    request = _Request(*pickle.load(sys.stdin.buffer))
    consumer = BatchConsumer(request.config)
    try:
        response: FetchResult | str = _fetch_within_limit(consumer, request)
    except KafkaException as error:
        response = error.args[0].str()
    pickle.dump(response, sys.stdout.buffer, pickle.HIGHEST_PROTOCOL)
    sys.stdout.buffer.flush()
    os._exit(0)  # closing `consumer` would wait for its decompression


if __name__ == "__main__":
    _serve_request()
