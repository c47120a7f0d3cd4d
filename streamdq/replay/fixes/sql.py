"""Repairs records with the assignments of an SQL `UPDATE`."""

from collections.abc import Collection
from typing import override

import numpy as np

from streamdq.core.batch import Batch, build_mask
from streamdq.core.engine import Engine
from streamdq.core.patch_writer import PatchWriter
from streamdq.core.paths import Path
from streamdq.core.sql import SqlType
from streamdq.core.transform.assignments import Assignments
from streamdq.replay.fixes.base import Fix


class SqlFix(Fix):
    def __init__(self, text: str, engine: Engine) -> None:
        self._engine, self._writer = engine, PatchWriter(engine.format, engine.rules)
        self._assignments = Assignments(text, engine.rules.fields, engine.rules.cases)

    @override
    def get_derived_fields(self, source_fields: Collection[Path]) -> set[Path]:
        return self._assignments.get_derived_fields(source_fields)

    @override
    def get_non_null_targets(self) -> set[Path]:
        return {target.path for target, formula, _ in self._assignments.entries if formula.type is not SqlType.NULL}

    @override
    def apply_to_batch(self, batch: Batch) -> tuple[Batch, dict[int, str]]:
        documents, decode_errors = self._writer.decode_batch(batch)
        skipped_rows = {*decode_errors, *batch.unreadable}
        skipped_rows.update(row for row, value in enumerate(batch.values) if value is None)
        all_text = self._engine.format.all_text
        changes, errors_by_row = self._assignments.compute_changes(batch, documents, skipped_rows, all_text=all_text)
        errors_by_row |= self._find_partly_decodable(batch, decode_errors)
        batch, write_errors = self._writer.write_changes(batch, changes, errors_by_row, documents)
        return batch, errors_by_row | write_errors

    def _find_partly_decodable(self, batch: Batch, decode_errors: dict[int, str]) -> dict[int, str]:
        """Rules decode only their fields, so these records could otherwise be released without the fix."""
        if not decode_errors:
            return {}
        rows = sorted(decode_errors)
        readable = self._engine.decode_batch(batch.filter_rows(build_mask(rows, len(batch)))).readable
        return {
            rows[index]: f"a fix needs the whole record, which does not decode: {decode_errors[rows[index]]}"
            for index in np.flatnonzero(readable).tolist()
        }
