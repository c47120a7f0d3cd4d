"""Declares fields: their type, and whether they are required or sensitive."""

from collections.abc import Collection
from typing import Any

from streamdq.analysis.profile import FieldProfile, Profile
from streamdq.analysis.profile.formatting import format_percent
from streamdq.analysis.profile.name_heuristics import is_id_name, is_sequence_name
from streamdq.analysis.suggest.data.selection import get_parent_path, get_position_count
from streamdq.analysis.suggest.data.thresholds import MAX_OUTLIER_RATIO, MIN_BLOCKING_COUNT, MIN_SAMPLE_COUNT
from streamdq.analysis.suggest.draft import Draft, to_sql_identifier
from streamdq.core.fieldtypes import INTEGER_LIMIT
from streamdq.core.paths import LIST_WILDCARD, Path
from streamdq.core.text import format_count

_MAJORITY_RATIO = 0.95  # if this fraction of the values has one type, the others count as errors
_UNNAMED_PATH = Path(("",))


def add_fields(draft: Draft, profile: Profile, paths: Collection[Path]) -> list[FieldProfile]:
    """Declares the fields at `paths`, and returns those that got a type."""
    typed_fields = []
    # If no field is ever absent, a smaller sample is enough to infer `required`.
    are_all_present = all(field.present_count == field.places for field in profile.fields.values())
    min_sample_count = 10 if are_all_present else MIN_SAMPLE_COUNT
    for field in profile.fields.values():
        container_type = "list" if field.path.steps[-1] is LIST_WILDCARD else "object"
        has_parent = len(field.path.steps) == 1 or draft.get_field_type(get_parent_path(field.path)) == container_type
        is_selected = has_parent and field.path in paths and field.path != _UNNAMED_PATH
        if is_selected and _add_field(draft, field, profile, min_sample_count):
            typed_fields.append(field)
    return typed_fields


def record_undeclared_fields(draft: Draft, profile: Profile, sensitive_paths: list[Path]) -> None:
    """Lists only the outermost fields that have no entry, since their members have none either."""
    for field in profile.fields.values():
        path, parent_entries = field.path, draft.find_field_entries(get_parent_path(field.path))
        is_outermost = len(path.steps) == 1 or any("type" in entry.settings for entry in parent_entries)
        if path == _UNNAMED_PATH:
            draft.record_omission(path, "it has no name")
        elif is_outermost and not (draft.find_field_entries(path) or path in sensitive_paths or draft.is_omitted(path)):
            reason = "optional or rare; --all-fields drafts every field" if field.present_count else "never had a value"
            draft.record_omission(path, reason)


def add_sensitive_fields(draft: Draft, paths: list[Path]) -> None:
    """A rare field gets an entry too, because a value that is not declared sensitive can appear in outputs."""
    for path in paths:
        if draft.find_field_entries(path) or get_parent_path(path) not in paths:
            draft.declare_sensitive(path, "looks like a secret or personal data")


def remove_implied_containers(draft: Draft) -> None:
    """Empties the entry of an object or list if the rules of a field inside it reject the same records."""
    entries = [entry for section in draft.sections for entry in (*section.fields.values(), *section.checks.values())]
    conditions = {entry.settings.get("when") for entry in entries}
    for section in draft.sections:
        typed_paths: set[Path] = set()  # whose type a descendant enforces
        required_paths: set[Path] = set()
        for path, entry in reversed(section.fields.items()):  # members before their parents
            settings = entry.settings
            implied_keys = {"type"} if path in typed_paths else set()
            implied_keys |= {"required"} if path in required_paths else set()
            if "type" in settings and "when" not in settings and "on_fail" not in settings:
                typed_paths.add(get_parent_path(path))
                if settings.get("required") and path.steps[-1] is not LIST_WILDCARD:
                    required_paths.add(get_parent_path(path))
            if settings.keys() <= implied_keys and f"{to_sql_identifier(path)} is not null" not in conditions:
                entry.settings = {}


def _add_field(draft: Draft, field: FieldProfile, profile: Profile, min_sample_count: int) -> bool:
    """Returns whether the field was added with a type."""
    path, present_count, position_count = field.path, field.present_count, get_position_count(field, profile)
    absent_count = position_count - present_count
    mismatch_count = 0 if profile.all_text and field.type == "string" else field.type_mismatch_count
    has_type = field.type not in ("bytes", "other") and mismatch_count <= (1 - _MAJORITY_RATIO) * present_count
    # A top-level id can be required at any sample size.
    can_infer_required = position_count >= min_sample_count or (len(path.steps) == 1 and is_id_name(path))
    required = can_infer_required and not absent_count
    settings: dict[str, Any] = {"type": _infer_declared_type(field), "unit": field.unit} if has_type else {}
    settings["required"] = required
    is_never_empty = field.type == "list" and field.lengths is not None and field.lengths.min > 0
    if has_type and required and is_never_empty and position_count >= MIN_BLOCKING_COUNT:
        settings["min_length"] = 1
    comment = f"in {format_percent(present_count / position_count)}" if absent_count else f"in all {position_count:,}"
    if not has_type:
        value_count = sum(field.types.values())
        ratios = ", ".join(f"{format_percent(count / value_count)} {name}" for name, count in field.types.items())
        hint = "; if some text means null, see --null" * (profile.all_text and "string" in field.types)
        draft.record_omission(path, f"no type fits ({ratios}){hint}")
    elif mismatch_count:
        comment += f"; {format_count(mismatch_count, 'value')} of another type"
    parent = draft.visible_fields.get(get_parent_path(path))
    parent_warns = parent and "on_fail" in parent.settings  # a parent of the wrong type also fails its members' rules
    if (has_type and mismatch_count) or (required and position_count < MIN_BLOCKING_COUNT) or parent_warns:
        settings["on_fail"] = "warn"
    if field.is_map:
        comment += "; a map with dynamic keys"
    if not draft.add_field(path, settings, comment):
        return False
    if 0 < absent_count <= MAX_OUTLIER_RATIO / 2 * position_count:
        when = {"when": condition} if (condition := draft.get_required_condition(path)) else {}
        comment = f"absent from {absent_count:,} of {position_count:,}"
        draft.add_warning_check(path, "required", {"required": True} | when, comment)
    return has_type


def _infer_declared_type(field: FieldProfile) -> str | None:
    """JSON often encodes 2.0 as 2, so a small sample of integers is declared as "number"."""
    is_sample_too_small = field.present_count < MIN_SAMPLE_COUNT and not is_sequence_name(field.path)
    exceeds_integer_limit = field.numbers is not None and max(-field.numbers.min, field.numbers.max) >= INTEGER_LIMIT
    return "number" if field.type == "integer" and (is_sample_too_small or exceeds_integer_limit) else field.type
