"""Writes patches to a batch's records, then decodes each result to verify that it has exactly those changes."""

from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from datetime import date, datetime, time
from functools import cache, partial
from typing import Any

import msgspec

from streamdq.core.batch import Batch, build_mask
from streamdq.core.columnar import JsonColumns
from streamdq.core.decimals import parse_number
from streamdq.core.diff import ABSENT, is_equal_number, is_number, iter_differences, to_path_steps
from streamdq.core.extract import extract_values
from streamdq.core.formats.base import DecodedBatch, Document, Format, JsonDocuments, Undecodable, Unwritable
from streamdq.core.patch import (
    EpochInteger,
    FieldChanges,
    ObjectPatch,
    add_change,
    is_replaced,
    patch_value,
    resolve_flat_name,
)
from streamdq.core.paths import Path
from streamdq.core.ruleset import RuleSet
from streamdq.core.timestamps import encode_datetime, get_epoch_ns, parse_epoch_ns


class PatchWriter:
    def __init__(self, record_format: Format, rules: RuleSet) -> None:
        self._format, self._rules = record_format, rules
        self._decode_batch = record_format.batch_decoder(None)
        self._get_field_decoder = cache(lambda path: record_format.batch_decoder([path]))

    def decode_batch(self, batch: Batch) -> DecodedBatch:
        """Decode whole records, with every digit of their numbers."""
        return decode_exactly(self._decode_batch, batch)

    def write_changes(
        self,
        batch: Batch,
        all_changes: Sequence[FieldChanges],
        skipped_rows: Container[int],
        documents: Sequence[Document] | None = None,
    ) -> tuple[Batch, dict[int, str]]:
        """Like `write_patches`. Without `documents`, it decodes the records that `splice_values` cannot change."""
        values, pending_rows = list(batch.values), set[int]()
        for changes in all_changes:
            pending_rows.update(self.splice_values(values, changes, skipped_rows))
        rows = sorted(pending_rows)
        if not rows:
            return replace(batch, values=values), {}
        part = batch.filter_rows(build_mask(rows, len(batch)))
        decoded = self.decode_batch(part) if documents is None else ([documents[row] for row in rows], {})
        errors = {index: format_decode_error(error) for index, error in decoded[1].items()}
        indices = {row: index for index, row in enumerate(rows) if index not in errors}
        part, write_errors = self.write_patches(part, decoded[0], _build_patches(all_changes, indices, decoded[0]))
        for row, value in zip(rows, part.values, strict=True):
            values[row] = value
        return replace(batch, values=values), {rows[index]: error for index, error in (errors | write_errors).items()}

    def splice_values(self, values: list[Any], changes: FieldChanges, skipped_rows: Container[int] = ()) -> list[int]:
        """Write `changes` to `values` wherever that needs no whole document, and return the other rows."""
        path, rows, new_values = changes.path, changes.rows, changes.values
        results = self._format.splice_values(list(map(values.__getitem__, rows)), path, new_values)
        if not results:
            return [row for row in rows if row not in skipped_rows]
        documents, errors = self._get_field_decoder(path)(Batch(results))
        pending_rows, actual_values = [], extract_values(documents, path).values
        for index in errors:
            results[index] = None
        for row, result, expected, actual in zip(rows, results, new_values, actual_values, strict=True):
            if row in skipped_rows:
                continue
            if result is not None and (actual == expected or (expected is ABSENT and actual is None)):
                values[row] = result
            else:
                pending_rows.append(row)
        return pending_rows

    def write_patches(
        self, batch: Batch, documents: Sequence[Document | None], patches: dict[int, ObjectPatch]
    ) -> tuple[Batch, dict[int, str]]:
        """Return the patched batch, and a message for each row that was left unchanged because it cannot be written.

        `documents` are from `decode_batch`. For a record that does not decode, the document is None, and the patch
        has the members of a new one.
        """
        values, errors_by_row = list(batch.values), dict[int, str]()
        new_values: list[bytes | None] = [None] * len(batch)
        for row, patch in patches.items():
            document, headers = documents[row], batch.headers[row] if batch.headers else None
            try:
                if document is None:
                    new_values[row] = self._format.rewrite_document(values[row], None, dict(patch), headers)
                else:
                    new_values[row] = self._format.apply_patch(values[row], document, patch, headers)
            except (Unwritable, Undecodable, RecursionError) as error:
                errors_by_row[row] = self._format_error(error)
        results, decode_errors = self.decode_batch(replace(batch, values=new_values))
        for row in patches.keys() - errors_by_row.keys():
            try:
                if row in decode_errors:
                    raise Unwritable(f"the result would not decode: {decode_errors[row]}")
                _verify_result(documents[row] or {}, patches[row], results[row])
                values[row] = new_values[row]
            except (Unwritable, RecursionError) as error:
                errors_by_row[row] = self._format_error(error)
        return replace(batch, values=values), errors_by_row

    def _format_error(self, error: Exception) -> str:
        if isinstance(error, RecursionError):
            return "the record is nested too deeply to be fixed"
        if not isinstance(error, Unwritable) or not error.steps:
            return str(error)
        path = Path(error.steps)
        if self._rules.sensitive_fields and not any(map(path.is_prefix_of, self._rules.fields)):
            field_name = "an undeclared field"  # its name may be, or derive from, a sensitive value
        else:
            field_name = path.text
        return (
            f"the format would also change {field_name}"
            if isinstance(error, _SideEffect)
            else f"cannot set {field_name}: {error}"
        )


