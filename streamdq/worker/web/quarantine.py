"""Endpoints for triage and replay. Sensitive values are always masked, and fixes are restricted to SQL."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

from pydantic import AwareDatetime, Field, StrictBool

from streamdq.core.errors import StreamdqError, Unavailable
from streamdq.core.units import to_epoch_ms
from streamdq.gate.gate import Gate
from streamdq.quarantine import QuarantineReader, Selection
from streamdq.quarantine.discard import Discarded, discard_records
from streamdq.quarantine.masking import Masker
from streamdq.quarantine.pagination import MAX_PAGE_RECORDS, Page, read_page
from streamdq.quarantine.summary import Summary, summarize_quarantine
from streamdq.replay import Request, Result, replay
from streamdq.replay.fixes import compile_fix
from streamdq.worker.web.access import Role
from streamdq.worker.web.admission import RESOLUTION_LIMIT, SCAN_LIMIT
from streamdq.worker.web.endpoints import ApiModel, RequestContext, Routes
from streamdq.worker.web.errors import HttpError

routes = Routes("Quarantine", prefix="/v1/gates/{gate}/quarantine")
_BoundedText = Annotated[str, Field(max_length=1000)]
_PartitionOffset = Annotated[str, Field(pattern="^[0-9]{1,9}:[0-9]{1,15}$")]
_resolution_lock = threading.Lock()


class RecordFilter(ApiModel):
    """Selects the open records that match every given filter."""

    rule: list[_BoundedText] = Field([], max_length=1000)
    """The record failed any of these rules."""
    since: AwareDatetime | None = None
    """The record was quarantined at or after this time."""
    until: AwareDatetime | None = None
    """The record was quarantined before this time."""
    where: str | None = Field(None, max_length=10_000)
    """SQL, as in a check. It cannot read a sensitive field."""
    position: list[_BoundedText] = Field([], max_length=MAX_PAGE_RECORDS)
    """TOPIC:PARTITION:OFFSET, in the source or in the quarantine topic."""

    def to_selection(self, gate: Gate) -> Selection:
        since_ms, until_ms = (to_epoch_ms(timestamp) if timestamp else None for timestamp in (self.since, self.until))
        selection = Selection(
            rules=tuple(self.rule), since=since_ms, until=until_ms, where=self.where, positions=tuple(self.position)
        )
        Masker(gate.engine.rules, unmask=False).check_condition(self.where)
        return selection


class SummaryQuery(RecordFilter):
    by: list[_BoundedText] = Field([], max_length=5)
    """Also group by these fields, `$key` or `$headers.NAME`."""
    top: int = Field(10, ge=1, le=1000)


class PageQuery(RecordFilter):
    limit: int = Field(20, ge=1, le=MAX_PAGE_RECORDS)
    after: list[_PartitionOffset] = []
    """PARTITION:OFFSET for each member of the last page's `after`."""


class ResolutionRequest(RecordFilter):
    by: str
    """The operator's name, recorded in the ledger."""
    reason: str
    dry_run: StrictBool = False
    """Only count, and show what a fix would do."""


class Replay(ResolutionRequest):
    fix: list[Annotated[str, Field(max_length=10_000)]] = Field([], max_length=20)
    """SQL assignments, such as `currency = upper(currency)`, in order. A sensitive field can only be set to NULL."""
    waive: list[_BoundedText] = Field([], max_length=1000)
    """Rules that the records may fail."""
    allow_duplicates: StrictBool = False
    """Needed to waive a uniqueness rule."""
    allow_different_rules: StrictBool = False
    """Needed if this worker's rules differ from those that the gate last reported."""
    rate: int | None = Field(None, ge=1, le=10**9)
    """The maximum number of records to release per second."""

    def validate_fixes(self, gate: Gate) -> tuple[str, ...]:
        """Reject fixes whose dry-run counts would reveal a sensitive value, by reading it or by assigning a guess."""
        sensitive_fields = set(gate.engine.rules.sensitive_fields)
        for fix_sql in self.fix:
            fix = compile_fix(fix_sql, gate.engine, sql_only=True)
            for target in fix.get_derived_fields(sensitive_fields):
                raise StreamdqError(f"fix: the formula for {target} reads a sensitive field; use 'streamdq replay'")
            for target in fix.get_non_null_targets() & sensitive_fields:
                raise StreamdqError(f"fix: {target} is sensitive; set it to NULL, or use 'streamdq replay'")
        return tuple(self.fix)


