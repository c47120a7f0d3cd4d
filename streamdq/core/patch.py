"""Patches: the changes to a document, as a tree that a format can apply without re-encoding other values.

A change is an `ObjectPatch` or a `ListPatch` for an existing object or list, and otherwise the new value.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Self

from streamdq.core.diff import ABSENT, ElementSteps
from streamdq.core.paths import Path


class ObjectPatch(dict[str, Any]):
    """The change of each changed member. `ABSENT` removes a member."""

    __slots__ = ()


@dataclass(slots=True)
class ListPatch:
    source_indices: Sequence[int | None]  # for each element of the result, its original index, or None if it is new
    changes: dict[int, Any] = field(default_factory=dict)  # by index in the result


@dataclass(slots=True)
class FieldChanges:
    """The new values of one field in a batch, as parallel lists."""

    path: Path
    rows: list[int] = field(default_factory=list)
    values: list[Any] = field(default_factory=list)
    element_steps: list[ElementSteps] = field(default_factory=list)  # empty unless `path` is in a list


class EpochInteger(int):
    """A time in a declared field's unit. A schema's timestamp type may have another unit, and stores `timestamp`."""

    timestamp: datetime

    def __new__(cls, value: int, timestamp: datetime) -> Self:
        instance = super().__new__(cls, value)
        instance.timestamp = timestamp
        return instance


def patch_value(value: Any, change: Any) -> Any:
    """Return the result of `change`, which shares unchanged values with `value`."""
    if type(change) is ObjectPatch:
        members = dict(value)
        for name, member_change in change.items():
            if member_change is ABSENT:
                members.pop(name, None)
            else:
                members[name] = patch_value(value.get(name), member_change)
        return members
    if type(change) is ListPatch:
        elements = [None if index is None else value[index] for index in change.source_indices]
        for index, element_change in change.changes.items():
            elements[index] = patch_value(elements[index], element_change)
        return elements
    return change


def add_change(patch: ObjectPatch, document: dict[str, Any], steps: ElementSteps, new_value: Any) -> None:
    """Make `patch` set the value at `steps`. Each ancestor in `document` has the right type, or is null or missing."""
    changes: dict[Any, Any] = patch
    parent: Any = document
    for step in steps[:-1]:
        parent = None if parent is None else parent[step] if type(step) is int else parent.get(step)
        if step not in changes:
            is_list = type(parent) is list
            changes[step] = {} if parent is None else ListPatch(range(len(parent))) if is_list else ObjectPatch()
        change = changes[step]
        changes = change.changes if type(change) is ListPatch else change
    changes[steps[-1]] = new_value


def resolve_flat_name(document: dict[str, Any], path: Path) -> list[ElementSteps]:
    """Return where `document` stores `path`, which has no `[]`: nested, under its flat name, or both."""
    steps = tuple(map(str, path.steps))
    if (flat_name := path.flat_name) is None or flat_name not in document:
        return [steps]
    nested_value: Any = document
    for step in steps:
        nested_value = nested_value.get(step) if type(nested_value) is dict else None
    return [(flat_name,)] if nested_value is None else [(flat_name,), steps]


def is_replaced(change: Any, steps: ElementSteps) -> bool:
    """Whether `change` sets the value at `steps` of its result, or one of its ancestors."""
    for step in steps:
        if type(change) not in (ObjectPatch, ListPatch):
            return True
        changes: dict[Any, Any] = change.changes if type(change) is ListPatch else change
        if step not in changes:
            return False
        change = changes[step]
    return type(change) not in (ObjectPatch, ListPatch)
