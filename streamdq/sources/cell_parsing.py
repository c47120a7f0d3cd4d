"""Normalizes locale-specific numbers and dates to the text that field types parse.

A normalizer returns an unrecognized cell unchanged, which then fails the field's `type` rule.
"""

import re
from collections import Counter
from collections.abc import Iterable
from datetime import date, datetime

import polars as pl
from dateutil import parser

from streamdq.core.fieldtypes.base import select_matches
from streamdq.core.timestamps import parse_epoch_ns

_GROUPING_SEPARATORS = "[ '\u2019\u00a0\u202f]"
_NUMBER_PATTERNS_BY_SEPARATOR = {
    decimal: re.compile(
        rf"(?:[0-9]*|[1-9][0-9]{{0,2}}(?:(?:[{thousands}]|{_GROUPING_SEPARATORS})[0-9]{{3}})+)"
        rf"(?:[{decimal}][0-9]+)?(?:[eE][+-]?[0-9]+)?"
    )
    for decimal, thousands in (".,", ",.")
}
_CURRENCY = r"(?:[$€£¥]\s?)?"
_SIGNED_NUMBER = re.compile(rf"([-+\u2212(]?){_CURRENCY}(-?)([0-9.,](?:.*[0-9])?)(?:\s?[$€£¥])?(\)?)")
_TIME_OF_DAY = (
    r"(?:,?[ T]+[0-9]{1,2}:[0-9]{2}(?::[0-9]{2}(?:\.[0-9]+)?)?(?: ?[AP]M)?(?: ?(?:Z|UTC|GMT|[+-][0-9]{2}:?[0-9]{2}))?)?"
)
_DAY_AND_MONTH = re.compile(
    rf"([0-9]{{1,2}})([/.-])([0-9]{{1,2}})\2([0-9]{{4}}|[0-9]{{2}}){_TIME_OF_DAY}", re.IGNORECASE
)
_UNAMBIGUOUS_DATE = re.compile(
    r"(?:[0-9]{4}[/.-][0-9]{1,2}[/.-][0-9]{1,2}"
    r"|(?:[a-z]{3,9}, )?(?:[0-9]{1,2}[ -][a-z]{3,9},?[ -]|[a-z]{3,9}\.? [0-9]{1,2},? )[0-9]{4})" + _TIME_OF_DAY,
    re.IGNORECASE,
)
_NAMED_MONTH_SHORT_YEAR = re.compile(rf"[0-9]{{1,2}}-[a-z]{{3}}-[0-9]{{2}}{_TIME_OF_DAY}", re.IGNORECASE)


class AmbiguousCellError(Exception):
    """A cell has two interpretations. The message names the option that selects one."""


class NumberNormalizer:
    def __init__(self, decimal_separator: str | None, sample: Iterable[str], delimiter: str) -> None:
        """`decimal_separator` defaults to the one that most unambiguous cells of `sample` use."""
        counts = Counter(next(iter(numbers)) for numbers in map(_parse_by_separator, sample) if len(numbers) == 1)
        if not decimal_separator and counts["."] != counts[","]:
            decimal_separator = "." if counts["."] > counts[","] else ","
        self._decimal_separator = decimal_separator
        # Spreadsheets delimit with semicolons in locales whose decimal separator is the comma.
        self._point_is_decimal = decimal_separator == "." if decimal_separator else delimiter != ";"

    def __call__(self, cell: str) -> str:
        if self._point_is_decimal and cell.replace(".", "", 1).isdecimal():
            return cell
        interpretations = _parse_by_separator(cell)
        if self._decimal_separator or (self._point_is_decimal and "," not in cell):
            return interpretations.get(self._decimal_separator or ".", cell)
        if len(set(interpretations.values())) > 1:
            raise AmbiguousCellError("whose decimal separator is ambiguous; give --decimal . or --decimal ,")
        return next(iter(interpretations.values()), cell)

    def format_cell(self, text: str) -> str:
        """Return the cell for a number whose normalized form is `text`."""
        return text if self._point_is_decimal else text.replace(".", ",")

    def normalize_plain_cells(self, cells: pl.Series) -> pl.Series:
        """Normalize the cells that have only digits, a minus sign and a known decimal separator. Others become null."""
        if self._decimal_separator == ",":
            return select_matches(cells, "-?[0-9]{1,40}(?:,[0-9]{1,40})?").str.replace(",", ".", literal=True)
        return select_matches(cells, r"-?[0-9]+(?:\.[0-9]+)?" if self._point_is_decimal else "-?[0-9]+")


