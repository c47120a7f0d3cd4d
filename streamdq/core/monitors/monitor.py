"""A monitor's settings, and the monitor that they compile to."""

import hashlib
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, StrictBool, StrictInt, WithJsonSchema, model_validator

from streamdq.core.monitors.measures import MEASURES, Measure
from streamdq.core.settings import Settings
from streamdq.core.table import Column
from streamdq.core.units import DAY_MS, MINUTE_MS, SECOND_MS, Duration, format_duration
from streamdq.core.variants import Case

MAX_GROUPS = 20_000
MAX_SLICES = 60
DELAY_FIELD = "$delay"
_EVALUATIONS_TO_RECOVER = 3


def _parse_ratio(value: Any) -> Any:
    try:
        return float(value.removesuffix("%")) / 100 if isinstance(value, str) and value.endswith("%") else value
    except ValueError:
        raise ValueError("must be a percentage, such as 20%") from None


_TEXT_OR_NUMBER = WithJsonSchema({"type": ["string", "number"]})
Ratio = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_parse_ratio), _TEXT_OR_NUMBER]
Threshold = Annotated[Any, _TEXT_OR_NUMBER]
Text = Annotated[str, Field(max_length=1000)]
GroupNames = Annotated[list[str | int | bool], Field(max_length=MAX_GROUPS)]
RecordCount = Annotated[StrictInt, Field(ge=1)]


class Change(Settings):
    against: Literal["previous", "day", "week"] = "previous"
    """The window just before this one, or the same window a day or a week ago."""
    max: Ratio | None = None
    """The largest change either way, such as 20%."""
    max_rise: Ratio | None = None
    max_drop: Ratio | None = None

    @model_validator(mode="after")
    def _require_bound(self) -> Self:
        if self.max is None and self.max_rise is None and self.max_drop is None:
            raise ValueError("needs max, max_rise or max_drop")
        return self


class BaseMonitorSettings(Settings):
    """The measure and bounds of a monitor in a gate or a scheduled check. Subclasses redeclare fields for help text."""

    measure: Literal[tuple(MEASURES)]  # type: ignore[valid-type]
    field: str | None = None
    rule: str | None = None
    by: str | None = None
    groups: GroupNames = []
    min: Threshold = None
    max: Threshold = None
    change: Change | None = None
    min_records: RecordCount = 1
    description: Text | None = None

    @property
    def has_lower_bound(self) -> bool:
        """Whether a low value can be a breach."""
        return self.min is not None or self.change is not None


