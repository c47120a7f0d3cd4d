"""Converts JSON Schema's value constraints, which a data contract also uses in `logicalTypeOptions`."""

import math
from decimal import Decimal
from typing import Any

from streamdq.analysis.suggest.draft import Draft, to_sql_identifier, to_sql_literal
from streamdq.core.fieldtypes import DECIMAL_PRECISION
from streamdq.core.paths import Path

NUMERIC_TYPES = ("integer", "number", "decimal")
_ORDERED_TYPES = (*NUMERIC_TYPES, "timestamp")
# By schema keyword: the equivalent rule keyword, and the field types that it applies to.
_KEYWORD_MAPPINGS = {
    "minimum": ("min", _ORDERED_TYPES),
    "maximum": ("max", _ORDERED_TYPES),
    "minLength": ("min_length", ("string",)),
    "maxLength": ("max_length", ("string",)),
    "pattern": ("pattern", ("string",)),
    "minItems": ("min_length", ("list",)),
    "maxItems": ("max_length", ("list",)),
}
_EXCLUSIVE_BOUND_KEYWORDS = {"exclusiveMinimum": ("minimum", ">"), "exclusiveMaximum": ("maximum", "<")}
_FORMATS = ("uuid", "email", "ipv4", "ipv6", "date", "url")


def get_decimal_settings(precision: int, scale: int) -> dict[str, Any]:
    """A decimal with more digits than a `decimal` field has is a `number`, so that no valid value fails."""
    is_supported = 0 <= scale <= precision <= DECIMAL_PRECISION
    return {"type": "decimal", "scale": scale} if is_supported else {"type": "number"}


def add_constrained_field(
    draft: Draft, path: Path, settings: dict[str, Any], keywords: dict[str, Any], comment: str
) -> bool:
    """Adds a field with `settings` and the schema `keywords`. A keyword with no equivalent is recorded as omitted."""
    field_type, settings, remaining = settings.get("type"), dict(settings), dict(keywords)
    conditions = _extract_exclusive_bounds(field_type, remaining)
    for keyword, (rule_keyword, types) in _KEYWORD_MAPPINGS.items():
        if field_type in types and keyword in remaining:
            value = remaining.pop(keyword)
            if value != 0 or rule_keyword != "min_length":
                settings[rule_keyword] = value
    if field_type == "string" and remaining.get("format") in _FORMATS:
        settings["format"] = remaining.pop("format")
    if field_type in NUMERIC_TYPES and type(divisor := remaining.get("multipleOf")) is int and divisor > 0:
        conditions["multiple"] = f"% {remaining.pop('multipleOf')} = 0"
    if not draft.add_field(path, settings, comment):
        return False
    for name, condition in conditions.items():
        draft.add_check(f"{path}.{name}", {"sql": f"{to_sql_identifier(path)} {condition}"})
    for keyword, value in remaining.items():
        if value is not None:
            draft.record_omission(path, f"format {value}" if keyword == "format" else keyword)
    return True


def _extract_exclusive_bounds(field_type: str | None, keywords: dict[str, Any]) -> dict[str, str]:
    """Removes exclusive bounds from `keywords` and returns them as SQL. Integer bounds become inclusive keywords."""
    conditions = {}
    for keyword, (inclusive_keyword, operator) in _EXCLUSIVE_BOUND_KEYWORDS.items():
        bound: Any = keywords.pop(keyword, None) if field_type in _ORDERED_TYPES else None
        if isinstance(bound, bool):  # in draft 4, it is a flag that makes `inclusive_keyword` exclusive
            bound = keywords.pop(inclusive_keyword, None) if bound else None
        is_number = isinstance(bound, int | float) or (
            isinstance(bound, Decimal) and bound.adjusted() < DECIMAL_PRECISION
        )
        if field_type == "integer" and is_number and inclusive_keyword not in keywords:
            keywords[inclusive_keyword] = math.floor(bound) + 1 if operator == ">" else math.ceil(bound) - 1
        elif bound is not None:
            conditions["above" if operator == ">" else "below"] = f"{operator} {to_sql_literal(bound)}"
    return conditions