class DateNormalizer:
    def __init__(self, date_format: str | None, sample: Iterable[str]) -> None:
        """Without `date_format`, infer the order of day and month if all unambiguous dates in `sample` agree on it."""
        self._format = date_format
        day_first_flags = {_is_day_first(match) for match in map(_DAY_AND_MONTH.fullmatch, sample) if match} - {None}
        self._day_first = day_first_flags.pop() if len(day_first_flags) == 1 else None

    def __call__(self, cell: str) -> str:
        text = cell.strip()
        try:
            if self._format:
                return datetime.strptime(text, self._format).isoformat()
            is_extended_format = text[4:5] == text[7:8] == "-" and text[10:11] in "T " and text[13:14] in ":"
            if is_extended_format and text[-1] not in "CT" and "M" not in text:  # no UTC, GMT, AM or PM
                return cell  # already ISO 8601
            if _UNAMBIGUOUS_DATE.fullmatch(text):
                return _to_iso_datetime(text)
            if match := _DAY_AND_MONTH.fullmatch(text):
                return self._normalize_numeric_date(match)
            if _NAMED_MONTH_SHORT_YEAR.fullmatch(text):
                raise AmbiguousCellError("whose year is ambiguous; give --date-format, such as %d-%b-%y")
        except ValueError, OverflowError:
            pass
        return cell

    def format_cell(self, value: date, text: str) -> str:
        """Return the cell for a time whose ISO 8601 form is `text`. The file's format is used if it loses nothing."""
        if self._format:
            cell = value.strftime(self._format)
            return cell if parse_epoch_ns(self(cell)) == parse_epoch_ns(text) else text
        return text

    def normalize_plain_cells(self, cells: pl.Series) -> pl.Series:
        """Keep the cells that are already ISO 8601. Others become null."""
        if self._format:
            return cells.clear(len(cells))
        return select_matches(cells, "[0-9]{4}-[0-9]{2}-[0-9]{2}(?:[T ][0-9]{2}:[0-9:.+Z-]+)?")

    def _normalize_numeric_date(self, match: re.Match[str]) -> str:
        day_first = _is_day_first(match) if self._day_first is None else self._day_first
        if len(match[4]) == 2 or (day_first is None and int(match[1]) != int(match[3])):
            year_format = "%y" if len(match[4]) == 2 else "%Y"
            time_format = ["", " %H:%M", " %H:%M:%S"][min(match[0].count(":"), 2)]
            date_formats = [match[2].join((*order, year_format)) for order in (("%d", "%m"), ("%m", "%d"))]
            examples = " or ".join(f"'{date_format}{time_format}'" for date_format in date_formats)
            hint = f"give --date-format, such as {examples}"
            raise AmbiguousCellError(f"which can be read as more than one date; {hint}")
        day, month = (match[1], match[3]) if day_first else (match[3], match[1])
        return _to_iso_datetime(f"{match[4]}-{month}-{day}{match[0][match.end(4) :]}")


def _to_iso_datetime(text: str) -> str:
    parsed_datetime: datetime = parser.parse(text.upper(), yearfirst=True)
    # dateutil swaps day and month if the month is over 12.
    if (month_match := re.match(r"[0-9]{4}[/.-]([0-9]+)", text)) and int(month_match[1]) != parsed_datetime.month:
        raise ValueError
    if fraction_match := re.search(r":[0-9]{2}\.[0-9]{6}([0-9]+)", text):  # dateutil keeps only microseconds
        iso_text = parsed_datetime.isoformat(timespec="microseconds")
        return iso_text[:26] + fraction_match[1] + iso_text[26:]
    return parsed_datetime.isoformat()


def _is_day_first(date_match: re.Match[str]) -> bool | None:
    first_exceeds_12, second_exceeds_12 = int(date_match[1]) > 12, int(date_match[3]) > 12
    return None if first_exceeds_12 == second_exceeds_12 else first_exceeds_12


def _parse_by_separator(cell: str) -> dict[str, str]:
    """Return the normalized number for each decimal separator under which `cell` is a valid number."""
    match = _SIGNED_NUMBER.fullmatch(cell.strip()) if len(cell) < 100 else None
    if not match or (match[1] == "(") != bool(match[4]) or (match[1] and match[2]):
        return {}
    sign = "-" if match[2] or match[1] not in "+" else ""
    return {
        separator: sign + re.sub(f"[^0-9eE+{separator}-]", "", match[3]).replace(",", ".")
        for separator, pattern in _NUMBER_PATTERNS_BY_SEPARATOR.items()
        if pattern.fullmatch(match[3])
    }
