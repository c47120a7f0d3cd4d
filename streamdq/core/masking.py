"""Hides a record's sensitive values wherever they occur: in their fields, and as copies elsewhere in the record."""

import json
import re
import string
from collections.abc import Callable, Iterable, Iterator, Sequence
from decimal import Decimal
from functools import cached_property
from itertools import count
from types import NoneType
from typing import Any, override
from urllib.parse import unquote

from streamdq.core.batch import Batch, Headers
from streamdq.core.extract import Unreachable
from streamdq.core.formats.base import Document, Format, PathSteps, Undecodable
from streamdq.core.paths import Path
from streamdq.core.sensitive import (
    EMBEDDED_NAME_PATTERN,
    KEY_PATH,
    PlaceholderFunction,
    SensitivePaths,
    get_header_path,
    get_hidden_placeholder,
)
from streamdq.core.table import REDACTED, try_decode_utf8

SCHEMA_ID_HEADER = "__value_schema_id"  # binary, and needed to decode the value
MAX_SEARCHED_BYTES = 100_000  # a search takes up to 4 µs per byte, so a gate hides the values of a larger record
_MAX_MESSAGE_CHARACTERS = 300
_MAX_REDACTION_CHARACTERS = 5000
_MAX_SECRET_COUNT = 300  # with more in one record, every long value counts as a copy, which avoids quadratic time
# Shorter values recur by chance: under 4 letters and digits in any field, and under 6 inside a longer word.
_MIN_COPY_LENGTH, _MIN_SUBSTRING_LENGTH = 4, 6
_NUMBER_TYPES = (int, float, Decimal)
_WORD_PATTERN = re.compile(r"[^\W_]+")
_DIGITS_OR_LETTERS_PATTERN = re.compile(r"\d+|[^\W\d]+")
_SERIALIZED_TEXT_PATTERN = re.compile(r"""["':=>]""")
_SEPARATORS = string.punctuation.replace("%", "").encode() + b" "  # `%` may start an escape
_PLAIN_PUNCTUATION = bytes(set(string.punctuation.encode() + b" ") - set(b"\"':=>%"))
_TOKEN_PATTERN = re.compile(r"""[^\s"'\\{}\[\]<>,;:=&?]{4,}""")
_DATA_NAME_PATTERN = re.compile(r"\d\d|@")  # distinguishes a map's keys from a sensitive object's field names


