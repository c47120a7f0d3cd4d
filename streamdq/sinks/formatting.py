"""Formats an alert's title, body and deduplication key."""

import hashlib

from streamdq.core.monitors.incident import Alert

MAX_LINE_LENGTH = 500
# Maps each character that starts a tag, link, mention or code span in a chat service to its full-width form.
_MARKUP_ESCAPES = {ord(mark): ord(mark) + 0xFEE0 for mark in "<>@[]`*~|&\\"}


def compute_deduplication_key(alert: Alert) -> str:
    """Return a key that an alert shares with its recovery, and that is safe in a header or a URL path."""
    return hashlib.sha256(alert.id.encode()).hexdigest()[:32]


def format_title(alert: Alert) -> str:
    """The title contains no record data, because it is used in email headers."""
    return _to_single_line(f"{'Firing' if alert.status == 'firing' else 'Recovered'}: {alert.gate} {alert.monitor}")


def format_summary(alert: Alert, *, escape_markup: bool = True) -> str:
    """Disable `escape_markup` only if every system between streamdq and the reader escapes markup."""
    line = _to_single_line(alert.summary)
    return line.translate(_MARKUP_ESCAPES) if escape_markup else line


def format_body(alert: Alert, *, escape_markup: bool = True) -> str:
    lines = [
        format_summary(alert, escape_markup=escape_markup),
        "The gate is paused until it is resumed." if alert.paused else None,
        alert.runbook and f"Runbook: {alert.runbook}",
        alert.owner and f"Owner: {alert.owner}",
        f"Started: {alert.started_at.isoformat(timespec='seconds')}",
        alert.ended_at and f"Ended: {alert.ended_at.isoformat(timespec='seconds')}",
        alert.description,
    ]
    return "\n".join(line for line in lines if line)


def _to_single_line(text: str) -> str:
    if len(text) > MAX_LINE_LENGTH:  # truncate the middle, because the measured values follow the group name
        text = f"{text[: MAX_LINE_LENGTH // 2 - 1]}…{text[-MAX_LINE_LENGTH // 2 :]}"
    return "".join(character if character.isprintable() else " " for character in text)
