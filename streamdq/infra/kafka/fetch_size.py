"""Chooses the smallest `fetch.max.bytes` that keeps a reader busy.

The client decompresses a whole fetch response before it applies any queue limit, so the fetch size times the
compression ratio is its memory use. But a broker returns one response per round trip, so the size also limits
throughput. The client reports neither responses nor their size. A *burst*, the bytes read until the prefetch queue is
empty, contains whole responses, and so is an upper bound on their decompressed size.
"""

from dataclasses import dataclass

WINDOW_SECONDS = 0.25
_INITIAL_FETCH_BYTES = 1000  # the client's minimum. A broker always returns the first record batch in full
_STANDARD_FETCH_BYTES = 64_000  # the limit for a reader that does not have to wait for its backlog
_GROWTH_FACTOR = 4
_MAX_BURST_BYTES = 128_000_000  # an increase must not scale the observed bursts past this
_STARVED_RATIO = 1 / 8  # of a window's bytes, in reads that emptied the prefetch queue
_SHRINK_DELAY_SECONDS = 30
# A request per record batch wastes CPU time. Small records cannot expand much: each takes at least a compressed byte.
_SMALL_RECORD_BYTES = _MAX_BURST_BYTES // _STANDARD_FETCH_BYTES
_MIN_INITIAL_RECORDS = 150_000  # several transactions, so that a worker that runs out of memory has made progress


@dataclass
class _Window:
    record_count: int = 0
    total_bytes: int = 0
    starved_bytes: int = 0
    max_burst_bytes: int = 0


class FetchSizeController:
    """Call `add_batch` after each read, and `end_window` every `window_seconds`. Byte counts are decompressed."""

    def __init__(self, max_fetch_bytes: int) -> None:
        self.fetch_bytes, self._max_fetch_bytes = _INITIAL_FETCH_BYTES, max_fetch_bytes
        self._smaller_sizes: list[tuple[int, float]] = []  # each with the bytes per second that it delivered
        self._window = _Window()
        self._record_count = self._burst_bytes = 0
        self._oversized_seconds = 0.0  # how long the previous size would have sufficed

    @property
    def window_seconds(self) -> float:
        """Longer from the standard size on, so that a brief delay in a broker does not raise the memory bound."""
        return WINDOW_SECONDS * (1 if self.fetch_bytes < _STANDARD_FETCH_BYTES else 4)

    def add_batch(self, record_count: int, byte_count: int, *, is_full: bool) -> None:
        window = self._window
        self._record_count += record_count
        self._burst_bytes += byte_count
        window.record_count += record_count
        window.total_bytes += byte_count
        window.max_burst_bytes = max(window.max_burst_bytes, self._burst_bytes)
        if not is_full:
            window.starved_bytes += byte_count
            self._burst_bytes = 0

    def end_window(self, duration_seconds: float, *, is_lagging: bool) -> None:
        """`is_lagging` means that a record that existed at the start of the window is still unread."""
        window, self._window = self._window, _Window()
        rate = window.total_bytes / duration_seconds
        size = min(self._compute_next_size(window, is_lagging=is_lagging), self._max_fetch_bytes)
        if size > self.fetch_bytes:
            self._smaller_sizes.append((self.fetch_bytes, rate))
            self.fetch_bytes, self._oversized_seconds = size, 0
        elif self._smaller_sizes and 2 * rate < self._smaller_sizes[-1][1]:
            self._oversized_seconds += duration_seconds
            if self._oversized_seconds >= _SHRINK_DELAY_SECONDS:
                self.fetch_bytes, self._oversized_seconds = self._smaller_sizes.pop()[0], 0
        else:
            self._oversized_seconds = 0

    def _compute_next_size(self, window: _Window, *, is_lagging: bool) -> int:
        """Return a larger size if it is useful and safe."""
        size = self.fetch_bytes
        if 2 * window.total_bytes < size:  # the reader is idle, or waited for an outage or a transaction
            return size
        if window.starved_bytes > _STARVED_RATIO * window.total_bytes:
            if is_lagging:
                target_size = max(_GROWTH_FACTOR * size, _STANDARD_FETCH_BYTES)
            elif window.total_bytes > _GROWTH_FACTOR * size:  # one round trip per record batch would add latency
                target_size = min(window.total_bytes, _STANDARD_FETCH_BYTES)
            else:
                return size
            safe_size = size * _MAX_BURST_BYTES // window.max_burst_bytes
            if safe_size >= 2 * size:  # a smaller step is not worth a new client
                return min(safe_size, target_size)
        has_small_records = window.total_bytes < _SMALL_RECORD_BYTES * window.record_count
        return _STANDARD_FETCH_BYTES if has_small_records and self._record_count >= _MIN_INITIAL_RECORDS else size
