"""Detects a type field that determines which other fields a record has, and derives a profile for each case."""

from collections import Counter
from dataclasses import dataclass, replace
from decimal import Decimal

from streamdq.analysis.profile import FieldProfile, Profile
from streamdq.analysis.profile.cases import Case, CaseName
from streamdq.analysis.profile.fields import infer_type
from streamdq.analysis.profile.name_heuristics import is_record_type_name
from streamdq.analysis.suggest.data.enumerations import MAX_ENUM_VALUE_LENGTH, estimate_unseen_count
from streamdq.analysis.suggest.data.selection import get_parent_path
from streamdq.analysis.suggest.data.thresholds import MAX_OUTLIER_RATIO, MIN_SAMPLE_COUNT
from streamdq.analysis.suggest.draft import are_valid_cases
from streamdq.core.paths import Path

_MIN_ALWAYS_RATIO, _MAX_NEVER_RATIO = 0.95, 0.01  # both allow for invalid records in the sample
_MIN_RATIO_DIFFERENCE = 0.1
_MIN_CASE_COUNT = 10  # records; a smaller case does not decide which fields are common to all cases
_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", Decimal: "number"}
_TYPE_NAMES |= {dict: "object", list: "list"}


@dataclass(frozen=True)
class Split:
    discriminator: Path
    case_profiles: dict[CaseName, Profile]  # most common first
    case_paths: set[Path]  # the fields that are declared in cases, and not for all records


def find_split(profile: Profile, cases_by_path: dict[Path, dict[CaseName, Case]]) -> Split | None:
    """`profile` must mark as sensitive every field whose values cannot be quoted."""
    for discriminator, cases in cases_by_path.items():
        if not _is_closed_set(profile.fields.get(discriminator.text), cases, profile.readable_count):
            continue
        paths = [field.path for field in profile.fields.values() if not field.path.list_path]
        distinguishing_count = sum(
            _is_case_dependent(path, cases, MIN_SAMPLE_COUNT, _MIN_ALWAYS_RATIO - _MAX_NEVER_RATIO) for path in paths
        )
        # A name such as `payment_type` often describes one attribute, and not the record.
        if distinguishing_count < (1 if is_record_type_name(discriminator) else 2):
            continue
        case_paths = {path for path in paths if _is_case_dependent(path, cases, _MIN_CASE_COUNT, _MIN_RATIO_DIFFERENCE)}
        for field in profile.fields.values():
            if get_parent_path(field.path) in case_paths:
                case_paths.add(field.path)
        names = sorted(cases, key=lambda name: -cases[name].record_count)
        return Split(discriminator, {name: _build_case_profile(profile, cases[name]) for name in names}, case_paths)
    return None


def _is_closed_set(field: FieldProfile | None, cases: dict[CaseName, Case], record_count: int) -> bool:
    """Whether the cases can be named, and nearly every later record will have one of them."""
    if field is None or field.sensitive or field.type not in ("string", "integer"):
        return False
    if not cases.keys() <= {value for value, _ in field.top if len(str(value)) <= MAX_ENUM_VALUE_LENGTH}:
        return False
    counts = [case.record_count for case in cases.values()]
    unmatched_count = record_count - sum(counts) + estimate_unseen_count(counts)
    is_complete = len(set(map(type, cases))) == 1 and unmatched_count <= MAX_OUTLIER_RATIO * record_count
    return is_complete and are_valid_cases(field.path, field.type, cases)


def _is_case_dependent(path: Path, cases: dict[CaseName, Case], min_count: int, min_ratio_difference: float) -> bool:
    """Whether the field's type or presence differs between the cases that have its parent `min_count` times."""
    ratios, type_names = [], set()
    for case in cases.values():
        position_count = case.type_counts.get(get_parent_path(path), Counter())[dict]
        type_counts = _count_type_names(case, path)
        if position_count >= min_count:
            ratios.append(type_counts.total() / position_count)
        if type_counts.total() >= min_count:
            type_name = infer_type(type_counts, all_text=False)
            type_names.add("number" if type_name == "integer" else type_name)
    low, high = min(ratios, default=0), max(ratios, default=0)
    is_determined = low <= _MAX_NEVER_RATIO or high >= _MIN_ALWAYS_RATIO
    return len(type_names) > 1 or (is_determined and high - low >= min_ratio_difference)


def _count_type_names(case: Case, path: Path) -> Counter[str]:
    counts: Counter[str] = Counter()
    for value_type, count in case.type_counts.get(path, Counter()).items():
        counts[_TYPE_NAMES.get(value_type, "other")] += count
    return counts


def _build_case_profile(profile: Profile, case: Case) -> Profile:
    """Presence and types are those of the case. Values, and everything inside lists, remain those of all records."""
    fields = {}
    for name, field in profile.fields.items():
        if field.path.list_path:
            fields[name] = field
            continue
        type_counts = _count_type_names(case, field.path)
        counts = {"places": case.record_count, "missing": case.record_count - type_counts.total(), "null": 0}
        fields[name] = replace(field, **counts)  # type: ignore[arg-type]
        # The case's counts do not distinguish timestamps from text, CSV cells by type, or NaN from other floats.
        are_counts_precise = not profile.all_text and "other" not in field.types
        is_mixed = field.type_mismatch_count > (field.type == "timestamp") * MAX_OUTLIER_RATIO * field.present_count
        if "object" in field.types or (are_counts_precise and is_mixed):
            type_name = infer_type(type_counts, all_text=False)
            fields[name] = replace(fields[name], types=dict(type_counts.most_common()), type=type_name, unit=None)
    return replace(profile, fields=fields, records=case.record_count, tombstones=0, undecodable=0)
