"""Loads a YAML file, and maps a configuration error to its line number."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path
from typing import Any, override

from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.scanner import Scanner

from streamdq.core.decimals import parse_number
from streamdq.core.errors import ConfigError, FileError
from streamdq.core.settings import prefix_config_errors
from streamdq.infra.files import read_bytes
from streamdq.infra.interpolation import interpolate_variables

MAX_FILE_BYTES = 1_000_000
MAX_VALUES = 200_000  # with aliases expanded
MAX_CHARACTERS = 10_000_000  # likewise
MAX_DEPTH = 64
MAX_DIGITS = 1000

type KeyPath = tuple[str | int, ...]


class _Constructor(SafeConstructor):
    """Leaves dates as text: the field's type decides whether one is a timestamp or a string."""

    @override
    def construct_object(self, node: Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except ValueError, LookupError:  # from converting a scalar; it has no line number, and may quote a secret
            problem = f"the value cannot be read as {str(node.tag).rpartition(':')[2]}"
            raise MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None

    def construct_exact_float(self, node: ScalarNode) -> Any:
        """Return a Decimal if a float would change the value."""
        number = parse_number(self.construct_scalar(node).replace("_", ""))
        return number if isinstance(number, Decimal) else self.construct_yaml_float(node)


_Constructor.add_constructor("tag:yaml.org,2002:float", _Constructor.construct_exact_float)
_Constructor.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)


class _Scanner(Scanner):
    @override
    def scan_flow_scalar_non_spaces(self, double: bool, start_mark: Any) -> Any:
        try:
            return super().scan_flow_scalar_non_spaces(double, start_mark)
        except ValueError, OverflowError:  # from `chr`
            raise MarkedYAMLError(
                problem="a \\U escape is outside the Unicode range", problem_mark=start_mark
            ) from None


class YamlFile:
    """A parsed file. `data` has `${NAME}` interpolated."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._root, raw_data = _parse_yaml(path)
        with translate_config_errors(self):
            self.data = _interpolate_data(raw_data)

    def format_location(self, key_path: KeyPath) -> str:
        return f"{self.path}:{_find_line_number(self._root, key_path)}"

    def build_error(self, cause: str, key_path: KeyPath) -> FileError:
        keys = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in key_path).removeprefix(".")
        return FileError(self.path, f"{keys}: {cause}" if keys else cause, _find_line_number(self._root, key_path))

    def find_unquoted_items(self, key_path: KeyPath) -> list[str]:
        """Return the unquoted items of the list at `key_path`, as written."""
        node = self._root
        for key in key_path:
            # A mapping's own keys follow those that it merges.
            children = {_merge_surrogate_pairs(name.value): value for name, value in node.value}
            node = children[str(key)]
        return [item.value for item in node.value if isinstance(item, ScalarNode) and not item.style]


@contextmanager
def translate_config_errors(file: YamlFile) -> Iterator[None]:
    """Convert a `ConfigError` raised in the block to a `FileError` with the line number in `file`."""
    try:
        with prefix_config_errors():
            yield
    except ConfigError as error:
        raise file.build_error(str(error), error.key_path) from None
    except OSError as error:  # on a referenced file
        raise FileError(file.path, str(error)) from None


@contextmanager
def open_yaml_file(path: Path) -> Iterator[Any]:
    """Yield the file's data. A `ConfigError` raised in the block becomes a `FileError` with the line number."""
    file = YamlFile(path)
    with translate_config_errors(file):
        yield file.data


def require_file(path: Path | None, *key_path: str | int) -> None:
    """Raise `ConfigError` at `key_path` if `path` is set and is not a file."""
    if path and not path.is_file():
        raise ConfigError(f"there is no file {path}", key_path)


def load_raw_yaml(path: Path) -> Any:
    """Return the file's data without interpolating `${NAME}`."""
    return _parse_yaml(path)[1]


def read_top_level_keys(path: Path) -> list[str]:
    data = load_raw_yaml(path)
    return list(map(str, data)) if isinstance(data, dict) else []


