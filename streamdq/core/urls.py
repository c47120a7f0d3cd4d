"""Redaction of database URLs, which may contain secrets in their user information and query."""

import re


def redact_url(source: str) -> str:
    """Keep only the scheme, host, port and path of a URL. Return any other `source` unchanged."""
    scheme, separator, remainder = source.partition("://")
    if not separator:
        return source
    if is_ambiguous(source):
        remainder = ""
    elif not remainder.startswith("/"):
        remainder = remainder.rpartition("@")[2]
    return f"{scheme}://{remainder.partition('?')[0]}"


def is_ambiguous(url: str) -> bool:
    """Whether an unescaped @ could cause part of a password to be parsed as the host."""
    remainder = url.partition("://")[2]
    if remainder.startswith("/"):
        return False
    return remainder.count("@") > 1 or bool(re.search(r"\?[^?=]*=[^?]*@", remainder))
