"""A topology's scheduled checks: their settings, and the monitors that they compile to."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal
from zoneinfo import ZoneInfo, available_timezones

from croniter import croniter
from pydantic import AfterValidator, Field, SecretStr, StrictBool, StrictInt

from streamdq.config.monitors import MonitorCompiler
from streamdq.config.rule_file import MAX_MONITORS
from streamdq.config.rules import compile_rules, load_rules
from streamdq.config.yaml_file import require_file
from streamdq.core.cron import Cron
from streamdq.core.encodings import parse_encoding
from streamdq.core.errors import ConfigError, format_suggestion
from streamdq.core.monitors.check_evaluator import ARRIVED_MONITOR, RAN_MONITOR, REJECTS_MONITOR
from streamdq.core.monitors.measures import MEASURES
from streamdq.core.monitors.monitor import BaseMonitorSettings, Change, GroupNames, Monitor, MonitorPolicy, Text
from streamdq.core.ruleset import RuleSet
from streamdq.core.settings import RelativePath, Settings, prefix_config_errors
from streamdq.core.units import DAY_MS, MINUTE_MS, SECOND_MS, Duration, UnitFraction
from streamdq.infra import plugins
from streamdq.infra.connections import Connections

MAX_CHECKS = 100
DATE_PLACEHOLDER_PATTERN = re.compile(r"\{(since|until):([^{}]+)\}")
_SINCE_PARAMETER_PATTERN = re.compile(r"(?<![:\w]):since\b")
CheckName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,100}$")]


def _validate_cron(expression: str) -> str:
    # `get_next` also rejects 30 February. croniter's random and hashed fields would differ between workers.
    with suppress(ValueError, LookupError, TypeError):
        if len(expression.split()) <= 6 and not re.search(r"(?i)(^|[\s,])[rh](?![a-z])", expression):
            croniter(expression).get_next(float)
            return expression
    raise ValueError("must be a cron expression that matches some time, such as '0 6 * * mon-fri'")


def _validate_timezone(name: str) -> str:
    try:
        ZoneInfo(name)
    except LookupError, ValueError, OSError:
        hint = format_suggestion(name, sorted(available_timezones()))
        raise ValueError(f"must be a time zone, such as Europe/Berlin{hint}") from None
    return name


class ReadSettings(Settings):
    """Equivalent to the `streamdq check` options of the same names."""

    format: str | None = None
    schema_file: RelativePath | None = Field(None, alias="schema")
    encoding: Annotated[str, AfterValidator(parse_encoding)] | None = None
    delimiter: Annotated[str, Field(pattern='^[^"\r\n]$')] | None = None
    header_line: Annotated[StrictInt, Field(ge=1, le=10_000)] | None = None
    decimal: Literal[".", ","] | None = None
    date_format: str | None = None
    nulls: tuple[str, ...] = ()


class RunMonitorSettings(BaseMonitorSettings):
    """A monitor whose window is one run."""

    measure: Literal[tuple(name for name in MEASURES if name != "gap")]  # type: ignore[valid-type]
    groups: GroupNames = []
    """Groups that count as 0 when they have no record."""
    change: Change | None = None
    """The change relative to the previous run."""


class ScheduledSettings(Settings):
    source: SecretStr
    """A file or a glob, in which {since:%Y-%m-%d} and {until:%Y-%m-%d} expand to dates; kafka:TOPIC; or sql:URL."""
    query: str | None = None
    """For sql:URL. It may use :since and :until."""
    cron: Annotated[str, Field(max_length=200), AfterValidator(_validate_cron)] | None = None
    """Without one, the check runs only when it is triggered."""
    timezone: Annotated[str, AfterValidator(_validate_timezone)] = "UTC"
    """The time zone of `cron` and of the dates in `source`."""
    last: Annotated[Duration, Field(ge=SECOND_MS)] | None = None
    """The period that a run covers, such as 1d. Without one it reads the whole source."""
    delay: Duration = Field(default_factory=int)
    """How long before the run that period ends."""
    gapless: StrictBool = False
    """States that the topic has never had transactions or compaction, so that a count may come from its offsets."""
    read: ReadSettings = Field(default_factory=ReadSettings)
    rules: RelativePath | None = None
    min_records: Annotated[StrictInt, Field(ge=0)] = 1
    """A run with fewer records fails, since its data has not arrived."""
    max_fail_rate: UnitFraction = 0.0
    """The maximum fraction of records that may fail the rules."""
    monitors: Annotated[dict[CheckName, RunMonitorSettings], Field(max_length=MAX_MONITORS)] = {}
    timeout: Annotated[Duration, Field(ge=SECOND_MS, le=DAY_MS)] = Field(default_factory=lambda: 30 * MINUTE_MS)
    """A run that takes longer is stopped. The default is 30m."""
    retries: Annotated[StrictInt, Field(ge=0, le=20)] = 3
    """The number of retries while a service is unavailable."""
    dataset: Text | None = None
    """For lineage, the table that the query reads, such as shop.public.orders."""
    description: Text | None = None
    owner: Text | None = None
    runbook: Text | None = None

    @property
    def source_type(self) -> str:
        """`kafka`, `sql`, another source's prefix, or `files`."""
        prefix_match = re.match(r"([a-z][a-z0-9_]+):", self.source.get_secret_value())
        return prefix_match[1] if prefix_match else "files"


