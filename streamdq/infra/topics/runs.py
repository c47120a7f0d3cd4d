"""Run requests and results of scheduled checks."""

import threading
import uuid
from collections.abc import Collection
from contextlib import closing
from datetime import UTC, datetime, timedelta
from typing import Literal

import msgspec

from streamdq.core.errors import StreamdqError, format_suggestion
from streamdq.core.parent_run_id import parse_parent_run_id
from streamdq.core.units import DAY_MS
from streamdq.core.unmatched_fields import UnmatchedField
from streamdq.infra.kafka.cluster import Cluster
from streamdq.infra.kafka.scan import follow_topic
from streamdq.infra.kafka.writer import send_batch
from streamdq.infra.topics import status
from streamdq.infra.topics.internal_topic import JsonTopic, add_version_prefix, get_summaries_topic
from streamdq.infra.topics.operations import MAX_TEXT_LENGTH

TRIGGER_KEY = "trigger"  # the record key of a `RunRequest` in the summaries topic
_MIN_RUN_TIME = datetime(2000, 1, 1, tzinfo=UTC)


class RunRequest(msgspec.Struct, kw_only=True):
    id: str = msgspec.field(default_factory=lambda: str(uuid.uuid4()))
    check: str
    scheduled_at: datetime = msgspec.field(name="at")  # determines the period that the run covers
    by: str | None = None  # None for a run that the schedule started
    parent: str | None = None  # an orchestrator's run, as NAMESPACE/JOB/RUN_ID
    root: str | None = None  # the root ancestor of `parent`


class Run(msgspec.Struct, kw_only=True):
    version: int = 1
    id: str
    gate: str
    check: str
    scheduled_at: datetime = msgspec.field(name="at")
    by: str | None
    finished_at: datetime
    result: Literal["passed", "failed", "error"]
    problems: dict[str, str] = {}  # by monitor
    records: int = 0
    quarantined: int = 0  # records that a gate would quarantine; a check moves none
    rules: dict[str, dict[str, int]] = {}  # `checked` and `failed`, by rule
    from_offsets: bool = False  # the records were counted, not read
    unmatched_fields: list[UnmatchedField] = []


# Created only if a topology has scheduled checks.
RUNS = JsonTopic(
    "streamdq.runs",
    is_compacted=False,
    retention_ms=30 * DAY_MS,
    value_type=Run,
    get_key=lambda run: f"{run.gate}/{run.check}",
)


def trigger_run(
    cluster: Cluster,
    gate: str,
    check: str,
    by: str,
    scheduled_at: datetime | None = None,
    parent: str | None = None,
    root: str | None = None,
) -> RunRequest:
    """Request a run from the gate's monitor leader, and return once Kafka has acknowledged the request.

    Raise `StreamdqError` if `check` does not exist. The run gets the id of the returned request.
    """
    if not by.strip() or len(by) > MAX_TEXT_LENGTH:
        raise StreamdqError(f"`by` must have 1 to {MAX_TEXT_LENGTH:,} characters")
    now = datetime.now(UTC)
    if scheduled_at and not _MIN_RUN_TIME <= scheduled_at <= now + timedelta(days=1):
        raise StreamdqError("`at` must be between the year 2000 and a day from now")
    for name in filter(None, (parent, root)):
        parse_parent_run_id(name)
    gate_status = status.read_gate_status(cluster, gate)
    require_check(gate, check, gate_status.scheduled)
    request = RunRequest(check=check, scheduled_at=scheduled_at or now, by=by, parent=parent, root=root)
    # The leader commits this topic's offset with its checkpoint, so the request is processed exactly once.
    summaries_topic = get_summaries_topic(gate, is_observer=gate_status.clean is None)
    send_batch(cluster, summaries_topic.build_batch({TRIGGER_KEY: add_version_prefix(msgspec.msgpack.encode(request))}))
    return request


def require_check(gate: str, check: str, check_names: Collection[str]) -> None:
    if check not in check_names:
        raise StreamdqError(f"{gate} has no scheduled check '{check}'{format_suggestion(check, check_names)}")


def wait_for_run(cluster: Cluster, run_id: str, timeout_seconds: float) -> Run | None:
    """Return the run, or None if it does not finish within `timeout_seconds`."""
    expired = threading.Event()
    timer = threading.Timer(timeout_seconds, expired.set)
    timer.start()
    try:
        with closing(follow_topic(cluster, RUNS.name, 0, expired)) as batches:
            return next((run for batch, _, _ in batches for run in RUNS.decode(batch.values) if run.id == run_id), None)
    finally:
        timer.cancel()
