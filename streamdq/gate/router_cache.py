"""Caches a gate's router, and rebuilds it when the topics may have changed."""

import time
from collections.abc import Callable

from streamdq.infra.kafka.cluster import Cluster
from streamdq.infra.kafka.router import Router

_TTL_SECONDS = 30  # the maximum delay before a change to a topic's configuration is detected


class RouterCache:
    """Create one for each assignment, so that its router includes any new source partitions."""

    def __init__(self, cluster: Cluster, build_router: Callable[[], Router | None]) -> None:
        self._cluster, self._build_router = cluster, build_router
        self._router: Router | None = None
        self._expiry_time = 0.0

    def get_router(self) -> Router | None:
        """Return None for an observe-only gate."""
        if time.monotonic() > self._expiry_time or self._has_partition_mismatch_changed():
            self._router, self._expiry_time = self._build_router(), time.monotonic() + _TTL_SECONDS
        return self._router

    def _has_partition_mismatch_changed(self) -> bool:
        """An output that is partitioned by key must become co-partitioned as soon as the partition counts are equal."""
        if (router := self._router) is None or (router.clean.is_copartitioned and router.quarantine.is_copartitioned):
            return False
        topics = {topic.name: topic for topic in (router.source, router.clean.topic, router.quarantine.topic)}
        return self._cluster.find_topics(list(topics)) != topics
