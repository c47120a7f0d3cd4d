"""Matches paths against the `sensitive` fields, and finds and replaces their values in a document."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache, reduce
from typing import Any, NamedTuple
from urllib.parse import unquote

from streamdq.core.formats.base import Document, PathSteps
from streamdq.core.paths import LIST_WILDCARD, Path
from streamdq.core.table import REDACTED, Column
from streamdq.core.text import normalize_name

type PlaceholderFunction = Callable[[PathSteps, Any], Any]  # maps a sensitive value and its path to its replacement
type ValuePredicate = Callable[[Any], bool]

KEY_PATH = Path.from_text("$key")
# A name in serialized data: `"ssn":` in JSON, `ssn=` in a query string or a log line, `<ssn>` in XML.
EMBEDDED_NAME_PATTERN = re.compile(r"""(?<![\w.\[\]/-])([\w.\[\]/-]++)[\\"'\s]*+[:=>]""")
_SPACED_NAME_PATTERN = re.compile(r"""(?<![\w.\[\]/ -])([\w.\[\]/ -]++)[\\"'\s]*+[:=>]""")
# The name of an entry in serialized JSON: `"key": "ssn"` or `["ssn",`.
_ENTRY_NAME_PATTERN = re.compile(r"""(?:"(?:key|name)\\*+"\s*+:|\[)\s*+\\*+"([^"\\]{1,100})""")
_MAX_NAME_WORDS = 3
_MAX_CACHE_ENTRIES = 10_000
_MAX_CACHED_PATHS = 256
_MAX_CACHED_NAME_CHARACTERS = 100
_INDEX_PATTERN = re.compile(r"[._ -]\d+(?=[_ -]|$)|(?<=[a-z])\d+(?=[A-Z])")
_SEGMENT_SEPARATOR_PATTERN = re.compile(r"[./:|>\[\]]|__")
_WORD_BOUNDARY_PATTERN = re.compile(r"[_ -]|(?<=[a-z0-9])(?=[A-Z])")
_PUNCTUATION_PATTERN = re.compile(r"\W+")
_CONTAINERS = (dict, list)
_CONTAINER_TYPE_NAMES = ("any", "object", "list")


class _State(NamedTuple):
    """The result of matching the steps of a path so far. A key is a normalized prefix of a sensitive path."""

    keys: frozenset[str]  # the keys that all steps spell
    partial_keys: frozenset[str]  # the keys that some of the steps spell, in order
    declared_steps: PathSteps | None  # the names so far, if a declared path starts with them
    is_overlapping: bool
    is_contained: bool = False
    expects_list: bool = False


_CONTAINED = _State(frozenset(), frozenset(), None, is_overlapping=True, is_contained=True)
_UNMATCHED = _State(frozenset(), frozenset(), None, is_overlapping=False)


def get_hidden_placeholder(steps: PathSteps, value: Any) -> str:
    return REDACTED


