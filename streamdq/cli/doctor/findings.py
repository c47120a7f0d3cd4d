"""The result of a diagnostic check, and formatting for its message."""

from typing import Literal

import msgspec


class Finding(msgspec.Struct, frozen=True):
    # A problem stops a gate or breaks a guarantee. A warning is a risk that an operator may accept.
    level: Literal["ok", "skipped", "warning", "problem"]
    check: str
    message: str
    remediation: str | None = msgspec.field(name="mend", default=None)
    gate: str | None = None  # None if the finding applies to all gates
    measurements: dict[str, float] = msgspec.field(name="figures", default_factory=dict)  # the numbers in `message`


def format_bytes(byte_count: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if byte_count >= scale:
            return f"{byte_count / scale:,.1f} {unit}"
    return f"{byte_count:.0f} bytes"


def format_alter_topic_command(topic: str, setting: str) -> str:
    return f"kafka-configs.sh --alter --topic {topic} --add-config {setting}"
