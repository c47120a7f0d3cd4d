"""Parses SQL to an untyped tree, with PostgreSQL's operator precedence."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from decimal import Decimal
from enum import IntEnum
from fractions import Fraction

from streamdq.core.errors import ConfigError, format_suggestion
from streamdq.core.fieldtypes import INTEGER_LIMIT
from streamdq.core.sql.calendars import INTERVAL_UNITS, parse_interval
from streamdq.core.sql.functions import FUNCTIONS_BY_NAME
from streamdq.core.sql.nodes import Constant
from streamdq.core.sql.rationals import MAX_DIGITS, parse_ratio
from streamdq.core.sql.tokens import Token, decode_string, format_tokens, split_tokens
from streamdq.core.sql.vectors import BOOLEAN, DECIMAL, INTEGER, NULL, TEXT

MAX_DEPTH = 100

type Syntax = Constant | FieldName | Operation


@dataclass(frozen=True, eq=False)
class FieldName:
    text: str


@dataclass(eq=False)
class Operation:
    name: str  # a key of `FUNCTIONS_BY_NAME`
    operands: list[Syntax]
    depth: int = field(init=False)

    def __post_init__(self) -> None:
        self.depth = 1 + max((node.depth for node in self.operands if isinstance(node, Operation)), default=0)
        _check_depth(self.depth)


class _Precedence(IntEnum):
    NONE, OR, XOR, AND, NOT, IS, COMPARISON, RANGE, OTHER, SUM, PRODUCT, SIGN, CAST = range(13)


_NEGATABLE_WORDS = ("between", "in", "like", "ilike", "regexp", "rlike")
_INFIX_PRECEDENCES = {
    operator: precedence
    for operators, precedence in {
        "or": _Precedence.OR,
        "xor": _Precedence.XOR,
        "and": _Precedence.AND,
        "is": _Precedence.IS,
        "= == <> != < <= > >= <=>": _Precedence.COMPARISON,
        " ".join(("not", *_NEGATABLE_WORDS)): _Precedence.RANGE,
        "|| & | ^@ ~ ~* !~ !~* ~~ ~~* !~~ !~~*": _Precedence.OTHER,
        "+ -": _Precedence.SUM,
        "* / // %": _Precedence.PRODUCT,
        "::": _Precedence.CAST,
    }.items()
    for operator in operators.split()
}
_OPERATOR_ALIASES = {"==": "=", "!=": "<>", "~~": "like", "~~*": "ilike", "^@": "starts_with"}
_KEYWORD_CONSTANTS = {"null": Constant(NULL, None), "true": Constant(BOOLEAN, True), "false": Constant(BOOLEAN, False)}
_RESERVED_WORDS = ("and", "or", "is", "in", "between", "like", "ilike", "when", "then", "else", "as")
_TYPE_NAME_WORDS = ("precision", "varying", "unsigned", "with", "without", "time", "zone")
_TRIM_FUNCTIONS = {"both": "trim", "leading": "ltrim", "trailing": "rtrim"}
_NONDETERMINISTIC_WORDS = ("current_date", "current_time", "current_timestamp", "localtimestamp", "select")
_NONDETERMINISTIC_FUNCTIONS = ("now", "random", "rand")
_AGGREGATES = ("count", "sum", "avg", "min", "max", "median", "stddev", "variance", "first", "last", "lag", "lead")


def parse_expression(text: str) -> tuple[Syntax, str]:
    """Return the tree, and the text on one line without comments."""
    parser = _Parser(text)
    result = parser.parse_with_text()
    parser.expect_token("")
    return result


def parse_assignment_list(text: str) -> list[tuple[FieldName, Syntax, str]]:
    """Parse `a = expression, b = expression` to each target, with what `parse_expression` returns for its value."""
    parser, assignments = _Parser(text), list[tuple[FieldName, Syntax, str]]()
    while not assignments or parser.accept_token(","):
        if (target := parser.take_token()).kind != "name" or not parser.accept_token("="):
            raise ConfigError("SQL must be assignments, such as 'currency = upper(currency), price = 0'")
        assignments.append((FieldName(target.text), *parser.parse_with_text()))
    parser.expect_token("")
    return assignments


class _Parser:
    def __init__(self, text: str) -> None:
        self._tokens = split_tokens(text)
        self._index = self._depth = 0

    def parse_with_text(self) -> tuple[Syntax, str]:
        start_index = self._index
        return self._parse_expression(), format_tokens(self._tokens[start_index : self._index])

    def take_token(self) -> Token:
        token = self._peek_token()
        self._index += token.kind != "end"
        return token

    def accept_token(self, *choices: str) -> str | None:
        """Consume the next token if it is one of `choices`, in any case, and return it."""
        return self.take_token().text.lower() if self._peek_token().text.lower() in choices else None

    def expect_token(self, *choices: str) -> str:
        if (text := self.accept_token(*choices)) is None:
            raise _build_unexpected_error(self._peek_token(), choices)
        return text

    def _peek_token(self) -> Token:
        return self._tokens[self._index]

    def _parse_expression(self, min_precedence: int = _Precedence.NONE) -> Syntax:
        """Parse an operand, and the operators after it that bind more tightly than `min_precedence`."""
        self._depth += 1
        _check_depth(self._depth)
        node, previous_operator = self._parse_operand(), ""
        while (precedence := _INFIX_PRECEDENCES.get(self._peek_token().text.lower(), 0)) > min_precedence:
            operator = self.take_token().text.lower()
            is_chain = precedence == _INFIX_PRECEDENCES.get(previous_operator) == _Precedence.COMPARISON
            if is_chain and (operator in ("<", "<=", ">", ">=") or previous_operator == operator):
                raise ConfigError("SQL cannot chain comparisons; write 'a < b and b < c', or use between")
            node, previous_operator = self._parse_infix(node, operator, precedence), operator
        self._depth -= 1
        return node

    def _parse_infix(self, left: Syntax, operator: str, precedence: int) -> Syntax:
        operator = _OPERATOR_ALIASES.get(operator, operator)
        if operator == "not" or operator.startswith("!"):
            negated = self.expect_token(*_NEGATABLE_WORDS) if operator == "not" else operator[1:]
            return Operation("not", [self._parse_infix(left, negated, precedence)])
        match operator:
            case "::":
                return Operation("cast", [left, self._parse_type_name()])
            case "is":
                return self._parse_is_test(left)
            case "in":
                self.expect_token("(")
                return Operation("in", [left, *self._parse_list(self._parse_expression())])
        operands = [left, self._parse_expression(precedence)]
        match operator:
            case "and" | "or":  # one operation, so that a long chain is not deep
                while self.accept_token(operator):
                    operands.append(self._parse_expression(precedence))
            case "between":
                self.expect_token("and")
                operands.append(self._parse_expression(precedence))
            case "like" | "ilike" if self.accept_token("escape"):
                operands.append(self._parse_expression(precedence))
            case "~" | "~*" | "regexp" | "rlike":
                return Operation("regexp_like", [*operands, Constant(TEXT, "i" if operator == "~*" else "")])
        return Operation(operator, operands)

    def _parse_is_test(self, operand: Syntax) -> Syntax:
        is_negated = self.accept_token("not") is not None
        match self.expect_token("null", "true", "false", "distinct"):
            case "null":
                test = Operation("isnull", [operand])
            case "distinct":
                self.expect_token("from")
                test, is_negated = Operation("<=>", [operand, self._parse_expression(_Precedence.IS)]), not is_negated
            case word:
                test = Operation("<=>", [operand, _KEYWORD_CONSTANTS[word]])
        return Operation("not", [test]) if is_negated else test

    def _parse_operand(self) -> Syntax:
        token = self.take_token()
        word, next_token = token.text.lower(), self._peek_token()
        if token.kind == "string":
            return Constant(TEXT, decode_string(token.text))
        if token.kind == "number":
            return _parse_number(token.text)
        if word in ("+", "-", "not"):
            return Operation(word, [self._parse_expression(_Precedence.NOT if word == "not" else _Precedence.SIGN)])
        if word == "(":
            node = self._parse_expression()
            self.expect_token(")")
            return node
        if token.kind != "name" or word in _RESERVED_WORDS:
            raise _build_unexpected_error(token, ())
        if word in _NONDETERMINISTIC_WORDS or (word in _NONDETERMINISTIC_FUNCTIONS and next_token.text == "("):
            raise ConfigError("SQL cannot use the clock, random numbers or a subquery; for the time, use $timestamp")
        if word == "case":
            return self._parse_case()
        if word == "interval" and next_token.kind in ("string", "number"):
            return self._parse_interval()
        if word in ("date", "time", "timestamp", "timestamptz", "datetime") and next_token.kind == "string":
            return Operation("cast", [self._parse_operand(), Constant(TEXT, word)])
        if self.accept_token("("):
            return self._parse_call(word)
        return _KEYWORD_CONSTANTS.get(word) or FieldName(token.text)

    def _parse_case(self) -> Syntax:
        subject = None if self._peek_token().text.lower() == "when" else self._parse_expression()
        operands: list[Syntax] = []
        keyword = self.expect_token("when")
        while keyword == "when":
            condition = self._parse_expression()
            self.expect_token("then")
            operands += [Operation("=", [subject, condition]) if subject else condition, self._parse_expression()]
            keyword = self.expect_token("when", "else", "end")
        if keyword == "end":
            return Operation("case", [*operands, _KEYWORD_CONSTANTS["null"]])
        operands.append(self._parse_expression())
        self.expect_token("end")
        return Operation("case", operands)

    def _parse_interval(self) -> Constant:
        token = self.take_token()
        text = decode_string(token.text) if token.kind == "string" else token.text
        if unit := self.accept_token(*INTERVAL_UNITS):
            text += f" {unit}"
        if (parsed := parse_interval(text)) is None:
            raise ConfigError(f"SQL: '{text}' is not an interval, such as '90 seconds' or '1 day 12 hours'")
        return Constant(*parsed)

    def _parse_type_name(self) -> Constant:
        if (token := self.take_token()).kind != "name":
            raise _build_unexpected_error(token, ())
        type_text = token.text.lower()
        while word := self.accept_token(*_TYPE_NAME_WORDS):
            type_text += f" {word}"
        separator = self.accept_token("(")
        while separator in ("(", ","):
            if not (token := self.take_token()).text.isdecimal() or len(token.text) > 9:
                raise _build_unexpected_error(token, ())
            type_text += separator + token.text
            separator = self.expect_token(",", ")")
        return Constant(TEXT, type_text + (separator or ""))

    def _parse_call(self, name: str) -> Syntax:
        """Parse the arguments after `name(`. Several functions separate them with keywords."""
        _check_function_name(name)
        operands: list[Syntax]
        if name in ("cast", "try_cast"):
            operands = [self._parse_expression()]
            self.expect_token("as")
            operands.append(self._parse_type_name())
        elif name == "extract":
            operands = [Constant(TEXT, self.take_token().text.strip("'"))]
            self.expect_token("from")
            operands.append(self._parse_expression())
        elif name == "position":
            part = self._parse_expression(_Precedence.RANGE)
            self.expect_token("in")
            name, operands = "strpos", [self._parse_expression(), part]
        elif self.accept_token(")"):
            return Operation(name, [])
        elif name == "trim":
            return self._parse_trim()
        else:
            operands = [self._parse_expression()]
            if name not in ("substr", "substring") or not self.accept_token("from"):
                return Operation(name, self._parse_list(operands[0]))
            operands.append(self._parse_expression())
            if self.accept_token("for"):
                operands.append(self._parse_expression())
        self.expect_token(")")
        return Operation(name, operands)

    def _parse_trim(self) -> Syntax:
        name = _TRIM_FUNCTIONS[self.accept_token(*_TRIM_FUNCTIONS) or "both"]
        self.accept_token("from")
        first = self._parse_expression()
        if self.accept_token("from"):
            return Operation(name, [*self._parse_list(self._parse_expression()), first])
        return Operation(name, self._parse_list(first))

    def _parse_list(self, first: Syntax) -> list[Syntax]:
        """Parse the items after `first`, and the closing parenthesis."""
        items = [first]
        while self.expect_token(",", ")") == ",":
            items.append(self._parse_expression())
        return items


def _parse_number(text: str) -> Constant:
    if (ratio := parse_ratio(Decimal(text))) is None:
        raise ConfigError(f"SQL: a number is limited to {MAX_DIGITS} digits")
    return Constant(INTEGER if text.isdecimal() and ratio[0] < INTEGER_LIMIT else DECIMAL, Fraction(*ratio))


def _check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ConfigError(f"SQL is nested too deeply: the limit is {MAX_DEPTH} levels; split it into several checks")


def _check_function_name(name: str) -> None:
    if name in _AGGREGATES:
        problem = "SQL is evaluated on one record at a time, so it can use no aggregate or window function"
        raise ConfigError(problem + "; to compare values, use least or greatest" * (name in ("min", "max")))
    names = [key for key, function in FUNCTIONS_BY_NAME.items() if function.usage and key.isidentifier()]
    if name not in (*names, "position"):
        raise ConfigError(f"SQL has no function '{name}'{format_suggestion(name, names)}")


def _build_unexpected_error(token: Token, expected: Iterable[str]) -> ConfigError:
    problem = "unexpected end" if token.kind == "end" else f"unexpected '{token.text[:40]}'"
    choices = " or ".join(f"'{choice}'" for choice in expected if choice)
    return ConfigError(f"SQL: {problem}" + (f"; expected {choices}" if choices else ""))
