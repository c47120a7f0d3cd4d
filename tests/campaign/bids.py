"""Sends the bids that some impressions refer to, to the topic of the rule `exists_in`."""

import heapq
import json

from tests.campaign.impressions import BID_WAIT_MS, BidTiming
from tests.campaign.workload import RecordKind
from tests.harness import get_now_ms

BID_PARTITION_COUNT = 3


class BidSender:
    """Live bids are sent in timestamp order, so the topic's progress is exact. Not thread-safe."""

    def __init__(self, producer, topic, workload):
        self._producer, self.topic, self._workload = producer, topic, workload
        self._pending_bids = []  # a heap of timestamps and ids
        self.is_paused = False

    def add_bids(self, kind, record_indices):
        """Call this before the impressions are sent. A bid from another period is written before this returns."""
        for bid_id, timing, timestamp_ms in self._workload.iter_bids(record_indices):
            if timing == BidTiming.MISSING:
                continue
            if kind == RecordKind.LIVE:
                heapq.heappush(self._pending_bids, (timestamp_ms + timing.value, bid_id))
            else:
                self._send_bid(timestamp_ms + timing.value, bid_id)
        self.send_due_bids()
        if kind != RecordKind.LIVE:
            assert self._producer.flush(120) == 0, "bids are still undelivered after a 120 s flush"

    def send_due_bids(self):
        while self._pending_bids and not self.is_paused and self._pending_bids[0][0] <= get_now_ms():
            self._send_bid(*heapq.heappop(self._pending_bids))
        self._producer.poll(0)

    def add_final_bids(self):
        """Add unrelated bids that take every partition past the deadline of the last impression."""
        for bid_id in range(-BID_PARTITION_COUNT, 0):
            heapq.heappush(self._pending_bids, (get_now_ms() + BID_WAIT_MS + 1000, bid_id))

    def is_done(self):
        self.send_due_bids()
        return not self._pending_bids and not len(self._producer)

    def _send_bid(self, timestamp_ms, bid_id):
        value = json.dumps({"id": bid_id})
        self._producer.produce(self.topic, value, partition=bid_id % BID_PARTITION_COUNT, timestamp=timestamp_ms)