class MonitorSettings(BaseMonitorSettings):
    field: str | None = None
    """What to measure. `$delay` is the seconds from event time to the Kafka timestamp."""
    rule: str | None = None
    """For fail_rate, the one rule to measure."""
    by: str | None = None
    """Measures each value of this field as a separate group."""
    groups: GroupNames = []
    """Groups to evaluate from the start, even if they never have a record."""
    window: Duration
    every: Duration | None = None
    """By default a tenth of the window, between 1s and 1m."""
    anomaly: StrictBool = False
    """Learns the expected range, so that no threshold is needed."""
    min_records: RecordCount = 1
    """A measure of values gives no verdict on fewer records than this."""
    breach_for: Duration = Field(0, alias="for")
    """How long a breach must last to open an incident."""
    recover_after: Duration | None = None
    """How long a group must be within its bounds for its incident to close."""
    allowed_delay: Duration = SECOND_MS
    """How long after its end a window waits for records."""
    forget_after: Duration = 7 * DAY_MS
    """How long a group without records is evaluated, unless it is listed in groups."""
    on_break: Literal["alert", "pause"] = "alert"
    """With `pause`, the gate also stops until it is resumed."""
    owner: Text | None = None
    runbook: Text | None = None

    @property
    def has_lower_bound(self) -> bool:
        return super().has_lower_bound or self.anomaly

    def build_policy(self) -> MonitorPolicy:
        return MonitorPolicy(
            window_ms=self.window,
            interval_ms=self.every or min(max(self.window // 1000 * 100, SECOND_MS), MINUTE_MS),
            recover_after_ms=self.recover_after,
            breach_for_ms=self.breach_for,
            allowed_delay_ms=self.allowed_delay,
            forget_after_ms=self.forget_after,
            detects_anomalies=self.anomaly,
            pauses_gate=self.on_break == "pause",
            description=self.description,
            owner=self.owner,
            runbook=self.runbook,
        )


@dataclass(frozen=True, kw_only=True)
class MonitorPolicy:
    """When a monitor is evaluated, and how it alerts. The defaults turn off what applies only to a stream."""

    window_ms: int  # 0 for a scheduled check without a period
    interval_ms: int
    recover_after_ms: int | None  # if None, it is derived from the window, and extended while the monitor flaps
    breach_for_ms: int = 0
    allowed_delay_ms: int = 0
    forget_after_ms: int = 0
    detects_anomalies: bool = False
    pauses_gate: bool = False
    description: str | None
    owner: str | None
    runbook: str | None


@dataclass(frozen=True, eq=False)
class Monitor:
    name: str
    settings: BaseMonitorSettings
    policy: MonitorPolicy
    column: Column | None
    group_column: Column | None
    event_time: Column | None
    measures_delay: bool
    min_threshold: float  # -inf and inf where there is no threshold
    max_threshold: float
    is_sampled: bool  # it measures a rule that checks only some records
    check: str | None = None  # the scheduled check whose runs it measures
    cases: tuple[Case, ...] = ()  # if `column` is not a common field, the cases whose records it measures

    @cached_property
    def measure(self) -> Measure:
        return MEASURES[self.settings.measure](self.window_ms)

    @property
    def window_ms(self) -> int:
        return self.policy.window_ms

    @property
    def interval_ms(self) -> int:
        return self.policy.interval_ms

    @cached_property
    def step_ms(self) -> int:
        """The length of the slices that workers summarize, such that every window ends on a slice boundary."""
        return math.gcd(self.window_ms, self.interval_ms)

    @cached_property
    def slice_ms(self) -> int:
        """Slices that have been evaluated are merged to this length. A long window's start is rounded to it."""
        return self.step_ms * math.ceil(self.window_ms / self.step_ms / MAX_SLICES)

    @cached_property
    def recover_after_ms(self) -> int:
        default_ms = max(min(self.window_ms, 15 * MINUTE_MS), _EVALUATIONS_TO_RECOVER * self.interval_ms)
        return default_ms if self.policy.recover_after_ms is None else self.policy.recover_after_ms

    @cached_property
    def expected_groups(self) -> list[str]:
        names = [str(group).lower() if type(group) is bool else str(group) for group in self.settings.groups]
        return names if self.group_column else [""]

    @cached_property
    def signature(self) -> str:
        """A hash of the settings that stored windows depend on, which excludes the thresholds."""
        columns = [
            column and (column.path.text, column.type.stored_name)
            for column in (self.column, self.group_column, self.event_time)
        ]
        measure, rule = self.settings.measure, self.settings.rule
        parts = (self.name, measure, rule, self.measures_delay, columns, self.window_ms, self.interval_ms)
        case_parts = [(case.discriminator.column.path.text, case.name) for case in self.cases]
        return hashlib.sha256(repr((*parts, *case_parts)).encode()).hexdigest()[:16]

    @cached_property
    def subject(self) -> str | None:
        return DELAY_FIELD if self.measures_delay else self.column.path.text if self.column else self.settings.rule

    @cached_property
    def unit(self) -> str:
        return "seconds" if self.measures_delay else self.measure.unit


def format_measurement(value: float | None, unit: str) -> str:
    if value is None or not math.isfinite(value):
        return "unknown"
    if unit == "share":
        return f"{100 * value:.3g}%"
    if unit == "seconds":
        return format_duration(value * 1000) if value >= 60 else f"{value:.3g}s"
    return f"{value:,.0f}" if 10_000 <= abs(value) < 1e15 else f"{value:.4g}"
