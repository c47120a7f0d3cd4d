"""The outages that block a gate, as reported in its log, its metrics and its readiness probe."""

import logging
import threading
import time
from collections.abc import Callable

from streamdq.core.errors import Unavailable
from streamdq.infra import metrics
from streamdq.infra.backoff import iter_backoff_seconds

log = logging.getLogger(__name__)
_LOG_INTERVAL_SECONDS = 30


class OperationCancelled(Exception):
    """A blocked operation was cancelled, because its partitions were revoked or the worker is stopping."""


class DependencyStatus:
    def __init__(self, gate: str) -> None:
        self._gate = gate
        self._outages: dict[str, Unavailable] = {}  # by the name of the blocked operation
        self._last_log_times: dict[str, float] = {}  # by dependency
        self._lock = threading.Lock()
        self._publish_metrics()

    def get_outage_reasons(self) -> list[str]:
        with self._lock:
            return sorted({str(cause) for cause in self._outages.values()})

    def record_outage(self, operation_name: str, cause: Unavailable) -> None:
        with self._lock:
            self._outages[operation_name] = cause
            last_log_time = self._last_log_times.get(cause.dependency, -_LOG_INTERVAL_SECONDS)
            if time.monotonic() > last_log_time + _LOG_INTERVAL_SECONDS:
                self._last_log_times[cause.dependency] = time.monotonic()
                log.warning("%s is waiting for %s", self._gate, cause)
            self._publish_metrics()

    def clear_outage(self, operation_name: str) -> None:
        with self._lock:
            if self._outages.pop(operation_name, None):
                self._publish_metrics()

    def retry_until_available[Result](
        self, operation_name: str, operation: Callable[[], Result], is_cancelled: Callable[[], bool]
    ) -> Result:
        """Retry `operation` on `Unavailable`, with backoff, so that an outage never fails a record."""
        backoff_delays = iter_backoff_seconds()
        try:
            while True:
                try:
                    return operation()
                except Unavailable as cause:
                    self.record_outage(operation_name, cause)
                time.sleep(next(backoff_delays))
                if is_cancelled():
                    raise OperationCancelled
        finally:
            self.clear_outage(operation_name)

    def _publish_metrics(self) -> None:
        unavailable_dependencies = {cause.dependency for cause in self._outages.values()}
        for dependency in {*metrics.DEPENDENCIES, *unavailable_dependencies, *self._last_log_times}:
            metrics.WAITING.labels(self._gate, dependency).set(dependency in unavailable_dependencies)
            if dependency not in unavailable_dependencies and dependency in self._last_log_times:
                del self._last_log_times[dependency]
                log.info("%s is no longer waiting for %s", self._gate, dependency)
