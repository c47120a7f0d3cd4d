"""Pairs the records of two sources by key, and finds what changed in each pair."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import polars as pl

from streamdq.analysis.compare.equality import RecordComparator, ValuePath
from streamdq.analysis.compare.spool import BYTE_RANGE_COLUMNS, ENTRY_COLUMNS, KEY_COLUMNS, Spool, SpoolEntry
from streamdq.analysis.profile.fields import MAX_FIELDS
from streamdq.core.fieldtypes import AnyType
from streamdq.core.masking import RecordMasker
from streamdq.core.paths import LIST_WILDCARD, Path
from streamdq.core.sensitive import SensitivePaths
from streamdq.core.table import REDACTED, Column

_MAX_CHANGES_PER_EXAMPLE = 10


@dataclass(frozen=True)
class FieldChange:
    field: str
    a: str  # the values, formatted as in violation messages
    b: str


@dataclass(frozen=True)
class RecordExample:
    key: str
    a: str | None  # positions
    b: str | None
    changes: list[FieldChange] = field(default_factory=list)


@dataclass
class RecordDiff:
    same: int = 0
    changed: int = 0
    missing: int = 0  # in A only
    extra: int = 0  # in B only
    without_key: dict[str, int] = field(default_factory=lambda: {"a": 0, "b": 0})  # not compared
    repeated: dict[str, int] = field(default_factory=lambda: {"a": 0, "b": 0})  # records whose key occurred earlier
    changed_fields: dict[str, int] = field(default_factory=dict)  # record counts by field
    examples: dict[str, list[RecordExample]] = field(default_factory=dict)

    @property
    def has_differences(self) -> bool:
        return bool(self.changed or self.missing or self.extra)


@dataclass(frozen=True)
class DiffOptions:
    key_paths: Sequence[Path]
    ignored_paths: Sequence[Path]
    sensitive_paths: SensitivePaths
    max_examples: int


class SpoolDiffer:
    def __init__(self, spool: Spool, options: DiffOptions, comparator: RecordComparator) -> None:
        self._spool, self._options, self._comparator = spool, options, comparator
        self._diff = RecordDiff(without_key=dict(zip("ab", spool.unkeyed_counts, strict=True)))
        self._changed_field_counts: Counter[str] = Counter()
        self._get_field_name = lru_cache(MAX_FIELDS)(lambda value_path: _to_path(value_path).text)
        self._example_entries: dict[str, list[tuple[Any, ...]]] = {"missing": [], "extra": [], "changed": []}

    def compute_diff(self) -> RecordDiff:
        for a, b in self._spool.iter_partitions():
            self._diff_partition(a, b)
        self._diff.changed_fields = dict(self._changed_field_counts.most_common())
        for category, entries in self._example_entries.items():
            self._diff.examples[category] = [self._build_example(a, b) for _, a, b in entries]
        return self._diff

    def _diff_partition(self, a: pl.DataFrame, b: pl.DataFrame) -> None:
        """If a key repeats, identical records are paired first, and the others in read order."""
        diff = self._diff
        for name, side in (("a", a), ("b", b)):
            diff.repeated[name] += len(side) - side.n_unique(KEY_COLUMNS)
        identical, a, b = _match_rows(a, b, [*KEY_COLUMNS, "content"])
        pairs, missing, extra = _match_rows(a, b, KEY_COLUMNS)
        changed = pairs[self._find_changed_rows(pairs)]
        diff.same += len(identical) + len(pairs) - len(changed)
        diff.changed += len(changed)
        diff.missing += len(missing)
        diff.extra += len(extra)
        limit = self._options.max_examples
        for row in missing.head(limit).to_dicts():
            self._example_entries["missing"].append((row["byte_offset"], row, None))
        for row in extra.head(limit).to_dicts():
            self._example_entries["extra"].append((row["byte_offset"], None, row))
        for row in changed.head(limit).to_dicts():
            b_entry = {column: row.get(f"{column}_b") for column in ENTRY_COLUMNS}
            self._example_entries["changed"].append((row["byte_offset"], row, b_entry))
        for entries in self._example_entries.values():
            entries[:] = sorted(entries)[:limit]

    def _find_changed_rows(self, pairs: pl.DataFrame) -> list[int]:
        """Return the indices of the pairs whose records differ, and count their changed fields."""
        changed_rows, counts, read_record = [], self._changed_field_counts, self._spool.read_record
        byte_ranges = pairs.select(*BYTE_RANGE_COLUMNS, *(f"{column}_b" for column in BYTE_RANGE_COLUMNS))
        for index, row in enumerate(byte_ranges.iter_rows()):
            records = read_record(*row[:3]), read_record(*row[3:])
            value_paths = [value_path for value_path, _, _ in self._comparator.find_mismatches(*records)]
            if value_paths and self._options.sensitive_paths.paths:
                masker = self._create_masker([row[:3], row[3:]])
                value_paths = [_truncate_to_visible_steps(value_path, masker) for value_path in value_paths]
            if fields := dict.fromkeys(map(self._get_field_name, value_paths)):
                changed_rows.append(index)
                has_capacity = len(counts) < MAX_FIELDS
                counts.update(name for name in fields if has_capacity or name in counts)
        return changed_rows

    def _build_example(self, a: SpoolEntry | None, b: SpoolEntry | None) -> RecordExample:
        spool = self._spool
        byte_ranges = [[entry[column] for column in BYTE_RANGE_COLUMNS] for entry in (a, b) if entry]
        masker, stored_key = self._create_masker(byte_ranges), spool.read_key(*byte_ranges[0][::2])
        key = ", ".join(
            f"{path}={_format_value(path, stored_key.components[index], index in stored_key.hidden_indices)}"
            for index, path in enumerate(self._options.key_paths)
        )
        example = RecordExample(key, spool.format_position(a) if a else None, spool.format_position(b) if b else None)
        if a and b:
            records = (spool.read_record(*byte_range) for byte_range in byte_ranges)
            for value_path, before, after in self._comparator.find_mismatches(*records)[:_MAX_CHANGES_PER_EXAMPLE]:
                label = _to_path(_truncate_to_visible_steps(value_path, masker)).text
                for index in (step for step in value_path if type(step) is int):
                    label = label.replace("[]", f"[{index}]", 1)
                path = _to_path(value_path)
                texts = (_format_value(path, value, masker.is_hidden(path, value)) for value in (before, after))
                change = FieldChange(label, *texts)
                if change not in example.changes:  # redacted members of one field give equal changes
                    example.changes.append(change)
        return example

    def _create_masker(self, byte_ranges: Sequence[Sequence[int]]) -> RecordMasker:
        keys = [self._spool.read_key(byte_offset, key_size) for byte_offset, _, key_size in byte_ranges]
        secret_texts = [text for key in keys for text in key.secret_texts]
        return RecordMasker(self._options.sensitive_paths, [], secret_texts=secret_texts)


def _format_value(path: Path, value: Any, is_hidden: bool) -> str:
    length_suffix = f" of {len(value):,}" if type(value) is list else ""
    return Column(path, AnyType(), is_hidden).show(value) + length_suffix


def _to_path(value_path: ValuePath) -> Path:
    return Path(tuple(step if isinstance(step, str) else LIST_WILDCARD for step in value_path))


def _truncate_to_visible_steps(value_path: ValuePath, masker: RecordMasker) -> ValuePath:
    return value_path[: masker.count_visible_steps(_to_path(value_path).steps)] or (REDACTED,)


def _match_rows(a: pl.DataFrame, b: pl.DataFrame, keys: list[str]) -> tuple[pl.DataFrame, pl.DataFrame, pl.DataFrame]:
    """Join the nth row of `a` with the nth row of `b` with equal `keys`. Return the pairs and the unmatched rows."""
    # Numbering the occurrences takes longer than the joins, and keys seldom repeat.
    has_repeats = any(side["key"].n_unique() < len(side) for side in (a, b))
    occurrence = pl.int_range(pl.len()).over(keys) if has_repeats else pl.lit(0)
    a, b = a.with_columns(occurrence=occurrence), b.with_columns(occurrence=occurrence)
    join_columns = [*keys, "occurrence"]
    return (
        a.join(b, join_columns, suffix="_b", maintain_order="left"),
        a.join(b, join_columns, how="anti", maintain_order="left"),
        b.join(a, join_columns, how="anti", maintain_order="left"),
    )
