"""Exponential backoff."""

from collections.abc import Iterator


def iter_backoff_seconds(initial_seconds: float = 0.05, max_seconds: float = 2) -> Iterator[float]:
    """Yield the delay before each retry, without end: `initial_seconds`, doubling up to `max_seconds`."""
    delay_seconds = initial_seconds
    while True:
        yield delay_seconds
        delay_seconds = min(2 * delay_seconds, max_seconds)
