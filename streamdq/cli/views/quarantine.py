"""Quarantine summaries and records in the terminal."""

import time
from datetime import datetime

import msgspec

from streamdq.cli import output
from streamdq.core.text import format_count
from streamdq.core.units import format_duration
from streamdq.quarantine.pagination import Page, ShownRecord
from streamdq.quarantine.summary import Summary

_encode_json = msgspec.json.Encoder(decimal_format="number").encode


def print_summary(summary: Summary) -> None:
    if not summary.oldest or not summary.newest:
        output.print_lines(f"{summary.gate}: no open records.", *summary.notes)
        return
    now_seconds = int(time.time())

    def format_interval(timestamp: datetime) -> str:
        return format_duration(abs(int(timestamp.timestamp()) - now_seconds) * 1000)

    oldest, newest = format_interval(summary.oldest), format_interval(summary.newest)
    ages = f"the oldest from {oldest} ago, the newest from {newest} ago"
    output.print_lines(f"{summary.gate}: {format_count(summary.open, 'record')} open, {ages}.")
    if expires_at := summary.expires_at:
        expiry = f"in {format_interval(expires_at)}" if expires_at.timestamp() > now_seconds else "at any moment"
        output.print_lines(f"Retention may delete the oldest {expiry}.")
    for heading, groups in [("Rule", summary.rules), *summary.by.items()]:
        rows = []
        for group in groups:
            first, last = format_interval(group.first), format_interval(group.last)
            rows.append((group.name, group.open, f"{first} ago", f"{last} ago", group.example))
        output.print_lines("")
        output.print_table([heading, "Open", "First", "Last", "For example" if groups is summary.rules else ""], rows)
    output.print_lines(*summary.notes)


def print_page(page: Page) -> None:
    for record in page.records:
        _print_record(record)
    if not page.records:
        output.print_lines("No open records.")
    if page.after:
        output.print_lines("There are more; raise --limit, or narrow the selection.")
    output.print_lines(*page.notes)


def _print_record(record: ShownRecord) -> None:
    lines = [f"{record.origin}, quarantined {record.quarantined_at:%Y-%m-%d %H:%M:%S}Z as {record.position}"]
    lines += [f"  broke   {violation.rule}: {violation.message}" for violation in record.violations]
    lines += [] if record.key is None else [f"  key     {record.key}"]
    lines += [f"  header  {name}: {value}" for name, value in record.headers]
    value = record.raw if record.value is None else _encode_json(record.value).decode()
    lines += [f"  {label:8}{text}" for label, text in (("value", value), ("note", record.note)) if text]
    output.print_lines(*lines, "")
