"""Admission control. Each request class has its own concurrency limit, so that one class cannot starve another."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass

from aiohttp import web

from streamdq.worker.web.errors import HttpError

MAX_BODY_BYTES = 4 * 2**20
MAX_IN_FLIGHT_BYTES = 128 * 2**20
_SMALL_BODY_BYTES = 16 * 1024  # exempt from MAX_IN_FLIGHT_BYTES, so that uploads cannot block an operator's action
_BODY_TIMEOUT_SECONDS = 30
_BODY_TOO_LARGE_MESSAGE = f"the body is over the limit of {MAX_BODY_BYTES // 2**20} MiB"


@dataclass(frozen=True, eq=False)
class ConcurrencyLimit:
    name: str
    max_requests: int  # in progress; further requests get a 503
    max_threads: int = 0  # how many of them run at once while the others wait; 0 for all


PROBE_LIMIT = ConcurrencyLimit("probes", 500)
PAGE_LIMIT = ConcurrencyLimit("pages and scrapes", 500, max_threads=4)
VALIDATION_LIMIT = ConcurrencyLimit("validation requests", 2000)
RESPONSE_POLL_LIMIT = ConcurrencyLimit("polls for responses", 2000)
RUN_POLL_LIMIT = ConcurrencyLimit("polls for runs", 32)  # each uses a Kafka consumer
READ_LIMIT = ConcurrencyLimit("reads", 32)
SCAN_LIMIT = ConcurrencyLimit("quarantine scans", 32, max_threads=4)  # each may decode a whole topic, slowing the gates
RESOLUTION_LIMIT = ConcurrencyLimit("replays, discards and previews", 32, max_threads=3)
ACTION_LIMIT = ConcurrencyLimit("actions", 32)


class AdmissionController:
    """Not thread-safe: use it only on the event loop."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._in_flight_counts = Counter[ConcurrencyLimit]()
        self._semaphores: dict[ConcurrencyLimit, asyncio.Semaphore] = {}
        self._in_flight_bytes = 0

    @contextmanager
    def acquire_slot(self, limit: ConcurrencyLimit) -> Iterator[None]:
        if self._in_flight_counts[limit] >= limit.max_requests:
            raise HttpError(503, f"{limit.max_requests:,} {limit.name} are in progress; try again shortly")
        self._in_flight_counts[limit] += 1
        try:
            yield
        finally:
            self._in_flight_counts[limit] -= 1

    async def run_in_thread[Result](self, limit: ConcurrencyLimit, function: Callable[[], Result]) -> Result:
        """Run a blocking `function` off the event loop, which also feeds the gates."""
        async with self._semaphores.setdefault(limit, asyncio.Semaphore(limit.max_threads or limit.max_requests)):
            return await asyncio.get_running_loop().run_in_executor(self._executor, function)

    async def read_body(self, request: web.Request) -> bytes:
        if (request.content_length or 0) > MAX_BODY_BYTES:
            raise HttpError(413, _BODY_TOO_LARGE_MESSAGE)
        try:
            if request.content.is_eof():  # a small body arrives with its headers, and a timer would add much overhead
                return await self._read_chunks(request)
            return await asyncio.wait_for(self._read_chunks(request), _BODY_TIMEOUT_SECONDS)
        except web.RequestPayloadError:
            raise HttpError(400, "the body is truncated, or is not in the encoding that its headers declare") from None
        except TimeoutError:
            raise HttpError(408, f"the body did not arrive within {_BODY_TIMEOUT_SECONDS} s") from None

    async def _read_chunks(self, request: web.Request) -> bytes:
        body = bytearray()
        try:
            while chunk := await request.content.readany():
                body += chunk
                self._in_flight_bytes += len(chunk)
                if len(body) > MAX_BODY_BYTES:
                    raise HttpError(413, _BODY_TOO_LARGE_MESSAGE)
                if self._in_flight_bytes > MAX_IN_FLIGHT_BYTES and len(body) > _SMALL_BODY_BYTES:
                    raise HttpError(503, f"{MAX_IN_FLIGHT_BYTES // 2**20} MiB of uploads are in progress; retry later")
            return bytes(body)
        finally:
            self._in_flight_bytes -= len(body)
