"""Gets a verdict for each record from a check's process, and decides whether a record or an outage caused a timeout."""

import random
import time
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from math import ceil
from typing import Any

from streamdq.core.errors import Unavailable
from streamdq.infra.checks.child import CheckFunction, Reply, describe_error
from streamdq.infra.checks.process import CheckProcess, Payload, TimeoutReply, serialize_records

_RECORDS_PER_REQUEST = 2000  # bounds the records that are sent again after a time slice or a timeout
_RECORDS_PER_TIMEOUT = 1000  # a batch function gets its timeout once for each this many records
_PARTS_AFTER_TIMEOUT = 128  # bisection would wait for the timeout at every step
_HISTORY_BYTES = 1_000_000
_HISTORY_REQUEST_COUNT = 100
_RECENT_PROBE_COUNT = 20  # the probes before the second call
_SAMPLED_PROBE_COUNT = 1000  # the probes before the third call, from the history and again from the batch
# These limit how long each series of probes delays the report of an outage.
_PROBE_SECONDS = 10
_PROBE_TIMEOUT_COUNT = 2


class _PassedRecords:
    """The latest records that passed. They stay serialized, which bounds their memory."""

    def __init__(self) -> None:
        self._requests: tuple[tuple[Payload, Reply], ...] = ()  # immutable, because threads share it

    def add_request(self, payload: Payload, reply: Reply) -> None:
        if reply.evaluated_count > len(reply.reasons):
            requests, byte_count = [(payload, reply)], len(payload.data)
            for request in self._requests[: _HISTORY_REQUEST_COUNT - 1]:
                if (byte_count := byte_count + len(request[0].data)) > _HISTORY_BYTES:
                    break
                requests.append(request)
            self._requests = tuple(requests)

    def __iter__(self) -> Iterator[Any]:
        """Yield the latest record first."""
        for payload, reply in self._requests:
            records = payload.deserialize(payload.data)
            yield from (records[i] for i in reversed(range(reply.evaluated_count)) if i not in reply.reasons)


