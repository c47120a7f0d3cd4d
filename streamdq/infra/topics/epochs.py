"""The epochs of a gate's claims. Each record starts one, so the topic's end offset identifies the current epoch.

The epoch is in Kafka so that workers agree on it even while they use different Redis servers.
"""

import secrets
from datetime import UTC, datetime
from typing import Literal, NamedTuple

import msgspec

from streamdq.core.errors import Unavailable
from streamdq.infra.kafka.cluster import Cluster
from streamdq.infra.topics.internal_topic import JsonTopic


class EpochStart(msgspec.Struct, kw_only=True):
    """After a `reset`, the claims of every earlier epoch are invalid. After a `rebuild`, they are only incomplete."""

    version: int = 1
    kind: Literal["rebuild", "reset"]
    token: str
    started_at: datetime


class NewEpoch(NamedTuple):
    epoch: bytes
    topic_id: str
    reset_number: int  # of the latest epoch that began with a reset, or 0
    is_first: bool

    def can_reuse_claims(self, earlier_epoch: str) -> bool:
        topic_id, _, number = earlier_epoch.rpartition(":")
        return topic_id == self.topic_id and int(number) > self.reset_number


def get_epochs_topic(gate: str) -> JsonTopic[EpochStart]:
    """Only an enforcing gate with uniqueness rules has one."""
    name = f"streamdq.epochs.{gate}"
    return JsonTopic(name, is_compacted=True, value_type=EpochStart, get_key=lambda start: start.kind)


class EpochLog:
    def __init__(self, cluster: Cluster, gate: str) -> None:
        self._cluster, self._log = cluster, get_epochs_topic(gate)
        self._topic = cluster.ensure_topic(self._log.build_spec())

    def get_current_epoch(self) -> bytes:
        return self._format_epoch(self._cluster.get_end_offsets(self._topic, include_uncommitted=True)[0])

    def read_latest_start(self) -> EpochStart | None:
        return next(reversed(self._read_starts().values()), None)

    def append_start(self, kind: Literal["rebuild", "reset"]) -> EpochStart:
        start = EpochStart(kind=kind, token=secrets.token_hex(8), started_at=datetime.now(UTC))
        self._log.append(self._cluster, start)
        return start

    def start_epoch(self) -> NewEpoch:
        own_start, reset_number = self.append_start("rebuild"), 0
        for number, start in self._read_starts().items():
            if start.token == own_start.token:
                return NewEpoch(self._format_epoch(number), self._topic.id, reset_number, is_first=number == 1)
            if start.kind == "reset":
                reset_number = number
        raise Unavailable(f"a record that was just written to {self._topic.name} is missing", "kafka")

    def _read_starts(self) -> dict[int, EpochStart]:
        """Return the records by the number of the epoch that they start."""
        return {
            offset + 1: start
            for batch in self._log.read(self._cluster)
            for offset, value in zip(batch.offsets or (), batch.values, strict=True)
            for start in self._log.decode([value])
        }

    def _format_epoch(self, number: int) -> bytes:
        return f"{self._topic.id}:{number}".encode()
