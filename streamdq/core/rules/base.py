"""The base classes for the keywords of a rule file."""

import pathlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, override

import polars as pl

from streamdq.core.batch import Mask
from streamdq.core.paths import Path
from streamdq.core.table import Column, Table, find_list_path

Dimension = Literal["completeness", "accuracy", "consistency", "timeliness", "conformity", "uniqueness"]


class Services(Protocol):
    def redis_url(self) -> str: ...


@dataclass(frozen=True)
class LoadContext:
    """The files and services that a keyword may use."""

    base_directory: pathlib.Path  # of the rule file
    read: Callable[[pathlib.Path], bytes]  # also adds the file to the rule set's fingerprint and `files`
    connections: Services | None  # None if the rules were loaded without connections
    rule_file_path: pathlib.Path | None = None  # absolute; None if the rules are not from a file


@dataclass(frozen=True)
class Scope:
    """The context of a keyword in its rule file."""

    columns: tuple[Column, ...]  # the field or fields that the keyword applies to
    declared: Mapping[Path, Column]  # everything under `fields`
    sensitive: tuple[Path, ...]  # values at or below these paths must not appear in messages
    surroundings: LoadContext
    # Whether a value of the wrong type in a column is sure to fail its field's `type` rule.
    is_type_enforced: Callable[[Column], bool] = lambda column: column.declared
    window_ms: int | None = None  # the setting `within`


class Failures(NamedTuple):
    mask: Mask  # true for each failing element
    explain: Callable[[list[int]], list[str]]  # returns a message for each given failing element index; called lazily
    checked: Mask | None = None  # the elements that had a result; by default, those in which the field has a value


class Keyword(ABC):
    """A keyword of the rule file. The docstring of a subclass is its help text in editors.

    The constructor receives the validated setting, and raises `ConfigError` if it cannot be used in `scope`. It must
    set `self.columns` to every column that the keyword reads, since other paths may not be decoded.
    """

    setting: ClassVar[Any]  # the type of the keyword's value, which pydantic validates
    types: ClassVar[tuple[str, ...]] = ()  # the field types that it applies to; empty if it takes no field
    dimension: ClassVar[Dimension] = "conformity"
    reads_whole_record: ClassVar[bool] = False  # needs all of `table.documents`, not only its columns

    def __init__(self, setting: Any, scope: Scope) -> None:
        self.columns = scope.columns

    @classmethod
    def assumed_type(cls, setting: Any) -> str:
        """Return the type name for a field that declares no type. It must be one of `types`."""
        return cls.types[0]

    @property
    def list_path(self) -> Path | None:
        return find_list_path(self.columns)


class Condition(Keyword):
    """A keyword whose result for a record does not depend on other records."""

    @abstractmethod
    def failures(self, table: Table, row_mask: Mask) -> Failures:
        """Evaluate the elements of `self.columns`: one per record, or one per list item if a path contains `[]`.

        `row_mask` has one flag per element, and the returned mask must have the same length. Results outside
        `row_mask` are ignored, so those elements may be skipped. May raise `Unavailable`, and nothing else.
        """


class Expression(Condition):
    """A condition on one field, as a Polars expression. The constructor of a subclass sets `passes` and `problem`.

    The engine evaluates `fails` for all expressions in one plan, without calling `failures`.
    """

    passes: pl.Expr  # false for a failing element, while null passes; it must be element-wise and never raise
    problem: str  # the end of the violation message, after "price is -1, "

    def __init__(self, setting: Any, scope: Scope) -> None:
        super().__init__(setting, scope)
        self.column = scope.columns[0]

    @property
    def fails(self) -> pl.Expr:
        return self.passes.eq_missing(False)

    def explain(self, table: Table, element_indices: list[int]) -> list[str]:
        """Return a violation message for each failing element. An override must not quote sensitive values."""
        return [f"{description}, {self.problem}" for description in table.describe(self.column, element_indices)]

    @override
    def failures(self, table: Table, row_mask: Mask) -> Failures:
        mask = table.build_frame(self.columns).select(self.fails).to_series().to_numpy()
        return Failures(mask, partial(self.explain, table))
