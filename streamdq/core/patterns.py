"""Validates regular expressions, which Polars matches in linear time."""

import polars as pl

from streamdq.core.errors import ConfigError


def check_pattern(pattern: str) -> None:
    try:
        pl.Series([""]).str.contains(pattern)
    except pl.exceptions.PolarsError as error:
        cause = next((line for line in str(error).splitlines() if line.startswith("error: ")), str(error))
        cause = cause.removeprefix("error: ").splitlines()[0]
        raise ConfigError(f"not a usable regular expression: {cause}") from None
