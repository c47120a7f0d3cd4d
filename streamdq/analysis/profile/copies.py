"""Finds the values that a profile must omit although their own field is not sensitive, such as a key that is a copy."""

from collections import defaultdict
from typing import Any

from streamdq.analysis.profile.model import FieldProfile
from streamdq.analysis.profile.sketches import truncate_text
from streamdq.core.batch import Batch
from streamdq.core.formats.base import Document, PathSteps
from streamdq.core.masking import create_record_masker
from streamdq.core.paths import Path
from streamdq.core.sensitive import KEY_PATH, SensitivePaths, get_header_path
from streamdq.core.table import try_decode_utf8

# With more copies, a field is hidden entirely. Fewer may be coincidences, so only those values are omitted.
_MAX_COPY_RATIO, _MAX_COPY_COUNT = 0.01, 100
_MAX_TRACKED_PATHS = 10_000  # well above the number of fields in a profile


class CopyTracker:
    def __init__(self, sensitive_paths: SensitivePaths) -> None:
        self._sensitive_paths = sensitive_paths
        self._copies: dict[Path, list[Any]] = defaultdict(list)
        self._hidden_header_names: set[str] = set()

    def scan_records(self, batch: Batch, start_row: int, documents: list[Document | None]) -> list[Document]:
        """Return the decoded `documents`, without the members whose names are sensitive."""
        if not self._sensitive_paths.paths:
            return [document for document in documents if document is not None]
        rows = ((row, document) for row, document in enumerate(documents, start_row) if document is not None)
        return [self._scan_record(batch, row, document) for row, document in rows]

    def pop_hidden_header_names(self) -> set[str]:
        """Return the header names that were copies, since the last call."""
        names, self._hidden_header_names = self._hidden_header_names, set()
        return names

    def hide_copies(self, fields: dict[str, FieldProfile]) -> dict[str, FieldProfile]:
        return {name: self._hide_field_copies(field) for name, field in fields.items()}

    def _scan_record(self, batch: Batch, row: int, document: Document) -> Document:
        masker = create_record_masker(self._sensitive_paths, batch, row, document)
        key, headers = batch.keys[row] if batch.keys else None, batch.headers[row] if batch.headers else None
        self._hidden_header_names.update(name for name, _ in headers or () if masker.is_copy(name))
        for path, content in [(KEY_PATH, key), *((get_header_path(name), content) for name, content in headers or ())]:
            if content is not None and masker.is_hidden(path, value := try_decode_utf8(content)):
                self._add_copy(path, value)
        return masker.mask_document(document, self._record_hidden_value)

    def _record_hidden_value(self, steps: PathSteps, value: Any) -> Any:
        if isinstance(value, dict):
            return {}
        self._add_copy(Path(steps), value)
        return value

    def _add_copy(self, path: Path, value: Any) -> None:
        can_track = path in self._copies or len(self._copies) < _MAX_TRACKED_PATHS
        if can_track and len(copies := self._copies[path]) <= _MAX_COPY_COUNT:
            copies.append(truncate_text(value))

    def _hide_field_copies(self, field: FieldProfile) -> FieldProfile:
        copies = self._copies.get(field.path)
        if field.sensitive or (copies is None and len(self._copies) < _MAX_TRACKED_PATHS):
            return field
        is_rare = copies is not None and len(copies) <= min(_MAX_COPY_RATIO * field.present_count, _MAX_COPY_COUNT)
        # A profile quotes values of other types in another form, so they cannot be omitted individually.
        if not is_rare or not all(type(value) in (str, int, float) for value in copies or ()):
            return field.hide_values()
        omitted_texts = {str(value).strip() for value in copies or ()}
        return field.remove_values(lambda value: str(value).strip() in omitted_texts)
