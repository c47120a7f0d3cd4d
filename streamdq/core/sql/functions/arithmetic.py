"""The arithmetic operators, on numbers and on times."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from streamdq.core.sql.calendars import DAY_SECONDS, add_calendar_interval
from streamdq.core.sql.conversions import convert_node
from streamdq.core.sql.nodes import Kernel, Node, PartialResult
from streamdq.core.sql.overloads import Builder, ConstantParameter, Function, Overload, create_builder
from streamdq.core.sql.rationals import Rationals
from streamdq.core.sql.vectors import (
    BOOLEAN,
    CALENDAR_INTERVAL,
    DATE,
    DECIMAL,
    INTEGER,
    INTERVAL,
    NUMBER,
    NUMERIC_TYPES,
    TIME,
    TIMESTAMP,
)

_MONTHS = ConstantParameter(CALENDAR_INTERVAL, "an interval with months")


def _divide_exactly(dividend: Rationals, divisor: Rationals) -> PartialResult:
    return PartialResult(dividend / divisor, divisor.is_zero())


def _divide_to_integer(dividend: Rationals, divisor: Rationals) -> PartialResult:
    return PartialResult((dividend / divisor).round_to_zero(), divisor.is_zero())


def _compute_remainder(dividend: Rationals, divisor: Rationals) -> PartialResult:
    return PartialResult(dividend - (dividend / divisor).round_to_zero() * divisor, divisor.is_zero())


def _list_numeric_overloads(kernel: Kernel) -> list[Overload]:
    return [((sql_type, sql_type), sql_type, kernel) for sql_type in NUMERIC_TYPES]


def _create_operator_builder(*overloads: Overload) -> Builder:
    """A boolean operand counts as 0 or 1."""
    build = create_builder(*overloads)

    def build_operator_call(name: str, operands: Sequence[Node]) -> Node:
        return build(name, [convert_node(node, INTEGER) if node.type is BOOLEAN else node for node in operands])

    return build_operator_call


def _create_bitwise_builder(operation: Callable[[Any, Any], Any]) -> Builder:
    return create_builder(
        ((BOOLEAN, BOOLEAN), BOOLEAN, operation),
        ((INTEGER, INTEGER), INTEGER, lambda left, right: Rationals(operation(left.numerators, right.numerators))),
    )


_build_sum = _create_operator_builder(
    *_list_numeric_overloads(operator.add),
    *(((sql_type,), sql_type, lambda values: values) for sql_type in (*NUMERIC_TYPES, INTERVAL)),
    ((INTERVAL, INTERVAL), INTERVAL, operator.add),
    ((TIMESTAMP, INTERVAL), TIMESTAMP, operator.add),
    ((INTERVAL, TIMESTAMP), TIMESTAMP, operator.add),
    ((TIMESTAMP, _MONTHS), TIMESTAMP, add_calendar_interval),
    ((DATE, INTEGER), DATE, lambda date, days: date + days * DAY_SECONDS),
    ((INTEGER, DATE), DATE, lambda days, date: date + days * DAY_SECONDS),
    ((TIME, INTERVAL), TIME, lambda time, interval: (time + interval) % DAY_SECONDS),
)
_build_difference = _create_operator_builder(
    *_list_numeric_overloads(operator.sub),
    *(((sql_type,), sql_type, operator.neg) for sql_type in (*NUMERIC_TYPES, INTERVAL)),
    ((INTERVAL, INTERVAL), INTERVAL, operator.sub),
    ((TIMESTAMP, INTERVAL), TIMESTAMP, operator.sub),
    ((TIMESTAMP, _MONTHS), TIMESTAMP, partial(add_calendar_interval, sign=-1)),
    ((TIMESTAMP, TIMESTAMP), INTERVAL, operator.sub),
    ((DATE, INTEGER), DATE, lambda date, days: date - days * DAY_SECONDS),
    ((DATE, DATE), INTEGER, lambda end, start: ((end - start) / DAY_SECONDS).round_down()),
    ((TIME, TIME), INTERVAL, operator.sub),
    ((TIME, INTERVAL), TIME, lambda time, interval: (time - interval) % DAY_SECONDS),
)
_build_product = _create_operator_builder(
    *_list_numeric_overloads(operator.mul),
    ((INTERVAL, DECIMAL), INTERVAL, operator.mul),
    ((DECIMAL, INTERVAL), INTERVAL, operator.mul),
)
_build_quotient = _create_operator_builder(
    ((DECIMAL, DECIMAL), DECIMAL, _divide_exactly),
    ((NUMBER, NUMBER), NUMBER, operator.truediv),
    ((INTERVAL, DECIMAL), INTERVAL, _divide_exactly),
    ((INTERVAL, INTERVAL), DECIMAL, _divide_exactly),
)


def _build_subtraction(name: str, operands: Sequence[Node]) -> Node:
    node = _build_difference(name, operands)
    is_date_difference = node.type is INTEGER and any(operand.type is DATE for operand in operands)
    return replace(node, is_day_count=True) if is_date_difference else node


FUNCTIONS = (
    # A constant parameter comes last, so an interval with months is moved there.
    Function("+", lambda name, nodes: _build_sum(name, sorted(nodes, key=lambda node: node.type is CALENDAR_INTERVAL))),
    Function("-", _build_subtraction),
    Function("*", _build_product),
    Function("/", _build_quotient),
    Function("&", _create_bitwise_builder(operator.and_)),
    Function("|", _create_bitwise_builder(operator.or_)),
    Function("xor", _create_bitwise_builder(operator.xor)),
    Function(
        "div //",
        create_builder(((DECIMAL, DECIMAL), INTEGER, _divide_to_integer)),
        "div(x, y)",
        "The exact quotient, rounded towards zero",
    ),
    Function(
        "mod %",
        create_builder(*(((sql_type, sql_type), sql_type, _compute_remainder) for sql_type in (INTEGER, DECIMAL))),
        "mod(x, y)",
        "The exact remainder, with the sign of `x`. The same as `x % y`",
    ),
)