class Discard(ResolutionRequest):
    all: StrictBool = False
    """Required if no filter is given."""


@routes.get("", Role.VIEWER, concurrency_limit=SCAN_LIMIT, operation_id="quarantine_summary")
def get_quarantine_summary(context: RequestContext, gate: str, query: SummaryQuery) -> Summary:
    """Count open records, by rule and by the given fields."""
    local_gate = context.app.get_gate(gate)
    reader = _create_reader(context, local_gate, query.to_selection(local_gate))
    return summarize_quarantine(reader, by=query.by, top=query.top)


@routes.get("/records", Role.VIEWER, concurrency_limit=SCAN_LIMIT, operation_id="quarantine_records")
def list_quarantine_records(context: RequestContext, gate: str, query: PageQuery) -> Page:
    """A page of open records, decoded and masked, oldest first within each partition."""
    local_gate = context.app.get_gate(gate)
    after = {int(partition): int(offset) for partition, offset in (position.split(":") for position in query.after)}
    reader = _create_reader(context, local_gate, query.to_selection(local_gate))
    return read_page(reader, limit=query.limit, after=after)


@routes.post("/replay", Role.OPERATOR, concurrency_limit=RESOLUTION_LIMIT, operation_id="quarantine_replay")
def replay_quarantine_records(context: RequestContext, gate: str, body: Replay) -> Result:
    """Fix open records, evaluate them again, and release those that pass.

    It responds on completion, and continues if the client disconnects. A repeated request releases no record twice.
    """
    local_gate = context.app.get_gate(gate)
    request = Request(
        by=body.by,
        reason=body.reason,
        selection=body.to_selection(local_gate),
        fixes=body.validate_fixes(local_gate),
        sql_only=True,
        waive=tuple(body.waive),
        allow_duplicates=body.allow_duplicates,
        allow_different_rules=body.allow_different_rules,
        dry_run=body.dry_run,
        rate=body.rate,
    )

    def on_progress(_: object) -> None:
        if body.dry_run:
            _raise_if_cancelled(context, local_gate)

    with _acquire_resolution_lock(body):
        connections = context.app.deployment.connections
        return replay(local_gate.topology, connections, request, on_progress, local_gate.state.stop_event)


@routes.post("/discard", Role.OPERATOR, concurrency_limit=RESOLUTION_LIMIT, operation_id="quarantine_discard")
def discard_quarantine_records(context: RequestContext, gate: str, body: Discard) -> Discarded:
    """Resolve records permanently, without releasing them."""
    local_gate = context.app.get_gate(gate)
    selection = body.to_selection(local_gate)
    if body.all != (selection == Selection()):
        raise StreamdqError("give either 'all', or some of 'rule', 'since', 'until', 'where' and 'position'")
    quarantine_reader = _create_reader(context, local_gate, selection, is_cancellable=body.dry_run)
    with _acquire_resolution_lock(body):
        return discard_records(quarantine_reader, by=body.by, reason=body.reason, dry_run=body.dry_run)


@contextmanager
def _acquire_resolution_lock(body: ResolutionRequest) -> Iterator[None]:
    """Reject a concurrent run, for example from a double click, because it would fence the first."""
    if body.dry_run:
        yield
    elif _resolution_lock.acquire(blocking=False):
        try:
            yield
        finally:
            _resolution_lock.release()
    else:
        raise HttpError(409, "this worker is already replaying or discarding; try again when that is done")


def _create_reader(
    context: RequestContext, gate: Gate, selection: Selection, *, is_cancellable: bool = True
) -> QuarantineReader:
    def on_progress(completed: int, total: int) -> None:
        if is_cancellable:
            _raise_if_cancelled(context, gate)

    return QuarantineReader(gate.cluster, gate.topology, gate.engine, selection, on_progress)


def _raise_if_cancelled(context: RequestContext, gate: Gate) -> None:
    """Scanning a large quarantine slows the gates, so stop when the client disconnects or the gate stops."""
    if context.request.transport is None or gate.state.stop_event.is_set():
        raise Unavailable("the quarantine scan was cancelled", "kafka")
