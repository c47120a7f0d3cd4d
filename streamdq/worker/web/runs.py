"""Endpoints that trigger scheduled checks and return their results."""

from collections import deque
from typing import Annotated

import msgspec
from aiohttp import web
from pydantic import AwareDatetime, Field

from streamdq.infra.topics import runs
from streamdq.infra.topics.operations import MAX_TEXT_LENGTH
from streamdq.infra.topics.runs import Run
from streamdq.worker.web.access import Role
from streamdq.worker.web.admission import RUN_POLL_LIMIT
from streamdq.worker.web.endpoints import ApiModel, RequestContext, Routes
from streamdq.worker.web.errors import HttpError
from streamdq.worker.web.long_poll import Pending, WaitQuery, build_pending_response

routes = Routes("Scheduled checks", prefix="/v1/gates/{gate}")
_RunName = Annotated[str, Field(max_length=MAX_TEXT_LENGTH)]


class Trigger(ApiModel):
    by: str
    """The requester's name."""
    at: AwareDatetime | None = None
    """The scheduled time, which determines the period that the run covers. By default, now."""
    parent: _RunName | None = None
    """An orchestrator's run, as NAMESPACE/JOB/RUN_ID, for lineage."""
    root: _RunName | None = None
    """The root ancestor of `parent`."""


class RunFilter(ApiModel):
    check: str | None = None
    limit: int = Field(100, ge=1, le=1000)


class Runs(msgspec.Struct):
    runs: list[Run]


@routes.post("/checks/{check}/runs", Role.OPERATOR, status=202)
def trigger_check(context: RequestContext, gate: str, check: str, body: Trigger) -> Pending:
    """Run a scheduled check now, on the gate's monitor leader, and get the run's id."""
    if check not in context.app.get_gate_status(gate).scheduled:
        raise HttpError(404, f"{gate} has no scheduled check '{check[:100]}'")
    return Pending(id=runs.trigger_run(context.cluster, gate, check, body.by, body.at, body.parent, body.root).id)


@routes.get("/runs", Role.VIEWER, operation_id="finished_runs")
def list_finished_runs(context: RequestContext, gate: str, query: RunFilter) -> Runs:
    """The finished runs of a gate's scheduled checks, newest first."""
    context.app.get_gate_status(gate)
    all_runs = runs.RUNS.read_all(context.cluster)
    latest_runs = deque((run for run in all_runs if run.gate == gate and query.check in (None, run.check)), query.limit)
    return Runs([*reversed(latest_runs)])


@routes.get("/runs/{run}", Role.VIEWER, concurrency_limit=RUN_POLL_LIMIT, response_types={200: Run, 202: Pending})
def fetch_run(context: RequestContext, gate: str, run: str, query: WaitQuery) -> Run | web.Response:
    """One run's result. 202 while it has not finished."""
    context.app.get_gate_status(gate)
    result = next((candidate for candidate in runs.RUNS.read_all(context.cluster) if candidate.id == run), None)
    if not result and query.wait:
        result = runs.wait_for_run(context.cluster, run, query.wait)
    if result and result.gate != gate:
        raise HttpError(404, f"the run belongs to a gate other than {gate}")
    return result or build_pending_response(run)