class CheckEvaluator:
    def __init__(
        self, check: CheckFunction, process: CheckProcess, timeout_ms: int, redact_text: Callable[[str, list[Any]], str]
    ) -> None:
        """`redact_text` hides the sensitive values of the given records in a message."""
        self._check, self._process, self._timeout_ms, self._redact_text = check, process, timeout_ms, redact_text
        self._passed_records = _PassedRecords()

    def evaluate_records(self, records: list[Any], json_values: list[bytes] | None = None) -> dict[int, str]:
        """Return the reason for each failing record, by index. `json_values` is as for `serialize_records`."""
        reasons: dict[int, str] = {}
        request_size = len(records) if self._check.takes_batch else _RECORDS_PER_REQUEST
        pending_ranges = deque(_split_range(range(len(records)), request_size))
        while pending_ranges:
            if not (indices := pending_ranges.popleft()):
                continue
            part = slice(indices.start, indices.stop)
            reply = self._send_records(records[part], json_values and json_values[part])
            reasons |= {indices[index]: reason for index, reason in reply.reasons.items()}
            remaining_indices = indices[reply.evaluated_count :]
            if reply.error is None:
                pending_ranges.appendleft(remaining_indices)
                continue
            suspects = indices[reply.suspect_indices.start : reply.suspect_indices.stop]
            pending_ranges.appendleft(range(suspects.stop, indices.stop))
            pending_ranges.appendleft(range(remaining_indices.start, suspects.start))
            if len(suspects) > 1:  # depth first, so that an outage is found after a few timeouts
                part_count = _PARTS_AFTER_TIMEOUT if isinstance(reply, TimeoutReply) else 2
                pending_ranges.extendleft(reversed(_split_range(suspects, ceil(len(suspects) / part_count))))
                continue
            if isinstance(reply, TimeoutReply):
                reply = self._retry_record(records, suspects.start, was_waiting=reply.was_waiting)
            if reason := reply.error or reply.reasons.get(0):
                reasons[suspects.start] = reason
        return reasons

    def _retry_record(self, records: list[Any], index: int, *, was_waiting: bool) -> Reply:
        """Return the reply for a record that has timed out once, or raise `Unavailable`.

        A timeout is the record's fault only if, since its previous timeout, other records have passed with a response
        from every address that it uses.
        """
        recent_records = list(islice(self._passed_records, _RECENT_PROBE_COUNT if was_waiting else 0))
        responding_addresses = self._probe_services(recent_records, [])
        reply = self._send_records([records[index]], is_traced=True)
        if _get_unconfirmed_addresses(reply, responding_addresses):
            passed_records = _sample_records(list(self._passed_records))
            other_records = _sample_records(records[:index] + records[index + 1 :])
            responding_addresses = self._probe_services(passed_records, other_records, reply)
            if not _get_unconfirmed_addresses(reply, responding_addresses):
                reply = self._send_records([records[index]], is_traced=True)  # a service may have just recovered
        if addresses := _get_unconfirmed_addresses(reply, responding_addresses):
            # An address may be derived from a sensitive value, in a form that cannot be redacted.
            services = "a service" if self._check.hides_exception_messages else ", ".join(sorted(addresses)[:3])
            raise Unavailable(f"{reply.error} while using {services}, which has responded for no other record since")
        return reply

    def _probe_services(
        self, passed_records: list[Any], other_records: list[Any], suspect_reply: Reply | None = None
    ) -> set[str]:
        """Return the addresses that respond to calls that pass. Stop once they include those of `suspect_reply`."""
        addresses: set[str] = set()
        timeout_count, deadline = 0, None
        for index, record in enumerate(passed_records + other_records):
            reply = self._send_records([record], is_traced=True)
            if isinstance(reply, TimeoutReply):
                if reply.was_waiting and index < len(passed_records):
                    raise Unavailable(f"{reply.error}, also on a record that passed before")
                timeout_count += 1
            elif not (reply.error or reply.reasons):
                addresses |= reply.trace.responding_addresses
            deadline = deadline or time.monotonic() + _PROBE_SECONDS  # the first probe may have loaded the file
            is_confirmed = suspect_reply and not _get_unconfirmed_addresses(suspect_reply, addresses)
            if is_confirmed or timeout_count == _PROBE_TIMEOUT_COUNT or time.monotonic() > deadline:
                break
        return addresses

    def _send_records(
        self, records: list[Any], json_values: list[bytes] | None = None, *, is_traced: bool = False
    ) -> Reply:
        try:
            payload = serialize_records(records, json_values)
        except Exception as error:
            return Reply(error=describe_error(self._check, error), suspect_indices=range(len(records)))
        timeout_ms = self._timeout_ms * (ceil(len(records) / _RECORDS_PER_TIMEOUT) if self._check.takes_batch else 1)
        reply = self._process.evaluate_records(self._check, payload, timeout_ms, is_traced=is_traced)
        if reply.outage:
            suspect_records = [records[index] for index in reply.suspect_indices]
            raise Unavailable(self._redact_text(reply.outage.cause, suspect_records), reply.outage.dependency)
        if not is_traced:
            self._passed_records.add_request(payload, reply)
        return reply


def _get_unconfirmed_addresses(reply: Reply, responding_addresses: set[str]) -> frozenset[str]:
    return reply.trace.used_addresses - responding_addresses if isinstance(reply, TimeoutReply) else frozenset()


def _sample_records(records: list[Any]) -> list[Any]:
    """The sample is random, so that each retry of a batch tries other records."""
    return random.sample(records, min(len(records), _SAMPLED_PROBE_COUNT))


def _split_range(indices: range, part_size: int) -> list[range]:
    return [indices[start : start + part_size] for start in range(0, len(indices), part_size or 1)]
