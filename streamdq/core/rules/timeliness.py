"""Rules that compare an event's time with its Kafka timestamp, so that consumer lag does not make records late."""

from typing import ClassVar

import polars as pl

from streamdq.core.rules.base import Expression, Scope
from streamdq.core.table import KAFKA_TIMESTAMP_COLUMN
from streamdq.core.units import Duration, format_duration


class _TimeBound(Expression):
    setting, types, dimension = Duration, ("timestamp",), "timeliness"
    sign: ClassVar[int]
    direction: ClassVar[str]

    def __init__(self, setting: int, scope: Scope) -> None:
        super().__init__(setting, scope)
        self.columns += (KAFKA_TIMESTAMP_COLUMN,)
        event_time_us = self.column.value.to_physical()
        if self.sign < 0:  # round up, so that one nanosecond over the bound fails
            event_time_us += self.column.nanosecond_remainder.sign()
        microseconds = (KAFKA_TIMESTAMP_COLUMN.value.to_physical() - event_time_us) * self.sign
        out_of_range = KAFKA_TIMESTAMP_COLUMN.wrong_type & self.column.value.is_not_null()
        self.passes = (microseconds <= pl.lit(setting * 1000, pl.Int64)) & ~out_of_range
        self.problem = f"more than {format_duration(setting)} {self.direction} the record's Kafka timestamp"


class MaxDelay(_TimeBound):
    """The maximum duration by which the value may precede the record's Kafka timestamp."""

    sign, direction = 1, "before"


class MaxFuture(_TimeBound):
    """The maximum duration by which the value may follow the record's Kafka timestamp."""

    sign, direction = -1, "after"
