"""Functions on numbers."""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import partial

import numpy as np

from streamdq.core.errors import ConfigError
from streamdq.core.sql.nodes import Kernel, PartialResult
from streamdq.core.sql.overloads import Builder, ConstantParameter, Function, create_builder
from streamdq.core.sql.rationals import MAX_DIGITS, FloatArray, Rationals
from streamdq.core.sql.vectors import DECIMAL, INTEGER, INTERVAL, NUMBER, NUMERIC_TYPES, map_rows

_MAX_ROUND_DIGITS = 100
_BELOW_HALF = math.nextafter(0.5, 0)  # adding 0.5 itself would round 0.49999999999999994 up
_MAX_EXACT_POWER_BITS = 3 * MAX_DIGITS


def _map_floats(function: Callable[..., float], *arrays: FloatArray) -> FloatArray:
    """Call the C library for each element, as PostgreSQL does. NumPy's last digit depends on the CPU's SIMD unit."""

    def call_function(*arguments: float) -> float:
        try:
            return function(*arguments)
        except ValueError, OverflowError:
            return math.nan

    return np.array(map_rows(call_function, *arrays))


def _raise_exactly(bases: Rationals, exponents: Rationals) -> PartialResult:
    """A power with too many digits for exact arithmetic is computed in floats."""

    def raise_base(numerator: int, denominator: int, exponent: int) -> tuple[int, int] | None:
        base = Fraction(numerator, denominator)
        bit_count = (abs(base.numerator) | base.denominator).bit_length()
        is_exact = bit_count == 1 or abs(exponent) * bit_count <= _MAX_EXACT_POWER_BITS  # 0, 1 and -1 do not grow
        try:
            return (base**exponent if is_exact else math.pow(base, exponent)).as_integer_ratio()
        except ArithmeticError, ValueError:
            return None

    return PartialResult.from_ratios(map_rows(raise_base, bases.numerators, bases.denominators, exponents.numerators))


def _prepare_digit_count(digit_count: Fraction) -> int:
    if abs(digit_count) > _MAX_ROUND_DIGITS:
        raise ConfigError(f"SQL: round takes at most {_MAX_ROUND_DIGITS} digits")
    return int(digit_count)


def _create_rounding_builder(exact_kernel: Kernel, float_kernel: Kernel) -> Builder:
    return create_builder(((DECIMAL,), INTEGER, exact_kernel), ((NUMBER,), NUMBER, float_kernel))


def _declare_float_function(
    name: str, function: Callable[..., float], help_text: str, parameters: str = "x"
) -> Function:
    signature = (NUMBER,) * len(parameters.split())
    builder = create_builder((signature, NUMBER, partial(_map_floats, function)))
    return Function(name, builder, f"{name}({parameters})", help_text)


_DIGIT_COUNT = ConstantParameter(INTEGER, "the number of digits", _prepare_digit_count)

FUNCTIONS = (
    Function(
        "abs",
        create_builder(*(((sql_type,), sql_type, abs) for sql_type in (*NUMERIC_TYPES, INTERVAL))),
        "abs(x)",
        "The absolute value of a number or an interval",
    ),
    Function("sign", _create_rounding_builder(Rationals.get_sign, np.sign), "sign(x)", "-1, 0 or 1"),
    Function("ceil ceiling", _create_rounding_builder(Rationals.round_up, np.ceil), "ceil(x)", "Rounds up"),
    Function("floor", _create_rounding_builder(Rationals.round_down, np.floor), "floor(x)", "Rounds down"),
    Function(
        "round",
        create_builder(
            ((DECIMAL,), INTEGER, Rationals.round_to_nearest),
            ((NUMBER,), NUMBER, lambda floats: np.copysign(np.floor(np.abs(floats) + _BELOW_HALF), floats)),
            ((DECIMAL, _DIGIT_COUNT), DECIMAL, Rationals.round_to_nearest),
        ),
        "round(x[, digits])",
        "Rounds the decimal digits, with a tie away from zero: 2.5 to 3, and -2.675 to -2.68 with 2 digits",
    ),
    Function(
        "power pow",
        create_builder(
            ((DECIMAL, INTEGER), DECIMAL, _raise_exactly), ((NUMBER, NUMBER), NUMBER, partial(_map_floats, math.pow))
        ),
        "power(x, y)",
        "Exact if `x` is exact and `y` is an integer",
    ),
    Function("sqrt", create_builder(((NUMBER,), NUMBER, np.sqrt)), "sqrt(x)", "The square root"),
    _declare_float_function("exp", math.exp, "e to the power of `x`"),
    _declare_float_function("ln", math.log, "The natural logarithm"),
    _declare_float_function("log10", math.log10, "The logarithm to base 10"),
    _declare_float_function("log2", math.log2, "The logarithm to base 2"),
    _declare_float_function("sin", math.sin, "The sine of an angle in radians"),
    _declare_float_function("cos", math.cos, "The cosine"),
    _declare_float_function("tan", math.tan, "The tangent"),
    _declare_float_function("asin", math.asin, "The inverse sine, in radians"),
    _declare_float_function("acos", math.acos, "The inverse cosine"),
    _declare_float_function("atan", math.atan, "The inverse tangent"),
    _declare_float_function("atan2", math.atan2, "The inverse tangent of `y / x`, in the right quadrant", "y, x"),
    _declare_float_function("radians", math.radians, "Converts degrees to radians"),
    _declare_float_function("degrees", math.degrees, "Converts radians to degrees"),
    Function("pi", create_builder(((), NUMBER, lambda: np.array([math.pi]))), "pi()", "The constant"),
)
