"""The schema of a Parquet file, as a tree in which each list and map has one layout."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from streamdq.formats.parquet.thrift import Selection

type Element = dict[int, Any]  # a SchemaElement

# Field ids and enum values in parquet.thrift.
_TYPE, _TYPE_LENGTH, _REPETITION, _NAME, _NUM_CHILDREN, _CONVERTED_TYPE, _SCALE, _LOGICAL_TYPE = 1, 2, 3, 4, 5, 6, 7, 10
BOOLEAN, INT32, INT64, INT96, FLOAT, DOUBLE, BYTE_ARRAY, FIXED_LEN_BYTE_ARRAY = range(8)
_REQUIRED, _OPTIONAL, _REPEATED = range(3)
_UTF8, _LIST, _UINT_32, _UINT_64 = 0, 3, 13, 14
_LOGICAL_TYPE_NAMES = {
    **{1: "string", 2: "map", 3: "list", 4: "string", 5: "decimal", 6: "date", 7: "time", 8: "timestamp"},
    **{10: "integer", 12: "string", 14: "uuid", 15: "float16", 16: "variant"},
}
_CONVERTED_TYPE_NAMES = {
    **{0: "string", 1: "map", 2: "map", 3: "list", 4: "string", 5: "decimal", 6: "date", 7: "time", 8: "time"},
    **{9: "timestamp", 10: "timestamp", 13: "unsigned", 14: "unsigned", 19: "string", 21: "interval"},
}
_TICK_NS_BY_UNIT = {1: 10**6, 2: 10**3, 3: 1}
_TICK_NS_BY_CONVERTED_TYPE = {7: 10**6, 8: 10**3, 9: 10**6, 10: 10**3}
_PHYSICAL_TYPES = {
    "string": (BYTE_ARRAY,),
    "decimal": (INT32, INT64, BYTE_ARRAY, FIXED_LEN_BYTE_ARRAY),
    "date": (INT32,),
    "time": (INT32, INT64),
    "timestamp": (INT64,),
    "unsigned": (INT32, INT64),
}
_FIXED_LENGTHS = {"uuid": 16, "float16": 2, "interval": 12}
_INT96_BYTES = 12

ELEMENT_SELECTION: Selection = {field_id: {} for field_id in range(_TYPE, _SCALE + 1)} | {
    _LOGICAL_TYPE: {type_id: {1: {}, 2: {unit: {} for unit in _TICK_NS_BY_UNIT}} for type_id in _LOGICAL_TYPE_NAMES}
}


@dataclass
class Node:
    """A leaf, a struct, a list of its one child, or a map, whose one child is the struct of a key and a value."""

    name: str
    is_optional: bool
    logical_type: str | None = None  # None for a leaf that is read as its physical type
    children: list[Node] = field(default_factory=list)
    is_repeated: bool = False  # a list that is stored as a repeated field, without a group around it
    physical_type: int | None = None  # of a leaf
    type_length: int | None = None
    scale: int = 0  # of a decimal
    tick_ns: int = 1  # of a time, a timestamp or a duration
    is_utc: bool = True  # of a timestamp

    @property
    def stored_type(self) -> int | None:
        """The physical type to decode. INT96 is read as bytes, because Polars limits it to the years 1677 to 2262."""
        return FIXED_LEN_BYTE_ARRAY if self.physical_type == INT96 else self.physical_type

    def iter_nodes(self) -> Iterator[Node]:
        yield self
        for child in self.children:
            yield from child.iter_nodes()

    def list_leaves(self) -> list[Node]:
        """Return the leaves in the order of their column chunks."""
        return [node for node in self.iter_nodes() if node.physical_type is not None]


def parse_columns(elements: list[Element]) -> list[Node]:
    """Return the top-level columns of the flattened schema `elements`."""
    remaining_elements = iter(elements[1:])
    return [_parse_field(remaining_elements) for _ in range(elements[0].get(_NUM_CHILDREN, 0))]


def build_storage_elements(columns: list[Node]) -> list[Element]:
    """Return a flattened schema with the levels of `columns`, and only strings, lists and unsigned integers annotated.

    Each field is named by its index, because Polars would expand `*` or `^...$` as a pattern.
    """
    elements: list[Element] = [{_NAME: b"schema", _NUM_CHILDREN: len(columns)}]
    for index, column in enumerate(columns):
        elements += _iter_storage_elements(column, str(index))
    return elements


def _parse_field(elements: Iterator[Element]) -> Node:
    """Consume the elements of one field."""
    if (element := next(elements, None)) is None:
        raise ValueError("its schema has fewer fields than it declares")
    node = Node(element[_NAME].decode(errors="replace"), element.get(_REPETITION) == _OPTIONAL)
    _apply_annotation(node, element)
    node.children = [_parse_field(elements) for _ in range(element.get(_NUM_CHILDREN, 0))]
    if not node.children and _TYPE in element:
        _apply_physical_type(node, element)
    elif node.logical_type in ("list", "map") and len(node.children) == 1 and node.children[0].is_repeated:
        [item] = node.children[0].children
        if node.logical_type == "list":
            node.children = [_get_list_element(node, item)]
        elif item.logical_type == "struct" and len(item.children) in (1, 2):
            node.children = [item]
        else:
            node.logical_type = "struct"
    elif node.logical_type != "variant":
        node.logical_type = "struct"
    if element.get(_REPETITION) == _REPEATED:
        return Node(node.name, False, "list", [node], is_repeated=True)
    return node


def _get_list_element(list_node: Node, item: Node) -> Node:
    """Apply the specification's compatibility rules: in a two-level list, the repeated field `item` is the element."""
    is_wrapper = item.logical_type == "struct" and len(item.children) == 1 and not item.children[0].is_repeated
    return item.children[0] if is_wrapper and item.name not in ("array", f"{list_node.name}_tuple") else item


