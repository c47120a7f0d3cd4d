"""Parses and writes numbers without losing digits. Everywhere else, a float stands for its shortest decimal form."""

import re
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, ROUND_UP, Context, Decimal
from secrets import token_hex

# The default context rounds to 28 digits. With ROUND_UP, a value with too small an exponent does not become zero.
EXACT_CONTEXT = Context(MAX_PREC, ROUND_UP, MIN_EMIN, MAX_EMAX, traps=[])
_NUMBER_PATTERN = re.compile(r"[+-]?(?:([0-9]{1,40})|(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE][+-]?[0-9]++)?)")
_FLOAT_DIGITS = 15  # a float preserves any number with this many significant digits
_NUMBER_MARKER = token_hex(16)  # random, so that no data contains it


def parse_float(literal: str) -> float | Decimal:
    """Return a float or, if a float would change the value of `literal`, a Decimal without trailing zeros."""
    number = float(literal)
    if 1e-300 < abs(number) < 1e15 and (len(literal) <= _FLOAT_DIGITS or repr(number) == literal):
        return number
    exact = EXACT_CONTEXT.create_decimal(literal)
    # 1e23 is the shortest form of its float, but converts to the integer 99999999999999991611392.
    is_wrong_integer = 2**53 <= abs(number) < 1e39 and exact != int(number)
    return number if exact == to_decimal(number) and not is_wrong_integer else exact.normalize(EXACT_CONTEXT)


def parse_number(text: str) -> int | float | Decimal | None:
    """Parse a decimal number with an optional sign and exponent, or return None."""
    number_match = _NUMBER_PATTERN.fullmatch(text)
    return None if number_match is None else int(text) if number_match[1] else parse_float(text)


def to_decimal(number: float | Decimal) -> Decimal:
    return Decimal(repr(number) if type(number) is float else number)


def mark_number(number: Decimal) -> str:
    """Return a placeholder for the `json` module, which cannot write a Decimal as a number. See `unquote_numbers`."""
    return f"{_NUMBER_MARKER}{number}{_NUMBER_MARKER}"


def unquote_numbers(json_text: str) -> str:
    """Replace each string from `mark_number` with its number."""
    return json_text.replace(f'"{_NUMBER_MARKER}', "").replace(f'{_NUMBER_MARKER}"', "")
