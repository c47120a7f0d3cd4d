"""Selects the fields that are worth a line in a draft."""

from collections import defaultdict

from streamdq.analysis.profile import FieldProfile, Profile
from streamdq.core.paths import LIST_WILDCARD, Path

_RARE_FIELD_BUDGET = 8
_MIN_COMMON_RATIO, _MIN_ALWAYS_RATIO = 0.5, 0.99
_MIN_VALUE_COUNT, _MIN_VALUE_RATIO = 10, 0.1  # a type is inferred from either, as a count or a fraction of the records
_MIN_RARE_RATIO = 0.001


def select_paths(profile: Profile, *, all_fields: bool, excluded_paths: set[Path]) -> set[Path]:
    """Select the fields that most records have, a few of the others, and the parents of both.

    A member of an optional object counts among the others, since an optional branch can have any number of them.
    """
    fields = [field for field in profile.fields.values() if field.present_count]
    if all_fields:
        return {field.path for field in fields} - excluded_paths
    ratios: dict[Path, float] = {Path(()): 1}  # the fraction of records that have each field
    paths: set[Path] = set()
    rare_groups: dict[tuple[Path, int], list[Path]] = defaultdict(list)  # siblings that occur together, such as x and y
    min_value_count = min(_MIN_VALUE_COUNT, _MIN_VALUE_RATIO * profile.readable_count)
    for field in fields:
        path, parent_path = field.path, get_parent_path(field.path)
        parent_ratio = ratios.get(parent_path, 0)
        ratio = ratios[path] = parent_ratio * field.present_count / get_position_count(field, profile)
        if path in excluded_paths:
            continue
        is_element_of_selected_list = path.steps[-1] is LIST_WILDCARD and parent_path in paths
        is_leaf = field.type not in ("object", "list")
        if is_element_of_selected_list or (ratio >= _MIN_COMMON_RATIO and parent_ratio >= _MIN_ALWAYS_RATIO):
            paths.add(path)
        elif is_leaf and field.present_count >= min_value_count and ratio >= _MIN_RARE_RATIO:
            rare_groups[parent_path, field.present_count].append(path)
    rare_paths: list[Path] = []
    for group in sorted(rare_groups.values(), key=lambda group: (-ratios[group[0]], len(group[0].steps))):
        if len(rare_paths) < _RARE_FIELD_BUDGET:
            rare_paths += group[: 2 * _RARE_FIELD_BUDGET]
    paths.update(rare_paths)
    return {Path(path.steps[:length]) for path in paths for length in range(1, len(path.steps) + 1)} - excluded_paths


def get_parent_path(path: Path) -> Path:
    return Path(path.steps[:-1])


def get_position_count(field: FieldProfile, profile: Profile) -> int:
    """The number of times that `field` could be present. A member is expected only where its parent object is."""
    is_member = len(field.path.steps) > 1 and field.path.steps[-1] is not LIST_WILDCARD
    parent = profile.fields.get(get_parent_path(field.path).text) if is_member else None
    return parent.types.get("object", field.places) if parent else field.places
