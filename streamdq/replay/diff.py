"""Lists the changes that fixes made to a record, with sensitive values redacted."""

from collections.abc import Sequence
from functools import partial
from itertools import islice
from typing import Any

import msgspec

from streamdq.core.batch import Batch
from streamdq.core.diff import ABSENT, ElementSteps, iter_differences, to_path_steps
from streamdq.core.engine import Engine
from streamdq.core.formats.base import PathSteps
from streamdq.core.masking import RecordMasker
from streamdq.core.patch_writer import PatchWriter
from streamdq.core.paths import Path
from streamdq.core.sensitive import SensitivePaths
from streamdq.core.table import REDACTED
from streamdq.core.timestamps import encode_datetime
from streamdq.replay.fixes.base import Fix
from streamdq.replay.fixes.function import FunctionFix
from streamdq.replay.messages import Change

_MAX_CHANGES = 10
_encode_value = msgspec.json.Encoder(decimal_format="number", enc_hook=partial(encode_datetime, fallback=str)).encode


class RecordDiffer:
    def __init__(self, engine: Engine, fixes: Sequence[Fix]) -> None:
        self._decode_batch = PatchWriter(engine.format, engine.rules).decode_batch
        self._declared_columns = engine.rules.fields
        sensitive_paths = {path for path, column in self._declared_columns.items() if column.sensitive}
        for fix in fixes:
            sensitive_paths |= fix.get_derived_fields(sensitive_paths)
        self._sensitive_paths = SensitivePaths(
            [*sensitive_paths, *engine.rules.masked_paths.paths], self._declared_columns
        )
        # A function may have derived any value from a sensitive one.
        has_function = any(isinstance(fix, FunctionFix) for fix in fixes)
        self._hides_undeclared_fields = has_function and self._sensitive_paths.has_value_paths

    def compute_changes(self, before: Batch, after: Batch, row: int) -> list[Change]:
        records = [self._decode_document(before, row), self._decode_document(after, row)]
        if None in records:  # it is unknown which of the bytes are sensitive, so only sizes are shown
            descriptions = [
                f"{len(batch.values[row]):,} bytes that {'do not decode' if document is None else 'decode'}"
                for batch, document in zip((before, after), records, strict=True)
            ]
            return [Change("(value)", *descriptions)]
        key, headers = before.keys[row] if before.keys else None, before.headers[row] if before.headers else None
        masker, changes = RecordMasker(self._sensitive_paths, records, key, headers), []
        for steps, *values in islice(iter_differences(records[0], records[1]), _MAX_CHANGES):
            old_text, new_text = (self._format_value(to_path_steps(steps), value, masker) for value in values)
            changes.append(Change(self._format_field_name(steps, masker), old_text, new_text))
        return changes

    def _decode_document(self, batch: Batch, row: int) -> Any:
        [document], errors_by_row = self._decode_batch(batch.slice_rows(range(row, row + 1)))
        return None if errors_by_row else document

    def _format_field_name(self, steps: ElementSteps, masker: RecordMasker) -> str:
        """The names inside a sensitive object are sensitive too."""
        visible_steps = steps[: masker.count_visible_steps(to_path_steps(steps))]
        path = Path(to_path_steps(visible_steps))
        name = path.text if path in self._declared_columns else masker.redact_text(path.text) or REDACTED
        for index in (step for step in visible_steps if type(step) is int):
            name = name.replace("[]", f"[{index}]", 1)
        return name

    def _format_value(self, steps: PathSteps, value: Any, masker: RecordMasker) -> str:
        if value is ABSENT or value is None:
            return "null" if value is None else "(missing)"
        is_hidden = self._hides_undeclared_fields and Path(steps) not in self._declared_columns
        if is_hidden or masker.is_hidden(Path(steps), value):
            return REDACTED
        try:
            return masker.redact_text(_encode_value(value).decode())
        except TypeError, ValueError, RecursionError:
            return f"({type(value).__name__})"
