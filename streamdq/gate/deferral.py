"""Decides which records can be deferred, and creates the deferred topic when the first one is."""

import numpy as np

from streamdq.core.batch import Batch, Mask
from streamdq.infra.kafka.router import Router
from streamdq.infra.kafka.writer import Writer
from streamdq.infra.topics.deferred import DeferredTopic, find_oversized_rows


class Deferral:
    """Create one for each assignment."""

    def __init__(self, topic: DeferredTopic, writer: Writer) -> None:
        self.topic, self._writer = topic, writer
        self._has_topic = False

    def find_undeferrable_rows(self, batch: Batch, row_mask: Mask, router: Router) -> Mask:
        """Return the rows of `row_mask` that the gate must wait for."""
        if router.clean.is_compacted:  # a deferred record would overwrite a newer value of its key
            return row_mask
        is_oversized = np.zeros(len(batch), bool)
        is_oversized[row_mask] = find_oversized_rows(batch.filter_rows(row_mask))
        return is_oversized

    def ensure_topic(self, router: Router) -> None:
        if not self._has_topic:
            self.topic.ensure_exists(router.quarantine.config.effective_retention_ms)
            self._writer.prefetch_metadata([self.topic.name])
            self._has_topic = True
