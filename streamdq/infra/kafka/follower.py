"""A thread that consumes a single-partition topic until it is stopped, and retries after errors."""

import threading
from collections.abc import Callable

from streamdq.core.batch import Batch
from streamdq.core.errors import StreamdqError, Unavailable
from streamdq.infra.kafka.cluster import Cluster
from streamdq.infra.kafka.scan import follow_topic

_RETRY_SECONDS = 1


class TopicFollower(threading.Thread):
    """Runs until `stop_event` is set. All callbacks run on this thread, and a `StreamdqError` from one is retried.

    `get_start_offset` is called before each attempt, with the offset after the last batch (None before the first).
    `on_state_change` is called with True on reaching the end of the topic, and with False after each error.
    """

    def __init__(
        self,
        cluster: Cluster,
        topic_name: str,
        stop_event: threading.Event,
        *,
        get_start_offset: Callable[[int | None], int],
        on_batch: Callable[[Batch], object],
        on_state_change: Callable[[bool], object] = lambda _: None,
    ) -> None:
        super().__init__(name=f"follow {topic_name}", daemon=True)
        self._cluster, self._topic_name, self._stop_event = cluster, topic_name, stop_event
        self._get_start_offset, self._on_batch, self._on_state_change = get_start_offset, on_batch, on_state_change
        self.is_caught_up = False
        self.lag_cause = f"{topic_name} has not been read yet"  # applies while `is_caught_up` is False

    def run(self) -> None:
        next_offset = None
        while not self._stop_event.is_set():
            try:
                start_offset = self._get_start_offset(next_offset)
                for batch, offset, is_at_end in follow_topic(
                    self._cluster, self._topic_name, start_offset, self._stop_event
                ):
                    self._on_batch(batch)
                    next_offset = offset  # only now, so that a batch whose callback raised is read again
                    if is_at_end and not self.is_caught_up:
                        self.is_caught_up = True
                        self._on_state_change(True)
            except StreamdqError as error:
                self.lag_cause = error.cause if isinstance(error, Unavailable) else str(error)
                self.is_caught_up = False
                self._on_state_change(False)
                self._stop_event.wait(_RETRY_SECONDS)
