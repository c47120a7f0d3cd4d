"""The worker's log, on standard error. Messages are escaped, so quoted data cannot forge a log entry."""

import functools
import json
import logging
import traceback
from datetime import UTC, datetime
from typing import Any, override

import click

from streamdq.cli.options import Callback
from streamdq.core.text import escape_unprintable

_COLOURS_BY_LEVEL = {"DEBUG": "bright_black", "WARNING": "yellow", "ERROR": "red", "CRITICAL": "red"}
_CONTINUATION_PREFIX = "\n    | "


class _TextFormatter(logging.Formatter):
    @override
    def format(self, record: logging.LogRecord) -> str:
        lines = map(escape_unprintable, _format_message(record).split("\n"))
        level = click.style(f"{record.levelname:<7}", fg=_COLOURS_BY_LEVEL.get(record.levelname))
        return f"{self.formatTime(record)} {level} {_CONTINUATION_PREFIX.join(lines)}"


class _JsonFormatter(logging.Formatter):
    @override
    def format(self, record: logging.LogRecord) -> str:
        timestamp = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        entry = {
            "time": timestamp.replace("+00:00", "Z"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": _format_message(record),
            "pid": record.process,
        }
        return json.dumps(entry)


class _StderrHandler(logging.Handler):
    @override
    def emit(self, record: logging.LogRecord) -> None:
        try:
            click.echo(self.format(record), err=True)  # strips colours unless stderr is a terminal
        except Exception:
            self.handleError(record)


_FORMATTERS = {"text": _TextFormatter, "json": _JsonFormatter}


def _format_message(record: logging.LogRecord) -> str:
    message = record.getMessage()
    if record.exc_info and (error := record.exc_info[1]):
        # Log only the type and the traceback: the exception's message may contain a sensitive value.
        message += f"\n{type(error).__name__}\n{''.join(traceback.format_tb(error.__traceback__))}"
    return message.rstrip("\n")


def _configure_logging(log_format: str, log_level: str) -> None:
    handler = _StderrHandler()
    handler.setFormatter(_FORMATTERS[log_format]())
    level = logging.getLevelNamesMapping()[log_level.upper()]
    # Below WARNING, libraries log URLs and credentials.
    logging.basicConfig(level=max(level, logging.WARNING), handlers=[handler], force=True)
    logging.getLogger("streamdq").setLevel(level)
    logging.captureWarnings(True)


def add_log_options(command: Callback) -> Callback:
    """Add --log-format and --log-level, and configure logging before `command` runs."""

    @click.option(
        "--log-format",
        type=click.Choice(list(_FORMATTERS), case_sensitive=False),
        envvar="STREAMDQ_LOG_FORMAT",
        default="text",
        help="The format of log entries. [env: STREAMDQ_LOG_FORMAT; default: text]",
    )
    @click.option(
        "--log-level",
        type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
        envvar="STREAMDQ_LOG_LEVEL",
        default="info",
        help="The lowest level to log. [env: STREAMDQ_LOG_LEVEL; default: info]",
    )
    @functools.wraps(command)
    def invoke_with_logging(log_format: str, log_level: str, **arguments: Any) -> Any:
        _configure_logging(log_format, log_level)
        return command(**arguments)

    return invoke_with_logging
