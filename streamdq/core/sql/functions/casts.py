"""`cast` and `try_cast`, and the type names that they accept."""

import operator
import re
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from functools import partial

import numpy as np

from streamdq.core.errors import ConfigError, format_suggestion
from streamdq.core.sql.conversions import convert_node
from streamdq.core.sql.nodes import Constant, Node, PartialResult, build_call, build_kernel_call, evaluate_node
from streamdq.core.sql.overloads import Function
from streamdq.core.sql.rationals import Rationals
from streamdq.core.sql.vectors import (
    BOOLEAN,
    DATE,
    DECIMAL,
    INTEGER,
    INTERVAL,
    NO_ROWS,
    NUMBER,
    NUMERIC_TYPES,
    TEXT,
    TIME,
    TIMESTAMP,
    Vector,
    compare_values,
)

_MAX_PRECISION = 100
_MIN_EPOCH_MICROSECONDS = 10**14  # in 1973. A smaller literal is almost certainly in seconds or milliseconds
_INTEGER_BITS = {
    name: bits
    for names, bits in [
        ("tinyint int1", 8),
        ("smallint int2", 16),
        ("int integer int4 mediumint uint uint4", 32),
        ("bigint int8 int64 uint8", 64),
        ("hugeint int128", 128),
    ]
    for name in names.split()
} | {"utinyint": 8, "usmallint": 16, "uinteger": 32, "ubigint": 64}
FLOAT_TYPE_NAMES = ("double", "double precision", "float", "float8", "number")
_TYPES_BY_NAME = {
    name: sql_type
    for names, sql_type in [
        (("boolean", "bool"), BOOLEAN),
        ((*_INTEGER_BITS, *(f"{name} unsigned" for name in _INTEGER_BITS)), INTEGER),
        (("decimal", "numeric", "dec"), DECIMAL),
        ((*FLOAT_TYPE_NAMES, "real", "float4"), NUMBER),
        (("text", "string", "varchar", "char", "character", "character varying", "char varying"), TEXT),
        (("date",), DATE),
        (("timestamp", "timestamptz", "datetime", "timestamp with time zone"), TIMESTAMP),
        (("timestamp without time zone",), TIMESTAMP),
        (("time",), TIME),
        (("interval",), INTERVAL),
    ]
    for name in names
}


def _round_to_precision(precision: int, scale: int, decimals: Rationals) -> PartialResult:
    rounded = decimals.round_to_nearest(scale)
    return PartialResult(rounded, compare_values(operator.ge, abs(rounded), 10 ** (precision - scale)))


def _check_bits(bits: int, is_unsigned: bool, integers: Rationals) -> PartialResult:
    minimum = 0 if is_unsigned else -(2 ** (bits - 1))
    return PartialResult(integers, (integers.numerators < minimum) | (integers.numerators >= minimum + 2**bits))


def _build_cast(name: str, arguments: Sequence[Node]) -> Node:
    """The parser passes the type as text, such as `decimal(10,2)`."""
    operand, type_text = arguments
    assert isinstance(type_text, Constant)
    type_name, _, size_list = str(type_text.value).partition("(")
    sizes = list(map(int, re.findall(r"\d+", size_list)))
    if (target := _TYPES_BY_NAME.get(type_name)) is None:
        hint = "; check a field with 'format: uuid'" if type_name == "uuid" else ""
        raise ConfigError(f"SQL has no type '{type_name}'{hint or format_suggestion(type_name, _TYPES_BY_NAME)}")
    if len(sizes) > {DECIMAL: 2, TEXT: 1}.get(target, 0):
        raise ConfigError(f"SQL has no type '{type_text.value}'; write '{type_name}'")
    match operand:
        case Constant(value=Fraction() as number) if target is TIMESTAMP and operand.type in NUMERIC_TYPES:
            if 0 < number < _MIN_EPOCH_MICROSECONDS:
                raise ConfigError(f"SQL would cast {number} as microseconds; write the number alone, or ISO 8601 text")
    node = convert_node(operand, target)
    if target is INTEGER:
        bits, is_unsigned = _INTEGER_BITS[type_name.split()[0]], type_name.startswith("u") or "unsigned" in type_name
        return build_kernel_call(INTEGER, partial(_check_bits, bits, is_unsigned), [node])
    if type_name in ("real", "float4"):
        return build_kernel_call(NUMBER, lambda floats: floats.astype(np.float32).astype(np.float64), [node])
    if target is TEXT and sizes:
        return build_kernel_call(TEXT, lambda texts: texts.str.head(sizes[0]), [node])
    if sizes:
        precision, scale, *_ = *sizes, 0
        if not scale <= precision <= _MAX_PRECISION:
            raise ConfigError(f"SQL: a decimal's scale is at most its precision, which is at most {_MAX_PRECISION}")
        return replace(build_kernel_call(DECIMAL, partial(_round_to_precision, precision, scale), [node]), scale=scale)
    return node


def _build_try_cast(name: str, arguments: Sequence[Node]) -> Node:
    """An error of the conversion gives null, but one of the operand is still an error."""
    operand = arguments[0]
    parameter = Node(operand.type, unit=operand.unit, scale=operand.scale)
    cast = _build_cast(name, [parameter, arguments[1]])

    def convert_vector(vector: Vector) -> Vector:
        result = evaluate_node(cast, {parameter: Vector(vector.values, vector.null_mask, NO_ROWS)})
        return Vector(result.values, result.null_mask | result.error_mask, vector.error_mask)

    return replace(build_call(cast.type, convert_vector, [operand]), scale=cast.scale)


FUNCTIONS = (
    Function("cast", _build_cast, "cast(x as type)", "[Converts](#conversions) a value. The same as `x::type`"),
    Function("try_cast", _build_try_cast, "try_cast(x as type)", "Gives null where `cast` gives an error"),
)
