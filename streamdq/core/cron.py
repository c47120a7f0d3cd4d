"""The due times of a cron expression. Timestamps are epoch milliseconds, and wall times are naive datetimes."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property, partial
from zoneinfo import ZoneInfo

from croniter import croniter

from streamdq.core.units import HOUR_MS, SECOND_MS, to_datetime, to_epoch_ms


@dataclass(frozen=True)
class Cron:
    """croniter receives only wall times, because with a zone it skips and repeats runs when the UTC offset changes.

    A skipped wall time is due later by the size of the change. A repeated one is due at its first occurrence, and at
    its second only if the expression matches every hour.
    """

    expression: str
    zone: ZoneInfo

    def get_next_due_ms(self, timestamp_ms: int) -> int:
        wall_times = self._get_candidate_wall_times(timestamp_ms)
        return min(self._find_next_due_ms(timestamp_ms, wall_time) for wall_time in wall_times)

    def get_latest_due_ms(self, due_ms: int, now_ms: int) -> int:
        """Return the last due time from `due_ms` to `now_ms`."""
        return due_ms + SECOND_MS * bisect_right(range(due_ms, now_ms + 1, SECOND_MS), now_ms, key=self.get_next_due_ms)

    def get_scheduled_wall_time(self, due_ms: int) -> datetime | None:
        """Return the wall time that is due at `due_ms`, if any. An offset change may have skipped it."""
        for wall_time in sorted(self._get_candidate_wall_times(due_ms)):
            if _to_fold_timestamps_ms(wall_time, self.zone)[0] == due_ms and self._matches_wall_time(wall_time):
                return wall_time
        return None

    def get_earlier_due_ms(self, due_ms: int, interval_ms: int) -> int | None:
        """Return the due time `interval_ms` of wall time before `due_ms`. None means that elapsed time applies."""
        if self._is_hourly and self.get_next_due_ms(due_ms - interval_ms - 1) == due_ms - interval_ms:
            return None
        wall_time = self.get_scheduled_wall_time(due_ms)
        if wall_time is None:  # the clock may have been set back by less than `interval_ms`
            first_ms = _to_fold_timestamps_ms(to_wall_time(due_ms, self.zone), self.zone)[0]
            return first_ms if self.get_next_due_ms(first_ms - interval_ms) == first_ms < due_ms else None
        wall_time -= timedelta(milliseconds=interval_ms)
        return _to_fold_timestamps_ms(wall_time, self.zone)[0] if self._matches_wall_time(wall_time) else None

    @cached_property
    def _is_hourly(self) -> bool:
        hours = croniter(self.expression).expanded[1]
        return hours == ["*"] or len(hours) == 24

    def _matches_wall_time(self, wall_time: datetime) -> bool:
        return bool(croniter(self.expression, wall_time - timedelta(seconds=1)).get_next(datetime) == wall_time)

    def _get_candidate_wall_times(self, timestamp_ms: int) -> set[datetime]:
        """Return `timestamp_ms` as a wall time under the UTC offsets before and after a nearby change."""
        shifts_ms = (-2 * HOUR_MS, 2 * HOUR_MS)
        return {to_wall_time(timestamp_ms + shift, self.zone) - timedelta(milliseconds=shift) for shift in shifts_ms}

    def _find_next_due_ms(self, timestamp_ms: int, wall_time: datetime) -> int:
        schedule = croniter(self.expression, wall_time.replace(microsecond=0))
        while True:
            first_ms, second_ms = _to_fold_timestamps_ms(schedule.get_next(datetime), self.zone)
            if first_ms > timestamp_ms:
                return first_ms
            if self._is_hourly and second_ms > timestamp_ms:
                return second_ms


def to_wall_time(timestamp_ms: int, zone: ZoneInfo) -> datetime:
    return to_datetime(timestamp_ms).astimezone(zone).replace(tzinfo=None)


def from_wall_time(wall_time: datetime, zone: ZoneInfo) -> int:
    """Return the timestamp of `wall_time` in `zone`, or of the offset change that skips it."""
    first_ms, second_ms = _to_fold_timestamps_ms(wall_time, zone)
    if first_ms <= second_ms:
        return second_ms if wall_time.fold else first_ms
    return second_ms + bisect_left(range(second_ms, first_ms), wall_time, key=partial(to_wall_time, zone=zone))


def _to_fold_timestamps_ms(wall_time: datetime, zone: ZoneInfo) -> list[int]:
    """Return the timestamps under the UTC offsets before and after a change. Away from a change, they are equal."""
    return [to_epoch_ms(wall_time.replace(tzinfo=zone, fold=fold)) for fold in (0, 1)]
