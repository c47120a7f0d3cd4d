"""Counts the types of each field separately for each value of a type field, such as `type` or `event_name`."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import repeat
from types import NoneType
from typing import Any

import numpy as np

from streamdq.analysis.profile.fields import FieldAccumulator
from streamdq.analysis.profile.name_heuristics import is_discriminator_name, rank_discriminator
from streamdq.core.batch import IntArray
from streamdq.core.formats.base import Document
from streamdq.core.paths import Path

MAX_CASES = 25
_MAX_DISCRIMINATORS = 4
_SLOT_COUNT = MAX_CASES + 1  # per discriminator; the last slot is for the records that have no case

type CaseName = str | int


@dataclass(frozen=True)
class Case:
    record_count: int
    type_counts: dict[Path, Counter[type]]  # of the values that are not null, for each field outside lists


class CaseCounter:
    """Takes the discriminators from the first records. Without any, later records cost nothing."""

    def __init__(self) -> None:
        self._indices_by_path: dict[Path, dict[CaseName, int]] | None = None
        self._counts: dict[tuple[Path, type], IntArray] = {}

    def add_documents(self, root: FieldAccumulator, documents: list[Document]) -> None:
        """`root` must already have accumulated `documents`, since only its fields are counted."""
        if self._indices_by_path is None:
            paths = sorted(_iter_discriminator_paths(root), key=rank_discriminator)
            self._indices_by_path = {path: {} for path in paths[:_MAX_DISCRIMINATORS]}
        if all(len(indices) > MAX_CASES for indices in self._indices_by_path.values()):
            return
        slot_columns = [
            _assign_indices(documents, path, indices) + position * _SLOT_COUNT
            for position, (path, indices) in enumerate(self._indices_by_path.items())
        ]
        slots = np.stack(slot_columns, axis=1)
        self._add_values(root, documents, slots, _count_slots(slots))

    def build_cases(self) -> dict[Path, dict[CaseName, Case]]:
        """The cases of each discriminator that has from 2 to `MAX_CASES` values, with the most likely one first."""
        return {
            path: {name: self._build_case(position * _SLOT_COUNT + index) for name, index in indices.items()}
            for position, (path, indices) in enumerate((self._indices_by_path or {}).items())
            if 1 < len(indices) <= MAX_CASES
        }

    def _build_case(self, slot: int) -> Case:
        type_counts: dict[Path, Counter[type]] = defaultdict(Counter)
        for (path, value_type), counts in self._counts.items():
            if count := int(counts[slot]):
                type_counts[path][value_type] = count
        return Case(type_counts[Path(())].total(), dict(type_counts))

    def _add_values(self, field: FieldAccumulator, values: list[Any], slots: IntArray, slot_counts: IntArray) -> None:
        """`slots` has a row for each value, and a column for each discriminator."""
        value_types = set(map(type, values))
        for value_type in value_types - {NoneType}:
            typed_values, typed_slots, typed_counts = values, slots, slot_counts
            if len(value_types) > 1:
                rows = [row for row, value in enumerate(values) if type(value) is value_type]
                typed_values, typed_slots = [values[row] for row in rows], slots.take(rows, axis=0)
                typed_counts = _count_slots(typed_slots)
            key = field.path, value_type
            self._counts[key] = self._counts.get(key, 0) + typed_counts
            for name, member in field.members.items() if value_type is dict else ():
                self._add_values(member, list(map(dict.get, typed_values, repeat(name))), typed_slots, typed_counts)


def _iter_discriminator_paths(parent: FieldAccumulator) -> Iterator[Path]:
    for member in parent.members.values():
        is_common = member.occurrence_count - member.null_count > parent.object_count / 2
        if is_common and member.object_count:
            yield from _iter_discriminator_paths(member)
        elif is_common and not member.list_count and not member.is_sensitive and is_discriminator_name(member.path):
            yield member.path


def _assign_indices(documents: list[Document], path: Path, indices: dict[CaseName, int]) -> IntArray:
    """The index of each document's case. Extends `indices` until it has one name more than `MAX_CASES`."""
    values: list[Any] = documents
    for step in path.steps:
        values = [value.get(step) if type(value) is dict else None for value in values]
    names: list[Any] = [value if type(value) in (str, int) else None for value in values]
    for name in dict.fromkeys(names):
        if name is not None and len(indices) <= MAX_CASES:
            indices.setdefault(name, len(indices))
    return np.fromiter(map(indices.get, names, repeat(MAX_CASES)), np.int64, len(names))


def _count_slots(slots: IntArray) -> IntArray:
    return np.bincount(slots.ravel(), minlength=_MAX_DISCRIMINATORS * _SLOT_COUNT)
