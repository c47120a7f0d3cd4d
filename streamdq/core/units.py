"""Parsing and formatting of durations, timestamps and fractions."""

import re
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any

from pydantic import BeforeValidator, WithJsonSchema

SECOND_MS, MINUTE_MS, HOUR_MS, DAY_MS = 1000, 60_000, 3_600_000, 86_400_000
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECONDS_PER_UNIT = {"w": 7 * DAY_MS, "d": DAY_MS, "h": HOUR_MS, "m": MINUTE_MS, "s": SECOND_MS, "ms": 1}
_DURATION_PART_PATTERN = r"([0-9]{1,15}(?:\.[0-9]+)?) ?(ms|s|m|h|d|w) ?"
_MAX_DURATION_MS = 3650 * DAY_MS


def parse_duration(text: Any) -> int:
    """Parse text such as `90s` or `1h30m` to milliseconds."""
    if not isinstance(text, str) or not re.fullmatch(f"(?:{_DURATION_PART_PATTERN})+", text):
        raise ValueError("must be a duration with a unit (ms, s, m, h, d or w), such as 90s or 1h30m")
    parts = re.findall(_DURATION_PART_PATTERN, text)
    milliseconds = round(sum(float(amount) * _MILLISECONDS_PER_UNIT[unit] for amount, unit in parts))
    if milliseconds > _MAX_DURATION_MS:
        raise ValueError("must be at most 3650d")
    return milliseconds


def format_duration(milliseconds: float) -> str:
    """Format with the two largest non-zero units, such as `1h30m`."""
    remaining_ms, parts = int(milliseconds), list[str]()
    for unit, unit_ms in _MILLISECONDS_PER_UNIT.items():
        if remaining_ms >= unit_ms and unit != "w":
            parts.append(f"{remaining_ms // unit_ms}{unit}")
            remaining_ms %= unit_ms
    return "".join(parts[:2]) or "0s"


def to_datetime(milliseconds: int) -> datetime:
    return EPOCH + timedelta(milliseconds=milliseconds)


def to_epoch_ms(timestamp: datetime) -> int:
    return round(timestamp.timestamp() * 1000)


def format_iso_time(milliseconds: float) -> str:
    timestamp = datetime.fromtimestamp(milliseconds / 1000, UTC)
    return timestamp.isoformat(timespec="milliseconds" if timestamp.microsecond else "seconds").replace("+00:00", "Z")


def parse_fraction(value: Any) -> float:
    """Parse `5%` or `0.05`."""
    try:
        fraction = float(value.removesuffix("%")) / 100 if str(value).endswith("%") else float(value)
    except TypeError, ValueError, OverflowError:
        fraction = -1
    if isinstance(value, bool) or not 0 <= fraction <= 1:
        raise ValueError("must be a fraction from 0% to 100%, such as 5% or 0.05")
    return fraction


_DURATION_SCHEMA = {"type": "string", "pattern": f"^({_DURATION_PART_PATTERN})+$"}
Duration = Annotated[int, BeforeValidator(parse_duration), WithJsonSchema(_DURATION_SCHEMA)]
UnitFraction = Annotated[float, BeforeValidator(parse_fraction), WithJsonSchema({"type": ["string", "number"]})]
