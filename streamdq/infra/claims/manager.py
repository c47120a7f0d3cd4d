"""A gate's claims: verified against Kafka before use, and rebuilt whenever some may be missing."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import NamedTuple

from streamdq.core.claims import GRACE_PERIOD_MS, IdBatch
from streamdq.core.engine import Engine
from streamdq.core.errors import Unavailable
from streamdq.core.formats.base import Format
from streamdq.core.ruleset import RuleSet
from streamdq.infra import metrics
from streamdq.infra.claims.entries import OwnerTopics
from streamdq.infra.claims.history import CleanHistory
from streamdq.infra.claims.rebuild import ClaimBackend, KafkaLogs, Rebuild
from streamdq.infra.claims.rejections import Rejections
from streamdq.infra.claims.shards import ClaimShards, ScriptCall
from streamdq.infra.claims.store import (
    NO_HISTORY,
    ClaimResult,
    ClaimsMissing,
    RedisClaims,
    ShardState,
    read_epochs,
    read_states,
    sweep_claims,
)
from streamdq.infra.clock import get_now_ms
from streamdq.infra.dependency_status import DependencyStatus, OperationCancelled
from streamdq.infra.kafka.cluster import Cluster
from streamdq.infra.redis.connection import RedisClient, connect_redis, validate_redis_url
from streamdq.infra.topics.deferred import DeferredTopic
from streamdq.infra.topics.epochs import EpochLog

log = logging.getLogger(__name__)
_MIN_EPOCH_DURATION = timedelta(seconds=5)  # workers with different Redis servers or rules make progress in turn
_MAX_CHECKPOINT_AGE_MS = 10_000  # an older one shows that no running worker has watched this Redis since
_LOCK_TIMEOUT_SECONDS = 2


def format_claims_spec(topic_ids: list[str], rules: RuleSet) -> str:
    """Everything that claims depend on. The text is a stored format: any change makes every gate rebuild its claims."""
    rule_specs = []
    for rule, unique in rules.unique_rules:
        columns = ", ".join(f"({column.path.text!r}, {column.type.stored_name})" for column in unique.columns)
        options = unique.window_ms, rule.sample_rate, rule.when and rule.when.text
        count_suffix = f", {unique.max_count}" if unique.max_count else ""
        case_suffix = ""
        if rule.case:
            column = rule.case.discriminator.column
            case_suffix = f", ({column.path.text!r}, {column.type.stored_name}, {rule.case.name!r})"
        hash_suffix = ""
        if hashed_paths := [mask.column.path.text for mask in rules.get_id_masks(rule)]:
            hash_suffix = f", {(sorted(hashed_paths), rules.mask_key_id)!r}"
        rule_specs.append(f"([{columns}], {options!r}{count_suffix}{case_suffix}{hash_suffix})")
    return f"({topic_ids!r}, [{', '.join(rule_specs)}])"


class GateNames(NamedTuple):
    """The names of a gate, its consumer group and its topics."""

    gate: str
    group: str
    source: str
    clean: str | None  # None for an observe-only gate
    quarantine: str | None


class ClaimManager:
    """Thread-safe."""

    def __init__(
        self,
        names: GateNames,
        rules: RuleSet,
        open_format: Callable[[], Format],
        cluster: Cluster,
        redis_url: str,
        dependency_status: DependencyStatus | None,  # None in a replay, whose outages are not the gate's
        stop_event: threading.Event,
    ) -> None:
        self._names, self._rules, self._open_format, self._cluster = names, rules, open_format, cluster
        self._dependency_status, self._stop_event = dependency_status, stop_event
        self._redis_url = redis_url
        self._claims: RedisClaims | None = None  # None until they are verified
        self._checkpoint_offsets: object = None  # as last saved by this worker
        self._may_have_foreign_workers = True
        self._rebuild_lock = threading.Lock()
        validate_redis_url(redis_url)

    @cached_property
    def _redis(self) -> RedisClient:
        return connect_redis(self._redis_url)

    @cached_property
    def backend(self) -> ClaimBackend:
        names, cluster = self._names, self._cluster
        topic_ids = [cluster.get_topic(name).id for name in (names.source, names.clean) if name]
        claims_name = f"{names.group.removeprefix('streamdq.')}@{cluster.get_cluster_id()}"
        shards = ClaimShards(self._redis, claims_name, format_claims_spec(topic_ids, self._rules))
        topics = OwnerTopics(names.source, names.clean or "", DeferredTopic(cluster, names.gate).name)
        if not names.clean or not names.quarantine:
            return ClaimBackend(shards, topics, self._rules, None)
        history = CleanHistory(cluster, names.gate, names.source, names.clean, names.group, self.create_id_engine)
        rejections = Rejections(cluster, names.gate, names.quarantine, self.create_id_engine)
        return ClaimBackend(shards, topics, self._rules, KafkaLogs(history, rejections, EpochLog(cluster, names.gate)))

    def reset_backend(self) -> None:
        """Read the topic ids again on the next use: a recreated topic invalidates the claims."""
        with suppress(AttributeError):
            del self.backend
        self._claims = None

    def create_id_engine(self) -> Engine:
        """Return an engine that decodes only ids. A format may keep state, so each thread needs its own."""
        return Engine(self._rules.select_unique_rules(), self._open_format())

    def claim_ids(self, ids: IdBatch, required_epoch: bytes = b"", history_horizon_ms: int = NO_HISTORY) -> ClaimResult:
        """Call `RedisClaims.claim_ids`. Rebuild missing claims first, unless `required_epoch` is set."""
        claims = self._claims or self._load_claims(can_rebuild=not required_epoch)
        if claims and required_epoch in (b"", claims.epoch):
            with suppress(ClaimsMissing):
                return claims.claim_ids(ids, history_horizon_ms)
            self._claims = None
        if required_epoch or not (claims := self._load_claims(can_rebuild=True)):
            raise ClaimsMissing
        return claims.claim_ids(ids, history_horizon_ms)

    def restore_owners(self, clean_ids: Iterable[IdBatch], epoch: bytes) -> None:
        """Restore claims from before the horizon. Raise `ClaimsMissing` if `epoch` has ended."""
        for ids in clean_ids:
            if not (claims := self._claims) or claims.epoch != epoch:
                raise ClaimsMissing
            try:
                claims.restore_claims(ids)
            except ClaimsMissing:
                self._claims = None
                raise

    def get_epoch(self) -> bytes:
        """Return the epoch of the claims, after rebuilding them if they are known to be missing."""
        claims = self._claims or self._load_claims(can_rebuild=True)
        assert claims
        return claims.epoch

    def confirm_epoch(self, epoch: bytes) -> None:
        """Raise `ClaimsMissing` if a rebuild has started since `epoch`. Call it between flush and commit."""
        if (logs := self.backend.logs) and (logs.epochs.get_current_epoch() != epoch or self._has_foreign_epoch(epoch)):
            self._claims = None
            raise ClaimsMissing

    def invalidate_claims(self) -> None:
        """Make the next claim discard every claim, and rebuild them from the clean topic."""
        backend = self.backend
        if backend.logs:
            backend.logs.epochs.append_start("reset")
        else:
            backend.shards.run_script(dict.fromkeys(range(len(read_states(backend.shards))), ScriptCall("forget")))
        self._claims = None

    def restore_foreign_claims(self) -> None:
        """Restore the claims since the checkpoint, for records whose worker may have used another Redis server."""
        states = read_states(self.backend.shards)
        if claims := self._find_current_claims(states):  # otherwise the next claim starts a rebuild
            self._restore_since_checkpoint(claims, states)

    def run_maintenance(self, watermarks: Mapping[int, int], partition_count: int) -> None:
        """Evict the claims that every partition's watermark has passed, and advance the checkpoint."""
        backend, claims = self.backend, self._claims
        shard_count = claims.shard_count if claims else len(read_states(backend.shards))
        grace_ms = backend.logs.clean.grace_period_ms if backend.logs else GRACE_PERIOD_MS
        sweep_claims(backend.shards, shard_count, watermarks, partition_count, grace_ms)
        if not claims or not backend.logs:
            return
        # In this order, every record below `offsets` was claimed in this epoch or restored at its start.
        offsets = backend.logs.clean.get_stable_offsets()
        checkpoint = backend.logs.build_checkpoint(claims.epoch, offsets)
        if (all_offsets := (offsets, checkpoint.rejection_offsets)) == self._checkpoint_offsets:
            return
        self._may_have_foreign_workers = self._has_foreign_commits()
        if self._may_have_foreign_workers:
            return
        try:
            self.confirm_epoch(claims.epoch)
            claims.save_checkpoint(checkpoint)
            self._checkpoint_offsets = all_offsets
        except ClaimsMissing:
            self._claims = None

    def _has_foreign_epoch(self, epoch: bytes) -> bool:
        """Release 0.1.0 starts its epochs only in Redis. Without such workers, a Redis outage blocks no commit."""
        try:
            return read_epochs(self.backend.shards, range(1))[0].result[1] not in (None, epoch)
        except Unavailable:
            if self._may_have_foreign_workers:
                raise
            return False

    def _has_foreign_commits(self) -> bool:
        """Whether an offset lacks the gate's metadata. Release 0.1.0 omits it, and does not confirm its epoch."""
        positions = self._cluster.get_committed_positions(
            self._names.group, self._cluster.get_topic(self._names.source)
        )
        return not all(position.metadata for position in positions)

    def _load_claims(self, *, can_rebuild: bool) -> RedisClaims | None:
        if not self._rebuild_lock.acquire(timeout=_LOCK_TIMEOUT_SECONDS):
            raise ClaimsMissing
        try:
            states = read_states(self.backend.shards)
            if claims := self._find_current_claims(states):
                checkpoint = states[0].checkpoint
                if can_rebuild and checkpoint and get_now_ms() - checkpoint.saved_at_ms > _MAX_CHECKPOINT_AGE_MS:
                    self._restore_since_checkpoint(claims, states)
            elif can_rebuild:
                claims = self._rebuild_claims(states)
            self._claims = claims
            return claims
        finally:
            self._rebuild_lock.release()

    def _find_current_claims(self, states: list[ShardState]) -> RedisClaims | None:
        backend = self.backend
        epoch = backend.logs.epochs.get_current_epoch() if backend.logs else states[0].epoch
        is_current = all(state.is_complete and state.epoch == epoch for state in states)
        return RedisClaims(backend.shards, len(states), epoch, backend.topics) if is_current else None

    def _restore_since_checkpoint(self, claims: RedisClaims, states: list[ShardState]) -> None:
        if self.backend.logs:
            with self._report_rebuild() as rebuild:
                rebuild.restore_since(claims, states[0].checkpoint, claims.epoch)

    def _rebuild_claims(self, states: list[ShardState]) -> RedisClaims:
        if states[0].is_leased:
            raise ClaimsMissing("another worker is rebuilding the claims")
        if not states[0].has_spec and states[0].age_seconds < _MIN_EPOCH_DURATION.total_seconds():
            raise ClaimsMissing("another worker has just rebuilt the claims for different rules")
        if (logs := self.backend.logs) and all(state.is_complete for state in states):
            latest = logs.epochs.read_latest_start()
            if latest and latest.kind == "rebuild" and abs(datetime.now(UTC) - latest.started_at) < _MIN_EPOCH_DURATION:
                raise ClaimsMissing("another worker has rebuilt the claims, possibly on a different Redis server")
        start_time = time.monotonic()
        with self._report_rebuild() as rebuild:
            claims = rebuild.rebuild_claims(states)
        if rebuild.restored_count or not states[0].is_unversioned:
            metrics.REBUILDS.labels(self._names.gate).inc()
            message = "%s built its claims from %d clean ids in %.1f s"
            log.info(message, self._names.gate, rebuild.restored_count, time.monotonic() - start_time)
        return claims

    @contextmanager
    def _report_rebuild(self) -> Iterator[Rebuild]:
        status = self._dependency_status

        def on_progress() -> None:
            if self._stop_event.is_set():
                raise OperationCancelled
            if status:
                cause = Unavailable(f"rebuilding the claims from {self._names.clean}", "redis")
                status.record_outage("rebuild claims", cause)

        try:
            yield Rebuild(self.backend, on_progress)
        finally:
            if status:
                status.clear_outage("rebuild claims")
