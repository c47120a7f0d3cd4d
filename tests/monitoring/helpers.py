"""Helpers that observe monitors through a webhook sink, worker metrics and the CLI."""

import json
import shlex
import threading
from contextlib import contextmanager
from datetime import datetime

from click.testing import CliRunner

from streamdq.cli import streamdq
from tests.harness import get_now_ms, wait_until

SECOND_MS, MINUTE_MS, HOUR_MS, DAY_MS = 1000, 60_000, 3_600_000, 86_400_000
FIELDS = "fields: {price: {type: number, min: 0}, shop: {type: string}}\n"
# An empty window has no maximum, so it does not close an incident of this monitor.
HIGH_PRICE_MONITOR = "{measure: max, field: price, window: 1s, max: 100, recover_after: 0s}"
LOW_VOLUME_MONITOR = "{measure: count, window: 2s, min: 1, recover_after: 0s}"


def build_rules(**monitors):
    return FIELDS + "monitors: {" + ", ".join(f"{name}: {settings}" for name, settings in monitors.items()) + "}"


def parse_timestamp_ms(iso_timestamp):
    return round(datetime.fromisoformat(iso_timestamp).timestamp() * 1000)


class AlertFixture:
    def __init__(self, environment, webhook):
        self.environment, self.webhook = environment, webhook
        self.sink = environment.create_sink("webhook", url=webhook.url)

    def create_gate(self, rules, **settings):
        return self.environment.create_gate(rules, **{"notify": [self.sink], **settings})

    def get_alerts(self, gate, monitor=None):
        return [
            alert
            for alert in self.webhook.accepted_payloads
            if alert["gate"] == gate.name and monitor in (None, alert["monitor"])
        ]

    def get_alert_statuses(self, gate, monitor=None):
        return [alert["status"] for alert in self.get_alerts(gate, monitor)]

    def wait_for_alerts(self, gate, monitor=None, count=1):
        wait_until(lambda: len(self.get_alerts(gate, monitor)) >= count, f"{gate.name} has sent {count} alerts")
        return self.get_alerts(gate, monitor)

    def run_command(self, command):
        variables = {"STREAMDQ_KAFKA": self.environment.broker.address, "STREAMDQ_KAFKA_CONFIG": None}
        result = CliRunner().invoke(streamdq, shlex.split(command), env=variables, standalone_mode=False)
        if result.exception:
            raise result.exception
        return result.stdout

    def get_incidents(self, gate, monitor=None, options=""):
        incidents = json.loads(self.run_command(f"incidents {gate.topology_path} --json {options}"))["incidents"]
        return [incident for incident in incidents if monitor in (None, incident["monitor"])]

    def get_actions(self, gate):
        return json.loads(self.run_command(f"actions {gate.topology_path} --json"))["actions"]


def get_watermark_ms(gate, *workers):
    """Returns the watermark that the leader among `workers` exports, or 0 if there is none yet."""
    watermarks_seconds = [
        worker.get_metric("streamdq_monitor_clock_seconds", gate) for worker in workers if worker.is_running()
    ]
    return max([0, *(1000 * seconds for seconds in watermarks_seconds if seconds and seconds > 0)])


def wait_for_watermark(timestamp_ms, gate, *workers):
    """Returns once every window that ends by `timestamp_ms` has been evaluated."""
    threshold_ms = timestamp_ms + SECOND_MS
    wait_until(lambda: get_watermark_ms(gate, *workers) > threshold_ms, f"{gate.name}'s watermark > {threshold_ms}")


def wait_until_monitoring(gate, *workers):
    """Returns once a record sent now would fall in a complete 1 s window."""
    initial_watermark_ms = wait_until(lambda: get_watermark_ms(gate, *workers), f"{gate.name} has a watermark")
    wait_until(lambda: get_now_ms() > initial_watermark_ms + SECOND_MS, "a complete window has begun")


@contextmanager
def send_continuously(environment, gate, make_records):
    """Sends the result of `make_records` every 100 ms, and yields the growing list of sent records."""
    sent_records, stop_event, producer = [], threading.Event(), environment.broker.create_producer()

    def send_until_stopped():
        while not stop_event.wait(0.1):
            sent_records.extend(environment.broker.produce_records(gate.source, make_records(), producer))

    thread = threading.Thread(target=send_until_stopped)
    thread.start()
    try:
        yield sent_records
    finally:
        stop_event.set()
        thread.join()


def get_past_timestamp_ms(age_ms):
    return get_now_ms() - age_ms
