"""Operator actions: a log in Kafka that every worker follows."""

from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Literal

import msgspec

from streamdq.infra.topics.internal_topic import JsonTopic

ActionType = Literal["pause", "resume", "override", "silence"]
TIMED_ACTION_TYPES: tuple[ActionType, ...] = ("override", "silence")


class Action(msgspec.Struct, kw_only=True):
    version: int = 1
    gate: str
    kind: ActionType
    subject: str | None = None  # the rule that is overridden, or the monitor that is silenced (None for all)
    by: str
    created_at: datetime = msgspec.field(name="at")
    until: datetime | None = None
    reason: str


CONTROL = JsonTopic("streamdq.control", is_compacted=False, value_type=Action, get_key=lambda action: action.gate)


@dataclass(frozen=True)
class Controls:
    """The state that results from applying a gate's actions in order."""

    pause_action: Action | None = None
    resumed_at: datetime | None = None
    timed_actions: dict[tuple[str, str | None], Action] = field(default_factory=dict)  # the latest, by kind and subject

    def apply_action(self, action: Action) -> Controls:
        if action.kind == "pause":
            return replace(self, pause_action=self.pause_action or action)
        if action.kind == "resume":  # resuming a running gate must not disable its circuit breaker
            return replace(self, pause_action=None, resumed_at=action.created_at) if self.pause_action else self
        return replace(self, timed_actions={**self.timed_actions, (action.kind, action.subject): action})

    def get_active_actions(self, action_type: str, now: datetime) -> list[Action]:
        actions = self.timed_actions.values()
        return [action for action in actions if action.kind == action_type and action.until and action.until > now]

    def get_overridden_rules(self, now: datetime) -> set[str]:
        return {str(action.subject) for action in self.get_active_actions("override", now)}

    def is_silenced(self, monitor: str, now: datetime) -> bool:
        return any(action.subject in (None, monitor) for action in self.get_active_actions("silence", now))
