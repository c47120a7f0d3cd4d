"""Reports the life cycle of a run. The caller only adds counts; a background thread builds and sends the events."""

import atexit
import logging
import threading
import time
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from types import TracebackType
from typing import Self, override

from streamdq.core.errors import StreamdqError, Unavailable
from streamdq.core.rule_counts import RuleCounts
from streamdq.infra import metrics
from streamdq.infra.backoff import iter_backoff_seconds
from streamdq.infra.connections import Connections
from streamdq.sinks.lineage.model import Job, RunCounts, RunState
from streamdq.sinks.lineage.settings import Catalogue

log = logging.getLogger(__name__)
_FLUSH_TIMEOUT_SECONDS = 5  # at process exit
_DELIVERY_TIMEOUT_SECONDS = 600  # retries stop this long after the run has ended
_MAX_BACKOFF_SECONDS = 30
_active_runs: set[ReportedRun] = set()


class LineageRun:
    """The no-op run, used when lineage is not configured. As a context manager, a run ends with its block."""

    get_totals: Callable[[], RunCounts] | None = None  # returns the cumulative counts of a check or a replay

    def begin_run(self) -> None:
        """Calls after the first have no effect."""

    def add_counts(self, counts: RuleCounts) -> None:
        """Add the counts of a batch that a gate has committed."""

    def end_run(self, state: RunState, error: str | None = None) -> None:
        """Return without blocking. Calls after the first have no effect."""

    def __enter__(self) -> Self:
        self.begin_run()
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if isinstance(error, Exception):  # only a `StreamdqError` is known to contain no sensitive value
            self.end_run("FAIL", str(error) if isinstance(error, StreamdqError) else type(error).__name__)
        else:
            self.end_run("ABORT" if error else "COMPLETE")


class ReportedRun(LineageRun):
    """Memory is bounded during an outage: while one event is retried, counts are merged into the next."""

    def __init__(
        self,
        job: Job,
        catalogue: Catalogue,
        connections: Connections,
        get_totals: Callable[[], RunCounts] | None = None,
    ) -> None:
        # Imported lazily: importing openlineage takes longer than the start-up of most commands.
        from streamdq.sinks.lineage.events import EventBuilder
        from streamdq.sinks.lineage.transport import send_event

        self.get_totals = get_totals
        self._job, self._report_interval_seconds = job, catalogue.every / 1000
        self._event_builder = EventBuilder(job, catalogue)
        self._send_event = partial(send_event, catalogue=catalogue, connections=connections)
        self._counts, self._lock = RuleCounts(), threading.Lock()
        self._final_event: tuple[RunState, datetime, str | None] | None = None
        self._ended = threading.Event()
        self._has_logged_failure = False
        self._thread = threading.Thread(target=self._emit_events, name=f"lineage {job.name}", daemon=True)

    @override
    def begin_run(self) -> None:
        with self._lock:
            if not self._thread.ident:
                self._start_time = datetime.now(UTC)
                _active_runs.add(self)
                self._thread.start()

    @override
    def add_counts(self, counts: RuleCounts) -> None:
        with self._lock:
            self._counts.merge_counts(counts)

    @override
    def end_run(self, state: RunState, error: str | None = None) -> None:
        self.begin_run()
        self._final_event = self._final_event or (state, datetime.now(UTC), error)
        self._ended.set()

    def _emit_events(self) -> None:
        try:
            self._deliver_event("START", self._start_time)
            while not self._ended.wait(self._report_interval_seconds):
                self._deliver_event("RUNNING", datetime.now(UTC))
            assert self._final_event
            self._deliver_event(*self._final_event)
        finally:
            _active_runs.discard(self)

    def _deliver_event(self, state: RunState, event_time: datetime, error_message: str | None = None) -> None:
        counts = None if state == "START" else self._collect_counts()
        event = self._event_builder.build_event(state, event_time, counts, error_message)
        for backoff_seconds in iter_backoff_seconds(0.25, _MAX_BACKOFF_SECONDS):
            try:
                self._send_event(event)
            except Exception as error:
                will_retry = isinstance(error, Unavailable) and not self._is_delivery_timed_out()
                self._record_failure(error, will_retry)
                if not will_retry:
                    return
            else:
                self._has_logged_failure = False
                metrics.LINEAGE_EVENTS.labels(self._job.name, "delivered").inc()
                return
            time.sleep(backoff_seconds)

    def _collect_counts(self) -> RunCounts | None:
        """A gate runs indefinitely, so each of its events has the counts since the previous event, not totals."""
        if self._job.job_type != "GATE":
            return self.get_totals() if self.get_totals else None
        with self._lock:
            counts, self._counts = self._counts, RuleCounts()
        return RunCounts(counts)

    def _is_delivery_timed_out(self) -> bool:
        now = datetime.now(UTC)
        end_time = self._final_event[1] if self._final_event else now
        return (now - end_time).total_seconds() > _DELIVERY_TIMEOUT_SECONDS

    def _record_failure(self, error: Exception, will_retry: bool) -> None:
        if not will_retry or not self._has_logged_failure:
            cause = error if isinstance(error, StreamdqError) else type(error).__name__  # others may contain a secret
            outcome = "will be retried" if will_retry else "is dropped"
            log.warning("%s: a lineage event %s: %s", self._job.name, outcome, cause)
        self._has_logged_failure = True
        metrics.LINEAGE_EVENTS.labels(self._job.name, "failed" if will_retry else "dropped").inc()


@atexit.register
def _flush_ended_runs() -> None:
    deadline = time.monotonic() + _FLUSH_TIMEOUT_SECONDS
    for run in _active_runs.copy():
        if run._ended.is_set():
            run._thread.join(max(deadline - time.monotonic(), 0))
            if run._thread.is_alive():
                log.warning("%s: the final lineage event was not delivered before exit", run._job.name)
