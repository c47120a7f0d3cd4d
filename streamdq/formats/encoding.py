"""Conversions that the Avro and Protobuf writers share. None of them rounds, and no message quotes the value."""

import math
import struct
from collections.abc import Sequence
from datetime import date
from decimal import Decimal
from itertools import islice

import msgspec

from streamdq.core.diff import is_equal_number
from streamdq.core.formats.base import Unwritable
from streamdq.core.timestamps import encode_datetime
from streamdq.formats.binary import round_float32


def to_exact_integer(number: float | Decimal) -> int:
    """Raises ArithmeticError or ValueError for NaN, an infinity or a number far beyond 64 bits."""
    if not -1e30 < number < 1e30:
        raise OverflowError
    if number != int(number):
        raise Unwritable("it has a fraction")
    return int(number)


def to_exact_float(number: float | Decimal, *, is_32_bit: bool) -> float:
    """Return the float that decodes to `number`."""
    converted = float(number)
    if is_32_bit:
        converted = struct.unpack("<f", struct.pack("<f", converted))[0]
    if not (math.isnan(converted) or is_equal_number(round_float32(converted) if is_32_bit else converted, number)):
        raise Unwritable(f"a {32 if is_32_bit else 64}-bit float would round it")
    return converted


def encode_unscaled(unscaled: int, size_bytes: int | None = None) -> bytes:
    """Encode a decimal's digits in big-endian two's complement."""
    return unscaled.to_bytes(size_bytes or unscaled.bit_length() // 8 + 1, signed=True)


def format_iso_text(value: date) -> str:
    return str(msgspec.to_builtins(value, enc_hook=encode_datetime))


def split_into_groups[ItemT](items: list[ItemT], sizes: Sequence[int]) -> list[list[ItemT]]:
    """Return one group for each of `sizes`, or a single group if there are none. The last has all remaining items."""
    remaining_items = iter(items)
    return [*(list(islice(remaining_items, size)) for size in sizes[:-1]), list(remaining_items)]
