"""Runs a rule set's conditions on a table."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from streamdq.core.batch import IntArray, Mask, build_mask
from streamdq.core.fieldtypes import compute_null_mask
from streamdq.core.paths import Path
from streamdq.core.priority import yield_to_requests
from streamdq.core.rules.base import Condition, Expression, Failures
from streamdq.core.rules.unique import IdHasher
from streamdq.core.ruleset import Rule, RuleSet
from streamdq.core.table import Column, Table
from streamdq.core.variants import Case, compute_case_mask
from streamdq.core.verdicts import Outcome


class Plan:
    def __init__(self, rules: RuleSet) -> None:
        self._groups = [
            _CaseGroup(case, list(group)) if case else _RuleGroup(list(group))
            for case, group in groupby(rules.rules, lambda rule: rule.case)
        ]

    def run(self, table: Table, decoded: Mask, sample_hashes: NDArray[np.float64] | None) -> Iterator[Outcome]:
        for group in self._groups:
            yield from group.run(table, decoded, sample_hashes)


class _CaseGroup:
    """The rules of one case, which run on a table of only its records."""

    def __init__(self, case: Case, rules: Sequence[Rule]) -> None:
        self._case, self._rules = case, rules
        self._group = _RuleGroup([replace(rule, case=None) for rule in rules])

    def run(self, table: Table, decoded: Mask, sample_hashes: NDArray[np.float64] | None) -> Iterator[Outcome]:
        no_rows = np.zeros(len(table), bool)
        if (selection := self._case.select_records(table)) is None:
            indeterminate = None if table.has_path(self._case.discriminator.column.path) else decoded
            for rule in self._rules:
                yield Outcome(rule.name, rule.blocking, no_rows, no_rows, no_rows, lambda rows: [], indeterminate)
            return
        rows, case_table = selection
        all_rows = build_mask(rows, len(table))

        def expand_mask(mask: Mask) -> Mask:
            count = np.count_nonzero(mask)
            return all_rows if count == len(rows) else build_mask(rows[mask], len(table)) if count else no_rows

        case_hashes = None if sample_hashes is None else sample_hashes[rows]
        for outcome in self._group.run(case_table, decoded[rows], case_hashes):
            yield Outcome(
                outcome.rule,
                outcome.blocking,
                expand_mask(outcome.applicable),
                expand_mask(outcome.checked),
                expand_mask(outcome.failed),
                partial(_explain_case_rows, outcome.explain, rows),
                None if outcome.indeterminate is None else expand_mask(outcome.indeterminate),
            )


def _explain_case_rows(explain: Callable[[list[int]], list[str]], case_rows: IntArray, rows: list[int]) -> list[str]:
    return explain(case_rows.searchsorted(rows).tolist())


class _RuleGroup:
    """Rules that run on one table."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules = rules
        by_list_path: dict[Path | None, list[Expression]] = {}
        for rule in rules:
            for condition in rule.conditions:
                if isinstance(condition, Expression):
                    by_list_path.setdefault(condition.list_path, []).append(condition)
        # A call into Polars costs more than most expressions, so those with the same `list_path` share one.
        self._selects = []
        for group in by_list_path.values():
            columns = list(dict.fromkeys(column for expression in group for column in expression.columns))
            aliased = [expression.fails.alias(str(index)) for index, expression in enumerate(group)]
            self._selects.append((group, columns, aliased))

    def run(self, table: Table, decoded: Mask, sample_hashes: NDArray[np.float64] | None) -> Iterator[Outcome]:
        precomputed: dict[Condition, Failures] = {}
        value_masks = _ValueMasks(table, decoded)
        for group, columns, expressions in self._selects:
            masks = table.build_frame(columns).select_seq(expressions).to_numpy(order="fortran").T
            for expression, mask in zip(group, masks, strict=True):
                precomputed[expression] = Failures(mask, partial(expression.explain, table))
        for rule in self._rules:
            yield_to_requests()
            # Uniqueness samples by id instead.
            sampled = decoded if sample_hashes is None or rule.unique else decoded & (sample_hashes < rule.sample_rate)
            outcome = _evaluate_rule(rule, table, sampled, precomputed, value_masks)
            for column in rule.envelope_columns:
                if (has_value := value_masks[column]) is not None:
                    outcome = _mark_missing_envelope(rule, table, sampled & ~has_value, outcome)
            yield outcome


class _ValueMasks(dict[Column, Mask | None]):
    """The elements of each column that have a value of its type, or None if all those in `decoded` do."""

    def __init__(self, table: Table, decoded: Mask) -> None:
        self._table, self._empty_count = table, table.count_empty_documents(np.flatnonzero(~decoded).tolist())

    def __missing__(self, column: Column) -> Mask | None:
        series, path = self._table.series(column), column.path
        # An undecodable record adds a null to most columns. Counting nulls costs far less than building a mask.
        is_complete = series.null_count() == (0 if path.is_envelope or path.list_path else self._empty_count)
        mask = self[column] = None if is_complete else ~compute_null_mask(series)
        return mask


