"""Replaces sensitive values with placeholders with which a record still fails the same rules."""

import re
from dataclasses import replace
from decimal import Decimal
from functools import cache
from typing import Any

import numpy as np

from streamdq.core.batch import Batch, Headers, build_mask
from streamdq.core.engine import Engine
from streamdq.core.formats.base import Document, Format, JsonDocuments, PathSteps, Undecodable, Unwritable
from streamdq.core.masking import RecordMasker, create_record_masker
from streamdq.core.paths import Path
from streamdq.core.sensitive import PlaceholderFunction, SensitivePaths
from streamdq.core.table import REDACTED

_ZERO_VALUES: dict[type, Any] = {bool: False, int: 0, float: 0.0, Decimal: Decimal(0), bytes: b"", dict: {}}
_WORD_PATTERN = re.compile(r"[^ -/:-@\[-`{-~]+")  # anything but ASCII punctuation and spaces
type _Record = tuple[bytes | None, Any, Headers | None]


def mask_batch(batch: Batch, engine: Engine, sensitive_paths: SensitivePaths) -> tuple[Batch, list[frozenset[str]]]:
    """Mask each record with the least revealing placeholders that keep its verdict. Also return the rules it fails."""
    expected_failures = _find_failed_rules(engine, batch)
    if not (sensitive_paths.paths and len(batch)):
        return batch, expected_failures

    @cache
    def create_mixed_placeholder(rules: frozenset[str]) -> PlaceholderFunction:
        return _create_placeholder({path.steps for rule in rules for path in engine.rules.get_rule_fields(rule)})

    constant, shape_preserving = _create_placeholder(None), _create_placeholder(set())
    documents = decode_documents(engine.format, batch)
    maskers = [create_record_masker(sensitive_paths, batch, row, document) for row, document in enumerate(documents)]
    pending_rows = list(range(len(batch)))
    masked_records: dict[int, _Record] = {}
    failures = list(expected_failures)
    for get_placeholder in (lambda rules: constant, create_mixed_placeholder, lambda rules: shape_preserving):
        records = [
            _mask_record(
                batch, row, documents[row], engine.format, maskers[row], get_placeholder(expected_failures[row])
            )
            for row in pending_rows
        ]
        masked_batch = _replace_records(batch.filter_rows(build_mask(pending_rows, len(batch))), records)
        for row, record, rules in zip(pending_rows, records, _find_failed_rules(engine, masked_batch), strict=True):
            if rules == expected_failures[row] or row not in masked_records:
                masked_records[row], failures[row] = record, rules
        pending_rows = [row for row in pending_rows if failures[row] != expected_failures[row]]
        if not pending_rows:
            break
    return _replace_records(batch, list(masked_records.values())), failures


def decode_documents(record_format: Format, batch: Batch) -> list[Document | None]:
    """Return each whole document with every digit of its numbers, or None for a tombstone or an undecodable value."""
    documents, errors = record_format.batch_decoder(None)(batch)
    rows = [row for row, value in enumerate(batch.values) if value is not None and row not in errors]
    exact = documents.decode_exactly(rows) if isinstance(documents, JsonDocuments) else map(documents.__getitem__, rows)
    return list(map(dict(zip(rows, exact, strict=True)).get, range(len(batch))))


def _find_failed_rules(engine: Engine, batch: Batch) -> list[frozenset[str]]:
    """Return the blocking rules that each record fails when evaluated alone."""
    failed_rules_by_row = [frozenset[str]()] * len(batch)
    for rule, outcome in engine.evaluate_batch(batch).outcomes.items():
        add_rule = cache(frozenset([rule]).union)  # records with the same failures share one set
        for row in np.flatnonzero(outcome.failed & outcome.blocking).tolist():
            failed_rules_by_row[row] = add_rule(failed_rules_by_row[row])
    return failed_rules_by_row


def _create_placeholder(constant_paths: set[PathSteps] | None) -> PlaceholderFunction:
    """Strings at `constant_paths` (None for all paths) become a constant. Others keep their length and punctuation."""

    def get_placeholder(steps: PathSteps, value: Any) -> Any:
        if not isinstance(value, str):
            return _ZERO_VALUES.get(type(value))
        if constant_paths is None or steps in constant_paths:
            return REDACTED
        return _WORD_PATTERN.sub(lambda match: ("1" if match[0].isdigit() else "a") * len(match[0]), value)

    return get_placeholder


def _mask_record(
    batch: Batch,
    row: int,
    document: Document | None,
    record_format: Format,
    masker: RecordMasker,
    placeholder: PlaceholderFunction,
) -> _Record:
    value, headers = batch.values[row], batch.headers[row] if batch.headers else None
    if document is not None:
        value = _mask_value(value, headers, document, record_format, masker, placeholder)
    elif value and not masker.can_show_bytes(value):
        value = REDACTED.encode()
    return masker.mask_key(placeholder), value, masker.mask_headers(placeholder)


def _mask_value(
    value: Any,
    headers: Headers | None,
    document: Document,
    record_format: Format,
    masker: RecordMasker,
    placeholder: PlaceholderFunction,
) -> Any:
    changes: dict[Path, Any] = {}

    def record_change(steps: PathSteps, old_value: Any) -> Any:
        changes.setdefault(Path(steps), new_value := placeholder(steps, old_value))
        return new_value

    masked_document = masker.mask_document(document, record_change)
    if type(value) is not bytes:  # the source provides documents
        return masked_document
    if not changes and masker.can_show_bytes(value):
        return value
    # Prefer encoding a new record: in the original, a duplicate key may hide a value from the decoder.
    if (encoded := record_format.encode_document(masked_document)) is not None:
        return encoded
    try:
        return record_format.rewrite(value, changes, headers) if REDACTED not in masked_document else REDACTED.encode()
    except Unwritable, Undecodable:
        return REDACTED.encode()


def _replace_records(batch: Batch, records: list[_Record]) -> Batch:
    keys, values, headers = map(list, zip(*records, strict=True))
    return replace(batch, keys=batch.keys and keys, values=values, headers=batch.headers and headers)
