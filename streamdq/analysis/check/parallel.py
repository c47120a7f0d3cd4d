"""Evaluates batches in worker processes. Uniqueness is checked in the parent, which sees every record in order."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import override

import numpy as np

from streamdq.core.batch import Batch, IntArray, Mask, build_mask
from streamdq.core.claims import IdBatch
from streamdq.core.engine import Engine
from streamdq.core.errors import StreamdqError
from streamdq.core.formats.base import Format
from streamdq.core.lazy_values import LazyValues
from streamdq.core.paths import Path
from streamdq.core.ruleset import RuleSet
from streamdq.core.table import Column, Table
from streamdq.core.verdicts import Outcome, Verdicts
from streamdq.infra.worker_process import MAX_PENDING_CALLS, Call, WorkerCrashedError, WorkerProcess

_evaluator_cache: list[_WorkerEvaluator] = []  # in a worker process, its evaluator once loaded


@dataclass
class _WorkerResult:
    """A batch's verdicts without its records, which take longer to send back than to evaluate."""

    readable: Mask
    outcomes: dict[str, Outcome]
    ids: IdBatch
    unmatched_paths: dict[Path, int]  # empty once an earlier batch had none
    output: Batch | None  # as in `Verdicts`, if the parent writes it


type _QueueEntry = tuple[Batch, Call[_WorkerResult] | Verdicts]


class _LazyTable(Table):
    """Replaces a worker's table in the parent. It decodes only the duplicates that a violation message quotes."""

    def __init__(self, engine: Engine, batch: Batch, worker_result: _WorkerResult) -> None:
        super().__init__(batch, [])
        self._engine, self.ids = engine, replace(worker_result.ids, batch=batch)
        self.unmatched_paths = worker_result.unmatched_paths

    @override
    def describe(self, column: Column, element_indices: list[int]) -> list[str]:
        decoded = self._engine.transform_batch(self.batch.filter_rows(build_mask(element_indices, len(self.batch))))
        return decoded.table.describe(column, list(range(len(element_indices))))


class ParallelEngine(Engine):
    def __init__(
        self,
        rules: RuleSet,
        record_format: Format,
        load_rules: Callable[[], RuleSet],
        workers: list[WorkerProcess],
        max_messages_per_rule: int | None,
        *,
        needs_output: bool = True,
    ) -> None:
        """Each worker calls `load_rules`, and formats its first `max_messages_per_rule` messages (all if None).

        Without `needs_output`, workers do not return the records that they transform or mask.
        """
        super().__init__(rules, record_format)
        self._workers = workers
        self._task = partial(
            _evaluate_in_worker, load_rules, record_format, rules.fingerprint, max_messages_per_rule, needs_output
        )

    @override
    def evaluate_batches(self, batches: Iterable[Batch]) -> Iterator[Verdicts]:
        """Yield verdicts in order. As in one process, the error of the earliest batch is the one that is raised."""
        queue, max_queue_length = deque[_QueueEntry](), MAX_PENDING_CALLS * (len(self._workers) + 1)
        entries = map(self._start_evaluation, batches)
        try:
            while self._enqueue_entry(queue, entries):
                while queue and (len(queue) > max_queue_length or _is_done(queue[0][1])):
                    yield self._resolve_verdicts(*queue.popleft())
            while queue:
                yield self._resolve_verdicts(*queue.popleft())
        except WorkerCrashedError:
            raise StreamdqError("a worker process terminated unexpectedly; try --processes 1") from None

    @override
    def extract_ids(self, verdicts: Verdicts) -> IdBatch:
        return verdicts.table.ids if isinstance(verdicts.table, _LazyTable) else super().extract_ids(verdicts)

    @override
    def find_unmatched_paths(self, verdicts: Verdicts) -> dict[Path, int]:
        table = verdicts.table
        return table.unmatched_paths if isinstance(table, _LazyTable) else super().find_unmatched_paths(verdicts)

    def _enqueue_entry(self, queue: deque[_QueueEntry], entries: Iterator[_QueueEntry]) -> bool:
        """Return false at the end of `entries`."""
        try:
            queue.append(next(entries))
        except StopIteration:
            return False
        except StreamdqError:
            for entry in queue:
                self._resolve_verdicts(*entry)
            raise
        return True

    def _start_evaluation(self, batch: Batch) -> _QueueEntry:
        """The parent evaluates `batch` itself if every worker has a full queue, or if pickling it would be slow."""
        can_send = self.format.supports_multiprocessing or isinstance(batch.values, LazyValues)
        worker = min(self._workers, key=WorkerProcess.poll_replies)
        if can_send and worker.poll_replies() < MAX_PENDING_CALLS:
            return batch, worker.submit_call(partial(self._task, batch))
        return batch, self.evaluate_batch(batch)

    def _resolve_verdicts(self, batch: Batch, call_or_verdicts: Call[_WorkerResult] | Verdicts) -> Verdicts:
        if isinstance(call_or_verdicts, Verdicts):
            return call_or_verdicts
        result = call_or_verdicts.get_result()
        table, evaluated = _LazyTable(self, batch, result), np.ones(len(batch), bool)
        return Verdicts(table, evaluated, result.readable, result.outcomes, output=result.output)


