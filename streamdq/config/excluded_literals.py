"""Refuses SQL that tests a field for a value that the field's `one_of` excludes, which is nearly always a typo."""

from collections.abc import Iterable
from fractions import Fraction
from typing import Any

import polars as pl

from streamdq.core.errors import ConfigError, format_suggestion
from streamdq.core.rules.sql import Sql
from streamdq.core.rules.values import OneOf
from streamdq.core.ruleset import Rule
from streamdq.core.settings import prefix_config_errors
from streamdq.core.sql import SqlPredicate
from streamdq.core.sql.rationals import convert_to_decimal
from streamdq.core.table import Column


class AllowedValues:
    """The `one_of` rules that every clean record satisfies."""

    def __init__(self, rules: Iterable[Rule]) -> None:
        self._keywords = {
            keyword.column: (rule, keyword)
            for rule in rules
            if rule.blocking and rule.when is None and rule.sample_rate == 1
            for keyword in rule.keywords
            if isinstance(keyword, OneOf)
        }

    def check_rule(self, rule: Rule) -> None:
        predicates = [("sql", keyword.predicate) for keyword in rule.keywords if isinstance(keyword, Sql)]
        for key, predicate in [*predicates, ("when", rule.when)]:
            with prefix_config_errors(key):
                if predicate:
                    self._check_predicate(predicate)

    def check_value(self, column: Column, value: Any, message_prefix: str) -> None:
        if column not in self._keywords:
            return
        rule, keyword = self._keywords[column]
        series, _ = column.type.read_values([column.type.parse(value) if isinstance(value, str) else value])
        if pl.DataFrame({column.name: series}).select(keyword.fails).item():
            choices = [] if column.sensitive else map(str, rule.raw_keywords["one_of"])
            problem = f"{message_prefix} {column.show(value)}, which {rule.name} does not allow"
            raise ConfigError(problem + format_suggestion(str(value), choices))

    def _check_predicate(self, predicate: SqlPredicate) -> None:
        for column, literal in predicate.iter_compared_literals():
            if column in self._keywords:
                value = convert_to_decimal(*literal.as_integer_ratio()) if isinstance(literal, Fraction) else literal
                self.check_value(column, value, f"SQL compares {column.path} with")
