"""The `mask` settings of a rule set, and the keyed hash."""

import hashlib
import hmac
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import polars as pl

from streamdq.core.batch import Batch, Mask
from streamdq.core.errors import StreamdqError
from streamdq.core.table import Column, Table
from streamdq.core.transform.header import HEADER_NAME
from streamdq.core.variants import Case, compute_case_mask

MASK_KEY_VARIABLE = "STREAMDQ_MASK_KEY"
_MIN_KEY_BYTES, _MIN_DISTINCT_KEY_BYTES = 32, 8
_match_hash = re.compile("[0-9a-f]{64}").fullmatch

type MaskMethod = Literal["hash", "remove"]


@dataclass(frozen=True)
class FieldMask:
    column: Column
    method: MaskMethod
    exempt_cases: tuple[Case, ...] = ()  # a record that has no case gets the masks of all cases

    def select_rows(self, table: Table, row_mask: Mask) -> Mask:
        """Return the rows of `row_mask` to which the mask applies."""
        return row_mask & ~compute_case_mask(self.exempt_cases, table)

    def format_setting(self) -> str:
        """Return text that is equal for equal masks. A gate reports it in its status."""
        case_names = ", ".join(sorted(case.name for case in self.exempt_cases))
        return f"'mask: {self.method}' on {self.column.path}" + (f" (except in {case_names})" if case_names else "")


class KeyedHasher:
    """HMAC-SHA256, in hexadecimal. No verdict depends on the key, so only a caller that writes hashes needs one."""

    def __init__(self, key: bytes = b"") -> None:
        self._hmac = hmac.new(key, digestmod=hashlib.sha256)
        self._has_key = bool(key)
        self._is_strong = len(key) >= _MIN_KEY_BYTES and len(set(key)) >= _MIN_DISTINCT_KEY_BYTES

    def require_key(self) -> None:
        hint = "generate one with 'openssl rand -hex 32', and give every worker and replay the same one"
        if not self._has_key:
            raise StreamdqError(f"'mask: hash' needs a secret key in {MASK_KEY_VARIABLE}; {hint}")
        if not self._is_strong:
            requirement = f"at least {_MIN_KEY_BYTES} characters, {_MIN_DISTINCT_KEY_BYTES} of them distinct"
            raise StreamdqError(f"the key in {MASK_KEY_VARIABLE} is too weak: it needs {requirement}; {hint}")

    def compute_key_id(self) -> str:
        """Return text that identifies the key, and reveals no more of it than any hash does."""
        return self.hash_value(b"\xffkey id")[:16]

    def hash_value(self, value: str | bytes) -> str:
        """An empty value stays empty: it hides nothing, and Protobuf reads an unset string as one."""
        if not value:
            return ""
        state = self._hmac.copy()
        state.update(value.encode(errors="surrogatepass") if isinstance(value, str) else value)
        return state.hexdigest()

    def hash_ids(self, masks: Sequence[FieldMask], table: Table, column: Column, *, is_clean: bool) -> pl.Series | None:
        """Return the hash of each text in `column`, and otherwise null. Return None if none of `masks` hashes it.

        A clean record already has the hash, unless no mask applies to it or it was written before there was one. An id
        may itself look like a hash, so a record without the transform header is never taken to have one.
        """
        if (field_mask := next((mask for mask in masks if mask.column.path == column.path), None)) is None:
            return None
        changed_mask = _find_changed_rows(table.batch) if is_clean else np.zeros(len(table), bool)
        hashed_mask = field_mask.select_rows(table, changed_mask)
        hashes: list[str | None] = []
        for value, is_hashed in zip(table.extract_column(column).values, hashed_mask.tolist(), strict=True):
            if is_hashed and type(value) is str and _match_hash(value):
                hashes.append(value)
            else:
                hashes.append(self.hash_value(value) if type(value) in (str, bytes) else None)
        return pl.Series(hashes, dtype=pl.String)


def _find_changed_rows(clean_batch: Batch) -> Mask:
    all_headers = clean_batch.headers or [None] * len(clean_batch)
    return np.fromiter((HEADER_NAME in dict(headers or ()) for headers in all_headers), bool, len(clean_batch))