def _is_done(call_or_verdicts: Call[_WorkerResult] | Verdicts) -> bool:
    return isinstance(call_or_verdicts, Verdicts) or call_or_verdicts.is_done()


class _WorkerEvaluator:
    """Omits what the parent no longer needs, given the results of this worker's earlier batches."""

    def __init__(self, engine: Engine, max_messages_per_rule: int | None) -> None:
        self._engine, self._max_messages_per_rule = engine, max_messages_per_rule
        self._message_counts: Counter[str] = Counter()
        self._has_unmatched_paths = True

    def evaluate_batch(self, batch: Batch, *, needs_output: bool) -> _WorkerResult:
        verdicts = self._engine.evaluate_batch(batch)
        ids = replace(self._engine.extract_ids(verdicts), batch=Batch([]))
        outcomes = {name: self._cache_messages(outcome) for name, outcome in verdicts.outcomes.items()}
        unmatched_paths = self._engine.find_unmatched_paths(verdicts) if self._has_unmatched_paths else {}
        self._has_unmatched_paths = bool(unmatched_paths) or not verdicts.readable_count
        return _WorkerResult(
            verdicts.readable, outcomes, ids, unmatched_paths, verdicts.output if needs_output else None
        )

    def _cache_messages(self, outcome: Outcome) -> Outcome:
        rows = np.flatnonzero(outcome.failed)
        if self._max_messages_per_rule is not None:
            rows = rows[: self._max_messages_per_rule - self._message_counts[outcome.rule]]
            self._message_counts[outcome.rule] += len(rows)
        messages = outcome.explain(rows.tolist()) if len(rows) else []
        distinct_messages = dict(zip(messages, messages, strict=True))  # pickle sends one object only once
        shared_messages = [distinct_messages[message] for message in messages]
        return replace(outcome, explain=partial(_get_cached_messages, rows, shared_messages))


def _evaluate_in_worker(
    load_rules: Callable[[], RuleSet],
    record_format: Format,
    fingerprint: str,
    max_messages_per_rule: int | None,
    needs_output: bool,
    batch: Batch,
) -> _WorkerResult:
    if not _evaluator_cache:
        if (rules := load_rules()).fingerprint != fingerprint:
            raise StreamdqError("the rules changed during the check")
        _evaluator_cache.append(_WorkerEvaluator(Engine(rules, record_format), max_messages_per_rule))
    return _evaluator_cache[0].evaluate_batch(batch, needs_output=needs_output)


def _get_cached_messages(cached_rows: IntArray, messages: list[str], rows: list[int]) -> list[str]:
    return [messages[index] for index in cached_rows.searchsorted(rows).tolist()]
