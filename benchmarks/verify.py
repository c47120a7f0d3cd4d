"""Verifies a run's output with a read_committed consumer. A run with incorrect output has no result."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from operator import itemgetter

import numpy as np
import orjson
from confluent_kafka import KafkaError, KafkaException, Message, TopicPartition

from benchmarks.implementations import BenchmarkError, Contender
from benchmarks.topics import BenchmarkTopics, RunConfig
from benchmarks.workload import DUPLICATE_RULE, Record

_COMMIT_TIMEOUT_SECONDS = 30


class SentRecords:
    """A summary of the source, by sequence number. Millions of full records would evict the broker's page cache."""

    def __init__(self, records: Iterable[Record]) -> None:
        self.violated_rules: dict[int, str] = {}
        self.duplicates_by_original: dict[int, list[int]] = defaultdict(list)
        rows = np.fromiter(self._summarize_records(records), np.dtype((np.int64, 4)))
        self.digests, self.timestamps, self.partitions, self.value_sizes = rows.T

    def __len__(self) -> int:
        return len(self.digests)

    def _summarize_records(self, records: Iterable[Record]) -> Iterator[tuple[int, int, int, int]]:
        for sequence_number, record in enumerate(records):
            if record.violated_rule is not None:
                self.violated_rules[sequence_number] = record.violated_rule
            if record.duplicate_of is not None:
                self.duplicates_by_original[record.duplicate_of].append(sequence_number)
            digest = hash((record.key, record.value, tuple(record.headers)))
            yield digest, record.timestamp, record.partition, len(record.value)


class OutputVerifier:
    """Call `read_committed_records` while the worker runs, and `verify_records` after it has stopped."""

    def __init__(self, contender: Contender, topics: BenchmarkTopics, run_config: RunConfig) -> None:
        self._contender, self._topics, self._run_config = contender, topics, run_config
        self._positions: list[TopicPartition] = []
        self._batches: list[np.ndarray] = []  # the rows are sequence numbers, digests, timestamps and partitions
        self._failed_rules: dict[int, list[str]] = {}

    def skip_committed_records(self) -> None:
        for _ in self._read_to_end():
            pass

    def read_committed_records(self, record_count: int) -> None:
        """Wait until `record_count` records are committed, and read them."""
        deadline = None
        while (missing_count := record_count - sum(batch.shape[1] for batch in self._batches)) > 0:
            if deadline and time.monotonic() > deadline:
                raise BenchmarkError(f"{missing_count:,} records are missing")
            self._batches += map(self._summarize_messages, self._read_to_end())
            deadline = deadline or time.monotonic() + _COMMIT_TIMEOUT_SECONDS

    def verify_records(self, sent: SentRecords) -> None:
        """Raise BenchmarkError unless every record was delivered once, unmodified, to the topic for its verdict."""
        self._batches += map(self._summarize_messages, self._read_to_end())
        sequence_numbers, digests, timestamps, partitions = np.concatenate(self._batches, axis=1)
        delivery_counts = np.bincount(sequence_numbers, minlength=len(sent))
        _reject_records(np.flatnonzero(delivery_counts > 1), "was delivered twice")
        _reject_records(np.flatnonzero(delivery_counts == 0), "is missing")
        _reject_records(sequence_numbers[digests != sent.digests[sequence_numbers]], "was modified")
        is_clean = ~np.isin(sequence_numbers, list(self._failed_rules))
        clean_numbers, clean_partitions = sequence_numbers[is_clean], partitions[is_clean]
        _reject_records(clean_numbers[timestamps[is_clean] != sent.timestamps[clean_numbers]], "has a new timestamp")
        if self._contender.preserves_order:
            _reject_records(clean_numbers[clean_partitions != sent.partitions[clean_numbers]], "changed partition")
            for partition in range(self._topics.partition_count):
                numbers = clean_numbers[clean_partitions == partition]
                _reject_records(numbers[1:][np.diff(numbers) < 0], "is out of order")
        expected_rules = self._compute_expected_rules(sent) if self._contender.evaluates_rules else {}
        for sequence_number in expected_rules.keys() | self._failed_rules.keys():
            actual, rule = self._failed_rules.get(sequence_number), expected_rules.get(sequence_number)
            if actual != (rule and [rule]):
                raise BenchmarkError(f"record {sequence_number} failed {actual}, expected {rule or 'no failure'}")

    def _compute_expected_rules(self, sent: SentRecords) -> dict[int, str]:
        """Partitions race, so the one clean copy of an id may be the first on any of them."""
        if not self._run_config.unique:
            return {index: rule for index, rule in sent.violated_rules.items() if rule != DUPLICATE_RULE}
        expected_rules = dict(sent.violated_rules)
        for original, duplicates in sent.duplicates_by_original.items():
            first_copies = {sent.partitions[index]: index for index in reversed([original, *duplicates])}.values()
            expected_rules[original] = DUPLICATE_RULE
            del expected_rules[next((index for index in first_copies if index not in self._failed_rules), original)]
        return expected_rules

    def _summarize_messages(self, messages: list[Message]) -> np.ndarray:
        headers = list(map(Message.headers, messages))
        sequence_numbers = list(map(int, map(itemgetter("seq"), map(dict, headers))))
        for index, topic in enumerate(map(Message.topic, messages)):
            if topic == self._run_config.quarantine:
                violations = orjson.loads(dict(headers[index])["streamdq.violations"])
                self._failed_rules[sequence_numbers[index]] = [violation["rule"] for violation in violations]
                headers[index] = [header for header in headers[index] if not header[0].startswith("streamdq.")]
        values = (
            self._revert_transform(messages, headers) if self._contender.replacement else map(Message.value, messages)
        )
        contents = zip(map(Message.key, messages), values, map(tuple, headers), strict=True)
        timestamps, partitions = map(itemgetter(1), map(Message.timestamp, messages)), map(Message.partition, messages)
        return np.array([sequence_numbers, list(map(hash, contents)), list(timestamps), list(partitions)], np.int64)

    def _revert_transform(self, messages: list[Message], headers: list[list]) -> Iterator[bytes]:
        """Yield the values as they were sent, and remove the header of a transformed record from `headers`."""
        original, transformed = self._contender.replacement
        for message, record_headers in zip(messages, headers, strict=True):
            value = message.value()
            if message.topic() == self._run_config.clean and original in value:
                raise BenchmarkError(f"the record at clean offset {message.offset()} was not transformed")
            if record_headers[-1][0] == "streamdq.transform":
                del record_headers[-1]
                value = value.replace(transformed, original)
            yield value

    def _read_to_end(self) -> Iterator[list[Message]]:
        """Yield batches of the committed records that no earlier call has read."""
        outputs, eof_partitions = (self._run_config.clean, self._run_config.quarantine), set()
        with self._topics.open_consumer(*outputs, enable_partition_eof=True, positions=self._positions) as consumer:
            while len(eof_partitions) < len(outputs) * self._topics.partition_count:
                messages = consumer.consume(2000, 0.02)
                if any(map(Message.error, messages)):
                    for event in filter(Message.error, messages):
                        if event.error().code() != KafkaError._PARTITION_EOF:
                            raise KafkaException(event.error())
                        eof_partitions.add((event.topic(), event.partition()))
                    messages = [message for message in messages if not message.error()]
                yield messages
            # A partition from which this consumer read nothing has no position.
            self._positions += [
                position for position in consumer.position(consumer.assignment()) if position.offset > 0
            ]


def _reject_records(sequence_numbers: np.ndarray, failure_message: str) -> None:
    if len(sequence_numbers):
        raise BenchmarkError(f"record {sequence_numbers[0]} {failure_message}")
