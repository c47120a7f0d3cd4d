"""Rules that look a value up in reference data: an allow list or a deny list."""

from abc import abstractmethod
from collections.abc import Iterator, Set
from functools import cached_property
from typing import Annotated, Any, ClassVar

import numpy as np
import polars as pl
from pydantic import BeforeValidator, Field
from redis import ResponseError

from streamdq.config.keywords.lookup_files import LookupFile, LookupReader, expand_path_shorthand
from streamdq.core.batch import IntArray, Mask
from streamdq.core.errors import Unavailable
from streamdq.core.fieldtypes.reading import parse_texts
from streamdq.core.rules.base import Condition, Failures, Scope
from streamdq.core.table import Column, Table
from streamdq.core.value_set import create_value_set
from streamdq.infra.connections import Connections
from streamdq.infra.redis.connection import RedisClient, connect_redis, translate_redis_errors

_COMMENT_LINE_PATTERN = r"^#+(?:\s|$)"  # "#sale" is a value
# A trailing comment, a column separator or quotes. Read as part of the value, they would let that value pass.
_DECORATED_LINE_PATTERN = r"""\s#|[\t\x00]|^[,;]|[,;]$|^".*"$|^'.*'$"""


def select_values(table: Table, column: Column, row_mask: Mask) -> tuple[pl.Series, Mask]:
    """Return the values of `column` in `row_mask` that are not null, and their mask."""
    series = table.series(column)
    has_value = row_mask & series.is_not_null().to_numpy() if series.has_nulls() else row_mask
    return series if has_value.all() else series.filter(has_value), has_value


class Lookup(Condition):
    types, dimension = ("string", "integer"), "consistency"
    is_deny_list: ClassVar[bool] = False
    reference_name: str  # completes "publisher is "x", not in ..."

    @abstractmethod
    def find_members(self, values: pl.Series) -> Mask:
        """Return which of `values` are in the reference data. There is at least one, and none is null."""

    def failures(self, table: Table, row_mask: Mask) -> Failures:
        column = self.columns[0]
        (values, has_value), mask = select_values(table, column, row_mask), np.zeros(len(row_mask), bool)
        if len(values):
            mask[has_value] = self.find_members(values) == self.is_deny_list
        suffix = f", {'which is' if self.is_deny_list else 'not'} in {self.reference_name}"
        return Failures(mask, lambda indices: [text + suffix for text in table.describe(column, indices)])


class InFile(Lookup):
    """The value is a line of this text file or, given as {path, column}, is in that column of a table."""

    setting = Annotated[LookupFile, BeforeValidator(expand_path_shorthand, json_schema_input_type=str | LookupFile)]

    def __init__(self, setting: LookupFile, scope: Scope) -> None:
        super().__init__(setting, scope)
        self.reference_name = setting.path.name
        reader = LookupReader(setting, scope.surroundings.read(setting.path))
        chunks = [self._convert_cells(reader, *chunk) for chunk in self._iter_chunks(reader)]
        values = pl.concat([pl.Series(dtype=self.columns[0].type.dtype), *chunks])
        if values.is_empty():
            reader.check_empty_list(is_deny_list=self.is_deny_list)
        self._values = create_value_set(values)

    def find_members(self, values: pl.Series) -> Mask:
        return self._values.find_members(values)

    def _iter_chunks(self, reader: LookupReader) -> Iterator[tuple[IntArray, list[Any]]]:
        return reader.iter_chunks()

    def _convert_cells(self, reader: LookupReader, line_numbers: IntArray, cells: list[Any]) -> pl.Series:
        column = self.columns[0]
        if reader.is_text:
            values = column.type.parse_series(pl.Series(cells, dtype=pl.String))
            if not values.has_nulls():
                return values.cast(column.type.dtype)
            cells = parse_texts(column.type, cells)
        values, _ = column.type.read_values(cells)
        if values.has_nulls():
            index = values.is_null().arg_true()[0]
            problem = f"{column.path} is {column.type.noun}, but {column.show(cells[index])} is not"
            raise reader.build_error(line_numbers[index], problem)
        return values


class NotInFile(InFile):
    """The value is not a line of this text file or, given as {path, column}, is not in that column of a table."""

    is_deny_list = True

    def _iter_chunks(self, reader: LookupReader) -> Iterator[tuple[IntArray, list[Any]]]:
        """Skip the comments of a text file, and refuse a line that may be more than one value."""
        if not reader.is_plain_text:
            yield from reader.iter_chunks()
            return
        for chunk_index, (all_line_numbers, cells) in enumerate(reader.iter_chunks()):
            lines = pl.Series(cells, dtype=pl.String)
            has_value = ~lines.str.contains(_COMMENT_LINE_PATTERN)
            lines, line_numbers = lines.filter(has_value), all_line_numbers[has_value.to_numpy()]
            is_only_line = chunk_index == 0 and len(lines) == 1
            if (is_ambiguous := lines.str.contains(_DECORATED_LINE_PATTERN + "|[,;]" * is_only_line)).any():
                index = is_ambiguous.arg_true()[0]
                problem = f"{self.columns[0].show(lines[index])} has a comment, a separator or quotes"
                hint = "write one bare value on each line, or use a .csv file"
                raise reader.build_error(line_numbers[index], f"{problem}; {hint}")
            yield line_numbers, cells if len(lines) == len(cells) else lines.to_list()


class InRedisSet(Lookup):
    """The value is a member of the Redis set with this key. While the set does not exist, the gate waits."""

    setting = Annotated[str, Field(min_length=1)]

    def __init__(self, setting: str, scope: Scope) -> None:
        super().__init__(setting, scope)
        self.key, self.reference_name = setting, f"the Redis set {setting}"
        connections = scope.surroundings.connections
        self._redis_url = connections.redis_url() if connections else None
        self.stub_members: Set[str] | None = None  # used instead of Redis when running examples

    @cached_property
    def _redis(self) -> RedisClient:
        return connect_redis(self._redis_url or Connections.from_environment().redis_url())

    def find_members(self, values: pl.Series) -> Mask:
        all_values = values.to_list()
        members = self.query_members(list(set(all_values)))
        return np.fromiter(map(members.__contains__, all_values), bool, len(all_values))

    def query_members(self, values: list[Any]) -> Set[Any]:
        """Return those of `values` that are in the set."""
        if self.stub_members is not None:
            return {value for value in values if str(value) in self.stub_members}
        # One transaction, so that a set deleted between the two commands is not read as an empty one.
        with translate_redis_errors(), self._redis.pipeline(transaction=True) as transaction:
            transaction.exists(self.key)
            transaction.smismember(self.key, values)
            try:
                exists, membership_flags = transaction.execute()
            except ResponseError as error:  # its text quotes the command, with values that may be sensitive
                cause = str(error).rpartition(" caused error: ")[2].partition(", with args")[0]
                raise Unavailable(f"cannot read the set {self.key}: {cause}", "redis") from None
        if not exists:  # Redis cannot tell an emptied set from a lost one
            hint = "; to deny nothing, give it a placeholder member" * self.is_deny_list
            raise Unavailable(f"the set {self.key} does not exist{hint}", "redis")
        return {value for value, is_member in zip(values, membership_flags, strict=True) if is_member}


class NotInRedisSet(InRedisSet):
    """The value is not a member of the Redis set with this key. While the set does not exist, the gate waits."""

    is_deny_list = True
