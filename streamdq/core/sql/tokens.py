"""Splits SQL text into tokens."""

import re
from typing import Literal, NamedTuple

from streamdq.core.errors import ConfigError

MAX_CHARACTERS = 4000

_NUMBER = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]{1,9})?"
_STRING = r"'(?:[^']|'')*+'"
_QUOTED_NAME = r'"(?:[^"]|"")*+"'
_STEP = rf"(?:{_QUOTED_NAME}|\$?[^\W\d]\w*+)(?:\[\])*+"
_TOKEN_PATTERN = re.compile(
    rf"(?P<space>(?:\s|--[^\n]*+|/\*.*?\*/)++)"
    rf"|(?P<string>{_STRING}|[eE]'(?:[^'\\]|''|\\.)*+')"
    rf"|(?P<number>(?>{_NUMBER})(?!\w))"
    rf"|(?P<name>{_STEP}(?:\.{_STEP})*+)"
    r"|(?P<symbol><=>|!?~~?\*?|[<>!=]=|<>|::|\|\||//|\^@|[-+*/%<>=&|(),])",
    re.DOTALL,
)
# Otherwise it would parse as arithmetic.
_UNQUOTED_DATE_PATTERN = re.compile(r"(?:19|20|99)[0-9]{2}([-/])[0-9]{2}\1[0-9]{2}(?![0-9.])")
_ESCAPE_PATTERN = re.compile(r"''|\\(?:x([0-9a-fA-F]{1,2})|u([0-9a-fA-F]{4})|(.))", re.DOTALL)
_ESCAPED_CHARACTERS = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t"}
_HINTS = {
    "'": "the text has no closing quote",
    '"': "the name has no closing quote",
    "`": 'put a name in "double quotes"',
    "^": "write power(x, y)",
    "[": "write list[] for every element; a single element cannot be addressed",
}


class Token(NamedTuple):
    kind: Literal["string", "number", "name", "symbol", "end"]
    text: str
    has_leading_space: bool = False


def split_tokens(text: str) -> list[Token]:
    """Return the tokens without comments. The last one has the kind `end`."""
    if len(text) > MAX_CHARACTERS:
        raise ConfigError(f"SQL is limited to {MAX_CHARACTERS} characters")
    tokens, offset, has_leading_space = [], 0, False
    while offset < len(text):
        if date := _UNQUOTED_DATE_PATTERN.match(text, offset):
            raise ConfigError(f"SQL: {date[0]} looks like a date; write 'YYYY-MM-DD', with the quotes")
        if (match := _TOKEN_PATTERN.match(text, offset)) is None:
            hint = f"; {_HINTS[text[offset]]}" if text[offset] in _HINTS else ""
            raise ConfigError(f"SQL: unexpected {text[offset:].split()[0][:20]!r}{hint}")
        if match.lastgroup != "space":
            tokens.append(Token(match.lastgroup, match[0], has_leading_space))  # type: ignore[arg-type]
        offset, has_leading_space = match.end(), match.lastgroup == "space"
    return [*tokens, Token("end", "")]


def format_tokens(tokens: list[Token]) -> str:
    """Return the expression on one line, for messages."""
    return " ".join("".join(" " * token.has_leading_space + token.text for token in tokens).split())


def decode_string(token_text: str) -> str:
    """Return the value of a `string` token."""

    def decode_escape(escape: re.Match[str]) -> str:
        if code := escape[1] or escape[2]:
            return chr(int(code, 16))
        return _ESCAPED_CHARACTERS.get(escape[3], escape[3]) if escape[3] else "'"

    is_plain = token_text.startswith("'")
    value = token_text[1:-1].replace("''", "'") if is_plain else _ESCAPE_PATTERN.sub(decode_escape, token_text[2:-1])
    if re.search("[\ud800-\udfff]", value):
        raise ConfigError("SQL: the text is not valid Unicode")
    return value
