"""Parses timestamps in text and, for all-text sources, numbers and booleans, consistently with the engine."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from streamdq.analysis.profile.model import Floats
from streamdq.core.fieldtypes import BooleanType, NumberType, TimestampType
from streamdq.sources.cell_parsing import AmbiguousCellError, DateNormalizer, NumberNormalizer

_INTEGER_PATTERN = r"^[+-]?(?:0|[1-9][0-9]{0,37})$"  # with a leading zero it is a code, such as 01234
_NUMBER_PATTERN = r"^[+-]?(?:(?:0|[1-9][0-9]{0,37})(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?$"
_PHONE_PATTERN = r"^\+[1-9][0-9]{9,14}$"  # text, although it parses as an integer
_DATE_PREFIX_PATTERN = r"^(?:[0-9]{4}-[0-9]{2}-[0-9]{2}|[0-9]{8}T)"
_IPV4 = re.compile(r"[0-9]{1,3}(?:\.[0-9]{1,3}){3}")
_FORMAT_DETECTION_SAMPLE_SIZE = 100


class CellNormalizer:
    """Converts one column's locale-specific numbers or dates to canonical text."""

    def __init__(self, delegate: DateNormalizer | NumberNormalizer) -> None:
        self._delegate = delegate
        self.ambiguity_message = ""  # set after an ambiguous cell; names the option that resolves it

    def __call__(self, cell: str) -> str:
        try:
            return self._delegate(cell)
        except AmbiguousCellError as error:
            self.ambiguity_message = str(error)
            return f"'{cell}"  # the prefix keeps an ambiguous 1.234 from being parsed as a number


type NormalizersByColumn = dict[str, CellNormalizer]


@dataclass(frozen=True)
class CellFormat:
    """A table's number and date formats. A setting that is None is detected from the cells."""

    decimal_separator: str | None = None
    date_format: str | None = None
    delimiter: str = ","

    def detect_normalizer(self, cells: Sequence[str]) -> CellNormalizer | None:
        """The normalizer for a column that starts with `cells`, or None if it needs no normalization."""
        sample = [cell.strip() for cell in cells[:_FORMAT_DETECTION_SAMPLE_SIZE] if len(cell) < 100]
        if sum(map(bool, map(_IPV4.fullmatch, sample))) > len(sample) / 2:
            return None  # 192.168.100.200 is not a number with thousands separators
        dates = DateNormalizer(self.date_format, sample)
        numbers = NumberNormalizer(self.decimal_separator, sample, self.delimiter)
        for normalizer in (CellNormalizer(dates), CellNormalizer(numbers)):
            if any(normalizer(cell) not in (cell, cell.removeprefix("+")) for cell in sample):
                return normalizer
        return None


def parse_timestamps_us(text: pl.Series) -> Floats:
    """Epoch microseconds as `TimestampType` parses each value of `text`, or NaN if it is not ISO 8601."""
    timestamps_us = np.full(len(text), np.nan)
    if (date_mask := text.str.contains(_DATE_PREFIX_PATTERN).fill_null(False).to_numpy()).any():
        timestamps = TimestampType().read_values(text.filter(date_mask).to_list())[0]
        timestamps_us[date_mask] = timestamps.to_physical().to_numpy()
    return timestamps_us


def parse_numbers(text: pl.Series) -> tuple[Floats, pl.Series]:
    """Each value of `text` as a number or NaN, and a mask of the integers."""
    text = text.str.replace(_PHONE_PATTERN, "")
    numbers = text.cast(pl.Float64, strict=False)
    numeric_mask = text.str.contains(_NUMBER_PATTERN) & numbers.is_finite().fill_null(False)
    return np.where(numeric_mask.to_numpy(), numbers.to_numpy(), np.nan), text.str.contains(_INTEGER_PATTERN)


def parse_number(cell: str) -> float | None:
    """Like `parse_numbers`, for one cell. An integer stays exact."""
    is_number = re.fullmatch(_NUMBER_PATTERN, cell.strip()) and not re.fullmatch(_PHONE_PATTERN, cell.strip())
    number = NumberType().parse(cell) if is_number else None
    rounded = NumberType().convert(number)
    return number if type(number) is int and rounded is not None else rounded


def match_booleans(text: pl.Series) -> pl.Series:
    return text.str.contains("^(?i:true|false)$")


def parse_cell(cell: str, type_name: str | None) -> Any:
    """`cell` as a value of `type_name`, or unchanged if it does not parse."""
    if type_name in ("integer", "number"):
        return cell if (number := parse_number(cell)) is None else number
    return BooleanType().parse(cell) if type_name == "boolean" else cell
