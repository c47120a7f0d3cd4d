"""Validation of text encoding names."""

import codecs


def parse_encoding(name: str) -> str:
    """Return Python's canonical name for the encoding."""
    try:
        "".encode(name)
    except LookupError:
        raise ValueError("must be a text encoding, such as cp1252") from None
    return codecs.lookup(name).name
