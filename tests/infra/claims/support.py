"""Records, rules and a brute-force oracle for the tests of claims."""

import json
import threading
from dataclasses import dataclass
from pathlib import Path

from streamdq.config.rules import compile_rules
from streamdq.core.batch import Batch
from streamdq.core.engine import Engine
from streamdq.formats.json.codec import JsonFormat
from streamdq.infra.claims.late import LateClaims
from streamdq.infra.claims.manager import ClaimManager, GateNames

WINDOW_MS_BY_FIELD = {"a": 60_000, "b": 25_000, "w": 40_000, "c": 50_000}  # a duplicate `w` only warns
MAX_COUNT_BY_FIELD = {"c": 3}  # the other fields are unique
START_MS, DAY_MS = 1_800_000_000_000, 86_400_000


@dataclass
class Row:
    fields: dict
    timestamp_ms: int
    partition: int = 0
    offset: int = 0

    @property
    def position(self):
        return f"in:{self.partition}:{self.offset}"

    def find_conflicts(self, others, name):
        """Return the rows of `others` that fill a window with this row's id, if this row is in that window."""
        window_ms, max_count = WINDOW_MS_BY_FIELD[name], MAX_COUNT_BY_FIELD.get(name, 1)
        owners = [other for other in others if name in self.fields and other.fields.get(name) == self.fields[name]]
        conflicts = []
        for last in [self, *owners]:
            window = range(last.timestamp_ms - window_ms + 1, last.timestamp_ms + 1)
            window_owners = [owner for owner in owners if owner.timestamp_ms in window]
            if self.timestamp_ms in window and len(window_owners) >= max_count:
                conflicts += window_owners
        return conflicts


def create_engine(unique_fields):
    fields = {name: {"unique_within": f"{WINDOW_MS_BY_FIELD[name] // 1000}s"} for name in unique_fields}
    for name in MAX_COUNT_BY_FIELD.keys() & fields.keys():
        fields[name] = {"max_count": MAX_COUNT_BY_FIELD[name], "within": fields[name]["unique_within"]}
    fields.get("w", {})["on_fail"] = "warn"
    return Engine(compile_rules({"fields": {**fields, "price": {"min": 0}}}, Path()), JsonFormat())


def create_manager(kafka, redis_url, engine, clean="clean"):
    names = GateNames("gate", "streamdq.gate", "in", clean, clean and "quarantine")
    return ClaimManager(names, engine.rules, JsonFormat, kafka, redis_url, None, threading.Event())


def make_rows(*all_fields, start_ms=START_MS):
    """Return rows of partition 0. The field `t` is milliseconds after `start_ms`."""
    return [Row(fields, start_ms + fields.get("t", 0), 0, offset) for offset, fields in enumerate(all_fields)]


def build_batch(rows, topic="in"):
    values, timestamps_ms = [json.dumps(row.fields).encode() for row in rows], [row.timestamp_ms for row in rows]
    offsets, partitions, nulls = [row.offset for row in rows], [row.partition for row in rows], [None] * len(rows)
    return Batch(values, topic, offsets, partitions, timestamps_ms, nulls, nulls)


def claim_late_ids(manager, ids):
    late_claims = LateClaims(manager)
    late_claims.add_ids(ids)
    return late_claims.claim_ids(ids, lambda: None)


def extract_ids(engine, rows):
    return engine.extract_ids(engine.evaluate_batch(build_batch(rows)))


def shift_last_use_back(client, elapsed_ms):
    """Redis's clock cannot be set, so this backdates the last use of each generation."""
    for last_used_key in client.keys("*:used"):
        for generation in client.zrange(last_used_key, 0, -1):
            client.zincrby(last_used_key, -elapsed_ms // 1000, generation)


def dump_keys(client):
    return {key: client.dump(key) for key in client.scan_iter()}


def restore_keys(client, snapshot):
    client.flushdb()
    for key, dump in snapshot.items():
        client.restore(key, 0, dump)


def change_replication_id(client):
    """Demote the server and promote it again, which keeps its data and its connections."""
    address = client.connection_pool.connection_kwargs
    client.replicaof(address["host"], address["port"])
    client.replicaof("NO", "ONE")
