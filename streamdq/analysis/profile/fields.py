"""Discovers the fields of records, including nested ones, and accumulates their values in batches."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain, repeat
from operator import itemgetter
from types import NoneType
from typing import Any

from streamdq.analysis.profile.identifiers import find_identifiers
from streamdq.analysis.profile.model import Distribution, FieldProfile
from streamdq.analysis.profile.name_heuristics import is_timestamp_name
from streamdq.analysis.profile.sketches import MAX_TEXT_LENGTH, SAMPLE_SIZE, QuantileSketch
from streamdq.analysis.profile.text import CellFormat
from streamdq.analysis.profile.values import ScalarAccumulator
from streamdq.core.fieldtypes import TimeUnit
from streamdq.core.paths import LIST_WILDCARD, MAX_STEPS, Path
from streamdq.core.sensitive import SensitivePaths
from streamdq.core.units import DAY_MS

MAX_FIELDS = 2000
MAX_MEMBERS = 1000  # of one object
MAP_KEY_COUNT_THRESHOLD = 200  # an object with more distinct keys, most of them absent from each instance, is a map
MAX_FIELD_CAPACITY = 20_000  # distinct values kept per field
MILLISECONDS_PER_UNIT: dict[TimeUnit, float] = {"s": 1000, "ms": 1, "us": 1e-3, "ns": 1e-6}
_TOTAL_CAPACITY = 1_000_000
_MAJORITY_RATIO = 0.9


class FieldAccumulator:
    def __init__(self, path: Path, cell_format: CellFormat | None, sensitive_paths: SensitivePaths) -> None:
        self.path, self.scalars = path, ScalarAccumulator(cell_format)
        self.members: dict[Any, FieldAccumulator] = {}
        self.element: FieldAccumulator | None = None
        self.occurrence_count = self.null_count = self.object_count = self.list_count = 0
        self.list_length_sketch, self.delay_sketch = QuantileSketch(), QuantileSketch()
        self.is_map = False
        self.is_sensitive = bool(path.steps) and sensitive_paths.is_overlapping(path)
        self.has_masked_members = not path.is_envelope and sensitive_paths.contains_path(path)
        self._all_text = cell_format is not None

    def build_profile(self, position_count: int) -> FieldProfile:
        scalars, frequencies = self.scalars, self.scalars.frequencies
        type_counts = scalars.type_counts + Counter(object=self.object_count, list=self.list_count)
        types = dict(type_counts.most_common())
        type_name = infer_type(types, self._all_text)
        top_values = scalars.get_top_values(type_name)
        is_top_complete = frequencies.is_exact and frequencies.distinct_count <= SAMPLE_SIZE
        distinct_count = len(top_values) if is_top_complete else frequencies.distinct_count
        base_profile = FieldProfile(
            path=self.path,
            places=position_count,
            missing=position_count - self.occurrence_count,
            null=self.null_count,
            types=types,
            type=type_name,
            distinct=distinct_count,
            exact=frequencies.is_exact,
            is_map=self.is_map,
        )
        if self.has_masked_members or (self.is_sensitive and distinct_count):
            return replace(base_profile, sensitive=True)
        numbers = scalars.build_number_distribution()
        times = scalars.timestamp_sketch.build_distribution()
        delay = self.delay_sketch.build_distribution()
        unit = self._infer_epoch_unit(numbers, delay) if numbers and type_name in ("integer", "number") else None
        if unit:
            type_name, times = "timestamp", scalars.number_sketch.build_distribution(MILLISECONDS_PER_UNIT[unit])
        length_sketch = self.list_length_sketch if type_name == "list" else scalars.length_sketch
        return replace(
            base_profile,
            type=type_name,
            unit=unit,
            top=top_values,
            sample=scalars.get_sample(base_profile.type),
            numbers=numbers,
            times=times,
            change_ratio=scalars.change_count / (scalars.pair_count or 1),
            lengths=length_sketch.build_distribution() if type_name in ("list", "string", "bytes") else None,
            delay=delay if type_name == "timestamp" else None,
        )

    def _infer_epoch_unit(self, numbers: Distribution, delay: Distribution | None) -> TimeUnit | None:
        """Requires a timestamp-like name or values near the Kafka timestamps, since ids can have ten digits too."""
        is_near_kafka_timestamp = delay is not None and max(-delay.quantile(0.25), delay.quantile(0.75)) < DAY_MS
        if not (is_near_kafka_timestamp or is_timestamp_name(self.path)) or max(-numbers.min, numbers.max) > 1e300:
            return None
        unit = infer_epoch_unit(numbers.quantile(0.05))
        return unit if unit == infer_epoch_unit(numbers.quantile(0.95)) else None


def infer_epoch_unit(number: float) -> TimeUnit | None:
    """The unit in which `number` is an epoch timestamp from 2001 to 2096, if any."""
    units = (unit for unit, unit_ms in MILLISECONDS_PER_UNIT.items() if 1e12 / unit_ms <= number < 4e12 / unit_ms)
    return next(units, None)


def infer_type(type_counts: Mapping[str, int], all_text: bool) -> str | None:
    if not type_counts:
        return None
    merged_counts = Counter(type_counts)
    if "number" in merged_counts:
        merged_counts["number"] += merged_counts.pop("integer", 0)
    dominant_type, count = merged_counts.most_common(1)[0]
    # Text that parses as another type is also a valid string, so a mixture of such types is inferred as "string".
    text_count = merged_counts.total() if all_text else merged_counts["string"] + merged_counts["timestamp"]
    is_mixed_text = (all_text or dominant_type == "timestamp") and count < _MAJORITY_RATIO * text_count
    return "string" if is_mixed_text else dominant_type


class FieldTree:
    """The tree of fields under one root: a record's value, or its headers."""

    def __init__(
        self, root: Path, sensitive_paths: SensitivePaths, cell_format: CellFormat | None, hides_identifiers: bool
    ) -> None:
        """With `hides_identifiers`, a name that looks like a personal identifier does not become a field."""
        self.cell_format, self._sensitive_paths = cell_format, sensitive_paths
        self._hides_identifiers = hides_identifiers
        self.root = FieldAccumulator(root, cell_format, sensitive_paths)
        self._field_count = 0
        self.omission_messages: dict[str, None] = {}  # an ordered set

    def __len__(self) -> int:
        return self._field_count

    def add_documents(self, documents: list[dict[str, Any]], columns: Iterable[str] = ()) -> None:
        """`columns` are a table's column names. An absent value in one of them counts as null, not as missing."""
        self.root.object_count += len(documents)
        self._add_members(self.root, documents, dict.fromkeys(columns, len(documents)))

    def iter_fields(self) -> Iterator[tuple[FieldAccumulator, int]]:
        """Yields each field with the number of positions (records or list elements) at which it can occur."""
        return self._iter_descendants(self.root, self.root.object_count)

    def build_profiles(self) -> dict[str, FieldProfile]:
        for field, _ in self.iter_fields():
            field.scalars.flush_pending_counts(self._field_capacity)
        return {field.path.text: field.build_profile(position_count) for field, position_count in self.iter_fields()}

    @property
    def _field_capacity(self) -> int:
        return min(max(_TOTAL_CAPACITY // (self._field_count or 1), 2 * SAMPLE_SIZE), MAX_FIELD_CAPACITY)

    def _iter_descendants(self, parent: FieldAccumulator, count: int) -> Iterator[tuple[FieldAccumulator, int]]:
        for member in parent.members.values():
            yield member, count
            yield from self._iter_descendants(member, count)
        if parent.element:
            yield parent.element, parent.element.occurrence_count
            yield from self._iter_descendants(parent.element, parent.element.occurrence_count)

    def _add_values(self, field: FieldAccumulator, values: list[Any], occurrence_count: int) -> None:
        """`values` may contain None for each position at which the field is missing."""
        field.occurrence_count += occurrence_count
        field.null_count += occurrence_count
        for value_type, typed_values in _group_by_type(values):
            field.null_count -= len(typed_values)
            if value_type is dict:
                field.object_count += len(typed_values)
                if not (field.is_map or field.has_masked_members):
                    self._add_members(field, typed_values, {})
            elif value_type is list:
                self._add_lists(field, typed_values)
            else:
                field.scalars.add_values(value_type, typed_values, self._field_capacity)

    def _add_lists(self, field: FieldAccumulator, lists: list[list[Any]]) -> None:
        field.list_count += len(lists)
        field.list_length_sketch.add_numbers(list(map(len, lists)))
        if (elements := list(chain.from_iterable(lists))) and not field.has_masked_members:
            field.element = field.element or self._create_field(field, LIST_WILDCARD)
            if field.element:
                self._add_values(field.element, elements, len(elements))

    def _add_members(self, parent: FieldAccumulator, objects: list[dict[Any, Any]], columns: dict[str, int]) -> None:
        if not columns and (uniform_columns := _extract_uniform_columns(objects, list(parent.members))):
            for member, values in zip(parent.members.values(), uniform_columns, strict=True):
                self._add_values(member, values, len(objects))
            return
        name_counts = Counter(chain.from_iterable(objects)) if not columns else Counter(columns)
        members, occurrence_count = parent.members, name_counts.total()
        if new_names := [name for name in name_counts if name not in members]:
            member_count = len(members) + len(new_names)
            is_sparse = occurrence_count < member_count * len(objects) / 2
            is_map = member_count > MAP_KEY_COUNT_THRESHOLD and is_sparse
            can_grow = self._field_count < MAX_FIELDS and len(members) < MAX_MEMBERS
            hidden_names = find_identifiers(new_names, Path(())) if self._hides_identifiers and can_grow else set()
            if parent is not self.root and (is_map or hidden_names):
                parent.is_map, parent.members = True, {}
                return
            if hidden_names:
                self._record_omission("Fields whose names look like secrets or personal identifiers are omitted.")
            self._create_members(parent, [name for name in new_names if name not in hidden_names], name_counts)
        tracked_names = [name for name in name_counts if name in members]
        if len(tracked_names) * len(objects) <= 8 * occurrence_count:
            for name in tracked_names:
                self._add_values(members[name], list(map(dict.get, objects, repeat(name))), name_counts[name])
            return
        values_by_name = defaultdict(list)  # looking up every name in every sparse object would take quadratic time
        for name, value in chain.from_iterable(map(dict.items, objects)):
            values_by_name[name].append(value)
        for name in tracked_names:
            self._add_values(members[name], values_by_name[name], name_counts[name])

    def _create_members(self, parent: FieldAccumulator, new_names: list[Any], name_counts: Counter[Any]) -> None:
        if len(new_names) > (remaining_capacity := MAX_MEMBERS - len(parent.members)):
            self._record_omission(f"Only {MAX_MEMBERS:,} members per object are profiled: the initially most common.")
            most_common_names = set(sorted(new_names, key=name_counts.__getitem__, reverse=True)[:remaining_capacity])
            new_names = [name for name in new_names if name in most_common_names]
        for name in new_names:
            if member := self._create_field(parent, str(name)):
                parent.members[name] = member

    def _create_field(self, parent: FieldAccumulator, step: str | None) -> FieldAccumulator | None:
        if len(parent.path.steps) == MAX_STEPS:
            self._record_omission(f"Fields nested more than {MAX_STEPS} deep are omitted.")
        elif step and len(step) > MAX_TEXT_LENGTH:
            self._record_omission(f"Fields whose names have more than {MAX_TEXT_LENGTH} characters are omitted.")
        elif self._field_count == MAX_FIELDS:
            self._record_omission(f"Only the first {MAX_FIELDS:,} fields are profiled.")
        else:
            self._field_count += 1
            path = replace(parent.path, steps=(*parent.path.steps, step))
            return FieldAccumulator(path, self.cell_format, self._sensitive_paths)
        return None

    def _record_omission(self, message: str) -> None:
        self.omission_messages[message] = None


def _extract_uniform_columns(objects: list[dict[Any, Any]], names: list[Any]) -> list[list[Any]] | None:
    """The values for each name, or None unless every object has exactly `names` as its keys (the usual case)."""
    if len(names) < 2 or sum(map(len, objects)) != len(names) * len(objects):
        return None
    try:
        flat_values = list(chain.from_iterable(map(itemgetter(*names), objects)))
    except KeyError:
        return None
    return [flat_values[column_index :: len(names)] for column_index in range(len(names))]


def _group_by_type(values: list[Any]) -> list[tuple[type, list[Any]]]:
    """Omits None values."""
    value_types = set(map(type, values))
    if len(value_types) == 1 and NoneType not in value_types:
        return [(value_types.pop(), values)]
    sorted_types = sorted(value_types - {NoneType}, key=lambda value_type: value_type.__name__)
    return [(value_type, [value for value in values if type(value) is value_type]) for value_type in sorted_types]
