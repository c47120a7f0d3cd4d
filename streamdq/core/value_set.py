"""Exact sets of a column's values, whose lookup time hardly depends on their size."""

from itertools import count
from typing import Protocol

import numpy as np
import polars as pl

from streamdq.core.batch import Mask

_MAX_OBJECT_COUNT = 20_000


class ValueSet(Protocol):
    def find_members(self, values: pl.Series) -> Mask:
        """`values` has the set's data type, and no nulls."""


def create_value_set(values: pl.Series) -> ValueSet:
    """Polars' `is_in` is no option: it would hash all of `values` again for each batch."""
    return _ObjectSet(values) if len(values) <= _MAX_OBJECT_COUNT else _HashIndex(values)


class _ObjectSet:
    """Python objects, which avoid Polars' fixed cost on a small batch."""

    def __init__(self, values: pl.Series) -> None:
        self._values = frozenset(values.to_list())

    def find_members(self, values: pl.Series) -> Mask:
        return np.fromiter(map(self._values.__contains__, values.to_list()), bool, len(values))


class _HashIndex:
    """Values in the order of their hashes, with no objects for the garbage collector to visit."""

    def __init__(self, values: pl.Series) -> None:
        values = values.rechunk()
        for self._seed in count():  # until no two values have one hash
            hashes = values.hash(self._seed).to_numpy()
            order = hashes.argsort()
            self._hashes, self._values = hashes[order], values.gather(order)
            repeated_indices = np.flatnonzero(self._hashes[1:] == self._hashes[:-1])
            if self._values.gather(repeated_indices).equals(self._values.gather(repeated_indices + 1)):
                break

    def find_members(self, values: pl.Series) -> Mask:
        indices = self._hashes.searchsorted(values.hash(self._seed).to_numpy())
        candidates: pl.Series = self._values[indices.clip(max=len(self._hashes) - 1)]
        return (candidates == values).to_numpy()
