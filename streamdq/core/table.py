"""A decoded batch, as the typed columns that rules read."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from operator import is_not_none
from typing import TYPE_CHECKING, Any

import numpy as np
import orjson
import polars as pl

from streamdq.core.batch import Batch, IntArray, Mask, build_mask, replace_items
from streamdq.core.claims import NO_TIMESTAMP
from streamdq.core.columnar import Chunk, ChunkedColumn, ColumnarDocuments, JsonColumns
from streamdq.core.extract import EMPTY_DOCUMENT, ExtractedValues, Unreachable, extract_values
from streamdq.core.fieldtypes import AnyType, FieldType, StringType, TimestampType
from streamdq.core.fieldtypes.reading import parse_texts, read_chunks, read_extracted_values
from streamdq.core.formats.base import JsonDocuments
from streamdq.core.paths import TIMESTAMP_PATH, Path
from streamdq.core.priority import yield_to_requests

if TYPE_CHECKING:
    from streamdq.core.masking import BatchMasker

REDACTED = "(hidden)"
_MAX_DISPLAY_CHARACTERS = 60


@dataclass(frozen=True)
class Column:
    """A path read as a type."""

    path: Path
    type: FieldType
    sensitive: bool = False
    declared: bool = True  # listed under `fields`, so its `type` rule reports a wrong type

    def __hash__(self) -> int:
        return hash(self.name)  # a string caches its hash

    @cached_property
    def name(self) -> str:
        # No path has a word in brackets, so these suffixes cannot clash with a field's name.
        name = self.path.text if self.declared else f"{self.path}[{self.type.name}]"
        # Polars would interpret these names as a wildcard or a regular expression.
        return f" {name}" if name == "*" or name.startswith("^") else name

    @property
    def value(self) -> pl.Expr:
        """Null where the value is missing, null or of the wrong type."""
        return pl.col(self.name)

    @property
    def wrong_type(self) -> pl.Expr:
        return pl.col(f"{self.name}[wrong]")

    @property
    def nanosecond_remainder(self) -> pl.Expr:
        """For a timestamp, the nanoseconds (0 to 999) to add to the microseconds of `value`."""
        return pl.col(f"{self.name}[nanoseconds]")

    def show(self, value: Any) -> str:
        """Format `value` for a message. The contents of objects and lists are omitted: they may be sensitive."""
        value_type = type(value)
        if value_type is Unreachable:
            return f"unreachable ({value.parent} is not {value.expected})"
        if value is None or value_type is dict or value_type is list:
            return "null" if value is None else "an object" if value_type is dict else "a list"
        if self.sensitive:
            return REDACTED
        text = str(value).lower() if value_type is bool else str(value)
        ellipsis = "..." if len(text) > _MAX_DISPLAY_CHARACTERS else ""
        text = text[:_MAX_DISPLAY_CHARACTERS]
        return (orjson.dumps(text).decode() if value_type is str else text) + ellipsis + self.type.format_hint(value)


KAFKA_TIMESTAMP_COLUMN = Column(TIMESTAMP_PATH, TimestampType("ms"), declared=False)


def find_list_path(columns: Iterable[Column]) -> Path | None:
    return next((column.path.list_path for column in columns if column.path.list_path), None)


class Table:
    """Builds each column on first use.

    A column has one element per record or, if its path has `[]`, one per list item. Element indices refer to these.
    """

    def __init__(
        self,
        batch: Batch,
        documents: Sequence[dict[str, Any]],
        *,
        all_text: bool = False,
        masker: BatchMasker | None = None,
    ) -> None:
        self.batch = batch
        self.masker = masker  # None if no field is sensitive
        self.documents = documents  # empty for a tombstone or a record that did not decode
        self._columnar = documents if isinstance(documents, ColumnarDocuments) else None
        self.json_documents = documents if isinstance(documents, JsonDocuments | JsonColumns) else None
        self._values_by_path = documents.values_by_path if isinstance(documents, JsonColumns) else {}
        self.all_text = all_text
        self._extracted_values: dict[Column, ExtractedValues] = {}
        self._prefix_cache: dict[Path, ExtractedValues] = {}
        self._epoch_ms_cache: dict[Column, tuple[IntArray, Mask]] = {}
        self._series_cache: dict[Column, list[pl.Series]] = {}
        self._remainder_cache: dict[Column, IntArray | None] = {}
        self._exact_documents: dict[int, dict[str, Any]] = {}  # by row

    def __len__(self) -> int:
        return len(self.documents)

    def has_path(self, path: Path) -> bool:
        """False for a key, header or timestamp that the source, such as a plain file, does not provide."""
        return not path.is_envelope or self._get_envelope_part(path) is not None

    def extract_column(self, column: Column) -> ExtractedValues:
        """Return the decoded values, including those of the wrong type."""
        if column not in self._extracted_values:
            path = column.path
            if path.is_envelope:
                extracted = self._extract_envelope(path)
            elif (chunked := self._get_chunked_column(path)) and not chunked.has_containers:
                extracted = ExtractedValues(chunked.get_values(np.arange(chunked.size)), chunked.rows, chunked.indexes)
            else:
                extracted = self._values_by_path.get(path) or extract_values(self.documents, path, self._prefix_cache)
                if column.type.inexact_types & extracted.value_types:
                    extracted = self._restore_digits(column, extracted)
            if self.all_text or (path.is_envelope and path != TIMESTAMP_PATH):
                parsed = parse_texts(column.type, extracted.values)
                extracted = ExtractedValues(parsed, extracted.rows, extracted.indexes)
            self._extracted_values[column] = extracted
        return self._extracted_values[column]

    def get_values(self, column: Column, element_indices: list[int]) -> list[Any]:
        """Return some elements of `extract_column(column)`. An object or a list may be empty."""
        if (chunked := self._get_chunked_column(column.path)) is None:
            return list(map(self.extract_column(column).values.__getitem__, element_indices))
        values = chunked.get_values(element_indices)
        return parse_texts(column.type, values) if self.all_text else values

    def has_values(self, column: Column) -> bool:
        """Whether any element has a value, of any type."""
        if chunked := self._get_chunked_column(column.path):
            return chunked.has_values()
        values = filter(is_not_none, self.extract_column(column).values)
        return any(type(value) is not Unreachable for value in values)

    def count_empty_documents(self, rows: list[int]) -> int:
        """Return a lower bound of the number of `rows` that have no value at any path."""
        if self._columnar is not None:
            return sum(map(self._columnar.empty_rows.__contains__, rows))
        return sum(self.documents[row] is EMPTY_DOCUMENT for row in rows)

    def series(self, column: Column) -> pl.Series:
        """Return the typed values, with null where a value is missing, null or of the wrong type."""
        return self._get_typed_series(column)[0]

    def get_wrong_type_mask(self, column: Column) -> Mask:
        """Return the elements that have a value of another type, in an array that the caller may modify."""
        return self._get_typed_series(column)[1].to_numpy(writable=True)

    def get_nanosecond_remainders(self, column: Column) -> IntArray | None:
        """Return the nanoseconds (0 to 999) to add to each element of `series(column)`, or None if all are 0."""
        self._get_typed_series(column)
        return self._remainder_cache.get(column)

    def get_row_indices(self, columns: Iterable[Column]) -> IntArray | None:
        """Return the row of each element, or None if no column is in a list."""
        return next((self._get_elements(column).rows for column in columns if column.path.list_path), None)

    def build_frame(self, columns: Sequence[Column]) -> pl.DataFrame:
        """Return one frame row per element. A column outside the list repeats its value for each list item."""
        rows, all_series = self.get_row_indices(columns), []
        for column in dict.fromkeys(columns):
            for series in self._get_typed_series(column):
                all_series.append(series if rows is None or column.path.list_path else series.gather(rows))
        return pl.DataFrame(all_series)

    def describe(self, column: Column, element_indices: list[int]) -> list[str]:
        """Return a description such as `price is -1` for each element. Sensitive values are redacted."""
        values = self.get_values(column, element_indices)
        texts = list(map(column.show, values))
        if self.masker and not column.sensitive:
            element_rows = self.get_row_indices([column])
            rows = element_indices if element_rows is None else element_rows[element_indices].tolist()
            for index in self.masker.find_hidden_indices(column.path, rows, values, self._get_row_values):
                texts[index] = REDACTED
        labels = self.format_labels(column, element_indices)
        return [f"{label} is {text}" for label, text in zip(labels, texts, strict=True)]

    def format_labels(self, column: Column, element_indices: list[int]) -> list[str]:
        """Return a label such as `price` or `imp[2].bidfloor` for each element."""
        labels = [column.path.text] * len(element_indices)
        for list_indices in self._get_elements(column).indexes:
            pairs = zip(labels, list_indices[element_indices].tolist(), strict=True)
            labels = [label.replace("[]", f"[{list_index}]", 1) for label, list_index in pairs]
        return labels

    def get_epoch_ms(self, column: Column) -> IntArray:
        """Return a timestamp column as epoch milliseconds, with `NO_TIMESTAMP` for nulls."""
        if column not in self._epoch_ms_cache:
            timestamps = self.series(column).to_numpy()
            self._epoch_ms_cache[column] = timestamps.view(np.int64) // 1000, np.isnat(timestamps)
        milliseconds, null_mask = self._epoch_ms_cache[column]
        return np.where(null_mask, NO_TIMESTAMP, milliseconds)

    def copy_text_columns(self, source: Table, rows: IntArray, changed: Table) -> None:
        """Reuse the string columns of `source`. This table equals it, except that `rows` are those of `changed`."""
        for column, (series, wrong_type_flags, *_) in source._series_cache.items():
            if isinstance(column.type, StringType) and not column.path.list_path:
                new_series, new_flags = changed._get_typed_series(column)
                if wrong_type_flags.any() or new_flags.any():
                    wrong_type_flags = wrong_type_flags.clone().scatter(rows, new_flags)
                self._series_cache[column] = [series.clone().scatter(rows, new_series), wrong_type_flags]
                if extracted := source._extracted_values.get(column):
                    values = replace_items(extracted.values, rows, changed.extract_column(column).values)
                    self._extracted_values[column] = ExtractedValues(values)

    def _get_typed_series(self, column: Column) -> list[pl.Series]:
        """Return the series behind `column.value`, `wrong_type` and, for a timestamp, `nanosecond_remainder`."""
        if column not in self._series_cache:
            yield_to_requests()
            chunked, extra_series = self._get_chunked_column(column.path), []
            # Only `AnyType` stores the contents of an object or a list.
            if chunked is None or (chunked.has_containers and isinstance(column.type, AnyType)):
                series, wrong_type_mask, remainders = read_extracted_values(column.type, self.extract_column(column))
            else:
                series, wrong_type_mask, remainders = read_chunks(column.type, chunked, all_text=self.all_text)
            if isinstance(column.type, TimestampType):
                self._remainder_cache[column] = remainders
                extra_series = [_build_series(f"{column.name}[nanoseconds]", remainders, len(series), np.int64)]
            flags = _build_series(f"{column.name}[wrong]", wrong_type_mask, len(series), np.bool_)
            self._series_cache[column] = [series.alias(column.name), flags, *extra_series]
        return self._series_cache[column]

    def _get_chunked_column(self, path: Path) -> ChunkedColumn | None:
        if path.is_envelope:
            return self._kafka_timestamps if path == TIMESTAMP_PATH else None
        return None if self._columnar is None else self._columnar.get_column(path)

    @cached_property
    def _kafka_timestamps(self) -> ChunkedColumn | None:
        is_fetched = type(self.batch.timestamps) is array
        return ChunkedColumn(len(self), [Chunk(pl.Series(self.batch.timestamp_array))]) if is_fetched else None

    def _get_elements(self, column: Column) -> ChunkedColumn | ExtractedValues:
        return self._get_chunked_column(column.path) or self.extract_column(column)

    def _get_row_values(self, path: Path, rows: list[int]) -> list[Any]:
        """Return the decoded values at a `path` that is outside every list."""
        if chunked := self._get_chunked_column(path):
            return chunked.get_values(rows)
        if extracted := self._values_by_path.get(path):
            return list(map(extracted.values.__getitem__, rows))
        return extract_values([self.documents[row] for row in rows], path).values

    def _restore_digits(self, column: Column, extracted: ExtractedValues) -> ExtractedValues:
        """Decode again each JSON record that may have lost digits of `column`. Other records cost nothing."""
        if self.json_documents is None:
            return extracted
        inexact_types = column.type.inexact_types
        rows = indices = [index for index, value in enumerate(extracted.values) if type(value) in inexact_types]
        if extracted.rows is not None:
            row_mask = build_mask(extracted.rows[indices], len(self))
            element_mask = row_mask[extracted.rows]
            rows, indices = np.flatnonzero(row_mask).tolist(), np.flatnonzero(element_mask).tolist()
        if new_rows := [row for row in rows if row not in self._exact_documents]:
            self._exact_documents.update(zip(new_rows, self.json_documents.decode_exactly(new_rows), strict=True))
        exact_values = extract_values(list(map(self._exact_documents.__getitem__, rows)), column.path).values
        values = extracted.values.copy()
        for index, value in zip(indices, exact_values, strict=True):
            values[index] = value
        return ExtractedValues(values, extracted.rows, extracted.indexes)

    def _get_envelope_part(self, path: Path) -> Sequence[Any] | None:
        parts = {"key": self.batch.keys, "headers": self.batch.headers, "timestamp": self.batch.timestamps}
        return parts[str(path.steps[0])]

    def _extract_envelope(self, path: Path) -> ExtractedValues:
        part = self._get_envelope_part(path)
        if part is None:
            return ExtractedValues([None] * len(self))
        if path == TIMESTAMP_PATH:
            return ExtractedValues(list(part))
        if path.steps[0] == "headers":
            # The last header with the name applies, as in Kafka's clients.
            part = [dict(headers).get(path.steps[1]) if headers else None for headers in part]
        return ExtractedValues([None if value is None else try_decode_utf8(value) for value in part])


def _build_series(name: str, values: IntArray | Mask | None, size: int, dtype: type) -> pl.Series:
    """None stands for `size` zeros."""
    return _build_zero_series(size, dtype).alias(name) if values is None else pl.Series(name, values)


@lru_cache(8)
def _build_zero_series(size: int, dtype: type) -> pl.Series:
    return pl.Series(np.zeros(size, dtype))


def try_decode_utf8(value: bytes) -> str | bytes:
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value
