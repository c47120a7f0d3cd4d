"""The types of YAML configuration file. Each one in `FILE_TYPES` is linted and has a JSON Schema."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from streamdq.authoring.examples import ExamplesFile, load_examples
from streamdq.config.lineage import LineageFile, load_lineage
from streamdq.config.rule_file import RuleFile
from streamdq.config.rules import load_rules
from streamdq.config.sinks import SinkFile, load_sink
from streamdq.config.topology import TopologySettings, load_topology
from streamdq.config.yaml_file import read_top_level_keys
from streamdq.core.errors import FileError, format_suggestion
from streamdq.core.settings import Settings


class FileType(NamedTuple):
    name: str
    model: type[Settings]
    load: Callable[[Path], object]  # raises `StreamdqError` for an invalid file, and opens no connection


FILE_TYPES = [
    FileType("rules", RuleFile, load_rules),
    FileType("topology", TopologySettings, load_topology),
    FileType("examples", ExamplesFile, load_examples),
    FileType("sink", SinkFile, load_sink),
    FileType("lineage", LineageFile, load_lineage),
]


def detect_file_type(path: Path) -> FileType:
    """Return the type that matches most top-level keys, so that a misspelt key is reported against that type."""
    keys = read_top_level_keys(path)

    def score_match(file_type: FileType) -> tuple[int, int]:
        model_keys = file_type.model.get_allowed_keys()
        similar_key_count = sum(bool(format_suggestion(key, model_keys)) for key in keys[:20])
        return sum(key in model_keys for key in keys), similar_key_count

    best_match = max(FILE_TYPES, key=score_match)
    if not any(score_match(best_match)):
        type_names = ", ".join(file_type.name for file_type in FILE_TYPES)
        raise FileError(path, f"has no key of any streamdq file type ({type_names})")
    return best_match
