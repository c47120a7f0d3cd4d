"""Turns verdicts into records for the clean and quarantine topics."""

from dataclasses import dataclass, field, replace

import numpy as np
from confluent_kafka import KafkaError, Message

from streamdq.core.batch import Batch
from streamdq.core.errors import StreamdqError
from streamdq.core.priority import yield_to_requests
from streamdq.core.quarantine import build_quarantine_records
from streamdq.core.ruleset import DECODE_RULE, DELIVER_RULE, RuleSet
from streamdq.core.sensitive import KEY_PATH
from streamdq.core.verdicts import Outcome, Verdicts
from streamdq.infra.kafka.cluster import Cluster, Topic
from streamdq.infra.kafka.outputs import OutputTopic
from streamdq.infra.kafka.topic_config import TopicConfig
from streamdq.infra.kafka.writer import Codec

_TOO_LARGE_ERROR_CODES = (KafkaError.MSG_SIZE_TOO_LARGE, KafkaError.RECORD_LIST_TOO_LARGE)


@dataclass
class ObservedSizeLimits:
    """Sizes that the broker rejected despite the topic settings. Without them, the gate would retry forever."""

    topic_configs: list[TopicConfig] = field(default_factory=list)  # of the outputs, when the sizes were observed
    codec: Codec = "lz4"  # the faster one, until a record needs zstd; a producer has only one
    max_batch_bytes: int = 1_000_000
    rejected_record_bytes: dict[str, int] = field(default_factory=dict)

    def update_from_failures(self, delivery_failures: list[tuple[KafkaError, Message]]) -> None:
        oversized = [message for error, message in delivery_failures if error.code() in _TOO_LARGE_ERROR_CODES]
        if oversized and self.codec == "lz4":
            self.codec = "zstd"
        elif oversized:
            largest = max(oversized, key=len)
            if len(largest) > self.max_batch_bytes or len(oversized) == 1:  # it was alone in its record batch
                self.rejected_record_bytes[str(largest.topic())] = max(len(largest), 1024)
            else:
                self.max_batch_bytes = max(self.max_batch_bytes // 4, 1)

    def apply_to_output(self, output: OutputTopic) -> OutputTopic:
        size_bytes = self.rejected_record_bytes.get(output.topic.name, output.rejected_record_bytes)
        return replace(output, rejected_record_bytes=size_bytes)


@dataclass(frozen=True)
class Router:
    gate: str
    source: Topic
    clean: OutputTopic
    quarantine: OutputTopic

    def verify_masks(self, cluster: Cluster, rules: RuleSet) -> None:
        """In a compacted topic, replay and audit must match each clean key with its source key."""
        masks_key = any(mask.column.path == KEY_PATH for mask in rules.masks)
        if masks_key and (self.clean.is_compacted or cluster.get_topic_config(self.source.name).is_compacted):
            raise StreamdqError(f"$key cannot be masked, because {self.source.name} or its clean topic is compacted")

    def check_deliverable(self, verdicts: Verdicts, now_ms: int) -> None:
        """Fail the records that the clean topic would reject. Call this before their ids are claimed."""
        reasons = self.clean.find_undeliverable_rows(verdicts.clean_batch, now_ms)
        if not verdicts.outcomes[DECODE_RULE].blocking:  # an override must not pass a record that was not read in full
            if verdicts.is_masked:
                undecoded_rows = np.flatnonzero(verdicts.outcomes[DECODE_RULE].failed).tolist()
                reasons |= dict.fromkeys(undecoded_rows, "it does not decode, so it cannot be masked")
            reasons |= verdicts.batch.unreadable
        verdicts.add_outcome(Outcome.from_reasons(DELIVER_RULE, verdicts.evaluated, reasons))

    def route_records(self, verdicts: Verdicts, fingerprint: str) -> list[Batch]:
        batch, rejected_mask = verdicts.batch, verdicts.compute_rejected_mask()
        clean_mask = verdicts.evaluated & ~rejected_mask
        if clean_mask.all():
            return [self.assign_destination(self.clean, verdicts.clean_batch)]
        yield_to_requests()
        violations = verdicts.collect_violations(rejected_mask)
        yield_to_requests()
        keys, values, headers = build_quarantine_records(
            batch, violations, self.gate, fingerprint, self.quarantine.can_fit_record, self.quarantine.max_record_bytes
        )
        partitions = batch.partition_array[rejected_mask].tolist()
        quarantine_batch = Batch(values, keys=keys, headers=headers, partitions=partitions)
        return [
            self.assign_destination(self.clean, verdicts.clean_batch.filter_rows(clean_mask)),
            self.assign_destination(self.quarantine, quarantine_batch),
        ]

    def assign_destination(self, output: OutputTopic, batch: Batch) -> Batch:
        partitions = batch.partitions if output.is_copartitioned else None
        return replace(batch, origin=output.topic.name, partitions=partitions)
