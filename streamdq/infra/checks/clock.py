"""Measures how long a child process has computed or waited, excluding time in which it could do neither."""

import time
from contextlib import suppress

import psutil

SAMPLE_INTERVAL_SECONDS = 0.05


class CallClock:
    """Time does not count while the process is stopped or queued for a CPU, or while the sampling process is."""

    def __init__(self, process_id: int) -> None:
        self._process_id = process_id
        self._previous_sample: tuple[float, float] | None = None  # monotonic time and CPU time
        self._computing_seconds = self._waiting_seconds = 0.0

    @property
    def elapsed_seconds(self) -> float:
        return self._computing_seconds + self._waiting_seconds

    @property
    def is_wait_time_dominant(self) -> bool:
        return self._waiting_seconds > self._computing_seconds

    def take_sample(self) -> None:
        """Call this every `SAMPLE_INTERVAL_SECONDS`. The first call starts the clock."""
        with suppress(psutil.NoSuchProcess):  # the process or one of its threads has just ended
            process = psutil.Process(self._process_id)
            threads = [psutil.Process(thread.id) for thread in process.threads()] if psutil.LINUX else [process]
            statuses = {thread.status() for thread in threads}
            now, cpu_seconds = time.monotonic(), sum(process.cpu_times()[:2])
            previous_time, previous_cpu_seconds = self._previous_sample or (now, cpu_seconds)
            self._previous_sample = now, cpu_seconds
            if psutil.STATUS_RUNNING in statuses:
                self._computing_seconds += min(cpu_seconds - previous_cpu_seconds, now - previous_time)
            elif statuses.isdisjoint((psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)):
                self._waiting_seconds += min(now - previous_time, 2 * SAMPLE_INTERVAL_SECONDS)