def compute_applicable_masks(rule: Rule, table: Table, row_mask: Mask) -> tuple[Mask, Mask | None, Mask | None]:
    """Return the rows of `row_mask` that `rule` applies to, the elements that match `when`, and its error rows."""
    if not all(table.has_path(column.path) for column in rule.envelope_columns):
        return np.zeros_like(row_mask), None, None
    if rule.case:
        row_mask = row_mask & compute_case_mask([rule.case], table)
    if rule.when is None:
        return row_mask, None, None
    rows = table.get_row_indices(rule.when.columns)
    matches, _, errors = rule.when.evaluate_masks(table, row_mask if rows is None else row_mask[rows])
    return _reduce_any_by_row(matches, rows, len(table)), matches, _reduce_any_by_row(errors, rows, len(table))


def encode_rule_ids(
    rule: Rule, table: Table, row_mask: Mask, hash_ids: IdHasher | None = None
) -> tuple[IntArray, list[bytes]]:
    """Like `Unique.encode_ids`, for only the records of the rule's case."""
    assert rule.unique
    if rule.case is None:
        return rule.unique.encode_ids(table, row_mask, hash_ids)
    if (selection := rule.case.select_records(table)) is None:
        return np.empty(0, np.int64), []
    rows, encoded_ids = rule.unique.encode_ids(selection.table, row_mask[selection.rows], hash_ids)
    return selection.rows[rows], encoded_ids


def _evaluate_rule(
    rule: Rule, table: Table, sampled: Mask, precomputed: dict[Condition, Failures], value_masks: _ValueMasks
) -> Outcome:
    applicable, when_matches, when_errors = compute_applicable_masks(rule, table, sampled)
    checked, failed = np.zeros(len(applicable), bool), np.zeros(len(applicable), bool)
    failure_groups: list[tuple[Mask, Callable[[list[int]], list[str]]]] = []
    if rule.when and when_errors is not None:
        reason = f"when: {rule.when.text} cannot be evaluated"
        failure_groups.append((when_errors, lambda rows: [reason] * len(rows)))
    for condition in rule.conditions:
        rows = table.get_row_indices(condition.columns)
        row_mask = applicable if rows is None else applicable[rows]
        if rule.when and when_matches is not None and rows is not None and rule.when.list_path == condition.list_path:
            row_mask = when_matches
        failures = precomputed.get(condition) or condition.failures(table, row_mask)
        if (mask := failures.mask & row_mask).any():
            explain = failures.explain if rows is None else partial(_explain_first_failure, failures, mask, rows)
            failure_groups.append((_reduce_any_by_row(mask, rows, len(table)), explain))
        has_result = _find_values(condition, value_masks, rows) if failures.checked is None else failures.checked
        checked |= _reduce_any_by_row(row_mask if has_result is None else row_mask & has_result, rows, len(table))
    outcome = Outcome(rule.name, rule.blocking, applicable, checked, failed, lambda rows: [])
    for failed_rows, explain in failure_groups:
        outcome = outcome.merge_failures(failed_rows, explain)
    return outcome.mark_indeterminate(checked) if rule.reference else outcome


def _find_values(condition: Condition, value_masks: _ValueMasks, rows: IntArray | None) -> Mask | None:
    """Return the elements in which the field of `condition` has a value, or None if it checks every element."""
    if not condition.types or condition.dimension == "completeness":
        return None
    column = condition.columns[0]
    has_value = value_masks[column]
    return has_value if has_value is None or rows is None or column.path.list_path else has_value[rows]


def _mark_missing_envelope(rule: Rule, table: Table, row_mask: Mask, outcome: Outcome) -> Outcome:
    """Mark the rows in `row_mask`, which lack a key, header or timestamp, unless `rule` checked or excludes them."""
    row_mask = row_mask & ~outcome.checked
    if rule.when and row_mask.any() and all(table.has_path(column.path) for column in rule.when.columns):
        rows = table.get_row_indices(rule.when.columns)
        element_mask = row_mask if rows is None else row_mask[rows]
        matches, mismatches, _ = rule.when.evaluate_masks(table, element_mask)
        # A null result excludes a record too, unless the missing envelope may have caused it.
        reads_envelope = any(column.path.is_envelope for column in rule.when.columns)
        row_mask = _reduce_any_by_row(element_mask & ~mismatches if reads_envelope else matches, rows, len(table))
    return outcome.mark_indeterminate(row_mask)


def _reduce_any_by_row(mask: Mask, rows: IntArray | None, row_count: int) -> Mask:
    return mask if rows is None else build_mask(rows[mask], row_count)


def _explain_first_failure(failures: Failures, mask: Mask, rows: IntArray, requested_rows: list[int]) -> list[str]:
    """A record's message is that of its first failing element."""
    element_indices = np.flatnonzero(mask)
    return failures.explain(element_indices[np.searchsorted(rows[element_indices], requested_rows)].tolist())
