"""Simulates the workers and the monitor leader for one monitor. Times are in seconds after `NOW_MS`."""

import math

import msgspec

from streamdq.core.monitors.alerts import update_alert
from streamdq.core.monitors.evaluator import MonitorEvaluator
from streamdq.core.monitors.summary import Summarizer, Summary
from tests.core.helpers import NOW_MS, build_batch, build_engine, evaluate_batch

FIELDS = {"at": {"type": "timestamp", "unit": "ms"}, "v": {"type": "number", "min": 0}, "g": {"type": "string"}}


def to_timestamp_ms(seconds):
    return NOW_MS + round(seconds * 1000)


def to_relative_seconds(timestamp):
    return timestamp and round(timestamp.timestamp() - NOW_MS / 1000, 3)


def make_record(event_time_seconds, **fields):
    return {"at": to_timestamp_ms(event_time_seconds), **fields}


class MonitorSimulator:
    def __init__(self, settings, fields=None):
        self.engine = build_engine({"event_time": "at", "fields": FIELDS | (fields or {}), "monitors": {"m": settings}})
        (self.monitor,) = self.engine.rules.monitors
        self.evaluator = MonitorEvaluator("gate", self.monitor)
        self.closed_incidents = []
        self.alerts = []

    def send(self, records, arrival_seconds=None):
        """Add `records` to the window. Their Kafka timestamp is `arrival_seconds`, or by default their event time."""
        timestamps_ms = [
            record["at"] if arrival_seconds is None else to_timestamp_ms(arrival_seconds) for record in records
        ]
        verdicts = evaluate_batch(self.engine, build_batch(records, timestamps=timestamps_ms))
        summary = Summarizer(verdicts, self.engine.rules.event_time, max(timestamps_ms)).summarize_batch(self.monitor)
        self.evaluator.window.add_summary(Summary.from_bytes(summary.to_bytes(), self.monitor.measure))
        return self

    def advance_to(self, time_seconds):
        tracker = self.evaluator.tracker
        for changed_incidents in self.evaluator.advance_to(NOW_MS, to_timestamp_ms(time_seconds)):
            window_end_ms = self.evaluator.latest_evaluation.end_ms
            group_count = len(self.evaluator.window.groups.ids_by_name)
            self.closed_incidents += [incident for incident in changed_incidents if incident.closed_at]
            self.alerts += filter(None, [update_alert(tracker, self.monitor, window_end_ms, group_count)])
        return self

    def restart_from_checkpoint(self):
        encoded_tracker = msgspec.msgpack.encode(self.evaluator.tracker)
        tracker = msgspec.msgpack.decode(encoded_tracker, type=type(self.evaluator.tracker))
        checkpoint_entries = self.evaluator.dump_checkpoint()
        self.evaluator = MonitorEvaluator("gate", self.monitor, tracker)
        self.evaluator.load_checkpoint(checkpoint_entries)
        return self

    @property
    def incidents(self):
        return self.closed_incidents + self.evaluator.tracker.list_open_incidents()

    @property
    def incident_intervals(self):
        return [
            (incident.group, to_relative_seconds(incident.opened_at), to_relative_seconds(incident.closed_at))
            for incident in self.incidents
        ]

    @property
    def alert_statuses(self):
        return [alert.status for alert in self.alerts]

    @property
    def latest_values(self):
        """The latest measurement of each group that has one."""
        values = self.evaluator.latest_evaluation.values.tolist()
        return {
            group_name: values[group_id]
            for group_name, group_id in self.evaluator.window.groups.ids_by_name.items()
            if not math.isnan(values[group_id])
        }
