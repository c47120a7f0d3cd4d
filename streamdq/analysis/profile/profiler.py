"""Reads a source into a profile."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

from streamdq.analysis.profile.cases import CaseCounter
from streamdq.analysis.profile.copies import CopyTracker
from streamdq.analysis.profile.fields import FieldTree
from streamdq.analysis.profile.identifiers import hide_identifiers
from streamdq.analysis.profile.model import Profile
from streamdq.analysis.profile.sketches import QuantileSketch
from streamdq.analysis.profile.text import CellFormat, NormalizersByColumn
from streamdq.analysis.profile.throughput import ThroughputProfiler
from streamdq.analysis.profile.timeline import TimestampProfiler
from streamdq.core.batch import Batch, Headers
from streamdq.core.formats.base import Document, Undecodable
from streamdq.core.paths import Path
from streamdq.core.ruleset import RuleSet
from streamdq.core.sensitive import SensitivePaths
from streamdq.core.table import try_decode_utf8
from streamdq.core.urls import redact_url
from streamdq.sources import ProgressCallback, Source

TOPIC_SAMPLE_SIZE = 100_000
_MAX_UNDECODABLE_EXAMPLES = 3
_DECODE_CHUNK_SIZE = 500  # records decoded at a time; few enough to stay in the CPU cache


def profile_source(
    source: Source,
    name: str = "records",
    *,
    rules: RuleSet | None = None,
    unmask: bool = False,
    sample_size: int | None = TOPIC_SAMPLE_SIZE,
    on_progress: ProgressCallback | None = None,
) -> Profile:
    """`rules` only define the sensitive paths. `sample_size` applies to a topic that is read without a range."""
    sensitive_paths = rules.masked_paths if rules and not unmask else SensitivePaths()
    profiler = Profiler(source, sensitive_paths, hides_identifier_names=not unmask)
    profile = profiler.read_source(name, sample_size, on_progress)
    return profile if unmask else hide_identifiers(profile)


class Profiler:
    """Profiles one source. Add each batch before reading the next, since the source's header row can change."""

    def __init__(
        self,
        source: Source,
        sensitive_paths: SensitivePaths,
        *,
        hides_identifier_names: bool = False,
        case_counter: CaseCounter | None = None,
    ) -> None:
        source.redact_errors = bool(sensitive_paths.paths)
        source.bind_paths(sensitive_paths.paths)
        self._source, self._decode = source, source.format.decoder(None)

        def create_tree(root: Path, cell_format: CellFormat | None) -> FieldTree:
            return FieldTree(root, sensitive_paths, cell_format, hides_identifier_names)

        self._value_fields = create_tree(Path(()), CellFormat() if source.format.all_text else None)
        self._key_fields = create_tree(Path((), is_envelope=True), CellFormat())
        self._header_fields = create_tree(Path(("headers",), is_envelope=True), CellFormat())
        self._copy_tracker = CopyTracker(sensitive_paths)
        self._case_counter = case_counter
        self._size_sketch = QuantileSketch()
        self._throughput_profiler = ThroughputProfiler()
        self._timestamp_profiler = TimestampProfiler()
        self._record_count = self._tombstone_count = self._undecodable_count = 0
        self._undecodable_examples: list[tuple[str, str]] = []

    def read_source(self, name: str, sample_size: int | None, on_progress: ProgressCallback | None) -> Profile:
        source = self._source
        sampled_from = source.sample(sample_size) if sample_size else None
        for batch in source.batches():
            self.add_batch(batch)
            if on_progress:
                on_progress(source.done, source.total)
        return self.build_profile(redact_url(name), sampled_from)

    def add_batch(self, batch: Batch, output_documents: list[Document | None] | None = None) -> None:
        """Appends the decoded records to `output_documents`, with None for a tombstone or an undecodable record."""
        self._record_count += len(batch)
        self._size_sketch.add_numbers([len(value) for value in batch.values if type(value) is bytes])
        timestamps = None if batch.timestamps is None else batch.timestamp_array
        inputs, columns, readable_mask = self._source.format.inputs(batch), self._get_column_names(batch), list[bool]()
        chunk_size = max(_DECODE_CHUNK_SIZE, 10 * len(self._value_fields))
        for start in range(0, len(batch), chunk_size):
            chunk = self._decode_chunk(batch, inputs[start : start + chunk_size], start)
            readable_mask += [document is not None for document in chunk]
            documents = self._copy_tracker.scan_records(batch, start, chunk)
            self._value_fields.add_documents(documents, columns)
            if documents:
                rows = slice(start, start + chunk_size)
                kafka_timestamps = None if timestamps is None else timestamps[rows][readable_mask[start:]]
                self._timestamp_profiler.add_documents(self._value_fields, documents, kafka_timestamps)
                if self._case_counter:
                    self._case_counter.add_documents(self._value_fields.root, documents)
            if output_documents is not None:
                output_documents += chunk
        if timestamps is not None:
            self._throughput_profiler.add_batch(batch)
        if batch.keys is not None:
            keys = compress(batch.keys, readable_mask)
            self._key_fields.add_documents([{} if key is None else {"key": try_decode_utf8(key)} for key in keys])
        if batch.headers is not None:
            header_lists = compress(batch.headers, readable_mask)
            hidden_names = self._copy_tracker.pop_hidden_header_names()
            self._header_fields.add_documents([_to_document(headers or [], hidden_names) for headers in header_lists])

    def build_profile(self, name: str, sampled_from: int | None = None) -> Profile:
        fields = self._timestamp_profiler.annotate_profiles(self._value_fields.build_profiles())
        envelope = self._key_fields.build_profiles() | self._header_fields.build_profiles()
        warnings = list(self._value_fields.omission_messages | self._header_fields.omission_messages)
        for column, normalizer in (self.get_normalizers() or {}).items():
            if normalizer.ambiguity_message:
                warnings.append(f"Read as text: cells of {column} {normalizer.ambiguity_message}")
        return Profile(
            source=name,
            records=self._record_count,
            tombstones=self._tombstone_count,
            undecodable=self._undecodable_count,
            undecodable_examples=self._undecodable_examples,
            fields=self._copy_tracker.hide_copies(fields),
            envelope=self._copy_tracker.hide_copies(envelope),
            all_text=self._source.format.all_text,
            sizes=self._size_sketch.build_distribution(),
            traffic=self._throughput_profiler.build_traffic(sampled=sampled_from is not None),
            sampled_from=sampled_from,
            left_out=warnings,
        )

    def get_normalizers(self) -> NormalizersByColumn | None:
        """None unless the source is all text. Call `build_profile` first, which detects the normalizers."""
        if not self._source.format.all_text:
            return None
        fields = (field for field, _ in self._value_fields.iter_fields())
        return {str(field.path.steps[0]): field.scalars.normalizer for field in fields if field.scalars.normalizer}

    def _decode_chunk(self, batch: Batch, inputs: Sequence[Any], start_row: int) -> list[Document | None]:
        documents: list[Document | None] = []
        decode, unreadable = self._decode, batch.unreadable
        for row, value in enumerate(inputs, start_row):
            try:
                if row in unreadable:
                    raise Undecodable(unreadable[row])
                self._tombstone_count += value is None
                documents.append(None if value is None else decode(value))
            except Undecodable as error:
                self._undecodable_count += 1
                if len(self._undecodable_examples) < _MAX_UNDECODABLE_EXAMPLES:
                    self._undecodable_examples.append((batch.format_position(row), str(error)))
                documents.append(None)
        return documents

    def _get_column_names(self, batch: Batch) -> list[str]:
        """Also updates the cell format. Rows omit empty cells, so an empty column appears only in the header row."""
        source = self._source
        if not source.is_delimited or (header := source.header_row) is None:
            return []
        options = source.options
        self._value_fields.cell_format = CellFormat(options.decimal, options.date_format, header.delimiter)
        # A trailing delimiter on each line creates a column with neither a name nor values.
        columns = zip(header.column_names, header.cells, strict=True)
        return [name for name, cell in columns if cell.strip() or any(name in row.document for row in batch.values)]


def _to_document(headers: Headers, hidden_names: set[str]) -> Document:
    visible_headers = (header for header in headers if header[0] and header[0] not in hidden_names)
    return {name: None if value is None else try_decode_utf8(value) for name, value in visible_headers}
