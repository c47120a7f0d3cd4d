"""Helpers that evaluate records with the engine."""

import json
from pathlib import Path

from ruamel.yaml import YAML

from streamdq.config.rules import compile_rules
from streamdq.core.batch import Batch
from streamdq.core.engine import Engine
from streamdq.core.memory_claims import MemoryClaims
from streamdq.formats.json.codec import JsonFormat

NOW_MS = 1_767_225_600_000  # 2026-01-01


def build_engine(rules, sample_ratio=1.0):
    """Build an engine from `rules`, which is the text of a rule file or its parsed content."""
    data = YAML(typ="safe").load(rules) if isinstance(rules, str) else rules
    return Engine(compile_rules(data, Path()), JsonFormat(), sample_ratio)


def build_batch(records, **envelope):
    values = [json.dumps(record).encode() if isinstance(record, dict) else record for record in records]
    return Batch(values, **envelope)


def evaluate_batch(engine, batch, claims=None):
    verdicts = engine.evaluate_batch(batch)
    engine.deduplicate_batch(verdicts, (claims or MemoryClaims()).claim_ids)
    return verdicts


def extract_messages(verdicts):
    """For each evaluated record, return a mapping from failed rule name to message."""
    record_violations = verdicts.collect_violations(verdicts.evaluated).values()
    return [{violation["rule"]: violation["message"] for violation in violations} for violations in record_violations]


def get_failure_messages(rules, records, **envelope):
    return extract_messages(evaluate_batch(build_engine(rules), build_batch(records, **envelope)))


def get_failed_rules(rules, records, **envelope):
    """For each record, return the names of the rules that it failed."""
    return [list(record_messages) for record_messages in get_failure_messages(rules, records, **envelope)]


def evaluate_in_batches(engine, records, batch_size):
    """Return the failure messages of `records`, evaluated in batches of `batch_size` that share one claim store."""
    claims, record_messages = MemoryClaims(), []
    for start_index in range(0, len(records), batch_size):
        batch_records = records[start_index : start_index + batch_size]
        batch = build_batch(batch_records, offsets=range(start_index, start_index + len(batch_records)))
        record_messages += extract_messages(evaluate_batch(engine, batch, claims))
    return record_messages
