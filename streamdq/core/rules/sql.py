from dataclasses import replace
from typing import override

import polars as pl

from streamdq.core.batch import Mask
from streamdq.core.rules.base import Condition, Failures, Scope
from streamdq.core.sql import SqlPredicate
from streamdq.core.table import Table


class Sql(Condition):
    """A SQL expression over declared fields that must not be false. Null passes, as in a CHECK constraint."""

    setting, dimension = str, "consistency"

    def __init__(self, setting: str, scope: Scope) -> None:
        self.predicate = SqlPredicate(setting, scope.declared)
        self.columns = self.predicate.columns
        self._wrong_types = [column.wrong_type for column in self.columns if not scope.is_type_enforced(column)]

    @override
    def failures(self, table: Table, row_mask: Mask) -> Failures:
        true_mask, false_mask, error_mask = self.predicate.evaluate_masks(table, row_mask)
        if self._wrong_types and (null_mask := row_mask & ~(true_mask | false_mask)).any():
            # A value of the wrong type is null, so the record would otherwise pass every rule.
            wrong_types = table.build_frame(self.columns).select(pl.any_horizontal(self._wrong_types))
            error_mask = error_mask | (null_mask & wrong_types.to_series().to_numpy())

        def explain_failures(element_indices: list[int]) -> list[str]:
            error_flags = error_mask[element_indices].tolist()
            rows = table.get_row_indices(self.columns)
            record_rows = element_indices if rows is None else rows[element_indices].tolist()
            # A value that is compared with a sensitive one is often the same data, such as a mistyped copy.
            is_sensitive = any(column.sensitive for column in self.columns)
            inputs = [
                table.describe(
                    replace(column, sensitive=is_sensitive), element_indices if column.path.list_path else record_rows
                )
                for column in self.columns
            ]
            return [
                f"{self.predicate.text} {'cannot be evaluated' if has_error else 'is false'}: {', '.join(descriptions)}"
                for has_error, *descriptions in zip(error_flags, *inputs, strict=True)
            ]

        return Failures(false_mask | error_mask, explain_failures, checked=true_mask | false_mask)
