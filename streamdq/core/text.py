import re
import unicodedata


def normalize_name(name: str) -> str:
    """Normalize Unicode and case, and remove whitespace, underscores and hyphens."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name).casefold())


def escape_unprintable(text: str) -> str:
    """Escape terminal control characters, invisible characters and bidirectional overrides."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
