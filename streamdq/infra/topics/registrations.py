"""The topics that each gate was last started with, and the outputs that are co-partitioned with its source.

The latest registration of a consumer group is the current one. Each distinct registration has its own key, so
compaction keeps them all, and workers that register concurrently cannot erase a co-partitioned output.
"""

import time
from collections.abc import Iterable
from dataclasses import replace
from typing import Protocol

import msgspec

from streamdq.core.errors import StreamdqError
from streamdq.infra.kafka.cluster import Cluster, Topic
from streamdq.infra.kafka.group_consumer import SESSION_TIMEOUT_MS
from streamdq.infra.kafka.outputs import OutputTopic, grow_output
from streamdq.infra.topics.internal_topic import JsonTopic

_POLL_INTERVAL_SECONDS = 0.5
_MIN_EMPTY_SECONDS = 5  # the groups of a running gate are briefly empty while it reloads its rules
_EXPIRY_MARGIN_SECONDS = 3  # for the coordinator to remove a member whose session has timed out


class GateConflict(StreamdqError):
    """Other workers run a gate of the same name with other topics."""


class Registration(msgspec.Struct, kw_only=True, frozen=True):
    version: int = 1
    group: str
    source: str
    clean: str | None
    quarantine: str | None
    copartitioned_topic_ids: tuple[str, ...] = ()  # of outputs that have had the same partition count as `source`

    @property
    def topics(self) -> tuple[str, str | None, str | None]:
        return self.source, self.clean, self.quarantine


class _GateSettings(Protocol):
    """The part of `TopologySettings` that identifies a gate."""

    @property
    def gate(self) -> str: ...
    @property
    def source(self) -> str: ...
    @property
    def clean(self) -> str | None: ...
    @property
    def quarantine(self) -> str | None: ...
    @property
    def group(self) -> str: ...
    @property
    def monitors_group(self) -> str: ...


def _build_key(registration: Registration) -> str:
    return "/".join(filter(None, (registration.group, *registration.topics, *registration.copartitioned_topic_ids)))


REGISTRATIONS = JsonTopic("streamdq.gates", is_compacted=True, value_type=Registration, get_key=_build_key)


class RegistrationCache:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._cache: tuple[object, list[Registration]] = None, []  # with the topic's id and end offset at that time

    def read_registrations(self) -> list[Registration]:
        """Return those of every gate, in offset order. The topic is consumed only if it has changed."""
        topic = self._cluster.find_topic(REGISTRATIONS.name)
        position = topic and (topic.id, self._cluster.get_end_offsets(topic, include_uncommitted=True))
        cached_position, registrations = self._cache
        if position != cached_position:
            registrations = list(REGISTRATIONS.read_all(self._cluster))
            self._cache = position, registrations
        return registrations


class GateRegistry:
    """The registrations of one gate."""

    def __init__(self, cluster: Cluster, settings: _GateSettings) -> None:
        self._cluster, self._settings = cluster, settings
        self._registration = Registration(
            group=settings.group, source=settings.source, clean=settings.clean, quarantine=settings.quarantine
        )
        self._cache = RegistrationCache(cluster)

    def register_gate(self) -> None:
        """Call this before joining a group. Raise `GateConflict` if the gate is running with other topics."""
        # A worker that was killed remains a member until its session times out.
        session_timeout_ms = int(self._cluster.properties.get("session.timeout.ms", SESSION_TIMEOUT_MS))
        deadline = time.monotonic() + session_timeout_ms / 1000 + _EXPIRY_MARGIN_SECONDS
        groups = [self._settings.group, self._settings.monitors_group]
        last_member_time = time.monotonic()
        while self._find_conflict() and time.monotonic() - last_member_time < _MIN_EMPTY_SECONDS:
            if self._cluster.count_group_members(groups):
                last_member_time = time.monotonic()
                if last_member_time > deadline:
                    self.verify_registration()
            time.sleep(_POLL_INTERVAL_SECONDS)
        if self._find_conflict() or not self._read_registrations():
            REGISTRATIONS.append(self._cluster, self._registration)

    def verify_registration(self) -> None:
        """Raise `GateConflict` if other topics are registered. Of two concurrent registrations, the later one holds."""
        if other := self._find_conflict():
            named_topics = zip(("source", "clean", "quarantine"), other.topics, strict=True)
            topics = ", ".join(f"{key}: {name}" for key, name in named_topics if name) or "no source"
            raise GateConflict(
                f"the gate '{self._settings.gate}' is already running with other topics ({topics}); "
                "rename this gate or, to change its topics, stop all its workers first"
            )

    def mark_copartitioned(self, output: OutputTopic) -> OutputTopic:
        """An output that was co-partitioned stays so. Partitioning it by key would move keys between partitions."""
        is_copartitioned = output.is_copartitioned or output.topic.id in self._read_copartitioned_ids()
        return replace(output, is_copartitioned=is_copartitioned)

    def align_partitions(self, source: Topic, outputs: Iterable[OutputTopic]) -> list[OutputTopic]:
        """Register the co-partitioned `outputs`, and add partitions to those that have fewer than `source`."""
        outputs = [self.mark_copartitioned(output) for output in outputs]
        topic_ids = tuple(output.topic.id for output in outputs if output.is_copartitioned)
        if not self._read_copartitioned_ids().issuperset(topic_ids):
            registration = msgspec.structs.replace(self._registration, copartitioned_topic_ids=topic_ids)
            REGISTRATIONS.append(self._cluster, registration)
        return [grow_output(self._cluster, source, output) for output in outputs]

    def _find_conflict(self) -> Registration | None:
        registrations = self._read_registrations()
        return registrations[-1] if registrations and registrations[-1].topics != self._registration.topics else None

    def _read_copartitioned_ids(self) -> set[str]:
        registrations = [entry for entry in self._read_registrations() if entry.source == self._settings.source]
        return {topic_id for entry in registrations for topic_id in entry.copartitioned_topic_ids}

    def _read_registrations(self) -> list[Registration]:
        return [entry for entry in self._cache.read_registrations() if entry.group == self._settings.group]
