"""Renames the fields of a writer schema to the names that rules use for them.

In Avro, only the reader schema's aliases apply. Rules are not a schema, and may be older or newer than a record, so
here an alias in any version of the schema makes two names equivalent.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from copy import copy
from functools import cached_property
from typing import Any

from streamdq.core.formats.base import PathSteps
from streamdq.core.paths import LIST_WILDCARD, Path
from streamdq.formats.avro.schema import OTHER_NAMES_KEY, Node, Schema

type _AliasGraph = dict[str, list[str]]  # for each name, the names that it aliases or that alias it


def rename_fields(schema: Schema, paths: Collection[Path], load_versions: Callable[[], Sequence[Schema]]) -> Schema:
    """Return `schema` with the names in `paths`. `load_versions` is called only for a name that `schema` lacks."""
    renamed_schema = copy(schema)
    suffixes = {path.steps for path in paths if not path.is_envelope}
    renamed_schema.root = _FieldRenamer(schema, load_versions).rename_type(schema.root, suffixes)
    return renamed_schema


class _FieldRenamer:
    def __init__(self, schema: Schema, load_versions: Callable[[], Sequence[Schema]]) -> None:
        self._schema, self._load_versions = schema, load_versions
        self._renamed_records: dict[tuple[str, frozenset[PathSteps]], Node] = {}

    def rename_type(self, type_definition: Any, suffixes: set[PathSteps]) -> Any:
        """`suffixes` are the remaining steps of each path. A named type is copied, since its other uses may differ."""
        if not (suffixes := suffixes - {()}):
            return type_definition
        node = self._schema.resolve_node(type_definition)
        match node["type"]:
            case "union":
                return [self.rename_type(branch, suffixes) for branch in node["branches"]]
            case "array":
                return node | {"items": self.rename_type(node["items"], _advance_paths(suffixes, [LIST_WILDCARD]))}
            case "map":
                return node | {"values": self.rename_type(node["values"], {steps[1:] for steps in suffixes})}
            case "record":
                # Without the cache, a recursive union would be copied once for each combination of branches.
                if (key := (node["name"], frozenset(suffixes))) not in self._renamed_records:
                    self._renamed_records[key] = node | {"fields": self._rename_record_fields(node, suffixes)}
                return self._renamed_records[key]
        return type_definition

    def _rename_record_fields(self, record: Node, suffixes: set[PathSteps]) -> list[Node]:
        field_names = {field["name"] for field in record["fields"]}
        used_names = defaultdict[str | None, list[str]](list)  # by the writer's name, which comes first if it is used
        names = {steps[0] for steps in suffixes if steps[0] is not LIST_WILDCARD}
        for name in sorted(names, key=lambda name: (name not in field_names, name)):
            used_names[name if name in field_names else self._find_field_name(record, name)].append(name)
        return [self._rename_field(field, used_names[field["name"]], suffixes) for field in record["fields"]]

    def _rename_field(self, field: Node, names: list[str], suffixes: set[PathSteps]) -> Node:
        if not names:
            return field
        field_type = self.rename_type(field["type"], _advance_paths(suffixes, names))
        return field | {"name": names[0], OTHER_NAMES_KEY: names[1:], "type": field_type}

    def _find_field_name(self, record: Node, alias: str) -> str | None:
        """Return the name of the field of `record` that the shortest chain of aliases connects to `alias`."""
        for field in record["fields"]:
            if alias in _get_aliases(field):
                return str(field["name"])
        record_names = _list_connected_names(self._record_graph, _strip_namespace(record["name"]))
        versions = [version for version in self._all_records if _strip_namespace(version["name"]) in record_names]
        fields = [field for version in versions for field in version["fields"]]
        graph = _build_alias_graph((field["name"], name) for field in fields for name in _get_aliases(field))
        field_names = {field["name"] for field in record["fields"]}
        return next((name for name in _list_connected_names(graph, alias) if name in field_names), None)

    @cached_property
    def _all_records(self) -> list[Node]:
        return [record for schema in (self._schema, *self._load_versions()) for record in schema.list_records()]

    @cached_property
    def _record_graph(self) -> _AliasGraph:
        """As in Avro's schema resolution, records match by their names without namespaces."""
        return _build_alias_graph(
            (_strip_namespace(record["name"]), _strip_namespace(alias))
            for record in self._all_records
            for alias in _get_aliases(record)
        )


def _advance_paths(suffixes: set[PathSteps], first_steps: Collection[str | None]) -> set[PathSteps]:
    return {steps[1:] for steps in suffixes if steps[0] in first_steps}


def _get_aliases(node: Node) -> list[str]:
    aliases = node.get("aliases")
    return [alias for alias in aliases if type(alias) is str] if type(aliases) is list else []


def _strip_namespace(name: str) -> str:
    return name.rpartition(".")[2]


def _build_alias_graph(pairs: Iterable[tuple[str, str]]) -> _AliasGraph:
    graph: _AliasGraph = defaultdict(list)
    for name, alias in dict.fromkeys(pairs):
        graph[name].append(alias)
        graph[alias].append(name)
    return graph


def _list_connected_names(graph: _AliasGraph, start_name: str) -> list[str]:
    """Return the names in breadth-first order."""
    names, visited_names = [start_name], {start_name}
    for name in names:
        for neighbour in graph.get(name, ()):
            if neighbour not in visited_names:
                visited_names.add(neighbour)
                names.append(neighbour)
    return names
