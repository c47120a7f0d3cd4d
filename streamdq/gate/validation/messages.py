"""Validation requests and responses in Kafka, format version 1.

A request is the record itself, with headers that name a gate and a correlation id. A response is JSON with that key.
"""

import re
import secrets

import msgspec
from msgspec.structs import replace

from streamdq.config.topology import ValidationTopics
from streamdq.core.units import HOUR_MS
from streamdq.core.verdicts import Violation
from streamdq.infra.kafka.cluster import Cluster, TopicSpec
from streamdq.infra.kafka.outputs import OutputTopic

GATE_HEADER, CORRELATION_ID_HEADER, FORMAT_HEADER = "streamdq.gate", "streamdq.correlation_id", "streamdq.format"
MAX_ID_BYTES = 255
_EVENT_ID_PATTERN = re.compile("evt-([0-9a-f]{12})-[0-9a-f]{24}")
_TRUNCATED_MESSAGE_LENGTH = 100


class ValidationResponse(msgspec.Struct, kw_only=True):
    """A verdict, or why the request could get none."""

    version: int = 1
    id: str
    gate: str | None
    valid: bool | None = None  # null if `error` is set
    violations: list[Violation] = []
    error: str | None = None
    unchecked: list[str] = []

    def to_bytes(self, max_bytes: int) -> bytes:
        """Truncate the lists to fit `max_bytes`: a response that the broker rejects would block all others."""
        payload = msgspec.json.encode(self)
        if len(payload) <= max_bytes or not (self.violations or self.unchecked):
            return payload
        violations = [
            Violation(rule=violation["rule"], message=violation["message"][:_TRUNCATED_MESSAGE_LENGTH])
            for violation in self.violations
        ]
        unchecked = self.unchecked
        if violations == self.violations:  # the messages are already short
            violations, unchecked = violations[: len(violations) // 2], unchecked[: len(unchecked) // 2]
        return replace(self, violations=violations, unchecked=unchecked).to_bytes(max_bytes)


def generate_event_id(timestamp_ms: int) -> str:
    """The id contains `timestamp_ms`, so that any worker can distinguish an expired event from a pending one."""
    return f"evt-{timestamp_ms:012x}-{secrets.token_hex(12)}"


def parse_event_time_ms(correlation_id: str) -> int | None:
    """Return the time at which the event was published, or None if `correlation_id` is not an event id."""
    return int(match[1], 16) if (match := _EVENT_ID_PATTERN.fullmatch(correlation_id)) else None


def build_validation_spec(topics: ValidationTopics, topic_name: str) -> TopicSpec:
    retention_ms = str(max(topics.answers_expire, HOUR_MS))
    required = {"cleanup.policy": "delete", "retention.ms": retention_ms}
    return TopicSpec(topic_name, topics.partitions, [required | {"segment.ms": retention_ms}, required])


def ensure_validation_topic(cluster: Cluster, topics: ValidationTopics, topic_name: str) -> OutputTopic:
    """Return the request or the response topic, and create it if it is missing."""
    topic = cluster.ensure_topic(build_validation_spec(topics, topic_name))
    return OutputTopic(topic, cluster.get_topic_config(topic_name))
