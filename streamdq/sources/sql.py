"""The result of a SQL query, through SQLAlchemy."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, date, datetime, time
from decimal import Decimal
from typing import Any, Self, override
from urllib.parse import quote
from uuid import UUID

from streamdq.core.batch import Batch
from streamdq.core.errors import ConfigError, StreamdqError, Unavailable
from streamdq.core.ruleset import RuleSet
from streamdq.core.urls import is_ambiguous
from streamdq.infra.connections import Connections
from streamdq.sources.base import Source, SourceOptions
from streamdq.sources.columns import require_columns
from streamdq.sources.decoded import DecodedFormat

try:
    import sqlalchemy
    from sqlalchemy import exc
except ImportError:
    raise ConfigError("SQL sources need an extra: pip install 'streamdq[sql]'") from None

_BATCH_ROW_COUNT = 2000  # not a byte limit, since a row's size is not known before it is fetched
_SUPPORTED_TYPES = {type(None), bool, int, float, str, bytes, list, dict, Decimal, UUID, date, time, datetime}


class SqlSource(Source):
    """Streams the rows, in a transaction that is never committed."""

    format = DecodedFormat()

    def __init__(self, location: str, options: SourceOptions) -> None:
        if not options.query:
            raise StreamdqError("a SQL source needs --query")
        if options.last is not None:
            raise StreamdqError("--last N selects from a topic; put LIMIT in the query")
        if is_ambiguous(location):
            raise StreamdqError("in a database URL, an @ in the user, the password or an option is written %40")
        try:
            self._url = sqlalchemy.make_url(location)
            self._engine = sqlalchemy.create_engine(_make_read_only_url(self._url), poolclass=sqlalchemy.NullPool)
        except ImportError as error:
            raise StreamdqError(f"this database's driver is not installed: {error}") from None
        except exc.ArgumentError, ValueError:  # their messages may quote the password
            message = "sql: must be followed by a database URL, such as postgresql://USER@HOST/NAME"
            raise StreamdqError(message) from None
        self._query = _bind_time_parameters(options.query, {"since": options.since, "until": options.until})

    @classmethod
    def open(cls, location: str, options: SourceOptions, connections: Connections) -> Self:
        return cls(location, options)

    @override
    def batches(self, rules: RuleSet | None = None) -> Iterator[Batch]:
        redact_errors = self.redact_errors or bool(rules and rules.sensitive_fields)
        with self._translate_errors(redact_errors=False):
            connection = self._engine.connect()
        with self._translate_errors(redact_errors), connection:
            connection.execution_options(yield_per=_BATCH_ROW_COUNT, postgresql_readonly=True)
            result = connection.execute(self._query)
            if not result.returns_rows:
                raise StreamdqError("the statement returns no rows; it must be a query")
            column_names = list(result.keys())
            if duplicate_names := [name for name in column_names if column_names.count(name) > 1]:
                raise StreamdqError(f"the query has two columns named '{duplicate_names[0]}'; rename one with AS")
            require_columns("the query", column_names, rules)
            for rows in result.partitions(_BATCH_ROW_COUNT):
                columns = map(_coerce_values, zip(*rows, strict=True))
                records = [dict(zip(column_names, row, strict=True)) for row in zip(*columns, strict=True)]
                start_row, self.done = self.done + 1, self.done + len(rows)
                yield Batch(records, "row", range(start_row, self.done + 1))

    @contextmanager
    def _translate_errors(self, redact_errors: bool) -> Iterator[None]:
        """With `redact_errors`, report only the exception type, since a database's message may quote a value."""
        try:
            yield
        except exc.SQLAlchemyError as error:
            driver_error = getattr(error, "orig", None) or error
            message = str(driver_error).replace(self._url.password, "***") if self._url.password else str(driver_error)
            cause = type(driver_error).__name__ if redact_errors else message.partition("\n")[0][:300]
            # SQLite also raises OperationalError for an invalid query.
            if isinstance(error, exc.OperationalError) and self._engine.name != "sqlite":
                raise Unavailable(cause, "database") from None
            raise StreamdqError(f"the query failed: {cause}") from None


def _make_read_only_url(url: sqlalchemy.URL) -> sqlalchemy.URL:
    """SQLite would otherwise create a missing file, and autocommit some statements."""
    if url.get_backend_name() != "sqlite" or not url.database:
        return url
    return url.set(database=f"file:{quote(url.database)}", query={"mode": "ro", "uri": "true"})


def _bind_time_parameters(query_text: str, timestamps_by_name: dict[str, int | None]) -> sqlalchemy.TextClause:
    query = sqlalchemy.text(query_text)
    for name in query.compile().params:
        if name not in timestamps_by_name:
            raise StreamdqError(f"the query may use :since and :until, but not :{name}; write a plain colon as \\:")
        if (timestamp_ms := timestamps_by_name[name]) is None:
            raise StreamdqError(f"the query uses :{name}, so it needs --{name}")
        parameter_value = datetime.fromtimestamp(timestamp_ms / 1000, UTC)
        query = query.bindparams(sqlalchemy.bindparam(name, parameter_value, sqlalchemy.DateTime(timezone=True)))
    return query


def _coerce_values(column: tuple[Any, ...]) -> tuple[Any, ...]:
    """Convert values of unsupported types, such as IP addresses and intervals, to text."""
    if set(map(type, column)) <= _SUPPORTED_TYPES:
        return column
    return tuple(value if type(value) in _SUPPORTED_TYPES else str(value) for value in column)