class RecordMasker:
    """Masks one record. A copy is a value that equals or contains a sensitive value, ignoring case and punctuation."""

    def __init__(
        self,
        sensitive_paths: SensitivePaths,
        documents: Sequence[Any],
        key: bytes | None = None,
        headers: Headers | None = None,
        *,
        undecoded_value: bytes | None = None,
        secret_texts: Iterable[str] = (),
    ) -> None:
        """`documents` are versions of the record's value. `undecoded_value` is set instead if it has no document.

        `secret_texts` are from `iter_secret_texts`, for a caller that has not kept the whole record.
        """
        self._paths, self._key, self._headers = sensitive_paths, key, headers
        self._undecoded_value = undecoded_value if sensitive_paths.has_value_paths else None
        self._secrets: list[Any] = list(secret_texts)
        self._member_names: list[Any] = []
        self._non_copies: set[str] = set()  # an export masks a record again with other placeholders
        for document in documents:
            values, member_names = sensitive_paths.find_sensitive_values(document)
            self._secrets += values
            self._member_names += member_names
        if key is not None and (sensitive_paths.contains_key or sensitive_paths.is_embedded_in(key)):
            self._secrets.append(key)
        for name, content in headers or ():
            if content is not None and (
                sensitive_paths.contains_header(name) or sensitive_paths.is_embedded_in(content)
            ):
                self._secrets.append(content)

    def is_hidden(self, path: Path, value: Any) -> bool:
        """Whether the scalar `value`, which was read at `path`, must not be shown."""
        if self._paths.is_overlapping(path) or self._paths.is_embedded_in(value):
            return True
        return self._is_envelope_copy(path, value) if path.is_envelope else self.is_copy(value)

    def is_copy(self, value: Any) -> bool:
        if (text := _to_text(value)) in self._non_copies or not self._phrases:
            return False
        if not (is_copy := self._contains_secret(text, _MIN_COPY_LENGTH, _MIN_SUBSTRING_LENGTH)):
            self._non_copies.add(text)
        return is_copy

    def can_show_bytes(self, undecoded_value: bytes) -> bool:
        """Whether a value that does not decode is known to contain nothing sensitive."""
        return not (self._paths.has_value_paths or self.is_copy(undecoded_value))

    def count_visible_steps(self, steps: PathSteps) -> int:
        """Count the leading steps of a path that reveal no sensitive value."""
        visible_steps = steps[: self._paths.count_visible_steps(steps)]
        hidden_flags = [self._paths.is_embedded_in(step) or self.is_copy(step) for step in visible_steps]
        return [*hidden_flags, True].index(True)

    def has_hidden_names(self, steps: PathSteps, names: Iterable[str]) -> bool:
        """Whether any of the member `names` of the object at `steps` must not be shown."""
        return any(self.count_visible_steps((*steps, name)) <= len(steps) for name in names)

    def mask_document(self, document: Document, placeholder: PlaceholderFunction = get_hidden_placeholder) -> Document:
        return self._paths.mask_document(document, placeholder, self.is_copy)

    def mask_key(self, placeholder: PlaceholderFunction = get_hidden_placeholder) -> bytes | None:
        return self._mask_envelope_value(KEY_PATH, self._key, placeholder)

    def mask_headers(self, placeholder: PlaceholderFunction = get_hidden_placeholder) -> Headers | None:
        return self._headers and [
            (REDACTED, REDACTED.encode())
            if self._is_header_name_hidden(name)
            else (name, self._mask_envelope_value(get_header_path(name), content, placeholder))
            for name, content in self._headers
        ]

    def redact_text(self, text: str) -> str:
        """Remove every sensitive value, however short, from text of unknown origin. Truncate it to fit a header."""
        return truncate_message(self._replace_values(text, [*self.iter_secret_texts(), *self._member_names]))

    def redact_message(self, message: str) -> str:
        """Remove the copies of sensitive values from a violation message, which hides the fields themselves."""
        return self._replace_values(message, [text for text in self.iter_secret_texts() if self.is_copy(text)])

    def iter_secret_texts(self) -> Iterator[str]:
        for text in map(_to_text, self._secrets):
            yield text
            if _SERIALIZED_TEXT_PATTERN.search(
                text := unquote(text) if "%" in text else text
            ):  # its values are sensitive individually
                yield from _TOKEN_PATTERN.findall(EMBEDDED_NAME_PATTERN.sub(" ", text))
                yield from filter(_DATA_NAME_PATTERN.search, EMBEDDED_NAME_PATTERN.findall(text))
        yield from filter(_DATA_NAME_PATTERN.search, map(str, self._member_names))

    def _replace_values(self, text: str, values: list[Any]) -> str:
        if not values:
            return text
        if len(text) > _MAX_REDACTION_CHARACTERS:
            return REDACTED
        representations = {representation for value in values for representation in _iter_representations(value)}
        for representation in sorted(representations, key=len, reverse=True):
            text = text.replace(representation, "\0")
        # A copy that remains has other punctuation or case, so its extent is unknown.
        return REDACTED if any(map(self.is_copy, text.split("\0"))) else text.replace("\0", REDACTED)

    @cached_property
    def _phrases(self) -> dict[str, str]:
        """Each sensitive value as space-separated words, mapped to the words without the spaces."""
        return {phrase: phrase.replace(" ", "") for phrase in map(_to_phrase, self.iter_secret_texts()) if phrase}

    @cached_property
    def _undecoded_letters(self) -> str:
        return _to_phrase(_to_text(self._undecoded_value)).replace(" ", "")

    @cached_property
    def _ascii_secrets(self) -> list[bytes] | None:
        """The letters of each sensitive value, or None if there are too many to search for."""
        has_too_many = len(self._phrases) > _MAX_SECRET_COUNT
        return None if has_too_many else [letters.encode() for letters in self._phrases.values() if letters.isascii()]

    def _contains_secret(self, text: str, min_length: int, min_substring_length: int) -> bool:
        if text.isascii() and (secrets := self._ascii_secrets) is not None:  # a fast, inexact test
            ascii_letters = text.encode().translate(None, _SEPARATORS).lower()
            if ascii_letters.isalnum() and not any(map(ascii_letters.__contains__, secrets)):
                return False
        phrase = _to_phrase(text)
        if len(letters := phrase.replace(" ", "")) < min_length:
            return False
        return len(self._phrases) > _MAX_SECRET_COUNT or any(
            secret_letters in letters
            and len(secret_letters) >= min_length
            and (len(secret_letters) >= min(min_substring_length, len(letters)) or f" {secret} " in f" {phrase} ")
            for secret, secret_letters in self._phrases.items()
        )

    def _is_header_name_hidden(self, name: str) -> bool:
        return self.is_copy(name) or (bool(_DATA_NAME_PATTERN.search(name)) and self._is_in_undecoded_value(name))

    def _is_in_undecoded_value(self, value: Any) -> bool:
        phrase = _to_phrase(_to_text(value))
        words = [*phrase.split(), *_DIGITS_OR_LETTERS_PATTERN.findall(phrase)]
        return any(len(word) >= _MIN_COPY_LENGTH and word in self._undecoded_letters for word in words)

    def _is_envelope_copy(self, path: Path, value: Any) -> bool:
        """Keys and headers often repeat a field, so a sensitive value of any length counts."""
        if path.steps[-1] == SCHEMA_ID_HEADER or path.steps == ("timestamp",):
            return False
        # Which parts of an undecoded value are sensitive is unknown.
        is_undecoded = self._undecoded_value is not None
        if is_undecoded and (path == KEY_PATH or _is_binary(value) or self._is_in_undecoded_value(value)):
            return True
        return bool(self._phrases) and (
            _is_binary(value) or self._contains_secret(_to_text(value), 1, _MIN_COPY_LENGTH)
        )

    def _mask_envelope_value(self, path: Path, content: bytes | None, placeholder: PlaceholderFunction) -> bytes | None:
        if content is None or not self.is_hidden(path, try_decode_utf8(content)):
            return content
        return str(placeholder(path.steps, content.decode(errors="replace"))).encode()


