"""Finds the ids or keys of interest in a scan of a topic."""

import numpy as np

from streamdq.core.batch import IntArray, Mask


class DigestIndex:
    """A fixed set of 64-bit digests, each with an index below `len(self)`. It always contains 0."""

    def __init__(self, digests: list[IntArray]) -> None:
        self._digests = np.sort(np.concatenate([np.zeros(1, np.int64), *digests]))  # equal digests use the first index

    def __len__(self) -> int:
        return len(self._digests)

    def find_indices(self, digests: IntArray) -> tuple[IntArray, Mask]:
        """Return an index for each digest, and the mask of those that are in the set."""
        order, indices = np.argsort(digests), np.empty(len(digests), np.int64)
        indices[order] = np.searchsorted(self._digests, digests[order])  # several times faster with sorted input
        indices = np.minimum(indices, len(self._digests) - 1)
        return indices, self._digests[indices] == digests
