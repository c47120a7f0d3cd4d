"""Exceptions that stop or delay streamdq. An invalid record raises none of them: it gets a failing verdict."""

import re
from collections.abc import Iterable
from difflib import SequenceMatcher, get_close_matches
from pathlib import Path

_NEGATION_PATTERN = re.compile(
    r"(?<![a-z])(?:"
    r"(?:not|non|none|never|except)(?![a-z])"
    r"|(?:[not]{1,4}|no.|n.t|.ot|isnt|isnot)[-_ ]?(?:in(?![a-eg-qs-z])|one)"  # a misspelt "not", as in nto_in_file
    r"|deny|denied|block(?:ed|list|_)|black_?list|exclud|forbid|disallow|outside|[iu]n(?:sensitive|quoted|required)"
    r")|!"
)
_ANTONYM_PATTERNS = [
    ("min|least|lower", "max|greatest|upper|most"),
    ("rise|increase", "drop|decrease|fall"),
    ("delay|past", "future"),
    ("earliest|first|oldest", "latest|last|newest"),
    ("start|left|ltrim|lpad", "end|right|rtrim|rpad"),
]


class StreamdqError(Exception):
    """Stops a command. The message is one line that names the cause."""


class ConfigError(StreamdqError):
    """An error in configuration. `key_path` is the sequence of keys that leads to it in its file."""

    def __init__(self, message: str, key_path: tuple[str | int, ...] = ()) -> None:
        super().__init__(message)
        self.key_path = key_path


class FileError(StreamdqError):
    """An error in the file at `path`. The message starts with the path, and with `line_number` if it is known."""

    def __init__(self, path: Path, cause: str, line_number: int | None = None) -> None:
        super().__init__(path, cause, line_number)  # unpickling passes `args` to the constructor
        self.path, self.cause, self.line_number = path, cause, line_number

    def __str__(self) -> str:
        location = self.path if self.line_number is None else f"{self.path}:{self.line_number}"
        return f"{location}: {self.cause}".replace("\n", "\\n")  # a quoted key or path may contain a newline


class Unavailable(StreamdqError):
    """A dependency is down. The gate waits and retries the batch, and no record fails."""

    def __init__(self, cause: str = "unavailable", dependency: str = "plugin") -> None:
        super().__init__(f"{dependency}: {cause}")
        self.cause, self.dependency = str(cause), dependency  # a plug-in may pass an exception as `cause`

    def __str__(self) -> str:
        """Use the attributes: unpickling passes the whole message as `cause`, so `args` gains a second prefix."""
        return f"{self.dependency}: {self.cause}"


def format_suggestion(word: str, choices: Iterable[str], min_similarity: float = 0.6) -> str:
    """Return a message suffix that suggests the choice closest to `word`, or "" if none is similar enough.

    It never suggests the opposite of `word`, nor one of two opposites that are equally close.
    """
    word, choice_by_casefold = word.casefold(), {choice.casefold(): choice for choice in choices}
    close_matches = get_close_matches(word, choice_by_casefold, n=10, cutoff=min_similarity)
    if not (matches := [match for match in close_matches if not _is_opposite(word, match)]):
        return ""
    best_match, *other_matches = matches
    best_ratio = SequenceMatcher(None, best_match, word).ratio()
    for match in other_matches:
        if _is_opposite(best_match, match) and SequenceMatcher(None, match, word).ratio() == best_ratio:
            return ""
    return f"; did you mean '{choice_by_casefold[best_match]}'?"


def _is_opposite(first_name: str, second_name: str) -> bool:
    if bool(_NEGATION_PATTERN.search(first_name)) != bool(_NEGATION_PATTERN.search(second_name)):
        return True
    for antonyms in _ANTONYM_PATTERNS:
        first_flags, second_flags = (
            [bool(re.search(f"(?<![a-z])(?:{pattern})", name)) for pattern in antonyms]
            for name in (first_name, second_name)
        )
        if any(first_flags) and any(second_flags) and first_flags == [not flag for flag in second_flags]:
            return True
    return False