class SensitivePaths:
    """Matching ignores case, separators, nesting and list indexes, also in header names.

    `E-Mail` matches `email`, and both `items.0.card` and `items_0_card` match `items[].card`.

    With `declared_columns`, a path that is not among them also matches in an unexpected shape: with additional steps
    (`payload.email`), as a flattened member of an object (`user_name` for `user`), or as an object in place of a list.
    """

    def __init__(self, paths: Iterable[Path] = (), declared_columns: Mapping[Path, Column] | None = None) -> None:
        self.paths = tuple(dict.fromkeys(paths))
        self.contains_key = KEY_PATH in self.paths
        self._header_keys = {_normalize_segment(str(path.steps[1])) for path in self.paths if _is_header(path)}
        self._keys: set[str] = set()
        self._ancestor_keys: set[str] = set()
        self._container_keys: set[str] = set()  # of the sensitive fields that may have members
        self._list_keys: set[str] = set()  # of the lists that contain a sensitive field
        value_paths = [path for path in self.paths if not path.is_envelope]
        for path in sorted(value_paths, key=lambda path: len(path.text)):  # ancestors first
            self._add_path(path, declared_columns)
        self._key_prefixes = {key[:length] for key in self._keys for length in range(len(key) + 1)}
        self._declared_columns = declared_columns or {}
        self._declared_prefixes = {steps for path in self._declared_columns for steps in _iter_name_prefixes(path)}
        self._leaf_name_pattern = _compile_leaf_name_pattern(value_paths)
        self.has_value_paths = bool(value_paths)
        root_keys = frozenset([""])
        partial_keys = frozenset() if declared_columns is None else root_keys
        self._root = _State(root_keys, partial_keys, (), is_overlapping=self.has_value_paths)
        self._transitions: dict[_State, dict[str, _State]] = {}
        self._transition_count = 0
        self._match_path = lru_cache(_MAX_CACHED_PATHS)(self._compute_path_state)
        self.contains_header = lru_cache(_MAX_CACHED_PATHS)(self._match_header_name)

    def contains_path(self, path: Path) -> bool:
        """Whether `path` is a sensitive field or a descendant of one."""
        return self._match_path(path).is_contained

    def is_overlapping(self, path: Path) -> bool:
        """Also true for an ancestor of a sensitive field, which may arrive as a string that contains the field."""
        return self._match_path(path).is_overlapping

    def is_overlapping_exactly(self, path: Path) -> bool:
        """Like `is_overlapping`, with names compared as written."""
        return any(
            sensitive.is_prefix_of(candidate) or candidate.is_prefix_of(sensitive)
            for candidate in _add_flat_paths([path])
            for sensitive in _add_flat_paths(self.paths)
        )

    def is_embedded_in(self, value: Any) -> bool:
        """Whether `value` is serialized data, such as JSON or a query string, that names a sensitive field."""
        if type(text := value) is not str:
            return type(value) is bytes and self.is_embedded_in(value.decode(errors="replace"))
        if "%" in text:
            text = unquote(text)
        if not (":" in text or "=" in text or ">" in text or '"' in text):
            return False
        if not (self.has_value_paths and self._leaf_name_pattern.search(text)):
            return False
        state = self._root._replace(partial_keys=self._root.keys, declared_steps=None)
        for match in _SPACED_NAME_PATTERN.finditer(_ENTRY_NAME_PATTERN.sub(r'"\1":', text)):
            words = match[1].split()  # in prose, it is unknown where the name starts
            for word_count in range(1, min(len(words), _MAX_NAME_WORDS) + 1):
                if (state := self._advance_state(state, " ".join(words[-word_count:]))).is_contained:
                    return True
                state = state._replace(expects_list=False)  # the text's structure is not parsed
        return False

    def count_visible_steps(self, steps: PathSteps) -> int:
        """Count the steps up to and including the first sensitive field, whose member names may be data."""
        state = self._root
        for step_count, step in enumerate(steps):
            if state.is_contained or (state.expects_list and step is not LIST_WILDCARD):
                return step_count
            state = self._advance_state(state, step)
        return len(steps)

    def find_sensitive_values(self, document: Any) -> tuple[list[Any], list[Any]]:
        """Return the sensitive scalars of `document`, and the member names of its sensitive objects."""
        values, member_names = [], list[Any]()
        containers = [(self._root, document)] if self.has_value_paths and isinstance(document, _CONTAINERS) else []
        for state, node in containers:  # the list grows during iteration
            if isinstance(node, dict) and (state.is_contained or state.expects_list):
                member_names += node
            children = node.values() if isinstance(node, dict) else node
            for child_state, child in zip(self._list_child_states(state, node), children, strict=True):
                if isinstance(child, _CONTAINERS):
                    containers.append((child_state, child))
                elif child is not None and (child_state.is_overlapping or self.is_embedded_in(child)):
                    values.append(child)
        return values, member_names

    def mask_document(
        self,
        document: Document,
        placeholder: PlaceholderFunction = get_hidden_placeholder,
        is_copy: ValuePredicate = lambda value: False,
    ) -> Document:
        """Replace the sensitive values, and the scalars and objects with a value or member name that `is_copy`."""
        if not self.paths:
            return document
        masked: Document = self._mask_value(document, (), self._root, placeholder, is_copy)
        return masked

    def _add_path(self, path: Path, declared_columns: Mapping[Path, Column] | None) -> None:
        keys, is_contained = frozenset([""]), False
        for step in path.steps:
            if step is LIST_WILDCARD:
                self._list_keys |= set() if declared_columns is None else keys
                continue
            for segment in _split_segments(step):
                keys = _append_segment(keys, segment)
                self._ancestor_keys |= keys
                # With both `a` and `a.b.c` sensitive, `a_b` is the flattened name of a sensitive object.
                if is_contained := is_contained or bool(keys & self._keys):
                    self._keys |= keys
        self._keys |= keys
        column = (declared_columns or {}).get(path)
        if column is None or column.type.name in _CONTAINER_TYPE_NAMES:
            self._container_keys |= keys

    def _match_header_name(self, name: str) -> bool:
        if _normalize_segment(name) in self._header_keys:
            return True
        # A producer may repeat the field `ssn` as the header `X-SSN`.
        state = self._root._replace(keys=frozenset(), declared_steps=None)
        is_declared = get_header_path(name) in self._declared_columns
        return not is_declared and self._advance_state(state, name.replace("-", ".")).is_contained

    def _compute_path_state(self, path: Path) -> _State:
        if path.is_envelope:
            is_contained = self.contains_header(str(path.steps[1])) if _is_header(path) else path in self.paths
            return _CONTAINED if is_contained else _UNMATCHED
        return reduce(self._advance_state, path.steps, self._root)

    def _advance_state(self, state: _State, name: str | None) -> _State:
        if name is LIST_WILDCARD:
            return state._replace(expects_list=False) if state.expects_list else state
        if state.is_contained or state.expects_list:
            return _CONTAINED
        if (next_state := self._transitions.get(state, {}).get(name)) is None:
            next_state = self._match_name(state, name)
            # Names come from records, so the cache is bounded in both dimensions.
            if self._transition_count < _MAX_CACHE_ENTRIES and len(name) <= _MAX_CACHED_NAME_CHARACTERS:
                self._transitions.setdefault(state, {})[name] = next_state
                self._transition_count += 1
        return next_state

    def _match_name(self, state: _State, name: str) -> _State:
        declared_steps = None if state.declared_steps is None else (*state.declared_steps, name)
        is_declared = declared_steps in self._declared_prefixes
        keys, partial_keys, matched_keys = state.keys, state.partial_keys, frozenset[str]()
        for segment in _split_segments(name):
            keys = matched_keys = _append_segment(keys, segment) & self._key_prefixes
            extended_keys = _append_segment(partial_keys, segment) & self._key_prefixes
            if not is_declared:
                matched_keys |= extended_keys
            if matched_keys & self._keys or (not is_declared and self._is_flattened_member(partial_keys, segment)):
                return _CONTAINED
            partial_keys |= extended_keys - self._keys
        return _State(
            keys,
            partial_keys,
            declared_steps if is_declared else None,
            is_overlapping=bool(matched_keys & self._ancestor_keys),
            expects_list=bool(matched_keys & self._list_keys) and not name.rstrip("]")[-1:].isdigit(),
        )

    def _is_flattened_member(self, keys: frozenset[str], segment: str) -> bool:
        boundaries = _WORD_BOUNDARY_PATTERN.finditer(segment[:_MAX_CACHED_NAME_CHARACTERS])
        return any(_append_segment(keys, segment[: match.start()]) & self._container_keys for match in boundaries)

    def _list_child_states(self, state: _State, node: dict[Any, Any] | list[Any]) -> list[_State]:
        """The value of an entry, `[NAME, value]` or `{"key": NAME, "value": value}`, is matched as the member NAME."""
        if isinstance(node, list):
            element_state = self._advance_state(state, LIST_WILDCARD)
            if len(node) == 2 and type(node[0]) is str and not state.is_overlapping:
                return [element_state, self._advance_state(element_state, node[0])]
            return [element_state] * len(node)
        cached_states = self._transitions.get(state, {})
        states = [cached_states.get(name) or self._advance_state(state, str(name)) for name in node]
        if "value" in node and type(entry_name := node.get("key", node.get("name"))) is str:
            index = list(node).index("value")
            if not states[index].is_overlapping:
                states[index] = self._advance_state(state, entry_name)
        return states

    def _mask_value(
        self, value: Any, steps: PathSteps, state: _State, placeholder: PlaceholderFunction, is_copy: ValuePredicate
    ) -> Any:
        # Plain loops use one stack frame per level, so that the deepest valid document fits.
        if isinstance(value, list):
            items = []
            for item, item_state in zip(value, self._list_child_states(state, value), strict=True):
                items.append(self._mask_value(item, (*steps, LIST_WILDCARD), item_state, placeholder, is_copy))
            return items
        if not isinstance(value, dict):
            is_hidden = value is not None and (state.is_overlapping or self.is_embedded_in(value) or is_copy(value))
            return placeholder(steps, value) if is_hidden else value
        hidden_names = {name for name in value if self.is_embedded_in(name) or is_copy(name)}
        if state.is_contained or state.expects_list or (steps and hidden_names):
            return placeholder(steps, value)
        members = {}
        for (name, member), member_state in zip(value.items(), self._list_child_states(state, value), strict=True):
            if name in hidden_names and member_state.declared_steps is None:
                members[REDACTED] = REDACTED
            else:
                members[name] = self._mask_value(member, (*steps, name), member_state, placeholder, is_copy)
        return members


