"""Deterministic sampling: the same bytes get the same decision on every worker and in every run."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest


def hash_to_unit_interval(values: Sequence[bytes]) -> NDArray[np.float64]:
    """Map each value to [0, 1) by its XXH3-64 hash. A 5% sample is the values that map below 0.05."""
    hashes = np.fromiter(map(xxh3_64_intdigest, values), np.uint64, len(values))
    return (hashes >> np.uint64(11)) / 2.0**53
