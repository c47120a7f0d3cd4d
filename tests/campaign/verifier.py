"""Compares what Kafka holds with what was sent. Neither it nor its imports use any code of streamdq."""

import json
import time
from contextlib import suppress

import numpy as np
from confluent_kafka import KafkaException

from tests.campaign.counts import CountOracle
from tests.campaign.impressions import COUNT_RULE, DUPLICATE_RULE, OVERSIZED_PAYLOAD
from tests.campaign.workload import UNIQUENESS_WINDOW_MS, RecordKind
from tests.harness import Broker, wait_until

_MAX_EXAMPLES = 5
_POLL_INTERVAL_SECONDS = 10
_DEFERRED_TIMEOUT_SECONDS = 300


class OutputVerifier:
    def __init__(self, address, gate, workload):
        self._address, self._gate, self._workload = address, gate, workload
        self._clean_counts, self._quarantine_counts = np.zeros((2, workload.record_count), np.uint8)
        self._next_offsets = {gate.clean: {}, gate.quarantine: {}}
        self._last_record_indices = {}  # by topic, source partition and output partition
        self._duplicate_indices, self._over_count_indices = [], []
        self._quarantine_times_ms = np.zeros(workload.record_count, np.int64)
        self.displaced_count = 0  # failed `max_count` because of a record that failed after a loss of Redis
        self._findings = {}  # a count and examples, by description

    def follow_outputs(self, stop_event):
        """Consume the outputs during the run, so that `verify_outputs` has little left to read."""
        while not stop_event.wait(_POLL_INTERVAL_SECONDS):
            with suppress(KafkaException, AssertionError):  # a broker is down, or the read timed out
                self._read_new_records(Broker(self._address))

    def wait_for_deferred_records(self):
        """Return once every deferred record is in an output, or after a timeout: `verify_outputs` reports losses."""
        broker, deadline = Broker(self._address), time.monotonic() + _DEFERRED_TIMEOUT_SECONDS
        deferrable_indices = np.flatnonzero(self._workload.get_deferrable_mask()[: self._workload.generated_count])
        while time.monotonic() < deadline:
            self._read_new_records(broker)
            if (self._clean_counts + self._quarantine_counts)[deferrable_indices].all():
                return
            time.sleep(1)

    def wait_for_monitor(self):
        """Return once the monitor has published the true counts, or after a timeout: `verify_outputs` reports that."""
        broker = Broker(self._address)
        with suppress(AssertionError):
            wait_until(lambda: not self._check_monitor(broker), "the monitor has published the true counts")

    def verify_outputs(self):
        """Return one line per type of violation, and the record count of each output."""
        broker, expected_end_offsets = Broker(self._address), self._workload.end_offsets
        actual_end_offsets = {
            partition: end_offset
            for partition, end_offset in broker.get_end_offsets(self._gate.source).items()
            if partition in expected_end_offsets
        }
        assert actual_end_offsets == expected_end_offsets, "the source does not hold exactly what was sent"
        self._read_new_records(broker)
        self._check_exactly_once()
        self._check_uniqueness()
        self._check_counts(broker)
        findings = [
            f"{description}: {count:,}, such as {', '.join(examples)}"
            for description, (count, examples) in self._findings.items()
        ]
        record_counts = {"clean": int(self._clean_counts.sum()), "quarantined": int(self._quarantine_counts.sum())}
        return findings + self._check_monitor(broker), record_counts

    def _read_new_records(self, broker):
        self._read_topic(broker, self._gate.clean, self._clean_counts, self._check_clean_records)
        self._read_topic(broker, self._gate.quarantine, self._quarantine_counts, self._check_quarantined_records)

    def _read_topic(self, broker, topic, delivery_counts, check_batch):
        next_offsets = self._next_offsets[topic]
        for messages in broker.iter_batches(topic, start_offsets=next_offsets):
            record_indices = np.array([self._get_record_index(message) for message in messages], np.int64)
            np.add.at(delivery_counts, record_indices, 1)
            check_batch(messages, record_indices)
            columns = [
                array[record_indices].tolist()
                for array in (self._workload.partitions, self._workload.get_deferrable_mask())
            ]
            for message, record_index, source_partition, is_deferrable in zip(
                messages, record_indices.tolist(), *columns, strict=True
            ):
                route = topic, source_partition, (partition := message.partition())
                next_offsets[partition] = message.offset() + 1
                if not is_deferrable:
                    if record_index < self._last_record_indices.get(route, 0):
                        self._record_finding(f"guarantee 2, out of order in {topic}", [record_index])
                    self._last_record_indices[route] = record_index
                if partition != source_partition:
                    self._record_finding(f"guarantee 2, in another partition of {topic}", [record_index])

    def _get_record_index(self, message):
        headers = dict(message.headers())
        if "seq" in headers:
            return int(headers["seq"])
        _, partition, offset = headers["streamdq.origin"].split(b":")  # a stub has only the gate's headers
        return self._workload.find_record_index(int(partition), int(offset))

    def _check_clean_records(self, messages, record_indices):
        contents = self._workload.iter_contents(record_indices, is_transformed=True)
        for message, record_index, expected_content in zip(messages, record_indices.tolist(), contents, strict=True):
            if self._workload.get_template(record_index).is_lower_case:
                origin = f"{self._gate.source}:{self._format_position(record_index)}"
                expected_content[2].append(("streamdq.transform", origin.encode()))
            if (message.key(), message.value(), message.headers(), message.timestamp()[1]) != expected_content:
                self._record_finding("guarantee 2, modified in clean", [record_index])

    def _check_quarantined_records(self, messages, record_indices):
        contents = self._workload.iter_contents(record_indices)
        for message, record_index, (key, value, headers, timestamp_ms) in zip(
            messages, record_indices.tolist(), contents, strict=True
        ):
            gate_headers = dict(message.headers())
            origin = gate_headers["streamdq.origin"].decode(), int(gate_headers["streamdq.timestamp"])
            if value.endswith(OVERSIZED_PAYLOAD):
                is_unchanged = message.key() == key and "streamdq.stub" in gate_headers
            else:
                is_unchanged = (message.key(), message.value(), message.headers()[:1]) == (key, value, headers)
            expected_origin = f"{self._gate.source}:{self._format_position(record_index)}", timestamp_ms
            if not is_unchanged or origin != expected_origin:
                self._record_finding("guarantee 1, changed or given a wrong origin in quarantine", [record_index])
            violations = json.loads(gate_headers["streamdq.violations"])
            rules = {violation["rule"] for violation in violations}
            expected_rule = self._workload.get_expected_rule(record_index)
            if DUPLICATE_RULE in rules:  # an invalid record also fails it if a valid copy was processed first
                self._duplicate_indices.append(record_index)
            if COUNT_RULE in rules:
                self._over_count_indices.append(record_index)
            self._quarantine_times_ms[record_index] = message.timestamp()[1]
            if not rules or rules - {DUPLICATE_RULE, COUNT_RULE} != {expected_rule} - {None}:
                self._record_finding(
                    "guarantees 3 to 5, quarantined for a wrong reason", [record_index], f" {violations}"
                )

    def _check_exactly_once(self):
        sent_slice = slice(self._workload.generated_count)
        clean_counts = self._clean_counts[sent_slice]
        delivery_counts = clean_counts + self._quarantine_counts[sent_slice]
        self._record_finding("guarantee 1, lost", np.flatnonzero(delivery_counts == 0))
        self._record_finding("guarantee 1, delivered more than once", np.flatnonzero(delivery_counts > 1))
        invalid_indices = np.flatnonzero((clean_counts > 0) & ~self._workload.get_valid_mask())
        self._record_finding("guarantee 4, invalid but in clean", invalid_indices)

    def _check_uniqueness(self):
        """Two records are copies if they have the same id, and timestamps less than one window apart."""
        workload = self._workload
        shared_id_mask = np.bincount(workload.ids)[workload.ids] > 1
        clean_indices_by_id, deferrable_mask = {}, workload.get_deferrable_mask()

        def find_clean_copies(record_index):
            return [
                clean_index
                for clean_index in clean_indices_by_id.get(workload.ids[record_index], ())
                if abs(workload.timestamps_ms[clean_index] - workload.timestamps_ms[record_index])
                < UNIQUENESS_WINDOW_MS
            ]

        for record_index in np.flatnonzero((self._clean_counts > 0) & shared_id_mask):
            if find_clean_copies(record_index):
                self._record_finding("guarantee 6, an id twice in clean", [record_index])
            clean_indices_by_id.setdefault(workload.ids[record_index], []).append(record_index)
        for record_index in self._duplicate_indices:
            if not (copy_indices := find_clean_copies(record_index)):
                self._record_finding("guarantee 3, quarantined as a duplicate, with no copy in clean", [record_index])
            elif not deferrable_mask[record_index] and all(
                copy_index > record_index and workload.partitions[copy_index] == workload.partitions[record_index]
                for copy_index in copy_indices
            ):
                self._record_finding("guarantee 5, quarantined for a later copy in its own partition", [record_index])

    def _check_counts(self, broker):
        """A record that was counted, but not committed before Redis was lost, may fail afterwards."""
        oracle = CountOracle(self._workload, np.flatnonzero(self._clean_counts))
        self._record_finding("guarantee 6, over max_count in clean", oracle.find_excess_records())
        rebuild_times_ms = [record.timestamp for record in broker.read(f"streamdq.epochs.{self._gate.name}")]
        valid_indices = np.flatnonzero(self._workload.get_valid_mask())
        epochs = np.searchsorted(sorted(rebuild_times_ms), self._quarantine_times_ms)
        for record_index in self._over_count_indices:
            if oracle.has_full_window(record_index):
                continue
            self.displaced_count += 1
            if not oracle.has_full_window(record_index, valid_indices[epochs[valid_indices] > epochs[record_index]]):
                self._record_finding("guarantee 3, quarantined for max_count, with no full window", [record_index])

    def _check_monitor(self, broker):
        """The monitor `total` is always in breach, so each of its incidents records the highest count."""
        incidents = [json.loads(record.value) for record in broker.read("streamdq.incidents")]
        actual_counts = {
            incident["group"]: incident["worst"] for incident in incidents if incident["monitor"] == "total"
        }
        expected_counts = self._workload.count_by_currency()
        if actual_counts == expected_counts:
            return []
        return [f"guarantee 6, a monitor counted {actual_counts}, expected {expected_counts}"]

    def _format_position(self, record_index):
        return f"{self._workload.partitions[record_index]}:{self._workload.offsets[record_index]}"

    def _record_finding(self, description, record_indices, detail=""):
        if len(record_indices):
            count, examples = self._findings.get(description, (0, []))
            for record_index in record_indices[: _MAX_EXAMPLES - len(examples)]:
                timestamp = np.datetime64(int(self._workload.timestamps_ms[record_index]), "ms")
                kind, position = RecordKind(self._workload.kinds[record_index]), self._format_position(record_index)
                examples.append(f"{kind.name.lower()} record {record_index} (at {position}, {timestamp}){detail}")
            self._findings[description] = count + len(record_indices), examples
