"""Evaluates rules on batches. Every interface uses `Engine`, so a record gets the same verdict everywhere."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from streamdq.core.batch import Batch, IntArray, Mask, build_mask, split_by_weight
from streamdq.core.claims import NO_TIMESTAMP, ClaimFunction, IdBatch
from streamdq.core.formats.base import Document, Format
from streamdq.core.lazy_values import LazyValues
from streamdq.core.masking import BatchMasker
from streamdq.core.memory_claims import MemoryClaims
from streamdq.core.paths import Path
from streamdq.core.plan import Plan, compute_applicable_masks, encode_rule_ids
from streamdq.core.priority import iter_yielding
from streamdq.core.ruleset import DECODE_RULE, MASK_RULE, TRANSFORM_RULE, Rule, RuleSet, count_rules_per_record
from streamdq.core.sampling import hash_to_unit_interval
from streamdq.core.table import Table, find_list_path
from streamdq.core.transform.header import add_transform_header
from streamdq.core.transform.mask_writer import MaskWriter
from streamdq.core.transform.transformer import Transformer
from streamdq.core.verdicts import Outcome, Verdicts

# A unit of work is one rule on one list element. Memory is proportional to work, whatever the size of the input.
_RECORD_WORK = 4  # one rule on one record, which can also produce a violation
_OTHER_CASE_RULES_PER_WORK = 32  # the rule of another case adds at most three flags to a record
_MAX_BATCH_WORK = 12_000 * 40 * _RECORD_WORK  # a full fetch is split only if there are over 40 rules


class Engine:
    """`evaluate_batch` applies the rules that need only the record; `deduplicate_batch` then applies uniqueness."""

    def __init__(self, rules: RuleSet, record_format: Format, sample_rate: float = 1.0) -> None:
        self.rules = rules
        self.format = record_format.bind_paths(rules.columns_by_path)
        self._sample_rate = sample_rate
        # Uniqueness samples by id and monitors measure every record, so with either, every record is decoded.
        self.skips_unsampled = sample_rate < 1 and not rules.unique_rules and not rules.monitors
        self._batch_decoder = self.format.batch_decoder(rules.paths)
        self._plan = Plan(rules)
        self._transformer = None
        if rules.transforms:
            self._transformer = Transformer(rules, self.format, self._batch_decoder, self._create_table)
        self._mask_writer = MaskWriter(rules, self.format) if rules.masks else None
        self._list_rule_count = count_rules_per_record(rule for rule in rules.rules if find_list_path(rule.columns))
        rule_count = count_rules_per_record(rules.rules)
        self._record_work = rule_count * _RECORD_WORK + (len(rules.rules) - rule_count) // _OTHER_CASE_RULES_PER_WORK

    def compute_row_ranges(self, batch: Batch) -> list[range]:
        """Return the consecutive parts of `batch` that can each be evaluated in bounded memory."""
        work = np.full(len(batch), self._record_work)
        if self._list_rule_count:
            element_counts = np.fromiter(self.format.estimate_element_counts(batch.values), np.int64, len(batch))
            work += element_counts * self._list_rule_count
        return split_by_weight(work, _MAX_BATCH_WORK)

    def split_batches(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        for batch in batches:
            yield from map(batch.slice_rows, self.compute_row_ranges(batch))

    def evaluate_batch(self, batch: Batch, sampling_values: Sequence[Any] | None = None) -> Verdicts:
        """If `skips_unsampled` is true, the batch in the result has only the sampled records.

        `sampling_values` are the values before a replay's fix, which must not remove a record from a rule's sample.
        """
        if self.skips_unsampled:
            batch = batch.filter_rows(self.compute_sample_mask(batch.values))
        verdicts = self.transform_batch(batch)
        has_sampled_rules = any(rule.sample_rate < 1 for rule in self.rules.rules)
        sample_hashes = self._hash_values(sampling_values or batch.values) if has_sampled_rules else None
        for outcome in self._plan.run(verdicts.table, verdicts.decoded, sample_hashes):
            verdicts.add_outcome(outcome)
        if self._transformer or self._mask_writer:
            verdicts.output = add_transform_header(batch, self._mask_records(verdicts))
        return verdicts

    def evaluate_batches(self, batches: Iterable[Batch]) -> Iterator[Verdicts]:
        """Apply every rule except uniqueness to each batch, in order. A subclass may evaluate in parallel."""
        return map(self.evaluate_batch, batches)

    def evaluate_and_deduplicate(self, batches: Iterable[Batch]) -> Iterator[Verdicts]:
        """Apply every rule to each part of each batch. Uniqueness covers only `batches`, not a gate's claims."""
        claims = MemoryClaims()
        for verdicts in self.evaluate_batches(self.split_batches(batches)):
            self.deduplicate_batch(verdicts, claims.claim_ids)
            yield verdicts
            del verdicts  # otherwise two batches are decoded at a time

    def compute_sample_mask(self, values: Sequence[Any]) -> Mask:
        """If `skips_unsampled` is true, a reader may omit the records outside this mask."""
        return self._hash_values(values) < self._sample_rate

    def decode_batch(self, batch: Batch) -> Verdicts:
        """Decode the records as they are."""
        return self._read_batch(batch, None)

    def transform_batch(self, batch: Batch) -> Verdicts:
        """Decode the records as the rules read them."""
        return self._read_batch(batch, self._transformer)

    def _read_batch(self, batch: Batch, transformer: Transformer | None) -> Verdicts:
        documents, errors = self._batch_decoder(batch)
        errors |= batch.unreadable
        table, transform_errors = self._create_table(batch, documents), dict[int, str]()
        present = np.ones(len(batch), bool)
        if not isinstance(batch.values, LazyValues) and not all(batch.values):
            present = np.array([value is not None for value in batch.values])
            present[list(errors)] = True
        if transformer:
            row_mask = present & ~build_mask(list(errors), len(batch))
            table, transform_errors = transformer.transform_table(table, row_mask, errors)
        evaluated = np.ones(len(batch), bool)
        if self._sample_rate < 1 and not self.skips_unsampled:
            evaluated = self._sample_by_id(table, batch)
        verdicts = Verdicts(table, evaluated, present & ~build_mask(list(errors), len(batch)))
        verdicts.add_outcome(_build_outcome(DECODE_RULE, present & evaluated, errors))
        if transformer:
            verdicts.original = batch
            outcome = _build_outcome(TRANSFORM_RULE, verdicts.decoded, transform_errors)
            is_complete = all(transform.has_inputs(table) for transform in self.rules.transforms)
            verdicts.add_outcome(outcome if is_complete else outcome.mark_indeterminate(verdicts.decoded))
        return verdicts

    def _create_table(self, batch: Batch, documents: Sequence[Document]) -> Table:
        sensitive_paths = self.rules.redacted_paths
        masker = BatchMasker(sensitive_paths, self.format, batch) if sensitive_paths.paths else None
        return Table(batch, documents, all_text=self.format.all_text, masker=masker)

    def _mask_records(self, verdicts: Verdicts) -> Batch:
        """Records that have failed are masked too, since an override or a waiver may still pass them."""
        if self._mask_writer is None:
            return verdicts.table.batch
        batch, errors = self._mask_writer.mask_records(verdicts.table, verdicts.decoded)
        verdicts.add_outcome(_build_outcome(MASK_RULE, verdicts.decoded, errors))
        verdicts.is_masked = True
        return batch

    def find_unmatched_paths(self, verdicts: Verdicts) -> dict[Path, int]:
        """Return the paths for which no record has a value, except Kafka metadata that the source does not provide.

        Each has the number of decoded records that lack it. For the field of a case, only that case's records count.
        """
        table, record_count, record_counts = verdicts.table, verdicts.readable_count, {}
        for path, column in self.rules.columns_by_path.items():
            if not table.has_path(path):
                continue
            if cases := self.rules.cases_by_path.get(path):
                selections = [selection for case in cases if (selection := case.select_records(table))]
                if not any(selection.table.has_values(column) for selection in selections):
                    record_counts[path] = sum(int(np.count_nonzero(verdicts.readable[rows])) for rows, _ in selections)
            elif not table.has_values(column):
                record_counts[path] = record_count
        return record_counts

    def deduplicate_batch(self, verdicts: Verdicts, claim_ids: ClaimFunction) -> None:
        """Apply uniqueness. It runs last, so that a record that fails another rule claims no id."""
        if self.rules.unique_rules:
            ids = self.extract_ids(verdicts)
            self.record_duplicates(verdicts, ids, claim_ids(ids) if len(ids) else {})

    def record_duplicates(
        self, verdicts: Verdicts, ids: IdBatch, owner_by_entry: dict[int, str], unverified_mask: Mask | None = None
    ) -> None:
        """`owner_by_entry` is the result of a `ClaimFunction` for `ids`, which may lack those in `unverified_mask`."""
        owners: list[dict[int, str]] = [{} for _ in ids.applicable_masks]
        entries = list(owner_by_entry)
        rule_indices, rows = ids.rule_indices[entries].tolist(), ids.rows[entries].tolist()
        for rule_index, row, owner in zip(rule_indices, rows, owner_by_entry.values(), strict=True):
            owners[rule_index][row] = owner
        for rule_index, (rule, unique) in enumerate(self.rules.unique_rules):
            outcome, entry_mask = verdicts.outcomes[rule.name], ids.rule_indices == rule_index
            applicable, checked = ids.applicable_masks[rule_index], ids.to_row_mask(entry_mask)
            outcome = replace(outcome, applicable=applicable | outcome.failed, checked=checked | outcome.failed)
            if unverified_mask is not None and unverified_mask.any():
                outcome = outcome.mark_indeterminate(ids.to_row_mask(entry_mask & unverified_mask))
            explain = partial(unique.explain_duplicates, verdicts.table, owners[rule_index])
            verdicts.add_outcome(outcome.merge_failures(build_mask(list(owners[rule_index]), len(checked)), explain))

    def read_source_ids(self, batch: Batch) -> IdBatch:
        """Return the ids that records of the source, quarantine or deferred topic would claim."""
        return self.extract_ids(self.transform_batch(batch))

    def read_clean_ids(self, batch: Batch) -> IdBatch:
        """Return the ids that records of the clean topic have claimed. They are already transformed and masked."""
        return self._build_ids(self.decode_batch(batch), is_clean=True)

    def extract_ids(self, verdicts: Verdicts) -> IdBatch:
        """A masked id is claimed by its hash, which is all that the clean topic has to restore the claim."""
        return self._build_ids(verdicts, is_clean=False)

    def _build_ids(self, verdicts: Verdicts, *, is_clean: bool) -> IdBatch:
        table, rules = verdicts.table, self.rules.unique_rules
        applicable_masks, rows_by_rule, all_digests = [], [], []
        for rule, _ in rules:
            row_mask = compute_applicable_masks(rule, table, verdicts.decoded)[0]
            rows, encoded_ids = self._encode_ids(rule, table, row_mask, is_clean=is_clean)
            digests = list(map(xxh3_128_digest, iter_yielding(encoded_ids)))
            if (sample_rate := min(rule.sample_rate, self._sample_rate)) < 1:
                sampled_indices = np.flatnonzero(hash_to_unit_interval(encoded_ids) < sample_rate)
                rows, digests = rows[sampled_indices], [digests[entry] for entry in sampled_indices.tolist()]
                row_mask = build_mask(rows, len(table))
            applicable_masks.append(row_mask)
            rows_by_rule.append(rows)
            all_digests += digests
        rows = np.concatenate([np.empty(0, np.int64), *rows_by_rule])
        rule_indices = np.repeat(np.arange(len(rules)), list(map(len, rows_by_rule)))
        order = np.argsort(rows, kind="stable")
        rows, rule_indices = rows[order], rule_indices[order]
        is_blocking = np.array([verdicts.outcomes.get(rule.name, rule).blocking for rule, _ in rules], bool)
        return IdBatch(
            verdicts.batch,
            applicable_masks,
            rows,
            rule_indices,
            digests=np.frombuffer(b"".join(all_digests), "V16")[order],
            timestamps_ms=self._get_timestamps_ms(table)[rows],
            windows_ms=np.array([unique.window_ms for _, unique in rules], np.int64)[rule_indices],
            max_counts=np.array([unique.max_count for _, unique in rules], np.int64)[rule_indices],
            blocking=is_blocking[rule_indices],
            claim_mask=~verdicts.compute_rejected_mask()[rows],
        )

    def _encode_ids(self, rule: Rule, table: Table, row_mask: Mask, *, is_clean: bool) -> tuple[IntArray, list[bytes]]:
        masks = self.rules.get_id_masks(rule) if self.rules.masks else ()
        hash_ids = partial(self.rules.hasher.hash_ids, masks, is_clean=is_clean) if masks else None
        return encode_rule_ids(rule, table, row_mask, hash_ids)

    def _get_timestamps_ms(self, table: Table) -> IntArray:
        if table.batch.timestamps is not None:
            return table.batch.timestamp_array
        if self.rules.event_time:
            return table.get_epoch_ms(self.rules.event_time)
        return np.full(len(table), NO_TIMESTAMP)

    def _hash_values(self, values: Sequence[Any]) -> NDArray[np.float64]:
        return hash_to_unit_interval(self.format.as_bytes(values))

    def _sample_by_id(self, table: Table, original: Batch) -> Mask:
        """Sample by id, so that records with the same id are all in the sample or all outside it."""
        id_hashes = np.full(len(table), np.inf)
        for rule, _ in self.rules.unique_rules:
            rows, encoded_ids = self._encode_ids(rule, table, np.ones(len(table), bool), is_clean=False)
            previous_hashes = id_hashes[rows]
            id_hashes[rows] = np.minimum(previous_hashes, hash_to_unit_interval(encoded_ids))
        return np.where(np.isinf(id_hashes), self._hash_values(original.values), id_hashes) < self._sample_rate


def _build_outcome(rule: str, checked: Mask, errors: dict[int, str]) -> Outcome:
    return Outcome.from_reasons(rule, checked, {row: error for row, error in errors.items() if checked[row]})
