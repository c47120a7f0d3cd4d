"""Functions on text. Positions count code points from 1."""

import operator
import re
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import polars as pl

from streamdq.core.errors import ConfigError
from streamdq.core.patterns import check_pattern
from streamdq.core.sql.conversions import convert_node
from streamdq.core.sql.nodes import Constant, Node, PartialResult, build_call, build_kernel_call, combine_masks
from streamdq.core.sql.overloads import (
    Builder,
    ConstantParameter,
    Function,
    Overload,
    check_argument_count,
    convert_to_common_type,
    create_builder,
)
from streamdq.core.sql.rationals import Rationals
from streamdq.core.sql.vectors import BOOLEAN, DECIMAL, INTEGER, NO_ROWS, NUMBER, TEXT, Vector, map_rows, select_vector

_MAX_POSITION = 2**30  # above the length of any text


def _select_series(build: Callable[..., pl.Expr], *arguments: pl.Series | Rationals) -> pl.Series:
    """Evaluate a Polars expression, which broadcasts an argument of one element."""
    all_series = [pl.Series(arg.to_int64(_MAX_POSITION)) if isinstance(arg, Rationals) else arg for arg in arguments]
    return pl.select(build(*map(pl.lit, all_series))).to_series()


def _take_substring(texts: pl.Series, start: Rationals, count: Rationals | None = None) -> PartialResult:
    """Positions before the first count towards `count`."""
    if count is not None:
        texts = _select_series(lambda text, end: text.str.head(end.clip(0)), texts, start + count - 1)
    tails = _select_series(lambda text, offset: text.str.slice(offset.clip(0)), texts, start - 1)
    return PartialResult(tails, NO_ROWS if count is None else count.numerators < 0)


def _split_texts(texts: pl.Series, separators: pl.Series, positions: Rationals) -> pl.Series:
    def get_part(text: str, separator: str, position: int) -> str | None:
        parts = text.split(separator) if separator else [text]
        if abs(position) > len(parts):
            return ""
        return parts[position - (position > 0)] if position else None

    return pl.Series(map_rows(get_part, texts, separators, positions.numerators), dtype=pl.String)


def _find_position(texts: pl.Series, parts: pl.Series) -> Rationals:
    return Rationals(np.array(map_rows(str.find, texts, parts), np.int64) + 1)


def _replace_text(texts: pl.Series, old: str, new: str) -> pl.Series:
    # Polars expands `$1` in the replacement even for a literal pattern, unless both are in lists.
    return texts.str.replace_many([old], [new]) if old else texts


def _translate_like_pattern(pattern: str, escape: str) -> str:
    if len(escape) > 1:
        raise ConfigError("SQL: the escape of a LIKE pattern must be one character")
    parts = []
    for token in re.findall(f"{re.escape(escape)}.|." if escape else ".", pattern, re.DOTALL):
        if token == escape:
            raise ConfigError(f"SQL: a LIKE pattern cannot end with its escape character; write {escape * 2} for it")
        parts.append({"%": ".*", "_": "."}.get(token) or pl.escape_regex(token[-1]))
    return rf"(?s)\A{''.join(parts)}\z"


def _create_match_builder(to_regex: Callable[[str, str], str], default_option: str) -> Builder:
    """`to_regex` takes the constant pattern, and the optional constant after it."""

    def build_match_call(name: str, arguments: Sequence[Node]) -> Node:
        check_argument_count(name, arguments, [2, 3])
        text, pattern, option, *_ = *convert_to_common_type(name, arguments, [TEXT]), Constant(TEXT, default_option)
        if not (isinstance(pattern, Constant) and isinstance(option, Constant)):
            raise ConfigError("SQL: a pattern must be a constant, not a field")
        if pattern.value is None or option.value is None:
            return Constant(BOOLEAN, None)
        check_pattern(regex := to_regex(str(pattern.value), str(option.value)))
        return build_kernel_call(BOOLEAN, lambda texts: texts.str.contains(regex).to_numpy(), [text])

    return build_match_call


def _build_concatenation(name: str, operands: Sequence[Node]) -> Node:
    return build_kernel_call(TEXT, operator.add, [convert_node(node, TEXT) for node in operands])


def _join_texts(separator: Vector, *parts: Vector) -> Vector:
    """Join the parts that are not null."""

    def append_part(joined: Vector, part: Vector) -> Vector:
        both = Vector(joined.values + separator.values + part.values, NO_ROWS, NO_ROWS)
        return select_vector(part.null_mask, joined, select_vector(joined.null_mask, part, both))

    joined = reduce(append_part, parts, Vector.from_scalar(TEXT, None))
    return Vector(joined.values, separator.null_mask, combine_masks([part.error_mask for part in (separator, *parts)]))


def _build_join(name: str, arguments: Sequence[Node]) -> Node:
    texts = convert_to_common_type(name, [convert_node(node, TEXT) for node in arguments], [TEXT])
    return build_call(TEXT, _join_texts, texts if name == "concat_ws" else [Constant(TEXT, ""), *texts])


def _create_text_overload(parameters: tuple[Any, ...], build: Callable[..., pl.Expr]) -> Overload:
    return parameters, TEXT, partial(_select_series, build)