class _OversizedRecordMasker(RecordMasker):
    """Treats every value as a copy, without searching the record."""

    @override
    def is_hidden(self, path: Path, value: Any) -> bool:
        return True

    @override
    def is_copy(self, value: Any) -> bool:
        return True

    @override
    def count_visible_steps(self, steps: PathSteps) -> int:
        return 0

    @override
    def redact_text(self, text: str) -> str:
        return REDACTED


class BatchMasker:
    """Decodes whole records on demand, since the documents that rules read lack the undeclared fields."""

    def __init__(self, sensitive_paths: SensitivePaths, record_format: Format, batch: Batch) -> None:
        self.sensitive_paths, self._format, self._batch = sensitive_paths, record_format, batch
        self._maskers: dict[int, RecordMasker] = {}

    def with_batch(self, batch: Batch) -> BatchMasker:
        return BatchMasker(self.sensitive_paths, self._format, batch)

    def decode_document(self, row: int) -> Document | None:
        """Return None for a tombstone or an undecodable value."""
        decode, inputs = self._decoder_and_inputs
        try:
            return None if inputs[row] is None else decode(inputs[row])
        except Undecodable:
            return None

    def get_record_masker(self, row: int) -> RecordMasker:
        if row not in self._maskers:
            document = self.decode_document(row) if self.sensitive_paths.has_value_paths else None
            self._maskers[row] = create_record_masker(self.sensitive_paths, self._batch, row, document)
        return self._maskers[row]

    def is_hidden(self, row: int, path: Path, value: Any) -> bool:
        """Like `RecordMasker.is_hidden`. It decodes the record only if the result depends on its other values."""
        if not self.sensitive_paths.paths:
            return False
        if not path.is_envelope and len(_to_text(value)) < _MIN_COPY_LENGTH:
            return self.sensitive_paths.is_overlapping(path)
        return _is_oversized(self._batch, row) or self.get_record_masker(row).is_hidden(path, value)

    def find_hidden_indices(
        self, path: Path, rows: list[int], values: list[Any], get_row_values: Callable[[Path, list[int]], list[Any]]
    ) -> Iterator[int]:
        """Yield the indices of the `values` at `path` that are hidden. `get_row_values` reads a declared field."""
        sensitive_paths = self.sensitive_paths
        # Decoding a whole record is slow. It is skipped if each sensitive field is an unrelated scalar, as declared.
        secret_columns = [
            [None] * len(rows) if other.is_envelope or other.list_path else get_row_values(other, rows)
            for other in sensitive_paths.paths
        ]
        can_skip = not (path.is_envelope or sensitive_paths.is_overlapping(path))
        for index in _find_possible_copies(values, secret_columns) if can_skip else range(len(values)):
            is_scalar = not isinstance(value := values[index], (NoneType, dict, list, Unreachable))
            if is_scalar and self.is_hidden(rows[index], path, value):
                yield index

    @cached_property
    def _decoder_and_inputs(self) -> tuple[Callable[[Any], Document], Sequence[Any]]:
        return self._format.decoder(None), self._format.inputs(self._batch)


