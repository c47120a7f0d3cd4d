"""The JSON codec. It decodes only the paths that rules read."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import repeat
from typing import Any, override

import msgspec

from streamdq.core.batch import Batch, Headers
from streamdq.core.columnar import JsonColumns
from streamdq.core.extract import EMPTY_DOCUMENT
from streamdq.core.formats.base import (
    MAX_DEPTH,
    DecodedBatch,
    Document,
    JsonDocuments,
    PlainDocuments,
    Undecodable,
)
from streamdq.core.json_depth import count_list_elements, is_deeper_than
from streamdq.core.patch import ObjectPatch
from streamdq.core.paths import Path
from streamdq.core.variants import VariantPaths
from streamdq.formats.json.cases import CaseDecoder
from streamdq.formats.json.columns import build_columns
from streamdq.formats.json.parser import PARSE_ERRORS, build_parser, find_member_order, format_parse_error, parse_texts
from streamdq.formats.json.writer import encode_json, find_key_absences, patch_json, splice_json
from streamdq.formats.patching import PatchingFormat

_DEPTH_CHECK_THRESHOLD_BYTES = 2 * MAX_DEPTH  # valid JSON up to this size cannot exceed MAX_DEPTH
_MIN_COLUMNAR_PATHS, _MIN_COLUMNAR_RECORDS = 20, 500  # with fewer, reading the documents is as fast
_SAMPLE_RECORDS = 16  # for finding the order of the members
_MAX_CACHED_PARSERS = 8


class JsonFormat(PatchingFormat):
    """One JSON object per record, in UTF-8."""

    has_only_finite_numbers = True
    supports_multiprocessing = True

    @override
    def decoder(self, paths: Collection[Path] | None) -> Callable[[bytes], Document]:
        parse, max_elements = build_parser(paths), _compute_max_elements(paths)

        def decode_record(value: bytes) -> Document:
            needs_check = len(value) > _DEPTH_CHECK_THRESHOLD_BYTES or not value.isascii()
            if needs_check and (decode_error := _check_limits(value, max_elements)):
                raise Undecodable(decode_error)
            try:
                return parse(value)
            except PARSE_ERRORS as error:
                raise Undecodable(format_parse_error(value, error)) from None

        return decode_record

    @override
    def batch_decoder(self, paths: Collection[Path] | None) -> Callable[[Batch], DecodedBatch]:
        decode_values = partial(self._decode_values, max_elements=_compute_max_elements(paths))
        if isinstance(paths, VariantPaths):
            return CaseDecoder(paths, decode_values).decode_batch
        parse, parse_exactly = build_parser(paths), build_parser(paths, is_exact=True)
        documents_class = PlainDocuments if paths is None else JsonDocuments
        value_paths = [path for path in paths or () if not path.is_envelope]
        is_wide = len(value_paths) >= _MIN_COLUMNAR_PATHS and isinstance(parse(b"{}"), msgspec.Struct)
        build_ordered_parser = lru_cache(_MAX_CACHED_PARSERS)(partial(build_parser, paths))

        def decode_batch(batch: Batch) -> DecodedBatch:
            values = batch.values

            def decode_exactly(rows: list[int]) -> Iterator[Document]:
                return map(parse_exactly, map(values.__getitem__, rows))

            if not is_wide or len(values) < _MIN_COLUMNAR_RECORDS:
                documents, errors = decode_values(parse, values)
                return documents_class(documents, decode_exactly), errors
            longest_value = max(self.as_bytes(values[:_SAMPLE_RECORDS]), key=len)
            member_order = find_member_order(value_paths, longest_value)
            parse_in_order = build_ordered_parser(member_order=member_order)
            structs, errors = decode_values(parse_in_order, values, empty_document=parse_in_order(b"{}"))
            columns = build_columns(structs, value_paths)
            return JsonColumns(
                len(values), columns, lambda: decode_values(parse, values)[0], decode_exactly, set(errors)
            ), errors

        return decode_batch

    @override
    def estimate_element_counts(self, values: Sequence[Any]) -> Iterable[int]:
        return map(bytes.count, self.as_bytes(values), repeat(b","))

    @override
    def as_bytes(self, values: Sequence[Any]) -> Sequence[bytes]:
        return values if all(values) else [b"" if value is None else value for value in values]

    @override
    def rewrite_document(
        self, original: bytes, before: Document | None, after: Document, headers: Headers | None
    ) -> bytes:
        return encode_json(after) if before is None else super().rewrite_document(original, before, after, headers)

    @override
    def encode_document(self, document: Document) -> bytes:
        return msgspec.json.Encoder(decimal_format="number").encode(document)

    @override
    def apply_patch(self, original: bytes, before: Document, patch: ObjectPatch, headers: Headers | None) -> bytes:
        return patch_json(original, before, patch)

    @override
    def splice_values(self, originals: list[Any], path: Path, new_values: list[Any]) -> list[Any] | None:
        return splice_json(originals, path, new_values)

    @override
    def find_absences(self, values: list[Any], path: Path) -> list[bool]:
        return find_key_absences(values, path)

    def _decode_values(
        self,
        parse: Callable[[bytes], Document],
        values: Sequence[bytes | None],
        max_elements: int,
        empty_document: Document = EMPTY_DOCUMENT,
    ) -> tuple[list[Document], dict[int, str]]:
        texts, errors = self.as_bytes(values), {}
        if max(map(len, texts), default=0) > _DEPTH_CHECK_THRESHOLD_BYTES or not all(map(bytes.isascii, texts)):
            results = map(_check_limits, texts, repeat(max_elements))
            errors = {row: error for row, error in enumerate(results) if error}
            texts = [b"" if row in errors else text for row, text in enumerate(texts)] if errors else texts
        documents, parse_errors = parse_texts(parse, texts, empty_document)
        return documents, {row: error for row, error in parse_errors.items() if values[row] is not None} | errors


def _compute_max_elements(paths: Collection[Path] | None) -> int:
    """A batch of one record cannot be split, and each field in a list adds to the memory of every element."""
    list_field_count = sum(path.list_path is not None for path in paths or ())
    return max(8_000_000 // (4 + list_field_count), _DEPTH_CHECK_THRESHOLD_BYTES)


def _check_limits(value: bytes, max_elements: int) -> str | None:
    """msgspec does not check the text that it skips, and its limit on nesting depends on the caller's stack."""
    if len(value) > _DEPTH_CHECK_THRESHOLD_BYTES:
        if len(value) > 2 * max_elements and count_list_elements(value) > max_elements:
            return f"more than {max_elements:,} list elements"
        if is_deeper_than(value, MAX_DEPTH):
            return f"nested more than {MAX_DEPTH} deep"
    try:
        if not value.isascii():
            value.decode()
    except UnicodeDecodeError as error:
        return f"not valid UTF-8 (byte {error.start})"
    return None
