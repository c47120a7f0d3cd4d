"""Reads a range of a topic without joining a group or committing anything."""

import threading
import time
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from functools import partial

import numpy as np
from confluent_kafka import OFFSET_BEGINNING

from streamdq.core.batch import Batch
from streamdq.core.errors import Unavailable
from streamdq.infra.kafka.cluster import Cluster, to_topic_offsets
from streamdq.infra.kafka.fetch import create_consumer, fetch_batch
from streamdq.infra.kafka.reader import TopicReader

_STALL_TIMEOUT_SECONDS = 60
READER_CONFIG = {"group.id": "streamdq.reader"}


def scan_topic(cluster: Cluster, topic: str, ranges: Mapping[int, range], scale_factor: float = 0.5) -> Iterator[Batch]:
    """Yield the committed records in each partition's offset range, waiting for any open transaction in it.

    While nothing arrives, yield empty batches, so that the caller can cancel. `scale_factor` multiplies a gate's batch
    size and prefetch size.
    """
    start_offsets = {partition: offsets.start for partition, offsets in ranges.items() if offsets}
    if not (remaining := set(start_offsets)):
        return
    scale_factor *= cluster.scale_factor
    # `close` waits for the fetch request in flight, so keep that short.
    config, build_positions = {"fetch.wait.max.ms": 50}, partial(to_topic_offsets, topic)
    with closing(TopicReader(cluster, topic, config, READER_CONFIG, scale_factor, build_positions)) as reader:
        with cluster.translate_errors():
            reader.assign(start_offsets)
        last_progress_time, last_positions = time.monotonic(), list[int]()
        while remaining:
            with cluster.translate_errors():
                fetched = reader.collect_batch(reader.poll(0.5))
                next_offsets = fetched.next_offsets.items()
                completed = {partition for partition, offset in next_offsets if offset >= ranges[partition].stop}
                reader.pause(completed & remaining)
                # A position also advances over transaction markers, which produce no event.
                positions = [entry.offset for entry in reader.get_positions(start_offsets)]
            remaining -= completed
            has_progress, last_positions = bool(next_offsets) or positions != last_positions, positions
            if not has_progress and time.monotonic() - last_progress_time > _STALL_TIMEOUT_SECONDS:
                cause = f"no records from {topic} for {_STALL_TIMEOUT_SECONDS} s; a transaction may be open"
                raise Unavailable(cause, "kafka")
            yield _trim_to_ranges(fetched.batch, ranges) if completed else fetched.batch
            if has_progress:
                last_progress_time = time.monotonic()


def follow_topic(
    cluster: Cluster, topic: str, offset: int, stop_event: threading.Event
) -> Generator[tuple[Batch, int, bool]]:
    """Read partition 0 from `offset`. Yield each batch, the next offset, and whether the initial end was reached."""
    end_offset = cluster.get_end_offsets(cluster.get_topic(topic))[0]
    consumer = create_consumer(cluster, {}, READER_CONFIG, cluster.scale_factor)
    with closing(consumer), cluster.translate_errors():
        consumer.assign(to_topic_offsets(topic, {0: offset or OFFSET_BEGINNING}))
        yield Batch([]), offset, offset >= end_offset
        while not stop_event.is_set():
            fetched = fetch_batch(consumer, topic, 0.5)
            offset = fetched.next_offsets.get(0, offset)
            yield fetched.batch, offset, offset >= end_offset


def _trim_to_ranges(batch: Batch, ranges: Mapping[int, range]) -> Batch:
    end_offsets = [ranges[partition].stop for partition in batch.partitions or ()]
    return batch.filter_rows(np.less(batch.offsets or (), end_offsets))
