"""The time range and the source that one run of a check reads."""

import glob
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

from streamdq.config.scheduled import DATE_PLACEHOLDER_PATTERN, ScheduledCheck
from streamdq.core.cron import from_wall_time, to_wall_time
from streamdq.core.units import DAY_MS, HOUR_MS, to_datetime, to_epoch_ms
from streamdq.infra.connections import Connections
from streamdq.sources import Source, SourceOptions, open_source
from streamdq.sources.factory import open_files
from streamdq.sources.files import Input

_SQLITE_PREFIX = "sql:sqlite:///"


@dataclass(frozen=True)
class Period:
    check: ScheduledCheck
    since: datetime | None  # in the check's time zone
    until: datetime

    @classmethod
    def from_check(cls, check: ScheduledCheck, scheduled_at: datetime) -> Period:
        zone = ZoneInfo(check.settings.timezone)
        bounds_ms = _compute_bounds(check, to_epoch_ms(scheduled_at), zone)
        since, until = (to_datetime(bound_ms).astimezone(zone) for bound_ms in bounds_ms)
        return cls(check, since if check.settings.last else None, until)

    @property
    def location(self) -> str:
        """The source in the syntax of `streamdq check`. A database URL may contain a password."""
        source, base_directory = self.check.settings.source.get_secret_value(), self.check.base_directory.absolute()
        if source.startswith(_SQLITE_PREFIX):
            return _SQLITE_PREFIX + str(base_directory / source.removeprefix(_SQLITE_PREFIX))
        return str(base_directory / self._format_path()) if self.check.settings.source_type == "files" else source

    @property
    def range_ms(self) -> tuple[int, int] | None:
        """In epoch milliseconds. None for the whole source."""
        return (to_epoch_ms(self.since), to_epoch_ms(self.until)) if self.since else None

    def open(self, connections: Connections) -> Source | None:
        """Returns None if the source is a file pattern that matches no file."""
        settings = self.check.settings
        options = dict(settings.read)
        options["schema"] = options.pop("schema_file")
        if settings.source_type == "files":
            inputs = [Input(path, settings.read.encoding) for path in self._find_files()]
            return open_files(self.location, inputs, SourceOptions(**options), connections) if inputs else None
        since_ms, until_ms = self.range_ms or (None, to_epoch_ms(self.until) if settings.query else None)
        source_options = SourceOptions(since_ms, until_ms, query=settings.query, **options)
        return open_source(self.location, source_options, connections)

    def _format_path(self) -> str:
        source = self.check.settings.source.get_secret_value()
        return DATE_PLACEHOLDER_PATTERN.sub(lambda match: format(getattr(self, match[1]), match[2]), source)

    def _find_files(self) -> list[Path]:
        """If the pattern has no date placeholder, a file's modification time determines whether it is in the period."""
        base_directory, pattern = self.check.base_directory, self._format_path()
        paths = [base_directory / name for name in glob.glob(pattern, root_dir=base_directory, recursive=True)]  # noqa: PTH207
        is_undated = not DATE_PLACEHOLDER_PATTERN.search(self.check.settings.source.get_secret_value())
        min_mtime = self.since.timestamp() if self.since and is_undated else -float("inf")
        return sorted(path for path in paths if path.is_file() and path.stat().st_mtime >= min_mtime)


def _compute_bounds(check: ScheduledCheck, run_time_ms: int, zone: ZoneInfo) -> tuple[int, int]:
    """If runs are `last` apart, each period starts where the previous one ended, even across a DST transition."""
    duration_ms, delay_ms, cron = check.settings.last or 0, check.settings.delay, check.cron
    previous_run_ms = cron.get_earlier_due_ms(run_time_ms, duration_ms) if cron and duration_ms else None
    is_day_multiple = (duration_ms or delay_ms) % DAY_MS == 0
    # A period of an hour or less could lie entirely in the hour that a DST transition skips.
    if is_day_multiple or (previous_run_ms and duration_ms > HOUR_MS):
        local_run_time = (cron and cron.get_scheduled_wall_time(run_time_ms)) or to_wall_time(run_time_ms, zone)
        until = (local_run_time - timedelta(milliseconds=delay_ms)).replace(fold=local_run_time.fold)
        return from_wall_time(until - timedelta(milliseconds=duration_ms), zone), from_wall_time(until, zone)
    return (previous_run_ms or run_time_ms - duration_ms) - delay_ms, run_time_ms - delay_ms
