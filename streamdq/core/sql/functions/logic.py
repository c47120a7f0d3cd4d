"""Comparisons, and the forms that treat null specially or evaluate only some of their arguments."""

import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial, reduce
from typing import Any

import numpy as np
import polars as pl

from streamdq.core.errors import ConfigError
from streamdq.core.sql.conversions import convert_node
from streamdq.core.sql.nodes import Constant, Node, build_call, build_kernel_call, combine_masks
from streamdq.core.sql.overloads import Function, check_argument_count, convert_to_common_type, create_builder
from streamdq.core.sql.vectors import (
    BOOLEAN,
    INTEGER,
    LIST,
    NO_ROWS,
    NULL,
    NUMERIC_TYPES,
    OBJECT,
    ORDERED_TYPES,
    TEXT,
    Vector,
    compare_values,
    select_vector,
)

_COMPARISONS = {
    "=": operator.eq,
    "<>": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_BRANCH_TYPES = (NULL, *ORDERED_TYPES, LIST, OBJECT)


def _build_comparison(name: str, operands: Sequence[Node]) -> Node:
    operands = convert_to_common_type(name, operands, ORDERED_TYPES)
    return build_kernel_call(BOOLEAN, partial(compare_values, _COMPARISONS[name]), operands)


def _evaluate_connective(deciding_value: bool, *operands: Vector) -> Vector:
    """`or` is decided by a true operand, and `and` by a false one. Later operands' errors then do not count."""
    is_decided = has_null = error_mask = NO_ROWS
    for operand in operands:
        if operand.error_mask is not NO_ROWS:
            error_mask = error_mask | (operand.error_mask & ~is_decided)
        is_decided = is_decided | (operand.true_mask if deciding_value else operand.false_mask)
        has_null = has_null | operand.null_mask
    return Vector(is_decided if deciding_value else ~is_decided, has_null & ~is_decided, error_mask)


def _build_connective(name: str, operands: Sequence[Node]) -> Node:
    operands = convert_to_common_type(name, operands, [BOOLEAN])
    return build_call(BOOLEAN, partial(_evaluate_connective, name == "or"), operands)


def _build_between(name: str, operands: Sequence[Node]) -> Node:
    value, low, high = operands
    return _build_connective("and", [_build_comparison(">=", [value, low]), _build_comparison("<=", [value, high])])


def _build_membership(name: str, operands: Sequence[Node]) -> Node:
    value, *choices = operands
    scalars: list[Any] = [node.value for node in choices if isinstance(node, Constant) and node.type is value.type]
    if len(scalars) == len(choices) and None not in scalars:  # one lookup, however long the list is
        if value.type is TEXT:
            allowed = pl.Series(scalars).implode()
            return build_kernel_call(BOOLEAN, lambda texts: texts.is_in(allowed).to_numpy(), [value])
        if value.type is INTEGER:
            contains = frozenset(map(int, scalars)).__contains__
            return build_kernel_call(
                BOOLEAN, lambda integers: np.fromiter(map(contains, integers.numerators.tolist()), bool), [value]
            )
    return _build_connective("or", [_build_comparison("=", [value, choice]) for choice in choices])


def _build_null_test(name: str, operands: Sequence[Node]) -> Node:
    return build_call(BOOLEAN, lambda operand: Vector(operand.null_mask, NO_ROWS, operand.error_mask), operands)


def _evaluate_null_safe_equality(left: Vector, right: Vector) -> Vector:
    is_equal = compare_values(operator.eq, left.values, right.values)
    values = np.where(left.null_mask | right.null_mask, left.null_mask & right.null_mask, is_equal)
    return Vector(values, NO_ROWS, combine_masks([left.error_mask, right.error_mask]))


def _build_null_safe_equality(name: str, operands: Sequence[Node]) -> Node:
    return build_call(BOOLEAN, _evaluate_null_safe_equality, convert_to_common_type("=", operands, ORDERED_TYPES))


def _convert_branches(name: str, branches: Sequence[Node]) -> list[Node]:
    """Branches that mix text with numbers, such as two kinds of id, give text."""
    types = {node.type for node in branches} - {NULL}
    if TEXT in types and types <= {TEXT, *NUMERIC_TYPES}:
        with suppress(ConfigError):
            return convert_to_common_type(name, branches, _BRANCH_TYPES)
        branches = [convert_node(node, TEXT) for node in branches]
    return convert_to_common_type(name, branches, _BRANCH_TYPES)


def _evaluate_case(*vectors: Vector) -> Vector:
    """`vectors` are pairs of a condition and a result, and then the default."""
    result = vectors[-1]
    for condition, branch in reversed(list(zip(vectors[:-1:2], vectors[1::2], strict=True))):
        result = select_vector(condition.true_mask, branch, result)
        result.error_mask = combine_masks([result.error_mask, condition.error_mask])
    return result


def _build_case(name: str, arguments: Sequence[Node]) -> Node:
    if name == "if":
        check_argument_count(name, arguments, [3])
    conditions = convert_to_common_type(name, arguments[:-1:2], [BOOLEAN])
    *branches, default = _convert_branches(f"the results of {name}", [*arguments[1::2], arguments[-1]])
    pairs = [node for pair in zip(conditions, branches, strict=True) for node in pair]
    return build_call(default.type, _evaluate_case, [*pairs, default])


def _coalesce_vectors(first: Vector, second: Vector) -> Vector:
    return select_vector(first.null_mask & ~first.error_mask, second, first)


def _build_coalesce(name: str, arguments: Sequence[Node]) -> Node:
    branches = _convert_branches(name, arguments)
    return build_call(branches[0].type, lambda *vectors: reduce(_coalesce_vectors, vectors), branches)


def _build_nullif(name: str, arguments: Sequence[Node]) -> Node:
    check_argument_count(name, arguments, [2])
    return _build_case(name, [_build_comparison("=", arguments), Constant(NULL, None), arguments[0]])


def _select_extreme(compare: Callable[[Any, Any], Any], first: Vector, second: Vector) -> Vector:
    is_first = second.null_mask | (~first.null_mask & compare_values(compare, first.values, second.values))
    result = select_vector(is_first, first, second)
    return Vector(result.values, result.null_mask, combine_masks([first.error_mask, second.error_mask]))


def _build_extreme(name: str, arguments: Sequence[Node]) -> Node:
    operands = convert_to_common_type(name, arguments, ORDERED_TYPES)
    select = partial(_select_extreme, operator.le if name == "least" else operator.ge)
    return build_call(operands[0].type, lambda *vectors: reduce(select, vectors), operands)


FUNCTIONS = (
    Function(" ".join(_COMPARISONS), _build_comparison),
    Function("<=>", _build_null_safe_equality),
    Function("and or", _build_connective),
    Function("not", create_builder(((BOOLEAN,), BOOLEAN, np.logical_not))),
    Function("between", _build_between),
    Function("in", _build_membership),
    Function("isnull", _build_null_test),
    Function("case", _build_case),
    Function("if", _build_case, "if(condition, x, y)", "`x` if the condition is true, and otherwise `y`"),
    Function("coalesce ifnull", _build_coalesce, "coalesce(x, ...)", "The first value that is not null"),
    Function("nullif", _build_nullif, "nullif(x, y)", "Null if `x = y`, and otherwise `x`"),
    Function("least", _build_extreme, "least(x, ...)", "The smallest value that is not null"),
    Function("greatest", _build_extreme, "greatest(x, ...)", "The largest value that is not null"),
    Function(
        "array_length cardinality",
        create_builder(((LIST,), INTEGER, lambda lengths: lengths)),
        "array_length(list)",
        "The number of elements",
    ),
)
