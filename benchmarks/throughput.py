"""Measures an implementation's throughput on a backlog, by polling the end offsets of its output topics.

Timing covers the output from 5% to 99%, so it excludes startup, the group join and the wait for the last commit. It
includes the commits in between. Committed offsets would advance in steps of a commit interval, which is a large part
of a run. The source's offsets are not used, because an implementation that repartitions commits them long before it
finishes.
"""

import time
from collections.abc import Callable
from typing import NamedTuple

import redis

from benchmarks.implementations import BenchmarkError, Worker

MIN_POLL_INTERVAL_SECONDS, MAX_POLL_INTERVAL_SECONDS = 0.02, 0.25
MEMORY_INTERVAL_SECONDS = 1  # the kernel walks a process's page tables to compute its PSS
STALL_TIMEOUT_SECONDS = 90
_START_FRACTION, _END_FRACTION = 0.05, 0.99


class ThroughputResult(NamedTuple):
    records_per_second: float
    cpu_us_per_record: float  # in the implementation's own processes
    redis_cpu_us_per_record: float  # work that is offloaded to Redis also has a cost
    peak_mb: float  # proportional set size
    driver_cpu_ratio: float  # of one core
    total_seconds: float = 0  # including startup

    def __str__(self) -> str:
        cpu_summary = f"{self.cpu_us_per_record:.1f} µs of CPU, {self.peak_mb:.0f} MB"
        return f"{self.records_per_second:,.0f} records/s, {cpu_summary}, driver CPU {self.driver_cpu_ratio:.1%}"


class ProgressSample(NamedTuple):
    offset_count: int
    monotonic_time: float
    cpu_seconds: float
    redis_cpu_seconds: float
    driver_cpu_seconds: float


class Progress(NamedTuple):
    samples: list[ProgressSample]
    peak_mb: float
    start_time: float = 0

    def compute_throughput(self, record_count: int, final_offset_count: int) -> ThroughputResult:
        # Offsets count transaction markers and aborted records too, so they give only the fraction of the records.
        timed_samples = [
            sample
            for sample in self.samples
            if _START_FRACTION <= sample.offset_count / final_offset_count <= _END_FRACTION
        ]
        if not timed_samples or timed_samples[-1].offset_count - timed_samples[0].offset_count < final_offset_count / 2:
            raise BenchmarkError("the run was too short to time half of the records; raise --records")
        delta = ProgressSample(*(last - first for first, last in zip(timed_samples[0], timed_samples[-1], strict=True)))
        timed_record_count = record_count * delta.offset_count / final_offset_count
        return ThroughputResult(
            records_per_second=timed_record_count / delta.monotonic_time,
            cpu_us_per_record=delta.cpu_seconds / timed_record_count * 1e6,
            redis_cpu_us_per_record=delta.redis_cpu_seconds / timed_record_count * 1e6,
            peak_mb=self.peak_mb,
            driver_cpu_ratio=delta.driver_cpu_seconds / delta.monotonic_time,
            total_seconds=self.samples[-1].monotonic_time - self.start_time,
        )


def poll_progress(worker: Worker, count_offsets: Callable[[], int], redis_url: str, record_count: int) -> Progress:
    """Return as soon as `count_offsets` reaches `record_count`."""
    samples: list[ProgressSample] = []
    offset_count, peak_mb = 0, 0.0
    start_time = progress_time = memory_time = time.monotonic()
    with redis.Redis.from_url(redis_url) as client:
        while offset_count < record_count:
            # Only the first and last samples count, so a long run needs fewer per second.
            time.sleep(min(MIN_POLL_INTERVAL_SECONDS * (1 + len(samples) / 2), MAX_POLL_INTERVAL_SECONDS))
            worker.check_alive()
            if (new_offset_count := count_offsets()) > offset_count:
                offset_count, progress_time = new_offset_count, time.monotonic()
                cpu_info = client.info("cpu")
                redis_seconds = cpu_info["used_cpu_user"] + cpu_info["used_cpu_sys"]
                cpu_seconds = worker.get_cpu_seconds(), redis_seconds, time.process_time()
                samples.append(ProgressSample(offset_count, progress_time, *cpu_seconds))
            elif time.monotonic() - progress_time > STALL_TIMEOUT_SECONDS:
                raise BenchmarkError(f"stalled after about {offset_count:,} records")
            if time.monotonic() - memory_time > MEMORY_INTERVAL_SECONDS or offset_count >= record_count:
                peak_mb, memory_time = max(peak_mb, worker.get_memory_mb()), time.monotonic()
    return Progress(samples, peak_mb, start_time)
