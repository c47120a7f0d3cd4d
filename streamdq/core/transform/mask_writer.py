"""Applies a rule set's masks to the records of a batch."""

from dataclasses import replace
from itertools import compress
from typing import Any

import msgspec
import numpy as np

from streamdq.core.batch import Batch, Headers, Mask, build_mask
from streamdq.core.diff import ABSENT
from streamdq.core.formats.base import Document, Format, PathSteps, Unwritable
from streamdq.core.patch import FieldChanges, ListPatch, ObjectPatch
from streamdq.core.patch_writer import PatchWriter, format_decode_error
from streamdq.core.paths import LIST_WILDCARD, Path
from streamdq.core.priority import yield_to_requests
from streamdq.core.ruleset import RuleSet
from streamdq.core.table import Table
from streamdq.core.transform.masks import FieldMask

_SCALAR_TYPES = (str, int, float, bool)
_ZERO_VALUE_TYPES = (*_SCALAR_TYPES, bytes, list, dict)


class MaskWriter:
    def __init__(self, rules: RuleSet, record_format: Format) -> None:
        self._masks, self._hash_value = rules.masks, rules.hasher.hash_value
        self._format, self._writer = record_format, PatchWriter(record_format, rules)

    def mask_records(self, table: Table, readable_mask: Mask) -> tuple[Batch, dict[int, str]]:
        """Return the masked batch, and a message for each row that cannot be masked. Messages quote no value."""
        batch, errors_by_row = table.batch, dict[int, str]()
        for field_mask in self._masks:
            yield_to_requests()
            if field_mask.column.path.is_envelope:  # a tombstone has these too
                batch = self._mask_envelope(field_mask, batch, field_mask.select_rows(table, np.ones(len(batch), bool)))
            else:
                values, rows = list(batch.values), np.flatnonzero(field_mask.select_rows(table, readable_mask)).tolist()
                rows = self._splice_rows(field_mask, table, values, rows)
                batch = replace(batch, values=values)
                errors = self._patch_rows(field_mask, batch, values, rows)
                if errors and field_mask.method == "remove" and self._format.omits_zero_values:
                    errors = self._patch_rows(field_mask, batch, values, sorted(errors), sets_zero=True)
                errors_by_row = errors | errors_by_row
        return batch, errors_by_row

    def _splice_rows(self, field_mask: FieldMask, table: Table, values: list[Any], rows: list[int]) -> list[int]:
        """Mask the field in `values` wherever that needs no whole document, and return the other rows."""
        column, path = field_mask.column, field_mask.column.path
        if path.list_path or table.json_documents is None:
            return rows
        old_values, all_rows = table.extract_column(column).values, rows
        if field_mask.method == "hash":
            spliced_rows = [row for row in rows if type(old_values[row]) is str and old_values[row]]
            new_values: list[Any] = [self._hash_value(old_values[row]) for row in spliced_rows]
        else:
            flat_prefix = msgspec.json.encode(f"{path.text}.")[:-1]  # see `_build_patch`
            rows = [row for row in rows if flat_prefix not in values[row]]
            spliced_rows = [row for row in rows if type(old_values[row]) in _SCALAR_TYPES]
            new_values = [ABSENT] * len(spliced_rows)
        null_rows = [row for row in rows if old_values[row] is None]
        absent_rows = compress(null_rows, self._format.find_absences([values[row] for row in null_rows], path))
        pending_rows = self._writer.splice_values(values, FieldChanges(path, spliced_rows, new_values))
        return sorted(set(all_rows).difference(spliced_rows, absent_rows).union(pending_rows))

    def _patch_rows(
        self, field_mask: FieldMask, batch: Batch, values: list[Any], rows: list[int], *, sets_zero: bool = False
    ) -> dict[int, str]:
        """Mask `rows` in `values`, which are those of `batch`, and return the errors."""
        if not rows:
            return {}
        part, path = batch.filter_rows(build_mask(rows, len(batch))), field_mask.column.path
        documents, decode_errors = self._writer.decode_batch(part)
        errors = {index: format_decode_error(error) for index, error in decode_errors.items()}
        patches = {}
        for index, document in enumerate(documents):
            try:
                if index not in errors and (patch := self._build_patch(field_mask, document, sets_zero=sets_zero)):
                    patches[index] = patch
            except Unwritable as error:
                errors[index] = f"cannot {field_mask.method} {path}: {error}"
        part, write_errors = self._writer.write_patches(part, documents, patches)
        for row, value in zip(rows, part.values, strict=True):
            values[row] = value
        return {rows[index]: error for index, error in (errors | write_errors).items()}

    def _build_patch(self, field_mask: FieldMask, document: Document, *, sets_zero: bool) -> ObjectPatch:
        """The patch names the field and its ancestors even where they are null.

        A writer then drops the duplicate keys and the overwritten `oneof` members that hide a value from the decoder.
        """
        path = field_mask.column.path

        def build_change(value: Any, steps: PathSteps, depth: int) -> Any:
            if depth == len(steps):
                if field_mask.method == "remove":
                    return type(value)() if sets_zero and type(value) in _ZERO_VALUE_TYPES else ABSENT
                if value is not None and type(value) is not str:
                    raise Unwritable("it is not a string")
                return value and self._hash_value(value)
            if value is None:
                return None
            step = steps[depth]
            expected_type: Any = list if step is LIST_WILDCARD else dict
            if not isinstance(value, expected_type):
                raise Unwritable(f"{Path(steps[:depth])} is not {'a list' if step is LIST_WILDCARD else 'an object'}")
            if step is LIST_WILDCARD:
                changes = [build_change(element, steps, depth + 1) for element in value]
                return ListPatch(range(len(value)), dict(enumerate(changes)))
            return ObjectPatch({step: build_change(value[step], steps, depth + 1)} if step in value else {})

        patch: ObjectPatch = build_change(document, path.steps, 0)
        if path.flat_name:
            patch.update(build_change(document, (path.flat_name,), 0))
        if field_mask.method == "remove" and not path.list_path:  # a flat name, such as `user.email`, is inside `user`
            prefix = f"{path.text}."
            for name in [name for name in document if name.startswith(prefix)]:
                patch.update(build_change(document, (name,), 0))
        return patch

    def _mask_envelope(self, field_mask: FieldMask, batch: Batch, row_mask: Mask) -> Batch:
        steps, flags = field_mask.column.path.steps, row_mask.tolist()

        def hash_bytes(content: bytes | None) -> bytes | None:
            return content and self._hash_value(content).encode()

        def mask_headers(headers: Headers) -> Headers:
            if field_mask.method == "remove":
                return [header for header in headers if header[0] != steps[1]]
            return [(name, hash_bytes(content) if name == steps[1] else content) for name, content in headers]

        if steps[0] == "key" and batch.keys:
            keys = [hash_bytes(key) if flag else key for key, flag in zip(batch.keys, flags, strict=True)]
            return replace(batch, keys=keys)
        if steps[0] == "headers" and batch.headers:
            pairs = zip(batch.headers, flags, strict=True)
            return replace(batch, headers=[mask_headers(old) if old and flag else old for old, flag in pairs])
        return batch
