"""The clean records that a `max_count` rule must count for records that may be older than the claims in Redis.

A count spans the clean topic and the claims of concurrent writers, so the former are restored to Redis before a claim.
"""

from collections.abc import Iterator

import numpy as np

from streamdq.core.batch import Mask
from streamdq.core.claims import IdBatch


class CountedOwners:
    def __init__(self) -> None:
        self.parts: list[IdBatch] = []

    def add_owners(self, clean_ids: IdBatch) -> None:
        """Keep the entries of `max_count` rules."""
        if clean_ids.counted_mask.any():
            self.parts.append(clean_ids.filter_entries(clean_ids.counted_mask).drop_records())

    def iter_owners(self, ids: IdBatch) -> Iterator[IdBatch]:
        """Yield the owners that can share a window with an entry of `ids`."""
        if not self.parts or not len(ids := ids.filter_entries(ids.counted_mask)):
            return
        since_ms, until_ms = ids.compute_period()
        for owners in self.parts:
            mask: Mask = (owners.timestamps_ms >= since_ms) & (owners.timestamps_ms <= until_ms)
            if mask.any() and (mask := mask & np.isin(owners.digest_prefixes, ids.digest_prefixes)).any():
                yield owners.filter_entries(mask)
