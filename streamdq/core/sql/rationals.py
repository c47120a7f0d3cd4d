"""Exact arithmetic on arrays of fractions.

An integer array is int64 while the results fit, and otherwise holds Python integers. Both give the same values, so a
large value in a batch changes only the speed. An array of one element broadcasts, as in NumPy.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from fractions import Fraction
from math import inf, lcm
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from streamdq.core.batch import IntArray, Mask
from streamdq.core.decimals import EXACT_CONTEXT, to_decimal

type Integers = NDArray[Any]
type FloatArray = NDArray[np.float64]
type Operand = Rationals | Fraction | int

MAX_DIGITS = 1000  # of a numerator or denominator
_INT64_LIMIT = 2**63
_FLOAT_INTEGER_LIMIT = 2**53  # a float holds every integer up to this
MICRO = 10**6
_ONE = np.ones(1, np.int64)


@dataclass(slots=True, eq=False)
class Rationals:
    numerators: Integers
    denominators: Integers = field(default_factory=lambda: _ONE)  # positive; fractions are not reduced

    @classmethod
    def from_operand(cls, operand: Operand) -> Rationals:
        return operand if isinstance(operand, Rationals) else cls.from_ratios([operand.as_integer_ratio()])

    @classmethod
    def from_integers(cls, integers: Sequence[int], denominator: int = 1) -> Rationals:
        return cls(_build_integers(integers), _build_integers([denominator]))

    @classmethod
    def from_ratios(cls, ratios: Sequence[tuple[int, int]]) -> Rationals:
        return cls(*map(_build_integers, zip(*ratios, strict=True)))

    @classmethod
    def from_series(cls, integers: pl.Series, denominator: int = 1) -> Rationals:
        """Divide an integer series by `denominator`. A null becomes 0."""
        integers = integers.fill_null(0) if integers.has_nulls() else integers
        if denominator > MICRO:  # most decimals have few digits, and then fit in int64 without their trailing zeros
            divisor = pl.Series([denominator // MICRO], dtype=pl.Int128)
            if ((quotients := integers // divisor) * divisor).equals(integers):
                integers, denominator = quotients, MICRO
        narrowed = integers.cast(pl.Int64, strict=False)
        numerators = np.array(integers.to_list(), object) if narrowed.has_nulls() else narrowed.to_numpy()
        return cls(numerators, _build_integers([denominator]))

    @classmethod
    def from_floats(cls, floats: FloatArray) -> Rationals:
        """Read each float as the shortest decimal that identifies it, so 0.1 is a tenth."""
        micros = np.rint(floats * MICRO)
        if np.all((np.abs(micros) < 1e15) & (micros / MICRO == floats)):  # a float preserves any 15 digits
            return cls(micros.astype(np.int64), _ONE * MICRO)
        return cls.from_ratios([to_decimal(value).as_integer_ratio() for value in floats.tolist()])

    def __neg__(self) -> Rationals:
        return self * -1

    def __abs__(self) -> Rationals:
        return self * self.get_sign()

    def __add__(self, other: Operand) -> Rationals:
        left, right, denominators = self.align_with(other)
        return Rationals(_add_integers(left, right), denominators)

    def __sub__(self, other: Operand) -> Rationals:
        return self + -other

    def __mul__(self, other: Operand) -> Rationals:
        other = Rationals.from_operand(other)
        return Rationals(
            _multiply_integers(self.numerators, other.numerators),
            _multiply_integers(self.denominators, other.denominators),
        )

    def __truediv__(self, other: Operand) -> Rationals:
        """Dividing by zero gives 0. The caller reports the error."""
        left, right, _ = self.align_with(other)
        signs = np.sign(right)
        return Rationals(_multiply_integers(left, signs), np.where(right == 0, 1, _multiply_integers(right, signs)))

    def __mod__(self, other: Operand) -> Rationals:
        """The result has the sign of `other`, as in Python."""
        return self - (self / other).round_down() * other

    def align_with(self, other: Operand) -> tuple[Integers, Integers, Integers]:
        """Return both operands' numerators over common denominators, and those denominators."""
        other = Rationals.from_operand(other)
        left_factors, right_factors = other.denominators, self.denominators
        if len(left_factors) == len(right_factors) == 1:
            common = lcm(left_factors.item(), right_factors.item())
            left_factors = _build_integers([common // self.denominators.item()])
            right_factors = _build_integers([common // other.denominators.item()])
        return (
            _multiply_integers(self.numerators, left_factors),
            _multiply_integers(other.numerators, right_factors),
            _multiply_integers(self.denominators, left_factors),
        )

    def is_zero(self) -> Mask:
        return np.equal(self.numerators, 0)

    def get_sign(self) -> Rationals:
        return Rationals(np.sign(self.numerators))

    def round_down(self) -> Rationals:
        return Rationals(self.numerators // self.denominators)

    def round_up(self) -> Rationals:
        return -(-self).round_down()

    def round_to_zero(self) -> Rationals:
        return abs(self).round_down() * self.get_sign()

    def round_to_nearest(self, digit_count: int = 0) -> Rationals:
        """Round to `digit_count` digits after the point. A tie rounds away from zero."""
        step = Fraction(10) ** -digit_count
        return (abs(self) / step + Fraction(1, 2)).round_down() * self.get_sign() * step

    def limit_size(self) -> tuple[Rationals, Mask]:
        """Return these values with 0 for each one that exceeds `MAX_DIGITS` in lowest terms, and the mask of those."""
        limit = 10**MAX_DIGITS
        parts = self.numerators, self.denominators
        if all(part.dtype != object or _get_magnitude(part) < limit for part in parts):
            return self, np.zeros(1, bool)
        divisors = np.gcd(*(part.astype(object) for part in parts))
        numerators, denominators = (part // divisors for part in parts)
        is_too_large = (abs(numerators) >= limit) | (denominators >= limit)
        return Rationals(np.where(is_too_large, 0, numerators), np.where(is_too_large, 1, denominators)), is_too_large

    def take_rows(self, indices: IntArray) -> Rationals:
        denominators = self.denominators if len(self.denominators) == 1 else self.denominators[indices]
        return Rationals(self.numerators[indices], denominators)

    def iter_ratios(self) -> Iterator[tuple[int, int]]:
        return zip(*(part.tolist() for part in np.broadcast_arrays(self.numerators, self.denominators)), strict=True)

    def to_floats(self) -> FloatArray:
        """Return the nearest floats, with an infinity where there is none."""
        parts = self.numerators, self.denominators
        if all(_get_magnitude(part) <= _FLOAT_INTEGER_LIMIT for part in parts):
            return self.numerators.astype(np.float64) / self.denominators.astype(np.float64)
        return np.array([_divide_to_float(*ratio) for ratio in self.iter_ratios()], np.float64)

    def to_int64(self, limit: int = _INT64_LIMIT - 1) -> IntArray:
        """Round down, and clamp to the range from `-limit` to `limit`."""
        return np.asarray(np.clip(self.round_down().numerators, -limit, limit), np.int64)


def parse_ratio(number: Decimal) -> tuple[int, int] | None:
    """Return `number` as a fraction, or None if it is not finite or may exceed `MAX_DIGITS`."""
    _, digits, exponent = number.as_tuple()
    is_valid = isinstance(exponent, int) and len(digits) + abs(exponent) <= MAX_DIGITS
    return number.as_integer_ratio() if is_valid else None


def convert_to_decimal(numerator: int, denominator: int, min_scale: int = 0) -> Decimal | None:
    """Return the fraction with the fewest digits after the point, from `min_scale`, or None if they never end."""
    scale = max(denominator.bit_length(), min_scale)
    coefficient, remainder = divmod(numerator * 10**scale, denominator)
    if remainder:
        return None
    number = Decimal(coefficient).scaleb(-scale, EXACT_CONTEXT)
    padded = number.quantize(Decimal(1).scaleb(-min_scale), context=EXACT_CONTEXT)
    return padded if padded == number else number.normalize(EXACT_CONTEXT)


def _build_integers(integers: Sequence[int]) -> Integers:
    try:
        return np.array(integers, np.int64)
    except OverflowError:
        return np.array(integers, object)


def _get_magnitude(integers: Integers) -> int:
    return abs(integers.item()) if len(integers) == 1 else max(int(integers.max()), -int(integers.min()))


def _add_integers(left: Integers, right: Integers) -> Integers:
    is_narrow = object not in (left.dtype, right.dtype) and _get_magnitude(left) + _get_magnitude(right) < _INT64_LIMIT
    return left + right if is_narrow else np.add(left, right, dtype=object)


def _multiply_integers(left: Integers, right: Integers) -> Integers:
    if len(right) == 1 and right.item() == 1:
        return left
    is_narrow = object not in (left.dtype, right.dtype) and _get_magnitude(left) * _get_magnitude(right) < _INT64_LIMIT
    return left * right if is_narrow else np.multiply(left, right, dtype=object)


def _divide_to_float(numerator: int, denominator: int) -> float:
    try:
        return numerator / denominator
    except OverflowError:
        return inf
