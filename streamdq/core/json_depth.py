"""Limits on JSON structure. A parser's nesting limit depends on the Python version and on the thread's stack size."""

import numpy as np

MAX_JSON_DEPTH = 1000  # for JSON other than a single record: a list of records, a cell, a header or a schema

_DEPTH_CHANGE = np.zeros(256, np.int8)
_DEPTH_CHANGE[list(b"[{")], _DEPTH_CHANGE[list(b"]}")] = 1, -1


def is_deeper_than(content: bytes, max_depth: int) -> bool:
    """Whether the arrays and objects in `content`, which need not be valid JSON, nest deeper than `max_depth`."""
    # Deleting a byte finds it with memchr, many times faster than `count` does.
    if len(content) - len(content.replace(b"{", b"").replace(b"[", b"")) <= max_depth:
        return False
    structure = np.frombuffer(_extract_structure(content), np.uint8)
    return bool(_DEPTH_CHANGE[structure].cumsum(dtype=np.int32).max(initial=0) > max_depth)


def count_list_elements(content: bytes) -> int:
    """Return the total length of the arrays in `content`, without parsing it."""
    structure = _extract_structure(content)
    nonempty_count = structure.count(b"[") - structure.count(b"[]") + structure.count(b"{") - structure.count(b"{}")
    return nonempty_count + structure.count(b",") - structure.count(b":")


def check_depth[Content: (bytes, str)](content: Content) -> Content:
    """Return `content`, or raise ValueError if it nests deeper than `MAX_JSON_DEPTH`."""
    if len(content) > MAX_JSON_DEPTH:
        encoded = content.encode(errors="replace") if isinstance(content, str) else content
        if is_deeper_than(encoded, MAX_JSON_DEPTH):
            raise ValueError(f"it is nested too deeply (the limit is {MAX_JSON_DEPTH:,} levels)")
    return content


def _extract_structure(content: bytes) -> bytes:
    """Return `content` without whitespace, and with each string reduced to its closing quote."""
    unescaped = content.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, b" \t\r\n")
    characters = np.frombuffer(unescaped, np.uint8)
    is_in_string = np.logical_xor.accumulate(characters == ord('"'))
    structure = characters[~is_in_string]
    return structure.tobytes()
