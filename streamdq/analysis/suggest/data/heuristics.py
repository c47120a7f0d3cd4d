"""Infers rules on values: enumerations, formats, ranges and the record id."""

from streamdq.analysis.profile import FieldProfile, Profile
from streamdq.analysis.profile.formatting import format_percent
from streamdq.analysis.profile.name_heuristics import is_id_name, split_field_name
from streamdq.analysis.suggest.data.enumerations import infer_enumerations
from streamdq.analysis.suggest.data.ranges import infer_range
from streamdq.analysis.suggest.data.text import infer_format, infer_pattern
from streamdq.analysis.suggest.data.thresholds import MIN_BLOCKING_COUNT, MIN_SAMPLE_COUNT
from streamdq.analysis.suggest.draft import Draft
from streamdq.core.text import format_count

_MIN_ID_DISTINCT_RATIO = 0.97  # allows for duplicates and for the error of an estimated distinct count


def add_heuristic_checks(draft: Draft, fields: list[FieldProfile], profile: Profile) -> None:
    enumerations = infer_enumerations(draft, fields, profile.readable_count)
    id_field = _infer_id_field(fields, profile.readable_count)
    for field in fields:
        path, count = field.path, field.present_count
        if field is id_field:
            duplicates = "no duplicates" if field.unique else f"about {count - field.distinct:,} duplicates"
            draft.add_warning_check(path, "unique_within", {"unique_within": "1h"}, f"{duplicates} in {count:,}")
        if value_counts := enumerations.get(path):
            min_frequency = format_percent(min(value_counts.values()) / count)
            comment = f"the rarest in {min_frequency} of {count:,}" if len(value_counts) > 1 else f"all {count:,}"
            draft.add_warning_check(path, "one_of", {"one_of": sorted(value_counts)}, comment)
        elif field.type == "string":
            _add_format_or_pattern_check(draft, field)
        else:
            add_range(draft, field)
    if (key := profile.envelope.get("$key")) and key.present_count == profile.readable_count >= MIN_BLOCKING_COUNT:
        draft.add_warning_check(key.path, "required", {"required": True}, f"in all {key.present_count:,}")


def _add_format_or_pattern_check(draft: Draft, field: FieldProfile) -> None:
    format_name, match_ratio = infer_format(field)
    sample = format_count(len(field.sample), "sampled value")
    if format_name and (field.distinct > 5 or field.present_count >= MIN_SAMPLE_COUNT):
        comment = f"{format_percent(match_ratio)} of {sample}"
        draft.add_warning_check(field.path, "format", {"format": format_name}, comment)
    elif pattern := infer_pattern(field):
        draft.add_warning_check(field.path, "pattern", {"pattern": pattern}, f"100% of {sample}")


def add_range(draft: Draft, field: FieldProfile) -> None:
    if field.type not in ("integer", "number") or field.sensitive or field.present_count < MIN_SAMPLE_COUNT:
        return
    if not (field.numbers and (inferred_range := infer_range(field))):
        return
    # A fraction may be money, which a later refund negates.
    if inferred_range[0] != {"min": 0} or field.numbers.negative or not field.numbers.is_integer:
        draft.add_warning_check(field.path, "range", *inferred_range)
    elif field.present_count >= MIN_BLOCKING_COUNT:  # the same evidence as for `required`
        for entry in draft.find_field_entries(field.path):
            entry.settings["min"] = 0


def _infer_id_field(fields: list[FieldProfile], record_count: int) -> FieldProfile | None:
    """Returns only the best candidate, since other ids, such as a user id, may be unique in the sample by chance."""

    def is_candidate(field: FieldProfile) -> bool:
        is_unique = min(field.present_count, field.distinct) >= _MIN_ID_DISTINCT_RATIO * record_count
        if field.path.list_path or not is_unique or field.type not in ("string", "integer"):
            return False
        return is_id_name(field.path) or infer_format(field)[0] == "uuid"

    def rank_field(field: FieldProfile) -> tuple[int, bool, bool]:
        name_words = split_field_name(field.path)
        return len(field.path.steps), not (is_id_name(field.path) and len(name_words) == 1), "event" not in name_words

    return min(filter(is_candidate, fields), key=rank_field, default=None) if record_count >= MIN_SAMPLE_COUNT else None
