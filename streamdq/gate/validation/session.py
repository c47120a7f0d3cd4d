"""Consumes a request topic and produces the responses. At-least-once is enough: a request has no side effect."""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from streamdq.config.topology import ValidationTopics
from streamdq.core.batch import Batch, build_mask
from streamdq.core.errors import format_suggestion
from streamdq.gate.gate import Gate
from streamdq.gate.validation.messages import (
    CORRELATION_ID_HEADER,
    FORMAT_HEADER,
    GATE_HEADER,
    MAX_ID_BYTES,
    ValidationResponse,
    ensure_validation_topic,
    parse_event_time_ms,
)
from streamdq.gate.validation.validator import Validator
from streamdq.infra.dependency_status import OperationCancelled
from streamdq.infra.kafka.fetch import FetchResult
from streamdq.infra.kafka.group_consumer import Assignment, GroupConsumer
from streamdq.infra.kafka.writer import ANY_PARTITION, Writer
from streamdq.infra.topics.checkpoints import REQUEST_CHECKPOINTS, CheckpointStore
from streamdq.infra.topics.deployment import Deployment

log = logging.getLogger(__name__)
_POLL_TIMEOUT_SECONDS = 0.5


class RequestSession:
    def __init__(self, topics: ValidationTopics, get_gates: Callable[[], list[Gate]], deployment: Deployment) -> None:
        """`get_gates` returns the current `Gate` of each topology that uses `topics`."""
        self._topics, self._get_gates, cluster = topics, get_gates, deployment.cluster
        self._validators = {as_json: Validator(deployment.connections, as_json=as_json) for as_json in (False, True)}
        self.commit_count = 0
        request_topic = ensure_validation_topic(cluster, topics, topics.requests)
        REQUEST_CHECKPOINTS.ensure_exists(cluster)
        self._offset_store = CheckpointStore(cluster, REQUEST_CHECKPOINTS, request_topic.topic)
        response_topic = ensure_validation_topic(cluster, topics, topics.responses)
        self._max_response_bytes = response_topic.max_record_bytes - 4 * MAX_ID_BYTES  # for the key and the id header
        with ExitStack() as exit_stack:
            self.consumer = GroupConsumer(cluster, topics.group, topics.requests)
            exit_stack.callback(self.consumer.close)
            self._writer = Writer(cluster, None, response_topic.max_batch_bytes)
            exit_stack.callback(self._writer.close)
            self._writer.prefetch_metadata([topics.responses, REQUEST_CHECKPOINTS.name])
            self.consumer.join_group(self._offset_store.restore_missing_offsets)
            self._exit_stack = exit_stack.pop_all()
        log.info("Reading validation requests from %s and writing responses to %s", topics.requests, topics.responses)

    def read(self) -> tuple[Assignment, FetchResult] | None:
        return self.consumer.read(_POLL_TIMEOUT_SECONDS)

    def process_work(self, work: tuple[Assignment, FetchResult]) -> None:
        assignment, fetched = work
        # A response lists every violation, so the gate with the most rules limits the requests in one part.
        engine = max((gate.engine for gate in self._get_gates()), key=lambda engine: len(engine.rules.rules))
        try:
            for part in fetched.iter_parts(engine.compute_row_ranges(fetched.batch)):
                responses = self._build_responses(part.batch, assignment)
                with assignment.commit_lock:
                    if assignment.ended.is_set():
                        return
                    self._writer.write(responses)
                    self.consumer.commit_with_writer(self._writer, assignment, part.next_offsets)
                    self._writer.write(self._offset_store.build_batch(part.next_offsets))  # never ahead of a response
                    self.commit_count += 1
        except OperationCancelled:
            assignment.ended.set()  # otherwise a later batch could commit offsets past this one

    def on_stall(self) -> None:
        self.consumer.poll_paused(0)

    def finish_pending_work(self) -> None:
        self._writer.flush()  # the last checkpoint

    def close(self) -> None:
        if self.consumer.assignment:
            self.consumer.assignment.mark_ended()
        self._exit_stack.close()

    def _build_responses(self, requests: Batch, assignment: Assignment) -> Batch:
        headers = [dict(pairs or ()) for pairs in requests.headers or ()]
        supplied_ids = [request_headers.get(CORRELATION_ID_HEADER) or b"" for request_headers in headers]
        keys = [
            supplied_id if 0 < len(supplied_id) <= MAX_ID_BYTES else requests.format_position(row).encode()
            for row, supplied_id in enumerate(supplied_ids)
        ]
        gates = {gate.name: gate for gate in self._get_gates()}
        responses: list[ValidationResponse] = []
        rows_by_validator = defaultdict[tuple[str, bool], list[int]](list)
        for row, request_headers in enumerate(headers):
            gate_name = (request_headers.get(GATE_HEADER) or b"")[:200].decode(errors="replace")
            error = requests.unreadable.get(row) or self._find_request_error(gate_name, request_headers, gates)
            correlation_id = keys[row].decode(errors="replace")
            responses.append(ValidationResponse(id=correlation_id, gate=gate_name or None, error=error))
            if not error:
                rows_by_validator[gate_name, request_headers.get(FORMAT_HEADER) == b"json"].append(row)
        for (gate_name, as_json), rows in rows_by_validator.items():
            gate, records = gates[gate_name], requests.filter_rows(build_mask(rows, len(requests)))
            evaluate = partial(self._validators[as_json].evaluate_batch, gate, _strip_protocol_headers(records))
            verdicts = gate.state.retry_operation("validate requests", evaluate, assignment)
            for row, verdict in zip(rows, verdicts, strict=True):
                response = responses[row]
                response.valid, response.violations = verdict.valid, verdict.violations
                response.unchecked = verdict.unchecked
        return Batch(
            [response.to_bytes(self._max_response_bytes) for response in responses],
            self._topics.responses,
            # Responses to events go to partition 0, the only one that `ResponseCache` reads.
            partitions=[ANY_PARTITION if parse_event_time_ms(response.id) is None else 0 for response in responses],
            keys=keys,
            headers=[[(CORRELATION_ID_HEADER, key)] for key in keys],
        )

    def _find_request_error(
        self, gate_name: str, headers: Mapping[str, bytes | None], gates: Mapping[str, Gate]
    ) -> str | None:
        if not gate_name:
            return f"the request needs a {GATE_HEADER} header"
        if gate_name not in gates:
            suggestion = format_suggestion(gate_name, gates)
            return f"this worker runs no gate '{gate_name}' for {self._topics.requests}{suggestion}"
        if len(headers.get(CORRELATION_ID_HEADER) or b"") > MAX_ID_BYTES:
            return f"{CORRELATION_ID_HEADER} is longer than {MAX_ID_BYTES} bytes"
        if headers.get(FORMAT_HEADER) not in (None, b"json", b"gate"):
            return f"{FORMAT_HEADER} must be json or gate"
        return None


def _strip_protocol_headers(requests: Batch) -> Batch:
    """Remove the request headers, which the record would not have in the gate's source topic."""
    names = (GATE_HEADER, CORRELATION_ID_HEADER, FORMAT_HEADER)
    headers = [[pair for pair in pairs or () if pair[0] not in names] for pairs in requests.headers or ()]
    return replace(requests, headers=headers)
