"""Validates configuration files without connecting to any service."""

from collections.abc import Iterable
from pathlib import Path
from typing import TypedDict

from streamdq.authoring.file_types import detect_file_type
from streamdq.config.topology import Topology
from streamdq.core.errors import FileError, StreamdqError
from streamdq.core.ruleset import RuleSet


class LintResult(TypedDict):
    path: str
    kind: str | None
    error: str | None


def find_yaml_files(paths: Iterable[Path]) -> list[Path]:
    """Replace each directory in `paths` with the YAML files under it, except hidden ones."""
    yaml_paths: list[Path] = []
    for path in paths:
        nested_files = [
            file
            for file in sorted(path.rglob("*"))
            if file.suffix.lower() in (".yaml", ".yml")
            and not any(part.startswith(".") for part in file.relative_to(path).parts)
        ]
        if path.is_dir() and not nested_files:
            raise StreamdqError(f"{path}: there are no YAML files in this directory")
        yaml_paths += nested_files or [path]
    return list(dict.fromkeys(yaml_paths))


def lint_files(paths: Iterable[Path]) -> list[LintResult]:
    """A rule file that is invalid on its own passes if one of the valid files includes it."""
    paths_by_gate: dict[str, Path] = {}
    included_paths: set[Path] = set()
    results = [lint_file(path, paths_by_gate, included_paths) for path in paths]
    for result in results:
        if result["kind"] == "rules" and Path(result["path"]).resolve() in included_paths:
            result["error"] = None
    return results


def lint_file(
    path: Path, paths_by_gate: dict[str, Path] | None = None, included_paths: set[Path] | None = None
) -> LintResult:
    """For files that are linted together, `paths_by_gate` collects the gate names, which must differ.

    `included_paths` collects the files that their rule files refer to.
    """
    result = LintResult(path=str(path), kind=None, error=None)
    try:
        file_type = detect_file_type(path)
        result["kind"] = file_type.name
        loaded = file_type.load(path)
        if included_paths is not None:
            included_paths.update(file.resolve() for rules in _list_rule_sets(loaded) for file in rules.files[1:])
        if isinstance(loaded, Topology) and paths_by_gate is not None:
            other_path = paths_by_gate.setdefault(loaded.settings.gate, path)
            if not other_path.samefile(path):
                raise StreamdqError(f"the gate '{loaded.settings.gate}' is also in {other_path}")
    except StreamdqError as error:
        is_in_this_file = isinstance(error, FileError) and error.path == path  # otherwise in a referenced file
        result["error"] = str(error) if is_in_this_file else f"{path}: {error}"
    return result


def _list_rule_sets(loaded: object) -> list[RuleSet]:
    if isinstance(loaded, Topology):
        return [loaded.rules, *(check.rules for check in loaded.scheduled.values())]
    return [loaded] if isinstance(loaded, RuleSet) else []