def _create_trim_builder(method: str) -> Builder:
    def build_expression(text: pl.Expr, characters: pl.Expr | None = None) -> Any:
        return getattr(text.str, method)(characters)

    return create_builder(*(_create_text_overload((TEXT,) * count, build_expression) for count in (1, 2)))


def _create_affix_builder(build: Callable[[pl.Expr, pl.Expr], pl.Expr]) -> Builder:
    return create_builder(((TEXT, TEXT), BOOLEAN, lambda *texts: _select_series(build, *texts).to_numpy()))


def _create_position_builder(*overloads: Overload) -> Builder:
    """A position or a count that has a fraction, such as `length(s) / 2`, is rounded towards zero."""
    build = create_builder(*overloads)

    def truncate_number(node: Node) -> Node:
        if node.type not in (DECIMAL, NUMBER):
            return node
        return build_kernel_call(INTEGER, Rationals.round_to_zero, [convert_node(node, DECIMAL)])

    return lambda name, arguments: build(name, [*arguments[:1], *map(truncate_number, arguments[1:])])


_REPLACED_TEXT = ConstantParameter(TEXT, "a pattern or a replacement")

FUNCTIONS = (
    Function("||", _build_concatenation),
    Function("like", _create_match_builder(_translate_like_pattern, "\\")),
    Function("ilike", _create_match_builder(lambda *constants: "(?i)" + _translate_like_pattern(*constants), "\\")),
    Function(
        "regexp_like",
        _create_match_builder(lambda pattern, flags: f"(?{flags}){pattern}" if flags else pattern, ""),
        "regexp_like(s, pattern[, flags])",
        "Whether `s` contains a match of the [regular expression](rules.md#patterns). The flag `i` ignores case",
    ),
    Function(
        "length char_length",
        create_builder(((TEXT,), INTEGER, lambda texts: Rationals.from_series(texts.str.len_chars()))),
        "length(s)",
        "The number of code points",
    ),
    Function(
        "octet_length",
        create_builder(((TEXT,), INTEGER, lambda texts: Rationals.from_series(texts.str.len_bytes()))),
        "octet_length(s)",
        "The number of UTF-8 bytes",
    ),
    Function(
        "lower", create_builder(((TEXT,), TEXT, lambda texts: texts.str.to_lowercase())), "lower(s)", "Lower case"
    ),
    Function(
        "upper", create_builder(((TEXT,), TEXT, lambda texts: texts.str.to_uppercase())), "upper(s)", "Upper case"
    ),
    Function(
        "trim",
        _create_trim_builder("strip_chars"),
        "trim(s[, characters])",
        "Removes those characters, or white space, from both ends. Also `trim(leading '0' from s)`",
    ),
    Function("ltrim", _create_trim_builder("strip_chars_start"), "ltrim(s[, characters])", "Trims the start"),
    Function("rtrim", _create_trim_builder("strip_chars_end"), "rtrim(s[, characters])", "Trims the end"),
    Function(
        "left",
        _create_position_builder(_create_text_overload((TEXT, INTEGER), lambda text, count: text.str.head(count))),
        "left(s, n)",
        "The first `n` characters, or all but the last `-n`",
    ),
    Function(
        "right",
        _create_position_builder(_create_text_overload((TEXT, INTEGER), lambda text, count: text.str.tail(count))),
        "right(s, n)",
        "The last `n` characters, or all but the first `-n`",
    ),
    Function(
        "substr substring",
        _create_position_builder(
            ((TEXT, INTEGER), TEXT, _take_substring), ((TEXT, INTEGER, INTEGER), TEXT, _take_substring)
        ),
        "substr(s, start[, n])",
        "Up to `n` characters from position `start`, counted from 1. Also `substring(s from 2 for 3)`",
    ),
    Function("concat", _build_join, "concat(x, ...)", "Joins the values that are not null, as text"),
    Function("concat_ws", _build_join, "concat_ws(separator, x, ...)", "The same, with a separator"),
    Function(
        "replace",
        create_builder(((TEXT, _REPLACED_TEXT, _REPLACED_TEXT), TEXT, _replace_text)),
        "replace(s, old, new)",
        "Replaces every occurrence. `old` and `new` are constants",
    ),
    Function(
        "split_part",
        _create_position_builder(((TEXT, TEXT, INTEGER), TEXT, _split_texts)),
        "split_part(s, separator, n)",
        "Part `n`, counted from the end if negative, or `''`",
    ),
    Function(
        "strpos",
        create_builder(((TEXT, TEXT), INTEGER, _find_position)),
        "strpos(s, part)",
        "The position of `part`, or 0. Also `position(part in s)`",
    ),
    Function(
        "starts_with",
        _create_affix_builder(lambda text, prefix: text.str.starts_with(prefix)),
        "starts_with(s, prefix)",
        "Whether `s` has that prefix",
    ),
    Function(
        "ends_with",
        _create_affix_builder(lambda text, suffix: text.str.ends_with(suffix)),
        "ends_with(s, suffix)",
        "Whether `s` has that suffix",
    ),
)
