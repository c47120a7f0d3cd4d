"""Infers the format or pattern of a string field."""

import re
from collections.abc import Iterable

import polars as pl

from streamdq.analysis.profile import FieldProfile
from streamdq.analysis.profile.sketches import MAX_TEXT_LENGTH
from streamdq.analysis.suggest.data.thresholds import MIN_BLOCKING_COUNT
from streamdq.core.rules.text import has_format

# Testing for a format's mandatory character first avoids its expensive pattern for most fields.
_REQUIRED_CHARACTERS = {"uuid": "-", "ipv4": ".", "ipv6": ":", "email": "@", "url": "/"}
_ALPHABETS = ("0-9", "A-Z", "a-z", "0-9a-f", "0-9A-F")
_MAJORITY_RATIO = 0.95


def infer_format(
    field: FieldProfile, format_names: Iterable[str] = _REQUIRED_CHARACTERS, min_match_ratio: float = _MAJORITY_RATIO
) -> tuple[str | None, float]:
    """The first format that `min_match_ratio` of the sampled values match, and the fraction that match it."""
    texts = _get_sampled_strings(field)
    for name in format_names:
        if texts and sum(_REQUIRED_CHARACTERS[name] in text for text in texts) >= min_match_ratio * len(texts):
            match_ratio = pl.DataFrame({"text": texts}).select(has_format(pl.col("text"), name).mean()).item()
            if match_ratio >= min_match_ratio:
                return name, match_ratio
    return None, 0


def infer_pattern(field: FieldProfile) -> str | None:
    """A pattern for codes of one length and one alphabet, such as countries or digests."""
    texts, lengths = _get_sampled_strings(field), field.lengths
    if len(texts) < MIN_BLOCKING_COUNT or field.distinct < 10 or not lengths or lengths.min != lengths.max:
        return None
    patterns = (f"^[{alphabet}]{{{lengths.min:.0f}}}$" for alphabet in _ALPHABETS)
    observed_values = {*texts, *(str(value) for value, _ in field.top)}
    return next((pattern for pattern in patterns if all(re.fullmatch(pattern, text) for text in observed_values)), None)


def _get_sampled_strings(field: FieldProfile) -> list[str]:
    """Omits truncated values."""
    return [value for value in field.sample if isinstance(value, str) and len(value) <= MAX_TEXT_LENGTH]
