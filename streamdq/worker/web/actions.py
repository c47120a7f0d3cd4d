"""Endpoints for operator actions and the audit log."""

from datetime import datetime
from typing import Literal

import msgspec
from pydantic import Field

from streamdq.core.units import Duration
from streamdq.infra.topics import control, ledger, operations
from streamdq.infra.topics.control import Action
from streamdq.worker.web.access import Role
from streamdq.worker.web.endpoints import ApiModel, RequestContext, Routes

routes = Routes("Operator actions")
_MAX_LISTED_ENTRIES = 200


class NewAction(ApiModel):
    kind: control.ActionType
    subject: str | None = Field(None, max_length=operations.MAX_TEXT_LENGTH)
    """The rule to override, or the monitor to silence. A silence without one covers all monitors."""
    duration_ms: Duration | None = Field(None, alias="for")
    """How long an override or a silence lasts. 0s ends one."""
    by: str
    reason: str


class LedgerRun(msgspec.Struct):
    """A replay or a discard."""

    kind: Literal["released", "discarded"]
    records: int
    by: str
    timestamp: datetime = msgspec.field(name="at")
    reason: str
    waived: list[str]
    fix: str | None


class ActionLog(msgspec.Struct):
    actions: list[Action]
    runs: list[LedgerRun]


@routes.post("/v1/gates/{gate}/actions", Role.OPERATOR, operation_id="act")
def create_action(context: RequestContext, gate: str, body: NewAction) -> Action:
    """Pause or resume a gate, turn a rule into a warning, or silence alerts, on every worker."""
    return operations.execute_action(context.cluster, gate, context.app.get_gate_status(gate), **dict(body))


@routes.get("/v1/gates/{gate}/actions", Role.VIEWER, operation_id="actions")
def list_actions(context: RequestContext, gate: str) -> ActionLog:
    """The latest 200 actions, and the latest 200 replays and discards, newest first."""
    context.app.get_gate_status(gate)
    runs: dict[str, LedgerRun] = {}
    for entry in ledger.get_ledger_topic(gate).read_all(context.cluster):
        empty_run = LedgerRun(entry.action, 0, entry.by, entry.created_at, entry.reason, entry.waived, entry.fix)
        runs.setdefault(entry.run, empty_run).records += sum(offsets.count for offsets in entry.records)
    actions = [action for action in control.CONTROL.read_all(context.cluster) if action.gate == gate]
    return ActionLog(actions[::-1][:_MAX_LISTED_ENTRIES], [*reversed(runs.values())][:_MAX_LISTED_ENTRIES])
