"""Drafts rules from a profile. Rules that every record passed go under `fields`; heuristic rules become warnings."""

from streamdq.analysis.profile import FieldProfile, Profile
from streamdq.analysis.profile.cases import Case, CaseName
from streamdq.analysis.profile.formatting import format_percent
from streamdq.analysis.suggest.data.fields import (
    add_fields,
    add_sensitive_fields,
    record_undeclared_fields,
    remove_implied_containers,
)
from streamdq.analysis.suggest.data.heuristics import add_heuristic_checks, add_range
from streamdq.analysis.suggest.data.monitors import add_monitors
from streamdq.analysis.suggest.data.selection import select_paths
from streamdq.analysis.suggest.data.sensitivity import find_sensitive_fields
from streamdq.analysis.suggest.data.thresholds import MIN_SAMPLE_COUNT
from streamdq.analysis.suggest.data.times import add_event_time, add_time_bounds
from streamdq.analysis.suggest.data.variants import Split, find_split
from streamdq.analysis.suggest.draft import Draft
from streamdq.core.errors import StreamdqError
from streamdq.core.paths import Path
from streamdq.core.text import format_count

_MAX_LISTED_SUBJECTS = 8


def build_draft_from_profile(
    profile: Profile, cases_by_path: dict[Path, dict[CaseName, Case]], *, unmask: bool, all_fields: bool
) -> Draft:
    """`profile` may contain identifiers. Their fields are marked sensitive, and quoted only with `unmask`."""
    if not profile.readable_count:
        cause = "".join(f" ({position}: {reason})" for position, reason in profile.undecodable_examples[:1])
        raise StreamdqError(f"{profile.source} has no readable record to draft rules from{cause}")
    draft = Draft(_build_header_lines(profile), omissions_title="Omitted", max_listed_subjects=_MAX_LISTED_SUBJECTS)
    sensitive_paths, profile = find_sensitive_fields(profile, unmask=unmask)
    draft.source_paths = [field.path for field in profile.fields.values()]
    split = find_split(profile, {path: cases for path, cases in cases_by_path.items() if path not in sensitive_paths})
    paths = select_paths(profile, all_fields=all_fields, excluded_paths=split.case_paths if split else set())
    common_fields = checked_fields = add_fields(draft, profile, paths)
    if split:
        case_fields = _add_cases(draft, profile, split, all_fields)
        checked_fields = [field for field in common_fields if field.path != split.discriminator] + case_fields
    record_undeclared_fields(draft, profile, sensitive_paths)
    add_sensitive_fields(draft, sensitive_paths)
    event_time = add_event_time(draft, common_fields)
    add_heuristic_checks(draft, checked_fields, profile)
    add_time_bounds(draft, common_fields, event_time)
    add_monitors(draft, common_fields, event_time, profile.traffic)
    remove_implied_containers(draft)
    return draft


def _add_cases(draft: Draft, profile: Profile, split: Split, all_fields: bool) -> list[FieldProfile]:
    """Returns the cases' fields that have one type in all cases, so that one check can cover them."""
    common_paths = {field.path for field in profile.fields.values()} - split.case_paths
    mixed_paths = {
        field.path for field in profile.fields.values() if field.type_mismatch_count and not profile.all_text
    }
    typed_paths: set[Path] = set()
    for name, case_profile in split.case_profiles.items():
        comment = f"{format_percent(case_profile.readable_count / profile.readable_count)} of records"
        case = draft.add_case(split.discriminator, name, comment)
        paths = select_paths(case_profile, all_fields=all_fields, excluded_paths=common_paths)
        for field in add_fields(case, case_profile, paths):
            if field.path in mixed_paths:
                add_range(case, field)
            else:
                typed_paths.add(field.path)
    return [field for field in profile.fields.values() if field.path in typed_paths]


def _build_header_lines(profile: Profile) -> list[str]:
    lines = [
        f"Drafted by streamdq suggest from {format_count(profile.readable_count, 'record')} of {profile.source}.",
        "Uncertain rules only warn. Remove on_fail from a rule to quarantine the records that fail it.",
    ]
    if profile.undecodable:
        lines.append(f"Another {format_count(profile.undecodable, 'record')} did not decode, and would be quarantined.")
    if profile.readable_count < MIN_SAMPLE_COUNT:
        lines.append("The sample is too small to infer most rules. A few thousand records give a more complete draft.")
    return lines + profile.left_out
