"""Counts a topic's records from its offsets.

That is exact only if every offset holds a record. Transaction markers and aborted records take offsets too, and Kafka
cannot report whether a topic has any without a full scan. So this is used only for a check that sets `gapless`.
"""

from streamdq.infra.kafka.cluster import Cluster
from streamdq.infra.kafka.scan import scan_topic

_PROBE_OFFSET_COUNT = 100  # offsets at the end of each partition


def count_by_offsets(cluster: Cluster, topic_name: str, range_ms: tuple[int, int] | None) -> int | None:
    """Returns None if the topic's settings or its newest offsets show that the count would not be exact."""
    topic, topic_config = cluster.get_topic(topic_name), cluster.get_topic_config(topic_name)
    if topic_config.cleanup_policy != "delete":  # compaction leaves gaps
        return None
    if range_ms and not topic_config.uses_log_append_time:  # producer timestamps can be in any order
        return None
    start_offsets, end_offsets = cluster.get_start_offsets(topic), cluster.get_end_offsets(topic)
    uncommitted_end_offsets = cluster.get_end_offsets(topic, include_uncommitted=True)
    if end_offsets != uncommitted_end_offsets and end_offsets == cluster.get_end_offsets(topic):
        return None  # an open transaction blocks the last stable offset
    # Producers may have started to use transactions since the check was written.
    tail_ranges = {
        partition: range(start_offsets[partition], end_offset)[-_PROBE_OFFSET_COUNT:]
        for partition, end_offset in end_offsets.items()
    }
    if sum(map(len, scan_topic(cluster, topic_name, tail_ranges))) != sum(map(len, tail_ranges.values())):
        return None
    if range_ms:
        start_offsets, end_offsets = (cluster.get_offsets_for_timestamp(topic, time_ms) for time_ms in range_ms)
    return sum(len(range(start_offsets[partition], end_offset)) for partition, end_offset in end_offsets.items())
