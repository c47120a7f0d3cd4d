"""Type-checks a parsed expression, by calling the builder of each operation."""

from collections.abc import Mapping, Sequence

from streamdq.core.errors import ConfigError
from streamdq.core.paths import Path
from streamdq.core.sql.fields import build_field, resolve_column
from streamdq.core.sql.functions import FUNCTIONS_BY_NAME
from streamdq.core.sql.functions.casts import FLOAT_TYPE_NAMES
from streamdq.core.sql.nodes import Constant, Field, Node
from streamdq.core.sql.parser import FieldName, Operation, Syntax
from streamdq.core.sql.vectors import TEXT, SqlType
from streamdq.core.table import Column

MAX_TEXT_GROWTH = 1000  # how many times longer than a field the text computed from it can be
_TYPICAL_FIELD_CHARACTERS = 100  # a text constant counts as that fraction of a field
_EQUALITY_OPERATIONS = ("=", "<>", "<=>", "in", "nullif")


class Compiler:
    """Compiles one expression. With `is_exact`, `number` fields and casts to floats give exact decimals."""

    def __init__(self, declared_columns: Mapping[Path, Column], *, is_exact: bool) -> None:
        self._declared_columns, self._is_exact = declared_columns, is_exact
        self._nodes: dict[Syntax, Node] = {}  # `case x when` shares its subject
        self._text_growths: dict[Syntax, float] = {}
        self.fields: dict[Column, Field] = {}
        self.equalities: list[tuple[Field, Constant]] = []  # each test of a field for equality with a literal

    def compile_syntax(self, syntax: Syntax) -> Node:
        if isinstance(syntax, Constant):
            return syntax
        if isinstance(syntax, FieldName):
            column = resolve_column(syntax.text, self._declared_columns)
            return self.fields.setdefault(column, build_field(column, is_exact=self._is_exact))
        if syntax not in self._nodes:
            self._nodes[syntax] = self._compile_operation(syntax, list(map(self.compile_syntax, syntax.operands)))
        return self._nodes[syntax]

    def _compile_operation(self, operation: Operation, operands: list[Node]) -> Node:
        name = operation.name
        self._check_text_growth(operation, operands)
        match operands:
            case [_, Constant(value=type_name)] if self._is_exact and name in ("cast", "try_cast"):
                operands[1] = Constant(TEXT, "decimal" if type_name in FLOAT_TYPE_NAMES else type_name)
            case [Constant(type=SqlType.NULL), _] | [_, Constant(type=SqlType.NULL)] if name in ("=", "<>"):
                raise ConfigError(
                    "SQL: a comparison with null is never true or false; write 'is null' or 'is not null'"
                )
            case [Field() as field, *others] if name in _EQUALITY_OPERATIONS:
                self.equalities += [(field, other) for other in others if isinstance(other, Constant)]
            case [Constant() as literal, Field() as field] if name in _EQUALITY_OPERATIONS:
                self.equalities.append((field, literal))
        return FUNCTIONS_BY_NAME[name].build(name, operands)

    def _check_text_growth(self, operation: Operation, operands: Sequence[Node]) -> None:
        """Refuse nested calls of `replace` and `concat_ws` whose result could exhaust memory."""
        growths = [self._get_text_growth(*pair) for pair in zip(operation.operands, operands, strict=True)]
        match operation.name, operands:
            case "replace", [_, Constant(value=str(old)), Constant(value=str(new))]:
                growth = growths[0] * max(1, len(new) / (len(old) or len(new) or 1))
            case "concat_ws", [_, *parts]:
                growth = growths[0] * len(parts) + sum(growths[1:])
            case "||" | "concat", _:
                growth = sum(growths)
            case _:
                growth = max([1, *growths])
        if growth > MAX_TEXT_GROWTH:
            raise ConfigError(f"SQL could make a text over {MAX_TEXT_GROWTH} times as long as the record's")
        self._text_growths[operation] = growth

    def _get_text_growth(self, syntax: Syntax, node: Node) -> float:
        if isinstance(node, Constant) and isinstance(node.value, str):
            return len(node.value) / _TYPICAL_FIELD_CHARACTERS
        return self._text_growths.get(syntax, 1) if node.type is TEXT else 1
