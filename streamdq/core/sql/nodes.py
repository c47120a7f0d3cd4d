"""The typed expression tree, and its evaluation."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property, partial, reduce
from operator import ge, or_
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from streamdq.core.batch import Mask
from streamdq.core.fieldtypes import INTEGER_LIMIT, TimeUnit
from streamdq.core.sql.rationals import Rationals
from streamdq.core.sql.vectors import (
    INTEGER,
    INTERVAL,
    NO_ROWS,
    NUMBER,
    TEMPORAL_TYPES,
    TIMESTAMP,
    Scalar,
    SqlType,
    Values,
    Vector,
    compare_values,
)
from streamdq.core.table import Column


@dataclass(frozen=True, eq=False)
class Node:
    type: SqlType
    _: KW_ONLY
    unit: TimeUnit | None = None  # of a number beside this timestamp or interval
    is_day_count: bool = False  # this integer derives from a difference of dates, so it converts to an interval
    scale: int = 0  # the digits after the point that this decimal shows at least, as text


@dataclass(frozen=True, eq=False)
class Constant(Node):
    value: Scalar

    @cached_property
    def vector(self) -> Vector:
        return Vector.from_scalar(self.type, self.value)


@dataclass(frozen=True, eq=False)
class Field(Node):
    column: Column
    is_exact: bool = False  # also reads the numbers of `find_out_of_range_numbers`


@dataclass(frozen=True, eq=False)
class Call(Node):
    function: Callable[..., Vector]  # takes the vector of each argument
    arguments: tuple[Node, ...]


class PartialResult(NamedTuple):
    """The result of a kernel that cannot evaluate some rows."""

    values: Any  # `Values`
    error_mask: Mask

    @classmethod
    def from_ratios(cls, ratios: Sequence[tuple[int, int] | None]) -> PartialResult:
        """Each None is an error."""
        error_mask = np.array([ratio is None for ratio in ratios])
        return cls(Rationals.from_ratios([ratio or (0, 1) for ratio in ratios]), error_mask)


# Takes the `Values` of each argument, and ignores nulls. A null text or a non-finite float in its result is an error.
type Kernel = Callable[..., Values | PartialResult]


def build_call(result_type: SqlType, function: Callable[..., Vector], arguments: Sequence[Node]) -> Node:
    """Return a call, or its result if the arguments are constants."""
    unit = find_common_unit(arguments) if result_type in (TIMESTAMP, INTERVAL) else None
    day_flags = {node.is_day_count for node in arguments if node.type is INTEGER and not isinstance(node, Constant)}
    is_day_count = result_type is INTEGER and day_flags == {True}
    call = Call(result_type, function, tuple(arguments), unit=unit, is_day_count=is_day_count)
    if all(isinstance(argument, Constant) for argument in arguments):
        result = evaluate_node(call, {})
        if not result.error_mask.item():
            return Constant(result_type, result.to_scalar())
    return call


def build_kernel_call(result_type: SqlType, kernel: Kernel, arguments: Sequence[Node]) -> Node:
    """Return a call that is null where any argument is null."""
    return build_call(result_type, partial(apply_kernel, result_type, kernel), arguments)


def find_common_unit(nodes: Sequence[Node]) -> TimeUnit | None:
    """Return the unit of the times among `nodes` that come from the record, if they all have the same one."""
    units = {node.unit for node in nodes if node.type in TEMPORAL_TYPES and not isinstance(node, Constant)}
    return units.pop() if len(units) == 1 else None


def evaluate_node(root: Node, field_vectors: Mapping[Node, Vector]) -> Vector:
    with np.errstate(all="ignore"):
        return _compute_vector(root, dict(field_vectors))


def _compute_vector(node: Node, vectors: dict[Node, Vector]) -> Vector:
    """`vectors` is also a cache, since `between` and `in` share their operand.

    A recursive closure would be a reference cycle, which keeps every vector until the garbage collector runs.
    """
    if isinstance(node, Constant):
        return node.vector
    if isinstance(node, Call) and node not in vectors:
        vectors[node] = node.function(*[_compute_vector(argument, vectors) for argument in node.arguments])
    return vectors[node]


def apply_kernel(result_type: SqlType, kernel: Kernel, *arguments: Vector) -> Vector:
    result = kernel(*[argument.values for argument in arguments])
    values, kernel_errors = result if isinstance(result, PartialResult) else (result, NO_ROWS)
    values, is_invalid = _replace_invalid_values(result_type, values)
    null_mask = combine_masks([argument.null_mask for argument in arguments])
    error_masks = [argument.error_mask for argument in arguments]
    if (own_errors := combine_masks([kernel_errors, is_invalid])) is not NO_ROWS:
        error_masks.append(own_errors & ~null_mask)
    return Vector(values, null_mask, combine_masks(error_masks))


def combine_masks(masks: Sequence[Mask]) -> Mask:
    masks = [mask for mask in masks if mask is not NO_ROWS]
    return reduce(or_, masks) if masks else NO_ROWS


def _replace_invalid_values(result_type: SqlType, values: Any) -> tuple[Values, Mask]:
    if isinstance(values, pl.Series) and values.has_nulls():
        return values.fill_null(""), values.is_null().to_numpy()
    if result_type is NUMBER and not (is_finite := np.isfinite(values)).all():
        return np.where(is_finite, values, 0.0), ~is_finite
    if result_type is INTEGER and values.numerators.dtype == object:
        is_too_large = compare_values(ge, abs(values), INTEGER_LIMIT)
        return Rationals(np.where(is_too_large, 0, values.numerators)), is_too_large
    return values.limit_size() if isinstance(values, Rationals) else (values, NO_ROWS)
