"""Limits how many gates of one process work on a backlog at a time."""

import threading
import time
from dataclasses import dataclass, field
from itertools import islice

_LEASE_SECONDS = 5  # far longer than a transaction; it frees the slot of an owner that is blocked in a rebalance


@dataclass
class _Request:
    granted: threading.Event = field(default_factory=threading.Event)
    expiry_time: float = float("inf")


class BacklogSlots:
    """A FIFO semaphore. An owner keeps its position in the queue after a timeout, until it calls `release`."""

    def __init__(self, slot_count: int) -> None:
        self._slot_count = slot_count
        self._requests: dict[object, _Request] = {}  # by owner; the first `slot_count` hold a slot
        self._lock = threading.Lock()

    @property
    def has_waiters(self) -> bool:
        return len(self._requests) > self._slot_count

    def acquire(self, owner: object, timeout_seconds: float) -> bool:
        """Return whether `owner` holds a slot, which it may already have acquired."""
        with self._lock:
            now = time.monotonic()
            self._requests = {key: request for key, request in self._requests.items() if request.expiry_time > now}
            request = self._requests.setdefault(owner, _Request())
            self._grant_slots()
        return request.granted.wait(timeout_seconds)

    def release(self, owner: object) -> None:
        """Free the slot of `owner`, or remove it from the queue. Do nothing if it has no request."""
        with self._lock:
            if self._requests.pop(owner, None):
                self._grant_slots()

    def _grant_slots(self) -> None:
        for request in islice(self._requests.values(), self._slot_count):
            if not request.granted.is_set():
                request.expiry_time = time.monotonic() + _LEASE_SECONDS
                request.granted.set()
