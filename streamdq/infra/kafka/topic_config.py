"""Typed access to a topic's configuration."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from streamdq.core.units import DAY_MS

UNBOUNDED = 2**63 - 1
TIMESTAMP_BOUND_KEYS = {"before": "message.timestamp.before.max.ms", "after": "message.timestamp.after.max.ms"}
LEGACY_TIMESTAMP_BOUND_KEY = "message.timestamp.difference.max.ms"  # sets both bounds before Kafka 3.6


@dataclass(frozen=True)
class TopicConfig:
    """Each value is parsed on first use, so an unexpected value affects only the code that needs it."""

    entries: Mapping[str, str]  # empty if the broker does not support DescribeConfigs

    @cached_property
    def cleanup_policy(self) -> str | None:
        return self.entries.get("cleanup.policy")

    @cached_property
    def is_compacted(self) -> bool:
        return "compact" in (self.cleanup_policy or "")

    @cached_property
    def has_delete_policy(self) -> bool:
        return self.cleanup_policy is None or "delete" in self.cleanup_policy

    @cached_property
    def uses_log_append_time(self) -> bool:
        return self.entries.get("message.timestamp.type") == "LogAppendTime"

    @cached_property
    def retention_ms(self) -> int:
        """Negative if there is no time limit."""
        return int(self.entries.get("retention.ms", -1))

    @cached_property
    def effective_retention_ms(self) -> float:
        """Infinite if no record is deleted for its age."""
        return self.retention_ms if self.retention_ms >= 0 and self.has_delete_policy else math.inf

    @cached_property
    def retention_bytes(self) -> int:
        """Per partition. Negative if there is no size limit."""
        return int(self.entries.get("retention.bytes", -1))

    @cached_property
    def delete_retention_ms(self) -> int:
        return int(self.entries.get("delete.retention.ms", DAY_MS))

    @cached_property
    def min_compaction_lag_ms(self) -> int:
        return int(self.entries.get("min.compaction.lag.ms", 0))

    @cached_property
    def max_message_bytes(self) -> int:
        return int(self.entries.get("max.message.bytes", 1_048_588))

    @cached_property
    def timestamp_bounds_ms(self) -> dict[str, int]:
        """How far a timestamp may be `before` or `after` the broker's clock. An unbounded direction is omitted."""
        default = self.entries.get(LEGACY_TIMESTAMP_BOUND_KEY, UNBOUNDED)
        bounds_ms = {direction: int(self.entries.get(key, default)) for direction, key in TIMESTAMP_BOUND_KEYS.items()}
        return {direction: bound_ms for direction, bound_ms in bounds_ms.items() if bound_ms < UNBOUNDED}


def format_retention_setting(retention_ms: float) -> str:
    """Return the value of `retention.ms` for a duration, which may be infinite."""
    return "-1" if math.isinf(retention_ms) else str(retention_ms)
