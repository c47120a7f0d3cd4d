"""The verdicts that a gate would give now, with no effect on the gate."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from streamdq.config.topology import Topology
from streamdq.core.batch import Batch, Mask, build_mask
from streamdq.core.claims import IdBatch
from streamdq.core.engine import Engine
from streamdq.core.formats.base import Format
from streamdq.core.memory_claims import MemoryClaims
from streamdq.core.verdicts import Verdict
from streamdq.formats.json.codec import JsonFormat
from streamdq.formats.json.settings import JsonSettings
from streamdq.gate.gate import Gate
from streamdq.gate.validation.json_input import TranscodingJsonFormat
from streamdq.infra import metrics
from streamdq.infra.claims.entries import LOOKUP_PARTITION
from streamdq.infra.claims.manager import ClaimManager
from streamdq.infra.clock import get_now_ms
from streamdq.infra.connections import Connections


class Validator:
    """Not thread-safe. It does not share the gate's engine, because a format may keep state during a batch."""

    def __init__(self, connections: Connections, *, as_json: bool) -> None:
        """With `as_json`, values are plain JSON, whatever the gate's format."""
        self._connections, self._is_json = connections, as_json
        self._engines: dict[str, tuple[Gate, Engine]] = {}

    def evaluate_batch(self, gate: Gate, batch: Batch, request_sizes: Sequence[int] = ()) -> list[Verdict]:
        """Raise `Unavailable` if a dependency is down. `request_sizes` is the record count of each request in `batch`.

        A record can duplicate an earlier one in its request, but not one in another request, which may never be stored.
        """
        engine = self._get_engine(gate)
        gate.cluster_state.wait_until_caught_up()  # otherwise an override could be missed
        results, request_claims = [], _RequestClaims(request_sizes) if max(request_sizes, default=1) > 1 else None
        for rows in engine.compute_row_ranges(batch):
            if isinstance(engine.format, TranscodingJsonFormat):
                engine.format.begin_batch()
            verdicts = engine.evaluate_batch(batch.slice_rows(rows))
            if isinstance(engine.format, TranscodingJsonFormat):
                engine.format.adjust_verdicts(verdicts)
            gate.adjust_verdicts(verdicts, gate.state.latest_router)
            if gate.reference_manager:  # a reference that may still arrive leaves its rule unchecked
                gate.reference_manager.check_references(verdicts, get_now_ms(), is_from_source=False)
            if gate.claim_manager:
                ids = engine.extract_ids(verdicts)
                engine.record_duplicates(verdicts, ids, *_lookup_owners(gate.claim_manager, request_claims, rows, ids))
            results += verdicts.to_list()
        invalid_count = sum(not verdict.valid for verdict in results)
        metrics.VALIDATIONS.labels(gate.name, "valid").inc(len(batch) - invalid_count)
        metrics.VALIDATIONS.labels(gate.name, "invalid").inc(invalid_count)
        return results

    def _get_engine(self, gate: Gate) -> Engine:
        """The engine ignores an observe-only gate's `sample`, so that every record gets a verdict."""
        if gate.name not in self._engines or self._engines[gate.name][0] is not gate:
            self._engines[gate.name] = gate, Engine(gate.topology.rules, self._open_format(gate.topology))
        return self._engines[gate.name][1]

    def _open_format(self, topology: Topology) -> Format:
        if self._is_json and isinstance(topology.format, JsonSettings):  # the gate enforces no JSON schema
            return JsonFormat()
        gate_format = topology.format.open(self._connections)
        if self._is_json:
            return TranscodingJsonFormat(gate_format, topology.settings.source, topology.rules)
        return gate_format


def _lookup_owners(
    claim_manager: ClaimManager, request_claims: _RequestClaims | None, rows: range, ids: IdBatch
) -> tuple[dict[int, str], Mask | None]:
    """Return the owners of the duplicate entries of `ids` and the unverified entries, without claiming any id."""
    if not len(ids):
        return {}, None
    record_count = len(ids.batch)
    sentinel_batch = replace(ids.batch, partitions=[LOOKUP_PARTITION] * record_count, offsets=range(record_count))
    read_only_ids = replace(ids, batch=sentinel_batch, claim_mask=np.zeros(len(ids), bool))
    result = claim_manager.claim_ids(read_only_ids)
    if not request_claims:
        return result.duplicates, result.unverified_mask
    request_duplicates, recounted_mask = request_claims.find_duplicates(ids, rows, result.duplicates)
    return request_duplicates | result.duplicates, result.unverified_mask | recounted_mask


class _RequestClaims:
    """The ids that the records of each request in one batch would claim."""

    def __init__(self, request_sizes: Sequence[int]) -> None:
        sizes = np.array(request_sizes, np.int64)
        first_rows = np.cumsum(sizes) - sizes
        self._request_indices = np.repeat(np.arange(len(sizes)), sizes)
        self._indices_in_request = np.arange(sizes.sum()) - np.repeat(first_rows, sizes)
        self._claims, self._counted_ids = MemoryClaims(), MemoryClaims()

    def find_duplicates(self, ids: IdBatch, rows: range, duplicates: dict[int, str]) -> tuple[dict[int, str], Mask]:
        """Return the entries whose id earlier records of the same request would claim. `ids` are those of `rows`.

        The mask has the entries that repeat a `max_count` id, whose count is split between Redis and the request.
        """
        digests = ids.digests.view(np.int64).reshape(-1, 2).copy()
        digests[:, 1] ^= self._request_indices[rows.start + ids.rows]  # the same id in two requests becomes two ids
        ids = ids.unclaim(ids.find_blocking_duplicates(duplicates))
        batch = Batch(ids.batch.values, "request", self._indices_in_request[rows.start : rows.stop].tolist())
        ids, repeats = replace(ids, batch=batch, digests=digests.view("V16").ravel()), {}
        if ids.counted_mask.any():
            repeats = self._counted_ids.claim_ids(
                replace(ids, max_counts=np.zeros(len(ids), np.int64), blocking=~ids.counted_mask)
            )
        return self._claims.claim_ids(ids), build_mask(list(repeats), len(ids)) & ids.counted_mask