def _parse_yaml(path: Path) -> tuple[Node, Any]:
    yaml = YAML(typ="safe", pure=True)
    yaml.Scanner, yaml.Constructor, yaml.max_depth = _Scanner, _Constructor, MAX_DEPTH
    try:
        content = read_bytes(path, MAX_FILE_BYTES)
        with warnings.catch_warnings(action="ignore"):
            root = yaml.compose(content)
            if root is None:
                raise ValueError("the file is empty")
            for node in _iter_nodes(root):
                if isinstance(node, MappingNode):
                    node.value = [(_to_string_key(key), value) for key, value in node.value]
            return root, yaml.constructor.construct_document(root)
    except OSError as error:
        raise FileError(path, str(error.strerror)) from None
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        problem = re.sub(" with value .*", "", problem, flags=re.DOTALL)  # the value may be a secret
        if "\N{NO-BREAK SPACE}".encode() in content:
            problem += " (the file has no-break spaces, which YAML does not treat as spaces)"
        raise FileError(path, f"not valid YAML: {problem}", mark.line + 1 if mark else 1) from None
    except (ValueError, TypeError, OverflowError, LookupError, AssertionError, RecursionError) as error:
        raise FileError(path, str(error)) from None


def _to_string_key(key: Node) -> Node:
    """A key is a name, so `007`, `1.10` and `true` must keep their text instead of being parsed as values."""
    if not isinstance(key, ScalarNode):
        raise MarkedYAMLError(problem="a key must be a name, not a list or a mapping", problem_mark=key.start_mark)
    if key.tag == "tag:yaml.org,2002:merge":
        return key
    return ScalarNode("tag:yaml.org,2002:str", key.value, key.start_mark, key.end_mark)


def _iter_nodes(root: Node) -> Iterator[Node]:
    """Yield every node, enforcing the limits: aliases can be recursive, or expand to billions of values."""
    level_nodes, node_count, character_count = [root], 0, 0
    for _ in range(MAX_DEPTH):
        yield from level_nodes
        child_nodes: list[Node] = []
        for node in level_nodes:
            if isinstance(node, MappingNode):
                child_nodes += [child for pair in node.value for child in pair]
            elif isinstance(node, SequenceNode):
                child_nodes += node.value
            elif (character_count := character_count + len(node.value)) > MAX_CHARACTERS:
                raise ValueError(f"more than {MAX_CHARACTERS:,} characters with aliases expanded")
            if node_count + len(child_nodes) > MAX_VALUES:
                raise ValueError(f"more than {MAX_VALUES:,} values")
        if not child_nodes:
            return
        level_nodes, node_count = child_nodes, node_count + len(child_nodes)
    raise ValueError(f"nested more than {MAX_DEPTH} deep")


def _interpolate_data(data: Any) -> Any:
    """Replace `${NAME}` after parsing, so that a secret cannot change the file's structure. `$${NAME}` is literal."""
    if isinstance(data, str):
        return _merge_surrogate_pairs(interpolate_variables(data))
    if isinstance(data, int) and data.bit_length() > MAX_DIGITS * 3.33:  # Python refuses to print far longer ones
        raise ConfigError(f"a number has more than {MAX_DIGITS:,} digits")
    if isinstance(data, set | tuple):
        raise ConfigError("must be a plain list or mapping, with no !!tag")
    if not isinstance(data, dict | list):
        return data
    interpolated = {}
    for key, value in data.items() if isinstance(data, dict) else enumerate(data):
        name = _merge_surrogate_pairs(str(key)) if isinstance(data, dict) else key
        with prefix_config_errors(name):
            interpolated[name] = _interpolate_data(value)
    return interpolated if isinstance(data, dict) else list(interpolated.values())


def _merge_surrogate_pairs(text: str) -> str:
    """Join the two escapes that JSON writes for a character such as an emoji."""
    try:
        return text.encode("utf-16", "surrogatepass").decode("utf-16")
    except UnicodeError:
        raise ConfigError("contains text that is not valid Unicode") from None


def _find_line_number(node: Node, key_path: KeyPath) -> int:
    line_index: int = node.start_mark.line
    for key in key_path:
        if isinstance(node, MappingNode):
            pairs = [(name, value) for name, value in node.value if name.value == str(key)]
        else:
            pairs = [(item, item) for item in node.value][key : key + 1] if isinstance(key, int) else []
        if not pairs or not isinstance(pairs[0][0], Node):
            break
        line_index, node = pairs[0][0].start_mark.line, pairs[0][1]
    return line_index + 1
