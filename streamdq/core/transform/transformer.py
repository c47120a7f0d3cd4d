"""Applies a rule set's transforms to a decoded batch."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from streamdq.core.batch import Batch, IntArray, Mask, build_mask, replace_items
from streamdq.core.fieldtypes import StringType
from streamdq.core.formats.base import DecodedBatch, Document, Format
from streamdq.core.patch_writer import PatchWriter, decode_exactly
from streamdq.core.paths import Path
from streamdq.core.priority import yield_to_requests
from streamdq.core.ruleset import RuleSet
from streamdq.core.table import Table
from streamdq.core.transform.assignments import Assignments
from streamdq.core.transform.overlay import is_overlapping, replace_documents


class Transformer:
    """Each transform reads the results of the earlier ones. One that fails on a record leaves it as it was."""

    def __init__(
        self,
        rules: RuleSet,
        record_format: Format,
        decode_batch: Callable[[Batch], DecodedBatch],
        create_table: Callable[[Batch, Sequence[Document]], Table],
    ) -> None:
        self._decode_batch, self._create_table, self._all_text = decode_batch, create_table, record_format.all_text
        self._writer = PatchWriter(record_format, rules)
        self._decoders = {
            transform: record_format.batch_decoder({column.path for column in transform.columns})
            for transform in rules.transforms
        }

    def transform_table(
        self, table: Table, row_mask: Mask, decode_errors: dict[int, str]
    ) -> tuple[Table, dict[int, str]]:
        """Return the transformed table, and a message for each row that failed. Only rows in `row_mask` can change.

        A result that exceeds a limit of the decoder is added to `decode_errors`.
        """
        batch, errors_by_row = table.batch, dict[int, str]()
        stale_mask, stale_paths = np.zeros(len(batch), bool), list[Path]()  # changed in `batch`, but not in `table`
        for transform in self._decoders:
            if not transform.has_inputs(table):
                continue
            yield_to_requests()
            if any(is_overlapping(column.path, stale_paths) for column in transform.columns):
                table = self._update_table(table, batch, stale_mask, stale_paths, decode_errors)
                stale_mask, stale_paths = np.zeros(len(batch), bool), []
            if len(rows := np.flatnonzero(transform.find_candidate_rows(table) & row_mask)):
                batch, changed_rows, new_errors = self._apply_transform(transform, table, batch, rows)
                errors_by_row = new_errors | errors_by_row
                stale_mask[changed_rows] = True
                stale_paths += transform.target_paths if len(changed_rows) else []
        return self._update_table(table, batch, stale_mask, stale_paths, decode_errors), errors_by_row

    def _apply_transform(
        self, transform: Assignments, table: Table, batch: Batch, rows: IntArray
    ) -> tuple[Batch, IntArray, dict[int, str]]:
        """Return the new batch, the rows that may have changed, and the errors."""
        part = batch.take_rows(rows)
        if isinstance(table.documents, list) and all(
            isinstance(column.type, StringType) for column in transform.columns
        ):
            decoded: DecodedBatch = list(map(table.documents.__getitem__, rows.tolist())), {}
        else:  # the table has rounded its numbers, or would build the documents of all rows
            decoded = decode_exactly(self._decoders[transform], part)
        documents, errors = decoded
        changes, formula_errors = transform.compute_changes(part, documents, errors, all_text=self._all_text)
        errors |= formula_errors
        if changed_indices := [index for field_changes in changes for index in field_changes.rows]:
            part, write_errors = self._writer.write_changes(part, changes, errors)
            batch, errors = replace(batch, values=replace_items(batch.values, rows, part.values)), errors | write_errors
        changed_rows = rows[build_mask(changed_indices, len(rows))]
        return batch, changed_rows, {int(rows[index]): error for index, error in errors.items()}

    def _update_table(
        self, table: Table, batch: Batch, stale_mask: Mask, stale_paths: list[Path], decode_errors: dict[int, str]
    ) -> Table:
        if not stale_paths:
            return table
        rows = np.flatnonzero(stale_mask)
        documents, errors = self._decode_batch(part := batch.take_rows(rows))
        decode_errors |= {int(rows[index]): f"after its transform: {error}" for index, error in errors.items()}
        new_table = self._create_table(batch, replace_documents(table.documents, rows, documents, stale_paths))
        new_table.copy_text_columns(table, rows, Table(part, documents, all_text=self._all_text))
        return new_table
