"""Compiles the `monitors` section of a rule file."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from streamdq.core.errors import ConfigError, format_suggestion
from streamdq.core.fieldtypes import AnyType, FieldType, MixedType, NumberType
from streamdq.core.monitors.measures import MEASURES
from streamdq.core.monitors.monitor import DELAY_FIELD, BaseMonitorSettings, Monitor, MonitorPolicy, MonitorSettings
from streamdq.core.paths import Path
from streamdq.core.ruleset import DECODE_RULE, Rule
from streamdq.core.sensitive import SensitivePaths
from streamdq.core.settings import prefix_config_errors
from streamdq.core.table import Column
from streamdq.core.units import HOUR_MS, SECOND_MS, parse_duration, parse_fraction
from streamdq.core.variants import Case


@dataclass(frozen=True)
class MonitorCompiler:
    declared_columns: dict[Path, Column]
    rules: tuple[Rule, ...]
    event_time: Column | None
    sensitive_paths: SensitivePaths
    cases: tuple[Case, ...]
    builtin_rules: Sequence[str] = ()  # further rule names, such as `transform`

    def compile_monitor(self, name: str, settings: MonitorSettings) -> Monitor:
        for key, duration_ms in (("window", settings.window), ("every", settings.every)):
            if duration_ms is not None and (not SECOND_MS <= duration_ms <= 48 * HOUR_MS or duration_ms % 100):
                raise ConfigError("must be from 1s to 48h, in steps of 100ms", (key,))
        return self.build_monitor(name, settings, settings.build_policy())

    def build_monitor(
        self, name: str, settings: BaseMonitorSettings, policy: MonitorPolicy, check: str | None = None
    ) -> Monitor:
        """`check` is the name of the scheduled check that the monitor belongs to, if any."""
        _validate_monitor_settings(settings)
        measure = MEASURES[settings.measure]
        with prefix_config_errors("field"):
            column, is_delay = self._resolve_measured_column(settings)
        with prefix_config_errors("by"):
            by = None if settings.by is None else self._resolve_group_column(settings.by)
        sample_rates = dict.fromkeys([DECODE_RULE, *self.builtin_rules], 1.0) | {
            rule.name: rule.sample_rate for rule in self.rules
        }
        if settings.rule is not None and settings.rule not in sample_rates:
            raise ConfigError(f"there is no such rule{format_suggestion(settings.rule, sample_rates)}", ("rule",))
        unit = "seconds" if is_delay else measure.unit
        with prefix_config_errors("min"):
            low = -math.inf if settings.min is None else _parse_threshold(settings.min, unit)
        with prefix_config_errors("max"):
            high = math.inf if settings.max is None else _parse_threshold(settings.max, unit)
            if low > high:
                raise ConfigError("is below min")
        fires_when_idle = measure.is_volume_dependent and (settings.has_lower_bound or measure.unit == "seconds")
        if policy.pauses_gate and fires_when_idle:
            raise ConfigError("this monitor can fire when no records arrive, so a pause would not end", ("on_break",))
        is_sampled = sample_rates[settings.rule or DECODE_RULE] < 1
        cases = tuple(case for case in self.cases if column and column.path in case.own_paths)
        return Monitor(
            name, settings, policy, column, by, self.event_time, is_delay, low, high, is_sampled, check, cases
        )

    def _resolve_measured_column(self, settings: BaseMonitorSettings) -> tuple[Column | None, bool]:
        """Return the measured column, if any, and whether the monitor measures delay instead."""
        input_type, path_text = MEASURES[settings.measure].input_type, settings.field
        is_numeric = input_type == "number"
        if input_type in ("nothing", "failure"):
            if path_text is not None:
                raise ConfigError(f"{settings.measure} takes no field")
            return None, False
        if path_text is None:
            raise ConfigError(f"{settings.measure} needs a field" + f", or {DELAY_FIELD}" * is_numeric)
        is_delay_alias = path_text == "delay" and Path.from_text(path_text) not in self.declared_columns
        if is_numeric and (path_text == DELAY_FIELD or is_delay_alias):
            if self.event_time is None:
                raise ConfigError("delay is measured from event_time, which this file does not set")
            return None, True
        column = self._resolve_column(path_text, NumberType() if is_numeric else AnyType())
        if is_numeric and column.type.name not in ("number", "integer", "decimal", "boolean"):
            raise ConfigError(f"{settings.measure} needs numbers, but {path_text} has type {column.type.name}")
        if input_type == "hash" and column.type.name in ("list", "object"):
            raise ConfigError(f"distinct needs single values, but {path_text} has type {column.type.name}")
        if is_numeric and self._is_sensitive(column):
            raise ConfigError(f"{path_text} is sensitive, and its {settings.measure} would show in alerts and metrics")
        return column, False

    def _resolve_group_column(self, path_text: str) -> Column:
        column = self._resolve_column(path_text, AnyType())
        if column.type.name in ("list", "object"):
            raise ConfigError(f"groups are single values, but {path_text} has type {column.type.name}")
        if self._is_sensitive(column):
            raise ConfigError(f"{path_text} is sensitive, and groups are named in alerts")
        return column

    def _is_sensitive(self, column: Column) -> bool:
        """A declared `line_2` is another field than a sensitive `line_1`, although both may flatten `line[]`."""
        if column.path in self.declared_columns and any(map(str.isdigit, column.path.text)):
            return self.sensitive_paths.is_overlapping_exactly(column.path)
        return column.sensitive

    def _resolve_column(self, path_text: str, assumed_type: FieldType) -> Column:
        path = Path.from_text(path_text)
        declared_column = self.declared_columns.get(path)
        if path.list_path:
            raise ConfigError("a monitor takes one value per record, so the field cannot be inside a list")
        # A misspelt field would never have a value, and the monitor would never fire.
        if declared_column is None and not path.is_envelope and (hint := self._suggest_declared_field(path_text)):
            raise ConfigError(f"'{path_text}' is not declared under fields{hint}")
        if declared_column and isinstance(declared_column.type, MixedType):
            raise ConfigError(f"{path} {declared_column.type.conflict}")
        if declared_column and not isinstance(declared_column.type, AnyType):
            return declared_column
        return Column(path, assumed_type, self.sensitive_paths.is_overlapping(path), declared=False)

    def _suggest_declared_field(self, path_text: str) -> str:
        """Compare segment by segment, since a long common prefix makes any two paths similar."""
        for declared_path in map(str, self.declared_columns):
            segments, declared_segments = path_text.split("."), declared_path.split(".")
            if len(segments) == len(declared_segments) and all(
                segment == declared_segment or format_suggestion(segment, [declared_segment], 0.8)
                for segment, declared_segment in zip(segments, declared_segments, strict=True)
            ):
                return f"; did you mean '{declared_path}'? If not, declare it"
        return ""


def _validate_monitor_settings(settings: BaseMonitorSettings) -> None:
    if settings.max is None and not settings.has_lower_bound:
        raise ConfigError("needs a condition: min, max, change or anomaly")
    if settings.groups and settings.by is None:
        raise ConfigError("needs 'by'", ("groups",))
    if settings.rule is not None and settings.measure != "fail_rate":
        raise ConfigError("is only for fail_rate", ("rule",))


def _parse_threshold(value: Any, unit: str) -> float:
    try:
        if unit == "share":
            return round(parse_fraction(value), 14)  # as floats, 7 in 1,000 is more than 0.7%
        if unit == "seconds" and isinstance(value, str):
            return parse_duration(value) / 1000
    except ValueError as error:
        raise ConfigError(str(error)) from None
    threshold = NumberType().convert(NumberType().parse(value) if isinstance(value, str) else value)
    if threshold is None:
        raise ConfigError("must be a number")
    return threshold
