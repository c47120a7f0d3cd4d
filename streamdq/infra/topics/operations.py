"""Validates and records operator actions, for both the CLI and the HTTP API."""

from collections.abc import Collection
from typing import Protocol

from streamdq.core.errors import StreamdqError, format_suggestion
from streamdq.core.monitors.builtin import BUILTIN_MONITORS
from streamdq.core.units import DAY_MS, to_datetime
from streamdq.infra.clock import get_now_ms
from streamdq.infra.kafka.cluster import Cluster
from streamdq.infra.topics import control
from streamdq.infra.topics.control import Action

MAX_TEXT_LENGTH = 1000
_MAX_DURATION_DAYS = 30  # so that a forgotten override or silence expires


class ActionTargets(Protocol):
    """The names of a gate's rules and monitors."""

    @property
    def rules(self) -> Collection[str]: ...
    @property
    def monitors(self) -> Collection[str]: ...


def validate_audit_fields(by: str, reason: str) -> None:
    if not reason.strip() or not by.strip() or max(len(reason), len(by)) > MAX_TEXT_LENGTH:
        raise StreamdqError(f"`by` and `reason` must each have 1 to {MAX_TEXT_LENGTH:,} characters")


def execute_action(
    cluster: Cluster,
    gate: str,
    targets: ActionTargets,
    *,
    kind: control.ActionType,
    by: str,
    reason: str,
    subject: str | None = None,
    duration_ms: int | None = None,
) -> Action:
    """Append the action to the control topic. Raise `StreamdqError` if it is invalid or would have no effect."""
    validate_audit_fields(by, reason)
    is_timed = kind in control.TIMED_ACTION_TYPES
    if is_timed == (duration_ms is None) or (subject is not None and not is_timed):
        raise StreamdqError("an override or a silence needs 'for'; a pause or a resume takes neither it nor 'subject'")
    if (duration_ms or 0) > _MAX_DURATION_DAYS * DAY_MS:
        raise StreamdqError(f"an override or a silence lasts for at most {_MAX_DURATION_DAYS} days")
    if kind == "override" or subject is not None:
        monitor_names = [*targets.monitors, *(monitor.name for monitor in BUILTIN_MONITORS)]
        subject_type, subject_names = ("rule", targets.rules) if kind == "override" else ("monitor", monitor_names)
        if subject not in subject_names:
            suggestion = format_suggestion(subject or "", subject_names)
            raise StreamdqError(f"{gate} has no {subject_type} '{subject or ''}' to {kind}{suggestion}")
    now = get_now_ms()
    until = None if duration_ms is None else to_datetime(now + duration_ms)
    action = Action(
        gate=gate, kind=kind, subject=subject, by=by, created_at=to_datetime(now), until=until, reason=reason
    )
    control.CONTROL.append(cluster, action)
    return action