def _apply_annotation(node: Node, element: Element) -> None:
    """Read the logical type or, in an older file, the converted type. Writers may store both."""
    if not element.get(_LOGICAL_TYPE):
        node.logical_type = _CONVERTED_TYPE_NAMES.get(element.get(_CONVERTED_TYPE, -1))
        node.tick_ns = _TICK_NS_BY_CONVERTED_TYPE.get(element.get(_CONVERTED_TYPE, -1), 1)
        node.scale = element.get(_SCALE, 0)
        return
    type_id, parameters = next(iter(element[_LOGICAL_TYPE].items()))
    node.logical_type = _LOGICAL_TYPE_NAMES[type_id]
    match node.logical_type, parameters:
        case "decimal", {1: scale}:
            node.scale = scale
        case "time" | "timestamp", {1: is_utc, 2: unit} if unit:
            node.is_utc, node.tick_ns = is_utc, _TICK_NS_BY_UNIT[next(iter(unit))]
        case "integer", {2: False}:
            node.logical_type = "unsigned"
        case "time" | "timestamp" | "integer", _:
            node.logical_type = None


def _apply_physical_type(node: Node, element: Element) -> None:
    """Also discard a logical type that does not apply to the physical type."""
    node.physical_type = element[_TYPE]
    node.type_length = element.get(_TYPE_LENGTH) if node.physical_type == FIXED_LEN_BYTE_ARRAY else None
    if node.physical_type == INT96:
        node.logical_type, node.type_length = "int96", _INT96_BYTES
    elif node.logical_type in _FIXED_LENGTHS:
        node.logical_type = node.logical_type if node.type_length == _FIXED_LENGTHS[node.logical_type] else None
    elif node.physical_type not in _PHYSICAL_TYPES.get(node.logical_type or "", ()):
        node.logical_type = None


def _iter_storage_elements(node: Node, name: str) -> Iterator[Element]:
    element: Element = {_REPETITION: _OPTIONAL if node.is_optional else _REQUIRED, _NAME: name.encode()}
    if node.physical_type is not None:
        converted_types = {"string": _UTF8, "unsigned": _UINT_32 if node.physical_type == INT32 else _UINT_64}
        converted_type = converted_types.get(node.logical_type or "")
        yield {_TYPE: node.stored_type, _TYPE_LENGTH: node.type_length, **element, _CONVERTED_TYPE: converted_type}
    elif node.logical_type in ("list", "map"):
        yield element | {_NUM_CHILDREN: 1, _CONVERTED_TYPE: _LIST}
        yield {_REPETITION: _REPEATED, _NAME: b"list", _NUM_CHILDREN: 1}
        yield from _iter_storage_elements(node.children[0], "element")
    else:
        yield element | {_NUM_CHILDREN: len(node.children)}
        for index, child in enumerate(node.children):
            yield from _iter_storage_elements(child, str(index))
