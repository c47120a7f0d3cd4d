"""How a function is declared, and how its arguments select one of its signatures."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from streamdq.core.errors import ConfigError
from streamdq.core.sql.conversions import compute_conversion_cost, convert_node
from streamdq.core.sql.nodes import Constant, Kernel, Node, build_kernel_call, find_common_unit
from streamdq.core.sql.vectors import BOOLEAN, INTERVAL, NUMERIC_TYPES, TEXT, TIMESTAMP, SqlType

type Builder = Callable[[str, Sequence[Node]], Node]  # type-checks a call, given the function's name and arguments


@dataclass(frozen=True)
class Function:
    """A function or an operator. The manual lists those that have `usage`."""

    names: str  # separated by spaces
    build: Builder
    usage: str = ""
    help: str = ""


class ConstantParameter(NamedTuple):
    """A parameter that cannot come from the record. The kernel receives `prepare(value)` instead of a column."""

    type: SqlType
    noun: str
    prepare: Callable[[Any], Any] = lambda value: value  # may raise `ConfigError`


# The parameters, with constants last; the result type; and the kernel.
type Overload = tuple[tuple[SqlType | ConstantParameter, ...], SqlType, Kernel]


def create_builder(*overloads: Overload) -> Builder:
    """Return a builder that applies the overload with the cheapest conversions, or the first of those that tie."""
    overloads_by_signature = {
        tuple(parameter if isinstance(parameter, SqlType) else parameter.type for parameter in overload[0]): overload
        for overload in overloads
    }

    def build_overload_call(name: str, arguments: Sequence[Node]) -> Node:
        check_argument_count(name, arguments, {len(signature) for signature in overloads_by_signature})
        signatures = [signature for signature in overloads_by_signature if len(signature) == len(arguments)]
        signature, arguments = convert_arguments(name, arguments, signatures)
        parameters, result_type, kernel = overloads_by_signature[signature]
        columns, constants = [], []
        for parameter, argument in zip(parameters, arguments, strict=True):
            if isinstance(parameter, SqlType):
                columns.append(argument)
            elif not isinstance(argument, Constant):
                raise ConfigError(f"SQL: {parameter.noun} must be a constant, not a field")
            elif argument.value is None:
                return Constant(result_type, None)
            else:
                constants.append(parameter.prepare(argument.value))
        return build_kernel_call(result_type, lambda *values: kernel(*values, *constants), columns)

    return build_overload_call


def check_argument_count(name: str, arguments: Sequence[Node], allowed_counts: Iterable[int]) -> None:
    if len(arguments) not in (counts := sorted(allowed_counts)):
        expected = " or ".join(map(str, counts))
        raise ConfigError(f"SQL: {name} takes {expected} argument{'s' * (counts != [1])}, not {len(arguments)}")


def convert_arguments(
    name: str, arguments: Sequence[Node], signatures: Iterable[tuple[SqlType, ...]]
) -> tuple[tuple[SqlType, ...], list[Node]]:
    """Return the signature with the cheapest conversions, and the converted arguments."""
    total_costs: dict[tuple[SqlType, ...], int] = {}
    # Text is parsed to see whether it converts, so a signature that needs no conversion is tried first.
    for signature in sorted(signatures, key=lambda types: types != tuple(node.type for node in arguments)):
        total_cost = 0
        for argument, target in zip(arguments, signature, strict=True):
            if (cost := compute_conversion_cost(argument, target, arguments)) is None:
                break
            total_cost += cost
        else:
            total_costs[signature] = total_cost
            if not total_cost:
                break
    if not total_costs:
        raise _build_type_error(name, arguments)
    signature, unit = min(total_costs, key=total_costs.__getitem__), find_common_unit(arguments)
    return signature, [convert_node(node, target, unit) for node, target in zip(arguments, signature, strict=True)]


def convert_to_common_type(name: str, arguments: Sequence[Node], types: Iterable[SqlType]) -> list[Node]:
    if not arguments:
        raise ConfigError(f"SQL: {name} takes at least 1 argument")
    return convert_arguments(name, arguments, [(sql_type,) * len(arguments) for sql_type in types])[1]


def _build_type_error(name: str, arguments: Sequence[Node]) -> ConfigError:
    nouns = [
        f"'{node.value}'" if isinstance(node, Constant) and node.type is TEXT else node.type.value for node in arguments
    ]
    nouns = list(dict.fromkeys(nouns))[:4] if len(nouns) > 3 else nouns
    types = {node.type for node in arguments}
    hint = ""
    if types & {TIMESTAMP, INTERVAL} and types & set(NUMERIC_TYPES) and not name.isidentifier():
        hint = "; a number has no unit here, so write a time as '2026-01-01T00:00:00Z' or interval '5 seconds'"
    elif name in ("and", "or", "not", "case", "if") and types - {BOOLEAN}:
        hint = "; a condition must be true or false, as 'price > 0' and 'app is not null' are"
    elif name == "+" and TEXT in types:
        hint = "; join text with ||, or convert it with cast(... as decimal)"
    elif any(node.type is TEXT and not isinstance(node, Constant) for node in arguments):
        hint = "; convert the text with cast(... as TYPE), or put the other value in 'quotes'"
    if name in ("=", "<>", "<", "<=", ">", ">="):
        return ConfigError(f"SQL cannot compare {' with '.join(nouns)}{hint}")
    return ConfigError(f"SQL cannot apply '{name}' to {' and '.join(nouns)}{hint}")
