"""Lets a fix function combine decimals with floats.

A JSON number is a Decimal only if a float would change it, so the same field can be a float in most records.
"""

from collections.abc import Callable
from decimal import Decimal
from typing import Any

from streamdq.core.decimals import to_decimal

_ARITHMETIC_NAMES = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")


class _MixedDecimal(Decimal):
    """Its operators also accept a float, which stands for its shortest decimal form."""

    __slots__ = ()


def _build_operator(method: Callable[..., Any]) -> Callable[..., Any]:
    def apply_operator(number: Decimal, *operands: Any) -> Any:
        result = method(number, *(to_decimal(operand) if type(operand) is float else operand for operand in operands))
        return _MixedDecimal(result) if type(result) is Decimal else result

    return apply_operator


for _name in ("abs", "neg", "pos", "round", *_ARITHMETIC_NAMES, *(f"r{name}" for name in _ARITHMETIC_NAMES)):
    setattr(_MixedDecimal, f"__{_name}__", _build_operator(getattr(Decimal, f"__{_name}__")))


def wrap_decimals(document: Any) -> bool:
    """Convert the decimals of `document` in place, and return whether it has any."""
    return _convert_decimals(document, Decimal, _MixedDecimal)


def unwrap_decimals(document: Any) -> None:
    _convert_decimals(document, _MixedDecimal, Decimal)


def _convert_decimals(container: Any, old_type: type[Decimal], new_type: type[Decimal]) -> bool:
    is_converted = False
    items = (
        container.items() if isinstance(container, dict) else enumerate(container) if type(container) is list else ()
    )
    for key, value in items:
        if type(value) is old_type:
            container[key], is_converted = new_type(value), True
        elif isinstance(value, dict | list):
            is_converted |= _convert_decimals(value, old_type, new_type)
    return is_converted
