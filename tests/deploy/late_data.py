"""Measures how long late data takes to reach Alertmanager through Prometheus: python -m tests.deploy.late_data"""

import os
import tempfile
import time
from contextlib import ExitStack
from itertools import count, islice
from pathlib import Path

from streamdq.cli.demo.impressions import generate_impressions
from tests.deploy.stack import run_monitoring_stack
from tests.harness import Record, get_now_ms, run_environment
from tests.services import run_kafka

RECORDS_PER_SECOND = 500
ON_TIME_SECONDS = 60  # fills the alert's window, which is the slowest case


def generate_impression_records(record_count, seed, lateness_ms=0):
    impressions = islice(generate_impressions(get_now_ms() - lateness_ms, 1000 * record_count, seed), record_count)
    return [Record(impression.value, impression.key, partition=impression.partition) for impression in impressions]


def main():
    with ExitStack() as exit_stack:
        kafka = os.environ.get("STREAMDQ_TEST_KAFKA") or exit_stack.enter_context(run_kafka()).address
        directory = Path(exit_stack.enter_context(tempfile.TemporaryDirectory()))
        environment = exit_stack.enter_context(run_environment(kafka, directory))
        stack = exit_stack.enter_context(run_monitoring_stack(environment))
        lateness_start_time = time.monotonic() + ON_TIME_SECONDS
        for tick_index in count(-10 * ON_TIME_SECONDS):
            time.sleep(max(lateness_start_time + tick_index / 10 - time.monotonic(), 0))
            lateness_ms = 3_600_000 if tick_index >= 0 else 0
            records = generate_impression_records(RECORDS_PER_SECOND // 10, tick_index + 10**6, lateness_ms)
            stack.impressions_gate.send(records)
            alerts = stack.get_alerts(stack.impressions_gate)
            if any(alert["labels"]["alertname"] == "StreamdqLateData" for alert in alerts):
                return print(f"Alertmanager had the alert after {time.monotonic() - lateness_start_time:.1f} s")
            assert tick_index < 300, "no alert after 30 s"
    return None


if __name__ == "__main__":
    main()
