"""Reads plain JSON as the gate would read it after a producer had encoded it with the gate's schema."""

import time
from collections.abc import Callable, Collection
from typing import Any, override

from streamdq.core.batch import Batch, Headers, build_mask
from streamdq.core.formats.base import DecodedBatch, Document, Format, JsonDocuments, JsonEncoder, SchemaMismatch
from streamdq.core.patch import ObjectPatch
from streamdq.core.paths import Path
from streamdq.core.ruleset import DECODE_RULE, RuleSet
from streamdq.core.verdicts import Verdicts
from streamdq.formats.json.codec import JsonFormat
from streamdq.formats.json.parser import build_parser

_SCHEMA_TTL_SECONDS = 10
_parse_exactly = build_parser(None, is_exact=True)


class _EncodedValue(bytes):
    """A record that a transform or a mask has changed. It is in the gate's format."""

    __slots__ = ()


class TranscodingJsonFormat(JsonFormat):
    """Not thread-safe. A record that the schema refuses is read as plain JSON, so its other violations are listed."""

    def __init__(self, gate_format: Format, source_topic: str, rules: RuleSet) -> None:
        self._gate_format, self._source_topic = gate_format, source_topic
        self._bound_format = gate_format.bind_paths(rules.columns_by_path)
        self._shows_member_names = not rules.sensitive_paths.paths  # an unknown name could be a sensitive value
        self._encode: JsonEncoder | None = None
        self._refresh_time = 0.0
        self._mismatches: dict[int, str] | None = None  # of the current batch, by row, once it is decoded
        self.omits_zero_values = gate_format.omits_zero_values

    def begin_batch(self) -> None:
        """Call this before evaluating a batch. Transforms and masks then decode parts of it with the same schema."""
        self._mismatches = None
        if time.monotonic() >= self._refresh_time:
            self._encode = self._gate_format.build_json_encoder(self._source_topic)
            self._refresh_time = time.monotonic() + _SCHEMA_TTL_SECONDS

    @override
    def batch_decoder(self, paths: Collection[Path] | None) -> Callable[[Batch], DecodedBatch]:
        decode_json, decode_encoded = super().batch_decoder(None), self._bound_format.batch_decoder(paths)

        def decode_batch(batch: Batch) -> DecodedBatch:
            json_documents, errors = decode_json(batch)
            mismatches: dict[int, str] = {}
            if self._mismatches is None:
                self._mismatches = mismatches
            if self._encode is None:
                return json_documents, errors
            assert isinstance(json_documents, JsonDocuments)
            values: list[bytes | None] = [
                bytes(value) if type(value) is _EncodedValue else None for value in batch.values
            ]
            rows = [row for row, value in enumerate(batch.values) if value and not values[row] and row not in errors]
            documents = list(json_documents)
            for row, document in zip(rows, json_documents.decode_exactly(rows), strict=True):
                documents[row] = document
                try:
                    values[row] = self._encode(document)
                except SchemaMismatch as error:
                    mismatches[row] = error.format_message(shows_member_name=self._shows_member_names)
            decoded_documents, decode_errors = decode_encoded(Batch(values))
            mismatches |= decode_errors
            for row, value in enumerate(values):
                if value is not None and row not in mismatches:
                    documents[row] = decoded_documents[row]
                    errors.pop(row, None)
            return documents, errors

        return decode_batch

    @override
    def decoder(self, paths: Collection[Path] | None) -> Callable[[bytes], Document]:
        decode_json, decode_encoded = super().decoder(paths), self._bound_format.decoder(paths)
        return lambda value: decode_encoded(bytes(value)) if type(value) is _EncodedValue else decode_json(value)

    @override
    def apply_patch(self, original: bytes, before: Document, patch: ObjectPatch, headers: Headers | None) -> bytes:
        """Change the encoded record, since the schema may refuse a value that JSON can hold."""
        if self._encode is None:
            return super().apply_patch(original, before, patch, headers)
        try:
            encoded = bytes(original) if type(original) is _EncodedValue else self._encode(_parse_exactly(original))
        except SchemaMismatch:
            return super().apply_patch(original, before, patch, headers)
        return _EncodedValue(self._bound_format.apply_patch(encoded, before, patch, None))

    @override
    def splice_values(self, originals: list[Any], path: Path, new_values: list[Any]) -> list[Any] | None:
        return None

    def adjust_verdicts(self, verdicts: Verdicts) -> None:
        """Fail `decode` for the records of the latest batch that the schema refused. Without one, it is unchecked."""
        outcome, mismatches = verdicts.outcomes[DECODE_RULE], self._mismatches or {}
        if self._encode is None:
            outcome = outcome.mark_indeterminate(verdicts.readable)
        failed = build_mask(list(mismatches), len(verdicts.batch))
        verdicts.add_outcome(outcome.merge_failures(failed, lambda rows: [mismatches[row] for row in rows]))
