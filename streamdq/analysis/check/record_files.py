"""Writes the clean and the failing records of a check to files."""

import csv
import io
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any, override

import msgspec

from streamdq.analysis.check.atomic_write import open_atomic
from streamdq.core.batch import Batch
from streamdq.core.engine import Engine
from streamdq.core.errors import StreamdqError
from streamdq.core.masking import RecordMasker
from streamdq.core.placeholders import decode_documents, mask_batch
from streamdq.core.ruleset import RuleSet
from streamdq.core.table import REDACTED
from streamdq.core.timestamps import encode_datetime
from streamdq.core.verdicts import Verdicts, Violation
from streamdq.formats.binary import OutOfRange
from streamdq.sources import Source
from streamdq.sources.decoded import DecodedFormat
from streamdq.sources.envelope import write_envelopes
from streamdq.sources.files import get_content_suffix
from streamdq.sources.rows import HeaderRow

_TABLE_SUFFIXES, _JSON_SUFFIXES = {".csv", ".tsv"}, {".json", ".jsonl", ".ndjson"}
_KNOWN_SUFFIXES = _TABLE_SUFFIXES | _JSON_SUFFIXES | {".parquet", ".avro", ".xlsx"}
_encode_json = msgspec.json.Encoder(enc_hook=partial(encode_datetime, fallback=str), decimal_format="number").encode
_PLACEHOLDER_PREFIX = _encode_json(OutOfRange("")).removesuffix(b'"}')


class RecordWriter(ABC):
    """Writes the failing records if `failing`, and otherwise the clean ones."""

    def __init__(self, stream: IO[bytes], source: Source, failing: bool, masking_rules: RuleSet | None) -> None:
        self._stream, self._source, self._failing = stream, source, failing
        self._masking_rules = masking_rules if masking_rules and masking_rules.masked_paths.paths else None

    @staticmethod
    @contextmanager
    def open(
        path: Path, source: Source, *, failing: bool, masking_rules: RuleSet | None = None
    ) -> Iterator[RecordWriter]:
        """With `masking_rules`, the values that they mark as sensitive are masked."""
        format_name, suffixes = ("CSV", _TABLE_SUFFIXES) if source.is_delimited else ("JSON Lines", _JSON_SUFFIXES)
        if get_content_suffix(path.name) in _KNOWN_SUFFIXES - suffixes:
            raise StreamdqError(f"{path}: records from this source are written as {format_name}; change the extension")
        with open_atomic(path) as stream:
            writer = (_CsvWriter if source.is_delimited else _JsonLinesWriter)(stream, source, failing, masking_rules)
            yield writer
            writer._write_batch(Batch([]), [])  # writes the CSV header even if there were no rows

    def write_records(self, verdicts: Verdicts) -> None:
        row_mask = verdicts.compute_rejected_mask() == self._failing
        violations = list(verdicts.collect_violations(row_mask).values()) if self._failing else []
        batch = verdicts.batch if self._failing else verdicts.clean_batch
        self._write_batch(batch.filter_rows(row_mask), violations)

    @abstractmethod
    def _write_batch(self, batch: Batch, violations: list[list[Violation]]) -> None: ...


class _JsonLinesWriter(RecordWriter):
    @override
    def _write_batch(self, batch: Batch, violations: list[list[Violation]]) -> None:
        if self._masking_rules and len(batch):
            batch = self._mask_records(batch, self._masking_rules)
        values: list[Any] = [raw if raw is None or type(raw) is bytes else _encode_json(raw) for raw in batch.values]
        if not self._failing:
            _reject_out_of_range_values(batch, values)
        if self._failing or batch.timestamps or None in values:  # violations, metadata and tombstones need an envelope
            self._stream.writelines(write_envelopes(replace(batch, values=values), dict(enumerate(violations))))
        else:  # in valid JSON, a line break can only be whitespace
            self._stream.write(b"".join(value.translate(None, b"\r\n") + b"\n" for value in values))

    def _mask_records(self, batch: Batch, rules: RuleSet) -> Batch:
        record_format = self._source.format
        if not all(value is None or type(value) is bytes for value in batch.values):
            pairs = zip(batch.values, decode_documents(record_format, batch), strict=True)
            values = [REDACTED if document is None and value is not None else document for value, document in pairs]
            batch, record_format = replace(batch, values=values), DecodedFormat()
        return mask_batch(batch, Engine(rules, record_format), rules.masked_paths)[0]


class _CsvWriter(RecordWriter):
    _header: HeaderRow | None = None

    @override
    def _write_batch(self, batch: Batch, violations: list[list[Violation]]) -> None:
        if (header := self._source.header_row) is None:
            return
        rows = [row.cells for row in batch.values]
        if rules := self._masking_rules:
            column_names = header.column_names
            rows = [_mask_cells(cells, column_names, rules) for cells in rows]
        if self._failing:  # the added cells come first, since a failing row may have too many or too few cells
            for index, row_violations in enumerate(violations):
                reason = "; ".join(f"{violation['rule']}: {violation['message']}" for violation in row_violations)
                rows[index] = [_escape_formula(batch.format_position(index)), _escape_formula(reason), *rows[index]]
        if self._header is None:
            self._header = header
            rows.insert(0, [*["streamdq.origin", "streamdq.violations"] * self._failing, *header.cells])
        elif rows and header.cells != self._header.cells:
            raise StreamdqError(f"{batch.origin}: its columns differ from the first file's; check it separately")
        buffer = io.StringIO()
        csv.writer(buffer, delimiter=self._header.delimiter).writerows(rows)
        self._stream.write(buffer.getvalue().encode(errors="replace"))


def _reject_out_of_range_values(batch: Batch, encoded_values: list[Any]) -> None:
    """A clean record must keep its values, but only a placeholder remains of one outside its type's range."""
    for row, (record, encoded) in enumerate(zip(batch.values, encoded_values, strict=True)):
        if type(record) is dict and _PLACEHOLDER_PREFIX in encoded:
            for name, value in record.items():
                if placeholder := _find_placeholder(value):
                    hint = "give its field a `type`, so that the record fails"
                    position = batch.format_position(row)
                    raise StreamdqError(f"{position}: column '{name}' is {placeholder} and cannot be written; {hint}")


def _find_placeholder(value: Any) -> OutOfRange | None:
    if isinstance(value, dict | list):
        return next(filter(None, map(_find_placeholder, value.values() if isinstance(value, dict) else value)), None)
    return value if type(value) is OutOfRange else None


def _mask_cells(cells: list[str], column_names: list[str], rules: RuleSet) -> list[str]:
    """In a row with too many or too few cells, a sensitive value may be under any heading."""
    if len(cells) < len(column_names) or "".join(cells[len(column_names) :]).strip():
        return [cell and REDACTED for cell in cells] if rules.masked_paths.has_value_paths else cells
    document = {name: cell or None for name, cell in zip(column_names, cells, strict=False)}
    masked_document = RecordMasker(rules.masked_paths, [document]).mask_document(document)
    return [masked_document.get(name, REDACTED) or "" for name in column_names]


def _escape_formula(text: str) -> str:
    """Escapes `text` so that a spreadsheet does not evaluate it as a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
