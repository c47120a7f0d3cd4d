"""Matches a table's columns to the fields that rules read."""

from collections.abc import Sequence

from streamdq.core.errors import StreamdqError, format_suggestion
from streamdq.core.paths import Path
from streamdq.core.ruleset import RuleSet
from streamdq.core.table import Column


def get_monitor_columns(rules: RuleSet) -> list[Column]:
    return [column for monitor in rules.monitors for column in (monitor.column, monitor.group_column) if column]


def get_referenced_paths(rules: RuleSet | None) -> list[Path]:
    """Return the paths that `rules` declare or read, except envelope paths such as `$key`."""
    if rules is None:
        return []
    columns = [*get_monitor_columns(rules), *(column for rule in rules.rules for column in rule.columns)]
    paths = [*rules.fields, *(column.path for column in columns)]
    return [path for path in dict.fromkeys(paths) if not path.is_envelope]


def get_candidate_column_names(path: Path) -> list[str]:
    """Return the names of the columns that could hold `path`: for `device.ip`, both `device.ip` and `device`."""
    return [name for name in (path.flat_name, path.steps[0]) if name is not None]


def select_column_names(rules: RuleSet | None) -> set[str] | None:
    """Return the names of the columns that `rules` may read, or None for all. `sample` hashes whole records."""
    if rules is None or rules.paths is None or any(rule.sample_rate < 1 for rule in rules.rules):
        return None
    return {name for path in get_referenced_paths(rules) for name in get_candidate_column_names(path)}


def require_columns(
    location: str, names: Sequence[str], rules: RuleSet | None, hint: str = "", *, can_add_columns: bool = True
) -> None:
    """Reject a field with no column in `names`. It would always be null, and so pass every rule but `required`.

    A table may have only some cases of `variants`, so the field of a case is instead reported as unmatched.
    With `can_add_columns`, a field that a transform sets needs none.
    """
    paths, case_paths = get_referenced_paths(rules), rules.cases_by_path if rules else {}
    set_paths = [path for transform in rules.transforms for path in transform.target_paths] if rules else []
    matched_paths = [path for path in paths if any(name in names for name in get_candidate_column_names(path))]
    matched_paths += set_paths * can_add_columns
    for path in paths:
        if path not in case_paths and not any(map(path.is_prefix_of, matched_paths)):
            hint = format_suggestion(path.text, names) or hint or "; add the column, or remove the field from the rules"
            raise StreamdqError(f"{location}: no column matches the field '{path}'{hint}")