def get_header_path(name: str) -> Path:
    return Path(("headers", name), is_envelope=True)


def _is_header(path: Path) -> bool:
    return path.is_envelope and len(path.steps) > 1


def _add_flat_paths(paths: Iterable[Path]) -> list[Path]:
    return [variant for path in paths for variant in (path, path.flat_name and Path((path.flat_name,))) if variant]


def _iter_name_prefixes(path: Path) -> Iterator[PathSteps]:
    for variant in [] if path.is_envelope else _add_flat_paths([path]):
        names = tuple(step for step in variant.steps if step is not LIST_WILDCARD)
        yield from (names[:length] for length in range(1, len(names) + 1))


def _compile_leaf_name_pattern(paths: Iterable[Path]) -> re.Pattern[str]:
    """A fast test with false positives: text can name a sensitive field only if it has the last name of its path."""
    names = (step for path in paths for step in [step for step in path.steps if step is not LIST_WILDCARD][-1:])
    letters = {"".join(filter(str.isalpha, name)) for name in names}
    return re.compile("|".join(r"[\W\d_]*+".join(map(re.escape, name)) for name in sorted(letters)), re.IGNORECASE)


def _split_segments(name: str) -> list[str]:
    return [segment for segment in _SEGMENT_SEPARATOR_PATTERN.split(name) if segment] or [name]


def _normalize_segment(segment: str) -> str:
    return _PUNCTUATION_PATTERN.sub("", normalize_name(segment))


def _append_segment(keys: frozenset[str], segment: str) -> frozenset[str]:
    """Append `segment` with and without possible indexes, since `address_1` may be `address[1]` or `address1`."""
    if not keys:
        return keys
    suffix = _normalize_segment(segment)
    appended_keys = {(key or ".") + suffix for key in keys}  # only the root has an empty key
    if _INDEX_PATTERN.search(f".{segment}"):
        root_suffix, suffix = (_normalize_segment(_INDEX_PATTERN.sub("", text)) for text in (segment, f".{segment}"))
        appended_keys.update(key + suffix if key else f".{root_suffix}" for key in keys)
    return frozenset(appended_keys)
