"""Exact comparison of decoded documents."""

from collections.abc import Iterator
from decimal import Decimal
from typing import Any

import msgspec

from streamdq.core.decimals import to_decimal
from streamdq.core.paths import LIST_WILDCARD

ABSENT = msgspec.UNSET

type ElementSteps = tuple[str | int, ...]  # member names and list indices


def is_number(value: Any) -> bool:
    return isinstance(value, int | float | Decimal) and type(value) is not bool


def is_equal_number(left: float | Decimal, right: float | Decimal) -> bool:
    """A float equals both its binary value and its shortest decimal form. NaN equals NaN."""
    left_decimal, right_decimal = to_decimal(left), to_decimal(right)
    if left_decimal.is_nan() or right_decimal.is_nan():
        return left_decimal.is_nan() and right_decimal.is_nan()
    return left_decimal == right_decimal or left == right


def is_strictly_equal(left: Any, right: Any) -> bool:
    """Unlike `==`, distinguish 1 from True and from 1.0, and treat NaN as equal to NaN."""
    if left is right:
        return True
    if type(left) is not type(right):
        return False
    if type(left) is dict:
        return left.keys() == right.keys() and all(is_strictly_equal(left[name], right[name]) for name in left)
    if type(left) is list:
        return len(left) == len(right) and all(map(is_strictly_equal, left, right, strict=True))
    return bool(left == right or (left != left and right != right))


def iter_differences(
    before: Any, after: Any, steps: ElementSteps = (), *, enters_lists: bool = True
) -> Iterator[tuple[ElementSteps, Any, Any]]:
    """Yield the steps, old value and new value of each change. A list that changed its length counts as one value."""
    if type(before) is dict and type(after) is dict:
        for name in before | after:
            old_value, new_value = before.get(name, ABSENT), after.get(name, ABSENT)
            yield from iter_differences(old_value, new_value, (*steps, str(name)), enters_lists=enters_lists)
    elif enters_lists and type(before) is list and type(after) is list and len(before) == len(after):
        for index, (old_value, new_value) in enumerate(zip(before, after, strict=True)):
            yield from iter_differences(old_value, new_value, (*steps, index))
    elif not is_strictly_equal(before, after):
        yield steps, before, after


def to_path_steps(steps: ElementSteps) -> tuple[str | None, ...]:
    """Replace each list index with the wildcard."""
    return tuple(step if isinstance(step, str) else LIST_WILDCARD for step in steps)
