"""Renders a draft as YAML: one entry per line, aligned in columns, with its statistics in a trailing comment."""

import re
from decimal import Decimal
from textwrap import TextWrapper
from typing import Any

from streamdq.analysis.suggest.draft import Draft, Entry
from streamdq.config.yaml_file import MAX_FILE_BYTES, MAX_VALUES
from streamdq.core.errors import StreamdqError
from streamdq.core.text import escape_unprintable
from streamdq.infra.interpolation import escape_variables

_LINE_WIDTH = 120
_MAX_NAME_WIDTH, _MAX_COMMENT_COLUMN = 36, 104  # a longer name or entry does not affect the alignment of the others
_MAX_COMMENT_LENGTH = 160
_LEADING_KEYS = ("measure", "field", "fields", "type", "unit", "scale", "required")
_PLAIN_SCALAR = re.compile(
    r"[A-Za-z_][\w./-]*(?: [\w./<>=-]+)*|[0-9.]+(?:ms|[smhd%])(?:[0-9]+[smh])?|\$delay", re.ASCII
)
_PLAIN_KEY = re.compile(r"[A-Za-z_][\w./\[\]-]*", re.ASCII)
_RESERVED_SCALAR = re.compile(r"true|false|null|yes|no|on|off|y|n|_[\d_.eE-]*", re.IGNORECASE)  # in YAML 1.1 or 1.2


def render_yaml(draft: Draft) -> str:
    blocks = [[line for text in draft.header_lines for line in _wrap_comment(text)]]
    if draft.event_time:
        path, comment = draft.event_time
        blocks.append([f"event_time: {_format_value(path.text)}  # {_format_comment(comment)}"])
    blocks.append(_format_section("fields", _get_fields(draft)) or ["fields: {}"])
    if draft.discriminator:
        blocks.append(_format_variants(draft.discriminator.text, draft.cases))
    blocks += filter(None, [_format_section("checks", draft.checks), _format_section("monitors", draft.monitors)])
    if draft.omissions:
        reasons = [_format_omission(*omission, draft.max_listed_subjects) for omission in draft.omissions.items()]
        blocks.append([line for text in (f"{draft.omissions_title}:", *reasons) for line in _wrap_comment(text, "  ")])
    text = "\n\n".join(map("\n".join, blocks)) + "\n"
    # Every YAML value but the last of a collection is followed by a comma or a colon.
    if len(text.encode()) > MAX_FILE_BYTES or text.count(",") + 2 * text.count(":") > MAX_VALUES:
        raise StreamdqError(f"the draft exceeds the limit of {MAX_FILE_BYTES:,} bytes or {MAX_VALUES:,} values")
    return text


def _get_fields(draft: Draft) -> dict[str, Entry]:
    return {path.text: entry for path, entry in draft.fields.items() if entry.settings}


def _format_section(name: str, entries: dict[str, Entry]) -> list[str]:
    return [f"{name}:", *_format_entries(entries)] if entries else []


def _format_variants(discriminator: str, cases: dict[str | int, Draft]) -> list[str]:
    lines = ["variants:", f"  by: {_format_value(discriminator)}", "  on_fail: warn  # for a value without a case"]
    lines.append("  cases:")
    for name, case in cases.items():
        key = _format_string(name, _PLAIN_KEY) if isinstance(name, str) else name
        body = _format_section("fields", _get_fields(case)) + _format_section("checks", case.checks)
        lines.append(f"    {key}:{'' if body else ' {}'}  # {_format_comment(case.header_lines[0])}")
        lines += [f"      {line}" for line in body]
    return lines


def _format_entries(entries: dict[str, Entry]) -> list[str]:
    names = [f"  {_format_string(name, _PLAIN_KEY)}: " for name in entries]
    name_width = _get_max_width(names, _MAX_NAME_WIDTH)
    rows = [
        (name.ljust(name_width) + _format_mapping(entry.settings), _format_comment(entry.comment))
        for name, entry in zip(names, entries.values(), strict=True)
    ]
    line_width = _get_max_width([line for line, comment in rows if comment], _MAX_COMMENT_COLUMN)
    return [f"{line.ljust(line_width)}  # {comment}" if comment else line for line, comment in rows]


def _get_max_width(texts: list[str], limit: int) -> int:
    return max((len(text) for text in texts if len(text) <= limit), default=0)


def _format_mapping(settings: dict[str, Any]) -> str:
    keys = dict.fromkeys([*(key for key in _LEADING_KEYS if key in settings), *settings])
    return "{" + ", ".join(f"{key}: {_format_value(settings[key])}" for key in keys) + "}"


def _format_value(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_format_value, value))}]"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float | Decimal):
        return re.sub(r"^(-?\d+)e", r"\1.0e", str(value).lower())  # YAML 1.1 requires the decimal point
    return _format_string(escape_variables(str(value)), _PLAIN_SCALAR)


def _format_string(text: str, plain_pattern: re.Pattern[str]) -> str:
    if plain_pattern.fullmatch(text) and not _RESERVED_SCALAR.fullmatch(text):
        return text
    if text.isprintable():
        return "'" + text.replace("'", "''") + "'"
    # Python's escape sequences are valid in YAML.
    return '"' + escape_unprintable(text.replace("\\", "\\\\").replace('"', '\\"')) + '"'


def _format_comment(text: str) -> str:
    text = " ".join(text.split())
    return escape_unprintable(text if len(text) <= _MAX_COMMENT_LENGTH else text[: _MAX_COMMENT_LENGTH - 3] + "...")


def _format_omission(reason: str, subjects: list[str], max_count: int) -> str:
    subjects = list(dict.fromkeys(subjects))
    text = ", ".join(map(_format_comment, subjects[:max_count]))
    if len(subjects) > max_count:
        text += f" and {len(subjects) - max_count:,} more"
    return f"- {text}: {_format_comment(reason)}"


def _wrap_comment(text: str, indent: str = "") -> list[str]:
    wrapper = TextWrapper(_LINE_WIDTH, initial_indent="# ", subsequent_indent=f"# {indent}", break_on_hyphens=False)
    return wrapper.wrap(escape_unprintable(text))
