"""Reads batches from the partitions of one topic, with an adaptive fetch size."""

import logging
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from confluent_kafka import Message, TopicPartition

from streamdq.core.batch import OMITTED_VALUE_REASON
from streamdq.infra.kafka import fetch_size
from streamdq.infra.kafka.cluster import Cluster, to_topic_partitions
from streamdq.infra.kafka.fetch import (
    BatchConsumer,
    FetchResult,
    Sampler,
    collect_batch,
    create_consumer,
    get_max_fetch_bytes,
)
from streamdq.infra.kafka.isolated_fetch import fetch_isolated

log = logging.getLogger(__name__)
_ISOLATED_READ_COUNT = 4  # batches; about as far as the client can prefetch past a committed offset


class TopicReader:
    """A client's fetch size is fixed, and replacing a group member would cause a rebalance.

    So to change the size, the reader pauses `consumer` until its next assignment, and continues from the same offsets
    with a second client that joins no group.
    """

    def __init__(
        self,
        cluster: Cluster,
        topic: str,
        default_config: dict[str, Any],
        required_config: dict[str, Any],
        scale_factor: float,
        build_positions: Callable[[Mapping[int, int]], list[TopicPartition]],
    ) -> None:
        """`build_positions` converts offsets by partition, and may add their leader epochs."""
        self._topic, self._scale_factor, self._build_positions = topic, scale_factor, build_positions
        self._cluster, self._default_config, self._required_config = cluster, default_config, required_config
        self._max_fetch_bytes = get_max_fetch_bytes(cluster, scale_factor)
        self._was_read_isolated = False
        self._reset_state()
        self.consumer = self._fetcher = self._create_consumer()

    @property
    def fetch_bytes(self) -> int:
        return self._controller.fetch_bytes

    @property
    def isolated_partitions(self) -> Collection[int]:
        """The partitions that only `read_isolated` reads."""
        return self._remaining_isolated_reads.keys()

    def assign(self, offsets: Mapping[int, int], *, paused: bool = False, isolated: Iterable[int] = ()) -> None:
        self.unassign()
        self._remaining_isolated_reads = dict.fromkeys(isolated, _ISOLATED_READ_COUNT)
        self._next_offsets = dict(offsets)
        self._paused_partitions = set(offsets) if paused else set()
        self._start_fetcher()

    def unassign(self) -> None:
        """Call this when the group revokes the partitions of `consumer`."""
        fetcher, self._fetcher = self._fetcher, self.consumer
        self._reset_state()
        if fetcher is not self.consumer:
            fetcher.close()

    def pause(self, partitions: Iterable[int]) -> None:
        self._paused_partitions.update(partitions := list(partitions))
        self._fetcher.pause(to_topic_partitions(self._topic, partitions))

    def resume(self, partitions: Iterable[int]) -> None:
        self._paused_partitions.difference_update(partitions := list(partitions))
        self._fetcher.resume(to_topic_partitions(self._topic, partitions))

    def get_positions(self, partitions: Iterable[int]) -> list[TopicPartition]:
        return self._fetcher.position(to_topic_partitions(self._topic, partitions))

    def count_unread_offsets(self, fetched: FetchResult) -> int:
        """Return how many more offsets the brokers have reported in the partitions of `fetched`, without a request."""
        return sum(
            self._fetcher.get_watermark_offsets(entry, cached=True)[1] - fetched.next_offsets[entry.partition]
            for entry in to_topic_partitions(self._topic, fetched.next_offsets.keys() - fetched.end_offsets.keys())
        )

    def poll(self, timeout_seconds: float) -> Message | None:
        """Return the first event for `collect_batch`. This also runs the rebalance callbacks of `consumer`."""
        if self._window_start_time and time.monotonic() - self._window_start_time >= self._controller.window_seconds:
            self._end_window()
        if self._fetcher is not self.consumer and (event := self.consumer.poll(0)) is not None:
            return event
        return self._fetcher.poll(timeout_seconds)

    def collect_batch(self, first_event: Message | None, sampler: Sampler = None) -> FetchResult:
        next_offsets, end_offsets = self._next_offsets, self._end_offsets  # a rebalance callback may replace them
        fetched = collect_batch(self._fetcher, self._topic, first_event, self._scale_factor, sampler)
        next_offsets |= fetched.next_offsets
        end_offsets |= fetched.end_offsets
        self._controller.add_batch(fetched.record_count, fetched.byte_count, is_full=fetched.is_full)
        if fetched.next_offsets and not self._window_start_time:
            self._start_window()
        return fetched

    def read_isolated(self) -> FetchResult | None:
        """Read the next isolated partition in a child process. Every other call returns None, so that `poll` runs."""
        remaining_reads = self._remaining_isolated_reads
        partitions = [partition for partition in remaining_reads if partition not in self._paused_partitions]
        self._was_read_isolated = bool(partitions) and not self._was_read_isolated
        if not self._was_read_isolated:
            return None
        partition = partitions[0]
        [position] = self._build_positions({partition: self._next_offsets[partition]})
        if (fetched := fetch_isolated(self.consumer.config, position, self._scale_factor)) is None:
            return None
        self._next_offsets |= fetched.next_offsets
        has_oversized_record = OMITTED_VALUE_REASON in fetched.batch.unreadable.values()
        read_count = _ISOLATED_READ_COUNT if has_oversized_record else remaining_reads[partition] - 1
        del remaining_reads[partition]
        # No records mean a timeout. An offline partition must not keep blocking the others.
        if read_count and fetched.record_count and not (fetched.end_offsets or fetched.reset_reasons):
            remaining_reads[partition] = read_count  # now last, so that the partitions alternate
        else:
            self._replace_fetcher()
        return fetched

    def close(self) -> None:
        self.unassign()
        self.consumer.close()

    def _create_consumer(self) -> BatchConsumer:
        required_config = self._required_config | {"fetch.max.bytes": self.fetch_bytes}
        return create_consumer(self._cluster, self._default_config, required_config, self._scale_factor)

    def _reset_state(self) -> None:
        self._controller = fetch_size.FetchSizeController(self._max_fetch_bytes)
        self._paused_partitions = set[int]()
        self._remaining_isolated_reads = dict[int, int]()  # by partition
        self._next_offsets = dict[int, int]()
        self._end_offsets = dict[int, int]()  # of each partition's latest EOF event
        self._window_watermarks = dict[int, int]()  # the high watermarks at the start of the window
        self._window_start_time = 0.0  # 0 until the fetcher has connected

    def _start_fetcher(self) -> None:
        # Isolated partitions are not assigned, because the client may fetch before a pause takes effect.
        offsets = {key: offset for key, offset in self._next_offsets.items() if key not in self.isolated_partitions}
        self._fetcher.assign(positions := self._build_positions(offsets))
        for position in positions:
            if position.leader_epoch is not None:
                self._fetcher.seek(position)  # unlike `assign`, this validates the offset against its leader epoch
        self.pause(self._paused_partitions)
        self.resume(self._next_offsets.keys() - self._paused_partitions)  # a client's pause outlasts its assignment

    def _start_window(self) -> None:
        self._window_start_time = time.monotonic()
        self._window_watermarks = {
            entry.partition: self._fetcher.get_watermark_offsets(entry, cached=True)[1]
            for entry in to_topic_partitions(self._topic, self._next_offsets)
        }

    def _end_window(self) -> None:
        is_lagging = any(
            self._end_offsets.get(partition) != self._next_offsets[partition] < high_watermark
            for partition, high_watermark in self._window_watermarks.items()
            if partition not in self._paused_partitions
        )
        previous_fetch_bytes = self.fetch_bytes
        self._controller.end_window(time.monotonic() - self._window_start_time, is_lagging=is_lagging)
        if self.fetch_bytes == previous_fetch_bytes:
            self._start_window()
        else:
            self._replace_fetcher()

    def _replace_fetcher(self) -> None:
        log.debug("Fetching %s with fetch.max.bytes=%d", self._topic, self.fetch_bytes)
        previous_fetcher, self._fetcher = self._fetcher, self._create_consumer()
        self._window_start_time = 0
        try:
            self._start_fetcher()
        finally:
            if previous_fetcher is self.consumer:  # a pause also discards its prefetched records
                previous_fetcher.pause(to_topic_partitions(self._topic, self._next_offsets))
            else:
                previous_fetcher.close()
