"""Builds all columns of a batch at once, so that most Python objects of its documents can be freed before the rules."""

from collections.abc import Collection
from contextlib import suppress
from functools import reduce
from operator import iadd
from types import NoneType
from typing import Any

import msgspec
import polars as pl

from streamdq.core.columnar import Chunk, ChunkedColumn
from streamdq.core.extract import ExtractedValues, extract_values
from streamdq.core.paths import Path


def build_columns(structs: list[Any], paths: Collection[Path]) -> dict[Path, ChunkedColumn | ExtractedValues]:
    """`structs` must have one type, and must not be empty."""
    member_indices = {name: index for index, name in enumerate(structs[0].__struct_encode_fields__)}
    # Slicing this list takes a quarter of the time of an attribute lookup for each value.
    members: list[Any] = reduce(iadd, map(msgspec.structs.astuple, structs), [])
    columns: dict[Path, ChunkedColumn | ExtractedValues] = {}
    prefix_cache: dict[Path, ExtractedValues] = {}
    for path in paths:
        if len(path.steps) == 1:
            extracted = ExtractedValues(members[member_indices[path.steps[0]] :: len(member_indices)])
        else:
            extracted = extract_values(structs, path, prefix_cache)
        columns[path] = _convert_to_series(extracted) or extracted
    return columns


def _convert_to_series(extracted: ExtractedValues) -> ChunkedColumn | None:
    """Convert only strings or only 64-bit integers. A float remains an object, whose digits `Table` may restore."""
    value_types = extracted.value_types - {NoneType}
    if value_types in ({str}, {int}):
        with suppress(OverflowError, TypeError):
            series = pl.Series(extracted.values, dtype=pl.String if str in value_types else pl.Int64)
            return ChunkedColumn(len(series), [Chunk(series)], extracted.rows, extracted.indexes)
    return None