def create_record_masker(
    sensitive_paths: SensitivePaths, batch: Batch, row: int, document: Document | None
) -> RecordMasker:
    """`document` is the whole decoded value at `row`, or None for a tombstone or an undecodable value."""
    key, headers = batch.keys[row] if batch.keys else None, batch.headers[row] if batch.headers else None
    if document is not None:
        return RecordMasker(sensitive_paths, [document], key, headers)
    value = batch.values[row]
    return RecordMasker(sensitive_paths, [], key, headers, undecoded_value=value if type(value) is bytes else b"")


def create_message_masker(sensitive_paths: SensitivePaths, batch: Batch, row: int, document: Document) -> RecordMasker:
    """Like `create_record_masker`, in bounded time, for a violation message."""
    if sensitive_paths.paths and _is_oversized(batch, row):
        return _OversizedRecordMasker(sensitive_paths, [])
    return create_record_masker(sensitive_paths, batch, row, document)


def truncate_message(text: str) -> str:
    text = text[:_MAX_MESSAGE_CHARACTERS] + "..." * (len(text) > _MAX_MESSAGE_CHARACTERS)
    return text.encode(errors="replace").decode()  # a lone surrogate cannot be encoded


def _is_oversized(batch: Batch, row: int) -> bool:
    parts = [batch.values[row], batch.keys[row] if batch.keys else None]
    for header in (batch.headers[row] if batch.headers else None) or ():
        parts += header
    return sum(len(part) for part in parts if isinstance(part, bytes | str)) > MAX_SEARCHED_BYTES


def _find_possible_copies(values: list[Any], secret_columns: list[list[Any]]) -> set[int]:
    """A fast test that excludes a value if it and its secrets are plain ASCII scalars, and it contains none of them."""
    value_letters = _to_ascii_letters(values)
    return {
        index
        for secrets in secret_columns
        for index, letters, secret_letters in zip(count(), value_letters, _to_ascii_letters(secrets))
        if not (letters.isalnum() and secret_letters.isalnum()) or secret_letters in letters
    }


def _to_ascii_letters(values: list[Any]) -> list[bytes]:
    texts = [
        value if type(value) is str else _to_text(value) if type(value) in _NUMBER_TYPES else "" for value in values
    ]
    letters = "\0".join(texts).encode(errors="surrogatepass").translate(None, _PLAIN_PUNCTUATION).lower().split(b"\0")
    return letters if len(letters) == len(values) else [b""] * len(values)  # a value contains the separator


def _is_binary(value: Any) -> bool:
    """A binary key or header may hold a sensitive value in any encoding, such as a big-endian integer."""
    return type(value) is bytes or (type(value) is str and not value.isprintable())


def _to_text(value: Any) -> str:
    if type(value) is str:
        return value
    if type(value) is bytes:
        return value.decode(errors="replace")
    if value is None or type(value) is bool:
        return ""
    return str(value).removesuffix(".0")


def _to_phrase(text: str) -> str:
    text = (unquote(text) if "%" in text else text).casefold()
    return " ".join(_WORD_PATTERN.findall(text)) or text.strip()


def _iter_representations(value: Any) -> Iterator[str]:
    text = str(value)
    for representation in {text, text.strip(), repr(text)[1:-1], json.dumps(text)[1:-1]} - {""}:
        yield from (representation, representation.lower(), representation.upper())
