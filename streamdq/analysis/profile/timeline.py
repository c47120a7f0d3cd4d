"""Compares timestamp fields with the Kafka timestamp, with each other, and with those of the previous record."""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from itertools import islice, permutations
from types import NoneType
from typing import Any, Literal

import numpy as np
import polars as pl

from streamdq.analysis.profile import text
from streamdq.analysis.profile.fields import FieldAccumulator, FieldTree, infer_epoch_unit
from streamdq.analysis.profile.model import FieldProfile, Floats, TimestampOrdering
from streamdq.core.batch import IntArray
from streamdq.core.extract import extract_values
from streamdq.core.fieldtypes import TimestampType

_MAX_DETECTION_ATTEMPTS = 5  # chunks of records that are tested for timestamps, per field
_DETECTION_SAMPLE_SIZE = 25  # values tested per chunk
_MAX_COMPARED_FIELDS = 8  # the number of comparisons is quadratic
_MIN_ORDERED_RATIO = 0.95


@dataclass
class _OrderTracker:
    timestamp_type: TimestampType
    last_timestamp_us: float = np.nan
    has_increased: bool = False
    has_decreased: bool = False

    @property
    def order(self) -> Literal["rising", "falling"] | None:
        if self.has_increased == self.has_decreased:
            return None
        return "rising" if self.has_increased else "falling"

    def parse_timestamps_us(self, values: list[Any]) -> Floats:
        """A value that is not a timestamp gives NaN."""
        if self.timestamp_type.unit is None and set(map(type, values)) <= {str, NoneType}:
            return text.parse_timestamps_us(pl.Series(values, dtype=pl.String))
        return self.timestamp_type.read_values(values)[0].to_physical().to_numpy().astype(np.float64)

    def add_timestamps(self, timestamps_us: Floats) -> None:
        valid_timestamps_us = np.append(self.last_timestamp_us, timestamps_us[~np.isnan(timestamps_us)])
        deltas_us, self.last_timestamp_us = np.diff(valid_timestamps_us), valid_timestamps_us[-1]
        self.has_increased |= bool((deltas_us > 0).any())
        self.has_decreased |= bool((deltas_us < 0).any())


class TimestampProfiler:
    def __init__(self) -> None:
        self._trackers: dict[FieldAccumulator, _OrderTracker] = {}
        self._detection_attempt_counts: Counter[FieldAccumulator] = Counter()
        self._comparison_counts: dict[tuple[FieldAccumulator, FieldAccumulator], Counter[str]] = defaultdict(Counter)

    def add_documents(
        self, field_tree: FieldTree, documents: list[dict[str, Any]], kafka_timestamps: IntArray | None
    ) -> None:
        timestamps_by_field = {}
        for field, _ in field_tree.iter_fields():
            if tracker := self._trackers.get(field) or self._detect_timestamp_field(field, documents):
                timestamps_us = tracker.parse_timestamps_us(extract_values(documents, field.path).values)
                timestamps_by_field[field] = timestamps_us
                tracker.add_timestamps(timestamps_us)
                if kafka_timestamps is not None:
                    delays_ms = kafka_timestamps - np.floor(timestamps_us / 1000)
                    valid_mask = (kafka_timestamps >= 0) & ~np.isnan(delays_ms)
                    field.delay_sketch.add_numbers(delays_ms[valid_mask])
        fields = [field for field in islice(self._trackers, _MAX_COMPARED_FIELDS) if field in timestamps_by_field]
        for left_field, right_field in permutations(fields, 2):
            deltas_us = timestamps_by_field[left_field] - timestamps_by_field[right_field]
            counts = self._comparison_counts[left_field, right_field]
            for relation, mask in (("after", deltas_us > 0), ("equal", deltas_us == 0), ("before", deltas_us < 0)):
                counts[relation] += int(mask.sum())

    def annotate_profiles(self, profiles: dict[str, FieldProfile]) -> dict[str, FieldProfile]:
        """`profiles`, with `order` and `follows` set for each timestamp field that is not sensitive."""
        timestamp_paths = {path for path, profile in profiles.items() if profile.type == "timestamp"}
        fields = [field for field in self._trackers if field.path.text in timestamp_paths and not field.is_sensitive]
        annotated = dict(profiles)
        for field in fields:
            follows = []
            for other_field in fields:
                counts = self._comparison_counts.get((field, other_field))
                if counts and counts["after"] > _MIN_ORDERED_RATIO * counts.total():
                    follows.append(TimestampOrdering(other_field.path.text, **counts))
            order = self._trackers[field].order
            annotated[field.path.text] = replace(profiles[field.path.text], order=order, follows=follows)
        return annotated

    def _detect_timestamp_field(self, field: FieldAccumulator, documents: list[dict[str, Any]]) -> _OrderTracker | None:
        """Creates a tracker for `field` if a sample of its first values contains timestamps."""
        has_values = field.occurrence_count != field.null_count
        is_scalar = not (field.path.list_path or field.object_count or field.list_count)
        if not (has_values and is_scalar) or self._detection_attempt_counts[field] >= _MAX_DETECTION_ATTEMPTS:
            return None
        self._detection_attempt_counts[field] += 1
        values = [value for value in extract_values(documents, field.path).values if value is not None]
        sample = values[:: len(values) // _DETECTION_SAMPLE_SIZE + 1]
        if type_counts := Counter(filter(None, map(_infer_timestamp_type, sample))):
            self._trackers[field] = _OrderTracker(type_counts.most_common(1)[0][0])
        return self._trackers.get(field)


def _infer_timestamp_type(value: Any) -> TimestampType | None:
    if type(value) in (int, float):
        return TimestampType(unit) if (unit := infer_epoch_unit(value)) else None
    is_number = type(value) is str and value.isdigit()  # an id such as 1234056 is also an ISO 8601 date
    return None if is_number or TimestampType().convert(value) is None else TimestampType()