def decode_exactly(decode_batch: Callable[[Batch], DecodedBatch], batch: Batch) -> DecodedBatch:
    """Call `decode_batch`, and restore the digits of the numbers that it rounded."""
    documents, errors_by_row = decode_batch(batch)
    if isinstance(documents, JsonDocuments | JsonColumns):
        rows = [row for row, value in enumerate(batch.values) if value is not None and row not in errors_by_row]
        exact_documents = documents.decode_exactly(rows)
        if len(rows) == len(batch):
            return list(exact_documents), errors_by_row
        documents = list(documents)
        for row, document in zip(rows, exact_documents, strict=True):
            documents[row] = document
    return documents, errors_by_row


def format_decode_error(error: str) -> str:
    return f"a change needs the whole record, which does not decode: {error}"


def _build_patches(
    all_changes: Sequence[FieldChanges], indices: dict[int, int], documents: Sequence[Document]
) -> dict[int, ObjectPatch]:
    """Return a patch for each row in `indices`, by its index in `documents`."""
    patches = defaultdict[int, ObjectPatch](ObjectPatch)
    for changes in all_changes:
        for entry, row in enumerate(changes.rows):
            if (index := indices.get(row)) is not None:
                document = documents[index]
                for steps in changes.element_steps[entry : entry + 1] or resolve_flat_name(document, changes.path):
                    add_change(patches[index], document, steps, changes.values[entry])
    return patches


class _SideEffect(Unwritable):
    """Writing a patch changed a value that the patch does not name."""


def _verify_result(document: Document, patch: ObjectPatch, result: Document) -> None:
    expected = patch_value(document, patch)
    if expected == result:
        return
    for steps, expected_value, actual_value in iter_differences(expected, result):
        if not is_replaced(patch, steps):
            raise _SideEffect().prepend_steps(*to_path_steps(steps))
        # A schema reads a removed field as null, and supplies the fields that a new object omits.
        is_default = expected_value is ABSENT and (actual_value is None or is_replaced(patch, steps[:-1]))
        if not is_default and not _is_same_value(expected_value, actual_value):
            raise Unwritable("it would be read back as another value").prepend_steps(*to_path_steps(steps))


def _is_same_value(expected: Any, actual: Any) -> bool:
    """Whether `actual` is `expected` in the type that its format or schema stores."""
    if expected is None or actual is None or actual is ABSENT:
        return expected is None and actual is ABSENT
    if type(expected) is EpochInteger and isinstance(actual, date):
        expected = expected.timestamp
    if type(expected) is int and (isinstance(actual, date | time) or (type(actual) is str and actual.isidentifier())):
        return True  # the stored number of a logical type or an enum, which only the schema can interpret
    if isinstance(expected, date) or isinstance(actual, date):
        return _to_epoch_ns(expected) == _to_epoch_ns(actual)
    if is_number(expected) or is_number(actual):
        left, right = (parse_number(value) if type(value) is str else value for value in (expected, actual))
        return is_number(left) and is_number(right) and is_equal_number(left, right)  # type: ignore[arg-type]
    if type(expected) is str and type(actual) is time:
        return time.fromisoformat(expected) == actual
    if type(expected) is str and type(actual) is dict:
        return True  # Protobuf's text for a message such as `Duration`
    if type(expected) is bool and type(actual) is str:
        return actual.lower() == str(expected).lower()
    return bool(_to_json_value(expected) == _to_json_value(actual))


def _to_epoch_ns(value: Any) -> int | None:
    if isinstance(value, datetime):
        return get_epoch_ns(value)
    return parse_epoch_ns(str(value)) if type(value) in (str, date) else None


def _to_json_value(value: Any) -> Any:
    """Bytes become base64 text, and tuples, sets, enums and dataclasses become what JSON has for them."""
    encoder = msgspec.json.Encoder(decimal_format="number", enc_hook=partial(encode_datetime, fallback=repr))
    return msgspec.json.decode(encoder.encode(value))
