from dataclasses import replace
from functools import cached_property
from typing import override

import numpy as np
import polars as pl

from streamdq.core.batch import IntArray, Mask
from streamdq.core.errors import ConfigError
from streamdq.core.paths import Path
from streamdq.core.rules.base import Condition, Failures, Scope
from streamdq.core.rules.unique import Unique
from streamdq.core.table import Column, Table
from streamdq.core.transform.masks import FieldMask, KeyedHasher
from streamdq.core.units import format_duration


class Reference(Condition):
    """A record at time t passes if `topic` has its value at a time in (t - `within_ms`, t + `wait_ms`].

    A plan leaves the rule unchecked. `record_statuses` adds the result of a lookup in that topic.
    """

    types = Unique.types
    dimension = "consistency"

    def __init__(self, topic: str, path: Path, within_ms: int, wait_ms: int, scope: Scope) -> None:
        super().__init__(None, scope)
        if self.list_path or path.list_path:
            raise ConfigError("compares one value per record, so neither field can be in a list")
        self.topic, self.within_ms, self.wait_ms = topic, within_ms, wait_ms
        self.window_ms = within_ms + wait_ms
        # Both fields are read as one type, so equal values have equal digests.
        self.referenced_column = replace(self.columns[0], path=path, declared=False)
        self._own_ids = Unique(self.window_ms, scope)
        self._referenced_ids = Unique(self.window_ms, replace(scope, columns=(self.referenced_column,)))
        # A key or header is text. Without a type that parses it, the key 3 is "3", which must match the number 3.
        is_envelope_mixed = self.columns[0].path.is_envelope != path.is_envelope
        self._compares_as_text = is_envelope_mixed and self.columns[0].type.name in ("any", "number")
        self.hasher: KeyedHasher | None = None  # set if the field has `mask: hash`
        self.format_key = ""  # identifies the topic's format; empty for that of the gate

    @cached_property
    def index_key(self) -> str:
        """Rules with the same key share an index."""
        column = self.referenced_column
        key_id = self.hasher and self.hasher.compute_key_id()
        type_name = column.type.stored_name + " as text" * self._compares_as_text
        return repr((self.topic, column.path.text, type_name, self.window_ms, self.format_key, key_id))

    def encode_own_ids(self, table: Table, row_mask: Mask) -> tuple[IntArray, list[bytes]]:
        rows, encoded_ids = self._own_ids.encode_ids(table, row_mask, self._hash_ids if self.hasher else None)
        return rows, self._normalize_ids(encoded_ids)

    def encode_referenced_ids(self, table: Table, row_mask: Mask) -> tuple[IntArray, list[bytes]]:
        """The other topic may or may not be masked, so with a hasher a record has two ids: its value and its hash."""
        rows, encoded_ids = self._referenced_ids.encode_ids(table, row_mask)
        if self.hasher:
            hashed_rows, hashed_ids = self._referenced_ids.encode_ids(table, row_mask, self._hash_ids)
            rows, encoded_ids = np.concatenate([rows, hashed_rows]), encoded_ids + hashed_ids
        return rows, self._normalize_ids(encoded_ids)

    def _normalize_ids(self, encoded_ids: list[bytes]) -> list[bytes]:
        """Remove the quotes of JSON strings, if values are compared as text."""
        if not self._compares_as_text:
            return encoded_ids
        return [encoded_id.removeprefix(b'"').removesuffix(b'"') for encoded_id in encoded_ids]

    def _hash_ids(self, table: Table, column: Column) -> pl.Series | None:
        assert self.hasher
        hashes = self.hasher.hash_ids([FieldMask(column, "hash")], table, column, is_clean=False)
        return '"' + hashes + '"' if hashes is not None and column.type.name == "any" else hashes  # as JSON text

    @override
    def failures(self, table: Table, row_mask: Mask) -> Failures:
        return Failures(np.zeros(len(row_mask), bool), lambda rows: [])

    def explain_misses(self, table: Table, cause_indices: IntArray, rows: list[int]) -> list[str]:
        """`cause_indices` has an item for each row of `table`: its `Status`, counted from `MISSING`."""
        period = f"the {format_duration(self.within_ms)} before it"
        period += f" or the {format_duration(self.wait_ms)} after it" if self.wait_ms else ""
        causes = (
            f"not in {self.topic} in {period}",
            f"too old to check, since {self.topic} no longer has the records of its time",
            f"not checked, since {self.topic} did not reach its time within half the quarantine topic's retention",
        )
        descriptions, indices = table.describe(self.columns[0], rows), cause_indices[rows].tolist()
        return [f"{text}, {causes[index]}" for text, index in zip(descriptions, indices, strict=True)]
