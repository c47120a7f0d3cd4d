"""The type of a field that declares none, and its variants for ids."""

from dataclasses import dataclass
from decimal import Decimal
from functools import cache, partial
from typing import Any, override

import msgspec
import polars as pl
from xxhash import xxh3_128_hexdigest

from streamdq.core.decimals import to_decimal
from streamdq.core.extract import Unreachable
from streamdq.core.fieldtypes.base import FieldType, encode_lines, is_plain_integer, select_where
from streamdq.core.fieldtypes.numbers import IntegerType, parse_number_or_text, parse_plain_integers
from streamdq.core.timestamps import encode_datetime

_MAX_ANY_TEXT_BYTES = 8_000_000  # escaping can make text six times longer, and a column copies it several times


class AnyType(FieldType):
    """The type of a field that declares none. Stored as JSON text, so that equal values give equal ids.

    A very long text is replaced by its digest.
    """

    name, dtype = "any", pl.String()
    stored_name = "Anything()"

    @property
    @override
    def noun(self) -> str:
        return "a value"

    @override
    def convert(self, value: Any) -> str | None:
        if type(value) is Unreachable:
            return None
        if type(value) is bytes:  # JSON would encode it in base64, which could equal a string value
            return value.hex() + "h" if 2 * len(value) <= _MAX_ANY_TEXT_BYTES else f"#{xxh3_128_hexdigest(value)}h"
        if (integer_value := IntegerType().convert(value)) is not None:
            value = integer_value
        text = self._encode_json(value)
        return text.decode() if len(text) <= _MAX_ANY_TEXT_BYTES else f"#{xxh3_128_hexdigest(text)}"

    @override
    def convert_series(self, series: pl.Series) -> pl.Series | None:
        if series.dtype == pl.String:
            is_plain = ~series.str.contains(r'["\\\x00-\x1f]') & (series.str.len_bytes() <= _MAX_ANY_TEXT_BYTES - 2)
            return '"' + select_where(series, is_plain) + '"'
        return series.cast(pl.String) if is_plain_integer(series.dtype) or series.dtype == pl.Boolean else None

    @override
    def _convert_values_of_types(self, value_types: set[type], values: list[Any]) -> list[Any]:
        if value_types <= {int, str}:
            # Encode the common id types in one call.
            if len(text := encode_lines(values)) <= _MAX_ANY_TEXT_BYTES:
                return [None if line == "null" else line for line in text.decode().split("\n")[:-1]]
            del text
        return super()._convert_values_of_types(value_types, values)

    def _encode_json(self, value: Any) -> bytes:
        return _create_sorted_encoder().encode(value)


@dataclass(frozen=True)
class MixedType(AnyType):
    """A field whose type depends on the case of `variants`, as seen from outside the cases."""

    conflict: str  # the end of an error message, after the path


class NumberIdType(AnyType):
    """A `number` field as an id, which a Float64 column would round."""

    @override
    def parse(self, text: str) -> Any:
        return parse_number_or_text(text)

    @override
    def parse_series(self, texts: pl.Series) -> pl.Series:
        return parse_plain_integers(texts)


class JsonIdType(AnyType):
    """An untyped or `number` field of JSON records as an id. A Decimal is unquoted, so it differs from every string."""

    inexact_types = frozenset({float, dict, list})

    @override
    def _encode_json(self, value: Any) -> bytes:
        return _create_sorted_encoder(_encode_json_number).encode(value)


@cache
def _create_sorted_encoder(decimal_format: Any = "string") -> msgspec.json.Encoder:
    enc_hook = partial(encode_datetime, fallback=repr)
    return msgspec.json.Encoder(enc_hook=enc_hook, decimal_format=decimal_format, order="sorted")


def _encode_json_number(number: Decimal) -> float | msgspec.Raw:
    return float(number) if to_decimal(float(number)) == number else msgspec.Raw(str(number))
