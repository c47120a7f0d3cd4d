"""Delivers alerts from the durable outbox. Each sink has a thread, so a slow one delays nothing else."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple, override

from msgspec import structs

from streamdq.core.errors import StreamdqError
from streamdq.core.monitors.incident import Alert
from streamdq.infra import metrics
from streamdq.infra.backoff import iter_backoff_seconds
from streamdq.infra.connections import Connections
from streamdq.sinks.base import AlertRejected, Sink

log = logging.getLogger(__name__)
_MAX_BACKOFF_SECONDS = 30
_REFRESH_INTERVAL_SECONDS = 60
_STOP_TIMEOUT_SECONDS = 3
_MAX_PENDING_ALERTS = 1000  # per sink; beyond it, the oldest are dropped


class DroppedAlert(NamedTuple):
    alert: Alert
    description: str


class AlertDispatcher:
    def __init__(
        self, gate: str, sinks: Mapping[str, Sink], connections: Connections, outbox: dict[str, list[Alert]]
    ) -> None:
        """`outbox` is part of the checkpoint. An alert leaves it only if it is accepted, or reported as dropped."""
        self._gate, self._outbox = gate, outbox
        self._dropped_alerts: list[DroppedAlert] = []
        for sink_name in outbox.keys() - sinks.keys():
            if dropped_alerts := outbox.pop(sink_name):
                log.warning("%s: dropped %d alerts for the removed sink %s", gate, len(dropped_alerts), sink_name)
        self._workers = {name: _SinkWorker(gate, name, sink, connections) for name, sink in sinks.items()}

    def enqueue_alert(self, alert: Alert) -> None:
        for sink_name in self._workers:
            pending_alerts = self._outbox.setdefault(sink_name, [])
            pending_alerts.append(structs.replace(alert, incidents=list(alert.incidents)))
            if len(pending_alerts) > _MAX_PENDING_ALERTS:
                cause = f"the outbox holds {_MAX_PENDING_ALERTS:,} alerts"
                self._drop_alert(sink_name, pending_alerts.pop(1), cause)  # index 0 may be in flight

    def dispatch_alerts(self, firing_alerts: list[Alert]) -> None:
        """Call only after a commit, so that no alert is sent that a crash could roll back."""
        for sink_name, worker in self._workers.items():
            pending_alerts = self._outbox.get(sink_name)
            worker.firing_alerts = [] if pending_alerts else firing_alerts
            if pending_alerts and not worker.is_busy:
                worker.is_busy = True
                worker.alert_queue.put(pending_alerts[0])

    def remove_completed_alerts(self) -> bool:
        """Removes delivered and rejected alerts from the outbox, and returns whether there were any."""
        completed_workers = {name: worker for name, worker in self._workers.items() if worker.completed_event.is_set()}
        for sink_name, worker in completed_workers.items():
            worker.completed_event.clear()
            worker.is_busy = False
            alert = self._outbox[sink_name].pop(0)
            if worker.rejection_cause:
                self._drop_alert(sink_name, alert, worker.rejection_cause)
        return bool(completed_workers)

    def pop_dropped_alerts(self) -> list[DroppedAlert]:
        dropped_alerts, self._dropped_alerts = self._dropped_alerts, []
        return dropped_alerts

    def count_pending_alerts(self) -> dict[str, int]:
        return {sink_name: len(self._outbox.get(sink_name, ())) for sink_name in self._workers}

    def stop(self) -> None:
        """Waits briefly for deliveries in progress, so that the next leader does not repeat them."""
        deadline = time.monotonic() + _STOP_TIMEOUT_SECONDS
        running_workers = [worker for worker in self._workers.values() if not worker.stop_event.is_set()]
        for worker in running_workers:
            worker.stop_event.set()
            worker.alert_queue.put(None)
        for worker in running_workers:
            worker.join(max(deadline - time.monotonic(), 0))

    def _drop_alert(self, sink_name: str, alert: Alert, cause: str) -> None:
        description = f"the {alert.status} alert of {alert.monitor} was not delivered to {sink_name} ({cause})"
        log.error("%s: %s", self._gate, description)
        metrics.DELIVERIES.labels(self._gate, sink_name, "dropped").inc()
        self._dropped_alerts.append(DroppedAlert(alert, description))


class _SinkWorker(threading.Thread):
    def __init__(self, gate: str, sink_name: str, sink: Sink, connections: Connections) -> None:
        super().__init__(name=f"{gate} sink {sink_name}", daemon=True)
        self._gate, self._sink_name, self._sink, self._connections = gate, sink_name, sink, connections
        self.alert_queue = queue.SimpleQueue[Alert | None]()
        self.completed_event, self.stop_event = threading.Event(), threading.Event()
        self.rejection_cause: str | None = None  # of the completed alert
        self.is_busy = False
        self.firing_alerts: list[Alert] = []
        for result in ("delivered", "failed", "dropped"):
            metrics.DELIVERIES.labels(gate, sink_name, result)
        self.start()

    @override
    def run(self) -> None:
        while not self.stop_event.is_set():
            try:
                if alert := self.alert_queue.get(timeout=_REFRESH_INTERVAL_SECONDS):
                    self._deliver_alert(alert)
            except queue.Empty:
                self._call_sink(partial(self._sink.refresh_alerts, self.firing_alerts, self._connections))

    def _deliver_alert(self, alert: Alert) -> None:
        """Retries until the sink accepts `alert`, or has rejected both it and its short form."""
        backoff_delays = iter_backoff_seconds(0.5, _MAX_BACKOFF_SECONDS)
        variants, error = [alert, _shorten_alert(alert)], None
        while variants and (error := self._call_sink(partial(self._sink.send, variants[0], self._connections))):
            if isinstance(error, AlertRejected):
                del variants[0]
            elif self.stop_event.wait(next(backoff_delays)):
                return
        if not error:
            metrics.DELIVERIES.labels(self._gate, self._sink_name, "delivered").inc()
        self.rejection_cause = str(error) if error else None
        self.completed_event.set()

    def _call_sink(self, operation: Callable[[], None]) -> Exception | None:
        """Returns the error, if any, after logging it."""
        try:
            operation()
        except Exception as error:
            cause = error if isinstance(error, StreamdqError) else type(error).__name__  # others may contain a secret
            outcome = "rejected an alert" if isinstance(error, AlertRejected) else "failed, and will be retried"
            log.warning("%s: the sink %s %s: %s", self._gate, self._sink_name, outcome, cause)
            metrics.DELIVERIES.labels(self._gate, self._sink_name, "failed").inc()
            return error.with_traceback(None)
        return None


def _shorten_alert(alert: Alert) -> Alert:
    """Omits all text from records and settings. One incident remains, because a receiver may require it."""
    incidents = [
        structs.replace(incident, group=None, error=None, owner=None, runbook=None) for incident in alert.incidents[:1]
    ]
    summary = f"{alert.monitor} is {alert.status}; the full alert was rejected, so see 'streamdq incidents'"
    return structs.replace(alert, summary=summary, incidents=incidents, description=None, owner=None, runbook=None)
