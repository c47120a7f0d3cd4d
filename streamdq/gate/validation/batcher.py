"""Combines concurrent calls into one batch. A batch of 64 records costs little more than a batch of one."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from itertools import chain

from streamdq.core.errors import Unavailable

TIMEOUT_SECONDS = 15
MAX_QUEUED_BYTES = 64 * 2**20
_MAX_BATCH_BYTES = 2**20
_MAX_IDLE_ITERATIONS = 4  # of the event loop; a request needs a few to get from its socket to `submit_item`
_MAX_LINGER_ITERATIONS = 20


class Batcher[Item, Result]:
    """Runs one batch at a time, without a linger timer: a batch is the items queued during the previous one."""

    def __init__(self, process_batch: Callable[[list[Item]], Sequence[Result]], executor: Executor) -> None:
        self._process_batch, self._executor = process_batch, executor
        self._queue = deque[tuple[Item, int, asyncio.Future[Result]]]()
        self._queued_bytes = 0
        self._task: asyncio.Task[None] | None = None

    async def submit_item(self, item: Item, size_bytes: int) -> Result:
        """`size_bytes` estimates the memory that `item` uses."""
        if self._queued_bytes + size_bytes > MAX_QUEUED_BYTES:
            raise Unavailable(f"over {MAX_QUEUED_BYTES // 2**20} MiB of requests are waiting", "streamdq")
        future: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._queue.append((item, size_bytes, future))
        self._queued_bytes += size_bytes
        if not self._task or self._task.done():
            self._task = asyncio.create_task(self._process_queue())
        return await future

    async def _process_queue(self) -> None:
        while batch := self._dequeue_batch():
            items = [item for item, _ in batch]
            batch_future = asyncio.get_running_loop().run_in_executor(self._executor, self._process_batch, items)
            while not (await asyncio.wait([batch_future], timeout=TIMEOUT_SECONDS))[0]:
                # The call cannot be cancelled and no other may run concurrently, so fail every waiting caller.
                timeout_error = Unavailable(f"no result within {TIMEOUT_SECONDS} s", "streamdq")
                _fail_batch([*batch, *chain.from_iterable(iter(self._dequeue_batch, []))], timeout_error)
            if error := batch_future.exception():
                if not isinstance(error, Exception):  # a Polars panic, which the HTTP server would not catch
                    error = RuntimeError().with_traceback(error.__traceback__)
                _fail_batch(batch, error)
                continue
            for (_, future), value in zip(batch, batch_future.result(), strict=True):
                if not future.done():
                    future.set_result(value)
            if len(batch) > 1:
                await self._yield_to_pending_requests()

    async def _yield_to_pending_requests(self) -> None:
        """Let the event loop enqueue the requests that it has already received, for fewer and larger batches."""
        idle_iterations = 0
        for _ in range(_MAX_LINGER_ITERATIONS):
            previous_queue_length = len(self._queue)
            await asyncio.sleep(0)
            idle_iterations = 0 if len(self._queue) > previous_queue_length else idle_iterations + 1
            if idle_iterations > _MAX_IDLE_ITERATIONS:
                return

    def _dequeue_batch(self) -> list[tuple[Item, asyncio.Future[Result]]]:
        batch, remaining_bytes = [], _MAX_BATCH_BYTES
        while self._queue and remaining_bytes > 0:
            item, size_bytes, future = self._queue.popleft()
            self._queued_bytes -= size_bytes
            if not future.done():  # otherwise its caller was cancelled
                batch.append((item, future))
                remaining_bytes -= size_bytes
        return batch


def _fail_batch[Item, Result](batch: list[tuple[Item, asyncio.Future[Result]]], error: Exception) -> None:
    for _, future in batch:
        if not future.done():
            future.set_exception(error)
