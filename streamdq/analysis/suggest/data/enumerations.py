"""Infers the fields that have a closed set of values."""

from collections.abc import Iterable
from typing import Any

from streamdq.analysis.profile import FieldProfile
from streamdq.analysis.profile.name_heuristics import is_code_name, is_id_name, is_label_name, is_temporal_name
from streamdq.analysis.profile.values import PAIR_STRIDE
from streamdq.analysis.suggest.draft import Draft
from streamdq.core.paths import Path

MAX_ENUM_VALUES = 25
MAX_ENUM_VALUE_LENGTH, _MAX_ENUM_TOTAL_LENGTH = 60, 400
_MIN_RECORDS_PER_ENUM_VALUE, _MIN_RUNS_PER_ENUM_VALUE = 20, 5
_MIN_CONSTANT_COUNT = 1000  # one value shows nothing of how rare the next one is
_MAX_UNSEEN_VALUE_RATIO = 0.001  # the expected fraction of records that fail any `one_of` check
_MIN_EXPECTED_CHANGE_COUNT, _MAX_SORTED_CHANGE_RATIO = 5, 0.25


def infer_enumerations(draft: Draft, fields: list[FieldProfile], record_count: int) -> dict[Path, dict[Any, int]]:
    """The value counts of each field whose set of values is probably complete.

    All fields share one budget of unseen values, so that the false positive rate per record does not grow with the
    number of fields.
    """
    candidates = [(field, value_counts) for field in fields if (value_counts := _get_category_counts(field))]
    enumerations, budget = {}, _MAX_UNSEEN_VALUE_RATIO * record_count
    for field, value_counts in sorted(candidates, key=lambda candidate: estimate_unseen_count(candidate[1].values())):
        unseen_count = estimate_unseen_count(value_counts.values())
        if value_counts.keys() == {0, 1}:
            enumerations[field.path] = value_counts
        elif unseen_count <= budget and not _is_sorted(field, value_counts):
            enumerations[field.path], budget = value_counts, budget - unseen_count
        else:
            draft.record_omission(field.path, "no one_of, since the sample probably lacks some values")
    return enumerations


def estimate_unseen_count(value_counts: Iterable[int]) -> float:
    """The expected number of records with a new value, in another sample of the same size.

    Good-Turing counts the values that were seen once. That count is often zero by chance in a long tail, so a value
    that was seen twice adds a half, and so on.
    """
    return sum(0.5 ** (count - 1) for count in value_counts)


def _is_sorted(field: FieldProfile, value_counts: dict[Any, int]) -> bool:
    """Whether equal values form a few long runs, as in an export by region, where the next run may have a new value."""
    expected_change_ratio = 1 - sum((count / field.present_count) ** 2 for count in value_counts.values())
    has_evidence = expected_change_ratio * field.present_count / PAIR_STRIDE >= _MIN_EXPECTED_CHANGE_COUNT
    has_few_runs = field.change_ratio * field.present_count < _MIN_RUNS_PER_ENUM_VALUE * len(value_counts)
    return has_evidence and has_few_runs and field.change_ratio < _MAX_SORTED_CHANGE_RATIO * expected_change_ratio


def _get_category_counts(field: FieldProfile) -> dict[Any, int]:
    """The count of each value. Empty unless the field appears to be categorical."""
    path = field.path
    if field.sensitive or not field.exact or field.distinct > MAX_ENUM_VALUES or is_temporal_name(path):
        return {}
    value_type = {"string": str, "integer": int}.get(str(field.type))
    value_counts: dict[Any, int] = {value: count for value, count in field.top if type(value) is value_type}
    min_count = max(_MIN_RECORDS_PER_ENUM_VALUE * len(value_counts), _MIN_CONSTANT_COUNT * (len(value_counts) == 1))
    if field.present_count < min_count:
        return {}
    if value_type is int:
        is_code = is_code_name(path) and len(value_counts) > 1
        return value_counts if is_code or value_counts.keys() == {0, 1} else {}
    # One value is no evidence of a category: the sample may be from one host, customer or region.
    if is_id_name(path) or is_label_name(path) or (len(value_counts) == 1 and not is_code_name(path)):
        return {}
    lengths = list(map(len, value_counts))
    is_short = max(lengths, default=0) <= MAX_ENUM_VALUE_LENGTH and sum(lengths) <= _MAX_ENUM_TOTAL_LENGTH
    return value_counts if is_short else {}