@dataclass(frozen=True)
class ScheduledCheck:
    name: str
    settings: ScheduledSettings
    base_directory: Path  # of the topology
    rules: RuleSet  # with the check's monitors in place of the rule file's

    @property
    def cron(self) -> Cron | None:
        return Cron(self.settings.cron, ZoneInfo(self.settings.timezone)) if self.settings.cron else None


def compile_check(
    name: str, settings: ScheduledSettings, base_directory: Path, connections: Connections | None
) -> ScheduledCheck:
    _validate_scheduled_settings(settings)
    require_file(settings.rules, "rules")
    rules = load_rules(settings.rules, connections) if settings.rules else compile_rules({}, base_directory)
    compiler = MonitorCompiler(
        rules.fields, rules.rules, rules.event_time, rules.sensitive_paths, rules.cases, rules.names
    )

    def build_monitor(short_name: str, monitor_settings: RunMonitorSettings) -> Monitor:
        description = monitor_settings.description
        policy = MonitorPolicy(
            window_ms=settings.last or 0,
            interval_ms=DAY_MS,  # one slice a day keeps summaries small
            recover_after_ms=0,  # one passing run closes an incident
            description=settings.description if description is None else description,
            owner=settings.owner,
            runbook=settings.runbook,
        )
        return compiler.build_monitor(f"{name}.{short_name}", monitor_settings, policy, check=name)

    monitors = [build_monitor(RAN_MONITOR, RunMonitorSettings(measure="fail_rate", max=0))]
    if settings.min_records:
        monitors.append(build_monitor(ARRIVED_MONITOR, RunMonitorSettings(measure="count", min=settings.min_records)))
    if settings.rules:
        rejects_settings = RunMonitorSettings(measure="fail_rate", max=settings.max_fail_rate)
        monitors.append(build_monitor(REJECTS_MONITOR, rejects_settings))
    has_event_time = bool(rules.event_time) or settings.source_type == "kafka"
    for short_name, monitor_settings in settings.monitors.items():
        with prefix_config_errors("monitors", short_name):
            _validate_run_monitor(short_name, monitor_settings, has_event_time=has_event_time)
            monitors.append(build_monitor(short_name, monitor_settings))
    return ScheduledCheck(name, settings, base_directory, replace(rules, monitors=tuple(monitors)))


def _validate_scheduled_settings(settings: ScheduledSettings) -> None:
    source, source_type = settings.source.get_secret_value(), settings.source_type
    source_types = plugins.list_plugin_names("source")
    if source in ("", "-", "kafka:", "sql:") or (source_type == "files" and "://" in source):
        raise ConfigError("must be a file, a glob, kafka:TOPIC or sql:URL", ("source",))
    if source_type not in ("files", *source_types):
        hint = format_suggestion(source_type, source_types) or "; it may be a file, a glob, kafka:TOPIC or sql:URL"
        raise ConfigError(f"unknown source type '{source_type}'{hint}", ("source",))
    format_names = [*source_types, *plugins.list_plugin_names("format")]
    if settings.read.format and settings.read.format not in format_names:
        raise ConfigError(f"unknown format{format_suggestion(settings.read.format, format_names)}", ("read", "format"))
    if (source_type == "sql") != bool(settings.query):
        raise ConfigError("is required for a source of sql:URL, and not allowed for any other", ("query",))
    if settings.gapless and source_type != "kafka":
        raise ConfigError("is only for a source of kafka:TOPIC", ("gapless",))
    if settings.last is None and ("{since:" in source or _SINCE_PARAMETER_PATTERN.search(settings.query or "")):
        raise ConfigError("'since' is the start of the period, so the check needs 'last', such as 1d")
    if settings.last and settings.query and not _SINCE_PARAMETER_PATTERN.search(settings.query):
        raise ConfigError("has no effect, since the query does not use :since", ("last",))
    if source_type == "files" and re.search(r"[{}]", DATE_PLACEHOLDER_PATTERN.sub("", source)):
        raise ConfigError("braces must hold a date, such as {since:%Y-%m-%d} or {until:%Y%m%d}", ("source",))
    if settings.rules is None and "max_fail_rate" in settings.model_fields_set:
        raise ConfigError("needs rules", ("max_fail_rate",))


def _validate_run_monitor(name: str, settings: RunMonitorSettings, *, has_event_time: bool) -> None:
    if name in (RAN_MONITOR, ARRIVED_MONITOR, REJECTS_MONITOR):
        raise ConfigError("this name is reserved for a built-in monitor of every check")
    if settings.min is None and settings.max is None and settings.change is None:
        raise ConfigError("needs a condition: min, max or change")
    if settings.change and settings.change.against != "previous":
        raise ConfigError("must be 'previous' in a scheduled check", ("change", "against"))
    if settings.measure == "age" and not has_event_time:
        raise ConfigError("age needs rules that set event_time", ("measure",))
