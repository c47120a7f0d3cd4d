"""Detects a transaction that the broker has left open. It blocks readers of the output topics, but not the gate.

It is reported, not aborted: it may be a committed transaction whose marker is missing, or belong to another producer.
"""

import time

from streamdq.core.errors import Unavailable
from streamdq.infra.kafka.cluster import Cluster

_POLL_INTERVAL_SECONDS = 30
_HANGING_THRESHOLD_SECONDS = 120  # twice the default `transaction.timeout.ms` of other clients


class HangingTransactionDetector:
    def __init__(self, cluster: Cluster, topics: list[str]) -> None:
        self._cluster, self._topics = cluster, topics
        self._next_poll_time = time.monotonic() + _POLL_INTERVAL_SECONDS
        self._first_seen_times: dict[tuple[str, int, int], float] = {}  # by topic, partition and last stable offset

    def check_transactions(self) -> None:
        """Raise `Unavailable` while a transaction has been open for longer than the threshold."""
        now = time.monotonic()
        if now >= self._next_poll_time:
            self._first_seen_times = {
                position: self._first_seen_times.get(position, now)
                for topic_name in self._topics
                for position in self._find_open_transactions(topic_name)
            }
            self._next_poll_time = now + _POLL_INTERVAL_SECONDS
        for (topic, partition, offset), first_seen_time in self._first_seen_times.items():
            if now - first_seen_time > _HANGING_THRESHOLD_SECONDS:
                raise Unavailable(
                    f"an open transaction stops readers of {topic} at offset {offset} of partition {partition}; "
                    "see kafka-transactions.sh find-hanging",
                    "kafka",
                )

    def _find_open_transactions(self, topic_name: str) -> list[tuple[str, int, int]]:
        if (topic := self._cluster.find_topic(topic_name)) is None:
            return []
        high_watermarks = self._cluster.get_end_offsets(topic, include_uncommitted=True)
        return [
            (topic_name, partition, last_stable_offset)
            for partition, last_stable_offset in self._cluster.get_end_offsets(topic).items()
            if last_stable_offset < high_watermarks[partition]
        ]
