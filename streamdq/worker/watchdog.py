"""Ends a worker whose event loop is blocked, so that it is restarted, and logs the stack of each thread."""

import asyncio
import faulthandler
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

TIMEOUT_SECONDS = 60  # includes any time for which the process is suspended
_HEARTBEATS_PER_TIMEOUT = 60


@asynccontextmanager
async def watch_event_loop() -> AsyncIterator[None]:
    """The timer is a native thread that needs no GIL, which a blocked C call may hold. It exits with status 1."""

    async def reset_timer_periodically() -> None:
        while True:
            faulthandler.dump_traceback_later(TIMEOUT_SECONDS, exit=True)
            await asyncio.sleep(TIMEOUT_SECONDS / _HEARTBEATS_PER_TIMEOUT)

    heartbeat_task = asyncio.create_task(reset_timer_periodically())
    try:
        yield
    finally:
        heartbeat_task.cancel()
        faulthandler.cancel_dump_traceback_later()
