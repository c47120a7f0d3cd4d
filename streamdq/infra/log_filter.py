"""Suppresses the logs of the libraries that deliver alerts, because they contain URLs and tokens."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_LIBRARIES = ("apprise", "urllib3", "requests", "requests_oauthlib", "oauthlib")
_suppressed_records = ContextVar[list[logging.LogRecord] | None]("suppressed_records", default=None)


@contextmanager
def suppress_library_logs() -> Iterator[list[logging.LogRecord]]:
    """Yields the suppressed records. Applies only to this thread, so an application keeps its own logs."""
    for name in list(logging.root.manager.loggerDict):  # child loggers do not inherit a filter
        if name.partition(".")[0] in _LIBRARIES:
            logging.getLogger(name).addFilter(_should_log)
    records: list[logging.LogRecord] = []
    token = _suppressed_records.set(records)
    try:
        yield records
    finally:
        _suppressed_records.reset(token)


def _should_log(record: logging.LogRecord) -> bool:
    if (records := _suppressed_records.get()) is not None:
        records.append(record)
    return records is None
